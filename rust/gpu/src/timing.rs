//! Timing a task's candidates on scratch memory.
//!
//! The operands are multiples of an eighth, whose sums are exact in any order and at any precision
//! that is allowed. So a candidate for a product has to give exactly what our own kernel gives.

use std::sync::Arc;
use std::time::{Duration, Instant};

use burnish_ir::{KernelOp, Op, Pattern, Result, Task, Use};
use cubecl_common::bytes::Bytes;

use crate::choices::{Candidate, Contest};
use crate::code::Source;
use crate::device::Gpu;
use crate::executable::{GpuExecutable, overlay};
use crate::kernels::{LaunchPlan, Selection};
use crate::launch::{Launch, Place};
use crate::memory::{ALIGNMENT, Memory};
use crate::warnings::warn;

/// A sample is of about this long, or of one launch. The best of some counts.
const SAMPLE: Duration = Duration::from_millis(2);
const MAX_LAUNCHES: u32 = 32;
const SAMPLES: usize = 3;
/// An earlier candidate keeps its place unless a later one takes at most this share of its time.
const MARGIN: f64 = 0.95;
/// Two roundings of bfloat16 on attention's outputs, which lie between -1 and 1.
const ATTENTION_TOLERANCE: f64 = 1.0 / 128.0;
/// The place of the limits among its inputs.
const LIMITS: usize = 3;

/// The fastest that is right, unless the device lacks the memory to find out.
pub fn winner(gpu: &'static Gpu, task: &Task, contest: &Contest) -> Option<Candidate> {
    let bench = Bench::new(gpu, task)?;
    bench.run(Candidate::Own, &bench.expected).ok()??;
    let mut best: Option<(Candidate, Duration)> = None;
    for &candidate in &contest.candidates {
        let Ok(Some(time)) = bench.time(candidate) else { continue };
        if best.is_none_or(|(_, best)| time < best.mul_f64(MARGIN)) {
            best = Some((candidate, time));
        }
    }
    best.map(|(candidate, _)| candidate)
}

fn pattern(task: &Task) -> Option<Pattern> {
    let Op::Kernel(call) = &task.op else { return None };
    let KernelOp::Attention(how) = call.op else { return None };
    how.pattern
}

/// If `task` is attention, gives all its heads the same limits, and returns their bytes.
fn limits(task: &mut Task) -> Option<Vec<u8>> {
    let (pattern, keys) = (pattern(task)?, task.inputs[1].operand.layout.shape.clone());
    let (layout, axis) = (&mut task.inputs[LIMITS].operand.layout, keys.len() - 2);
    layout.strides.fill(0);
    (layout.strides[axis], layout.offset) = (1, 0);
    let limit = |query: usize| {
        if pattern == Pattern::Causal { keys[axis].min(query + 1) } else { keys[axis] }
    };
    Some((0..layout.shape[axis]).flat_map(|query| (limit(query) as i64).to_le_bytes()).collect())
}

type Blocks = Vec<Arc<Memory>>;

struct Bench {
    gpu: &'static Gpu,
    /// Each of its operands has a slot of its own, the inputs first.
    task: Task,
    inputs: Blocks,
    outputs: Blocks,
    expected: Blocks,
}

/// Launches, and the memory that they need besides their operands.
struct Bound {
    launches: Vec<Launch>,
    _scratch: Vec<Option<Arc<Memory>>>,
}

impl Bench {
    fn new(gpu: &'static Gpu, task: &Task) -> Option<Bench> {
        let mut task = task.clone();
        let limits = limits(&mut task);
        for (slot, used) in task.inputs.iter_mut().chain(&mut task.outputs).enumerate() {
            // It stays as aligned as it was.
            let lowest = used.operand.layout.span().0;
            used.operand.layout.offset -= lowest - lowest.rem_euclid(ALIGNMENT as isize);
            used.slot = slot;
        }
        let bytes = |it: &Use| it.operand.layout.span().1 as usize * it.operand.dtype.size();
        let uses = [&task.inputs, &task.outputs, &task.outputs];
        let spare = gpu.memory.saturating_sub(gpu.pool.stats().in_use as u64);
        if uses.into_iter().flatten().map(bytes).sum::<usize>() as u64 > spare / 4 {
            return None;
        }
        let take = |it: &Use| gpu.pool.take(gpu, bytes(it), true).ok();
        let [inputs, outputs, expected] =
            uses.map(|uses| uses.iter().map(take).collect::<Option<_>>());
        let bench = Bench { gpu, task, inputs: inputs?, outputs: outputs?, expected: expected? };
        bench.fill(&bench.task.inputs, &bench.inputs).ok()?;
        if let Some(limits) = limits {
            let (to, bytes) =
                (bench.inputs[LIMITS].block.part(0, limits.len()), Bytes::from_bytes_vec(limits));
            let write = |client: &_| {
                gpu.write(client, &to, bytes);
                Ok(())
            };
            gpu.submit(write).ok()?;
        }
        Some(bench)
    }

    /// Queues the kernels that `write` adds, whose slots are `blocks`.
    fn launch(&self, blocks: &[&Arc<Memory>], write: impl FnOnce(&mut LaunchPlan)) -> Result<()> {
        let mut plan = LaunchPlan::new(self.gpu, Selection::Portable);
        write(&mut plan);
        let find = |source| match source {
            Source::Slot(slot) => (&blocks[slot].block, 0),
            _ => unreachable!("these kernels use only slots"),
        };
        let launches: Vec<Launch> = plan.steps.iter().map(|step| step.bind(find)).collect();
        self.gpu.kernels.load(self.gpu, launches.iter().filter_map(Launch::call))?;
        self.queue(&launches, 1)
    }

    fn queue(&self, launches: &[Launch], times: u32) -> Result<()> {
        self.gpu.launch(|client| {
            (0..times).try_for_each(|_| Launch::queue(launches, self.gpu, client).map(drop))
        })
    }

    fn fill(&self, uses: &[Use], blocks: &Blocks) -> Result<()> {
        let fill = |(used, block): (&Use, _)| {
            self.launch(&[block], |plan| plan.fill_with_eighths(&used.operand, used.slot))
        };
        uses.iter().zip(blocks).try_for_each(fill)
    }

    /// Runs `candidate` once, unless it declines.
    fn run(&self, candidate: Candidate, outputs: &Blocks) -> Result<Option<Bound>> {
        let (gpu, blocks) = (self.gpu, self.inputs.iter().chain(outputs));
        let given: Vec<Option<Place>> = blocks.map(|it| Some((&it.block, 0))).collect();
        let (plan, tasks) = (LaunchPlan::new(gpu, Selection::Only(candidate)), [self.task.clone()]);
        let program = GpuExecutable::new(plan, &tasks, &vec![None; given.len()], &[])?;
        if program.picks[0].candidate != candidate {
            return Ok(None);
        }
        let scratch = program.take_scratch(true)?;
        let launches = program.calls(&overlay(&scratch, &given))?;
        self.fill(&self.task.outputs, outputs)?;
        self.queue(&launches, 1)?;
        Ok(Some(Bound { launches, _scratch: scratch }))
    }

    fn is_right(&self) -> Result<bool> {
        let (gpu, mut is_right) = (self.gpu, true);
        let flag = gpu.pool.take(gpu, 4, true)?;
        // Attention's statistics have several right forms.
        let (count, tolerance) = if pattern(&self.task).is_some() {
            (1, ATTENTION_TOLERANCE)
        } else {
            (usize::MAX, 0.0)
        };
        for (at, used) in self.task.outputs.iter().enumerate().take(count) {
            let blocks = [&self.outputs[at], &self.expected[at], &flag];
            self.launch(&blocks, |plan| plan.compare(&used.operand, tolerance))?;
            is_right &= gpu.read(vec![flag.block.part(0, 4)])?[0][..4] == [0; 4];
        }
        Ok(is_right)
    }

    fn time(&self, candidate: Candidate) -> Result<Option<Duration>> {
        let Some(bound) = self.run(candidate, &self.outputs)? else { return Ok(None) };
        if !self.is_right()? {
            warn(format!(
                "{} will not use the kernel of {candidate} for a task on which it gives other \
                 results than Burnish's; please report this with the output of `burnish info`",
                self.gpu.device
            ));
            return Ok(None);
        }
        let sample = |count: u32| {
            let start = Instant::now();
            self.queue(&bound.launches, count)?;
            self.gpu.wait().map(|()| start.elapsed() / count)
        };
        let first = sample(1)?;
        let count = (SAMPLE.div_duration_f64(first) as u32).clamp(1, MAX_LAUNCHES);
        (0..SAMPLES).try_fold(first, |best, _| Ok(best.min(sample(count)?))).map(Some)
    }
}
