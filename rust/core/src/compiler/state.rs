//! Preparing a plan for a backend that finds a bad index only after the program has run.
//!
//! Such a backend gives each state its old value back, so the next value needs a slot of its own.

use burnish_ir::{Fused, Layout, Op, StateUpdate, Task, Use};

use super::Target;
use super::memory::{Output, Schedule, Slot};

/// Each state that gets new elements: its input, and the output that holds them.
fn updated<'a>(
    plan: &'a Schedule,
    targets: &'a [Target],
) -> impl Iterator<Item = (usize, usize, &'a Use)> {
    let pairs = targets.iter().zip(&plan.outputs).enumerate();
    pairs.filter_map(|(output, pair)| match pair {
        (&Target::State(input), Output::Stored(next)) if next.slot != input => {
            Some((input, output, next))
        }
        _ => None,
    })
}

/// Copies each next value that lies in an input, in a constant, or in another state's slot.
pub(super) fn separate(mut plan: Schedule, targets: &[Target]) -> Schedule {
    let shared =
        updated(&plan, targets).filter(|&(input, _, next)| plan.state(next.slot) != Some(input));
    let shared: Vec<_> =
        shared.map(|(input, output, next)| (input, output, next.clone())).collect();
    for (input, output, from) in shared {
        let (dtype, layout) =
            (from.operand.dtype, Layout { offset: 0, ..from.operand.layout.clone() });
        let op = Op::Fused(Fused::copy(&layout.shape, dtype, dtype));
        let mut to = Use { slot: plan.slots.len(), ..from.clone() };
        plan.slots
            .push(Slot::Temporary { bytes: layout.numel() * dtype.size(), state: Some(input) });
        to.operand.layout = layout;
        plan.steps.push(Task { op, inputs: vec![from], outputs: vec![to.clone()] });
        plan.outputs[output] = Output::Stored(to);
    }
    plan
}

/// For a plan that has been through [`separate`], and whose slots have then been shared.
pub(super) fn updates(plan: &Schedule, targets: &[Target]) -> Vec<StateUpdate> {
    let update = |(old, _, next): (usize, usize, &Use)| StateUpdate {
        old,
        new: next.slot,
        dtype: next.operand.dtype,
        len: next.operand.layout.numel(),
        may_be_in_place: plan.state(next.slot).is_some(),
    };
    updated(plan, targets).map(update).collect()
}
