//! The draws behind `burnish.random`. Each advances `state`, a uint64 tensor `[key, counter]`.

use burnish_core::ops::random::{self, Draw};
use burnish_core::{DType, Number, Value, ops};
use pyo3::prelude::*;

use crate::arguments::{Object, Operand, Shape, Site, number, wrong_type};
use crate::devices::existing;
use crate::dtypes::optional_dtype;
use crate::entry::Outcome;
use crate::sizes;
use crate::tensor::{PyTensor, make};

fn integer(object: &Object) -> Outcome<i128> {
    match number(object)? {
        Some(Number::Int(integer)) => Ok(integer),
        _ => Err(wrong_type("an integer", object)),
    }
}

fn integers(draw: Draw, low: &Object, high: &Object) -> Outcome<Value> {
    Ok(match (integer(low)?, sizes::free_integer(high)) {
        (0, Some(high)) => random::indices(draw, high)?,
        (low, _) => random::integers(draw, low, integer(high)?)?,
    })
}

/// Each row is a name, the core's function, its parameters and their kind, and the default dtype.
macro_rules! draws {
    ($($name:ident: $op:ident($($parameter:ident),+ => $kind:ident) $default:ident;)+) => {
        $(#[pyfunction]
        fn $name(
            state: &PyTensor,
            shape: Shape,
            $($parameter: &Object,)+
            dtype: Option<&Object>,
            device: Option<&Object>,
        ) -> PyResult<PyTensor> {
            make(stringify!($op), || {
                let site = Site::at(device.map(existing).transpose()?).or(Site::of([$($parameter),+]));
                let draw = Draw {
                    state: &state.0,
                    shape: ops::check_sizes(&shape)?,
                    dtype: optional_dtype(dtype)?.unwrap_or(DType::$default),
                    device: site.device()?,
                };
                draws!(@$kind $op draw site $($parameter)+)
            })
        })+

        pub fn register(m: &Bound<'_, PyModule>) -> PyResult<()> {
            crate::export!(m: $($name)+);
            Ok(())
        }
    };
    (@term $op:ident $draw:ident $site:ident $($x:ident)+) => {
        Ok(random::$op($draw, $(Operand::new($x, $site)?.term()),+)?)
    };
    (@integer $op:ident $draw:ident $site:ident $($x:ident)+) => { $op($draw, $($x),+) };
}

draws! {
    random_uniform: uniform(low, high => term) F32;
    random_normal: normal(loc, scale => term) F32;
    random_integers: integers(low, high => integer) I64;
    random_bernoulli: bernoulli(p => term) Bool;
}
