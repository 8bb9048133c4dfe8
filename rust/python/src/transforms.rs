//! What the Python side of `grad` calls. These see flat lists of tensors, not trees.

use burnish_core::autodiff::{self, Primal};
use burnish_core::{Tensor, Value, jit};
use pyo3::prelude::*;

use crate::arguments::{Object, Operand, Site, values};
use crate::entry::{Outcome, entry};
use crate::tensor::PyTensor;

pub fn handles(tensors: &[Bound<'_, PyTensor>]) -> Vec<Tensor> {
    tensors.iter().map(|tensor| tensor.get().0.clone()).collect()
}

pub fn tensors(values: impl IntoIterator<Item = Value>) -> Vec<PyTensor> {
    values.into_iter().map(PyTensor::from).collect()
}

/// Calls `function` with a list of tensors. It returns a list of results, and anything else.
pub fn call_flat<'py>(
    function: &Object<'py>,
    args: &[Tensor],
) -> Outcome<(Vec<Value>, Object<'py>)> {
    let args: Vec<PyTensor> = args.iter().cloned().map(PyTensor).collect();
    let (results, extra): (Object, Object) = function.call1((args,))?.extract()?;
    Ok((values(&results, Site::DEFAULT)?, extra))
}

/// A recorded function, ready to be differentiated.
#[pyclass(frozen, module = "burnish._core")]
struct Pullback(autodiff::Pullback);

#[pymethods]
impl Pullback {
    fn outputs(&self) -> Vec<PyTensor> {
        tensors(self.0.outputs().iter().cloned().map(autodiff::release))
    }

    /// The gradients, for a cotangent for each output.
    fn call(&self, cotangents: &Object) -> PyResult<Vec<PyTensor>> {
        entry("vjp", || {
            let given = cotangents.try_iter()?.zip(self.0.outputs());
            let given = given.map(|(given, output)| Site::beside(output).value(&given?));
            Ok(tensors(self.0.call(&given.collect::<Outcome<Vec<_>>>()?)?))
        })
    }

    /// Whether the outputs were computed from each primal. It has to come before `gradient`.
    fn reached(&self) -> Vec<bool> {
        self.0.reached()
    }

    /// The gradients of the one scalar output.
    fn gradient(&self) -> PyResult<Vec<PyTensor>> {
        entry("grad", || Ok(tensors(self.0.gradient()?)))
    }
}

/// Records `function`. Each primal is a tensor, and whether it is a module's parameter.
#[pyfunction]
fn record<'py>(
    function: &Object<'py>,
    primals: Vec<(Bound<'py, PyTensor>, bool)>,
) -> PyResult<(Pullback, Object<'py>)> {
    entry("grad", || {
        let primal = |(tensor, is_parameter): &(Bound<PyTensor>, bool)| {
            (if *is_parameter { Primal::Parameter } else { Primal::Argument })(
                tensor.get().0.clone(),
            )
        };
        let primals: Vec<_> = primals.iter().map(primal).collect();
        let (pullback, extra) = autodiff::vjp(&primals, |args| call_flat(function, args))?;
        Ok((Pullback(pullback), extra))
    })
}

/// The same value, without the history that no open transform needs.
#[pyfunction]
#[pyo3(signature = (x, /))]
fn release(x: &PyTensor) -> PyResult<PyTensor> {
    entry("grad", || Ok(autodiff::release(x.0.get()?).into()))
}

/// What `Grads` files a tensor's gradient under.
#[pyfunction]
#[pyo3(signature = (x, /))]
fn gradient_key(x: &PyTensor) -> u64 {
    x.0.gradient_key()
}

/// Gives a handle a value of any shape, dtype or device.
#[pyfunction]
#[pyo3(signature = (handle, value, /))]
fn rebind(handle: &PyTensor, value: &PyTensor) -> PyResult<()> {
    entry("to", || Ok(handle.0.rebind(&value.0.get()?)?))
}

/// Assigns every value or, if one does not fit its handle, none.
#[pyfunction]
#[pyo3(signature = (handles, values, /))]
fn assign_all(handles: Vec<Bound<'_, PyTensor>>, values: Vec<Object>) -> PyResult<()> {
    entry("assign", || {
        assert_eq!(handles.len(), values.len(), "one value for each handle");
        let values =
            values.iter().zip(&handles).map(|(new, old)| Operand::for_storing(new, old.get()));
        let values = values.collect::<Outcome<Vec<_>>>()?;
        let pairs =
            handles.iter().zip(&values).map(|(handle, value)| (&handle.get().0, value.term()));
        Ok(Tensor::assign_all(&pairs.collect::<Vec<_>>())?)
    })
}

/// A copy of each handle, all of one instant.
#[pyfunction]
#[pyo3(signature = (handles, /))]
fn copy_all(handles: Vec<Bound<'_, PyTensor>>) -> PyResult<Vec<PyTensor>> {
    entry("copy", || {
        let values = Tensor::get_all(&self::handles(&handles))?;
        values.iter().map(|value| Ok(value.owned()?.into())).collect()
    })
}

/// Whether two handles hold the very same value. It reads no element.
#[pyfunction]
#[pyo3(signature = (a, b, /))]
fn same_value(a: &PyTensor, b: &PyTensor) -> bool {
    a.0.get().is_ok_and(|a| b.0.get().is_ok_and(|b| a.is(&b)))
}

/// Calls `function` outside any trace or gradient scope of this thread.
#[pyfunction]
#[pyo3(signature = (function, /))]
fn untraced<'py>(function: &Object<'py>) -> PyResult<Object<'py>> {
    burnish_core::untraced(|| function.call0())
}

/// Whether `jit` is tracing on this thread.
#[pyfunction]
fn is_tracing() -> bool {
    burnish_core::is_tracing()
}

/// Whether this thread is inside a transform.
#[pyfunction]
fn in_transform() -> bool {
    jit::in_transform()
}

/// Whether a tensor stands for the values of a trace or of a batch, and so cannot be read.
#[pyfunction]
#[pyo3(signature = (x, /))]
fn is_traced(x: &PyTensor) -> bool {
    x.0.get().is_ok_and(|value| value.is_traced())
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    m.add_class::<Pullback>()?;
    crate::export!(m: record release gradient_key rebind assign_all copy_all same_value untraced is_tracing
        in_transform is_traced);
    Ok(())
}
