//! Complex tensors, which are real ones with a last axis of 2. Nothing beneath this sees them.

mod functions;

use burnish_ir::{
    BinaryOp, Cumulative, DType, Device, KernelOp, Number, Prim, ReduceOp, Result, Scalar, Size,
    Sizes, UnaryOp, bail, error,
};

pub(super) use self::functions::Z;
use super::cumulative::{doublings, shifted};
use super::formula::floats;
use super::shape::with_extra_axis;
use super::{Expr, Term, iota, zeros_like};
use crate::Value;
use crate::composite::{composite, label};
use crate::dispatch::{Asked, apply, apply_on};

fn part(x: &Value, at: usize) -> Result<Value> {
    x.real_form().narrow(x.rank(), at, 1)?.reshape(x.sizes())
}

pub fn real(x: &Value) -> Result<Value> {
    if x.dtype.is_complex() { part(x, 0) } else { Ok(x.clone()) }
}

pub fn imag(x: &Value) -> Result<Value> {
    if x.dtype.is_complex() { part(x, 1) } else { Ok(zeros_like(x)) }
}

pub fn conj(x: &Value) -> Result<Value> {
    if !x.dtype.is_complex() {
        return Ok(x.clone());
    }
    // As a product of the pairs, it need not take them apart.
    composite(label!("complex", function = "conj"), &[x], |v| {
        let signs = iota(2.into(), x.device)?.mul(-2)?.add(1)?.cast(x.dtype.real())?;
        Ok(v[0].real_form().mul(&signs)?.complex_if(true))
    })
}

/// `real + i imag`.
pub fn complex(real: Term, imag: Term) -> Result<Value> {
    let parts = floats([real, imag])?;
    Z::new(parts[0].widen(), parts[1].widen()).value()
}

pub(super) fn constant(number: Number, dtype: DType, device: Device) -> Result<Value> {
    let parts =
        [number.to_f64(), number.imaginary()].map(|x| Scalar::new(Number::Float(x), dtype.real()));
    let [real, imag] = parts.map(|part| Value::splat(part, &[2.into()], device));
    Ok(if parts[0] == parts[1] {
        real
    } else {
        iota(2.into(), device)?.eq(0)?.select(&real, &imag)?
    }
    .complex_if(true))
}

impl Z {
    fn of(x: &Value) -> Z {
        Z::new(part(x, 0), part(x, 1))
    }

    fn value(&self) -> Result<Value> {
        Ok(super::stack(&[self.re.value()?, self.im.value()?], -1)?.complex_if(true))
    }
}

/// `f` of each element, as one program.
pub(super) fn map(name: &'static str, x: &Value, f: fn(&Z) -> Z) -> Result<Value> {
    composite(label!("complex", function = name), &[x], |v| f(&Z::of(&v[0])).value())
}

pub(super) fn abs(x: &Value) -> Result<Value> {
    Z::of(x).size().value()
}

/// As in NumPy, a small whole power is a product, which keeps exact results exact.
pub(super) fn power(x: &Value, exponent: Number) -> Result<Value> {
    let whole = exponent.to_f64();
    if exponent.imaginary() == 0.0 && whole == 0.5 {
        return super::sqrt(x);
    } else if exponent.imaginary() != 0.0
        || whole.fract() != 0.0
        || !(1.0..100.0).contains(&whole.abs())
    {
        let exponent = Term::Number(exponent).to_value(x.dtype, x.sizes(), x.device)?;
        return super::pow(x.into(), (&exponent).into());
    }
    composite(label!("complex_power", exponent = whole), &[x], |v| {
        let (base, count) = (Z::of(&v[0]), whole.abs() as u32);
        let power =
            (0..count.ilog2()).rev().fold(base.clone(), |power, bit| match count >> bit & 1 {
                0 => power.times(&power),
                _ => power.times(&power).times(&base),
            });
        if whole < 0.0 { base.constant(1.0).over(&power) } else { power }.value()
    })
}

/// Carries out a primitive that has a complex operand or result.
pub(crate) fn lower(
    prim: Prim<Size>,
    inputs: &[&Value],
    asked: Asked,
    device: Device,
) -> Result<Value> {
    use {BinaryOp as B, UnaryOp as U};
    let x = inputs[0];
    let dtype = asked.map_or(x.dtype, |(_, dtype)| dtype);
    let combine = |name: &'static str, f: fn(&Z, &Z) -> Result<Value>| {
        composite(label!("complex", function = name), inputs, |v| f(&Z::of(&v[0]), &Z::of(&v[1])))
    };
    match prim {
        Prim::Cast if !x.dtype.is_complex() => {
            let real = x.cast(dtype.real())?;
            return Z::new(&real, &zeros_like(&real)).value();
        }
        Prim::Cast if dtype == DType::Bool => return x.ne(&zeros_like(x)),
        Prim::Cast if !dtype.is_complex() => bail!(
            DType,
            "converting {} to {dtype} would drop the imaginary part; take bn.real or bn.abs first",
            x.dtype;
            got = x.dtype, target = dtype
        ),
        Prim::Unary(U::Sign) => return map("sign", x, Z::sign),
        Prim::Unary(U::Sqrt) => return map("sqrt", x, Z::sqrt),
        Prim::Unary(U::Exp) => return map("exp", x, Z::exp),
        Prim::Unary(U::Expm1) => return map("expm1", x, Z::expm1),
        Prim::Unary(U::Log) => return map("log", x, Z::log),
        Prim::Unary(U::Log1p) => return map("log1p", x, Z::log1p),
        Prim::Unary(U::Sin) => return map("sin", x, Z::sin),
        Prim::Unary(U::Cos) => return map("cos", x, Z::cos),
        Prim::Unary(U::Tanh) => return map("tanh", x, Z::tanh),
        Prim::Binary(B::Mul) => return combine("multiply", |a, b| a.times(b).value()),
        Prim::Binary(B::Div) => return combine("divide", |a, b| a.over(b).value()),
        Prim::Binary(B::Pow) => return combine("pow", |a, b| a.pow(b).value()),
        Prim::Binary(B::Eq) => return combine("equal", |a, b| a.equals(b).value()),
        Prim::Binary(B::Ne) => return combine("not_equal", |a, b| (!a.equals(b)).value()),
        Prim::Kernel(KernelOp::Matmul(_)) => {
            let (a, b) = (Z::of(x), Z::of(inputs[1]));
            let dot = |a: &Expr, b: &Expr| a.zip(b, |a, b| apply(prim.clone(), &[a, b]));
            return Z::new(
                dot(&a.re, &b.re) - dot(&a.im, &b.im),
                dot(&a.re, &b.im) + dot(&a.im, &b.re),
            )
            .value();
        }
        Prim::Kernel(KernelOp::Cumulative(Cumulative { function: ReduceOp::Prod, axis })) => {
            return running_product(x, axis);
        }
        Prim::Reduce(ReduceOp::Prod, axes) => {
            return (0..x.rank()).filter(|&axis| axes.contains(axis)).try_fold(x.clone(), product);
        }
        // Summed as pairs, the terms would be added in order, which rounds more than a row's sum.
        Prim::Reduce(ReduceOp::Sum, axes) => {
            return Z::new(part(x, 0)?.total(axes), part(x, 1)?.total(axes)).value();
        }
        // These do the same to both parts.
        Prim::Cast
        | Prim::Unary(U::Neg | U::Round)
        | Prim::Binary(B::Add | B::Sub)
        | Prim::Kernel(KernelOp::Cumulative(_))
        | Prim::Select
        | Prim::View(_)
        | Prim::Gather { .. }
        | Prim::Scatter(_)
        | Prim::Update(_)
        | Prim::Concat { .. }
        | Prim::Transfer => {}
        Prim::Unary(_)
        | Prim::Binary(_)
        | Prim::Reduce(..)
        | Prim::Kernel(_)
        | Prim::Fill(_)
        | Prim::Iota => {
            return Err(error!(DType, "expected real numbers, got {}", x.dtype; got = x.dtype));
        }
    }
    let paired = |x: &&Value| match x.dtype.is_complex() {
        true => Ok(x.real_form().clone()),
        false => x.unsqueeze(x.rank())?.broadcast_to(&[x.sizes(), &[2.into()]].concat()),
    };
    let pairs = inputs.iter().map(paired).collect::<Result<Vec<_>>>()?;
    let prim = if prim.kernel().is_some() { prim } else { with_extra_axis(&prim, x.rank()) };
    let sizes = asked.map(|(sizes, _)| [sizes, &[2.into()]].concat());
    let asked = sizes.as_deref().map(|sizes| (sizes, dtype.real()));
    Ok(apply_on(prim, &Vec::from_iter(&pairs), asked, device)?.complex_if(true))
}

fn running_product(x: &Value, axis: usize) -> Result<Value> {
    doublings(x.sizes()[axis]).try_fold(x.clone(), |x, by| x.mul(&shifted(&x, axis, by, 1.0)?))
}

/// The product along `axis`, by halving it unless its size is free.
fn product(mut x: Value, axis: usize) -> Result<Value> {
    if x.sizes()[axis] == 0 {
        let mut shape = Sizes::from_slice(x.sizes());
        shape[axis] = Size::ONE;
        return Term::from(1).to_value(x.dtype, &shape, x.device);
    } else if x.sizes()[axis].known().is_none() {
        return running_product(&x, axis)?.narrow(axis, x.sizes()[axis] - 1, 1);
    }
    while let len @ 2.. = x.sizes()[axis].fixed() {
        let halves = x.narrow(axis, 0, len / 2)?.mul(&x.narrow(axis, len / 2, len / 2)?)?;
        x = super::concat(&[halves, x.narrow(axis, len / 2 * 2, len % 2)?], Some(axis as i64))?;
    }
    Ok(x)
}
