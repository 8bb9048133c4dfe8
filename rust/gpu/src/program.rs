//! A program with kernels that it may have to exchange: for faster ones, once those have been timed,
//! or for portable ones, in a call whose operands are not aligned.

use std::cmp::Reverse;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use burnish_ir::{Arg, Executable, Result, StateUpdate, Task, cost};
use parking_lot::{Mutex, RwLock};

use crate::device::Gpu;
use crate::executable::GpuExecutable;
use crate::kernels::{LaunchPlan, Pick, Selection};
use crate::{timing, trust};

/// A program that has run this often keeps coming back.
const RECURRING: usize = 8;

pub fn prepare(
    gpu: &'static Gpu,
    tasks: &[Task],
    scratch: &[Option<usize>],
    states: &[StateUpdate],
) -> Result<Box<dyn Executable>> {
    let planned =
        GpuExecutable::new(LaunchPlan::new(gpu, Selection::Best), tasks, scratch, states)?;
    let mut open: Vec<Pick> =
        planned.picks.iter().filter(|it| it.contest.is_some()).cloned().collect();
    if open.is_empty() && !planned.needs_alignment() {
        return Ok(Box::new(planned));
    }
    open.sort_by_key(|pick| Reverse(cost::work(&tasks[pick.task])));
    Ok(Box::new(Program {
        gpu,
        tasks: tasks.to_vec(),
        scratch: scratch.to_vec(),
        states: states.to_vec(),
        best: RwLock::new(Arc::new(planned)),
        portable: OnceLock::new(),
        open: open.into(),
        runs: 0.into(),
    }))
}

struct Program {
    gpu: &'static Gpu,
    tasks: Vec<Task>,
    scratch: Vec<Option<usize>>,
    states: Vec<StateUpdate>,
    best: RwLock<Arc<GpuExecutable>>,
    portable: OnceLock<Result<GpuExecutable>>,
    /// The tasks that have yet to be timed, the largest first.
    open: Mutex<Vec<Pick>>,
    runs: AtomicUsize,
}

impl Program {
    fn planned(&self, selection: Selection) -> Result<GpuExecutable> {
        let plan = LaunchPlan::new(self.gpu, selection);
        GpuExecutable::new(plan, &self.tasks, &self.scratch, &self.states)
    }

    fn improve(&self) {
        let Some(mut open) = self.open.try_lock().filter(|open| !open.is_empty()) else { return };
        let (gpu, choices) = (self.gpu, &self.gpu.choices);
        choices.within_budget(|has_time| {
            let mut has_changed = false;
            open.retain(|pick| {
                let contest = pick.contest.as_ref().expect("it is open");
                if choices.winner(contest).is_none() && has_time() {
                    choices.settle(contest, timing::winner(gpu, &self.tasks[pick.task], contest));
                    gpu.counters.timed.add(1);
                }
                let winner = choices.winner(contest);
                has_changed |= winner.is_some_and(|winner| winner != pick.candidate);
                winner.is_none()
            });
            if let Some(Ok(planned)) = has_changed.then(|| self.planned(Selection::Best)) {
                let _replaced = std::mem::replace(&mut *self.best.write(), Arc::new(planned));
            }
        });
    }
}

impl Executable for Program {
    unsafe fn run(&self, args: &[Option<Arg>]) -> Result<()> {
        self.gpu.check_usable()?;
        if self.runs.fetch_add(1, Relaxed) >= RECURRING && !trust::is_trying() {
            self.improve();
        }
        let best = self.best.read().clone();
        let program = match best.is_aligned(args) {
            true => &*best,
            false => {
                let portable = self.portable.get_or_init(|| self.planned(Selection::Portable));
                portable.as_ref().map_err(Clone::clone)?
            }
        };
        // SAFETY: the caller's contract.
        unsafe { program.run(args) }
    }

    fn makers(&self) -> Vec<(usize, String)> {
        self.best.read().makers()
    }
}
