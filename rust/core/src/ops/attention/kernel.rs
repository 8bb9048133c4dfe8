//! Attention's two primitives, what they compute in other operations, and their derivatives.

use burnish_ir::{
    Attention, AttentionGrad, Axes, DType, FastPath, KernelOp, Limit, ReduceOp, Result, Size,
    Sizes, bail,
};

use crate::batch::Operands;
use crate::composite::{composite_of_several, label};
use crate::dispatch::apply_several;
use crate::ops::matmul::product;
use crate::ops::reduce::peak;
use crate::ops::{Derivative, Expr, Rules, matrix_transpose, positions, zeros_like};
use crate::{Value, autodiff, device};

/// `x` with its heads and rows dealt out to `heads` heads.
fn regrouped(x: &Value, heads: Size) -> Result<Value> {
    let mut shape = Sizes::from_slice(x.sizes());
    let [.., own, rows, _] = &mut shape[..] else { unreachable!("it has heads") };
    (*own, *rows) = (heads, if heads == 0 { *rows } else { *own * *rows / heads });
    x.reshape(&shape)
}

/// [`Attention::draw`] for each query's seed and each key.
fn draws(seeds: &Value, keys: &Value) -> Result<Value> {
    let steps = Expr::from(keys.cast(DType::U32)) * i128::from(Attention::KEY_STEP);
    let mix = |word: Expr, (shift, factor): (u32, u32)| {
        (&word ^ &word >> i128::from(shift)) * i128::from(factor)
    };
    Attention::MIXING
        .into_iter()
        .fold(steps + seeds.cast(DType::U32), mix)
        .value()?
        .cast(DType::I64)
}

/// The output of the primitive, by way of the whole matrix of scores.
pub(super) fn composed(how: Attention, inputs: &[Value]) -> Result<Value> {
    let [query, key, value, limits, mask @ ..] = inputs else { unreachable!("there are four") };
    let last = query.rank() - 1;
    let column = |at: Limit| {
        let is_given = limits.sizes()[last] > at as usize;
        is_given.then(|| limits.narrow(last, at as usize, 1)).transpose()
    };
    let ends = &column(Limit::End)?.expect("there is one");
    let (heads, shared) = (query.sizes()[last - 2], key.sizes()[last - 2]);
    let grouped = |a: &Value, b: &Value| {
        regrouped(&product(&regrouped(a, shared)?, b, how.precision)?, heads)
    };
    // A probability of 0 would not cancel a NaN in a key that no query sees.
    let longest = regrouped(ends, shared)?.reduce(ReduceOp::Max, Axes::from_iter([last - 1]))?;
    let is_seen = positions(key, last - 1)?.lt(&longest)?;
    let (key, value) = (is_seen.select(key, 0.0)?, is_seen.select(value, 0.0)?);

    let products = grouped(query, &matrix_transpose(&key)?)?;
    let mut scores = Expr::from(&products) * how.scale.get();
    if let Some(cap) = how.softcap {
        scores = (scores / cap.get()).tanh() * cap.get();
    }
    match mask {
        [mask] if mask.dtype == DType::Bool => {
            scores = Expr::from(mask).select(scores, f64::NEG_INFINITY)
        }
        [mask] => scores = scores + mask,
        _ => {}
    }
    let keys = &positions(&products, last)?;
    scores = Expr::from(keys).lt(ends).select(scores, f64::NEG_INFINITY);
    if let Some(starts) = &column(Limit::Start)? {
        scores = Expr::from(keys).ge(starts).select(scores, f64::NEG_INFINITY);
    }

    let axes = Axes::from_iter([last]);
    let highest = scores.map(|scores| peak(scores, axes));
    let odds = (scores - highest.eq(f64::NEG_INFINITY).select(0.0, &highest)).exp();
    let total = odds.map(|odds| odds.total(axes));
    let mut probabilities = odds * (1.0 / total.eq(0.0).select(1.0, &total));
    if let Some((seeds, thresholds)) = column(Limit::Seed)?.zip(column(Limit::Threshold)?) {
        let is_kept = Expr::from(draws(&seeds, keys)).ge(&thresholds);
        probabilities = probabilities * is_kept.map(|is_kept| is_kept.cast(query.dtype));
    }
    grouped(&probabilities.value()?, &value)
}

/// Whether the device's kernel works.
pub(super) fn has_kernel(inputs: &[Value]) -> Result<bool> {
    device::trusts(inputs[0].device, FastPath::Attention)
}

/// The results of [`Attention`] or, on a device with no kernel for it, what it computes.
pub(crate) fn forward(how: Attention, inputs: &[Value]) -> Result<Vec<Value>> {
    if has_kernel(inputs)? {
        return apply_several(KernelOp::Attention(how), inputs);
    }
    // Only the kernel of the gradients reads the statistics.
    let (query, mut sizes) = (&inputs[0], Sizes::from_slice(inputs[0].sizes()));
    sizes[query.rank() - 1] = 2.into();
    Ok(vec![composed(how, inputs)?, Value::zeros(&sizes, query.dtype, query.device)])
}

/// The same for [`AttentionGrad`].
pub(crate) fn backward(how: Attention, inputs: &[Value]) -> Result<Vec<Value>> {
    match has_kernel(inputs)? {
        true => apply_several(KernelOp::AttentionGrad(AttentionGrad(how)), inputs),
        false => composed_gradients(how, inputs),
    }
}

/// It needs neither the statistics nor the deltas.
fn composed_gradients(how: Attention, inputs: &[Value]) -> Result<Vec<Value>> {
    let (given, forward) = (&inputs[4], [&inputs[..4], &inputs[7..]].concat());
    let wanted: Vec<bool> = (0..forward.len()).map(|at| at < 3).collect();
    let output = |inputs: &[Value]| Ok(vec![composed(how, inputs)?]);
    autodiff::pull(&forward, &wanted, &[Some(given.clone())], output)
}

/// Only the first derivative by the query, the key and the value has a kernel.
impl Rules for Attention {
    fn derivative(&self, d: &Derivative, wanted: &[bool]) -> Result<Vec<Option<Value>>> {
        if self.page_size.is_some() {
            bail!(Trace, "attention to a paged cache has no gradient")
        }
        let (how, output) = (*self, |x: &[Value]| Ok(vec![composed(*self, x)?]));
        let cotangent = d.cotangents[0].clone().unwrap_or_else(|| zeros_like(&d.outputs[0]));
        if wanted.get(4) == Some(&true) {
            let found = autodiff::pull(d.inputs, wanted, &[Some(cotangent)], output)?;
            return Ok(autodiff::in_places(wanted, found));
        }
        let (by_query, by_key, by_value) = (wanted[0], wanted[1], wanted[2]);
        let label = label!(
            "attention_gradients",
            scale = how.scale.get(),
            precision = how.precision as i64,
            softcap = how.softcap.map_or(0.0, |cap| cap.get()),
            by_query,
            by_key,
            by_value
        );
        let saved = [d.outputs[0].stop_gradient(), d.outputs[1].stop_gradient()];
        let inputs: Vec<&Value> = [&cotangent].into_iter().chain(&saved).chain(d.inputs).collect();
        let found = composite_of_several(label, &inputs, |v| {
            let [cotangent, output, statistics, forward @ ..] = v else {
                unreachable!("they were given")
            };
            let deltas = cotangent
                .stop_gradient()
                .mul(output)?
                .total(Axes::from_iter([output.rank() - 1]))?;
            let extra = [cotangent.clone(), statistics.clone(), deltas];
            let all = backward(how, &[&forward[..4], &extra, &forward[4..]].concat())?;
            Ok(all
                .into_iter()
                .zip(wanted)
                .filter_map(|(it, &wanted)| wanted.then_some(it))
                .collect())
        })?;
        Ok(autodiff::in_places(wanted, found))
    }

    fn batch(&self, b: &Operands) -> Result<Vec<Value>> {
        batch(KernelOp::Attention(*self), b, |inputs| forward(*self, inputs))
    }
}

impl Rules for AttentionGrad {
    fn derivative(&self, d: &Derivative, wanted: &[bool]) -> Result<Vec<Option<Value>>> {
        let gradients = |inputs: &[Value]| composed_gradients(self.0, inputs);
        Ok(autodiff::in_places(wanted, autodiff::pull(d.inputs, wanted, d.cotangents, gradients)?))
    }

    fn batch(&self, b: &Operands) -> Result<Vec<Value>> {
        batch(KernelOp::AttentionGrad(*self), b, |inputs| backward(self.0, inputs))
    }
}

/// The examples are one more batch axis. The kernels take no empty one.
fn batch(
    op: KernelOp,
    b: &Operands,
    apply: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    if b.size != 0 {
        return apply(&b.all_whole()?);
    }
    let like =
        |x: &Value| Value::zeros(&[&[Size::ONE], &x.sizes()[1..]].concat(), x.dtype, x.device);
    let one: Vec<Value> = b.all_whole()?.iter().map(like).collect();
    let types = op
        .infer(&one.iter().map(Value::typed).collect::<Vec<_>>(), None)
        .expect("it has been checked");
    Ok(types
        .iter()
        .map(|it| Value::zeros(&[&[b.size], &it.sizes[1..]].concat(), it.dtype, b.device))
        .collect())
}
