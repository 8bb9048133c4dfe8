//! Replaying a program's launches as one captured graph.
//!
//! A graph's addresses are fixed. Parameters and other state that is updated in place keep theirs,
//! and the graph uses those. A slot that *moves* from call to call, such as a batch or a result,
//! gets a stand-in, which one kernel fills before the graph and one empties after it. If a slot
//! that the graph uses has moved all the same, that call launches its kernels one by one, and a
//! later one captures again. Capturing runs nothing, so state advances once in each call.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use burnish_ir::{Arg, DType, ErrorKind, FastPath, Result};
use cubecl_core::client::Graph;
use cubecl_core::prelude::Client;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::code::Source;
use crate::device::{Gpu, Outcome};
use crate::executable::{GpuExecutable, overlay};
use crate::kernels::{self, LaunchPlan, Run, Selection};
use crate::launch::{Call, Launch, Place, Step};
use crate::memory::Memory;
use crate::native::Pin;

/// With fewer kernels, a graph and its copies save no launch.
const MIN_KERNELS: usize = 4;
/// A device copies about this many bytes in the time of one launch.
const BYTES_PER_LAUNCH: usize = 1 << 20;
/// A program stops capturing after this many failures.
const MAX_FAILURES: usize = 3;

/// A block's id, and an offset.
type Address = Option<(u64, isize)>;

/// A device's graphs, which it drops when memory is short.
#[derive(Default)]
pub struct Graphs {
    by_recorder: Mutex<FxHashMap<u64, Arc<Captured>>>,
    /// No graph keeps anything in its own memory between replays, so they all share it.
    workspace: Mutex<Vec<Weak<Memory>>>,
}

impl Graphs {
    pub fn clear(&self) {
        let graphs = std::mem::take(&mut *self.by_recorder.lock());
        drop(graphs);
    }

    fn set(&self, recorder: u64, graph: Option<Arc<Captured>>) {
        let mut graphs = self.by_recorder.lock();
        let old = match graph {
            Some(graph) => graphs.insert(recorder, graph),
            None => graphs.remove(&recorder),
        };
        // Dropping a graph may wait for CubeCL's thread, which may want this lock.
        drop(graphs);
        drop(old);
    }

    /// Distinct blocks of workspace, of at least these sizes.
    fn borrow(
        &self,
        gpu: &'static Gpu,
        sizes: &[Option<usize>],
    ) -> Result<Vec<Option<Arc<Memory>>>> {
        let mut spare: Vec<Arc<Memory>> = {
            let mut workspace = self.workspace.lock();
            workspace.retain(|memory| memory.strong_count() > 0);
            workspace.iter().filter_map(Weak::upgrade).collect()
        };
        spare.sort_by_key(|memory| memory.block.size);
        let mut take = |bytes: usize| {
            let at = spare.partition_point(|memory| memory.block.size < bytes);
            if spare.get(at).is_some_and(|memory| memory.block.size / 4 <= bytes) {
                return Ok(spare.remove(at));
            }
            let memory = gpu.pool.take(gpu, bytes, true)?;
            self.workspace.lock().push(Arc::downgrade(&memory));
            Ok(memory)
        };
        sizes.iter().map(|bytes| bytes.map(&mut take).transpose()).collect()
    }
}

struct Captured {
    graph: Graph,
    _pins: Mutex<Vec<Pin>>,
    /// Where each slot has to be, unless it has a stand-in.
    addresses: Vec<Address>,
    /// Scratch memory and stand-ins.
    own: Vec<Option<Arc<Memory>>>,
    /// The copies in and out. Slot `2 n` is the program's slot `n`, and `2 n + 1` its stand-in.
    before: Vec<Step>,
    after: Vec<Step>,
}

/// How a program uses a slot that its caller gives, and where that has been.
#[derive(Clone, Copy, Default)]
struct Slot {
    /// How many bytes are used, and in what units if it is only read.
    bytes: usize,
    unit: usize,
    written: bool,
    /// Whether some element lies before the first, as in a flipped view.
    reaches_back: bool,
    last: Address,
    /// A bit for each recent call, set if it had moved.
    moves: u32,
}

impl Slot {
    fn is_restless(self) -> bool {
        self.moves.count_ones() >= 2
    }
}

/// Decides when a program is captured.
pub struct Recorder {
    gpu: &'static Gpu,
    id: u64,
    slots: Vec<Slot>,
    kernels: usize,
    work: usize,
    calls: usize,
    failures: usize,
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if !self.gpu.is_forked() {
            self.gpu.graphs.set(self.id, None);
        }
    }
}

impl Recorder {
    /// `kernels` of the `steps` are launched in every run.
    pub fn new(
        gpu: &'static Gpu,
        steps: &[Step],
        kernels: usize,
        scratch: &[Option<usize>],
    ) -> Option<Recorder> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let work = steps.iter().map(Step::work).fold(0, usize::saturating_add);
        // A graph cannot be cut into submissions, and beside so much work launches cost nothing.
        if !gpu.has_graphs || kernels < MIN_KERNELS || gpu.submissions.parts(work) > 1 {
            return None;
        }
        let mut slots = vec![Slot::default(); scratch.len()];
        for binding in steps.iter().flat_map(Step::bindings) {
            if let Source::Slot(slot) = binding.source
                && scratch[slot].is_none()
            {
                let slot = &mut slots[slot];
                slot.bytes = slot.bytes.max(binding.span.1.max(0) as usize * binding.element_size);
                slot.unit = binding.element_size;
                slot.written |= binding.written;
                slot.reaches_back |= binding.span.0 < 0;
            }
        }
        let id = NEXT.fetch_add(1, Relaxed);
        Some(Recorder { gpu, id, slots, kernels, work, calls: 0, failures: 0 })
    }

    /// Runs the program as a graph, or says that it has to run directly.
    pub fn replay(
        &mut self,
        program: &GpuExecutable,
        args: &[Option<Arg>],
        given: &[Option<Place>],
    ) -> Result<bool> {
        for (slot, place) in self.slots.iter_mut().zip(given).filter(|(slot, _)| slot.unit > 0) {
            let address = place.map(|(block, offset)| (block.id, offset));
            slot.moves = slot.moves << 1 | u32::from(self.calls > 0 && address != slot.last);
            slot.last = address;
        }
        self.calls += 1;
        let fits = |captured: &Arc<Captured>| {
            let mut slots = captured.addresses.iter().zip(&self.slots);
            slots.all(|(address, slot)| address.is_none() || *address == slot.last)
        };
        let known = self.gpu.graphs.by_recorder.lock().get(&self.id).cloned();
        let captured = match known.filter(fits) {
            Some(captured) => captured,
            None => {
                self.gpu.graphs.set(self.id, None);
                let Some(captured) = self.capture(program, given)? else { return Ok(false) };
                captured
            }
        };

        let find = |source| match source {
            Source::Slot(slot) if slot % 2 == 0 => given[slot / 2].expect("the slot is used"),
            Source::Slot(slot) => (&captured.own[slot / 2].as_ref().expect("a stand-in").block, 0),
            _ => unreachable!("copies use only slots"),
        };
        let copies = captured.before.iter().chain(&captured.after);
        let copies: Vec<Launch> = copies.map(|step| step.bind(find)).collect();
        self.gpu.kernels.load(self.gpu, copies.iter().filter_map(Launch::call))?;
        let (before, after) = copies.split_at(captured.before.len());
        self.gpu.counters.launches.add(copies.len());
        self.gpu.counters.replays.add(1);
        crate::trust::note_use(FastPath::Graphs);
        program.issue(args, |client| {
            Launch::queue(before, self.gpu, client)?;
            self.gpu.submissions.admit(client, self.work)?;
            // SAFETY: each block that it uses is its own, or one that the caller has just given.
            unsafe { captured.graph.replay()? };
            Launch::queue(after, self.gpu, client).map(drop)
        })?;
        Ok(true)
    }

    fn is_worth_capturing(&self) -> bool {
        let restless = || self.slots.iter().filter(|slot| slot.is_restless());
        let copied: usize = restless().map(|slot| slot.bytes).sum();
        let launches = restless().count() / (crate::MAX_OPERANDS / 2) + copied / BYTES_PER_LAUNCH;
        // A slot that has just moved for the first time may or may not move again.
        let is_settled = self.slots.iter().all(|slot| slot.is_restless() || slot.moves & 1 == 0);
        self.calls > 1
            && is_settled
            && self.failures < MAX_FAILURES
            && launches + MIN_KERNELS <= self.kernels
            && restless().all(|slot| !slot.reaches_back)
    }

    fn capture(
        &mut self,
        program: &GpuExecutable,
        given: &[Option<Place>],
    ) -> Result<Option<Arc<Captured>>> {
        if !(self.is_worth_capturing() && self.gpu.allows(FastPath::Graphs)) {
            return Ok(None);
        }
        let (gpu, mut sizes) = (self.gpu, program.scratch.clone());
        let (mut before, mut after) = (Vec::new(), Vec::new());
        for (index, slot) in self.slots.iter().enumerate().filter(|(_, slot)| slot.is_restless()) {
            sizes[index] = Some(slot.bytes);
            // A slot that is written begins its block, which is a whole number of words.
            let (runs, from, to, unit) = match slot.written {
                true => (&mut after, 2 * index + 1, 2 * index, 4),
                false => (&mut before, 2 * index, 2 * index + 1, slot.unit),
            };
            let dtype = [DType::U8, DType::U16, DType::U32, DType::U64][unit.ilog2() as usize];
            runs.push(Run { from, to, dtype, len: slot.bytes.div_ceil(unit) });
        }
        let own = match gpu.graphs.borrow(gpu, &sizes) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => None,
            outcome => Some(outcome?),
        };
        let graph = match &own {
            Some(own) => record(gpu, &program.calls(&overlay(own, given))?)?,
            None => None,
        };
        let Some(((graph, pins), own)) = graph.zip(own) else {
            self.failures += 1;
            return Ok(None);
        };
        let address = |slot: &Slot| slot.last.filter(|_| !slot.is_restless());
        let copies = |runs: &[Run]| {
            let mut plan = LaunchPlan::new(gpu, Selection::Portable);
            plan.copy(runs, false);
            plan.steps
        };
        let captured = Arc::new(Captured {
            graph,
            _pins: Mutex::new(pins),
            addresses: self.slots.iter().map(address).collect(),
            own,
            before: copies(&before),
            after: copies(&after),
        });
        gpu.counters.captures.add(1);
        gpu.graphs.set(self.id, Some(captured.clone()));
        Ok(Some(captured))
    }
}

/// Captures `calls`. That can fail through no fault of ours: on CUDA, another library's thread may
/// allocate meanwhile.
fn record(gpu: &Gpu, calls: &[Launch]) -> Result<Option<(Graph, Vec<Pin>)>> {
    let buffers = || calls.iter().filter_map(Launch::call).flat_map(|call| &call.buffers);
    let blank = Call::new(&kernels::blank(gpu.capabilities), |_| (&gpu.faults.record, 0));
    let attempt = |client: &Client| -> Outcome<_> {
        // No submission may fall inside the capture.
        gpu.submissions.submit(client)?;
        client.graph_prepare()?;
        client.start_capture()?;
        let launched = Launch::queue(calls, gpu, client);
        let graph = client.stop_capture();
        launched.and_then(|pins| Ok((graph?, pins)))
    };
    let graph = gpu.submit_alone(|client| {
        client.check(buffers().map(|(handle, _)| handle))?;
        Ok(attempt(client).ok())
    })?;
    if graph.is_none() {
        // CubeCL has marked as unwritten what the graph was to write, though nothing ran and the
        // state there is whole. A launch that could write there lifts the mark.
        gpu.kernels.load(gpu, [&blank].into_iter())?;
        let mut written = buffers().filter(|(_, written)| *written);
        gpu.launch(|client| {
            written.try_for_each(|(handle, _)| blank.idle(client, handle).launch(client))
        })?;
    }
    Ok(graph)
}
