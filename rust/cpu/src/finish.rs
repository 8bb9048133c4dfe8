//! The steps after a product that its kernel does in registers.
//!
//! They are a layer's bias, a frozen norm's scale and shift, a ReLU and an upper bound, in that
//! order. Each rounds as it would on its own.

use std::marker::PhantomData;
use std::ptr::null;

use crate::simd::{self, Isa, Real, Routine, lanes};

/// Each pointer is null, or has a number for each column of the result.
#[derive(Clone, Copy)]
pub struct Finish<T> {
    pub bias: *const T,
    pub scale: *const T,
    pub shift: *const T,
    pub relu: bool,
    pub ceiling: Option<f32>,
}

impl<T> Finish<T> {
    pub const NONE: Self =
        Finish { bias: null(), scale: null(), shift: null(), relu: false, ceiling: None };

    pub fn cast<U>(&self) -> Finish<U> {
        let Finish { bias, scale, shift, relu, ceiling } = *self;
        Finish { bias: bias.cast(), scale: scale.cast(), shift: shift.cast(), relu, ceiling }
    }

    /// Itself, unless it does nothing.
    pub fn if_any(&self) -> Option<&Self> {
        let has_vector = [self.bias, self.scale, self.shift].iter().any(|it| !it.is_null());
        (has_vector || self.relu || self.ceiling.is_some()).then_some(self)
    }

    /// For the columns from this one on.
    pub fn starting_at(&self, column: usize) -> Self {
        let moved = |it: *const T| if it.is_null() { it } else { it.wrapping_add(column) };
        Finish {
            bias: moved(self.bias),
            scale: moved(self.scale),
            shift: moved(self.shift),
            ..*self
        }
    }
}

impl<T: Real> Finish<T> {
    /// Finishes some rows' sums for `count` columns from `column` on, or a vector of them.
    ///
    /// # Safety
    /// The result has those columns.
    #[inline(always)]
    pub unsafe fn apply<S: Isa, const ROWS: usize>(
        &self,
        simd: S,
        sums: &mut [T::Vector<S>; ROWS],
        column: usize,
        count: usize,
    ) {
        macro_rules! step {
            ($vector:expr, $combine:ident) => {
                if !$vector.is_null() {
                    // SAFETY: the caller's contract.
                    let own = unsafe { T::load(simd, $vector.add(column), count) };
                    for sum in &mut *sums {
                        *sum = T::$combine(simd, *sum, own);
                    }
                }
            };
        }
        step!(self.bias, add);
        step!(self.scale, mul);
        step!(self.shift, add);
        if self.relu {
            let zero = T::splat(simd, 0.0.into());
            for sum in &mut *sums {
                *sum = T::if_less(simd, [*sum, zero, zero, *sum]);
            }
        }
        if let Some(ceiling) = self.ceiling {
            let ceiling = T::splat(simd, ceiling.into());
            for sum in &mut *sums {
                *sum = T::if_less(simd, [ceiling, *sum, ceiling, *sum]);
            }
        }
    }

    /// Finishes the first `columns` of a row that is already in memory.
    ///
    /// # Safety
    /// The result and `row` have those columns, and nothing else touches them.
    pub unsafe fn apply_to_row(&self, row: *mut T, columns: usize) {
        if let Some(&finish) = self.if_any() {
            // SAFETY: the caller's contract.
            unsafe { simd::select::<RowLoop<T>>()(&(finish, row, columns)) }
        }
    }
}

struct RowLoop<T>(PhantomData<T>);

impl<T: Real> Routine for RowLoop<T> {
    type Args = (Finish<T>, *mut T, usize);

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, &(finish, row, columns): &Self::Args) {
        for column in (0..columns).step_by(lanes::<T, S>()) {
            // SAFETY: the contract of `apply_to_row`.
            unsafe {
                let (at, count) = (row.add(column), columns - column);
                let mut sums = [T::load(simd, at, count)];
                finish.apply(simd, &mut sums, column, count);
                T::store(simd, at, count, sums[0]);
            }
        }
    }
}
