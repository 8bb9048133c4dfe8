//! Functions of the bits of numbers.

use burnish_ir::{DType, Kind, Prim, Result, View, bail};

use super::formula::floats;
use super::{Expr, Term};
use crate::Value;
use crate::composite::{composite, label};
use crate::dispatch::apply_as;

/// The same bits as a dtype of the same size.
pub fn bitcast(x: &Value, dtype: DType) -> Result<Value> {
    let has_plain_bits = |dtype: DType| matches!(dtype.kind(), Kind::Int | Kind::Float);
    if x.dtype == dtype {
        return Ok(x.clone());
    } else if x.dtype.size() != dtype.size() || !has_plain_bits(x.dtype) || !has_plain_bits(dtype) {
        bail!(
            DType,
            "expected integer or real float dtypes of one size, got {} and {dtype}",
            x.dtype;
            got = x.dtype, target = dtype
        );
    }
    apply_as(Prim::View(View::Bitcast), &[x], x.sizes(), dtype)
}

pub(super) fn raw(x: &Value) -> Expr {
    bitcast(x, x.dtype.bits()).into()
}

/// The highest bit of a dtype.
pub(super) fn top_bit(dtype: DType) -> i128 {
    1 << (8 * dtype.size() - 1)
}

pub fn signbit(x: &Value) -> Result<Value> {
    if x.dtype.is_float() { raw(x).ge(top_bit(x.dtype)).value() } else { x.lt(0) }
}

pub fn copysign(size: Term, sign: Term) -> Result<Value> {
    composite(label!("copysign"), &floats([size, sign])?.iter().collect::<Vec<_>>(), |v| {
        let (size, sign) = (Expr::from(&v[0]), Expr::from(&v[1]));
        size.signbit().eq(sign.signbit()).select(&size, -&size).value()
    })
}

/// The float next to `from`, on the side of `to`.
pub fn nextafter(from: Term, to: Term) -> Result<Value> {
    composite(label!("nextafter"), &floats([from, to])?.iter().collect::<Vec<_>>(), |v| {
        let (from, to, top) = (Expr::from(&v[0]), Expr::from(&v[1]), top_bit(v[0].dtype));
        // In bits throughout, since a GPU may compare subnormal numbers as zeros.
        let (a, b) = (raw(&v[0]), raw(&v[1]));
        let (size, goal) = (&a & (top - 1), &b & (top - 1));
        let grows = (&a & top).eq(&b & top) & size.lt(&goal);
        let moved = size.eq(0).select((&b & top) | 1, grows.select(&a + 1, &a - 1));
        let next =
            (a.eq(&b) | (size | goal).eq(0)).select(b, moved).map(|bits| bitcast(bits, v[0].dtype));
        // This subtracts +0, and gives it the derivative of `from`.
        let zero = from.isfinite().select(from.map(super::stop_gradient) - &from, 0.0);
        (from.isnan() | to.isnan()).select(&from + &to, next - zero).value()
    })
}

/// Runs `define` on the bits of integers, and counts those that are set in its result.
fn count(name: &'static str, x: &Value, define: fn(Expr, usize) -> Expr) -> Result<Value> {
    if x.dtype.kind() != Kind::Int {
        bail!(DType, "expected integers, got {}", x.dtype; got = x.dtype);
    }
    let (width, all) = (8 * x.dtype.size(), x.dtype.bits().int_range().1);
    composite(label!(name), &[x], |v| {
        // Sums of 2, 4 and 8 bits lie side by side, and a product adds up the bytes.
        let bits = define(v[0].cast(x.dtype.bits()).into(), width);
        let pairs = &bits - ((&bits >> 1) & (all / 3));
        let nibbles = (&pairs & (all / 5)) + ((&pairs >> 2) & (all / 5));
        let bytes = (&nibbles + (&nibbles >> 4)) & (all / 17);
        ((bytes * (all / 255)) >> (width - 8) as i128).value()?.cast(x.dtype)
    })
}

pub fn population_count(x: &Value) -> Result<Value> {
    count("population_count", x, |bits, _| bits)
}

/// The number of leading zeros.
pub fn clz(x: &Value) -> Result<Value> {
    count("clz", x, |bits, width| {
        !(0..width.ilog2()).fold(bits, |bits, k| &bits | (&bits >> (1i128 << k)))
    })
}
