//! Exponentials, logarithms and what is built from them, each within a few ulp.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LOG2_E};

use burnish_ir::{DType, ERF_FAR, ERF_NEAR};

use super::*;
use crate::code::{Local, Term, repeat};

/// `ln 2` in two parts. The first times any exponent is exact.
fn ln_2(x: Var) -> (f64, f64) {
    let unit = 2f64.powi(pick(x, 16, 32));
    let high = (LN_2 * unit).floor() / unit;
    (high, LN_2 - high + 2.319_046_813_846_299_6e-17)
}

/// The device's own function if that is accurate, and otherwise ours.
pub(super) fn native_or(function: Function, x: Var, ours: impl FnOnce() -> Var) -> Var {
    if capabilities().exact_floats { x.apply(function) } else { keep_nan(x, ours()) }
}

/// `(n, p)` with `exp(x + rest) = 2^n (1 + p)`.
fn split_exp(x: Var, rest: Option<Var>) -> (Var, Var) {
    let (high, low) = ln_2(x);
    let n = fma(rest.map_or(x, |rest| x + rest), LOG2_E, 0.5).apply(Function::Floor);
    let correction = rest.map_or(n * -low, |rest| fma(n, -low, rest));
    let r = settle(settle(fma(n, -high, x)) + settle(correction));
    let series = polynomial(r, (2..=pick(x, 7, 13)).map(inverse_factorial));
    (n.to(pick(x, DType::I32, DType::I64)), settle(fma(series, r * r, r)))
}

/// Beyond these, `exp` is 0 and infinite.
fn exp_range(x: Var) -> (f64, f64) {
    let (digits, bias) = format(x);
    (-f64::from(bias + digits + 2) * LN_2, f64::from(bias + 1) * LN_2 + 0.2)
}

pub fn exp(x: Var) -> Var {
    native_or(Function::Exp, x, || {
        let (low, high) = exp_range(x);
        let (n, p) = split_exp(x.max(low).min(high), None);
        scale(p + 1.0, n)
    })
}

pub fn expm1(x: Var) -> Var {
    native_or(Function::Expm1, x, || {
        let (n, p) = split_exp(x.max(-40.0).min(exp_range(x).1), None);
        // 2 (2^(n-1) p + 2^(n-1) - 1/2), since 2^n may be too large.
        let half = power_of_two(n - 1, x);
        choose(abs(x).lt(1e-17), x, settle(fma(p, half, settle(half - 0.5))) * 2.0)
    })
}

pub fn tanh(x: Var) -> Var {
    native_or(Function::Tanh, x, || {
        let e = settle(expm1(abs(x).min(20.0) * 2.0));
        copysign(choose(abs(x).lt(pick(x, 9.1, 19.1)), e / (e + 2.0), x.like(1.0)), x)
    })
}

pub fn sigmoid(x: Var) -> Var {
    let e = exp(-abs(x));
    keep_nan(x, choose(has_sign(x), e, x.like(1.0)) / (e + 1.0))
}

/// `(n, m)` with `|x| = 2^n m` and `m` in `[sqrt(1/2), sqrt(2))`, both as floats.
fn split_log(x: Var) -> (Var, Var) {
    let ((digits, bias), bits) = (format(x), magnitude(x));
    // A subnormal's bits, read as an integer, are the number times a power of two.
    let subnormal = bits.lt(1u64 << digits);
    let bits = select(subnormal, bits.to(x.dtype).bits(), bits).signed();
    let n = (bits - x.like(FRAC_1_SQRT_2).signed()) >> digits;
    let m = (bits - (n << digits)).bitcast(x.dtype);
    (select(subnormal, n - (bias + digits - 1), n).to(x.dtype), m)
}

/// `t` in `log(m) = 2 atanh(s) = s (2 + t)`, where `s = (m - 1) / (m + 1)`.
fn atanh_tail(s: Var, terms: i32) -> Var {
    s * s * polynomial(s * s, (1..=terms).map(|k| 2.0 / f64::from(2 * k + 1)))
}

pub fn log(x: Var) -> Var {
    native_or(Function::Log, x, || {
        let ((n, m), (high, low)) = (split_log(x), ln_2(x));
        let f = settle(m - 1.0);
        let s = settle(f / (f + 2.0));
        // 2 s is f - s f, and f is exact.
        let small = settle(fma(s, atanh_tail(s, pick(x, 4, 10)) - f, n * low));
        let y = choose(is_finite(x), fma(n, high, settle(small + f)), x);
        choose(is_zero(x), x.like(f64::NEG_INFINITY), choose(has_sign(x), x.like(f64::NAN), y))
    })
}

pub fn log1p(x: Var) -> Var {
    // The second term restores what rounding 1 + x lost.
    let u = settle(x + 1.0);
    let lost = settle(x - settle(u - 1.0)) / u;
    let y = log(u);
    keep_nan(x, choose(u.eq(1.0), x, choose(is_finite(y) & u.lt(1e15), y + lost, y)))
}

/// The upper half of the significand. The product of two such is exact.
fn head(x: Var) -> Var {
    (x.bits() & !0u64 << pick(x, 12, 27)).bitcast(x.dtype)
}

/// `log |x|` to about one and a half times the precision, as a [`head`] and the rest.
fn precise_log(x: Var) -> (Var, Var) {
    let ((n, m), (high, low)) = (split_log(x), ln_2(x));
    let (f, d) = (settle(m - 1.0), settle(m + 1.0));
    let s = settle(f / d);
    let (s_head, d_head) = (head(s), head(d));
    let d_rest = settle(m - settle(d_head - 1.0));
    let s_rest = settle(settle(f - s_head * d_head) - s_head * d_rest) / d;
    let small = settle(fma(s_rest, 2.0, fma(s, atanh_tail(s, pick(x, 6, 12)), n * low)));
    let (large, middle) = (settle(n * high), settle(s_head * 2.0));
    let sum = head(large + (middle + small));
    (sum, settle(settle(settle(large - sum) + middle) + small))
}

/// C's `pow`.
pub fn pow(x: Var, y: Var) -> Var {
    if capabilities().exact_floats {
        return x.pow(y);
    }
    let is_integer = |v: Var| v.apply(Function::Floor).eq(v) | !is_finite(v);
    let (log_head, log_rest) = precise_log(x);
    let (y_head, (low, high)) = (head(y), exp_range(x));
    let exact = settle(y_head * log_head);
    let rest = settle(fma(settle(y - y_head), log_head, y * log_rest));
    let in_range = is_finite(x) & !is_zero(x) & is_finite(y) & is_finite(exact);
    let in_range = in_range & exact.gt(low - 1.0) & exact.lt(high + 1.0);
    let [exact, rest] = [exact, rest].map(|part| choose(in_range, part, x.like(0.0)));
    let (n, p) = split_exp(exact, Some(rest));
    let size = settle(scale(p + 1.0, n));

    // A whole number to a whole power is whole, which takes the last error out of `10 ** 2`.
    let whole = is_integer(x) & is_integer(y) & !has_sign(y);
    let size = choose(whole, round(size), size);
    let grows = abs(x).gt(1.0) ^ has_sign(y);
    let size = choose(in_range, size, choose(grows, x.like(f64::INFINITY), x.like(0.0)));
    let size = choose(abs(x).eq(1.0), x.like(1.0), size);
    let signed = choose(has_sign(x) & is_integer(y) & !is_integer(y * 0.5), -size, size);
    let undefined = is_nan(x) | is_nan(y) | is_negative(x) & is_finite(x) & !is_integer(y);
    let is_one = is_zero(y) | x.bits().eq(x.like(1.0).bits());
    choose(is_one, x.like(1.0), choose(undefined, x.like(f64::NAN), signed))
}

pub fn erf(x: Var) -> Var {
    native_or(Function::Erf, x, || {
        copysign(if x.dtype == DType::F64 { erf_double(abs(x)) } else { erf_single(abs(x)) }, x)
    })
}

fn erf_single(x: Var) -> Var {
    let fit = |x, fit: &[f32]| polynomial(x, fit.iter().rev().map(|&term| f64::from(term)));
    let x = x.min(4.0);
    choose(x.lt(1.0), fma(fit(x * x, &ERF_NEAR), x, x), x.like(1.0) - exp(fit(x, &ERF_FAR)))
}

/// Near 0, the series `x (1 + 2 x^2 / 3 (1 + 2 x^2 / 5 (..)))`. Further out, the complement's
/// continued fraction `1 / (x + (1/2) / (x + (2/2) / (x + ..)))`. Both lack a factor `exp(-x^2)`.
fn erf_double(x: Var) -> Var {
    const TERMS: i32 = 60;
    let x = x.min(6.0);
    let square = settle(x * x);
    let (series, fraction) = (Local::new(x.like(1.0)), Local::new(x.max(1.0)));
    repeat(TERMS.of(DType::U32), |done| {
        let k = (done.like(TERMS) - done).to(x.dtype);
        series.set(fma(series.get(), square / (k + 0.5), 1.0));
        fraction.set(x + k * 0.5 / fraction.get());
    });
    let factor = exp(-square) * FRAC_2_SQRT_PI;
    choose(x.lt(2.0), factor * series.get() * x, x.like(1.0) - factor * 0.5 / fraction.get())
}
