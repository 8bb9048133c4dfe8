//! Burnish without Python: tensors, operations, autodiff, tracing and the compiler.
//!
//! An operation in [`ops`] checks its arguments and hands primitives to `dispatch`, which records
//! them while [`jit`] traces, runs them otherwise, and notes them on the tape of [`autodiff`].
//! On the way, complex operands become pairs of reals, and those of [`batch`] get their extra axis.

pub mod autodiff;
pub mod batch;
pub mod calls;
mod compiler;
pub mod composite;
pub mod device;
mod dispatch;
mod eager;
mod graph;
mod host;
mod in_place;
pub mod interrupt;
pub mod jit;
mod lru;
pub mod ops;
pub mod precision;
pub mod profile;
pub mod program;
mod scope;
mod tensor;
mod value;
pub mod weights;

pub use burnish_cpu::prefetch;
pub use burnish_ir::{
    Axes, BinaryOp, DType, Detail, Device, DeviceKind, Dims, Error, ErrorKind, ExternalKernel,
    FloatBits, Function, HostArray, Kind, Layout, MAX_RANK, Number, Precision, Processor, Quantity,
    Real, Relation, Result, Size, Sizes, Symbols, Tuple, Type, Typed, Types, bail, error, sizes,
};
pub use eager::{LongCallHook, set_long_call_hook};
pub use host::Host;
pub use scope::{is_tracing, untraced};
pub use tensor::Tensor;
pub use value::Value;
