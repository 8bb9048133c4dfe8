//! Weights in blocks of few bits, decoded where they are used.

mod blocks;
mod dots;

use burnish_ir::{
    DType, Dequantize, Epilogue, Layout, Operand, Precision, QuantizedMatmul, Scheme,
};

pub use self::blocks::value;
use self::blocks::{STRIP, Strips};
use super::epilogue::BoundEpilogue;
use super::math::to_halves;
use super::product::{self, Product};
use super::{Array, GpuKernel, LaunchPlan, Operands};
use crate::code::TensorCore;

/// With more rows of `x` than this, a tile of the ordinary product shares each decoded weight.
const FEW_ROWS: usize = 8;

impl GpuKernel for Dequantize {
    fn plan(&self, plan: &mut LaunchPlan, launch: &Operands) {
        dequantize(plan, self.scheme, &launch.inputs[0], &launch.outputs[0]);
    }
}

impl GpuKernel for QuantizedMatmul {
    fn plan(&self, plan: &mut LaunchPlan, launch: &Operands) {
        matmul(plan, self.scheme, launch.inputs, launch.outputs);
    }
}

fn dequantize(plan: &mut LaunchPlan, scheme: Scheme, blocks: &Array, output: &Array) {
    plan.for_each(
        "dequantize",
        output.layout.numel(),
        output.reach().max(blocks.reach()),
        |index| {
            output.buffer().store(index, value(blocks.buffer(), scheme, index).bits());
        },
    );
}

fn matmul(plan: &mut LaunchPlan, scheme: Scheme, inputs: &[Array], outputs: &[Array]) {
    let ([x, blocks], [y]) = (inputs, outputs) else { unreachable!("it has these operands") };
    let (rows, depth, columns) = (x.layout.shape[0], x.layout.shape[1], y.layout.shape[1]);
    if rows <= FEW_ROWS {
        return dots::plan(plan, scheme, [x, blocks, y]);
    }
    let layout = Layout::dense(&[depth, columns], [1, 0].into_iter());
    let has_cores =
        plan.capabilities.tensor_core([x.dtype].into_iter(), Precision::Highest).is_some();
    let halves = (has_cores && rows >= TensorCore::TILE[0])
        .then(|| in_halves(plan, scheme, blocks, x.dtype));
    let (weight, packed) = match halves.flatten() {
        Some(halves) => (halves, None),
        None => (Array { dtype: DType::F32, ..blocks.clone() }, Some((scheme, blocks))),
    };
    let offset = if packed.is_some() { 0 } else { weight.layout.offset };
    let factors = [x.clone(), Array { layout: Layout { offset, ..layout }, ..weight }];
    let product = Product { packed, reach: blocks.reach(), ..product::matmul(&factors, &y.layout) };
    let stored = Epilogue::plain(Operand { dtype: y.dtype, layout: y.layout.clone() });
    product.plan(plan, Precision::Highest, BoundEpilogue::new(stored, &[], outputs));
}

/// The weights, rounded to `half` for tensor cores. There are none if they are the other half.
fn in_halves(plan: &mut LaunchPlan, scheme: Scheme, blocks: &Array, half: DType) -> Option<Array> {
    let (values, bytes) = scheme.block();
    if values == 1 {
        return (blocks.dtype == half).then(|| blocks.clone());
    }
    let len = blocks.layout.numel() / bytes * values;
    let halves = plan.scratch(half, len);
    plan.for_each("dequantize_strips", len / STRIP, len.max(blocks.reach()), |strip| {
        let weights = Strips::new(scheme, blocks).load(strip.like(0), strip);
        let words = weights.as_chunks().0.iter().map(|&pair| to_halves(pair, half, true));
        halves.packed(STRIP).store_words(strip * STRIP, &words.collect::<Vec<_>>());
    });
    Some(halves)
}
