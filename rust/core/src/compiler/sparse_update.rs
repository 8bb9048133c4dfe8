//! Updating only the rows of a table that a batch has touched.
//!
//! The gradient of a gather is zero but for those rows. Plain gradient descent subtracts a multiple
//! of it, which leaves all other rows as they were.

use burnish_ir::{
    BinaryOp, DType, Device, IndexRule, Prim, Result, Scalar, Scatter, UnaryOp, View,
};

use super::{Graph, Node, NodeOp};

/// Turns `table - rate * scatter(zeros, index, rows)` into `scatter(table, index, -rate * rows)`.
pub(super) fn scatter_into_tables(graph: Graph) -> Result<Graph> {
    let (counts, mut is_single) = (graph.use_counts(), Vec::new());
    graph.rebuild(|graph, index, node| {
        let new = update(graph, &node, &is_single).unwrap_or_else(|| graph.push(node));
        is_single.resize(graph.nodes.len(), false);
        is_single[new] = counts[index] == 1;
        Ok(new)
    })
}

/// `at`, if it repeats one element, and that is not known to be infinite or NaN.
fn repeated(graph: &Graph, at: usize) -> Option<usize> {
    let node = &graph.nodes[at];
    match node.prim()? {
        Prim::Fill(number) => number.number().to_f64().is_finite().then_some(at),
        Prim::View(View::Broadcast) if graph.nodes[node.inputs[0]].numel() == 1 => Some(at),
        _ => None,
    }
}

/// The scatters that `sum` adds up, if it is nothing else, and nothing else reads them.
fn scatters(graph: &Graph, sum: usize, is_single: &[bool]) -> Option<Vec<Node>> {
    let (mut pending, mut found) = (vec![sum], Vec::new());
    while let Some(at) = pending.pop() {
        let node = &graph.nodes[at];
        match node.prim()? {
            Prim::Fill(scalar) if *scalar == Scalar::zero(node.dtype) => {}
            Prim::Binary(BinaryOp::Add) if is_single[at] => pending.extend(&node.inputs),
            Prim::Scatter(Scatter { adds: true, .. }) if is_single[at] => {
                pending.push(node.inputs[0]);
                found.push(node.clone());
            }
            _ => return None,
        }
    }
    Some(found)
}

/// The one element of `rate`, or an error if that is not finite, and so would reach every row.
fn checked(graph: &mut Graph, rate: usize) -> usize {
    let like = graph.nodes[rate].clone();
    let mut apply = |prim, dtype, inputs: &[usize]| {
        graph.push(Node { dtype, ..like.remade(NodeOp::Prim(prim), inputs) })
    };
    let zero = apply(Prim::Binary(BinaryOp::Sub), like.dtype, &[rate, rate]);
    let is_bad = apply(Prim::Binary(BinaryOp::Ne), DType::Bool, &[zero, zero]);
    let index = apply(Prim::Cast, DType::I64, &[is_bad]);
    let refusal = Some("the learning rate of an embedding is infinite or NaN");
    let rule = IndexRule { refusal, ..IndexRule::new("jit", false) };
    apply(Prim::Gather { axis: 0, rule }, like.dtype, &[rate, index])
}

fn update(graph: &mut Graph, node: &Node, is_single: &[bool]) -> Option<usize> {
    let (Prim::Binary(BinaryOp::Sub), &[table, step]) = (node.prim()?, &node.inputs[..]) else {
        return None;
    };
    let suits = node.device == Device::CPU
        && matches!(node.dtype, DType::F32 | DType::F64)
        && matches!(graph.nodes[table].op, NodeOp::Input(_))
        && graph.nodes[step].prim() == Some(&Prim::Binary(BinaryOp::Mul))
        && is_single[step];
    let factors = suits.then(|| graph.nodes[step].inputs.clone())?;
    let (rate, found) = [0, 1].into_iter().find_map(|at| {
        Some((repeated(graph, factors[at])?, scatters(graph, factors[1 - at], is_single)?))
    })?;
    // With many terms for each element, one rounding of their sum would become many.
    let touched: usize = found.iter().map(|it| graph.nodes[it.inputs[2]].numel()).sum();
    (touched > 0 && touched <= node.numel()).then_some(())?;
    let mut rate = graph.nodes[rate].clone();
    rate.inputs.iter_mut().for_each(|number| *number = checked(graph, *number));
    // All steps come first, since they may read the table as it was.
    let steps = |scatter: &Node| {
        let rows = graph.nodes[scatter.inputs[2]].clone();
        let rate = graph.push(rows.remade(rate.op.clone(), &rate.inputs));
        let mut apply =
            |prim, inputs: &[usize]| graph.push(rows.remade(NodeOp::Prim(prim), inputs));
        let steps = apply(Prim::Binary(BinaryOp::Mul), &[rate, scatter.inputs[2]]);
        apply(Prim::Unary(UnaryOp::Neg), &[steps])
    };
    let steps: Vec<usize> = found.iter().map(steps).collect();
    Some(found.into_iter().zip(steps).fold(table, |table, (scatter, steps)| {
        graph.push(scatter.remade(scatter.op.clone(), &[table, scatter.inputs[1], steps]))
    }))
}
