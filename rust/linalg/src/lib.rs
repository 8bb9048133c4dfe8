//! Decompositions and solves from `faer`, and Fourier transforms from `rustfft` and `realfft`, on host memory.
//!
//! No type of those libraries shows outside, so they are compiled once, with this crate.

mod blocked;
mod fourier;
mod matrices;
mod small;

use std::sync::Mutex;

pub use fourier::{Transform, fourier32, fourier64};
pub use matrices::{Failure, Job, Kind};

/// Calls a task once for each index below a count, perhaps on several threads.
pub type Threads = fn(usize, &(dyn Fn(usize) + Sync));

/// Gives each of `items` to a task of its own.
pub fn each<T: Send>(threads: Threads, items: Vec<T>, task: impl Fn(T) + Sync) {
    let items: Vec<_> = items.into_iter().map(|item| Mutex::new(Some(item))).collect();
    let take = |at: usize| items[at].lock().ok().and_then(|mut item| item.take());
    threads(items.len(), &|at| task(take(at).expect("each is taken once")));
}
