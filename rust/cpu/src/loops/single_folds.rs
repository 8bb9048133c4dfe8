//! Sums and maxima of float32, in explicit vectors. The compiler's own are mostly scalar for short
//! rows. The order of a sum is the same on every instruction set.

use super::FoldArgs;
use crate::simd::{self, Isa, Real, Routine, lanes};

/// A row is summed in this many lanes: as many vectors as that takes, which is at most four.
const LANES: usize = 16;
/// This many rows add up in float32, before their sum joins the total.
const ROWS: usize = 32;

type Vector<S> = <f32 as Real>::Vector<S>;

pub struct RowSums;

/// Adds up to [`LANES`] elements to `sums`.
///
/// # Safety
/// `from` has `count` elements, or [`LANES`] if that is fewer.
#[inline(always)]
unsafe fn add_lanes<S: Isa>(simd: S, sums: &mut [Vector<S>; 4], from: *const f32, count: usize) {
    for (at, sum) in sums.iter_mut().enumerate().take(LANES / lanes::<f32, S>()) {
        let start = at * lanes::<f32, S>();
        // SAFETY: the caller's contract.
        let terms =
            unsafe { f32::load(simd, from.wrapping_add(start), count.saturating_sub(start)) };
        *sum = simd.add_f32s(*sum, terms);
    }
}

impl Routine for RowSums {
    type Args = FoldArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, &FoldArgs { accumulators, tile, height, width }: &FoldArgs) {
        let (zero, vectors) = (simd.splat_f32s(0.0), LANES / lanes::<f32, S>());
        for line in 0..height {
            // SAFETY: the contract of `FoldArgs`.
            unsafe {
                let (row, mut sums) = (tile.cast::<f32>().add(line * width), [[zero; 4]; 4]);
                let whole = width / (4 * LANES) * (4 * LANES);
                for start in (0..whole).step_by(4 * LANES) {
                    for (part, sums) in sums.iter_mut().enumerate() {
                        let from = row.add(start + part * LANES);
                        simd::prefetch(from.cast::<u8>().wrapping_add(simd::PAGE_AHEAD));
                        add_lanes(simd, sums, from, LANES);
                    }
                }
                let [mut sum, b, c, d] = sums;
                for at in 0..vectors {
                    let halves = [simd.add_f32s(sum[at], b[at]), simd.add_f32s(c[at], d[at])];
                    sum[at] = simd.add_f32s(halves[0], halves[1]);
                }
                for start in (whole..width).step_by(LANES) {
                    add_lanes(simd, &mut sum, row.add(start), width - start);
                }
                if vectors == 4 {
                    sum =
                        [simd.add_f32s(sum[0], sum[2]), simd.add_f32s(sum[1], sum[3]), zero, zero];
                }
                let sum = if vectors > 1 { simd.add_f32s(sum[0], sum[1]) } else { sum[0] };
                let total = match *bytemuck::cast_slice::<_, f32>(&[sum]) {
                    [a, b, c, d] => (a + c) + (b + d),
                    _ => simd.reduce_sum_f32s(sum),
                };
                *accumulators.cast::<f64>().add(line) += f64::from(total);
            }
        }
    }
}

/// For rows of at least [`LANES`] elements.
pub struct RowMaxima;

impl RowMaxima {
    pub const MIN_WIDTH: usize = LANES;
}

impl Routine for RowMaxima {
    type Args = FoldArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, &FoldArgs { accumulators, tile, height, width }: &FoldArgs) {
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

pub struct ColumnSums;

impl Routine for ColumnSums {
    type Args = FoldArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, &FoldArgs { accumulators, tile, height, width }: &FoldArgs) {
        for first in (0..height).step_by(ROWS) {
            let (rows, tile) =
                (ROWS.min(height - first), tile.cast::<f32>().wrapping_add(first * width));
            let (totals, whole) = (accumulators.cast::<f64>(), width / LANES * LANES);
            // SAFETY: the contract of `FoldArgs`.
            unsafe {
                for column in (0..whole).step_by(LANES) {
                    Self::strip(simd, totals.add(column), (tile.add(column), width), rows, LANES);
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

impl ColumnSums {
    /// # Safety
    /// `totals` has `count` elements, up to [`LANES`], and so has each of the `rows` at `from`.
    #[inline(always)]
    unsafe fn strip<S: Isa>(
        simd: S,
        totals: *mut f64,
        (from, pitch): (*const f32, usize),
        rows: usize,
        count: usize,
    ) {
        let [mut even, mut odd] = [[simd.splat_f32s(0.0); 4]; 2];
        // SAFETY: the caller's contract.
        unsafe {
            for pair in 0..rows / 2 {
                let from = from.add(2 * pair * pitch);
                simd::prefetch(from.cast::<u8>().wrapping_add(2 * simd::PAGE_AHEAD));
                add_lanes(simd, &mut even, from, count);
                add_lanes(simd, &mut odd, from.add(pitch), count);
            }
            if rows % 2 == 1 {
                add_lanes(simd, &mut even, from.add((rows - 1) * pitch), count);
            }
            for at in 0..LANES / lanes::<f32, S>() {
                even[at] = simd.add_f32s(even[at], odd[at]);
            }
            let totals = std::slice::from_raw_parts_mut(totals, count);
            for (total, &sum) in totals.iter_mut().zip(bytemuck::cast_slice::<_, f32>(&even)) {
                *total += f64::from(sum);
            }
        }
    }
}
