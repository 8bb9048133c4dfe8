//! Scatter-add. It runs on one thread, so repeated indices add up in a fixed order.

use std::marker::PhantomData;

use burnish_ir::{Arg, IndexRule, Layout, Operand, Result};

use crate::memory;
use crate::product::Offsets;
use crate::program::Launch;
use crate::simd::Real;

pub struct Plan<T> {
    rule: IndexRule,
    /// The size and stride of the output's indexed axis.
    axis: (usize, isize),
    /// For the indices, the values and the output: the first offset, the offsets of the lines
    /// along the last axis that is longer than 1, and the stride within a line.
    streams: [(isize, Offsets, isize); 3],
    line: usize,
    element: PhantomData<T>,
}

impl<T> Plan<T> {
    pub fn new(axis: usize, rule: IndexRule, inputs: &[Operand], out: &Layout) -> Self {
        let shape = &inputs[1].layout.shape;
        let inner = shape.iter().rposition(|&size| size > 1).unwrap_or(0);
        let mut target = Layout { shape: shape.clone(), ..out.clone() };
        target.strides[axis] = 0;
        let stream = |l: &Layout| (l.offset, l.axes().take(inner).collect(), l.strides[inner]);
        Plan {
            rule,
            axis: (out.shape[axis], out.strides[axis]),
            streams: [&inputs[0].layout, &inputs[1].layout, &target].map(stream),
            line: shape[inner],
            element: PhantomData,
        }
    }
}

impl<T: Real> Launch for Plan<T> {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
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
                    let out = out.offset(locate(*indices)?);
                    (0..self.line).for_each(|i| *out.add(i) += *values.add(i));
                    continue;
                }
                for i in 0..self.line as isize {
                    let position = locate(*indices.offset(i * steps[0]))?;
                    *out.offset(position + i * steps[2]) += *values.offset(i * steps[1]);
                }
            }
        }
        Ok(())
    }
}
