//! What layer, group and RMS norm share.

use burnish_ir::{Axes, Result};

use super::Expr;
use super::promote::layer_dtype;
use super::shape::axes_of;
use crate::dispatch::fused;
use crate::{Value, precision};

/// `x / sqrt(mean(x^2) + eps) * weight + bias` over `axes`. With `centre`, the mean of `x` is
/// taken off first.
pub fn normalize(
    x: &Value,
    axes: &[i64],
    weight: Option<&Value>,
    bias: Option<&Value>,
    eps: f64,
    centre: bool,
) -> Result<Value> {
    let axes: Axes = axes_of(Some(axes), x.rank())?.into_iter().collect();
    let is_mixed = precision::current().autocast.is_some() && x.dtype != x.dtype.widened();
    let dtype =
        precision::sensitive(layer_dtype(x, &if is_mixed { [None; 2] } else { [weight, bias] })?);
    let inputs: Vec<_> = [x].into_iter().chain(weight).chain(bias).collect();
    let settings =
        [axes.bits(), eps.to_bits(), centre.into(), weight.is_some().into(), dtype as u64];
    fused("normalize", &settings, &inputs, |v| {
        let mean = |y: &Expr| y.map(|y| y.total(axes)) / axes.count(x.shape()) as f64;
        let mut y = Expr::from(v[0].widen());
        if centre {
            y = &y - mean(&y);
        }
        y = &y * (mean(&(&y * &y)) + eps).map(super::rsqrt);
        for (at, term) in v.iter().enumerate().skip(1) {
            let term = term.widen()?.broadcast_to(x.shape())?;
            y = if at == 1 && weight.is_some() { y * &term } else { y + &term };
        }
        y.value()?.cast(dtype)
    })
}
