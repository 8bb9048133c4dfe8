//! Scaled dot-product attention.

use burnish_ir::{Axes, DType, ReduceOp, Result, Tuple, bail};

use super::gather::as_indices;
use super::matmul::as_given;
use super::promote::{common_shape, layer_dtype};
use super::reduce::peak;
use super::{Expr, matrix_transpose, positions};
use crate::dispatch::fused;
use crate::{Value, precision};

pub struct Attention {
    /// Bools that say which keys take part, or floats that add to the scores.
    pub mask: Option<Value>,
    /// Whether query `i` sees only the keys up to `q_offset + i`.
    pub causal: bool,
    /// `1 / sqrt(width)` by default.
    pub scale: Option<f64>,
    /// These two are integers, for all or along the first axes.
    pub q_offset: Option<Value>,
    /// How many keys are real. The others may hold anything.
    pub kv_lengths: Option<Value>,
    /// A factor for the probabilities.
    pub keep: Option<Value>,
}

/// How many heads of the query share each one of the key and the value.
fn sharing(query: &Value, key: &Value, value: &Value) -> usize {
    let heads = |x: &Value| x.rank().checked_sub(3).map_or(1, |axis| x.shape()[axis]);
    let (own, shared) = (heads(query), heads(key));
    if shared == heads(value) && own > shared && own.is_multiple_of(shared) {
        own / shared
    } else {
        1
    }
}

/// `x` with `group` times fewer heads of `group` times more rows or, with `back`, the reverse.
fn regrouped(x: &Value, group: usize, back: bool) -> Result<Value> {
    let mut shape = x.shape().to_vec();
    if let [.., heads, rows, _] = &mut shape[..] {
        (*heads, *rows) =
            if back { (*heads * group, *rows / group) } else { (*heads / group, *rows * group) };
    }
    x.reshape(&shape)
}

/// The shape of the scores.
fn check_shapes(query: &Value, key: &Value, value: &Value, group: usize) -> Result<Vec<usize>> {
    let [q, k, v] = [query, key, value].map(|x| x.shape().split_last_chunk::<2>());
    if let (Some((q, &[queries, width])), Some((k, &[keys, key_width])), Some((v, &[values, _]))) =
        (q, k, v)
        && (width, keys) == (key_width, values)
    {
        let [k, v] = [k, v].map(|stack| match stack {
            [rest @ .., _] if group > 1 => [rest, &[1]].concat(),
            _ => stack.to_vec(),
        });
        if let Ok(stack) = common_shape(&[q, &k, &v]) {
            return Ok([&stack[..], &[queries, keys]].concat());
        }
    }
    bail!(
        Shape,
        "expected a query of (.., heads, L, E), a key of (.., shared heads, S, E) and a value of \
         (.., shared heads, S, V), got {}, {} and {}",
        Tuple(query.shape()), Tuple(key.shape()), Tuple(value.shape());
        query = query.shape(), key = key.shape(), value = value.shape()
    )
}

/// Integers along the first axes, shaped to broadcast against scores of `shape`.
fn leading(name: &str, x: &Value, shape: &[usize]) -> Result<Value> {
    let fits = |(&size, &full): (&usize, &usize)| size == 1 || size == full;
    if x.rank() + 2 > shape.len() || !x.shape().iter().zip(shape).all(fits) {
        bail!(
            Shape,
            "expected {name} to be one integer, or one along the first axes of {}, got shape {}",
            Tuple(&shape[..shape.len() - 2]), Tuple(x.shape());
            shape = x.shape()
        );
    }
    as_indices(x)?.reshape(&[x.shape(), &vec![1; shape.len() - x.rank()]].concat())
}

/// A query that sees no key gives zeros.
pub fn attention(query: &Value, key: &Value, value: &Value, options: &Attention) -> Result<Value> {
    let Attention { mask, causal, scale, q_offset, kv_lengths, keep } = options;
    let [query, key, value] =
        &[precision::factor(query)?, precision::factor(key)?, precision::factor(value)?];
    let (dtype, group) =
        (layer_dtype(query, &[Some(key), Some(value)])?, sharing(query, key, value));
    let shape = check_shapes(query, key, value, group)?;
    let (last, scale) = (
        shape.len() - 1,
        scale.unwrap_or((query.shape()[query.rank() - 1].max(1) as f64).powf(-0.5)),
    );
    if *causal && q_offset.is_none() && shape[last - 1] != shape[last] {
        bail!(
            Argument,
            "is_causal is ambiguous for {} queries and {} keys; give q_offset, the position of the \
             first query among the keys",
            shape[last - 1],
            shape[last]
        );
    }
    if let Some(mask) =
        mask.as_ref().filter(|mask| mask.dtype != DType::Bool && !mask.dtype.is_float())
    {
        bail!(DType, "expected a mask of bools or floats, got {}", mask.dtype; got = mask.dtype);
    }

    let optional = [mask, q_offset, kv_lengths, keep];
    let inputs: Vec<&Value> =
        [query, key, value].into_iter().chain(optional.into_iter().flatten()).collect();
    let settings = [(*causal).into(), scale.to_bits(), precision::current().matmul as u64];
    let settings = [&settings[..], &optional.map(|given| given.is_some().into())].concat();
    fused("attention", &settings, &inputs, |v| {
        let mut rest = v[3..].iter();
        let [mask, q_offset, kv_lengths, keep] =
            optional.map(|given| given.as_ref().and_then(|_| rest.next()));
        let (query, mut key, mut value) = (v[0].widen()?, v[1].widen()?, v[2].widen()?);
        let lengths =
            kv_lengths.map(|lengths| leading("kv_lengths", lengths, &shape)).transpose()?;
        if let Some(lengths) = &lengths {
            // A probability of 0 would not cancel a NaN there.
            let mut longest = lengths.clone();
            if group > 1 {
                longest = lengths.reduce(ReduceOp::Max, [last - 2].into_iter().collect())?;
            }
            for x in [&mut key, &mut value] {
                *x = positions(x, x.rank() - 2)?.lt(&longest)?.select(&*x, 0.0)?;
            }
        }
        let products = as_given(&regrouped(&query, group, false)?, &matrix_transpose(&key)?)?;
        let products = regrouped(&products, group, true)?.broadcast_to(&shape)?;
        let (rows, columns) =
            (Expr::from(positions(&products, last - 1)), Expr::from(positions(&products, last)));
        let mut scores = Expr::from(&products) * scale;
        match mask.map(|mask| mask.broadcast_to(&shape)).transpose()? {
            Some(mask) if mask.dtype == DType::Bool => {
                scores = Expr::from(&mask).select(scores, f64::NEG_INFINITY)
            }
            Some(mask) => scores = scores + mask.cast(products.dtype),
            None => {}
        }
        if *causal {
            let offset =
                q_offset.map_or(Expr::from(0), |offset| leading("q_offset", offset, &shape).into());
            scores = columns.le(rows + offset).select(scores, f64::NEG_INFINITY);
        }
        if let Some(lengths) = &lengths {
            scores = columns.lt(lengths).select(scores, f64::NEG_INFINITY);
        }

        let axes: Axes = [last].into_iter().collect();
        let highest = scores.map(|scores| peak(scores, axes));
        let odds = (scores - highest.eq(f64::NEG_INFINITY).select(0.0, &highest)).exp();
        let total = odds.map(|odds| odds.total(axes));
        let mut chances = odds * (1.0 / total.eq(0.0).select(1.0, &total));
        if let Some(keep) = keep {
            chances = chances * keep.cast(products.dtype)?.broadcast_to(&shape);
        }
        regrouped(&as_given(&regrouped(&chances.value()?, group, false)?, &value)?, group, true)?
            .cast(dtype)
    })
}
