//! A function and its gradient as two programs, of which the first saves *residuals* for the second.
//!
//! Both come from one trace. What is cheap to work out again from smaller values is not saved.

use std::collections::BTreeSet;
use std::sync::Arc;

use burnish_ir::{Prim, Result, error};
use parking_lot::Mutex;

use super::{Body, Subgraph};
use crate::autodiff::{self, MultiVjp, Pullback};
use crate::graph::{Graph, Node, NodeOp};
use crate::jit::Trace;
use crate::lru::Lru;
use crate::{Value, scope};

/// The most steps that are repeated in the place of one residual.
const MAX_REPEATED: usize = 48;
/// How many sets of results with a cotangent it keeps a program for.
const MAX_BACKWARDS: usize = 8;

pub(super) struct Split {
    /// Its outputs are the function's, and then the residuals that are neither those nor inputs.
    forward: Subgraph,
    residuals: Vec<Residual>,
    is_differentiable: Vec<bool>,
    wanted: Vec<bool>,
    /// The forward pass and its tape, from which each backward pass goes on.
    trace: Trace,
    pullback: Pullback,
    /// By the results that have a cotangent. The others' steps are left out, as on a tape.
    backwards: Lru<Vec<bool>, Arc<Backward>>,
}

struct Residual {
    node: usize,
    source: Source,
}

enum Source {
    Input(usize),
    Output(usize),
}

struct Backward {
    /// From the residuals and the cotangents to the gradients that are not zero.
    subgraph: Subgraph,
    has_gradient: Vec<bool>,
    is_reached: Vec<bool>,
}

/// The graph of both passes, whose outputs are the gradients, and which inputs have one.
fn with_backward(trace: &Trace, pullback: &Pullback, given: &[bool]) -> Result<(Graph, Vec<bool>)> {
    let mut trace = trace.duplicate();
    let seeds = pullback.outputs().iter().zip(given);
    let seeds: Vec<_> = seeds.map(|(y, given)| given.then(|| trace.contiguous_input(y))).collect();
    let (found, mut trace) =
        scope::untraced(|| scope::in_body_of(trace, || pullback.call_for_some(&seeds)));
    let found = found?;
    trace.graph.outputs = found.iter().flatten().map(|it| trace.node(it)).collect::<Result<_>>()?;
    match trace.take_captured().is_empty() {
        true => Ok((trace.graph, found.iter().map(Option::is_some).collect())),
        false => Err(error!(Internal, "a derivative has used a tensor from outside")),
    }
}

impl Split {
    /// `None` if it has to go operation by operation, as when only some results have a derivative.
    pub fn new(body: &Body, wanted: &[bool]) -> Option<Arc<Split>> {
        let mut trace = Trace::for_body();
        let inputs: Vec<Value> = body.inputs.iter().map(|it| trace.contiguous_input(it)).collect();
        let record = || autodiff::record_some(&inputs, wanted, |inputs| body.apply(inputs));
        let (pullback, mut trace) = scope::untraced(|| scope::in_body_of(trace, record));
        let pullback = pullback.ok()?;
        let outputs = pullback.outputs().iter().map(|y| trace.node(y));
        trace.graph.outputs = outputs.collect::<Result<_>>().ok()?;
        trace.take_captured().is_empty().then_some(())?;

        let is_differentiable = pullback.is_differentiable();
        let both = with_backward(&trace, &pullback, &is_differentiable).ok()?;
        let mut saved = residuals(&both.0, &trace.graph);
        let mut forward = trace.graph.clone();
        // For fewer cotangents, another residual may be needed. It is then worked out again.
        if forward.outputs.len() > 1 {
            let is_input = |node: &usize| matches!(forward.nodes[*node].op, NodeOp::Input(_));
            saved.extend((0..forward.nodes.len()).filter(is_input));
        }
        let mut residual = |node: usize| {
            let known = forward.outputs.iter().take(body.outputs.len()).position(|&it| it == node);
            let source = match (&forward.nodes[node].op, known) {
                (&NodeOp::Input(at), _) => Source::Input(at),
                (_, Some(at)) => Source::Output(at),
                (_, None) => {
                    forward.outputs.push(node);
                    Source::Output(forward.outputs.len() - 1)
                }
            };
            Residual { node, source }
        };
        let residuals = saved.into_iter().map(&mut residual).collect();
        let (forward, wanted) = (Subgraph::new(forward, &body.inputs), wanted.to_vec());
        let backwards = Lru::new(MAX_BACKWARDS, usize::MAX);
        let split =
            Split { forward, residuals, is_differentiable, wanted, trace, pullback, backwards };
        split
            .backwards
            .get_or_make(split.is_differentiable.clone(), || {
                split.cut(&split.is_differentiable, both)
            })
            .ok()?;
        Some(Arc::new(split))
    }

    fn backward(&self, given: Vec<bool>) -> Result<Arc<Backward>> {
        self.backwards.get_or_make(given.clone(), || {
            self.cut(&given, with_backward(&self.trace, &self.pullback, &given)?)
        })
    }

    /// The backward pass of a graph of both, with the residuals as its first inputs.
    fn cut(
        &self,
        given: &[bool],
        (mut graph, found): (Graph, Vec<bool>),
    ) -> Result<(Arc<Backward>, usize)> {
        let (own, count) = (self.wanted.len(), self.residuals.len());
        for node in &mut graph.nodes {
            if let NodeOp::Input(at) = &mut node.op {
                *at = at.checked_sub(own).map_or(usize::MAX, |cotangent| count + cotangent);
            }
        }
        for (at, &Residual { node, .. }) in self.residuals.iter().enumerate() {
            graph.nodes[node] = graph.nodes[node].remade(NodeOp::Input(at), &[]);
        }
        let seeds = self.pullback.outputs().iter().zip(given).filter(|(_, given)| **given);
        let types = self.residuals.iter().map(|it| graph.nodes[it.node].zeros());
        let types: Vec<Value> = types.chain(seeds.map(|(y, _)| y.detached())).collect();
        let per_input = |flags: Vec<bool>| {
            let mut flags = flags.into_iter();
            self.wanted.iter().map(|&wanted| wanted && flags.next() == Some(true)).collect()
        };
        let (has_gradient, is_reached) =
            (per_input(found), per_input(self.pullback.reached_by(given)));
        Ok((
            Arc::new(Backward { subgraph: Subgraph::new(graph, &types), has_gradient, is_reached }),
            0,
        ))
    }

    /// Runs the forward pass, as one step of `tape`. The other transforms on `inputs` see it whole.
    pub fn record(self: Arc<Self>, inputs: &[Value], tape: u64) -> Result<Vec<Value>> {
        let beneath: Vec<Value> = scope::with(|context| {
            inputs.iter().map(|x| autodiff::restrict(context, x.clone(), |it| it != tape)).collect()
        });
        let mut outputs = self.forward.call(&beneath)?;
        let value = |residual: &Residual| match residual.source {
            Source::Input(at) => beneath[at].clone(),
            Source::Output(at) => outputs[at].clone(),
        };
        let residuals = Mutex::new(self.residuals.iter().map(value).collect());
        outputs.truncate(self.is_differentiable.len());
        let (types, flags): (Vec<_>, _) =
            (inputs.iter().map(Value::without_elements).collect(), self.is_differentiable.clone());
        let step = Arc::new(Step { split: self, residuals });
        let recorded =
            autodiff::record_multi_vjp(&[tape], step, &Vec::from_iter(&types), outputs.clone());
        let choose = |((recorded, plain), flag)| if flag { recorded } else { plain };
        Ok(recorded.into_iter().zip(outputs).zip(flags).map(choose).collect())
    }
}

struct Step {
    split: Arc<Split>,
    residuals: Mutex<Vec<Value>>,
}

impl MultiVjp for Step {
    fn pull_back(
        &self,
        _: &[Value],
        _: &[Value],
        cotangents: &[Option<Value>],
        _: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        let backward = self.split.backward(cotangents.iter().map(Option::is_some).collect())?;
        let mut inputs = self.residuals.lock().clone();
        inputs.extend(cotangents.iter().flatten().cloned());
        Ok(autodiff::in_places(&backward.has_gradient, backward.subgraph.call(&inputs)?))
    }

    fn sources(&self, given: &[bool]) -> Option<Vec<bool>> {
        Some(self.split.backward(given.to_vec()).ok()?.is_reached.clone())
    }

    fn residuals(&self) -> Option<&Mutex<Vec<Value>>> {
        Some(&self.residuals)
    }
}

/// Whether a node takes no memory, or is only a wider form of its operand.
fn is_free(graph: &Graph, node: &Node) -> bool {
    match node.prim() {
        Some(Prim::Cast) => node.dtype.size() > graph.nodes[node.inputs[0]].dtype.size(),
        Some(prim) => matches!(prim, Prim::Fill(_) | Prim::Iota | Prim::View(_)),
        None => matches!(node.op, NodeOp::Stop | NodeOp::Number(_)),
    }
}

fn is_elementwise(node: &Node) -> bool {
    matches!(node.prim(), Some(Prim::Unary(_) | Prim::Binary(_) | Prim::Select | Prim::Cast))
}

/// The nodes of `forward`, with which `both` begins, from which the rest of that is to be computed.
fn residuals(both: &Graph, forward: &Graph) -> BTreeSet<usize> {
    let count = forward.nodes.len();
    let (mut is_needed, mut is_stored) = (vec![false; both.nodes.len()], vec![false; count]);
    both.outputs.iter().for_each(|&output| is_needed[output] = true);
    forward.outputs.iter().for_each(|&output| is_stored[output] = true);
    for (index, node) in both.nodes.iter().enumerate().rev() {
        let is_free = is_free(both, node);
        if is_needed[index] && (index >= count || is_free) {
            node.inputs.iter().for_each(|&input| is_needed[input] = true);
        }
        let fuses = is_elementwise(node) || matches!(node.prim(), Some(Prim::Reduce(..)));
        if index < count && if is_free { is_stored[index] } else { !fuses } {
            node.inputs.iter().for_each(|&input| is_stored[input] = true);
        }
    }
    let bytes = |index: usize| match &both.nodes[index] {
        Node { op: NodeOp::Input(_), .. } => 0,
        Node { shape, dtype, .. } => {
            shape.iter().map(|it| it.example() as usize).product::<usize>() * dtype.size()
        }
    };
    let mut saved = BTreeSet::new();
    for index in (0..count).filter(|&index| is_needed[index] && !is_free(both, &both.nodes[index]))
    {
        let is_repeated = |at: usize| {
            let node = &both.nodes[at];
            is_free(both, node) || is_elementwise(node) && !is_stored[at] && !saved.contains(&at)
        };
        let (mut steps, mut ends, mut done) = (vec![index], BTreeSet::new(), 0);
        while let Some(&step) = steps.get(done).filter(|_| done < MAX_REPEATED) {
            if !is_repeated(step) {
                ends.insert(step);
            } else {
                let inputs = both.nodes[step].inputs.iter().filter(|it| !steps.contains(it));
                steps.extend(inputs.copied().collect::<Vec<_>>());
            }
            done += 1;
        }
        let added: usize = ends.difference(&saved).map(|&end| bytes(end)).sum();
        if done == steps.len() && added < bytes(index) {
            saved.extend(ends)
        } else {
            _ = saved.insert(index)
        }
    }
    saved
}
