//! Decompositions and solves from `faer`, and Fourier transforms from `rustfft`, on host memory.
//!
//! Nothing here is generic to the outside, so those libraries are compiled once, with this crate.

mod fourier;
mod matrices;

pub use fourier::{fourier32, fourier64};
pub use matrices::{Failure, Job, Kind};
