//! Float16 and bfloat16 by integer arithmetic, so that every device has both and rounds alike.
//! NVIDIA's instructions round the same way, and are used where there are any. They drop the sign of
//! a NaN, as arithmetic may, so it is put back unless the value goes to or comes from arithmetic.

use burnish_ir::DType::{BF16, F32, F64, U32};

use super::*;
use crate::code::ptx;

/// The difference between float32's and float16's exponent bias, in a float32's bits.
const REBIAS: i32 = (127 - 15) << 23;

/// The float32 for the bits of a half, which are in a uint32.
pub fn from_half(bits: Var, half: DType) -> Var {
    if half == BF16 {
        return (bits << 16).bitcast(F32);
    }
    if capabilities().is_ampere {
        return (ptx::widen(bits).bits() | (bits & 0x8000) << 16).bitcast(F32);
    }
    let size = bits & 0x7FFF;
    let normal = select(size.lt(0x7C00), (size << 13) + REBIAS, size << 13 | 0x7F80_0000);
    let subnormal = (size.to(F32) * 0.5f64.powi(24)).bits();
    (select(size.lt(0x0400), subnormal, normal) | (bits & 0x8000) << 16).bitcast(F32)
}

/// The same, for an operand of arithmetic.
pub fn operand_from_half(bits: Var, half: DType) -> Var {
    if half != BF16 && capabilities().is_ampere { ptx::widen(bits) } else { from_half(bits, half) }
}

/// The bits of the nearest half, in a uint32.
pub fn to_half(x: Var, half: DType) -> Var {
    let x = if x.dtype == F64 { round_to_odd(x) } else { x.to(F32) };
    if capabilities().is_ampere {
        return to_halves([x, x.like(0.0)], half, false);
    }
    let rounded =
        |bits: Var, lost: i32| (bits + (bits >> lost & 1) + ((1 << (lost - 1)) - 1)) >> lost;
    if half == BF16 {
        return select(is_nan(x), x.bits() >> 16 | 0x40, rounded(x.bits(), 16));
    }
    let normal = rounded(magnitude(x) - REBIAS, 13).min(0x7C00);
    // The last place of 0.5 in float32 is that of float16's subnormals.
    let subnormal = (abs(x) + 0.5).bits() - x.like(0.5).bits();
    let size = select(magnitude(x).lt(REBIAS + (1 << 23)), subnormal, normal);
    select(is_nan(x), size.like(0x7E00), size) | x.bits() >> 16 & 0x8000
}

/// The bits of the halves nearest to two float32, the first of them lower.
pub fn to_halves([low, high]: [Var; 2], half: DType, are_computed: bool) -> Var {
    match capabilities().is_ampere {
        true if are_computed => ptx::narrow([low, high], half),
        true => {
            ptx::narrow([low, high], half) | low.bits() >> 16 & 0x8000 | high.bits() & 1u64 << 31
        }
        false => to_half(low, half) | to_half(high, half) << 16,
    }
}

/// A float32 whose last bit says whether it is inexact, so that rounding it again rounds once.
fn round_to_odd(x: Var) -> Var {
    let near = hide(x.to(F32));
    let back = magnitude(near.to(F64));
    let odd = (near.bits() - back.gt(magnitude(x)).to(U32)) | 1;
    choose(is_finite(near) & back.ne(magnitude(x)), odd.bitcast(F32), near)
}
