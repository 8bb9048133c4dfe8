//! A program's kernels, and running them one by one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use burnish_ir::{Arg, Executable, Result, Task, bail};
use cubecl_core::prelude::Client;
use parking_lot::Mutex;

use crate::code::{GRID_WIDTH, Source};
use crate::device::{Gpu, Outcome};
use crate::graph::Recorder;
use crate::kernels::Plan;
use crate::launch::{Launch, Place, Step};
use crate::memory::Memory;
use crate::native::OPERAND_ALIGNMENT;

/// Work of this many groups is started at once, and does not wait for more to share a batch with.
const WORTH_STARTING: usize = 256;
const MAX_GROUPS: usize = GRID_WIDTH * 65_535;

pub struct Program {
    pub gpu: &'static Gpu,
    steps: Vec<Step>,
    /// For each step that only copies, the two slots. In place, it has nothing to do.
    copies: Vec<Option<(usize, usize)>>,
    /// For each slot and then each of the kernels' scratch buffers, its bytes if it is ours.
    pub scratch: Vec<Option<usize>>,
    slots: usize,
    can_fail: bool,
    recorder: Option<Mutex<Recorder>>,
    /// If some steps are a library's: the same on our kernels alone, for operands that it cannot take.
    portable: Option<Box<Program>>,
}

impl Program {
    pub fn new(gpu: &'static Gpu, tasks: &[Task], scratch: &[Option<usize>]) -> Result<Program> {
        let mut program = Program::planned(gpu, tasks, scratch, true)?;
        if program.library_steps().next().is_some() {
            program.portable = Some(Box::new(Program::planned(gpu, tasks, scratch, false)?));
        }
        Ok(program)
    }

    fn planned(
        gpu: &'static Gpu,
        tasks: &[Task],
        scratch: &[Option<usize>],
        with_libraries: bool,
    ) -> Result<Program> {
        let (mut plan, mut copies) =
            (Plan::new(gpu.abilities, with_libraries.then_some(gpu)), Vec::new());
        for task in tasks {
            plan.add(task);
            let copy = task.is_plain_copy().then(|| (task.inputs[0].slot, task.outputs[0].slot));
            copies.resize(plan.steps.len(), copy);
        }
        if plan.steps.iter().any(|step| step.groups() > MAX_GROUPS) {
            bail!(OutOfMemory, "the operation is too large for one launch on {}", gpu.device);
        }
        let mut bindings = plan.steps.iter().flat_map(Step::bindings);
        Ok(Program {
            gpu,
            can_fail: bindings.any(|binding| binding.source == Source::Faults),
            recorder: Recorder::new(gpu, &plan.steps, scratch).map(Mutex::new),
            steps: plan.steps,
            portable: None,
            copies,
            scratch: scratch.iter().copied().chain(plan.scratch.into_iter().map(Some)).collect(),
            slots: scratch.len(),
        })
    }

    fn library_steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().filter(|step| matches!(step, Step::Library(_)))
    }

    fn is_aligned(&self, given: &[Option<Place>]) -> bool {
        self.library_steps().flat_map(Step::bindings).all(|binding| {
            let place = if let Source::Slot(slot) = binding.source { given[slot] } else { None };
            let bytes = place.map_or(0, |(_, offset)| offset.unsigned_abs() * binding.element_size);
            bytes.is_multiple_of(OPERAND_ALIGNMENT)
        })
    }

    /// The launches, with `places` laid out as `self.scratch`. Their kernels are loaded.
    pub fn calls(&self, places: &[Option<Place>]) -> Result<Vec<Launch>> {
        let find = |source| match source {
            Source::Slot(slot) => places[slot].expect("a slot that is used has a buffer"),
            Source::Scratch(index) => places[self.slots + index].expect("scratch is allocated"),
            Source::Faults => (&self.gpu.faults, 0),
        };
        let block = |slot| find(Source::Slot(slot)).0.id;
        let is_needed = |copy: &Option<_>| copy.is_none_or(|(from, to)| block(from) != block(to));
        let needed = self.steps.iter().zip(&self.copies).filter(|(_, copy)| is_needed(copy));
        let calls: Vec<Launch> = needed.map(|(step, _)| step.bind(find)).collect();
        self.gpu.kernels.load(self.gpu, calls.iter().filter_map(Launch::call))?;
        Ok(calls)
    }

    /// Issues `work`, which is this program's in some form.
    pub fn issue(&self, work: impl FnOnce(&Client) -> Outcome<()> + Send) -> Result<()> {
        let groups: usize = self.steps.iter().map(Step::groups).sum();
        self.gpu.counters.library_calls.fetch_add(self.library_steps().count(), Relaxed);
        self.gpu.launch(|client| {
            self.gpu.may_have_faults.fetch_or(self.can_fail, Relaxed);
            work(client)?;
            if self.gpu.batches_work && groups >= WORTH_STARTING { client.flush() } else { Ok(()) }
        })
    }

    fn run_directly(&self, given: &[Option<Place>]) -> Result<()> {
        let gpu = self.gpu;
        let take = |bytes: &Option<usize>| bytes.map(|n| gpu.pool.take(gpu, n, false)).transpose();
        let own: Vec<Option<Arc<Memory>>> = self.scratch.iter().map(take).collect::<Result<_>>()?;
        let calls = self.calls(&overlay(&own, given))?;
        gpu.counters.launches.fetch_add(calls.len(), Relaxed);
        self.issue(|client| Launch::queue(&calls, client).map(drop))
    }
}

/// The start of each of `own`, and the `given` place where there is none.
pub fn overlay<'a>(
    own: &'a [Option<Arc<Memory>>],
    given: &[Option<Place<'a>>],
) -> Vec<Option<Place<'a>>> {
    let place = |(index, own): (usize, &'a Option<Arc<Memory>>)| {
        own.as_ref().map(|memory| (&memory.block, 0)).or_else(|| given[index])
    };
    own.iter().enumerate().map(place).collect()
}

impl Executable for Program {
    unsafe fn run(&self, args: &[Option<Arg>]) -> Result<()> {
        self.gpu.check_usable()?;
        let given: Vec<Option<Place>> = args
            .iter()
            .map(|arg| arg.map(|arg| (&Memory::of(arg.buffer).block, arg.offset)))
            .collect();
        let program = self.portable.as_deref().filter(|_| !self.is_aligned(&given)).unwrap_or(self);
        match &program.recorder {
            Some(recorder) if recorder.lock().replay(program, &given)? => Ok(()),
            _ => program.run_directly(&given),
        }
    }
}
