//! The CPU backend: Burn Flex's storage, with our own SIMD kernels and thread pool.

// Only x86-64 has more than one instruction set to choose from.
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

mod conv;
mod copy;
mod fork;
mod fused;
mod loops;
mod math;
mod memory;
mod pool;
mod product;
mod scatter;
mod simd;
mod threads;

use burnish_ir::{
    Backend, Buffer, DType, DenseArg, DenseOp, DeviceInfo, Launch, MemoryStats, Op, Operand, Result,
};

pub use memory::borrow;
pub use threads::{set_thread_count, thread_count};

pub struct Cpu;

impl Backend for Cpu {
    fn info(&self) -> DeviceInfo {
        let mut system = sysinfo::System::new();
        system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
        let brand = system.cpus().first().map(|cpu| cpu.brand().trim());
        DeviceInfo {
            name: brand.filter(|name| !name.is_empty()).unwrap_or(std::env::consts::ARCH).into(),
            memory: memory::capacity(),
            dtypes: DType::ALL.to_vec(),
            simd: simd::level().name(),
            threads: thread_count(),
        }
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        memory::allocate(bytes)
    }

    fn prepare(&self, op: &Op, inputs: &[Operand], outputs: &[Operand]) -> Result<Box<dyn Launch>> {
        Ok(match op {
            Op::Fused(kernel) => Box::new(fused::Plan::new(kernel, inputs, outputs)),
            _ if outputs[0].dtype == DType::F32 => prepare_real::<f32>(op, inputs, &outputs[0]),
            _ => prepare_real::<f64>(op, inputs, &outputs[0]),
        })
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

    fn memory_stats(&self) -> MemoryStats {
        memory::stats()
    }

    fn empty_cache(&self) {
        memory::empty_cache();
    }
}

/// Prepares one of the hand-written kernels, which exist for float32 and float64.
fn prepare_real<T: simd::Real>(op: &Op, inputs: &[Operand], output: &Operand) -> Box<dyn Launch> {
    assert_eq!(output.dtype, T::DTYPE);
    let out = &output.layout;
    match op {
        Op::Matmul(epilogue) => Box::new(product::Matmul::<T>::new(inputs, out, *epilogue)),
        Op::Conv(kind, conv, epilogue) => {
            Box::new(conv::Plan::<T>::new(*kind, conv, inputs, out, *epilogue))
        }
        Op::Pool(kind, window) => Box::new(pool::Plan::<T>::new(*kind, window, inputs, out)),
        Op::ScatterAdd { axis, rule } => {
            Box::new(scatter::Plan::<T>::new(*axis, *rule, inputs, out))
        }
        Op::Fused(_) => unreachable!("fused kernels are generated"),
    }
}
