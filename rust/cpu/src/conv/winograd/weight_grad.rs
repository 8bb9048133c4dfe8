//! The gradient by the weight: a correlation of each tile of the input with that of the cotangent.
//!
//! The sums over the tiles are taken at the points, and transformed once.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burnish_ir::{Layout, Result};

use super::Matrices;
use super::grid::{Grid, three};
use super::transform::{Cells, POINTS, TransformArgs, Transforms};
use crate::memory::{self, Scratch};
use crate::product::{Pointers, Tile, Tiler, add_parts};
use crate::threads::{self, Shared};

/// The most input channels, and output channels, of one task. With more, its sums leave the cache.
const SIDES: [usize; 2] = [128, 64];
/// How many tiles are added to the sums at once.
const BLOCK: usize = 48;
/// The tiles are cut into slices until there are this many tasks. The cut depends on the shape
/// alone, so the result does not depend on the number of threads.
const TASKS: usize = 16;
const MIN_SLICE: usize = 4 * BLOCK;

pub struct WeightGrad {
    grid: Grid,
    transforms: Transforms,
    tiler: Tiler<f32>,
    starts: [isize; 2],
    result: Layout,
    /// The input channels and the output channels of a task, at most.
    sides: [usize; 2],
    slices: usize,
    /// The offsets of the channels of the transformed inputs, of their tiles, and of the sums' rows.
    tables: [Vec<isize>; 3],
}

impl WeightGrad {
    /// For the layouts of the input, the cotangent and the result.
    pub fn new(grid: Grid, [x, g, result]: [&Layout; 3]) -> Self {
        let (channels, tiler) = ([x.shape[1], g.shape[1]], Tiler::new(g.shape[1].min(SIDES[1])));
        let side = |at: usize, unit: usize| {
            channels[at].div_ceil(channels[at].div_ceil(SIDES[at])).next_multiple_of(unit)
        };
        let sides = [side(0, 16), side(1, tiler.lanes)];
        let blocks = grid.taps[0] * channels[0].div_ceil(sides[0]) * channels[1].div_ceil(sides[1]);
        let slices = (TASKS / blocks).min(grid.len() / MIN_SLICE).max(1);
        let table = |len: usize, step: usize| (0..len).map(|at| (at * step) as isize).collect();
        WeightGrad {
            transforms: Transforms::new(POINTS + 1 - grid.taps[2], grid.is_planar()),
            starts: [x.offset, g.offset],
            result: result.clone(),
            slices: 1 << slices.ilog2(),
            tables: [
                table(sides[0], 1),
                table(BLOCK, Matrices::pitch(sides[0])),
                table(sides[0], sides[1]),
            ],
            grid,
            tiler,
            sides,
        }
    }

    /// Tells whether all the results are finite.
    ///
    /// # Safety
    /// The pointers cover their layouts, and nothing else touches the result.
    pub unsafe fn run(&self, pointers: Pointers<f32>) -> Result<bool> {
        let (len, channels) = (self.result.numel(), [1, 0].map(|axis| self.result.shape[axis]));
        let counts = [0, 1].map(|at| channels[at].div_ceil(self.sides[at]));
        // The first slice goes into the result, and each other one into a copy of it.
        let buffer = memory::allocate((self.slices - 1) * len * size_of::<f32>())?;
        let (result, others) =
            (pointers.c.wrapping_offset(self.result.offset), memory::first::<f32>(&buffer));
        let (shared, is_finite) = (Shared::new((pointers, result, others)), AtomicBool::new(true));
        let blocks = self.grid.taps[0] * counts[0] * counts[1];
        threads::for_each(self.slices * blocks, &|task| {
            let ((pointers, result, others), (slice, block)) =
                (*shared.get(), (task / blocks, task % blocks));
            let c = if slice == 0 { result } else { others.wrapping_add((slice - 1) * len) };
            let own = |at: usize, part: usize| {
                part * self.sides[at]..channels[at].min((part + 1) * self.sides[at])
            };
            let channels = [own(0, block / counts[1] % counts[0]), own(1, block % counts[1])];
            let (plane, tiles) = (
                block / counts[1] / counts[0],
                threads::share(self.grid.len(), self.slices, slice),
            );
            // SAFETY: the caller's contract, and each task has its own part of its slice's result.
            if !unsafe { self.run_block(Pointers { c, ..pointers }, plane, channels, tiles) } {
                is_finite.store(false, Relaxed);
            }
        });
        // SAFETY: the result is dense, and the tasks have filled it and each copy.
        unsafe { add_parts(result, others, self.slices - 1, len) };
        Ok(is_finite.into_inner())
    }

    /// # Safety
    /// That of [`Self::run`], for this plane and these channels of a result that starts at `c`.
    unsafe fn run_block(
        &self,
        Pointers { a, b, c, .. }: Pointers<f32>,
        plane: usize,
        [read, made]: [Range<usize>; 2],
        tiles: Range<usize>,
    ) -> bool {
        let ([channels, input_rows, sum_rows], points) = (&self.tables, self.grid.points());
        let [inner, outer] = self.sides;
        let pitches =
            [BLOCK * Matrices::pitch(inner), BLOCK * outer, inner * outer].map(Matrices::pitch);
        let mut scratch = Scratch::new(points * pitches.iter().sum::<usize>() * size_of::<f32>());
        let inputs = Matrices { start: scratch.start().cast(), pitch: pitches[0] };
        let cotangents = Matrices { start: inputs.at(points), pitch: pitches[1] };
        let sums = Matrices { start: cotangents.at(points), pitch: pitches[2] };
        let x = a.wrapping_offset(self.starts[0]).wrapping_add(read.start);
        let g = b.wrapping_offset(self.starts[1]).wrapping_add(made.start);
        let (blocks, panel) = (tiles.len().div_ceil(BLOCK), self.tiler.panel);
        let mut is_finite = true;
        // SAFETY: the caller's contract, and the scratch holds a row for each tile at each point.
        unsafe {
            for block in 0..blocks {
                let own = threads::share(tiles.len(), blocks, block);
                for (row, tile) in own.clone().enumerate() {
                    let place = self.grid.place(tiles.start + tile);
                    let to = inputs.cells(input_rows[row] as usize);
                    (self.transforms.input)(&TransformArgs::new(
                        place.input(x, plane),
                        to,
                        read.len(),
                    ));
                    for column in (0..made.len()).step_by(panel) {
                        let (from, width) =
                            (place.output(g.wrapping_add(column)), panel.min(made.len() - column));
                        let to =
                            cotangents.cells(self.tiler.packed_at(own.len(), row, column, width));
                        (self.transforms.factor)(&TransformArgs::new(from, to, width));
                    }
                }
                for point in 0..points {
                    let (a, c) = (
                        (inputs.at(point).cast_const(), &channels[..]),
                        (sums.at(point), &sum_rows[..]),
                    );
                    let width = made.len().next_multiple_of(self.tiler.lanes);
                    let product =
                        Tile::new(a, &input_rows[..own.len()], cotangents.at(point), c, width);
                    self.tiler.sweep(Tile { accumulate: block > 0, ..product }, read.len(), None);
                }
            }
            let [planes, rows, columns] = three(&self.result.strides[2..], 0);
            for (channel, &row) in read.zip(sum_rows) {
                let offset = channel as isize * self.result.strides[1] + plane as isize * planes;
                let to = Cells::all(c.offset(offset).add(made.start), [rows, columns]);
                let args = TransformArgs::new(sums.cells(row as usize), to, made.len());
                (self.transforms.output)(&TransformArgs { is_finite: &mut is_finite, ..args });
            }
        }
        is_finite
    }
}
