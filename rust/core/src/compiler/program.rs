//! A compiled program, and running it.

use burnish_ir::{Arg, Buffer, DType, Device, Launch, Layout, Op, Result};
use smallvec::SmallVec;

use super::memory::{self, Output, Plan, Slot, Step, Use};
use crate::value::Data;
use crate::{Value, device};

/// About what a prepared launch and its description take.
const BYTES_PER_STEP: usize = 4 << 10;

pub(crate) struct Program {
    /// The dtype and strides that each input must have.
    pub inputs: Vec<(DType, Layout)>,
    /// Roughly how many elements' worth of time a run takes.
    pub work: usize,
    pub(super) plan: Plan,
    launches: Vec<Box<dyn Launch>>,
    device: Device,
}

fn work(step: &Step) -> usize {
    let (out, operand) =
        (&step.outputs[0].operand.layout, |i: usize| &step.inputs[i].operand.layout);
    match &step.op {
        Op::Fused(kernel) => {
            kernel.shape.iter().product::<usize>().saturating_mul(kernel.steps.len().div_ceil(4))
        }
        Op::Matmul(_) => {
            out.numel().saturating_mul(operand(0).shape[out.shape.len() - 1].div_ceil(8))
        }
        Op::Conv(_, conv, _) => {
            out.numel().max(operand(0).numel()).saturating_mul(conv.window.size.iter().product())
        }
        _ => out.numel().max(operand(0).numel()),
    }
}

impl Program {
    pub(super) fn new(plan: Plan, inputs: Vec<(DType, Layout)>, device: Device) -> Result<Program> {
        let plan = memory::share(plan);
        let operands =
            |uses: &[Use]| uses.iter().map(|used| used.operand.clone()).collect::<Vec<_>>();
        let prepare = |step: &Step| {
            super::prepare(device, &step.op, &operands(&step.inputs), &operands(&step.outputs))
        };
        let launches = plan.steps.iter().map(prepare).collect::<Result<_>>()?;
        let work = plan.steps.iter().map(work).fold(0, usize::saturating_add);
        Ok(Program { inputs, work, plan, launches, device })
    }

    /// Each input is empty, or has a buffer with the strides in `self.inputs`. The buffer of state
    /// that nothing else refers to may be written over. All memory is allocated before any launch.
    pub fn run(&self, inputs: &[&Value]) -> Result<Vec<Value>> {
        let backend = device::backend(self.device)?;
        // Donors are found first, since listing the inputs' buffers makes them shared.
        let donor = |slot: &Slot| match *slot {
            Slot::Temporary { state: Some(input), .. } => {
                inputs[input].sole_buffer().filter(|_| inputs[input].layout.offset == 0)
            }
            _ => None,
        };
        let donors: SmallVec<[_; 8]> = self.plan.slots.iter().map(donor).collect();
        let mut slots = SmallVec::<[Option<(Buffer, isize)>; 8]>::with_capacity(donors.len());
        for (slot, donor) in self.plan.slots.iter().zip(donors) {
            slots.push(match (slot, donor) {
                (_, Some(buffer)) | (Slot::Constant(buffer), _) => Some((buffer.clone(), 0)),
                (Slot::Temporary { bytes, .. }, _) => Some((backend.allocate(*bytes)?, 0)),
                (&Slot::Input(input), _) => match &inputs[input].data {
                    Data::Buffer(buffer) => Some((buffer.clone(), inputs[input].layout.offset)),
                    _ => None,
                },
            });
        }

        let arg = |used: &Use| {
            let (buffer, offset) =
                slots[used.slot].as_ref().expect("no launch reads an empty input");
            Arg { buffer, offset: *offset }
        };
        for (step, launch) in self.plan.steps.iter().zip(&self.launches) {
            let reads: SmallVec<[Arg; 12]> = step.inputs.iter().map(arg).collect();
            let writes: SmallVec<[Arg; 4]> = step.outputs.iter().map(arg).collect();
            if step.is_plain_copy() && Buffer::ptr_eq(reads[0].buffer, writes[0].buffer) {
                continue;
            }
            // SAFETY: each slot is as large as the values planned into it, outputs go only to new
            // or donated buffers, and the plan overlaps an output with an input only where it may.
            unsafe { launch.run(&reads, &writes)? };
        }

        let value = |output: &Output| match output {
            Output::Fill(scalar, shape) => Value::splat(*scalar, shape, self.device),
            Output::Stored(stored) => {
                let (Arg { buffer, offset }, operand) = (arg(stored), &stored.operand);
                let layout =
                    Layout { offset: operand.layout.offset + offset, ..operand.layout.clone() };
                Value::new(Data::Buffer(buffer.clone()), operand.dtype, layout, self.device)
            }
        };
        Ok(self.plan.outputs.iter().map(value).collect())
    }

    /// Whether an output is a view of `input`.
    pub fn passes_through(&self, input: usize) -> bool {
        self.plan
            .outputs
            .iter()
            .any(|output| matches!(output, Output::Stored(stored) if stored.slot == input))
    }

    /// The memory that the program holds between runs.
    pub fn retained_bytes(&self) -> usize {
        let constant =
            |slot: &Slot| if let Slot::Constant(buffer) = slot { buffer.bytes() } else { 0 };
        self.plan.slots.iter().map(constant).sum::<usize>()
            + self.launches.len().max(1) * BYTES_PER_STEP
    }
}
