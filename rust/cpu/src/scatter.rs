//! Scatter. It runs on one thread, so repeated indices are written in a fixed order.

use std::marker::PhantomData;

use burnish_ir::{Arg, DType, IndexRule, Layout, Operand, Result, Scatter};

use crate::executable::Launch;
use crate::journal::Journal;
use crate::memory;
use crate::product::Offsets;

pub fn plan(how: Scatter, inputs: &[Operand], out: &Operand) -> Box<dyn Launch> {
    let (dtype, out) = (out.dtype, &out.layout);
    match (how.adds, dtype.size()) {
        (true, _) if dtype == DType::F32 => ScatterPlan::boxed(how, inputs, out, |a: f32, b| a + b),
        (true, _) if dtype == DType::F64 => ScatterPlan::boxed(how, inputs, out, |a: f64, b| a + b),
        (true, 4) => ScatterPlan::boxed(how, inputs, out, u32::wrapping_add),
        (true, 8) => ScatterPlan::boxed(how, inputs, out, u64::wrapping_add),
        (false, 1) => ScatterPlan::boxed(how, inputs, out, |_, new: u8| new),
        (false, 2) => ScatterPlan::boxed(how, inputs, out, |_, new: u16| new),
        (false, 4) => ScatterPlan::boxed(how, inputs, out, |_, new: u32| new),
        (false, 8) => ScatterPlan::boxed(how, inputs, out, |_, new: u64| new),
        _ => unreachable!("{dtype} is widened before it is added"),
    }
}

struct ScatterPlan<T, F> {
    rule: IndexRule,
    /// The size and stride of the output's indexed axis.
    axis: (usize, isize),
    /// For the indices, the values and the output: the first offset, the offsets of the lines
    /// along the last axis that is longer than 1, and the stride within a line.
    streams: [(isize, Offsets, isize); 3],
    line: usize,
    /// From the old element and a value to the new element.
    combine: F,
    element: PhantomData<fn(T)>,
}

impl<T: Copy + 'static, F: Fn(T, T) -> T + Send + Sync + 'static> ScatterPlan<T, F> {
    fn boxed(how: Scatter, inputs: &[Operand], out: &Layout, combine: F) -> Box<dyn Launch> {
        let Scatter { axis, rule, .. } = how;
        let shape = &inputs[1].layout.shape;
        let inner = shape.iter().rposition(|&size| size > 1).unwrap_or(0);
        let mut target = Layout { shape: shape.clone(), ..out.clone() };
        target.strides[axis] = 0;
        let stream = |l: &Layout| (l.offset, l.axes().take(inner).collect(), l.strides[inner]);
        Box::new(ScatterPlan {
            rule,
            axis: (out.shape[axis], out.strides[axis]),
            streams: [&inputs[0].layout, &inputs[1].layout, &target].map(stream),
            line: shape[inner],
            combine,
            element: PhantomData,
        })
    }
}

impl<T: Copy, F: Fn(T, T) -> T + Send + Sync> Launch for ScatterPlan<T, F> {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let write = |out: *mut T, values: *const T, len: usize| {
            // SAFETY: the caller's contract, and `visit` gives runs of the operands.
            (0..len)
                .for_each(|i| unsafe { *out.add(i) = (self.combine)(*out.add(i), *values.add(i)) });
        };
        // SAFETY: the caller's contract.
        unsafe { self.visit(inputs, outputs, write) }
    }

    unsafe fn note(&self, inputs: &[Arg], outputs: &[Arg], journal: &mut Journal) -> Result<()> {
        // SAFETY: the caller's contract, and `visit` gives runs of the output.
        unsafe { self.visit(inputs, outputs, |out, _, len| journal.keep(out, len)) }
    }
}

impl<T, F> ScatterPlan<T, F> {
    /// Calls `f` with each run of the output, the run of values that goes there, and their length.
    ///
    /// # Safety
    /// As [`Launch::run`].
    #[inline(always)]
    unsafe fn visit(
        &self,
        inputs: &[Arg],
        outputs: &[Arg],
        mut f: impl FnMut(*mut T, *const T, usize),
    ) -> Result<()> {
        let ((size, stride), rule) = (self.axis, self.rule);
        let locate = |index| match rule.locate(index, size) {
            Some(position) => Ok(position as isize * stride),
            None => Err(rule.out_of_range(index, size)),
        };
        let steps = self.streams.each_ref().map(|stream| stream.2);
        for line in 0..self.streams[1].1.len() {
            let starts = self.streams.each_ref().map(|(start, lines, _)| start + lines.at(line));
            let indices = memory::address::<i64>(&inputs[0], starts[0]);
            let values = memory::address::<T>(&inputs[1], starts[1]);
            let out = memory::address::<T>(&outputs[0], starts[2]);
            // SAFETY: the caller's contract, and each index is checked before it is used.
            unsafe {
                if steps == [0, 1, 1] {
                    f(out.offset(locate(*indices)?), values, self.line);
                    continue;
                }
                for i in 0..self.line as isize {
                    let position = locate(*indices.offset(i * steps[0]))?;
                    f(out.offset(position + i * steps[2]), values.offset(i * steps[1]), 1);
                }
            }
        }
        Ok(())
    }
}
