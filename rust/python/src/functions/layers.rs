//! `matmul`, and the functions of `burnish.nn.functional`, which take PyTorch's arguments.

use burnish_core::Value;
use burnish_core::ops::{self, CrossEntropyOptions, PoolOptions};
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

/// The maximum of each window of `(batch, channels, height, width)`. NaN wins; a tie goes to the
/// first.
///
/// >>> nn.functional.max_pool2d(bn.arange(8.0).reshape(1, 2, 4), 2).tolist()
/// [[[5.0, 7.0]]]
#[pyfunction]
#[pyo3(
    signature = (input, kernel_size, stride = None, padding = Ints::one(0),
        dilation = Ints::one(1), ceil_mode = false),
    text_signature = "(input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False)"
)]
fn max_pool2d(
    input: &Object,
    kernel_size: Ints,
    stride: Option<Ints>,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
) -> PyResult<PyTensor> {
    let options = PoolOptions {
        size: &kernel_size,
        stride: stride.as_deref(),
        padding: &padding,
        dilation: &dilation,
        ceil_mode,
    };
    make("max_pool2d", || Ok(ops::max_pool(2, &value(input)?, &options)?))
}

/// The mean of each window of `(batch, channels, height, width)`.
///
/// >>> nn.functional.avg_pool2d(bn.arange(8.0).reshape(1, 2, 4), 2).tolist()
/// [[[2.5, 4.5]]]
#[pyfunction]
#[pyo3(
    signature = (input, kernel_size, stride = None, padding = Ints::one(0), ceil_mode = false,
        count_include_pad = true),
    text_signature = "(input, kernel_size, stride=None, padding=0, ceil_mode=False, \
        count_include_pad=True)"
)]
fn avg_pool2d(
    input: &Object,
    kernel_size: Ints,
    stride: Option<Ints>,
    padding: Ints,
    ceil_mode: bool,
    count_include_pad: bool,
) -> PyResult<PyTensor> {
    let options = PoolOptions {
        size: &kernel_size,
        stride: stride.as_deref(),
        padding: &padding,
        dilation: &[1],
        ceil_mode,
    };
    make("avg_pool2d", || Ok(ops::avg_pool(2, &value(input)?, &options, count_include_pad)?))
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

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::export!(m: matmul linear max_pool2d avg_pool2d softmax log_softmax cross_entropy
        mse_loss);
    Ok(())
}
