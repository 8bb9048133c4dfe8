//! Joining neighbouring launches, once their layouts are known.
//!
//! Fusion works on shapes, so it stops at a reshape or a transpose. Here it shows whether two
//! kernels go through memory alike. That also gives a product the elementwise kernel after it as an
//! epilogue, and puts reductions over the same axes side by side.

use burnish_ir::{Backend, Op, Task};

use super::memory::{Output, Schedule};
use super::merge::merge;

/// How many launches back one is tried with. It bounds how much longer a value can come to live.
const REACH: usize = 6;
/// The most steps of a kernel, loads included, and of one that follows a product.
const MAX_STEPS: usize = 160;
const MAX_EPILOGUE_STEPS: usize = 52;

struct Fuser<'a> {
    plan: &'a Schedule,
    backend: &'a dyn Backend,
    /// For each slot, how often tasks and the program's caller read it.
    reads: Vec<usize>,
    /// Whether each slot is written by steps that must stay as they are.
    is_fixed: Vec<bool>,
    done: Vec<Task>,
}

pub(super) fn fuse(mut plan: Schedule, backend: &dyn Backend) -> Schedule {
    let steps = std::mem::take(&mut plan.steps);
    let mut reads = vec![0; plan.slots.len()];
    steps.iter().flat_map(|step| &step.inputs).for_each(|read| reads[read.slot] += 1);
    for output in &plan.outputs {
        if let Output::Stored(stored) = output {
            reads[stored.slot] += 1;
        }
    }
    let is_fixed = plan.written_over(&steps);
    let mut fuser = Fuser { plan: &plan, backend, reads, is_fixed, done: Vec::new() };
    for step in steps {
        fuser.done.push(step);
        let mut at = Some(fuser.done.len() - 1);
        while let Some(second) = at {
            let mut firsts = (second.saturating_sub(REACH)..second).rev();
            at = firsts.find_map(|first| fuser.join(first, second));
        }
    }
    plan.steps = fuser.done;
    plan
}

fn feeds(first: &Task, second: &Task) -> bool {
    second.inputs.iter().any(|read| first.outputs.iter().any(|output| output.slot == read.slot))
}

impl Fuser<'_> {
    /// A task that writes state is left alone, since it can be in place only if it cannot fail.
    fn is_free(&self, task: &Task) -> bool {
        task.outputs.iter().all(|it| !self.is_fixed[it.slot] && self.plan.state(it.slot).is_none())
    }

    fn fits(&self, task: &Task) -> bool {
        let steps_fit = match &task.op {
            Op::Fused(kernel) => kernel.steps.len() <= MAX_STEPS,
            Op::Kernel(call) => {
                call.epilogue.iter().all(|it| it.kernel.steps.len() <= MAX_EPILOGUE_STEPS)
            }
            Op::Horizontal(_) | Op::Scatter(_) => true,
        };
        steps_fit && task.inputs.len() + task.outputs.len() <= self.backend.max_operands()
    }

    /// Joins the tasks at two positions if it can, and gives the position of the result.
    fn join(&mut self, first: usize, second: usize) -> Option<usize> {
        let (a, between, b) =
            (&self.done[first], &self.done[first + 1..second], &self.done[second]);
        let is_fused = |task: &Task| matches!(task.op, Op::Fused(_));
        let is_near = between.iter().all(is_fused);
        let can_rise = between.iter().all(|task| !feeds(task, b));
        let can_sink = is_near && between.iter().all(|task| !feeds(a, task));
        let is_related = is_near || feeds(a, b);
        if !(is_fused(b)
            && is_related
            && (can_rise || can_sink)
            && self.is_free(a)
            && self.is_free(b))
        {
            return None;
        }
        // One piece of a concatenation is not all that its reader needs.
        let is_partial =
            |slot: usize| self.plan.is_pieced(slot) && b.inputs.iter().any(|it| it.slot == slot);
        if a.outputs.iter().any(|output| is_partial(output.slot)) {
            return None;
        }
        let own_reads = |slot: usize| b.inputs.iter().filter(|read| read.slot == slot).count();
        let task =
            merge(a, b, |slot| self.reads[slot] > own_reads(slot), self.backend.takes_halves())
                .filter(|it| self.fits(it))?;

        a.inputs.iter().chain(&b.inputs).for_each(|read| self.reads[read.slot] -= 1);
        task.inputs.iter().for_each(|read| self.reads[read.slot] += 1);
        let (kept, removed) = if can_rise { (first, second) } else { (second, first) };
        self.done[kept] = task;
        self.done.remove(removed);
        Some(if can_rise { first } else { second - 1 })
    }
}
