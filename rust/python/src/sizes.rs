//! Free sizes as Python sees them: numbers that stay formulas for as long as they can.

use std::cell::Cell;

use burnish_core::{Function, Number, Quantity, Relation, Size, Symbols};
use pyo3::IntoPyObjectExt;
use pyo3::basic::CompareOp;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyTuple, PyType};

use crate::arguments::{Length, Object};
use crate::arrays;
use crate::tensor::PyTensor;

/// A higher power of an integer fixes its base.
const MAX_EXPONENT: i64 = 8;

thread_local! {
    /// Whether the free sizes are those of an export, which fails if one is fixed.
    pub static MUST_STAY_FREE: Cell<bool> = const { Cell::new(false) };
    /// Whether text is being made for `print`, and so cannot reach the traced function.
    static SHOWS_FORMULAS: Cell<bool> = const { Cell::new(false) };
}

/// An `int` or a `float` that is computed from free sizes.
///
/// It is no subclass of either, since native code would then read its value and record no condition.
/// Whatever needs the value fixes it. After its trace, it acts as the number that it was.
#[pyclass(frozen, name = "Size", module = "burnish._core")]
pub struct PySize(pub Quantity);

pub fn plain(py: Python<'_>, number: Number) -> PyResult<Object<'_>> {
    match number {
        Number::Int(integer) => integer.into_bound_py_any(py),
        float => float.to_f64().into_bound_py_any(py),
    }
}

/// A plain number, unless it may still vary.
#[inline]
pub fn to_python(py: Python<'_>, quantity: impl Into<Quantity>) -> PyResult<Object<'_>> {
    match quantity.into() {
        Quantity::Size(size) if let Some(known) = size.known() => known.into_bound_py_any(py),
        free if free.is_free() => PySize(free).into_bound_py_any(py),
        constant => plain(py, constant.example()),
    }
}

/// The free number that `object` is, if it is one.
#[inline]
pub fn free(object: &Object) -> Option<Quantity> {
    object.cast_exact::<PySize>().ok().map(|size| size.get().0)
}

/// The same for a free integer.
pub fn free_integer(object: &Object) -> Option<Size> {
    if let Quantity::Size(size) = free(object)? { Some(size) } else { None }
}

/// What can be an operand of a formula. NumPy's 64-bit scalars keep their own types, so they can only
/// in an export, from which no number escapes.
fn operand(object: &Object) -> Option<Quantity> {
    if object.is_exact_instance_of::<PyInt>() || object.is_exact_instance_of::<PyBool>() {
        let fits = |integer: &i64| integer.unsigned_abs() < Size::LIMIT as u64;
        object.extract().ok().filter(fits).map(|integer| Size::new(integer).into())
    } else if let Ok(float) = object.cast_exact::<PyFloat>() {
        float.value().is_finite().then(|| float.value().into())
    } else if MUST_STAY_FREE.get() && arrays::is_scalar(object).ok()? {
        let name = object.get_type().name().ok()?;
        (name == "int64" || name == "float64")
            .then(|| operand(&object.call_method0("item").ok()?))?
    } else {
        free(object)
    }
}

fn fixed<'py>(object: &Object<'py>) -> PyResult<Object<'py>> {
    free(object).map_or_else(|| Ok(object.clone()), |free| plain(object.py(), free.fix()))
}

/// Python's `a <function> b` as a formula, if it is one.
fn formula(function: Function, a: Quantity, b: Quantity) -> Option<Quantity> {
    match (function, a, b) {
        (Function::Div | Function::FloorDiv | Function::Rem, ..)
            if b.test(Relation::Eq, Size::ZERO.into()) =>
        {
            None
        }
        (Function::Pow, Quantity::Size(_), Quantity::Size(exponent)) if exponent >= 0 => {
            let count = exponent.known().filter(|&count| count <= MAX_EXPONENT)?;
            (0..count)
                .try_fold(Size::ONE.into(), |power: Quantity, _| power.apply(Function::Mul, a))
        }
        _ => a.apply(function, b),
    }
}

/// Python's `operator.<name>(a, b)`, which is a formula where `function` makes one.
fn operate<'py>(
    name: &str,
    function: Option<Function>,
    a: &Object<'py>,
    b: &Object<'py>,
) -> PyResult<Object<'py>> {
    let py = a.py();
    if a.is_instance_of::<PyTensor>() || b.is_instance_of::<PyTensor>() {
        return Ok(py.NotImplemented().into_bound(py));
    }
    match function.and_then(|function| formula(function, operand(a)?, operand(b)?)) {
        Some(result) => to_python(py, result),
        None => py.import("operator")?.call_method1(name, (fixed(a)?, fixed(b)?)),
    }
}

macro_rules! operators {
    ($($plain:ident $reflected:ident $function:expr;)+) => {
        #[pymethods]
        impl PySize {$(
            fn $plain<'py>(slf: &Bound<'py, Self>, other: &Object<'py>) -> PyResult<Object<'py>> {
                operate(stringify!($plain), $function, slf, other)
            }

            fn $reflected<'py>(slf: &Bound<'py, Self>, other: &Object<'py>) -> PyResult<Object<'py>> {
                operate(stringify!($plain), $function, other, slf)
            }
        )+}
    };
}

// PyO3's code for an operator and its reflection trips this lint when a macro supplies their names.
#[allow(unsafe_op_in_unsafe_fn)]
mod arithmetic {
    use super::*;

    operators! {
        __add__ __radd__ Some(Function::Add);
        __sub__ __rsub__ Some(Function::Sub);
        __mul__ __rmul__ Some(Function::Mul);
        __truediv__ __rtruediv__ Some(Function::Div);
        __floordiv__ __rfloordiv__ Some(Function::FloorDiv);
        __mod__ __rmod__ Some(Function::Rem);
        __and__ __rand__ None;
        __or__ __ror__ None;
        __xor__ __rxor__ None;
        __lshift__ __rlshift__ None;
        __rshift__ __rrshift__ None;
    }
}

fn power<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    modulus: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    match modulus {
        None => operate("pow", Some(Function::Pow), a, b),
        Some(modulus) => fixed(a)?.pow(fixed(b)?, fixed(modulus)?),
    }
}

impl PySize {
    fn value<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        plain(py, self.0.fix())
    }

    fn is_integer(&self) -> bool {
        matches!(self.0, Quantity::Size(_))
    }

    fn is_negative(&self) -> bool {
        self.0.test(Relation::Lt, Size::ZERO.into())
    }
}

#[pymethods]
impl PySize {
    /// Makes NumPy's scalars and arrays leave their operators to us.
    #[classattr]
    #[pyo3(name = "__array_priority__")]
    const ARRAY_PRIORITY: i32 = 100;

    /// For `isinstance`.
    #[getter]
    fn __class__<'py>(&self, py: Python<'py>) -> Bound<'py, PyType> {
        if self.is_integer() { py.get_type::<PyInt>() } else { py.get_type::<PyFloat>() }
    }

    fn __pow__<'py>(
        slf: &Bound<'py, Self>,
        other: &Object<'py>,
        modulus: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        power(slf, other, modulus)
    }

    fn __rpow__<'py>(
        slf: &Bound<'py, Self>,
        other: &Object<'py>,
        modulus: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        power(other, slf, modulus)
    }

    fn __divmod__<'py>(
        slf: &Bound<'py, Self>,
        other: &Object<'py>,
    ) -> PyResult<(Object<'py>, Object<'py>)> {
        Ok((slf.floor_div(other)?, slf.rem(other)?))
    }

    fn __rdivmod__<'py>(
        slf: &Bound<'py, Self>,
        other: &Object<'py>,
    ) -> PyResult<(Object<'py>, Object<'py>)> {
        Ok((other.floor_div(slf)?, other.rem(slf)?))
    }

    fn __neg__<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        slf.mul(-1)
    }

    fn __pos__<'py>(slf: &Bound<'py, Self>) -> Bound<'py, Self> {
        slf.clone()
    }

    fn __abs__<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        // Adding 0 makes -0.0 positive.
        if slf.get().is_negative() { slf.neg() } else { slf.add(0) }
    }

    fn __invert__<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.value(py)?.bitnot()
    }

    fn __floor__<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        match self.0.apply(Function::Floor, Size::ZERO.into()) {
            Some(floor) => to_python(py, floor),
            None => self.value(py)?.call_method0("__floor__"),
        }
    }

    fn __ceil__<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        slf.neg()?.call_method0("__floor__")?.neg()
    }

    fn __trunc__<'py>(slf: &Bound<'py, Self>) -> PyResult<Object<'py>> {
        slf.call_method0(if slf.get().is_negative() { "__ceil__" } else { "__floor__" })
    }

    #[pyo3(signature = (*digits))]
    fn __round__<'py>(
        slf: &Bound<'py, Self>,
        digits: &Bound<'py, PyTuple>,
    ) -> PyResult<Object<'py>> {
        if slf.get().is_integer() && digits.is_empty() {
            return Ok(slf.clone().into_any());
        }
        fixed(slf)?.call_method1("__round__", digits)
    }

    fn __richcmp__<'py>(
        &self,
        other: &Object<'py>,
        comparison: CompareOp,
    ) -> PyResult<Object<'py>> {
        let (py, a) = (other.py(), self.0);
        let Some(b) = operand(other) else {
            let is_unrelated =
                other.is_none() || other.is_exact_instance_of::<pyo3::types::PyString>();
            if is_unrelated || other.is_instance_of::<PyTensor>() {
                return Ok(py.NotImplemented().into_bound(py));
            }
            // Such a number is NaN, or beyond every size.
            let is_beyond = other.is_exact_instance_of::<PyFloat>()
                || self.is_integer() && other.is_exact_instance_of::<PyInt>();
            let value = if is_beyond { plain(py, a.example())? } else { self.value(py)? };
            return value.rich_compare(other, comparison);
        };
        let holds = match comparison {
            CompareOp::Eq => a.test(Relation::Eq, b),
            CompareOp::Ne => a.test(Relation::Ne, b),
            CompareOp::Lt => a.test(Relation::Lt, b),
            CompareOp::Le => a.test(Relation::Le, b),
            CompareOp::Gt => b.test(Relation::Lt, a),
            CompareOp::Ge => b.test(Relation::Le, a),
        };
        holds.into_bound_py_any(py)
    }

    fn __bool__(&self) -> bool {
        self.0.test(Relation::Ne, Size::ZERO.into())
    }

    fn __index__<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        py.import("operator")?.call_method1("index", (self.value(py)?,))
    }

    fn __int__<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.value(py)?.call_method0("__int__")
    }

    fn __float__(&self) -> f64 {
        self.0.fix().to_f64()
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        // einops does without its cache of shapes if a size cannot be a key.
        let caller = || {
            py.import("sys")?
                .call_method0("_getframe")?
                .getattr("f_globals")?
                .get_item("__name__")?
                .extract::<String>()
        };
        let is_refused =
            MUST_STAY_FREE.get() || caller().is_ok_and(|name| name.starts_with("einops."));
        if Symbols::are_open() && is_refused {
            return Err(PyTypeError::new_err(
                "a free size cannot be a key of a dict or of a cache",
            ));
        }
        self.value(py)?.hash()
    }

    /// In an export, `print(len(x), x.shape)` shows formulas, and so fixes nothing.
    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        match Symbols::describe(self.0).filter(|_| MUST_STAY_FREE.get() && SHOWS_FORMULAS.get()) {
            Some(formula) => Ok(formula),
            None => self.value(py)?.repr()?.extract(),
        }
    }

    #[pyo3(signature = (spec, /))]
    fn __format__(&self, py: Python<'_>, spec: &str) -> PyResult<String> {
        self.value(py)?.call_method1("__format__", (spec,))?.extract()
    }

    #[pyo3(signature = (dtype = None, **_options))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<&Object<'py>>,
        _options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        arrays::numpy(py)?.call_method1("asarray", (self.value(py)?, dtype))
    }

    /// As NumPy treats Python's own numbers, which take the dtype of the arrays beside them.
    #[pyo3(signature = (ufunc, method, /, *inputs, **options))]
    fn __array_ufunc__<'py>(
        &self,
        ufunc: &Object<'py>,
        method: &str,
        inputs: Vec<Object<'py>>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let function = match &*ufunc.getattr("__name__")?.extract::<String>()? {
            "add" => Some(Function::Add),
            "subtract" => Some(Function::Sub),
            "multiply" => Some(Function::Mul),
            "divide" => Some(Function::Div),
            "floor_divide" => Some(Function::FloorDiv),
            "sqrt" => Some(Function::Sqrt),
            _ => None,
        };
        let is_plain =
            MUST_STAY_FREE.get() && method == "__call__" && options.is_none_or(|it| it.is_empty());
        let as_formula =
            |function| formula(function, operand(inputs.first()?)?, operand(inputs.last()?)?);
        if let Some(result) = function.filter(|_| is_plain).and_then(as_formula) {
            return to_python(ufunc.py(), result);
        }
        let inputs = inputs.iter().map(fixed).collect::<PyResult<Vec<_>>>()?;
        ufunc.call_method(method, PyTuple::new(ufunc.py(), inputs)?, options)
    }

    fn __copy__<'py>(slf: &Bound<'py, Self>) -> Bound<'py, Self> {
        slf.clone()
    }

    #[pyo3(signature = (_memo, /))]
    fn __deepcopy__<'py>(slf: &Bound<'py, Self>, _memo: &Object<'py>) -> Bound<'py, Self> {
        slf.clone()
    }

    #[pyo3(signature = (_protocol, /))]
    fn __reduce_ex__<'py>(
        &self,
        py: Python<'py>,
        _protocol: &Object<'py>,
    ) -> PyResult<(Bound<'py, PyType>, (Object<'py>,))> {
        Ok((self.__class__(py), (self.value(py)?,)))
    }

    /// A name that numbers lack fixes nothing.
    fn __getattr__<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Object<'py>> {
        plain(py, self.0.example())?.getattr(name)?;
        self.value(py)?.getattr(name)
    }
}

/// `len`, which leaves a tensor's length free.
#[pyfunction]
#[pyo3(signature = (obj, /))]
fn free_len<'py>(obj: &Object<'py>) -> PyResult<Object<'py>> {
    let tensor = obj.cast_exact::<PyTensor>().ok().and_then(|tensor| tensor.get().0.get().ok());
    match tensor.and_then(|x| x.sizes().first().copied()) {
        Some(rows) => to_python(obj.py(), rows),
        None => obj.len()?.into_bound_py_any(obj.py()),
    }
}

/// The square root of a free number as a formula, or else None.
#[pyfunction]
#[pyo3(signature = (x, /))]
fn free_sqrt<'py>(x: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    let root = free(x).and_then(|x| x.apply(Function::Sqrt, Size::ZERO.into()));
    root.map(|root| to_python(x.py(), root)).transpose()
}

/// The lesser of two integers, with no condition on which that is.
#[pyfunction]
#[pyo3(signature = (a, b, /))]
fn min_size(py: Python<'_>, a: Length, b: Length) -> PyResult<Object<'_>> {
    to_python(py, a.0.min(b.0))
}

/// The greater of two integers, with no condition on which that is.
#[pyfunction]
#[pyo3(signature = (a, b, /))]
fn max_size(py: Python<'_>, a: Length, b: Length) -> PyResult<Object<'_>> {
    to_python(py, a.0.max(b.0))
}

/// An integer's value in this call, for a choice that is right either way. It records nothing.
#[pyfunction]
#[pyo3(signature = (size, /))]
fn example_size(size: Length) -> i64 {
    size.0.example()
}

/// Sets whether `repr` gives an export's sizes as formulas on this thread, and returns what held.
#[pyfunction]
#[pyo3(signature = (shows, /))]
fn show_formulas(shows: bool) -> bool {
    SHOWS_FORMULAS.replace(shows)
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    m.add_class::<PySize>()?;
    crate::export!(m: free_len free_sqrt min_size max_size example_size show_formulas);
    Ok(())
}
