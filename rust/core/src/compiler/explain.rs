//! A program as text.

use std::fmt;

use burnish_ir::{Device, Fused, KernelCall, Op, Operand, StepOp, Task, Tuple, Use, cost};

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
        let makers = self.executable.makers();
        for (index, step) in self.plan.steps.iter().enumerate() {
            let list = |uses: &[Use]| {
                uses.iter().map(|used| self.describe(used)).collect::<Vec<_>>().join(", ")
            };
            write!(
                f,
                "\n{:4}. {}: {} -> {}",
                index + 1,
                name(step, self.device),
                list(&step.inputs),
                list(&step.outputs)
            )?;
            if let Some((_, maker)) = makers.iter().find(|it| it.0 == index) {
                write!(f, " [by {maker}]")?;
            }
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
        name: name(task, device),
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

/// With what follows it, as in `matmul+bias+relu+fused[add]`.
fn kernel_name(
    KernelCall { op, epilogue, .. }: &KernelCall,
    task: &Task,
    device: Device,
) -> String {
    let (mut name, Some(mut epilogue)) = (op.name(), epilogue.clone()) else { return op.name() };
    let axis = op.bias_axis(epilogue.result.layout.shape.len());
    if axis.and_then(|axis| epilogue.take_bias(&task.inputs, axis, |_| true)).is_some() {
        name += "+bias";
    }
    // A GPU rounds a 16-bit result as a matter of course.
    let rounds = |_| device != Device::CPU;
    epilogue.take_rounding(rounds);
    if axis.is_some() && epilogue.take_relu() {
        name += "+relu";
    }
    epilogue.take_rounding(rounds);
    if epilogue.is_plain(&task.outputs) { name } else { name + "+" + &fused_name(&epilogue.kernel) }
}

fn name(task: &Task, device: Device) -> String {
    match &task.op {
        Op::Kernel(call) => kernel_name(call, task, device),
        Op::Scatter(how) => if how.adds { "scatter_add" } else { "scatter_put" }.into(),
        Op::Fused(kernel) => fused_name(kernel),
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
