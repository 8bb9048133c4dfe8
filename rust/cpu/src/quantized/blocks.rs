//! From the blocks of each [`Scheme`] to float32, in loops that the compiler vectorises.

use std::array::from_fn;
use std::marker::PhantomData;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use burnish_ir::Scheme;

use crate::simd::{self, Entry, Isa, Real, Routine};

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

    /// The values of one run of a block.
    fn run(block: &[u8], run: usize) -> [f32; RUN];
}

/// The float16 with these bits. It has no branch, and no subnormal operand, which would be slow.
#[inline(always)]
fn widen(bits: u16) -> f32 {
    let (size, sign) = (u32::from(bits & 0x7FFF), u32::from(bits & 0x8000) << 16);
    let normal = (size << 13) + if size < 0x7C00 { 112 << 23 } else { 224 << 23 };
    let subnormal = (size as i32 as f32 * (1.0 / (1 << 24) as f32)).to_bits();
    f32::from_bits(sign | if size < 0x400 { subnormal } else { normal })
}

#[inline(always)]
fn bytes<const N: usize>(block: &[u8], at: usize) -> [u8; N] {
    *block[at..].first_chunk().expect("the block has them")
}

#[inline(always)]
fn half(block: &[u8], at: usize) -> f32 {
    widen(u16::from_le_bytes(bytes(block, at)))
}

/// A run from the nibbles at `at`, with `fifth` bits above them.
#[inline(always)]
fn nibbles(block: &[u8], at: usize, fifth: u32, f: impl Fn(i32) -> f32) -> [f32; RUN] {
    let (packed, mut values) = (bytes::<16>(block, at), [0.0; RUN]);
    for i in 0..16 {
        let top = |place: usize| if fifth & 1 << place != 0 { 16 } else { 0 };
        values[i] = f(i32::from(packed[i]) & 15 | top(i));
        values[16 + i] = f(i32::from(packed[i]) >> 4 | top(16 + i));
    }
    values
}

/// A run of `Q4K` or `Q5K`, whose nibbles are at `at`.
#[inline(always)]
fn scaled_run(block: &[u8], run: usize, at: usize, fifth: [u8; RUN]) -> [f32; RUN] {
    let six = bytes::<12>(block, 4);
    // The last four runs have their low bits in the last bytes, and their top ones in the others.
    let (scale, minimum) = match run {
        ..4 => (six[run] & 63, six[run + 4] & 63),
        _ => (six[run + 4] & 15 | six[run - 4] >> 6 << 4, six[run + 4] >> 4 | six[run] >> 6 << 4),
    };
    let (scale, minimum) = (half(block, 0) * f32::from(scale), half(block, 2) * f32::from(minimum));
    let packed = bytes::<RUN>(block, at + run / 2 * RUN);
    from_fn(|i| {
        let q = i32::from(packed[i]) >> (run % 2 * 4) & 15 | (i32::from(fifth[i]) >> run & 1) << 4;
        scale * q as f32 - minimum
    })
}

macro_rules! formats {
    ($($name:ident: |$block:ident, $run:pat_param| $values:expr,)+) => {$(
        struct $name;

        impl Format for $name {
            const BLOCK: (usize, usize) = match Scheme::$name.block() {
                (1, 1) => (RUN, 2 * RUN),
                block => block,
            };

            #[inline(always)]
            fn run($block: &[u8], $run: usize) -> [f32; RUN] {
                $values
            }
        }
    )+};
}

formats! {
    Q8_0: |block, _| {
        let (d, packed) = (half(block, 0), bytes::<RUN>(block, 2));
        from_fn(|i| d * f32::from(packed[i] as i8))
    },
    Q4_0: |block, _| {
        let d = half(block, 0);
        nibbles(block, 2, 0, |q| d * (q - 8) as f32)
    },
    Q4_1: |block, _| {
        let (d, m) = (half(block, 0), half(block, 2));
        nibbles(block, 4, 0, |q| d * q as f32 + m)
    },
    Q5_0: |block, _| {
        let d = half(block, 0);
        nibbles(block, 6, u32::from_le_bytes(bytes(block, 2)), |q| d * (q - 16) as f32)
    },
    Q5_1: |block, _| {
        let (d, m) = (half(block, 0), half(block, 2));
        nibbles(block, 8, u32::from_le_bytes(bytes(block, 4)), |q| d * q as f32 + m)
    },
    Q4K: |block, run| scaled_run(block, run, 16, [0; RUN]),
    Q5K: |block, run| scaled_run(block, run, 48, bytes(block, 16)),
    Q6K: |block, run| {
        let (side, place, d) = (run / 4, run % 4, half(block, 208));
        let low = bytes::<RUN>(block, 64 * side + place % 2 * RUN);
        let high = bytes::<RUN>(block, 128 + RUN * side);
        let scales = bytes::<2>(block, 192 + 2 * run).map(|scale| d * f32::from(scale as i8));
        from_fn(|i| {
            let q = i32::from(low[i]) >> (place / 2 * 4) & 15 | (i32::from(high[i]) >> (2 * place) & 3) << 4;
            scales[i / 16] * (q - 32) as f32
        })
    },
    F16: |block, _| {
        let halves: [u16; RUN] = bytemuck::pod_read_unaligned(&block[..2 * RUN]);
        from_fn(|i| widen(halves[i]))
    },
    BF16: |block, _| {
        let halves: [u16; RUN] = bytemuck::pod_read_unaligned(&block[..2 * RUN]);
        from_fn(|i| f32::from_bits(u32::from(halves[i]) << 16))
    },
}

/// Calls `f` with where each run of a row of `len` values starts, its values, and how many of those
/// are real. The rest are zero.
#[inline(always)]
unsafe fn each_run<F: Format>(
    blocks: *const u8,
    len: usize,
    mut f: impl FnMut(usize, [f32; RUN], usize),
) {
    let (values, size) = F::BLOCK;
    // SAFETY: the caller vouches for the row.
    let row = unsafe { from_raw_parts(blocks, len * size / values) };
    let whole = row.chunks_exact(size);
    let rest = whole.remainder();
    for (number, block) in whole.enumerate() {
        for run in 0..values / RUN {
            f(number * values + run * RUN, F::run(block, run), RUN);
        }
    }
    // Only a row of halves can end inside a run.
    if const { F::BLOCK.1 == 2 * RUN } && !rest.is_empty() {
        let mut padded = [0; 2 * RUN];
        padded[..rest.len()].copy_from_slice(rest);
        f(len / RUN * RUN, F::run(&padded, 0), len % RUN);
    }
}

struct Decode<F>(PhantomData<F>);

impl<F: Format> Routine for Decode<F> {
    type Args = Row;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, &Row { blocks, values, len }: &Row) {
        // SAFETY: the contract of `Row`.
        unsafe {
            each_run::<F>(
                blocks,
                len,
                #[inline(always)]
                |start, run, count| {
                    from_raw_parts_mut(values.add(start), count).copy_from_slice(&run[..count]);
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
        let lanes = simd::lanes::<f32, S>();
        for row in 0..rows {
            // One for each vector of a run, which has at least four lanes.
            let mut totals = [f32::splat(simd, 0.0); RUN / 4];
            // SAFETY: the contract of `Rows`.
            unsafe {
                let blocks = blocks.add(row * (depth * F::BLOCK.1 / F::BLOCK.0));
                each_run::<F>(
                    blocks,
                    depth,
                    #[inline(always)]
                    |start, run, count| {
                        for (total, at) in totals.iter_mut().zip((0..count).step_by(lanes)) {
                            let weights = f32::load(simd, run.as_ptr().add(at), lanes);
                            let inputs = f32::load(simd, x.add(start + at), count - at);
                            *total = <f32 as Real>::mul_add(simd, [weights, inputs, *total]);
                        }
                    },
                );
                let mut total = totals[0];
                for &other in &totals[1..RUN / lanes] {
                    total = <f32 as Real>::add(simd, total, other);
                }
                *sums.add(row) = f32::total(simd, total);
            }
        }
    }
}
