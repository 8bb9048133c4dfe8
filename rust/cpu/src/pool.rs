//! Pooling of any rank and its transposes, on channels-last tensors, a vector of channels at a
//! time.

use std::marker::PhantomData;
use std::ops::Range;

use burnish_ir::{
    Arg, DType, Dims, KernelCall, Layout, Operand, Pool, PoolKind, Result, Task, Use, Window,
};

use crate::executable::{CpuKernel, Launch, operands};
use crate::memory;
use crate::simd::{self, Entry, Isa, Real, Routine, lanes};
use crate::threads::{self, Shared};

/// With so few channels, the lanes run across the images too.
fn joins_images(shape: &[usize]) -> bool {
    shape[1] <= 4
}

fn layout(shape: &[usize]) -> Layout {
    match joins_images(shape) {
        true => Layout::dense(shape, (2..shape.len()).chain(0..2)),
        false => Layout::channels_last(shape),
    }
}

impl CpuKernel for Pool {
    fn input_layout(&self, shape: &[usize]) -> Option<Layout> {
        Some(layout(shape))
    }

    fn result_layout(&self, _: usize, shape: &[usize], _: &[Use]) -> Layout {
        layout(shape)
    }

    fn prepare(&self, _: &KernelCall, task: &Task) -> Box<dyn Launch> {
        let (inputs, Operand { dtype, layout }) =
            (operands(&task.inputs), &task.outputs[0].operand);
        match dtype {
            DType::F32 => Box::new(PoolPlan::<f32>::new(self.kind, &self.window, &inputs, layout)),
            _ => Box::new(PoolPlan::<f64>::new(self.kind, &self.window, &inputs, layout)),
        }
    }
}

struct PoolPlan<T> {
    kind: PoolKind,
    /// Whether it stands for the transpose of a sum, and so goes from the windows to their inputs.
    gathers: bool,
    window: Window,
    /// The spatial sizes before and after pooling.
    large: Dims,
    small: Dims,
    batch: usize,
    channels: usize,
    /// Of the first input, the last input and the output.
    offsets: [isize; 3],

    line: Entry<Line<T>>,
}

impl<T: Real> PoolPlan<T> {
    fn new(kind: PoolKind, window: &Window, inputs: &[Operand], out: &Layout) -> Self {
        let input = &inputs[0].layout;
        let (large, small) = if transposed(kind) { (out, input) } else { (input, out) };
        let joined = if joins_images(&out.shape) { out.shape[0] } else { 1 };
        // An input's share of sums is itself a sum, over the run of outputs whose windows hold it.
        let gathers = kind == PoolKind::SumGrad && window.dilation.iter().all(|&step| step == 1);
        let (kind, large, small) =
            if gathers { (PoolKind::Sum, small, large) } else { (kind, large, small) };
        PoolPlan {
            kind,
            gathers,
            window: window.clone(),
            large: Dims::from_slice(&large.shape[2..]),
            small: Dims::from_slice(&small.shape[2..]),
            batch: out.shape[0] / joined,
            channels: out.shape[1] * joined,
            offsets: [input.offset, inputs[inputs.len() - 1].layout.offset, out.offset],

            line: match kind {
                PoolKind::Max => simd::select::<PoolLoop<T, true, false>>(),
                PoolKind::MaxGrad => simd::select::<PoolLoop<T, true, true>>(),
                PoolKind::Sum => simd::select::<PoolLoop<T, false, false>>(),
                PoolKind::SumGrad => simd::select::<PoolLoop<T, false, true>>(),
            },
        }
    }

    /// The inputs on axis `d` under the window of `output`, to be stepped by the dilation.
    fn inputs(&self, d: usize, output: usize) -> Range<usize> {
        let Window { size, stride, dilation, padding } = &self.window;
        if self.gathers {
            let first = (output + padding[d] + 1).saturating_sub(size[d]).div_ceil(stride[d]);
            return first..((output + padding[d]) / stride[d] + 1).min(self.large[d]);
        }
        let start = output * stride[d];
        let skipped = padding[d].saturating_sub(start).next_multiple_of(dilation[d]);
        let end = (start + (size[d] - 1) * dilation[d] + 1).saturating_sub(padding[d]);
        start + skipped - padding[d]..end.min(self.large[d])
    }

    /// Sets `rows` to the offset in its image of each input row under the windows of an output row.
    fn input_rows(&self, mut output_row: usize, rows: &mut Vec<usize>) {
        let last = self.small.len() - 1;
        let mut stride = self.large[last] * self.channels;
        rows.clear();
        rows.push(0);
        for d in (0..last).rev() {
            let inner = rows.len();
            for input in self.inputs(d, output_row % self.small[d]).step_by(self.window.dilation[d])
            {
                (0..inner).for_each(|row| rows.push(rows[row] + input * stride));
            }
            rows.drain(..inner);
            (output_row, stride) = (output_row / self.small[d], stride * self.large[d]);
        }
    }
}

fn transposed(kind: PoolKind) -> bool {
    matches!(kind, PoolKind::MaxGrad | PoolKind::SumGrad)
}

impl<T: Real> Launch for PoolPlan<T> {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let first = memory::address::<T>(&inputs[0], self.offsets[0]);
        let x = memory::address::<T>(&inputs[inputs.len() - 1], self.offsets[1]);
        let out = memory::address::<T>(&outputs[0], self.offsets[2]);
        let (large, small) = if transposed(self.kind) { (out, first) } else { (first, out) };
        let shared = Shared::new((large, small, x));

        let image = self.large.iter().product::<usize>() * self.channels;
        let last = self.small.len() - 1;
        let columns: Vec<_> =
            (0..self.small[last]).map(|output| self.inputs(last, output)).collect();
        let line = columns.len() * self.channels;
        let lines = self.small.iter().product::<usize>() / columns.len();
        // Windows may overlap, so a transpose gives each image to one thread.
        let unit = if transposed(self.kind) { lines } else { 1 };
        let units = self.batch * lines / unit;
        let tasks = threads::task_count(units, 4 * self.batch * image.max(lines * line));
        threads::for_each(tasks, &|task| {
            let (units, mut rows) = (threads::share(units, tasks, task), Vec::new());
            let (large, small, x) = *shared.get();
            for index in units.start * unit..units.end * unit {
                let (start, row) = (index / lines * image, index % lines);
                self.input_rows(row, &mut rows);
                // SAFETY: the caller's contract. A task writes only its own lines or images.
                unsafe {
                    if transposed(self.kind) && row == 0 {
                        large.add(start).write_bytes(0, image);
                    }
                    (self.line)(&Line {
                        large: large.add(start),
                        x: x.wrapping_add(start),
                        small: small.add(index * line),
                        rows: &raw const rows[..],
                        columns: &raw const columns[..],
                        dilation: self.window.dilation[last],
                        channels: self.channels,
                    });
                }
            }
        });
        Ok(())
    }
}

/// One row of outputs. The pointers cover it, and the image that its windows lie in.
struct Line<T> {
    large: *mut T,
    /// The image whose maxima choose the taps.
    x: *const T,
    small: *mut T,
    rows: *const [usize],
    columns: *const [Range<usize>],
    dilation: usize,
    channels: usize,
}

struct PoolLoop<T, const MAX: bool, const TRANSPOSED: bool>(PhantomData<T>);

impl<T: Real, const MAX: bool, const TRANSPOSED: bool> Routine for PoolLoop<T, MAX, TRANSPOSED> {
    type Args = Line<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, line: &Line<T>) {
        let (lanes, channels) = (lanes::<T, S>(), line.channels);
        // SAFETY: the contract of `Line`.
        unsafe {
            for (output, columns) in (*line.columns).iter().enumerate() {
                let small = line.small.add(output * channels);
                let mut channel = 0;
                while channel + lanes <= channels {
                    Self::window(simd, line, columns, small, channel, lanes);
                    channel += lanes;
                }
                if channel < channels {
                    Self::window(simd, line, columns, small, channel, channels - channel);
                }
            }
        }
    }
}

impl<T: Real, const MAX: bool, const TRANSPOSED: bool> PoolLoop<T, MAX, TRANSPOSED> {
    /// One window, for `count` channels from `channel`.
    ///
    /// # Safety
    /// The contract of [`Line`]. `columns` and the channels lie inside the image and `small`.
    #[inline(always)]
    unsafe fn window<S: Isa>(
        simd: S,
        line: &Line<T>,
        columns: &Range<usize>,
        small: *mut T,
        channel: usize,
        count: usize,
    ) {
        let Line { large, x, channels, dilation, .. } = *line;
        let (zero, one) = (T::splat(simd, 0.0.into()), T::splat(simd, 1.0.into()));
        let lowest = T::splat(simd, f32::NEG_INFINITY.into());
        // SAFETY: the contract of `Line`; the rows and columns lie inside the image.
        unsafe {
            macro_rules! each_tap {
                (|$at:ident| $body:block) => {
                    for &row in &*line.rows {
                        let mut $at = row + columns.start * channels + channel;
                        while $at < row + columns.end * channels {
                            $body
                            $at += dilation * channels;
                        }
                    }
                };
            }
            // Taps are numbered in floats, so that one kind of vector serves throughout.
            let (mut best, mut chosen, mut tap) = (lowest, zero, zero);
            if MAX && !TRANSPOSED && large.cast_const() == x {
                // A NaN wins over anything. Kept apart, it leaves one step from tap to tap.
                let mut nan = zero;
                each_tap!(|at| {
                    let x = T::load(simd, x.add(at), count);
                    best = T::if_less(simd, [best, x, x, best]);
                    nan = T::if_equal(simd, [x, x, nan, x]);
                });
                return T::store(
                    simd,
                    small.add(channel),
                    count,
                    T::if_equal(simd, [nan, nan, best, nan]),
                );
            } else if MAX {
                each_tap!(|at| {
                    let x = T::load(simd, x.add(at), count);
                    // A NaN wins over anything.
                    chosen =
                        T::if_equal(simd, [x, x, T::if_less(simd, [best, x, tap, chosen]), tap]);
                    best = T::if_equal(simd, [x, x, T::if_less(simd, [best, x, x, best]), x]);
                    tap = T::add(simd, tap, one);
                });
                tap = zero;
            }
            if TRANSPOSED {
                let g = T::load(simd, small.add(channel), count);
                each_tap!(|at| {
                    let g = if MAX { T::if_equal(simd, [tap, chosen, g, zero]) } else { g };
                    let sum = T::add(simd, T::load(simd, large.add(at), count), g);
                    T::store(simd, large.add(at), count, sum);
                    tap = T::add(simd, tap, one);
                });
            } else {
                let mut result = zero;
                each_tap!(|at| {
                    let v = T::load(simd, large.add(at), count);
                    result = if MAX {
                        T::if_equal(simd, [tap, chosen, v, result])
                    } else {
                        T::add(simd, result, v)
                    };
                    tap = T::add(simd, tap, one);
                });
                T::store(simd, small.add(channel), count, result);
            }
        }
    }
}
