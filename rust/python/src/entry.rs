//! The one way into the core: it names the operation, maps errors, and stops panics.

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering};

use burnish_core::{Detail, Error, ErrorKind, device, error};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyException, PyRuntimeWarning};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::dtypes::PyDType;

/// An error of the core's, or an exception that passes through unchanged.
pub enum Failure {
    Core(Error),
    Python(PyErr),
}

pub type Outcome<T> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Failure {
        Failure::Core(error)
    }
}

/// For a callback, whose exception travels through the core and comes out unchanged.
impl From<Failure> for Error {
    fn from(failure: Failure) -> Error {
        match failure {
            Failure::Core(error) => error,
            Failure::Python(error) => Error::carrying(error),
        }
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Failure {
        Failure::Python(error)
    }
}

/// `None` if the attempt was refused. Anything else that it raised, such as an interrupt, passes on.
pub fn attempt<T>(py: Python<'_>, outcome: Result<T, impl Into<Failure>>) -> PyResult<Option<T>> {
    match outcome.map_err(Into::into) {
        Err(Failure::Python(error)) if !error.is_instance_of::<PyException>(py) => Err(error),
        outcome => Ok(outcome.ok()),
    }
}

static PANICS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static PANIC_PLACE: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Runs `f` as the public operation `op`.
#[inline]
pub fn entry<T>(op: &'static str, f: impl FnOnce() -> Outcome<T>) -> PyResult<T> {
    match panic::catch_unwind(AssertUnwindSafe(f)) {
        Ok(Ok(value)) => device::take_warning().map_or(Ok(()), warn).map(|()| value),
        Ok(Err(Failure::Python(error))) => Err(error),
        Ok(Err(Failure::Core(error))) => Err(raise(error.in_op(op))),
        Err(payload) => Err(raise(from_panic(&*payload).in_op(op))),
    }
}

/// Gives this warning of a device's, and any others.
#[cold]
fn warn(first: String) -> PyResult<()> {
    Python::attach(|py| {
        let (warnings, category) = (py.import("warnings")?, py.get_type::<PyRuntimeWarning>());
        let mut texts = std::iter::successors(Some(first), |_| device::take_warning());
        texts.try_for_each(|text| warnings.call_method1("warn", (text, &category)).map(drop))
    })
}

#[cold]
fn from_panic(payload: &(dyn std::any::Any + Send)) -> Error {
    PANICS.fetch_add(1, Ordering::Relaxed);
    let text = payload.downcast_ref::<String>().map(String::as_str);
    let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
    error!(
        Internal,
        "internal error{}: {text}; this is a bug in Burnish, please report it",
        PANIC_PLACE.take()
    )
}

#[cold]
fn raise(error: Error) -> PyErr {
    if let Some(own) = error.carried::<PyErr>() {
        return Python::attach(|py| own.clone_ref(py));
    }
    let class = match error.kind() {
        ErrorKind::Interrupted => return crate::interrupt::exception(),
        ErrorKind::Shape => "ShapeError",
        ErrorKind::Axis => "AxisError",
        ErrorKind::DType => "DTypeError",
        ErrorKind::Index => "IndexOutOfRange",
        ErrorKind::Device => "DeviceError",
        ErrorKind::Trace => "TraceError",
        ErrorKind::OutOfMemory => "OutOfMemory",
        ErrorKind::Overflow => "SizeOverflow",
        ErrorKind::Format => "FormatError",
        ErrorKind::Argument => "ArgumentError",
        ErrorKind::File => "FileError",
        ErrorKind::Internal => "BurnishError",
    };
    Python::attach(|py| {
        let details = PyDict::new(py);
        for (name, detail) in error.details() {
            let value = match detail {
                Detail::Int(number) => number.into_bound_py_any(py)?,
                Detail::Shape(shape) => PyTuple::new(py, shape)?.into_any(),
                Detail::DType(dtype) => PyDType::of(py, *dtype)?.into_any(),
                Detail::Text(text) => text.into_bound_py_any(py)?,
            };
            details.set_item(name, value)?;
        }
        py.import("burnish._errors")?
            .getattr(class)?
            .call1((error.op(), error.reason(), details))
            .map(PyErr::from_value)
    })
    .unwrap_or_else(|failure| failure)
}

/// How many panics have been turned into errors. The tests check that this never rises.
#[pyfunction]
fn panic_count() -> usize {
    PANICS.load(Ordering::Relaxed)
}

/// Panics, so that a test can see what a user would.
#[pyfunction]
fn provoke_panic() -> PyResult<()> {
    entry("provoke_panic", || panic!("provoked"))
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    // This library has its own copy of Rust's runtime, so no other extension's hook is replaced.
    panic::set_hook(Box::new(|info| {
        PANIC_PLACE.set(info.location().map(|place| format!(" at {place}")).unwrap_or_default());
    }));
    crate::gil::register();
    crate::interrupt::register();
    crate::export!(m: panic_count provoke_panic);
    Ok(())
}
