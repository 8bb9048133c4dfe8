//! `Tensor`: its attributes, and what it does as a handle.

mod methods;
mod operators;
pub mod reading;

use burnish_core::{DType, Tensor, Value, autodiff, bail, device, ops};
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple, PyType};

use crate::arguments::{Object, Operand, Site};
use crate::devices::{PyDevice, existing};
use crate::dtypes::{self, PyDType};
use crate::entry::{Outcome, attempt, entry};
use crate::sizes;

/// A handle on an immutable array. Make one with `asarray` or a creation function.
///
/// `x[i] = v`, `x += v` and `x.assign(v)` give the handle a new value of the same shape and dtype.
/// Unlike in NumPy, a slice taken earlier keeps the old value.
///
/// >>> x = bn.asarray([1.0, 2.0, 3.0])
/// >>> head = x[:2]
/// >>> x[0] = 9
/// >>> x, head
/// (Tensor([9., 2., 3.], dtype=float32), Tensor([1., 2.], dtype=float32))
#[pyclass(frozen, subclass, weakref, name = "Tensor", module = "burnish")]
pub struct PyTensor(pub Tensor);

impl From<Value> for PyTensor {
    fn from(value: Value) -> PyTensor {
        PyTensor(Tensor::new(value))
    }
}

/// Runs `f` as the public operation `op`, which gives a new tensor.
#[inline]
pub fn make(op: &'static str, f: impl FnOnce() -> Outcome<Value>) -> PyResult<PyTensor> {
    entry(op, || f().map(PyTensor::from))
}

impl PyTensor {
    /// A tensor that has been freed has none, and fails when it is read.
    pub fn site(&self) -> Site {
        self.0.get().map_or(Site::DEFAULT, |value| Site::beside(&value))
    }

    /// Runs `f` on the value, as the public operation `op`.
    pub fn read<T>(&self, op: &'static str, f: impl FnOnce(&Value) -> Outcome<T>) -> PyResult<T> {
        entry(op, || f(&self.0.get()?))
    }

    /// As [`Self::read`], for an operation that gives a new tensor.
    fn map(
        &self,
        op: &'static str,
        f: impl FnOnce(&Value) -> burnish_core::Result<Value>,
    ) -> PyResult<PyTensor> {
        make(op, || Ok(f(&self.0.get()?)?))
    }
}

/// Refuses a write to a tensor that nothing but the current expression refers to.
fn check_lasting(tensor: &Bound<'_, PyTensor>) -> Outcome<()> {
    // SAFETY: the pointer is to a live object.
    if unsafe { pyo3::ffi::Py_REFCNT(tensor.as_ptr()) } > 1 {
        return Ok(());
    }
    // From Python 3.14, loading a local variable does not count as a reference.
    if tensor.py().version_info() >= (3, 14) {
        let frame = tensor.py().import("sys")?.call_method0("_getframe")?;
        for local in frame.getattr("f_locals")?.call_method0("values")?.try_iter()? {
            if local?.is(tensor) {
                return Ok(());
            }
        }
    }
    bail!(
        Argument,
        "this write would vanish: a slice or a transpose is a new tensor, not a window on the old \
         one; index once, as in x[i, j] = v for x[i][j] = v, or x[:, 0] = v for x.T[0] = v"
    )
}

/// `x` itself if it already has `dtype` and is at `site`, and no copy is asked for.
pub fn converted<'py>(
    x: &Bound<'py, PyTensor>,
    dtype: DType,
    site: Site,
    copy: bool,
) -> Outcome<Bound<'py, PyTensor>> {
    let value = x.get().0.get()?;
    let target = site.device.unwrap_or(value.device());
    if (value.dtype(), value.device()) == (dtype, target) && !copy {
        return Ok(x.clone());
    }
    let new = match device::supports(target, value.dtype())? {
        true => value.to_device(target)?.cast(dtype)?,
        false => value.cast(dtype)?.to_device(target)?,
    };
    Ok(Bound::new(x.py(), PyTensor::from(new.owned()?))?)
}

#[pymethods]
impl PyTensor {
    #[new]
    #[classmethod]
    #[pyo3(signature = (data, *, requires_grad = false))]
    fn new(class: &Bound<'_, PyType>, data: &Object, requires_grad: bool) -> PyResult<PyTensor> {
        entry("Tensor", || {
            let mut value = match data.cast::<PyTensor>() {
                Ok(tensor) => tensor.get().0.get()?,
                Err(_) => crate::arrays::import(data, None, None, Site::DEFAULT)?,
            };
            // `backward` does not know parameters. `grad` sees through one, as through any copy.
            if !class.is(class.py().get_type::<PyTensor>()) {
                value = autodiff::without_backward(value);
            }
            Ok(PyTensor(if requires_grad {
                Tensor::requiring_grad(value)?
            } else {
                Tensor::new(value)
            }))
        })
    }

    /// Makes NumPy's operators leave `array + tensor` to us.
    #[classattr]
    #[pyo3(name = "__array_priority__")]
    const ARRAY_PRIORITY: i32 = 1000;

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        self.read("shape", |x| {
            if !x.sizes().iter().any(|size| size.is_free()) {
                return Ok(PyTuple::new(py, x.shape())?);
            }
            let sizes = x.sizes().iter().map(|&size| sizes::to_python(py, size));
            Ok(PyTuple::new(py, sizes.collect::<PyResult<Vec<_>>>()?)?)
        })
    }

    #[getter]
    fn ndim(&self) -> PyResult<usize> {
        self.read("ndim", |x| Ok(x.rank()))
    }

    /// The number of elements.
    #[getter]
    fn size<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.read("size", |x| Ok(sizes::to_python(py, x.size())?))
    }

    #[getter]
    fn nbytes<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.read("nbytes", |x| Ok(sizes::to_python(py, x.size() * x.dtype().size())?))
    }

    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDType>> {
        self.read("dtype", |x| Ok(PyDType::of(py, x.dtype())?))
    }

    #[getter]
    fn device(&self) -> PyResult<PyDevice> {
        self.read("device", |x| Ok(PyDevice(x.device())))
    }

    /// Whether operations on it are recorded for a gradient.
    #[getter]
    fn requires_grad(&self) -> PyResult<bool> {
        self.read("requires_grad", |x| Ok(autodiff::is_tracked(x)))
    }

    /// The tensor with its axes in reverse.
    #[getter(T)]
    fn transposed(&self) -> PyResult<PyTensor> {
        self.map("T", ops::transpose)
    }

    /// The tensor with its last two axes swapped.
    #[getter(mT)]
    fn matrix_transposed(&self) -> PyResult<PyTensor> {
        self.map("mT", ops::matrix_transpose)
    }

    /// The real part.
    #[getter]
    fn real(&self) -> PyResult<PyTensor> {
        self.map("real", ops::real)
    }

    /// The imaginary part, which is zeros for a real tensor.
    #[getter]
    fn imag(&self) -> PyResult<PyTensor> {
        self.map("imag", ops::imag)
    }

    /// Gives this handle a new value of the same shape, converted to its dtype.
    ///
    /// >>> x = bn.zeros(2)
    /// >>> x.assign(np.array([1, 2]))
    /// >>> x.tolist()
    /// [1.0, 2.0]
    #[pyo3(signature = (value, /))]
    fn assign(slf: &Bound<'_, Self>, value: &Object) -> PyResult<()> {
        entry("assign", || {
            check_lasting(slf)?;
            Ok(slf.get().0.assign(Operand::for_storing(value, slf.get())?.term())?)
        })
    }

    /// Drops this handle's share of its memory. A later use of it raises `ArgumentError`.
    fn free(&self) -> PyResult<()> {
        entry("free", || Ok(self.0.free()?))
    }

    /// A new handle on the same value. Values never change, so only borrowed memory is copied.
    fn copy(&self) -> PyResult<PyTensor> {
        self.map("copy", Value::owned)
    }

    /// The tensor on a device or in a dtype: itself, if nothing changes.
    ///
    /// >>> bn.ones(2).to("cpu").to(bn.int8).dtype
    /// burnish.int8
    #[pyo3(signature = (target, /))]
    fn to<'py>(slf: &Bound<'py, Self>, target: &Object<'py>) -> PyResult<Bound<'py, PyTensor>> {
        slf.get().read("to", |x| {
            let names_dtype = || Outcome::Ok(attempt(slf.py(), dtypes::dtype(target))?.is_some());
            let is_name = target.is_instance_of::<PyString>();
            if target.is_instance_of::<PyDevice>() || (is_name && !names_dtype()?) {
                return converted(slf, x.dtype(), Site::at(existing(target)?), false);
            }
            converted(slf, dtypes::dtype(target)?, Site::DEFAULT, false)
        })
    }

    /// The gradients of this scalar by every `requires_grad` tensor that it was computed from.
    ///
    /// It consumes the recording. There is no `.grad`: look each tensor up in the result.
    ///
    /// >>> x = bn.asarray([1.0, 2.0], requires_grad=True)
    /// >>> (x * x).sum().backward()[x].tolist()
    /// [2.0, 4.0]
    fn backward<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.read("backward", |loss| {
            let (keys, gradients): (Vec<u64>, Vec<Value>) =
                autodiff::backward(loss)?.into_iter().unzip();
            let gradients: Vec<PyTensor> = gradients.into_iter().map(PyTensor::from).collect();
            static NUMBERED: pyo3::sync::PyOnceLock<Py<PyAny>> = pyo3::sync::PyOnceLock::new();
            Ok(NUMBERED.import(py, "burnish._grads", "numbered")?.call1((keys, gradients))?)
        })
    }

    /// By identity, since `==` is elementwise.
    fn __hash__(slf: &Bound<'_, Self>) -> usize {
        slf.as_ptr() as usize >> 4
    }
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    m.add_class::<PyTensor>()?;
    reading::register(m)
}
