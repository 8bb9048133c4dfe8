//! Running independent elementwise kernels as one launch: above all, an optimizer's updates.

use burnish_ir::{Op, Task, Use};
use rustc_hash::FxHashSet;

use super::memory::{Schedule, Slot};

/// A kernel of more elements takes longer than its launch, and may as well have its own. Updates
/// of state are exempt, since they need no memory that others could have reused.
const SMALL: usize = 1 << 18;
/// Keeping this many bytes alive for longer costs nothing to speak of.
const NEGLIGIBLE_BYTES: usize = 4 << 10;

pub(super) fn fuse(mut plan: Schedule) -> Schedule {
    let steps = std::mem::take(&mut plan.steps);
    let is_fixed = plan.written_over(&steps);
    let is_map = |task: &Task| {
        matches!(&task.op, Op::Fused(kernel) if kernel.axes.is_empty() && !kernel.can_fail())
            && task.outputs.iter().all(|output| !is_fixed[output.slot])
    };
    let is_update = |task: &Task| task.outputs.iter().all(|it| plan.state(it.slot).is_some());

    // An update that nothing reads can wait to the end, where it is in place, unless that would
    // keep a larger value alive.
    let read: FxHashSet<usize> = steps.iter().flat_map(|it| &it.inputs).map(|it| it.slot).collect();
    let bytes = |used: &Use| match plan.slots[used.slot] {
        Slot::Temporary { bytes, .. } => bytes,
        _ => 0,
    };
    let can_wait = |task: &Task| {
        let (held, written) = (task.inputs.iter().map(bytes), task.outputs.iter().map(bytes));
        is_map(task)
            && is_update(task)
            && task.outputs.iter().all(|output| !read.contains(&output.slot))
            && held.max().unwrap_or(0) <= written.sum::<usize>().max(NEGLIGIBLE_BYTES)
    };
    let (late, early): (Vec<Task>, Vec<Task>) = steps.into_iter().partition(can_wait);

    let (mut done, mut batch) = (Vec::new(), Batch::default());
    for task in early.into_iter().chain(late) {
        let is_small = task.outputs[0].operand.layout.numel() <= SMALL;
        let joins = is_map(&task) && (is_small || is_update(&task));
        if !joins || !batch.admits(&plan, &task) {
            done.extend(std::mem::take(&mut batch).finish());
        }
        if joins { batch.add(&plan, task) } else { done.push(task) }
    }
    done.extend(batch.finish());
    Schedule { steps: done, ..plan }
}

#[derive(Default)]
struct Batch {
    tasks: Vec<Task>,
    read: FxHashSet<usize>,
    /// With the inputs whose next values they are, which could not be in place if another part of
    /// the launch read them.
    written: FxHashSet<usize>,
}

impl Batch {
    fn admits(&self, plan: &Schedule, task: &Task) -> bool {
        let mut states = task.outputs.iter().filter_map(|output| plan.state(output.slot));
        task.inputs.iter().all(|read| !self.written.contains(&read.slot))
            && states.all(|input| !self.read.contains(&input))
    }

    fn add(&mut self, plan: &Schedule, task: Task) {
        self.read.extend(task.inputs.iter().map(|read| read.slot));
        for output in &task.outputs {
            self.written.extend([output.slot].into_iter().chain(plan.state(output.slot)));
        }
        self.tasks.push(task);
    }

    fn finish(mut self) -> Option<Task> {
        if self.tasks.len() < 2 {
            return self.tasks.pop();
        }
        let (mut kernels, mut inputs, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
        for task in self.tasks {
            let Op::Fused(kernel) = task.op else { unreachable!("only maps are added") };
            kernels.push(kernel);
            inputs.extend(task.inputs);
            outputs.extend(task.outputs);
        }
        Some(Task { op: Op::Horizontal(kernels), inputs, outputs })
    }
}
