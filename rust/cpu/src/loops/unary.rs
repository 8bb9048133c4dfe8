//! Loops of one operand.

use burnish_ir::{DType, Kind, UnaryOp};

use super::{Loop, map, with_math, with_type};

pub fn unary(op: UnaryOp, dtype: DType) -> Loop {
    match dtype.kind() {
        Kind::Float => float(op, dtype),
        Kind::Complex => unreachable!("a kernel sees only real numbers"),
        Kind::Int => integer(op, dtype),
        Kind::Bool => {
            assert_eq!(op, UnaryOp::Not);
            map!(u8 => u8, |x| u8::from(x == 0))
        }
    }
}

fn float(op: UnaryOp, dtype: DType) -> Loop {
    macro_rules! both {
        (|$x:ident| $body:expr) => { with_type!(dtype, floats, T => map!(T => T, |$x| $body)) };
    }
    macro_rules! each {
        ($name:ident) => { with_math!(dtype, T, math => map!(costly T => T, |x| math::$name(x))) };
    }
    // A NaN is usual.
    macro_rules! sine {
        ($quadrants:literal, $name:ident) => {
            with_math!(dtype, T, math => map!(
                costly T => T, |x| math::sin_quadrants(x, $quadrants),
                if (x.abs() <= math::SIN_LIMIT) | x.is_nan(), else libm::Libm::<T>::$name(x)
            ))
        };
    }
    match op {
        UnaryOp::Neg => both!(|x| -x),
        UnaryOp::Abs => both!(|x| x.abs()),
        UnaryOp::Sign => both!(|x| if x == 0.0 { 0.0 } else { x.signum() }),
        UnaryOp::Relu => both!(|x| if x < 0.0 { 0.0 } else { x }),
        UnaryOp::Sqrt => both!(|x| x.sqrt()),
        UnaryOp::Floor => both!(|x| x.floor()),
        UnaryOp::Ceil => both!(|x| x.ceil()),
        UnaryOp::Trunc => both!(|x| x.trunc()),
        UnaryOp::Round => both!(|x| x.round_ties_even()),
        UnaryOp::Exp => each!(exp),
        UnaryOp::Expm1 => each!(expm1),
        UnaryOp::Log => each!(log),
        UnaryOp::Log1p => each!(log1p),
        UnaryOp::Tanh => each!(tanh),
        UnaryOp::Erf => each!(erf),
        UnaryOp::Sigmoid => each!(sigmoid),
        UnaryOp::Sin => sine!(0, sin),
        UnaryOp::Cos => sine!(1, cos),
        UnaryOp::Not => unreachable!("no {op:?} for {dtype}"),
    }
}

fn integer(op: UnaryOp, dtype: DType) -> Loop {
    match op {
        UnaryOp::Neg => with_type!(dtype, ints, T => map!(T => T, |x| x.wrapping_neg())),
        UnaryOp::Not => with_type!(dtype, ints, T => map!(T => T, |x| !x)),
        UnaryOp::Abs => with_type!(dtype, signed, T => map!(T => T, |x| x.wrapping_abs())),
        UnaryOp::Relu => with_type!(dtype, signed, T => map!(T => T, |x| x.max(0))),
        UnaryOp::Sign => with_type!(dtype, ints, T => map!(T => T, |x| x.cmp(&0) as T)),
        _ => unreachable!("no {op:?} for {dtype}"),
    }
}
