//! Calling a kernel from outside the backend.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use burnish_ir::{Arg, External, HostArray, KernelCall, Operand, Result, Task};

use crate::executable::{CpuKernel, Launch, operands};
use crate::memory;

struct ExternalPlan {
    kernel: External,
    inputs: Vec<Operand>,
    outputs: Vec<Operand>,
}

impl CpuKernel for External {
    fn prepare(&self, _: &KernelCall, task: &Task) -> Box<dyn Launch> {
        let (inputs, outputs) = (operands(&task.inputs), operands(&task.outputs));
        Box::new(ExternalPlan { kernel: self.clone(), inputs, outputs })
    }
}

fn array<'a, Bytes>(
    (operand, arg): (&'a Operand, &Arg),
    bytes: impl FnOnce(*mut u8, usize) -> Bytes,
) -> HostArray<'a, Bytes> {
    let Operand { dtype, layout } = operand;
    let bytes = bytes(memory::operand_address(arg, operand), layout.numel() * dtype.size());
    HostArray { dtype: *dtype, shape: &layout.shape, bytes }
}

impl Launch for ExternalPlan {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        // SAFETY: the caller's contract, and each operand is contiguous.
        let read = |it| array(it, |start, len| unsafe { from_raw_parts(start, len) });
        // SAFETY: likewise, and no two outputs share a slot.
        let written = |it| array(it, |start, len| unsafe { from_raw_parts_mut(start, len) });
        let inputs: Vec<_> = self.inputs.iter().zip(inputs).map(read).collect();
        let mut results: Vec<_> = self.outputs.iter().zip(outputs).map(written).collect();
        self.kernel.0.run(&inputs, &mut results)
    }
}
