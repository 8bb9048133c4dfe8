//! Fused kernels, and those of them that have no reduction.

use burnish_ir::{Fused, Level};

use super::runs::Runs;
use super::steps::{Steps, clamp};
use super::{Array, LaunchPlan, reduction, transpose};
use crate::code::THREADS;
use crate::code::ptx::WARP;

/// A kernel of at most this many steps is limited by memory, and quick to compile.
pub const SHORT: usize = 24;

pub fn is_large(plan: &LaunchPlan, fused: &Fused) -> bool {
    fused.shape.iter().product::<usize>() >= plan.capabilities.large
}

pub fn plan(plan: &mut LaunchPlan, fused: &Fused, inputs: &[Array], outputs: &[Array]) {
    let steps = Steps { fused, inputs, outputs };
    if !fused.axes.is_empty() {
        return reduction::plan(plan, steps);
    }
    let (walk, is_large) = (steps.walk(false), is_large(plan, fused));
    if is_large && transpose::plan(plan, steps, &walk).is_some() {
        return;
    }
    let runs = match is_large && fused.steps.len() <= 4 * SHORT {
        true => Runs::new(steps, walk, None),
        false => Runs::single(steps, walk),
    };
    // One load at a time does not fill the memory bus, but more take longer to compile.
    let turns = match runs.len {
        _ if !is_large || fused.steps.len() > SHORT => 1,
        1 => 4,
        _ if runs.walk.len() < 2 * THREADS * plan.capabilities.groups => 1,
        _ if fused.steps.len() > SHORT / 3 => 2,
        _ => 4,
    };
    let groups = runs.walk.len().div_ceil(THREADS * turns);
    // The largest maps are worth a kernel without bounds, where every group is full.
    let is_whole = runs.len > 1 && turns == 4 && runs.walk.len().is_multiple_of(THREADS * turns);
    // In a small group a thread may have many registers, which a long formula of scalars needs.
    let threads = if runs.walk.len() == 1 { WARP } else { THREADS };
    plan.kernel_of("map", [groups, threads], steps.reach(), |group, thread| {
        let (memory, first) = (runs.bind(steps), group * (THREADS * turns) + thread);
        let evaluate = |turn: usize| {
            let index = first + turn * THREADS;
            let (index, valid) =
                if is_whole { (index, index.eq(index)) } else { clamp(index, runs.walk.len()) };
            let mut run = memory.load(&runs.walk.offsets(index), valid);
            for (_, step) in memory.bound.outputs(Level::Element) {
                run.iter_mut().for_each(|at| _ = memory.bound.value(step, at, &[]));
            }
            run
        };
        // Every load comes before the first store, so an output may lie over an input.
        for run in (0..turns).map(evaluate).collect::<Vec<_>>() {
            memory.store(&Vec::from_iter(0..outputs.len()), &run);
        }
    });
}
