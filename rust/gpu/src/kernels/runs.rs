//! A fused kernel whose threads each take a *run* of neighbouring elements.
//!
//! An operand that is dense along the runs, and aligned, is moved a run at a time. The others are
//! read and written by the element.

use burnish_ir::{DType, Level, StepOp};

use super::math::to_halves;
use super::steps::{Bound, Point, Steps};
use super::walk::Walk;
use crate::code::{Packed, Var, WIDEST_ACCESS, offset, when};

#[derive(Clone)]
pub struct Runs {
    pub len: usize,
    /// With an index for each run.
    pub walk: Walk,
    /// For each stream, its stride within a run and whether it is moved a run at a time.
    streams: Vec<(isize, bool)>,
}

impl Runs {
    /// Of one element each.
    pub fn single(steps: Steps, walk: Walk) -> Runs {
        Runs { len: 1, walk, streams: vec![(0, false); steps.layouts().count()] }
    }

    /// As long as suits `walk`, which is nested in `outer`.
    pub fn new(steps: Steps, walk: Walk, outer: Option<&Walk>) -> Runs {
        Runs::up_to(usize::MAX, steps, walk, outer)
    }

    /// The same, of at most `most` elements, which is a power of two.
    pub fn up_to(most: usize, steps: Steps, walk: Walk, outer: Option<&Walk>) -> Runs {
        let Steps { fused, inputs, .. } = steps;
        let is_moved = |stream: usize| match stream.checked_sub(inputs.len()) {
            None => fused.steps.iter().all(|step| match step.op {
                StepOp::Load(input) => input != stream || step.level == Level::Element,
                StepOp::Gather { input, .. } => input != stream,
                _ => true,
            }),
            Some(output) => {
                fused.outputs.get(output).is_some_and(|&at| fused.steps[at].level == Level::Element)
            }
        };
        let streams = 0..steps.layouts().count();
        let is_dense = |stream: &usize| is_moved(*stream) && walk.innermost(*stream).1 == 1;
        let sizes = streams.clone().filter(is_dense).map(|stream| steps.array(stream).dtype.size());
        let wanted = sizes.max().map_or(1, |size| (WIDEST_ACCESS / size).clamp(4, 8));
        let len = wanted.min(most).min(1 << walk.innermost(0).0.trailing_zeros());
        let runs = walk.clone().in_runs(len);
        let is_packed = |stream: usize| {
            is_dense(&stream)
                && [&runs].into_iter().chain(outer).all(|it| it.is_aligned(stream, len))
        };
        if len < 4 || !is_packed(steps.leader()) {
            return Runs::single(steps, walk);
        }
        let streams = streams.map(|stream| (walk.innermost(stream).1, is_packed(stream))).collect();
        Runs { len, walk: runs, streams }
    }

    /// Declares the buffers in the kernel that is being written.
    pub fn bind<'a>(&self, steps: Steps<'a>) -> BoundRuns<'a> {
        self.bind_from(0, steps)
    }

    /// Declares only those of the streams from `first` on.
    pub fn bind_from<'a>(&self, first: usize, steps: Steps<'a>) -> BoundRuns<'a> {
        let bound =
            steps.bind_some(|stream| stream >= first && !self.streams[stream].1).with_scalars();
        let streams = self.streams.iter().enumerate().map(|(stream, &(stride, is_packed))| {
            let packed =
                (is_packed && stream >= first).then(|| steps.array(stream).packed(self.len));
            ((stride != 0 && !is_packed).then(|| offset(stride)), packed)
        });
        BoundRuns { bound, len: self.len, streams: streams.collect() }
    }
}

pub struct BoundRuns<'a> {
    pub bound: Bound<'a>,
    len: usize,
    /// For each stream, its stride if it moves element by element, or else its runs if it has any.
    streams: Vec<(Option<Var>, Option<Packed>)>,
}

impl BoundRuns<'_> {
    /// The first `count` points of the run that begins at `offsets`.
    pub fn points(&self, offsets: &[Var], valid: Var, count: usize) -> Vec<Point> {
        let point = |at: usize| {
            let moved = |(&first, &(stride, _)): (&Var, &(Option<Var>, _))| {
                stride.filter(|_| at > 0).map_or(first, |stride| first + stride * at)
            };
            self.bound.point(offsets.iter().zip(&self.streams).map(moved).collect(), valid)
        };
        (0..count).map(point).collect()
    }

    /// All of them, with what is loaded a run at a time.
    pub fn load(&self, offsets: &[Var], valid: Var) -> Vec<Point> {
        let mut points = self.points(offsets, valid, self.len);
        for (step, input) in self.bound.steps.loads() {
            let run = self.streams[input].1.map(|packed| packed.load(offsets[input], self.len));
            for (at, bits) in points.iter_mut().zip(run.into_iter().flatten()) {
                at.bits[step] = Some(bits);
            }
        }
        points
    }

    /// Stores some outputs, whose values are known throughout `run`.
    pub fn store(&self, outputs: &[usize], run: &[Point]) {
        if !outputs.is_empty() {
            when(run[0].valid, || outputs.iter().for_each(|&output| self.store_one(output, run)));
        }
    }

    fn store_one(&self, output: usize, run: &[Point]) {
        let Steps { fused, inputs, outputs } = self.bound.steps;
        let (step, stream, dtype) =
            (fused.outputs[output], inputs.len() + output, outputs[output].dtype);
        let Some(packed) = self.streams[stream].1 else {
            return run.iter().for_each(|at| self.bound.store(output, at));
        };
        let index = run[0].offsets[stream];
        if matches!(dtype, DType::F16 | DType::BF16) && run[0].bits[step].is_none() {
            let round = |pair: &[Point; 2]| {
                to_halves(
                    pair.each_ref().map(|at| self.bound.unrounded(step, at)),
                    dtype,
                    self.bound.steps.is_computed(step),
                )
            };
            return packed
                .store_words(index, &run.as_chunks().0.iter().map(round).collect::<Vec<_>>());
        }
        packed.store(index, &run.iter().map(|at| self.bound.bits(step, at)).collect::<Vec<_>>());
    }
}
