//! Several kernels without reductions, as one.
//!
//! Each group works for one of them. Those with the same steps, such as an optimizer's updates,
//! share their arithmetic, and only their loads and stores are written out for each.

use std::ops::Range;

use burnish_ir::{DType, StepOp};

use super::LaunchPlan;
use super::elementwise::{decode, held};
use super::steps::{Steps, clamp};
use crate::code::{Local, THREADS, Term, Var, size, when, word};
use crate::launch::Step;

/// The most bytes that a launch passes. Vulkan promises this many, and CUDA twice as many.
const MAX_PARAMETER_BYTES: usize = 16 << 10;
/// A buffer's address and length, and room for padding.
const BYTES_PER_BUFFER: usize = 24;

pub fn plan(plan: &mut LaunchPlan, parts: Vec<Steps>) {
    let is_alike =
        |a: &Steps, b: &Steps| a.fused.steps == b.fused.steps && a.fused.outputs == b.fused.outputs;
    let mut kinds: Vec<Vec<Steps>> = Vec::new();
    let mut buffers = 0;
    for part in parts {
        let own = part.inputs.len() + part.outputs.len();
        if buffers + own > plan.capabilities.max_buffers {
            launch(plan, &std::mem::take(&mut kinds));
            buffers = 0;
        }
        buffers += own;
        match kinds.iter_mut().find(|kind| is_alike(&kind[0], &part)) {
            Some(kind) => kind.push(part),
            None => kinds.push(vec![part]),
        }
    }
    launch(plan, &kinds);
}

fn launch(plan: &mut LaunchPlan, kinds: &[Vec<Steps>]) {
    // The first group of each part, and then their number.
    let mut starts = vec![0];
    for part in kinds.iter().flatten() {
        starts.push(
            starts[starts.len() - 1] + part.fused.shape.iter().product::<usize>().div_ceil(THREADS),
        );
    }
    let reach = kinds.iter().flatten().map(|part| part.reach()).fold(0, usize::max);
    plan.kernel("maps", starts[starts.len() - 1], reach, |group, thread| {
        let mut starts = &starts[..];
        for parts in kinds {
            let is_own = group.ge(size(starts[0])) & group.lt(size(starts[parts.len()]));
            when(is_own, || write(parts, starts, group, thread));
            starts = &starts[parts.len()..];
        }
    });
    // Parts with many axes take many parameters, which are counted only once they are written.
    let is_too_large = |step: &mut Step| {
        matches!(step, Step::Kernel(it)
            if 4 * it.parameters.len() + BYTES_PER_BUFFER * it.bindings.len() > MAX_PARAMETER_BYTES)
    };
    let parts = kinds.concat();
    if parts.len() > 1 && plan.steps.pop_if(is_too_large).is_some() {
        parts.chunks(parts.len().div_ceil(2)).for_each(|half| self::plan(plan, half.to_vec()));
    }
}

/// Writes `body` for each of `parts`, and runs it for the one that `group` belongs to.
fn choose(group: Var, starts: &[usize], parts: Range<usize>, body: &impl Fn(usize)) {
    if parts.len() == 1 {
        return body(parts.start);
    }
    let middle = parts.start + parts.len() / 2;
    let is_before = group.lt(size(starts[middle]));
    when(is_before, || choose(group, starts, parts.start..middle, body));
    when(!is_before, || choose(group, starts, middle..parts.end, body));
}

fn write(parts: &[Steps], starts: &[usize], group: Var, thread: Var) {
    let (first, steps) = (parts[0], &parts[0].fused.steps);
    let (inputs, streams) = (first.inputs.len(), first.inputs.len() + first.outputs.len());
    let blank =
        |dtype: DType| Local::new(if dtype == DType::Bool { group.ne(0) } else { 0.of(dtype) });
    // What a part hands to the shared code: the bits of each load, each other value that has no
    // operands, where each output goes, and whether the thread has an element.
    let leaves = steps.iter().enumerate().filter_map(|(index, step)| match step.op {
        StepOp::Load(_) => Some((index, blank(held(step.dtype.bits())))),
        StepOp::Scalar(_) | StepOp::Index(_) => Some((index, blank(held(step.dtype)))),
        _ => None,
    });
    let leaves: Vec<(usize, Local)> = leaves.collect();
    let (offsets, valid): (Vec<_>, _) =
        ((inputs..streams).map(|_| blank(word())).collect(), blank(DType::Bool));

    choose(group, starts, 0..parts.len(), &|part| {
        let (walk, bound) =
            (parts[part].walk(false), parts[part].bind_some(|stream| stream < inputs));
        let (index, within) = clamp((group - size(starts[part])) * THREADS + thread, walk.len());
        let mut at = bound.point(walk.offsets(index), within);
        for &(step, local) in &leaves {
            let value = bound.value(step, &mut at, &[]);
            local.set(at.bits[step].map_or(value, |bits| bits.to(held(bits.dtype))));
        }
        offsets.iter().zip(&at.offsets[inputs..]).for_each(|(local, &offset)| local.set(offset));
        valid.set(within);
    });

    let bound = first.bind_some(|_| false);
    let offsets = std::iter::repeat_n(group, inputs).chain(offsets.iter().map(|local| local.get()));
    let mut at = bound.point(offsets.collect(), valid.get());
    for &(step, local) in &leaves {
        let (mut value, dtype) = (local.get(), steps[step].dtype);
        if let StepOp::Load(_) = steps[step].op {
            let bits = *at.bits[step].insert(value.to(dtype.bits()));
            value = decode(bits, dtype);
        }
        at.values[step] = Some(value);
    }
    for &step in &first.fused.outputs {
        bound.value(step, &mut at, &[]);
        at.bits[step] = Some(bound.bits(step, &at));
    }
    when(at.valid, || {
        choose(group, starts, 0..parts.len(), &|part| {
            let bound = parts[part].bind_some(|stream| stream >= inputs);
            (0..streams - inputs).for_each(|output| bound.store(output, &at));
        });
    });
}
