//! `DType`, and the one place that maps dtypes between NumPy and Rust: by name.

use burnish_core::{DType, Kind, bail};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyComplex, PyFloat, PyInt, PyString};

use crate::arrays::numpy;
use crate::entry::{Outcome, attempt, entry};

/// The type of a tensor's elements. It equals NumPy's dtype of the same name, and that name.
///
/// >>> bn.float32 == np.float32, bn.float32.itemsize
/// (True, 4)
#[pyclass(frozen, name = "DType", module = "burnish")]
pub struct PyDType(pub DType);

impl PyDType {
    /// The one object for `dtype`.
    pub fn of(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyDType>> {
        static ALL: PyOnceLock<Vec<Py<PyDType>>> = PyOnceLock::new();
        let all = ALL.get_or_try_init(py, || {
            DType::ALL.iter().map(|&d| Py::new(py, PyDType(d))).collect()
        })?;
        Ok(all[dtype as usize].bind(py).clone())
    }
}

#[pymethods]
impl PyDType {
    #[getter]
    fn name(&self) -> &'static str {
        self.0.name()
    }

    #[getter]
    fn itemsize(&self) -> usize {
        self.0.size()
    }

    /// NumPy's letter for the family: "b", "i", "u", "f" or "c".
    #[getter]
    fn kind(&self) -> &'static str {
        match self.0.kind() {
            Kind::Bool => "b",
            Kind::Int if self.0.is_signed_int() => "i",
            Kind::Int => "u",
            Kind::Float => "f",
            Kind::Complex => "c",
        }
    }

    fn __eq__(&self, other: &Bound<'_, PyAny>) -> PyResult<bool> {
        Ok(attempt(other.py(), dtype(other))? == Some(self.0))
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        PyString::new(py, self.0.name()).hash()
    }

    fn __str__(&self) -> &'static str {
        self.0.name()
    }

    fn __repr__(&self) -> String {
        format!("burnish.{}", self.0)
    }

    /// Pickled as the name of the module's constant.
    fn __reduce__(&self) -> &'static str {
        self.0.name()
    }
}

/// NumPy's own dtype objects, in the order of `DType::ALL`. It has none for bfloat16.
fn native(py: Python<'_>) -> PyResult<&[Option<Py<PyAny>>]> {
    static ALL: PyOnceLock<Vec<Option<Py<PyAny>>>> = PyOnceLock::new();
    let one = |&dtype: &DType| {
        let make = || Ok(numpy(py)?.call_method1("dtype", (dtype.name(),))?.unbind());
        (dtype != DType::BF16).then(make).transpose()
    };
    ALL.get_or_try_init(py, || DType::ALL.iter().map(one).collect()).map(Vec::as_slice)
}

pub fn to_numpy(py: Python<'_>, dtype: DType) -> Outcome<Bound<'_, PyAny>> {
    if let Some(native) = &native(py)?[dtype as usize] {
        return Ok(native.bind(py).clone());
    }
    match attempt(py, py.import("ml_dtypes"))? {
        Some(module) => Ok(numpy(py)?.call_method1("dtype", (module.getattr(dtype.name())?,))?),
        None => {
            let reason = "NumPy has no bfloat16: run pip install ml_dtypes, or \
                convert with astype(bn.float32)";
            let error =
                py.import("burnish._errors")?.getattr("MissingExtra")?.call1(("numpy", reason))?;
            Err(PyErr::from_value(error).into())
        }
    }
}

/// The dtype of a `numpy.dtype`, and whether its bytes are in this machine's order.
pub fn from_numpy(described: &Bound<'_, PyAny>) -> Outcome<(DType, bool)> {
    let is_this =
        |native: &Option<Py<PyAny>>| native.as_ref().is_some_and(|native| native.is(described));
    if let Some(position) = native(described.py())?.iter().position(is_this) {
        return Ok((DType::ALL[position], true));
    }
    let name: String = described.getattr("name")?.extract()?;
    match DType::from_name(&name) {
        Some(dtype) => Ok((dtype, described.getattr("isnative")?.is_truthy()?)),
        None => {
            bail!(
                DType,
                "Burnish has no dtype {name}; expected bools, integers, floats or complex numbers";
                dtype = name.clone()
            )
        }
    }
}

/// A dtype as users name it: ours, NumPy's, a name, or Python's `bool`, `int`, `float` or `complex`.
pub fn dtype(given: &Bound<'_, PyAny>) -> Outcome<DType> {
    let py = given.py();
    if let Ok(own) = given.cast::<PyDType>() {
        return Ok(own.get().0);
    }
    let builtins = [
        (py.get_type::<PyBool>(), DType::Bool),
        (py.get_type::<PyInt>(), DType::I64),
        (py.get_type::<PyFloat>(), DType::F32),
        (py.get_type::<PyComplex>(), DType::C64),
    ];
    let builtin = builtins.into_iter().find(|(class, _)| class.is(given)).map(|(_, dtype)| dtype);
    if let Some(dtype) = builtin.or_else(|| DType::from_name(&given.extract::<String>().ok()?)) {
        return Ok(dtype);
    }
    // NumPy reads None as float64.
    match attempt(py, numpy(py)?.call_method1("dtype", (given,)))?.filter(|_| !given.is_none()) {
        Some(described) => Ok(from_numpy(&described)?.0),
        None => bail!(DType, "expected a dtype such as bn.float32, got {}", given.repr()?),
    }
}

pub fn optional_dtype(given: Option<&Bound<'_, PyAny>>) -> Outcome<Option<DType>> {
    given.map(dtype).transpose()
}

/// The `DType` for a name or a NumPy dtype.
#[pyfunction]
#[pyo3(signature = (dtype, /))]
fn as_dtype<'py>(dtype: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDType>> {
    entry("dtype", || Ok(PyDType::of(dtype.py(), self::dtype(dtype)?)?))
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    m.add_class::<PyDType>()?;
    DType::ALL
        .into_iter()
        .try_for_each(|dtype| m.add(dtype.name(), PyDType::of(m.py(), dtype)?))?;
    crate::export!(m: as_dtype);
    Ok(())
}
