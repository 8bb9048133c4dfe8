//! Private functions that public ones in Python arrange the arguments for.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use burnish_core::calls::{self, Decomposition};
use burnish_core::{bail, ops};
use pyo3::prelude::*;

use crate::arguments::{Int, Object, Operand, Site, indices, value};
use crate::dtypes::{self, optional_dtype};
use crate::entry::entry;
use crate::tensor::{PyTensor, make};
use crate::transforms::tensors;

#[pyfunction]
#[pyo3(signature = (x, axis, dtype, /))]
fn cumulative_sum(x: &Object, axis: Int, dtype: Option<&Object>) -> PyResult<PyTensor> {
    make("cumulative_sum", || Ok(ops::cumulative_sum(&value(x)?, axis.0, optional_dtype(dtype)?)?))
}

#[pyfunction]
#[pyo3(signature = (x, axis, dtype, /))]
fn cumulative_prod(x: &Object, axis: Int, dtype: Option<&Object>) -> PyResult<PyTensor> {
    make("cumulative_prod", || {
        Ok(ops::cumulative_prod(&value(x)?, axis.0, optional_dtype(dtype)?)?)
    })
}

#[pyfunction]
#[pyo3(signature = (x, axis, descending, /))]
fn sort(x: &Object, axis: Int, descending: bool) -> PyResult<PyTensor> {
    make("sort", || Ok(ops::sort(&value(x)?, axis.0, descending)?))
}

#[pyfunction]
#[pyo3(signature = (x, axis, descending, /))]
fn argsort(x: &Object, axis: Int, descending: bool) -> PyResult<PyTensor> {
    make("argsort", || Ok(ops::argsort(&value(x)?, axis.0, descending)?))
}

#[pyfunction]
#[pyo3(signature = (x, values, right, /))]
fn searchsorted(x: &Object, values: &Object, right: bool) -> PyResult<PyTensor> {
    make("searchsorted", || {
        let site = Site::of([x, values]);
        Ok(ops::searchsorted(&site.value(x)?, &site.value(values)?, right)?)
    })
}

#[pyfunction]
#[pyo3(signature = (x, /))]
fn nonzero(x: &Object) -> PyResult<Vec<PyTensor>> {
    entry("nonzero", || Ok(tensors(ops::nonzero(&value(x)?)?)))
}

/// The same bits as a dtype of the same size.
#[pyfunction]
#[pyo3(signature = (x, dtype, /))]
fn bitcast(x: &Object, dtype: &Object) -> PyResult<PyTensor> {
    make("bitcast", || Ok(ops::bitcast(&value(x)?, dtypes::dtype(dtype)?)?))
}

/// A new tensor: `x` with `values` put or added at `key`.
#[pyfunction]
#[pyo3(signature = (x, key, values, adds, /))]
fn assign_at(x: &PyTensor, key: &Object, values: &Object, adds: bool) -> PyResult<PyTensor> {
    make("at", || {
        let (indices, values) = (indices(key, x.site())?, Operand::for_storing(values, x)?);
        Ok(ops::assign_at(&x.0.get()?, &indices, values.term(), adds)?)
    })
}

/// The rows of `table` at `indices`, none of which may be negative. A bad one raises in the name of `op`.
#[pyfunction]
#[pyo3(signature = (op, table, indices, /))]
fn lookup(op: &str, table: &Object, indices: &Object) -> PyResult<PyTensor> {
    let op = kept(op);
    make(op, || {
        let site = Site::of([table, indices]);
        Ok(ops::lookup(op, &site.value(table)?, &site.index_array(indices)?)?)
    })
}

/// Int64 zeros like `condition`. If that fails anywhere, `op` raises `reason`.
#[pyfunction]
#[pyo3(signature = (op, condition, reason, /))]
fn require(op: &str, condition: &Object, reason: &str) -> PyResult<PyTensor> {
    make(kept(op), || Ok(ops::require(kept(op), &value(condition)?, kept(reason))?))
}

/// A lasting copy of one of the package's own constant texts.
pub fn kept(text: &str) -> &'static str {
    static TEXTS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut texts = TEXTS.lock().unwrap_or_else(PoisonError::into_inner);
    let kept = texts.get(text).copied().unwrap_or_else(|| text.to_owned().leak());
    texts.insert(kept);
    kept
}

/// The discrete Fourier transform along the last axis, with no scaling in either direction.
/// With the length of a `real` signal, it goes from that to half its spectrum, or back.
#[pyfunction]
#[pyo3(signature = (x, inverse, real = None, /))]
fn fourier(x: &Object, inverse: bool, real: Option<usize>) -> PyResult<PyTensor> {
    make("fft", || Ok(calls::fourier(&value(x)?, inverse, real)?))
}

/// The results of a decomposition of `a`, or of a solve for the matrices `b`.
#[pyfunction]
#[pyo3(signature = (kind, a, b = None, /))]
fn decompose(kind: &str, a: &Object, b: Option<&Object>) -> PyResult<Vec<PyTensor>> {
    use Decomposition::*;
    entry("linalg", || {
        let kind = match (kind, b) {
            ("cholesky", None) => Cholesky,
            ("det", None) => Det,
            ("slogdet", None) => LogDet,
            ("qr" | "qr_complete", None) => Qr { complete: kind != "qr" },
            ("eigh" | "eigvalsh", None) => Eigh { vectors: kind == "eigh" },
            ("eig", None) => Eig,
            ("svdvals", None) => SingularValues,
            ("svd" | "svd_full", None) => Svd { full: kind != "svd" },
            ("solve", Some(_)) => Solve,
            ("lower" | "unit_lower", Some(_)) => {
                SolveTriangular { upper: false, unit: kind != "lower" }
            }
            ("upper" | "unit_upper", Some(_)) => {
                SolveTriangular { upper: true, unit: kind != "upper" }
            }
            _ => bail!(Argument, "there is no decomposition {kind:?} of these operands"),
        };
        let site = Site::of([a].into_iter().chain(b));
        let (a, b) = (site.value(a)?, b.map(|b| site.value(b)).transpose()?);
        Ok(tensors(calls::decompose(kind, &a, b.as_ref())?))
    })
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::export!(m: cumulative_sum cumulative_prod sort argsort searchsorted nonzero bitcast
        assign_at lookup require fourier decompose);
    Ok(())
}
