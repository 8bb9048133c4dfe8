//! One thread's share of a product: blocking for the caches, packing, and the loop over tiles.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::dots::Dots;
use super::packing::Packer;
use super::tile::{Tile, Tiler};
use super::{Geometry, Offsets, Pointers};
use crate::memory::Scratch;
use crate::simd::{self, Real};
use crate::threads;

/// The deepest block. A deeper one reads and writes `c` less often.
const MAX_DEPTH: usize = 1024;
/// How many rows have their offsets worked out together. Every tile height divides it.
const ROW_GROUP: usize = 96;
/// With fewer rows than this in a task, packing `b` for it is a large share of its time.
const ROWS_PER_PACKING: usize = 256;

/// A product's time, in the units of [`threads::task_count`].
pub fn work(g: &Geometry) -> usize {
    let (rows, depth, columns) = (g.c_rows.len(), g.a_depth.len(), g.columns.max(8));
    // Packing `b` costs about as much as 8 rows, and storing `c` as much as 8 of depth.
    (g.batches[2].len() * columns).saturating_mul((rows + 8).saturating_mul(depth + 8)) / 4
}

/// Part of one matrix of the batch.
pub struct Block<'a, T> {
    pub pointers: Pointers<T>,
    /// All the columns of `b` at the block's depths, as [`Blocking::pack_all`] leaves them.
    pub packed: Option<*const T>,
    pub c_rows: &'a Offsets,
    /// Whether the product adds to what `c` holds.
    pub adds: bool,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub depth: Range<usize>,
    /// Takes each finished part: its offset from `c`, and its rows and columns.
    pub on_block: Option<&'a dyn Fn(isize, [usize; 2])>,
}

impl<T> Block<'_, T> {
    pub fn on_block(&self, rows: Range<usize>) {
        if let Some(on_block) = self.on_block {
            let first = self.c_rows.at(rows.start) + self.columns.start as isize;
            on_block(first, [rows.len(), self.columns.len()]);
        }
    }
}

pub struct Blocking<T> {
    tiler: Tiler<T>,
    pub dots: Option<Dots<T>>,
    packer: Packer,
    /// Whether the rows of `a` are copied before use.
    copies_rows: bool,
    depth: usize,
    /// How many panels are packed at once.
    panels: usize,
}

impl<T: Real> Blocking<T> {
    /// With `is_bf16`, the factors are bfloat16 values and the processor can multiply those.
    pub fn new(g: &Geometry, slices: usize, is_bf16: bool) -> Self {
        // A smaller product would spend more on pairing its factors than that saves.
        let in_pairs = is_bf16 && g.c_rows.len() >= 16 && g.a_depth.len().min(g.columns) >= 32;
        let tiler = if in_pairs { Tiler::of_pairs(g.columns) } else { Tiler::new(g.columns) };
        // Far-apart steps along the depth of `a` would use a sliver of each cache line and crowd
        // into a few cache sets, so each group of its rows is then copied first.
        let is_far = |stride: isize| stride.unsigned_abs() * size_of::<T>() >= 512;
        let is_scattered = g.a_rows.stride().is_some() && g.a_depth.stride().is_some_and(is_far);
        // Only a strip that is read in runs stays in the L1 cache at the full depth.
        let in_runs = g.a_depth.lines(0..1).all(|(_, _, stride, _)| stride == 1);
        let deepest = if in_runs { MAX_DEPTH } else { MAX_DEPTH / 2 };
        let depth = g.a_depth.len().div_ceil(slices);
        let depth = depth.div_ceil(depth.div_ceil(deepest));
        let (depth, packer) =
            (depth.next_multiple_of(1 + usize::from(in_pairs)), Packer::new::<T>(in_pairs));
        let panel_bytes = packer.steps(depth) * tiler.panel * size_of::<T>();
        Blocking {
            dots: Dots::new(g),
            copies_rows: in_pairs || is_scattered,
            panels: (simd::cache_share() / panel_bytes).max(1),
            packer,
            depth,
            tiler,
        }
    }

    /// The stride of the rows of `b`, if `rows` by `columns` of the result read it in place: if
    /// those are already like a panel's, or are each used only once.
    fn in_place(&self, g: &Geometry, rows: usize, columns: usize) -> Option<isize> {
        g.b_depth.stride().filter(|stride| {
            let compact = stride.unsigned_abs() <= self.tiler.panel || rows <= self.tiler.height;
            let is_whole = g.b_column == 1 && columns.is_multiple_of(self.tiler.lanes);
            compact && is_whole && !self.packer.in_pairs()
        })
    }

    /// Numbers that tell the packed form of `b` from any other, if there is one.
    pub fn key(&self, g: &Geometry, slices: usize) -> Option<Vec<isize>> {
        let is_packed =
            self.dots.is_none() && self.in_place(g, g.c_rows.len(), g.columns).is_none();
        let sizes = [size_of::<T>(), self.packer.steps(2), self.depth, slices, g.columns];
        let numbers = sizes.map(|size| size as isize).into_iter().chain([g.starts[1], g.b_column]);
        is_packed.then(|| numbers.chain(g.batches[1].key()).chain(g.b_depth.key()).collect())
    }

    /// How many elements all the columns of `b` take at `depth` of its rows, once they are packed.
    pub fn packed_len(&self, g: &Geometry, depth: usize) -> usize {
        self.packer.steps(depth) * g.columns.next_multiple_of(self.tiler.lanes)
    }

    /// # Safety
    /// `b` covers the rows `depth`, and `to` has room for [`Self::packed_len`] elements.
    pub unsafe fn pack_all(&self, g: &Geometry, b: *const T, depth: Range<usize>, to: *mut T) {
        for first in depth.clone().step_by(self.depth) {
            let (rows, before) = (first..depth.end.min(first + self.depth), first - depth.start);
            // SAFETY: the caller's contract.
            unsafe { self.pack(g, b, rows, g.columns, to.add(self.packed_len(g, before))) };
        }
    }

    /// Into how many parts to cut the rows and the columns of each of `matrices`.
    pub fn split(&self, g: &Geometry, matrices: usize) -> (usize, usize) {
        let (rows, panels) = (g.c_rows.len(), g.columns.div_ceil(self.tiler.panel));
        let tasks = threads::task_count(usize::MAX, work(g));
        let wanted = tasks.min(4 * threads::thread_count()).div_ceil(matrices);
        let needed = tasks.min(threads::thread_count()).div_ceil(matrices);
        // Cutting the rows packs `b` again and cutting the columns reads `a` again. Cut long rows
        // first, then columns, and short rows only if a thread would be idle.
        let column_parts = panels.div_ceil(self.panels);
        let row_parts = wanted.div_ceil(column_parts).min(rows / ROWS_PER_PACKING).max(1);
        let even = (column_parts * row_parts).next_multiple_of(needed).div_ceil(row_parts);
        let column_parts = even.min(panels);
        (row_parts.max(needed.div_ceil(column_parts)).min(rows), column_parts)
    }

    /// The columns of one of `parts`, in whole panels.
    pub fn columns(&self, g: &Geometry, parts: usize, part: usize) -> Range<usize> {
        let panels = threads::share(g.columns.div_ceil(self.tiler.panel), parts, part);
        panels.start * self.tiler.panel..g.columns.min(panels.end * self.tiler.panel)
    }

    /// # Safety
    /// The pointers cover the geometry, and nothing else touches the block's part of `c`.
    pub unsafe fn run(&self, g: &Geometry, block: &Block<T>) {
        if let Some(dots) = &self.dots {
            // SAFETY: the caller's contract.
            return unsafe { dots.run(g, block) };
        }
        let Pointers { a, b, c, finish } = block.pointers;
        let finish = finish.starting_at(block.columns.start);
        let panels = block.columns.len().div_ceil(self.tiler.panel);
        let in_place = self.in_place(g, block.rows.len(), block.columns.len());
        let (steps, packs) =
            (self.packer.steps(self.depth), in_place.is_none() && block.packed.is_none());
        let packed_len = if packs { panels * self.tiler.panel * steps } else { 0 };
        // An odd number of cache lines spreads the rows over the cache's sets.
        let pitch = (steps.div_ceil(16) | 1) * 16;
        let copied_len = if self.copies_rows { ROW_GROUP * pitch } else { 0 };
        let mut scratch = Scratch::new((packed_len + copied_len) * size_of::<T>());
        let packed = scratch.start().cast::<T>();
        let copied = packed.wrapping_add(packed_len);

        let a_in_runs = self.copies_rows || g.a_depth.stride() == Some(1);
        let mut a_depth = [MaybeUninit::uninit(); MAX_DEPTH];
        let [mut a_rows, mut c_rows] = [[MaybeUninit::uninit(); ROW_GROUP]; 2];
        let (b, c) = (
            b.wrapping_offset(block.columns.start as isize * g.b_column),
            c.wrapping_add(block.columns.start),
        );

        for first in block.depth.clone().step_by(self.depth) {
            let depth = self.depth.min(block.depth.end - first);
            let last = first + depth == block.depth.end;
            let steps = self.packer.steps(depth);
            let b = match (in_place, block.packed) {
                (Some(stride), _) => b.wrapping_offset(first as isize * stride),
                (None, Some(all)) => all
                    .wrapping_add(self.packed_len(g, first - block.depth.start))
                    .wrapping_add(block.columns.start * steps),
                (None, None) => {
                    // SAFETY: the caller's contract, and the scratch holds all the panels.
                    unsafe { self.pack(g, b, first..first + depth, block.columns.len(), packed) };
                    packed.cast_const()
                }
            };
            let a_depth = match self.copies_rows {
                true => Offsets::line(steps, 1).fill(0, &mut a_depth[..steps]),
                false => g.a_depth.fill(first, &mut a_depth[..depth]),
            };

            for group in block.rows.clone().step_by(ROW_GROUP) {
                let count = ROW_GROUP.min(block.rows.end - group);
                let a = if self.copies_rows {
                    let (from, rows) = ((a, &g.a_rows, &g.a_depth), group..group + count);
                    // SAFETY: these rows are inside `a`, and the scratch has room for them.
                    unsafe { self.packer.rows((copied, pitch), from, rows, first..first + depth) };
                    (
                        copied.cast_const(),
                        Offsets::line(count, pitch as isize).fill(0, &mut a_rows[..count]),
                    )
                } else {
                    (a, g.a_rows.fill(group, &mut a_rows[..count]))
                };
                let c = (c, block.c_rows.fill(group, &mut c_rows[..count]));
                let whole = Tile {
                    a_in_runs,
                    accumulate: block.adds || first != block.depth.start,
                    finish: finish.if_any().filter(|_| last).map(|it| (std::ptr::from_ref(it), 0)),
                    ..Tile::new(a, a_depth, b, c, block.columns.len())
                };
                // SAFETY: these rows lie in the block, and `b` has whole vectors.
                unsafe { self.tiler.sweep(whole, count, in_place) };
                if last {
                    block.on_block(group..group + count);
                }
            }
        }
    }

    /// Copies `columns` of the rows `depth` of `b` into panels, each padded to whole vectors.
    ///
    /// # Safety
    /// `b` covers those rows and columns, and `to` has room for as many whole panels.
    unsafe fn pack(
        &self,
        g: &Geometry,
        b: *const T,
        depth: Range<usize>,
        columns: usize,
        to: *mut T,
    ) {
        for column in (0..columns).step_by(self.tiler.panel) {
            let width = self.tiler.panel.min(columns - column);
            let (pitch, steps) =
                (width.next_multiple_of(self.tiler.lanes), self.packer.steps(depth.len()));
            // SAFETY: the caller vouches for `b` and for room at `to`.
            unsafe {
                let from = (b.offset(column as isize * g.b_column), &g.b_depth, g.b_column);
                self.packer.panel((to.add(column * steps), pitch), from, depth.clone(), width);
            }
        }
    }
}
