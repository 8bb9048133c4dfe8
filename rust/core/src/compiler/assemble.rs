//! Putting the gradients of a tensor's slices side by side.
//!
//! Each comes as the whole tensor, zero outside its slice, and these are then added up. That takes
//! time in the square of their number, where one concatenation will do.

use burnish_ir::{BinaryOp, Prim, Result, Scalar};
use smallvec::SmallVec;

use super::{Graph, Node, NodeOp};

const ADD: Prim = Prim::Binary(BinaryOp::Add);

/// A term that is zero, but for `len` positions from `start` on one axis.
struct Piece {
    axis: usize,
    start: usize,
    len: usize,
    values: usize,
}

fn piece(graph: &Graph, term: &Node) -> Option<Piece> {
    let Some(Prim::Update(region)) = term.prim() else { return None };
    let (base, values) = (&graph.nodes[term.inputs[0]], &graph.nodes[term.inputs[1]]);
    let axis = region.only_cut(&values.shape, &term.shape)?;
    let (start, len) = (region.starts[axis], values.shape[axis]);
    (base.prim() == Some(&Prim::Fill(Scalar::zero(term.dtype)))).then_some(Piece {
        axis,
        start,
        len,
        values: term.inputs[1],
    })
}

pub(super) fn assemble(graph: Graph) -> Result<Graph> {
    // A sum that only another sum reads is part of that one.
    let (counts, mut is_inner) = (graph.use_counts(), vec![false; graph.nodes.len()]);
    for sum in graph.nodes.iter().filter(|node| node.prim() == Some(&ADD)) {
        for &term in &sum.inputs {
            is_inner[term] = counts[term] == 1 && graph.nodes[term].prim() == Some(&ADD);
        }
    }
    let mut is_inner_now = Vec::new();
    graph.rebuild(|graph, index, node| {
        let is_sum = node.prim() == Some(&ADD) && node.dtype.is_float() && !is_inner[index];
        let joined = is_sum.then(|| join(graph, &node, &is_inner_now)).flatten();
        let new = joined.unwrap_or_else(|| graph.push(node));
        is_inner_now.resize(graph.nodes.len(), false);
        is_inner_now[new] = is_inner[index];
        Ok(new)
    })
}

/// `sum` with its pieces concatenated, if several of them lie apart along one axis.
fn join(graph: &mut Graph, sum: &Node, is_inner: &[bool]) -> Option<usize> {
    let (mut pending, mut pieces, mut others) = (sum.inputs.to_vec(), Vec::new(), Vec::new());
    while let Some(term) = pending.pop() {
        match piece(graph, &graph.nodes[term]) {
            Some(piece) => pieces.push((piece, term)),
            None if is_inner[term] => pending.extend(&graph.nodes[term].inputs),
            None => others.push(term),
        }
    }
    let axis = pieces.first()?.0.axis;
    pieces.sort_by_key(|(piece, _)| piece.start);
    let mut apart: Vec<Piece> = Vec::new();
    for (piece, term) in pieces {
        let is_free = apart.last().is_none_or(|last| last.start + last.len <= piece.start);
        if piece.axis == axis && is_free { apart.push(piece) } else { others.push(term) }
    }
    if apart.len() < 2 {
        return None;
    }

    let mut zeros = |len: usize| {
        let mut node = sum.remade(NodeOp::Prim(Prim::Fill(Scalar::zero(sum.dtype))), &[]);
        node.shape[axis] = len;
        (len > 0).then(|| graph.push(node))
    };
    let (mut parts, mut end) = (SmallVec::<[usize; 4]>::new(), 0);
    for piece in apart {
        parts.extend(zeros(piece.start - end).into_iter().chain([piece.values]));
        end = piece.start + piece.len;
    }
    parts.extend(zeros(sum.shape[axis] - end));
    let whole = graph.push(sum.remade(NodeOp::Prim(Prim::Concat { axis }), &parts));
    let add = |total, term| graph.push(sum.remade(NodeOp::Prim(ADD), &[total, term]));
    others.sort_unstable();
    others.into_iter().chain([whole]).reduce(add)
}
