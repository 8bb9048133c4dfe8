//! Which devices exist, and which one is the default.

use std::cell::Cell;

use burnish_ir::{Backend, Device, DeviceKind, Result, bail, error};
use parking_lot::RwLock;

/// Far above any machine's cores, and low enough that a typing slip cannot exhaust the system.
const MAX_THREADS: usize = 1024;
const NOT_BUILT: &str = "this build of Burnish has only the CPU backend";

/// `None` until it is first needed.
static DEFAULT: RwLock<Option<Device>> = RwLock::new(None);

thread_local! {
    static OVERRIDE: Cell<Option<Device>> = const { Cell::new(None) };
}

/// The usable devices, best first.
pub fn all() -> Vec<Device> {
    vec![Device::CPU]
}

/// Each kind of device that cannot be used, and why.
pub fn missing() -> Vec<(DeviceKind, &'static str)> {
    let absent = DeviceKind::ALL.into_iter().filter(|&kind| kind != DeviceKind::Cpu);
    absent.map(|kind| (kind, NOT_BUILT)).collect()
}

pub fn backend(device: Device) -> Result<&'static dyn Backend> {
    if device != Device::CPU {
        let why =
            if device.kind == DeviceKind::Cpu { "there is one CPU device" } else { NOT_BUILT };
        bail!(Device, "{device} is not available: {why}; use \"cpu\""; device = device.to_string());
    }
    Ok(&burnish_cpu::Cpu)
}

/// This thread's default device.
pub fn default() -> Result<Device> {
    if let Some(device) = OVERRIDE.get().or_else(|| *DEFAULT.read()) {
        return Ok(device);
    }
    let first = first_default()?;
    Ok(*DEFAULT.write().get_or_insert(first))
}

/// The device that `BURNISH_DEVICE` names, or else the best one.
fn first_default() -> Result<Device> {
    let Some(name) = std::env::var("BURNISH_DEVICE").ok().filter(|name| !name.is_empty()) else {
        return Ok(all()[0]);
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
