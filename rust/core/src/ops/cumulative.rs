//! Running sums and products.

use burnish_ir::{Cumulative, DType, KernelOp, Kind, ReduceOp, Result, Size};

use super::reduce::accumulator;
use super::shape::axis_of;
use super::{Derivative, Rules, Term, by_input, concat, flip};
use crate::Value;
use crate::batch::Operands;
use crate::composite::{composite, label};
use crate::dispatch::apply;

fn running(
    name: &'static str,
    op: ReduceOp,
    x: &Value,
    axis: i64,
    dtype: Option<DType>,
) -> Result<Value> {
    let (axis, dtype) = (axis_of(axis, x.rank())?, accumulator(x, dtype));
    // A narrower integer wraps to the same result.
    let work = if dtype.kind() >= Kind::Float { dtype.widened() } else { DType::I64 };
    composite(label!(name, axis, dtype), &[x], |v| {
        apply(
            KernelOp::Cumulative(Cumulative { function: op, axis }).into(),
            &[&v[0].cast(dtype)?.cast(work)?],
        )?
        .cast(dtype)
    })
}

pub fn cumulative_sum(x: &Value, axis: i64, dtype: Option<DType>) -> Result<Value> {
    running("cumulative_sum", ReduceOp::Sum, x, axis, dtype)
}

pub fn cumulative_prod(x: &Value, axis: i64, dtype: Option<DType>) -> Result<Value> {
    running("cumulative_prod", ReduceOp::Prod, x, axis, dtype)
}

/// `x` moved on by `by` places along `axis`, with `fill` coming in.
pub(super) fn shifted(x: &Value, axis: usize, by: usize, fill: f64) -> Result<Value> {
    let (len, by) = (x.sizes()[axis], x.sizes()[axis].min(by));
    let filling = Term::from(fill).to_value(x.dtype, x.narrow(axis, 0, by)?.sizes(), x.device)?;
    concat(&[filling, x.narrow(axis, 0, len - by)?], Some(axis as i64))
}

/// 1, 2, 4 and so on, up to at least half of `len`. More do no harm, so a free length only gets a
/// bound. A file cannot be traced again, and so gets a high one.
pub(super) fn doublings(len: Size) -> impl Iterator<Item = usize> {
    let is_kept =
        || crate::scope::with(|context| context.trace.as_ref().is_some_and(|it| it.keeps_names));
    let least = if len.known().is_none() && is_kept() { 1 << 24 } else { 1 };
    let bound = (len.example() as usize).max(least).next_power_of_two();
    assert!(len <= bound);
    (0..bound.ilog2()).map(|k| 1 << k)
}

impl Rules for Cumulative {
    fn derivative(&self, d: &Derivative, wanted: &[bool]) -> Result<Vec<Option<Value>>> {
        by_input(wanted, |_| derivative(self.function, self.axis, d))
    }

    fn batch(&self, b: &Operands) -> Result<Vec<Value>> {
        b.apply(KernelOp::Cumulative(Cumulative { axis: self.axis + 1, ..*self }).into())
    }
}

fn derivative(op: ReduceOp, axis: usize, d: &Derivative) -> Result<Value> {
    let reversed = |x: &Value| flip(x, Some(&[axis as i64]));
    let mut sums = reversed(d.cotangent())?;
    if op == ReduceOp::Sum {
        return reversed(&cumulative_sum(&sums, axis as i64, None)?);
    }
    // The gradient is y[i - 1] s[i], with s[i] = g[i] + x[i + 1] s[i + 1]. Doubling the reach of
    // that recurrence solves it with no division, so zeros need no case of their own.
    let mut factors = shifted(&reversed(&d.inputs[0])?, axis, 1, 0.0)?;
    for by in doublings(sums.sizes()[axis]) {
        sums = sums.add(&factors.mul(&shifted(&sums, axis, by, 0.0)?)?)?;
        factors = factors.mul(&shifted(&factors, axis, by, 0.0)?)?;
    }
    shifted(d.output(), axis, 1, 1.0)?.mul(&reversed(&sums)?)
}
