//! From the blocks of each [`Scheme`] to float32, a vector at a time.

use std::marker::PhantomData;

use burnish_ir::Scheme;

use crate::simd::{self, Entry, Isa, Real, Routine, lanes};
use crate::widening::{by_lane, from_float16};

const RUN: usize = 32;

/// `blocks` holds `len` values, and `values` has room for them.
pub struct Row {
    pub blocks: *const u8,
    pub values: *mut f32,
    pub len: usize,
}

/// `rows` rows of blocks lie one after another, each of `depth` values, as has `x`. Each one's dot
/// product with `x` goes into `sums`, which nothing else touches.
#[derive(Clone, Copy)]
pub struct Rows {
    pub blocks: *const u8,
    pub rows: usize,
    pub depth: usize,
    pub x: *const f32,
    pub sums: *mut f32,
}

pub fn kernels(scheme: Scheme) -> (Entry<Row>, Entry<Rows>) {
    macro_rules! choose {
        ($($name:ident)+) => {
            match scheme {
                $(Scheme::$name => (simd::select::<Decode<$name>>(), simd::select::<Dot<$name>>()),)+
            }
        };
    }
    choose!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4K Q5K Q6K F16 BF16)
}

trait Format {
    /// The values and the bytes of a block. For halves, that is a run of them.
    const BLOCK: (usize, usize);

    /// The vector that begins at value `i` of one run of a block.
    fn vector<S: Isa>(block: Block<S>, run: usize, i: usize) -> S::f32s;
}

/// A whole block, which is readable. Each format reads only within it.
#[derive(Clone, Copy)]
struct Block<S> {
    simd: S,
    start: *const u8,
}

impl<S: Isa> Block<S> {
    #[inline(always)]
    fn read<T>(self, at: usize) -> T {
        // SAFETY: the contract of `Block`, and `T` is an integer.
        unsafe { self.start.add(at).cast::<T>().read_unaligned() }
    }

    #[inline(always)]
    fn half(self, at: usize) -> f32 {
        from_float16(self.read(at))
    }

    #[inline(always)]
    fn splat(self, n: usize) -> S::u32s {
        self.simd.splat_u32s(n as u32)
    }

    /// The `width` bits from bit `lowest` on, of each byte from `at` on.
    #[inline(always)]
    fn field(self, at: usize, lowest: usize, width: usize) -> S::u32s {
        // SAFETY: the contract of `Block`.
        let bytes = unsafe { self.simd.load_bytes(self.start.add(at)) };
        self.simd.and_u32s(
            self.simd.wrapping_dyn_shr_u32s(bytes, self.splat(lowest)),
            self.splat((1 << width) - 1),
        )
    }

    #[inline(always)]
    fn above_nibble(self, low: S::u32s, high: S::u32s) -> S::u32s {
        self.simd.or_u32s(low, self.simd.wrapping_dyn_shl_u32s(high, self.splat(4)))
    }

    /// From the sixteen bytes of nibbles at `at`.
    #[inline(always)]
    fn nibbles(self, at: usize, i: usize) -> S::u32s {
        self.field(at + i % 16, i / 16 * 4, 4)
    }

    /// The same, with the word of fifth bits that is before them.
    #[inline(always)]
    fn five_bits(self, at: usize, i: usize) -> S::u32s {
        let (simd, places) = (self.simd, by_lane(|lane| (i + lane) as u32));
        let fifth = simd.wrapping_dyn_shr_u32s(simd.splat_u32s(self.read(at - 4)), places);
        self.above_nibble(self.nibbles(at, i), simd.and_u32s(fifth, self.splat(1)))
    }

    /// `scale * (q - middle)`.
    #[inline(always)]
    fn centred(self, scale: f32, q: S::u32s, middle: f32) -> S::f32s {
        let simd = self.simd;
        simd.mul_f32s(
            simd.splat_f32s(scale),
            simd.sub_f32s(simd.to_floats(q), simd.splat_f32s(middle)),
        )
    }

    /// `scale * q + lowest`. The product is exact, so fusing it changes nothing.
    #[inline(always)]
    fn raised(self, scale: f32, q: S::u32s, lowest: f32) -> S::f32s {
        let simd = self.simd;
        <f32 as Real>::mul_add(
            simd,
            [simd.splat_f32s(scale), simd.to_floats(q), simd.splat_f32s(lowest)],
        )
    }

    /// `q` with the scale and the minimum of a run of `Q4K` or `Q5K`.
    #[inline(always)]
    fn scaled(self, run: usize, q: S::u32s) -> S::f32s {
        let six = |at: usize| self.read::<u8>(4 + at);
        // The last four runs have their low bits in the last bytes, and their top ones in the others.
        let (scale, minimum) = match run {
            ..4 => (six(run) & 63, six(run + 4) & 63),
            _ => {
                (six(run + 4) & 15 | six(run - 4) >> 6 << 4, six(run + 4) >> 4 | six(run) >> 6 << 4)
            }
        };
        self.raised(self.half(0) * f32::from(scale), q, -(self.half(2) * f32::from(minimum)))
    }
}

macro_rules! formats {
    ($($name:ident: |$block:ident, $run:pat_param, $i:ident| $values:expr,)+) => {$(
        struct $name;

        impl Format for $name {
            const BLOCK: (usize, usize) = match Scheme::$name.block() {
                (1, 1) => (RUN, 2 * RUN),
                block => block,
            };

            #[inline(always)]
            fn vector<S: Isa>($block: Block<S>, $run: usize, $i: usize) -> S::f32s {
                $values
            }
        }
    )+};
}

formats! {
    Q8_0: |b, _, i| b.centred(b.half(0), b.simd.xor_u32s(b.field(2 + i, 0, 8), b.splat(128)), 128.0),
    Q4_0: |b, _, i| b.centred(b.half(0), b.nibbles(2, i), 8.0),
    Q4_1: |b, _, i| b.raised(b.half(0), b.nibbles(4, i), b.half(2)),
    Q5_0: |b, _, i| b.centred(b.half(0), b.five_bits(6, i), 16.0),
    Q5_1: |b, _, i| b.raised(b.half(0), b.five_bits(8, i), b.half(2)),
    Q4K: |b, run, i| b.scaled(run, b.field(16 + run / 2 * RUN + i, run % 2 * 4, 4)),
    Q5K: |b, run, i| {
        let low = b.field(48 + run / 2 * RUN + i, run % 2 * 4, 4);
        b.scaled(run, b.above_nibble(low, b.field(16 + i, run, 1)))
    },
    Q6K: |b, run, i| {
        let (side, place) = (run / 4, run % 4);
        let low = b.field(64 * side + place % 2 * RUN + i, place / 2 * 4, 4);
        let high = b.field(128 + RUN * side + i, 2 * place, 2);
        let scale = b.half(208) * f32::from(b.read::<i8>(192 + 2 * run + i / 16));
        b.centred(scale, b.above_nibble(low, high), 32.0)
    },
    // SAFETY: the contract of `Block`.
    F16: |b, _, i| unsafe { b.simd.load_float16(b.start.add(2 * i)) },
    BF16: |b, _, i| {
        // SAFETY: the contract of `Block`.
        let bits = unsafe { b.simd.load_shorts(b.start.add(2 * i)) };
        bytemuck::cast(b.simd.wrapping_dyn_shl_u32s(bits, b.splat(16)))
    },
}

/// Calls `f` for each vector of a row of `len` values: with its number among any four in a row,
/// where it starts, its values, and how many are left in the row. Any beyond those are zero.
///
/// # Safety
/// `blocks` covers the bytes of `len` values in the format.
#[inline(always)]
unsafe fn each_vector<F: Format, S: Isa>(
    simd: S,
    blocks: *const u8,
    len: usize,
    mut f: impl FnMut(usize, usize, S::f32s, usize),
) {
    let ((values, size), lanes) = (F::BLOCK, lanes::<f32, S>());
    for number in 0..len / values {
        let block = Block { simd, start: blocks.wrapping_add(number * size) };
        (0..size)
            .step_by(64)
            .for_each(|at| simd::prefetch(block.start.wrapping_add(simd::PAGE_AHEAD + at)));
        // Written out, so that each run's shifts and offsets are constants.
        macro_rules! runs {
            ($($run:literal)+) => {$(
                if $run < values / RUN {
                    for vector in 0..RUN / lanes {
                        let at = $run * RUN + vector * lanes;
                        f(at / lanes % 4, number * values + at, F::vector(block, $run, vector * lanes), lanes);
                    }
                }
            )+};
        }
        runs!(0 1 2 3 4 5 6 7);
    }
    // Only a row of halves can end inside a run.
    let (done, rest) = (len / values * values, len % values);
    if const { F::BLOCK.1 == 2 * RUN } && rest > 0 {
        let mut padded = [0u8; 2 * RUN];
        // SAFETY: the caller vouches for the row.
        unsafe { blocks.add(2 * done).copy_to_nonoverlapping(padded.as_mut_ptr(), 2 * rest) };
        for i in (0..rest).step_by(lanes) {
            f(0, done + i, F::vector(Block { simd, start: padded.as_ptr() }, 0, i), rest - i);
        }
    }
}

struct Decode<F>(PhantomData<F>);

impl<F: Format> Routine for Decode<F> {
    type Args = Row;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, &Row { blocks, values, len }: &Row) {
        // SAFETY: the contract of `Row`.
        unsafe {
            each_vector::<F, S>(
                simd,
                blocks,
                len,
                #[inline(always)]
                |_, at, vector, left| {
                    f32::store(simd, values.add(at), left, vector);
                },
            );
        }
    }
}

struct Dot<F>(PhantomData<F>);

impl<F: Format> Routine for Dot<F> {
    type Args = Rows;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, &Rows { blocks, rows, depth, x, sums }: &Rows) {
        for row in 0..rows {
            let mut totals = [simd.splat_f32s(0.0); 4];
            // SAFETY: the contract of `Rows`.
            unsafe {
                let blocks = blocks.add(row * (depth * F::BLOCK.1 / F::BLOCK.0));
                each_vector::<F, S>(
                    simd,
                    blocks,
                    depth,
                    #[inline(always)]
                    |turn, at, weights, left| {
                        let inputs = f32::load(simd, x.add(at), left);
                        totals[turn] =
                            <f32 as Real>::mul_add(simd, [weights, inputs, totals[turn]]);
                    },
                );
                let [a, b, c, d] = totals;
                *sums.add(row) =
                    f32::total(simd, simd.add_f32s(simd.add_f32s(a, b), simd.add_f32s(c, d)));
            }
        }
    }
}
