//! Handing attention's output to cuDNN, where there is no mask but the causal one.

use burnish_ir::{Attention, DType, Fused, Layout};

use super::{KEY, QUERY, VALUE};
use crate::choices::Candidate;
use crate::code::{Term, select};
use crate::kernels::library::MAX_REACH;
use crate::kernels::walk::Walk;
use crate::kernels::{Array, LaunchPlan, Operands, candidates, fused};
use crate::launch::{LibraryStep, Step};
use crate::native::OPERAND_ALIGNMENT;
use crate::problem::{AttentionProblem, Problem};

/// Adds it, unless it falls to our own kernels.
pub(super) fn plan(plan: &mut LaunchPlan, how: Attention, launch: &Operands) -> Option<()> {
    let problem = || problem(how, launch).filter(|_| launch.call.results[0] == 0);
    let offer = problem().filter(|_| plan.capabilities.is_ampere).map(|it| (it, &[][..]));
    candidates::plan(plan, launch, offer, |plan, candidate| {
        let problem = problem().filter(|_| candidate == Candidate::Nvidia)?;
        let routine = candidates::nvidia(plan.gpu, &problem)?;
        let (half, output) = (launch.inputs[QUERY].dtype, &launch.outputs[0]);
        let rows = output.layout.numel() / output.layout.shape.last()?;
        let written = match is_direct(output, half) {
            true => output.clone(),
            false => Array { layout: dense(output), ..plan.scratch(half, output.layout.numel()) },
        };
        let logarithms = plan.scratch(DType::F32, rows);
        let workspace = plan.scratch(DType::U8, routine.workspace_bytes().max(1));
        let reads = launch.inputs[..=VALUE].iter().map(|it| it.binding(false));
        let writes = [&written, &logarithms, &workspace].map(|it| it.binding(true));
        plan.steps
            .push(Step::Library(LibraryStep { routine, bindings: reads.chain(writes).collect() }));
        if written.source != output.source {
            let copy = Fused::copy(&output.layout.shape, half, output.dtype);
            fused::plan(plan, &copy, &[written], &launch.outputs[..1]);
        }
        launch.outputs[1..].iter().for_each(|to| statistics(plan, &logarithms, to));
        Some(())
    })
}

/// With no mask to make scores huge, the logarithm can be the shift, and the share is 1.
fn statistics(plan: &mut LaunchPlan, logarithms: &Array, to: &Array) {
    let axes = to.layout.shape.iter().zip(&to.layout.strides);
    let walk = axes.fold(Walk::new(1), |walk, (&size, &stride)| walk.with(size, [stride]));
    plan.for_each("attention_statistics", walk.len(), to.reach(), |index| {
        let (logarithm, one) = (logarithms.buffer().load(index / 2), 1.0.of(DType::F32).bits());
        to.buffer().store(walk.offsets(index)[0], select((index % 2).eq(0), logarithm, one));
    });
}

fn dense(array: &Array) -> Layout {
    Layout::contiguous(&array.layout.shape)
}

/// Whether cuDNN can take it as it is.
fn is_direct(array: &Array, half: DType) -> bool {
    array.dtype == half && array.is_aligned() && tensor(&array.layout).is_some()
}

fn tensor(layout: &Layout) -> Option<[[i64; 4]; 2]> {
    let missing = 4usize.checked_sub(layout.shape.len())?;
    let mut axes = [(1, layout.span().1.abs_diff(layout.span().0) as i64); 4];
    for (axis, (&size, &stride)) in
        axes[missing..].iter_mut().zip(layout.shape.iter().zip(&layout.strides))
    {
        if size > 1 {
            *axis = (size as i64, stride as i64);
        }
    }
    let (run, [outer @ .., (width, pace)]) = (OPERAND_ALIGNMENT as i64 / 2, axes);
    let is_aligned = outer.iter().all(|&(_, stride)| stride > 0 && stride % run == 0);
    (is_aligned && pace == 1 && width % run == 0)
        .then(|| [axes.map(|it| it.0), axes.map(|it| it.1)])
}

fn problem(how: Attention, launch: &Operands) -> Option<Problem> {
    let (pattern, dtype, output) = (how.pattern?, launch.inputs[QUERY].dtype, &launch.outputs[0]);
    let suits = |array: &Array| is_direct(array, dtype) && array.reach() <= MAX_REACH;
    if dtype.size() != 2 || how.softcap.is_some() || !launch.inputs[..=VALUE].iter().all(suits) {
        return None;
    }
    let [q, k, v] = [QUERY, KEY, VALUE].map(|at| tensor(&launch.inputs[at].layout));
    let o = if is_direct(output, dtype) { tensor(&output.layout) } else { tensor(&dense(output)) };
    Some(Problem::Attention(AttentionProblem {
        tensors: [q?, k?, v?, o?],
        dtype,
        scale: how.scale,
        pattern,
    }))
}
