//! A graph's structure, which is all of it but the values of its numbers and arrays.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use burnish_ir::{Device, Layout, Prim, Result, Scalar, Size, Sizes, View};

use crate::Value;
use crate::calls::CallKind;
use crate::graph::{Graph, Node, NodeOp};
use crate::value::Data;

/// Comparing larger arrays on every call costs more than folding them into a program can save.
const COMPARED_BYTES: usize = 1 << 20;

/// A value that the traced code has put into a graph.
#[derive(Clone)]
pub(super) enum Literal {
    Number(Scalar, Device),
    Array(Value),
}

impl Literal {
    /// Whether it can be part of a program. Borrowed memory may change.
    pub fn is_fixed(&self) -> bool {
        !matches!(self, Literal::Array(Value { data: Data::Buffer(it), .. }) if !it.is_owned())
    }

    /// Whether it is known to equal `other`, which has its type. Nothing is read from a GPU.
    pub fn equals(&self, other: &Literal) -> bool {
        match (self, other) {
            (Literal::Number(a, _), Literal::Number(b, _)) => a == b,
            (Literal::Array(a), Literal::Array(b)) if self.is_fixed() && other.is_fixed() => {
                let shares_memory = matches!((&a.data, &b.data),
                    (Data::Buffer(x), Data::Buffer(y)) if Arc::ptr_eq(x, y) && a.layout == b.layout);
                let is_small = a.numel() * a.dtype.size() <= COMPARED_BYTES;
                let host =
                    |x: &Value| (is_small && x.device == Device::CPU).then(|| x.to_host().ok())?;
                let same_bytes = || Some(host(a)?.bytes()? == host(b)?.bytes()?);
                shares_memory || same_bytes().unwrap_or(false)
            }
            _ => false,
        }
    }

    /// As the input of a program. A number has no axes.
    pub fn to_input(&self) -> Result<Value> {
        match self {
            Literal::Number(x, device) => Value::from_bytes(
                &x.bits().to_le_bytes()[..x.dtype().size()],
                &[],
                x.dtype(),
                *device,
            ),
            Literal::Array(array) => Ok(array.clone()),
        }
    }

    pub fn input_type(&self) -> Value {
        match self {
            Literal::Number(x, device) => Value::zeros(&[], x.dtype(), *device),
            Literal::Array(array) => crate::ops::zeros_like(array),
        }
    }
}

/// The literals of `graph` and of its bodies, in order.
pub(super) fn literals(graph: &Graph) -> Vec<Literal> {
    let mut found = Vec::new();
    for node in &graph.nodes {
        match &node.op {
            &NodeOp::Prim(Prim::Fill(x)) => found.push(Literal::Number(x, node.device)),
            &NodeOp::Constant(at) => found.push(Literal::Array(graph.constants[at].clone())),
            NodeOp::Call(call) => found.extend(call.graphs().flat_map(literals)),
            _ => {}
        }
    }
    found
}

/// A hash that graphs of one structure share.
pub(super) fn digest(graph: &Graph) -> u64 {
    let mut hasher = rustc_hash::FxHasher::default();
    for node in &graph.nodes {
        match &node.op {
            NodeOp::Prim(Prim::Fill(_)) => {}
            NodeOp::Call(call) => call.graphs().for_each(|body| hasher.write_u64(digest(body))),
            op => op.hash(&mut hasher),
        }
        node.shape.iter().for_each(|size| hasher.write_i64(size.example()));
        node.inputs.iter().for_each(|&input| hasher.write_usize(input));
    }
    hasher.finish()
}

pub(super) fn same(a: &Graph, b: &Graph) -> bool {
    let same_op = |a: &NodeOp, b: &NodeOp| match (a, b) {
        (NodeOp::Prim(Prim::Fill(_)), NodeOp::Prim(Prim::Fill(_))) => true,
        // Nothing is known of what two calls into the host language do.
        (NodeOp::Call(a), NodeOp::Call(b)) => {
            a.kind() != CallKind::Host
                && a.kind() == b.kind()
                && a.results.len() == b.results.len()
                && a.results.iter().zip(&*b.results).all(|(a, b)| a.same_type(b))
                && a.graphs().zip(b.graphs()).all(|(a, b)| same(a, b))
        }
        _ => a == b,
    };
    let same_node = |(a, b): (&Node, &Node)| {
        (a.dtype, a.device, &a.shape, &a.inputs) == (b.dtype, b.device, &b.shape, &b.inputs)
            && same_op(&a.op, &b.op)
    };
    (&a.inputs, &a.outputs, a.nodes.len()) == (&b.inputs, &b.outputs, b.nodes.len())
        && a.nodes.iter().zip(&b.nodes).all(same_node)
}

/// `graph` with a further input of each of `types`. `sources` has, for each of its [`literals`],
/// which of those inputs takes its place, if any does.
pub(super) fn lift(mut graph: Graph, sources: &[Option<usize>], types: &[Value]) -> Result<Graph> {
    let first = graph.inputs.len();
    graph.inputs.extend(types.iter().map(|like| (like.dtype, Layout::contiguous(like.shape()))));
    lift_to(graph, first, sources, types)
}

fn lift_to(
    graph: Graph,
    first: usize,
    sources: &[Option<usize>],
    types: &[Value],
) -> Result<Graph> {
    let input = |at: usize| Node::standing_for(NodeOp::Input(first + at), &types[at]);
    let mut rest = sources;
    graph.rebuild(|graph, _, mut node| {
        let mut take = |count: usize| rest.split_off(..count).expect("one for each literal");
        match &node.op {
            NodeOp::Prim(Prim::Fill(_)) if let [Some(at)] = *take(1) => {
                let view = |view, of| node.remade(NodeOp::Prim(Prim::View(view)), &[of]);
                let (number, shape) =
                    (graph.push(input(at)), Sizes::from_elem(Size::ONE, node.shape.len()));
                let ranked = graph.push(Node { shape, ..view(View::Reshape, number) });
                node = view(View::Broadcast, ranked);
            }
            NodeOp::Constant(_) if let [Some(at)] = *take(1) => node = input(at),
            // A call passes its last inputs on to its bodies as they are.
            NodeOp::Call(call) => {
                let own: Vec<_> = call.graphs().map(|body| take(literals(body).len())).collect();
                let mut used: Vec<usize> =
                    own.iter().copied().flatten().flatten().copied().collect();
                used.sort_unstable();
                used.dedup();
                if !used.is_empty() {
                    let types: Vec<Value> = used.iter().map(|&at| types[at].clone()).collect();
                    let call = call.with_inputs(&types, |index, body, first| {
                        let place = |at: &Option<usize>| used.binary_search(at.as_ref()?).ok();
                        let sources: Vec<_> = own[index].iter().map(place).collect();
                        lift_to(body.clone(), first, &sources, &types)
                    })?;
                    node.inputs.extend(used.iter().map(|&at| graph.push(input(at))));
                    node.op = NodeOp::Call(call);
                }
            }
            _ => {}
        }
        Ok(graph.push(node))
    })
}
