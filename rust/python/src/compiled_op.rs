//! Operations that are written in Python, and that eager code runs as one composite.
//!
//! The Python runs once for each kind of call, under a trace. Later calls find its program by their
//! tensors' types and their other arguments.

use burnish_core::composite::{self, Attribute, Label};
use burnish_core::{Value, bail, device};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};
use smallvec::{SmallVec, smallvec};

use crate::arguments::{Object, Site, values};
use crate::dtypes::PyDType;
use crate::entry::{Outcome, entry};
use crate::functions::kept;
use crate::tensor::PyTensor;
use crate::transforms::tensors;

/// A call with more arguments than this, or with deeper ones, runs its Python.
const MAX_WORDS: usize = 256;
const MAX_DEPTH: usize = 3;

#[derive(Clone, Copy)]
enum Tag {
    Tensor,
    None,
    Bool,
    Int,
    Float,
    Text,
    DType,
    Tuple,
    List,
}

/// A call's tensors, and all else in it as a key.
struct Arguments {
    key: Vec<u64>,
    inputs: SmallVec<[Value; 3]>,
}

impl Arguments {
    fn note(&mut self, tag: Tag, detail: usize) {
        self.key.push((detail as u64) << 8 | tag as u64);
    }

    /// `None` for an argument that no key can stand for.
    fn scan(&mut self, object: &Object, depth: usize) -> Option<()> {
        if let Ok(tensor) = object.cast::<PyTensor>() {
            // A trace would drop the copy that keeps a result from changing with borrowed memory.
            self.inputs.push(tensor.get().0.get().ok().filter(|x| !x.is_borrowed())?);
            self.note(Tag::Tensor, 0);
        } else if object.is_exact_instance_of::<PyInt>() {
            self.note(Tag::Int, 0);
            self.key.push(object.extract::<i64>().ok()? as u64);
        } else if object.is_none() {
            self.note(Tag::None, 0);
        } else if let Ok(flag) = object.cast_exact::<PyBool>() {
            self.note(Tag::Bool, flag.is_true().into());
        } else if let Ok(float) = object.cast_exact::<PyFloat>() {
            self.note(Tag::Float, 0);
            self.key.push(float.value().to_bits());
        } else if let Ok(text) = object.cast_exact::<PyString>() {
            let bytes = text.to_str().ok()?.as_bytes();
            self.note(Tag::Text, bytes.len());
            let word = |part: &[u8]| part.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
            self.key.extend(bytes.chunks(8).map(word));
        } else if let Ok(dtype) = object.cast_exact::<PyDType>() {
            self.note(Tag::DType, dtype.get().0 as usize);
        } else if let Ok(tuple) = object.cast_exact::<PyTuple>() {
            self.note(Tag::Tuple, tuple.len());
            let inner = (depth < MAX_DEPTH).then_some(depth + 1)?;
            tuple.iter_borrowed().try_for_each(|item| self.scan(&item, inner))?;
        } else {
            let list = object.cast_exact::<PyList>().ok().filter(|_| depth < MAX_DEPTH)?;
            self.note(Tag::List, list.len());
            list.iter().try_for_each(|item| self.scan(&item, depth + 1))?;
        }
        (self.key.len() <= MAX_WORDS).then_some(())
    }
}

/// `object` with the next of `handles` in the place of each of its tensors.
fn replaced<'py>(
    object: Object<'py>,
    handles: &mut std::slice::Iter<Bound<'py, PyTensor>>,
) -> PyResult<Object<'py>> {
    let (py, is_list) = (object.py(), object.is_exact_instance_of::<PyList>());
    if object.is_instance_of::<PyTensor>() {
        return Ok(handles.next().expect("each has been scanned").clone().into_any());
    } else if !is_list && !object.is_exact_instance_of::<PyTuple>() {
        return Ok(object);
    }
    let items = object.try_iter()?.map(|item| replaced(item?, handles));
    let items = items.collect::<PyResult<Vec<_>>>()?;
    if is_list { items.into_bound_py_any(py) } else { Ok(PyTuple::new(py, items)?.into_any()) }
}

/// `function` has no effect, and its result follows from its arguments alone. That is one tensor,
/// or several that `gather` makes of a list.
#[pyclass(frozen, module = "burnish._core")]
struct CompiledOp {
    name: &'static str,
    /// It tells functions of one name apart.
    number: u64,
    function: Py<PyAny>,
    gather: Option<Py<PyAny>>,
}

impl CompiledOp {
    fn arguments(&self, args: &Bound<PyTuple>, kwargs: &Bound<PyDict>) -> Option<Arguments> {
        let mut found = Arguments { key: Vec::with_capacity(16), inputs: SmallVec::new() };
        // A list among the arguments may become a tensor on the default device.
        let default =
            device::known_default().map(|it| (it.kind as u64) << 16 | u64::from(it.index));
        found.key.extend([self.number, default.unwrap_or(u64::MAX)]);
        found.scan(args, 0)?;
        kwargs.iter().try_for_each(|(name, x)| found.scan(&name, 0).and(found.scan(&x, 1)))?;
        (!found.inputs.is_empty()).then_some(found)
    }

    fn define(
        &self,
        args: &Bound<PyTuple>,
        kwargs: &Bound<PyDict>,
        inputs: &[Value],
    ) -> Outcome<Vec<Value>> {
        let py = args.py();
        let handles = tensors(inputs.iter().cloned()).into_iter().map(|it| Bound::new(py, it));
        let handles = handles.collect::<PyResult<Vec<_>>>()?;
        let (mut rest, own_kwargs) = (handles.iter(), PyDict::new(py));
        let own_args = replaced(args.clone().into_any(), &mut rest)?;
        for (name, value) in kwargs {
            own_kwargs.set_item(name, replaced(value, &mut rest)?)?;
        }
        let own_args = own_args.cast_into::<PyTuple>().map_err(PyErr::from)?;
        let result = self.function.bind(py).call(own_args, Some(&own_kwargs))?;
        let is_kept = |(handle, input): (&Bound<PyTensor>, _)| {
            !result.is(handle) && handle.get().0.get().is_ok_and(|now| now.is(input))
        };
        if !handles.iter().zip(inputs).all(is_kept) {
            bail!(Trace, "it writes to an argument, or returns one");
        }
        match (&self.gather, result.cast::<PyTensor>()) {
            (None, Ok(tensor)) => Ok(vec![tensor.get().0.get()?]),
            (Some(_), Err(_)) => values(&result, Site::DEFAULT),
            _ => bail!(Trace, "it returns another kind of result"),
        }
    }
}

#[pymethods]
impl CompiledOp {
    #[new]
    fn new(name: &str, function: Py<PyAny>, gather: Option<Py<PyAny>>) -> CompiledOp {
        static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        let number = NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        CompiledOp { name: kept(name), number, function, gather }
    }

    /// Whatever cannot be traced, bad arguments included, is left to the function itself.
    #[pyo3(signature = (args, kwargs, /))]
    fn run<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: &Bound<'py, PyDict>,
    ) -> PyResult<Object<'py>> {
        let (py, plain) = (args.py(), || self.function.bind(args.py()).call(args, Some(kwargs)));
        let found = (!burnish_core::is_tracing()).then(|| self.arguments(args, kwargs));
        let Some(Arguments { key, inputs }) = found.flatten() else { return plain() };
        let label =
            Label { name: self.name, attributes: smallvec![("call", Attribute::Words(key))] };
        let inputs: SmallVec<[&Value; 3]> = inputs.iter().collect();
        let define = |inputs: &[Value]| Ok(self.define(args, kwargs, inputs)?);
        match entry(self.name, || Ok(composite::composite_of_several(label, &inputs, define)?)) {
            Ok(mut results) => match &self.gather {
                Some(gather) => gather.bind(py).call1((tensors(results),)),
                None => PyTensor::from(results.swap_remove(0)).into_bound_py_any(py),
            },
            Err(error) if error.is_instance_of::<PyException>(py) => plain(),
            Err(interrupt) => Err(interrupt),
        }
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.function).and_then(|()| visit.call(&self.gather))
    }
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    m.add_class::<CompiledOp>()
}
