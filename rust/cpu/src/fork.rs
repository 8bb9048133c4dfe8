//! Global state that a forked child starts afresh.
//!
//! A child has none of its parent's other threads, so a lock that one of them held would stay
//! locked for ever. The child abandons the parent's value without touching it.

use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

static FORKS: AtomicUsize = AtomicUsize::new(0);

pub struct PerProcess<T>(AtomicPtr<(usize, Mutex<T>)>);

impl<T: Default + Send + 'static> PerProcess<T> {
    pub const fn new() -> Self {
        PerProcess(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self) -> &'static Mutex<T> {
        loop {
            let forks = FORKS.load(Ordering::Relaxed);
            let current = self.0.load(Ordering::Acquire);
            // SAFETY: the pointer is null or a box that was leaked below.
            match unsafe { current.as_ref() } {
                Some((born, value)) if *born == forks => return value,
                Some(_) => {}
                None => count_forks(),
            }
            // The loser of a race leaks one empty value.
            let fresh = Box::into_raw(Box::new((forks, Mutex::default())));
            let _ = self.0.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }

    pub fn lock(&self) -> MutexGuard<'static, T> {
        self.get().lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn count_forks() {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        // SAFETY: the handler only changes an atomic, which is safe right after `fork`.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    }
}
