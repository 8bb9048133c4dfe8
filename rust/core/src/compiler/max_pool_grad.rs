//! Moving work from after the gradient of a max-pool to before it, where there are fewer elements.
//!
//! That gradient is zero but at each window's maximum, and there the input equals the pool's output.

use std::sync::Arc;

use burnish_ir::{BinaryOp, KernelOp, Pool, PoolKind, Prim, ReduceOp, Result, Scalar, Window};

use super::{Graph, Node, NodeOp};

pub(super) fn hoist(graph: Graph) -> Result<Graph> {
    graph.rebuild(|graph, _, node| {
        let moved = match node.prim() {
            Some(Prim::Select) => relu_gradient(graph, &node),
            Some(Prim::Reduce(ReduceOp::Sum, _)) => total(graph, &node),
            _ => None,
        };
        Ok(graph.push(moved.unwrap_or(node)))
    })
}

fn window_of_gradient(node: &Node) -> Option<&Arc<Window>> {
    let KernelOp::Pool(Pool { kind, window }) = node.kernel()? else { return None };
    (*kind == PoolKind::MaxGrad).then_some(window)
}

/// `where(x <= 0, 0, max_grad(g, x))` is `max_grad(where(max_pool(x) <= 0, 0, g), x)`.
fn relu_gradient(graph: &mut Graph, node: &Node) -> Option<Node> {
    let [test, zero, spread] = [0, 1, 2].map(|at| graph.nodes[node.inputs[at]].clone());
    let window = window_of_gradient(&spread)?;
    let (g, x, zeros) = (spread.inputs[0], spread.inputs[1], Prim::Fill(Scalar::zero(node.dtype)));
    if test.prim() != Some(&Prim::Binary(BinaryOp::Le))
        || test.inputs[0] != x
        || [&zero, &graph.nodes[test.inputs[1]]].iter().any(|it| it.prim() != Some(&zeros))
    {
        return None;
    }
    let small = graph.nodes[g].clone();
    let mut push = |prim, inputs: &[usize], dtype| {
        graph.push(Node { dtype, ..small.remade(NodeOp::Prim(prim), inputs) })
    };
    let pooled = push(
        KernelOp::Pool(Pool { kind: PoolKind::Max, window: window.clone() }).into(),
        &[x, x],
        node.dtype,
    );
    let zero = push(zeros, &[], node.dtype);
    let test = push(Prim::Binary(BinaryOp::Le), &[pooled, zero], test.dtype);
    let kept = push(Prim::Select, &[test, zero, g], node.dtype);
    Some(spread.remade(spread.op.clone(), &[kept, x]))
}

/// A sum over all of space is the same before and after, if no window lies wholly in the padding.
fn total(graph: &Graph, node: &Node) -> Option<Node> {
    let spread = &graph.nodes[node.inputs[0]];
    let (Prim::Reduce(_, axes), window) = (node.prim()?, window_of_gradient(spread)?) else {
        return None;
    };
    let g = &graph.nodes[spread.inputs[0]];
    let is_summed = |axis: usize| axes.contains(axis) && g.shape[axis] > 1;
    ((2..node.shape.len()).all(is_summed) && window.dilation.iter().all(|&step| step == 1))
        .then(|| node.remade(node.op.clone(), &spread.inputs[..1]))
}
