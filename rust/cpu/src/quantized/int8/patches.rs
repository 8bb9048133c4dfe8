//! The input of a product with int8, rounded once and padded. A matmul's has no spatial axes.
//!
//! Each position has spans of its own, so no other position or example has a say in its rounding.

use burnish_ir::{Buffer, Dims, Layout, Result, Window};

use super::super::integer::rounding;
use super::tile::RUN;
use crate::conv::positions;
use crate::memory;
use crate::product::Offsets;
use crate::simd::Entry;
use crate::threads::{self, Shared};

/// A longer span gains little time, and an outlier would spoil more of its neighbours.
const MAX_SPAN: usize = 128;

pub struct Patches {
    round: Entry<rounding::Row>,
    channels: usize,
    pub span: usize,
    zero: i32,
    /// The first position and all of them, in the input and among the rounded words.
    sides: [(isize, Offsets); 2],
    words: usize,
    /// Where each patch starts among the words.
    pub starts: Offsets,
    /// Where each span lies in a patch, and how many of its words count.
    pub spans: Vec<(isize, usize)>,
}

impl Patches {
    /// The channels of `x` are contiguous. `y` is the result's shape.
    pub fn new(x: &Layout, y: &[usize], window: &Window, zero: i32) -> Patches {
        let Window { size, stride, dilation, padding } = window;
        let (channels, axes) = (x.shape[1], 0..size.len());
        let span = channels.next_power_of_two().clamp(RUN, MAX_SPAN);
        let mut shape =
            Dims::from_slice(&[x.shape[0], channels.div_ceil(span) * rounding::words(span)]);
        shape.extend(axes.clone().map(|d| {
            let reach = (y[2 + d] - 1) * stride[d] + (size[d] - 1) * dilation[d] + 1;
            reach.max(padding[d] + x.shape[2 + d])
        }));
        let rounded = Layout::channels_last(&shape);
        let step = |by: &Dims, d: usize| by[d] as isize * rounded.strides[2 + d];
        let starts = axes.clone().map(|d| (y[2 + d], step(stride, d)));
        let taps: Offsets = axes.clone().map(|d| (size[d], step(dilation, d))).collect();
        let spans = (0..taps.len()).flat_map(|tap| {
            let offsets = (taps.at(tap)..).step_by(rounding::words(span));
            let len = move |first: usize| span.min(channels - first).next_multiple_of(RUN) / 4;
            offsets.zip((0..channels).step_by(span).map(len))
        });
        let interior = Layout { shape: x.shape.clone(), ..rounded.clone() };
        Patches {
            round: rounding::kernel(span),
            sides: [
                (x.offset, positions(x)),
                (axes.map(|d| step(padding, d)).sum(), positions(&interior)),
            ],
            words: rounded.numel(),
            starts: rounded.axes().take(1).chain(starts).collect(),
            spans: spans.collect(),
            channels,
            span,
            zero,
        }
    }

    /// # Safety
    /// `x` covers the input.
    pub unsafe fn round(&self, x: *const f32) -> Result<Buffer> {
        let ([from, to], channels, pitch) =
            (&self.sides, self.channels, rounding::words(self.span));
        let (buffer, count) = (memory::allocate(self.words.saturating_mul(4))?, from.1.len());
        let (shared, whole) =
            (Shared::new((x, memory::first::<i32>(&buffer))), channels / self.span);
        if self.words > count * channels.div_ceil(self.span) * pitch {
            // SAFETY: the buffer is new, and has that many. Zero words are a span of zeros.
            unsafe { shared.get().1.write_bytes(0, self.words) };
        }
        threads::share_out(count, 2 * count * channels, &|own| {
            let ((x, words), mut rest) = (*shared.get(), [0.0; MAX_SPAN]);
            let round = |x, spans, to| {
                // SAFETY: the caller's contract, and each task has its own positions.
                unsafe {
                    (self.round)(&rounding::Row { x, spans, to, pitch, zero: Some(self.zero) })
                }
            };
            for at in own {
                let x = x.wrapping_offset(from.0 + from.1.at(at));
                let to = words.wrapping_offset(to.0 + to.1.at(at));
                round(x, whole, to);
                if let left @ 1.. = channels % self.span {
                    // SAFETY: those are the position's last channels.
                    rest[..left].copy_from_slice(unsafe {
                        std::slice::from_raw_parts(x.add(channels - left), left)
                    });
                    round(rest.as_ptr(), 1, to.wrapping_add(whole * pitch));
                }
            }
        });
        Ok(buffer)
    }
}
