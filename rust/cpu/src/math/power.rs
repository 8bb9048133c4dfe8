//! Powers, as `exp(y log(x))`. The product magnifies the logarithm's error, so that is worked out
//! with more digits than the result has.

use std::f64::consts::LN_2;

use super::double::{self, LN_2_REST, horner};
use super::single;

/// `2 / 3`, as a sum of two floats.
const TWO_THIRDS: [f64; 2] = [2.0 / 3.0, 3.700743415417188e-17];
/// `(2 atanh(s) - 2 s - 2 s^3 / 3) / s^5`, in `s^2`.
const ATANH_REST: [f64; 8] = [
    0.11724144183988208,
    0.1170613999890386,
    0.13334808465929357,
    0.1538459488937353,
    0.18181818336119915,
    0.2222222222165245,
    0.28571428571429375,
    0.4,
];

#[inline(always)]
pub fn powf(x: f32, y: f32) -> f32 {
    single::signed_power(x, y, double::exp(f64::from(y) * double::log(x.abs().into())) as f32)
}

/// The rounded product, and what that has lost.
#[inline(always)]
fn product(a: f64, b: f64) -> (f64, f64) {
    (a * b, a.mul_add(b, -(a * b)))
}

/// The same for a sum, of which `large` is zero or the larger term.
#[inline(always)]
fn sum(large: f64, small: f64) -> (f64, f64) {
    (large + small, small - ((large + small) - large))
}

/// The logarithm of a finite `x > 0`, as a sum of two floats.
#[inline(always)]
fn long_log(x: f64) -> (f64, f64) {
    let (n, f) = double::split_log(x);
    let (divisor, divisor_rest) = sum(2.0, f);
    let inverse = 1.0 / divisor;
    let s = f * inverse;
    let s_rest = s.mul_add(-divisor_rest, s.mul_add(-divisor, f)) * inverse;
    let (square, square_rest) = product(s, s);
    let (cube, lost) = product(square, s);
    let (third, third_rest) = product(cube, TWO_THIRDS[0]);
    let higher = horner(square, ATANH_REST).mul_add(square, TWO_THIRDS[1]);
    let rest =
        square_rest.mul_add(s, lost).mul_add(TWO_THIRDS[0], cube.mul_add(higher, third_rest));
    // The slope of 2 atanh(s) is 2 / (1 - s^2).
    let rest = (2.0 * s_rest).mul_add(square.mul_add(square, square) + 1.0, rest);
    let (fraction, fraction_rest) = sum(2.0 * s, third);
    let (whole, whole_rest) = product(n, LN_2);
    let (total, total_rest) = sum(whole, fraction);
    sum(total, n.mul_add(LN_2_REST, whole_rest + total_rest) + (fraction_rest + rest))
}

#[inline(always)]
pub fn pow(x: f64, y: f64) -> f64 {
    let (log, log_rest) = long_log(x.abs());
    let (exponent, lost) = product(y, double::log_or(x.abs(), log));
    double::signed_power(x, y, double::exp_of_sum(exponent, Some(y.mul_add(log_rest, lost))))
}
