//! The elementary functions of one float type. Each is within 4 ulp of the true value, and gives the
//! same bits on every instruction set.

use super::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_PI_2, LN_2, LOG2_E};
use super::*;

const FRACTION_BITS: u32 = Float::MANTISSA_DIGITS - 1;
/// From here on, every float is an integer.
const WHOLE: Float = 1.0 / Float::EPSILON;
/// Adding this rounds a small float to an integer, which is then the low bits of the sum.
const ROUNDER: Float = 1.5 * WHOLE;

#[inline(always)]
pub fn horner<const N: usize>(x: Float, coefficients: [Float; N]) -> Float {
    let mut sum = coefficients[0];
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, coefficient);
    }
    sum
}

/// The nearest integer to `x * scale`, as a float and as an integer.
#[inline(always)]
fn round_product(x: Float, scale: Float) -> (Float, Int) {
    let shifted = x.mul_add(scale, ROUNDER);
    (shifted - ROUNDER, shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as Int)
}

/// `2^n`, for a normal result.
#[inline(always)]
fn power_of_two(n: Int) -> Float {
    Float::from_bits((n.wrapping_add(Float::MAX_EXP as Int - 1) as Bits) << FRACTION_BITS)
}

/// `(n, p)` with `exp(x) = 2^n (1 + p)`. `EXP` is `(expm1(r) - r) / r^2` for `|r| <= ln(2) / 2`.
#[inline(always)]
fn split_exp(x: Float) -> (Int, Float) {
    let (n, power) = round_product(x, LOG2_E);
    let r = n.mul_add(-LN_2_REST, n.mul_add(-LN_2, x));
    (power, horner(r, EXP).mul_add(r * r, r))
}

/// The same for `x + rest`, where `rest` is below the last digits of `x`. Only `p` is rounded.
#[inline(always)]
fn split_exp_of_sum(x: Float, rest: Float) -> (Int, Float) {
    let (n, power) = round_product(x, LOG2_E);
    let (r, rest) = (n.mul_add(-LN_2, x), n.mul_add(-LN_2_REST, rest));
    let higher = horner(r, EXP) * (r * r);
    (power, r + rest.mul_add(r + higher + 1.0, higher))
}

/// `exp(x)`, or with a `rest`, that of the sum.
#[inline(always)]
pub fn exp_of_sum(x: Float, rest: Option<Float>) -> Float {
    // Underflow is slow in hardware, and masked logits are common, so those lanes compute exp(0).
    let (vanishes, overflows) = (x < EXP_LIMITS[0], x > EXP_LIMITS[1]);
    let clamped = if overflows { EXP_LIMITS[1] } else { x };
    let clamped = if vanishes { 0.0 } else { clamped };
    let (n, p) = match rest {
        Some(rest) => split_exp_of_sum(clamped, if vanishes | overflows { 0.0 } else { rest }),
        None => split_exp(clamped),
    };
    // Two factors reach the subnormals and infinity, which one power of two cannot.
    let half = power_of_two(n >> 1);
    let y = p.mul_add(half, half) * power_of_two(n.wrapping_sub(n >> 1));
    if vanishes { 0.0 } else { y }
}

#[inline(always)]
pub fn exp(x: Float) -> Float {
    exp_of_sum(x, None)
}

#[inline(always)]
pub fn expm1(x: Float) -> Float {
    let (n, p) = split_exp(x.clamp(-3.0 * TANH_LIMIT, EXP_LIMITS[1]));
    // 2 (2^(n-1) p + 2^(n-1) - 1/2), since 2^n may be out of range.
    let half = power_of_two(n.wrapping_sub(1));
    let y = 2.0 * p.mul_add(half, half - 0.5);
    if x.abs() < Float::EPSILON / 8.0 { x } else { y }
}

#[inline(always)]
pub fn tanh(x: Float) -> Float {
    let a = x.abs();
    let (n, p) = split_exp(if a > TANH_LIMIT { 2.0 * TANH_LIMIT } else { a + a });
    let scale = power_of_two(n);
    let e = p.mul_add(scale, scale - 1.0);
    (e / (e + 2.0)).copysign(x)
}

#[inline(always)]
pub fn sigmoid(x: Float) -> Float {
    let e = exp(-x.abs());
    (if x < 0.0 { e } else { 1.0 }) / (1.0 + e)
}

/// `(n, f)` with `x = 2^n (1 + f)` and `1 + f` in `[sqrt(1/2), sqrt(2))`, for a finite `x > 0`.
#[inline(always)]
pub fn split_log(x: Float) -> (Float, Float) {
    let subnormal = x < Float::MIN_POSITIVE;
    let bits = (if subnormal { x * WHOLE } else { x }).to_bits();
    let n = (bits.wrapping_sub(FRAC_1_SQRT_2.to_bits()) as Int) >> FRACTION_BITS;
    let f = Float::from_bits(bits.wrapping_sub((n as Bits) << FRACTION_BITS)) - 1.0;
    let n = Float::from_bits(ROUNDER.to_bits().wrapping_add(n as Bits)) - ROUNDER;
    (if subnormal { n - FRACTION_BITS as Float } else { n }, f)
}

/// `y`, unless the logarithm of `x` is not finite.
#[inline(always)]
pub fn log_or(x: Float, y: Float) -> Float {
    let special = if x < 0.0 { Float::NAN } else { x };
    let special = if x == 0.0 { Float::NEG_INFINITY } else { special };
    if (x > 0.0) & (x < Float::INFINITY) { y } else { special }
}

#[inline(always)]
pub fn log(x: Float) -> Float {
    // log(1 + f) = 2 atanh(s) = f - s (f - t), with s = f / (2 + f) and t = 2 s^2 / 3 + ..
    let (n, f) = split_log(x);
    let s = f / (2.0 + f);
    let t = s * s * horner(s * s, LOG);
    log_or(x, n.mul_add(LN_2, n.mul_add(LN_2_REST, s.mul_add(t - f, f))))
}

#[inline(always)]
pub fn log1p(x: Float) -> Float {
    // The second term restores what rounding 1 + x lost.
    let u = 1.0 + x;
    let lost = (x - (u - 1.0)) / u;
    let y = log(u) + if (u > 0.0) & (u < 8.0 * WHOLE) { lost } else { 0.0 };
    if u == 1.0 { x } else { y }
}

/// `ERF_NEAR` is `erf(a) / a - 1` in `a^2`, and `ERF_FAR` is `log(erfc(a))` in `a - ERF_CENTRE`.
#[inline(always)]
pub fn erf(x: Float) -> Float {
    let a = if x.abs() > ERF_LIMIT { ERF_LIMIT } else { x.abs() };
    let near = horner(a * a, ERF_NEAR).mul_add(a, a);
    let (n, p) = split_exp(horner(a - ERF_CENTRE, ERF_FAR));
    let far = 1.0 - p.mul_add(power_of_two(n), power_of_two(n));
    (if a < 1.0 { near } else { far }).copysign(x)
}

/// `sin(x + quadrants * pi / 2)`, for `|x| <= SIN_LIMIT`.
#[inline(always)]
pub fn sin_quadrants(x: Float, quadrants: Int) -> Float {
    let (n, quadrant) = round_product(x, FRAC_2_PI);
    let quadrant = quadrant.wrapping_add(quadrants);
    let r = n.mul_add(-HALF_PI_REST[1], n.mul_add(-HALF_PI_REST[0], n.mul_add(-FRAC_PI_2, x)));
    let z = r * r;
    // (sin(r) / r - 1) / r^2 and (cos(r) - 1) / r^2 in r^2, for |r| <= pi / 4 and a little more.
    let (sin, cos) = (horner(z, SIN).mul_add(z * r, r), horner(z, COS).mul_add(z, 1.0));
    let y = if quadrant & 1 == 0 { sin } else { cos };
    let y = if quadrant & 2 == 0 { y } else { -y };
    if (x == 0.0) & (quadrants == 0) { x } else { y }
}

/// Whether [`remainder`] takes these operands.
#[inline(always)]
pub fn has_small_quotient(a: Float, b: Float) -> bool {
    ((a / b).abs() < WHOLE) & (b.abs() < Float::INFINITY)
}

/// C's `fmod`, but for the sign of a zero.
#[inline(always)]
pub fn remainder(a: Float, b: Float) -> Float {
    // It is exact. The quotient may have been rounded up to an integer, which takes one `b` too many.
    let rest = (a / b).trunc().mul_add(-b, a);
    if (rest != 0.0) & ((rest < 0.0) != (a < 0.0)) { rest + b.copysign(a) } else { rest }
}

/// Python's `divmod`, which is also NumPy's, given C's remainder.
#[inline(always)]
pub fn floored(a: Float, b: Float, rest: Float) -> (Float, Float) {
    let wraps = (rest != 0.0) & ((b < 0.0) != (rest < 0.0));
    let quotient = (a - rest) / b - if wraps { 1.0 } else { 0.0 };
    // The division is exact but for rounding, so the nearest integer is the answer.
    let nearest = quotient.floor() + if quotient - quotient.floor() > 0.5 { 1.0 } else { 0.0 };
    let rest = if wraps { rest + b } else { rest };
    (if b == 0.0 { a / b } else { nearest.copysign(a / b) }, rest.copysign(b))
}

/// C's `pow`, given that of the size of `x`.
#[inline(always)]
pub fn signed_power(x: Float, y: Float, of_size: Float) -> Float {
    let (is_whole, half) = (y.trunc() == y, 0.5 * y);
    let power = if is_whole & (half.trunc() != half) { of_size.copysign(x) } else { of_size };
    let power = if (x < 0.0) & (x > Float::NEG_INFINITY) & !is_whole { Float::NAN } else { power };
    let is_one = (y == 0.0) | (x == 1.0) | ((x == -1.0) & (y.abs() == Float::INFINITY));
    if is_one { 1.0 } else { power }
}
