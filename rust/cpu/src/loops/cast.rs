//! Loops that change dtype, and the one that makes indices.

use burnish_ir::{DType, f16_from_f64};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{Loop, LoopArgs, map, with_type};
use crate::simd::{self, Isa, Routine};

/// A half converts only to float32, and only from float32 or, for float16, from float64.
pub fn cast(from: DType, to: DType) -> Loop {
    match (from, to) {
        (DType::F16, DType::F32) => widen_f16,
        (DType::F32, DType::F16) => narrow_f16,
        (DType::F64, DType::F16) => map!(f64 => u16, |x| f16_from_f64(x).to_bits()),
        (DType::BF16, DType::F32) => map!(u16 => f32, |x| f32::from_bits(u32::from(x) << 16)),
        (DType::F32, DType::BF16) => map!(f32 => u16, |x| bf16::from_f32(x).to_bits()),
        (_, DType::Bool) => {
            with_type!(super::stored(from), numbers, T => map!(T => u8, |x| u8::from(x != 0 as T)))
        }
        (DType::Bool, _) => {
            with_type!(to, numbers, T => map!(u8 => T, |x| u8::from(x != 0) as T))
        }
        // By way of int64, a negative or large float wraps into a narrow integer, as in NumPy.
        _ if from.is_float() && !to.is_float() && to.size() < 8 => {
            with_type!(from, floats, F => {
                with_type!(to, ints, T => map!(F => T, |x| x as i64 as T))
            })
        }
        _ => with_type!(from, numbers, F => with_type!(to, numbers, T => map!(F => T, |x| x as T))),
    }
}

/// The `half` crate chooses the CPU's conversion instructions by itself.
///
/// # Safety
/// The contract of [`LoopArgs`], from float16 to float32.
unsafe fn widen_f16(args: &LoopArgs) {
    // SAFETY: the contract of `LoopArgs`.
    unsafe { args.input::<f16>(0).convert_to_f32_slice(args.output()) }
}

/// # Safety
/// The contract of [`LoopArgs`], from float32 to float16.
unsafe fn narrow_f16(args: &LoopArgs) {
    // SAFETY: the contract of `LoopArgs`.
    unsafe { args.output::<f16>().convert_from_f32_slice(args.input(0)) }
}

/// `start, start + step, ..` as int64, from one input that points to `[start, step]`.
pub fn ramp() -> Loop {
    simd::select::<Ramp>()
}

struct Ramp;

impl Routine for Ramp {
    type Args = LoopArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, args: &LoopArgs) {
        // SAFETY: the contract of `LoopArgs` and of `ramp`.
        let (out, [mut next, step]) =
            unsafe { (args.output(), *args.inputs[0].cast::<[i64; 2]>()) };
        for y in out {
            *y = next;
            next += step;
        }
    }
}
