//! Floored division of floats.

use super::*;
use crate::code::{Local, repeat};

/// C's `fmod`, which is exact: long division of the significands, many bits at a time.
fn fmod(a: Var, b: Var) -> Var {
    let ((dividend, top), (divisor, bottom)) = (integer_parts(a), integer_parts(b));
    let (divisor, places) = (divisor.max(1), (top - bottom).max(0).bits());
    let at_once = 63 - format(a).0;
    let rest = Local::new(dividend % divisor);
    repeat((places + (at_once - 1)) / at_once, |done| {
        let shift = (places - done * at_once).min(at_once).to(DType::U64);
        rest.set((rest.get() << shift) % divisor);
    });
    let size = scale(rest.get().to(a.dtype), bottom.to(pick(a, DType::I32, DType::I64)));
    let result = choose(magnitude(a).lt(magnitude(b)), a, copysign(size, a));
    choose(is_finite(a) & !is_zero(b) & !is_nan(b), result, a.like(f64::NAN))
}

/// Python's `divmod`, which is also NumPy's.
pub fn divmod(a: Var, b: Var) -> (Var, Var) {
    // The product flushes a subnormal if the device does, so that its bits and the sums agree.
    let rest = settle(fmod(a, b) * settle(a.like(1.0)));
    let wraps = !is_zero(rest) & (has_sign(rest) ^ has_sign(b));
    let quotient = settle(settle(settle(a - rest) / b) - wraps.to(a.dtype));
    // The division is exact but for rounding, so the nearest integer is the answer.
    let floor = integral(Function::Floor, quotient);
    let nearest = choose(is_finite(floor) & (quotient - floor).gt(0.5), floor + 1.0, floor);
    let ratio = a / settle(b);
    (
        choose(is_zero(b), ratio, keep_nan(rest, copysign(nearest, ratio))),
        copysign(choose(wraps, rest + b, rest), b),
    )
}
