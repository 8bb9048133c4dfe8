//! Winograd's transforms, on vectors of channels.
//!
//! A short correlation is the transpose of a product of polynomials. Such a product of degree 5
//! follows from its values at six points: 0, two opposite pairs, and infinity.

use std::marker::PhantomData;

use crate::finish::Finish;
use crate::simd::{self, Entry, Isa, Real, Routine, lanes};

pub const POINTS: usize = 6;
/// These two give a quarter of the error of the usual 1 and 2, and their powers are exact.
const P: f32 = 0.625;
const Q: f32 = 1.5;
const P2: f32 = P * P;
const Q2: f32 = Q * Q;
/// One over the value that each point's polynomial in [`Basis`] has at that point.
const SCALES: [f32; POINTS] = {
    let (near, far) = (0.5 / (P2 * (P2 - Q2)), 0.5 / (Q2 * (Q2 - P2)));
    [1.0 / (P2 * Q2), near, near, far, far, 1.0]
};

/// Rows and columns of cells in memory, each a run of channels.
#[derive(Clone, Copy)]
pub struct Cells {
    pub start: *mut f32,
    pub strides: [isize; 2],
    /// A bit for each row, and for each column, that exists. Other cells read as zero.
    pub present: [u8; 2],
}

impl Cells {
    pub fn all(start: *const f32, strides: [isize; 2]) -> Cells {
        Cells { start: start.cast_mut(), strides, present: [u8::MAX; 2] }
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> Option<*mut f32> {
        let offset = row as isize * self.strides[0] + column as isize * self.strides[1];
        let is_present = self.present[0] >> row & self.present[1] >> column & 1 == 1;
        is_present.then_some(self.start.wrapping_offset(offset))
    }
}

/// Each cell that is present has `channels` elements. Where cells stand for points, they have whole
/// vectors. Nothing else touches those of `to`, nor `is_finite`.
pub struct TransformArgs {
    pub from: Cells,
    pub to: Cells,
    pub channels: usize,
    /// The rest is for transforms that give results.
    pub finish: Option<*const Finish<f32>>,
    /// Cleared if a result is infinite or NaN.
    pub is_finite: *mut bool,
}

impl TransformArgs {
    pub fn new(from: Cells, to: Cells, channels: usize) -> TransformArgs {
        TransformArgs { from, to, channels, finish: None, is_finite: std::ptr::null_mut() }
    }
}

pub type Transform = Entry<TransformArgs>;

/// The three transforms of one direction. With `is_planar` they go along rows and columns, and
/// otherwise along one row.
pub struct Transforms {
    /// From a tile of the input to the points.
    pub input: Transform,
    /// From the other factor to the points.
    pub factor: Transform,
    /// From the sums at the points to the results.
    pub output: Transform,
}

impl Transforms {
    /// For a factor of `width` cells along an axis, which leaves `POINTS + 1 - width` results.
    pub fn new(width: usize, is_planar: bool) -> Transforms {
        fn select<L: Line>(is_planar: bool) -> Transform {
            match is_planar {
                true => simd::select::<TransformLoop<L, true>>(),
                false => simd::select::<TransformLoop<L, false>>(),
            }
        }
        let (factor, output) = match width {
            2 => (select::<Values<2>>(is_planar), select::<Moments<5>>(is_planar)),
            3 => (select::<Values<3>>(is_planar), select::<Moments<4>>(is_planar)),
            4 => (select::<Values<4>>(is_planar), select::<Moments<3>>(is_planar)),
            _ => (select::<Values<5>>(is_planar), select::<Moments<2>>(is_planar)),
        };
        Transforms { input: select::<Basis>(is_planar), factor, output }
    }
}

type Vector<S> = <f32 as Real>::Vector<S>;
type Vectors<S> = [Vector<S>; POINTS];

/// `a * factor + b`.
#[inline(always)]
fn scaled_sum<S: Isa>(simd: S, a: Vector<S>, factor: f32, b: Vector<S>) -> Vector<S> {
    <f32 as Real>::mul_add(simd, [a, simd.splat_f32s(factor), b])
}

/// A transform along one axis. Entries past `IN` and `OUT` mean nothing.
trait Line {
    const IN: usize;
    const OUT: usize;
    const GIVES_RESULTS: bool = false;
    fn apply<S: Isa>(simd: S, x: Vectors<S>) -> Vectors<S>;
}

/// The dot product with the coefficients of each point's polynomial of Lagrange.
struct Basis;

impl Line for Basis {
    const IN: usize = POINTS;
    const OUT: usize = POINTS;

    #[inline(always)]
    fn apply<S: Isa>(simd: S, x: Vectors<S>) -> Vectors<S> {
        let mut y = x;
        for (at, point, other) in [(1, P, Q2), (3, Q, P2)] {
            let even = scaled_sum(simd, x[2], -other, x[4]);
            let odd = scaled_sum(simd, x[1], -other, x[3]);
            let even = simd.mul_f32s(even, simd.splat_f32s(SCALES[at]));
            y[at] = scaled_sum(simd, odd, point * SCALES[at], even);
            y[at + 1] = scaled_sum(simd, odd, -point * SCALES[at], even);
        }
        let rest = scaled_sum(simd, x[2], -(P2 + Q2), x[4]);
        y[0] = scaled_sum(simd, rest, SCALES[0], x[0]);
        y[5] = scaled_sum(simd, x[1], P2 * Q2, scaled_sum(simd, x[3], -(P2 + Q2), x[5]));
        y
    }
}

/// The value at each point of the polynomial with these `N` coefficients.
struct Values<const N: usize>;

impl<const N: usize> Line for Values<N> {
    const IN: usize = N;
    const OUT: usize = POINTS;

    #[inline(always)]
    fn apply<S: Isa>(simd: S, x: Vectors<S>) -> Vectors<S> {
        let mut y = [x[0], x[0], x[0], x[0], x[0], x[N - 1]];
        for (at, point) in [(1, P), (3, Q)] {
            let square = point * point;
            let even = match N {
                2 => x[0],
                3 | 4 => scaled_sum(simd, x[2], square, x[0]),
                _ => scaled_sum(simd, scaled_sum(simd, x[4], square, x[2]), square, x[0]),
            };
            let odd = if N < 4 { x[1] } else { scaled_sum(simd, x[3], square, x[1]) };
            y[at] = scaled_sum(simd, odd, point, even);
            y[at + 1] = scaled_sum(simd, odd, -point, even);
        }
        y
    }
}

/// The transpose of [`Values`]: sums over the points, weighted by each of their first `N` powers.
struct Moments<const N: usize>;

impl<const N: usize> Line for Moments<N> {
    const IN: usize = POINTS;
    const OUT: usize = N;
    const GIVES_RESULTS: bool = true;

    #[inline(always)]
    fn apply<S: Isa>(simd: S, x: Vectors<S>) -> Vectors<S> {
        let near = [simd.add_f32s(x[1], x[2]), simd.sub_f32s(x[1], x[2])];
        let far = [simd.add_f32s(x[3], x[4]), simd.sub_f32s(x[3], x[4])];
        let mut y = [simd.add_f32s(simd.add_f32s(near[0], far[0]), x[0]); POINTS];
        for (power, p, q) in [(1, P, Q), (2, P2, Q2), (3, P2 * P, Q2 * Q), (4, P2 * P2, Q2 * Q2)] {
            let first = match power + 1 == N {
                true => scaled_sum(simd, near[power % 2], p, x[5]),
                false => simd.mul_f32s(near[power % 2], simd.splat_f32s(p)),
            };
            y[power] = scaled_sum(simd, far[power % 2], q, first);
        }
        y
    }
}

struct TransformLoop<L, const PLANAR: bool>(PhantomData<L>);

impl<L: Line, const PLANAR: bool> Routine for TransformLoop<L, PLANAR> {
    type Args = TransformArgs;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, args: &TransformArgs) {
        let (lanes, mut check) = (lanes::<f32, S>(), simd.splat_f32s(0.0));
        let whole = args.channels / lanes * lanes;
        // SAFETY: the contract of `TransformArgs`.
        unsafe {
            for at in (0..whole).step_by(lanes) {
                Self::vector(simd, args, at, lanes, &mut check);
            }
            if whole < args.channels {
                Self::vector(simd, args, whole, args.channels - whole, &mut check);
            }
            if L::GIVES_RESULTS && simd.reduce_sum_f32s(check) != 0.0 {
                *args.is_finite = false;
            }
        }
    }
}

impl<L: Line, const PLANAR: bool> TransformLoop<L, PLANAR> {
    /// `count` channels from `at` on. `check` gains zero times each result.
    ///
    /// # Safety
    /// The contract of [`TransformArgs`], whose cells have those channels.
    #[inline(always)]
    unsafe fn vector<S: Isa>(
        simd: S,
        &TransformArgs { from, to, finish, .. }: &TransformArgs,
        at: usize,
        count: usize,
        check: &mut Vector<S>,
    ) {
        let (zero, all) = (simd.splat_f32s(0.0), lanes::<f32, S>());
        let (read, written) = if L::GIVES_RESULTS { (all, count) } else { (count, all) };
        let [rows_in, rows_out] = if PLANAR { [L::IN, L::OUT] } else { [1, 1] };
        let mut grid = [[zero; POINTS]; POINTS];
        // SAFETY: the contract of `TransformArgs`.
        unsafe {
            for column in 0..L::IN {
                let mut line = [zero; POINTS];
                for (row, x) in line.iter_mut().enumerate().take(rows_in) {
                    if let Some(cell) = from.at(row, column) {
                        *x = f32::load(simd, cell.add(at), read);
                    }
                }
                let line = if PLANAR { L::apply(simd, line) } else { line };
                for (row, y) in grid.iter_mut().zip(line).take(rows_out) {
                    row[column] = y;
                }
            }
            for (row, line) in grid.into_iter().enumerate().take(rows_out) {
                let sums = L::apply(simd, line);
                let mut results = sums;
                if let Some(finish) = finish.filter(|_| L::GIVES_RESULTS) {
                    (*finish).apply(simd, &mut results, at, count);
                }
                for (column, y) in results.into_iter().enumerate().take(L::OUT) {
                    let Some(cell) = to.at(row, column) else { continue };
                    if L::GIVES_RESULTS {
                        *check = scaled_sum(simd, sums[column], 0.0, *check);
                    }
                    f32::store(simd, cell.add(at), written, y);
                }
            }
        }
    }
}
