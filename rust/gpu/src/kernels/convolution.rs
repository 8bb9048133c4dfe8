//! Convolution of any rank, in all three directions, as a product.
//!
//! The left factor is the operand that the window slides over. Its positions depend on both a row
//! and the depth, and fall outside it where there is padding.

use burnish_ir::{Conv, ConvKind, Layout, Use, Window};

use super::product::{Bound, LEFT, Product, RESULT, RIGHT, STREAMS};
use super::walk::Walk;
use super::{Array, GpuKernel, LaunchPlan, Operands, depthwise, library};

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
        if self.kind != ConvKind::WeightGrad && depthwise::suits(&product(self, &factors, result)) {
            // The weight's channels go innermost, as the image's are.
            let shape = &factors[RIGHT].layout.shape;
            let layout = Layout::dense(shape, (1..shape.len()).chain([0]));
            factors[RIGHT] = plan.laid_out(&factors[RIGHT], layout);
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
