//! The launches that a program is made of.

use smallvec::SmallVec;

use crate::{DType, Epilogue, Fused, KernelOp, Layout, Scatter, StepOp};

/// How a launch sees one of its buffers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub dtype: DType,
    pub layout: Layout,
}

/// One launch.
#[derive(Clone, Debug)]
pub enum Op {
    /// A kernel without reductions may write over an input that it reads with the same layout.
    Fused(Fused),
    /// Fused kernels without reductions, which may run in any order. Their operands follow on.
    Horizontal(Vec<Fused>),
    /// `(index, values)`, written into the output, which already holds the starting values.
    Scatter(Scatter),
    /// Its operands have the layouts that the backend has asked for.
    Kernel(Box<KernelCall>),
}

/// A launch of a primitive that has a kernel of its own.
#[derive(Clone, Debug)]
pub struct KernelCall {
    pub op: KernelOp,
    /// Which of the primitive's results each output is.
    pub results: SmallVec<[usize; 3]>,
    /// A matmul or a convolution has one, whose inputs follow the two factors.
    pub epilogue: Option<Epilogue>,
}

/// An operand in one of a program's slots of memory.
#[derive(Clone, PartialEq)]
pub struct Use {
    pub slot: usize,
    pub operand: Operand,
}

impl Use {
    pub fn last_size(&self) -> usize {
        self.operand.layout.shape.last().copied().unwrap_or(1)
    }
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
            Op::Scatter(_) | Op::Kernel(_) => &[],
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
