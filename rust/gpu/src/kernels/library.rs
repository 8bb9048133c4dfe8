//! Handing a product to the vendor's library, with our own kernels before and after it.

use burnish_ir::{Conv, DType, FastPath, KernelOp, Layout, Operand, Precision};

use super::epilogue::BoundEpilogue;
use super::walk::Walk;
use super::{Array, LaunchPlan, Operands};
use crate::launch::{LibraryStep, Step};
use crate::native::{ConvProblem, MatmulProblem, Matrix, OPERAND_ALIGNMENT, Problem};

/// With fewer multiply-adds, the launches that our own epilogue saves are worth more.
const MIN_WORK: usize = 1 << 20;
/// The libraries count in 32 bits.
const MAX_REACH: usize = i32::MAX as usize;

/// Adds the product, unless no library takes it.
pub fn plan(plan: &mut LaunchPlan, launch: &Operands) -> Option<()> {
    let (op, factors, result) = (&launch.call.op, &launch.inputs[..2], &launch.epilogue().result);
    let (gpu, dtype) = (plan.gpu, factors[0].dtype);
    let is_large = |reach: usize| reach > MAX_REACH;
    if !plan.has_libraries
        || dtype == DType::F64
        || factors[1].dtype != dtype
        || is_large(result.layout.numel())
        || factors.iter().map(Array::reach).any(is_large)
    {
        return None;
    }
    // A 16-bit result is rounded only once, so whatever comes before that is the library's work.
    let (mut rest, mut bias) = (launch.epilogue().clone(), None);
    if let KernelOp::Matmul(_) = op {
        let fits = |bias: &Operand| bias.dtype == dtype && is_aligned(dtype, &bias.layout);
        bias = rest.take_bias(&launch.task.inputs, result.layout.shape.len() - 1, fits);
    }
    if dtype != result.dtype && !rest.take_rounding(|rounded| rounded == dtype) {
        (rest, bias) = (launch.epilogue().clone(), None);
    }
    let sums = rest.result.dtype;
    let (problem, layout) = match op {
        KernelOp::Matmul(how) => (
            matmul(factors, &result.layout, sums, bias.is_some(), how.precision)?,
            result.layout.clone(),
        ),
        KernelOp::Conv(conv) if sums == dtype => (
            convolution(conv, factors, &result.layout)?,
            Layout::channels_last(&result.layout.shape),
        ),
        _ => return None,
    };
    let path = match problem {
        Problem::Matmul(_) => FastPath::CublasLt(dtype),
        Problem::Conv(_) => FastPath::Cudnn(dtype),
    };
    let native =
        gpu.native.as_ref().filter(|native| native.offers(&problem) && gpu.allows(path))?;
    let routine = gpu.submit(|client| Ok(native.prepare(client, &problem))).ok()??;
    crate::trust::note_use(path);

    let mut arrays = factors.to_vec();
    for factor in arrays.iter_mut().filter(|_| matches!(op, KernelOp::Conv(_))) {
        let layout = Layout::channels_last(&factor.layout.shape);
        if !(factor.layout.same_strides(&layout) && is_aligned(dtype, &factor.layout)) {
            *factor = plan.laid_out(factor, layout);
        }
    }
    let is_done = rest.is_plain(&launch.task.outputs) && layout.same_strides(&result.layout);
    arrays.push(match is_done {
        true => launch.outputs[0].clone(),
        false => Array { layout: layout.clone(), ..plan.scratch(sums, layout.numel()) },
    });
    arrays.push(plan.scratch(DType::U8, routine.workspace_bytes().max(1)));
    arrays.extend(bias.map(|at| launch.inputs[at].clone()));
    let bindings = arrays.iter().enumerate().map(|(at, array)| array.binding(matches!(at, 2 | 3)));
    plan.steps.push(Step::Library(LibraryStep { routine, bindings: bindings.collect() }));
    if !is_done {
        BoundEpilogue::new(rest, launch.inputs, launch.outputs).plan(plan, arrays.swap_remove(2));
    }
    Some(())
}

fn is_aligned(dtype: DType, layout: &Layout) -> bool {
    (layout.offset.unsigned_abs() * dtype.size()).is_multiple_of(OPERAND_ALIGNMENT)
}

fn matmul(
    factors: &[Array],
    c: &Layout,
    result: DType,
    has_bias: bool,
    precision: Precision,
) -> Option<Problem> {
    let row = c.shape.len() - 2;
    let matrix = |array: &Array| {
        let Layout { shape, strides, .. } = &array.layout;
        let batches =
            (0..row).fold(Walk::new(1), |walk, axis| walk.with(shape[axis], [strides[axis]]));
        let lies = |by_rows: bool| {
            let (outer, inner) = if by_rows { (row, row + 1) } else { (row + 1, row) };
            let pitch = if shape[outer] == 1 {
                shape[inner]
            } else {
                usize::try_from(strides[outer]).ok()?
            };
            let batch_stride = usize::try_from(batches.stride(0)?).ok()?;
            let fits = (shape[inner] == 1 || strides[inner] == 1) && pitch >= shape[inner];
            (fits && is_aligned(array.dtype, &array.layout)).then_some(Matrix {
                by_rows,
                pitch,
                batch_stride,
            })
        };
        lies(true).or_else(|| lies(false))
    };
    let sizes = [c.shape[row], factors[0].layout.shape[row + 1], c.shape[row + 1]];
    let (batches, dtype) = (c.shape[..row].iter().product(), factors[0].dtype);
    let factors = [matrix(&factors[0])?, matrix(&factors[1])?];
    (c.numel() * sizes[1] >= MIN_WORK).then_some(Problem::Matmul(MatmulProblem {
        batches,
        sizes,
        factors,
        dtype,
        result,
        has_bias,
        precision,
    }))
}

fn convolution(conv: &Conv, factors: &[Array], result: &Layout) -> Option<Problem> {
    let layouts = conv.roles([&factors[0].layout, &factors[1].layout, result]);
    let [x, w, y] = layouts.map(|layout| <[usize; 4]>::try_from(&layout.shape[..]).ok());
    let (shapes @ [x, w, y], window) = ([x?, w?, y?], &conv.window);
    let is_even = |d: usize| {
        let room =
            (x[2 + d] + 2 * window.padding[d]).checked_sub((w[2 + d] - 1) * window.dilation[d] + 1);
        let is_small =
            [&window.stride, &window.dilation, &window.padding].iter().all(|it| it[d] < 1 << 16);
        is_small && room.map(|room| room / window.stride[d] + 1) == Some(y[2 + d])
    };
    let work = y.iter().chain(&w[1..]).fold(1, |work: usize, &size| work.saturating_mul(size));
    (is_even(0) && is_even(1) && work >= MIN_WORK)
        .then(|| Problem::Conv(ConvProblem { conv: conv.clone(), shapes, dtype: factors[0].dtype }))
}
