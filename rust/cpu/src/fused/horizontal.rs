//! Several kernels without reductions, as one job for the threads.

use burnish_ir::{Arg, Result, Task};

use super::machine::{Bases, Machine};
use super::{FusedPlan, try_each};
use crate::executable::{Launch, operands};
use crate::threads::{self, Shared};

/// Each plan with its number of inputs.
pub struct HorizontalPlan(Vec<(FusedPlan, usize)>);

impl HorizontalPlan {
    pub fn new(task: &Task) -> HorizontalPlan {
        let plans = task.kernels().map(|(kernel, inputs, outputs)| {
            (FusedPlan::new(kernel, &operands(inputs), &operands(outputs)), inputs.len())
        });
        HorizontalPlan(plans.collect())
    }
}

impl Launch for HorizontalPlan {
    unsafe fn run(&self, mut inputs: &[Arg], mut outputs: &[Arg]) -> Result<()> {
        let bases = self.0.iter().map(|(plan, count)| {
            let (reads, writes);
            (reads, inputs) = inputs.split_at(*count);
            (writes, outputs) = outputs.split_at(plan.operands.len() - count);
            plan.bases(reads, writes)
        });
        let bases = Shared::new(bases.collect::<Vec<Bases>>());
        let work = self.0.iter().map(|(plan, _)| plan.work).fold(0, usize::saturating_add);
        let tasks = threads::task_count(usize::MAX, work);
        try_each(tasks, |task| {
            for (number, ((plan, _), bases)) in self.0.iter().zip(bases.get()).enumerate() {
                // A large kernel's pieces are spread over the tasks in order, so each thread has the
                // part of a weight that it has in a product. Small kernels are dealt out whole.
                let blocks = plan.tiling.kept.len();
                let pieces = threads::task_count(blocks, plan.work).min(tasks);
                let piece = (task * pieces + tasks - 1 - number % tasks) / tasks;
                if piece < pieces && (piece * tasks + number % tasks) / pieces == task {
                    let blocks = threads::share(blocks, pieces, piece);
                    // SAFETY: the caller's contract, and each piece belongs to one task.
                    unsafe { Machine::new(plan, bases, blocks.start).run_blocks(blocks.len())? };
                }
            }
            Ok(())
        })
    }
}
