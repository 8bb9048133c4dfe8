//! Depthwise convolution, and any whose groups fit in a vector, in all three directions.
//!
//! The lanes run across the channels that are made, and so across groups. The operands are read where
//! they lie, with no padded copy.

mod kernel;

use std::ops::Range;

use burnish_ir::{Arg, Conv, ConvKind, Layout, Operand, Result};

use self::kernel::{Block, Channels, POSITIONS, Run};
use super::lines::Lines;
use super::padding::Padding;
use crate::finish::Finish;
use crate::product::{Offsets, OnBlock, Pointers, Producer, add_parts, slices};
use crate::simd::{self, Entry, Real};
use crate::threads::{self, Shared};
use crate::{memory, packed};

/// A long line is cut into segments with this many positions of each phase.
const SEGMENT: usize = 128;
/// How many results an epilogue waits for.
const EPILOGUE_BLOCK: usize = 4096;

pub struct Grouped<T> {
    lines: Lines,
    to_weights: bool,
    /// For each factor that has positions, and whose channels are not innermost.
    copies: [Option<Padding>; 2],
    weight: Layout,
    /// How many channels a group reads, and how many it makes.
    group: [usize; 2],
    channels: Channels,
    /// The runs for each of the first positions of a line. Later positions repeat them.
    phases: Vec<Vec<Run>>,
    /// The columns that are read and that are made, from one position of a phase to the next.
    steps: [usize; 2],
    /// How many positions ahead to ask for memory, or 0, and how many elements each newly reads.
    ahead: usize,
    read_per_position: f64,
    /// Names the packed weight.
    key: Vec<isize>,
    kernels: [Entry<Block<T>>; POSITIONS],
}

/// The size and the stride of the last axis.
fn line(layout: &Layout) -> (usize, isize) {
    layout.axes().last().expect("it has positions")
}

impl<T: Real> Grouped<T> {
    pub fn new(conv: &Conv, inputs: &[Operand], out: &Layout) -> Option<Self> {
        let (window, to_weights) = (&*conv.window, conv.kind == ConvKind::WeightGrad);
        let groups = conv.groups([&inputs[0].layout, &inputs[1].layout, out]);
        let [weight, made] =
            if to_weights { [out, &inputs[1].layout] } else { [&inputs[1].layout, out] };
        let (all, last) = ([inputs[0].layout.shape[1], made.shape[1]], window.size.len() - 1);
        let group = all.map(|channels| channels / groups);
        let together = simd::lanes_in_use::<T>() / group[0].max(group[1]);
        // A single group fills the lanes of a matmul as well.
        (groups > 1 && together > 1).then_some(())?;

        let margins = vec![(0, 0); last + 1];
        let (first_copy, read) = Padding::new(&inputs[0], &margins);
        let (second_copy, made) =
            if to_weights { Padding::new(&inputs[1], &margins) } else { (None, out.clone()) };
        let is_transposed = conv.kind == ConvKind::InputGrad;
        let steps = if is_transposed { [1, window.stride[last]] } else { [window.stride[last], 1] };
        let lines = Lines { window: window.clone(), is_transposed, read, made };

        let words = size_of::<T>() / 4;
        let source = |channel: usize| {
            std::array::from_fn(|word| {
                let own = (word / words / group[1]).min(together - 1);
                ((own * group[0] + channel) * words + word % words) as u32
            })
        };
        let permutes = group != [1, 1];
        let axes = weight.axes().flat_map(|(size, stride)| [size as isize, stride]);
        let kind =
            [-2, is_transposed.into(), groups as isize, size_of::<T>() as isize, weight.offset];
        let is_large =
            (lines.read.numel() + lines.made.numel()) * size_of::<T>() > 2 * simd::cache_share();
        let reach = match last {
            0 => 4 * POSITIONS + window.size[0],
            _ => line(&lines.made).0 * (window.size[last - 1] / 2 + 1),
        };
        Some(Grouped {
            ahead: if is_large && !to_weights { reach } else { 0 },
            read_per_position: lines.read.numel() as f64 / (lines.made.numel() / all[1]) as f64,
            channels: Channels {
                all,
                in_vector: group.map(|channels| channels * together),
                sources: (0..group[0]).filter(|_| permutes).map(source).collect(),
                line_taps: window.size[last],
                weights: window.size.iter().product::<usize>()
                    * group[0]
                    * simd::lanes_in_use::<T>(),
            },
            key: kind.into_iter().chain(axes).collect(),
            phases: phases(&lines, steps, permutes),
            kernels: kernel::kernels(permutes, to_weights),
            copies: [first_copy, second_copy],
            weight: weight.clone(),
            lines,
            to_weights,
            group,
            steps,
        })
    }

    fn vectors(&self) -> usize {
        self.channels.all[1].div_ceil(self.channels.in_vector[1])
    }

    fn segments(&self) -> usize {
        line(&self.lines.made).0.div_ceil(self.steps[1]).div_ceil(SEGMENT)
    }

    fn work(&self) -> usize {
        let positions = self.lines.made.numel() / self.channels.all[1];
        positions.saturating_mul(
            self.vectors() * (self.channels.weights + 8 * simd::lanes_in_use::<T>()),
        ) / 4
    }

    /// Calls `f` with the place of each weight among the packed ones, and with its offset.
    fn each_weight(&self, mut f: impl FnMut(usize, isize)) {
        let (w, [read, made], lanes) = (&self.weight, self.group, simd::lanes_in_use::<T>());
        let taps: Offsets = w.axes().skip(2).collect();
        let taps: Vec<isize> = (0..taps.len()).map(|tap| taps.at(tap)).collect();
        let in_vector = self.channels.in_vector[1];
        for own in 0..self.channels.all[1] {
            let start = own / in_vector * self.channels.weights + own % in_vector;
            for other in 0..read {
                let [row, column] = match self.lines.is_transposed {
                    true => [own / made * read + other, own % made],
                    false => [own, other],
                };
                let offset =
                    w.offset + row as isize * w.strides[0] + column as isize * w.strides[1];
                for (tap, step) in taps.iter().enumerate() {
                    f(start + (tap * read + other) * lanes, offset + step);
                }
            }
        }
    }

    /// Asks for the share of the operands that `count` positions will need, some way after this one.
    /// The kernel goes through each block by channel, which the hardware does not follow.
    fn prefetch(&self, starts: [*const T; 2], position: usize, count: usize) {
        let (Lines { read, made, .. }, channels) = (&self.lines, self.channels.all[1]);
        let ratios = [self.read_per_position, channels as f64];
        for ((start, layout), ratio) in starts.into_iter().zip([read, made]).zip(ratios) {
            let first = layout.offset + ((position + self.ahead) as f64 * ratio) as isize;
            let (first, bytes) = (
                start.wrapping_offset(first).cast::<u8>(),
                (count as f64 * ratio) as usize * size_of::<T>(),
            );
            (0..bytes).step_by(64).for_each(|at| simd::prefetch(first.wrapping_add(at)));
        }
    }

    /// Runs some `segments`, which are counted through all the lines, for some `vectors`.
    ///
    /// # Safety
    /// `a` covers what is read, `b` the packed weights and `c` the positions that are made. Nothing
    /// else touches this part of the result.
    unsafe fn run(
        &self,
        Pointers { a, b, c, finish }: Pointers<T>,
        segments: Range<usize>,
        vectors: Range<usize>,
        on_block: Option<OnBlock>,
    ) {
        let ((width, pitch), (len, made_pitch)) = (line(&self.lines.read), line(&self.lines.made));
        let ([step, made_step], in_line, mut rows) = (self.steps, self.segments(), Vec::new());
        // The offset and the number of the positions that the epilogue has not seen.
        let (mut waiting, channels) = (None::<(isize, usize)>, self.channels.all[1]);
        for segment in segments.clone() {
            let (start, first) =
                (self.lines.locate(segment / in_line, &mut rows), segment % in_line * SEGMENT);
            let offset = |position: usize| start + position as isize * made_pitch;
            for (phase, runs) in self.phases.iter().enumerate() {
                let count = (len - phase).div_ceil(made_step).saturating_sub(first).min(SEGMENT);
                let (mut at, mut blocks) = (first, count.div_ceil(POSITIONS));
                while blocks > 0 {
                    let own = (first + count - at).div_ceil(blocks);
                    if self.ahead > 0 {
                        let skipped = first * made_step + phase * count + at - first;
                        self.prefetch([a, c], segment / in_line * len + skipped, own);
                    }
                    let block = Block {
                        channels: &self.channels,
                        vectors: vectors.clone(),
                        read: a,
                        rows: &raw const rows[..],
                        runs: &raw const runs[..],
                        width,
                        pitch,
                        first: (at * step) as isize,
                        step: step as isize,
                        made: c.wrapping_offset(offset(phase + at * made_step)),
                        made_step: (made_step as isize).wrapping_mul(made_pitch),
                        weights: b.cast_mut(),
                        finish,
                    };
                    // SAFETY: the caller's contract, and the positions lie in the line.
                    unsafe { self.kernels[own - 1](&block) };
                    (at, blocks) = (at + own, blocks - 1);
                }
            }
            if let Some(on_block) = on_block {
                let (from, count) = waiting.get_or_insert((offset(first * made_step), 0));
                *count += (len - first * made_step).min(made_step.saturating_mul(SEGMENT));
                if *count * channels >= EPILOGUE_BLOCK || segment + 1 == segments.end {
                    on_block(*from as usize, [*count, channels]);
                    waiting = None;
                }
            }
        }
    }

    /// # Safety
    /// The pointers cover their layouts, that to the weight is made of `weight`, and nothing else
    /// touches the result.
    unsafe fn correlate(
        &self,
        pointers: Pointers<T>,
        weight: &Arg,
        on_block: Option<OnBlock>,
    ) -> Result<()> {
        let bytes = self.vectors() * self.channels.weights * size_of::<T>();
        // SAFETY: the caller's contract, and there is room for the packed weights.
        let pack = |to: *mut u8| unsafe {
            to.write_bytes(0, bytes);
            self.each_weight(|place, offset| {
                *to.cast::<T>().add(place) = *pointers.b.offset(offset)
            });
        };
        let kept = packed::form((weight.buffer, weight.offset), &self.key, bytes, pack);
        let own;
        let weights = match &kept {
            Some(kept) => kept.start,
            None => {
                own = memory::allocate(bytes)?;
                pack(memory::first(&own));
                memory::first(&own)
            }
        };
        let shared = Shared::new(Pointers { b: weights.cast(), ..pointers });
        threads::share_out(self.lines.len() * self.segments(), self.work(), &|segments| {
            // SAFETY: the caller's contract, and each task has its own segments.
            unsafe { self.run(*shared.get(), segments, 0..self.vectors(), on_block) }
        });
        Ok(())
    }

    /// # Safety
    /// The pointers cover their layouts, and nothing else touches the result.
    unsafe fn sum_by_weight(&self, pointers: Pointers<T>) -> Result<()> {
        let (vectors, segments) = (self.vectors(), self.lines.len() * self.segments());
        let (each, len) = (self.channels.weights, vectors * self.channels.weights);
        let slices = slices(self.lines.made.numel() / self.channels.all[1], len).min(segments);
        let buffer = memory::allocate(slices * len * size_of::<T>())?;
        let sums = memory::first::<T>(&buffer);
        let parts =
            threads::task_count(threads::available(), self.work()).div_ceil(slices).min(vectors);
        let shared = Shared::new((pointers, sums));
        // SAFETY: the caller's contract, and each task has its own vectors of its slice's sums.
        unsafe {
            threads::for_each(slices * parts, &|task| {
                let ((Pointers { a, b, finish, .. }, sums), slice) = (*shared.get(), task / parts);
                let (sums, own) =
                    (sums.add(slice * len), threads::share(vectors, parts, task % parts));
                sums.add(own.start * each).write_bytes(0, own.len() * each);
                let pointers = Pointers { a, b: sums, c: b.cast_mut(), finish };
                self.run(pointers, threads::share(segments, slices, slice), own, None);
            });
            add_parts(sums, sums.add(len), slices - 1, len);
            self.each_weight(|place, offset| *pointers.c.offset(offset) = *sums.add(place));
        }
        Ok(())
    }
}

/// For each position of a line up to the first that repeats another, the runs of the taps that reach it.
fn phases(lines: &Lines, [step, made_step]: [usize; 2], permutes: bool) -> Vec<Vec<Run>> {
    let (window, last) = (&lines.window, lines.window.size.len() - 1);
    let (step, period) = (step as isize, made_step as isize);
    let mut taps = vec![Vec::new(); made_step.min(line(&lines.made).0)];
    for tap in 0..window.size[last] {
        let reach = (tap * window.dilation[last]) as isize - window.padding[last] as isize;
        let (phase, start) = match lines.is_transposed {
            true => (reach.rem_euclid(period) as usize, -reach.div_euclid(period)),
            false => (0, reach),
        };
        taps.get_mut(phase).into_iter().for_each(|own| own.push((start, tap)));
    }
    let runs = |mut taps: Vec<(isize, usize)>| {
        taps.sort_unstable_by_key(|&(start, _)| (start.rem_euclid(step), start));
        let run = |taps: &[(isize, usize)]| Run {
            start: taps[0].0,
            taps: std::array::from_fn(|at| taps.get(at).map_or(0, |it| it.1)),
            len: taps.len(),
        };
        let mut runs = Vec::new();
        for mut chain in taps.chunk_by(|a, b| b.0 - a.0 == step) {
            while !chain.is_empty() {
                let own;
                (own, chain) = chain.split_at(kernel::run_len(chain.len(), permutes));
                runs.push(run(own));
            }
        }
        runs
    };
    taps.into_iter().map(runs).collect()
}

impl<T: Real> Producer for Grouped<T> {
    fn has_blocks(&self, pitch: usize) -> bool {
        let made = &self.lines.made;
        !self.to_weights
            && pitch == made.shape[1]
            && made.same_strides(&Layout::channels_last(&made.shape))
    }

    unsafe fn produce(
        &self,
        inputs: &[Arg],
        output: &Arg,
        finish: &Finish<u8>,
        on_block: Option<OnBlock>,
    ) -> Result<()> {
        let mut pointers = Pointers::new(inputs, output, finish);
        // SAFETY: the caller's contract, and the lines were made for the layouts of the copies.
        unsafe {
            let _copies = Padding::copy_factors(&self.copies, inputs, &mut pointers)?;
            match self.to_weights {
                true => self.sum_by_weight(pointers),
                false => self.correlate(pointers, &inputs[1], on_block),
            }
        }
    }
}
