//! Rounding a row of float32 to bytes, span by span.

use std::hint::black_box;

use crate::simd::{self, Entry, Isa, Routine};

/// The words of a rounded span of `len` values: its bytes, their scale, and its offset.
pub const fn words(len: usize) -> usize {
    len / 4 + 2
}

/// `x` has `spans` spans. Each goes `pitch` words after the last, from `to` on.
pub struct Row {
    pub x: *const f32,
    pub spans: usize,
    pub to: *mut i32,
    pub pitch: usize,
    /// What the kernel's weights take for zero. The offset is then minus this times the sum of the
    /// bytes. With none, it is the sum of the rounded values, as a float32.
    pub zero: Option<i32>,
}

pub fn kernel(span: usize) -> Entry<Row> {
    match span {
        16 => simd::select::<Round<16>>(),
        32 => simd::select::<Round<32>>(),
        64 => simd::select::<Round<64>>(),
        128 => simd::select::<Round<128>>(),
        _ => unreachable!("no kernel has spans of {span}"),
    }
}

/// So many spans get their scales at once, since one alone is a long chain of steps.
const TOGETHER: usize = 16;

struct Round<const SPAN: usize>;

impl<const SPAN: usize> Routine for Round<SPAN> {
    type Args = Row;

    #[inline(always)]
    unsafe fn run<S: Isa>(_: S, &Row { x, spans, to, pitch, zero }: &Row) {
        // Adding this rounds to the nearest integer, which is then in the low bits.
        const SHIFT: f32 = 12_582_912.0;
        // SAFETY: the contract of `Row`.
        let spans = unsafe { std::slice::from_raw_parts(x.cast::<[f32; SPAN]>(), spans) };
        for (first, spans) in (0..).step_by(TOGETHER).zip(spans.chunks(TOGETHER)) {
            let mut largest = [1.0; TOGETHER];
            // Hidden from the compiler, the spans cannot become lanes that it has to gather.
            for (largest, values) in largest.iter_mut().zip(spans.iter().map(black_box)) {
                // Sizes are in the order of their bits, with NaN last. The least keeps the inverse finite.
                let sizes = values.iter().map(|it| it.abs().to_bits());
                *largest = f32::from_bits(sizes.fold(1e-36f32.to_bits(), u32::max));
            }
            let (mut scales, mut inverses) = (largest, largest);
            for (at, largest) in largest.into_iter().enumerate() {
                scales[at] = if largest.is_finite() { largest / 127.0 } else { f32::NAN };
                inverses[at] = 127.0 / largest;
            }
            for (at, values) in spans.iter().enumerate() {
                let (scale, mut bytes, mut sum) = (scales[at], [0i8; SPAN], 0);
                for (byte, value) in bytes.iter_mut().zip(values) {
                    *byte = (value * inverses[at] + SHIFT).to_bits() as i8;
                    sum += i32::from(*byte);
                }
                let offset = zero.map_or((scale * sum as f32).to_bits() as i32, |zero| -zero * sum);
                // SAFETY: the contract of `Row`.
                unsafe {
                    let to = to.add((first + at) * pitch);
                    to.cast::<[i8; SPAN]>().write(bytes);
                    to.add(SPAN / 4).cast::<[i32; 2]>().write([scale.to_bits() as i32, offset]);
                }
            }
        }
    }
}
