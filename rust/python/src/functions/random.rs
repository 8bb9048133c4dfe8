//! The draws behind `burnish.random`. Each advances `state`, a uint64 tensor `[key, counter]`.

use burnish_core::ops::random::{self, Draw};
use burnish_core::{DType, Number, Value, ops};
use pyo3::prelude::*;

use crate::arguments::{Ints, Object, Operand, number, wrong_type};
use crate::devices::device_or_default;
use crate::dtypes::optional_dtype;
use crate::entry::Outcome;
use crate::tensor::{PyTensor, make};

/// Defines a function of `(state, shape, parameters.., dtype, device)`.
macro_rules! draws {
    ($($name:ident $op:literal $default:ident |$draw:ident, $($parameter:ident),+| $body:expr;)+) => {
        $(#[pyfunction]
        fn $name(state: &PyTensor, shape: Ints, $($parameter: &Object,)+ dtype: Option<&Object>, device: Option<&Object>) -> PyResult<PyTensor> {
            make($op, || -> Outcome<Value> {
                let (shape, dtype) = (ops::shape_of(&shape)?, optional_dtype(dtype)?.unwrap_or(DType::$default));
                let $draw = Draw { state: &state.0, shape: &shape, dtype, device: device_or_default(device)? };
                Ok($body?)
            })
        })+

        pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
            crate::export!(m: $($name)+);
            Ok(())
        }
    };
}

fn integer(object: &Object) -> Outcome<i128> {
    if let Some(Number::Int(integer)) = number(object)? {
        Ok(integer)
    } else {
        Err(wrong_type("an integer", object))
    }
}

draws! {
    random_uniform "uniform" F32 |draw, low, high| random::uniform(draw, Operand::new(low)?.term(), Operand::new(high)?.term());
    random_normal "normal" F32 |draw, loc, scale| random::normal(draw, Operand::new(loc)?.term(), Operand::new(scale)?.term());
    random_integers "integers" I64 |draw, low, high| random::integers(draw, integer(low)?, integer(high)?);
    random_bernoulli "bernoulli" Bool |draw, p| random::bernoulli(draw, Operand::new(p)?.term());
}
