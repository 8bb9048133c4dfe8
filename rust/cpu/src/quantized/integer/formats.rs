//! The blocks of each [`Scheme`] as bytes, with a row of the weight in each lane.
//!
//! They are interleaved in registers, so a weight is stored once, as its file has it.

use std::marker::PhantomData;

use burnish_ir::Scheme;
use pulp::Simd;

use super::bytes::{Bytes, Floats, Words};
use crate::simd::Isa;
use crate::widening::Widening;

const NIBBLES: u32 = 0x0F0F_0F0F;

pub trait Format {
    const SCHEME: Scheme;
    const BITS: u32;
    /// What `q` stands for zero, or `None` if each span has a least value.
    const ZERO: Option<i32>;
    /// The values that share a scale.
    const SPAN: usize;

    /// Gives each span of the blocks to `sink`.
    fn spans<B: Bytes>(blocks: Blocks<B>, sink: &mut impl Sink<B>);
}

pub trait Sink<B: Bytes> {
    /// The weights of the block's span `number` are `scale * (q - zero)`, or `scale * q + least`.
    fn take(&mut self, number: usize, q: &[Words<B>], scale: Floats<B>, least: Option<Floats<B>>);
}

/// A whole block in each of as many rows as there are lanes. Each format reads only within them.
pub struct Blocks<B> {
    start: *const u8,
    pitch: usize,
    bytes: PhantomData<B>,
}

impl<B: Bytes> Blocks<B> {
    /// # Safety
    /// The blocks are readable, and the CPU has the instructions of `B`.
    #[inline(always)]
    pub unsafe fn new(start: *const u8, pitch: usize) -> Self {
        Blocks { start, pitch, bytes: PhantomData }
    }

    #[inline(always)]
    fn simd(&self) -> B::Isa {
        // SAFETY: the contract of `new`.
        unsafe { B::Isa::assume() }
    }

    /// The 16 bytes from `at` on.
    #[inline(always)]
    fn read(&self, at: usize) -> [Words<B>; 4] {
        // SAFETY: the contract of `new`.
        unsafe { B::transposed(self.start.add(at), self.pitch) }
    }

    #[inline(always)]
    fn read_run(&self, at: usize) -> [Words<B>; 8] {
        let ([a, b, c, d], [e, f, g, h]) = (self.read(at), self.read(at + 16));
        [a, b, c, d, e, f, g, h]
    }

    #[inline(always)]
    fn splat(&self, word: u32) -> Words<B> {
        self.simd().splat_u32s(word)
    }

    /// `words >> shift & mask`.
    #[inline(always)]
    fn field(&self, words: Words<B>, shift: usize, mask: u32) -> Words<B> {
        let simd = self.simd();
        simd.and_u32s(simd.wrapping_dyn_shr_u32s(words, self.splat(shift as u32)), self.splat(mask))
    }

    /// Nibbles, under the `width` bits from bit `shift` on of each byte of `high`.
    #[inline(always)]
    fn topped(&self, low: Words<B>, high: Words<B>, shift: usize, width: u32) -> Words<B> {
        let (simd, bits) = (self.simd(), self.field(high, shift, 0x0101_0101 * ((1 << width) - 1)));
        simd.or_u32s(low, simd.wrapping_dyn_shl_u32s(bits, self.splat(4)))
    }

    /// The first or the second float16 of each word.
    #[inline(always)]
    fn half(&self, words: Words<B>, which: usize) -> Floats<B> {
        // SAFETY: the contract of `new`.
        unsafe { B::widened(self.field(words, 16 * which, u32::MAX)) }
    }

    /// `scale` times byte `at` of the words.
    #[inline(always)]
    fn scaled(&self, scale: Floats<B>, words: &[Words<B>], at: usize, middle: f32) -> Floats<B> {
        let simd = self.simd();
        let byte = simd.to_floats(self.field(words[at / 4], 8 * (at % 4), 255));
        simd.mul_f32s(scale, simd.sub_f32s(byte, simd.splat_f32s(middle)))
    }

    /// The 32 nibbles at `at`.
    #[inline(always)]
    fn nibbles(&self, at: usize) -> [Words<B>; 8] {
        let (packed, mut q) = (self.read(at), [self.splat(0); 8]);
        for word in 0..8 {
            q[word] = self.field(packed[word % 4], word / 4 * 4, NIBBLES);
        }
        q
    }

    /// The same, with the fifth bits that are in the low half of each of `fifths`.
    #[inline(always)]
    fn five_bits(&self, at: usize, fifths: [Words<B>; 2]) -> [Words<B>; 8] {
        let (simd, mut q) = (self.simd(), self.nibbles(at));
        for word in 0..8 {
            // The product puts each of four bits in the middle of a byte.
            let four = self.field(fifths[word / 4], word % 4 * 4, 15);
            let spread = simd.mul_u32s(four, self.splat(0x0204_0810));
            q[word] = simd.or_u32s(q[word], self.field(spread, 0, 0x1010_1010));
        }
        q
    }

    /// The spans of `Q4K`, or with their `fifths` of `Q5K`.
    #[inline(always)]
    fn runs(&self, at: usize, fifths: Option<[Words<B>; 8]>, sink: &mut impl Sink<B>) {
        let [halves, scales, minima, rest] = self.read(0);
        let (d, m) = (self.half(halves, 0), self.simd().neg_f32s(self.half(halves, 1)));
        // The last four runs have their low bits in the last bytes, and their top ones in the others.
        let [scales, minima] = [
            [
                self.field(scales, 0, 0x3F3F_3F3F),
                self.topped(self.field(rest, 0, NIBBLES), scales, 6, 2),
            ],
            [
                self.field(minima, 0, 0x3F3F_3F3F),
                self.topped(self.field(rest, 4, NIBBLES), minima, 6, 2),
            ],
        ];
        for pair in 0..4 {
            let packed = self.read_run(at + 32 * pair);
            for side in 0..2 {
                let (run, mut q) = (2 * pair + side, packed);
                for word in 0..8 {
                    q[word] = self.field(q[word], 4 * side, NIBBLES);
                    if let Some(fifths) = &fifths {
                        q[word] = self.topped(q[word], fifths[word], run, 1);
                    }
                }
                let least = self.scaled(m, &minima, run, 0.0);
                sink.take(run, &q, self.scaled(d, &scales, run, 0.0), Some(least));
            }
        }
    }
}

macro_rules! formats {
    ($($name:ident($bits:literal, $zero:expr, $span:literal): |$b:ident, $sink:ident| $spans:expr,)+) => {$(
        pub struct $name;

        impl Format for $name {
            const SCHEME: Scheme = Scheme::$name;
            const BITS: u32 = $bits;
            const ZERO: Option<i32> = $zero;
            const SPAN: usize = $span;

            #[inline(always)]
            fn spans<B: Bytes>($b: Blocks<B>, $sink: &mut impl Sink<B>) {
                $spans
            }
        }
    )+};
}

formats! {
    Q8_0(8, Some(0), 32): |b, sink| {
        let mut q = b.read_run(2);
        for word in q.iter_mut().filter(|_| B::IS_UNSIGNED) {
            *word = b.simd().xor_u32s(*word, b.splat(0x8080_8080));
        }
        sink.take(0, &q, b.half(b.read(0)[0], 0), None)
    },
    Q4_0(4, Some(8), 32): |b, sink| sink.take(0, &b.nibbles(2), b.half(b.read(0)[0], 0), None),
    Q4_1(4, None, 32): |b, sink| {
        let halves = b.read(0)[0];
        sink.take(0, &b.nibbles(4), b.half(halves, 0), Some(b.half(halves, 1)))
    },
    Q5_0(5, Some(16), 32): |b, sink| {
        let [first, second, ..] = b.read(0);
        sink.take(0, &b.five_bits(6, [b.field(first, 16, u32::MAX), second]), b.half(first, 0), None)
    },
    Q5_1(5, None, 32): |b, sink| {
        let [halves, fifths, ..] = b.read(0);
        let q = b.five_bits(8, [fifths, b.field(fifths, 16, u32::MAX)]);
        sink.take(0, &q, b.half(halves, 0), Some(b.half(halves, 1)))
    },
    Q4K(4, None, 32): |b, sink| b.runs(16, None, sink),
    Q5K(5, None, 32): |b, sink| b.runs(48, Some(b.read_run(16)), sink),
    Q6K(6, Some(32), 16): |b, sink| {
        let (d, mut scales) = (b.half(b.read(194)[3], 1), b.read(192));
        for word in &mut scales {
            *word = b.simd().xor_u32s(*word, b.splat(0x8080_8080));
        }
        // Each 16 bytes of top bits serve four spans, from the same half of four runs.
        for part in 0..4 {
            let (side, at) = (part / 2, part % 2 * 16);
            let (lows, tops) = ([b.read(64 * side + at), b.read(64 * side + 32 + at)], b.read(128 + 32 * side + at));
            for place in 0..4 {
                let (number, mut q) = (8 * side + 2 * place + part % 2, lows[place % 2]);
                for word in 0..4 {
                    q[word] = b.topped(b.field(q[word], place / 2 * 4, NIBBLES), tops[word], 2 * place, 2);
                }
                sink.take(number, &q, b.scaled(d, &scales, number, 128.0), None);
            }
        }
    },
}
