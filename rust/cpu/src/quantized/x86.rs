//! Dot products with the commonest blocks, in x86's own instructions.
//!
//! Decoding text reads each weight once, and is bound by memory only if a block takes a few cycles.

use std::arch::x86_64::*;

use burnish_ir::Scheme;

use super::blocks::Rows;
use super::bytes;
use crate::simd::{self, Entry, Level};

/// Rows that go together share the loads of `x`, and hide each other's latency.
const ROWS: usize = 4;

pub fn dot(scheme: Scheme, depth: usize) -> Option<Entry<Rows>> {
    match (simd::level(), scheme) {
        (Level::Avx512, Scheme::Q8_0) => Some(avx512::q8_0),
        (Level::Avx512, Scheme::Q4_0) => Some(avx512::q4_0),
        (Level::Avx2, Scheme::Q8_0) => Some(avx2::q8_0),
        (Level::Avx2, Scheme::Q4_0) => Some(avx2::q4_0),
        // The portable kernel cannot inline this level's conversion.
        (Level::Avx2, Scheme::F16) if depth.is_multiple_of(32) => Some(avx2::float16),
        _ => None,
    }
}

/// Defines a kernel, given how a block of 32 values adds to a row's sums. It needs the contract of [`Rows`], and
/// a CPU with the features.
macro_rules! kernel {
    ($name:ident, $features:literal, $scheme:ident, $vectors:literal, |$block:ident, $x:ident, $sum:ident| $add:expr) => {
        #[target_feature(enable = $features)]
        pub unsafe fn $name(&Rows { blocks, rows, depth, x, sums }: &Rows) {
            let (size, count) = (bytes(Scheme::$scheme, 32), depth / 32);
            for first in (0..rows).step_by(ROWS) {
                // SAFETY: the contract of `Rows`. A row past the last is the last again.
                unsafe {
                    let starts: [_; ROWS] = std::array::from_fn(|at| {
                        blocks.add((first + at).min(rows - 1) * count * size)
                    });
                    let mut totals = [zero(); ROWS];
                    let mut ahead =
                        starts[0].wrapping_add((ROWS * count * size).max(simd::PAGE_AHEAD));
                    for number in 0..count {
                        for line in 0..(ROWS * size).div_ceil(64) {
                            simd::prefetch(ahead.wrapping_add(64 * line));
                        }
                        ahead = ahead.wrapping_add(ROWS * size);
                        let $x = x.add(32 * number).cast::<[Vector; $vectors]>().read_unaligned();
                        for (total, start) in totals.iter_mut().zip(starts) {
                            let ($block, $sum) = (start.add(number * size), *total);
                            *total = $add;
                        }
                    }
                    for (row, total) in (first..rows).zip(totals) {
                        *sums.add(row) = add_lanes(total);
                    }
                }
            }
        }
    };
}

mod avx512 {
    use std::arch::x86_64::{
        __m512 as Vector, _mm512_reduce_add_ps as add_lanes, _mm512_setzero_ps as zero,
    };

    use super::*;

    kernel!(q8_0, "avx512f,avx2,f16c", Q8_0, 2, |block, x, sum| {
        let d = _mm512_cvtph_ps(_mm256_set1_epi16(block.cast::<i16>().read_unaligned()));
        let q = |at: usize| {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(block.add(at).cast())))
        };
        _mm512_fmadd_ps(d, _mm512_fmadd_ps(q(18), x[1], _mm512_mul_ps(q(2), x[0])), sum)
    });

    // A permutation looks at the low four bits of each index, so it decodes a nibble at once.
    kernel!(q4_0, "avx512f,avx2,f16c", Q4_0, 2, |block, x, sum| {
        let d = _mm512_cvtph_ps(_mm256_set1_epi16(block.cast::<i16>().read_unaligned()));
        let levels =
            _mm512_setr_ps(-8., -7., -6., -5., -4., -3., -2., -1., 0., 1., 2., 3., 4., 5., 6., 7.);
        let packed = _mm512_cvtepu8_epi32(_mm_loadu_si128(block.add(2).cast()));
        let low = _mm512_permutexvar_ps(packed, levels);
        let high = _mm512_permutexvar_ps(_mm512_srli_epi32::<4>(packed), levels);
        _mm512_fmadd_ps(d, _mm512_fmadd_ps(high, x[1], _mm512_mul_ps(low, x[0])), sum)
    });
}

mod avx2 {
    use std::arch::x86_64::{__m256 as Vector, _mm256_setzero_ps as zero};

    use super::*;

    #[target_feature(enable = "avx")]
    fn add_lanes(x: Vector) -> f32 {
        let four = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps::<1>(x));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }

    /// `sum + d * dot(q, x)`, for the block that begins with `d`.
    #[target_feature(enable = "avx2,fma,f16c")]
    #[inline]
    fn add_block(sum: Vector, d: i16, q: [__m256i; 4], x: [Vector; 4]) -> Vector {
        let mut dot = _mm256_mul_ps(_mm256_cvtepi32_ps(q[0]), x[0]);
        for at in 1..4 {
            dot = _mm256_fmadd_ps(_mm256_cvtepi32_ps(q[at]), x[at], dot);
        }
        _mm256_fmadd_ps(_mm256_cvtph_ps(_mm_set1_epi16(d)), dot, sum)
    }

    kernel!(q8_0, "avx2,fma,f16c", Q8_0, 4, |block, x, sum| {
        let q = |at: usize| _mm256_cvtepi8_epi32(_mm_loadl_epi64(block.add(at).cast()));
        add_block(sum, block.cast::<i16>().read_unaligned(), [q(2), q(10), q(18), q(26)], x)
    });

    kernel!(float16, "avx2,fma,f16c", F16, 4, |block, x, sum| {
        let w = |at: usize| _mm256_cvtph_ps(_mm_loadu_si128(block.add(16 * at).cast()));
        let dot = _mm256_fmadd_ps(w(1), x[1], _mm256_mul_ps(w(0), x[0]));
        _mm256_add_ps(sum, _mm256_fmadd_ps(w(3), x[3], _mm256_fmadd_ps(w(2), x[2], dot)))
    });

    // With its top bit flipped a nibble is signed, and two shifts extend it.
    kernel!(q4_0, "avx2,fma,f16c", Q4_0, 4, |block, x, sum| {
        let flip = _mm256_set1_epi32(-0x78);
        let pair = |at: usize| {
            _mm256_xor_si256(_mm256_cvtepi8_epi32(_mm_loadl_epi64(block.add(at).cast())), flip)
        };
        let low = |pair| _mm256_srai_epi32::<28>(_mm256_slli_epi32::<28>(pair));
        let (a, b) = (pair(2), pair(10));
        let q = [low(a), low(b), _mm256_srai_epi32::<4>(a), _mm256_srai_epi32::<4>(b)];
        add_block(sum, block.cast::<i16>().read_unaligned(), q, x)
    });
}
