//! Which core a worker wakes on.
//!
//! In a virtual machine, Linux takes an idle core for one that the host has taken away, and wakes a
//! thread on the core of its waker. The two then share that for tens of milliseconds.

use std::thread::JoinHandle;

/// The core that this thread runs on, where the system tells.
pub fn current_core() -> Option<usize> {
    // SAFETY: the call has no arguments and no effect.
    #[cfg(target_os = "linux")]
    return usize::try_from(unsafe { libc::sched_getcpu() }).ok();
    #[cfg(not(target_os = "linux"))]
    None
}

/// Wakes `worker` on any of its cores but `core`. It may then move as freely as before.
#[cfg(target_os = "linux")]
pub fn wake_away_from(worker: &JoinHandle<()>, core: usize) {
    use std::os::unix::thread::JoinHandleExt;
    let (thread, size) = (worker.as_pthread_t() as libc::pthread_t, size_of::<libc::cpu_set_t>());
    // SAFETY: the thread has not been joined, and each set has `size` bytes, which hold the core.
    unsafe {
        let mut allowed: libc::cpu_set_t = std::mem::zeroed();
        let is_known =
            core < 8 * size && libc::pthread_getaffinity_np(thread, size, &mut allowed) == 0;
        let is_narrowed = is_known && {
            let mut others = allowed;
            libc::CPU_CLR(core, &mut others);
            libc::pthread_setaffinity_np(thread, size, &others) == 0
        };
        worker.thread().unpark();
        if is_narrowed {
            libc::pthread_setaffinity_np(thread, size, &allowed);
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub fn wake_away_from(worker: &JoinHandle<()>, _: usize) {
    worker.thread().unpark();
}
