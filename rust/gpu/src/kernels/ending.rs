//! What becomes of a product's sums: its bias, ReLU, rounding and tail, as one fused kernel.

use burnish_ir::{Axes, BinaryOp, Fused, Layout, Level, Operand, ReduceOp, Step, StepOp, UnaryOp};

use super::steps::Steps;
use super::{Array, LaunchPlan, fused};
use crate::code::{Source, Var, when};

#[derive(Clone, Copy)]
pub struct Ending<'a> {
    /// It is dense.
    pub result: &'a Operand,
    /// With the result's axis along which it lies.
    pub bias: Option<(&'a Array, usize)>,
    pub relu: bool,
    /// With its inputs after the first.
    pub tail: Option<(&'a Fused, &'a [Array])>,
    pub outputs: &'a [Array],
}

/// A map whose first input and first step are the sums.
pub struct Finish<'a> {
    fused: Fused,
    inputs: Vec<Array>,
    outputs: &'a [Array],
}

impl<'a> Ending<'a> {
    /// Whether the sums are the only output.
    pub fn is_plain(self) -> bool {
        self.bias.is_none() && !self.relu && self.tail.is_none()
    }

    /// For sums that are in no memory yet.
    pub fn after_sums(self) -> Finish<'a> {
        let (dtype, layout) = (self.result.dtype.widened(), self.result.layout.clone());
        self.after(Array { source: Source::Faults, dtype, layout })
    }

    pub fn after(self, sums: Array) -> Finish<'a> {
        let (shape, dtype) = (&self.result.layout.shape, self.result.dtype);
        let mut fused = Fused::empty(shape, Axes::default());
        let mut push = |op, dtype| {
            fused.steps.push(Step { op, dtype, level: Level::Element });
            fused.steps.len() - 1
        };
        let (mut last, is_rounded) = (push(StepOp::Load(0), sums.dtype), sums.dtype == dtype);
        let mut inputs = vec![sums];
        if let Some((bias, axis)) = self.bias {
            let strides = (0..shape.len()).map(|at| isize::from(at == axis)).collect();
            let layout = Layout { shape: shape.clone(), strides, offset: bias.layout.offset };
            inputs.push(Array { layout, ..bias.clone() });
            let term = push(StepOp::Load(1), bias.dtype);
            last = push(StepOp::Binary(BinaryOp::Add, last, term), dtype.widened());
        }
        if self.relu {
            last = push(StepOp::Unary(UnaryOp::Relu, last), dtype.widened());
        }
        if dtype != dtype.widened() && (last > 0 || !is_rounded) {
            last = push(StepOp::Cast(last), dtype);
        }
        let Some((tail, others)) = self.tail else {
            return Finish {
                fused: Fused { outputs: vec![last], ..fused },
                inputs,
                outputs: self.outputs,
            };
        };
        let mut places: Vec<usize> = Vec::new();
        for step in &tail.steps {
            places.push(match step.op {
                StepOp::Load(0) => last,
                StepOp::Load(input) => push(StepOp::Load(inputs.len() + input - 1), step.dtype),
                op => push(op.with_operands(|operand| places[operand]), step.dtype),
            });
        }
        inputs.extend_from_slice(others);
        let outputs = tail.outputs.iter().map(|&step| places[step]).collect();
        let fused = Fused { steps: fused.steps, outputs, ..tail.clone() };
        Finish { fused, inputs, outputs: self.outputs }
    }
}

impl Finish<'_> {
    pub fn steps(&self) -> Steps<'_> {
        Steps { fused: &self.fused, inputs: &self.inputs, outputs: self.outputs }
    }

    /// Adds a kernel of its own.
    pub fn plan(&self, plan: &mut LaunchPlan) {
        fused::plan(plan, &self.fused, &self.inputs, self.outputs);
    }

    /// For the kernel that is being written: a function that takes the offset of a sum, the sum,
    /// and whether it is there.
    pub fn writer(&self) -> impl Fn(Var, Var, Var) {
        let steps = self.steps();
        let (bound, walk) = (steps.bind_some(|stream| stream > 0), steps.walk_along(0, false));
        move |index, sum, valid| {
            let mut at = bound.point(walk.offsets(index), valid);
            at.values[0] = Some(sum);
            self.fused.outputs.iter().for_each(|&step| _ = bound.value(step, &mut at, &[]));
            when(valid, || (0..self.outputs.len()).for_each(|output| bound.store(output, &at)));
        }
    }

    /// Adds a kernel that first adds up `count` results, which lie one after another in `parts`.
    pub fn add_parts(mut self, plan: &mut LaunchPlan, parts: &Array, count: usize) {
        let len = self.inputs[0].layout.numel();
        let mut outputs = self.outputs.to_vec();
        let layouts = self.inputs.iter_mut().chain(&mut outputs).map(|array| &mut array.layout);
        for layout in layouts.chain(&mut self.fused.indices) {
            layout.shape.insert(0, 1);
            layout.strides.insert(0, 0);
        }
        let Array { source, dtype, layout } = &mut self.inputs[0];
        (*source, layout.shape[0], layout.strides[0]) = (parts.source, count, len as isize);

        let load = Step { op: StepOp::Load(0), dtype: *dtype, level: Level::Element };
        let shifted = self.fused.steps.iter().map(|step| {
            let op = match step.op {
                StepOp::Load(0) => StepOp::Reduce(ReduceOp::Sum, 0),
                op => op.with_operands(|operand| operand + 1),
            };
            Step { op, level: Level::Row, ..*step }
        });
        let sum = Fused {
            steps: [load].into_iter().chain(shifted).collect(),
            outputs: self.fused.outputs.iter().map(|step| step + 1).collect(),
            axes: Axes::from_iter([0]),
            shape: layout.shape.clone(),
            ..self.fused
        };
        fused::plan(plan, &sum, &self.inputs, &outputs);
    }
}
