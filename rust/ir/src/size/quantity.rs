//! Numbers that are computed from sizes, as Python computes with its `int` and `float`.

use std::hash::{Hash, Hasher};

use super::{Function, Relation, Size, symbols};
use crate::Number;

/// A float that may depend on sizes.
#[derive(Clone, Copy, Debug)]
pub struct Real {
    pub(super) example: f64,
    /// Of its expression, unless it is a constant.
    pub(super) id: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub enum Quantity {
    Size(Size),
    Real(Real),
}

impl From<Size> for Quantity {
    fn from(size: Size) -> Quantity {
        Quantity::Size(size)
    }
}

impl From<f64> for Quantity {
    fn from(example: f64) -> Quantity {
        Quantity::Real(Real { example, id: None })
    }
}

/// Unlike sizes, two are equal only if they are the same expression, which records nothing.
impl PartialEq for Quantity {
    fn eq(&self, other: &Quantity) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Quantity {}

impl Hash for Quantity {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

impl Quantity {
    /// Whether it was made as an expression.
    pub fn is_free(self) -> bool {
        match self {
            Quantity::Size(size) => size.is_free(),
            Quantity::Real(real) => real.id.is_some(),
        }
    }

    /// Its value in this call. It records nothing.
    pub fn example(self) -> Number {
        match self {
            Quantity::Size(size) => Number::Int(size.example().into()),
            Quantity::Real(real) => Number::Float(real.example),
        }
    }

    /// The constant that it is in this call. It records nothing.
    pub fn constant(self) -> Quantity {
        match self {
            Quantity::Size(size) => Size::new(size.example()).into(),
            Quantity::Real(real) => real.example.into(),
        }
    }

    /// Its value, on the condition that it always has that.
    pub fn fix(self) -> Number {
        symbols::with(|symbols| symbols.fix(self));
        self.example()
    }

    fn key(self) -> (u64, Option<u32>, bool) {
        match self {
            Quantity::Size(size) => (size.0 as u64, None, false),
            Quantity::Real(real) => (real.example.to_bits(), real.id, true),
        }
    }

    /// `None` where the result would overflow, or not be finite. A function of one number
    /// ignores `other`.
    pub fn apply(self, function: Function, other: Quantity) -> Option<Quantity> {
        let in_range = |value: i128| (value.abs() < Size::LIMIT.into()).then_some(value);
        if let (Quantity::Size(a), Quantity::Size(b)) = (self, other)
            && function.keeps_integers()
        {
            in_range(function.of_integers(a.example(), b.example())?)?;
            return Some(a.combine(function, b).into());
        }
        let example = function.of_floats(self.example().to_f64(), other.example().to_f64());
        example.is_finite().then_some(())?;
        match (function, self) {
            (Function::Floor, Quantity::Size(_)) => Some(self),
            (Function::Floor, _) => Some(symbols::floor(self, in_range(example as i128)?).into()),
            _ => Some(symbols::real(function, [self, other], example)),
        }
    }

    /// Whether the examples stand in `relation`, which is recorded either way.
    pub fn test(self, relation: Relation, other: Quantity) -> bool {
        if let (Quantity::Size(a), Quantity::Size(b)) = (self, other) {
            return a.test(relation, b);
        }
        let holds = relation.holds(self.example().to_f64().partial_cmp(&other.example().to_f64()));
        if self.is_free() || other.is_free() {
            symbols::record(self, relation, other, holds);
        }
        holds
    }
}
