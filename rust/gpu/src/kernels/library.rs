//! Handing a product to NVIDIA's libraries or to Burn, with our own kernels before and after it.

use burnish_ir::{Conv, DType, Epilogue, FastPath, KernelOp, Layout, Operand, Precision, cost};

use super::epilogue::BoundEpilogue;
use super::walk::Walk;
use super::{Array, LaunchPlan, Operands, candidates};
use crate::burn;
use crate::choices::Candidate;
use crate::code::Binding;
use crate::launch::{BurnStep, LibraryStep, Step};
use crate::native::OPERAND_ALIGNMENT;
use crate::problem::{ConvProblem, MatmulProblem, Matrix, Problem};

/// With fewer multiply-adds, the launches that our own epilogue saves are worth more.
const MIN_WORK: usize = 1 << 20;
/// The libraries count in 32 bits.
pub const MAX_REACH: usize = i32::MAX as usize;

/// Adds the product, unless it falls to our own kernel.
pub fn plan(plan: &mut LaunchPlan, launch: &Operands) -> Option<()> {
    let offer = Handover::new(launch, true).map(|Handover { problem, precision, .. }| {
        (problem, burn::strategies(plan.capabilities, launch.inputs[0].dtype, precision))
    });
    candidates::plan(plan, launch, offer, |plan, candidate| hand_over(plan, launch, candidate))
}

/// What another's kernel does of a task, and what is left.
struct Handover {
    problem: Problem,
    precision: Precision,
    /// That of the sums.
    layout: Layout,
    /// The input that it adds.
    bias: Option<usize>,
    rest: Epilogue,
}

impl Handover {
    fn new(launch: &Operands, takes_bias: bool) -> Option<Handover> {
        let (op, factors, result) =
            (&launch.call.op, &launch.inputs[..2], &launch.epilogue().result);
        let (dtype, is_large) = (factors[0].dtype, |reach: usize| reach > MAX_REACH);
        if dtype == DType::F64
            || factors[1].dtype != dtype
            || is_large(result.layout.numel())
            || factors.iter().map(Array::reach).any(is_large)
        {
            return None;
        }
        // A 16-bit result is rounded only once, so whatever comes before that is the library's work.
        let (mut rest, mut bias) = (launch.epilogue().clone(), None);
        if takes_bias && matches!(op, KernelOp::Matmul(_)) {
            let fits = |bias: &Operand| bias.dtype == dtype && is_aligned(dtype, &bias.layout);
            bias = rest.take_bias(&launch.task.inputs, result.layout.shape.len() - 1, fits);
        }
        if dtype != result.dtype && !rest.take_rounding(|rounded| rounded == dtype) {
            (rest, bias) = (launch.epilogue().clone(), None);
        }
        let (sums, layout) = (rest.result.dtype, &result.layout);
        let (problem, precision, layout) = match op {
            KernelOp::Matmul(how) => {
                let problem = matmul(factors, layout, sums, bias.is_some(), how.precision)?;
                (problem, how.precision, layout.clone())
            }
            KernelOp::Conv(conv) => {
                let problem = convolution(conv, factors, layout, sums)?;
                (problem, conv.precision, Layout::channels_last(&layout.shape))
            }
            _ => unreachable!("{op:?} is no product"),
        };
        Some(Handover { problem, precision, layout, bias, rest })
    }
}

/// Adds nothing if `candidate` declines.
fn hand_over(plan: &mut LaunchPlan, launch: &Operands, candidate: Candidate) -> Option<()> {
    let Handover { problem, layout, bias, rest, .. } =
        Handover::new(launch, candidate == Candidate::Nvidia)?;
    let (gpu, dtype) = (plan.gpu, launch.inputs[0].dtype);
    // The workspace, if it takes one, and what makes its step.
    let (workspace, step): (_, Box<dyn FnOnce(Vec<Binding>) -> Step>) = match candidate {
        Candidate::Own => return None,
        Candidate::Nvidia => {
            let routine = candidates::nvidia(gpu, &problem)?;
            let bytes = routine.workspace_bytes().max(1);
            (Some(bytes), Box::new(|bindings| Step::Library(LibraryStep { routine, bindings })))
        }
        Candidate::Burn(strategy) => {
            let path = if matches!(problem, Problem::Conv(_)) {
                FastPath::BurnConv
            } else {
                FastPath::BurnMatmul
            };
            let work = cost::work(launch.task);
            let kernel =
                burn::kernel(gpu, &problem, strategy, work).filter(|_| plan.trusts(path(dtype)))?;
            (None, Box::new(move |bindings| Step::Burn(BurnStep { kernel, bindings, work })))
        }
    };

    let mut arrays = launch.inputs[..2].to_vec();
    for factor in arrays.iter_mut().filter(|_| matches!(problem, Problem::Conv(_))) {
        let layout = Layout::channels_last(&factor.layout.shape);
        if !(factor.layout.same_strides(&layout) && factor.is_aligned()) {
            *factor = plan.laid_out(factor, layout);
        }
    }
    let is_done = rest.is_plain(&launch.task.outputs)
        && layout.same_strides(&launch.epilogue().result.layout)
        && launch.outputs[0].is_aligned()
        && plan.guarded.is_empty();
    arrays.push(match is_done {
        true => launch.outputs[0].clone(),
        false => {
            Array { layout: layout.clone(), ..plan.scratch(rest.result.dtype, layout.numel()) }
        }
    });
    arrays.extend(workspace.map(|bytes| plan.scratch(DType::U8, bytes)));
    arrays.extend(bias.map(|at| launch.inputs[at].clone()));
    let bindings = arrays.iter().enumerate().map(|(at, array)| array.binding(matches!(at, 2 | 3)));
    plan.steps.push(step(bindings.collect()));
    if !is_done {
        BoundEpilogue::new(rest, launch.inputs, launch.outputs).plan(plan, arrays.swap_remove(2));
    }
    Some(())
}

pub fn is_aligned(dtype: DType, layout: &Layout) -> bool {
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
            (fits && array.is_aligned()).then_some(Matrix { by_rows, pitch, batch_stride })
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

fn convolution(conv: &Conv, factors: &[Array], result: &Layout, sums: DType) -> Option<Problem> {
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
    let problem = ConvProblem { conv: conv.clone(), shapes, dtype: factors[0].dtype, result: sums };
    (is_even(0) && is_even(1) && work >= MIN_WORK).then_some(Problem::Conv(problem))
}
