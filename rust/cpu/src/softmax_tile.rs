//! The arithmetic on one tile of attention's scores.

use std::marker::PhantomData;
use std::ops::{Add, Div, Mul, Sub};
use std::slice::from_raw_parts_mut;

use crate::math;
use crate::simd::{self, Entry, Isa, Real, Routine};

/// The queries in a tile.
pub const QUERIES: usize = 64;

/// A number for each query.
pub type Row<T> = [T; QUERIES];

pub trait Float:
    Real + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// The score of a key that takes no part.
    const HIDDEN: Self;

    fn narrow(x: f64) -> Self;
    fn exponential(self) -> Self;

    /// What to subtract from scores with this maximum.
    #[inline(always)]
    fn or_zero(self) -> Self {
        if self == Self::HIDDEN { 0.0.into() } else { self }
    }
}

macro_rules! floats {
    ($($t:ty: $exp:path),+) => {$(
        impl Float for $t {
            const HIDDEN: $t = <$t>::NEG_INFINITY;

            fn narrow(x: f64) -> $t {
                x as $t
            }

            #[inline(always)]
            fn exponential(self) -> $t {
                $exp(self)
            }
        }
    )+};
}

floats!(f32: math::single::exp, f64: math::double::exp);

/// Two separate tiles of `keys` rows, which nothing else touches.
#[derive(Clone, Copy)]
pub struct TileArgs<T> {
    pub scores: *mut Row<T>,
    /// The derivative by each probability, and then by each product.
    pub score_grads: *mut Row<T>,
    pub keys: usize,
    /// How many of the keys each query sees.
    pub seen: Row<i32>,
}

/// A tile, the scale, and three rows that nothing else touches.
type Args<T> = (*const TileArgs<T>, T, *mut [Row<T>; 3]);

/// Its functions need a tile as [`TileArgs`] describes it.
pub struct Softmax<T> {
    scale: T,
    steps: [Entry<Args<T>>; 3],
}

impl<T: Float> Softmax<T> {
    pub fn new(scale: f64) -> Self {
        let steps = [
            simd::select::<Prepare<T>>(),
            simd::select::<Advance<T>>(),
            simd::select::<Differentiate<T>>(),
        ];
        Softmax { scale: T::narrow(scale), steps }
    }

    /// Turns products into scores.
    ///
    /// # Safety
    /// The tile's pointers cover a row for each of its keys.
    pub unsafe fn prepare(&self, tile: &TileArgs<T>) {
        // SAFETY: the caller's contract. This step takes no rows.
        unsafe { self.steps[0](&(tile, self.scale, std::ptr::null_mut())) }
    }

    /// Turns scores into odds against the new peaks, and gives the factor for earlier odds.
    ///
    /// # Safety
    /// The tile's pointers cover a row for each of its keys.
    pub unsafe fn advance(
        &self,
        tile: &TileArgs<T>,
        peaks: &mut Row<T>,
        totals: &mut Row<T>,
    ) -> Row<T> {
        let mut rows = [*peaks, *totals, *totals];
        // SAFETY: the caller's contract.
        unsafe { self.steps[1](&(tile, self.scale, &mut rows)) };
        (*peaks, *totals) = (rows[0], rows[1]);
        rows[2]
    }

    /// Turns scores into probabilities, given each query's two statistics and its delta.
    ///
    /// # Safety
    /// The tile's pointers cover a row for each of its keys.
    pub unsafe fn differentiate(&self, tile: &TileArgs<T>, given: &[Row<T>; 3]) {
        // SAFETY: the caller's contract.
        unsafe { self.steps[2](&(tile, self.scale, &mut { *given })) }
    }
}

struct Prepare<T>(PhantomData<T>);

impl<T: Float> Routine for Prepare<T> {
    type Args = Args<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, &(tile, scale, _): &Args<T>) {
        // SAFETY: the contract of `Args`.
        let (scores, seen) =
            unsafe { (from_raw_parts_mut((*tile).scores, (*tile).keys), (*tile).seen) };
        for (key, row) in (0..).zip(scores) {
            for (score, seen) in row.iter_mut().zip(seen) {
                *score = if key < seen { *score * scale } else { T::HIDDEN };
            }
        }
    }
}

struct Advance<T>(PhantomData<T>);

impl<T: Float> Routine for Advance<T> {
    type Args = Args<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, &(tile, _, rows): &Args<T>) {
        // SAFETY: the contract of `Args`.
        let (scores, [peaks, totals, shrinkage]) =
            unsafe { (from_raw_parts_mut((*tile).scores, (*tile).keys), &mut *rows) };
        // A NaN is passed over here, and reaches the total through its own odds.
        let mut highest = *peaks;
        for row in &*scores {
            for (highest, &score) in highest.iter_mut().zip(row) {
                *highest = if score > *highest { score } else { *highest };
            }
        }
        let (mut shifts, mut sums) = (highest, [T::from(0.0); QUERIES]);
        shifts.iter_mut().for_each(|shift| *shift = shift.or_zero());
        for row in scores {
            for query in 0..QUERIES {
                row[query] = (row[query] - shifts[query]).exponential();
                sums[query] += row[query];
            }
        }
        for query in 0..QUERIES {
            shrinkage[query] = (peaks[query] - shifts[query]).exponential();
            totals[query] = totals[query] * shrinkage[query] + sums[query];
        }
        *peaks = highest;
    }
}

struct Differentiate<T>(PhantomData<T>);

impl<T: Float> Routine for Differentiate<T> {
    type Args = Args<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, &(tile, scale, rows): &Args<T>) {
        // SAFETY: the contract of `Args`.
        let ([scores, score_grads], [shifts, shares, deltas]) = unsafe {
            let TileArgs { scores, score_grads, keys, .. } = *tile;
            ([from_raw_parts_mut(scores, keys), from_raw_parts_mut(score_grads, keys)], *rows)
        };
        for (scores, score_grads) in scores.iter_mut().zip(score_grads) {
            let (given, mut found) = (*scores, *score_grads);
            for query in 0..QUERIES {
                let probability = (given[query] - shifts[query]).exponential() * shares[query];
                let score_grad = probability * (found[query] - deltas[query]) * scale;
                scores[query] = probability;
                found[query] = if given[query] == T::HIDDEN { 0.0.into() } else { score_grad };
            }
            *score_grads = found;
        }
    }
}
