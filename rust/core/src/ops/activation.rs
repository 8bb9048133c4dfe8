//! Smooth activations.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Expr;
use super::formula::formulas;

/// `sqrt(2 / pi)`.
const ROOT: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
const CUBIC: f64 = 0.044715;

/// The standard normal distribution function.
fn normal_cdf(x: &Expr) -> Expr {
    ((x * FRAC_1_SQRT_2).erf() + 1.0) * 0.5
}

/// Its usual approximation, `(1 + tanh(u)) / 2`, which is `sigmoid(2 u)`.
fn approximate_normal_cdf(x: &Expr) -> Expr {
    ((x * x * (2.0 * ROOT * CUBIC) + 2.0 * ROOT) * x).map(super::sigmoid)
}

formulas! {
    gelu(x) { &x * normal_cdf(&x) } derivative(_) { normal_cdf(&x) + &x * (&x * &x * -0.5).exp() * (ROOT / 2.0) }

    gelu_tanh(x) { &x * approximate_normal_cdf(&x) } derivative(_) {
        let p = approximate_normal_cdf(&x);
        &x * &p * (1.0 - &p) * (&x * &x * (6.0 * ROOT * CUBIC) + 2.0 * ROOT) + p
    }

    silu(x) { &x * x.map(super::sigmoid) } derivative(_) {
        let p = x.map(super::sigmoid);
        (&x * (1.0 - &p) + 1.0) * p
    }
}
