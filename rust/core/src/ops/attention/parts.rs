//! The attention primitive, its composed definition and its derivatives.

use burnish_ir::{
    Attention, AttentionPart as Part, Axes, DType, Dims, FastPath, Prim, ReduceOp, Result,
};

use crate::dispatch::{apply, fused_many};
use crate::ops::matmul::product;
use crate::ops::reduce::peak;
use crate::ops::{Derivative, Expr, matrix_transpose, positions};
use crate::{Value, autodiff, device};

const GRADIENTS: [Part; 3] = [Part::QueryGrad, Part::KeyGrad, Part::ValueGrad];

/// `x` with its heads and rows dealt out to `heads` heads.
fn regrouped(x: &Value, heads: usize) -> Result<Value> {
    let mut shape = Dims::from_slice(x.shape());
    let [.., own, rows, _] = &mut shape[..] else { unreachable!("it has heads") };
    (*own, *rows) = (heads, (*own * *rows).checked_div(heads).unwrap_or(*rows));
    x.reshape(&shape)
}

/// What the primitive computes, by way of the whole matrix of scores. `inputs` are those of
/// [`Part::Output`], and `keep` is a factor for the probabilities.
pub(super) fn composed(how: Attention, inputs: &[Value], keep: Option<&Value>) -> Result<Value> {
    let [query, key, value, limits, mask @ ..] = inputs else { unreachable!("there are four") };
    let last = query.rank() - 1;
    let (heads, shared) = (query.shape()[last - 2], key.shape()[last - 2]);
    let grouped = |a: &Value, b: &Value| {
        regrouped(&product(&regrouped(a, shared)?, b, how.precision)?, heads)
    };
    // A probability of 0 would not cancel a NaN in a key that no query sees.
    let longest = regrouped(limits, shared)?.reduce(ReduceOp::Max, Axes::from_iter([last - 1]))?;
    let is_seen = positions(key, last - 1)?.lt(&longest)?;
    let (key, value) = (is_seen.select(key, 0.0)?, is_seen.select(value, 0.0)?);

    let products = grouped(query, &matrix_transpose(&key)?)?;
    let mut scores = Expr::from(&products) * how.scale();
    match mask {
        [mask] if mask.dtype == DType::Bool => {
            scores = Expr::from(mask).select(scores, f64::NEG_INFINITY)
        }
        [mask] => scores = scores + mask,
        _ => {}
    }
    scores = Expr::from(positions(&products, last)).lt(limits).select(scores, f64::NEG_INFINITY);

    let axes = Axes::from_iter([last]);
    let highest = scores.map(|scores| peak(scores, axes));
    let odds = (scores - highest.eq(f64::NEG_INFINITY).select(0.0, &highest)).exp();
    let total = odds.map(|odds| odds.total(axes));
    let probabilities = odds * (1.0 / total.eq(0.0).select(1.0, &total));
    grouped(
        &keep.iter().fold(probabilities, |probabilities, &keep| probabilities * keep).value()?,
        &value,
    )
}

/// The primitive or, on a device whose kernel for it does not work, what it computes.
pub(crate) fn part(part: Part, how: Attention, inputs: &[Value]) -> Result<Value> {
    let like = GRADIENTS.iter().position(|&gradient| gradient == part).unwrap_or(0);
    let (mut shape, last) = (Dims::from_slice(inputs[like].shape()), inputs[0].rank() - 1);
    match part {
        Part::Output => shape[last] = inputs[2].shape()[last],
        Part::Statistics => shape[last] = 2,
        _ => {}
    }
    let (dtype, device) = (inputs[0].dtype, inputs[0].device);
    match part {
        _ if device::trusts(device, FastPath::Attention)? => {
            apply(Prim::Attention(part, how), &inputs.iter().collect::<Vec<_>>(), &shape, dtype)
        }
        Part::Output => composed(how, inputs, None),
        // Only the kernels of the gradients read them.
        Part::Statistics => Ok(Value::zeros(&shape, dtype, device)),
        _ => Ok(composed_gradient(like, how, inputs)?.swap_remove(0)),
    }
}

/// The gradient by the input `by`, alone in a list. `inputs` are those of that part.
fn composed_gradient(by: usize, how: Attention, inputs: &[Value]) -> Result<Vec<Value>> {
    let (given, forward) = (&inputs[4], [&inputs[..4], &inputs[7..]].concat());
    let chosen: Vec<bool> = (0..forward.len()).map(|at| at == by).collect();
    let output = |inputs: &[Value]| Ok(vec![composed(how, inputs, None)?]);
    autodiff::pull(&forward, &chosen, &[Some(given.clone())], output)
}

/// Only the first derivative by the query, the key and the value has a kernel. The others go
/// through [`composed`], which needs neither the statistics nor the deltas.
pub(in crate::ops) fn derivative(
    of: Part,
    how: Attention,
    d: &Derivative,
    wanted: &[bool],
) -> Result<Vec<Option<Value>>> {
    let cotangent = [Some(d.cotangent.clone())];
    let found = match GRADIENTS.iter().position(|&gradient| gradient == of) {
        Some(by) => {
            autodiff::pull(d.inputs, wanted, &cotangent, |x| composed_gradient(by, how, x))?
        }
        None if wanted.get(4) == Some(&true) => {
            autodiff::pull(d.inputs, wanted, &cotangent, |x| Ok(vec![composed(how, x, None)?]))?
        }
        None => gradients(how, d, wanted)?,
    };
    Ok(autodiff::in_places(wanted, found))
}

fn gradients(how: Attention, d: &Derivative, wanted: &[bool]) -> Result<Vec<Value>> {
    let settings = [how.scale_bits, how.precision as u64];
    let settings = [&settings[..], &[0, 1, 2].map(|at| wanted[at].into())].concat();
    let inputs: Vec<&Value> = [d.cotangent, d.output].into_iter().chain(d.inputs).collect();
    fused_many("attention_gradients", &settings, &inputs, |v| {
        let [cotangent, output, forward @ ..] = v else { unreachable!("they were given") };
        let constants: Vec<Value> = forward.iter().map(Value::stop_gradient).collect();
        let deltas = cotangent.stop_gradient().mul(&output.stop_gradient())?;
        let deltas = deltas.total(Axes::from_iter([output.rank() - 1]))?;
        let extra = [cotangent.clone(), part(Part::Statistics, how, &constants)?, deltas];
        let inputs = [&forward[..4], &extra, &forward[4..]].concat();
        let parts = GRADIENTS.into_iter().zip(wanted).filter(|(_, wanted)| **wanted);
        parts.map(|(gradient, _)| part(gradient, how, &inputs)).collect()
    })
}
