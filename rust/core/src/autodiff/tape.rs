//! Recording history, and walking it backwards.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use burnish_ir::{Prim, Result, View, bail};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::Value;
use crate::ops::{self, Derivative};
use crate::scope::{self, Context};

/// The tape of `requires_grad` and `backward`. It is open except while it is being walked.
pub(crate) const BACKWARD: u64 = 0;

pub(super) type Tapes = SmallVec<[u64; 2]>;

pub(crate) struct Node {
    /// Greater than that of every node that it was computed from.
    pub id: u64,
    tapes: Tapes,
    /// `None` once `backward` has consumed it.
    step: Mutex<Option<Step>>,
}

#[derive(Clone)]
struct Step {
    /// The primitive and its result. Without one, the node passes on its input, if it has any.
    applied: Option<(Prim, Value)>,
    inputs: Vec<Value>,
}

impl Node {
    fn new(tapes: Tapes, step: Step) -> Arc<Node> {
        Arc::new(Node { id: scope::next_id(), tapes, step: Mutex::new(Some(step)) })
    }

    pub(super) fn identity(tapes: Tapes, input: Option<Value>) -> Arc<Node> {
        Node::new(tapes, Step { applied: None, inputs: input.into_iter().collect() })
    }

    pub(super) fn is_on(&self, tape: u64) -> bool {
        self.tapes.contains(&tape)
    }

    pub(super) fn is_consumed(&self) -> bool {
        self.step.lock().is_none()
    }
}

/// Unwinds a long chain with a list, since recursion would overflow the stack.
impl Drop for Node {
    fn drop(&mut self) {
        let parents = |node: &mut Node| {
            let inputs = node.step.get_mut().take().map(|step| step.inputs).unwrap_or_default();
            inputs.into_iter().filter_map(|input| input.history)
        };
        let mut pending: Vec<Arc<Node>> = parents(self).collect();
        while let Some(node) = pending.pop() {
            if let Some(mut node) = Arc::into_inner(node) {
                pending.extend(parents(&mut node));
            }
        }
    }
}

/// Whether `value` is recorded as a permutation of another's axes.
pub(crate) fn is_transpose(value: &Value) -> bool {
    let permutes = |step: &Step| matches!(step.applied, Some((Prim::View(View::Permute(_)), _)));
    value.history.as_ref().is_some_and(|node| node.step.lock().as_ref().is_some_and(permutes))
}

/// The tapes that `value` is on and that are recording on this thread.
pub(super) fn open_tapes(context: &Context, value: &Value) -> Tapes {
    let is_open = |&tape: &u64| match tape {
        BACKWARD => !context.in_backward,
        _ => context.gradients.iter().any(|scope| scope.id == tape),
    };
    value.history.iter().flat_map(|node| node.tapes.iter().copied()).filter(is_open).collect()
}

/// Gives `output` a history, if an input is on an open tape.
pub(crate) fn record(prim: Prim, inputs: &[&Value], output: Value) -> Value {
    if !output.dtype.is_float() || inputs.iter().all(|input| input.history.is_none()) {
        return output;
    }
    let open: SmallVec<[Tapes; 3]> =
        scope::with(|context| inputs.iter().map(|x| open_tapes(context, x)).collect());
    let mut tapes: Tapes = open.iter().flatten().copied().collect();
    if tapes.is_empty() {
        return output;
    }
    tapes.sort_unstable();
    tapes.dedup();
    // A closed tape's history is left behind, or state carried from step to step would keep it all.
    let saved = |(&input, open): (&&Value, &Tapes)| {
        if open.is_empty() { input.stop_gradient() } else { input.clone() }
    };
    let inputs = inputs.iter().zip(&open).map(saved).collect();
    let step = Step { applied: Some((prim, output.clone())), inputs };
    Value { history: Some(Node::new(tapes, step)), ..output }
}

/// `value` on only those open tapes that `keeps` accepts.
pub(crate) fn restrict(context: &Context, value: Value, keeps: impl Fn(u64) -> bool) -> Value {
    let open = open_tapes(context, &value);
    let kept: Tapes = open.iter().copied().filter(|&tape| keeps(tape)).collect();
    if kept.is_empty() {
        Value { history: None, ..value }
    } else if kept == open {
        value
    } else {
        Value { history: Some(Node::identity(kept, Some(value.clone()))), ..value }
    }
}

fn node_on(value: &Value, tape: u64) -> Option<&Arc<Node>> {
    value.history.as_ref().filter(|node| node.is_on(tape))
}

/// Carries each seed's cotangent back along `tape`, and gives the sums at the nodes where it
/// begins.
pub(super) fn walk(tape: u64, seeds: Vec<(&Value, Value)>) -> Result<FxHashMap<u64, Value>> {
    // The latest node has no reader left, so its sum is complete.
    let mut pending: BTreeMap<u64, (Arc<Node>, Value)> = BTreeMap::new();
    let add =
        |pending: &mut BTreeMap<u64, (Arc<Node>, Value)>, node: &Arc<Node>, cotangent: Value| {
            match pending.entry(node.id) {
                Entry::Vacant(entry) => drop(entry.insert((node.clone(), cotangent))),
                Entry::Occupied(mut entry) => entry.get_mut().1 = entry.get().1.add(&cotangent)?,
            }
            Result::Ok(())
        };
    for (output, cotangent) in seeds {
        node_on(output, tape).map(|node| add(&mut pending, node, cotangent)).transpose()?;
    }

    let mut found = FxHashMap::default();
    while let Some((id, (node, cotangent))) = pending.pop_last() {
        let Some(Step { applied, inputs }) = node.step.lock().clone() else {
            bail!(
                Trace,
                "an earlier `backward` has consumed part of this tensor's history; compute it \
                 again, or add the losses up and call `backward` once"
            );
        };
        let Some((prim, output)) = applied else {
            match inputs.first().and_then(|input| node_on(input, tape)) {
                Some(parent) => add(&mut pending, parent, cotangent)?,
                None => drop(found.insert(id, cotangent)),
            }
            continue;
        };
        let output = Value { history: Some(node), ..output };
        let derivative = Derivative { inputs: &inputs, output: &output, cotangent: &cotangent };
        let wanted: Vec<bool> = inputs.iter().map(|input| node_on(input, tape).is_some()).collect();
        let gradients = ops::pull_back(&prim, &derivative, &wanted)?;
        for (input, gradient) in inputs.iter().zip(gradients) {
            if let (Some(parent), Some(gradient)) = (node_on(input, tape), gradient) {
                debug_assert!(gradient.same_type(input), "{prim:?} gave {gradient} for {input}");
                add(&mut pending, parent, gradient)?;
            }
        }
    }
    Ok(found)
}

/// Frees what `loss` was computed from, bar the leaves and what another tape is on.
pub(super) fn consume(tape: u64, loss: &Value) {
    let mut pending: Vec<Arc<Node>> = node_on(loss, tape).into_iter().cloned().collect();
    let mut seen = FxHashSet::default();
    while let Some(node) = pending.pop() {
        let mut step = node.step.lock();
        let inputs = step.iter().flat_map(|step| &step.inputs);
        let parents = inputs.filter_map(|input| node_on(input, tape));
        pending.extend(parents.filter(|parent| seen.insert(parent.id)).cloned());
        if node.tapes[..] == [tape] && step.as_ref().is_some_and(|step| step.applied.is_some()) {
            *step = None;
        }
    }
}
