//! Products of one column that lie side by side, as in a depthwise convolution.
//!
//! A vector's lanes then go across the products, where the ordinary kernel would use just one.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use burnish_ir::{Arg, Result};

use super::{Geometry, Offsets, OnBlock, Pointers};
use crate::copy::{CopyArgs, copier};
use crate::memory;
use crate::simd::{self, Entry, Isa, Real, Routine, lanes};
use crate::threads::{self, Shared};

/// The rows and the most depth of a tile.
const ROWS: usize = 8;
const DEPTH: usize = 64;
/// How many rows have their offsets worked out together.
const ROW_GROUP: usize = 64;

/// `c[i][n] = sum(a[i][a_depth[k] + n] * b[b_depth[k] + n] for k < depth)` for each `n < channels`.
///
/// All those elements are valid, and nothing else touches those of the first `rows` of `c`.
struct Tile<T> {
    a: [*const T; ROWS],
    b: *const T,
    c: [*mut T; ROWS],
    rows: usize,
    channels: usize,
    depth: usize,
    a_depth: [isize; DEPTH],
    b_depth: [isize; DEPTH],
    accumulate: bool,
    /// Null, or a number to add for each channel.
    bias: *const T,
    relu: bool,
}

pub struct Channels<T>(Entry<Tile<T>>);

impl<T: Real> Channels<T> {
    pub fn new(g: &Geometry) -> Option<Self> {
        let [a, b, c] = g.batches.each_ref().map(Offsets::stride);
        let suits = g.columns == 1 && g.batches[2].len() > 1 && (a, c) == (Some(1), Some(1));
        (suits && b.is_some()).then(|| Channels(simd::select::<ChannelLoop<T>>()))
    }

    /// The depth is cut into `slices`, whose results are added up in order. There is only one
    /// with `on_block`.
    ///
    /// # Safety
    /// The pointers cover the geometry, any bias has a number for each product, and nothing else
    /// touches `c`.
    pub unsafe fn run(
        &self,
        g: &Geometry,
        pointers: Pointers<T>,
        slices: usize,
        relu: bool,
        on_block: Option<OnBlock>,
    ) -> Result<()> {
        let (channels, rows, depth) = (g.batches[2].len(), g.c_rows.len(), g.a_depth.len());
        let Pointers { a, b, c, bias } = pointers;
        let (a, mut b, c) = (
            a.wrapping_offset(g.starts[0]),
            b.wrapping_offset(g.starts[1]),
            c.wrapping_offset(g.starts[2]),
        );
        let across = g.batches[1].stride().expect("checked in `new`");
        let slices = if relu || !bias.is_null() { 1 } else { slices };
        let pitch = channels.next_multiple_of(64 / size_of::<T>());
        let (packed_len, each) = (if across == 1 { 0 } else { depth * pitch }, rows * channels);
        let buffer = memory::allocate((packed_len + (slices - 1) * each) * size_of::<T>())?;
        let packed = memory::address::<T>(&Arg { buffer: &buffer, offset: 0 }, 0);

        let dense = [Offsets::line(depth, pitch as isize), Offsets::line(rows, channels as isize)];
        if across != 1 {
            for (at, offset, stride, height) in g.b_depth.lines(0..depth) {
                let (to, from) =
                    (packed.wrapping_add(at * pitch).cast(), b.wrapping_offset(offset).cast());
                let (to_strides, from_strides) = ([pitch as isize, 1], [stride, across]);
                let copy = CopyArgs { to, to_strides, from, from_strides, height, width: channels };
                // SAFETY: the caller vouches for `b`, and the buffer has room for all of it.
                unsafe { copier(size_of::<T>())(&copy) };
            }
            b = packed;
        }
        let b_depth = if across == 1 { &g.b_depth } else { &dense[0] };

        // The first slice goes into `c`, and each other one into a dense matrix.
        let shared = Shared::new((Pointers { a, b, c, bias }, packed.wrapping_add(packed_len)));
        let partial = |slice: usize| shared.get().1.wrapping_add((slice - 1) * each);
        let parts = threads::task_count(rows / ROW_GROUP, each.saturating_mul(depth) / slices / 2);
        threads::for_each(slices * parts, &|task| {
            let (slice, pointers) = (task / parts, shared.get().0);
            let (c, c_rows) =
                if slice == 0 { (pointers.c, &g.c_rows) } else { (partial(slice), &dense[1]) };
            let block =
                [threads::share(rows, parts, task % parts), threads::share(depth, slices, slice)];
            // SAFETY: the caller's contract, and each task has its own rows of its slice's result.
            unsafe {
                self.run_block(
                    g,
                    Pointers { c, ..pointers },
                    [b_depth, c_rows],
                    block,
                    relu,
                    on_block,
                )
            }
        });
        for (slice, row) in (1..slices).flat_map(|slice| (0..rows).map(move |row| (slice, row))) {
            // SAFETY: these are rows of `c`, and of a matrix that a task has filled.
            unsafe {
                let sums = std::slice::from_raw_parts_mut(c.offset(g.c_rows.at(row)), channels);
                let terms =
                    std::slice::from_raw_parts(partial(slice).add(row * channels), channels);
                sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += term);
            }
        }
        Ok(())
    }

    /// # Safety
    /// The pointers cover these rows and depths, and no other task writes the rows.
    unsafe fn run_block(
        &self,
        g: &Geometry,
        Pointers { a, b, c, bias }: Pointers<T>,
        [b_depth, c_rows]: [&Offsets; 2],
        [rows, depth]: [Range<usize>; 2],
        relu: bool,
        on_block: Option<OnBlock>,
    ) {
        let [mut a_table, mut c_table] = [[MaybeUninit::uninit(); ROW_GROUP]; 2];
        let mut depths = [MaybeUninit::uninit(); DEPTH];
        for first in depth.clone().step_by(DEPTH) {
            let is_last = first + DEPTH >= depth.end;
            let mut tile = Tile {
                a: [a; ROWS],
                b,
                c: [c; ROWS],
                rows: 0,
                channels: g.batches[2].len(),
                depth: DEPTH.min(depth.end - first),
                a_depth: [0; DEPTH],
                b_depth: [0; DEPTH],
                accumulate: first != depth.start,
                bias: if is_last { bias } else { std::ptr::null() },
                relu: relu && is_last,
            };
            tile.a_depth[..tile.depth]
                .copy_from_slice(g.a_depth.fill(first, &mut depths[..tile.depth]));
            tile.b_depth[..tile.depth]
                .copy_from_slice(b_depth.fill(first, &mut depths[..tile.depth]));
            for group in rows.clone().step_by(ROW_GROUP) {
                let count = ROW_GROUP.min(rows.end - group);
                let a_table = g.a_rows.fill(group, &mut a_table[..count]);
                let c_table = c_rows.fill(group, &mut c_table[..count]);
                for row in (0..count).step_by(ROWS) {
                    let rows: [usize; ROWS] = std::array::from_fn(|at| (row + at).min(count - 1));
                    tile.a = rows.map(|row| a.wrapping_offset(a_table[row]));
                    tile.c = rows.map(|row| c.wrapping_offset(c_table[row]));
                    tile.rows = ROWS.min(count - row);
                    // SAFETY: the caller's contract. A row past the last reads the last again.
                    unsafe { self.0(&tile) };
                }
                if let Some(on_block) = on_block.filter(|_| is_last) {
                    on_block((g.starts[2] + c_table[0]) as usize, [count, tile.channels]);
                }
            }
        }
    }
}

struct ChannelLoop<T>(PhantomData<T>);

impl<T: Real> ChannelLoop<T> {
    /// Up to a vector of channels from `at` on, of which `left` remain.
    ///
    /// # Safety
    /// The contract of [`Tile`], which has `at + left` channels.
    #[inline(always)]
    unsafe fn vector<S: Isa>(simd: S, tile: &Tile<T>, at: usize, left: usize) {
        let zero = T::splat(simd, 0.0.into());
        let mut sums = [zero; ROWS];
        // SAFETY: the contract of `Tile`.
        unsafe {
            for (&a_offset, &b_offset) in tile.a_depth[..tile.depth].iter().zip(&tile.b_depth) {
                let b = T::load(simd, tile.b.wrapping_offset(b_offset).add(at), left);
                for (sum, a) in sums.iter_mut().zip(tile.a) {
                    let a = T::load(simd, a.wrapping_offset(a_offset).add(at), left);
                    *sum = T::mul_add(simd, [a, b, *sum]);
                }
            }
            for (row, mut sum) in sums.into_iter().enumerate() {
                if row == tile.rows {
                    break;
                }
                if tile.accumulate {
                    sum = T::add(simd, sum, T::load(simd, tile.c[row].add(at), left));
                }
                if !tile.bias.is_null() {
                    sum = T::add(simd, sum, T::load(simd, tile.bias.add(at), left));
                }
                if tile.relu {
                    sum = T::if_less(simd, [sum, zero, zero, sum]);
                }
                T::store(simd, tile.c[row].add(at), left, sum);
            }
        }
    }
}

impl<T: Real> Routine for ChannelLoop<T> {
    type Args = Tile<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, tile: &Tile<T>) {
        let lanes = lanes::<T, S>();
        let whole = tile.channels / lanes * lanes;
        // SAFETY: the contract of `Tile`.
        unsafe {
            for at in (0..whole).step_by(lanes) {
                Self::vector(simd, tile, at, lanes);
            }
            if whole < tile.channels {
                Self::vector(simd, tile, whole, tile.channels - whole);
            }
        }
    }
}
