//! Devices, threads and memory.

use std::ffi::c_char;

use burnish_core::device;

use crate::arguments::{self, fill_text, giving, refusal};
use crate::entry::{bn_status, entry};

/// How many devices can be used. There is always "cpu".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_device_count(out: *mut usize) -> bn_status {
    // SAFETY: the crate's contract.
    unsafe { giving("bn_device_count", out, || Ok(device::all().len())) }
}

/// The name of a device. The best has index 0. 32 bytes hold any name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_device_name(
    index: usize,
    name: *mut c_char,
    capacity: usize,
) -> bn_status {
    entry("bn_device_name", || {
        let all = device::all();
        let missing = || refusal(format!("expected an index below {}, got {index}", all.len()));
        // SAFETY: the crate's contract.
        unsafe { fill_text(name, capacity, &all.get(index).ok_or_else(missing)?.to_string()) }
    })
}

/// Waits for a device's work, and reports any error in it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn bn_synchronize(device: *const c_char) -> bn_status {
    // SAFETY: the crate's contract.
    entry("bn_synchronize", || Ok(device::synchronize(unsafe { arguments::device(device) }?)?))
}

/// Sets how many threads share the CPU's work, the caller included. The default is one for each core.
#[unsafe(no_mangle)]
pub extern "C" fn bn_set_num_threads(count: i32) -> bn_status {
    entry("bn_set_num_threads", || Ok(device::set_thread_count(count.into())?))
}

/// Ends the CPU's worker threads, and frees the memory that is kept for reuse, as an app might when
/// it goes to the background. Handles stay valid, and later calls start again what they need. Each
/// other thread keeps its plans for operations, up to 16 MB, until it ends.
#[unsafe(no_mangle)]
pub extern "C" fn bn_release_resources() -> bn_status {
    entry("bn_release_resources", || {
        device::release_resources();
        Ok(())
    })
}
