//! Weights in blocks of few bits, decoded one value at a time where they are used.

use burnish_ir::{
    DType, Dequantize, Epilogue, Layout, Operand, Precision, QuantizedMatmul, Scheme,
};

use super::elementwise::decode;
use super::epilogue::BoundEpilogue;
use super::math::{from_half, settle};
use super::product::{self, Product};
use super::steps::clamp;
use super::walk::Divisor;
use super::{Array, GpuKernel, LaunchPlan, Operands};
use crate::code::{
    Buffer, Local, Shared, THREADS, Term, Var, barrier, fma, repeat, select, size, when,
};

/// With more rows of `x` than this, a tile of the ordinary product shares each decoded weight.
const FEW_ROWS: usize = 8;
/// The threads that share a dot product.
const LANES: usize = 32;

/// The value at `index` of blocks that lie one after another.
pub fn value(blocks: Buffer, scheme: Scheme, index: Var) -> Var {
    let (values, bytes) = scheme.block();
    let (start, i) = (index / values * bytes, (index % values).to(DType::U32));
    let byte = |at: Var| blocks.load(start + at.to(start.dtype)).to(DType::U32);
    let half = |at: usize| from_half(byte(i.like(at)) | byte(i.like(at + 1)) << 8, DType::F16);
    let float = |q: Var| q.to(DType::I32).to(DType::F32);
    let signed = |byte: Var| float((byte ^ 128) - 128);
    let nibble = |at: usize| byte((i & 15) + at) >> (i >> 4 << 2) & 15;
    let fifth = |at: usize| (byte((i >> 3) + at) >> (i & 7) & 1) << 4;
    // The products are exact, so it does not matter whether the device fuses them with a sum.
    match scheme {
        Scheme::F16 | Scheme::BF16 => decode(blocks.load(index), scheme.dtype()),
        Scheme::Q8_0 => half(0) * signed(byte(i + 2)),
        Scheme::Q4_0 => half(0) * float(nibble(2) - 8),
        Scheme::Q4_1 => half(0) * float(nibble(4)) + half(2),
        Scheme::Q5_0 => half(0) * float((nibble(6) | fifth(2)) - 16),
        Scheme::Q5_1 => half(0) * float(nibble(8) | fifth(4)) + half(2),
        Scheme::Q4K | Scheme::Q5K => {
            let (run, place, has_fifth) = (i >> 5, i & 31, scheme == Scheme::Q5K);
            let [first, second, third] = [4, 8, 12].map(|at| byte((run & 3) + at));
            let six = |top: Var, low: Var| float(select(run.lt(4), top & 63, low | top >> 6 << 4));
            let mut q = byte((run >> 1 << 5) + place + if has_fifth { 48 } else { 16 })
                >> ((run & 1) << 2)
                & 15;
            if has_fifth {
                q = q | (byte(place + 16) >> run & 1) << 4;
            }
            settle(half(0) * six(first, third & 15) * float(q))
                - settle(half(2) * six(second, third >> 4))
        }
        Scheme::Q6K => {
            let (side, quarter) = (i >> 7, i >> 5 & 3);
            let low = byte((side << 6) + (i & 63)) >> (quarter >> 1 << 2) & 15;
            let high = byte((side << 5) + (i & 31) + 128) >> (quarter << 1) & 3;
            settle(half(208) * signed(byte((i >> 4) + 192))) * float((low | high << 4) - 32)
        }
    }
}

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
    if rows > FEW_ROWS {
        let layout = Layout::dense(&[depth, columns], [1, 0].into_iter());
        let factors = [x.clone(), Array { dtype: DType::F32, layout, ..blocks.clone() }];
        let product = Product {
            packed: Some((scheme, blocks)),
            reach: blocks.reach(),
            ..product::matmul(&factors, &y.layout)
        };
        let stored = Epilogue::plain(Operand { dtype: y.dtype, layout: y.layout.clone() });
        return product.plan(plan, Precision::Highest, BoundEpilogue::new(stored, &[], outputs));
    }
    let reach =
        [x.reach(), blocks.reach(), y.reach(), depth * columns].into_iter().fold(0, usize::max);
    plan.kernel(
        "quantized_dots",
        (rows * columns).div_ceil(THREADS / LANES),
        reach,
        |group, thread| {
            let ((x, blocks, y), lane) =
                ((x.buffer(), blocks.buffer(), y.buffer()), thread % LANES);
            // Neighbours take the same row of the weight, which is then read from memory once.
            let (result, valid) = clamp(group * (THREADS / LANES) + thread / LANES, rows * columns);
            let ((column, row), len) = (Divisor::new(rows).divide(result), size(depth));
            let sum = Local::new(0.0.of(DType::F32));
            repeat(size(depth.div_ceil(LANES)), |turn| {
                let (at, within) = clamp(turn * LANES + lane, depth);
                let (input, weight) = (
                    x.load(row * len + at).bitcast(DType::F32),
                    value(blocks, scheme, column * len + at),
                );
                sum.set(select(within, fma(input, weight, sum.get()), sum.get()));
            });
            let sums = Shared::new(DType::F32, THREADS, None);
            sums.store(thread, sum.get());
            barrier();
            when(valid & lane.eq(0), || {
                let total =
                    (1..LANES).fold(sums.load(thread), |total, at| total + sums.load(thread + at));
                y.store(row * size(columns) + column, total.bits());
            });
        },
    );
}
