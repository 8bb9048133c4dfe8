//! Finding devices, and starting each when it is first used.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{Once, OnceLock};

use burnish_ir::{Backend, Device, DeviceKind};
use cubecl_environment::config::RuntimeConfig;
use cubecl_environment::records::RecordLevel;
use cubecl_environment::stream::StreamPolicy;
use cubecl_server::config::CubeClRuntimeConfig;

use crate::device::{Gpu, Started};
use crate::trust::Trial;

/// Something, or the reason that it is missing with the remedy.
pub type Found<T> = Result<T, String>;

/// A device that a driver lists.
pub struct Adapter {
    pub name: String,
    pub driver: String,
    /// Whether it is the CPU in disguise.
    pub software: bool,
    start: Box<dyn Fn() -> Found<Started> + Send + Sync>,
    gpu: OnceLock<Found<Gpu>>,
}

static ADAPTERS: [OnceLock<Found<Vec<Adapter>>>; DeviceKind::ALL.len()] =
    [const { OnceLock::new() }; DeviceKind::ALL.len()];

pub static NVIDIA_FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Names the folders that NVIDIA's pip packages may have been installed into.
pub fn set_nvidia_folders(folders: Vec<PathBuf>) {
    NVIDIA_FOLDERS.get_or_init(|| folders);
}

/// The devices of a kind, best first, or `None` if this build lacks its backend.
pub fn adapters(kind: DeviceKind) -> Option<&'static Found<Vec<Adapter>>> {
    let find: fn() -> Found<Vec<Adapter>> = match kind {
        #[cfg(feature = "cuda")]
        DeviceKind::Cuda => crate::cuda::find,
        #[cfg(feature = "vulkan")]
        DeviceKind::Vulkan => crate::vulkan::find,
        #[cfg(feature = "metal")]
        DeviceKind::Metal => crate::metal::find,
        _ => return None,
    };
    Some(ADAPTERS[kind as usize].get_or_init(|| guarded(find)))
}

/// The devices that are in use. This starts none.
pub fn started() -> impl Iterator<Item = &'static dyn Backend> {
    gpus().map(|gpu| gpu as &dyn Backend)
}

pub(crate) fn gpus() -> impl Iterator<Item = &'static Gpu> {
    let adapters = ADAPTERS.iter().filter_map(OnceLock::get).flatten().flatten();
    adapters.filter_map(|adapter| adapter.gpu.get()).flatten()
}

impl Adapter {
    pub(crate) fn new(
        name: String,
        driver: String,
        software: bool,
        start: impl Fn() -> Found<Started> + Send + Sync + 'static,
    ) -> Adapter {
        Adapter { name, driver, software, start: Box::new(start), gpu: OnceLock::new() }
    }

    /// Starts it, the first time, under the name `device`. `trial` tries its fast paths.
    pub fn backend(
        &'static self,
        device: Device,
        trial: Trial,
    ) -> Result<&'static dyn Backend, &'static str> {
        let start = || {
            crate::capabilities::check_limits()?;
            crate::choices::Policy::chosen()?;
            configure();
            guarded(|| Gpu::new(device, self, (self.start)()?, trial))
        };
        self.gpu.get_or_init(start).as_ref().map(|gpu| gpu as _).map_err(String::as_str)
    }

    /// Why it has failed to start, if it has been tried.
    pub fn failure(&self) -> Option<&str> {
        self.gpu.get()?.as_ref().err().map(String::as_str)
    }
}

/// CubeCL and the drivers' bindings panic at some faults of a machine.
fn guarded<T>(f: impl FnOnce() -> Found<T>) -> Found<T> {
    catch_unwind(AssertUnwindSafe(f)).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(format!("its driver failed to start ({text}); check the driver's installation"))
    })
}

/// Setting this keeps CubeCL from reading any file or variable of its own.
fn configure() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let mut config = CubeClRuntimeConfig::default();
        // With one stream, work runs in the order that it was issued, from whichever thread.
        config.streaming.policy = StreamPolicy::Single;
        // For Metal, that would be a database in a folder of CubeCL's own.
        config.compilation.cache = cfg!(any(feature = "cuda", feature = "vulkan"));
        config.environment.records.level = RecordLevel::Off;
        CubeClRuntimeConfig::try_set(config);
        crate::loss::watch_panics();
    });
}
