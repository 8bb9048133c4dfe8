//! The kernel: a few rounded rows by a panel of the weight, with the integer sums in registers.

use bytemuck::cast;
use pulp::Simd;

use super::super::integer::bytes::{self, Bytes, Choice, Words};
use crate::finish::Finish;
use crate::simd::{self, Entry, Isa, Real, unroll};
use crate::widening::Widening;

const MAX_ROWS: usize = 6;
const MAX_VECTORS: usize = 4;
/// The bytes of a row that are interleaved at once. Each tap's channels are padded to a multiple.
pub const RUN: usize = 16;

/// Row `i` has a rounded span at `x + x_rows[i] + offset` for each `(offset, words)` of `spans`,
/// whose scale and offset lie `tail` words on. The `panel` has a step for each of those words.
/// Nothing else touches the `columns` results at `y + y_rows[i]`, which `finish` covers.
#[derive(Clone, Copy)]
pub struct Tile {
    pub x: *const i32,
    pub x_rows: *const isize,
    pub spans: *const [(isize, usize)],
    pub tail: usize,
    pub panel: *const u8,
    pub y: *mut f32,
    pub y_rows: *const isize,
    pub columns: usize,
    pub finish: Finish<f32>,
    /// What to prefetch, and how many bytes of it for each vector of the panel.
    pub ahead: (*const u8, usize),
}

/// As many rows as there are lanes, `pitch` apart, each of `runs`. They become the vector at `to` of
/// as many steps as they have words.
pub struct Rows {
    pub from: *const u8,
    pub pitch: usize,
    pub runs: usize,
    pub to: *mut u8,
}

#[derive(Clone, Copy)]
pub struct Kernel {
    /// By the number of rows, less one.
    pub multiply: [Entry<Tile>; MAX_ROWS],
    pub interleave: Entry<Rows>,
    pub height: usize,
    pub lanes: usize,
    /// The columns of a panel.
    pub width: usize,
    /// What a weight's byte is when the weight is zero.
    pub zero: i32,
}

const fn vectors<B: Bytes>() -> usize {
    B::Isa::REGISTERS / 8
}

/// One instruction for four products leaves more registers for the sums.
const fn height<B: Bytes>() -> usize {
    if B::IS_UNSIGNED { 4 + B::Isa::REGISTERS / 16 } else { 4 }
}

impl Choice for Kernel {
    fn of<B: Bytes>() -> Kernel {
        macro_rules! table {
            ($($rows:literal)+) => { [$(B::enter::<Multiply<$rows>>),+] };
        }
        Kernel {
            multiply: table!(1 2 3 4 5 6),
            interleave: B::enter::<Interleave>,
            height: height::<B>(),
            lanes: B::LANES,
            width: vectors::<B>() * B::LANES,
            zero: if B::IS_UNSIGNED { 128 } else { 0 },
        }
    }
}

struct Interleave;

impl bytes::Kernel for Interleave {
    type Args = Rows;

    #[inline(always)]
    unsafe fn run<B: Bytes>(&Rows { from, pitch, runs, to }: &Rows) {
        // SAFETY: the contract of `Rows`, and the caller has the instructions.
        unsafe {
            let simd = B::Isa::assume();
            let signs = simd.splat_u32s(if B::IS_UNSIGNED { 0x8080_8080 } else { 0 });
            for run in 0..runs {
                let words = B::transposed(from.add(run * RUN), pitch);
                for (step, words) in (4 * run..).zip(words) {
                    let to = to.cast::<Words<B>>().add(step * vectors::<B>());
                    to.write_unaligned(simd.xor_u32s(words, signs));
                }
            }
        }
    }
}

struct Multiply<const ROWS: usize>;

impl<const ROWS: usize> bytes::Kernel for Multiply<ROWS> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<B: Bytes>(tile: &Tile) {
        if const { ROWS > height::<B>() } {
            unreachable!("this tile does not fit in the registers");
        }
        let Tile { x, x_rows, spans, tail, panel, y, y_rows, columns, finish, ahead } = *tile;
        let (mut panel, (mut ahead, pace)) = (panel.cast::<Words<B>>(), ahead);
        // SAFETY: the contract of `Tile`, and the caller has the instructions.
        unsafe {
            let simd = B::Isa::assume();
            let x: [_; ROWS] = std::array::from_fn(|i| x.offset(*x_rows.add(i)));
            let y: [_; ROWS] = std::array::from_fn(|i| y.offset(*y_rows.add(i)));
            let mut sums = [[simd.splat_f32s(0.0); ROWS]; MAX_VECTORS];
            for row in y {
                for at in (0..vectors::<B>() * B::LANES).step_by(16) {
                    simd::prefetch(row.wrapping_add(at).cast());
                }
            }
            for &(offset, words) in &*spans {
                let mut dots = [[simd.splat_u32s(0); ROWS]; MAX_VECTORS];
                unroll!(i < ROWS => {
                    let start = simd.splat_u32s(*x[i].offset(offset).add(tail + 1) as u32);
                    unroll!(j < vectors::<B>(), at most 4 => dots[j][i] = start);
                });
                let (mut at, end) = (offset, offset + words as isize);
                loop {
                    unroll!(j < vectors::<B>(), at most 4 => {
                        let mut weights = [simd.splat_u32s(0); 4];
                        unroll!(k < B::STEP, at most 4 => weights[k] = panel.add(k * vectors::<B>() + j).read_unaligned());
                        unroll!(i < ROWS => dots[j][i] = B::dot(dots[j][i], &weights[..B::STEP], 8, x[i].offset(at)));
                        if (j * B::STEP * B::LANES).is_multiple_of(16) {
                            simd::prefetch(ahead);
                        }
                        ahead = ahead.wrapping_add(pace * B::STEP);
                    });
                    (at, panel) = (at + B::STEP as isize, panel.add(B::STEP * vectors::<B>()));
                    if at == end {
                        break;
                    }
                }
                unroll!(i < ROWS => {
                    let scale = simd.splat_f32s(cast(*x[i].offset(offset).add(tail)));
                    unroll!(j < vectors::<B>(), at most 4 => {
                        sums[j][i] = <f32 as Real>::mul_add(simd, [simd.to_floats(dots[j][i]), scale, sums[j][i]]);
                    });
                });
            }
            for (column, sums) in (0..columns).step_by(B::LANES).zip(&mut sums) {
                finish.apply(simd, sums, column, columns - column);
                unroll!(i < ROWS => f32::store(simd, y[i].add(column), columns - column, sums[i]));
            }
        }
    }
}
