//! Moving narrow numbers to and from the 32-bit lanes of a vector, which `pulp` has no portable form of.

use bytemuck::{Pod, Zeroable, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use pulp::Simd;

/// Each load or store takes as many numbers as a vector has lanes, and needs them to be valid.
pub trait Widening: Simd {
    #[inline(always)]
    unsafe fn load_bytes(self, from: *const u8) -> Self::u32s {
        // SAFETY: the caller's contract.
        by_lane(|lane| u32::from(unsafe { *from.add(lane) }))
    }

    #[inline(always)]
    unsafe fn load_shorts(self, from: *const u8) -> Self::u32s {
        // SAFETY: the caller's contract.
        by_lane(|lane| u32::from(unsafe { from.cast::<u16>().add(lane).read_unaligned() }))
    }

    #[inline(always)]
    unsafe fn load_float16(self, from: *const u8) -> Self::f32s {
        // SAFETY: the caller's contract.
        by_lane(|lane| from_float16(unsafe { from.cast::<u16>().add(lane).read_unaligned() }))
    }

    #[inline(always)]
    unsafe fn store_float16(self, to: *mut f16, x: Self::f32s) {
        // SAFETY: the caller's contract.
        let run = unsafe { std::slice::from_raw_parts_mut(to, size_of::<Self::f32s>() / 4) };
        run.convert_from_f32_slice(bytemuck::cast_slice(&[x]));
    }

    /// Of signed numbers.
    #[inline(always)]
    fn to_floats(self, x: Self::u32s) -> Self::f32s {
        by_lane(|lane| bytemuck::cast_slice::<_, i32>(&[x])[lane] as f32)
    }
}

#[inline(always)]
pub fn by_lane<T: Pod, Vector: Pod>(f: impl Fn(usize) -> T) -> Vector {
    let mut vector = [Zeroable::zeroed()];
    cast_slice_mut(&mut vector).iter_mut().enumerate().for_each(|(lane, x)| *x = f(lane));
    vector[0]
}

/// The float16 with these bits. It has no branch, and no subnormal operand, which would be slow.
#[inline(always)]
pub fn from_float16(bits: u16) -> f32 {
    let (size, sign) = (u32::from(bits & 0x7FFF), u32::from(bits & 0x8000) << 16);
    let normal = (size << 13) + if size < 0x7C00 { 112 << 23 } else { 224 << 23 };
    let subnormal = (size as i32 as f32 * (1.0 / (1 << 24) as f32)).to_bits();
    f32::from_bits(sign | if size < 0x400 { subnormal } else { normal })
}

/// The bits of the nearest bfloat16, with no branch.
#[inline(always)]
pub fn to_bfloat16(x: f32) -> u16 {
    let bits = x.to_bits();
    let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
    ((if x.is_nan() { bits | 0x40_0000 } else { rounded }) >> 16) as u16
}

#[cfg(not(target_arch = "aarch64"))]
impl Widening for pulp::Scalar128b {}
#[cfg(target_arch = "aarch64")]
impl Widening for pulp::aarch64::Neon {}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::cast;
    use pulp::x86::{V3, V4};

    use super::Widening;

    /// Each expression is safe under the trait's contract, on a CPU that `simd::level` accepts.
    macro_rules! widening {
        ($isa:ty, |$from:ident| $bytes:expr, $shorts:expr, $float16:expr, $floats:ident, $narrow:ident) => {
            impl Widening for $isa {
                widening!(@load_bytes u32s $from $bytes);
                widening!(@load_shorts u32s $from $shorts);
                widening!(@load_float16 f32s $from $float16);

                #[inline(always)]
                unsafe fn store_float16(self, to: *mut half::f16, x: Self::f32s) {
                    // SAFETY: the caller's contract, and `self` shows that the CPU has the instruction.
                    unsafe { std::ptr::write_unaligned(to.cast(), $narrow::<_MM_FROUND_TO_NEAREST_INT>(cast(x))) }
                }

                #[inline(always)]
                fn to_floats(self, x: Self::u32s) -> Self::f32s {
                    // SAFETY: `self` shows that the CPU has the instruction.
                    cast(unsafe { $floats(cast(x)) })
                }
            }
        };
        (@$name:ident $vector:ident $from:ident $load:expr) => {
            #[inline(always)]
            unsafe fn $name(self, $from: *const u8) -> Self::$vector {
                // SAFETY: the caller's contract, and `self` shows that the CPU has the instructions.
                cast(unsafe { $load })
            }
        };
    }

    widening!(
        V4,
        |from| _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast())),
        _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())),
        _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())),
        _mm512_cvtepi32_ps,
        _mm512_cvtps_ph
    );
    widening!(
        V3,
        |from| _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())),
        _mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())),
        _mm256_cvtph_ps(_mm_loadu_si128(from.cast())),
        _mm256_cvtepi32_ps,
        _mm256_cvtps_ph
    );
}
