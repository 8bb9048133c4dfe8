//! Matmul and convolution with a weight of int8, whose input is rounded to 8 bits by the span.
//!
//! A result is summed in the same order however many rows there are, so no row affects another.

mod patches;
#[cfg(test)]
mod tests;
mod tile;
mod weight;

use std::mem::MaybeUninit;
use std::ops::Range;

use burnish_ir::{Arg, Layout, Operand, Result, Window};

use self::patches::Patches;
use self::tile::{Kernel, Tile};
use self::weight::Weight;
use super::integer::bytes;
use crate::conv::{Padding, positions};
use crate::finish::Finish;
use crate::memory::{self, Scratch};
use crate::packed;
use crate::product::{Offsets, OnBlock, Producer};
use crate::threads::{self, Shared};

/// The most rows that pass a panel in one go.
const BAND: usize = 192;
/// An epilogue gets up to this many columns of a band at once.
const BLOCK: usize = 256;

pub struct Int8Product {
    kernel: Kernel,
    /// Makes the input's channels contiguous.
    copy: Option<Padding>,
    patches: Patches,
    weight: Weight,
    key: Vec<isize>,
    /// The result's first row, and all of them.
    results: (isize, Offsets),
}

#[derive(Clone, Copy)]
struct Pointers {
    x: *const i32,
    w: *const u8,
    /// All the panels, if they are kept.
    panels: Option<*const u8>,
    y: *mut f32,
    finish: Finish<f32>,
}

impl Int8Product {
    pub fn of_matmul(inputs: &[Operand], y: &Layout) -> Self {
        let mut w = inputs[1].layout.clone();
        w.shape.reverse();
        w.strides.reverse();
        Int8Product::of_conv(&inputs[0], &w, y, &Window::default())
    }

    /// The channels of `y` are contiguous.
    pub fn of_conv(x: &Operand, w: &Layout, y: &Layout, window: &Window) -> Self {
        Int8Product::with(bytes::all()[0], x, w, y, window)
    }

    fn with(kernel: Kernel, x: &Operand, w: &Layout, y: &Layout, window: &Window) -> Self {
        let ((copy, x), weight) =
            (Padding::new(x, &vec![(0, 0); window.size.len()]), Weight::new(w));
        Int8Product {
            patches: Patches::new(&x, &y.shape, window, kernel.zero),
            key: weight.key(&kernel),
            results: (y.offset, positions(y)),
            kernel,
            copy,
            weight,
        }
    }

    /// Makes the results of a band of `rows` and some `panels`.
    ///
    /// # Safety
    /// The pointers cover their operands, and nothing else touches those results.
    unsafe fn multiply(
        &self,
        at: Pointers,
        rows: Range<usize>,
        panels: Range<usize>,
        on_block: Option<OnBlock>,
    ) {
        let (Kernel { width, height, lanes, .. }, (outputs, down)) =
            (self.kernel, self.weight.outputs);
        let (bytes, tiles) = (width * self.weight.depth(), rows.len().div_ceil(height));
        let [mut x_rows, mut y_rows] = [[MaybeUninit::uninit(); BAND]; 2];
        let x_rows = self.patches.starts.fill(rows.start, &mut x_rows[..rows.len()]);
        let y_rows = self.results.1.fill(rows.start, &mut y_rows[..rows.len()]);
        let mut scratch = at.panels.is_none().then(|| Scratch::new(bytes));
        let mut unreported = panels.start * width;
        for number in panels.clone() {
            let (left, right) = (number * width, outputs.min((number + 1) * width));
            let (panel, next) = match (at.panels, scratch.as_mut().map(Scratch::start)) {
                (Some(all), _) => {
                    (all.wrapping_add(number * bytes), all.wrapping_add((number + 1) * bytes))
                }
                (None, to) => {
                    let to = to.expect("there is one or the other");
                    // SAFETY: the caller's contract, and the scratch holds a panel.
                    unsafe { self.weight.pack(&self.kernel, at.w, left, to) };
                    (
                        to.cast_const(),
                        at.w.wrapping_offset(self.weight.start + right as isize * down),
                    )
                }
            };
            // The tiles share the fetching of the next panel, so that memory is never idle.
            let (next, pace) = if number + 1 < panels.end {
                (next, (4 * lanes).div_ceil(tiles))
            } else {
                (panel, 0)
            };
            for tile in 0..tiles {
                let own = threads::share(rows.len(), tiles, tile);
                let tile = Tile {
                    x: at.x,
                    x_rows: &x_rows[own.start],
                    spans: &self.patches.spans[..],
                    tail: self.patches.span / 4,
                    panel,
                    y: at.y.wrapping_offset(self.results.0).wrapping_add(left),
                    y_rows: &y_rows[own.start],
                    columns: right - left,
                    finish: at.finish.starting_at(left),
                    ahead: (next.wrapping_add(tile * (bytes / tiles)), pace),
                };
                // SAFETY: the caller's contract.
                unsafe { self.kernel.multiply[own.len() - 1](&tile) };
            }
            if let Some(on_block) = on_block
                && (number + 1 == panels.end || (right - unreported) * rows.len() >= BLOCK * BAND)
            {
                on_block(
                    (self.results.0 + y_rows[0]) as usize + unreported,
                    [rows.len(), right - unreported],
                );
                unreported = right;
            }
        }
    }
}

impl Producer for Int8Product {
    fn has_blocks(&self, pitch: usize) -> bool {
        let rows = &self.results.1;
        (rows.len() == 1 || rows.stride() == Some(pitch as isize)) && self.weight.outputs.0 <= pitch
    }

    unsafe fn produce(
        &self,
        inputs: &[Arg],
        output: &Arg,
        finish: &Finish<u8>,
        on_block: Option<OnBlock>,
    ) -> Result<()> {
        let (rows, outputs, width) =
            (self.results.1.len(), self.weight.outputs.0, self.kernel.width);
        let (bands, panels, depth) =
            (rows.div_ceil(BAND), outputs.div_ceil(width), self.weight.depth());
        let w = memory::address::<u8>(&inputs[1], 0).cast_const();
        // SAFETY: the caller's contract. Each panel is packed into room of its own, and each task has
        // its own results.
        unsafe {
            let copy = self.copy.as_ref().map(|it| it.copy(&inputs[0])).transpose()?;
            let x = copy.as_ref().map_or(memory::address(&inputs[0], 0), memory::first);
            let (rounded, factor) = (self.patches.round(x)?, (inputs[1].buffer, inputs[1].offset));
            let kept = packed::form(factor, &self.key, panels * width * depth, |to| {
                for first in (0..outputs).step_by(width) {
                    self.weight.pack(&self.kernel, w, first, to.add(first * depth));
                }
            });
            let shared = Shared::new(Pointers {
                x: memory::first(&rounded),
                w,
                panels: kept.as_ref().map(|all| all.start.cast_const()),
                y: memory::address(output, 0),
                finish: finish.cast(),
            });
            // Each thread has long runs of the weight, which is what prefetching needs.
            let most = (1 + rows / 32).min(8) * threads::thread_count();
            let work = (rows + 8).saturating_mul(depth * outputs) / 12;
            let tasks = threads::task_count(bands * panels, work).min(most);
            threads::for_each(tasks, &|task| {
                let own = threads::share(bands * panels, tasks, task);
                for band in own.start / panels..own.end.div_ceil(panels) {
                    let before = band * panels;
                    let panels = own.start.saturating_sub(before)..panels.min(own.end - before);
                    self.multiply(
                        *shared.get(),
                        threads::share(rows, bands, band),
                        panels,
                        on_block,
                    );
                }
            });
        }
        Ok(())
    }
}
