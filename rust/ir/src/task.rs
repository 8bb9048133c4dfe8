//! The launches that a program is made of.

use std::sync::Arc;

use crate::{
    Attention, AttentionPart, Conv, ConvKind, DType, Fused, Layout, PoolKind, Precision, ReduceOp,
    Scatter, Scheme, StepOp, Window,
};

/// How a launch sees one of its buffers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub dtype: DType,
    pub layout: Layout,
}

/// Work done on a product while it is in registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Epilogue {
    /// Adds a third input: a contiguous vector along the columns, or the output channels.
    pub bias: bool,
    pub relu: bool,
}

/// One launch. Inputs may have any layout unless stated. Only fused kernels have operands of a half
/// dtype, unless the backend [takes halves](crate::Backend::takes_halves).
#[derive(Clone, Debug)]
pub enum Op {
    /// A kernel without reductions may write over an input that it reads with the same layout.
    Fused(Fused),
    /// Fused kernels without reductions, which may run in any order. Their operands follow on.
    Horizontal(Vec<Fused>),
    /// `(index, values)`, written into the output, which already holds the starting values.
    Scatter(Scatter),
    /// Along an axis. Input and output are contiguous.
    Cumulative(ReduceOp, usize),
    /// Input and output are contiguous.
    ArgSort,
    /// The output is contiguous.
    Matmul(Precision, Epilogue),
    /// The output is channels-last; for a weight gradient, it is `(in, window.., out)` in memory.
    Conv(ConvKind, Arc<Conv>, Epilogue),
    Followed(Box<Followed>),
    /// Inputs and output are contiguous. The weight may be of a half dtype on any backend.
    QuantizedMatmul(Scheme),
    /// Input and output are contiguous.
    Dequantize(Scheme),
    /// Inputs and output are channels-last.
    Pool(PoolKind, Arc<Window>),
    /// With an output for each of these parts, whose rows are contiguous.
    Attention(Attention, Vec<AttentionPart>),
}

/// A matmul or a convolution whose result goes through a fused kernel on its way to memory.
#[derive(Clone, Debug)]
pub struct Followed {
    pub product: Op,
    /// How many of the task's first inputs are the product's.
    pub factors: usize,
    pub result: Operand,
    /// It has no reduction or gather, and cannot fail. Its inputs are `result` and then the rest of
    /// the task's, and its outputs are the task's.
    pub tail: Fused,
}

/// An operand in one of a program's slots of memory.
#[derive(Clone, PartialEq)]
pub struct Use {
    pub slot: usize,
    pub operand: Operand,
}

/// A value that a program replaces, with the same dense layout.
#[derive(Clone, Copy)]
pub struct StateUpdate {
    /// The slots before and after.
    pub old: usize,
    pub new: usize,
    pub dtype: DType,
    pub len: usize,
    /// Whether both may be one buffer. Only a scatter then writes it while a task can yet fail.
    pub may_be_in_place: bool,
}

/// One step of a program.
#[derive(Clone)]
pub struct Task {
    pub op: Op,
    pub inputs: Vec<Use>,
    pub outputs: Vec<Use>,
}

impl Task {
    /// Whether it only moves its input, with the same strides, and so has nothing to do in place.
    pub fn is_plain_copy(&self) -> bool {
        let Op::Fused(kernel) = &self.op else { return false };
        matches!(kernel.steps[..], [step] if step.op == StepOp::Load(0))
            && kernel.outputs.len() == 1
    }

    /// The fused kernels that it consists of, if it does, each with its inputs and outputs.
    pub fn kernels(&self) -> impl Iterator<Item = (&Fused, &[Use], &[Use])> {
        let kernels = match &self.op {
            Op::Fused(kernel) => std::slice::from_ref(kernel),
            Op::Horizontal(kernels) => kernels,
            _ => &[],
        };
        let (mut inputs, mut outputs) = (&self.inputs[..], &self.outputs[..]);
        kernels.iter().map(move |kernel| {
            let (reads, writes);
            (reads, inputs) = inputs.split_at(kernel.inputs());
            (writes, outputs) = outputs.split_at(kernel.outputs.len());
            (kernel, reads, writes)
        })
    }
}
