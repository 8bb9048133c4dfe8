//! Products with quantized weights in integers, of rows that are rounded to 8 bits by the span.

pub(super) mod bytes;
mod formats;
mod kernel;
pub(super) mod rounding;
#[cfg(test)]
pub(super) mod tests;

use std::ops::Range;

use burnish_ir::{Arg, Operand, Result, Scheme};

pub use self::kernel::Kernel;
use self::kernel::{MAX_ROWS, Tile};
use super::Pointers;
use crate::executable::Launch;
use crate::memory::{self, Scratch};
use crate::simd::{self, Entry};
use crate::threads::{self, Shared};

pub struct IntegerPlan {
    kernel: Kernel,
    round: Entry<rounding::Row>,
    /// The rows of `x`, the depth, and the rows of the weight.
    sizes: [usize; 3],
    /// The bytes of a row of the weight, and the words of a rounded row.
    stored: usize,
    rounded: usize,
    /// Rows of `x` go by tiles that stay in the second-level cache.
    tiles: usize,
}

impl IntegerPlan {
    pub fn new(scheme: Scheme, kernel: Kernel, sizes @ [rows, depth, _]: [usize; 3]) -> Self {
        let rounded = depth / kernel.span * rounding::words(kernel.span);
        let tile = (simd::cache_share() / (4 * rounded).max(1)).clamp(MAX_ROWS / 4, MAX_ROWS);
        IntegerPlan {
            kernel,
            round: rounding::kernel(kernel.span),
            sizes,
            stored: super::bytes(scheme, depth),
            rounded,
            tiles: rows.div_ceil(tile),
        }
    }

    fn rows_of(&self, tile: usize) -> Range<usize> {
        threads::share(self.sizes[0], self.tiles, tile)
    }

    /// # Safety
    /// `x` is dense, and `to` has room for all of its rounded rows.
    unsafe fn round(&self, x: *const f32, to: *mut i32) {
        let ([rows, depth, _], Kernel { span, zero, .. }) = (self.sizes, self.kernel);
        let (shared, words) = (Shared::new((x, to)), rounding::words(span));
        threads::share_out(self.tiles, 4 * rows * depth, &|tiles| {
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

    /// # Safety
    /// The pointers cover dense operands of `self.sizes`, and nothing else uses the result.
    unsafe fn multiply(&self, pointers: Pointers) -> Result<()> {
        let ([rows, depth, pitch], lanes) = (self.sizes, self.kernel.lanes);
        let buffer = memory::allocate(4 * rows * self.rounded)?;
        let shared = Shared::new((memory::first::<i32>(&buffer), pointers));
        // SAFETY: the caller's contract.
        unsafe { self.round(pointers.x, shared.get().0) };
        let (groups, work) = (pitch.div_ceil(lanes), (rows + 3).saturating_mul(depth * pitch) / 8);
        // Each thread has long runs of the weight, which is what prefetching needs.
        let most = (1 + rows / 4).min(8) * threads::thread_count();
        let tasks = threads::task_count(self.tiles * groups, work).min(most);
        threads::for_each(tasks, &|task| {
            let (own, (x, Pointers { blocks, y, .. })) =
                (threads::share(self.tiles * groups, tasks, task), *shared.get());
            for tile in own.start / groups..own.end.div_ceil(groups) {
                let (rows, before) = (self.rows_of(tile), tile * groups);
                let left = own.start.saturating_sub(before) * lanes;
                let right = pitch.min((own.end - before) * lanes);
                let whole = right / lanes * lanes;
                // SAFETY: the caller's contract, and each task has its own part of the result. The
                // last rows of the weight are copied to where a whole group of them can be read.
                unsafe {
                    let run = |blocks, own: Range<usize>| {
                        let (x, y) = (
                            x.add(rows.start * self.rounded),
                            y.add(rows.start * pitch + own.start),
                        );
                        let (rows, columns) = (rows.len(), own.len());
                        (self.kernel.multiply)(&Tile { x, blocks, y, rows, depth, columns, pitch });
                    };
                    run(blocks.add(left * self.stored), left..whole);
                    if whole < right {
                        let mut padded = Scratch::new(lanes * self.stored);
                        let last = blocks.add(whole * self.stored);
                        padded
                            .start()
                            .copy_from_nonoverlapping(last, (right - whole) * self.stored);
                        run(padded.start(), whole..right);
                    }
                }
            }
        });
        Ok(())
    }
}

impl Launch for (IntegerPlan, [Operand; 3]) {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        // SAFETY: the caller's contract, and the operands are contiguous.
        unsafe { self.0.multiply(Pointers::of(&self.1, inputs, outputs)) }
    }
}
