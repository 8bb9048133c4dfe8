//! Reductions, and the composites that broadcast one back.

use burnish_ir::{
    Axes, DType, Function, Kind, Number, Prim, Quantity, ReduceOp, Relation, Result, Size, Tuple,
    bail,
};

use super::creation::positions;
use super::shape::{axes_of, axis_of};
use super::{Derivative, Term, unary};
use crate::composite::{Label, composite, label};
use crate::dispatch::apply;
use crate::{Value, precision};

impl Value {
    /// Keeps the dtype, and the reduced axes with size 1.
    pub(crate) fn reduce(&self, op: ReduceOp, axes: Axes) -> Result<Value> {
        if self.dtype.is_complex() && matches!(op, ReduceOp::Max | ReduceOp::Min) {
            bail!(DType, "complex numbers have no order, got {}", self.dtype; got = self.dtype);
        }
        let axes: Axes =
            (0..self.rank()).filter(|&a| axes.contains(a) && !self.sizes()[a].is(1)).collect();
        if axes.is_empty() {
            return Ok(self.clone());
        }
        let op = match (op, self.dtype) {
            (ReduceOp::Sum, DType::Bool) => ReduceOp::Max,
            (ReduceOp::Prod, DType::Bool) => ReduceOp::Min,
            _ => op,
        };
        apply(Prim::Reduce(op, axes), &[self])
    }

    pub(crate) fn total(&self, axes: Axes) -> Result<Value> {
        self.reduce(ReduceOp::Sum, axes)
    }

    pub(crate) fn all_axes(&self) -> Axes {
        (0..self.rank()).collect()
    }
}

pub(super) fn derivative(op: ReduceOp, axes: Axes, d: &Derivative) -> Result<Value> {
    let (x, y, g) = (&d.inputs[0], d.output(), d.cotangent());
    match op {
        ReduceOp::Sum => g.broadcast_to(x.sizes()),
        // Ties share it equally.
        ReduceOp::Max | ReduceOp::Min => {
            let wins = x.eq(y)?.or(&unary::isnan(x)?)?;
            let ties = wins.cast(x.dtype.widened())?.total(axes)?;
            wins.select(&g.div(&ties)?.cast(x.dtype)?, 0.0)
        }
        // The product of the others, with zeros kept out of the division. A single other zero
        // stays in as a factor, since the second derivative needs it.
        ReduceOp::Prod => {
            let wide = x.widen()?;
            let is_zero = wide.eq(0.0)?;
            let (nonzero, zeros) = (is_zero.select(1.0, &wide)?, is_zero.select(&wide, 0.0)?);
            let count = is_zero.cast(DType::I64)?;
            let other_zeros = count.total(axes)?.sub(&count)?;
            let one_zero = other_zeros.eq(1)?.select(&zeros.total(axes)?.sub(&zeros)?, 0.0)?;
            let others = nonzero.reduce(op, axes)?.div(&nonzero)?;
            g.mul(&others.mul(&other_zeros.eq(0)?.select(1.0, &one_zero)?)?)?.cast(x.dtype)
        }
    }
}

/// Which axes a reduction takes, all of them by default, and whether they stay with size 1.
#[derive(Clone, Copy)]
pub struct Over<'a> {
    pub axes: Option<&'a [i64]>,
    pub keepdims: bool,
}

/// The composite of `define`, which keeps the reduced axes. Those are added to its `label`.
fn reduction(
    mut label: Label,
    x: &Value,
    over: Over,
    define: impl FnOnce(&Value, Axes) -> Result<Value>,
) -> Result<Value> {
    let axes: Axes = axes_of(over.axes, x.rank())?.into_iter().collect();
    label.attributes.extend([("axes", axes.into()), ("keepdims", over.keepdims.into())]);
    composite(label, &[x], |v| {
        let result = define(&v[0], axes)?;
        if over.keepdims { Ok(result) } else { result.reshape(&axes.remove(x.sizes())) }
    })
}

/// The dtype of a sum or a product: the one `given`, or else 64 bits for bools and integers.
pub(super) fn accumulator(x: &Value, given: Option<DType>) -> DType {
    given.unwrap_or(match x.dtype.kind() {
        Kind::Float | Kind::Complex => x.dtype,
        _ if x.dtype.is_unsigned_int() => DType::U64,
        _ => DType::I64,
    })
}

fn accumulate(
    name: &'static str,
    op: ReduceOp,
    x: &Value,
    over: Over,
    dtype: Option<DType>,
) -> Result<Value> {
    let dtype = dtype.unwrap_or_else(|| precision::sensitive(accumulator(x, None)));
    reduction(label!(name, dtype), x, over, |x, axes| x.cast(dtype)?.reduce(op, axes))
}

pub fn sum(x: &Value, over: Over, dtype: Option<DType>) -> Result<Value> {
    accumulate("sum", ReduceOp::Sum, x, over, dtype)
}

pub fn prod(x: &Value, over: Over, dtype: Option<DType>) -> Result<Value> {
    accumulate("prod", ReduceOp::Prod, x, over, dtype)
}

pub fn any(x: &Value, over: Over) -> Result<Value> {
    accumulate("sum", ReduceOp::Sum, x, over, Some(DType::Bool))
}

pub fn all(x: &Value, over: Over) -> Result<Value> {
    accumulate("prod", ReduceOp::Prod, x, over, Some(DType::Bool))
}

/// The dtype of a statistic, and the one that it is worked out in.
fn statistic_dtypes(x: &Value, dtype: Option<DType>) -> Result<(DType, DType)> {
    let result = dtype.unwrap_or(x.dtype.or_float());
    if !result.real().is_float() {
        bail!(DType, "expected a float dtype for the result, got {result}"; got = result);
    }
    Ok((result, result.widened()))
}

fn average(x: &Value, axes: Axes, correction: f64) -> Result<Value> {
    let count = axes.count(x.sizes());
    let count: Term = match correction.fract() == 0.0 && correction.abs() < 1e9 {
        true => (count - Size::new(correction as i64)).max(0).into(),
        false => {
            let rest = Quantity::from(count).apply(Function::Sub, correction.into());
            let positive = rest.filter(|&rest| Quantity::from(0.0).test(Relation::Lt, rest));
            positive
                .map_or_else(|| (count.example() as f64 - correction).max(0.0).into(), Term::from)
        }
    };
    Ok(x.total(axes)?.real_form().div(count)?.complex_if(x.dtype.is_complex()))
}

pub fn mean(x: &Value, over: Over, dtype: Option<DType>) -> Result<Value> {
    let (result, work) = statistic_dtypes(x, dtype)?;
    reduction(label!("mean", dtype = result), x, over, |x, axes| {
        average(&x.cast(work)?, axes, 0.0)?.cast(result)
    })
}

/// Two passes, since the sum of squares less the squared sum cancels.
fn spread(
    name: &'static str,
    x: &Value,
    over: Over,
    correction: f64,
    dtype: Option<DType>,
    finish: fn(&Value) -> Result<Value>,
) -> Result<Value> {
    let (result, work) = statistic_dtypes(x, dtype)?;
    reduction(
        label!(name, correction),
        &x.cast(if dtype.is_some() { result } else { x.dtype })?,
        over,
        |x, axes| {
            let x = x.cast(work)?;
            let deviations = x.sub(&average(&x, axes, 0.0)?)?;
            let squares = super::real(&deviations.mul(&super::conj(&deviations)?)?)?;
            finish(&average(&squares, axes, correction)?)?.cast(result.real())
        },
    )
}

pub fn var(x: &Value, over: Over, correction: f64, dtype: Option<DType>) -> Result<Value> {
    spread("var", x, over, correction, dtype, |variance| Ok(variance.clone()))
}

pub fn std(x: &Value, over: Over, correction: f64, dtype: Option<DType>) -> Result<Value> {
    // The root's derivative at 0 is infinite, and one constant row would make a batch's gradient NaN.
    spread("std", x, over, correction, dtype, |variance| {
        let is_zero = variance.eq(0.0)?;
        is_zero.select(0.0, &unary::sqrt(&is_zero.select(1.0, variance)?)?)
    })
}

fn extreme(op: ReduceOp, x: &Value, axes: Axes) -> Result<Value> {
    if axes.count(x.sizes()) == 0 {
        bail!(
            Shape,
            "there is no extreme of an empty axis, in shape {}",
            Tuple(x.sizes());
            shape = x.sizes()
        );
    }
    x.reduce(op, axes)
}

pub fn max(x: &Value, over: Over) -> Result<Value> {
    reduction(label!("max"), x, over, |x, axes| extreme(ReduceOp::Max, x, axes))
}

pub fn min(x: &Value, over: Over) -> Result<Value> {
    reduction(label!("min"), x, over, |x, axes| extreme(ReduceOp::Min, x, axes))
}

/// The first position that holds the extreme, where a NaN beats everything.
fn position_of(op: ReduceOp, x: &Value, axis: Option<i64>, keepdims: bool) -> Result<Value> {
    let over = Over { axes: axis.as_ref().map(std::slice::from_ref), keepdims };
    let label = label!(if op == ReduceOp::Max { "argmax" } else { "argmin" });
    reduction(label, &x.stop_gradient(), over, |x, axes| {
        let places = match axis {
            Some(axis) => positions(x, axis_of(axis, x.rank())?)?,
            None => super::creation::iota(x.size(), x.device)?.reshape(x.sizes())?,
        };
        let wins = x.eq(&extreme(op, x, axes)?)?.or(&unary::isnan(x)?)?;
        wins.select(&places, Term::Number(Number::Int(i64::MAX.into())))?
            .reduce(ReduceOp::Min, axes)
    })
}

pub fn argmax(x: &Value, axis: Option<i64>, keepdims: bool) -> Result<Value> {
    position_of(ReduceOp::Max, x, axis, keepdims)
}

pub fn argmin(x: &Value, axis: Option<i64>, keepdims: bool) -> Result<Value> {
    position_of(ReduceOp::Min, x, axis, keepdims)
}

/// The maximum, to subtract before `exp`. It cancels out, so it needs no gradient.
pub(super) fn peak(x: &Value, axes: Axes) -> Result<Value> {
    x.stop_gradient().reduce(ReduceOp::Max, axes)
}

/// `log(sum(exp(x)))`, for `x` that has had its peak subtracted.
fn log_total_exp(x: &Value, axes: Axes) -> Result<Value> {
    unary::log(&unary::exp(x)?.total(axes)?)
}

pub fn logsumexp(x: &Value, over: Over) -> Result<Value> {
    reduction(label!("logsumexp"), x, over, |x, axes| {
        let wide = x.widen()?;
        let peak = peak(&wide, axes)?;
        let shift = unary::isfinite(&peak)?.select(&peak, 0.0)?;
        log_total_exp(&wide.sub(&shift)?, axes)?.add(&shift)?.cast(x.dtype.or_float())
    })
}

/// Runs `define` on `x` less its peak along `axis`, as one kernel.
fn normalised(
    name: &'static str,
    x: &Value,
    axis: i64,
    define: fn(&Value, Axes) -> Result<Value>,
) -> Result<Value> {
    // As in PyTorch, a scalar counts as a vector of one.
    let axes: Axes = [axis_of(axis, x.rank().max(1))?].into_iter().collect();
    composite(label!(name, axes), &[x], |v| {
        let wide = v[0].widen()?;
        define(&wide.sub(&peak(&wide, axes)?)?, axes)?.cast(x.dtype.or_float())
    })
}

pub fn softmax(x: &Value, axis: i64) -> Result<Value> {
    normalised("softmax", x, axis, |x, axes| {
        let exp = unary::exp(x)?;
        exp.mul(&unary::reciprocal(&exp.total(axes)?)?)
    })
}

pub fn log_softmax(x: &Value, axis: i64) -> Result<Value> {
    normalised("log_softmax", x, axis, |x, axes| x.sub(&log_total_exp(x, axes)?))
}
