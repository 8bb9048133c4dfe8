//! Convolution of any rank, in all three directions, as a product.
//!
//! The left factor is the operand that the window slides over. Its positions depend on both a row
//! and the depth, and fall outside it where there is padding.

use burnish_ir::{Conv, ConvKind, Layout, Use, Window};

use super::product::{Bound, LEFT, Product, RESULT, RIGHT, STREAMS};
use super::walk::Walk;
use super::{Array, GpuKernel, LaunchPlan, Operands, depthwise, library};
use crate::code::WIDEST_ACCESS;

/// A weight is laid out anew only for at least this many positions.
const MIN_REUSE: usize = 256;

impl GpuKernel for Conv {
    fn input_layout(&self, _: &[usize]) -> Option<Layout> {
        None
    }

    fn result_layout(&self, _: usize, shape: &[usize], _: &[Use]) -> Layout {
        self.channels_innermost(shape)
    }

    fn plan(&self, plan: &mut LaunchPlan, launch: &Operands) {
        if library::plan(plan, launch).is_some() {
            return;
        }
        let (mut factors, result) = (launch.inputs[..2].to_vec(), &launch.epilogue().result.layout);
        let as_given = product(self, &factors, result);
        let (is_depthwise, rows) = (depthwise::suits(&as_given), as_given.rows.len());
        let is_large = |array: &Array| array.layout.numel() >= plan.capabilities.large / 16;
        let wanted = [LEFT, RIGHT].map(|side| {
            let (array, is_weight) =
                (&factors[side], side == RIGHT && self.kind != ConvKind::WeightGrad);
            let (shape, layout) = (&array.layout.shape, Layout::channels_last(&array.layout.shape));
            // The weight's channels go innermost, as the image's are.
            if is_depthwise {
                return is_weight.then(|| Layout::dense(shape, (1..shape.len()).chain([0])));
            }
            // Channels that lie side by side are fetched in runs, which repays a copy many times.
            let has_runs = (shape[1] * array.dtype.size()).is_multiple_of(WIDEST_ACCESS);
            let repays = is_large(array) && (!is_weight || rows >= MIN_REUSE);
            (has_runs && repays && !array.layout.same_strides(&layout)).then_some(layout)
        });
        for (factor, layout) in factors.iter_mut().zip(wanted) {
            layout.into_iter().for_each(|layout| *factor = plan.laid_out(factor, layout));
        }
        launch.plan_product(plan, product(self, &factors, result), self.precision);
    }
}

fn product<'a>(conv: &Conv, inputs: &'a [Array], result: &Layout) -> Product<'a> {
    let Window { size, stride, dilation, padding } = &*conv.window;
    let layouts = [&inputs[0].layout, &inputs[1].layout, result];
    let (kind, groups) = (conv.kind, conv.groups(layouts));
    let [x, w, y] = conv.roles([LEFT, RIGHT, RESULT]);
    let transposed = kind == ConvKind::InputGrad;
    let (ins, outs) = (layouts[w].shape[1], layouts[w].shape[0] / groups);
    let streams = STREAMS + size.len();
    // One step along an axis of each of some streams.
    let step = |moves: &[(usize, usize)]| {
        let mut strides = vec![0; streams];
        moves.iter().for_each(|&(stream, axis)| strides[stream] = layouts[stream].strides[axis]);
        strides
    };
    let (in_channel, out_channel) = (step(&[(x, 1), (w, 1)]), step(&[(y, 1), (w, 0)]));
    let group =
        in_channel.iter().zip(&out_channel).enumerate().map(|(stream, (a, b))| {
            b * outs as isize + if stream == w { 0 } else { a * ins as isize }
        });

    // The image whose every position is visited. The other's follow from those and from the taps.
    let visited = if transposed { x } else { y };
    let mut positions = Walk::new(streams).with(layouts[x].shape[0], step(&[(x, 0), (y, 0)]));
    let (mut taps, mut bounds, mut reach) = (Walk::new(streams), Vec::new(), 0);
    for d in 0..size.len() {
        let [pace, gap, margin] = [stride[d], dilation[d], padding[d]].map(|n| n as isize);
        let (by_position, by_tap, start) =
            if transposed { (1, -gap, margin) } else { (pace, gap, -margin) };
        let slide = |mut strides: Vec<isize>, by| {
            strides[STREAMS + d] = by;
            strides
        };
        positions
            .push(layouts[visited].shape[2 + d], slide(step(&[(visited, 2 + d)]), by_position));
        taps.push(size[d], slide(step(&[(w, 2 + d)]), by_tap));
        bounds.push(Bound {
            start,
            step: if transposed { stride[d] } else { 1 },
            size: layouts[LEFT].shape[2 + d],
            stride: layouts[LEFT].strides[2 + d],
        });
        let extent = layouts[y].shape[2 + d].saturating_mul(stride[d]) + size[d] * dilation[d];
        reach = reach.max(extent + layouts[x].shape[2 + d] + padding[d]);
    }

    let (rows, columns, depth) = match kind {
        ConvKind::Forward => (positions, (outs, &out_channel), taps.with(ins, in_channel.clone())),
        ConvKind::InputGrad => {
            (positions, (ins, &in_channel), taps.with(outs, out_channel.clone()))
        }
        ConvKind::WeightGrad => {
            (taps.with(ins, in_channel.clone()), (outs, &out_channel), positions)
        }
    };
    Product {
        inputs,
        packed: None,
        batches: Walk::new(streams).with(groups, group),
        rows,
        columns: Walk::new(streams).with(columns.0, columns.1.clone()),
        depth,
        bounds,
        reach,
    }
}
