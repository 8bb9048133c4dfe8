//! The elementary functions that are not primitives.

use std::f64::consts::{FRAC_PI_2, FRAC_PI_4, LN_2, LOG2_E, LOG10_E, PI, SQRT_2};

use burnish_ir::Result;

use super::formula::{Formula, formulas};
use super::{Expr, Term};
use crate::Value;

/// Beyond this, `x * x + 1` is `x * x`.
const LARGE: f64 = (1u64 << 28) as f64;

/// `exp(size) / 2`, which overflows only if that does.
fn half_exp(size: &Expr) -> Expr {
    let root = (size * 0.5).exp();
    &root * 0.5 * &root
}

/// The angle of a point whose coordinates are not negative.
fn acute_angle(y: &Expr, x: &Expr) -> Expr {
    let (low, high) = (y.min(x), y.max(x));
    // The quotient is NaN for two zeros or two infinities, and a GPU may take subnormals for zero.
    let (quotient, limit) = (&low / &high, (low.eq(&high) & high.gt(0.0)).select(1.0, y.like(0.0)));
    let ratio = (quotient.isnan() & low.le(&high)).select(limit, quotient);
    // Turning by an eighth of the circle brings it within tan(pi / 8), where the series is quick.
    let turned = ratio.gt(SQRT_2 - 1.0);
    let t = turned.select((&ratio - 1.0) / (&ratio + 1.0), &ratio);
    let (square, terms) = (&t * &t, t.by_precision(9, 20));
    let series =
        square.polynomial((1..terms).rev().map(|k| (-1f64).powi(k) / f64::from(2 * k + 1)));
    let small = &t + &t * &square * series;
    let angle = turned.select(&small + FRAC_PI_4, small);
    y.gt(x).select(FRAC_PI_2 - &angle, angle)
}

/// `sqrt(1 - x^2)`.
fn cosine_for(x: &Expr) -> Expr {
    ((1.0 - x) * (1.0 + x)).sqrt()
}

/// A logarithm that is exact at whole powers, which the product alone may miss by a rounding.
fn logarithm(x: &Expr, factor: f64) -> Expr {
    let near = x.log() * factor;
    let whole = near.round();
    let rounding = whole.abs() * x.by_precision(f32::EPSILON.into(), f64::EPSILON);
    (&near - &whole).abs().le(rounding).select(whole, near)
}

formulas! {
    tan(x) { x.sin() / x.cos() } derivative(y) { 1.0 + &y * &y }, complex tan

    sinh(x) {
        let (size, grown) = (x.abs(), x.abs().expm1());
        x.odd(size.gt(20.0).select(half_exp(&size), (&grown / (&grown + 1.0) + &grown) * 0.5))
    } derivative(_) { x.cosh() }, complex sinh

    cosh(x) {
        let (size, grown) = (x.abs(), x.abs().exp());
        size.gt(20.0).select(half_exp(&size), (1.0 / &grown + &grown) * 0.5)
    } derivative(_) { x.sinh() }, complex cosh

    asin(x) { x.odd(acute_angle(&x.abs(), &cosine_for(&x))) } derivative(_) { 1.0 / cosine_for(&x) }, complex asin

    acos(x) {
        let angle = acute_angle(&cosine_for(&x), &x.abs());
        x.lt(0.0).select(PI - &angle, angle)
    } derivative(_) { -1.0 / cosine_for(&x) }, complex acos

    atan(x) { x.odd(acute_angle(&x.abs(), &x.like(1.0))) } derivative(_) { 1.0 / (1.0 + &x * &x) }, complex atan

    asinh(x) {
        let (size, square) = (x.abs(), &x * &x);
        let near = (&square / (1.0 + (1.0 + &square).sqrt()) + &size).log1p();
        x.odd(size.gt(LARGE).select(size.log() + LN_2, near))
    } derivative(_) { 1.0 / x.hypot(1.0) }, complex asinh

    acosh(x) {
        let excess = &x - 1.0;
        let near = (excess.sqrt() * (&x + 1.0).sqrt() + &excess).log1p();
        x.gt(LARGE).select(x.log() + LN_2, near)
    } derivative(_) { 1.0 / ((&x - 1.0).sqrt() * (&x + 1.0).sqrt()) }, complex acosh

    atanh(x) {
        x.odd((2.0 * x.abs() / (1.0 - x.abs())).log1p() * 0.5)
    } derivative(_) { 1.0 / ((1.0 - &x) * (1.0 + &x)) }, complex atanh

    log2(x) { logarithm(&x, LOG2_E) } derivative(_) { LOG2_E / x }, complex log2

    log10(x) { logarithm(&x, LOG10_E) } derivative(_) { LOG10_E / x }, complex log10

    cbrt(x) {
        let (size, guess) = (x.abs(), (x.abs().log() / 3.0).exp());
        // One step of Newton's method mends the error that `exp` has magnified.
        let other = &size / (&guess * &guess);
        // That is 0 only where a GPU takes a subnormal for zero.
        let root = other.eq(0.0).select(0.0, &guess - (&guess - &other) / 3.0);
        x.odd(size.isinf().select(&size, root))
    } derivative(y) { 1.0 / (3.0 * &y * &y) }
}

/// The angle of the point `(x, y)`.
pub fn atan2(y: Term, x: Term) -> Result<Value> {
    let formula = Formula {
        name: "atan2",
        value: |[y, x]| {
            let acute = acute_angle(&y.abs(), &x.abs());
            let angle = x.signbit().select(PI - &acute, acute);
            y.signbit().select(-&angle, angle)
        },
        derivatives: |[y, x], _| {
            // As for `hypot`, the derivative at the origin is 0.
            let radius = x.hypot(&y);
            let radius = radius.eq(0.0).select(1.0, &radius);
            [&x / &radius / &radius, -&y / &radius / &radius]
        },
    };
    formula.of([y, x])
}

pub fn hypot(a: Term, b: Term) -> Result<Value> {
    let formula = Formula {
        name: "hypot",
        value: |[a, b]| {
            // A power of two keeps the squares in range, and rounds nothing.
            let [limit, down, up] =
                a.by_precision([50, -70, 100], [450, -600, 600]).map(|n| 2f64.powi(n));
            let size = a.abs().max(b.abs());
            let scale =
                size.gt(limit).select(down, size.lt(1.0 / limit).select(up, size.like(1.0)));
            let (x, y) = (&a * &scale, &b * &scale);
            (a.isinf() | b.isinf()).select(f64::INFINITY, (&x * &x + &y * &y).sqrt() / scale)
        },
        // As for `abs`, the derivative at the origin is 0.
        derivatives: |[a, b], y| [a, b].map(|x| x / y.eq(0.0).select(1.0, &y)),
    };
    formula.of([a, b])
}

/// `log(exp(a) + exp(b))`.
pub fn logaddexp(a: Term, b: Term) -> Result<Value> {
    /// `a - b`, and 0 for two equal infinities.
    fn gap(a: &Expr, b: &Expr) -> Expr {
        (a.eq(b) & a.isinf()).select(0.0, a - b)
    }
    let formula = Formula {
        name: "logaddexp",
        value: |[a, b]| {
            let (high, gap) = (a.max(&b), gap(&a, &b).abs());
            // Two tiny terms are magnified, since a GPU may take a subnormal one for zero.
            let is_tiny = gap.gt(80.0) & high.abs().lt(1e-25);
            let [shift, up] = [(32.0, 0.0), (32f64.exp(), 1.0)]
                .map(|(tiny, usual)| is_tiny.select(tiny, high.like(usual)));
            (&high * &up + (shift - gap).exp().log1p()) / up
        },
        derivatives: |[a, b], _| [gap(&a, &b), gap(&b, &a)].map(|gap| gap.map(super::sigmoid)),
    };
    formula.of([a, b])
}
