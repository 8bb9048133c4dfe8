//! Sizes that may vary from call to call.
//!
//! A [`Size`] is a constant, or an expression of the *symbols* of a trace. It always has an *example*:
//! its value in the call that is being traced. Arithmetic builds expressions. A comparison is
//! answered from the examples, and recorded as a *condition* unless it holds for all values. So code
//! that is written for sizes is right wherever its conditions hold, however it branches.
//!
//! Outside its [`Symbols`], a size is its example.

mod formula;
mod polynomial;
mod proof;
mod quantity;
mod symbols;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::{fmt, iter, ops};

use smallvec::SmallVec;

pub use self::formula::{Condition, Formula, Formulas, Freezer, Function, Relation, Values};
pub use self::quantity::{Quantity, Real};
pub use self::symbols::Symbols;
use crate::Dims;

/// A shape whose sizes may be free.
pub type Sizes = SmallVec<[Size; 4]>;

/// [`Sizes`] of sizes and numbers, as in `sizes![rows, 1]`.
#[macro_export]
macro_rules! sizes {
    ($($size:expr),*) => { $crate::Sizes::from_slice(&[$($crate::Size::from($size)),*]) };
}

/// A constant is its own bits, so a list of `usize` is a list of sizes, and eager code pays nothing.
/// Above the constants lie the expressions: the id of one, and then its example.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Size(i64);

const _: () = assert!(size_of::<usize>() == size_of::<Size>());
const EXAMPLE_BITS: u32 = 34;
const ID_BITS: u32 = 28;

impl Size {
    pub const ZERO: Size = Size(0);
    pub const ONE: Size = Size(1);
    /// Arithmetic saturates here, far above any size that a tensor may have.
    pub const LIMIT: i64 = (1 << (ID_BITS + EXAMPLE_BITS)) - 1;

    #[inline]
    pub fn new(value: impl Into<i128>) -> Size {
        Size(value.into().clamp((-Size::LIMIT).into(), Size::LIMIT.into()) as i64)
    }

    /// The constants `shape`, of which none is above [`Self::LIMIT`].
    #[inline]
    pub fn constants(shape: &[usize]) -> &[Size] {
        // SAFETY: a size is a transparent `i64`, which is as large and as aligned as a `usize`.
        unsafe { std::slice::from_raw_parts(shape.as_ptr().cast(), shape.len()) }
    }

    fn expression(id: u32, example: i64) -> Size {
        let example = example & ((1 << EXAMPLE_BITS) - 1);
        Size((Size::LIMIT + 1) | i64::from(id) << EXAMPLE_BITS | example)
    }

    fn has_room_for(example: i128) -> bool {
        example.unsigned_abs() < 1 << (EXAMPLE_BITS - 1)
    }

    /// Whether it was made as an expression.
    #[inline]
    pub fn is_free(self) -> bool {
        self.0 > Size::LIMIT
    }

    /// Its value in this call, for a choice that is right either way. It records nothing.
    #[inline]
    pub fn example(self) -> i64 {
        const UNUSED: u32 = i64::BITS - EXAMPLE_BITS;
        if self.is_free() { self.0 << UNUSED >> UNUSED } else { self.0 }
    }

    /// Its value, on the condition that it always has that.
    #[inline]
    pub fn fix(self) -> i64 {
        if self.is_free() {
            self.matches(Size(self.example()));
        }
        self.example()
    }

    /// [`Self::fix`], for a size that is not negative.
    #[inline]
    pub fn fixed(self) -> usize {
        self.fix() as usize
    }

    /// Its value, if the conditions so far leave it only one.
    #[inline]
    pub fn known(self) -> Option<i64> {
        self.is(Size(self.example())).then_some(self.example())
    }

    /// Whether the two are equal under the conditions so far. It records nothing.
    #[inline]
    pub fn is(self, other: impl Into<Size>) -> bool {
        let other = other.into();
        self.0 == other.0
            || self.example() == other.example()
                && symbols::with(|it| it.proves(self, Relation::Eq, other)).unwrap_or(true)
    }

    /// Whether the examples are equal, which is recorded only if they are.
    #[inline]
    pub fn matches(self, other: impl Into<Size>) -> bool {
        let other = other.into();
        self.example() == other.example() && self.test(Relation::Eq, other)
    }

    /// Whether a tensor with this size can be left out of the graph. A no records nothing.
    #[inline]
    pub fn vanishes(self) -> bool {
        let is_kept = || self.is_free() && symbols::with(|it| it.keeps_empty) == Some(true);
        self.example() == 0 && if is_kept() { self.is(0) } else { self.matches(0) }
    }

    #[inline]
    fn test(self, relation: Relation, other: Size) -> bool {
        let holds = relation.holds(self.example().cmp(&other.example()).into());
        if (self.is_free() || other.is_free()) && self.0 != other.0 {
            symbols::record(self.into(), relation, other.into(), holds);
        }
        holds
    }

    #[inline]
    fn combine(self, function: Function, other: Size) -> Size {
        let example = function.of_integers(self.example(), other.example()).unwrap_or(0);
        match self.is_free() || other.is_free() {
            true => symbols::combine(function, self, other, example),
            false => Size::new(example),
        }
    }

    pub fn min(self, other: impl Into<Size>) -> Size {
        self.combine(Function::Min, other.into())
    }

    pub fn max(self, other: impl Into<Size>) -> Size {
        self.combine(Function::Max, other.into())
    }

    /// For a positive divisor.
    pub fn div_ceil(self, divisor: impl Into<Size>) -> Size {
        let divisor = divisor.into();
        (self - 1) / divisor + 1
    }
}

/// The examples of sizes that are not negative.
#[inline]
pub fn examples(sizes: &[Size]) -> Dims {
    sizes.iter().map(|size| size.example() as usize).collect()
}

/// Whether the shapes are equal under the conditions so far. It records nothing.
#[inline]
pub fn same_sizes(a: &[Size], b: &[Size]) -> bool {
    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.is(*b))
}

impl From<usize> for Size {
    #[inline]
    fn from(value: usize) -> Size {
        Size(value.min(Size::LIMIT as usize) as i64)
    }
}

macro_rules! arithmetic {
    ($($trait:ident $method:ident $function:ident,)+) => {$(
        impl<T: Into<Size>> ops::$trait<T> for Size {
            type Output = Size;

            #[inline]
            fn $method(self, other: T) -> Size {
                self.combine(Function::$function, other.into())
            }
        }
    )+};
}

// Quotients and remainders are Python's, and 0 for a divisor of 0.
arithmetic! { Add add Add, Sub sub Sub, Mul mul Mul, Div div FloorDiv, Rem rem Rem, }

impl ops::Neg for Size {
    type Output = Size;

    fn neg(self) -> Size {
        Size::ZERO - self
    }
}

impl<'a> iter::Product<&'a Size> for Size {
    fn product<I: Iterator<Item = &'a Size>>(sizes: I) -> Size {
        sizes.fold(Size::ONE, |product, &size| product * size)
    }
}

impl<T: Into<Size> + Copy> PartialEq<T> for Size {
    #[inline]
    fn eq(&self, other: &T) -> bool {
        self.test(Relation::Eq, (*other).into())
    }
}

impl Eq for Size {}

impl Hash for Size {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.example().hash(state);
    }
}

/// Each operator records its own condition, which is weaker than those of a whole ordering.
impl<T: Into<Size> + Copy> PartialOrd<T> for Size {
    fn partial_cmp(&self, other: &T) -> Option<Ordering> {
        let equal_or_greater = || if self == other { Ordering::Equal } else { Ordering::Greater };
        Some(if self < other { Ordering::Less } else { equal_or_greater() })
    }

    #[inline]
    fn lt(&self, other: &T) -> bool {
        self.test(Relation::Lt, (*other).into())
    }

    #[inline]
    fn le(&self, other: &T) -> bool {
        self.test(Relation::Le, (*other).into())
    }

    #[inline]
    fn gt(&self, other: &T) -> bool {
        (*other).into().test(Relation::Lt, *self)
    }

    #[inline]
    fn ge(&self, other: &T) -> bool {
        (*other).into().test(Relation::Le, *self)
    }
}

/// Shows the example, for errors.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.example().fmt(f)
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}{}", if self.is_free() { "?" } else { "" })
    }
}
