//! A started device: its queue, its errors, and copies to and from it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burnish_burn::Burn;
use burnish_ir::{
    Backend, Buffer, DType, Device, DeviceInfo, Error, Executable, FastPath, KernelOp, Layout,
    MemoryStats, Processor, Result, StateUpdate, Task, Use, error, kernel_as,
};
use cubecl_common::bytes::Bytes;
use cubecl_core::prelude::{Client, LaunchError};
use cubecl_core::server::{Handle, IoError, ServerError};
use cubecl_environment::persistence::Namespace;
use parking_lot::RwLock;

use crate::backlog::Backlog;
use crate::cache::Cache;
use crate::capabilities::{Capabilities, is_limited};
use crate::choices::Choices;
use crate::compile::{Compiler, Kernels};
use crate::discovery::{Adapter, Found};
use crate::faults::Faults;
use crate::graph::Graphs;
use crate::kernels::GpuKernel;
use crate::launch::Call;
use crate::loss::{self, Loss};
use crate::memory::{ALIGNMENT, Memory, Pool};
use crate::native::Native;
use crate::submissions::{self, Submissions};
use crate::trust::{self, Trial, Verdicts};

pub const FORKED: &str = "the parent of this forked process has used it; use \"cpu\" here, or \
    start processes with multiprocessing's \"spawn\" method";
/// Copies go in pieces of this size, which bounds the host memory that they take.
const PIECE: usize = 32 << 20;

pub type Outcome<T> = std::result::Result<T, ServerError>;

type AfterWrite = Box<dyn Fn(&Client) + Send + Sync>;

/// What a driver's module hands over.
pub struct Started {
    pub client: Client,
    pub memory: u64,
    pub largest_buffer: u64,
    /// If launches wait in a batch until that is submitted, the most work that it may hold.
    pub longest_submission: Option<usize>,
    pub has_graphs: bool,
    /// What has to follow each write from the host.
    pub after_write: Option<AfterWrite>,
    /// What tells this build of the driver from others, besides its name.
    pub driver_build: String,
    /// Where CubeCL keeps this device's compiled kernels, if it does.
    pub store: Option<Namespace>,
    pub compiler: Option<Box<dyn Compiler>>,
    pub native: Option<Box<dyn Native>>,
    pub loss: Loss,
}

impl Started {
    #[cfg_attr(not(any(feature = "cuda", feature = "vulkan")), allow(dead_code))]
    pub fn new(client: Client, memory: u64, largest_buffer: u64) -> Started {
        Started {
            client,
            memory,
            largest_buffer,
            longest_submission: None,
            has_graphs: false,
            after_write: None,
            driver_build: String::new(),
            store: None,
            compiler: None,
            native: None,
            loss: Loss::default(),
        }
    }
}

/// It leaves out the work of trials.
#[derive(Default)]
pub struct Counter(AtomicUsize);

impl Counter {
    pub fn add(&self, count: usize) {
        self.0.fetch_add(if trust::is_trying() { 0 } else { count }, Relaxed);
    }
}

#[derive(Default)]
pub struct Counters {
    pub compiled: Counter,
    pub from_disk: Counter,
    /// Outside graphs.
    pub launches: Counter,
    pub captures: Counter,
    pub replays: Counter,
    /// Also in graphs.
    pub library_calls: Counter,
    /// Tasks whose candidates have been timed.
    pub timed: Counter,
}

pub struct Gpu {
    pub device: Device,
    pub capabilities: Capabilities,
    pub memory: u64,
    pub largest_buffer: u64,
    pub submissions: Submissions,
    pub has_graphs: bool,
    pub pool: Pool,
    pub kernels: Kernels,
    pub native: Option<Box<dyn Native>>,
    pub graphs: Graphs,
    pub counters: Counters,
    pub faults: Faults,
    pub choices: Choices,
    pub backlog: Backlog,
    burn: OnceLock<Burn>,
    verdicts: Verdicts,
    after_write: Option<AfterWrite>,
    adapter: &'static Adapter,
    client: Client,
    process: u32,
    loss: Loss,
}

/// While CUDA captures a graph, it refuses to allocate or wait on any thread and for any device.
static NO_CAPTURE: RwLock<()> = RwLock::new(());

impl Gpu {
    pub fn new(
        device: Device,
        adapter: &'static Adapter,
        started: Started,
        trial: Trial,
    ) -> Found<Gpu> {
        let Started { client, store, compiler, .. } = started;
        let capabilities = Capabilities::new(device.kind, adapter.software, client.properties());
        if !capabilities.is_sufficient {
            return Err("its driver has no 8-bit storage; a newer driver may".into());
        }
        let faults = Faults::new(&client);
        client.check([&faults.record.handle]).map_err(|error| {
            format!("it failed to start ({}); see whether other programs fill it", describe(&error))
        })?;
        let longest = started.longest_submission;
        let longest =
            longest.map(|it| if is_limited("short-submissions") { submissions::TINY } else { it });
        let (properties, version) =
            (client.properties().checksum(), compiler.as_ref().map(|it| it.version()));
        // Edited kernels say nothing of the device.
        let target = (
            &adapter.name,
            &adapter.driver,
            started.driver_build,
            properties,
            version,
            format!("{capabilities:?}"),
        );
        let root = crate::cache::folder().filter(|_| crate::sources::folder().is_none());
        let verdicts = Cache::new(root, target);
        Ok(Gpu {
            device,
            capabilities,
            memory: started.memory,
            largest_buffer: started.largest_buffer,
            submissions: Submissions::new(longest),
            has_graphs: started.has_graphs,
            pool: Pool::default(),
            kernels: Kernels::new(store, compiler, (properties, version)),
            native: started.native,
            graphs: Graphs::default(),
            counters: Counters::default(),
            faults,
            choices: Choices::new(adapter.software, verdicts.clone())?,
            backlog: Backlog::new(&client),
            burn: OnceLock::new(),
            verdicts: Verdicts::new((!is_limited("no-trials")).then_some(trial), verdicts),
            after_write: started.after_write,
            adapter,
            client,
            process: std::process::id(),
            loss: started.loss,
        })
    }

    pub fn is_forked(&self) -> bool {
        std::process::id() != self.process
    }

    pub fn burn(&self) -> Option<&Burn> {
        self.check_usable().ok().map(|()| self.burn.get_or_init(|| Burn::new(&self.client)))
    }

    pub fn check_usable(&self) -> Result<()> {
        let reason = match self.loss.cause() {
            _ if self.is_forked() => FORKED.to_owned(),
            Some(cause) => format!("the driver has lost it ({cause}); restart the process"),
            None => return Ok(()),
        };
        let device = self.device;
        Err(error!(Device, "{device} cannot be used: {reason}"; device = device.to_string()))
    }

    /// Runs `f` on CubeCL's thread for this device, with nothing else in between. It returns once
    /// the work is with the driver, long before that is done.
    pub fn submit<R: Send + 'static>(
        &self,
        f: impl FnOnce(&Client) -> Outcome<R> + Send,
    ) -> Result<R> {
        self.check_usable()?;
        let _shared = NO_CAPTURE.read();
        self.run(f)
    }

    /// As [`Self::submit`], while no other thread of ours is in any driver.
    pub fn submit_alone<R: Send + 'static>(
        &self,
        f: impl FnOnce(&Client) -> Outcome<R> + Send,
    ) -> Result<R> {
        self.check_usable()?;
        let _alone = NO_CAPTURE.write();
        self.run(f)
    }

    fn run<R: Send + 'static>(&self, f: impl FnOnce(&Client) -> Outcome<R> + Send) -> Result<R> {
        let task = || {
            while self.serve_job() {}
            self.attempt(f)
        };
        self.client.exclusive(task).map_err(|error| self.failure(&error))?
    }

    /// It is called on the device's thread, as are the next three.
    fn attempt<R>(&self, f: impl FnOnce(&Client) -> Outcome<R>) -> Result<R> {
        self.check_usable()?;
        loss::take_panic();
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| f(&self.client)));
        match (outcome.ok(), loss::take_panic()) {
            (Some(Ok(result)), None) => Ok(result),
            (Some(Err(error)), _) => Err(self.failure(&error)),
            (_, panic) => Err(self.lose(panic.unwrap_or_default())),
        }
    }

    /// A failure leaves CubeCL's mark on what the launches were to write, so that it cannot be read.
    /// This keeps the mark from spreading to other work.
    fn contain(&self, client: &Client) -> Outcome<()> {
        self.pool.retire();
        self.graphs.clear();
        self.faults.mend(self, client);
        Ok(())
    }

    fn serve_job(&self) -> bool {
        let contain = |_: &Error| _ = self.attempt(|client| self.contain(client));
        self.backlog.serve_one(|job| self.attempt(job).inspect_err(contain))
    }

    pub fn serve_backlog(&self) {
        // It must not wait for the lock, whose holder may be waiting for this thread.
        while let Some(_shared) = NO_CAPTURE.try_read() {
            if !self.serve_job() {
                return;
            }
        }
        self.backlog.postpone();
    }

    fn lose(&self, cause: String) -> Error {
        self.loss.set(cause);
        self.check_usable().expect_err("it is lost")
    }

    fn failure(&self, error: &ServerError) -> Error {
        let (device, cause) = (self.device, describe(error));
        if error.is_device_poisoned() {
            self.lose(cause)
        } else if is_out_of_memory(error) {
            error!(OutOfMemory, "{device} is out of memory: {cause}"; device = device.to_string())
        } else {
            error!(Device, "work on {device} failed: {cause}"; device = device.to_string())
        }
    }

    /// As [`Self::submit`], for launches.
    pub fn launch<R: Send + 'static>(
        &self,
        f: impl FnOnce(&Client) -> Outcome<R> + Send,
    ) -> Result<R> {
        self.submit(f).inspect_err(|_| _ = self.submit(|client| self.contain(client)))
    }

    pub fn cuda(&self) -> Result<&dyn Native> {
        self.native.as_deref().ok_or_else(|| error!(Device, "expected a CUDA device"))
    }

    /// Makes CubeCL load the kernel of `call`.
    pub fn launch_idle(&self, call: &Call) -> Result<()> {
        self.submit(|client| call.idle(client, &client.empty(ALIGNMENT)).launch(client))
    }

    /// As [`Backend::trusts`], for a path that may yet decline the work.
    pub fn allows(&self, path: FastPath) -> bool {
        self.verdicts.allow(self, path)
    }

    /// Queues a copy from the host. It is called on the device's thread.
    pub fn write(&self, client: &Client, to: &Handle, bytes: Bytes) {
        client.write(to, bytes);
        self.after_write.iter().for_each(|after| after(client));
    }

    /// Waits for all queued work, and reads `handles`. It knows nothing of [`Faults`].
    pub fn read(&self, handles: Vec<Handle>) -> Result<Vec<Bytes>> {
        let mut reading = None;
        self.submit(|client| {
            client.check(&handles)?;
            reading = Some(self.client.read_async(handles));
            Ok(())
        })?;
        self.finish(reading.expect("begun above"))
    }

    pub fn wait(&self) -> Result<()> {
        self.finish(self.submit(|client| Ok(client.sync()))?)
    }

    fn finish<R>(&self, work: impl Future<Output = Outcome<R>>) -> Result<R> {
        let _shared = NO_CAPTURE.read();
        let outcome = self.loss.wait(work).ok_or_else(|| self.lose(String::new()))?;
        outcome.map_err(|error| self.failure(&error))
    }

    /// Gives the driver back all that no tensor holds.
    pub fn release_memory(&self) -> Result<()> {
        self.submit(|client| {
            self.graphs.clear();
            self.pool.clear();
            self.native.iter().for_each(|native| native.release());
            client.memory_cleanup()
        })?;
        self.wait()
    }
}

fn is_out_of_memory(error: &ServerError) -> bool {
    match error {
        ServerError::Unwritten { root, .. } => is_out_of_memory(root),
        ServerError::Several { errors, .. } => errors.iter().any(is_out_of_memory),
        ServerError::Io(error) => {
            matches!(error, IoError::OutOfMemory { .. } | IoError::BufferTooBig { .. })
        }
        error => matches!(error, ServerError::Launch(LaunchError::OutOfMemory { .. })),
    }
}

/// The root cause, on one line.
fn describe(error: &ServerError) -> String {
    match error {
        ServerError::Unwritten { root, .. } => describe(root),
        ServerError::Several { errors, .. } if !errors.is_empty() => describe(&errors[0]),
        _ => {
            let text = error.to_string();
            let text = text.rsplit("Caused by:").next().and_then(|t| t.split("Backtrace").next());
            text.unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
        }
    }
}

impl Backend for Gpu {
    fn info(&self) -> DeviceInfo {
        let Adapter { name, driver, software, .. } = self.adapter;
        DeviceInfo {
            name: name.clone(),
            memory: self.memory,
            processor: Processor::Gpu {
                driver: driver.clone(),
                software: *software,
                verdicts: self.verdicts.list(self),
            },
        }
    }

    fn supports(&self, dtype: DType) -> bool {
        self.capabilities.supports(dtype)
    }

    fn max_operands(&self) -> usize {
        crate::MAX_OPERANDS
    }

    fn input_layout(&self, op: &KernelOp, shape: &[usize]) -> Option<Layout> {
        kernel_as!(op, GpuKernel).input_layout(shape)
    }

    fn result_layout(
        &self,
        op: &KernelOp,
        index: usize,
        shape: &[usize],
        inputs: &[Use],
    ) -> Layout {
        kernel_as!(op, GpuKernel).result_layout(index, shape, inputs)
    }

    fn takes_halves(&self) -> bool {
        true
    }

    fn trusts(&self, path: FastPath) -> bool {
        self.allows(path).then(|| trust::note_use(path)).is_some()
    }

    fn allocate(&'static self, bytes: usize) -> Result<Buffer> {
        Ok(self.pool.take(self, bytes, false)?)
    }

    fn upload(&'static self, bytes: &[u8]) -> Result<Buffer> {
        let memory = self.pool.take(self, bytes.len(), false)?;
        for (index, piece) in bytes.chunks(PIECE).enumerate() {
            if index % 8 == 7 {
                self.wait()?;
            }
            let handle = memory.block.part(index * PIECE, piece.len());
            self.launch(|client| {
                let native =
                    self.native.as_ref().map(|native| native.upload(client, &handle, piece));
                if native.transpose()? != Some(true) {
                    self.write(client, &handle, Bytes::from_bytes_vec(piece.to_vec()));
                }
                client.check([&handle])
            })?;
        }
        Ok(memory)
    }

    fn download(&self, buffer: &Buffer, start: usize, to: &mut [u8]) -> Result<()> {
        let (memory, skip) = (Memory::of(buffer), start % 4);
        self.backlog.settle(self)?;
        for (index, piece) in to.chunks_mut(PIECE).enumerate() {
            let handle = memory.block.part(start - skip + index * PIECE, skip + piece.len());
            let bytes = self.faults.read(self, &[memory], vec![handle])?;
            piece.copy_from_slice(&bytes[0][skip..][..piece.len()]);
        }
        Ok(())
    }

    fn prepare(
        &'static self,
        tasks: &[Task],
        scratch: &[Option<usize>],
        states: &[StateUpdate],
    ) -> Result<Box<dyn Executable>> {
        crate::program::prepare(self, tasks, scratch, states)
    }

    fn on_cuda_stream(
        &self,
        buffers: &[Buffer],
        f: &mut (dyn FnMut(usize, &[u64]) + Send),
    ) -> Result<()> {
        let native = self.cuda()?;
        let handles: Vec<_> =
            buffers.iter().map(|it| Memory::of(it).block.handle.clone()).collect();
        self.launch(|client| {
            client.check(&handles)?;
            native.expose(client, &handles, f)
        })
    }

    fn lend_cuda(&'static self, buffer: &Buffer) -> Result<(u64, Box<dyn Send>)> {
        crate::exchange::lend(self, buffer)
    }

    unsafe fn copy_cuda(&'static self, address: u64, bytes: usize) -> Result<Buffer> {
        // SAFETY: the caller's contract.
        unsafe { crate::exchange::copy(self, address, bytes) }
    }

    fn check_indices(&self) -> Result<()> {
        self.backlog.settle(self)?;
        self.faults.read(self, &[], Vec::new()).map(drop)
    }

    fn synchronize(&self) -> Result<()> {
        self.check_indices()?;
        self.wait()
    }

    fn memory_stats(&self) -> Result<MemoryStats> {
        self.check_usable().map(|()| self.pool.stats())
    }

    fn empty_cache(&self) {
        // A device that cannot be used has nothing to give back.
        let _ = self.release_memory();
    }

    fn counters(&self) -> Vec<(&'static str, usize)> {
        let Counters { compiled, from_disk, launches, captures, replays, library_calls, timed } =
            &self.counters;
        let names =
            ["compiled", "from_disk", "launches", "captures", "replays", "library_calls", "timed"];
        let counts = [compiled, from_disk, launches, captures, replays, library_calls, timed];
        let submissions = ("submissions", self.submissions.count.load(Relaxed));
        names
            .into_iter()
            .zip(counts.map(|count| count.0.load(Relaxed)))
            .chain([submissions])
            .collect()
    }
}
