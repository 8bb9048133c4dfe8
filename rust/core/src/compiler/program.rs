//! A compiled program, and running it.

use std::sync::OnceLock;

use burnish_ir::{
    Arg, Buffer, DType, Device, Dims, Executable, Fused, Layout, Op, Result, Size, StateUpdate,
    Task, cost,
};
use smallvec::SmallVec;

use super::memory::{self, Output, Schedule, Slot};
use super::{Target, explain, state};
use crate::value::Data;
use crate::{Value, device, profile};

/// About what a prepared launch and its description take.
const BYTES_PER_STEP: usize = 8 << 10;

pub(crate) struct DeviceProgram {
    /// The dtype and strides that each input must have.
    pub inputs: Vec<(DType, Layout)>,
    /// Roughly how many elements' worth of time a run takes.
    pub work: usize,
    pub(super) plan: Schedule,
    pub(super) executable: Box<dyn Executable>,
    /// Each task on its own, once the program has been profiled.
    singly: OnceLock<Vec<Box<dyn Executable>>>,
    /// For each slot, its bytes if nothing outlives the run there, so that the backend provides it.
    scratch: Vec<Option<usize>>,
    pub(super) device: Device,
}

/// Hands tasks to a device's backend, giving rank 0 the shape `(1,)`.
pub(crate) fn prepare(
    device: Device,
    tasks: Vec<Task>,
    scratch: &[Option<usize>],
) -> Result<Box<dyn Executable>> {
    prepare_updating(device, tasks, scratch, &[])
}

fn prepare_updating(
    device: Device,
    mut tasks: Vec<Task>,
    scratch: &[Option<usize>],
    states: &[StateUpdate],
) -> Result<Box<dyn Executable>> {
    for Task { op, inputs, outputs } in &mut tasks {
        let kernels = match op {
            Op::Fused(kernel) => std::slice::from_mut(kernel),
            Op::Horizontal(kernels) => kernels,
            Op::Kernel(call) => {
                call.epilogue.iter_mut().for_each(|epilogue| epilogue.kernel.round_halves());
                continue;
            }
            Op::Scatter(_) => continue,
        };
        kernels.iter_mut().for_each(Fused::round_halves);
        let mut layouts: Vec<_> =
            inputs.iter_mut().chain(outputs).map(|it| &mut it.operand.layout).collect();
        for kernel in kernels.iter_mut().filter(|kernel| kernel.shape.is_empty()) {
            kernel.shape = Dims::from_slice(&[1]);
            layouts.extend(&mut kernel.indices);
        }
        for layout in layouts.into_iter().filter(|layout| layout.shape.is_empty()) {
            *layout = Layout { offset: layout.offset, ..Layout::contiguous(&[1]) };
        }
    }
    device::backend(device)?.prepare(&tasks, scratch, states)
}

impl DeviceProgram {
    /// The backend is told of the states among `targets`.
    pub(super) fn new(
        plan: Schedule,
        inputs: Vec<(DType, Layout)>,
        targets: &[Target],
        device: Device,
    ) -> Result<DeviceProgram> {
        let plan = memory::share(plan);
        let bytes = |slot: &Slot| match *slot {
            Slot::Temporary { bytes, state: None } => Some(bytes),
            _ => None,
        };
        let mut scratch: Vec<_> = plan.slots.iter().map(bytes).collect();
        for output in &plan.outputs {
            if let Output::Stored(stored) = output {
                scratch[stored.slot] = None;
            }
        }
        let executable = prepare_updating(
            device,
            plan.steps.clone(),
            &scratch,
            &state::updates(&plan, targets),
        )?;
        let work = device::effort(
            device,
            plan.steps.iter().map(cost::work).fold(0, usize::saturating_add),
        );
        Ok(DeviceProgram {
            inputs,
            work,
            plan,
            executable,
            singly: OnceLock::new(),
            scratch,
            device,
        })
    }

    /// Each input is empty, or has a buffer with the strides in `self.inputs`. The buffer of state
    /// that nothing else refers to may be written over. All memory is allocated before any launch.
    pub fn run(&self, inputs: &[&Value]) -> Result<Vec<Value>> {
        let (backend, is_profiled) = (device::backend(self.device)?, profile::is_on());
        // Donors are found first, since listing the inputs' buffers makes them shared.
        let donor = |slot: &Slot| match *slot {
            Slot::Temporary { state: Some(input), .. } => {
                inputs[input].sole_buffer().filter(|_| inputs[input].layout.offset == 0)
            }
            _ => None,
        };
        let donors: SmallVec<[_; 8]> = self.plan.slots.iter().map(donor).collect();
        let mut slots = SmallVec::<[Option<(Buffer, isize)>; 8]>::with_capacity(donors.len());
        for ((slot, donor), scratch) in self.plan.slots.iter().zip(donors).zip(&self.scratch) {
            slots.push(match (slot, donor) {
                _ if scratch.is_some() && !is_profiled => None,
                (_, Some(buffer)) | (Slot::Constant(buffer), _) => Some((buffer.clone(), 0)),
                (Slot::Temporary { bytes, .. }, _) => Some((backend.allocate(*bytes)?, 0)),
                (&Slot::Input(input), _) => match &inputs[input].data {
                    // An input that nothing uses may be on another device.
                    Data::Buffer(buffer) if inputs[input].device == self.device => {
                        Some((buffer.clone(), inputs[input].layout.offset))
                    }
                    _ => None,
                },
            });
        }

        let args = slots
            .iter()
            .map(|slot| slot.as_ref().map(|(buffer, offset)| Arg { buffer, offset: *offset }));
        let args: SmallVec<[_; 8]> = args.collect();
        // SAFETY: each slot is as large as the values planned into it, outputs go only to new or
        // donated buffers, and the plan overlaps an output with an input only where it may.
        unsafe { if is_profiled { self.run_singly(&args)? } else { self.executable.run(&args)? } };

        let value = |output: &Output| match output {
            Output::Fill(scalar, shape) => {
                Value::splat(*scalar, Size::constants(shape), self.device)
            }
            Output::Stored(stored) => {
                let Arg { buffer, offset } = args[stored.slot].expect("a result has a buffer");
                let operand = &stored.operand;
                let layout =
                    Layout { offset: operand.layout.offset + offset, ..operand.layout.clone() };
                Value::new(Data::Buffer(buffer.clone()), operand.dtype, layout, self.device)
            }
        };
        Ok(self.plan.outputs.iter().map(value).collect())
    }

    /// Times each task.
    ///
    /// # Safety
    /// That of [`Executable::run`], with no slot left to the backend.
    unsafe fn run_singly(&self, args: &[Option<Arg>]) -> Result<()> {
        // Each task numbers its own slots, since a program may have thousands.
        let slots = |task: &Task| -> Vec<usize> {
            task.inputs.iter().chain(&task.outputs).map(|used| used.slot).collect()
        };
        let alone = |task: &Task| {
            let (mut own, scratch) = (task.clone(), vec![None; slots(task).len()]);
            own.inputs
                .iter_mut()
                .chain(&mut own.outputs)
                .zip(0..)
                .for_each(|(used, at)| used.slot = at);
            prepare(self.device, vec![own], &scratch)
        };
        if self.singly.get().is_none() {
            let _ = self.singly.set(self.plan.steps.iter().map(alone).collect::<Result<_>>()?);
        }
        // A task on its own cannot take back an earlier one's scatter into state.
        let scatters = self.plan.steps.iter().filter(|task| matches!(task.op, Op::Scatter(_)));
        let states = scatters
            .map(|task| task.outputs[0].slot)
            .filter(|&slot| self.plan.state(slot).is_some());
        let backup = |slot: usize| {
            let buffer = args[slot]?.buffer;
            let start = buffer.host()?;
            // SAFETY: these are the buffer's own bytes, and no task is running.
            let bytes = unsafe { std::slice::from_raw_parts(start, buffer.bytes()) };
            Some((start, bytes.to_vec()))
        };
        let backups: Vec<_> = states.filter_map(backup).collect();
        let restore = |_: &_| {
            // SAFETY: the caller's contract lets the tasks write these buffers.
            backups
                .iter()
                .for_each(|(start, bytes)| unsafe { start.copy_from(bytes.as_ptr(), bytes.len()) });
        };
        for (task, executable) in self.plan.steps.iter().zip(self.singly.get().expect("set above"))
        {
            let args: Vec<_> = slots(task).into_iter().map(|slot| args[slot]).collect();
            // SAFETY: the caller's contract.
            let run = || unsafe { executable.run(&args) };
            profile::timed(self.device, || explain::kernel(task, self.device), run)
                .inspect_err(restore)?;
        }
        Ok(())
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
            + self.plan.steps.len().max(1) * BYTES_PER_STEP
    }
}
