//! Reading and adding at positions that a tensor gives.

use burnish_ir::{DType, Dims, IndexRule, Kind, Prim, Result, Tuple, bail};

use super::promote::common_shape;
use super::shape::axis_of;
use super::{Derivative, binary, zeros_like};
use crate::Value;
use crate::dispatch::{apply, fused};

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
pub(super) fn gather(x: &Value, indices: &Value, axis: usize, rule: IndexRule) -> Result<Value> {
    let with_size = |shape: &[usize], size| -> Dims {
        shape.iter().enumerate().map(|(a, &n)| if a == axis { size } else { n }).collect()
    };
    let (size, count) = (x.shape()[axis], indices.shape()[axis]);
    let Ok(shape) = common_shape(&[&with_size(x.shape(), count), indices.shape()]) else {
        bail!(
            Shape,
            "shapes {} and {} must broadcast on every axis but {axis}",
            Tuple(x.shape()), Tuple(indices.shape());
            shape = x.shape(), indices = indices.shape()
        );
    };
    if size == 0 && !shape.contains(&0) {
        return Err(burnish_ir::error!(
            Index,
            "cannot index axis {axis} of shape {}, which is empty",
            Tuple(x.shape());
            size = size
        )
        .in_op(rule.op));
    }
    let inputs = [&x.broadcast_to(&with_size(&shape, size))?, &indices.broadcast_to(&shape)?];
    apply(Prim::Gather { axis, rule }, &inputs, &shape, x.dtype)
}

/// `x` with float `values` added at `indices` of their shape. Repeated indices add up.
fn scatter_add(
    x: &Value,
    indices: &Value,
    values: &Value,
    axis: usize,
    rule: IndexRule,
) -> Result<Value> {
    let (wide, values) = (x.widen()?, values.widen()?);
    apply(Prim::ScatterAdd { axis, rule }, &[&wide, indices, &values], x.shape(), wide.dtype)?
        .cast(x.dtype)
}

pub(super) fn derivative(axis: usize, rule: IndexRule, d: &Derivative) -> Result<Value> {
    scatter_add(&zeros_like(&d.inputs[0]), &d.inputs[1], d.cotangent, axis, rule)
}

pub(super) fn scatter_derivative(
    axis: usize,
    rule: IndexRule,
    d: &Derivative,
    input: usize,
) -> Result<Value> {
    if input == 0 { Ok(d.cotangent.clone()) } else { gather(d.cotangent, &d.inputs[1], axis, rule) }
}

/// Replaces `axis` of `x` by the axes of `indices`.
pub(super) fn take_axis(x: &Value, indices: &Value, axis: usize, rule: IndexRule) -> Result<Value> {
    let shape = [&x.shape()[..axis], indices.shape(), &x.shape()[axis + 1..]].concat();
    gather(x, &as_indices(indices)?.along(x.rank(), axis)?, axis, rule)?.reshape(&shape)
}

/// Without an axis, it indexes the flattened tensor.
pub fn take(x: &Value, indices: &Value, axis: Option<i64>) -> Result<Value> {
    let x = if axis.is_some() { x.clone() } else { x.reshape(&[x.numel()])? };
    let axis = axis_of(axis.unwrap_or(0), x.rank())?;
    let rule = IndexRule { op: "take", wraps: true };
    fused(rule.op, &[axis as u64], &[&x, indices], |v| take_axis(&v[0], &v[1], axis, rule))
}

pub fn take_along_axis(x: &Value, indices: &Value, axis: i64) -> Result<Value> {
    let axis = axis_of(axis, x.rank())?;
    if indices.rank() != x.rank() {
        bail!(
            Shape,
            "expected indices with as many axes as {}, got {}",
            Tuple(x.shape()), Tuple(indices.shape());
            shape = x.shape(), indices = indices.shape()
        );
    }
    gather(x, &as_indices(indices)?, axis, IndexRule { op: "take_along_axis", wraps: true })
}
