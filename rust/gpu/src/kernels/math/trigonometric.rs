//! Sine and cosine, for arguments of any size.

use std::f64::consts::{FRAC_PI_2, FRAC_PI_4};

use burnish_ir::DType::{U32, U64};

use super::exponential::native_or;
use super::*;
use crate::code::Term;

/// The bits of `2 / pi`, of which the first word is the integer part.
#[rustfmt::skip]
const TWO_OVER_PI: [u64; 20] = [
    0x0000_0000_0000_0000, 0xA2F9_836E_4E44_1529, 0xFC27_57D1_F534_DDC0, 0xDB62_9599_3C43_9041,
    0xFE51_63AB_DEBB_C561, 0xB724_6E3A_424D_D2E0, 0x0649_2EEA_09D1_921C, 0xFE1D_EB1C_B129_A73E,
    0xE882_35F5_2EBB_4484, 0xE99C_7026_B45F_7E41, 0x3991_D639_8353_39F4, 0x9C84_5F8B_BDF9_283B,
    0x1FF8_97FF_DE05_980F, 0xEF2F_118B_5A0A_6D1F, 0x6D36_7ECF_27CB_09B7, 0x4F46_3F66_9E5F_EA2D,
    0x7527_BAC7_EBE5_F17B, 0x3D07_39F7_8A52_92EA, 0x6BFB_5FB1_1F8D_5D08, 0x5603_3046_FC7B_6BAB,
];

/// The upper half of the product of two uint64.
fn high_product(a: Var, b: Var) -> Var {
    let split = |x: Var| (x >> 32, x & 0xFFFF_FFFFu64);
    let ((a1, a0), (b1, b0)) = (split(a), split(b));
    let (carry, middle) = split(a1 * b0 + ((a0 * b0) >> 32));
    a1 * b1 + carry + ((a0 * b1 + middle) >> 32)
}

/// `(q, r)` with `|x| = q pi / 2 + r` modulo a turn, by Payne and Hanek's method: of the product
/// with `2 / pi`, it works out only the last two bits before the point and some after it.
fn reduce(x: Var) -> (Var, Var) {
    let (significand, exponent) = integer_parts(x);
    let position = (exponent + 62).max(0).to(U32);
    let (first, shift) = (position >> 6, (position & 63).to(U64));
    let (starts, len) = pick(x, (3, 2), (17, 3));
    let word = |at: usize| {
        let later = (1..starts).map(|start| (first.eq(start), TWO_OVER_PI[start + at].of(U64)));
        later.fold(TWO_OVER_PI[at].of(U64), |word, (is_this, this)| select(is_this, this, word))
    };
    let words: Vec<Var> = (0..=len).map(word).collect();
    let window = |at: usize| words[at] << shift | words[at + 1] >> 1 >> (shift ^ 63);

    let mut high = significand * window(0) + high_product(significand, window(1));
    let mut low = significand * window(1);
    if len == 3 {
        let carried = high_product(significand, window(2));
        low = low + carried;
        high = high + low.lt(carried).to(U64);
    }
    let quadrant = (high + (1u64 << 61)) >> 62;
    let high = high - (quadrant << 62);
    // The size is taken as an integer, since the two words of a small negative one would cancel.
    let below = high.signed().lt(0);
    let [high, low] = [high, low].map(|word| select(below, !word, word).to(x.dtype));
    let size = settle(fma(low, 0.5f64.powi(64), high)) * (FRAC_PI_2 * 0.5f64.powi(62));
    let is_small = abs(x).lt(FRAC_PI_4);
    let r = choose(is_small, abs(x), choose(below, -size, size));
    (select(is_small, 0.of(U32), quadrant.to(U32)), r)
}

/// `sin(|x| + quadrants * pi / 2)`.
fn shifted_sine(x: Var, quadrants: i32) -> Var {
    let (quadrant, r) = reduce(x);
    let (quadrant, square) = (quadrant + quadrants, r * r);
    let series = |first: i32| {
        let term = |k: i32| (-1f64).powi(k + 1) * inverse_factorial(first + 2 * k);
        polynomial(square, (0..pick(x, 5, 9)).map(term))
    };
    let y =
        choose((quadrant & 1).eq(0), fma(series(3), square * r, r), fma(series(2), square, 1.0));
    choose(is_finite(x), choose((quadrant & 2).eq(0), y, -y), x.like(f64::NAN))
}

pub fn sin(x: Var) -> Var {
    native_or(Function::Sin, x, || {
        let y = shifted_sine(x, 0);
        choose(abs(x).lt(1e-17), x, choose(has_sign(x), -y, y))
    })
}

pub fn cos(x: Var) -> Var {
    native_or(Function::Cos, x, || shifted_sine(x, 1))
}
