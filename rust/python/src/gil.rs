//! Releasing the GIL for long calls, and keeping `fork` out of them.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use pyo3::prelude::*;

/// How many threads are in the core without the GIL. Only these can hold a tensor's lock while
/// another thread runs Python.
static DETACHED: AtomicUsize = AtomicUsize::new(0);

struct Counted;

impl Drop for Counted {
    fn drop(&mut self) {
        DETACHED.fetch_sub(1, SeqCst);
    }
}

fn without_gil(work: &mut (dyn FnMut() + Send)) {
    DETACHED.fetch_add(1, SeqCst);
    Python::attach(|py| {
        py.detach(|| {
            let _counted = Counted;
            work();
        });
    });
}

/// A child would inherit those locks closed, and half-written state. The thread that forks has the
/// GIL, so no new long call starts while it waits.
#[cfg(unix)]
extern "C" fn before_fork() {
    while DETACHED.load(SeqCst) != 0 {
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
}

pub fn register() {
    burnish_core::set_long_call_hook(without_gil);
    // SAFETY: the handler only reads an atomic and sleeps.
    #[cfg(unix)]
    unsafe {
        libc::pthread_atfork(Some(before_fork), None, None);
    }
}
