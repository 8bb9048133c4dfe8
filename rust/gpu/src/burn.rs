//! Which of Burn's kernels suit a problem on a device.

use burnish_burn::{Convolution, Direction, Operand, Operation, Strategy};
use burnish_ir::{ConvKind, DType, Layout, Precision};

use crate::capabilities::Capabilities;
use crate::code::{Narrow, Variant, element};
use crate::device::Gpu;
use crate::problem::{ConvProblem, MatmulProblem, Matrix, Problem};

/// A kernel of fewer groups leaves most of a device idle, and takes that much longer.
const BUSY_GROUPS: usize = 32;

pub struct BurnKernel {
    pub variant: Variant,
    pub launch: burnish_burn::Launch,
}

/// The few that are worth trying on factors of `dtype`, the likeliest first.
pub fn strategies(device: Capabilities, dtype: DType, precision: Precision) -> &'static [Strategy] {
    let has_cores = device.tensor_core([dtype].into_iter(), precision).is_some();
    match has_cores && device.has_one_subgroup_size {
        true if device.is_ampere => &[Strategy::AsyncMma, Strategy::Mma],
        true => &[Strategy::Cmma, Strategy::OrderedCmma],
        false if dtype != DType::F32 => &[],
        false if device.has_float32_matrices => &[Strategy::Cmma, Strategy::Unit],
        false => &[Strategy::Unit, Strategy::DoubleUnit],
    }
}

/// The kernel for `problem`, which is so much `work`, unless `strategy` declines it.
pub fn kernel(gpu: &Gpu, problem: &Problem, strategy: Strategy, work: usize) -> Option<BurnKernel> {
    let (name, (operation, operands)) = match problem {
        Problem::Matmul(problem) => ("burn_matmul", matmul(problem)),
        Problem::Conv(problem) => ("burn_convolution", convolution(problem)),
        Problem::Attention(_) => return None,
    };
    let launch = gpu.burn()?.launch(&operation, &operands, strategy)?;
    let groups: usize = launch.grid.iter().map(|&count| count as usize).product();
    // It cannot be cut into several submissions.
    let duration = work.saturating_mul(BUSY_GROUPS.div_ceil(groups));
    let variant = Variant::of_burn(name, launch.kernel.clone());
    (gpu.submissions.parts(duration) == 1).then_some(BurnKernel { variant, launch })
}

fn operand(dtype: DType, shape: &[usize], strides: &[usize]) -> Operand {
    let element = match dtype {
        DType::F16 => Narrow::F16.element(),
        DType::BF16 => Narrow::BF16.element(),
        _ => element(dtype),
    };
    Operand { element, shape: shape.to_vec(), strides: strides.to_vec() }
}

fn contiguous(dtype: DType, shape: &[usize]) -> Operand {
    let strides: Vec<_> = Layout::contiguous(shape).strides.iter().map(|&n| n as usize).collect();
    operand(dtype, shape, &strides)
}

fn matmul(problem: &MatmulProblem) -> (Operation, [Operand; 3]) {
    let &MatmulProblem { batches, sizes: [rows, depth, columns], dtype, result, .. } = problem;
    let factor = |Matrix { by_rows, pitch, batch_stride }, rows: usize, columns: usize| {
        let (whole, down, across) =
            if by_rows { (rows * pitch, pitch, 1) } else { (columns * pitch, 1, pitch) };
        let batch_stride = if batches == 1 { whole } else { batch_stride };
        operand(dtype, &[batches, rows, columns], &[batch_stride, down, across])
    };
    let ([left, right], result) = (problem.factors, contiguous(result, &[batches, rows, columns]));
    (Operation::Matmul, [factor(left, rows, depth), factor(right, depth, columns), result])
}

fn convolution(
    ConvProblem { conv, shapes, dtype, result }: &ConvProblem,
) -> (Operation, [Operand; 3]) {
    let [x, w, y] = shapes.map(|[outer, channels, height, width]| [outer, height, width, channels]);
    let (direction, [a, b, c]) = match conv.kind {
        ConvKind::Forward => (Direction::Forward, [x, w, y]),
        ConvKind::InputGrad => (Direction::InputGrad, [y, w, x]),
        ConvKind::WeightGrad => (Direction::WeightGrad, [x, y, w]),
    };
    let window = [&conv.window.stride, &conv.window.padding, &conv.window.dilation];
    let [stride, padding, dilation] = window.map(|pair| [pair[0], pair[1]]);
    let how = Convolution { direction, stride, padding, dilation, groups: x[3] / w[3] };
    let operands = [contiguous(*dtype, &a), contiguous(*dtype, &b), contiguous(*result, &c)];
    (Operation::Convolution(how), operands)
}
