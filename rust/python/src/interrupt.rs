//! Noticing Ctrl-C during a loop in the core.
//!
//! Such a loop may hold tensors' locks, so it cannot wait for the GIL to ask Python. For as long as
//! it runs, a handler of ours stands in front of Python's.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use libc::{SIG_DFL, SIG_IGN, SIGINT};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::ffi;
use pyo3::prelude::*;

static INTERRUPTED: AtomicBool = AtomicBool::new(false);
static PREVIOUS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// As in Python, only the main thread is interrupted.
    static IS_MAIN: Cell<bool> = const { Cell::new(false) };
}

extern "C" fn on_signal(number: c_int) {
    // SAFETY: this handler is installed only in the place of another function.
    unsafe { transmute::<usize, extern "C" fn(c_int)>(PREVIOUS.load(SeqCst))(number) };
    INTERRUPTED.store(true, SeqCst);
}

/// Python's wrappers of `sigaction`, with handlers as numbers, since two of those are no functions.
fn handler(new: Option<usize>) -> usize {
    // SAFETY: a handler is passed as a word, and neither function needs the GIL.
    unsafe {
        let get: unsafe extern "C" fn(c_int) -> usize = transmute(ffi::PyOS_getsig as *const ());
        let set: unsafe extern "C" fn(c_int, usize) -> usize =
            transmute(ffi::PyOS_setsig as *const ());
        new.map_or_else(|| get(SIGINT), |new| set(SIGINT, new))
    }
}

/// It puts Python's handler back.
struct Installed;

impl Drop for Installed {
    fn drop(&mut self) {
        handler(Some(PREVIOUS.load(SeqCst)));
    }
}

fn watch() -> Box<dyn Fn() -> bool> {
    let (ours, current) = (on_signal as *const () as usize, handler(None));
    if !IS_MAIN.get() || [SIG_DFL, SIG_IGN].contains(&current) {
        return Box::new(|| false);
    }
    // In a loop within a loop, it is in place already.
    let installed = (current != ours).then(|| {
        PREVIOUS.store(current, SeqCst);
        INTERRUPTED.store(false, SeqCst);
        handler(Some(ours));
        Installed
    });
    Box::new(move || {
        let _ = &installed;
        INTERRUPTED.load(SeqCst)
    })
}

/// What the user's own handler raises, or else `KeyboardInterrupt`.
pub fn exception() -> PyErr {
    Python::attach(|py| py.check_signals().err())
        .unwrap_or_else(|| PyKeyboardInterrupt::new_err(()))
}

pub fn register() {
    extern "C" fn mark_main(_: *mut c_void) -> c_int {
        IS_MAIN.set(true);
        0
    }
    // SAFETY: the function takes no argument. Python calls it on the main thread, whoever imports.
    unsafe { ffi::Py_AddPendingCall(Some(mark_main), std::ptr::null_mut()) };
    burnish_core::interrupt::set_hook(watch);
}
