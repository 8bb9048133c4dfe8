//! The arithmetic on one tile of attention's scores.

use std::marker::PhantomData;
use std::ops::{Add, Div, Mul, Sub};
use std::slice::from_raw_parts_mut;

use burnish_ir::Attention;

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
    fn hyperbolic_tangent(self) -> Self;

    /// What to subtract from scores with this maximum.
    #[inline(always)]
    fn or_zero(self) -> Self {
        if self == Self::HIDDEN { 0.0.into() } else { self }
    }
}

macro_rules! floats {
    ($($t:ty: $math:ident),+) => {$(
        impl Float for $t {
            const HIDDEN: $t = <$t>::NEG_INFINITY;

            fn narrow(x: f64) -> $t {
                x as $t
            }

            #[inline(always)]
            fn exponential(self) -> $t {
                math::$math::exp(self)
            }

            #[inline(always)]
            fn hyperbolic_tangent(self) -> $t {
                math::$math::tanh(self)
            }
        }
    )+};
}

floats!(f32: single, f64: double);

/// Separate tiles of `keys` rows, which nothing else touches.
#[derive(Clone, Copy)]
pub struct TileArgs<'a, T> {
    pub scores: *mut Row<T>,
    /// The derivative by each probability, and then by each product.
    pub score_grads: *mut Row<T>,
    /// Under a soft cap, the derivative of each score by its scaled product.
    pub slopes: *mut Row<T>,
    pub mask: Mask<T>,
    pub first_key: usize,
    pub keys: usize,
    /// From which of the tile's keys each query sees them, and up to which.
    pub seen: [Row<i32>; 2],
    /// Each query's seed, and the least draw that is kept.
    pub dropout: Option<&'a [Row<u32>; 2]>,
}

#[derive(Clone, Copy)]
pub enum Mask<T> {
    None,
    Bools(*const Row<u8>),
    Biases(*const Row<T>),
}

impl<T: Float> TileArgs<'_, T> {
    /// Zeroes those of a key's row that dropout takes. A NaN among them still shows.
    #[inline(always)]
    fn drop_out<const LANES: usize>(&self, key: usize, row: &mut Row<T>) {
        let Some([seeds, least]) = self.dropout else { return };
        for query in 0..LANES {
            let draw = Attention::draw(seeds[query], (self.first_key + key) as u32);
            row[query] = row[query] * T::from(if draw >= least[query] { 1.0 } else { 0.0 });
        }
    }
}

/// A tile, the scale and any soft cap, and three rows that nothing else touches.
type Args<T> = (*const TileArgs<'static, T>, (T, Option<T>), *mut [Row<T>; 3]);

/// Its functions need a tile as [`TileArgs`] describes it.
pub struct Softmax<T> {
    settings: (T, Option<T>),
    steps: [Entry<Args<T>>; 3],
}

impl<T: Float> Softmax<T> {
    /// Its steps may leave out the lanes past the first `queries`.
    pub fn new(how: Attention, queries: usize) -> Self {
        fn steps<T: Float, const LANES: usize>() -> [Entry<Args<T>>; 3] {
            [
                simd::select::<Prepare<T, LANES>>(),
                simd::select::<Advance<T, LANES>>(),
                simd::select::<Differentiate<T, LANES>>(),
            ]
        }
        let steps = match queries {
            ..=16 => steps::<T, 16>(),
            17..=32 => steps::<T, 32>(),
            _ => steps::<T, QUERIES>(),
        };
        let cap = how.softcap.map(|cap| T::narrow(cap.get()));
        Softmax { settings: (T::narrow(how.scale.get()), cap), steps }
    }

    /// # Safety
    /// The tile's pointers cover a row for each of its keys, and the step's `rows` are valid.
    unsafe fn run(&self, step: usize, tile: &TileArgs<T>, rows: *mut [Row<T>; 3]) {
        // SAFETY: the caller's contract, and the step keeps nothing.
        unsafe { self.steps[step](&(std::ptr::from_ref(tile).cast(), self.settings, rows)) }
    }

    /// Turns products into scores.
    ///
    /// # Safety
    /// The tile's pointers cover a row for each of its keys.
    pub unsafe fn prepare(&self, tile: &TileArgs<T>) {
        // SAFETY: the caller's contract. This step takes no rows.
        unsafe { self.run(0, tile, std::ptr::null_mut()) }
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
        unsafe { self.run(1, tile, &mut rows) };
        (*peaks, *totals) = (rows[0], rows[1]);
        rows[2]
    }

    /// Turns scores into probabilities, given each query's two statistics and its delta.
    ///
    /// # Safety
    /// The tile's pointers cover a row for each of its keys.
    pub unsafe fn differentiate(&self, tile: &TileArgs<T>, given: &[Row<T>; 3]) {
        // SAFETY: the caller's contract.
        unsafe { self.run(2, tile, &mut { *given }) }
    }
}

struct Prepare<T, const LANES: usize>(PhantomData<T>);

impl<T: Float, const LANES: usize> Routine for Prepare<T, LANES> {
    type Args = Args<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, &(tile, (scale, cap), _): &Args<T>) {
        // SAFETY: the contract of `Args`.
        unsafe {
            let TileArgs { scores, slopes, mask, keys, seen: [starts, ends], .. } = *tile;
            for key in 0..keys {
                let mut row = *scores.add(key).cast::<[T; LANES]>();
                row.iter_mut().for_each(|score| *score = *score * scale);
                if let Some(cap) = cap {
                    for (score, slope) in row.iter_mut().zip(&mut *slopes.add(key)) {
                        let share = (*score / cap).hyperbolic_tangent();
                        (*score, *slope) = (share * cap, T::from(1.0) - share * share);
                    }
                }
                match mask {
                    Mask::None => {}
                    Mask::Bools(mask) => {
                        for (score, &keep) in row.iter_mut().zip(&*mask.add(key)) {
                            *score = if keep != 0 { *score } else { T::HIDDEN };
                        }
                    }
                    Mask::Biases(mask) => {
                        row.iter_mut().zip(&*mask.add(key)).for_each(|(score, &it)| *score += it);
                    }
                }
                for (query, score) in (*scores.add(key)).iter_mut().take(LANES).enumerate() {
                    let is_seen = (starts[query] <= key as i32) & ((key as i32) < ends[query]);
                    *score = if is_seen { row[query] } else { T::HIDDEN };
                }
            }
        }
    }
}

struct Advance<T, const LANES: usize>(PhantomData<T>);

impl<T: Float, const LANES: usize> Routine for Advance<T, LANES> {
    type Args = Args<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, &(tile, _, rows): &Args<T>) {
        // SAFETY: the contract of `Args`.
        let (tile, scores, [peaks, totals, shrinkage]) =
            unsafe { (&*tile, from_raw_parts_mut((*tile).scores, (*tile).keys), &mut *rows) };
        // A NaN is passed over here, and reaches the total through its own odds.
        let mut highest = *peaks;
        for row in &*scores {
            for (highest, &score) in highest[..LANES].iter_mut().zip(row) {
                *highest = if score > *highest { score } else { *highest };
            }
        }
        let (mut shifts, mut sums) = (highest, [T::from(0.0); QUERIES]);
        shifts.iter_mut().for_each(|shift| *shift = shift.or_zero());
        for (key, row) in scores.iter_mut().enumerate() {
            for query in 0..LANES {
                row[query] = (row[query] - shifts[query]).exponential();
                sums[query] += row[query];
            }
            tile.drop_out::<LANES>(key, row);
        }
        for query in 0..LANES {
            shrinkage[query] = (peaks[query] - shifts[query]).exponential();
            totals[query] = totals[query] * shrinkage[query] + sums[query];
        }
        *peaks = highest;
    }
}

struct Differentiate<T, const LANES: usize>(PhantomData<T>);

impl<T: Float, const LANES: usize> Routine for Differentiate<T, LANES> {
    type Args = Args<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, &(tile, (scale, cap), rows): &Args<T>) {
        // SAFETY: the contract of `Args`.
        unsafe {
            let (tile, [shifts, shares, deltas]) = (&*tile, *rows);
            for key in 0..tile.keys {
                let (scores, mut found) = (&mut *tile.scores.add(key), *tile.score_grads.add(key));
                let given = *scores;
                let mut scales = [scale; QUERIES];
                if cap.is_some() {
                    scales = *tile.slopes.add(key);
                    scales.iter_mut().for_each(|slope| *slope = *slope * scale);
                }
                tile.drop_out::<LANES>(key, &mut found);
                for query in 0..LANES {
                    let probability = (given[query] - shifts[query]).exponential() * shares[query];
                    let score_grad = probability * (found[query] - deltas[query]) * scales[query];
                    scores[query] = probability;
                    found[query] = if given[query] == T::HIDDEN { 0.0.into() } else { score_grad };
                }
                tile.drop_out::<LANES>(key, scores);
                *tile.score_grads.add(key) = found;
            }
        }
    }
}
