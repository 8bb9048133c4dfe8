//! The ways out of a tensor: NumPy, Python numbers, bytes, text, copies and pickles.

use burnish_core::{DType, Device, Kind, Number, Tuple, Value, autodiff, bail, device, error};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyComplex, PyDict, PyInt, PyTuple, PyType};

use super::PyTensor;
use crate::arguments::{Int, Object};
use crate::arrays::{export, numpy};
use crate::entry::{Outcome, entry};

/// The version of the arguments that a pickle passes to `unpickle`.
const PICKLE_VERSION: u32 = 1;

fn item<'py>(py: Python<'py>, x: &Value) -> Outcome<Object<'py>> {
    Ok(match x.item()? {
        Number::Bool(x) => x.into_bound_py_any(py)?,
        Number::Int(x) => x.into_bound_py_any(py)?,
        Number::Float(x) => x.into_bound_py_any(py)?,
        Number::Complex(x, y) => PyComplex::from_doubles(py, x, y).into_any(),
    })
}

fn real(x: &Value) -> Outcome<&Value> {
    if x.dtype().is_complex() {
        bail!(DType, "expected a real number, got {}; take its `real` or its abs", x.dtype());
    }
    Ok(x)
}

/// Another library's array, or a Python number, would be a constant to `grad` and `backward`.
/// `is_lenient` lets out what only `backward` is watching, so that weights can be looked at or stored.
pub fn check_exportable(x: &Value, is_lenient: bool, to: &str) -> Outcome<()> {
    if autodiff::is_differentiated(x) || (!is_lenient && autodiff::is_recorded(x)) {
        bail!(
            Trace,
            "{to} would cut this tensor's gradient in silence; use Burnish's functions, or say that \
             it is a constant with bn.stop_gradient(x), x.item() or x.numpy()"
        );
    }
    Ok(())
}

/// An array for Python's numbers or for text, which needs no NumPy type for bfloat16.
fn printable<'py>(py: Python<'py>, x: &Value) -> Outcome<Object<'py>> {
    if x.dtype() == DType::BF16 { export(py, &x.copy_as(DType::F32)?) } else { export(py, x) }
}

fn bytes<'py>(py: Python<'py>, x: &Value) -> Outcome<Bound<'py, PyBytes>> {
    Ok(PyBytes::new(py, x.to_contiguous_host()?.bytes().expect("made contiguous")))
}

/// An instance of `class` on `value`, made without the subclass's own constructor.
fn instance<'py>(
    class: &Bound<'py, PyType>,
    value: Value,
    requires_grad: bool,
) -> PyResult<Object<'py>> {
    let options = [("requires_grad", requires_grad)].into_py_dict(class.py())?;
    class.py().get_type::<PyTensor>().call_method(
        "__new__",
        (class, PyTensor::from(value)),
        Some(&options),
    )
}

/// A new handle of the same class on the same value, with no attributes yet.
fn twin<'py>(tensor: &Bound<'py, PyTensor>) -> PyResult<Object<'py>> {
    tensor
        .get()
        .read("copy", |x| Ok(instance(&tensor.get_type(), x.owned()?, tensor.get().0.is_leaf())?))
}

#[pymethods]
impl PyTensor {
    /// A writable NumPy copy. `np.asarray(x)` gives a read-only array, with no copy on the CPU.
    ///
    /// >>> bn.arange(3).numpy()
    /// array([0, 1, 2])
    fn numpy<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.read("numpy", |x| copied(&export(py, x)?, "copy", x))
    }

    /// The only element, as a Python number.
    fn item<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.read("item", |x| item(py, x))
    }

    /// The elements as nested lists of Python numbers.
    fn tolist<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.read("tolist", |x| copied(&printable(py, x)?, "tolist", x))
    }

    /// The elements' bytes, in row-major order.
    fn tobytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        self.read("tobytes", |x| bytes(py, x))
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<&Object<'py>>,
        copy: Option<bool>,
    ) -> PyResult<Object<'py>> {
        self.read("asarray", |x| {
            check_exportable(x, self.0.is_leaf(), "NumPy")?;
            if copy == Some(false) && x.device() != Device::CPU {
                bail!(Argument, "copy=False cannot read a tensor on {}", x.device());
            }
            let array = export(py, x)?;
            if dtype.is_none() && copy != Some(true) {
                return Ok(array);
            }
            let converted = numpy(py)?.call_method1("asarray", (&array, dtype))?;
            match (copy, converted.getattr("dtype")?.eq(array.getattr("dtype")?)?) {
                (Some(false), false) => {
                    bail!(Argument, "copy=False cannot change the dtype from {}", x.dtype())
                }
                (Some(true), true) => Ok(converted.call_method0("copy")?),
                _ => Ok(converted),
            }
        })
    }

    fn __bool__(&self) -> PyResult<bool> {
        self.read("bool", |x| {
            if x.numel() != 1 {
                bail!(
                    Shape,
                    "the truth of a tensor of shape {} is ambiguous; use any() or all()",
                    Tuple(x.shape());
                    shape = x.shape()
                );
            }
            Ok(!x.item()?.is_zero())
        })
    }

    fn __int__<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.read("int", |x| Ok(py.get_type::<PyInt>().call1((item(py, real(x)?)?,))?))
    }

    fn __float__(&self) -> PyResult<f64> {
        self.read("float", |x| {
            let number = real(x)?.item()?.to_f64();
            check_exportable(x, false, "`float` or `math`").map(|()| number)
        })
    }

    fn __complex__<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.read("complex", |x| {
            let number = py.get_type::<PyComplex>().call1((item(py, x)?,))?;
            check_exportable(x, false, "`complex` or `cmath`").map(|()| number)
        })
    }

    fn __index__<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.read("index", |x| {
            if x.dtype().kind() != Kind::Int || x.rank() != 0 {
                bail!(
                    DType,
                    "only an integer tensor with no axes can be used as an integer, got {x}"
                );
            }
            item(py, x)
        })
    }

    /// With a format, as in `f"{loss:.3f}"`, it shows the only element.
    #[pyo3(signature = (spec, /))]
    fn __format__<'py>(slf: &Bound<'py, Self>, spec: &str) -> PyResult<Object<'py>> {
        if spec.is_empty() {
            return slf.str().map(Bound::into_any);
        }
        slf.get().read("format", |x| Ok(item(slf.py(), x)?.call_method1("__format__", (spec,))?))
    }

    fn __repr__(slf: &Bound<'_, Self>) -> PyResult<String> {
        let (py, name) = (slf.py(), slf.get_type().name()?.extract::<String>()?);
        entry("repr", || {
            let Ok(x) = slf.get().0.get() else { return Ok(format!("{name}(<freed>)")) };
            let elements = if x.is_traced() {
                "<traced>".into()
            } else {
                let options =
                    [("separator", ", "), ("prefix", &format!("{name}("))].into_py_dict(py)?;
                numpy(py)?
                    .call_method("array2string", (printable(py, &x)?,), Some(&options))?
                    .extract::<String>()?
            };
            let hides_shape = x.is_traced() || x.numel() == 0 || elements.contains("...");
            let shape =
                if hides_shape { format!(", shape={}", Tuple(x.sizes())) } else { String::new() };
            let records = if slf.get().0.is_leaf() { ", requires_grad=True" } else { "" };
            let place = match x.device() {
                Device::CPU => String::new(),
                device => format!(", device='{device}'"),
            };
            Ok(format!("{name}({elements}{shape}, dtype={}{place}{records})", x.dtype()))
        })
    }

    fn __copy__<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        let twin = twin(slf)?;
        if let Some(attributes) = slf.getattr_opt("__dict__")? {
            twin.getattr("__dict__")?.call_method1("update", (attributes,))?;
        }
        Ok(twin)
    }

    #[pyo3(signature = (memo, /))]
    fn __deepcopy__<'py>(
        slf: &Bound<'py, Self>,
        memo: &Bound<'py, PyDict>,
    ) -> PyResult<Object<'py>> {
        let twin = twin(slf)?;
        memo.set_item(slf.as_ptr() as usize, &twin)?;
        if let Some(attributes) = slf.getattr_opt("__dict__")? {
            let copied = slf.py().import("copy")?.call_method1("deepcopy", (attributes, memo))?;
            twin.getattr("__dict__")?.call_method1("update", (copied,))?;
        }
        Ok(twin)
    }

    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        let py = slf.py();
        slf.get().read("pickle", |x| {
            check_exportable(x, true, "a pickle")?;
            let shape = PyTuple::new(py, x.shape())?;
            let arguments = (
                PICKLE_VERSION,
                slf.get_type(),
                bytes(py, x)?,
                shape,
                x.dtype().name(),
                slf.get().0.is_leaf(),
            );
            let function = py.import("burnish._core")?.getattr("unpickle")?;
            Ok((function, arguments, slf.getattr_opt("__dict__")?).into_bound_py_any(py)?)
        })
    }
}

/// Rebuilds a pickled tensor. Stored pickles name this function, so its name stays.
#[pyfunction]
#[pyo3(signature = (version, *arguments))]
fn unpickle<'py>(version: Int, arguments: &Bound<'py, PyTuple>) -> PyResult<Object<'py>> {
    entry("unpickle", || {
        let Int(version) = version;
        if version != i64::from(PICKLE_VERSION) {
            bail!(
                Format,
                "this pickle has version {version}, and this Burnish reads {PICKLE_VERSION}; \
                 upgrade Burnish"
            );
        }
        let (class, data, shape, dtype, requires_grad): (
            Bound<PyType>,
            Bound<PyBytes>,
            Vec<usize>,
            Object,
            bool,
        ) = arguments
            .extract()
            .map_err(|cause: PyErr| error!(Format, "this tensor's pickle is damaged: {cause}"))?;
        let dtype = crate::dtypes::dtype(&dtype)?;
        let value = Value::from_bytes(data.as_bytes(), &shape, dtype, device::home_for(dtype)?)?;
        Ok(instance(&class, value, requires_grad)?)
    })
}

/// What NumPy's `method` makes of an array that shows `x`, which may be a huge broadcast view.
fn copied<'py>(array: &Object<'py>, method: &str, x: &Value) -> Outcome<Object<'py>> {
    match array.call_method0(method) {
        Err(cause) if cause.is_instance_of::<PyMemoryError>(array.py()) => {
            bail!(OutOfMemory, "a copy of {x} does not fit in the host's memory"; shape = x.shape())
        }
        result => Ok(result?),
    }
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::export!(m: unpickle);
    Ok(())
}
