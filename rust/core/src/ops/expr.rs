//! Formulas written as formulas. An error travels with the expression, and comes out at its end.

use std::ops;

use burnish_ir::{Error, Number, Quantity, Result, Size};

use super::Term;
use crate::Value;

#[derive(Clone)]
pub(crate) enum Expr {
    Value(Value),
    /// It takes the dtype of the tensor beside it.
    Number(Number),
    Free(Quantity),
    Failed(Error),
}

macro_rules! conversions {
    ($($source:ty => |$x:ident| $expr:expr,)+) => {$(
        impl From<$source> for Expr {
            fn from($x: $source) -> Expr {
                $expr
            }
        }
    )+};
}

conversions! {
    &Expr => |x| x.clone(),
    &Value => |x| Expr::Value(x.clone()),
    Result<Value> => |x| x.map_or_else(Expr::Failed, Expr::Value),
    Number => |x| Expr::Number(x),
    Size => |x| Expr::Free(x.into()),
    f64 => |x| Expr::Number(Number::Float(x)),
    i128 => |x| Expr::Number(Number::Int(x)),
}

impl Expr {
    fn term(&self) -> Result<Term<'_>> {
        match self {
            Expr::Value(value) => Ok(Term::Value(value)),
            Expr::Number(number) => Ok(Term::Number(*number)),
            Expr::Free(number) => Ok((*number).into()),
            Expr::Failed(error) => Err(error.clone()),
        }
    }

    fn tensor(&self) -> Result<&Value> {
        Ok(self.term()?.value().expect("a formula has a tensor here"))
    }

    pub fn value(&self) -> Result<Value> {
        self.tensor().cloned()
    }

    pub fn map(&self, f: impl FnOnce(&Value) -> Result<Value>) -> Expr {
        self.tensor().and_then(f).into()
    }

    pub fn zip(&self, other: &Expr, f: impl FnOnce(&Value, &Value) -> Result<Value>) -> Expr {
        self.map(|a| f(a, other.tensor()?))
    }

    fn combine(&self, other: impl Into<Expr>, f: fn(Term, Term) -> Result<Value>) -> Expr {
        self.term().and_then(|a| f(a, other.into().term()?)).into()
    }

    pub fn select(&self, a: impl Into<Expr>, b: impl Into<Expr>) -> Expr {
        self.map(|condition| super::select(condition, a.into().term()?, b.into().term()?))
    }

    /// A number of this expression's type.
    pub fn like(&self, number: f64) -> Expr {
        self.map(|x| Ok(super::full_like(x, number)))
    }

    /// `single`, or `double` if this is float64.
    pub fn by_precision<T>(&self, single: T, double: T) -> T {
        if matches!(self, Expr::Value(x) if x.dtype.size() == 8) { double } else { single }
    }

    /// The polynomial of this with `coefficients`, from the highest power.
    pub fn polynomial(&self, coefficients: impl IntoIterator<Item = f64>) -> Expr {
        let step = |sum: Expr, coefficient: Expr| sum * self + coefficient;
        coefficients.into_iter().map(Expr::from).reduce(step).expect("there is a coefficient")
    }

    /// An odd function of this, given its value at the size of this.
    pub fn odd(&self, of_size: Expr) -> Expr {
        self.eq(0.0).select(self, self.lt(0.0).select(-&of_size, of_size))
    }
}

macro_rules! methods {
    ($($unary:ident)+; $($binary:ident $function:ident,)+) => {
        impl Expr {
            $(pub fn $unary(&self) -> Expr {
                self.map(super::$unary)
            })+

            $(pub fn $binary(&self, other: impl Into<Expr>) -> Expr {
                self.combine(other, super::$function)
            })+
        }
    };
}

methods! {
    abs sqrt exp expm1 log log1p sin cos sinh cosh tanh asinh erf round trunc isnan isinf isfinite
    signbit;
    eq equal, lt less, le less_equal, gt greater, ge greater_equal, max maximum,
    min minimum, atan2 atan2, hypot hypot, copysign copysign,
}

macro_rules! operators {
    ($($trait:ident $method:ident $function:ident,)+) => {$(
        impl<T: Into<Expr>> ops::$trait<T> for &Expr {
            type Output = Expr;

            fn $method(self, other: T) -> Expr {
                self.combine(other, super::$function)
            }
        }

        impl<T: Into<Expr>> ops::$trait<T> for Expr {
            type Output = Expr;

            fn $method(self, other: T) -> Expr {
                self.combine(other, super::$function)
            }
        }

        impl ops::$trait<&Expr> for f64 {
            type Output = Expr;

            fn $method(self, other: &Expr) -> Expr {
                Expr::from(self).combine(other, super::$function)
            }
        }

        impl ops::$trait<Expr> for f64 {
            type Output = Expr;

            fn $method(self, other: Expr) -> Expr {
                Expr::from(self).combine(other, super::$function)
            }
        }
    )+};
}

operators! {
    Add add add, Sub sub subtract, Mul mul multiply, Div div divide, BitAnd bitand bitwise_and,
    BitOr bitor bitwise_or, BitXor bitxor bitwise_xor, Shr shr bitwise_right_shift,
}

macro_rules! prefixes {
    ($($type:ty),+) => {$(
        impl ops::Neg for $type {
            type Output = Expr;

            fn neg(self) -> Expr {
                self.map(super::negative)
            }
        }

        impl ops::Not for $type {
            type Output = Expr;

            fn not(self) -> Expr {
                self.map(super::bitwise_invert)
            }
        }
    )+};
}

prefixes!(Expr, &Expr);
