//! Has a product that may round its first factor read the int8 that its second is widened from.

use burnish_ir::{Conv, ConvKind, DType, KernelOp, Matmul, Precision, Prim, Result, View};

use super::{Graph, Node, NodeOp};

/// With fewer input channels, most of each run of bytes would be padding.
const MIN_CHANNELS: usize = 16;

pub(super) fn may_round(node: &Node) -> bool {
    matches!(
        node.kernel(),
        Some(
            KernelOp::Matmul(Matmul { precision: Precision::Int8 })
                | KernelOp::Conv(Conv { precision: Precision::Int8, .. })
        )
    )
}

/// The int8 node that `node` is a cast of.
pub(super) fn widened(graph: &Graph, node: &Node) -> Option<usize> {
    let source = *node.inputs.first().filter(|_| node.prim() == Some(&Prim::Cast))?;
    (node.dtype == DType::F32 && graph.nodes[source].dtype == DType::I8).then_some(source)
}

pub(super) fn narrow(graph: Graph) -> Result<Graph> {
    // For each new node that is widened from int8, that int8.
    let mut sources: Vec<Option<usize>> = Vec::new();
    graph.rebuild(|graph, _, mut node| {
        let source = match node.prim() {
            Some(Prim::View(view)) if *view != View::Bitcast => sources[node.inputs[0]].map(|it| {
                graph.push(Node { dtype: DType::I8, ..node.remade(node.op.clone(), &[it]) })
            }),
            _ => widened(graph, &node),
        };
        if may_round(&node) {
            match sources[node.inputs[1]].filter(|_| is_plain(graph, &node)) {
                Some(weight) => node.inputs[1] = weight,
                None => forbid_rounding(&mut node),
            }
        }
        let index = graph.push(node);
        sources.resize(index, None);
        sources.push(source);
        Ok(index)
    })
}

/// Whether it has one matrix of weights, and so neither a batch of them nor groups.
fn is_plain(graph: &Graph, node: &Node) -> bool {
    let [x, weight] = [0, 1].map(|at| &graph.nodes[node.inputs[at]].shape);
    match node.kernel() {
        Some(KernelOp::Conv(conv)) => {
            conv.kind == ConvKind::Forward && x[1] == weight[1] && x[1] >= MIN_CHANNELS
        }
        _ => weight.len() == 2,
    }
}

fn forbid_rounding(node: &mut Node) {
    match &mut node.op {
        NodeOp::Prim(Prim::Kernel(KernelOp::Conv(conv))) => conv.precision = Precision::Tf32,
        op => *op = NodeOp::Prim(KernelOp::Matmul(Matmul { precision: Precision::Highest }).into()),
    }
}
