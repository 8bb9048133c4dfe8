//! Functions that rearrange, join and pick elements.

use burnish_core::ops;
use pyo3::prelude::*;

use crate::arguments::{Int, Ints, Object, Shape, Site, value, values};
use crate::tensor::{PyTensor, make};

/// The same elements, in row-major order, in another shape. One size may be -1.
///
/// No write shows through a result, so `copy` matters only for borrowed memory.
///
/// >>> bn.reshape(bn.arange(6), (2, -1)).shape
/// (2, 3)
#[pyfunction]
#[pyo3(signature = (x, /, shape, *, copy = None))]
fn reshape(x: &Object, shape: Shape, copy: Option<bool>) -> PyResult<PyTensor> {
    make("reshape", || {
        let reshaped = ops::reshape(&value(x)?, &shape)?;
        Ok(if copy == Some(true) { reshaped.owned()? } else { reshaped })
    })
}

/// The axes in the order `axes`.
///
/// >>> bn.permute_dims(bn.zeros((2, 3, 4)), (2, 0, 1)).shape
/// (4, 2, 3)
#[pyfunction]
#[pyo3(signature = (x, /, axes))]
fn permute_dims(x: &Object, axes: Ints) -> PyResult<PyTensor> {
    make("permute_dims", || Ok(ops::permute_dims(&value(x)?, &axes)?))
}

/// Two axes swapped.
///
/// >>> bn.swapaxes(bn.zeros((2, 3, 4)), 0, 2).shape
/// (4, 3, 2)
#[pyfunction]
#[pyo3(signature = (x, /, axis1, axis2))]
pub fn swapaxes(x: &Object, axis1: Int, axis2: Int) -> PyResult<PyTensor> {
    make("swapaxes", || Ok(ops::swapaxes(&value(x)?, axis1.0, axis2.0)?))
}

/// Axes moved to new places, with the others in their order.
///
/// >>> bn.moveaxis(bn.zeros((2, 3, 4)), 0, -1).shape
/// (3, 4, 2)
#[pyfunction]
#[pyo3(signature = (x, source, destination, /))]
fn moveaxis(x: &Object, source: Ints, destination: Ints) -> PyResult<PyTensor> {
    make("moveaxis", || Ok(ops::moveaxis(&value(x)?, &source, &destination)?))
}

/// The last two axes swapped.
///
/// >>> bn.matrix_transpose(bn.zeros((2, 3, 4))).shape
/// (2, 4, 3)
#[pyfunction]
#[pyo3(signature = (x, /))]
fn matrix_transpose(x: &Object) -> PyResult<PyTensor> {
    make("matrix_transpose", || Ok(ops::matrix_transpose(&value(x)?)?))
}

/// `x` repeated to fill `shape`, with no copy.
///
/// >>> bn.broadcast_to([1, 2], (2, 2)).tolist()
/// [[1, 2], [1, 2]]
#[pyfunction]
#[pyo3(signature = (x, /, shape))]
fn broadcast_to(x: &Object, shape: Shape) -> PyResult<PyTensor> {
    make("broadcast_to", || Ok(value(x)?.broadcast_to(ops::check_sizes(&shape)?)?))
}

/// With a new axis of size 1 at `axis`, or at each of several.
///
/// >>> bn.expand_dims(bn.zeros(3), axis=-1).shape
/// (3, 1)
#[pyfunction]
#[pyo3(signature = (x, /, axis = Ints::one(0)), text_signature = "(x, /, axis=0)")]
fn expand_dims(x: &Object, axis: Ints) -> PyResult<PyTensor> {
    make("expand_dims", || Ok(ops::expand_dims(&value(x)?, &axis)?))
}

/// Without the axes `axis`, which have size 1; by default, without all such axes.
///
/// >>> bn.squeeze(bn.zeros((1, 3, 1)), axis=0).shape
/// (3, 1)
#[pyfunction]
#[pyo3(signature = (x, /, axis = None))]
pub fn squeeze(x: &Object, axis: Option<Ints>) -> PyResult<PyTensor> {
    make("squeeze", || Ok(ops::squeeze(&value(x)?, axis.as_deref())?))
}

/// In reverse along `axis`; by default, along every axis.
///
/// >>> bn.flip([1, 2, 3]).tolist()
/// [3, 2, 1]
#[pyfunction]
#[pyo3(signature = (x, /, axis = None))]
fn flip(x: &Object, axis: Option<Ints>) -> PyResult<PyTensor> {
    make("flip", || Ok(ops::flip(&value(x)?, axis.as_deref())?))
}

/// Tensors joined along an axis that they have. With `axis=None` they are flattened first.
///
/// >>> bn.concat([bn.zeros((2, 1)), bn.ones((2, 3))], axis=1).shape
/// (2, 4)
#[pyfunction]
#[pyo3(signature = (arrays, /, axis = Some(Int(0))), text_signature = "(arrays, /, axis=0)")]
fn concat(arrays: &Object, axis: Option<Int>) -> PyResult<PyTensor> {
    make("concat", || Ok(ops::concat(&values(arrays, Site::DEFAULT)?, axis.map(|axis| axis.0))?))
}

/// Tensors of one shape joined along a new axis.
///
/// >>> bn.stack([bn.zeros(3), bn.ones(3)], axis=1).shape
/// (3, 2)
#[pyfunction]
#[pyo3(signature = (arrays, /, axis = Int(0)), text_signature = "(arrays, /, axis=0)")]
fn stack(arrays: &Object, axis: Int) -> PyResult<PyTensor> {
    make("stack", || Ok(ops::stack(&values(arrays, Site::DEFAULT)?, axis.0)?))
}

/// The entries of `axis` at `indices`, whose axes take its place; by default, of the flattened
/// tensor.
///
/// >>> bn.take([[1, 2], [3, 4]], [1, 1, 0], axis=0).tolist()
/// [[3, 4], [3, 4], [1, 2]]
#[pyfunction]
#[pyo3(signature = (x, indices, /, axis = None))]
pub fn take(x: &Object, indices: &Object, axis: Option<Int>) -> PyResult<PyTensor> {
    make("take", || {
        let site = Site::of([x, indices]);
        Ok(ops::take(&site.value(x)?, &site.index_array(indices)?, axis.map(|axis| axis.0))?)
    })
}

/// For each position, the element along `axis` that `indices`, of the same rank, names there.
///
/// >>> bn.take_along_axis([[1, 2], [3, 4]], [[1], [0]], axis=1).tolist()
/// [[2], [3]]
#[pyfunction]
#[pyo3(signature = (x, indices, /, axis = Int(-1)), text_signature = "(x, indices, /, axis=-1)")]
fn take_along_axis(x: &Object, indices: &Object, axis: Int) -> PyResult<PyTensor> {
    make("take_along_axis", || {
        let site = Site::of([x, indices]);
        Ok(ops::take_along_axis(&site.value(x)?, &site.index_array(indices)?, axis.0)?)
    })
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::export!(m: reshape permute_dims swapaxes moveaxis matrix_transpose broadcast_to
        expand_dims squeeze flip concat stack take take_along_axis);
    Ok(())
}
