//! Loops of one operand.

use burnish_ir::{DType, Kind, UnaryOp};

use super::{Loop, LoopArgs, map, with_type};
use crate::math;
use crate::simd::{self, Isa, Routine};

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
    // Float32 has our vector functions; float64 takes the C library's, for their last digit.
    macro_rules! each {
        ($single:path, |$x:ident| $double:expr) => {
            match dtype {
                DType::F32 => map!(f32 => f32, |x| $single(x)),
                _ => map!(f64 => f64, |$x| $double),
            }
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
        UnaryOp::Exp => each!(math::exp, |x| x.exp()),
        UnaryOp::Expm1 => each!(math::expm1, |x| x.exp_m1()),
        UnaryOp::Log => each!(math::log, |x| x.ln()),
        UnaryOp::Log1p => each!(math::log1p, |x| x.ln_1p()),
        UnaryOp::Tanh => each!(math::tanh, |x| x.tanh()),
        UnaryOp::Erf => each!(math::erf, |x| libm::erf(x)),
        UnaryOp::Sigmoid => each!(math::sigmoid, |x| {
            let e = (-x.abs()).exp();
            (if x < 0.0 { e } else { 1.0 }) / (1.0 + e)
        }),
        UnaryOp::Sin if dtype == DType::F32 => simd::select::<Sine<0>>(),
        UnaryOp::Cos if dtype == DType::F32 => simd::select::<Sine<1>>(),
        UnaryOp::Sin => map!(f64 => f64, |x| x.sin()),
        UnaryOp::Cos => map!(f64 => f64, |x| x.cos()),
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

/// Float32 sine, shifted by `QUADRANTS` right angles. Huge arguments are redone one by one.
struct Sine<const QUADRANTS: i32>;

impl<const QUADRANTS: i32> Routine for Sine<QUADRANTS> {
    type Args = LoopArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, args: &LoopArgs) {
        // SAFETY: the contract of `LoopArgs`.
        let (out, input) = unsafe { (args.output::<f32>(), args.input::<f32>(0)) };
        let mut huge = 0;
        for (y, &x) in out.iter_mut().zip(input) {
            *y = math::sin_quadrants(x, QUADRANTS);
            huge |= u32::from(x.abs() > math::SIN_LIMIT);
        }
        if huge != 0 {
            for (y, &x) in out.iter_mut().zip(input).filter(|(_, x)| x.abs() > math::SIN_LIMIT) {
                *y = if QUADRANTS == 0 { libm::sinf(x) } else { libm::cosf(x) };
            }
        }
    }
}
