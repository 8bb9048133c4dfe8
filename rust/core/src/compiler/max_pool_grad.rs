//! Moving work from after the gradient of a max-pool to before it, where there are fewer elements.
//!
//! That gradient is zero but at each window's maximum, and there the input equals the pool's output.

use burnish_ir::{BinaryOp, PoolKind, Prim, ReduceOp, Result, Scalar};

use crate::graph::{Graph, Node, NodeOp};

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

/// `where(x <= 0, 0, unpick(g, x))` is `unpick(where(pool(x) <= 0, 0, g), x)`.
fn relu_gradient(graph: &mut Graph, node: &Node) -> Option<Node> {
    let [test, zero, unpicked] = [0, 1, 2].map(|at| graph.nodes[node.inputs[at]].clone());
    let Some(Prim::Pool(PoolKind::MaxGrad, window)) = unpicked.prim() else { return None };
    let (g, x, zeros) =
        (unpicked.inputs[0], unpicked.inputs[1], Prim::Fill(Scalar::zero(node.dtype)));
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
    let pooled = push(Prim::Pool(PoolKind::Max, window.clone()), &[x, x], node.dtype);
    let zero = push(zeros, &[], node.dtype);
    let test = push(Prim::Binary(BinaryOp::Le), &[pooled, zero], test.dtype);
    let kept = push(Prim::Select, &[test, zero, g], node.dtype);
    Some(unpicked.remade(unpicked.op.clone(), &[kept, x]))
}

/// A sum over all of space is the same before and after, if no window lies wholly in the padding.
fn total(graph: &Graph, node: &Node) -> Option<Node> {
    let unpicked = &graph.nodes[node.inputs[0]];
    let (Some(Prim::Reduce(_, axes)), Some(Prim::Pool(PoolKind::MaxGrad, window))) =
        (node.prim(), unpicked.prim())
    else {
        return None;
    };
    let g = &graph.nodes[unpicked.inputs[0]];
    let is_summed = |axis: usize| axes.contains(axis) && g.shape[axis] > 1;
    ((2..node.shape.len()).all(is_summed) && window.dilation.iter().all(|&step| step == 1))
        .then(|| node.remade(node.op.clone(), &unpicked.inputs[..1]))
}
