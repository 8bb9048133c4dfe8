//! Running sums and products.

use std::marker::PhantomData;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use burnish_ir::{Arg, Cumulative, DType, KernelCall, ReduceOp, Result, Task};

use crate::executable::{CpuKernel, Launch};
use crate::memory;
use crate::threads::{self, Shared};

/// How many neighbouring lines run together. Their totals stay in the first-level cache.
const STRIP: usize = 512;

trait Element: Copy + Send + Sync + 'static {
    /// What the running total is kept in. A long float32 sum would otherwise drift.
    type Total: Copy + Default;

    fn widen(self) -> Self::Total;
    fn narrow(total: Self::Total) -> Self;
}

macro_rules! elements {
    ($($element:ty => $total:ty),+) => {$(
        impl Element for $element {
            type Total = $total;

            fn widen(self) -> $total {
                self.into()
            }

            fn narrow(total: $total) -> Self {
                total as Self
            }
        }
    )+};
}

elements!(f32 => f64, f64 => f64, i64 => i64);

impl CpuKernel for Cumulative {
    fn prepare(&self, _: &KernelCall, task: &Task) -> Box<dyn Launch> {
        let (input, out, axis) = (&task.inputs[0].operand, &task.outputs[0].operand, self.axis);
        let shape = &out.layout.shape;
        let sizes =
            [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()];
        let offsets = [input.layout.offset, out.layout.offset];
        macro_rules! plan {
            ($element:ty, $step:expr) => {
                Box::new(CumulativePlan::<$element, _> {
                    sizes,
                    offsets,
                    step: $step,
                    element: PhantomData,
                })
            };
        }
        match (self.function, out.dtype) {
            (ReduceOp::Sum, DType::F32) => plan!(f32, |total: f64, x: f32| total + f64::from(x)),
            (ReduceOp::Sum, DType::F64) => plan!(f64, |total: f64, x: f64| total + x),
            (ReduceOp::Sum, DType::I64) => plan!(i64, i64::wrapping_add),
            // In float32, so that it overflows where NumPy's does.
            (ReduceOp::Prod, DType::F32) => plan!(f32, |total: f64, x| f64::from(total as f32 * x)),
            (ReduceOp::Prod, DType::F64) => plan!(f64, |total: f64, x: f64| total * x),
            (ReduceOp::Prod, DType::I64) => plan!(i64, i64::wrapping_mul),
            other => unreachable!("no running {other:?}"),
        }
    }
}

struct CumulativePlan<T, F> {
    /// The elements before, along and after the axis.
    sizes: [usize; 3],
    offsets: [isize; 2],
    step: F,
    element: PhantomData<T>,
}

impl<T: Element, F: Fn(T::Total, T) -> T::Total + Send + Sync> Launch for CumulativePlan<T, F> {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let ([outer, len, inner], step) = (self.sizes, &self.step);
        let from = memory::address::<T>(&inputs[0], self.offsets[0]);
        let pointers = Shared::new((from, memory::address::<T>(&outputs[0], self.offsets[1])));
        let strips = inner.div_ceil(STRIP);
        let tasks = threads::task_count(outer * strips, 4 * outer * len * inner);
        threads::for_each(tasks, &|task| {
            // SAFETY: the caller's contract, and no two strips share an element.
            let run = |start: usize, count: usize| unsafe {
                let (from, to) = *pointers.get();
                (from_raw_parts(from.add(start), count), from_raw_parts_mut(to.add(start), count))
            };
            let mut totals = [T::Total::default(); STRIP];
            for strip in threads::share(outer * strips, tasks, task) {
                let (first, column) = (strip / strips * len * inner, strip % strips * STRIP);
                if inner == 1 {
                    let (from, to) = run(first, len);
                    let mut total = from[0].widen();
                    to[0] = from[0];
                    for (&x, out) in from[1..].iter().zip(&mut to[1..]) {
                        total = step(total, x);
                        *out = T::narrow(total);
                    }
                    continue;
                }
                for row in 0..len {
                    let (from, to) = run(first + row * inner + column, STRIP.min(inner - column));
                    for ((&x, out), total) in from.iter().zip(to).zip(&mut totals) {
                        *total = if row == 0 { x.widen() } else { step(*total, x) };
                        *out = T::narrow(*total);
                    }
                }
            }
        });
        Ok(())
    }
}
