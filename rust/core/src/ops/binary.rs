//! Elementwise functions of two and three operands, which promote and broadcast.

use burnish_ir::{BinaryOp, DType, Kind, Number, Prim, Result, bail};

use super::promote::{common_device, common_dtype, common_shape};
use super::{Derivative, Term, unary};
use crate::composite::{composite, label};
use crate::dispatch::apply;
use crate::{Value, device};

/// The dtype for arithmetic that has no meaning on bools, which NumPy does in int8.
pub(super) fn arithmetic(dtype: DType) -> DType {
    if dtype == DType::Bool { DType::I8 } else { dtype }
}

fn binary_as(op: BinaryOp, a: Term, b: Term, dtype: DType) -> Result<Value> {
    if let (Term::Value(a), Term::Value(b)) = (a, b)
        && a.dtype == dtype
        && a.same_type(b)
    {
        return apply(Prim::Binary(op), &[a, b]);
    }
    let (shape, device) = (common_shape(&[a.sizes(), b.sizes()])?, common_device(&[a, b])?);
    let (a, b) = (a.to_value(dtype, &shape, device)?, b.to_value(dtype, &shape, device)?);
    apply(Prim::Binary(op), &[&a, &b])
}

fn binary(op: BinaryOp, a: Term, b: Term) -> Result<Value> {
    use BinaryOp::*;
    let dtype = common_dtype(&[a, b]);
    match (op, dtype.kind()) {
        (Div, _) => binary_as(op, a, b, dtype.or_float()),
        (Add, Kind::Bool) => binary_as(Or, a, b, dtype),
        (Mul, Kind::Bool) => binary_as(And, a, b, dtype),
        (Sub, Kind::Bool) => bail!(DType, "cannot subtract bools; use `^`, or astype"; got = dtype),
        (And | Or | Xor | Shl | Shr, Kind::Float | Kind::Complex) => {
            bail!(
                DType,
                "expected bools or integers that share an integer dtype, got {} and {}",
                a.dtype(), b.dtype();
                got = dtype
            )
        }
        (FloorDiv | Rem | Pow | Shl | Shr, _) => binary_as(op, a, b, arithmetic(dtype)),
        _ => binary_as(op, a, b, dtype),
    }
}

fn logical(op: BinaryOp, a: Term, b: Term) -> Result<Value> {
    match (a, b) {
        (Term::Value(a), Term::Value(b))
            if a.dtype != DType::Bool && a.is_plain() && b.is_plain() =>
        {
            composite(label!("logical", op = op as i64), &[a, b], |v| {
                binary_as(op, (&v[0]).into(), (&v[1]).into(), DType::Bool)
            })
        }
        _ => binary_as(op, a, b, DType::Bool),
    }
}

/// Compares exactly where promotion would round or overflow, as NumPy does.
fn compare(op: BinaryOp, a: Term, b: Term) -> Result<Value> {
    let dtype = common_dtype(&[a, b]);
    // The result where one side is known to be the smaller.
    let known = |a_is_less: bool| match op {
        BinaryOp::Eq | BinaryOp::Ne => Term::Number(Number::Bool(op == BinaryOp::Ne)),
        _ => Term::Number(Number::Bool(a_is_less)),
    };
    match (a, b) {
        _ if dtype.is_complex() => {}
        (Term::Value(x), Term::Free(_)) | (Term::Free(_), Term::Value(x))
            if !x.dtype.is_float() =>
        {
            let wide = if dtype.is_float() { DType::F64 } else { DType::I64 };
            return match x.dtype != DType::U64 && device::supports(x.device, wide)? {
                true => binary_as(op, a, b, wide),
                false => compare(op, a.fixed(), b.fixed()),
            };
        }
        (Term::Value(x), Term::Number(n)) | (Term::Number(n), Term::Value(x))
            if !x.dtype.is_float() =>
        {
            if dtype.is_float() && device::supports(x.device, DType::F64)? {
                return binary_as(op, a, b, DType::F64);
            } else if dtype.is_float() {
                return compare_with_fraction(op, x, n.to_f64(), a.value().is_some());
            } else if !n.fits(dtype) {
                let a_is_less = (n.to_f64() > 0.0) == a.value().is_some();
                return known(a_is_less).to_value(DType::Bool, x.sizes(), x.device);
            }
        }
        // A signed integer and a uint64.
        (Term::Value(x), Term::Value(y))
            if dtype.is_float() && !x.dtype.is_float() && !y.dtype.is_float() =>
        {
            let signed = if x.dtype.is_signed_int() { x } else { y };
            let unsigned = binary_as(op, a, b, DType::U64)?;
            return signed.lt(0)?.select(known(x.dtype.is_signed_int()), &unsigned);
        }
        _ => {}
    }
    binary_as(op, a, b, dtype)
}

/// Compares integers with `bound`, on their left if `x_first`, by way of the integer next to it.
fn compare_with_fraction(op: BinaryOp, x: &Value, bound: f64, x_first: bool) -> Result<Value> {
    let is_equality = matches!(op, BinaryOp::Eq | BinaryOp::Ne);
    if bound.is_nan() || (is_equality && bound.fract() != 0.0) {
        let answer = Term::Number(Number::Bool(op == BinaryOp::Ne));
        return answer.to_value(DType::Bool, x.sizes(), x.device);
    }
    let whole = if (op == BinaryOp::Lt) == x_first { bound.ceil() } else { bound.floor() };
    let (x, whole) = (Term::Value(x), Term::from(whole as i128));
    if x_first { compare(op, x, whole) } else { compare(op, whole, x) }
}

macro_rules! functions {
    ($($name:ident $(, $method:ident)?: |$a:ident, $b:ident| $body:expr;)+) => {$(
        pub fn $name($a: Term, $b: Term) -> Result<Value> {
            $body
        }

        $(impl Value {
            pub(crate) fn $method<'a>(&self, other: impl Into<Term<'a>>) -> Result<Value> {
                $name(self.into(), other.into())
            }
        })?
    )+};
}

functions! {
    add, add: |a, b| binary(BinaryOp::Add, a, b);
    subtract, sub: |a, b| binary(BinaryOp::Sub, a, b);
    multiply, mul: |a, b| binary(BinaryOp::Mul, a, b);
    divide, div: |a, b| binary(BinaryOp::Div, a, b);
    floor_divide: |a, b| binary(BinaryOp::FloorDiv, a, b);
    remainder: |a, b| binary(BinaryOp::Rem, a, b);
    maximum: |a, b| binary(BinaryOp::Max, a, b);
    minimum: |a, b| binary(BinaryOp::Min, a, b);
    bitwise_and, and: |a, b| binary(BinaryOp::And, a, b);
    bitwise_or, or: |a, b| binary(BinaryOp::Or, a, b);
    bitwise_xor: |a, b| binary(BinaryOp::Xor, a, b);
    bitwise_left_shift: |a, b| binary(BinaryOp::Shl, a, b);
    bitwise_right_shift, shr: |a, b| binary(BinaryOp::Shr, a, b);
    logical_and: |a, b| logical(BinaryOp::And, a, b);
    logical_or: |a, b| logical(BinaryOp::Or, a, b);
    logical_xor: |a, b| logical(BinaryOp::Xor, a, b);
    equal, eq: |a, b| compare(BinaryOp::Eq, a, b);
    not_equal, ne: |a, b| compare(BinaryOp::Ne, a, b);
    less, lt: |a, b| compare(BinaryOp::Lt, a, b);
    less_equal, le: |a, b| compare(BinaryOp::Le, a, b);
    greater: |a, b| less(b, a);
    greater_equal: |a, b| less_equal(b, a);
}

pub fn pow(a: Term, b: Term) -> Result<Value> {
    if let (Term::Value(base), Term::Number(exponent)) = (a, b) {
        let dtype = arithmetic(common_dtype(&[a, b]));
        if dtype.kind() == Kind::Int && exponent.to_f64() < 0.0 {
            return Err(BinaryOp::negative_power(exponent.to_f64() as i64));
        }
        // Each shortcut is many times faster than the general power.
        let x = base.cast(dtype)?;
        match exponent.to_f64() {
            _ if dtype.is_complex() => return super::complex::power(&x, exponent),
            1.0 => return Ok(x),
            2.0 => return x.mul(&x),
            // The power is 0 at -0 and infinite at minus infinity, where the root is -0 and NaN.
            0.5 => {
                return composite(label!("root"), &[&x], |v| {
                    let root = unary::sqrt(&v[0])?.add(0.0)?;
                    v[0].eq(f64::NEG_INFINITY)?.select(f64::INFINITY, &root)
                });
            }
            -1.0 => return unary::reciprocal(&x),
            exponent @ (3.0 | 4.0 | -2.0 | -0.5) => return short_power(&x, exponent),
            _ => {}
        }
    }
    binary(BinaryOp::Pow, a, b)
}

/// A power of two or three steps, each of which rounds.
fn short_power(x: &Value, exponent: f64) -> Result<Value> {
    composite(label!("short_power", exponent), &[x], |v| {
        let base = v[0].cast(x.dtype.widened())?;
        let power = |x: &Value, exponent: f64| pow(x.into(), exponent.into());
        match exponent {
            3.0 => base.mul(&base)?.mul(&base),
            4.0 => unary::square(&base.mul(&base)?),
            -2.0 => unary::square(&power(&base, -1.0)?),
            _ => unary::reciprocal(&power(&base, 0.5)?),
        }?
        .cast(x.dtype)
    })
}

pub(super) fn derivative(op: BinaryOp, d: &Derivative, input: usize) -> Result<Option<Value>> {
    let (a, b, y, g) = (&d.inputs[0], &d.inputs[1], d.output(), d.cotangent());
    let (this, other) = if input == 0 { (a, b) } else { (b, a) };
    let gradient = match (op, input) {
        (BinaryOp::Add, _) | (BinaryOp::Sub | BinaryOp::Rem, 0) => Ok(g.clone()),
        (BinaryOp::Sub, _) => unary::negative(g),
        (BinaryOp::Mul, _) => g.mul(other),
        (BinaryOp::Div, 0) => g.div(b),
        (BinaryOp::Div, _) => unary::negative(&g.mul(&y.div(b)?)?),
        (BinaryOp::Rem, _) => unary::negative(&g.mul(&floor_divide(a.into(), b.into())?)?),
        // b a^(b - 1), which at a = 0 would be 0 * inf for the constant a^0.
        (BinaryOp::Pow, 0) => {
            let exponent = b.eq(0.0)?.and(&a.eq(0.0)?)?.select(1.0, &b.sub(1.0)?)?;
            g.mul(&b.mul(&pow(a.into(), (&exponent).into())?)?)
        }
        // a^b log(a), which tends to 0 at a = 0.
        (BinaryOp::Pow, _) => g.mul(&y.mul(&unary::log(&a.eq(0.0)?.select(1.0, a)?)?)?),
        (BinaryOp::Max | BinaryOp::Min, _) => {
            let loses = if op == BinaryOp::Max { this.lt(other)? } else { other.lt(this)? };
            loses.select(0.0, &a.eq(b)?.select(&g.mul(0.5)?, g)?)
        }
        (BinaryOp::FloorDiv, _) => return Ok(None),
        _ => unreachable!("{op:?} gives no float"),
    };
    gradient.map(Some)
}

/// `a` where `condition` is true, and `b` elsewhere.
pub fn select(condition: &Value, a: Term, b: Term) -> Result<Value> {
    let (dtype, device) = (common_dtype(&[a, b]), condition.device);
    let shape = common_shape(&[condition.sizes(), a.sizes(), b.sizes()])?;
    let condition = Term::Value(condition).to_value(DType::Bool, &shape, device)?;
    let (a, b) = (a.to_value(dtype, &shape, device)?, b.to_value(dtype, &shape, device)?);
    apply(Prim::Select, &[&condition, &a, &b])
}

impl Value {
    pub(crate) fn select<'a, 'b>(
        &self,
        a: impl Into<Term<'a>>,
        b: impl Into<Term<'b>>,
    ) -> Result<Value> {
        select(self, a.into(), b.into())
    }
}

pub(super) fn select_derivative(d: &Derivative, input: usize) -> Result<Value> {
    let condition = &d.inputs[0];
    if input == 1 {
        condition.select(d.cotangent(), 0.0)
    } else {
        condition.select(0.0, d.cotangent())
    }
}

/// `x` raised to `low` and then lowered to `high`. The gradient at a bound goes to `x`.
pub fn clip(x: &Value, low: Option<Term>, high: Option<Term>) -> Result<Value> {
    let terms: Vec<Term> = [Some(x.into()), low, high].into_iter().flatten().collect();
    let dtype = common_dtype(&terms);
    let bound = |term: Term| {
        // An integer bound beyond the dtype's range never binds, or always does.
        let (least, greatest) = dtype.int_range();
        let term = match if dtype.is_float() || dtype == DType::I64 { term } else { term.fixed() } {
            Term::Number(Number::Int(n)) if dtype.kind() < Kind::Float => {
                n.clamp(least, greatest).into()
            }
            term => term,
        };
        term.to_value(dtype, term.sizes(), x.device)
    };
    let values = [Ok(x.clone())].into_iter().chain(terms[1..].iter().map(|&term| bound(term)));
    let values = values.collect::<Result<Vec<_>>>()?;
    composite(label!("clip", has_low = low.is_some()), &values.iter().collect::<Vec<_>>(), |v| {
        v[1..].iter().enumerate().try_fold(v[0].cast(dtype)?, |x, (position, bound)| {
            let beyond =
                if position == 0 && low.is_some() { x.lt(bound)? } else { bound.lt(&x)? };
            beyond.or(&unary::isnan(bound)?)?.select(bound, &x)
        })
    })
}
