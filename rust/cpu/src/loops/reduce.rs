//! Loops that fold a tile into accumulators.

use std::marker::PhantomData;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use burnish_ir::{DType, ReduceOp};

use super::float_folds::{ColumnSums, Products, RowMaxima, RowSums, WideSquares};
use super::{Element, stored, with_type};
use crate::simd::{self, Entry, Isa, Routine};

/// Each of the `tiles` has `height * width` readable elements, and only a sum of products reads the second. `accumulators` overlaps none of them, and has
/// one element for each row or for each column.
pub struct FoldArgs {
    pub accumulators: *mut u8,
    pub tiles: [*const u8; 2],
    pub height: usize,
    pub width: usize,
}

pub type Fold = Entry<FoldArgs>;

/// Float32 sums pass from tile to tile in float64, so their error does not grow with length.
pub fn accumulator(op: ReduceOp, dtype: DType) -> DType {
    if op == ReduceOp::Sum && dtype == DType::F32 { DType::F64 } else { dtype }
}

/// Folds each row of a tile into its own accumulator. No row is shorter than `min_width`.
pub fn fold_rows(op: ReduceOp, dtype: DType, min_width: usize) -> Fold {
    match (op, dtype) {
        (ReduceOp::Sum, DType::F32) => simd::select::<RowSums<f32>>(),
        (ReduceOp::Sum, DType::F64) => simd::select::<RowSums<f64>>(),
        (ReduceOp::Max, DType::F32) if min_width >= RowMaxima::MIN_WIDTH => {
            simd::select::<RowMaxima>()
        }
        _ => fold::<true>(op, stored(dtype)),
    }
}

/// As [`fold_rows`], for the sums in `dtype` of the products of two tiles of `factors`. Those are
/// either of that dtype, or one and the same tile of float32.
pub fn sum_products(dtype: DType, factors: DType) -> Fold {
    match (dtype, factors) {
        (DType::F32, _) => simd::select::<RowSums<f32, Products>>(),
        (_, DType::F64) => simd::select::<RowSums<f64, Products>>(),
        _ => simd::select::<RowSums<f64, WideSquares>>(),
    }
}

/// Folds each column of a tile into its own accumulator.
pub fn fold_columns(op: ReduceOp, dtype: DType) -> Fold {
    match (op, dtype) {
        (ReduceOp::Sum, DType::F32) => simd::select::<ColumnSums<f32>>(),
        (ReduceOp::Sum, DType::F64) => simd::select::<ColumnSums<f64>>(),
        _ => fold::<false>(op, stored(dtype)),
    }
}

trait Combine {
    type Item: Element;
    /// Whether the compiler may reorder the operation, and so vectorise a plain fold by itself.
    const EXACT: bool;
    fn items(a: Self::Item, b: Self::Item) -> Self::Item;
}

fn fold<const ROWS: bool>(op: ReduceOp, dtype: DType) -> Fold {
    macro_rules! combine {
        ($types:tt, $t:ident, $exact:literal, |$a:ident, $b:ident| $body:expr) => {
            with_type!(dtype, $types, $t => {
                struct This;
                impl Combine for This {
                    type Item = $t;
                    const EXACT: bool = $exact;

                    #[inline(always)]
                    fn items($a: $t, $b: $t) -> $t {
                        $body
                    }
                }
                simd::select::<Folder<This, ROWS>>()
            })
        };
    }
    match (op, dtype.is_float()) {
        (ReduceOp::Sum, true) => unreachable!("it has loops of its own"),
        (ReduceOp::Prod, true) => combine!(floats, T, false, |a, b| a * b),
        (ReduceOp::Max, true) => {
            combine!(floats, T, false, |a, b| if (b > a) | b.is_nan() { b } else { a })
        }
        (ReduceOp::Min, true) => {
            combine!(floats, T, false, |a, b| if (b < a) | b.is_nan() { b } else { a })
        }
        (ReduceOp::Sum, false) => combine!(ints, T, true, |a, b| a.wrapping_add(b)),
        (ReduceOp::Prod, false) => combine!(ints, T, true, |a, b| a.wrapping_mul(b)),
        (ReduceOp::Max, false) => combine!(ints, T, true, |a, b| a.max(b)),
        (ReduceOp::Min, false) => combine!(ints, T, true, |a, b| a.min(b)),
    }
}

struct Folder<C, const ROWS: bool>(PhantomData<C>);

impl<C: Combine, const ROWS: bool> Routine for Folder<C, ROWS> {
    type Args = FoldArgs;
    const COMMON: bool = C::Item::COMMON;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, args: &FoldArgs) {
        let count = if ROWS { args.height } else { args.width };
        // SAFETY: the contract of `FoldArgs`.
        let (totals, tile) = unsafe {
            (
                from_raw_parts_mut(args.accumulators.cast::<C::Item>(), count),
                from_raw_parts(args.tiles[0].cast::<C::Item>(), args.height * args.width),
            )
        };
        // Four rows at a time read and write the accumulators less often.
        let folded = if ROWS { 0 } else { args.height / 4 * 4 };
        for first in (0..folded).step_by(4) {
            let row = |line: usize| &tile[(first + line) * args.width..][..totals.len()];
            let (a, b, c, d) = (row(0), row(1), row(2), row(3));
            for (at, total) in totals.iter_mut().enumerate() {
                let four = C::items(C::items(a[at], b[at]), C::items(c[at], d[at]));
                *total = C::items(*total, four);
            }
        }
        for line in folded..args.height {
            let row = &tile[line * args.width..][..args.width];
            if ROWS {
                totals[line] = C::items(totals[line], fold_row::<C>(row));
            } else {
                for (total, &x) in totals.iter_mut().zip(row) {
                    *total = C::items(*total, x);
                }
            }
        }
    }
}

/// Floats fold in 64 lanes and then in 16. The order is the same on every instruction set.
#[inline(always)]
fn fold_row<C: Combine>(row: &[C::Item]) -> C::Item {
    let (mut result, mut rest) = (row[0], &row[1..]);
    if !C::EXACT && row.len() >= 16 {
        let (wide, narrow) = row.as_chunks::<64>();
        let (narrow, tail) = narrow.as_chunks::<16>();
        let mut lanes = if wide.is_empty() {
            fold_chunks::<C, 16>(narrow[0], &narrow[1..])
        } else {
            let lanes = fold_chunks::<C, 64>(wide[0], &wide[1..]);
            let quarters = lanes.as_chunks::<16>().0;
            fold_chunks::<C, 16>(fold_chunks::<C, 16>(quarters[0], &quarters[1..]), narrow)
        };
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                lanes[lane] = C::items(lanes[lane], lanes[lane + half]);
            }
        }
        (result, rest) = (lanes[0], tail);
    }
    for &x in rest {
        result = C::items(result, x);
    }
    result
}

#[inline(always)]
fn fold_chunks<C: Combine, const N: usize>(
    mut lanes: [C::Item; N],
    chunks: &[[C::Item; N]],
) -> [C::Item; N] {
    for chunk in chunks {
        if const { size_of::<[C::Item; N]>() >= 256 } {
            let ahead = chunk.as_ptr().cast::<u8>().wrapping_add(simd::PAGE_AHEAD);
            (0..size_of_val(chunk))
                .step_by(64)
                .for_each(|at| simd::prefetch(ahead.wrapping_add(at)));
        }
        for lane in 0..N {
            lanes[lane] = C::items(lanes[lane], chunk[lane]);
        }
    }
    lanes
}
