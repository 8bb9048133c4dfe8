//! `matmul`, and the functions of `burnish.nn.functional`, which take PyTorch's arguments.

use burnish_core::Value;
use burnish_core::ops::{self, Attention, CrossEntropyOptions, Pages};
use pyo3::prelude::*;

use crate::arguments::{Int, Ints, Object, Site, value};
use crate::entry::Outcome;
use crate::tensor::{PyTensor, make};

/// Two tensor-like arguments and an optional third.
pub fn operands<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    c: Option<&Object<'py>>,
) -> Outcome<(Value, Value, Option<Value>)> {
    let site = Site::of([a, b].into_iter().chain(c));
    Ok((site.value(a)?, site.value(b)?, c.map(|c| site.value(c)).transpose()?))
}

/// `x1 @ x2`: `(.., m, k)` by `(.., k, n)`. Batch axes broadcast, and a vector is a row or a
/// column.
///
/// >>> bn.matmul([[1, 2], [3, 4]], [1, 1]).tolist()
/// [3, 7]
#[pyfunction]
#[pyo3(signature = (x1, x2, /))]
fn matmul(x1: &Object, x2: &Object) -> PyResult<PyTensor> {
    make("matmul", || {
        let site = Site::of([x1, x2]);
        Ok(ops::matmul(&site.value(x1)?, &site.value(x2)?)?)
    })
}

/// `input @ weight.T + bias`, from `(.., in)` to `(.., out)`, for a weight of `(out, in)`.
///
/// >>> nn.functional.linear([[1.0, 2.0]], [[3.0, 4.0]], [0.5]).tolist()
/// [[11.5]]
#[pyfunction]
#[pyo3(signature = (input, weight, bias = None))]
fn linear(input: &Object, weight: &Object, bias: Option<&Object>) -> PyResult<PyTensor> {
    make("linear", || {
        let (input, weight, bias) = operands(input, weight, bias)?;
        Ok(ops::linear(&input, &weight, bias.as_ref())?)
    })
}

/// `exp(input) / sum(exp(input))` along `dim`, without overflow.
///
/// >>> nn.functional.softmax([1000.0, 1000.0]).tolist()
/// [0.5, 0.5]
#[pyfunction]
#[pyo3(signature = (input, dim = Int(-1)), text_signature = "(input, dim=-1)")]
fn softmax(input: &Object, dim: Int) -> PyResult<PyTensor> {
    make("softmax", || Ok(ops::softmax(&value(input)?, dim.0)?))
}

/// The logarithm of `softmax`, without overflow or underflow.
///
/// >>> nn.functional.log_softmax([0.0, -1000.0]).tolist()
/// [0.0, -1000.0]
#[pyfunction]
#[pyo3(signature = (input, dim = Int(-1)), text_signature = "(input, dim=-1)")]
fn log_softmax(input: &Object, dim: Int) -> PyResult<PyTensor> {
    make("log_softmax", || Ok(ops::log_softmax(&value(input)?, dim.0)?))
}

/// The cross-entropy of logits `(batch, classes, ..)` with class indices `(batch, ..)`.
///
/// `target` may also be probabilities in the logits' shape. `weight` has one entry for each class.
/// An index outside the classes, other than `ignore_index`, raises `IndexOutOfRange`.
///
/// >>> nn.functional.cross_entropy([[0.0, 100.0], [0.0, 100.0]], [1, 0]).item()
/// 50.0
#[pyfunction]
#[pyo3(
    signature = (input, target, weight = None, *, ignore_index = Int(-100), reduction = "mean",
        label_smoothing = 0.0),
    text_signature = "(input, target, weight=None, *, ignore_index=-100, reduction='mean', \
        label_smoothing=0.0)"
)]
fn cross_entropy(
    input: &Object,
    target: &Object,
    weight: Option<&Object>,
    ignore_index: Int,
    reduction: &str,
    label_smoothing: f64,
) -> PyResult<PyTensor> {
    make("cross_entropy", || {
        let options = CrossEntropyOptions {
            ignore_index: ignore_index.0,
            reduction: reduction.parse()?,
            label_smoothing,
        };
        let (input, target, weight) = operands(input, target, weight)?;
        Ok(ops::cross_entropy(&input, &target, weight.as_ref(), options)?)
    })
}

/// The mean squared difference. Unlike in PyTorch, unequal shapes raise and never broadcast.
///
/// >>> nn.functional.mse_loss([1.0, 2.0], [1.0, 4.0]).item()
/// 2.0
#[pyfunction]
#[pyo3(signature = (input, target, *, reduction = "mean"))]
fn mse_loss(input: &Object, target: &Object, reduction: &str) -> PyResult<PyTensor> {
    make("mse_loss", || {
        let (input, target, _) = operands(input, target, None)?;
        Ok(ops::mse_loss(&input, &target, reduction.parse()?)?)
    })
}

#[pyfunction]
#[pyo3(signature = (x, tanh, /))]
fn gelu(x: &Object, tanh: bool) -> PyResult<PyTensor> {
    make("gelu", || Ok(if tanh { ops::gelu_tanh } else { ops::gelu }(&value(x)?)?))
}

#[pyfunction]
#[pyo3(signature = (x, /))]
fn silu(x: &Object) -> PyResult<PyTensor> {
    make("silu", || Ok(ops::silu(&value(x)?)?))
}

/// `x` scaled to a mean square of 1 over `axes`, with `centre` about its mean, and then scaled by
/// `weight` and shifted by `bias`, which broadcast.
#[pyfunction]
#[pyo3(signature = (x, axes, weight, bias, eps, centre, /))]
fn normalize(
    x: &Object,
    axes: Ints,
    weight: Option<&Object>,
    bias: Option<&Object>,
    eps: f64,
    centre: bool,
) -> PyResult<PyTensor> {
    make("normalize", || {
        let site = Site::of([x].into_iter().chain(weight).chain(bias));
        let [weight, bias] = [weight, bias].map(|given| given.map(|x| site.value(x)).transpose());
        Ok(ops::normalize(&site.value(x)?, &axes, weight?.as_ref(), bias?.as_ref(), eps, centre)?)
    })
}

/// Attention, for its caller in Python. `dropout` is a seed for each query, and a threshold.
#[pyfunction]
#[pyo3(signature = (query, key, value, mask, causal, scale, q_offset, kv_lengths, window, softcap, dropout, /))]
#[allow(clippy::too_many_arguments, reason = "its caller in Python names them")]
fn attention(
    query: &Object,
    key: &Object,
    value: &Object,
    mask: Option<&Object>,
    causal: bool,
    scale: Option<f64>,
    q_offset: Option<&Object>,
    kv_lengths: Option<&Object>,
    window: Option<usize>,
    softcap: Option<f64>,
    dropout: Option<(Object, Object)>,
) -> PyResult<PyTensor> {
    make("scaled_dot_product_attention", || {
        let site = Site::of([query, key, value]);
        let read = |given: Option<&Object>| given.map(|x| site.value(x)).transpose();
        let (mask, q_offset, kv_lengths) = (read(mask)?, read(q_offset)?, read(kv_lengths)?);
        let (seeds, threshold) = dropout.unzip();
        let dropout = read(seeds.as_ref())?.zip(read(threshold.as_ref())?);
        let options =
            Attention { mask, causal, scale, q_offset, kv_lengths, window, softcap, dropout };
        Ok(ops::attention(&site.value(query)?, &site.value(key)?, &site.value(value)?, &options)?)
    })
}

/// Causal attention to pools of `(heads, slots, width)`, of which each example has some `pages`.
#[pyfunction]
#[pyo3(signature = (query, keys, values, pages, starts, page_size, scale, window, /))]
#[allow(clippy::too_many_arguments, reason = "its caller in Python names them")]
fn paged_attention(
    query: &Object,
    keys: &Object,
    values: &Object,
    pages: &Object,
    starts: &Object,
    page_size: usize,
    scale: Option<f64>,
    window: Option<usize>,
) -> PyResult<PyTensor> {
    make("paged_attention", || {
        let site = Site::of([query, keys, values]);
        let [query, keys, values, table, starts] =
            [query, keys, values, pages, starts].map(|x| site.value(x));
        let pages = Pages { table: table?, size: page_size };
        Ok(ops::paged_attention(&query?, [&keys?, &values?], &pages, &starts?, scale, window)?)
    })
}

/// `linear`, for a weight of int8 with a scale for each row.
#[pyfunction]
#[pyo3(signature = (x, weight, scales, bias = None))]
fn int8_linear(
    x: &Object,
    weight: &Object,
    scales: &Object,
    bias: Option<&Object>,
) -> PyResult<PyTensor> {
    make("linear", || {
        let (x, weight, bias) = operands(x, weight, bias)?;
        Ok(ops::int8_linear(&x, &weight, &value(scales)?, bias.as_ref())?)
    })
}

/// `linear`, for a weight whose rows are blocks of `scheme`.
#[pyfunction]
#[pyo3(signature = (x, blocks, scheme, bias = None))]
fn quantized_linear(
    x: &Object,
    blocks: &Object,
    scheme: &str,
    bias: Option<&Object>,
) -> PyResult<PyTensor> {
    make("linear", || {
        let (x, blocks, bias) = operands(x, blocks, bias)?;
        Ok(ops::quantized_linear(&x, &blocks, scheme.parse()?, bias.as_ref())?)
    })
}

/// The float32 values of the blocks along the last axis.
#[pyfunction]
fn dequantize(blocks: &Object, scheme: &str) -> PyResult<PyTensor> {
    make("dequantize", || Ok(ops::dequantize(&value(blocks)?, scheme.parse()?)?))
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::export!(m: matmul linear softmax log_softmax cross_entropy
        mse_loss quantized_linear dequantize int8_linear paged_attention
        gelu silu normalize attention);
    Ok(())
}
