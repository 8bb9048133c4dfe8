//! Python's operators and indexing.

// PyO3's code for an operator and its reflection trips this lint when a macro supplies their names.
#![allow(unsafe_op_in_unsafe_fn)]

use burnish_core::ops::{self, Index, Term};
use burnish_core::{BinaryOp, Tensor, Value, bail};
use pyo3::IntoPyObjectExt;
use pyo3::basic::CompareOp;
use pyo3::prelude::*;

use super::{PyTensor, check_lasting, make};
use crate::arguments::{Object, Operand, Site, indices};
use crate::entry::entry;

type Binary = fn(Term, Term) -> burnish_core::Result<Value>;

fn matmul(a: Term, b: Term) -> burnish_core::Result<Value> {
    let device = a.value().or(b.value()).expect("one side is a tensor").device();
    let value = |x: Term| x.to_value(x.dtype(), x.sizes(), device);
    ops::matmul(&value(a)?, &value(b)?)
}

impl PyTensor {
    /// `f(self, other)`, or `f(other, self)` if `reflected`.
    fn operate<'py>(
        &self,
        op: &'static str,
        f: Binary,
        other: &Object<'py>,
        reflected: bool,
    ) -> PyResult<Object<'py>> {
        let py = other.py();
        self.read(op, |x| {
            let Some(other) = Operand::try_from(other, Site::beside(x))? else {
                return Ok(py.NotImplemented().into_bound(py));
            };
            let result =
                if reflected { f(other.term(), x.into())? } else { f(x.into(), other.term())? };
            Ok(PyTensor::from(result).into_bound_py_any(py)?)
        })
    }

    fn update(&self, op: &'static str, f: Binary, other: &Object) -> PyResult<()> {
        entry(op, || {
            let other = Operand::new(other, self.site())?;
            let arithmetic = match op {
                "add" => Some(BinaryOp::Add),
                "subtract" => Some(BinaryOp::Sub),
                "multiply" => Some(BinaryOp::Mul),
                "divide" => Some(BinaryOp::Div),
                _ => None,
            };
            if arithmetic.map_or(Ok(false), |op| self.0.combine_in_place(op, other.term()))? {
                return Ok(());
            }
            Ok(self.0.modify(|x| f(x.into(), other.term())).map(drop)?)
        })
    }
}

macro_rules! operators {
    ($($plain:ident $reflected:ident $in_place:ident: $op:literal $f:path;)+) => {
        #[pymethods]
        impl PyTensor {$(
            fn $plain<'py>(&self, other: &Object<'py>) -> PyResult<Object<'py>> {
                self.operate($op, $f, other, false)
            }

            fn $reflected<'py>(&self, other: &Object<'py>) -> PyResult<Object<'py>> {
                self.operate($op, $f, other, true)
            }

            fn $in_place(&self, other: &Object) -> PyResult<()> {
                self.update($op, $f, other)
            }
        )+}
    };
}

operators! {
    __add__ __radd__ __iadd__: "add" ops::add;
    __sub__ __rsub__ __isub__: "subtract" ops::subtract;
    __mul__ __rmul__ __imul__: "multiply" ops::multiply;
    __truediv__ __rtruediv__ __itruediv__: "divide" ops::divide;
    __floordiv__ __rfloordiv__ __ifloordiv__: "floor_divide" ops::floor_divide;
    __mod__ __rmod__ __imod__: "remainder" ops::remainder;
    __matmul__ __rmatmul__ __imatmul__: "matmul" matmul;
    __and__ __rand__ __iand__: "bitwise_and" ops::bitwise_and;
    __or__ __ror__ __ior__: "bitwise_or" ops::bitwise_or;
    __xor__ __rxor__ __ixor__: "bitwise_xor" ops::bitwise_xor;
    __lshift__ __rlshift__ __ilshift__: "bitwise_left_shift" ops::bitwise_left_shift;
    __rshift__ __rrshift__ __irshift__: "bitwise_right_shift" ops::bitwise_right_shift;
}

fn refuse_modulus(modulus: Option<&Object>) -> PyResult<()> {
    modulus.map_or(Ok(()), |_| {
        Err(pyo3::exceptions::PyTypeError::new_err("pow() of a tensor takes no modulus"))
    })
}

#[pymethods]
impl PyTensor {
    fn __pow__<'py>(&self, other: &Object<'py>, modulus: Option<&Object>) -> PyResult<Object<'py>> {
        refuse_modulus(modulus)?;
        self.operate("pow", ops::pow, other, false)
    }

    fn __rpow__<'py>(
        &self,
        other: &Object<'py>,
        modulus: Option<&Object>,
    ) -> PyResult<Object<'py>> {
        refuse_modulus(modulus)?;
        self.operate("pow", ops::pow, other, true)
    }

    fn __ipow__(&self, other: &Object, _modulus: Option<&Object>) -> PyResult<()> {
        self.update("pow", ops::pow, other)
    }

    fn __richcmp__<'py>(
        &self,
        other: &Object<'py>,
        comparison: CompareOp,
    ) -> PyResult<Object<'py>> {
        let (op, f): (_, Binary) = match comparison {
            CompareOp::Eq => ("equal", ops::equal),
            CompareOp::Ne => ("not_equal", ops::not_equal),
            CompareOp::Lt => ("less", ops::less),
            CompareOp::Le => ("less_equal", ops::less_equal),
            CompareOp::Gt => ("greater", ops::greater),
            CompareOp::Ge => ("greater_equal", ops::greater_equal),
        };
        self.operate(op, f, other, false)
    }

    fn __neg__(&self) -> PyResult<PyTensor> {
        self.map("negative", ops::negative)
    }

    fn __pos__(&self) -> PyResult<PyTensor> {
        self.map("positive", ops::positive)
    }

    fn __abs__(&self) -> PyResult<PyTensor> {
        self.map("abs", ops::abs)
    }

    fn __invert__(&self) -> PyResult<PyTensor> {
        self.map("bitwise_invert", ops::bitwise_invert)
    }

    fn __len__(&self) -> PyResult<usize> {
        self.read("len", |x| Ok(rows(x)?))
    }

    fn __iter__(&self) -> PyResult<Rows> {
        self.read("iter", |x| Ok(Rows { positions: 0..rows(x)?, value: x.clone() }))
    }

    /// Whether any element equals `other`, as in NumPy.
    fn __contains__(&self, other: &Object) -> PyResult<bool> {
        self.read("in", |x| {
            let matches = ops::equal(x.into(), Operand::new(other, self.site())?.term())?;
            Ok(ops::any(&matches, ops::Over { axes: None, keepdims: false })?.item()?.to_f64()
                != 0.0)
        })
    }

    fn __getitem__(&self, key: &Object) -> PyResult<PyTensor> {
        make("index", || Ok(self.0.index(&indices(key, self.site())?)?))
    }

    fn __setitem__(slf: &Bound<'_, Self>, key: &Object, value: &Object) -> PyResult<()> {
        entry("setitem", || {
            check_lasting(slf)?;
            let (indices, new) =
                (indices(key, slf.get().site())?, Operand::for_storing(value, slf.get())?);
            Ok(slf.get().0.assign_at(&indices, new.term())?)
        })
    }
}

fn rows(x: &Value) -> burnish_core::Result<usize> {
    match x.sizes().first() {
        Some(rows) => Ok(rows.fixed()),
        // Python and NumPy take a TypeError to mean that this is not a sequence.
        None => bail!(
            DType,
            "a tensor with no axes has no length and no rows; `item()` gives its number"
        ),
    }
}

/// An iterator over a tensor's first axis, as it was when the loop began.
#[pyclass(module = "burnish._core")]
struct Rows {
    value: Value,
    positions: std::ops::Range<usize>,
}

#[pymethods]
impl Rows {
    fn __iter__(slf: PyRef<'_, Self>) -> PyRef<'_, Self> {
        slf
    }

    fn __next__(&mut self) -> PyResult<Option<PyTensor>> {
        let row = |position: usize| {
            let row = || ops::index(&self.value, &[Index::Int(position.into())]);
            entry("iter", || Ok(PyTensor(Tensor::row(row()?))))
        };
        self.positions.next().map(row).transpose()
    }
}
