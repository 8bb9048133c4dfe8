//! Leaving a program's state as it was while the record holds a fault.
//!
//! A state in new memory gets its old elements back at the end. One that may be written in place is
//! written only after the last task that can fail, so those stores are skipped. The exception is a
//! scatter, which keeps what it writes over in a journal.

use burnish_ir::{DType, Op, StateUpdate, Task};

use super::{Array, LaunchPlan, Run, scatter};
use crate::code::Source;

/// For each step, the two slots that leave it nothing to do if they are one block.
pub type Shortcuts = Vec<Option<(usize, usize)>>;

fn run(state: &StateUpdate) -> Run {
    Run { from: state.old, to: state.new, dtype: state.dtype, len: state.len }
}

/// Adds all of `tasks`.
pub fn plan(plan: &mut LaunchPlan, tasks: &[Task], states: &[StateUpdate]) -> Shortcuts {
    let (in_place, apart): (Vec<&StateUpdate>, Vec<_>) =
        states.iter().partition(|it| it.may_be_in_place);
    let in_place: rustc_hash::FxHashMap<_, _> =
        in_place.into_iter().map(|it| (it.new, it)).collect();
    let scatters = tasks.iter().filter(|task| matches!(task.op, Op::Scatter(_)));
    let mut is_restored: rustc_hash::FxHashSet<_> =
        scatters.map(|task| task.outputs[0].slot).collect();
    let scattered = is_restored.clone();
    let last_scatter = tasks.iter().rposition(|task| matches!(task.op, Op::Scatter(_)));

    let (mut shortcuts, mut journals) = (Shortcuts::new(), Vec::new());
    for (at, task) in tasks.iter().enumerate() {
        let mut written: Vec<&StateUpdate> =
            task.outputs.iter().filter_map(|output| in_place.get(&output.slot).copied()).collect();
        if let (Op::Scatter(how), [_]) = (&task.op, &written[..]) {
            let (inputs, out) = (Array::of_all(&task.inputs), Array::of(&task.outputs[0]));
            let len = inputs[1].layout.numel();
            let journal = [DType::U64, out.dtype].map(|dtype| plan.lasting_scratch(dtype, len));
            scatter::save(plan, *how, &inputs, &out, &journal);
            journals.push((out, journal));
        }
        // The copy that comes before a scatter has to be made in any case.
        let is_copy =
            |state: &&StateUpdate| task.is_plain_copy() && task.inputs[0].slot == state.old;
        let may_fail_yet = last_scatter.is_some_and(|last| at <= last);
        written.retain(|state| !(scattered.contains(&state.new) && may_fail_yet || is_copy(state)));
        shortcuts.resize(plan.steps.len(), None);
        // If the old memory is not free to be written over, skipped stores would leave garbage.
        for state in written.iter().filter(|state| is_restored.insert(state.new)) {
            plan.copy(&[run(state)], true);
            shortcuts.resize(plan.steps.len(), Some((state.old, state.new)));
        }
        plan.guarded = written.iter().map(|state| Source::Slot(state.new)).collect();
        plan.add(task);
        plan.guarded.clear();
        let copy = task.is_plain_copy().then(|| (task.inputs[0].slot, task.outputs[0].slot));
        shortcuts.resize(plan.steps.len(), copy);
    }
    journals.iter().rev().for_each(|(out, journal)| scatter::undo(plan, out, journal));
    plan.copy(&apart.into_iter().map(run).collect::<Vec<_>>(), true);
    shortcuts.resize(plan.steps.len(), None);
    shortcuts
}
