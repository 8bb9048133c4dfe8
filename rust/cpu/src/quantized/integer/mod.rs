//! Products with quantized weights in integers, of rows that are rounded to 8 bits by the span.

pub(super) mod bytes;
mod formats;
mod kernel;
pub(super) mod rounding;
#[cfg(test)]
pub(super) mod tests;

use std::ops::Range;

use burnish_ir::{Result, Scheme};

pub use self::kernel::Kernel;
use self::kernel::{MAX_ROWS, Tile};
use crate::memory::{self, Scratch};
use crate::simd::{self, Entry};
use crate::threads::{self, Shared};

/// The most weights that one launch multiplies the same rows by, as a query's, a key's and a value's.
pub const MAX_WEIGHTS: usize = 3;

pub struct IntegerPlan {
    kernel: Kernel,
    round: Entry<rounding::Row>,
    rows: usize,
    depth: usize,
    /// The rows of each weight, or 0 if there is none.
    columns: [usize; MAX_WEIGHTS],
    /// The bytes of a row of a weight, and the words of a rounded row.
    stored: usize,
    rounded: usize,
    /// Rows of `x` go by tiles that stay in the second-level cache.
    tiles: usize,
}

/// A weight and its result.
pub type Pair = (*const u8, *mut f32);

impl IntegerPlan {
    pub fn new(
        scheme: Scheme,
        kernel: Kernel,
        [rows, depth]: [usize; 2],
        columns: [usize; MAX_WEIGHTS],
    ) -> Self {
        let rounded = depth / kernel.span * rounding::words(kernel.span);
        let tile = (simd::cache_share() / (4 * rounded).max(1)).clamp(MAX_ROWS / 4, MAX_ROWS);
        IntegerPlan {
            kernel,
            round: rounding::kernel(kernel.span),
            rows,
            depth,
            columns,
            stored: super::bytes(scheme, depth),
            rounded,
            tiles: rows.div_ceil(tile),
        }
    }

    fn rows_of(&self, tile: usize) -> Range<usize> {
        threads::share(self.rows, self.tiles, tile)
    }

    /// # Safety
    /// `x` is dense, and `to` has room for all of its rounded rows.
    unsafe fn round(&self, x: *const f32, to: *mut i32) {
        let (depth, Kernel { span, zero, .. }) = (self.depth, self.kernel);
        let (shared, words) = (Shared::new((x, to)), rounding::words(span));
        threads::share_out(self.tiles, 4 * self.rows * depth, &|tiles| {
            let (x, to) = *shared.get();
            for rows in tiles.map(|tile| self.rows_of(tile)) {
                for (seat, row) in rows.clone().enumerate() {
                    // SAFETY: the caller's contract, and each task has its own tiles.
                    unsafe {
                        let (x, to) =
                            (x.add(row * depth), to.add(rows.start * self.rounded + seat * words));
                        let (spans, pitch) = (depth / span, rows.len() * words);
                        (self.round)(&rounding::Row { x, spans, to, pitch, zero });
                    }
                }
            }
        });
    }

    /// The groups of as many columns as there are lanes, in all the weights.
    fn groups(&self) -> usize {
        self.columns.iter().map(|it| it.div_ceil(self.kernel.lanes)).sum()
    }

    fn tasks(&self) -> usize {
        let weights = self.depth * self.columns.iter().sum::<usize>();
        // Each thread has long runs of the weight, which is what prefetching needs.
        let most = (1 + self.rows / 4).min(8) * threads::thread_count();
        threads::task_count(self.tiles * self.groups(), (self.rows + 3).saturating_mul(weights) / 8)
            .min(most)
    }

    /// Calls `f` with the tile, the weight and the columns of each piece of one of `tasks`.
    fn pieces(&self, tasks: usize, task: usize, mut f: impl FnMut(usize, usize, Range<usize>)) {
        let (groups, lanes) = (self.groups(), self.kernel.lanes);
        let own = threads::share(self.tiles * groups, tasks, task);
        for tile in own.start / groups..own.end.div_ceil(groups) {
            let mut before = tile * groups;
            for (weight, columns) in self.columns.into_iter().enumerate() {
                let [left, right] =
                    [own.start, own.end].map(|it| columns.min(it.saturating_sub(before) * lanes));
                if left < right {
                    f(tile, weight, left..right);
                }
                before += columns.div_ceil(lanes);
            }
        }
    }

    /// # Safety
    /// The pointers cover dense operands of these sizes, and nothing else uses the results.
    pub unsafe fn multiply(&self, x: *const f32, pairs: [Pair; MAX_WEIGHTS]) -> Result<()> {
        let buffer = memory::allocate(4 * self.rows * self.rounded)?;
        let (shared, tasks) = (Shared::new((memory::first::<i32>(&buffer), pairs)), self.tasks());
        // SAFETY: the caller's contract.
        unsafe { self.round(x, shared.get().0) };
        threads::for_each(tasks, &move |task| {
            let (x, pairs) = shared.get();
            // SAFETY: the caller's contract, and each task has its own part of the results.
            self.pieces(tasks, task, |tile, weight, own| unsafe {
                self.run(*x, pairs[weight], self.columns[weight], self.rows_of(tile), own)
            });
        });
        Ok(())
    }

    /// # Safety
    /// `x` has the rounded rows, the pair has `pitch` columns, and nothing else uses these results.
    unsafe fn run(
        &self,
        x: *const i32,
        (blocks, y): Pair,
        pitch: usize,
        rows: Range<usize>,
        columns: Range<usize>,
    ) {
        let (lanes, depth) = (self.kernel.lanes, self.depth);
        let whole = columns.end / lanes * lanes;
        // SAFETY: the caller's contract. The last rows of the weight are copied to where a whole group
        // of them can be read.
        unsafe {
            let run = |blocks, own: Range<usize>| {
                let (x, y) =
                    (x.add(rows.start * self.rounded), y.add(rows.start * pitch + own.start));
                let (rows, columns) = (rows.len(), own.len());
                self.kernel.multiply[usize::from(rows > 1)](&Tile {
                    x,
                    blocks,
                    y,
                    rows,
                    depth,
                    columns,
                    pitch,
                });
            };
            run(blocks.add(columns.start * self.stored), columns.start..whole);
            if whole < columns.end {
                let mut padded = Scratch::new(lanes * self.stored);
                let last = blocks.add(whole * self.stored);
                padded.start().copy_from_nonoverlapping(last, (columns.end - whole) * self.stored);
                run(padded.start(), whole..columns.end);
            }
        }
    }
}
