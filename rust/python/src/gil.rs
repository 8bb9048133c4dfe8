//! Releasing the GIL for long calls, and keeping `fork` out of them.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use pyo3::prelude::*;

/// How many threads are in the core without the GIL. Only these can hold a tensor's lock while
/// another thread runs Python.
static DETACHED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static IS_COUNTED: Cell<bool> = const { Cell::new(false) };
}

/// It counts this thread, or not, until it is dropped.
struct Counting(bool);

impl Counting {
    fn new(is_counted: bool) -> Counting {
        Counting(Counting::set(is_counted))
    }

    fn set(is_counted: bool) -> bool {
        let was = IS_COUNTED.replace(is_counted);
        DETACHED.fetch_add(usize::from(is_counted).wrapping_sub(was.into()), SeqCst);
        was
    }
}

impl Drop for Counting {
    fn drop(&mut self) {
        Counting::set(self.0);
    }
}

/// Takes the GIL, perhaps from inside a long call. A thread that forks holds the GIL while it waits
/// for such calls, so this one stops counting.
pub fn with_gil<R>(f: impl FnOnce(Python) -> R) -> R {
    let uncounted = Counting::new(false);
    Python::attach(|py| {
        let _until_the_end = uncounted;
        f(py)
    })
}

fn without_gil(work: &mut (dyn FnMut() + Send)) {
    with_gil(|py| {
        let counted = Counting::new(true);
        py.detach(|| {
            let _until_the_end = counted;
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
