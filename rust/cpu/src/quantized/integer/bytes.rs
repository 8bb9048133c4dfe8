//! What each instruction set has for multiplying bytes. A lane is a word of four of them.

use bytemuck::cast;

use crate::simd::{Baseline, Isa};
use crate::widening::{by_lane, from_float16};

pub type Words<B> = <<B as Bytes>::Isa as pulp::Simd>::u32s;
pub type Floats<B> = <<B as Bytes>::Isa as pulp::Simd>::f32s;

/// Each function needs a CPU with the instructions, and what it reads to be readable.
pub trait Bytes: Sized {
    type Isa: Isa;
    const LANES: usize = size_of::<Words<Self>>() / 4;
    /// Whether weights of eight bits are taken with 128 added, and not as signed.
    const IS_UNSIGNED: bool = false;
    /// The number of words that [`Self::dot`] gets is a multiple of this.
    const STEP: usize = 1;

    /// How many words of a row it should get before the next row has its turn.
    #[inline(always)]
    fn turn(_bits: u32) -> usize {
        Self::STEP
    }

    /// The four words at `from`, and in each further lane those `pitch` bytes further on.
    #[inline(always)]
    unsafe fn transposed(from: *const u8, pitch: usize) -> [Words<Self>; 4] {
        // SAFETY: the caller's contract.
        let word =
            |lane, at| unsafe { from.add(lane * pitch).cast::<u32>().add(at).read_unaligned() };
        [0, 1, 2, 3].map(|at| by_lane(|lane| word(lane, at)))
    }

    /// The float16 in the low half of each word.
    #[inline(always)]
    unsafe fn widened(words: Words<Self>) -> Floats<Self> {
        by_lane(|lane| from_float16(bytemuck::cast_slice::<_, u32>(&[words])[lane] as u16))
    }

    /// `start` plus each lane's products of `weights`, which have `bits` bits each, with the signed
    /// bytes at `x`. None of those is -128.
    unsafe fn dot(
        start: Words<Self>,
        weights: &[Words<Self>],
        bits: u32,
        x: *const i32,
    ) -> Words<Self>;

    /// Calls `K::run` with the instructions enabled.
    unsafe fn enter<K: Kernel>(args: &K::Args);
}

pub trait Kernel {
    type Args;

    /// Implementations, and all that they call, are `#[inline(always)]`.
    ///
    /// # Safety
    /// As `Args` states.
    unsafe fn run<B: Bytes>(args: &Self::Args);
}

/// Something of which each instruction set has its own.
pub trait Choice {
    fn of<B: Bytes>() -> Self;
}

/// That of each instruction set that may be used, with the best first.
pub fn all<C: Choice>() -> Vec<C> {
    let mut all = Vec::new();
    #[cfg(target_arch = "x86_64")]
    {
        use crate::simd::{self, Level};
        if simd::level() == Level::Avx512 {
            all.extend(is_x86_feature_detected!("avx512vnni").then(C::of::<x86::Avx512Vnni>));
            all.push(C::of::<x86::Avx512>());
        }
        if simd::level() >= Level::Avx2 {
            let has_vnni = is_x86_feature_detected!("avxvnni") && !simd::is_lowered();
            all.extend(has_vnni.then(C::of::<x86::Avx2Vnni>));
            all.push(C::of::<x86::Avx2>());
        }
    }
    #[cfg(target_arch = "aarch64")]
    all.extend(std::arch::is_aarch64_feature_detected!("dotprod").then(C::of::<arm::DotProduct>));
    all.push(C::of::<Portable>());
    all
}

macro_rules! enter {
    ($($features:literal)?) => {
        $(#[target_feature(enable = $features)])?
        unsafe fn enter<K: Kernel>(args: &K::Args) {
            // SAFETY: the caller's contract.
            unsafe { K::run::<Self>(args) }
        }
    };
}

#[cfg(not(target_arch = "aarch64"))]
pub struct Portable;

#[cfg(not(target_arch = "aarch64"))]
impl Bytes for Portable {
    type Isa = Baseline;

    #[inline(always)]
    unsafe fn dot(
        start: Words<Self>,
        weights: &[Words<Self>],
        _: u32,
        x: *const i32,
    ) -> Words<Self> {
        let mut sums: [i32; 4] = cast(start);
        for (at, &words) in weights.iter().enumerate() {
            // SAFETY: the caller's contract.
            let x: [i8; 4] = cast(unsafe { *x.add(at) });
            for (sum, bytes) in sums.iter_mut().zip(cast::<_, [[i8; 4]; 4]>(words)) {
                *sum += (0..4).map(|at| i32::from(bytes[at]) * i32::from(x[at])).sum::<i32>();
            }
        }
        cast(sums)
    }

    enter!();
}

#[cfg(target_arch = "x86_64")]
pub mod x86 {
    use std::arch::x86_64::*;

    use pulp::x86::{V3, V4};

    use super::*;

    /// From a vector for each of four rows in every 16 bytes, one for each of their four words.
    macro_rules! transpose {
        ($rows:expr, $low:ident, $high:ident, $low_pair:ident, $high_pair:ident) => {{
            let [a, b, c, d] = $rows;
            let [p, q, r, s] = [$low(a, b), $low(c, d), $high(a, b), $high(c, d)];
            cast([$low_pair(p, q), $high_pair(p, q), $low_pair(r, s), $high_pair(r, s)])
        }};
    }

    macro_rules! avx2 {
        () => {
            type Isa = V3;

            #[inline(always)]
            unsafe fn transposed(from: *const u8, pitch: usize) -> [Words<Self>; 4] {
                // SAFETY: the caller's contract.
                unsafe {
                    let mut rows = [_mm256_setzero_si256(); 4];
                    for (at, row) in rows.iter_mut().enumerate() {
                        let first = from.add(at * pitch);
                        *row = _mm256_loadu2_m128i(first.add(4 * pitch).cast(), first.cast());
                    }
                    transpose!(
                        rows,
                        _mm256_unpacklo_epi32,
                        _mm256_unpackhi_epi32,
                        _mm256_unpacklo_epi64,
                        _mm256_unpackhi_epi64
                    )
                }
            }

            #[inline(always)]
            unsafe fn widened(words: Words<Self>) -> Floats<Self> {
                // SAFETY: the caller's contract.
                unsafe {
                    let lows =
                        _mm256_shuffle_epi8(cast(words), _mm256_set1_epi64x(0x0D0C_0908_0504_0100));
                    cast(_mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64::<8>(
                        lows,
                    ))))
                }
            }
        };
    }

    macro_rules! avx512 {
        () => {
            type Isa = V4;

            #[inline(always)]
            unsafe fn transposed(from: *const u8, pitch: usize) -> [Words<Self>; 4] {
                // SAFETY: the caller's contract.
                unsafe {
                    let mut rows = [_mm512_setzero_si512(); 4];
                    for (at, row) in rows.iter_mut().enumerate() {
                        let part = |part: usize| {
                            from.add((at + 4 * part) * pitch).cast::<__m128i>().read_unaligned()
                        };
                        *row = _mm512_inserti32x4::<1>(_mm512_castsi128_si512(part(0)), part(1));
                        *row = _mm512_inserti32x4::<3>(
                            _mm512_inserti32x4::<2>(*row, part(2)),
                            part(3),
                        );
                    }
                    transpose!(
                        rows,
                        _mm512_unpacklo_epi32,
                        _mm512_unpackhi_epi32,
                        _mm512_unpacklo_epi64,
                        _mm512_unpackhi_epi64
                    )
                }
            }

            #[inline(always)]
            unsafe fn widened(words: Words<Self>) -> Floats<Self> {
                // SAFETY: the caller's contract.
                cast(unsafe { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(cast(words))) })
            }
        };
    }

    /// With one instruction for four products and their sum.
    macro_rules! vnni {
        ($splat:ident, $dot:ident) => {
            const IS_UNSIGNED: bool = true;

            #[inline(always)]
            unsafe fn dot(
                start: Words<Self>,
                weights: &[Words<Self>],
                _: u32,
                x: *const i32,
            ) -> Words<Self> {
                // SAFETY: the caller's contract.
                unsafe {
                    let mut sums = cast(start);
                    for (at, &words) in weights.iter().enumerate() {
                        sums = $dot(sums, cast(words), $splat(*x.add(at)));
                    }
                    cast(sums)
                }
            }
        };
    }

    /// Pairs of products are summed in 16 bits, for as long as they cannot overflow. One factor has
    /// to be unsigned, so weights of eight bits give their signs to `x`.
    macro_rules! pairs {
        ($splat:ident, $abs:ident, $sign:ident, $pairs:ident, $add16:ident, $widen:ident, $add:ident) => {
            #[inline(always)]
            fn turn(bits: u32) -> usize {
                1 << 7u32.saturating_sub(bits)
            }

            #[inline(always)]
            unsafe fn dot(
                start: Words<Self>,
                weights: &[Words<Self>],
                bits: u32,
                x: *const i32,
            ) -> Words<Self> {
                let together = Self::turn(bits);
                // SAFETY: the caller's contract.
                unsafe {
                    let (mut sums, mut short) = (cast(start), $splat(0));
                    for (at, &words) in weights.iter().enumerate() {
                        let (w, x) = (cast(words), $splat(*x.add(at)));
                        let more =
                            if bits == 8 { $pairs($abs(w), $sign(x, w)) } else { $pairs(w, x) };
                        short = $add16(short, more);
                        if (at + 1) % together == 0 || at + 1 == weights.len() {
                            (sums, short) =
                                ($add(sums, $widen(short, $splat(0x1_0001))), $splat(0));
                        }
                    }
                    cast(sums)
                }
            }
        };
    }

    /// `x`, negated where `of` is negative.
    #[inline(always)]
    unsafe fn with_sign(x: __m512i, of: __m512i) -> __m512i {
        // SAFETY: the contract of `Bytes`.
        unsafe { _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(of), _mm512_setzero_si512(), x) }
    }

    pub struct Avx2;
    pub struct Avx2Vnni;
    pub struct Avx512;
    pub struct Avx512Vnni;

    impl Bytes for Avx2 {
        avx2!();
        pairs!(
            _mm256_set1_epi32,
            _mm256_abs_epi8,
            _mm256_sign_epi8,
            _mm256_maddubs_epi16,
            _mm256_add_epi16,
            _mm256_madd_epi16,
            _mm256_add_epi32
        );
        enter!("avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt");
    }

    impl Bytes for Avx2Vnni {
        avx2!();
        vnni!(_mm256_set1_epi32, _mm256_dpbusd_avx_epi32);
        enter!("avx2,fma,f16c,bmi1,bmi2,lzcnt,popcnt,avxvnni");
    }

    impl Bytes for Avx512 {
        avx512!();
        pairs!(
            _mm512_set1_epi32,
            _mm512_abs_epi8,
            with_sign,
            _mm512_maddubs_epi16,
            _mm512_add_epi16,
            _mm512_madd_epi16,
            _mm512_add_epi32
        );
        enter!("avx512f,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt");
    }

    impl Bytes for Avx512Vnni {
        avx512!();
        vnni!(_mm512_set1_epi32, _mm512_dpbusd_epi32);
        enter!("avx512f,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt,avx512vnni");
    }
}

#[cfg(target_arch = "aarch64")]
pub use self::arm::Portable;

#[cfg(target_arch = "aarch64")]
pub mod arm {
    use std::arch::aarch64::*;
    use std::arch::asm;

    use super::*;

    macro_rules! neon {
        () => {
            type Isa = Baseline;
            const STEP: usize = 4;

            #[inline(always)]
            unsafe fn transposed(from: *const u8, pitch: usize) -> [Words<Self>; 4] {
                // SAFETY: the caller's contract.
                unsafe {
                    let [a, b, c, d] = [0, 1, 2, 3].map(|row| cast(vld1q_u8(from.add(row * pitch))));
                    let [p, q, r, s] = [vzip1q_u32(a, c), vzip1q_u32(b, d), vzip2q_u32(a, c), vzip2q_u32(b, d)];
                    cast([vzip1q_u32(p, q), vzip2q_u32(p, q), vzip1q_u32(r, s), vzip2q_u32(r, s)])
                }
            }

            #[inline(always)]
            unsafe fn widened(words: Words<Self>) -> Floats<Self> {
                let floats: float32x4_t;
                // SAFETY: every such CPU has the instruction, which touches only these registers.
                unsafe {
                    let halves = vmovn_u32(cast(words));
                    asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
                }
                cast(floats)
            }
        };
    }

    pub struct Portable;
    pub struct DotProduct;

    impl Bytes for Portable {
        neon!();

        #[inline(always)]
        unsafe fn dot(
            start: Words<Self>,
            weights: &[Words<Self>],
            _: u32,
            x: *const i32,
        ) -> Words<Self> {
            // SAFETY: the caller's contract. The sum of two products fits 16 bits.
            unsafe {
                let (mut low, mut high) = (vdupq_n_s32(0), vdupq_n_s32(0));
                for (at, pair) in weights.chunks_exact(2).enumerate() {
                    let [v, w]: [int8x16_t; 2] = cast([pair[0], pair[1]]);
                    let [a, b]: [int8x16_t; 2] =
                        cast([0, 1].map(|it| vld1q_dup_s32(x.add(2 * at + it))));
                    let first = vmull_s8(vget_low_s8(v), vget_low_s8(a));
                    low = vpadalq_s16(low, vmlal_s8(first, vget_low_s8(w), vget_low_s8(b)));
                    high = vpadalq_s16(high, vmlal_high_s8(vmull_high_s8(v, a), w, b));
                }
                cast(vaddq_s32(vpaddq_s32(low, high), cast(start)))
            }
        }

        enter!();
    }

    /// Adds the products of each word of `weights` with one word of `x`.
    #[target_feature(enable = "dotprod")]
    #[inline]
    fn sdot<const WORD: usize>(mut sums: int32x4_t, weights: int8x16_t, x: int32x4_t) -> int32x4_t {
        // SAFETY: the feature is enabled, and the instruction touches only these registers.
        unsafe {
            asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sums, in(vreg) weights, in(vreg) x, const WORD, options(pure, nomem, nostack));
        }
        sums
    }

    impl Bytes for DotProduct {
        neon!();

        #[inline(always)]
        unsafe fn dot(
            start: Words<Self>,
            weights: &[Words<Self>],
            _: u32,
            x: *const i32,
        ) -> Words<Self> {
            // SAFETY: the caller's contract.
            unsafe {
                let mut sums = cast(start);
                for (at, four) in weights.chunks_exact(4).enumerate() {
                    let x = vld1q_s32(x.add(4 * at));
                    sums = sdot::<1>(sdot::<0>(sums, cast(four[0]), x), cast(four[1]), x);
                    sums = sdot::<3>(sdot::<2>(sums, cast(four[2]), x), cast(four[3]), x);
                }
                cast(sums)
            }
        }

        enter!("dotprod");
    }
}
