//! Values in a kernel, and their arithmetic.

use std::ops;

use burnish_ir::{DType, Number, Scalar};

use super::{Function, Id, Instruction, Operator, capabilities, emit, ptx, with};

/// A bool, an integer or a float of 32 or 64 bits. Integer arithmetic wraps.
#[derive(Clone, Copy, Debug)]
pub struct Var {
    pub(super) id: Id,
    pub dtype: DType,
}

/// A variable, or a number that takes the type of the variable beside it.
pub trait Term: Copy {
    fn of(self, dtype: DType) -> Var;
}

impl Term for Var {
    fn of(self, dtype: DType) -> Var {
        assert_eq!(self.dtype, dtype);
        self
    }
}

macro_rules! numbers {
    ($($type:ty => |$x:ident| $number:expr,)+) => {$(
        impl Term for $type {
            fn of(self, dtype: DType) -> Var {
                let $x = self;
                constant(Scalar::new($number, dtype))
            }
        }
    )+};
}

numbers! {
    f64 => |x| Number::Float(x),
    i32 => |x| Number::Int(x.into()),
    u64 => |x| Number::Int(x.into()),
    usize => |x| Number::Int(x as i128),
}

pub fn constant(value: Scalar) -> Var {
    let dtype = value.dtype();
    // CubeCL takes `x + 0` for `x` and `x * 0` for 0, and C++ has no literal for the others.
    let is_plain = !dtype.is_float() || value.number().to_f64().is_normal();
    if is_plain {
        return emit(Instruction::Constant(value), dtype);
    }
    emit(Instruction::Bitcast(value.bits().of(dtype.bits()).id), dtype)
}

pub fn select(condition: Var, a: Var, b: impl Term) -> Var {
    emit(Instruction::Select(condition.of(DType::Bool).id, a.id, b.of(a.dtype).id), a.dtype)
}

/// `a * b + c`, which may round once or twice.
pub fn fma(a: Var, b: impl Term, c: impl Term) -> Var {
    emit(Instruction::Fma(a.id, b.of(a.dtype).id, c.of(a.dtype).id), a.dtype)
}

impl Var {
    /// A number of this variable's type.
    pub fn like(self, number: impl Term) -> Var {
        number.of(self.dtype)
    }

    /// Converts between numbers. A float must lie within an integer's range.
    pub fn to(self, dtype: DType) -> Var {
        match with(|draft| draft.code.instructions[self.id as usize].0) {
            _ if dtype == self.dtype => self,
            _ if self.dtype == DType::Bool => select(self, 1.of(dtype), 0),
            Instruction::Constant(value) => constant(Scalar::new(value.number(), dtype)),
            _ => emit(Instruction::Convert(self.with_own_sign(dtype).id), dtype),
        }
    }

    /// A copy that has no other use, if a conversion to `dtype` could mistake this one's sign.
    fn with_own_sign(self, dtype: DType) -> Var {
        let has_twin = !self.dtype.is_float() && self.dtype.size() >= 4;
        let reads_sign = dtype.is_float() || dtype.size() > self.dtype.size();
        let zero = with(|draft| draft.hidden_zero.filter(|_| draft.capabilities.mixes_signs));
        match zero {
            Some(zero) if has_twin && reads_sign => {
                self | emit(Instruction::Convert(zero.id), self.dtype)
            }
            _ => self,
        }
    }

    pub fn bitcast(self, dtype: DType) -> Var {
        assert_eq!(self.dtype.size(), dtype.size());
        match with(|draft| draft.code.instructions[self.id as usize].0) {
            _ if dtype.is_float() == self.dtype.is_float() => self.to(dtype),
            Instruction::Bitcast(id)
                if with(|draft| draft.code.instructions[id as usize].1) == dtype =>
            {
                Var { id, dtype }
            }
            _ => emit(Instruction::Bitcast(self.id), dtype),
        }
    }

    /// As an unsigned integer of the same size.
    pub fn bits(self) -> Var {
        self.bitcast(self.dtype.bits())
    }

    /// As a signed integer of the same size.
    pub fn signed(self) -> Var {
        self.bitcast(if self.dtype.size() == 8 { DType::I64 } else { DType::I32 })
    }

    /// This uint32 in the thread whose number differs in the bits of `mask`, which is below the
    /// size of a subgroup. Every thread of the group has to come here.
    pub fn exchange(self, mask: usize) -> Var {
        match capabilities().has_ptx {
            true => ptx::exchange(self.of(DType::U32), mask),
            false => emit(Instruction::Exchange(self.of(DType::U32).id, mask), DType::U32),
        }
    }

    pub fn apply(self, function: Function) -> Var {
        emit(Instruction::Function(function, self.id), self.dtype)
    }

    fn operate(self, operator: Operator, other: impl Term) -> Var {
        use Operator::*;
        let other = other.of(self.dtype);
        match operator {
            // Signed overflow is undefined in C++.
            Add | Sub | Mul | Shl if self.dtype.is_signed_int() => {
                self.bits().operate(operator, other.bits()).to(self.dtype)
            }
            Eq | Lt | Le => emit(Instruction::Operator(operator, self.id, other.id), DType::Bool),
            _ => emit(Instruction::Operator(operator, self.id, other.id), self.dtype),
        }
    }

    /// The upper half of the product of two uint32.
    pub fn mul_high(self, other: impl Term) -> Var {
        self.operate(Operator::MulHigh, other)
    }

    pub fn pow(self, other: Var) -> Var {
        self.operate(Operator::Pow, other)
    }

    pub fn eq(self, other: impl Term) -> Var {
        self.operate(Operator::Eq, other)
    }

    pub fn ne(self, other: impl Term) -> Var {
        !self.eq(other)
    }

    pub fn lt(self, other: impl Term) -> Var {
        self.operate(Operator::Lt, other)
    }

    pub fn le(self, other: impl Term) -> Var {
        self.operate(Operator::Le, other)
    }

    pub fn gt(self, other: impl Term) -> Var {
        self.like(other).lt(self)
    }

    pub fn ge(self, other: impl Term) -> Var {
        self.like(other).le(self)
    }

    /// Either operand, if one is NaN.
    pub fn min(self, other: impl Term) -> Var {
        let other = self.like(other);
        select(self.lt(other), self, other)
    }

    /// Either operand, if one is NaN.
    pub fn max(self, other: impl Term) -> Var {
        let other = self.like(other);
        select(self.gt(other), self, other)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $operator:ident,)+) => {$(
        impl<T: Term> ops::$trait<T> for Var {
            type Output = Var;

            fn $method(self, other: T) -> Var {
                self.operate(Operator::$operator, other)
            }
        }
    )+};
}

// `/` and `%` on integers are for unsigned ones and a divisor other than 0. A shift must be by less
// than the width.
operators! {
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem, BitAnd bitand And,
    BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr,
}

impl ops::Not for Var {
    type Output = Var;

    fn not(self) -> Var {
        self.apply(Function::Not)
    }
}

impl ops::Neg for Var {
    type Output = Var;

    fn neg(self) -> Var {
        if self.dtype.is_float() {
            (self.bits() ^ 1u64 << (8 * self.dtype.size() - 1)).bitcast(self.dtype)
        } else {
            self.like(0) - self
        }
    }
}
