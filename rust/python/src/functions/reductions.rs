//! Reductions. Each takes all axes by default, and drops them unless `keepdims` is set.

use burnish_core::ops::{self, Over};
use pyo3::prelude::*;

use crate::arguments::{Int, Ints, Object, value};
use crate::dtypes::optional_dtype;
use crate::tensor::{PyTensor, make};

pub fn over(axis: &Option<Ints>, keepdims: bool) -> Over<'_> {
    Over { axes: axis.as_deref(), keepdims }
}

macro_rules! typed {
    ($($(#[$doc:meta])+ $name:ident)+) => {$(
        $(#[$doc])+
        #[pyfunction]
        #[pyo3(signature = (x, /, axis = None, *, dtype = None, keepdims = false))]
        fn $name(
            x: &Object,
            axis: Option<Ints>,
            dtype: Option<&Object>,
            keepdims: bool,
        ) -> PyResult<PyTensor> {
            make(stringify!($name), || {
                Ok(ops::$name(&value(x)?, over(&axis, keepdims), optional_dtype(dtype)?)?)
            })
        }
    )+};
}

typed! {
    /// The sum over `axis`. Bools and integers add up in 64 bits unless `dtype` is given.
    ///
    /// >>> bn.sum([[1, 2], [3, 4]], axis=0).tolist()
    /// [4, 6]
    sum
    /// The product over `axis`. Bools and integers multiply in 64 bits unless `dtype` is given.
    ///
    /// >>> bn.prod([2, 3, 4]).item()
    /// 24
    prod
    /// The mean over `axis`. Integers give float32, where NumPy gives float64.
    ///
    /// >>> bn.mean([1, 2]).item()
    /// 1.5
    mean
}

macro_rules! plain {
    ($($(#[$doc:meta])+ $name:ident)+) => {$(
        $(#[$doc])+
        #[pyfunction]
        #[pyo3(signature = (x, /, axis = None, *, keepdims = false))]
        fn $name(x: &Object, axis: Option<Ints>, keepdims: bool) -> PyResult<PyTensor> {
            make(stringify!($name), || Ok(ops::$name(&value(x)?, over(&axis, keepdims))?))
        }
    )+};
}

plain! {
    /// The greatest element over `axis`, or NaN if there is one. Ties share the gradient equally.
    ///
    /// >>> bn.max([[1, 5], [3, 2]], axis=1).tolist()
    /// [5, 3]
    max
    /// The least element over `axis`, or NaN if there is one. Ties share the gradient equally.
    ///
    /// >>> bn.min([[1, 5], [3, 2]], axis=1).tolist()
    /// [1, 2]
    min
    /// Whether any element over `axis` is other than zero.
    ///
    /// >>> bn.any([0, 2]).item()
    /// True
    any
    /// Whether every element over `axis` is other than zero.
    ///
    /// >>> bn.all([0, 2]).item()
    /// False
    all
    /// `log(sum(exp(x)))` over `axis`, without overflow.
    ///
    /// >>> bn.logsumexp([1000.0, 0.0]).item()
    /// 1000.0
    logsumexp
}

/// The variance over `axis`: the sum of squared deviations, divided by `n - correction`.
///
/// >>> bn.var([1.0, 3.0], correction=1).item()
/// 2.0
#[pyfunction]
#[pyo3(signature = (x, /, axis = None, *, correction = 0.0, keepdims = false))]
fn var(x: &Object, axis: Option<Ints>, correction: f64, keepdims: bool) -> PyResult<PyTensor> {
    make("var", || Ok(ops::var(&value(x)?, over(&axis, keepdims), correction, None)?))
}

/// The standard deviation over `axis`: the square root of `var`.
///
/// >>> bn.std([1.0, 3.0]).item()
/// 1.0
#[pyfunction]
#[pyo3(name = "std", signature = (x, /, axis = None, *, correction = 0.0, keepdims = false))]
fn deviation(
    x: &Object,
    axis: Option<Ints>,
    correction: f64,
    keepdims: bool,
) -> PyResult<PyTensor> {
    make("std", || Ok(ops::std(&value(x)?, over(&axis, keepdims), correction, None)?))
}

/// The first position of the greatest element, or of a NaN, along `axis` or in the flattened
/// tensor.
///
/// >>> bn.argmax([[1, 5], [3, 2]], axis=1).tolist()
/// [1, 0]
#[pyfunction]
#[pyo3(signature = (x, /, axis = None, *, keepdims = false))]
fn argmax(x: &Object, axis: Option<Int>, keepdims: bool) -> PyResult<PyTensor> {
    make("argmax", || Ok(ops::argmax(&value(x)?, axis.map(|axis| axis.0), keepdims)?))
}

/// The first position of the least element, or of a NaN, along `axis` or in the flattened tensor.
///
/// >>> bn.argmin([3, 1, 1]).item()
/// 1
#[pyfunction]
#[pyo3(signature = (x, /, axis = None, *, keepdims = false))]
fn argmin(x: &Object, axis: Option<Int>, keepdims: bool) -> PyResult<PyTensor> {
    make("argmin", || Ok(ops::argmin(&value(x)?, axis.map(|axis| axis.0), keepdims)?))
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::export!(m: sum prod mean max min any all logsumexp var deviation argmax argmin);
    Ok(())
}
