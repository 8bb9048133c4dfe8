//! Handing a product to the vendor's library, with our own kernels before and after it.

use std::sync::Arc;

use burnish_ir::{Conv, ConvKind, DType, FastPath, Fused, Layout, Op, Precision};

use super::ending::Ending;
use super::walk::Walk;
use super::{Array, LaunchPlan, fused};
use crate::launch::{LibraryStep, Step};
use crate::native::{ConvProblem, MatmulProblem, Matrix, OPERAND_ALIGNMENT, Problem};

/// With fewer multiply-adds, the launches that our own epilogue saves are worth more.
const MIN_WORK: usize = 1 << 20;
/// The libraries count in 32 bits.
const MAX_REACH: usize = i32::MAX as usize;

/// Adds the product, unless no library takes it.
pub fn plan(plan: &mut LaunchPlan, op: &Op, factors: &[Array], ending: Ending) -> Option<()> {
    let (gpu, dtype, result) = (plan.gpu, factors[0].dtype, ending.result);
    let is_large = |reach: usize| reach > MAX_REACH;
    if !plan.has_libraries
        || dtype == DType::F64
        || factors[1].dtype != dtype
        || is_large(result.layout.numel())
        || factors.iter().map(Array::reach).any(is_large)
    {
        return None;
    }
    // A half is rounded only once, so whatever comes before that has to be the library's work.
    let bias = ending.bias.map(|(bias, _)| bias);
    let takes_bias =
        matches!(op, Op::Matmul(..)) && bias.is_some_and(|it| it.dtype == dtype && is_aligned(it));
    let is_final = result.dtype == dtype && (bias.is_none() || takes_bias);
    let (bias, sums) = (bias.filter(|_| is_final), if is_final { dtype } else { DType::F32 });
    let (problem, layout) = match op {
        &Op::Matmul(precision, _) => (
            matmul(factors, &result.layout, sums, bias.is_some(), precision)?,
            result.layout.clone(),
        ),
        Op::Conv(kind, conv, _) if sums == dtype => (
            convolution(*kind, conv, factors, &result.layout)?,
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
    for factor in arrays.iter_mut().filter(|_| matches!(op, Op::Conv(..))) {
        let layout = Layout::channels_last(&factor.layout.shape);
        if !(factor.layout.same_strides(&layout) && is_aligned(factor)) {
            let (kernel, copy) =
                (Fused::copy(&layout.shape, dtype, dtype), plan.scratch(dtype, layout.numel()));
            let given = std::mem::replace(factor, Array { layout, ..copy });
            fused::plan(plan, &kernel, &[given], std::slice::from_ref(factor));
        }
    }
    let rest = Ending { bias: ending.bias.filter(|_| bias.is_none()), ..ending };
    let is_done = rest.is_plain() && sums == result.dtype && layout.same_strides(&result.layout);
    arrays.push(match is_done {
        true => ending.outputs[0].clone(),
        false => Array { layout: layout.clone(), ..plan.scratch(sums, layout.numel()) },
    });
    arrays.push(plan.scratch(DType::U8, routine.workspace_bytes().max(1)));
    arrays.extend(bias.cloned());
    let bindings = arrays.iter().enumerate().map(|(at, array)| array.binding(matches!(at, 2 | 3)));
    plan.steps.push(Step::Library(LibraryStep { routine, bindings: bindings.collect() }));
    if !is_done {
        rest.after(arrays.swap_remove(2)).plan(plan);
    }
    Some(())
}

fn is_aligned(array: &Array) -> bool {
    (array.layout.offset.unsigned_abs() * array.dtype.size()).is_multiple_of(OPERAND_ALIGNMENT)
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
            (fits && is_aligned(array)).then_some(Matrix { by_rows, pitch, batch_stride })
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

fn convolution(
    kind: ConvKind,
    conv: &Arc<Conv>,
    factors: &[Array],
    result: &Layout,
) -> Option<Problem> {
    let (a, b) = (&factors[0].layout, &factors[1].layout);
    let [x, w, y] = match kind {
        ConvKind::Forward => [a, b, result],
        ConvKind::InputGrad => [result, b, a],
        ConvKind::WeightGrad => [a, result, b],
    }
    .map(|layout| <[usize; 4]>::try_from(&layout.shape[..]).ok());
    let (shapes @ [x, w, y], window) = ([x?, w?, y?], &conv.window);
    let is_even = |d: usize| {
        let room =
            (x[2 + d] + 2 * window.padding[d]).checked_sub((w[2 + d] - 1) * window.dilation[d] + 1);
        let is_small =
            [&window.stride, &window.dilation, &window.padding].iter().all(|it| it[d] < 1 << 16);
        is_small && room.map(|room| room / window.stride[d] + 1) == Some(y[2 + d])
    };
    let work = y.iter().chain(&w[1..]).fold(1, |work: usize, &size| work.saturating_mul(size));
    (is_even(0) && is_even(1) && work >= MIN_WORK).then(|| {
        Problem::Conv(ConvProblem { kind, conv: conv.clone(), shapes, dtype: factors[0].dtype })
    })
}
