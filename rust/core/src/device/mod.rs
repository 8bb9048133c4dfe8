//! Which devices exist, and which one is the default.

mod exchange;
mod gpus;
mod stream;
#[cfg(feature = "gpu")]
mod trials;

use std::cell::Cell;

use burnish_ir::{Backend, DType, Device, DeviceKind, Error, FastPath, Kind, Result, bail, error};
use parking_lot::RwLock;

pub use self::exchange::{CudaLoan, copy_cuda, lend_cuda};
pub use self::gpus::{kernel_cache, set_nvidia_folders, take_warning};
pub use self::stream::on_cuda_stream;
use crate::eager;

/// Far above any machine's cores, and low enough that a typing slip cannot exhaust the system.
const MAX_THREADS: usize = 1024;
const GPU_KINDS: [DeviceKind; 3] = [DeviceKind::Cuda, DeviceKind::Metal, DeviceKind::Vulkan];

/// The GPU backends in this build.
pub const BACKENDS: &[&str] = &[
    #[cfg(feature = "cuda")]
    "cuda",
    #[cfg(feature = "metal")]
    "metal",
    #[cfg(feature = "vulkan")]
    "vulkan",
];

/// `None` until it is first needed.
static DEFAULT: RwLock<Option<Device>> = RwLock::new(None);

thread_local! {
    static OVERRIDE: Cell<Option<Device>> = const { Cell::new(None) };
}

/// The usable devices, best first: hardware GPUs, the CPU, and GPUs in software.
pub fn all() -> Vec<Device> {
    let gpus = |software| GPU_KINDS.into_iter().flat_map(move |kind| gpus::usable(kind, software));
    gpus(false).chain([Device::CPU]).chain(gpus(true)).collect()
}

/// Each kind of GPU of which there is none, and each device that has failed to start, and why.
pub fn missing() -> Vec<(String, String)> {
    GPU_KINDS.into_iter().flat_map(gpus::missing).collect()
}

/// The devices that have been used.
pub fn started() -> Vec<&'static dyn Backend> {
    [&burnish_cpu::Cpu as &dyn Backend].into_iter().chain(gpus::started()).collect()
}

#[inline]
pub fn backend(device: Device) -> Result<&'static dyn Backend> {
    let why = match device.kind {
        _ if device == Device::CPU => return Ok(&burnish_cpu::Cpu),
        DeviceKind::Cpu => "there is one CPU device; use \"cpu\"".to_owned(),
        _ => match gpus::backend(device) {
            Ok(backend) => return Ok(backend),
            Err(why) => why,
        },
    };
    bail!(Device, "{device} is not available: {why}"; device = device.to_string())
}

pub fn supports(device: Device, dtype: DType) -> Result<bool> {
    Ok(device == Device::CPU || backend(device)?.supports(dtype))
}

#[inline]
pub(crate) fn check_dtype(device: Device, dtype: DType) -> Result<()> {
    if supports(device, dtype)? {
        return Ok(());
    }
    let instead = match dtype.kind() {
        Kind::Complex => DType::C64,
        Kind::Float => DType::F32,
        _ => DType::I32,
    };
    bail!(
        DType,
        "{device} has no {dtype}; convert to {instead} first, as in astype(\"{instead}\"), or use \"cpu\"";
        dtype = dtype, device = device.to_string()
    )
}

/// How long a call that does `work` may take. Any call to a GPU may wait for earlier ones.
pub(crate) fn effort(device: Device, work: usize) -> usize {
    if device == Device::CPU { work } else { usize::MAX }
}

/// The first time, a GPU compiles and runs a trial.
pub(crate) fn trusts(device: Device, path: FastPath) -> Result<bool> {
    let backend = backend(device)?;
    eager::run_long(effort(device, 0), || Ok(backend.trusts(path)))
}

pub fn synchronize(device: Device) -> Result<()> {
    let backend = backend(device)?;
    eager::run_long(effort(device, 0), || backend.synchronize())
}

/// Raises any bad index that this thread's work on `device` has met, so that what it has spoiled is
/// not assigned to anything.
pub(crate) fn check_indices(device: Device) -> Result<()> {
    if device == Device::CPU || crate::is_tracing() {
        return Ok(());
    }
    let backend = backend(device)?;
    eager::run_long(usize::MAX, || backend.check_indices())
}

/// Waits for every device that has been used.
pub fn synchronize_all() -> Result<()> {
    eager::run_long(usize::MAX, || started().into_iter().try_for_each(Backend::synchronize))
}

pub fn empty_cache() {
    eager::run_long(usize::MAX, || started().into_iter().for_each(Backend::empty_cache));
}

/// As [`empty_cache`], and also ends the CPU's threads and forgets this thread's eager programs.
pub fn release_resources() {
    burnish_cpu::stop_threads();
    eager::forget_programs();
    empty_cache();
}

/// This thread's default device, if nothing has to be started to know it.
pub fn known_default() -> Option<Device> {
    OVERRIDE.get().or_else(|| *DEFAULT.read())
}

/// This thread's default device.
pub fn default() -> Result<Device> {
    if let Some(device) = known_default() {
        return Ok(device);
    }
    let first = first_default()?;
    Ok(*DEFAULT.write().get_or_insert(first))
}

/// Where stored data of `dtype` is loaded: the default device or, if that lacks it, the CPU.
pub fn home_for(dtype: DType) -> Result<Device> {
    let device = default()?;
    Ok(if supports(device, dtype)? { device } else { Device::CPU })
}

/// The device that `BURNISH_DEVICE` names, or else the best one that starts.
fn first_default() -> Result<Device> {
    let Some(name) = std::env::var("BURNISH_DEVICE").ok().filter(|name| !name.is_empty()) else {
        let pass_over = |cause: &Error| {
            gpus::warn(format!("{}; so it is not the default device", cause.reason()));
        };
        let starts = |&device: &Device| backend(device).inspect_err(pass_over).is_ok();
        return Ok(all().into_iter().find(starts).unwrap_or(Device::CPU));
    };
    name.parse().and_then(|device| backend(device).map(|_| device)).map_err(|cause| {
        error!(Device, "BURNISH_DEVICE is {name:?}, but {}", cause.reason(); device = name.clone())
    })
}

pub fn set_default(device: Device) -> Result<()> {
    backend(device)?;
    *DEFAULT.write() = Some(device);
    Ok(())
}

/// Sets or clears this thread's own default, and returns the one that it had.
pub fn swap_thread_default(device: Option<Device>) -> Result<Option<Device>> {
    device.map(backend).transpose()?;
    Ok(OVERRIDE.replace(device))
}

pub fn thread_count() -> usize {
    burnish_cpu::thread_count()
}

pub fn set_thread_count(count: i64) -> Result<()> {
    if !(1..=MAX_THREADS as i64).contains(&count) {
        bail!(Argument, "expected 1 to {MAX_THREADS} threads, got {count}"; threads = count);
    }
    burnish_cpu::set_thread_count(count as usize);
    Ok(())
}
