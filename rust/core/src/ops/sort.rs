//! Sorting and searching. Every real dtype is ordered by way of unsigned keys.

use burnish_ir::{ArgSort, DType, IndexRule, KernelOp, Kind, Number, Result, Scalar, Tuple, bail};

use super::bits::{raw, top_bit};
use super::cumulative::doublings;
use super::gather::gather;
use super::shape::axis_of;
use super::{Derivative, Expr, Rules, take_axis};
use crate::Value;
use crate::batch::Operands;
use crate::composite::{composite, label};
use crate::dispatch::apply;

const RULE: IndexRule = IndexRule::new("sort", false);

/// Integers of 32 or 64 bits in the order of `x`, where -0 equals 0 and NaN is the greatest.
fn keys(x: &Value) -> Result<Expr> {
    let (dtype, top) = (x.dtype, top_bit(x.dtype));
    let keys = match dtype.kind() {
        Kind::Complex => bail!(DType, "complex numbers have no order, got {dtype}"; got = dtype),
        Kind::Float => {
            let (bits, infinity) =
                (raw(x), Scalar::new(Number::Float(f64::INFINITY), dtype).bits());
            let size = &bits & (top - 1);
            let signed = bits.ge(top).select(Expr::from(top) - &size, &size + top);
            size.gt(i128::from(infinity)).select(2 * top - 1, signed)
        }
        _ if dtype.is_signed_int() => Expr::from(x.cast(dtype.bits())) + top,
        _ => x.into(),
    };
    Ok(keys.map(|keys| keys.cast(if dtype.size() == 8 { DType::U64 } else { DType::U32 })))
}

/// Stable in both directions.
pub fn argsort(x: &Value, axis: i64, descending: bool) -> Result<Value> {
    let (axis, last) = (axis_of(axis, x.rank())?, x.rank().saturating_sub(1));
    composite(label!("argsort", axis, descending), &[&x.stop_gradient()], |v| {
        let keys = keys(&v[0].move_axis(axis, last)?)?;
        let keys = if descending { !keys } else { keys }.value()?;
        apply(KernelOp::Argsort(ArgSort { first: None }).into(), &[&keys])?.move_axis(last, axis)
    })
}

impl Rules for ArgSort {
    /// Positions have none.
    fn derivative(&self, _: &Derivative, _: &[bool]) -> Result<Vec<Option<Value>>> {
        Ok(vec![None])
    }

    fn batch(&self, b: &Operands) -> Result<Vec<Value>> {
        b.apply(KernelOp::Argsort(*self).into())
    }
}

pub fn sort(x: &Value, axis: i64, descending: bool) -> Result<Value> {
    let position = axis_of(axis, x.rank())?;
    composite(label!("sort", axis = position, descending), &[x], |v| {
        gather(&v[0], &argsort(&v[0], axis, descending)?, position, RULE)
    })
}

/// How many elements of the sorted vector `x` are below each of `values` or, with `right`, not above.
pub fn searchsorted(x: &Value, values: &Value, right: bool) -> Result<Value> {
    let &[len] = x.sizes() else {
        bail!(Shape, "expected a sorted vector, got shape {}", Tuple(x.sizes()); shape = x.sizes());
    };
    let dtype = x.dtype.promote(values.dtype);
    composite(label!("searchsorted", right), &[&x.stop_gradient(), &values.stop_gradient()], |v| {
        let (sorted, wanted) = (v[0].cast(dtype)?, keys(&v[1].cast(dtype)?)?);
        // With few values, ordering only the elements that are looked at saves a pass over all.
        let all_keys =
            (values.layout.numel() > x.layout.numel() / 16).then(|| keys(&sorted)).transpose()?;
        let key_at = |at: &Value| match &all_keys {
            Some(keys) => take_axis(&keys.value()?, at, 0, RULE),
            None => keys(&take_axis(&sorted, at, 0, RULE)?)?.value(),
        };
        let mut count = Expr::from(&Value::zeros(values.sizes(), DType::I64, x.device));
        for step in doublings(len + 1).collect::<Vec<_>>().into_iter().rev() {
            let tried = (&count + step as i128).min(len);
            let key = (&tried - 1).map(key_at);
            count = if right { key.le(&wanted) } else { key.lt(&wanted) }.select(tried, count);
        }
        count.value()
    })
}
