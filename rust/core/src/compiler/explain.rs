//! A program as text.

use std::fmt;

use burnish_ir::{
    ConvKind, Device, Epilogue, Fused, Op, Operand, PoolKind, Precision, StepOp, Task, Tuple, Use,
    cost,
};

use super::DeviceProgram;
use super::memory::Slot;
use crate::profile::KernelInfo;

impl fmt::Display for DeviceProgram {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut buffers, mut total, mut in_place) = (0, 0, 0);
        for slot in &self.plan.slots {
            match slot {
                Slot::Temporary { state: Some(_), .. } => in_place += 1,
                Slot::Temporary { bytes, .. } => (buffers, total) = (buffers + 1, total + bytes),
                _ => {}
            }
        }
        writeln!(f, "memory: {total} bytes in {buffers} buffers, {in_place} updated in place")?;
        write!(f, "kernels: {}", self.plan.steps.len())?;
        for (index, step) in self.plan.steps.iter().enumerate() {
            let list = |uses: &[Use]| {
                uses.iter().map(|used| self.describe(used)).collect::<Vec<_>>().join(", ")
            };
            write!(
                f,
                "\n{:4}. {}: {} -> {}",
                index + 1,
                name(&step.op),
                list(&step.inputs),
                list(&step.outputs)
            )?;
        }
        Ok(())
    }
}

impl DeviceProgram {
    /// Such as `in2 float32(8, 3) transposed`.
    fn describe(&self, used: &Use) -> String {
        let place = match self.plan.slots[used.slot] {
            Slot::Input(input) | Slot::Temporary { state: Some(input), .. } => format!("in{input}"),
            Slot::Constant(_) => "const".into(),
            Slot::Temporary { .. } => format!("buf{}", used.slot),
        };
        format!("{place} {}", describe(&used.operand))
    }
}

/// A task as a profile shows it.
pub(super) fn kernel(task: &Task, device: Device) -> KernelInfo {
    let list =
        |uses: &[Use]| uses.iter().map(|it| describe(&it.operand)).collect::<Vec<_>>().join(", ");
    KernelInfo {
        name: name(&task.op),
        operands: match task.op {
            Op::Horizontal(_) => {
                format!("{} inputs -> {} outputs", task.inputs.len(), task.outputs.len())
            }
            _ => format!("{} -> {}", list(&task.inputs), list(&task.outputs)),
        },
        device,
        bytes: cost::bytes(task),
        flops: cost::flops(task),
    }
}

fn describe(Operand { dtype, layout }: &Operand) -> String {
    let channels_last = || layout.same_strides(&burnish_ir::Layout::channels_last(&layout.shape));
    let order = if layout.is_contiguous() {
        ""
    } else if layout.is_broadcast() {
        " broadcast"
    } else if layout.shape.len() > 2 && channels_last() {
        " channels-last"
    } else if layout.is_dense() {
        " transposed"
    } else {
        " strided"
    };
    format!("{dtype}{}{order}", Tuple(&layout.shape))
}

fn name(op: &Op) -> String {
    let with = |name: &str, epilogue: &Epilogue| {
        let part = |present, text| if present { text } else { "" };
        format!("{name}{}{}", part(epilogue.bias, "+bias"), part(epilogue.relu, "+relu"))
    };
    match op {
        Op::Matmul(Precision::Highest, epilogue) => with("matmul", epilogue),
        Op::Matmul(Precision::Tf32, epilogue) => with("matmul_tf32", epilogue),
        Op::Conv(ConvKind::Forward, _, epilogue) => with("conv", epilogue),
        Op::Conv(ConvKind::InputGrad, ..) => "conv_input_grad".into(),
        Op::Conv(ConvKind::WeightGrad, ..) => "conv_weight_grad".into(),
        Op::Pool(PoolKind::Max, _) => "max_pool".into(),
        Op::Pool(PoolKind::MaxGrad, _) => "max_pool_grad".into(),
        Op::Pool(PoolKind::Sum, _) => "sum_pool".into(),
        Op::Pool(PoolKind::SumGrad, _) => "sum_pool_grad".into(),
        Op::Scatter(how) => if how.adds { "scatter_add" } else { "scatter_put" }.into(),
        Op::Cumulative(op, _) => format!("cumulative_{op:?}").to_lowercase(),
        Op::Attention(_, parts) if parts[0].is_gradient() => "attention_grad".into(),
        Op::Attention(..) => "attention".into(),
        Op::QuantizedMatmul(scheme) => format!("matmul_{}", scheme.name()),
        Op::Dequantize(scheme) => format!("dequantize_{}", scheme.name()),
        Op::ArgSort => "argsort".into(),
        Op::Fused(kernel) => fused_name(kernel),
        Op::Followed(followed) => {
            format!("{}+{}", name(&followed.product), fused_name(&followed.tail))
        }
        Op::Horizontal(kernels) => {
            let names: Vec<String> = kernels.iter().map(fused_name).collect();
            let mut distinct: Vec<&String> = names.iter().collect();
            distinct.sort_unstable();
            let counted =
                distinct.chunk_by(PartialEq::eq).map(|run| format!("{} x {}", run.len(), run[0]));
            format!("horizontal[{}]", counted.collect::<Vec<_>>().join(", "))
        }
    }
}

fn fused_name(kernel: &Fused) -> String {
    let steps = kernel.steps.iter().filter_map(|step| match step.op {
        StepOp::Load(_) | StepOp::Scalar(_) | StepOp::Index(_) | StepOp::Spread(_) => None,
        StepOp::Gather { .. } => Some("gather".into()),
        StepOp::Unary(op, _) => Some(format!("{op:?}")),
        StepOp::Binary(op, ..) => Some(format!("{op:?}")),
        StepOp::Select(..) => Some("where".into()),
        StepOp::Cast(_) => Some("cast".into()),
        StepOp::Reduce(op, _) => Some(format!("reduce_{op:?}")),
    });
    match steps.collect::<Vec<_>>().join(" ").to_lowercase() {
        steps if !steps.is_empty() => format!("fused[{steps}]"),
        _ if kernel.scalars.is_empty() => "copy".into(),
        _ => "fill".into(),
    }
}
