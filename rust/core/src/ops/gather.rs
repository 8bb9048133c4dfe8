//! Reading and writing at positions that a tensor gives.

use burnish_ir::{DType, IndexRule, Kind, Number, Prim, Result, Scatter, Size, Sizes, Tuple, bail};

use super::promote::common_shape;
use super::shape::axis_of;
use super::{Derivative, Term, binary, positions, zeros_like};
use crate::batch::Operands;
use crate::composite::{composite, label};
use crate::dispatch::apply;
use crate::{Value, autodiff};

/// Integer indices as int64.
pub(super) fn as_indices(indices: &Value) -> Result<Value> {
    match indices.dtype {
        // Wrapping would turn a huge index into a valid negative one.
        DType::U64 => {
            binary::minimum(indices.into(), i128::from(i64::MAX).into())?.cast(DType::I64)
        }
        dtype if dtype.kind() == Kind::Int => indices.cast(DType::I64),
        dtype => bail!(DType, "expected integer indices, got {dtype}"; got = dtype),
    }
}

/// `x` at int64 `indices` of the same rank along `axis`. The other axes broadcast.
pub(crate) fn gather(x: &Value, indices: &Value, axis: usize, rule: IndexRule) -> Result<Value> {
    let with_size = |shape: &[Size], size| -> Sizes {
        shape.iter().enumerate().map(|(a, &n)| if a == axis { size } else { n }).collect()
    };
    let (size, count) = (x.sizes()[axis], indices.sizes()[axis]);
    let Ok(shape) = common_shape(&[&with_size(x.sizes(), count), indices.sizes()]) else {
        bail!(
            Shape,
            "shapes {} and {} must broadcast on every axis but {axis}",
            Tuple(x.sizes()), Tuple(indices.sizes());
            shape = x.sizes(), indices = indices.sizes()
        );
    };
    if size == 0 && shape.iter().all(|&size| size != 0) {
        return Err(burnish_ir::error!(
            Index,
            "cannot index axis {axis} of shape {}, which is empty",
            Tuple(x.sizes());
            size = size
        )
        .in_op(rule.op));
    }
    let inputs = [&x.broadcast_to(&with_size(&shape, size))?, &indices.broadcast_to(&shape)?];
    apply(Prim::Gather { axis, rule }, &inputs)
}

/// All examples' indices into one shared tensor are one longer list, so that its gradient is not
/// made once for each.
pub(super) fn batch_indices(axis: usize, rule: IndexRule, b: &Operands) -> Result<Value> {
    gather(&b.inputs[0], &b.inputs[1].fold_into(axis)?, axis, rule)?.pull_out(axis, &b.shape)
}

/// Where `indices` are on an axis of `size`, and whether each is on it at all. One that is not
/// raises, though on a GPU only later.
pub(super) fn locate(indices: &Value, size: Size, rule: IndexRule) -> Result<(Value, Value)> {
    let (indices, yes) = (as_indices(indices)?, Term::Number(Number::Bool(true)));
    let found = take_axis(&yes.to_value(DType::Bool, &[size], indices.device)?, &indices, 0, rule)?;
    Ok((indices.lt(0)?.select(&indices.add(size)?, &indices)?, found))
}

/// `x` with `values` of its dtype written at `indices` of their shape.
pub(crate) fn scatter(how: Scatter, x: &Value, indices: &Value, values: &Value) -> Result<Value> {
    let work = match x.dtype.kind() {
        Kind::Bool | Kind::Int if how.adds && x.dtype.size() < 4 => DType::I32,
        _ if how.adds => x.dtype.widened(),
        _ => x.dtype,
    };
    apply(Prim::Scatter(how), &[&x.cast(work)?, indices, &values.cast(work)?])?.cast(x.dtype)
}

pub(super) fn derivative(axis: usize, rule: IndexRule, d: &Derivative) -> Result<Value> {
    let (x, indices, g) = (&d.inputs[0], &d.inputs[1], d.cotangent());
    if !indices.sizes()[axis].is(1) || indices.is_known_empty() {
        return scatter(Scatter { axis, rule, adds: true }, &zeros_like(x), indices, g);
    }
    // One index for each line, as in a loss, makes it elementwise. The gather only checks them.
    let checked = gather(&g.broadcast_to(x.sizes())?, indices, axis, rule)?;
    let wrapped = indices.lt(0)?.select(&indices.add(x.sizes()[axis])?, indices)?;
    positions(x, axis)?.eq(if rule.wraps { &wrapped } else { indices })?.select(&checked, 0.0)
}

pub(super) fn scatter_derivative(how: Scatter, d: &Derivative, input: usize) -> Result<Value> {
    let (indices, g) = (&d.inputs[1], d.cotangent());
    let read = |x: &Value| gather(x, indices, how.axis, how.rule);
    match (how.adds, input) {
        (true, 0) => Ok(g.clone()),
        (true, _) => read(g),
        (false, 2) if indices.sizes()[how.axis].is(1) => read(g),
        (false, 0) => scatter(how, g, indices, &zeros_like(&d.inputs[2])),
        // Only the value that stays has any effect.
        (false, _) => {
            let numbers = positions(indices, how.axis)?.broadcast_to(indices.sizes())?;
            let stayed =
                scatter(how, &Value::zeros(g.sizes(), DType::I64, g.device), indices, &numbers)?;
            read(&stayed)?.eq(&numbers)?.select(&read(g)?, 0.0)
        }
    }
}

/// Replaces `axis` of `x` by the axes of `indices`.
pub(crate) fn take_axis(x: &Value, indices: &Value, axis: usize, rule: IndexRule) -> Result<Value> {
    let shape = [&x.sizes()[..axis], indices.sizes(), &x.sizes()[axis + 1..]].concat();
    gather(x, &as_indices(indices)?.along(x.rank(), axis)?, axis, rule)?.reshape(&shape)
}

/// [`take_axis`] as one kernel. The tape has to see a gather, since it adds up the gradients of a
/// loop's small ones in place.
fn taken(x: &Value, indices: &Value, axis: usize, rule: IndexRule) -> Result<Value> {
    if autodiff::is_tracked(x) {
        return take_axis(x, indices, axis, rule);
    }
    let label = label!("take", axis, op = rule.op, wraps = rule.wraps);
    composite(label, &[x, indices], |v| take_axis(&v[0], &v[1], axis, rule))
}

/// Without an axis, it indexes the flattened tensor.
pub fn take(x: &Value, indices: &Value, axis: Option<i64>) -> Result<Value> {
    let x = if axis.is_some() { x.clone() } else { x.reshape(&[x.size()])? };
    let axis = axis_of(axis.unwrap_or(0), x.rank())?;
    let rule = IndexRule::new("take", true);
    taken(&x, indices, axis, rule)
}

/// The rows of `table` at `indices`, none of which may be negative. A bad one raises in the name of `op`.
pub fn lookup(op: &'static str, table: &Value, indices: &Value) -> Result<Value> {
    let (axis, rule) = (axis_of(0, table.rank())?, IndexRule::new(op, false));
    taken(table, indices, axis, rule)
}

/// Int64 zeros like `condition`, which has to hold everywhere. The check is an index, so it reads
/// nothing back, and a compiled program makes it only if the zeros are used.
pub fn require(op: &'static str, condition: &Value, reason: &'static str) -> Result<Value> {
    let rule = IndexRule { refusal: Some(reason), ..IndexRule::new(op, false) };
    composite(label!("require", op, reason), &[condition], |v| {
        let zero = Value::zeros(&[Size::ONE], DType::I64, condition.device);
        take_axis(&zero, &v[0].eq(0)?.cast(DType::I64)?, 0, rule)
    })
}

pub fn take_along_axis(x: &Value, indices: &Value, axis: i64) -> Result<Value> {
    let axis = axis_of(axis, x.rank())?;
    if indices.rank() != x.rank() {
        bail!(
            Shape,
            "expected indices with as many axes as {}, got {}",
            Tuple(x.sizes()), Tuple(indices.sizes());
            shape = x.sizes(), indices = indices.sizes()
        );
    }
    gather(x, &as_indices(indices)?, axis, IndexRule::new("take_along_axis", true))
}
