//! Who does a task that others have a kernel for too.

use std::sync::Arc;

use burnish_burn::Strategy;
use burnish_ir::{FastPath, cost};
use cubecl_common::hash::StableHasher;

use super::{LaunchPlan, Operands};
use crate::capabilities::is_limited;
use crate::choices::{Candidate, Contest, Policy};
use crate::device::Gpu;
use crate::native::Routine;
use crate::problem::Problem;
use crate::trust;

/// With fewer flops, a kernel that has to be compiled first cannot save what that costs.
const MIN_TIMED_FLOPS: usize = 1 << 27;

/// Who may do a program's tasks.
#[derive(Clone, Copy, PartialEq)]
pub enum Selection {
    /// As the device's choices have it.
    Best,
    /// Our own kernels, and only those that take operands at any address.
    Portable,
    Only(Candidate),
}

/// Who does a task.
#[derive(Clone)]
pub struct Pick {
    pub task: usize,
    pub candidate: Candidate,
    /// If its candidates have yet to be timed.
    pub contest: Option<Contest>,
}

/// A task as others would do it, and Burn's ways to.
pub type Offer = (Problem, &'static [Strategy]);

/// Has `hand_over` add the task with some candidate, unless it falls to our own kernel.
pub fn plan(
    plan: &mut LaunchPlan,
    launch: &Operands,
    offer: Option<Offer>,
    hand_over: impl Fn(&mut LaunchPlan, Candidate) -> Option<()>,
) -> Option<()> {
    let (preferred, contest) = match (plan.selection, offer) {
        (Selection::Portable, _) | (_, None) => Default::default(),
        (Selection::Only(candidate), _) => (vec![candidate], None),
        (Selection::Best, Some(offer)) => preferences(plan.gpu, launch, offer),
    };
    let taken = preferred.into_iter().find(|&it| hand_over(plan, it).is_some());
    plan.picks.push(Pick { task: plan.task, candidate: taken.unwrap_or(Candidate::Own), contest });
    taken.map(drop)
}

/// The candidates to ask in turn.
fn preferences(
    gpu: &Gpu,
    launch: &Operands,
    (problem, strategies): Offer,
) -> (Vec<Candidate>, Option<Contest>) {
    let (of_burn, path) = (strategies.iter().copied().map(Candidate::Burn), problem.nvidia_path());
    // cuDNN compiles its attention, which has to win before it is used.
    let is_attention = matches!(problem, Problem::Attention(_));
    let is_timed = launch.call.epilogue.as_ref().is_none_or(|it| !it.kernel.can_fail());
    match (trust::tried(), gpu.choices.policy) {
        (Some(FastPath::BurnMatmul(_) | FastPath::BurnConv(_)), _) | (None, Policy::Burn) => {
            return (of_burn.collect(), None);
        }
        (Some(tried), _) => {
            return (Vec::from_iter((tried == path).then_some(Candidate::Nvidia)), None);
        }
        (None, Policy::Own) => return Default::default(),
        // A kernel that can meet a bad index would meet one on scratch memory.
        (None, Policy::Timed) if is_timed => {}
        (None, Policy::Timed | Policy::Rule) => {
            return (Vec::from_iter((!is_attention).then_some(Candidate::Nvidia)), None);
        }
    }
    let is_large = cost::flops(launch.task) >= MIN_TIMED_FLOPS || is_limited("eager-timing");
    let nvidia =
        gpu.native.as_ref().filter(|it| (is_large || !is_attention) && it.offers(&problem));
    let mut candidates = vec![Candidate::Own];
    if nvidia.is_some() {
        candidates.insert(usize::from(is_attention), Candidate::Nvidia);
    }
    candidates.extend(of_burn.filter(|_| is_large));
    if candidates.len() == 1 {
        return Default::default();
    }
    let operands = launch.inputs.iter().chain(launch.outputs);
    let operands: Vec<_> =
        operands.map(|it| (it.dtype, &it.layout.shape, &it.layout.strides)).collect();
    let steps = launch.call.epilogue.as_ref().map(|epilogue| &epilogue.kernel.steps);
    let identity =
        (format!("{:?} {steps:?}", launch.call.op), operands, nvidia.map(|it| it.build_for(path)));
    let contest = Contest { key: StableHasher::hash_one(&identity), candidates };
    match gpu.choices.winner(&contest) {
        Some(winner) => (vec![winner], None),
        None => (vec![contest.candidates[0]], Some(contest)),
    }
}

/// NVIDIA's way to solve `problem`, if it has one that is to be trusted.
pub fn nvidia(gpu: &Gpu, problem: &Problem) -> Option<Arc<dyn Routine>> {
    let (native, path) =
        (gpu.native.as_ref().filter(|it| it.offers(problem))?, problem.nvidia_path());
    let prepare = || gpu.submit(|client| Ok(native.prepare(client, problem))).ok()?;
    // Some cards have no such attention, which is not worth a warning.
    if matches!(problem, Problem::Attention(_)) {
        prepare()?;
    }
    gpu.allows(path).then(prepare)?.inspect(|_| trust::note_use(path))
}
