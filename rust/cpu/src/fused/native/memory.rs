//! Executable memory. A page is written once, and only then made executable.

use std::collections::BTreeMap;

use crate::fork::PerProcess;

/// Each takes a page for good. Kernels of any shapes with the same steps share one.
const MAX_FUNCTIONS: usize = 4096;

static ADDRESSES: PerProcess<BTreeMap<Vec<u8>, usize>> = PerProcess::new();

/// The address of an executable copy of `code`, unless the system refuses one.
pub fn executable(code: Vec<u8>) -> Option<usize> {
    let mut addresses = ADDRESSES.lock();
    if let Some(&address) = addresses.get(&code) {
        return Some(address);
    }
    let address = (addresses.len() < MAX_FUNCTIONS).then(|| map(&code))??;
    addresses.insert(code, address);
    Some(address)
}

#[cfg(target_os = "linux")]
fn map(code: &[u8]) -> Option<usize> {
    use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE};
    let (len, flags) = (code.len(), MAP_PRIVATE | MAP_ANONYMOUS);
    // SAFETY: the mapping is new, as long as the code, and known only here.
    unsafe {
        let start = libc::mmap(std::ptr::null_mut(), len, PROT_READ | PROT_WRITE, flags, -1, 0);
        (start != MAP_FAILED).then_some(())?;
        start.cast::<u8>().copy_from_nonoverlapping(code.as_ptr(), len);
        if libc::mprotect(start, len, PROT_READ | PROT_EXEC) != 0 {
            libc::munmap(start, len);
            return None;
        }
        Some(start.expose_provenance())
    }
}

#[cfg(not(target_os = "linux"))]
fn map(_: &[u8]) -> Option<usize> {
    None
}
