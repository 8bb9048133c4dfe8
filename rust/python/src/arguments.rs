//! Python objects as the arguments of operations.

use burnish_core::ops::{Index, Term};
use burnish_core::{DType, Device, Number, Quantity, Size, Value, bail, device, error};
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyBytes, PyComplex, PyDict, PyFloat, PyFrozenSet, PyInt, PyList, PySet, PySlice,
    PyString, PyTuple,
};
use smallvec::{SmallVec, smallvec};

use crate::entry::{Failure, Outcome, attempt};
use crate::tensor::PyTensor;
use crate::{arrays, sizes};

pub type Object<'py> = Bound<'py, PyAny>;

/// Anything with `__index__`. One beyond 64 bits saturates, and so fails the operation's own check.
#[derive(Clone, Copy)]
pub struct Int(pub i64);

impl FromPyObject<'_, '_> for Int {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Int> {
        match object.extract::<i64>() {
            Err(error) if error.is_instance_of::<PyOverflowError>(object.py()) => {
                Ok(Int(if object.lt(0)? { i64::MIN } else { i64::MAX }))
            }
            result => result.map(Int),
        }
    }
}

/// An [`Int`] that may be free.
#[derive(Clone, Copy)]
pub struct Length(pub Size);

impl FromPyObject<'_, '_> for Length {
    type Error = PyErr;

    #[inline]
    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Length> {
        let constant = || Ok(Size::new(object.extract::<Int>()?.0));
        sizes::free_integer(&object).map_or_else(constant, PyResult::Ok).map(Length)
    }
}

pub trait Integer: Sized {
    fn read(object: &Object) -> PyResult<Self>;
}

impl Integer for i64 {
    fn read(object: &Object) -> PyResult<i64> {
        Ok(object.extract::<Int>()?.0)
    }
}

impl Integer for Size {
    fn read(object: &Object) -> PyResult<Size> {
        Ok(object.extract::<Length>()?.0)
    }
}

/// One integer or a sequence of them.
pub struct Integers<T>(SmallVec<[T; 4]>);
/// Axes, or a window's setting.
pub type Ints = Integers<i64>;
pub type Shape = Integers<Size>;

impl<T> Integers<T> {
    pub fn one(value: T) -> Self {
        Integers(smallvec![value])
    }
}

impl<T> std::ops::Deref for Integers<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Integer> FromPyObject<'_, '_> for Integers<T> {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if object.is_instance_of::<PyInt>() || attempt(object.py(), object.len())?.is_none() {
            return T::read(&object).map(Self::one);
        }
        // These have a length, but no integers in an order.
        if object.is_instance_of::<PyString>()
            || object.is_instance_of::<PyBytes>()
            || object.is_instance_of::<PyDict>()
            || object.is_instance_of::<PySet>()
            || object.is_instance_of::<PyFrozenSet>()
        {
            let got = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "expected an integer or a sequence of them, got {got}"
            )));
        }
        // No operation takes more than this, so the check that follows fails all the same.
        let items = object.try_iter()?.take(4 * burnish_core::MAX_RANK);
        items.map(|item| T::read(&item?)).collect::<PyResult<_>>().map(Integers)
    }
}

/// A Python number, or a NumPy scalar, which counts as one. It fixes a free one.
pub fn number(object: &Object) -> Outcome<Option<Number>> {
    Ok(Some(if let Ok(float) = object.cast::<PyFloat>() {
        Number::Float(float.value())
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Number::Bool(flag.is_true())
    } else if object.is_instance_of::<PyInt>() {
        let wide = object.extract::<i64>().map(i128::from).or_else(|_| object.extract());
        Number::Int(
            wide.map_err(|_| error!(DType, "an integer of more than 128 bits fits in no dtype"))?,
        )
    } else if let Ok(complex) = object.cast::<PyComplex>() {
        Number::Complex(complex.real(), complex.imag())
    } else if let Some(free) = sizes::free(object) {
        free.fix()
    } else if arrays::is_scalar(object)? {
        crate::dtypes::from_numpy(&object.getattr("dtype")?)?;
        return number(&object.call_method0("item")?);
    } else {
        return Ok(None);
    }))
}

/// An operand, which a [`Term`] can borrow.
pub enum Operand {
    Value(Value),
    Number(Number),
    Free(Quantity),
}

/// Where an operation's arrays, lists and numbers go: to the device of its tensors, if it has any.
#[derive(Clone, Copy)]
pub struct Site {
    pub device: Option<Device>,
    /// Whether one of its tensors has 64-bit floats, beside which a list keeps its digits.
    pub is_wide: bool,
}

impl Site {
    pub const DEFAULT: Site = Site { device: None, is_wide: false };

    pub fn at(device: impl Into<Option<Device>>) -> Site {
        Site { device: device.into(), is_wide: false }
    }

    pub fn beside(x: &Value) -> Site {
        Site { device: Some(x.device()), is_wide: x.dtype().real() == DType::F64 }
    }

    pub fn of<'a, 'py: 'a>(arguments: impl IntoIterator<Item = &'a Object<'py>>) -> Site {
        let tensors = arguments.into_iter().filter_map(|object| object.cast::<PyTensor>().ok());
        tensors.map(|tensor| tensor.get().site()).fold(Site::DEFAULT, Site::or)
    }

    pub fn or(self, other: Site) -> Site {
        Site { device: self.device.or(other.device), is_wide: self.is_wide || other.is_wide }
    }

    pub fn device(self) -> Outcome<Device> {
        Ok(self.device.map_or_else(device::default, Ok)?)
    }

    /// A tensor-like argument, where a number stands for a tensor of its own.
    pub fn value(self, object: &Object) -> Outcome<Value> {
        match Operand::new(object, self)? {
            Operand::Value(value) => Ok(value),
            number => {
                let dtype = self.widen(number.term().dtype());
                Ok(number.term().to_value(dtype, &[], self.device()?)?)
            }
        }
    }

    /// The dtype here of Python's numbers, which have `dtype` by default.
    fn widen(self, dtype: DType) -> DType {
        match dtype {
            DType::F32 if self.is_wide => DType::F64,
            DType::C64 if self.is_wide => DType::C128,
            other => other,
        }
    }

    /// Indices. An empty list has no dtype of its own, so it counts as integers.
    pub fn index_array(self, object: &Object) -> Outcome<Value> {
        let indices = self.value(object)?;
        Ok(if is_sequence(object) && indices.size().is(0) {
            indices.cast(DType::I64)?
        } else {
            indices
        })
    }
}

impl Operand {
    /// `None` for a type that is not tensor-like, so that an operator can decline it.
    pub fn try_from(object: &Object, site: Site) -> Outcome<Option<Operand>> {
        Ok(if let Ok(tensor) = object.cast::<PyTensor>() {
            Some(Operand::Value(tensor.get().0.get()?))
        } else if let Some(free) = sizes::free(object) {
            Some(Operand::Free(free))
        } else if let Some(number) = number(object)? {
            Some(Operand::Number(number))
        } else if is_sequence(object) || arrays::is_array(object)? {
            Some(Operand::Value(arrays::import(object, None, None, site)?))
        } else {
            None
        })
    }

    pub fn new(object: &Object, site: Site) -> Outcome<Operand> {
        Operand::try_from(object, site)?
            .ok_or_else(|| wrong_type("a tensor, a NumPy array or a number", object))
    }

    /// An operand that will be stored in `target`. Host data is converted before it is moved, since
    /// the device may lack its dtype.
    pub fn for_storing(object: &Object, target: &PyTensor) -> Outcome<Operand> {
        let (target, cpu) = (target.0.get()?, Site::at(Device::CPU));
        // Python's floats keep their digits in a wider tensor.
        if is_sequence(object) && target.dtype().real() == DType::F64 {
            return Ok(Operand::Value(arrays::import(
                object,
                Some(target.dtype()),
                None,
                Site::at(target.device()),
            )?));
        }
        if target.device() == Device::CPU || !(is_sequence(object) || arrays::is_array(object)?) {
            return Operand::new(object, cpu);
        }
        let mut new = cpu.value(object)?;
        if new.dtype().kind() <= target.dtype().kind() {
            new = new.cast(target.dtype())?;
        }
        Ok(Operand::Value(new.to_device(target.device())?))
    }

    pub fn term(&self) -> Term<'_> {
        match self {
            Operand::Value(value) => Term::Value(value),
            Operand::Number(number) => Term::Number(*number),
            Operand::Free(number) => Term::Free(*number),
        }
    }
}

pub fn wrong_type(expected: &str, object: &Object) -> Failure {
    let name = object.get_type().name().map_or_else(|_| "?".into(), |name| name.to_string());
    PyTypeError::new_err(format!("expected {expected}, got {name}")).into()
}

pub fn is_sequence(object: &Object) -> bool {
    object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>()
}

/// An operation's only tensor-like argument.
pub fn value(object: &Object) -> Outcome<Value> {
    Site::DEFAULT.value(object)
}

/// Each item of a sequence of tensors.
pub fn values(objects: &Object, fallback: Site) -> Outcome<Vec<Value>> {
    let objects = objects.try_iter()?.collect::<PyResult<Vec<_>>>()?;
    let site = Site::of(&objects).or(fallback);
    objects.iter().map(|object| site.value(object)).collect()
}

/// The entries of `x[key]`.
pub fn indices(key: &Object, site: Site) -> Outcome<SmallVec<[Index; 2]>> {
    match key.cast::<PyTuple>() {
        Ok(entries) => entries.iter().map(|entry| index(&entry, site)).collect(),
        Err(_) => Ok(smallvec![index(key, site)?]),
    }
}

fn index(entry: &Object, site: Site) -> Outcome<Index> {
    if entry.is_exact_instance_of::<PyInt>() || sizes::free_integer(entry).is_some() {
        return Ok(Index::Int(Size::read(entry)?));
    } else if entry.is_none() {
        return Ok(Index::NewAxis);
    } else if entry.is(entry.py().Ellipsis()) {
        return Ok(Index::Ellipsis);
    } else if entry.is_instance_of::<PySlice>() {
        let part = |name| {
            PyResult::Ok(entry.getattr(name)?.extract::<Option<Length>>()?.map(|part| part.0))
        };
        return Ok(Index::Slice {
            start: part("start")?,
            stop: part("stop")?,
            step: part("step")?.map(Size::fix),
        });
    }
    let is_array =
        entry.is_instance_of::<PyTensor>() || is_sequence(entry) || arrays::is_array(entry)?;
    if is_array || matches!(number(entry)?, Some(Number::Bool(_))) {
        let array = site.index_array(entry)?;
        if array.dtype().real().is_float() {
            bail!(
                Index,
                "an index array must hold integers or bools, got {}",
                array.dtype();
                dtype = array.dtype()
            );
        }
        return Ok(Index::Array(array));
    }
    match attempt(entry.py(), entry.extract::<Length>())? {
        Some(position) => Ok(Index::Int(position.0)),
        None => bail!(
            Index,
            "expected integers, slices, None, `...` or arrays as indices, got {}",
            entry.repr()?
        ),
    }
}
