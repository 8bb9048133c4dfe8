//! Weights in blocks of few bits, decoded where they are used.

mod blocks;
mod dots;

use burnish_ir::{
    DType, Dequantize, Epilogue, Layout, Operand, Precision, QuantizedMatmul, Scheme,
};

pub use self::blocks::value;
use super::epilogue::BoundEpilogue;
use super::product::{self, Product};
use super::{Array, GpuKernel, LaunchPlan, Operands};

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
    let factors = [x.clone(), Array { dtype: DType::F32, layout, ..blocks.clone() }];
    let product = Product {
        packed: Some((scheme, blocks)),
        reach: blocks.reach(),
        ..product::matmul(&factors, &y.layout)
    };
    let stored = Epilogue::plain(Operand { dtype: y.dtype, layout: y.layout.clone() });
    product.plan(plan, Precision::Highest, BoundEpilogue::new(stored, &[], outputs));
}
