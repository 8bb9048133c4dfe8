//! Sums of floats, and maxima of float32, in explicit vectors. The compiler's own are mostly scalar for short
//! rows. The order of a sum is the same on every instruction set.

use std::marker::PhantomData;

use super::FoldArgs;
use crate::simd::{self, Isa, Real, Routine, lanes};

/// A row is summed in the lanes of a cache line, which is at most four vectors.
const fn line<T>() -> usize {
    64 / size_of::<T>()
}
/// This many rows add up in their own dtype, before their sum joins the total.
const ROWS: usize = 32;

/// What a sum adds up.
pub trait Terms<T: Real> {
    /// The terms from `at` on of the `tiles`: `count` of them, or a vector if that is fewer.
    ///
    /// # Safety
    /// The tiles have those elements.
    unsafe fn load<S: Isa>(simd: S, tiles: Tiles, at: usize, count: usize) -> T::Vector<S>;

    /// Asks for what the tiles hold some `bytes` after the term `at`.
    #[inline(always)]
    fn prefetch(tiles: Tiles, at: usize, bytes: usize) {
        simd::prefetch(tiles[0].wrapping_add(at * size_of::<T>() + bytes));
    }
}

type Tiles = [*const u8; 2];

/// The first tile's own elements.
pub struct Elements;

impl<T: Real> Terms<T> for Elements {
    #[inline(always)]
    unsafe fn load<S: Isa>(simd: S, tiles: Tiles, at: usize, count: usize) -> T::Vector<S> {
        // SAFETY: the caller's contract.
        unsafe { T::load(simd, tiles[0].cast::<T>().wrapping_add(at), count) }
    }
}

/// The rounded products of the two tiles.
pub struct Products;

impl<T: Real> Terms<T> for Products {
    #[inline(always)]
    unsafe fn load<S: Isa>(simd: S, [a, b]: Tiles, at: usize, count: usize) -> T::Vector<S> {
        let [a, b] = [a.cast::<T>().wrapping_add(at), b.cast::<T>().wrapping_add(at)];
        // SAFETY: the caller's contract.
        unsafe { T::mul(simd, T::load(simd, a, count), T::load(simd, b, count)) }
    }

    #[inline(always)]
    fn prefetch(tiles: Tiles, at: usize, bytes: usize) {
        simd::prefetch(tiles[0].wrapping_add(at * size_of::<T>() + bytes));
        simd::prefetch(tiles[1].wrapping_add(at * size_of::<T>() + bytes));
    }
}

/// The squares in float64 of a tile of float32.
pub struct WideSquares;

impl Terms<f64> for WideSquares {
    #[inline(always)]
    unsafe fn load<S: Isa>(simd: S, tiles: Tiles, at: usize, count: usize) -> S::f64s {
        let (from, lanes) = (tiles[0].cast::<f32>().wrapping_add(at), lanes::<f64, S>());
        // SAFETY: the caller's contract, and both arrays have at least a vector of float64's lanes.
        unsafe {
            let part;
            let mut wide = [0.0; 8];
            let from = match count < lanes {
                true => {
                    part = f32::load(simd, from, count);
                    (&raw const part).cast()
                }
                false => from,
            };
            for (lane, wide) in wide.iter_mut().enumerate().take(lanes) {
                *wide = f64::from(*from.add(lane));
            }
            let x = f64::load(simd, wide.as_ptr(), lanes);
            simd.mul_f64s(x, x)
        }
    }

    #[inline(always)]
    fn prefetch(tiles: Tiles, at: usize, bytes: usize) {
        simd::prefetch(tiles[0].wrapping_add(at * size_of::<f32>() + bytes));
    }
}

pub struct RowSums<T, Of = Elements>(PhantomData<(T, Of)>);

/// Adds up to a line elements to `sums`.
///
/// # Safety
/// The tiles have `count` elements from `first` on, or a line if that is fewer.
#[inline(always)]
unsafe fn add_lanes<T: Real, Of: Terms<T>, S: Isa>(
    simd: S,
    sums: &mut [T::Vector<S>; 4],
    (tiles, first): (Tiles, usize),
    count: usize,
) {
    for (at, sum) in sums.iter_mut().enumerate().take(line::<T>() / lanes::<T, S>()) {
        let start = at * lanes::<T, S>();
        // SAFETY: the caller's contract.
        let terms = unsafe { Of::load(simd, tiles, first + start, count.saturating_sub(start)) };
        *sum = T::add(simd, *sum, terms);
    }
}

impl<T: Real + Into<f64>, Of: Terms<T>> Routine for RowSums<T, Of> {
    type Args = FoldArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, &FoldArgs { accumulators, tiles, height, width }: &FoldArgs) {
        let (zero, vectors) = (T::splat(simd, 0.0.into()), line::<T>() / lanes::<T, S>());
        for at in 0..height {
            // SAFETY: the contract of `FoldArgs`.
            unsafe {
                let (row, mut sums) = (at * width, [[zero; 4]; 4]);
                let whole = width / (4 * line::<T>()) * (4 * line::<T>());
                for start in (0..whole).step_by(4 * line::<T>()) {
                    for (part, sums) in sums.iter_mut().enumerate() {
                        let from = row + start + part * line::<T>();
                        Of::prefetch(tiles, from, simd::PAGE_AHEAD);
                        add_lanes::<T, Of, S>(simd, sums, (tiles, from), line::<T>());
                    }
                }
                let [mut sum, b, c, d] = sums;
                for at in 0..vectors {
                    let halves = [T::add(simd, sum[at], b[at]), T::add(simd, c[at], d[at])];
                    sum[at] = T::add(simd, halves[0], halves[1]);
                }
                for start in (whole..width).step_by(line::<T>()) {
                    add_lanes::<T, Of, S>(simd, &mut sum, (tiles, row + start), width - start);
                }
                if vectors == 4 {
                    sum = [T::add(simd, sum[0], sum[2]), T::add(simd, sum[1], sum[3]), zero, zero];
                }
                let sum = if vectors > 1 { T::add(simd, sum[0], sum[1]) } else { sum[0] };
                let total = match *bytemuck::cast_slice::<_, T>(&[sum]) {
                    [mut a, mut b, c, d] if size_of::<T>() == 4 => {
                        a += c;
                        b += d;
                        a += b;
                        a
                    }
                    _ => T::total(simd, sum),
                };
                *accumulators.cast::<f64>().add(at) += total.into();
            }
        }
    }
}

/// For rows of at least [`Self::MIN_WIDTH`] elements.
pub struct RowMaxima;

impl RowMaxima {
    pub const MIN_WIDTH: usize = line::<f32>();
}

impl Routine for RowMaxima {
    type Args = FoldArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(
        simd: S,
        &FoldArgs { accumulators, tiles: [tile, _], height, width }: &FoldArgs,
    ) {
        let (lanes, zero) = (lanes::<f32, S>(), simd.splat_f32s(0.0));
        for line in 0..height {
            // SAFETY: the contract of `FoldArgs`. The last vector overlaps those before it.
            unsafe {
                let row = tile.cast::<f32>().add(line * width);
                let mut highest = [f32::load(simd, row, lanes); 4];
                let mut nans = [zero; 4];
                for start in (0..width).step_by(4 * lanes) {
                    simd::prefetch(row.add(start).cast::<u8>().wrapping_add(simd::PAGE_AHEAD));
                    for part in 0..4 {
                        let x = f32::load(
                            simd,
                            row.add((start + part * lanes).min(width - lanes)),
                            lanes,
                        );
                        highest[part] = f32::if_less(simd, [highest[part], x, x, highest[part]]);
                        nans[part] = f32::if_equal(simd, [x, x, nans[part], x]);
                    }
                }
                let [a, b, c, d] = highest;
                let highest = simd.max_f32s(simd.max_f32s(a, b), simd.max_f32s(c, d));
                let [a, b, c, d] = nans;
                let nan =
                    simd.reduce_sum_f32s(simd.add_f32s(simd.add_f32s(a, b), simd.add_f32s(c, d)));
                let found = if nan.is_nan() { nan } else { simd.reduce_max_f32s(highest) };
                let total = &mut *accumulators.cast::<f32>().add(line);
                *total = if (found > *total) | found.is_nan() { found } else { *total };
            }
        }
    }
}

pub struct ColumnSums<T>(PhantomData<T>);

impl<T: Real + Into<f64>> Routine for ColumnSums<T> {
    type Args = FoldArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(
        simd: S,
        &FoldArgs { accumulators, tiles: [tile, _], height, width }: &FoldArgs,
    ) {
        for first in (0..height).step_by(ROWS) {
            let (rows, tile) =
                (ROWS.min(height - first), tile.cast::<T>().wrapping_add(first * width));
            let (totals, whole) = (accumulators.cast::<f64>(), width / line::<T>() * line::<T>());
            // SAFETY: the contract of `FoldArgs`.
            unsafe {
                for column in (0..whole).step_by(line::<T>()) {
                    Self::strip(
                        simd,
                        totals.add(column),
                        (tile.add(column), width),
                        rows,
                        line::<T>(),
                    );
                }
                if whole < width {
                    Self::strip(
                        simd,
                        totals.add(whole),
                        (tile.add(whole), width),
                        rows,
                        width - whole,
                    );
                }
            }
        }
    }
}

impl<T: Real + Into<f64>> ColumnSums<T> {
    /// # Safety
    /// `totals` has `count` elements, up to a line, and so has each of the `rows` at `from`.
    #[inline(always)]
    unsafe fn strip<S: Isa>(
        simd: S,
        totals: *mut f64,
        (from, pitch): (*const T, usize),
        rows: usize,
        count: usize,
    ) {
        let [mut even, mut odd] = [[T::splat(simd, 0.0.into()); 4]; 2];
        // SAFETY: the caller's contract.
        unsafe {
            for pair in 0..rows / 2 {
                let from = from.add(2 * pair * pitch);
                simd::prefetch(from.cast::<u8>().wrapping_add(2 * simd::PAGE_AHEAD));
                add_lanes::<T, Elements, S>(simd, &mut even, ([from.cast(); 2], 0), count);
                add_lanes::<T, Elements, S>(simd, &mut odd, ([from.cast(); 2], pitch), count);
            }
            if rows % 2 == 1 {
                add_lanes::<T, Elements, S>(
                    simd,
                    &mut even,
                    ([from.cast(); 2], (rows - 1) * pitch),
                    count,
                );
            }
            for at in 0..line::<T>() / lanes::<T, S>() {
                even[at] = T::add(simd, even[at], odd[at]);
            }
            let totals = std::slice::from_raw_parts_mut(totals, count);
            for (total, &sum) in totals.iter_mut().zip(bytemuck::cast_slice::<_, T>(&even)) {
                *total += sum.into();
            }
        }
    }
}
