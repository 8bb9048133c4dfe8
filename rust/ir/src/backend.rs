//! What a device offers to `core`.
//!
//! Backends trust what they are given, and never see rank 0 or an empty tensor.

use std::any::Any;
use std::sync::Arc;

use crate::{
    Attention, AttentionPart, BinaryOp, Conv, ConvKind, DType, Fused, Layout, PoolKind, Precision,
    ReduceOp, Result, Scalar, Scatter, StepOp, UnaryOp, Window,
};

/// Untyped memory on a device.
pub trait Storage: Any + Send + Sync {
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

/// One launch. Inputs may have any layout unless stated. Only a fused kernel computes with halves.
#[derive(Clone, Debug)]
pub enum Op {
    /// A kernel without reductions may write over an input that it reads with the same layout.
    Fused(Fused),
    /// `(index, values)`, written into the output, which already holds the starting values.
    Scatter(Scatter),
    /// Along an axis. Input and output are contiguous.
    Cumulative(ReduceOp, usize),
    /// Input and output are contiguous.
    ArgSort,
    /// The output is contiguous.
    Matmul(Precision, Epilogue),
    /// The output is channels-last; for a weight gradient, it is `(in, window.., out)` in memory.
    Conv(ConvKind, Arc<Conv>, Epilogue),
    /// Inputs and output are channels-last.
    Pool(PoolKind, Arc<Window>),
    /// With an output for each of these parts, whose rows are contiguous.
    Attention(Attention, Vec<AttentionPart>),
}

/// An operand in one of a program's slots of memory.
#[derive(Clone)]
pub struct Use {
    pub slot: usize,
    pub operand: Operand,
}

/// One step of a program.
#[derive(Clone)]
pub struct Task {
    pub op: Op,
    pub inputs: Vec<Use>,
    pub outputs: Vec<Use>,
}

impl Task {
    /// Whether it only moves its input, with the same strides, and so has nothing to do in place.
    pub fn is_plain_copy(&self) -> bool {
        let Op::Fused(kernel) = &self.op else { return false };
        matches!(kernel.steps[..], [step] if step.op == StepOp::Load(0))
    }
}

/// Tasks made ready to run.
pub trait Executable: Send + Sync {
    /// Runs or queues the tasks. It compiles and allocates before the first of them.
    ///
    /// # Safety
    /// `args` has an entry for each slot, with a buffer of this backend unless the slot is scratch
    /// or unused. Each covers its operands. Nothing else reads or writes an output meanwhile, and
    /// no output overlaps an input of its task unless the [`Op`] allows that.
    unsafe fn run(&self, args: &[Option<Arg>]) -> Result<()>;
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
    pub processor: Processor,
}

pub enum Processor {
    /// With the vector instructions in use.
    Cpu {
        simd: &'static str,
        threads: usize,
    },
    Gpu {
        driver: String,
        software: bool,
    },
}

/// In bytes. `reserved` counts what is in use and what is kept for reuse.
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryStats {
    pub in_use: usize,
    pub peak: usize,
    pub reserved: usize,
}

/// A device. Its work may run after the call that issued it has returned, but always in order. A
/// fault in that work is then raised once, by the next `download` or `synchronize`.
pub trait Backend: Send + Sync {
    fn info(&self) -> DeviceInfo;

    fn supports(&self, dtype: DType) -> bool;

    /// The most inputs and outputs that a fused kernel may have.
    fn max_operands(&self) -> usize;

    /// Memory whose contents are initialised but arbitrary.
    fn allocate(&'static self, bytes: usize) -> Result<Buffer>;

    /// A copy of `bytes`.
    fn upload(&'static self, bytes: &[u8]) -> Result<Buffer>;

    /// Fills `to` with a buffer's bytes from `start` on.
    fn download(&self, buffer: &Buffer, start: usize, to: &mut [u8]) -> Result<()>;

    /// `scratch` has an entry for each slot: its bytes, if the backend is to provide it.
    fn prepare(
        &'static self,
        tasks: &[Task],
        scratch: &[Option<usize>],
    ) -> Result<Box<dyn Executable>>;

    /// A shortcut for one small elementwise op on `len` elements, with nothing to prepare.
    /// `None` means that the caller has to take the general path.
    ///
    /// # Safety
    /// Each run belongs to this backend and covers `len` elements of `dtype`.
    unsafe fn map_dense(
        &self,
        _op: DenseOp,
        _dtype: DType,
        _inputs: &[DenseArg],
        _len: usize,
    ) -> Result<Option<Buffer>> {
        Ok(None)
    }

    fn synchronize(&self) -> Result<()>;

    fn memory_stats(&self) -> Result<MemoryStats>;

    /// Returns the memory kept for reuse to the system.
    fn empty_cache(&self);

    /// How often it has done some things that results do not show, for tests and benchmarks.
    fn counters(&self) -> Vec<(&'static str, usize)> {
        Vec::new()
    }
}
