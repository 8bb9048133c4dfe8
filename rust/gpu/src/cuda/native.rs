//! Calling NVIDIA's driver and libraries ourselves, on CubeCL's stream and memory.

use std::fmt::Display;
use std::sync::{Arc, OnceLock};

use burnish_ir::FastPath;
use cubecl_common::device_handle::DeviceHandle;
use cubecl_core::prelude::Client;
use cubecl_core::server::{Handle, ServerError};
use cubecl_cuda::CudaRuntime;
use cubecl_environment::backtrace::BackTrace;
use cubecl_environment::stream::StreamId;
use cubecl_server::runtime::Runtime;
use cubecl_server::stream::WriteScoped;
use cudarc::driver::result;
use cudarc::driver::sys::CUstream;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::libraries::{self, CUBLASLT, CUDNN};
use super::nvrtc::Nvrtc;
use super::upload::Stages;
use super::{cublaslt, cudnn, cudnn_attention};
use crate::device::Outcome;
use crate::discovery::Found;
use crate::native::{Native, Pin, Routine};
use crate::problem::{AttentionProblem, Problem};

type Server = <CudaRuntime as Runtime>::Server;

/// A pointer that one of NVIDIA's libraries has given out.
#[derive(Clone, Copy)]
pub struct Raw<T>(pub T);

// SAFETY: those libraries' objects may be used from any thread, one at a time, and ours are used
// only on the device's.
unsafe impl<T> Send for Raw<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Raw<*mut T> {}

/// Such a pointer, and the function that destroys it.
pub struct Owned<T>(pub Raw<*mut T>, fn(*mut T));

impl<T> Owned<T> {
    /// `create` fills in the pointer, and says whether that worked.
    pub fn new(
        create: impl FnOnce(*mut *mut T) -> Option<()>,
        destroy: fn(*mut T),
    ) -> Option<Self> {
        let mut pointer = std::ptr::null_mut();
        create(&mut pointer).map(|()| Owned(Raw(pointer), destroy))
    }

    pub fn get(&self) -> *mut T {
        self.0.0
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        self.1(self.get());
    }
}

pub fn failure(what: &str, error: impl Display) -> ServerError {
    ServerError::Generic {
        reason: format!("{what} failed with {error}"),
        backtrace: BackTrace::capture(),
    }
}

fn driver_failure(what: &str, error: result::DriverError) -> ServerError {
    failure(what, format!("{:?}", error.0))
}

/// The address of each buffer, which holds while the pins are kept. This also makes the device's
/// context current.
pub fn addresses(client: &Client, buffers: &[Handle]) -> Outcome<(Vec<u64>, Vec<Pin>)> {
    let find = |handle: &Handle| {
        let resource = client.get_resource::<Server>(handle.clone())?;
        Ok((resource.resource().ptr, Box::new(resource) as Pin))
    };
    buffers.iter().map(find).collect()
}

pub struct Cuda {
    /// For cuBLASLt and for cuDNN.
    is_wanted: [bool; 2],
    nvrtc: &'static Nvrtc,
    stream: OnceLock<Raw<CUstream>>,
    cublaslt: OnceLock<Option<cublaslt::Library>>,
    cudnn: OnceLock<Option<cudnn::Library>>,
    /// cuDNN compiles each, and a model's layers all have the same.
    attention: Mutex<FxHashMap<AttentionProblem, Option<Arc<dyn Routine>>>>,
    stages: Mutex<Stages>,
}

impl Cuda {
    pub fn load(nvrtc: &'static Nvrtc) -> Found<Cuda> {
        let (stream, cublaslt, cudnn, attention, stages) = Default::default();
        Ok(Cuda {
            is_wanted: libraries::chosen()?,
            nvrtc,
            stream,
            cublaslt,
            cudnn,
            attention,
            stages,
        })
    }

    /// CubeCL's one stream. The device's context is current from here on.
    fn stream(&self, client: &Client) -> Outcome<Raw<CUstream>> {
        if self.stream.get().is_none() {
            addresses(client, &[client.empty(1)])?;
            let found =
                DeviceHandle::<Server>::new(client.service_id().device).submit_blocking(|server| {
                    server
                        .write_streams()
                        .try_stream_mut(&StreamId::current())
                        .map(|stream| Raw(stream.sys))
                });
            let stream =
                found.ok().flatten().ok_or_else(|| failure("finding the stream", "nothing"))?;
            self.stream.get_or_init(|| stream);
        }
        Ok(*self.stream.get().expect("set above"))
    }
}

impl Native for Cuda {
    fn offers(&self, problem: &Problem) -> bool {
        let [cublaslt, cudnn] = self.is_wanted;
        match problem {
            Problem::Matmul(_) => cublaslt && CUBLASLT.is_installed(),
            Problem::Conv(conv) => cudnn && conv.result == conv.dtype && CUDNN.is_installed(),
            Problem::Attention(_) => cudnn && cudnn_attention::is_offered(),
        }
    }

    fn build_for(&self, path: FastPath) -> Found<String> {
        match path {
            FastPath::CublasLt(_) => CUBLASLT.build(),
            FastPath::Cudnn(_) | FastPath::CudnnAttention(_) => CUDNN.build(),
            FastPath::TensorCores(_)
            | FastPath::AttentionOnTensorCores(_)
            | FastPath::BurnMatmul(_)
            | FastPath::BurnConv(_) => self.nvrtc.check_headers().map(|()| String::new()),
            FastPath::Attention
            | FastPath::FlashAttention(_)
            | FastPath::Pipeline(_)
            | FastPath::Atomics(_)
            | FastPath::Subgroups
            | FastPath::Graphs => Ok(String::new()),
        }
    }

    fn prepare(&self, client: &Client, problem: &Problem) -> Option<Arc<dyn Routine>> {
        let stream = self.stream(client).ok()?;
        let cudnn = || self.cudnn.get_or_init(|| cudnn::Library::new(stream)).as_ref();
        match problem {
            Problem::Matmul(problem) => self
                .cublaslt
                .get_or_init(|| cublaslt::Library::new(stream))
                .as_ref()?
                .prepare(problem),
            Problem::Conv(problem) => cudnn()?.prepare(problem),
            Problem::Attention(problem) => {
                let library = *cudnn()?;
                let mut plans = self.attention.lock();
                let plan = || cudnn_attention::prepare(library, problem);
                plans.entry(problem.clone()).or_insert_with(plan).clone()
            }
        }
    }

    fn upload(&self, client: &Client, to: &Handle, bytes: &[u8]) -> Outcome<bool> {
        if bytes.len() < Stages::WORTHWHILE {
            return Ok(false);
        }
        let (stream, (to, _pins)) =
            (self.stream(client)?, addresses(client, std::slice::from_ref(to))?);
        // SAFETY: the buffer is as long as `bytes`, and all other work on it is on this stream.
        unsafe { self.stages.lock().upload(stream.0, to[0], bytes) }
            .map_err(|error| driver_failure("an upload", error))
    }

    fn expose(
        &self,
        client: &Client,
        buffers: &[Handle],
        f: &mut dyn FnMut(usize, &[u64]),
    ) -> Outcome<()> {
        let (stream, (addresses, _pins)) = (self.stream(client)?, addresses(client, buffers)?);
        f(stream.0.expose_provenance(), &addresses);
        Ok(())
    }

    fn await_all(&self, client: &Client) -> Outcome<()> {
        self.stream(client)?;
        result::ctx::synchronize().map_err(|error| driver_failure("waiting", error))
    }

    fn address(&self, client: &Client, buffer: &Handle) -> Outcome<(u64, Vec<Pin>)> {
        addresses(client, std::slice::from_ref(buffer)).map(|(all, pins)| (all[0], pins))
    }

    unsafe fn copy(&self, client: &Client, to: &Handle, from: u64, len: usize) -> Outcome<()> {
        let (stream, (to, _pins)) = (self.stream(client)?, self.address(client, to)?);
        // SAFETY: the caller's contract.
        unsafe { result::memcpy_dtod_async(to, from, len, stream.0) }
            .map_err(|error| driver_failure("a copy", error))
    }

    fn release(&self) {
        self.stages.lock().clear();
    }
}
