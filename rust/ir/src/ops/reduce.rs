//! Reductions, and running sums and products.

use serde::{Deserialize, Serialize};

use super::{Primitive, ensure, only};
use crate::{Axes, DType, Number, Scalar, Type, Typed, Types};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReduceOp {
    Sum,
    Prod,
    Max,
    Min,
}

impl ReduceOp {
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum => Scalar::zero(dtype),
            Self::Prod => Scalar::new(Number::Int(1), dtype),
            Self::Max => Scalar::lowest(dtype),
            Self::Min => Scalar::highest(dtype),
        }
    }
}

pub(super) fn infer(axes: Axes, x: Typed) -> Option<Types> {
    ensure!(axes.iter().all(|axis| axis < x.rank()));
    Type::only(x.dtype, &axes.shrink(x.sizes))
}

/// The running sum or product along an axis, of float32, float64 or int64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cumulative {
    pub function: ReduceOp,
    pub axis: usize,
}

impl Primitive for Cumulative {
    fn name(&self) -> String {
        format!("cumulative_{:?}", self.function).to_lowercase()
    }

    fn infer(&self, inputs: &[Typed], _: Option<Typed>) -> Option<Types> {
        let x = only(inputs)?;
        ensure!(matches!(self.function, ReduceOp::Sum | ReduceOp::Prod) && self.axis < x.rank());
        ensure!(x.is_wide_float() || x.dtype == DType::I64);
        x.kept()
    }
}
