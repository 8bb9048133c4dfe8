//! Recording history.

use std::sync::Arc;

use burnish_ir::{Prim, Result, Size, View};
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::scope::{self, Context};
use crate::{Value, batch};

/// The tape of `requires_grad` and `backward`. It is open except while it is being walked.
pub(crate) const BACKWARD: u64 = 0;

pub(super) type Tapes = SmallVec<[u64; 2]>;

pub(crate) struct Node {
    /// Greater than that of every node that it was computed from.
    pub id: u64,
    pub(super) tapes: Tapes,
    /// `None` once `backward` has consumed it.
    pub(super) step: Mutex<Option<Step>>,
}

#[derive(Clone)]
pub(super) struct Step {
    pub kind: Kind,
    pub inputs: Vec<Value>,
}

#[derive(Clone)]
pub(super) enum Kind {
    /// It passes on the first of its inputs that is on the tape, if one is.
    Identity,
    /// Another thread has computed it from values on the tape, and recorded nothing.
    Cut,
    /// A primitive, and its result.
    Prim(Prim<Size>, Value),
    /// An operation with several results, and those results.
    MultiVjp(Arc<dyn MultiVjp>, Arc<[Value]>),
    /// One result of the vjp node that its first input carries. The second input is that result
    /// with any history that it has besides.
    Part(usize),
}

/// The derivative of an operation with several results.
pub(crate) trait MultiVjp: Send + Sync {
    /// The cotangent of each wanted input. `None` stands for zeros, both given and returned.
    fn pull_back(
        &self,
        inputs: &[Value],
        outputs: &[Value],
        cotangents: &[Option<Value>],
        wanted: &[bool],
    ) -> Result<Vec<Option<Value>>>;

    /// Which inputs the `given` results were computed from, if not all.
    fn sources(&self, _given: &[bool]) -> Option<Vec<bool>> {
        None
    }

    /// What it has saved besides its inputs and outputs.
    fn residuals(&self) -> Option<&Mutex<Vec<Value>>> {
        None
    }
}

impl Node {
    fn new(tapes: Tapes, kind: Kind, inputs: Vec<Value>) -> Arc<Node> {
        Arc::new(Node {
            id: scope::next_id(),
            tapes,
            step: Mutex::new(Some(Step { kind, inputs })),
        })
    }

    pub(super) fn identity(tapes: Tapes, input: Option<Value>) -> Arc<Node> {
        Node::new(tapes, Kind::Identity, input.into_iter().collect())
    }

    pub(super) fn is_on(&self, tape: u64) -> bool {
        self.tapes.contains(&tape)
    }

    pub(super) fn is_consumed(&self) -> bool {
        self.step.lock().is_none()
    }

    /// Calls `f` on each value that it has saved for its derivative.
    pub fn for_each_saved(&self, mut f: impl FnMut(&mut Value)) {
        let mut step = self.step.lock();
        let Some(Step { kind, inputs }) = step.as_mut() else { return };
        inputs.iter_mut().for_each(&mut f);
        match kind {
            Kind::Prim(_, output) => f(output),
            Kind::MultiVjp(vjp, outputs) => {
                Arc::make_mut(outputs).iter_mut().for_each(&mut f);
                if let Some(residuals) = vjp.residuals() {
                    residuals.lock().iter_mut().for_each(f);
                }
            }
            Kind::Identity | Kind::Cut | Kind::Part(_) => {}
        }
    }
}

/// Unwinds a long chain with a list, since recursion would overflow the stack.
impl Drop for Node {
    fn drop(&mut self) {
        let release = |node: &mut Node, pending: &mut Vec<Arc<Node>>| {
            let Some(Step { kind, inputs }) = node.step.get_mut().take() else { return };
            // The kind may hold the inputs' histories too, so it goes while they are still held.
            drop(kind);
            for mut input in inputs {
                pending.extend(input.history.take());
            }
        };
        let mut pending = Vec::new();
        release(self, &mut pending);
        while let Some(node) = pending.pop() {
            if let Some(mut node) = Arc::into_inner(node) {
                release(&mut node, &mut pending);
            }
        }
    }
}

/// Whether `value` is recorded as a permutation of another's axes.
pub(crate) fn is_transpose(value: &Value) -> bool {
    let permutes = |step: &Step| matches!(step.kind, Kind::Prim(Prim::View(View::Permute(_)), _));
    value.history.as_ref().is_some_and(|node| node.step.lock().as_ref().is_some_and(permutes))
}

/// The tapes that `value` is on and that are recording on this thread.
pub(super) fn open_tapes(context: &Context, value: &Value) -> Tapes {
    let is_open = |&tape: &u64| match tape {
        BACKWARD => !context.in_backward,
        _ => context.has(tape),
    };
    value.history.iter().flat_map(|node| node.tapes.iter().copied()).filter(is_open).collect()
}

fn sorted(mut tapes: Tapes) -> Tapes {
    tapes.sort_unstable();
    tapes.dedup();
    tapes
}

/// The tapes that record an operation on `inputs`, from the outermost. Those outside a `vmap` that
/// batches it record the operations on the whole batch instead.
pub(crate) fn recording_tapes(inputs: &[&Value]) -> Tapes {
    if inputs.iter().all(|input| input.history.is_none()) {
        return Tapes::new();
    }
    let level = inputs.iter().filter_map(|input| batch::level_of(input)).max();
    let open = |context: &mut Context| {
        let tapes = inputs.iter().flat_map(|input| open_tapes(context, input));
        tapes.filter(|&tape| Some(tape) > level).collect()
    };
    sorted(scope::with(open))
}

/// A closed tape's history is left behind, or state carried from step to step would keep it all.
fn saved(inputs: &[&Value]) -> Vec<Value> {
    let keep = |context: &Context, input: &Value| {
        if open_tapes(context, input).is_empty() { input.detached() } else { input.clone() }
    };
    scope::with(|context| inputs.iter().map(|input| keep(context, input)).collect())
}

/// Gives `output` a history, if an input is on an open tape.
pub(crate) fn record(prim: Prim<Size>, inputs: &[&Value], output: Value) -> Value {
    let tapes = if output.dtype.is_float() { recording_tapes(inputs) } else { Tapes::new() };
    if tapes.is_empty() {
        return output;
    }
    let (mut inputs, mut result) = (saved(inputs), output.clone());
    // These only move or round elements, so their derivatives need none, bar the indices. Keeping them would
    // keep every version of a tensor that a loop writes to.
    if matches!(
        prim,
        Prim::View(_) | Prim::Cast | Prim::Update(_) | Prim::Gather { .. } | Prim::Scatter(_)
    ) {
        for value in inputs.iter_mut().chain([&mut result]).filter(|it| it.dtype.is_float()) {
            *value = value.without_elements();
        }
    }
    let node = Node::new(tapes, Kind::Prim(prim, result), inputs);
    Value { history: Some(node), ..output }
}

/// Puts `outputs` on `tapes` as results of `vjp`. They stay on the tapes that they are on.
pub(crate) fn record_multi_vjp(
    tapes: &[u64],
    vjp: Arc<dyn MultiVjp>,
    inputs: &[&Value],
    outputs: Vec<Value>,
) -> Vec<Value> {
    if tapes.is_empty() {
        return outputs;
    }
    let outputs: Arc<[Value]> = saved(&outputs.iter().collect::<Vec<_>>()).into();
    parts(&Node::new(tapes.into(), Kind::MultiVjp(vjp, outputs.clone()), saved(inputs)), &outputs)
}

/// `outputs` as results of the node `vjp`.
pub(super) fn parts(vjp: &Arc<Node>, outputs: &[Value]) -> Vec<Value> {
    let part = |(index, output): (usize, &Value)| {
        if !output.dtype.is_float() {
            return output.clone();
        }
        let mut tapes = scope::with(|context| open_tapes(context, output));
        tapes.extend_from_slice(&vjp.tapes);
        let carrier = Value { history: Some(vjp.clone()), ..output.detached() };
        let node = Node::new(sorted(tapes), Kind::Part(index), vec![carrier, output.clone()]);
        Value { history: Some(node), ..output.detached() }
    };
    outputs.iter().enumerate().map(part).collect()
}

/// `value` with a history on `tape` that no gradient can pass.
pub(super) fn cut(tape: u64, value: Value) -> Value {
    Value { history: Some(Node::new([tape][..].into(), Kind::Cut, Vec::new())), ..value }
}

/// `value`, whose gradient goes to one of `sources` on each of their tapes that it is not on.
pub(crate) fn or_from(context: &Context, value: Value, sources: &[(u64, &Arc<Node>)]) -> Value {
    if sources.is_empty() {
        return value;
    }
    let mut tapes = open_tapes(context, &value);
    let missing: Vec<_> = sources.iter().filter(|(tape, _)| !tapes.contains(tape)).collect();
    let history = match missing[..] {
        [] => return value,
        [&(BACKWARD, leaf)] if tapes.is_empty() => leaf.clone(),
        _ => {
            tapes.extend(missing.iter().map(|(tape, _)| *tape));
            let own = value.without_elements();
            let through = |node: &Arc<Node>| Value { history: Some(node.clone()), ..own.clone() };
            let others: Vec<Value> = missing.iter().map(|(_, node)| through(node)).collect();
            Node::new(sorted(tapes), Kind::Identity, [vec![own], others].concat())
        }
    };
    Value { history: Some(history), ..value }
}

/// `value` on only those open tapes that `keeps` accepts.
pub(crate) fn restrict(context: &mut Context, value: Value, keeps: impl Fn(u64) -> bool) -> Value {
    context.adopt(value).map_real_form(|value| {
        let open = open_tapes(context, &value);
        let kept: Tapes = open.iter().copied().filter(|&tape| keeps(tape)).collect();
        if kept.is_empty() {
            Value { history: None, ..value }
        } else if kept == open {
            value
        } else {
            Value { history: Some(Node::identity(kept, Some(value.without_elements()))), ..value }
        }
    })
}
