//! The gradient by the input, as a matmul whose rows are added to the patches that they belong to.
//!
//! The direct sum works on each input and each tap. This works on each output, with all of its taps
//! and channels along a row. That is less where the window is large beside the output, and fills the
//! lanes where the channels are few.

use std::marker::PhantomData;
use std::ops::Range;

use burnish_ir::{Arg, Conv, ConvKind, Layout, Operand, Result};

use super::direct::{positions, taps};
use super::lines::{Lines, Row};
use super::padding::Padding;
use crate::finish::Finish;
use crate::memory::Scratch;
use crate::product::{FEW_CHANNELS, OnBlock, Pointers, Producer, Small};
use crate::simd::{self, Entry, Isa, Real, Routine, lanes};
use crate::threads::{self, Shared};

/// How many rows of the matmul are made at a time.
const CHUNK: usize = 96;
/// A larger weight would not stay in the cache from one chunk to the next.
const MAX_WEIGHTS: usize = 1 << 18;
const MAX_COLUMNS: usize = 4096;

pub struct Scattered<T> {
    /// From the cotangent's lines to those of the result.
    lines: Lines,
    /// The second makes the weight a matrix, with a row for each output channel.
    copies: [Option<Padding>; 2],
    weight: Layout,
    product: Small<T>,
    add: Entry<Patches<T>>,
}

impl<T: Real> Scattered<T> {
    /// `None` unless it is faster than a `rival`, which is that many times as fast as the direct sum.
    pub fn new(conv: &Conv, inputs: &[Operand], dx: &Layout, rival: f64) -> Option<Self> {
        let (window, g, w) = (&*conv.window, &inputs[0].layout, &inputs[1].layout);
        let (outputs, channels, columns) = (w.shape[0], w.shape[1], w.numel() / w.shape[0]);
        let last = window.size.len() - 1;
        let suits = conv.kind == ConvKind::InputGrad
            && conv.groups([g, w, dx]) == 1
            && window.dilation[last] == 1
            && w.numel() <= MAX_WEIGHTS
            && columns <= MAX_COLUMNS
            && dx.same_strides(&Layout::channels_last(&dx.shape));
        suits.then_some(())?;

        // Each cost is in multiply-adds of a vector.
        let lanes = simd::lanes_in_use::<T>();
        let (run, area) = (window.size[last] * channels, columns / channels);
        let phases: f64 = window.stride.iter().map(|&stride| stride as f64).product();
        let of_tap = match channels <= FEW_CHANNELS {
            true => outputs.min(3 * channels * outputs.div_ceil(lanes)),
            false => outputs * channels.div_ceil(lanes),
        };
        let direct = (dx.numel() / channels) as f64 * (area * of_tap) as f64 / phases;
        let of_row =
            outputs * columns.div_ceil(lanes) + columns / run * (16 + 6 * run.div_ceil(lanes));
        let own = (g.numel() / outputs) as f64 * of_row as f64 + 2.0 * w.numel() as f64;
        (1.25 * rival * own < direct).then_some(())?;

        let (copy, weight) = Padding::new(&inputs[1], &vec![(0, 0); last + 1]);
        (taps(&weight).stride() == Some(1)).then_some(())?;
        let (sizes, b) = ([outputs, columns], [weight.strides[0], 1]);
        Some(Scattered {
            product: Small::with_rows(
                positions(g),
                sizes,
                g.strides[1],
                b,
                Self::pitch(&weight) as isize,
            ),
            lines: Lines {
                window: window.clone(),
                is_transposed: false,
                read: dx.clone(),
                made: g.clone(),
            },
            copies: [None, copy],
            weight,
            add: simd::select::<AddLoop<T>>(),
        })
    }

    /// From one row of the matmul to the next.
    fn pitch(weight: &Layout) -> usize {
        (weight.numel() / weight.shape[0]).next_multiple_of(16)
    }

    /// Makes some `images` or, of a single one, only a `band` of the first spatial axis.
    ///
    /// # Safety
    /// The pointers cover their layouts, and nothing else touches that part of the result.
    unsafe fn run(
        &self,
        Pointers { a, b, c, .. }: Pointers<T>,
        images: Range<usize>,
        band: Range<usize>,
    ) {
        let (Lines { window, read: dx, made: g, .. }, pitch) =
            (&self.lines, Self::pitch(&self.weight));
        let reach = (window.size[0] - 1) * window.dilation[0];
        let first =
            (band.start + window.padding[0]).saturating_sub(reach).div_ceil(window.stride[0]);
        let end = (band.end + window.padding[0]).div_ceil(window.stride[0]).min(g.shape[2]);
        let span = |it: &Layout, along: Range<usize>| {
            let slab: usize = it.shape[3..].iter().product();
            let at = |image: usize, position: usize| (image * it.shape[2] + position) * slab;
            at(images.start, along.start)..at(images.end - 1, along.end)
        };
        let (sources, own) = (span(g, first.min(end)..end), span(dx, band));
        let (channels, last) = (dx.shape[1], window.size.len() - 1);
        let [start, end] = [own.start, own.end].map(|at| dx.offset + (at * channels) as isize);
        let (depth, width) = (self.weight.shape[0], g.shape[2 + last]);

        let (mut scratch, mut rows) = (Scratch::new(CHUNK * pitch * size_of::<T>()), Vec::new());
        let (a, b) = (a.wrapping_offset(g.offset), b.wrapping_offset(self.weight.offset));
        let sums = scratch.start().cast::<T>();
        // SAFETY: the caller's contract. The scratch has a chunk's rows, and only the lines of this
        // part are added to.
        unsafe {
            c.offset(start).write_bytes(0, own.len() * channels);
            for first in sources.clone().step_by(CHUNK) {
                let (mut at, stop) = (first, sources.end.min(first + CHUNK));
                let part = [first..stop, 0..depth, 0..self.weight.numel() / depth];
                self.product.run_part(part, a, b, sums.wrapping_sub(first * pitch), false);
                while at < stop {
                    let (column, count) = (at % width, (width - at % width).min(stop - at));
                    self.lines.locate(at / width, &mut rows);
                    rows.retain(|row| (start..end).contains(&row.0));
                    (self.add)(&Patches {
                        sums: sums.add((at - first) * pitch),
                        pitch,
                        result: c,
                        rows: &raw const rows[..],
                        outputs: column..column + count,
                        window: [window.size[last], window.stride[last], window.padding[last]],
                        width: dx.shape[2 + last],
                        channels,
                    });
                    at += count;
                }
            }
        }
    }
}

impl<T: Real> Producer for Scattered<T> {
    fn has_blocks(&self, _: usize) -> bool {
        false
    }

    unsafe fn produce(
        &self,
        inputs: &[Arg],
        output: &Arg,
        finish: &Finish<u8>,
        _: Option<OnBlock>,
    ) -> Result<()> {
        let mut pointers = Pointers::<T>::new(inputs, output, finish);
        // SAFETY: the caller's contract.
        let _copies = unsafe { Padding::copy_factors(&self.copies, inputs, &mut pointers)? };
        let (Lines { read: dx, made: g, .. }, shared) = (&self.lines, Shared::new(pointers));
        let (images, height) = (dx.shape[0], dx.shape[2]);
        let work = (g.numel() / g.shape[1]).saturating_mul(self.weight.numel()) / 2;
        // Each element gains its terms in the order of the outputs, however the work is cut.
        let wanted = threads::task_count(threads::available(), work);
        // SAFETY: the caller's contract, and each task has its own part of the result.
        unsafe {
            if images >= wanted || dx.shape.len() == 3 {
                threads::share_out(images, work, &|own| self.run(*shared.get(), own, 0..height));
            } else {
                let bands = wanted.div_ceil(images).min(height);
                threads::for_each(images * bands, &|task| {
                    let (image, band) = (task / bands, threads::share(height, bands, task % bands));
                    self.run(*shared.get(), image..image + 1, band)
                });
            }
        }
        Ok(())
    }
}

/// The sums of some outputs of one line. The `rows` are lines of the result, each of `width`
/// positions, which nothing else touches.
struct Patches<T> {
    sums: *const T,
    pitch: usize,
    result: *mut T,
    rows: *const [Row],
    outputs: Range<usize>,
    /// Its size, stride and padding along the line.
    window: [usize; 3],
    width: usize,
    channels: usize,
}

struct AddLoop<T>(PhantomData<T>);

impl<T: Real> Routine for AddLoop<T> {
    type Args = Patches<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, patches: &Patches<T>) {
        let &Patches { pitch, result, window: [size, stride, padding], width, channels, .. } =
            patches;
        for (at, output) in patches.outputs.clone().enumerate() {
            let start = output * stride;
            let (first, end) =
                (padding.saturating_sub(start), (width + padding).saturating_sub(start));
            let len = end.min(size).saturating_sub(first) * channels;
            // SAFETY: the contract of `Patches`, and these taps lie inside the line.
            unsafe {
                for &(offset, row) in &*patches.rows {
                    let from =
                        patches.sums.wrapping_add(at * pitch + (row * size + first) * channels);
                    let to =
                        result.offset(offset).wrapping_add((start + first - padding) * channels);
                    let mut done = 0;
                    while done < len {
                        let (from, to, left) = (from.add(done), to.add(done), len - done);
                        let sum = T::add(simd, T::load(simd, to, left), T::load(simd, from, left));
                        T::store(simd, to, left, sum);
                        done += lanes::<T, S>();
                    }
                }
            }
        }
    }
}
