//! What the Python side of `vmap`, the loops, `checkpoint`, `custom_vjp` and the collectives calls. Each function
//! here and each callback takes and gives flat lists of tensors.

use std::sync::Arc;

use burnish_core::calls::{self, Forward, Rule};
use burnish_core::composite::{self, Attribute, Label};
use burnish_core::{Result, Value, batch, device};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyString};

use crate::arguments::{Int, Length, Object, Shape, Site, is_sequence, value, values};
use crate::entry::{Outcome, entry};
use crate::functions::kept;
use crate::gil::with_gil;
use crate::tensor::PyTensor;
use crate::transforms::tensors;

/// Runs a callback. The user's exception, if any, travels through the core unchanged.
fn guest<T>(f: impl FnOnce(Python) -> Outcome<T>) -> Result<T> {
    Ok(Python::attach(f)?)
}

fn handles(values: &[Value]) -> Vec<PyTensor> {
    tensors(values.iter().cloned())
}

fn listed(objects: &Object) -> Outcome<Vec<Value>> {
    values(objects, Site::DEFAULT)
}

fn call(function: &Object, args: &[Value]) -> Result<Vec<Value>> {
    guest(|_| listed(&function.call1((handles(args),))?))
}

/// `function` returns its results and an axis, or None, for each.
#[pyfunction]
#[pyo3(signature = (function, inputs, axes, size, /))]
fn vmap(
    function: &Object,
    inputs: &Object,
    axes: Vec<Int>,
    size: Option<Length>,
) -> PyResult<Vec<PyTensor>> {
    entry("vmap", || {
        let inputs: Vec<_> =
            listed(inputs)?.into_iter().zip(axes.iter().map(|axis| axis.0)).collect();
        let mapped = |examples: &[Value]| {
            guest(|_| {
                let (results, axes): (Object, Vec<Option<Int>>) =
                    function.call1((handles(examples),))?.extract()?;
                Ok(listed(&results)?
                    .into_iter()
                    .zip(axes.iter().map(|axis| axis.map(|axis| axis.0)))
                    .collect())
            })
        };
        Ok(tensors(batch::vmap(&inputs, size.map(|it| it.0), mapped)?))
    })
}

/// `function` takes the carry and then the slices, and gives the carry and then its outputs.
#[pyfunction]
#[pyo3(signature = (function, init, xs, length, reverse, /))]
fn scan(
    function: &Object,
    init: &Object,
    xs: &Object,
    length: Option<Length>,
    reverse: bool,
) -> PyResult<Vec<PyTensor>> {
    entry("scan", || {
        Ok(tensors(calls::scan(
            &listed(init)?,
            &listed(xs)?,
            length.map(|it| it.0),
            reverse,
            |x| call(function, x),
        )?))
    })
}

/// The branches take an empty list.
#[pyfunction]
#[pyo3(signature = (condition, if_true, if_false, /))]
fn cond(condition: &Object, if_true: &Object, if_false: &Object) -> PyResult<Vec<PyTensor>> {
    entry("cond", || {
        Ok(tensors(calls::cond(&value(condition)?, || call(if_true, &[]), || call(if_false, &[]))?))
    })
}

/// `test` gives one tensor, not a list.
#[pyfunction]
#[pyo3(signature = (test, step, init, /))]
fn while_loop(test: &Object, step: &Object, init: &Object) -> PyResult<Vec<PyTensor>> {
    entry("while_loop", || {
        let holds = |carry: &[Value]| guest(|_| value(&test.call1((handles(carry),))?));
        Ok(tensors(calls::while_loop(&listed(init)?, holds, |carry| call(step, carry))?))
    })
}

/// `function` takes an empty list.
#[pyfunction]
#[pyo3(signature = (function, /))]
fn checkpoint(function: &Object) -> PyResult<Vec<PyTensor>> {
    entry("checkpoint", || Ok(tensors(calls::checkpoint(|| call(function, &[]))?)))
}

fn attribute(value: &Object) -> PyResult<Attribute> {
    Ok(if value.is_none() {
        Attribute::None
    } else if let Ok(flag) = value.cast::<PyBool>() {
        flag.is_true().into()
    } else if let Ok(float) = value.cast::<PyFloat>() {
        float.value().into()
    } else if let Ok(text) = value.cast::<PyString>() {
        kept(&text.to_cow()?).into()
    } else if is_sequence(value) {
        (*value.extract::<Shape>()?).into()
    } else {
        value.extract::<Length>()?.0.into()
    })
}

/// Applies a named composite. `name`, `attributes` and the types of `inputs` have to decide all that
/// `define` does, and it may use no other tensor. Texts have to be constants of the package.
#[pyfunction]
#[pyo3(name = "composite", signature = (name, attributes, define, inputs, /))]
fn apply_composite(
    name: &str,
    attributes: &Bound<'_, PyDict>,
    define: &Object,
    inputs: &Object,
) -> PyResult<Vec<PyTensor>> {
    let name = kept(name);
    entry(name, || {
        let read = |(key, value): (Object, Object)| {
            Ok((kept(&key.extract::<String>()?), attribute(&value)?))
        };
        let label =
            Label { name, attributes: attributes.iter().map(read).collect::<PyResult<_>>()? };
        let inputs = listed(inputs)?;
        let inputs: Vec<&Value> = inputs.iter().collect();
        Ok(tensors(composite::composite_of_several(label, &inputs, |inputs| call(define, inputs))?))
    })
}

struct UserRule {
    primal: Py<PyAny>,
    forward: Py<PyAny>,
}

impl Rule for UserRule {
    fn is_users(&self) -> bool {
        true
    }

    fn primal(&self, args: &[Value]) -> Result<Vec<Value>> {
        Python::attach(|py| call(self.primal.bind(py), args))
    }

    fn forward(&self, args: &[Value]) -> Result<Forward> {
        guest(|py| {
            let given = self.forward.bind(py).call1((handles(args),))?;
            let (outputs, residuals, backward): (Object, Object, Py<PyAny>) = given.extract()?;
            let devices: Vec<_> = args.iter().map(Value::device).collect();
            let backward = move |residuals: &[Value], cotangents: &[Value], _: &[bool]| {
                guest(|py| {
                    let gradients =
                        backward.bind(py).call1((handles(residuals), handles(cotangents)))?;
                    let gradients: Vec<Option<Object>> = gradients.extract()?;
                    let read = |(gradient, &device): (&Option<Object>, _)| {
                        gradient
                            .as_ref()
                            .map(|gradient| Site::at(device).value(gradient))
                            .transpose()
                    };
                    gradients.iter().zip(&devices).map(read).collect()
                })
            };
            Ok(Forward {
                outputs: listed(&outputs)?,
                residuals: listed(&residuals)?,
                backward: Arc::new(backward),
            })
        })
    }
}

/// `forward` gives the outputs, the residuals, and a function from the residuals and the outputs'
/// cotangents to a cotangent, or None, for each argument.
#[pyfunction]
#[pyo3(signature = (primal, forward, args, /))]
fn custom(primal: Py<PyAny>, forward: Py<PyAny>, args: &Object) -> PyResult<Vec<PyTensor>> {
    entry("custom_vjp", || {
        Ok(tensors(calls::custom(Arc::new(UserRule { primal, forward }), &listed(args)?)?))
    })
}

/// `function` takes `inputs` and gives tensors of the types of `like`, now or at each replay.
#[pyfunction]
#[pyo3(signature = (name, function, inputs, like, /))]
fn host_call(
    name: String,
    function: Py<PyAny>,
    inputs: &Object,
    like: &Object,
) -> PyResult<Vec<PyTensor>> {
    entry("distributed", || {
        let function = move |args: &[Value]| with_gil(|py| call(function.bind(py), args));
        Ok(tensors(calls::host_call(name, Box::new(function), &listed(inputs)?, &listed(like)?)?))
    })
}

/// `function` takes the stream, and the addresses of `inputs` and of the results, which it fills.
#[pyfunction]
#[pyo3(signature = (function, inputs, like, /))]
fn on_cuda_stream(function: Py<PyAny>, inputs: &Object, like: &Object) -> PyResult<Vec<PyTensor>> {
    entry("distributed", || {
        let queue = |stream: usize, reads: &[u64], writes: &[u64]| {
            guest(|py| Ok(function.call1(py, (stream, reads, writes)).map(drop)?))
        };
        Ok(tensors(device::on_cuda_stream(&listed(inputs)?, &listed(like)?, queue)?))
    })
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::export!(m: vmap scan cond while_loop checkpoint apply_composite custom host_call on_cuda_stream);
    Ok(())
}
