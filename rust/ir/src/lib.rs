//! Plain data that Burnish's core and its backends share: dtypes, layouts, errors, the
//! primitives, a fused kernel's description, and the [`Backend`] trait.

mod backend;
pub mod cost;
mod device;
mod dtype;
mod error;
mod fast_path;
mod fits;
mod kernel;
mod layout;
mod prim;
mod scalar;
mod scheme;
mod task;

pub use backend::{
    Arg, Backend, Buffer, DenseArg, DenseOp, DeviceInfo, Executable, MemoryStats, Processor,
    Storage,
};
pub use device::{Device, DeviceKind};
pub use dtype::{DType, Kind};
pub use error::{Detail, Error, ErrorKind, Result, Tuple};
pub use fast_path::FastPath;
pub use fits::{ERF_FAR, ERF_NEAR};
pub use kernel::{Fused, Level, Step, StepOp};
pub use layout::{Axes, Dims, Layout, Strides};
pub use prim::{
    Attention, AttentionPart, BinaryOp, Conv, ConvKind, IndexRule, PoolKind, Precision, Prim,
    ReduceOp, Region, Scatter, UnaryOp, View, Window,
};
pub use scalar::{Number, Scalar, f16_from_f64};
pub use scheme::Scheme;
pub use task::{Epilogue, Followed, Op, Operand, StateUpdate, Task, Use};
