//! Float32 functions without branches, calls or tables, so that a loop over them vectorises.
//!
//! The polynomials are minimax fits on the stated ranges, highest power first. Every function is
//! within 4 ulp of the true value, and gives the same bits on every instruction set.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E};

use burnish_ir::{ERF_FAR, ERF_NEAR};

/// Adding this rounds a small float to an integer, which is then the low bits of the sum.
const ROUNDER: f32 = 12_582_912.0;
/// `ln 2 - LN_2`.
const LN_2_REST: f32 = -1.904_654_2e-9;
/// Beyond this, three floats no longer hold enough digits of pi for [`sin_quadrants`].
pub const SIN_LIMIT: f32 = 100_000.0;

#[inline(always)]
fn horner<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// The nearest integer to `x * scale`, as a float and as an integer.
#[inline(always)]
fn round_product(x: f32, scale: f32) -> (f32, i32) {
    let shifted = x.mul_add(scale, ROUNDER);
    (shifted - ROUNDER, shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32)
}

/// `2^n`, for a normal result.
#[inline(always)]
fn power_of_two(n: i32) -> f32 {
    f32::from_bits((n.wrapping_add(127) as u32) << 23)
}

/// `(n, p)` with `exp(x) = 2^n (1 + p)`.
#[inline(always)]
fn split_exp(x: f32) -> (i32, f32) {
    let (n, power) = round_product(x, LOG2_E);
    let r = n.mul_add(-LN_2_REST, n.mul_add(-LN_2, x));
    // (expm1(r) - r) / r^2 for |r| <= ln(2) / 2.
    let q = horner(r, [1.394_644_5e-3, 8.366_583e-3, 4.166_628e-2, 0.166_665_43, 0.5]);
    (power, q.mul_add(r * r, r))
}

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Underflow is slow in hardware, and masked logits are common, so those lanes compute exp(0).
    let vanishes = x < -104.0;
    let clamped = if x > 89.0 { 89.0 } else { x };
    let (n, p) = split_exp(if vanishes { 0.0 } else { clamped });
    // Two factors reach the subnormals and infinity, which one power of two cannot.
    let half = power_of_two(n >> 1);
    let y = p.mul_add(half, half) * power_of_two(n.wrapping_sub(n >> 1));
    if vanishes { 0.0 } else { y }
}

#[inline(always)]
pub fn expm1(x: f32) -> f32 {
    let (n, p) = split_exp(x.clamp(-30.0, 89.0));
    // 2 (2^(n-1) p + 2^(n-1) - 1/2), since n may be 128.
    let half = power_of_two(n.wrapping_sub(1));
    let y = 2.0 * p.mul_add(half, half - 0.5);
    if x.abs() < 1e-8 { x } else { y }
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let a = x.abs();
    let (n, p) = split_exp(if a > 10.0 { 20.0 } else { a + a });
    let scale = power_of_two(n);
    let e = p.mul_add(scale, scale - 1.0);
    (e / (e + 2.0)).copysign(x)
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let e = exp(-x.abs());
    (if x < 0.0 { e } else { 1.0 }) / (1.0 + e)
}

#[inline(always)]
pub fn log(x: f32) -> f32 {
    let subnormal = x < f32::MIN_POSITIVE;
    let bits = (if subnormal { x * 8_388_608.0 } else { x }).to_bits();
    // x = 2^n (1 + f), with 1 + f in [sqrt(1/2), sqrt(2)).
    let n = (bits.wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32) >> 23;
    let f = f32::from_bits(bits.wrapping_sub((n as u32) << 23)) - 1.0;
    let n = (if subnormal { n - 23 } else { n }) as f32;
    // log(1 + f) = 2 atanh(s) = f - s (f - t), with s = f / (2 + f) and t = 2 s^2 / 3 + ..
    let s = f / (2.0 + f);
    let t = s * s * horner(s * s, [2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0]);
    let y = n.mul_add(LN_2, n.mul_add(LN_2_REST, s.mul_add(t - f, f)));
    let special = if x < 0.0 { f32::NAN } else { x };
    let special = if x == 0.0 { f32::NEG_INFINITY } else { special };
    if (x > 0.0) & (x < f32::INFINITY) { y } else { special }
}

#[inline(always)]
pub fn log1p(x: f32) -> f32 {
    // The second term restores what rounding 1 + x lost.
    let u = 1.0 + x;
    let lost = (x - (u - 1.0)) / u;
    let y = log(u) + if (u > 0.0) & (u < 1e8) { lost } else { 0.0 };
    if u == 1.0 { x } else { y }
}

#[inline(always)]
pub fn erf(x: f32) -> f32 {
    let a = if x.abs() > 4.0 { 4.0 } else { x.abs() };
    let near = horner(a * a, ERF_NEAR).mul_add(a, a);
    let (n, p) = split_exp(horner(a, ERF_FAR));
    let far = 1.0 - p.mul_add(power_of_two(n), power_of_two(n));
    (if a < 1.0 { near } else { far }).copysign(x)
}

/// `sin(x + quadrants * pi / 2)`, for `|x| <= SIN_LIMIT`.
#[inline(always)]
pub fn sin_quadrants(x: f32, quadrants: i32) -> f32 {
    let (n, quadrant) = round_product(x, FRAC_2_PI);
    let quadrant = quadrant.wrapping_add(quadrants);
    let r = n.mul_add(1.715_124_5e-15, n.mul_add(4.371_139e-8, n.mul_add(-FRAC_PI_2, x)));
    let z = r * r;
    // (sin(r) / r - 1) / r^2 and (cos(r) - 1) / r^2 in r^2, for |r| <= 0.8.
    let sin = horner(z, [-1.950_523_9e-4, 8.332_09e-3, -0.166_666_54]).mul_add(z * r, r);
    let cos = horner(z, [2.442_492e-5, -1.388_725_1e-3, 4.166_664_6e-2, -0.5]).mul_add(z, 1.0);
    let y = if quadrant & 1 == 0 { sin } else { cos };
    let y = if quadrant & 2 == 0 { y } else { -y };
    if (x == 0.0) & (quadrants == 0) { x } else { y }
}

/// The first two output words of Philox-4x32-10, for a counter whose upper two words are zero.
#[inline(always)]
pub fn philox(key: u64, counter: u64) -> u64 {
    // Each word sits in the low half of a u64, which is what a vector's widening multiply reads.
    const LOW: u64 = 0xFFFF_FFFF;
    let (mut k0, mut k1) = (key, key >> 32);
    let mut words = [counter, counter >> 32, 0, 0];
    for _ in 0..10 {
        let (p0, p1) = ((words[0] & LOW) * 0xD251_1F53, (words[2] & LOW) * 0xCD9E_8D57);
        words = [(p1 >> 32) ^ words[1] ^ k0, p1, (p0 >> 32) ^ words[3] ^ k1, p0];
        (k0, k1) = (k0.wrapping_add(0x9E37_79B9), k1.wrapping_add(0xBB67_AE85));
    }
    (words[0] & LOW) | words[1] << 32
}
