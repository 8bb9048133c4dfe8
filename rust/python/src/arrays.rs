//! NumPy arrays and nested lists in, and NumPy arrays out.

use std::ffi::c_int;
use std::ptr::null;

use burnish_core::ops::{self, Term};
use burnish_core::{DType, Device, Host, Layout, MAX_RANK, Value, bail, error};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyFloat, PyInt, PyType};
use pyo3::{ffi, intern};

use crate::arguments::{Object, Site, is_sequence, number, values};
use crate::entry::{Failure, Outcome};
use crate::release::Owner;
use crate::tensor::PyTensor;
use crate::{dtypes, sizes};

pub fn numpy(py: Python<'_>) -> PyResult<&Bound<'_, PyModule>> {
    static MODULE: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    MODULE.get_or_try_init(py, || Ok(py.import("numpy")?.unbind())).map(|module| module.bind(py))
}

pub fn is_array(object: &Object) -> PyResult<bool> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    object.is_instance(CLASS.import(object.py(), "numpy", "ndarray")?)
}

pub fn is_scalar(object: &Object) -> PyResult<bool> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    object.is_instance(CLASS.import(object.py(), "numpy", "generic")?)
}

/// Host data as a value. It is copied unless `copy` is false, and then it is borrowed or refused.
pub fn import(
    object: &Object,
    dtype: Option<DType>,
    copy: Option<bool>,
    site: Site,
) -> Outcome<Value> {
    let borrow = copy == Some(false);
    // Borrowed memory is the host's, whatever the default device is.
    let device = if borrow { site.device.unwrap_or(Device::CPU) } else { site.device()? };
    if borrow && device != Device::CPU {
        bail!(Argument, "copy=False cannot borrow host memory on {device}; leave out `copy`");
    }
    if is_array(object)? {
        return from_array(object, dtype, borrow, device);
    }
    let free = sizes::free(object).map(Term::Free);
    let scalar = if free.is_some() { free } else { number(object)?.map(Term::Number) };
    if borrow && (scalar.is_some() || is_sequence(object)) {
        bail!(Argument, "copy=False needs an array to borrow from, not numbers or lists");
    }
    if let Some(scalar) = scalar {
        return Ok(ops::full(&[], scalar, dtype.unwrap_or(scalar.dtype()), device)?);
    }
    if !is_sequence(object) {
        let mut array = through_numpy(object, None)?;
        // A frame with columns of several types has no dtype but the one that is asked for.
        if dtype.is_some() && array.getattr("dtype")?.getattr("hasobject")?.is_truthy()? {
            let via = dtype.map(|dtype| if dtype == DType::BF16 { DType::F32 } else { dtype });
            array = through_numpy(object, via)?;
        }
        return from_array(&array, dtype, borrow, device);
    }

    let mut leaves = Leaves::default();
    leaves.visit(object, 0)?;
    let stacking = leaves.site.or(leaves.free.then_some(Site::at(device)));
    if let Some(beside @ Site { device: Some(home), .. }) = stacking {
        let is_wide = beside.is_wide || site.is_wide || dtype.map(DType::real) == Some(DType::F64);
        // Stacked by our own operation, so that gradients flow and `jit` can trace it.
        let stacked = ops::stack(&values(object, Site { is_wide, ..beside })?, 0)?;
        return Ok(stacked
            .cast(dtype.unwrap_or(stacked.dtype()))?
            .to_device(site.device.unwrap_or(home))?);
    }
    let array = through_numpy(object, dtype.filter(|&dtype| dtype != DType::BF16))?;
    let default = match dtypes::from_numpy(&array.getattr("dtype")?)?.0 {
        DType::F64 if !leaves.arrays && !site.is_wide => DType::F32,
        DType::C128 if !leaves.arrays && !site.is_wide => DType::C64,
        own => own,
    };
    from_array(&array, dtype.or(Some(default)), false, device)
}

/// What a nested list holds besides numbers.
#[derive(Default)]
struct Leaves {
    /// That of its tensors.
    site: Option<Site>,
    arrays: bool,
    free: bool,
}

impl Leaves {
    fn visit(&mut self, sequence: &Object, depth: usize) -> Outcome<()> {
        if depth >= MAX_RANK {
            bail!(Shape, "a tensor has at most {MAX_RANK} axes, and these lists are nested deeper");
        }
        for item in sequence.try_iter()? {
            let item = item?;
            if is_sequence(&item) {
                self.visit(&item, depth + 1)?;
            } else if item.is_none() {
                // NumPy would quietly make it NaN.
                bail!(DType, "expected numbers, got None");
            } else if !item.is_instance_of::<PyFloat>() && !item.is_instance_of::<PyInt>() {
                if let Ok(tensor) = item.cast::<PyTensor>() {
                    let own = Site::beside(&tensor.get().0.get()?);
                    self.site = Some(self.site.map_or(own, |site| site.or(own)));
                }
                self.arrays |= is_array(&item)?;
                self.free |= sizes::free(&item).is_some();
            }
        }
        Ok(())
    }
}

/// `numpy.asarray`, with NumPy's complaints about lists as our errors.
fn through_numpy<'py>(object: &Object<'py>, dtype: Option<DType>) -> Outcome<Object<'py>> {
    let py = object.py();
    let described = dtype.map(|dtype| dtypes::to_numpy(py, dtype)).transpose()?;
    numpy(py)?.call_method1("asarray", (object, described)).map_err(|cause| {
        let (text, is_value_error) =
            (cause.value(py).to_string(), cause.is_instance_of::<PyValueError>(py));
        if !is_sequence(object) {
            Failure::Python(cause)
        } else if is_value_error && text.contains("inhomogeneous") {
            error!(Shape, "the nested lists are ragged: {text}").into()
        } else if is_value_error
            || cause.is_instance_of::<PyOverflowError>(py)
            || cause.is_instance_of::<PyTypeError>(py)
        {
            error!(DType, "{text}").into()
        } else {
            Failure::Python(cause)
        }
    })
}

/// An array's memory, and the reference that keeps it alive.
struct Lent {
    _array: Owner,
    start: usize,
    len: usize,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range is the array's own, and NumPy does not move memory that is referenced.
        unsafe { std::slice::from_raw_parts(self.start as *const u8, self.len) }
    }
}

fn from_array(
    array: &Object,
    wanted: Option<DType>,
    borrow: bool,
    device: Device,
) -> Outcome<Value> {
    let py = array.py();
    let (dtype, in_order) = dtypes::from_numpy(&array.getattr(intern!(py, "dtype"))?)?;
    let (wanted, size) = (wanted.unwrap_or(dtype), dtype.size() as isize);
    let shape: Vec<usize> = array.getattr(intern!(py, "shape"))?.extract()?;
    if shape.contains(&0) {
        return Ok(Value::from_bytes(&[], &shape, wanted, device)?);
    }
    // The buffer protocol knows neither bfloat16 nor, as PyO3 reads it, rank 0.
    let mut plain =
        if dtype == DType::BF16 { array.call_method1("view", ("uint16",))? } else { array.clone() };
    if shape.is_empty() {
        plain = plain.call_method1("reshape", (1,))?;
    }
    let buffer = PyUntypedBuffer::get(&plain)?;
    let (first, strides) = (buffer.buf_ptr() as isize, &buffer.strides()[..shape.len()]);
    let is_aligned = first % dtype.real().size() as isize == 0;
    let readable = in_order && is_aligned && strides.iter().all(|bytes| bytes % size == 0);
    if borrow && (!readable || wanted != dtype) {
        bail!(
            Argument,
            "copy=False cannot borrow this array: it needs another dtype, byte order or \
             alignment"
        );
    } else if !readable {
        return from_array(
            &array.call_method1("astype", (dtypes::to_numpy(py, dtype)?,))?,
            Some(wanted),
            false,
            device,
        );
    }

    let mut layout = Layout {
        shape: shape.into(),
        strides: strides.iter().map(|bytes| bytes / size).collect(),
        offset: 0,
    };
    let (low, high) = layout.span();
    layout.offset = -low;
    let lent = Lent {
        start: (first + low * size) as usize,
        len: ((high - low) * size) as usize,
        _array: Owner::new(plain.unbind()),
    };
    if !borrow && wanted == dtype && dtype != DType::Bool && layout.is_contiguous() {
        return Ok(Value::from_bytes(lent.as_ref(), &layout.shape, dtype, device)?);
    }
    let borrowed = Value::borrow(lent, layout, dtype)?;
    if borrow {
        return Ok(borrowed);
    }
    let copy = borrowed.copy_as(wanted)?;
    Ok(if device == Device::CPU { copy } else { copy.transfer(device)? })
}

/// NumPy's `PyArrayInterface`.
#[repr(C)]
struct Interface {
    two: c_int,
    rank: c_int,
    kind: u8,
    item_size: c_int,
    flags: c_int,
    shape: *const isize,
    strides: *const isize,
    data: *const u8,
    dtype: *mut ffi::PyObject,
}

/// It is aligned, in this machine's byte order, has a dtype, and is not writable.
const FLAGS: c_int = 0x100 | 0x200 | 0x800;

/// The base of an array that shows a tensor's memory, which stays unchanged while this lives.
#[pyclass(frozen, module = "burnish._core")]
struct Exported {
    host: Host,
    dtype: Py<PyAny>,
}

#[pymethods]
impl Exported {
    #[getter]
    fn __array_struct__<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        /// With the shape and the strides. NumPy itself keeps the `Exported` alive.
        #[repr(C)]
        struct Whole(Interface, Vec<isize>);

        unsafe extern "C" fn release(capsule: *mut ffi::PyObject) {
            // SAFETY: the capsule holds the box from below, and is released once.
            drop(unsafe {
                Box::from_raw(ffi::PyCapsule_GetPointer(capsule, null()).cast::<Whole>())
            });
        }

        let Exported { host, dtype } = self;
        let (Layout { shape, strides, .. }, size) = (host.layout(), host.dtype().size());
        let in_bytes = strides.iter().map(|stride| stride * size as isize);
        let axes: Vec<isize> = shape.iter().map(|&it| it as isize).chain(in_bytes).collect();
        let interface = Interface {
            two: 2,
            rank: shape.len() as c_int,
            kind: b'V',
            item_size: size as c_int,
            flags: FLAGS,
            shape: axes.as_ptr(),
            strides: axes[shape.len()..].as_ptr(),
            data: host.address(),
            dtype: dtype.as_ptr(),
        };
        let whole = Box::into_raw(Box::new(Whole(interface, axes))).cast();
        // SAFETY: the capsule is a new reference or an error. NumPy takes only one with no name.
        unsafe {
            Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(whole, null(), Some(release)))
        }
    }
}

/// A read-only array on the value's own memory, or on a copy of it if that is a GPU's.
pub fn export<'py>(py: Python<'py>, value: &Value) -> Outcome<Object<'py>> {
    static AS_ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let dtype = dtypes::to_numpy(py, value.dtype())?.unbind();
    let exported = Exported { host: value.to_host()?, dtype };
    Ok(AS_ARRAY.import(py, "numpy", "asarray")?.call1((exported,))?)
}
