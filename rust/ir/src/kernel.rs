//! The description of a fused kernel, from which each backend generates its own code.

use crate::{Axes, BinaryOp, DType, Dims, IndexRule, Layout, ReduceOp, Scalar, UnaryOp};

/// Elementwise steps over one shape, with reductions over one set of axes.
///
/// `steps`, `outputs` and `axes` decide the code. The other fields, and the operands' layouts,
/// are only its arguments.
#[derive(Clone, Debug, PartialEq)]
pub struct Fused {
    /// In order: a step names only earlier ones.
    pub steps: Vec<Step>,
    /// The step that each output operand receives.
    pub outputs: Vec<usize>,
    pub axes: Axes,
    pub shape: Dims,
    pub scalars: Vec<Scalar>,
    pub indices: Vec<Layout>,
}

/// How many values a step has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Level {
    /// One for each element of the kernel's shape.
    Element,
    /// One for each result of a reduction.
    Row,
}

/// A backend may keep a step of a half dtype in float32 precision, unless it is a `Cast`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Step {
    pub op: StepOp,
    pub dtype: DType,
    pub level: Level,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StepOp {
    /// Reads an input operand.
    Load(usize),
    /// One of `Fused::scalars`.
    Scalar(usize),
    /// The offset that one of `Fused::indices` gives this element, as an int64.
    Index(usize),
    /// Reads an input operand, at the position on `axis` that the step `index` gives.
    Gather {
        input: usize,
        axis: usize,
        index: usize,
        rule: IndexRule,
    },
    Unary(UnaryOp, usize),
    Binary(BinaryOp, usize, usize),
    Select(usize, usize, usize),
    Cast(usize),
    /// From elements to rows.
    Reduce(ReduceOp, usize),
    /// From rows back to elements.
    Spread(usize),
}

impl StepOp {
    /// The steps that this one reads.
    pub fn operands(self) -> impl Iterator<Item = usize> {
        let (steps, count) = match self {
            Self::Load(_) | Self::Scalar(_) | Self::Index(_) => ([0; 3], 0),
            Self::Gather { index: a, .. }
            | Self::Unary(_, a)
            | Self::Cast(a)
            | Self::Reduce(_, a)
            | Self::Spread(a) => ([a, 0, 0], 1),
            Self::Binary(_, a, b) => ([a, b, 0], 2),
            Self::Select(c, a, b) => ([c, a, b], 3),
        };
        steps.into_iter().take(count)
    }

    /// The same step, reading `renumber` of each step that this one reads.
    pub fn with_operands(self, renumber: impl Fn(usize) -> usize) -> StepOp {
        match self {
            Self::Load(_) | Self::Scalar(_) | Self::Index(_) => self,
            Self::Gather { input, axis, index, rule } => {
                Self::Gather { input, axis, index: renumber(index), rule }
            }
            Self::Unary(op, a) => Self::Unary(op, renumber(a)),
            Self::Binary(op, a, b) => Self::Binary(op, renumber(a), renumber(b)),
            Self::Select(c, a, b) => Self::Select(renumber(c), renumber(a), renumber(b)),
            Self::Cast(a) => Self::Cast(renumber(a)),
            Self::Reduce(op, a) => Self::Reduce(op, renumber(a)),
            Self::Spread(a) => Self::Spread(renumber(a)),
        }
    }
}

impl Fused {
    /// The kernel that copies one operand of dtype `from` to one of dtype `to`.
    pub fn copy(shape: &[usize], from: DType, to: DType) -> Fused {
        let step = |op, dtype| Step { op, dtype, level: Level::Element };
        let mut steps = vec![step(StepOp::Load(0), from)];
        if from != to {
            steps.push(step(StepOp::Cast(0), to));
        }
        Fused { outputs: vec![steps.len() - 1], steps, ..Fused::empty(shape, Axes::default()) }
    }

    /// How many inputs it has. Each is read by one step.
    pub fn inputs(&self) -> usize {
        let reads = |step: &&Step| matches!(step.op, StepOp::Load(_) | StepOp::Gather { .. });
        self.steps.iter().filter(reads).count()
    }

    /// Whether a bad index or exponent can make it fail.
    pub fn can_fail(&self) -> bool {
        self.steps.iter().any(|step| match step.op {
            StepOp::Gather { .. } => true,
            StepOp::Binary(op, ..) => op.can_fail(step.dtype),
            _ => false,
        })
    }

    /// Rounds each computed half before another step reads it. All of its readers then see what
    /// is stored, and what a kernel for each operation would give.
    pub fn round_halves(&mut self) {
        use {BinaryOp as B, ReduceOp as R, UnaryOp as U};
        let is_inexact = |step: &Step| match step.op {
            _ if step.dtype == step.dtype.widened() => false,
            StepOp::Unary(op, _) => !matches!(op, U::Neg | U::Abs | U::Sign | U::Relu),
            StepOp::Binary(op, ..) => !matches!(op, B::Max | B::Min),
            StepOp::Reduce(op, _) => !matches!(op, R::Max | R::Min),
            _ => false,
        };
        let mut is_read = vec![false; self.steps.len()];
        self.steps.iter().flat_map(|step| step.op.operands()).for_each(|at| is_read[at] = true);
        let mut places = Vec::with_capacity(self.steps.len());
        for (step, is_read) in std::mem::take(&mut self.steps).into_iter().zip(is_read) {
            self.steps.push(Step { op: step.op.with_operands(|at| places[at]), ..step });
            if is_read && is_inexact(&step) {
                self.steps.push(Step { op: StepOp::Cast(self.steps.len() - 1), ..step });
            }
            places.push(self.steps.len() - 1);
        }
        self.outputs.iter_mut().for_each(|output| *output = places[*output]);
    }

    /// A kernel with no steps yet.
    pub fn empty(shape: &[usize], axes: Axes) -> Fused {
        Fused {
            steps: Vec::new(),
            outputs: Vec::new(),
            axes,
            shape: Dims::from_slice(shape),
            scalars: Vec::new(),
            indices: Vec::new(),
        }
    }
}
