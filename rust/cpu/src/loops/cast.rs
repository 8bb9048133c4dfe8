//! Loops that change dtype, and the one that makes indices.

use burnish_ir::{DType, round_to_odd};
use half::f16;

use super::{Loop, LoopArgs, map, with_type};
use crate::simd::{self, Isa, Routine, lanes};
use crate::widening::{from_float16, to_bfloat16};

/// A half converts only to float32, and only from float32 or float64.
pub fn cast(from: DType, to: DType) -> Loop {
    match (from, to) {
        (DType::F16, DType::F32) => simd::select::<WidenFloat16>(),
        (DType::F32, DType::F16) => simd::select::<NarrowFloat16>(),
        (DType::F64, DType::F16) => map!(f64 => u16, |x| f16::from_f32(round_to_odd(x)).to_bits()),
        (DType::BF16, DType::F32) => map!(u16 => f32, |x| f32::from_bits(u32::from(x) << 16)),
        (DType::F32, DType::BF16) => map!(f32 => u16, |x| to_bfloat16(x)),
        (DType::F64, DType::BF16) => map!(f64 => u16, |x| to_bfloat16(round_to_odd(x))),
        (_, DType::Bool) => {
            with_type!(super::stored(from), numbers, T => map!(T => u8, |x| u8::from(x != 0 as T)))
        }
        (DType::Bool, _) => {
            with_type!(to, numbers, T => map!(u8 => T, |x| u8::from(x != 0) as T))
        }
        // By way of int64, a negative or large float wraps into a narrow integer, as in NumPy.
        _ if from.is_float() && !to.is_float() && to != DType::U64 => {
            with_type!(from, floats, F => with_type!(to, ints, T => map!(
                // SAFETY: what is converted is in the range of an int32.
                F => T, |x| unsafe { (if x.abs() < 2e9 { x } else { 0.0 }).to_int_unchecked::<i32>() as T },
                if x.abs() < 2e9, else x as i64 as T
            )))
        }
        _ => with_type!(from, numbers, F => with_type!(to, numbers, T => map!(F => T, |x| x as T))),
    }
}

struct WidenFloat16;

impl Routine for WidenFloat16 {
    type Args = LoopArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, args: &LoopArgs) {
        // SAFETY: the contract of `LoopArgs`.
        let (out, input) = unsafe { (args.output::<f32>(), args.input::<u16>(0)) };
        let (vectors, rest) = S::as_mut_simd_f32s(out);
        let runs = input.chunks_exact(lanes::<f32, S>());
        rest.iter_mut().zip(runs.remainder()).for_each(|(y, &x)| *y = from_float16(x));
        for (y, run) in vectors.iter_mut().zip(runs) {
            // SAFETY: the run has a number for each lane.
            *y = unsafe { simd.load_float16(run.as_ptr().cast()) };
        }
    }
}

struct NarrowFloat16;

impl Routine for NarrowFloat16 {
    type Args = LoopArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, args: &LoopArgs) {
        // SAFETY: the contract of `LoopArgs`.
        let (out, input) = unsafe { (args.output::<f16>(), args.input::<f32>(0)) };
        let (vectors, rest) = S::as_simd_f32s(input);
        let mut runs = out.chunks_exact_mut(lanes::<f32, S>());
        for (&x, run) in vectors.iter().zip(&mut runs) {
            // SAFETY: the run has room for each lane.
            unsafe { simd.store_float16(run.as_mut_ptr(), x) };
        }
        runs.into_remainder().iter_mut().zip(rest).for_each(|(y, &x)| *y = f16::from_f32(x));
    }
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
