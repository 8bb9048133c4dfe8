//! Elementwise work on the result of a matmul or a convolution, on its way to memory.

use crate::{BinaryOp, DType, Fused, Operand, Step, StepOp, UnaryOp, Use};

/// A backend that can do the first steps in registers, or have a library do them, takes them off.
#[derive(Clone, Debug)]
pub struct Epilogue {
    /// The kernel's first input, which is dense and need never be stored.
    pub result: Operand,
    /// Its first step loads the result, and its outputs are the task's. It has no reduction or
    /// gather, and cannot fail.
    pub kernel: Fused,
    /// The position among the task's inputs of each of the kernel's others.
    pub inputs: Vec<usize>,
}

impl Epilogue {
    /// The one that only stores `result`.
    pub fn plain(result: Operand) -> Epilogue {
        let kernel = Fused::copy(&result.layout.shape, result.dtype, result.dtype);
        Epilogue { result, kernel, inputs: Vec::new() }
    }

    /// Whether the result can go straight to the only one of the task's `outputs`.
    pub fn is_plain(&self, outputs: &[Use]) -> bool {
        let [Use { operand: Operand { layout, .. }, .. }] = outputs else { return false };
        let result = &self.result.layout;
        self.kernel.steps.len() == 1
            && layout.offset == result.offset
            && layout.same_strides(result)
    }

    /// Takes off the addition of a contiguous vector along `axis`, if that comes first and the
    /// backend `accepts` the vector. It gives its position among the task's `inputs`.
    pub fn take_bias(
        &mut self,
        inputs: &[Use],
        axis: usize,
        accepts: impl Fn(&Operand) -> bool,
    ) -> Option<usize> {
        self.take_vector(BinaryOp::Add, inputs, axis, accepts)
    }

    /// The same for any `op` whose operands commute.
    pub fn take_vector(
        &mut self,
        op: BinaryOp,
        inputs: &[Use],
        axis: usize,
        accepts: impl Fn(&Operand) -> bool,
    ) -> Option<usize> {
        let (at, steps) = (self.next()?, &self.kernel.steps);
        let term = match steps[at].op {
            StepOp::Binary(own, 0, term) | StepOp::Binary(own, term, 0) if own == op => term,
            _ => return None,
        };
        let stored = match steps[term].op {
            StepOp::Cast(half) if steps[half].dtype.widened() == steps[term].dtype => half,
            _ => term,
        };
        let StepOp::Load(input @ 1..) = steps[stored].op else { return None };
        let (position, bias) = (self.inputs[input - 1], &inputs[self.inputs[input - 1]].operand);
        let mut axes = bias.layout.axes().enumerate();
        let is_vector =
            axes.all(|(a, (size, stride))| size == 1 || stride == isize::from(a == axis));
        (is_vector && accepts(bias)).then(|| self.start_at(at))?;
        Some(position)
    }

    /// Takes off a ReLU, if that comes first.
    pub fn take_relu(&mut self) -> bool {
        self.take(|step| step.op == StepOp::Unary(UnaryOp::Relu, 0))
    }

    /// Takes off `where(bound <= x, bound, x)` for a positive number, if that comes first.
    pub fn take_ceiling(&mut self) -> Option<f32> {
        let Fused { steps, outputs, scalars, .. } = &self.kernel;
        let readers = |step: usize| -> Vec<usize> {
            (0..steps.len()).filter(|&at| steps[at].op.operands().any(|it| it == step)).collect()
        };
        let number = |step: usize| match steps[step].op {
            StepOp::Scalar(at) => Some(scalars[at].number().to_f64()),
            _ => None,
        };
        let [test, choice] = readers(0)[..] else { return None };
        let (StepOp::Binary(BinaryOp::Le, bound, 0), StepOp::Select(condition, chosen, 0)) =
            (steps[test].op, steps[choice].op)
        else {
            return None;
        };
        let bound = number(bound).filter(|&it| it > 0.0 && f64::from(it as f32) == it)?;
        let is_private =
            readers(test) == [choice] && !outputs.iter().any(|&it| it == 0 || it == test);
        (is_private && condition == test && number(chosen) == Some(bound)).then_some(())?;
        self.start_at(choice);
        Some(bound as f32)
    }

    /// Takes off the rounding to a 16-bit float that the backend `accepts`, if that comes first.
    pub fn take_rounding(&mut self, accepts: impl Fn(DType) -> bool) -> bool {
        let wide = self.result.dtype;
        self.take(|Step { op, dtype, .. }| {
            op == StepOp::Cast(0) && dtype != wide && dtype.widened() == wide && accepts(dtype)
        })
    }

    fn take(&mut self, fits: impl Fn(Step) -> bool) -> bool {
        self.next().filter(|&at| fits(self.kernel.steps[at])).map(|at| self.start_at(at)).is_some()
    }

    /// The step that reads the result, if nothing else needs that.
    fn next(&self) -> Option<usize> {
        let Fused { steps, outputs, .. } = &self.kernel;
        let mut readers = (0..steps.len()).filter(|&at| steps[at].op.operands().any(|it| it == 0));
        readers.next().filter(|_| readers.next().is_none() && !outputs.contains(&0))
    }

    /// Makes the step `first` the result, and drops what only that has read.
    fn start_at(&mut self, first: usize) {
        let Fused { steps, outputs, .. } = &mut self.kernel;
        let mut is_live = vec![false; steps.len()];
        outputs.iter().for_each(|&output| is_live[output] = true);
        for at in (0..steps.len()).rev().filter(|&at| at != first) {
            if is_live[at] {
                steps[at].op.operands().for_each(|operand| is_live[operand] = true);
            }
        }
        self.result.dtype = steps[first].dtype;
        let (mut places, positions) = (vec![0; steps.len()], std::mem::take(&mut self.inputs));
        let mut kept = vec![Step { op: StepOp::Load(0), ..steps[first] }];
        for at in (0..steps.len()).filter(|&at| is_live[at] && at != first) {
            let mut op = steps[at].op.with_operands(|operand| places[operand]);
            if let StepOp::Load(input) = &mut op {
                self.inputs.push(positions[*input - 1]);
                *input = self.inputs.len();
            }
            places[at] = kept.len();
            kept.push(Step { op, ..steps[at] });
        }
        outputs.iter_mut().for_each(|output| *output = places[*output]);
        *steps = kept;
    }
}
