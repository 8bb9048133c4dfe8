//! Loops of two and three operands.

use std::marker::PhantomData;
use std::num::Wrapping;
use std::ops::{Add, BitAnd, BitXor, Mul, Neg, Sub};

use burnish_ir::{BinaryOp, DType};

use super::{Element, Loop, LoopArgs, stored, with_math, with_type};
use crate::math;
use crate::simd::{self, Isa, Routine};

/// Which operand, if any, is a single value. Only float loops have the scalar forms.
#[derive(Clone, Copy, PartialEq)]
pub enum Operands {
    Vectors,
    ScalarLeft,
    ScalarRight,
}

trait Function {
    type In: Element;
    type Out: Element;
    fn apply(a: Self::In, b: Self::In) -> Self::Out;

    /// Whether [`Self::apply`] is right for these. Rare others are done again, one by one.
    #[inline(always)]
    fn is_usual(_a: Self::In, _b: Self::In) -> bool {
        true
    }

    fn apply_unusual(a: Self::In, b: Self::In) -> Self::Out {
        Self::apply(a, b)
    }
}

struct Zip<F, const FORM: u8>(PhantomData<F>);

impl<F: Function, const FORM: u8> Routine for Zip<F, FORM> {
    type Args = LoopArgs;
    const COMMON: bool = F::In::COMMON;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, args: &LoopArgs) {
        let [left, right] =
            [Operands::ScalarLeft, Operands::ScalarRight].map(|it| FORM == it as u8);
        // SAFETY: the contract of `LoopArgs`.
        unsafe {
            let (a, b) = (args.inputs[0].cast::<F::In>(), args.inputs[1].cast::<F::In>());
            let (out, firsts, mut unusual) = (args.output::<F::Out>(), (*a, *b), 0);
            let pair = |at: usize| {
                (
                    if left { firsts.0 } else { *a.add(at) },
                    if right { firsts.1 } else { *b.add(at) },
                )
            };
            for (at, y) in out.iter_mut().enumerate() {
                let (a, b) = pair(at);
                *y = F::apply(a, b);
                unusual |= u32::from(!F::is_usual(a, b));
            }
            if unusual != 0 {
                let pairs =
                    (0..args.len).map(pair).zip(out).filter(|&((a, b), _)| !F::is_usual(a, b));
                pairs.for_each(|((a, b), y)| *y = F::apply_unusual(a, b));
            }
        }
    }
}

fn vectors<F: Function>(operands: Operands) -> Loop {
    assert!(operands == Operands::Vectors);
    simd::select::<Zip<F, { Operands::Vectors as u8 }>>()
}

fn any_form<F: Function>(operands: Operands) -> Loop {
    match operands {
        Operands::Vectors => vectors::<F>(operands),
        Operands::ScalarLeft => simd::select::<Zip<F, { Operands::ScalarLeft as u8 }>>(),
        Operands::ScalarRight => simd::select::<Zip<F, { Operands::ScalarRight as u8 }>>(),
    }
}

pub fn binary(op: BinaryOp, dtype: DType, operands: Operands) -> Loop {
    let dtype = stored(dtype);
    macro_rules! zip {
        ($pick:ident, $types:tt, $t:ident => $out:ty, |$a:ident, $b:ident| $body:expr) => {
            with_type!(dtype, $types, $t => {
                struct This;
                impl Function for This {
                    type In = $t;
                    type Out = $out;

                    #[inline(always)]
                    fn apply($a: $t, $b: $t) -> $out {
                        $body
                    }
                }
                $pick::<This>(operands)
            })
        };
    }
    macro_rules! float {
        (|$a:ident, $b:ident| $body:expr) => { zip!(any_form, floats, T => T, |$a, $b| $body) };
    }
    macro_rules! divmod {
        ($part:tt) => {
            with_math!(dtype, T, math => {
                struct This;
                impl Function for This {
                    type In = T;
                    type Out = T;

                    #[inline(always)]
                    fn apply(a: T, b: T) -> T {
                        math::floored(a, b, math::remainder(a, b)).$part
                    }

                    #[inline(always)]
                    fn is_usual(a: T, b: T) -> bool {
                        math::has_small_quotient(a, b)
                    }

                    fn apply_unusual(a: T, b: T) -> T {
                        math::floored(a, b, a % b).$part
                    }
                }
                any_form::<This>(operands)
            })
        };
    }
    macro_rules! int {
        ($types:tt, |$a:ident, $b:ident| $body:expr) => {
            zip!(vectors, $types, T => T, |$a, $b| $body)
        };
    }
    macro_rules! compare {
        ($operator:tt) => {
            if dtype.is_float() {
                zip!(any_form, floats, T => u8, |a, b| u8::from(a $operator b))
            } else {
                zip!(vectors, ints, T => u8, |a, b| u8::from(a $operator b))
            }
        };
    }
    let (float, signed) = (dtype.is_float(), dtype.is_signed_int());
    match op {
        BinaryOp::Eq => compare!(==),
        BinaryOp::Ne => compare!(!=),
        BinaryOp::Lt => compare!(<),
        BinaryOp::Le => compare!(<=),

        BinaryOp::Add if float => float!(|a, b| a + b),
        BinaryOp::Sub if float => float!(|a, b| a - b),
        BinaryOp::Mul if float => float!(|a, b| a * b),
        BinaryOp::Div => float!(|a, b| a / b),
        BinaryOp::FloorDiv if float => divmod!(0),
        BinaryOp::Rem if float => divmod!(1),
        BinaryOp::Pow if dtype == DType::F32 => {
            zip!(any_form, [F32 f32], T => T, |a, b| math::powf(a, b))
        }
        BinaryOp::Pow if float => zip!(any_form, [F64 f64], T => T, |a, b| math::pow(a, b)),
        BinaryOp::Max if float => float!(|a, b| if (a > b) | a.is_nan() { a } else { b }),
        BinaryOp::Min if float => float!(|a, b| if (a < b) | a.is_nan() { a } else { b }),

        BinaryOp::Add => int!(ints, |a, b| a.wrapping_add(b)),
        BinaryOp::Sub => int!(ints, |a, b| a.wrapping_sub(b)),
        BinaryOp::Mul => int!(ints, |a, b| a.wrapping_mul(b)),
        BinaryOp::FloorDiv if signed => {
            with_type!(dtype, signed, T => vectors::<Floored<T, false>>(operands))
        }
        BinaryOp::Rem if signed => {
            with_type!(dtype, signed, T => vectors::<Floored<T, true>>(operands))
        }
        BinaryOp::FloorDiv => int!(unsigned, |a, b| a.checked_div(b).unwrap_or(0)),
        BinaryOp::Rem => int!(unsigned, |a, b| a.checked_rem(b).unwrap_or(0)),
        BinaryOp::Pow => int!(ints, |a, b| wrapping_power(a as _, b as _) as T),
        BinaryOp::Max => int!(ints, |a, b| a.max(b)),
        BinaryOp::Min => int!(ints, |a, b| a.min(b)),
        BinaryOp::And => int!(ints, |a, b| a & b),
        BinaryOp::Or => int!(ints, |a, b| a | b),
        BinaryOp::Xor => int!(ints, |a, b| a ^ b),
        // As in NumPy, a count that is negative or too large shifts every bit out.
        BinaryOp::Shl => int!(ints, |a, b| if in_word(b as _, T::BITS) { a << b } else { 0 }),
        BinaryOp::Shr => int!(ints, |a, b| match in_word(b as _, T::BITS) {
            true => a >> b,
            false => a >> (T::BITS - 1) >> 1,
        }),
        BinaryOp::Philox => int!([U64 u64], |key, counter| math::philox(key, counter)),
    }
}

/// The floored quotient of signed integers, or what remains. Both are 0 for a divisor of 0.
struct Floored<T, const REST: bool>(PhantomData<T>);

macro_rules! floored {
    ($($t:ty)+) => {$(
        impl<const REST: bool> Function for Floored<$t, REST> {
            type In = $t;
            type Out = $t;

            /// No vector unit divides integers, and a float64 holds a quotient of these closely enough.
            #[inline(always)]
            fn apply(a: $t, b: $t) -> $t {
                let quotient = (f64::from(a as i32) / f64::from(b as i32)).floor();
                // Adding this leaves an integer in the low bits.
                let quotient = (quotient + 1.5 / f64::EPSILON).to_bits() as i32 as $t;
                if REST { a.wrapping_sub(quotient.wrapping_mul(b)) } else { quotient }
            }

            #[inline(always)]
            fn is_usual(a: $t, b: $t) -> bool {
                let fits = |x: $t| (x as i64).unsigned_abs() < 1 << 31;
                fits(a) & fits(b) & (b != 0)
            }

            fn apply_unusual(a: $t, b: $t) -> $t {
                let rest = a.checked_rem(b).unwrap_or(0);
                let wraps = rest != 0 && (rest < 0) != (b < 0);
                match REST {
                    true => if wraps { rest + b } else { rest },
                    false => if b == 0 { 0 } else { a.wrapping_div(b) - <$t>::from(wraps) },
                }
            }
        }
    )+};
}

floored!(i8 i16 i32 i64);

#[inline(always)]
fn in_word(count: u64, bits: u32) -> bool {
    count < u64::from(bits)
}

fn wrapping_power(mut base: u64, mut exponent: u64) -> u64 {
    let mut power: u64 = 1;
    while exponent != 0 {
        if exponent & 1 == 1 {
            power = power.wrapping_mul(base);
        }
        base = base.wrapping_mul(base);
        exponent >>= 1;
    }
    power
}

/// `a + b * scale` or `a - b * scale` on floats, where the third input is one value. The product is
/// rounded, so the result is that of the two separate loops.
pub fn add_scaled(subtract: bool, dtype: DType) -> Loop {
    with_type!(dtype, floats, T => match subtract {
        true => simd::select::<AddScaled<T, true>>(),
        false => simd::select::<AddScaled<T, false>>(),
    })
}

struct AddScaled<T, const SUBTRACT: bool>(PhantomData<T>);

impl<T, const SUBTRACT: bool> Routine for AddScaled<T, SUBTRACT>
where
    T: Copy + Add<Output = T> + Sub<Output = T> + Mul<Output = T>,
{
    type Args = LoopArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, args: &LoopArgs) {
        // SAFETY: the contract of `LoopArgs`.
        let (out, a, b, scale) = unsafe {
            (args.output::<T>(), args.input::<T>(0), args.input::<T>(1), *args.inputs[2].cast())
        };
        for ((y, &a), &b) in out.iter_mut().zip(a).zip(b) {
            *y = if SUBTRACT { a - b * scale } else { a + b * scale };
        }
    }
}

/// `if condition { a } else { b }`, on elements of `size` bytes.
pub fn select(size: usize) -> Loop {
    match size {
        1 => simd::select::<Select<u8>>(),
        2 => simd::select::<Select<u16>>(),
        4 => simd::select::<Select<u32>>(),
        _ => simd::select::<Select<u64>>(),
    }
}

struct Select<T>(PhantomData<T>);

impl<T> Routine for Select<T>
where
    T: Copy + From<bool> + BitXor<Output = T> + BitAnd<Output = T>,
    Wrapping<T>: Neg<Output = Wrapping<T>>,
{
    type Args = LoopArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, args: &LoopArgs) {
        // SAFETY: the contract of `LoopArgs`.
        let (out, condition, a, b) = unsafe {
            (args.output::<T>(), args.input::<u8>(0), args.input::<T>(1), args.input::<T>(2))
        };
        // A mask, since the compiler turns an `if` into a choice of address, and so into a gather.
        for (((y, &condition), &a), &b) in out.iter_mut().zip(condition).zip(a).zip(b) {
            let mask = (-Wrapping(T::from(condition != 0))).0;
            *y = b ^ ((a ^ b) & mask);
        }
    }
}
