//! The public functions, by family, with their docstrings.

mod convolution;
mod creation;
pub mod elementwise;
mod layers;
mod parts;
mod pooling;
mod random;
pub mod reductions;
pub mod shapes;

pub use parts::kept;
use pyo3::prelude::*;

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    creation::register(m)?;
    elementwise::register(m)?;
    reductions::register(m)?;
    shapes::register(m)?;
    layers::register(m)?;
    convolution::register(m)?;
    parts::register(m)?;
    pooling::register(m)?;
    random::register(m)
}
