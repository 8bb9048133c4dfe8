//! NumPy's method forms. Each is the function of the same name, with NumPy's own argument names.

use burnish_core::{Size, bail, ops};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::{PyTensor, converted};
use crate::arguments::{Int, Integer, Integers, Ints, Object, Site};
use crate::dtypes::{dtype, optional_dtype};
use crate::entry::{Outcome, entry};
use crate::functions::{elementwise, reductions::over, shapes};

/// Sizes or axes, given one by one or as one sequence.
fn spread<T: Integer>(arguments: &Bound<'_, PyTuple>) -> PyResult<Integers<T>> {
    if arguments.len() == 1 { arguments.get_item(0)?.extract() } else { arguments.extract() }
}

/// `np.sum(x)` and the like call the method with `out=None`.
fn refuse_out(out: Option<&Object>) -> Outcome<()> {
    if out.is_some() {
        bail!(Argument, "`out` is not supported; use the result, or `assign` it");
    }
    Ok(())
}

macro_rules! reductions {
    (
        typed: $($typed:ident)+; spreads: $($spread:ident)+; plain: $($plain:ident)+; positions:
        $($position:ident)+
    ) => {
        #[pymethods]
        impl PyTensor {
            $(#[pyo3(signature = (axis = None, dtype = None, *, out = None, keepdims = false))]
            fn $typed(
                &self,
                axis: Option<Ints>,
                dtype: Option<&Object>,
                out: Option<&Object>,
                keepdims: bool,
            ) -> PyResult<PyTensor> {
                self.read(stringify!($typed), |x| {
                    refuse_out(out)?;
                    Ok(ops::$typed(x, over(&axis, keepdims), optional_dtype(dtype)?)?.into())
                })
            })+

            $(#[pyo3(signature = (axis = None, dtype = None, *, out = None, ddof = 0.0,
                keepdims = false))]
            fn $spread(
                &self,
                axis: Option<Ints>,
                dtype: Option<&Object>,
                out: Option<&Object>,
                ddof: f64,
                keepdims: bool,
            ) -> PyResult<PyTensor> {
                self.read(stringify!($spread), |x| {
                    refuse_out(out)?;
                    Ok(ops::$spread(x, over(&axis, keepdims), ddof, optional_dtype(dtype)?)?.into())
                })
            })+

            $(#[pyo3(signature = (axis = None, *, out = None, keepdims = false))]
            fn $plain(
                &self,
                axis: Option<Ints>,
                out: Option<&Object>,
                keepdims: bool,
            ) -> PyResult<PyTensor> {
                self.read(stringify!($plain), |x| {
                    refuse_out(out)?;
                    Ok(ops::$plain(x, over(&axis, keepdims))?.into())
                })
            })+

            $(#[pyo3(signature = (axis = None, *, out = None, keepdims = false))]
            fn $position(
                &self,
                axis: Option<Int>,
                out: Option<&Object>,
                keepdims: bool,
            ) -> PyResult<PyTensor> {
                self.read(stringify!($position), |x| {
                    refuse_out(out)?;
                    Ok(ops::$position(x, axis.map(|axis| axis.0), keepdims)?.into())
                })
            })+
        }
    };
}

reductions! {
    typed: sum prod mean;
    spreads: var std;
    plain: max min any all;
    positions: argmax argmin
}

#[pymethods]
impl PyTensor {
    #[pyo3(signature = (dtype, *, copy = true))]
    fn astype<'py>(
        slf: &Bound<'py, Self>,
        dtype: &Object,
        copy: bool,
    ) -> PyResult<Bound<'py, Self>> {
        entry("astype", || converted(slf, self::dtype(dtype)?, Site::DEFAULT, copy))
    }

    #[pyo3(signature = (*shape))]
    fn reshape(&self, shape: &Bound<'_, PyTuple>) -> PyResult<PyTensor> {
        let shape = spread(shape)?;
        self.map("reshape", |x| ops::reshape(x, &shape))
    }

    /// Puts the axes in the given order, or in reverse. To swap two, use `swapaxes`.
    ///
    /// >>> bn.zeros((2, 3, 4)).transpose(2, 0, 1).shape
    /// (4, 2, 3)
    #[pyo3(signature = (*axes))]
    fn transpose(&self, axes: &Bound<'_, PyTuple>) -> PyResult<PyTensor> {
        if axes.is_empty() || (axes.len() == 1 && axes.get_item(0)?.is_none()) {
            return self.map("transpose", ops::transpose);
        }
        let (is_pair, axes) = (axes.len() == 2, spread::<i64>(axes)?);
        self.map("transpose", |x| match axes[..] {
            [a @ (0 | -2), b @ (1 | -1)] if is_pair && x.rank() == 2 => {
                bail!(
                    Argument,
                    "NumPy reads transpose({a}, {b}) as leaving a matrix as it is, and PyTorch as \
                     swapping its axes; to swap them, use swapaxes({a}, {b}) or .T"
                )
            }
            [a, b] if x.rank() != 2 => {
                bail!(
                    Shape,
                    "expected an order for all {} axes, got two; to swap them, use swapaxes({a}, \
                     {b})",
                    x.rank();
                    shape = x.shape()
                )
            }
            _ => ops::permute_dims(x, &axes),
        })
    }

    fn swapaxes(slf: &Bound<'_, Self>, axis1: Int, axis2: Int) -> PyResult<PyTensor> {
        shapes::swapaxes(slf, axis1, axis2)
    }

    #[pyo3(signature = (axis = None))]
    fn squeeze(slf: &Bound<'_, Self>, axis: Option<Ints>) -> PyResult<PyTensor> {
        shapes::squeeze(slf, axis)
    }

    fn flatten(&self) -> PyResult<PyTensor> {
        self.map("flatten", |x| ops::reshape(x, &[Size::new(-1)]))
    }

    fn ravel(&self) -> PyResult<PyTensor> {
        self.map("ravel", |x| ops::reshape(x, &[Size::new(-1)]))
    }

    #[pyo3(signature = (indices, axis = None))]
    fn take(slf: &Bound<'_, Self>, indices: &Object, axis: Option<Int>) -> PyResult<PyTensor> {
        shapes::take(slf, indices, axis)
    }

    #[pyo3(signature = (min = None, max = None))]
    fn clip(
        slf: &Bound<'_, Self>,
        min: Option<&Object>,
        max: Option<&Object>,
    ) -> PyResult<PyTensor> {
        elementwise::clip(slf, min, max)
    }

    fn round(&self) -> PyResult<PyTensor> {
        self.map("round", ops::round)
    }

    fn conj(&self) -> PyResult<PyTensor> {
        self.map("conj", ops::conj)
    }
}
