//! Functions that make tensors.

use burnish_core::ops::{self, Term};
use burnish_core::{DType, Device, Number, Size, Tensor, Value, bail};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyMemoryView};

use crate::arguments::{
    Int, Integer, Length, Object, Operand, Shape, Site, number, value, wrong_type,
};
use crate::devices::{device_or_default, existing};
use crate::dtypes::optional_dtype;
use crate::entry::{Outcome, entry};
use crate::tensor::{PyTensor, converted, make};
use crate::{arrays, sizes};

/// A tensor of a number, nested lists, a NumPy array or a tensor.
///
/// Python floats give float32 and ints int64; an array keeps its dtype. Host data is copied, or
/// with `copy=False` borrowed, which puts it on the CPU, and never written. A tensor is returned as it is if nothing changes.
/// With `requires_grad`, operations on the result are recorded for `backward`.
///
/// >>> bn.asarray([[1, 2], [3, 4]], dtype=bn.float16).dtype
/// burnish.float16
#[pyfunction]
#[pyo3(signature = (obj, /, dtype = None, *, device = None, copy = None, requires_grad = false))]
fn asarray<'py>(
    obj: &Object<'py>,
    dtype: Option<&Object>,
    device: Option<&Object>,
    copy: Option<bool>,
    requires_grad: bool,
) -> PyResult<Bound<'py, PyTensor>> {
    entry("asarray", || {
        let (dtype, site) = (optional_dtype(dtype)?, Site::at(device.map(existing).transpose()?));
        let tensor = match obj.cast::<PyTensor>() {
            Ok(tensor) => {
                let value = tensor.get().0.get()?;
                let (own, home) = (value.dtype(), value.device());
                if let Some(device) =
                    site.device.filter(|&device| device != home && copy == Some(false))
                {
                    bail!(Argument, "copy=False cannot move a tensor from {home} to {device}");
                }
                if let Some(dtype) = dtype.filter(|&dtype| dtype != own && copy == Some(false)) {
                    bail!(Argument, "copy=False cannot change the dtype from {own} to {dtype}");
                }
                converted(tensor, dtype.unwrap_or(own), site, copy == Some(true))?
            }
            Err(_) => {
                Bound::new(obj.py(), PyTensor::from(arrays::import(obj, dtype, copy, site)?))?
            }
        };
        if !requires_grad || tensor.get().0.is_leaf() {
            return Ok(tensor);
        }
        Ok(Bound::new(obj.py(), PyTensor(Tensor::requiring_grad(tensor.get().0.get()?)?))?)
    })
}

/// A vector of `count` elements, or of all, copied from a buffer's bytes from `offset` on.
///
/// The dtype is float32 by default, where NumPy's is float64.
///
/// >>> bn.frombuffer(bytes([1, 2, 3]), bn.uint8, offset=1).tolist()
/// [2, 3]
#[pyfunction]
#[pyo3(
    signature = (buffer, /, dtype = None, count = Int(-1), offset = Int(0), *, device = None),
    text_signature = "(buffer, /, dtype=None, count=-1, offset=0, *, device=None)"
)]
fn frombuffer(
    buffer: &Object,
    dtype: Option<&Object>,
    count: Int,
    offset: Int,
    device: Option<&Object>,
) -> PyResult<PyTensor> {
    make("frombuffer", || {
        let (dtype, Int(count), Int(offset)) =
            (optional_dtype(dtype)?.unwrap_or(DType::F32), count, offset);
        let mut view = PyMemoryView::from(buffer)?.into_any();
        if !view.getattr("c_contiguous")?.is_truthy()? || view.getattr("ndim")?.eq(0)? {
            view = view.call_method0("tobytes")?;
        }
        let held = PyUntypedBuffer::get(&view)?;
        let all = match held.len_bytes() {
            0 => &[],
            // SAFETY: these are the buffer's own bytes, which stay in place while it is held.
            len => unsafe { std::slice::from_raw_parts(held.buf_ptr().cast::<u8>(), len) },
        };
        let Some(bytes) = usize::try_from(offset).ok().and_then(|offset| all.get(offset..)) else {
            bail!(
                Argument,
                "offset {offset} is outside the buffer's {} bytes",
                all.len();
                offset = offset
            );
        };
        let available = bytes.len() / dtype.size();
        let count = match usize::try_from(count) {
            Ok(count) if count <= available => count,
            Err(_) if count == -1 && bytes.len().is_multiple_of(dtype.size()) => available,
            _ => bail!(
                Shape,
                "{} bytes do not hold {} elements of {dtype}",
                bytes.len(),
                if count == -1 { "a whole number of".into() } else { count.to_string() };
                bytes = bytes.len(), count = count
            ),
        };
        let vector = Value::from_bytes(
            &bytes[..count * dtype.size()],
            &[count],
            dtype,
            device_or_default(device)?,
        )?;
        // A copy makes every byte of a bool 0 or 1.
        Ok(if dtype == DType::Bool { vector.copy_as(dtype)? } else { vector })
    })
}

fn filled(
    shape: &[Size],
    fill: Term,
    default: DType,
    dtype: Option<&Object>,
    device: Option<&Object>,
) -> Outcome<Value> {
    Ok(ops::full(
        ops::check_sizes(shape)?,
        fill,
        optional_dtype(dtype)?.unwrap_or(default),
        device_or_default(device)?,
    )?)
}

fn filled_like(
    x: &Object,
    fill: Term,
    dtype: Option<&Object>,
    device: Option<&Object>,
) -> Outcome<Value> {
    let x = value(x)?;
    Ok(ops::full(
        x.sizes(),
        fill,
        optional_dtype(dtype)?.unwrap_or(x.dtype()),
        device.map_or(Ok(x.device()), existing)?,
    )?)
}

macro_rules! constants {
    ($($name:ident $like:ident $fill:literal $what:literal;)+) => {$(
        #[doc = concat!("A tensor ", $what, ", of float32 by default.\n\n>>> bn.",
            stringify!($name), "((2, 3)).shape\n(2, 3)")]
        #[pyfunction]
        #[pyo3(signature = (shape, dtype = None, *, device = None))]
        fn $name(
            shape: Shape,
            dtype: Option<&Object>,
            device: Option<&Object>,
        ) -> PyResult<PyTensor> {
            make(stringify!($name), || filled(&shape, Term::from($fill), DType::F32, dtype, device))
        }

        #[doc = concat!("A tensor ", $what,
            ", with the shape of `x` and by default its dtype.\n\n>>> bn.",
            stringify!($like), "([1, 2]).dtype\nburnish.int64")]
        #[pyfunction]
        #[pyo3(signature = (x, /, dtype = None, *, device = None))]
        fn $like(
            x: &Object,
            dtype: Option<&Object>,
            device: Option<&Object>,
        ) -> PyResult<PyTensor> {
            make(stringify!($like), || filled_like(x, Term::from($fill), dtype, device))
        }
    )+};
}

constants! {
    zeros zeros_like 0 "of zeros";
    ones ones_like 1 "of ones";
    empty empty_like 0 "whose elements are not specified";
}

/// A tensor of `fill_value` everywhere, and by default of its dtype.
///
/// >>> bn.full(2, 7).tolist()
/// [7, 7]
#[pyfunction]
#[pyo3(signature = (shape, fill_value, dtype = None, *, device = None))]
fn full(
    shape: Shape,
    fill_value: &Object,
    dtype: Option<&Object>,
    device: Option<&Object>,
) -> PyResult<PyTensor> {
    make("full", || {
        let fill = Operand::new(fill_value, Site::at(Device::CPU))?;
        filled(&shape, fill.term(), fill.term().dtype(), dtype, device)
    })
}

/// A tensor of `fill_value` everywhere, with the shape of `x` and by default its dtype.
///
/// >>> bn.full_like([1.0, 2.0], 7).tolist()
/// [7.0, 7.0]
#[pyfunction]
#[pyo3(signature = (x, /, fill_value, dtype = None, *, device = None))]
fn full_like(
    x: &Object,
    fill_value: &Object,
    dtype: Option<&Object>,
    device: Option<&Object>,
) -> PyResult<PyTensor> {
    make("full_like", || {
        filled_like(x, Operand::new(fill_value, Site::at(Device::CPU))?.term(), dtype, device)
    })
}

/// `start, start + step, ..` up to but not including `stop`. With one argument it starts at 0.
///
/// >>> bn.arange(1, 8, 3).tolist()
/// [1, 4, 7]
#[pyfunction]
#[pyo3(signature = (start, /, stop = None, step = None, *, dtype = None, device = None))]
fn arange(
    start: &Object,
    stop: Option<&Object>,
    step: Option<&Object>,
    dtype: Option<&Object>,
    device: Option<&Object>,
) -> PyResult<PyTensor> {
    make("arange", || {
        let given = || [Some(start), stop, step].into_iter().flatten();
        let is_free = |bound: &Object| sizes::free_integer(bound).is_some();
        let is_small = |bound: &Object| {
            bound.is_exact_instance_of::<PyInt>() && bound.extract::<i32>().is_ok()
        };
        if given().any(is_free) && given().all(|bound| is_free(bound) || is_small(bound)) {
            let (first, step) = (Size::read(start)?, step.map_or(Ok(Size::ONE), Size::read)?);
            let (start, stop) = match stop {
                Some(stop) => (first, Size::read(stop)?),
                None => (Size::ZERO, first),
            };
            return Ok(ops::range(
                start,
                stop,
                step,
                optional_dtype(dtype)?,
                device_or_default(device)?,
            )?);
        }
        let read = |object: &Object| match object.cast::<PyTensor>() {
            Ok(tensor) => Ok(tensor.get().0.get()?.item()?),
            Err(_) => number(object)?.ok_or_else(|| wrong_type("a number", object)),
        };
        let (start, stop) = match stop {
            Some(stop) => (read(start)?, read(stop)?),
            None => (Number::Int(0), read(start)?),
        };
        let step = step.map_or(Ok(Number::Int(1)), read)?;
        Ok(ops::arange(start, stop, step, optional_dtype(dtype)?, device_or_default(device)?)?)
    })
}

/// A matrix with ones on the diagonal that is `k` places above the main one.
///
/// >>> bn.eye(2, 3, k=1, dtype=bn.int8).tolist()
/// [[0, 1, 0], [0, 0, 1]]
#[pyfunction]
#[pyo3(
    signature = (n_rows, n_cols = None, /, *, k = Int(0), dtype = None, device = None),
    text_signature = "(n_rows, n_cols=None, /, *, k=0, dtype=None, device=None)"
)]
fn eye(
    n_rows: Length,
    n_cols: Option<Length>,
    k: Int,
    dtype: Option<&Object>,
    device: Option<&Object>,
) -> PyResult<PyTensor> {
    make("eye", || {
        let shape = [n_rows.0, n_cols.unwrap_or(n_rows).0];
        ops::check_sizes(&shape)?;
        Ok(ops::eye(
            shape[0],
            shape[1],
            k.0,
            optional_dtype(dtype)?.unwrap_or(DType::F32),
            device_or_default(device)?,
        )?)
    })
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::export!(m: asarray frombuffer zeros zeros_like ones ones_like empty empty_like full
        full_like arange eye);
    Ok(())
}
