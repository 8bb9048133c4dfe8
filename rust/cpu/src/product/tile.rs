//! The innermost kernel of every product: a few rows by a few vectors, held in registers.

use std::marker::PhantomData;

use crate::simd::{self, Entry, Isa, Real, Routine, lanes};

pub const MAX_ROWS: usize = 8;
pub const MAX_VECTORS: usize = 4;

/// `c[c_rows[i] + j] = sum(a[a_rows[i] + a_depth[k]] * b[k * b_stride + j] for k < depth)`.
///
/// All those elements are valid, `b` for whole vectors and `c` and `bias` for `columns`, and
/// nothing else touches those of `c`.
pub struct Tile<T> {
    pub a: *const T,
    pub a_rows: *const isize,
    pub a_depth: *const isize,
    pub depth: usize,
    pub b: *const T,
    pub b_stride: isize,
    pub c: *mut T,
    pub c_rows: *const isize,
    pub columns: usize,
    /// Adds to `c` in place of overwriting it.
    pub accumulate: bool,
    /// Null, or a row to add.
    pub bias: *const T,
    pub relu: bool,
}

/// The kernels, by vectors and then by rows, each less one.
pub type Kernels<T> = [[Entry<Tile<T>>; MAX_ROWS]; MAX_VECTORS];

pub fn kernels<T: Real>() -> Kernels<T> {
    macro_rules! table {
        ($($vectors:literal)+) => { [$(table!(@$vectors: 1 2 3 4 5 6 7 8)),+] };
        (@$vectors:literal: $($rows:literal)+) => {
            [$(simd::select::<Kernel<T, $rows, $vectors>>()),+]
        };
    }
    table!(1 2 3 4)
}

/// How many rows of `vectors` sums fit in the registers, beside a row of `b` and an element of `a`.
pub const fn rows_that_fit(vectors: usize, registers: usize) -> usize {
    let rows = (registers - 1) / vectors - 1;
    if rows < MAX_ROWS { rows } else { MAX_ROWS }
}

struct Kernel<T, const ROWS: usize, const VECTORS: usize>(PhantomData<T>);

impl<T: Real, const ROWS: usize, const VECTORS: usize> Routine for Kernel<T, ROWS, VECTORS> {
    type Args = Tile<T>;

    #[inline(always)]
    #[allow(clippy::needless_range_loop)] // Constant ranges are what the compiler unrolls.
    unsafe fn run<S: Isa>(simd: S, tile: &Tile<T>) {
        if const { VECTORS > S::REGISTERS / 8 || ROWS > rows_that_fit(VECTORS, S::REGISTERS) } {
            unreachable!("this tile does not fit in the registers");
        } else {
            let lanes = lanes::<T, S>();
            let zero = T::splat(simd, 0.0.into());
            let mut sums = [[zero; VECTORS]; ROWS];
            // SAFETY: the contract of `Tile`.
            unsafe {
                let (mut a, mut c) = ([tile.a; ROWS], [tile.c; ROWS]);
                for i in 0..ROWS {
                    a[i] = tile.a.wrapping_offset(*tile.a_rows.add(i));
                }
                let mut b = tile.b;
                macro_rules! step {
                    ($offset:expr) => {{
                        let mut row = [zero; VECTORS];
                        for j in 0..VECTORS {
                            row[j] = T::load(simd, b.add(j * lanes), lanes);
                        }
                        for i in 0..ROWS {
                            let a = T::splat(simd, *a[i].wrapping_offset($offset));
                            for j in 0..VECTORS {
                                sums[i][j] = T::mul_add(simd, [a, row[j], sums[i][j]]);
                            }
                        }
                        b = b.wrapping_offset(tile.b_stride);
                    }};
                }
                let (pairs, rest) =
                    std::slice::from_raw_parts(tile.a_depth, tile.depth).as_chunks();
                for &[first, second] in pairs {
                    step!(first);
                    step!(second);
                }
                for &offset in rest {
                    step!(offset);
                }

                for i in 0..ROWS {
                    c[i] = tile.c.offset(*tile.c_rows.add(i));
                }
                let last = tile.columns - (VECTORS - 1) * lanes;
                macro_rules! each {
                    (|$i:ident, $at:ident, $count:ident, $sum:ident| $body:expr) => {
                        for $i in 0..ROWS {
                            for j in 0..VECTORS {
                                let ($at, $count) =
                                    (j * lanes, if j + 1 == VECTORS { last } else { lanes });
                                let $sum = &mut sums[$i][j];
                                $body;
                            }
                        }
                    };
                }
                if tile.accumulate {
                    each!(|i, at, n, sum| *sum = T::add(simd, *sum, T::load(simd, c[i].add(at), n)));
                }
                if !tile.bias.is_null() {
                    each!(|_i, at, n, sum| *sum =
                        T::add(simd, *sum, T::load(simd, tile.bias.add(at), n)));
                }
                if tile.relu {
                    each!(|_i, _at, _n, sum| *sum = T::if_less(simd, [*sum, zero, zero, *sum]));
                }
                each!(|i, at, n, sum| T::store(simd, c[i].add(at), n, *sum));
            }
        }
    }
}
