//! What becomes of the sums of a matmul or a convolution.

use burnish_ir::{Axes, Epilogue, Fused, Level, Operand, ReduceOp, Step, StepOp};

use super::runs::Runs;
use super::steps::Steps;
use super::{Array, LaunchPlan, fused};
use crate::code::{Source, Var};

/// An [`Epilogue`] with its operands: a map whose first input and first step are the sums.
#[derive(Clone)]
pub struct BoundEpilogue<'a> {
    fused: Fused,
    inputs: Vec<Array>,
    outputs: &'a [Array],
}

impl<'a> BoundEpilogue<'a> {
    /// For sums that are in no memory yet. `inputs` and `outputs` are the task's.
    pub fn new(epilogue: Epilogue, inputs: &[Array], outputs: &'a [Array]) -> BoundEpilogue<'a> {
        let Operand { dtype, layout } = epilogue.result;
        let others = epilogue.inputs.iter().map(|&at| inputs[at].clone());
        let inputs = [Array { source: Source::Faults, dtype, layout }].into_iter().chain(others);
        BoundEpilogue { fused: epilogue.kernel, inputs: inputs.collect(), outputs }
    }

    /// How many sums there are.
    pub fn count(&self) -> usize {
        self.inputs[0].layout.numel()
    }

    pub fn steps(&self) -> Steps<'_> {
        Steps { fused: &self.fused, inputs: &self.inputs, outputs: self.outputs }
    }

    /// Adds a kernel of its own, for `sums` that are in memory.
    pub fn plan(mut self, plan: &mut LaunchPlan, sums: Array) {
        self.inputs[0] = sums;
        fused::plan(plan, &self.fused, &self.inputs, self.outputs);
    }

    /// For the kernel that is being written: a function that takes the offset of `run` sums in a
    /// row, those sums, and whether they are there.
    pub fn writer(&self, run: usize) -> impl Fn(Var, &[Var], Var) {
        let steps = self.steps();
        let runs = Runs::up_to(run, steps, steps.walk_along(0, false), None);
        let (memory, outputs) = (runs.bind_from(1, steps), Vec::from_iter(0..self.outputs.len()));
        move |index, sums, valid| {
            for (nth, sums) in sums.chunks(runs.len).enumerate() {
                let mut points = memory.load(&runs.walk.offsets(index / runs.len + nth), valid);
                for (at, &sum) in points.iter_mut().zip(sums) {
                    at.values[0] = Some(sum);
                    self.fused
                        .outputs
                        .iter()
                        .for_each(|&step| _ = memory.bound.value(step, at, &[]));
                }
                memory.store(&outputs, &points);
            }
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
