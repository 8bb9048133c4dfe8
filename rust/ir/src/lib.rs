//! Plain data that Burnish's core and its backends share: dtypes, sizes, layouts, errors, the
//! primitives, a fused kernel's description, and the [`Backend`] trait.

mod backend;
pub mod cost;
mod device;
mod dtype;
mod epilogue;
mod error;
mod fast_path;
mod fits;
mod kernel;
mod layout;
mod ops;
mod scalar;
mod scheme;
mod serial;
mod size;
mod task;
mod types;

pub use backend::*;
pub use device::{Device, DeviceKind};
pub use dtype::{DType, Kind};
pub use epilogue::Epilogue;
pub use error::{Detail, Error, ErrorKind, Result, Tuple};
pub use fast_path::FastPath;
pub use fits::{ERF_FAR, ERF_NEAR};
pub use kernel::{Fused, Level, Step, StepOp};
pub use layout::{Axes, Dims, Layout, Strides};
pub use ops::*;
pub use scalar::{Number, Scalar, round_to_odd};
pub use scheme::Scheme;
pub use serial::FloatBits;
pub use size::*;
pub use task::*;
pub use types::*;
