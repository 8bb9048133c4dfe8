//! Scatter. Each element of the output belongs to one thread, so repeated indices are written in a
//! fixed order.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::OnceLock;

use burnish_ir::{Arg, DType, IndexRule, Layout, Operand, Result, Scatter};

use crate::executable::Launch;
use crate::journal::Journal;
use crate::product::Offsets;
use crate::threads::{self, Shared};
use crate::{memory, simd};

/// How many rows ahead to ask for one of the output, since the hardware cannot guess it.
const ROWS_AHEAD: usize = 6;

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
    /// along the values' innermost axes, and the stride within a line.
    streams: [(isize, Offsets, isize); 3],
    line: usize,
    /// Whether the lines lie along the indexed axis, so that no two meet in the output.
    are_apart: bool,
    /// From the old element and a value to the new element.
    combine: F,
    element: PhantomData<fn(T)>,
}

impl<T: Copy + 'static, F: Fn(T, T) -> T + Send + Sync + 'static> ScatterPlan<T, F> {
    fn boxed(how: Scatter, inputs: &[Operand], out: &Layout, combine: F) -> Box<dyn Launch> {
        let Scatter { axis, rule, .. } = how;
        let shape = &inputs[1].layout.shape;
        let mut target = Layout { shape: shape.clone(), ..out.clone() };
        target.strides[axis] = 0;
        let layouts = [&inputs[0].layout, &inputs[1].layout, &target];
        let leader = if layouts[1].is_broadcast() { out } else { layouts[1] };
        let mut order = leader.order();
        order.retain(|&mut at| shape[at] > 1);
        let inner = order.pop().unwrap_or(0);
        let mut line = shape[inner];
        let continues = |at: usize, line: usize| {
            let follows = |it: &&Layout| it.strides[at] == it.strides[inner] * line as isize;
            at != axis && inner != axis && layouts.iter().all(follows)
        };
        while let Some(&at) = order.last().filter(|&&at| continues(at, line)) {
            line *= shape[at];
            order.pop();
        }
        let stream = |l: &Layout| {
            (
                l.offset,
                order.iter().map(|&at| (shape[at], l.strides[at])).collect(),
                l.strides[inner],
            )
        };
        Box::new(ScatterPlan {
            rule,
            axis: (out.shape[axis], out.strides[axis]),
            streams: layouts.map(stream),
            line,
            are_apart: inner == axis,
            combine,
            element: PhantomData,
        })
    }
}

impl<T: Copy, F: Fn(T, T) -> T + Send + Sync> Launch for ScatterPlan<T, F> {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let write = |out: *mut T, values: *const T, len: usize| {
            // SAFETY: the caller's contract, and `visit` gives runs of the operands.
            let (out, values) =
                unsafe { (from_raw_parts_mut(out, len), from_raw_parts(values, len)) };
            out.iter_mut().zip(values).for_each(|(old, &new)| *old = (self.combine)(*old, new));
        };
        let (lines, size) = (self.streams[1].1.len(), self.axis.0);
        // Lines that may meet are all seen by each thread, which writes to its own positions alone.
        let parts = if self.are_apart {
            lines
        } else if self.is_by_rows() && self.line >= 16 {
            size
        } else {
            1
        };
        let tasks = threads::task_count(parts.min(threads::available()), 3 * lines * self.line);
        let (failures, starts) = (
            Vec::from_iter((0..tasks).map(|_| OnceLock::new())),
            Shared::new(self.starts(inputs, outputs)),
        );
        threads::for_each(tasks, &|task| {
            let own = threads::share(parts, tasks, task);
            let ranges = match self.are_apart {
                true => [own, 0..size],
                false => [0..lines, if tasks > 1 { own } else { 0..size }],
            };
            // SAFETY: the caller's contract, and no two tasks write the same element.
            if let Err(error) = unsafe { self.visit(*starts.get(), ranges, write) } {
                failures[task].get_or_init(|| error);
            }
        });
        failures.into_iter().find_map(OnceLock::into_inner).map_or(Ok(()), Err)
    }

    unsafe fn note(&self, inputs: &[Arg], outputs: &[Arg], journal: &mut Journal) -> Result<()> {
        let all = [0..self.streams[1].1.len(), 0..self.axis.0];
        // SAFETY: the caller's contract, and `visit` gives runs of the output.
        unsafe {
            self.visit(self.starts(inputs, outputs), all, |out, _, len| journal.keep(out, len))
        }
    }
}

impl<T, F> ScatterPlan<T, F> {
    /// Whether each line has one index, and is one run of the values and of the output.
    fn is_by_rows(&self) -> bool {
        self.streams.each_ref().map(|stream| stream.2) == [0, 1, 1]
    }

    fn starts(&self, inputs: &[Arg], outputs: &[Arg]) -> (*mut i64, *mut T, *mut T) {
        let [indices, values, out] = self.streams.each_ref().map(|stream| stream.0);
        let (indices, values) =
            (memory::address(&inputs[0], indices), memory::address(&inputs[1], values));
        (indices, values, memory::address(&outputs[0], out))
    }

    /// Calls `f` with each run of the output, the run of values that goes there, and their length.
    /// It takes these `lines`, and of whole rows only those that go to these `positions`.
    ///
    /// # Safety
    /// As [`Launch::run`], for the operands at these starts.
    #[inline(always)]
    unsafe fn visit(
        &self,
        (indices, values, out): (*mut i64, *mut T, *mut T),
        [lines, positions]: [Range<usize>; 2],
        mut f: impl FnMut(*mut T, *const T, usize),
    ) -> Result<()> {
        let ((size, stride), rule, is_by_rows) = (self.axis, self.rule, self.is_by_rows());
        let locate = |index| rule.locate(index, size).ok_or_else(|| rule.out_of_range(index, size));
        let steps = self.streams.each_ref().map(|stream| stream.2);
        let last = lines.end.saturating_sub(1);
        for line in lines {
            let start = |stream: usize| self.streams[stream].1.at(line);
            // SAFETY: the caller's contract, and each index is checked before it is used.
            unsafe {
                let (all_indices, indices) = (indices, indices.offset(start(0)));
                if is_by_rows {
                    let later =
                        *all_indices.offset(self.streams[0].1.at(last.min(line + ROWS_AHEAD)));
                    if positions.contains(&(later as usize)) {
                        let row =
                            out.wrapping_offset(start(2) + later as isize * stride).cast::<u8>();
                        let bytes = (self.line * size_of::<T>()).min(512);
                        (0..bytes).step_by(64).for_each(|at| simd::prefetch(row.wrapping_add(at)));
                    }
                    let position = locate(*indices)?;
                    if positions.contains(&position) {
                        let out = out.offset(start(2) + position as isize * stride);
                        f(out, values.offset(start(1)), self.line);
                    }
                    continue;
                }
                let (values, out) = (values.offset(start(1)), out.wrapping_offset(start(2)));
                for i in 0..self.line as isize {
                    let position = locate(*indices.offset(i * steps[0]))? as isize * stride;
                    f(out.offset(position + i * steps[2]), values.offset(i * steps[1]), 1);
                }
            }
        }
        Ok(())
    }
}
