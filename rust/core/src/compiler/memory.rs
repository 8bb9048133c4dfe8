//! The memory plan: which values share a buffer, and which state is updated in place.

use std::collections::BTreeSet;

use burnish_ir::{Buffer, Dims, Fused, Op, Operand, Scalar, StepOp, Task, Use};
use rustc_hash::FxHashMap;

/// Below this size, a value stays in the cache anyway, and writing in place only adds a copy.
const WORTH_IN_PLACE: usize = 256 << 10;

/// Launches on slots of memory. Before [`share`], each value has a slot of its own.
pub(super) struct Schedule {
    /// The inputs come first, in order.
    pub slots: Vec<Slot>,
    pub steps: Vec<Task>,
    pub outputs: Vec<Output>,
    /// The slots that are written in pieces that do not overlap, in order. [`share`] outdates it.
    pub pieced: Vec<usize>,
}

impl Schedule {
    /// The input whose next value a slot is.
    pub fn state(&self, slot: usize) -> Option<usize> {
        if let Slot::Temporary { state, .. } = self.slots[slot] { state } else { None }
    }

    pub fn is_pieced(&self, slot: usize) -> bool {
        self.pieced.binary_search(&slot).is_ok()
    }

    /// For each slot, whether one of `steps` writes over what another has put there.
    pub fn written_over(&self, steps: &[Task]) -> Vec<bool> {
        let mut writes = vec![0; self.slots.len()];
        steps.iter().flat_map(|step| &step.outputs).for_each(|output| writes[output.slot] += 1);
        writes.into_iter().enumerate().map(|(slot, n)| n > 1 && !self.is_pieced(slot)).collect()
    }
}

pub(super) enum Slot {
    Input(usize),
    Constant(Buffer),
    /// `state` is the input whose next value this is. After [`share`], it is set only if the
    /// program may use that input's buffer for it.
    Temporary {
        bytes: usize,
        state: Option<usize>,
    },
}

pub(super) enum Output {
    Stored(Use),
    Fill(Scalar, Dims),
}

/// Whether it can fail: by a bad index or exponent, or by needing memory of its own.
fn can_fail(step: &Task) -> bool {
    !matches!(step.op, Op::Fused(_) | Op::Horizontal(_)) || step.kernels().any(|it| it.0.can_fail())
}

/// Whether `output` may lie over `slot`: each element is read only where it is then written.
fn can_overwrite(kernel: &Fused, inputs: &[Use], slot: usize, output: &Use) -> bool {
    let gathers = |input| {
        kernel.steps.iter().any(|s| matches!(s.op, StepOp::Gather { input: i, .. } if i == input))
    };
    let (out, mut reads) =
        (&output.operand, inputs.iter().enumerate().filter(|(_, read)| read.slot == slot));
    let lines_up = |read: &Operand| {
        read.dtype.size() == out.dtype.size()
            && read.layout.same_strides(&out.layout)
            && read.layout.offset == out.layout.offset
    };
    // A later pass over the elements would read what an earlier one has replaced.
    let one_pass = !kernel.steps.iter().any(|s| matches!(s.op, StepOp::Spread(_)));
    // A copy among several outputs is read only as it is stored, perhaps after another.
    let copies = |&step: &usize| matches!(kernel.steps[step].op, StepOp::Load(_));
    one_pass
        && (kernel.outputs.len() == 1 || !kernel.outputs.iter().any(copies))
        && out.layout.shape == kernel.shape
        && reads.all(|(input, read)| lines_up(&read.operand) && !gathers(input))
}

/// Makes temporaries share slots where their lives do not overlap.
pub(super) fn share(mut plan: Schedule) -> Schedule {
    let mut last_use = vec![0; plan.slots.len()];
    for (at, step) in plan.steps.iter().enumerate() {
        step.inputs.iter().chain(&step.outputs).for_each(|used| last_use[used.slot] = at);
    }
    for output in &plan.outputs {
        if let Output::Stored(stored) = output {
            last_use[stored.slot] = usize::MAX;
        }
    }
    // State is written in place only once nothing can fail, so that an error changes nothing.
    let safe_from = plan.steps.iter().rposition(can_fail).map_or(0, |at| at + 1);

    // But a scatter may be, since the CPU can take that back, and a GPU goes on after a bad index.
    let scatters = plan.steps.iter().filter(|step| matches!(step.op, Op::Scatter(_)));
    let scattered: BTreeSet<usize> = scatters.map(|step| step.outputs[0].slot).collect();

    let mut shared: Vec<Slot> = Vec::new();
    let mut renumbered = vec![usize::MAX; plan.slots.len()];
    let mut temporaries = vec![None; plan.slots.len()];
    for (index, slot) in plan.slots.drain(..).enumerate() {
        match slot {
            Slot::Temporary { bytes, state } => temporaries[index] = Some((bytes, state)),
            _ => {
                renumbered[index] = shared.len();
                shared.push(slot);
            }
        }
    }

    // The size and index of each shared slot that holds nothing.
    let mut free = BTreeSet::<(usize, usize)>::new();
    let size_of = |slot: &Slot| if let Slot::Temporary { bytes, .. } = slot { *bytes } else { 0 };
    for (at, step) in plan.steps.iter().enumerate() {
        let dying = step
            .inputs
            .iter()
            .map(|read| read.slot)
            .filter(|&s| last_use[s] == at && temporaries[s].is_some());
        let mut dying: BTreeSet<usize> = dying.collect();
        // Of several kernels in a launch, one may write only over what no other reads.
        let mut reads = FxHashMap::<usize, usize>::default();
        step.inputs.iter().for_each(|read| *reads.entry(read.slot).or_default() += 1);
        let mut makers = step.kernels().flat_map(|(kernel, inputs, outputs)| {
            std::iter::repeat_n((kernel, inputs), outputs.len())
        });
        for output in &step.outputs {
            let maker = makers.next();
            let own_inputs = maker.map_or(&[][..], |(_, inputs)| inputs);
            let can_overwrite = |slot: usize| {
                let own_reads = own_inputs.iter().filter(|read| read.slot == slot).count();
                own_reads == reads.get(&slot).copied().unwrap_or(0)
                    && maker
                        .is_some_and(|(kernel, _)| can_overwrite(kernel, own_inputs, slot, output))
            };
            let Some((bytes, state)) =
                temporaries[output.slot].filter(|_| renumbered[output.slot] == usize::MAX)
            else {
                continue;
            };
            // A result outlives the run, so its buffer has to fit closely. Other values may waste more.
            let is_result = last_use[output.slot] == usize::MAX;
            let most =
                if is_result { bytes + bytes / 8 } else { bytes.saturating_mul(16).max(4096) };
            let fills = output.operand.layout.numel() * output.operand.dtype.size() == bytes;
            let donor = state.filter(|&input| {
                let is_scattered = scattered.contains(&output.slot)
                    && step.is_plain_copy()
                    && step.inputs[0].slot == input;
                fills
                    && (at >= safe_from || is_scattered)
                    && last_use[input] <= at
                    && can_overwrite(input)
            });
            let overwritten = own_inputs.iter().map(|read| read.slot).find(|&slot| {
                fills
                    && dying.contains(&slot)
                    && (bytes >= WORTH_IN_PLACE || step.is_plain_copy())
                    && size_of(&shared[renumbered[slot]]) <= most
                    && can_overwrite(slot)
            });
            let fitting = free.range((bytes, 0)..=(most, usize::MAX)).next();
            let spare = fitting.or_else(|| free.range(..(bytes, 0)).next_back()).copied();
            renumbered[output.slot] = match (donor, overwritten, spare) {
                (None, Some(slot), _) => renumbered[dying.take(&slot).expect("found there")],
                (None, None, Some(spare @ (size, index))) => {
                    free.remove(&spare);
                    shared[index] = Slot::Temporary { bytes: size.max(bytes), state: None };
                    index
                }
                _ => {
                    shared.push(Slot::Temporary { bytes, state: donor });
                    shared.len() - 1
                }
            };
        }
        // A kernel may have to write a result that nothing reads.
        let unread = step.outputs.iter().map(|it| it.slot).filter(|&slot| last_use[slot] == at);
        dying.extend(unread.filter(|_| matches!(step.op, Op::Kernel(_))));
        free.extend(
            dying.into_iter().map(|slot| (size_of(&shared[renumbered[slot]]), renumbered[slot])),
        );
    }

    let results = plan
        .outputs
        .iter_mut()
        .filter_map(|o| if let Output::Stored(stored) = o { Some(stored) } else { None });
    let uses =
        plan.steps.iter_mut().flat_map(|step| step.inputs.iter_mut().chain(&mut step.outputs));
    uses.chain(results).for_each(|used| used.slot = renumbered[used.slot]);
    plan.steps.retain(|step| !step.is_plain_copy() || step.inputs[0].slot != step.outputs[0].slot);
    Schedule { slots: shared, ..plan }
}
