//! The forward direction, which with a mirrored window is also the gradient by the input.
//!
//! The weight is transformed for a group of output channels at a time. Each block of tiles then goes
//! through both of its transforms and the products between them while it is in the cache.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burnish_ir::{Arg, Layout, Result};

use super::Matrices;
use super::grid::{Grid, three};
use super::transform::{Cells, TransformArgs, Transforms};
use crate::copy::{CopyArgs, copier};
use crate::memory::{self, Scratch};
use crate::product::{Offsets, OnBlock, Pointers, Tile, Tiler};
use crate::threads::{self, Shared};
use crate::{packed, simd};

/// The most that a group's transformed weights take, unless one panel takes more.
const GROUP_BYTES: usize = 3 << 20;
/// A block has at least this many tiles, since each reads all of those weights.
const MIN_TILES: usize = 24;
const MAX_TILES: usize = 96;
/// How many input channels of the weight are transposed at once.
const CHUNK: usize = 8;

pub struct Correlation {
    grid: Grid,
    transforms: Transforms,
    tiler: Tiler<f32>,
    starts: [isize; 3],
    /// The weight's strides along the channels that are made, and along its planes.
    weight_strides: [isize; 2],
    /// The offsets of a plane's taps, for each channel that is read.
    weight_rows: Offsets,
    is_mirrored: bool,
    /// Names the transformed weight.
    key: Vec<isize>,
    read: usize,
    made: usize,
    /// The columns of a group, and the tiles of a block, at most.
    group: usize,
    block: usize,
    /// The offsets of the rows of the transformed inputs and of the sums, and those along a row.
    tables: [Vec<isize>; 3],
}

impl Correlation {
    /// For the layouts of the operand that the window slides over, the weight and the result.
    pub fn new(grid: Grid, [x, w, y]: [&Layout; 3], is_mirrored: bool) -> Self {
        let (read, made, tiler) = (x.shape[1], y.shape[1], Tiler::new(y.shape[1]));
        let (depth, point_bytes) = (grid.taps[0] * read, grid.points() * size_of::<f32>());
        let panels = made.div_ceil(tiler.panel);
        let most = (GROUP_BYTES / (point_bytes * depth * tiler.panel)).max(1);
        let group = panels.div_ceil(panels.div_ceil(most)) * tiler.panel;
        // Each plane's channels are stored as whole vectors.
        let pitch = (depth - read + read.next_multiple_of(tiler.lanes)).next_multiple_of(16);
        let block = simd::cache_share() / (point_bytes * (pitch + group));
        let block = block.clamp(MIN_TILES, MAX_TILES) / tiler.height * tiler.height;
        let table = |len: usize, step: usize| (0..len).map(|at| (at * step) as isize).collect();

        let [planes, rows, columns] = three(&w.strides[2..], 0);
        let [along, across] = if is_mirrored { [0, 1] } else { [1, 0] }.map(|at| w.strides[at]);
        let taps = [(read, along), (grid.taps[1], rows), (grid.taps[2], columns)];
        let axes = w.axes().flat_map(|(size, stride)| [size as isize, stride]);
        Correlation {
            key: [-1, is_mirrored.into(), w.offset].into_iter().chain(axes).collect(),
            transforms: Transforms::new(grid.taps[2], grid.is_planar()),
            starts: [x.offset, w.offset, y.offset],
            weight_strides: [across, planes],
            weight_rows: taps.into_iter().collect(),
            tables: [table(block.max(2), pitch), table(block, group), table(depth, 1)],
            grid,
            tiler,
            is_mirrored,
            read,
            made,
            group,
            block,
        }
    }

    pub fn has_blocks(&self, pitch: usize) -> bool {
        self.grid.is_dense && pitch == self.made
    }

    fn depth(&self) -> usize {
        self.tables[2].len()
    }

    /// Tells whether all the results are finite.
    ///
    /// # Safety
    /// The pointers cover their layouts, that to the weight is made of `weight`, and nothing else
    /// touches the result.
    pub unsafe fn run(
        &self,
        pointers: Pointers<f32>,
        weight: &Arg,
        on_block: Option<OnBlock>,
    ) -> Result<bool> {
        let (groups, pitch) =
            (self.made.div_ceil(self.group), Matrices::pitch(self.depth() * self.group));
        let (len, threads) = (self.grid.points() * pitch, threads::thread_count());
        let columns = |group: usize| group * self.group..self.made.min((group + 1) * self.group);
        let matrices = |all: *mut f32, at| Matrices { start: all.wrapping_add(at * len), pitch };
        let bytes = len * size_of::<f32>();
        let kept = packed::form((weight.buffer, weight.offset), &self.key, groups * bytes, |to| {
            for group in 0..groups {
                // SAFETY: the caller's contract, and there is room for each group.
                unsafe { self.transform(pointers.b, matrices(to.cast(), group), columns(group)) };
            }
        });
        // With few tiles, a thread has groups of its own, whose weights stay in its caches.
        let is_by_group = self.grid.len() < 4 * self.block * threads && groups >= threads;
        let (parts, buffer) = (if is_by_group { threads } else { 1 }, std::cell::OnceCell::new());
        let start = match &kept {
            Some(kept) => kept.start.cast(),
            None => memory::allocate(parts * bytes)
                .map(|own| memory::first(buffer.get_or_init(|| own)))?,
        };
        let (shared, is_finite) = (Shared::new((pointers, start)), AtomicBool::new(true));
        threads::for_each(parts, &|part| {
            let (pointers, start) = *shared.get();
            for group in threads::share(groups, parts, part) {
                let weights = matrices(start, if kept.is_some() { group } else { part });
                // SAFETY: the caller's contract. Each part has its own columns and its own memory.
                unsafe {
                    if kept.is_none() {
                        self.transform(pointers.b, weights, columns(group));
                    }
                    if !self.run_group(pointers, weights, columns(group), on_block) {
                        is_finite.store(false, Relaxed);
                    }
                }
            }
        });
        Ok(is_finite.into_inner())
    }

    /// # Safety
    /// `w` covers the weight, and `weights` has room for a group's.
    unsafe fn transform(&self, w: *const f32, weights: Matrices, columns: Range<usize>) {
        let (shared, each) =
            (Shared::new((w, weights)), self.grid.points() * self.depth() * columns.len());
        threads::share_out(self.read.div_ceil(CHUNK), 2 * each, &|own| {
            let (w, weights) = *shared.get();
            let channels = own.start * CHUNK..self.read.min(own.end * CHUNK);
            // SAFETY: the caller's contract, and each task has its own rows of the matrices.
            unsafe { self.transform_weights(w, weights, channels, columns.clone()) }
        });
    }

    /// # Safety
    /// That of [`Self::run`], for these columns of the result, whose `weights` have been transformed.
    unsafe fn run_group(
        &self,
        pointers: Pointers<f32>,
        weights: Matrices,
        columns: Range<usize>,
        on_block: Option<OnBlock>,
    ) -> bool {
        let (shared, is_finite) = (Shared::new((pointers, weights)), AtomicBool::new(true));
        let each = self.grid.points() * self.depth() * columns.len();
        let tiles = self.grid.len();
        let helpers = threads::available().min(tiles.div_ceil(self.tiler.height));
        let blocks = tiles.div_ceil(self.block).next_multiple_of(helpers).min(tiles);
        threads::share_out(blocks, each.saturating_mul(tiles) / 2, &|own| {
            let (pointers, weights) = *shared.get();
            for block in own {
                let tiles = threads::share(tiles, blocks, block);
                // SAFETY: the caller's contract, and each task has its own tiles.
                if !unsafe { self.run_block(pointers, weights, tiles.clone(), columns.clone()) } {
                    is_finite.store(false, Relaxed);
                }
                if let Some(on_block) = on_block {
                    let first = self.starts[2] + columns.start as isize;
                    let run =
                        |at: isize, len| on_block((first + at) as usize, [len, columns.len()]);
                    self.grid.runs(tiles, run);
                }
            }
        });
        is_finite.into_inner()
    }

    /// Fills the rows of `weights` for `channels`, in panels.
    ///
    /// # Safety
    /// `w` covers the weight, and nothing else touches those rows.
    unsafe fn transform_weights(
        &self,
        w: *const f32,
        weights: Matrices,
        channels: Range<usize>,
        columns: Range<usize>,
    ) {
        let ([planes, rows, taps], panel) = (self.grid.taps, self.tiler.panel);
        let (area, [across, plane_stride]) = (rows * taps, self.weight_strides);
        let mut scratch = Scratch::new(CHUNK * area * panel * size_of::<f32>());
        let (turned, copy) = (scratch.start().cast::<f32>(), copier(size_of::<f32>()));
        let (last, step) =
            if self.is_mirrored { (area - 1, -(panel as isize)) } else { (0, panel as isize) };
        for (column, plane) in (0..columns.len())
            .step_by(panel)
            .flat_map(|at| (0..planes).map(move |plane| (at, plane)))
        {
            let width = panel.min(columns.len() - column);
            let own_plane = if self.is_mirrored { planes - 1 - plane } else { plane };
            let offset =
                (columns.start + column) as isize * across + own_plane as isize * plane_stride;
            let w = w.wrapping_offset(self.starts[1] + offset);
            for first in channels.clone().step_by(CHUNK) {
                let end = channels.end.min(first + CHUNK);
                // SAFETY: the caller's contract, and the scratch holds the taps of a chunk.
                unsafe {
                    for (at, offset, stride, height) in
                        self.weight_rows.lines(first * area..end * area)
                    {
                        let (to, from) = (turned.add(at * panel).cast(), w.offset(offset).cast());
                        let (to_strides, from_strides) = ([panel as isize, 1], [stride, across]);
                        copy(&CopyArgs { to, to_strides, from, from_strides, height, width });
                    }
                    for channel in first..end {
                        let start = turned.add(((channel - first) * area + last) * panel);
                        let from = Cells::all(start, [taps as isize * step, step]);
                        let row = plane * self.read + channel;
                        let to =
                            weights.cells(self.tiler.packed_at(self.depth(), row, column, width));
                        (self.transforms.factor)(&TransformArgs::new(from, to, width));
                    }
                }
            }
        }
    }

    /// # Safety
    /// That of [`Self::run`], for these tiles and columns, whose `weights` have been transformed.
    unsafe fn run_block(
        &self,
        Pointers { a, c, finish, .. }: Pointers<f32>,
        weights: Matrices,
        tiles: Range<usize>,
        columns: Range<usize>,
    ) -> bool {
        let ([input_rows, sum_rows, depths], points) = (&self.tables, self.grid.points());
        let pitches =
            [input_rows[1] as usize, self.group].map(|row| Matrices::pitch(self.block * row));
        let mut scratch = Scratch::new(points * (pitches[0] + pitches[1]) * size_of::<f32>());
        let inputs = Matrices { start: scratch.start().cast(), pitch: pitches[0] };
        let sums = Matrices { start: inputs.at(points), pitch: pitches[1] };
        let x = a.wrapping_offset(self.starts[0]);
        let y = c.wrapping_offset(self.starts[2]).wrapping_add(columns.start);
        let finish = finish.starting_at(columns.start);
        let mut is_finite = true;
        // SAFETY: the caller's contract, and the scratch holds a row for each tile at each point.
        unsafe {
            for (tile, &row) in tiles.clone().zip(input_rows) {
                let place = self.grid.place(tile);
                for plane in 0..self.grid.taps[0] {
                    let to = inputs.cells(row as usize + plane * self.read);
                    (self.transforms.input)(&TransformArgs::new(
                        place.input(x, plane),
                        to,
                        self.read,
                    ));
                }
            }
            for point in 0..points {
                let width = columns.len().next_multiple_of(self.tiler.lanes);
                let (a, c) = (
                    (inputs.at(point).cast_const(), &input_rows[..]),
                    (sums.at(point), &sum_rows[..]),
                );
                let product =
                    Tile { a_in_runs: true, ..Tile::new(a, depths, weights.at(point), c, width) };
                self.tiler.sweep(product, tiles.len(), None);
            }
            for (tile, &row) in tiles.zip(sum_rows) {
                let (from, to) = (sums.cells(row as usize), self.grid.place(tile).output(y));
                let args = TransformArgs::new(from, to, columns.len());
                (self.transforms.output)(&TransformArgs {
                    finish: finish.if_any().map(std::ptr::from_ref),
                    is_finite: &mut is_finite,
                    ..args
                });
            }
        }
        is_finite
    }
}
