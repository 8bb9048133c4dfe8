//! Elementwise functions, and dtypes.

use burnish_core::{bail, ops};
use pyo3::prelude::*;

use crate::arguments::{Object, Operand, Site, number};
use crate::devices::existing;
use crate::dtypes::{self, PyDType};
use crate::entry::{Outcome, entry};
use crate::tensor::{PyTensor, converted, make};

/// Each row is a name, a summary, and an example's arguments and result.
macro_rules! table {
    (
        $register:ident, $parameters:tt, $($name:ident: $summary:literal, $example:literal =>
        $result:literal;)+
    ) => {
        $(table!(@one $name, $parameters, $summary, $example, $result);)+

        fn $register(m: &Bound<'_, PyModule>) -> PyResult<()> {
            crate::export!(m: $($name)+);
            Ok(())
        }
    };
    (
        @one $name:ident, ($($x:ident),+ => $convert:ident), $summary:literal, $example:literal,
        $result:literal
    ) => {
        #[doc = concat!($summary, "\n\n>>> bn.", stringify!($name), "(", $example, ").tolist()\n",
            $result)]
        #[pyfunction]
        #[pyo3(signature = ($($x),+, /))]
        fn $name($($x: &Object),+) -> PyResult<PyTensor> {
            make(stringify!($name), || {
                let site = Site::of([$($x),+]);
                Ok(ops::$name($(table!(@$convert site $x)),+)?)
            })
        }
    };
    (@value $site:ident $x:ident) => { &$site.value($x)? };
    (@term $site:ident $x:ident) => { Operand::new($x, $site)?.term() };
}

table! {
    register_unary, (x => value),
    abs: "The absolute value.", "[-1, 2]" => "[1, 2]";
    negative: "`-x`.", "[-1, 2]" => "[1, -2]";
    positive: "`+x`.", "[-1, 2]" => "[-1, 2]";
    sign: "-1, 0 or 1; NaN for NaN.", "[-3, 0, 2]" => "[-1, 0, 1]";
    square: "`x * x`.", "[-3, 2]" => "[9, 4]";
    reciprocal: "`1 / x`. Integers give float32, unlike in NumPy.", "[2, 4]" => "[0.5, 0.25]";
    sqrt: "The square root.", "[4.0, 9.0]" => "[2.0, 3.0]";
    rsqrt: "`1 / sqrt(x)`.", "[4.0]" => "[0.5]";
    exp: "`e ** x`.", "[0.0]" => "[1.0]";
    expm1: "`exp(x) - 1`, accurate near 0.", "[0.0]" => "[0.0]";
    log: "The natural logarithm.", "[1.0, 0.0]" => "[0.0, -inf]";
    log1p: "`log(1 + x)`, accurate near 0.", "[0.0]" => "[0.0]";
    sin: "The sine, of radians.", "[0.0]" => "[0.0]";
    cos: "The cosine, of radians.", "[0.0]" => "[1.0]";
    tanh: "The hyperbolic tangent.", "[0.0, 50.0]" => "[0.0, 1.0]";
    erf: "The error function.", "[0.0, 9.0]" => "[0.0, 1.0]";
    sigmoid: "`1 / (1 + exp(-x))`.", "[0.0]" => "[0.5]";
    relu: "`maximum(x, 0)`, with a gradient of 0 at 0.", "[-1.0, 2.0]" => "[0.0, 2.0]";
    floor: "Rounds down.", "[-1.5, 1.5]" => "[-2.0, 1.0]";
    ceil: "Rounds up.", "[-1.5, 1.5]" => "[-1.0, 2.0]";
    trunc: "Rounds towards zero.", "[-1.5, 1.5]" => "[-1.0, 1.0]";
    round: "Rounds to the nearest integer, and a half to the even one.",
        "[1.5, 2.5]" => "[2.0, 2.0]";
    isnan: "Where `x` is NaN.", "[1.0, np.nan]" => "[False, True]";
    isinf: "Where `x` is infinite.", "[1.0, -np.inf]" => "[False, True]";
    isfinite: "Where `x` is neither NaN nor infinite.", "[1.0, np.nan]" => "[True, False]";
    logical_not: "Where `x` is zero.", "[0, 2]" => "[True, False]";
    bitwise_invert: "`~x`, for bools and integers.", "[0, 5]" => "[-1, -6]";
    tan: "The tangent, of radians.", "[0.0]" => "[0.0]";
    sinh: "The hyperbolic sine.", "[0.0]" => "[0.0]";
    cosh: "The hyperbolic cosine.", "[0.0]" => "[1.0]";
    asin: "The inverse sine.", "[0.0, 2.0]" => "[0.0, nan]";
    acos: "The inverse cosine.", "[1.0]" => "[0.0]";
    atan: "The inverse tangent.", "[0.0]" => "[0.0]";
    asinh: "The inverse hyperbolic sine.", "[0.0]" => "[0.0]";
    acosh: "The inverse hyperbolic cosine.", "[1.0]" => "[0.0]";
    atanh: "The inverse hyperbolic tangent.", "[0.0, 1.0]" => "[0.0, inf]";
    deg2rad: "Degrees as radians.", "np.float64([180])" => "[3.141592653589793]";
    rad2deg: "Radians as degrees.", "np.float64([np.pi])" => "[180.0]";
    log2: "The logarithm to base 2.", "[8.0]" => "[3.0]";
    log10: "The logarithm to base 10.", "[1000.0]" => "[3.0]";
    cbrt: "The real cube root.", "[-8.0]" => "[-2.0]";
    erfc: "`1 - erf(x)`, accurate for large `x`.", "[0.0]" => "[1.0]";
    erfinv: "The inverse of `erf`.", "[0.0, 1.0]" => "[0.0, inf]";
    signbit: "Where the sign bit is set.", "[-0.0, 1.0]" => "[True, False]";
    real: "The real part.", "[1 + 2j]" => "[1.0]";
    imag: "The imaginary part.", "[1 + 2j]" => "[2.0]";
    conj: "The complex conjugate.", "[1 + 2j]" => "[(1-2j)]";
    clz: "How many zero bits come before an integer's highest set bit.", "np.uint8([0, 3])" => "[8, 6]";
    population_count: "How many of an integer's bits are set.", "np.int8([7, -1])" => "[3, 8]";
    stop_gradient: "`x` as a constant, through which no gradient flows.", "[1.0]" => "[1.0]";
}

table! {
    register_binary, (x1, x2 => term),
    add: "`x1 + x2`.", "[1, 2], 1" => "[2, 3]";
    subtract: "`x1 - x2`.", "[1, 2], 1" => "[0, 1]";
    multiply: "`x1 * x2`.", "[1, 2], 3" => "[3, 6]";
    divide: "`x1 / x2`. Integers give float32, where NumPy gives float64.",
        "[1, 2], 2" => "[0.5, 1.0]";
    floor_divide: "`x1 // x2`, rounded down. An integer divided by 0 gives 0.",
        "[-7, 7], 3" => "[-3, 2]";
    remainder: "`x1 % x2`, with the sign of `x2`.", "[-7, 7], 3" => "[2, 1]";
    pow: "`x1 ** x2`. An integer to a negative power raises.", "[-2, 3], 3" => "[-8, 27]";
    maximum: "The greater of each pair, or NaN if either is.", "[1, 5], 3" => "[3, 5]";
    minimum: "The lesser of each pair, or NaN if either is.", "[1, 5], 3" => "[1, 3]";
    atan2: "The angle of the point `(x2, x1)`, from -pi to pi.", "[0.0], 1.0" => "[0.0]";
    hypot: "`sqrt(x1**2 + x2**2)`, without overflow.", "[3.0], 4.0" => "[5.0]";
    logaddexp: "`log(exp(x1) + exp(x2))`, without overflow.", "[1000.0], 0.0" => "[1000.0]";
    copysign: "The size of `x1` with the sign of `x2`.", "[2.0], -0.0" => "[-2.0]";
    nextafter: "The float next to `x1`, towards `x2`.", "[2.0**24], np.inf" => "[16777218.0]";
    complex: "`x1 + 1j * x2`, exactly.", "[1.0], 2.0" => "[(1+2j)]";
    equal: "`x1 == x2`.", "[1, 2], 2" => "[False, True]";
    not_equal: "`x1 != x2`.", "[1, 2], 2" => "[True, False]";
    less: "`x1 < x2`.", "[1, 2], 2" => "[True, False]";
    less_equal: "`x1 <= x2`.", "[2, 3], 2" => "[True, False]";
    greater: "`x1 > x2`.", "[2, 3], 2" => "[False, True]";
    greater_equal: "`x1 >= x2`.", "[1, 2], 2" => "[False, True]";
    logical_and: "Where both are other than zero.", "[0, 2], 1" => "[False, True]";
    logical_or: "Where either is other than zero.", "[0, 2], 0" => "[False, True]";
    logical_xor: "Where just one is other than zero.", "[0, 2], 1" => "[True, False]";
    bitwise_and: "`x1 & x2`.", "[5, 6], 3" => "[1, 2]";
    bitwise_or: "`x1 | x2`.", "[4, 6], 1" => "[5, 7]";
    bitwise_xor: "`x1 ^ x2`.", "[5, 6], 3" => "[6, 5]";
    bitwise_left_shift: "`x1 << x2`.", "[1, 3], 2" => "[4, 12]";
    bitwise_right_shift: "`x1 >> x2`, which keeps the sign.", "[-8, 8], 2" => "[-2, 2]";
}

/// `x1` where `condition` is true, and `x2` elsewhere. All three broadcast.
///
/// >>> bn.where([True, False], 1, [5, 6]).tolist()
/// [1, 6]
#[pyfunction]
#[pyo3(name = "where", signature = (condition, x1, x2, /))]
fn select(condition: &Object, x1: &Object, x2: &Object) -> PyResult<PyTensor> {
    make("where", || {
        let site = Site::of([condition, x1, x2]);
        let (x1, x2) = (Operand::new(x1, site)?, Operand::new(x2, site)?);
        Ok(ops::select(&site.value(condition)?, x1.term(), x2.term())?)
    })
}

/// `x` raised to `min` and then lowered to `max`. Either may be None.
///
/// >>> bn.clip([1, 5, 9], 2, 6).tolist()
/// [2, 5, 6]
#[pyfunction]
#[pyo3(signature = (x, /, min = None, max = None))]
pub fn clip(x: &Object, min: Option<&Object>, max: Option<&Object>) -> PyResult<PyTensor> {
    make("clip", || {
        let site = Site::of([x].into_iter().chain(min).chain(max));
        let bound = |given: Option<&Object>| given.map(|b| Operand::new(b, site)).transpose();
        let (min, max) = (bound(min)?, bound(max)?);
        Ok(ops::clip(
            &site.value(x)?,
            min.as_ref().map(Operand::term),
            max.as_ref().map(Operand::term),
        )?)
    })
}

/// `x` as `dtype`. Integers wrap, and floats round towards zero to integers.
///
/// >>> bn.astype([1.7, -1.7], bn.int32).tolist()
/// [1, -1]
#[pyfunction]
#[pyo3(signature = (x, dtype, /, *, copy = true, device = None))]
fn astype<'py>(
    x: &Object<'py>,
    dtype: &Object,
    copy: bool,
    device: Option<&Object>,
) -> PyResult<Bound<'py, PyTensor>> {
    entry("astype", || {
        let (dtype, site) = (dtypes::dtype(dtype)?, Site::at(device.map(existing).transpose()?));
        match x.cast::<PyTensor>() {
            Ok(tensor) => converted(tensor, dtype, site, copy),
            Err(_) => Ok(Bound::new(x.py(), PyTensor::from(site.value(x)?.cast(dtype)?))?),
        }
    })
}

/// The dtype of an operation on these tensors, arrays, dtypes and numbers.
///
/// >>> bn.result_type(bn.int8, bn.uint8), bn.result_type(bn.int64, bn.float16, 2.0)
/// (burnish.int16, burnish.float16)
#[pyfunction]
#[pyo3(signature = (*arrays_and_dtypes))]
fn result_type<'py>(
    arrays_and_dtypes: &Bound<'py, pyo3::types::PyTuple>,
) -> PyResult<Bound<'py, PyDType>> {
    entry("result_type", || -> Outcome<_> {
        let (mut found, mut numbers) = (Vec::new(), Vec::new());
        for item in arrays_and_dtypes {
            let free = crate::sizes::free(&item).map(|it| it.example());
            match free.map_or_else(|| number(&item), |it| Ok(Some(it)))? {
                Some(number) => numbers.push(number),
                None if item.is_instance_of::<PyTensor>() || crate::arrays::is_array(&item)? => {
                    found.push(dtypes::dtype(&item.getattr("dtype")?)?);
                }
                None => found.push(dtypes::dtype(&item)?),
            }
        }
        match ops::promote(found.into_iter(), numbers.into_iter()) {
            Some(dtype) => Ok(PyDType::of(arrays_and_dtypes.py(), dtype)?),
            None => bail!(Argument, "expected at least one tensor or dtype, got none"),
        }
    })
}

pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::export!(m: select clip astype result_type);
    register_unary(m)?;
    register_binary(m)
}
