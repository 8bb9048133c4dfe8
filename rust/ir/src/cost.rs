//! How much a task computes and moves.

use crate::{AttentionPart, ConvKind, Fused, Op, StepOp, Task, Use};

/// Twice the multiply-adds of a product. For attention, it counts every pair of query and key.
pub fn flops(task: &Task) -> usize {
    let (op, out) = match &task.op {
        Op::Followed(followed) => (&followed.product, &followed.result.layout),
        op => (op, &task.outputs[0].operand.layout),
    };
    let input = |i: usize| &task.inputs[i].operand.layout;
    let last = |i: usize| input(i).shape.last().copied().unwrap_or(1);
    let (results, depth) = match op {
        Op::Matmul(..) | Op::QuantizedMatmul(_) => (out.numel(), last(0)),
        Op::Conv(kind, ..) => {
            let (y, w) = match kind {
                ConvKind::Forward => (out, input(1)),
                ConvKind::InputGrad => (input(0), input(1)),
                ConvKind::WeightGrad => (input(1), out),
            };
            (y.numel(), w.numel() / w.shape[0])
        }
        Op::Attention(_, parts) => {
            let width = |part: &AttentionPart| match part {
                AttentionPart::Statistics => 0,
                AttentionPart::QueryGrad | AttentionPart::KeyGrad => last(0),
                AttentionPart::Output | AttentionPart::ValueGrad => last(2),
            };
            let scores = last(0) + if parts[0].is_gradient() { last(2) } else { 0 };
            let keys = input(1).shape[input(1).shape.len() - 2];
            (input(3).numel().saturating_mul(keys), scores + parts.iter().map(width).sum::<usize>())
        }
        _ => (0, 0),
    };
    results.saturating_mul(depth).saturating_mul(2)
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
    let out = task.outputs[0].operand.layout.numel();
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
        Op::ArgSort => out.saturating_mul(32),
        _ => out.max(task.inputs[0].operand.layout.numel()).max(flops(task) / 16),
    }
}
