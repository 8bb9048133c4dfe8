//! Fused kernels, and those of them that have no reduction.

use burnish_ir::{Fused, Level};

use super::steps::{Point, Steps, clamp};
use super::{Array, LaunchPlan, reduction};
use crate::code::{THREADS, when};

/// How many elements a thread takes at once. One load at a time does not fill the memory bus, but
/// more take longer to compile, so they are only for short kernels on many elements.
pub fn unrolling(fused: &Fused) -> usize {
    let is_large = fused.shape.iter().product::<usize>() >= 1 << 18;
    if is_large && fused.steps.len() <= 24 { 4 } else { 1 }
}

pub fn plan(plan: &mut LaunchPlan, fused: &Fused, inputs: &[Array], outputs: &[Array]) {
    let steps = Steps { fused, inputs, outputs };
    if !fused.axes.is_empty() {
        return reduction::plan(plan, steps);
    }
    let (walk, unroll) = (steps.walk(false), unrolling(fused));
    let groups = walk.len().div_ceil(THREADS * unroll);
    plan.kernel("map", groups, steps.reach(), |group, thread| {
        let (bound, first) = (steps.bind(), group * (THREADS * unroll) + thread);
        let evaluate = |turn: usize| {
            let (index, valid) = clamp(first + turn * THREADS, walk.len());
            let mut at = bound.point(walk.offsets(index), valid);
            for (_, step) in bound.outputs(Level::Element) {
                bound.value(step, &mut at, &[]);
            }
            at
        };
        // Every load comes before the first store, so an output may lie over an input.
        for at in (0..unroll).map(evaluate).collect::<Vec<Point>>() {
            when(at.valid, || (0..outputs.len()).for_each(|output| bound.store(output, &at)));
        }
    });
}
