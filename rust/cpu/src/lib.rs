//! The CPU backend: its memory, SIMD kernels and thread pool.

// Only x86-64 has more than one instruction set to choose from.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

mod attention;
mod block;
mod conv;
mod copy;
mod cumulative;
mod epilogue;
mod executable;
mod external;
mod finish;
mod fork;
mod fused;
mod journal;
mod loops;
mod math;
mod memory;
mod packed;
mod placement;
mod pool;
mod product;
mod quantized;
mod scatter;
mod simd;
mod softmax_tile;
mod sort;
mod threads;
mod widening;

use burnish_ir::{
    Backend, Buffer, DType, DenseArg, DenseOp, DeviceInfo, Executable, KernelOp, Layout,
    MemoryStats, Processor, Result, StateUpdate, Task, Use, kernel_as,
};

use self::executable::CpuKernel;
pub use memory::borrow;
pub use simd::prefetch;
pub use threads::{for_each, set_thread_count, stop_threads, task_count, thread_count};

pub struct Cpu;

impl Backend for Cpu {
    fn info(&self) -> DeviceInfo {
        let mut system = sysinfo::System::new();
        system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
        let brand = system.cpus().first().map(|cpu| cpu.brand().trim());
        DeviceInfo {
            name: brand.filter(|name| !name.is_empty()).unwrap_or(std::env::consts::ARCH).into(),
            memory: memory::capacity(),
            processor: Processor::Cpu { simd: simd::level().name(), threads: thread_count() },
        }
    }

    fn supports(&self, _: DType) -> bool {
        true
    }

    fn max_operands(&self) -> usize {
        usize::MAX
    }

    fn input_layout(&self, op: &KernelOp, shape: &[usize]) -> Option<Layout> {
        kernel_as!(op, CpuKernel).input_layout(shape)
    }

    fn result_layout(
        &self,
        op: &KernelOp,
        index: usize,
        shape: &[usize],
        inputs: &[Use],
    ) -> Layout {
        kernel_as!(op, CpuKernel).result_layout(index, shape, inputs)
    }

    fn takes_int8(&self) -> bool {
        true
    }

    fn multiplies_bf16(&self) -> bool {
        simd::has_fast_bf16()
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        memory::allocate(bytes)
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = memory::allocate(bytes.len())?;
        let start = buffer.host().expect("the buffer is in host memory");
        // SAFETY: the buffer is new, and at least as long as `bytes`.
        unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(buffer)
    }

    fn download(&self, buffer: &Buffer, start: usize, to: &mut [u8]) -> Result<()> {
        let first = buffer.host().expect("the buffer is in host memory");
        // SAFETY: these are the buffer's own bytes, which are not written while it is shared.
        let bytes = unsafe { std::slice::from_raw_parts(first, buffer.bytes()) };
        to.copy_from_slice(&bytes[start..][..to.len()]);
        Ok(())
    }

    fn prepare(
        &self,
        tasks: &[Task],
        scratch: &[Option<usize>],
        _: &[StateUpdate],
    ) -> Result<Box<dyn Executable>> {
        Ok(Box::new(executable::CpuExecutable::new(tasks, scratch)))
    }

    unsafe fn map_dense(
        &self,
        op: DenseOp,
        dtype: DType,
        inputs: &[DenseArg],
        len: usize,
    ) -> Result<Option<Buffer>> {
        // SAFETY: the contract is the same.
        unsafe { fused::map_dense(op, dtype, inputs, len) }
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn memory_stats(&self) -> Result<MemoryStats> {
        Ok(memory::stats())
    }

    fn empty_cache(&self) {
        memory::empty_cache();
    }
}
