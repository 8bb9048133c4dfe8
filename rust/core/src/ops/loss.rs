//! Losses. Each is worked out in at least float32, and never broadcasts its target.

use std::str::FromStr;

use burnish_ir::{Axes, Error, Function, IndexRule, Quantity, Result, Tuple, bail};

use super::gather::{as_indices, gather, take_axis};
use super::promote::layer_dtype;
use super::reduce::peak;
use super::{Term, unary};
use crate::composite::{composite, label};
use crate::{Value, precision};

/// What becomes of the elements' losses.
#[derive(Clone, Copy, PartialEq)]
pub enum Reduction {
    Mean,
    Sum,
    None,
}

impl FromStr for Reduction {
    type Err = Error;

    fn from_str(name: &str) -> Result<Reduction> {
        Ok(match name {
            "mean" => Reduction::Mean,
            "sum" => Reduction::Sum,
            "none" => Reduction::None,
            _ => {
                bail!(
                    Argument,
                    "expected reduction to be \"mean\", \"sum\" or \"none\", got {name:?}";
                    reduction = name.to_owned()
                )
            }
        })
    }
}

fn grand_total(x: &Value) -> Result<Value> {
    x.total(x.all_axes())?.reshape(&[])
}

impl Reduction {
    fn name(self) -> &'static str {
        ["mean", "sum", "none"][self as usize]
    }

    /// A mean divides by the sum of `weights`, or else by the number of losses.
    fn apply(self, losses: &Value, weights: Option<&Value>) -> Result<Value> {
        match (self, weights) {
            (Reduction::None, _) => Ok(losses.clone()),
            (Reduction::Sum, _) => grand_total(losses),
            (Reduction::Mean, Some(weights)) => grand_total(losses)?.div(&grand_total(weights)?),
            (Reduction::Mean, None) => grand_total(losses)?.div(losses.size()),
        }
    }
}

pub fn mse_loss(input: &Value, target: &Value, reduction: Reduction) -> Result<Value> {
    if input.sizes() != target.sizes() {
        bail!(
            Shape,
            "the input has shape {} but the target has {}; a loss never broadcasts, so reshape \
             one",
            Tuple(input.sizes()), Tuple(target.sizes());
            input = input.sizes(), target = target.sizes()
        );
    }
    let dtype = precision::sensitive(input.dtype.promote(target.dtype).or_float());
    if dtype.is_complex() {
        bail!(DType, "expected real tensors, got {dtype}"; got = dtype);
    }
    composite(label!("mse_loss", reduction = reduction.name(), dtype), &[input, target], |v| {
        let difference = v[0].cast(dtype.widened())?.sub(&v[1].cast(dtype.widened())?)?;
        reduction.apply(&unary::square(&difference)?, None)?.cast(dtype)
    })
}

#[derive(Clone, Copy)]
pub struct CrossEntropyOptions {
    pub ignore_index: i64,
    pub reduction: Reduction,
    pub label_smoothing: f64,
}

/// PyTorch's cross-entropy. The classes are on axis 1, or on axis 0 of a vector. `target` holds
/// class indices, or probabilities in the shape of `logits`.
pub fn cross_entropy(
    logits: &Value,
    target: &Value,
    weight: Option<&Value>,
    options: CrossEntropyOptions,
) -> Result<Value> {
    let CrossEntropyOptions { ignore_index, reduction, label_smoothing: smoothing } = options;
    let dtype = precision::sensitive(layer_dtype(logits, &[])?);
    if !(0.0..=1.0).contains(&smoothing) {
        bail!(Argument, "expected label_smoothing from 0 to 1, got {smoothing}");
    }
    if logits.rank() == 0 {
        bail!(
            Shape,
            "expected logits of (classes,) or (batch, classes, ..), got a scalar";
            input = logits.sizes()
        );
    }
    let axis = (logits.rank() - 1).min(1);
    let (axes, classes): (Axes, _) = ([axis].into_iter().collect(), logits.sizes()[axis]);
    let examples = axes.remove(logits.sizes());
    if target.dtype.is_float() && target.sizes() == &examples[..] {
        bail!(
            DType,
            "expected integer class indices, got {}; convert them with astype(bn.int64)",
            target.dtype;
            got = target.dtype
        );
    }
    if target.sizes() != if target.dtype.is_float() { logits.sizes() } else { &examples } {
        let remedy = match logits.rank() > 2
            && *target.sizes() == logits.sizes()[..logits.rank() - 1]
        {
            true => {
                "; the classes lie on axis 1, so pass bn.moveaxis(logits, -1, 1), or flatten both"
            }
            false => "",
        };
        bail!(
            Shape,
            "for logits of {}, expected integer targets of {} or float probabilities of {0}, got \
             {target}{remedy}",
            Tuple(logits.sizes()), Tuple(&examples);
            input = logits.sizes(), target = target.sizes()
        );
    }
    if let Some(weight) = weight.filter(|weight| weight.sizes() != [classes]) {
        bail!(
            Shape,
            "expected a weight for each of {classes} classes, got shape {}",
            Tuple(weight.sizes());
            weight = weight.sizes()
        );
    }

    let inputs: Vec<_> = [logits, target].into_iter().chain(weight).collect();
    composite(
        label!("cross_entropy", ignore_index, reduction = reduction.name(), smoothing, dtype),
        &inputs,
        |v| {
            let (x, target) = (v[0].widen()?, &v[1]);
            let weight = v.get(2).map(|weight| weight.cast(x.dtype)).transpose()?;
            let share = (smoothing > 0.0)
                .then(|| Quantity::from(smoothing).apply(Function::Div, classes.into()));
            let uniform = share.flatten().map_or(Term::from(0.0), Term::from);
            let (target, counted) = if target.dtype.is_float() {
                let shares = target.cast(x.dtype)?.mul(1.0 - smoothing)?.add(uniform)?;
                let counted = unary::abs(&shares.stop_gradient())?.total(axes)?.ne(0.0)?;
                (shares, counted)
            } else {
                let target = as_indices(target)?.unsqueeze(axis)?;
                let counted = target.ne(i128::from(ignore_index))?;
                (counted.select(&target, 0)?, counted)
            };
            // A row that does not count may be all minus infinity, and must not give NaN.
            let peak = peak(&x, axes)?;
            let peak = peak.eq(f64::NEG_INFINITY)?.select(0.0, &peak)?;
            let shifted = x.sub(&peak)?;
            let total = unary::exp(&shifted)?.total(axes)?;
            let log_total = unary::log(&counted.or(&total.ne(0.0)?)?.select(&total, 1.0)?)?;
            // -sum(shares * weight * log_softmax(x)), without the classes that are `absent`.
            let expected = |shares: Term, absent: &Value| {
                let is_void = absent.and(&x.eq(f64::NEG_INFINITY)?)?;
                let terms = is_void.select(0.0, &log_total.sub(&shifted)?)?.mul(shares)?;
                weight
                    .iter()
                    .try_fold(terms, |terms, w| terms.mul(&w.along(x.rank(), axis)?))?
                    .total(axes)
            };
            if target.dtype.is_float() {
                let losses = expected((&target).into(), &target.eq(0.0)?)?;
                return reduction.apply(&losses.reshape(&examples)?, None)?.cast(dtype);
            }

            let rule = IndexRule::new("cross_entropy", false);
            let weights = match &weight {
                Some(weight) => take_axis(weight, &target, 0, rule)?,
                None => super::full_like(&log_total, 1.0),
            };
            let picked = counted.select(&gather(&x, &target, axis, rule)?.sub(&peak)?, 0.0)?;
            let mut losses = log_total.sub(&picked)?.mul(&weights)?;
            if smoothing > 0.0 {
                let smoothed = expected(uniform, &counted.eq(0)?)?;
                losses = losses.mul(1.0 - smoothing)?.add(&smoothed)?;
            }
            let (losses, weights) = (counted.select(&losses, 0.0)?, counted.select(&weights, 0.0)?);
            reduction.apply(&losses.reshape(&examples)?, Some(&weights))?.cast(dtype)
        },
    )
}
