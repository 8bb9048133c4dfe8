//! A program's kernels, and running them one by one.

use std::sync::Arc;

use burnish_ir::{Arg, Executable, Result, StateUpdate, Task, bail};
use cubecl_core::prelude::Client;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::choices::Candidate;
use crate::code::{Binding, GRID_WIDTH, Source};
use crate::device::{Gpu, Outcome};
use crate::faults::Access;
use crate::graph::Recorder;
use crate::kernels::{LaunchPlan, Pick, Shortcuts, plan_program};
use crate::launch::{Launch, Place, Step};
use crate::memory::Memory;
use crate::native::OPERAND_ALIGNMENT;

/// Work of this many groups is started at once, and does not wait for more to share a batch with.
const WORTH_STARTING: usize = 256;
const MAX_GROUPS: usize = GRID_WIDTH * 65_535;
/// It leaves room for a buffer that is bound from a little before its operand.
const MAX_NARROW_SPAN: usize = (1 << 31) - crate::memory::ALIGNMENT;

pub struct GpuExecutable {
    pub gpu: &'static Gpu,
    steps: Vec<Step>,
    shortcuts: Shortcuts,
    /// For each slot and then each of the kernels' scratch buffers, its bytes if it is ours.
    pub scratch: Vec<Option<usize>>,
    slots: usize,
    access: Access,
    /// The slots that a fault spoils: those that it writes, but for its state.
    results: Vec<usize>,
    recorder: Option<Mutex<Recorder>>,
    has_state: bool,
    pub picks: Vec<Pick>,
}

impl GpuExecutable {
    pub fn new(
        mut plan: LaunchPlan,
        tasks: &[Task],
        scratch: &[Option<usize>],
        states: &[StateUpdate],
    ) -> Result<GpuExecutable> {
        let (gpu, shortcuts) = (plan.gpu, plan_program(&mut plan, tasks, states));
        let bindings = || plan.steps.iter().flat_map(Step::bindings);
        if plan.steps.iter().any(|step| step.groups() > MAX_GROUPS) {
            bail!(OutOfMemory, "the operation is too large for one launch on {}", gpu.device);
        }
        // Without 64-bit addresses, a driver takes an element's index for a signed 32-bit number.
        let span = |binding: &Binding| binding.span.1.abs_diff(binding.span.0);
        if let Some(span) = bindings().map(span).find(|&span| span > MAX_NARROW_SPAN)
            && !gpu.capabilities.wide_addresses
        {
            bail!(
                OutOfMemory,
                "{} cannot compute with a tensor that spans {span} elements, of at most \
                 {MAX_NARROW_SPAN}; work on smaller slices of it",
                gpu.device
            );
        }
        let access =
            match bindings().filter(|it| it.source == Source::Faults).map(|it| it.written).max() {
                Some(true) => Access::Reports,
                Some(false) => Access::Reads,
                None => Access::None,
            };
        let mut is_result = vec![false; scratch.len()];
        tasks
            .iter()
            .flat_map(|task| &task.outputs)
            .for_each(|output| is_result[output.slot] = true);
        states.iter().for_each(|state| is_result[state.new] = false);
        let kernels = shortcuts.iter().filter(|shortcut| shortcut.is_none()).count();
        Ok(GpuExecutable {
            gpu,
            access,
            results: (0..scratch.len())
                .filter(|&at| is_result[at] && scratch[at].is_none())
                .collect(),
            recorder: Recorder::new(gpu, &plan.steps, kernels, scratch).map(Mutex::new),
            steps: plan.steps,
            has_state: !states.is_empty(),
            picks: plan.picks,
            shortcuts,
            scratch: scratch.iter().copied().chain(plan.scratch.into_iter().map(Some)).collect(),
            slots: scratch.len(),
        })
    }

    fn aligned_bindings(&self) -> impl Iterator<Item = &Binding> {
        self.steps.iter().flat_map(Step::bindings).filter(|binding| binding.needs_alignment)
    }

    pub fn needs_alignment(&self) -> bool {
        self.aligned_bindings().next().is_some()
    }

    pub fn is_aligned(&self, args: &[Option<Arg>]) -> bool {
        self.aligned_bindings().all(|binding| {
            let arg = if let Source::Slot(slot) = binding.source { args[slot] } else { None };
            let bytes = arg.map_or(0, |arg| arg.offset.unsigned_abs() * binding.element_size);
            bytes.is_multiple_of(OPERAND_ALIGNMENT)
        })
    }

    /// Memory for each of `self.scratch`.
    pub fn take_scratch(&self, is_workspace: bool) -> Result<Vec<Option<Arc<Memory>>>> {
        let take = |bytes: usize| self.gpu.pool.take(self.gpu, bytes, is_workspace);
        self.scratch.iter().map(|bytes| bytes.map(take).transpose()).collect()
    }

    /// The launches, with `places` laid out as `self.scratch`. Their kernels are loaded.
    pub fn calls(&self, places: &[Option<Place>]) -> Result<Vec<Launch>> {
        let find = |source| match source {
            Source::Slot(slot) => places[slot].expect("a slot that is used has a buffer"),
            Source::Scratch(index) => places[self.slots + index].expect("scratch is allocated"),
            Source::Faults => (&self.gpu.faults.record, 0),
        };
        let block = |slot| find(Source::Slot(slot)).0.id;
        let is_needed = |copy: &Option<_>| copy.is_none_or(|(from, to)| block(from) != block(to));
        let needed = self.steps.iter().zip(&self.shortcuts).filter(|(_, copy)| is_needed(copy));
        let calls: Vec<Launch> = needed.map(|(step, _)| step.bind(find)).collect();
        self.gpu.kernels.load(self.gpu, calls.iter().filter_map(Launch::call))?;
        Ok(calls)
    }

    /// Calls `issue`, which hands this program's work to the device in some form.
    fn around(&self, args: &[Option<Arg>], issue: impl FnOnce() -> Result<()>) -> Result<()> {
        let gpu = self.gpu;
        let buffers: SmallVec<[_; 8]> =
            args.iter().flatten().map(|it| Memory::of(it.buffer)).collect();
        let results = self.results.iter().filter_map(|&slot| args[slot]);
        let results: SmallVec<[_; 2]> = results.map(|it| Memory::of(it.buffer)).collect();
        gpu.faults.around(gpu, self.access, (&buffers, &results), || {
            let libraries = self.steps.iter().filter(|step| matches!(step, Step::Library(_)));
            gpu.counters.library_calls.add(libraries.count());
            issue()
        })
    }

    /// `work`, and then a submission if there is enough for one.
    fn started<W>(&self, work: W) -> impl FnOnce(&Client) -> Outcome<()> + Send + use<W>
    where
        W: FnOnce(&Client) -> Outcome<()> + Send,
    {
        let (gpu, groups) = (self.gpu, self.steps.iter().map(Step::groups).sum::<usize>());
        move |client| {
            work(client)?;
            if groups >= WORTH_STARTING { gpu.submissions.submit(client) } else { Ok(()) }
        }
    }

    /// Issues `work`, and waits until the driver has taken it.
    pub fn issue(
        &self,
        args: &[Option<Arg>],
        work: impl FnOnce(&Client) -> Outcome<()> + Send,
    ) -> Result<()> {
        self.around(args, || {
            // A result that the driver has refused must not reach any state.
            self.gpu.backlog.settle(self.gpu)?;
            self.gpu.launch(self.started(work))
        })
    }

    fn run_directly(&self, args: &[Option<Arg>], given: &[Option<Place>]) -> Result<()> {
        let (gpu, own) = (self.gpu, self.take_scratch(false)?);
        let calls = self.calls(&overlay(&own, given))?;
        gpu.counters.launches.add(calls.len());
        let work = move |client: &Client| Launch::queue(&calls, gpu, client).map(drop);
        match self.has_state || crate::trust::is_trying() {
            true => self.issue(args, work),
            false => self.around(args, || gpu.backlog.post(gpu, Box::new(self.started(work)))),
        }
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

impl Executable for GpuExecutable {
    unsafe fn run(&self, args: &[Option<Arg>]) -> Result<()> {
        self.gpu.check_usable()?;
        let given: Vec<Option<Place>> = args
            .iter()
            .map(|arg| arg.map(|arg| (&Memory::of(arg.buffer).block, arg.offset)))
            .collect();
        match &self.recorder {
            Some(recorder) if recorder.lock().replay(self, args, &given)? => Ok(()),
            _ => self.run_directly(args, &given),
        }
    }

    fn makers(&self) -> Vec<(usize, String)> {
        let others = self.picks.iter().filter(|pick| pick.candidate != Candidate::Own);
        others.map(|pick| (pick.task, pick.candidate.to_string())).collect()
    }
}
