//! The innermost kernel of every product: a few rows by a few vectors, held in registers.

use std::marker::PhantomData;
use std::slice::from_raw_parts;

use crate::finish::Finish;
use crate::simd::{self, Entry, Isa, Real, Routine, lanes, unroll};

pub const MAX_ROWS: usize = 8;
pub const MAX_VECTORS: usize = 4;

/// `c[c_rows[i] + j] = sum(a[a_rows[i] + a_depth[k]] * b[k * b_stride + j] for k < depth)`.
///
/// All those elements are valid, `b` for whole vectors and `c` and `finish` for `columns`, and
/// nothing else touches those of `c`.
#[derive(Clone, Copy)]
pub struct Tile<T> {
    pub a: *const T,
    pub a_rows: *const isize,
    pub a_depth: *const isize,
    pub depth: usize,
    /// Whether `a_depth` counts up by one, so that the table need not be read.
    pub a_in_runs: bool,
    pub b: *const T,
    pub b_stride: isize,
    pub c: *mut T,
    pub c_rows: *const isize,
    pub columns: usize,
    /// Adds to `c` in place of overwriting it.
    pub accumulate: bool,
    /// What follows the sums, and which of its columns the tile starts at.
    pub finish: Option<(*const Finish<T>, usize)>,
}

impl<T> Tile<T> {
    /// One that overwrites `c`. `a` and `c` each come with the offsets of their rows.
    pub fn new(
        (a, a_rows): (*const T, &[isize]),
        a_depth: &[isize],
        b: *const T,
        (c, c_rows): (*mut T, &[isize]),
        columns: usize,
    ) -> Self {
        Tile {
            a,
            a_rows: a_rows.as_ptr(),
            a_depth: a_depth.as_ptr(),
            depth: a_depth.len(),
            a_in_runs: false,
            b,
            b_stride: 0,
            c,
            c_rows: c_rows.as_ptr(),
            columns,
            accumulate: false,
            finish: None,
        }
    }
}

macro_rules! table {
    (simd::$select:ident, $pairs:literal) => { table!($select, $pairs: 1 2 3 4) };
    ($select:ident, $pairs:literal: $($vectors:literal)+) => {
        [$(table!($select, $pairs, $vectors: 1 2 3 4 5 6 7 8)),+]
    };
    ($select:ident, $pairs:literal, $vectors:literal: $($rows:literal)+) => {
        [$(simd::$select::<TileLoop<T, $rows, $vectors, $pairs>>()),+]
    };
}

/// The shape of a product's tiles, and the loop over them.
pub struct Tiler<T> {
    kernels: Kernels<T>,
    pub lanes: usize,
    /// A tile's rows, and its columns, which are a panel's.
    pub height: usize,
    pub panel: usize,
}

impl<T: Real> Tiler<T> {
    pub fn new(columns: usize) -> Self {
        let (vector_bytes, registers) = simd::registers();
        let lanes = vector_bytes / size_of::<T>();
        let vectors = columns.div_ceil(lanes);
        let vectors = vectors.div_ceil(vectors.div_ceil(registers / 8));
        let height = rows_that_fit(vectors, registers);
        let kernels = table!(simd::select, false);
        Tiler { kernels, lanes, height, panel: vectors * lanes }
    }

    /// One whose factors' elements are pairs of bfloat16 values, for a processor that has those.
    pub fn of_pairs(columns: usize) -> Self {
        Tiler { kernels: table!(simd::select_bf16, true), ..Tiler::new(columns) }
    }

    /// The offset of `row` in the panel of `width` that starts at `column` of a packed matrix. Such a
    /// matrix is its panels in order, and each of their rows has whole vectors.
    pub fn packed_at(&self, depth: usize, row: usize, column: usize, width: usize) -> usize {
        column * depth + row * width.next_multiple_of(self.lanes)
    }

    /// Works out `whole`, which has any number of `rows` and columns. Its `b` has rows that are
    /// `b_stride` apart, or else is packed.
    ///
    /// # Safety
    /// The contract of [`Tile`].
    pub unsafe fn sweep(&self, whole: Tile<T>, rows: usize, b_stride: Option<isize>) {
        let (mut tile, mut row) = (whole, 0);
        while row < rows {
            // Two middling tiles at the end are faster than a full one and a sliver.
            let left = rows - row;
            let height = match left < 2 * self.height && left > self.height {
                true => left / 2,
                false => left.min(self.height),
            };
            (tile.a_rows, tile.c_rows) =
                (whole.a_rows.wrapping_add(row), whole.c_rows.wrapping_add(row));
            let mut column = 0;
            while column < whole.columns {
                tile.columns = self.panel.min(whole.columns - column);
                let last_vector = (tile.columns - 1) >> self.lanes.trailing_zeros();
                let skipped = if b_stride.is_some() { column } else { column * whole.depth };
                (tile.b, tile.c) = (whole.b.wrapping_add(skipped), whole.c.wrapping_add(column));
                tile.b_stride = b_stride.unwrap_or(((last_vector + 1) * self.lanes) as isize);
                tile.finish = whole.finish.map(|(finish, first)| (finish, first + column));
                // SAFETY: the caller's contract, and the tile lies in the whole.
                unsafe { self.kernels[last_vector][height - 1](&tile) };
                column += self.panel;
            }
            row += height;
        }
    }
}

/// The kernels, by vectors and then by rows, each less one.
type Kernels<T> = [[Entry<Tile<T>>; MAX_ROWS]; MAX_VECTORS];

/// How many rows of `vectors` sums fit in the registers, beside a row of `b` and an element of `a`.
const fn rows_that_fit(vectors: usize, registers: usize) -> usize {
    let rows = (registers - 1) / vectors - 1;
    if rows < MAX_ROWS { rows } else { MAX_ROWS }
}

/// How far ahead of its use a row of `b` is fetched from the L2 cache, in bytes.
const PREFETCH_DISTANCE: usize = 2048;
/// Steps to a turn of the loop that reads no table.
const UNROLL: usize = 4;

struct TileLoop<T, const ROWS: usize, const VECTORS: usize, const PAIRS: bool>(PhantomData<T>);

impl<T: Real, const ROWS: usize, const VECTORS: usize, const PAIRS: bool> Routine
    for TileLoop<T, ROWS, VECTORS, PAIRS>
{
    type Args = Tile<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, tile: &Tile<T>) {
        // A copy, so that the stores to `c` do not make the compiler read the fields again.
        let tile = &{ *tile };
        if const { VECTORS > S::REGISTERS / 8 || ROWS > rows_that_fit(VECTORS, S::REGISTERS) } {
            unreachable!("this tile does not fit in the registers");
        } else if const { PAIRS && size_of::<T>() != 4 } {
            unreachable!("a pair is one word");
        } else {
            let zero = T::splat(simd, 0.0.into());
            let mut sums = [[zero; VECTORS]; ROWS];
            // SAFETY: the contract of `Tile`.
            unsafe {
                let mut a = [tile.a; ROWS];
                unroll!(i < ROWS => a[i] = tile.a.wrapping_offset(*tile.a_rows.add(i)));
                unroll!(i < ROWS => {
                    let c = tile.c.wrapping_offset(*tile.c_rows.add(i)).cast::<u8>();
                    let bytes = size_of::<[T::Vector<S>; VECTORS]>();
                    (0..bytes).step_by(64).for_each(|at| simd::prefetch(c.wrapping_add(at)));
                });
                let (mut b, mut offsets) = (tile.b, from_raw_parts(tile.a_depth, tile.depth));
                // The loop is short of instruction slots, and here every address is a constant away.
                let width = VECTORS * lanes::<T, S>();
                if tile.a_in_runs && tile.b_stride == width as isize {
                    let mut offset = offsets[0];
                    for _ in 0..tile.depth / UNROLL {
                        unroll!(k < UNROLL => {
                            Self::step(simd, &mut sums, &a, offset + k as isize, b.add(k * width));
                        });
                        (offset, b) = (offset + UNROLL as isize, b.add(UNROLL * width));
                    }
                    offsets = &offsets[tile.depth / UNROLL * UNROLL..];
                }
                let (pairs, rest) = offsets.as_chunks();
                for &[first, second] in pairs {
                    Self::step(simd, &mut sums, &a, first, b);
                    Self::step(simd, &mut sums, &a, second, b.offset(tile.b_stride));
                    b = b.wrapping_offset(2 * tile.b_stride);
                }
                if let &[offset] = rest {
                    Self::step(simd, &mut sums, &a, offset, b);
                }

                let mut c = [tile.c; ROWS];
                unroll!(i < ROWS => c[i] = tile.c.wrapping_offset(*tile.c_rows.add(i)));
                unroll!(j < VECTORS => {
                    let mut column = [zero; ROWS];
                    unroll!(i < ROWS => column[i] = sums[i][j]);
                    Self::store(simd, tile, &c, j, column);
                });
            }
        }
    }
}

/// The parts of the kernel, under its contract.
impl<T: Real, const ROWS: usize, const VECTORS: usize, const PAIRS: bool>
    TileLoop<T, ROWS, VECTORS, PAIRS>
{
    /// Adds the outer product of a column of `a`, at `offset` from its rows, and the row `b`.
    #[inline(always)]
    unsafe fn step<S: Isa>(
        simd: S,
        sums: &mut [[T::Vector<S>; VECTORS]; ROWS],
        a: &[*const T; ROWS],
        offset: isize,
        b: *const T,
    ) {
        // SAFETY: the contract of `Tile`.
        unsafe {
            let row = b.cast::<[T::Vector<S>; VECTORS]>();
            // Narrower tiles are short of load slots, and their panels come from the L1 cache.
            if const { size_of::<[T::Vector<S>; VECTORS]>() > 128 } {
                let ahead = b.cast::<u8>().wrapping_add(PREFETCH_DISTANCE);
                unroll!(j < VECTORS => simd::prefetch(ahead.wrapping_add(64 * j)));
            }
            let row = row.read_unaligned();
            unroll!(i < ROWS => {
                let a = T::splat(simd, *a[i].wrapping_offset(offset));
                unroll!(j < VECTORS => sums[i][j] = match PAIRS {
                    true => simd::dot_bf16([a, row[j], sums[i][j]]),
                    false => T::mul_add(simd, [a, row[j], sums[i][j]]),
                });
            });
        }
    }

    /// Finishes the sums of vector `j` of each row, and writes them to the rows `c`.
    #[inline(always)]
    unsafe fn store<S: Isa>(
        simd: S,
        tile: &Tile<T>,
        c: &[*mut T; ROWS],
        j: usize,
        mut sums: [T::Vector<S>; ROWS],
    ) {
        // Only the last vector can be partial.
        let column = j * lanes::<T, S>();
        let count = if j + 1 == VECTORS { tile.columns - column } else { lanes::<T, S>() };
        // SAFETY: the rows have the tile's columns.
        unsafe {
            if tile.accumulate {
                unroll!(i < ROWS => {
                    sums[i] = T::add(simd, sums[i], T::load(simd, c[i].add(column), count));
                });
            }
            if let Some((finish, first)) = tile.finish {
                (*finish).apply(simd, &mut sums, first + column, count);
            }
            unroll!(i < ROWS => T::store(simd, c[i].add(column), count, sums[i]));
        }
    }
}
