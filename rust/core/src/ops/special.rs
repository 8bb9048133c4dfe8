//! The complement and the inverse of the error function.

use std::f64::consts::{FRAC_2_SQRT_PI, PI};

use super::Expr;
use super::formula::formulas;

/// Chebyshev fits of `(1 + 2x) exp(x^2) erfc(x) - 1` in `(x - 3) / (x + 3)`, highest power first,
/// from `x = 0.5` to where `erfc` underflows.
#[rustfmt::skip]
const TAIL_SINGLE: &[f64] = &[
    -5.529059357318872e-4, 1.814459507884382e-3, 2.4041522710577575e-3, -2.3750849452830274e-2,
    6.833574982627616e-2, -0.11927606551835324, 0.12964275726840632, -4.7562172378605966e-2,
    -0.13562104913397277, 0.2530080571030857,
];
#[rustfmt::skip]
const TAIL_DOUBLE: &[f64] = &[
    9.188186559785616e-9, 7.096737973270051e-8, -8.57441390818395e-8, -5.834090478140438e-7,
    3.04791548139816e-7, 3.4518449843583143e-6, -7.023509039180702e-7, -2.009261188758094e-5,
    4.939229801405623e-6, 1.2509737050957654e-4, -1.0515752027672682e-4, -7.798319554266182e-4,
    1.8886900466138896e-3, 2.5293917847977613e-3, -2.3770514893807177e-2, 6.830802734573008e-2,
    -0.11927366341631657, 0.12964515870271406, -4.7562294353434856e-2, -0.13562110612458078,
    0.2530080582697296,
];

/// `erfc(x)` for `x` from 0.5 on.
fn tail(x: &Expr) -> Expr {
    let x = x.min(x.by_precision(10.5, 27.5));
    let excess = ((&x - 3.0) / (&x + 3.0))
        .polynomial(x.by_precision(TAIL_SINGLE, TAIL_DOUBLE).iter().copied());
    // `exp` would magnify the rounding of x^2, so that is split into an exact part and a small one.
    let coarse = (&x * 128.0).trunc() / 128.0;
    let small = ((&coarse - &x) * (&coarse + &x)).expm1();
    let scaled = 1.0 + (&excess * &small + &small + &excess);
    scaled / (2.0 * &x + 1.0) * (-&coarse * &coarse).exp()
}

formulas! {
    erfc(x) {
        let far = tail(&x.abs());
        x.abs().lt(0.5).select(1.0 - x.erf(), x.lt(0.0).select(2.0 - &far, far))
    } derivative(_) { (-&x * &x).exp() * -FRAC_2_SQRT_PI }

    erfinv(x) {
        // Winitzki's closed form is within 0.2%, and each step of Halley's method triples the digits.
        let size = x.abs();
        let log = ((1.0 - &size) * (1.0 + &size)).log();
        let centre = &log * 0.5 + 2.0 / (PI * 0.147);
        let far = ((&centre * &centre - &log / 0.147).sqrt() - &centre).sqrt();
        let mut root = size.lt(0.1).select(&size / FRAC_2_SQRT_PI, far);
        for _ in 0..x.by_precision(2, 3) {
            let miss = size.lt(0.6).select(root.erf() - &size, (1.0 - &size) - tail(&root));
            let step = miss * (&root * &root).exp() / FRAC_2_SQRT_PI;
            root = &root - &step / (1.0 + &root * &step);
        }
        x.odd(size.eq(1.0).select(f64::INFINITY, root))
    } derivative(y) { (&y * &y).exp() / FRAC_2_SQRT_PI }
}
