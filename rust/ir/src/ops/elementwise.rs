//! Primitives that work on each element alone.

use serde::{Deserialize, Serialize};

use super::{ensure, only};
use crate::{DType, Error, Kind, Type, Typed, Types, error};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnaryOp {
    Neg,
    Abs,
    Sign,
    /// Logical on bools, bitwise on integers.
    Not,
    Relu,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Erf,
    Sigmoid,
    Floor,
    Ceil,
    Trunc,
    /// Ties go to the even neighbour.
    Round,
}

impl UnaryOp {
    #[inline]
    pub(super) fn infer(self, inputs: &[Typed]) -> Option<Types> {
        use UnaryOp::*;
        let x @ Typed { dtype, .. } = only(inputs)?;
        ensure!(match self {
            Not => !dtype.is_float(),
            Neg | Sign => dtype != DType::Bool,
            Abs | Relu => dtype.is_float() || dtype.is_signed_int(),
            Sqrt | Exp | Expm1 | Log | Log1p | Sin | Cos | Tanh | Erf | Sigmoid => dtype.is_float(),
            Floor | Ceil | Trunc | Round => dtype.is_float(),
        });
        x.kept()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    Div,
    FloorDiv,
    /// Takes the sign of the divisor.
    Rem,
    Pow,
    /// `Max` and `Min` give NaN if either operand is NaN.
    Max,
    Min,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    Eq,
    Ne,
    Lt,
    Le,
    /// `(key, counter)` as uint64: the first two words of Philox-4x32-10.
    Philox,
}

impl BinaryOp {
    #[inline]
    pub(super) fn infer(self, inputs: &[Typed]) -> Option<Types> {
        use BinaryOp::*;
        let &[a @ Typed { dtype, .. }, b] = inputs else { return None };
        ensure!(b.is(dtype, a.shape));
        ensure!(match self {
            Eq | Ne | Lt | Le | Max | Min => true,
            Add | Sub | Mul | FloorDiv | Rem | Pow => dtype != DType::Bool,
            Div => dtype.is_float(),
            And | Or | Xor => !dtype.is_float(),
            Shl | Shr => dtype.kind() == Kind::Int,
            Philox => dtype == DType::U64,
        });
        Type::only(self.result(dtype), a.sizes)
    }

    pub fn result(self, operands: DType) -> DType {
        if matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le) {
            DType::Bool
        } else {
            operands
        }
    }

    /// Whether some values make it fail: an integer to a negative power.
    pub fn can_fail(self, operands: DType) -> bool {
        self == Self::Pow && operands.is_signed_int()
    }

    pub fn negative_power(exponent: i64) -> Error {
        error!(
            Argument,
            "an integer cannot be raised to the negative power {exponent}; convert the base to a \
             float first";
            exponent = exponent
        )
        .in_op("pow")
    }
}

pub(super) fn infer_select(inputs: &[Typed]) -> Option<Types> {
    let &[condition, a, b] = inputs else { return None };
    ensure!(condition.is(DType::Bool, a.shape) && b.is(a.dtype, a.shape));
    a.kept()
}
