//! Rounded rows times the blocks of a weight, in integers.
//!
//! A span of the weight's rows stays in registers while every row of `x` passes it. A result is
//! summed in the same order however many rows there are, so no row affects another.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use burnish_ir::Scheme;
use pulp::Simd;

use super::bytes::{self, Bytes, Choice, Floats, Words};
use super::formats::{self, Blocks, Format, Sink};
use super::rounding;
use crate::simd::{self, Entry, Isa, Real};
use crate::widening::Widening;

pub const MAX_ROWS: usize = 128;
/// Rows that take turns hide each other's latency.
const TOGETHER: usize = 4;

/// `x` has each span of `rows` rounded rows before the next span. `blocks` has `columns` rows, and
/// more up to a multiple of the lanes. Nothing else touches the results, whose rows are `pitch` apart.
pub struct Tile {
    pub x: *const i32,
    pub blocks: *const u8,
    pub y: *mut f32,
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    pub pitch: usize,
}

#[derive(Clone, Copy)]
pub struct Kernel {
    /// For a single row, whose sums need no memory, and for any number.
    pub multiply: [Entry<Tile>; 2],
    pub lanes: usize,
    /// For [`rounding`].
    pub span: usize,
    pub zero: Option<i32>,
}

impl Kernel {
    /// The best at the level in use. Halves have none.
    pub fn best(scheme: Scheme) -> Option<Kernel> {
        Kernel::all(scheme)[0]
    }

    /// That of each instruction set that may be used, with the best first.
    pub fn all(scheme: Scheme) -> Vec<Option<Kernel>> {
        bytes::all::<Maker>().into_iter().map(|make| make(scheme)).collect()
    }
}

type Maker = fn(Scheme) -> Option<Kernel>;

impl Choice for Maker {
    fn of<B: Bytes>() -> Maker {
        fn of<B: Bytes, F: Format>() -> Kernel {
            let zero = if F::BITS == 8 && B::IS_UNSIGNED { Some(128) } else { F::ZERO };
            let multiply = [B::enter::<Multiply<F, true>>, B::enter::<Multiply<F, false>>];
            Kernel { multiply, lanes: B::LANES, span: F::SPAN, zero }
        }
        macro_rules! choose {
            ($($name:ident)+) => {
                |scheme| match scheme {
                    $(Scheme::$name => Some(of::<B, formats::$name>()),)+
                    Scheme::F16 | Scheme::BF16 => None,
                }
            };
        }
        choose!(Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4K Q5K Q6K)
    }
}

struct Multiply<F, const SINGLE: bool>(PhantomData<F>);

impl<F: Format, const SINGLE: bool> bytes::Kernel for Multiply<F, SINGLE> {
    type Args = Tile;

    #[inline(always)]
    unsafe fn run<B: Bytes>(&Tile { x, blocks, y, rows, depth, columns, pitch }: &Tile) {
        let (rows, (values, size)) = (if SINGLE { 1 } else { rows }, F::SCHEME.block());
        let (count, step) = (depth / values, values / F::SPAN * rows * rounding::words(F::SPAN));
        let mut sums = [MaybeUninit::<Floats<B>>::uninit(); MAX_ROWS];
        // SAFETY: the contract of `Tile`, and the caller has the instructions.
        unsafe {
            let (simd, sums) = (B::Isa::assume(), &mut sums[..rows]);
            for first in (0..columns).step_by(B::LANES) {
                let (start, group) = (blocks.add(first * count * size), B::LANES * count * size);
                // The next rows lie in one run, which is asked for at the pace that these are read. The
                // last of them is needed as soon as the first, hence the lead.
                let distance =
                    if first + B::LANES < columns { group + simd::PAGE_AHEAD } else { 0 };
                sums.fill(MaybeUninit::new(simd.splat_f32s(0.0)));
                let sums = std::slice::from_raw_parts_mut(sums.as_mut_ptr().cast(), rows);
                let ahead = start.wrapping_add(distance);
                let mut sink = Sums::<B, F> { simd, x, sums, ahead, format: PhantomData };
                for number in 0..count {
                    sink.x = x.add(number * step);
                    sink.ahead = ahead.wrapping_add(number * size * B::LANES);
                    F::spans(Blocks::new(start.add(number * size), count * size), &mut sink);
                }
                for (row, &sum) in sink.sums.iter().enumerate() {
                    f32::store(simd, y.add(row * pitch + first), columns - first, sum);
                }
            }
        }
    }
}

/// `x` has the spans of a block, for a row to each of the `sums`.
struct Sums<'a, B: Bytes, F> {
    simd: B::Isa,
    x: *const i32,
    sums: &'a mut [Floats<B>],
    ahead: *const u8,
    format: PhantomData<F>,
}

impl<B: Bytes, F: Format> Sink<B> for Sums<'_, B, F> {
    #[inline(always)]
    fn take(&mut self, number: usize, q: &[Words<B>], scale: Floats<B>, least: Option<Floats<B>>) {
        let ((values, size), words) = (F::SCHEME.block(), rounding::words(F::SPAN));
        let bytes = (B::LANES * size * F::SPAN).div_ceil(values);
        for line in 0..bytes.div_ceil(64) {
            simd::prefetch(self.ahead.wrapping_add(64 * line));
        }
        self.ahead = self.ahead.wrapping_add(bytes);
        let span = Span::<B> { simd: self.simd, q, scale, least };
        let mut x = self.x.wrapping_add(number * self.sums.len() * words);
        let (together, rest) = self.sums.as_chunks_mut::<TOGETHER>();
        // SAFETY: the contract of `Sums`.
        unsafe {
            for sums in together {
                x = span.add::<F, TOGETHER>(x, sums);
            }
            for sum in rest {
                x = span.add::<F, 1>(x, std::array::from_mut(sum));
            }
        }
    }
}

struct Span<'a, B: Bytes> {
    simd: B::Isa,
    q: &'a [Words<B>],
    scale: Floats<B>,
    least: Option<Floats<B>>,
}

impl<B: Bytes> Span<'_, B> {
    /// Adds its products with some rounded rows to their `sums`, and returns the next row.
    ///
    /// # Safety
    /// Those rows are at `x`.
    #[inline(always)]
    unsafe fn add<F: Format, const ROWS: usize>(
        &self,
        x: *const i32,
        sums: &mut [Floats<B>; ROWS],
    ) -> *const i32 {
        let (simd, words) = (self.simd, rounding::words(F::SPAN));
        // SAFETY: the caller's contract.
        let last = |row: usize, back: usize| unsafe { *x.add((row + 1) * words - back) as u32 };
        let mut dots = [simd.splat_u32s(0); ROWS];
        for (row, dot) in dots.iter_mut().enumerate().filter(|_| self.least.is_none()) {
            *dot = simd.splat_u32s(last(row, 1));
        }
        let len = B::turn(F::BITS);
        for (turn, q) in self.q.chunks(len).enumerate() {
            for (row, dot) in dots.iter_mut().enumerate() {
                // SAFETY: the caller's contract.
                *dot = unsafe { B::dot(*dot, q, F::BITS, x.add(row * words + turn * len)) };
            }
        }
        for (row, (sum, dot)) in sums.iter_mut().zip(dots).enumerate() {
            let scale = simd.mul_f32s(self.scale, simd.splat_f32s(f32::from_bits(last(row, 2))));
            *sum = <f32 as Real>::mul_add(simd, [simd.to_floats(dot), scale, *sum]);
            if let Some(least) = self.least {
                let total = simd.splat_f32s(f32::from_bits(last(row, 1)));
                *sum = <f32 as Real>::mul_add(simd, [least, total, *sum]);
            }
        }
        x.wrapping_add(ROWS * words)
    }
}
