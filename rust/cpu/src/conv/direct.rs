//! Convolution of any rank, in all three directions, as products over strided views.
//!
//! The operand that the window slides over is first copied into a zero-padded, channels-last
//! buffer, unless it can be read as it is.

use burnish_ir::{Arg, Conv, ConvKind, Dims, Layout, Operand, Precision, Result, Strides, Window};

use super::padding::{Arrangement, Padding, zero};
use super::planar;
use crate::executable::Launch;
use crate::finish::Finish;
use crate::product::{FEW_CHANNELS, Geometry, Offsets, OnBlock, Pointers, Producer, Product};
use crate::simd::Real;
use crate::{fused, memory};

const FEW_POSITIONS: usize = 1024;

struct Grouped<'a> {
    window: &'a Window,
    groups: usize,
}

pub struct Direct<T> {
    padding: Option<Padding>,
    /// Zeroes the output, if the products leave some of it unwritten.
    clear: Option<fused::FusedPlan>,
    products: Vec<Product<T>>,
    /// Whether the weight is their left factor.
    is_turned: bool,
}

impl<T: Real> Direct<T> {
    pub fn new(conv: &Conv, inputs: &[Operand], out: &Layout) -> Self {
        let (precision, is_planar) = (conv.precision, super::is_planar(conv, inputs, out));
        let (kind, slid, other) = (conv.kind, &inputs[0].layout, &inputs[1].layout);
        let conv = &Grouped { window: &conv.window, groups: conv.groups([slid, other, out]) };
        let margins = match kind {
            ConvKind::Forward => margins(conv.window, slid, out),
            ConvKind::WeightGrad => margins(conv.window, slid, other),
            ConvKind::InputGrad => transposed_margins(conv.window, slid, out),
        };
        let channels = slid.shape[1];
        let arrangement = match conv.groups {
            _ if is_planar => Arrangement::Planar,
            // The kernel reads these one by one, so an image's planes can stay as they are.
            1 if channels <= FEW_CHANNELS
                && slid.strides[1] != 1
                && precision != Precision::Bf16 =>
            {
                Arrangement::Planar
            }
            _ => Arrangement::ChannelsLast,
        };
        let (padding, slid) = Padding::arranged(&inputs[0], &margins, arrangement);
        let mut clear = None;
        let geometries = match kind {
            ConvKind::Forward => vec![forward(conv, &slid, other, out, precision)],
            ConvKind::WeightGrad => vec![weight_grad(conv, &slid, other, out)],
            ConvKind::InputGrad => {
                let geometries = input_grad(conv, &slid, other, out);
                let written: usize = geometries.iter().map(|g| g.c_rows.len()).sum();
                clear = (written * out.shape[1] < out.numel()).then(|| zero(T::DTYPE, out.clone()));
                geometries
            }
        };
        let is_turned = is_planar && kind != ConvKind::WeightGrad;
        let product = |g| match is_turned {
            true => {
                let g = planar::turned(g, out.shape[out.shape.len() - 1], out.strides[1]);
                Product::new(g, Precision::Highest).of_no_weight()
            }
            false => Product::new(g, precision),
        };
        Direct {
            padding,
            clear,
            products: geometries.into_iter().map(product).collect(),
            is_turned,
        }
    }
}

impl<T: Real> Producer for Direct<T> {
    fn has_blocks(&self, pitch: usize) -> bool {
        self.clear.is_none() && matches!(&self.products[..], [only] if only.has_blocks(pitch))
    }

    unsafe fn produce(
        &self,
        inputs: &[Arg],
        output: &Arg,
        finish: &Finish<u8>,
        on_block: Option<OnBlock>,
    ) -> Result<()> {
        let mut pointers = Pointers::new(inputs, output, finish);
        let buffer;
        // SAFETY: the plans and geometries come from the layouts that the caller's buffers cover,
        // and from that of the padded buffer, whose margins hold every tap.
        unsafe {
            if let Some(padding) = &self.padding {
                buffer = padding.copy(&inputs[0])?;
                pointers.a = memory::first(&buffer);
            }
            if self.is_turned {
                (pointers.a, pointers.b) = (pointers.b, pointers.a);
            }
            self.clear.iter().try_for_each(|clear| clear.run(&[], &[*output]))?;
            self.products.iter().try_for_each(|product| product.run(pointers, &inputs[1], on_block))
        }
    }
}

/// How far the windows of `y` reach outside `x`.
fn margins(window: &Window, x: &Layout, y: &Layout) -> Vec<(usize, usize)> {
    let margin = |d: usize| {
        let reach =
            (y.shape[2 + d] - 1) * window.stride[d] + (window.size[d] - 1) * window.dilation[d];
        (window.padding[d], (reach + 1).saturating_sub(window.padding[d] + x.shape[2 + d]))
    };
    (0..window.size.len()).map(margin).collect()
}

/// How far outside `g` lie the outputs that would have read some element of `x`.
fn transposed_margins(window: &Window, g: &Layout, x: &Layout) -> Vec<(usize, usize)> {
    let margin = |d: usize| {
        let (stride, padding) = (window.stride[d], window.padding[d]);
        let before = ((window.size[d] - 1) * window.dilation[d]).saturating_sub(padding) / stride;
        (before, ((x.shape[2 + d] - 1 + padding) / stride + 1).saturating_sub(g.shape[2 + d]))
    };
    (0..window.size.len()).map(margin).collect()
}

/// The batch and spatial axes of an activation.
pub fn positions(layout: &Layout) -> Offsets {
    layout.axes().take(1).chain(layout.axes().skip(2)).collect()
}

/// The spatial and input-channel axes of a weight.
pub fn taps(w: &Layout) -> Offsets {
    w.axes().skip(2).chain([(w.shape[1], w.strides[1])]).collect()
}

/// The groups along an axis of `layout`.
fn groups(conv: &Grouped, layout: &Layout, axis: usize) -> Offsets {
    Offsets::line(conv.groups, (layout.shape[axis] / conv.groups) as isize * layout.strides[axis])
}

/// The patches of `x` under the windows of `y`: the offset of the first, where each starts in the
/// order of [`positions`], and where its elements lie in the order of [`taps`].
fn patches(conv: &Grouped, x: &Layout, y: &Layout) -> (isize, Offsets, Offsets) {
    let Window { size, stride, dilation, padding } = conv.window;
    let scaled = |by: &Dims| -> Strides {
        by.iter().zip(&x.strides[2..]).map(|(&n, s)| n as isize * s).collect()
    };
    let starts = x.axes().take(1).chain(y.shape[2..].iter().copied().zip(scaled(stride)));
    let channels = (x.shape[1] / conv.groups, x.strides[1]);
    let elements = size.iter().copied().zip(scaled(dilation)).chain([channels]);
    (x.offset - scaled(padding).iter().sum::<isize>(), starts.collect(), elements.collect())
}

/// `y[position, out] = patch[position, tap] @ w[tap, out]`.
fn forward(conv: &Grouped, x: &Layout, w: &Layout, y: &Layout, precision: Precision) -> Geometry {
    let (start, a_rows, mut a_depth) = patches(conv, x, y);
    let mut b_depth = taps(w);
    // With few positions, packing takes much of the time, and is fastest in the weight's own order.
    let own_order: Offsets = w.axes().skip(1).collect();
    let is_packed = w.shape[0] / conv.groups > FEW_CHANNELS;
    if is_packed
        && a_rows.len() <= FEW_POSITIONS
        && own_order.stride() == Some(1)
        && precision != Precision::Bf16
    {
        let Window { size, dilation, .. } = conv.window;
        let along = |d: usize| (size[d], dilation[d] as isize * x.strides[2 + d]);
        let channels = [(w.shape[1], x.strides[1])];
        (a_depth, b_depth) =
            (channels.into_iter().chain((0..size.len()).map(along)).collect(), own_order);
    }
    let columns = w.shape[0] / conv.groups;
    Geometry {
        starts: [start, w.offset, y.offset],
        batches: [groups(conv, x, 1), groups(conv, w, 0), groups(conv, y, 1)],
        a_rows,
        a_depth,
        b_depth,
        b_column: w.strides[0],
        c_rows: positions(y),
        columns,
        finish_batch: columns,
    }
}

/// `dw[tap, out] = patch[tap, position] @ g[position, out]`.
fn weight_grad(conv: &Grouped, x: &Layout, g: &Layout, dw: &Layout) -> Geometry {
    let (start, a_depth, a_rows) = patches(conv, x, g);
    Geometry {
        starts: [start, g.offset, dw.offset],
        batches: [groups(conv, x, 1), groups(conv, g, 1), groups(conv, dw, 0)],
        a_rows,
        a_depth,
        b_depth: positions(g),
        b_column: g.strides[1],
        c_rows: taps(dw),
        columns: dw.shape[0] / conv.groups,
        finish_batch: 0,
    }
}

/// On one spatial axis, the inputs `first, first + stride, ..`, which are all read by the same
/// taps.
#[derive(Clone, Copy)]
struct Phase {
    first: usize,
    inputs: usize,
    first_tap: usize,
    taps: usize,
    tap_step: usize,
    /// The output whose first tap reads the first input. It may lie in the margin.
    first_output: isize,
}

/// The phases of axis `d` that some tap reads, for an input of `size`.
fn phases(window: &Window, d: usize, size: usize) -> Vec<Phase> {
    let stride = window.stride[d];
    let phase = |first: usize| {
        let scaled_output =
            |tap| (first + window.padding[d]) as isize - (tap * window.dilation[d]) as isize;
        let taps: Dims =
            (0..window.size[d]).filter(|&tap| scaled_output(tap) % stride as isize == 0).collect();
        let first_tap = *taps.first()?;
        Some(Phase {
            first,
            inputs: (size - first).div_ceil(stride),
            first_tap,
            taps: taps.len(),
            tap_step: taps.get(1).map_or(0, |second| second - first_tap),
            first_output: scaled_output(first_tap) / stride as isize,
        })
    };
    (0..stride.min(size)).filter_map(phase).collect()
}

/// `dx[position, in] = g[position, (tap, out)] @ w[(tap, out), in]`, with one product for each
/// combination of phases, so that a stride wastes no work on zeros.
fn input_grad(conv: &Grouped, g: &Layout, w: &Layout, dx: &Layout) -> Vec<Geometry> {
    let window = conv.window;
    let mut combinations: Vec<Vec<Phase>> = vec![Vec::new()];
    for d in 0..window.size.len() {
        let phases = phases(window, d, dx.shape[2 + d]);
        let extend = |before: &Vec<Phase>| {
            phases.iter().map(|&p| [&before[..], &[p]].concat()).collect::<Vec<_>>()
        };
        combinations = combinations.iter().flat_map(extend).collect();
    }
    let outputs = w.shape[0] / conv.groups;
    let geometry = |phases: Vec<Phase>| {
        let mut starts = [g.offset, w.offset, dx.offset];
        let (mut a_rows, mut c_rows) =
            (vec![(g.shape[0], g.strides[0])], vec![(g.shape[0], dx.strides[0])]);
        let (mut a_depth, mut b_depth) = (Vec::new(), Vec::new());
        for (d, phase) in phases.into_iter().enumerate() {
            let (g_stride, w_stride, dx_stride) =
                (g.strides[2 + d], w.strides[2 + d], dx.strides[2 + d]);
            starts[0] += phase.first_output * g_stride;
            starts[1] += phase.first_tap as isize * w_stride;
            starts[2] += phase.first as isize * dx_stride;
            a_rows.push((phase.inputs, g_stride));
            c_rows.push((phase.inputs, window.stride[d] as isize * dx_stride));
            // A later tap reads the same input from an earlier output.
            let outputs_back = phase.tap_step * window.dilation[d] / window.stride[d];
            a_depth.push((phase.taps, -(outputs_back as isize) * g_stride));
            b_depth.push((phase.taps, phase.tap_step as isize * w_stride));
        }
        Geometry {
            starts,
            batches: [groups(conv, g, 1), groups(conv, w, 0), groups(conv, dx, 1)],
            a_rows: a_rows.into_iter().collect(),
            a_depth: a_depth.into_iter().chain([(outputs, g.strides[1])]).collect(),
            b_depth: b_depth.into_iter().chain([(outputs, w.strides[0])]).collect(),
            b_column: w.strides[1],
            c_rows: c_rows.into_iter().collect(),
            columns: w.shape[1],
            finish_batch: 0,
        }
    };
    combinations.into_iter().map(geometry).collect()
}
