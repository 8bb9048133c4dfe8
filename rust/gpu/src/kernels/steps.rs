//! A fused kernel's steps, at one element or one row.

use burnish_ir::{BinaryOp, DType, Fused, Layout, Level, StepOp};

use super::walk::Walk;
use super::{Array, elementwise, math};
use crate::code::{Buffer, Var, offset, parameter, select, size};
use crate::faults::{Fault, Reporter};

/// A fused kernel and its operands. The streams of its walks are the inputs, the outputs, and the
/// index ramps, in that order.
#[derive(Clone, Copy)]
pub struct Steps<'a> {
    pub fused: &'a Fused,
    pub inputs: &'a [Array],
    pub outputs: &'a [Array],
}

impl<'a> Steps<'a> {
    pub fn layouts(self) -> impl Iterator<Item = &'a Layout> {
        self.inputs.iter().chain(self.outputs).map(|array| &array.layout).chain(&self.fused.indices)
    }

    /// The axis along which an input is gathered, if it is.
    fn gathered(self, stream: usize) -> Option<usize> {
        self.fused.steps.iter().find_map(|step| match step.op {
            StepOp::Gather { input, axis, .. } if input == stream => Some(axis),
            _ => None,
        })
    }

    /// The stream whose order in memory the threads follow.
    pub fn leader(self) -> usize {
        let fills =
            |array: &Array| array.layout.shape == self.fused.shape && !array.layout.is_broadcast();
        let output = self.outputs.iter().position(fills).map(|output| self.inputs.len() + output);
        output.or_else(|| self.inputs.iter().position(fills)).unwrap_or(0)
    }

    /// Over the reduced axes, or over the others.
    pub fn walk(self, reduced: bool) -> Walk {
        self.walk_along(self.leader(), reduced)
    }

    /// The same, in the order in which `stream` lies in memory.
    pub fn walk_along(self, stream: usize, reduced: bool) -> Walk {
        let mut walk = Walk::new(self.layouts().count());
        let gathered: Vec<_> = (0..self.layouts().count()).map(|at| self.gathered(at)).collect();
        for (axis, &size) in self.fused.shape.iter().enumerate() {
            let stride = |(layout, &gathered): (&Layout, &Option<usize>)| {
                let moves = layout.shape[axis] > 1 && gathered != Some(axis);
                if moves { layout.strides[axis] } else { 0 }
            };
            if self.fused.axes.contains(axis) == reduced {
                walk.push(size, self.layouts().zip(&gathered).map(stride));
            }
        }
        walk.in_order_of(stream)
    }

    /// The steps that load an input at each element, each with that input.
    pub fn loads(self) -> impl Iterator<Item = (usize, usize)> {
        self.fused.steps.iter().enumerate().filter_map(|(index, step)| match step.op {
            StepOp::Load(input) if step.level == Level::Element => Some((index, input)),
            _ => None,
        })
    }

    /// Whether a step is the result of arithmetic, or a cast of one.
    pub fn is_computed(self, step: usize) -> bool {
        match self.fused.steps[step].op {
            StepOp::Cast(x) => self.is_computed(x),
            op => is_arithmetic(op),
        }
    }

    /// Whether nothing but arithmetic reads a step, or its casts.
    fn is_only_operand(self, step: usize) -> bool {
        let steps = self.fused.steps.iter().enumerate().skip(step);
        let mut readers = steps.filter(|(_, it)| it.op.operands().any(|operand| operand == step));
        !self.fused.outputs.contains(&step)
            && readers.all(|(reader, it)| match it.op {
                StepOp::Cast(_) => self.is_only_operand(reader),
                op => is_arithmetic(op),
            })
    }

    pub fn array(self, stream: usize) -> &'a Array {
        self.inputs.iter().chain(self.outputs).nth(stream).expect("the stream is an operand")
    }

    pub fn reach(self) -> usize {
        let ramps = self.fused.indices.iter().map(|ramp| ramp.span().1.unsigned_abs());
        let arrays = self.inputs.iter().chain(self.outputs).map(Array::reach);
        arrays.chain(ramps).fold(self.fused.shape.iter().product(), usize::max)
    }

    /// Declares the buffers in the kernel that is being written.
    pub fn bind(self) -> Bound<'a> {
        self.bind_some(|_| true).with_scalars()
    }

    /// Declares only those of some streams.
    pub fn bind_some(self, is_used: impl Fn(usize) -> bool) -> Bound<'a> {
        let arrays = self.inputs.iter().chain(self.outputs).enumerate();
        let buffers =
            arrays.map(|(stream, array)| is_used(stream).then(|| array.buffer())).collect();
        let reporter = self.fused.can_fail().then(Reporter::new);
        Bound { steps: self, buffers, scalars: Vec::new(), reporter }
    }
}

/// Whether the sign of a NaN means nothing in its operands and its result.
fn is_arithmetic(op: StepOp) -> bool {
    matches!(op, StepOp::Binary(BinaryOp::Add | BinaryOp::Sub | BinaryOp::Mul | BinaryOp::Div, ..))
}

pub struct Bound<'a> {
    pub steps: Steps<'a>,
    buffers: Vec<Option<Buffer>>,
    scalars: Vec<Var>,
    reporter: Option<Reporter>,
}

/// An element or a row, and the values known there.
pub struct Point {
    /// Of each stream. They are those of a real element even if the point is not `valid`, so that
    /// loads need no branch and can overlap.
    pub offsets: Vec<Var>,
    pub valid: Var,
    pub values: Vec<Option<Var>>,
    /// A step's bits in memory, where those are known.
    pub bits: Vec<Option<Var>>,
}

impl Bound<'_> {
    /// With the scalars declared once, for all its points.
    pub fn with_scalars(self) -> Self {
        let scalars = self.steps.fused.scalars.iter().copied().map(elementwise::scalar);
        Bound { scalars: scalars.collect(), ..self }
    }

    pub fn point(&self, offsets: Vec<Var>, valid: Var) -> Point {
        let unknown = vec![None; self.steps.fused.steps.len()];
        Point { offsets, valid, values: unknown.clone(), bits: unknown }
    }

    /// The value of `step`. `rows` has those of the steps that are spread.
    pub fn value(&self, step: usize, at: &mut Point, rows: &[Option<Var>]) -> Var {
        if let Some(known) = at.values[step] {
            return known;
        }
        let Steps { fused, inputs, outputs } = self.steps;
        let (op, dtype) = (fused.steps[step].op, fused.steps[step].dtype);
        let mut operand = |step| self.value(step, at, rows);
        let value = match op {
            StepOp::Load(input) => {
                let load = || self.buffer(input).load(at.offsets[input]);
                let bits = *at.bits[step].get_or_insert_with(load);
                match dtype == DType::F16 && self.steps.is_only_operand(step) {
                    true => math::operand_from_half(bits.to(DType::U32), dtype),
                    false => elementwise::decode(bits, dtype),
                }
            }
            StepOp::Scalar(index) if self.scalars.is_empty() => {
                elementwise::scalar(fused.scalars[index])
            }
            StepOp::Scalar(index) => self.scalars[index],
            StepOp::Index(index) => {
                let moved = at.offsets[inputs.len() + outputs.len() + index];
                (moved + offset(fused.indices[index].offset)).to(DType::I64)
            }
            StepOp::Gather { input, axis, index, rule } => {
                let (index, layout) = (operand(index), &inputs[input].layout);
                let len = layout.shape[axis];
                let (position, found) = self.reporter().locate(rule, index, len, at.valid);
                let address = at.offsets[input] + position * offset(layout.strides[axis]);
                let bits = self.buffer(input).load(address);
                elementwise::decode(select(found, bits, 0), dtype)
            }
            StepOp::Unary(op, x) => elementwise::unary(op, operand(x), dtype),
            StepOp::Binary(op, a, b) => {
                let (operands, a, b) = (fused.steps[a].dtype, operand(a), operand(b));
                if op == BinaryOp::Pow && op.can_fail(operands) {
                    let (exponent, unused) = (b.to(DType::I64), parameter(0, DType::U64));
                    self.reporter().report(at.valid & b.lt(0), Fault::Power, exponent, unused);
                }
                elementwise::binary(op, a, b, operands)
            }
            StepOp::Select(condition, a, b) => match [condition, a, b].map(operand) {
                [condition, a, b] if dtype.is_float() => math::choose(condition, a, b),
                [condition, a, b] => select(condition, a, b),
            },
            StepOp::Cast(x) => elementwise::cast(operand(x), dtype),
            StepOp::Spread(row) => rows[row].expect("rows are worked out before a pass"),
            StepOp::Reduce(..) => unreachable!("a reduction is read before its pass"),
        };
        at.values[step] = Some(value);
        value
    }

    fn buffer(&self, stream: usize) -> Buffer {
        self.buffers[stream].expect("the stream is bound")
    }

    fn reporter(&self) -> &Reporter {
        self.reporter.as_ref().expect("the kernel can fail")
    }

    /// The outputs whose step is of `level`, and their steps.
    pub fn outputs(&self, level: Level) -> impl Iterator<Item = (usize, usize)> {
        let fused = self.steps.fused;
        let outputs = fused.outputs.iter().copied().enumerate();
        outputs.filter(move |&(_, step)| fused.steps[step].level == level)
    }

    /// The known value of `step`, or the float32 that it is the rounding of. Both store alike.
    pub fn unrounded(&self, step: usize, at: &Point) -> Var {
        let steps = &self.steps.fused.steps;
        let source = match (steps[step].op, steps[step].dtype) {
            (StepOp::Cast(x), DType::F16 | DType::BF16) if steps[x].dtype == DType::F32 => x,
            _ => step,
        };
        at.values[source].or(at.values[step]).expect("worked out before any store")
    }

    /// The bits to store for a step whose value is known. A copy keeps every bit.
    pub fn bits(&self, step: usize, at: &Point) -> Var {
        let dtype = self.steps.fused.steps[step].dtype;
        at.bits[step].unwrap_or_else(|| elementwise::encode(self.unrounded(step, at), dtype))
    }

    pub fn store(&self, output: usize, at: &Point) {
        let (step, stream) = (self.steps.fused.outputs[output], self.steps.inputs.len() + output);
        self.buffer(stream).store(at.offsets[stream], self.bits(step, at));
    }
}

/// `index`, or the last of `0..len` if it is beyond; and whether it is within.
pub fn clamp(index: Var, len: usize) -> (Var, Var) {
    let len = size(len);
    let within = index.lt(len);
    (select(within, index, len - 1), within)
}
