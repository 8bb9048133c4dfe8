//! Matrix products whose rows and depth may each span several strided axes.
//!
//! That one form is a batched matmul with any strides, and a convolution in each direction with no
//! im2col buffer. The left matrix is read where it lies, through tables of offsets. The right one
//! is packed, a block at a time, into panels that stay in the L2 cache.

mod block;
mod dots;
mod matmul;
mod offsets;
mod packing;
mod small;
mod tile;
mod tiny;

use std::sync::Arc;

use burnish_ir::{Arg, Precision, Result};

use self::block::Blocking;
pub use self::dots::FEW_CHANNELS;
pub use self::offsets::Offsets;
pub use self::small::{Matrix, Small};
pub use self::tile::{Tile, Tiler};
use self::tiny::Tiny;
use crate::block::Block;
use crate::finish::Finish;
use crate::simd::Real;
use crate::threads::{self, Shared};
use crate::{memory, packed};

/// A deep product with a small result is cut into slices of at least this depth, for the threads.
/// The cut depends on the shape alone, so the result does not depend on the number of threads.
const SLICE_DEPTH: usize = 1024;
const MAX_SLICES: usize = 32;
/// The most elements that the slices' partial results may take.
const MAX_PARTIALS: usize = 1 << 19;

/// Into how many slices to cut the `depth` of a product that has so many `results`.
pub fn slices(depth: usize, results: usize) -> usize {
    // A power of two shares out evenly among the usual numbers of threads.
    1 << (depth / SLICE_DEPTH).min(MAX_PARTIALS / results).clamp(1, MAX_SLICES).ilog2()
}

/// Where the elements of `c[batch] = a[batch] @ b[batch]` lie. A row of `c` is contiguous.
#[derive(Clone, Default)]
pub struct Geometry {
    /// Of `a`, `b` and `c`.
    pub starts: [isize; 3],
    pub batches: [Offsets; 3],
    pub a_rows: Offsets,
    pub a_depth: Offsets,
    pub b_depth: Offsets,
    pub b_column: isize,
    pub c_rows: Offsets,
    pub columns: usize,
    /// How far the vectors of a [`Finish`] move from one batch to the next.
    pub finish_batch: usize,
}

#[derive(Clone, Copy)]
pub struct Pointers<T> {
    pub a: *const T,
    pub b: *const T,
    pub c: *mut T,
    pub finish: Finish<T>,
}

impl<T> Pointers<T> {
    /// For a launch whose first inputs are `a` and `b`.
    pub fn new(inputs: &[Arg], output: &Arg, finish: &Finish<u8>) -> Self {
        Pointers {
            a: memory::address(&inputs[0], 0),
            b: memory::address(&inputs[1], 0),
            c: memory::address(output, 0),
            finish: finish.cast(),
        }
    }
}

/// Takes a finished block of a result: the offset of its first element, and its rows and columns.
pub type OnBlock<'a> = &'a (dyn Fn(usize, [usize; 2]) + Sync);

/// A matmul or a convolution.
pub trait Producer: Send + Sync {
    /// Whether it makes its result in blocks, whose rows are `pitch` apart.
    fn has_blocks(&self, pitch: usize) -> bool;

    /// `on_block` is given only if it has blocks.
    ///
    /// # Safety
    /// That of `Launch::run`, and `finish` covers the result's columns.
    unsafe fn produce(
        &self,
        inputs: &[Arg],
        output: &Arg,
        finish: &Finish<u8>,
        on_block: Option<OnBlock>,
    ) -> Result<()>;
}

pub struct Product<T> {
    geometry: Geometry,
    blocking: Blocking<T>,
    tiny: Option<Tiny<T>>,
    slices: usize,
    /// Names the packed form of `b`, if the kernel reads one.
    packing: Option<Vec<isize>>,
}

impl<T: Real> Product<T> {
    pub fn new(geometry: Geometry, precision: Precision) -> Self {
        let results = geometry.batches[2].len() * geometry.c_rows.len() * geometry.columns;
        let slices = slices(geometry.a_depth.len(), results);
        let blocking = Blocking::new(&geometry, slices, precision == Precision::Bf16);
        let (tiny, packing) = (Tiny::new(&geometry), blocking.key(&geometry, slices));
        Product { blocking, tiny, geometry, slices, packing }
    }

    /// The same for a `b` whose packed form is never kept.
    pub fn of_no_weight(self) -> Self {
        Product { packing: None, ..self }
    }

    /// All of `b` in panels, matrix by matrix and slice by slice, if it is a weight that stays so.
    ///
    /// # Safety
    /// `b` covers the geometry.
    unsafe fn packed(&self, b: &Arg) -> Option<Arc<Block>> {
        let (g, each) = (&self.geometry, self.packed_len());
        let (batches, depth) = (g.batches[2].len(), g.a_depth.len());
        let bytes = (batches * self.slices).saturating_mul(each * size_of::<T>());
        packed::form((b.buffer, b.offset), self.packing.as_ref()?, bytes, |to| {
            for matrix in 0..batches * self.slices {
                let from = memory::address(b, g.starts[1] + g.batches[1].at(matrix % batches));
                let rows = threads::share(depth, self.slices, matrix / batches);
                // SAFETY: the caller's contract, and there is room for each matrix.
                unsafe { self.blocking.pack_all(g, from, rows, to.cast::<T>().add(matrix * each)) };
            }
        })
    }

    fn packed_len(&self) -> usize {
        self.blocking.packed_len(&self.geometry, self.geometry.a_depth.len().div_ceil(self.slices))
    }

    pub fn has_blocks(&self, pitch: usize) -> bool {
        let rows = &self.geometry.c_rows;
        let is_even = rows.len() == 1 || rows.stride() == Some(pitch as isize);
        is_even && self.geometry.columns <= pitch && self.slices == 1 && self.tiny.is_none()
    }

    /// # Safety
    /// The pointers cover the geometry, that to `b` is made of `factor`, and nothing else touches
    /// `c`.
    pub unsafe fn run(
        &self,
        pointers: Pointers<T>,
        factor: &Arg,
        on_block: Option<OnBlock>,
    ) -> Result<()> {
        let g = &self.geometry;
        if let Some(tiny) = &self.tiny {
            // SAFETY: the caller's contract.
            unsafe { tiny.run(g, pointers) };
            return Ok(());
        }
        let (batches, rows, depth) = (g.batches[2].len(), g.c_rows.len(), g.a_depth.len());
        let results = batches * rows * g.columns;
        let partials = match self.slices {
            1 => None,
            slices => Some(memory::allocate(slices * results * size_of::<T>())?),
        };
        let dense_rows = Offsets::line(rows, g.columns as isize);
        let partials =
            partials.as_ref().map(|buffer| memory::address::<T>(&Arg { buffer, offset: 0 }, 0));
        // SAFETY: the caller's contract.
        let packed = unsafe { self.packed(factor) };
        let shared = Shared::new((pointers, partials));

        let (row_parts, column_parts) = self.blocking.split(g, batches * self.slices);
        let parts = row_parts * column_parts;
        let task = |task: usize| {
            let (Pointers { a, b, c, finish }, partials) = *shared.get();
            let (part, matrix) = (task % parts, task / parts);
            let (batch, slice) = (matrix % batches, matrix / batches);
            let start = |operand: usize| g.starts[operand] + g.batches[operand].at(batch);
            let (a, b) = (a.wrapping_offset(start(0)), b.wrapping_offset(start(1)));
            let (c, c_rows, finish) = match partials {
                Some(c) => (c.wrapping_add(matrix * rows * g.columns), &dense_rows, Finish::NONE),
                None => (
                    c.wrapping_offset(start(2)),
                    &g.c_rows,
                    finish.starting_at(batch * g.finish_batch),
                ),
            };
            let on_block = on_block.map(|on_block| {
                move |first: isize, sides| on_block((start(2) + first) as usize, sides)
            });
            let block = block::Block {
                on_block: on_block.as_ref().map(|on_block| on_block as _),
                pointers: Pointers { a, b, c, finish },
                packed: packed.as_ref().map(|all| {
                    all.start.cast::<T>().wrapping_add(matrix * self.packed_len()).cast_const()
                }),
                c_rows,
                adds: false,
                rows: threads::share(rows, row_parts, part / column_parts),
                columns: self.blocking.columns(g, column_parts, part % column_parts),
                depth: threads::share(depth, self.slices, slice),
            };
            // SAFETY: the caller's contract, and each task has its own block of results.
            unsafe { self.blocking.run(g, &block) }
        };
        let tasks = batches * self.slices * parts;
        let groups = threads::task_count(tasks, block::work(g));
        threads::for_each(groups, &|group| threads::share(tasks, groups, group).for_each(task));

        if let Some(partials) = partials {
            // SAFETY: the caller's contract, and the tasks have filled every slice.
            unsafe { self.add_slices(partials, pointers) };
        }
        Ok(())
    }

    /// # Safety
    /// `partials` holds a dense result for each slice, and the pointers cover the geometry.
    unsafe fn add_slices(&self, partials: *const T, pointers: Pointers<T>) {
        let g = &self.geometry;
        let (rows, columns) = (g.c_rows.len(), g.columns);
        let lines = g.batches[2].len() * rows;
        let shared = Shared::new((pointers, partials));
        let add_line = |line: usize| {
            let ((Pointers { c, finish, .. }, partials), batch) = (*shared.get(), line / rows);
            let offset = g.starts[2] + g.batches[2].at(batch) + g.c_rows.at(line % rows);
            // SAFETY: the caller's contract, and each line is written by one task.
            unsafe {
                let out = std::slice::from_raw_parts_mut(c.offset(offset), columns);
                out.fill(0.0.into());
                for slice in 0..self.slices {
                    let terms = partials.add((slice * lines + line) * columns);
                    let terms = std::slice::from_raw_parts(terms, columns);
                    out.iter_mut().zip(terms).for_each(|(y, &x)| *y += x);
                }
                finish.starting_at(batch * g.finish_batch).apply_to_row(out.as_mut_ptr(), columns);
            }
        };
        let tasks = threads::task_count(lines, 2 * self.slices * lines * columns);
        threads::for_each(tasks, &|task| threads::share(lines, tasks, task).for_each(add_line));
    }
}

/// Adds to the `len` elements of `sums` each of `count` runs of as many at `parts`, in order.
///
/// # Safety
/// The pointers cover those elements, and nothing else touches `sums`.
pub unsafe fn add_parts<T: Real>(sums: *mut T, parts: *const T, count: usize, len: usize) {
    let shared = Shared::new((sums, parts));
    threads::share_out(len, 2 * count * len, &|own| {
        let (sums, parts) = *shared.get();
        // SAFETY: the caller's contract, and each task has its own elements.
        unsafe {
            let sums = std::slice::from_raw_parts_mut(sums.add(own.start), own.len());
            for part in 0..count {
                let terms =
                    std::slice::from_raw_parts(parts.add(part * len + own.start), own.len());
                sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
            }
        }
    });
}
