//! Float arithmetic that gives IEEE's answers on every device.
//!
//! Vulkan and Metal may assume that there are no infinities, NaNs or signed zeros, may reorder
//! arithmetic, and have rough elementary functions or, for float64, none. So special values are
//! told by their bits, [`settle`] stops the reordering, and the functions are our own.

mod exponential;
mod half_precision;
mod remainder;
mod trigonometric;

use burnish_ir::DType;

pub use self::exponential::{erf, exp, expm1, log, log1p, pow, sigmoid, tanh};
pub use self::half_precision::{from_half, operand_from_half, to_half, to_halves};
pub use self::remainder::divmod;
pub use self::trigonometric::{cos, sin};
use crate::code::{Function, Var, capabilities, fma, hide, select};

/// The stored bits of the significand, and the exponent's bias.
fn format(x: Var) -> (i32, i32) {
    pick(x, (23, 127), (52, 1023))
}

/// One setting for float32 and another for float64.
fn pick<T>(x: Var, single: T, double: T) -> T {
    if x.dtype == DType::F64 { double } else { single }
}

fn sign_bit(x: Var) -> u64 {
    1 << (8 * x.dtype.size() - 1)
}

/// The bits of `|x|`, which are ordered as the values are, with NaN last.
fn magnitude(x: Var) -> Var {
    x.bits() & (sign_bit(x) - 1)
}

fn infinity_bits(x: Var) -> u64 {
    sign_bit(x) - (1 << format(x).0)
}

pub fn is_nan(x: Var) -> Var {
    magnitude(x).gt(infinity_bits(x))
}

fn is_finite(x: Var) -> Var {
    magnitude(x).lt(infinity_bits(x))
}

pub fn is_zero(x: Var) -> Var {
    magnitude(x).eq(0)
}

fn has_sign(x: Var) -> Var {
    x.signed().lt(0)
}

/// `x < 0`.
pub fn is_negative(x: Var) -> Var {
    (x.bits() - (sign_bit(x) + 1)).lt(infinity_bits(x))
}

pub fn abs(x: Var) -> Var {
    magnitude(x).bitcast(x.dtype)
}

pub fn copysign(x: Var, sign: Var) -> Var {
    (magnitude(x) | sign.bits() & sign_bit(x)).bitcast(x.dtype)
}

/// Chooses between bits, since a choice between floats may be taken for a minimum or a maximum.
pub fn choose(condition: Var, a: Var, b: Var) -> Var {
    select(condition, a.bits(), b.bits()).bitcast(a.dtype)
}

/// `y`, unless `x` is NaN.
pub fn keep_nan(x: Var, y: Var) -> Var {
    choose(is_nan(x), x, y)
}

/// `x` as it was rounded, whatever is done with it next.
pub fn settle(x: Var) -> Var {
    if capabilities().exact_floats { x } else { hide(x) }
}

/// `comparison` of `a` and `b`, which is false if either is NaN. It is made between integers where
/// the device may take a subnormal for zero.
pub fn ordered(comparison: fn(Var, Var) -> Var, a: Var, b: Var) -> Var {
    if capabilities().exact_floats {
        // CubeCL takes `a == a` for true.
        return comparison(a, hide(b));
    }
    let rank = |x: Var| select(has_sign(x), -magnitude(x), magnitude(x)).signed();
    comparison(rank(a), rank(b)) & !(is_nan(a) | is_nan(b))
}

pub fn sqrt(x: Var) -> Var {
    let root = x.apply(Function::Sqrt);
    if capabilities().exact_floats {
        return root;
    }
    choose(is_negative(x), x.like(f64::NAN), choose(is_finite(x) & !is_zero(x), root, x))
}

/// `Floor` or `Ceil`.
pub fn integral(function: Function, x: Var) -> Var {
    choose(is_finite(x), copysign(x.apply(function), x), x)
}

/// Lavapipe's own leaves a float64 above 2^24 as it is, on a CPU without AVX-512.
pub fn trunc(x: Var) -> Var {
    copysign(integral(Function::Floor, abs(x)), x)
}

/// Halves go to the even neighbour.
pub fn round(x: Var) -> Var {
    // From here on every float is an integer, so the addition does the rounding.
    let (size, limit) = (abs(x), x.like(2f64.powi(format(x).0)));
    choose(magnitude(x).lt(limit.bits()), copysign(hide(size + limit) - limit, x), x)
}

/// The polynomial with these coefficients, lowest power first.
fn polynomial(x: Var, coefficients: impl DoubleEndedIterator<Item = f64>) -> Var {
    let terms = coefficients.rev().map(|coefficient| x.like(coefficient));
    terms.reduce(|sum, coefficient| fma(sum, x, coefficient)).expect("there is a coefficient")
}

fn inverse_factorial(n: i32) -> f64 {
    1.0 / (1..=n).map(f64::from).product::<f64>()
}

/// `2^n` of the type of `like`, for a normal result. `n` is a signed integer of that size.
fn power_of_two(n: Var, like: Var) -> Var {
    let (digits, bias) = format(like);
    ((n + bias) << digits).bitcast(like.dtype)
}

/// `x * 2^n`. Two factors reach the subnormals and infinity, which one cannot.
fn scale(x: Var, n: Var) -> Var {
    let half = n >> 1;
    settle(settle(x) * power_of_two(half, x)) * power_of_two(n - half, x)
}

/// `(m, e)` with `|x| = m * 2^e`: a uint64 and an int32.
fn integer_parts(x: Var) -> (Var, Var) {
    let ((digits, bias), bits) = (format(x), magnitude(x));
    // Subnormals have the exponent of the least normal numbers.
    let exponent = (bits >> digits).max(1);
    let significand = bits - ((exponent - 1) << digits);
    (significand.to(DType::U64), exponent.to(DType::I32) - (bias + digits))
}
