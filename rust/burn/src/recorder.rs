//! A device that has the properties of a real one, and only notes what is launched on it.

use std::convert::Infallible;
use std::sync::Arc;

use cubecl::ir::{DeviceProperties, TargetProperties};
use cubecl::prelude::{Client, CubeCount, CubeKernel};
use cubecl_common::bytes::Bytes;
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_common::profile::ProfileDuration;
use cubecl_environment::future::DynFut;
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_server::dry_run::LaunchMode;
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::{
    ManagedMemoryHandle, MemoryAllocationMode, StreamMemoryReport,
};
use cubecl_server::server::{
    BufferBinding, CopyDescriptor, IoError, KernelArguments, ProfileError, ProfilingToken, Server,
    ServerCommunication, ServerError, ServerStorage, ServerUtilities,
};
use cubecl_server::storage::{ComputeStorage, ManagedResource, StorageHandle, StorageId};
use parking_lot::Mutex;

pub type Recorded = (Box<dyn CubeKernel>, CubeCount, KernelArguments);
pub type Record = Arc<Mutex<Vec<Recorded>>>;

/// A client whose launches go to `record`, by the time that it is flushed. It shares the thread of
/// the real `device`.
pub fn client(
    device: DeviceId,
    properties: DeviceProperties,
    target: TargetProperties,
    record: Record,
) -> Client {
    let (service, layouts) =
        (ServiceId::of::<Recorder>(device), ContiguousMemoryLayoutPolicy::new(1));
    let (utilities, _) =
        ServerUtilities::init(service, "recorder", properties, target, Arc::default(), layouts);
    Client::init(device, Recorder { utilities: Arc::new(utilities), record })
}

struct Recorder {
    utilities: Arc<ServerUtilities>,
    record: Record,
}

impl std::fmt::Debug for Recorder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Recorder")
    }
}

type Outcome<T> = Result<T, ServerError>;

fn refusal() -> IoError {
    IoError::UnsupportedIoOperation { backtrace: Default::default() }
}

impl DeviceService for Recorder {
    fn init(_: DeviceId) -> Self {
        unreachable!("`client` makes each")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl ServerCommunication for Recorder {}

impl Server for Recorder {
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        count: CubeCount,
        arguments: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        self.record.lock().push((kernel, count, arguments));
    }

    fn flush(&mut self, _: StreamId) -> Outcome<()> {
        Ok(())
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(&mut self, _: ManagedMemoryHandle, _: u64, _: StreamId) -> Outcome<()> {
        Ok(())
    }

    fn read(&mut self, _: Vec<CopyDescriptor>, _: StreamId) -> DynFut<Outcome<Vec<Bytes>>> {
        Box::pin(std::future::ready(Err(refusal().into())))
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {}

    fn sync(&mut self, _: Vec<BufferBinding>, _: StreamId) -> DynFut<Outcome<()>> {
        Box::pin(std::future::ready(Ok(())))
    }

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Outcome<()> {
        Ok(())
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        None
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Outcome<()> {
        Ok(())
    }

    fn start_profile(&mut self, _: StreamId) -> Outcome<ProfilingToken> {
        Err(refusal().into())
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        unreachable!("none starts")
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}
}

impl ServerStorage for Recorder {
    type Storage = NoStorage;

    fn get_resource(
        &mut self,
        _: BufferBinding,
        _: StreamId,
    ) -> Outcome<ManagedResource<Infallible>> {
        Err(refusal().into())
    }
}

enum NoStorage {}

impl ComputeStorage for NoStorage {
    type Resource = Infallible;

    fn alignment(&self) -> usize {
        match *self {}
    }

    fn get(&mut self, _: &StorageHandle) -> Result<Infallible, IoError> {
        match *self {}
    }

    fn alloc(&mut self, _: u64) -> Result<StorageHandle, IoError> {
        match *self {}
    }

    fn dealloc(&mut self, _: StorageId) {}

    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        match *self {}
    }
}
