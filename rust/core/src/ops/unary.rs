//! Elementwise functions of one tensor.

use std::f64::consts::{FRAC_2_SQRT_PI, PI};

use burnish_ir::{DType, Kind, Prim, Result, UnaryOp, bail};

use super::{Derivative, binary, full_like};
use crate::Value;
use crate::composite::{composite, label};
use crate::dispatch::{apply, apply_as};

impl Value {
    /// The same elements as `dtype`. Integers wrap, and floats round towards zero to integers.
    pub fn cast(&self, dtype: DType) -> Result<Value> {
        if dtype == self.dtype {
            Ok(self.clone())
        } else {
            apply_as(Prim::Cast, &[self], self.sizes(), dtype)
        }
    }

    /// As a float of at least 32 bits, or as it is if complex, for a composite that rounds once at its end.
    pub(crate) fn widen(&self) -> Result<Value> {
        self.cast(self.dtype.or_float().widened())
    }
}

fn unary(op: UnaryOp, x: &Value) -> Result<Value> {
    use UnaryOp::*;
    let dtype = x.dtype;
    match (op, dtype.kind()) {
        (Neg | Sign, Kind::Bool) => {
            bail!(DType, "expected numbers, got bool; `~x` negates a mask"; got = dtype)
        }
        (Abs, Kind::Complex) => super::complex::abs(x),
        (Not, Kind::Float | Kind::Complex) => {
            bail!(DType, "expected bools or integers, got {dtype}"; got = dtype)
        }
        (Floor | Ceil | Trunc | Round, Kind::Bool | Kind::Int) => Ok(x.clone()),
        (Abs | Relu, Kind::Bool | Kind::Int) if !dtype.is_signed_int() => Ok(x.clone()),
        (Neg | Sign | Not | Abs | Relu, _) | (_, Kind::Float | Kind::Complex) => {
            apply(Prim::Unary(op), &[x])
        }
        _ => unary(op, &x.cast(dtype.or_float())?),
    }
}

macro_rules! primitives {
    ($($name:ident $op:ident,)+) => {$(
        pub fn $name(x: &Value) -> Result<Value> {
            unary(UnaryOp::$op, x)
        }
    )+};
}

primitives! {
    negative Neg, abs Abs, sign Sign, bitwise_invert Not, relu Relu, sqrt Sqrt, exp Exp,
    expm1 Expm1, log Log, log1p Log1p, sin Sin, cos Cos, tanh Tanh, erf Erf, sigmoid Sigmoid,
    floor Floor, ceil Ceil, trunc Trunc, round Round,
}

pub(super) fn derivative(op: UnaryOp, d: &Derivative) -> Result<Option<Value>> {
    let (x, y, g) = (&d.inputs[0], d.output(), d.cotangent());
    let one_minus = |x: &Value| binary::subtract(1.0.into(), x.into());
    let gradient = match op {
        UnaryOp::Neg => negative(g),
        UnaryOp::Abs => g.mul(&sign(x)?),
        // From the output, so that a fused matmul need not store its input too.
        UnaryOp::Relu => y.le(0.0)?.select(0.0, g),
        UnaryOp::Sqrt => g.div(&y.mul(2.0)?),
        UnaryOp::Exp => g.mul(y),
        UnaryOp::Expm1 => g.mul(&exp(x)?),
        UnaryOp::Log => g.div(x),
        UnaryOp::Log1p => g.div(&x.add(1.0)?),
        UnaryOp::Sin => g.mul(&cos(x)?),
        UnaryOp::Cos => g.mul(&negative(&sin(x)?)?),
        UnaryOp::Tanh => g.mul(&one_minus(&y.mul(y)?)?),
        UnaryOp::Sigmoid => g.mul(&y.mul(&one_minus(y)?)?),
        UnaryOp::Erf => g.mul(&exp(&negative(&x.mul(x)?)?)?.mul(FRAC_2_SQRT_PI)?),
        UnaryOp::Sign
        | UnaryOp::Not
        | UnaryOp::Floor
        | UnaryOp::Ceil
        | UnaryOp::Trunc
        | UnaryOp::Round => {
            return Ok(None);
        }
    };
    gradient.map(Some)
}

pub fn positive(x: &Value) -> Result<Value> {
    if x.dtype == DType::Bool {
        bail!(DType, "expected numbers, got bool"; got = x.dtype);
    }
    Ok(x.clone())
}

pub fn square(x: &Value) -> Result<Value> {
    let x = x.cast(binary::arithmetic(x.dtype))?;
    x.mul(&x)
}

pub fn reciprocal(x: &Value) -> Result<Value> {
    binary::divide(1.0.into(), x.into())
}

pub fn rsqrt(x: &Value) -> Result<Value> {
    composite(label!("rsqrt"), &[x], |v| {
        reciprocal(&sqrt(&v[0].widen()?)?)?.cast(x.dtype.or_float())
    })
}

pub fn deg2rad(x: &Value) -> Result<Value> {
    in_other_units("deg2rad", x, PI / 180.0)
}

pub fn rad2deg(x: &Value) -> Result<Value> {
    in_other_units("rad2deg", x, 180.0 / PI)
}

fn in_other_units(name: &'static str, angle: &Value, factor: f64) -> Result<Value> {
    if angle.dtype.is_complex() {
        bail!(DType, "expected real angles, got {}", angle.dtype; got = angle.dtype);
    }
    composite(label!(name), &[angle], |v| v[0].widen()?.mul(factor)?.cast(angle.dtype.or_float()))
}

pub fn logical_not(x: &Value) -> Result<Value> {
    if x.dtype == DType::Bool { bitwise_invert(x) } else { x.eq(0) }
}

pub fn isnan(x: &Value) -> Result<Value> {
    x.ne(x)
}

pub fn isinf(x: &Value) -> Result<Value> {
    if x.dtype.is_complex() {
        return isinf(&super::real(x)?)?.or(&isinf(&super::imag(x)?)?);
    }
    if !x.dtype.is_float() {
        return isnan(x);
    }
    composite(label!("isinf"), &[x], |v| abs(&v[0])?.eq(&full_like(x, f64::INFINITY)))
}

pub fn isfinite(x: &Value) -> Result<Value> {
    if x.dtype.is_complex() {
        return isfinite(&super::real(x)?)?.and(&isfinite(&super::imag(x)?)?);
    }
    if !x.dtype.is_float() {
        return x.eq(x);
    }
    composite(label!("isfinite"), &[x], |v| abs(&v[0])?.lt(&full_like(x, f64::INFINITY)))
}

pub fn stop_gradient(x: &Value) -> Result<Value> {
    Ok(x.stop_gradient())
}
