//! How much a task computes and moves.

use crate::{Fused, Op, StepOp, Task, Use};

/// Twice its multiply-adds.
pub fn flops(task: &Task) -> usize {
    let Op::Kernel(call) = &task.op else { return 0 };
    let result = call.epilogue.as_ref().map_or(&task.outputs[0].operand, |it| &it.result);
    call.op.multiply_adds(&task.inputs, &call.results, &result.layout).saturating_mul(2)
}

/// Of the distinct elements of its operands. A gather reads no more than it gives.
pub fn bytes(task: &Task) -> usize {
    let bytes = |(at, Use { operand, .. }): (usize, &Use)| {
        let distinct = operand.layout.axes().filter(|&(_, stride)| stride != 0);
        let mut count: usize = distinct.map(|(size, _)| size).product();
        let gathers = |op| matches!(op, StepOp::Gather { input, .. } if input == at);
        if let Op::Fused(kernel) = &task.op
            && kernel.steps.iter().any(|step| gathers(step.op))
        {
            count = count.min(kernel.shape.iter().product());
        }
        count * operand.dtype.size()
    };
    task.inputs.iter().chain(&task.outputs).enumerate().map(bytes).sum()
}

/// Roughly how many elements' worth of time it takes.
pub fn work(task: &Task) -> usize {
    let numel = |uses: &[Use]| uses.first().map_or(0, |used| used.operand.layout.numel());
    let elements = || numel(&task.outputs).max(numel(&task.inputs));
    match &task.op {
        Op::Fused(_) | Op::Horizontal(_) => {
            let work = |kernel: &Fused| {
                kernel
                    .shape
                    .iter()
                    .product::<usize>()
                    .saturating_mul(kernel.steps.len().div_ceil(4))
            };
            task.kernels().map(|(kernel, ..)| work(kernel)).fold(0, usize::saturating_add)
        }
        Op::Scatter(_) => elements(),
        Op::Kernel(call) => {
            elements().saturating_mul(call.op.work_per_element()).max(flops(task) / 16)
        }
    }
}
