//! The types of a primitive's operands and results.

use std::fmt;

use smallvec::{SmallVec, smallvec};

use crate::{DType, Result, Size, Sizes, Tuple, bail};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 32;

#[derive(Clone, Debug)]
pub struct Type {
    pub dtype: DType,
    pub sizes: Sizes,
}

/// Those of a primitive's results.
pub type Types = SmallVec<[Type; 1]>;

impl Type {
    pub fn new(dtype: DType, sizes: &[Size]) -> Type {
        Type { dtype, sizes: Sizes::from_slice(sizes) }
    }

    /// As a primitive's only result.
    pub fn only(dtype: DType, sizes: &[Size]) -> Option<Types> {
        Some(smallvec![Type::new(dtype, sizes)])
    }
}

/// A type, for inference. That checks `shape`, the examples, and builds its results of `sizes`. So
/// it records no condition, and runs again for each new set of sizes.
#[derive(Clone, Copy)]
pub struct Typed<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub sizes: &'a [Size],
}

impl Typed<'_> {
    pub fn rank(self) -> usize {
        self.shape.len()
    }

    pub fn is(self, dtype: DType, shape: &[usize]) -> bool {
        self.dtype == dtype && self.shape == shape
    }

    pub fn is_empty(self) -> bool {
        self.shape.contains(&0)
    }

    pub fn is_wide_float(self) -> bool {
        matches!(self.dtype, DType::F32 | DType::F64)
    }

    /// The type of a result that has this one.
    pub fn kept(self) -> Option<Types> {
        Type::only(self.dtype, self.sizes)
    }
}

/// As in `float32(2, 3)`.
impl fmt::Display for Typed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, Tuple(self.shape))
    }
}

/// Refuses a shape whose offsets would overflow, so that no later arithmetic has to check.
#[inline]
pub fn check_shape(shape: &[usize]) -> Result<()> {
    if shape.len() > MAX_RANK {
        bail!(
            Shape,
            "a tensor has at most {MAX_RANK} axes, got {}",
            shape.len();
            rank = shape.len()
        );
    }
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    if count.is_none_or(|count| count > usize::MAX >> 6) {
        bail!(
            Overflow,
            "shape {} has too many elements for any device",
            Tuple(shape);
            shape = shape
        );
    }
    Ok(())
}
