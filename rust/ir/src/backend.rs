//! What a device offers to `core`.
//!
//! Backends trust what they are given, and never see rank 0 or an empty tensor.

use std::sync::Arc;

use crate::{
    BinaryOp, Conv, ConvKind, DType, Fused, IndexRule, Layout, PoolKind, Result, Scalar, UnaryOp,
    Window,
};

/// Untyped memory on a device.
pub trait Storage: Send + Sync {
    fn bytes(&self) -> usize;

    /// The first byte, aligned for the dtype that it holds, if the host can address it.
    fn host(&self) -> Option<*mut u8>;

    /// False for borrowed memory, which is never written.
    fn is_owned(&self) -> bool;
}

/// Shared memory. It is written only while there is one reference to it.
pub type Buffer = Arc<dyn Storage>;

/// How a launch sees one of its buffers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub dtype: DType,
    pub layout: Layout,
}

/// A buffer at run time. `offset`, in elements, adds to that of the operand's layout.
#[derive(Clone, Copy)]
pub struct Arg<'a> {
    pub buffer: &'a Buffer,
    pub offset: isize,
}

/// Work done on a product before it is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epilogue {
    /// Adds a third input: a contiguous vector along the columns, or the output channels.
    pub bias: bool,
    pub relu: bool,
}

/// One launch. Inputs may have any layout unless stated. Only a fused kernel sees halves.
#[derive(Clone, Debug)]
pub enum Op {
    /// A kernel without reductions may write over an input that it reads with the same layout.
    Fused(Fused),
    /// `(index, values)`, added into the output, which already holds the starting values.
    ScatterAdd { axis: usize, rule: IndexRule },
    /// The output is contiguous.
    Matmul(Epilogue),
    /// The output is channels-last; for a weight gradient, it is `(window.., in, out)` in memory.
    Conv(ConvKind, Arc<Conv>, Epilogue),
    /// Inputs and output are channels-last.
    Pool(PoolKind, Arc<Window>),
}

/// An [`Op`] made ready for operands of fixed dtypes and layouts.
pub trait Launch: Send + Sync {
    /// # Safety
    /// Each buffer belongs to this backend and covers its operand. Nothing else reads or writes
    /// an output meanwhile, and no output overlaps an input unless its [`Op`] allows that.
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()>;
}

#[derive(Clone, Copy)]
pub enum DenseOp {
    Unary(UnaryOp),
    Binary(BinaryOp),
}

/// An operand of [`Backend::map_dense`]: consecutive elements, or one value for all.
#[derive(Clone, Copy)]
pub enum DenseArg<'a> {
    Run(Arg<'a>),
    Scalar(Scalar),
}

pub struct DeviceInfo {
    pub name: String,
    pub memory: u64,
    pub dtypes: Vec<DType>,
    /// The vector instructions in use.
    pub simd: &'static str,
    pub threads: usize,
}

/// In bytes. `reserved` counts what is in use and what is kept for reuse.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryStats {
    pub in_use: usize,
    pub peak: usize,
    pub reserved: usize,
}

pub trait Backend: Send + Sync {
    fn info(&self) -> DeviceInfo;

    /// Memory whose contents are initialised but arbitrary.
    fn allocate(&self, bytes: usize) -> Result<Buffer>;

    fn prepare(&self, op: &Op, inputs: &[Operand], outputs: &[Operand]) -> Result<Box<dyn Launch>>;

    /// A shortcut for one small elementwise op on `len` elements, with nothing to prepare.
    /// `None` means that the caller has to take the general path.
    ///
    /// # Safety
    /// Each run belongs to this backend and covers `len` elements of `dtype`.
    unsafe fn map_dense(
        &self,
        op: DenseOp,
        dtype: DType,
        inputs: &[DenseArg],
        len: usize,
    ) -> Result<Option<Buffer>>;

    fn synchronize(&self) -> Result<()>;

    fn memory_stats(&self) -> MemoryStats;

    /// Returns the memory kept for reuse to the system.
    fn empty_cache(&self);
}
