//! What a device offers to `core`.
//!
//! Backends trust what they are given, and never see rank 0 or an empty tensor.

use std::any::Any;
use std::sync::Arc;

use crate::{
    BinaryOp, DType, FastPath, KernelOp, Layout, Result, Scalar, StateUpdate, Task, UnaryOp, Use,
};

/// Untyped memory on a device.
pub trait Storage: Any + Send + Sync {
    fn bytes(&self) -> usize;

    /// The first byte, aligned for the dtype that it holds, if the host can address it.
    fn host(&self) -> Option<*mut u8>;

    /// False for borrowed memory, which is never written.
    fn is_owned(&self) -> bool;

    /// Another library is given its address, and cannot be kept from writing there.
    fn expose(&self) {}

    fn is_exposed(&self) -> bool {
        false
    }
}

/// Shared memory. It is written only while there is one reference to it.
pub type Buffer = Arc<dyn Storage>;

/// A buffer at run time. `offset`, in elements, adds to that of the operand's layout.
#[derive(Clone, Copy)]
pub struct Arg<'a> {
    pub buffer: &'a Buffer,
    pub offset: isize,
}

/// Tasks made ready to run.
pub trait Executable: Send + Sync {
    /// Runs or queues the tasks. It compiles and allocates before the first of them.
    ///
    /// # Safety
    /// `args` has an entry for each slot, with a buffer of this backend unless the slot is scratch
    /// or unused. Each covers its operands. Nothing else reads or writes an output meanwhile, and
    /// no output overlaps an input of its task unless its [`Op`](crate::Op) allows that.
    unsafe fn run(&self, args: &[Option<Arg>]) -> Result<()>;

    /// The number of each task whose kernel is not Burnish's, and whose it is.
    fn makers(&self) -> Vec<(usize, String)> {
        Vec::new()
    }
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
    Cpu { simd: &'static str, threads: usize },
    Gpu {
        driver: String,
        software: bool,
        /// The fast paths that have been tried, each with the reason that it is off, if it is.
        verdicts: Vec<(FastPath, std::result::Result<(), String>)>,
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
/// fault in that work is then raised once on the thread that issued it, by its next `download`,
/// `synchronize` or `check_indices`, and once on each other thread that uses what it has spoiled.
pub trait Backend: Send + Sync {
    fn info(&self) -> DeviceInfo;

    fn supports(&self, dtype: DType) -> bool;

    /// The most inputs and outputs that a fused kernel may have.
    fn max_operands(&self) -> usize;

    /// The dense layout that an input of `op` must have, or `None` if any will do.
    fn input_layout(&self, op: &KernelOp, shape: &[usize]) -> Option<Layout>;

    /// The dense layout in which `op` writes its result `index`.
    fn result_layout(&self, op: &KernelOp, index: usize, shape: &[usize], inputs: &[Use])
    -> Layout;

    /// Whether products and attention may have 16-bit operands and results.
    fn takes_halves(&self) -> bool {
        false
    }

    /// Whether the second factor of a plain matmul or convolution may be int8, under that precision.
    fn takes_int8(&self) -> bool {
        false
    }

    /// Whether it gains from knowing that a product's factors are bfloat16 values.
    fn multiplies_bf16(&self) -> bool {
        false
    }

    /// Whether `path` works here. Its first use tries it.
    fn trusts(&self, _path: FastPath) -> bool {
        true
    }

    /// Memory whose contents are initialised but arbitrary.
    fn allocate(&'static self, bytes: usize) -> Result<Buffer>;

    /// A copy of `bytes`.
    fn upload(&'static self, bytes: &[u8]) -> Result<Buffer>;

    /// Fills `to` with a buffer's bytes from `start` on.
    fn download(&self, buffer: &Buffer, start: usize, to: &mut [u8]) -> Result<()>;

    /// `scratch` has an entry for each slot: its bytes, if the backend is to provide it. A backend
    /// that finds faults late leaves `states` as they were until it has raised them.
    fn prepare(
        &'static self,
        tasks: &[Task],
        scratch: &[Option<usize>],
        states: &[StateUpdate],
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

    /// Calls `f` with the device's CUDA stream and the address of each buffer, on the thread that
    /// has its context, and after all earlier work has been queued there.
    fn on_cuda_stream(
        &self,
        _buffers: &[Buffer],
        _f: &mut (dyn FnMut(usize, &[u64]) + Send),
    ) -> Result<()> {
        crate::bail!(Device, "expected a CUDA device")
    }

    /// The address of a buffer on a CUDA device, once it is written. Another library may use it for
    /// as long as the second result is kept.
    fn lend_cuda(&'static self, _buffer: &Buffer) -> Result<(u64, Box<dyn Send>)> {
        crate::bail!(Device, "expected a CUDA device")
    }

    /// A copy of another library's memory, which is free again once this returns.
    ///
    /// # Safety
    /// `address` is memory of this CUDA device, of so many `bytes`.
    unsafe fn copy_cuda(&'static self, _address: u64, _bytes: usize) -> Result<Buffer> {
        crate::bail!(Device, "expected a CUDA device")
    }

    /// Raises any fault in this thread's work so far. It waits only if there may be one.
    fn check_indices(&self) -> Result<()> {
        Ok(())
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
