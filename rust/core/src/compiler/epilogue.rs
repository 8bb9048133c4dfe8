//! Moving a bias, a ReLU and a cast to a half into the matmul or convolution before them.

use burnish_ir::{BinaryOp, ConvKind, DType, Epilogue, Prim, Result, UnaryOp, View};

use super::half_precision::{is_half, is_product};
use crate::graph::{Graph, Node, NodeOp};

pub(super) fn absorb(graph: Graph, takes_halves: bool) -> Result<Graph> {
    // Whether each operand of each node is read by that node alone, also through a reshape.
    let counts = graph.use_counts();
    let sole = |&input: &usize| counts[input] == 1 && counts[behind_reshape(&graph, input)] == 1;
    let sole: Vec<Vec<bool>> =
        graph.nodes.iter().map(|node| node.inputs.iter().map(sole).collect()).collect();
    graph.rebuild(|graph, index, node| {
        let mut candidates = (0..node.inputs.len()).filter(|&position| sole[index][position]);
        let absorb = |position| match node.prim() {
            Some(Prim::Cast) if takes_halves && is_half(&node) => rounded(graph, &node),
            _ => absorbed(graph, &node, position),
        };
        let Some(product) = candidates.find_map(absorb) else {
            return Ok(graph.push(node));
        };
        let reshaped = product.shape != node.shape;
        let product = graph.push(product);
        let reshape = node.remade(NodeOp::Prim(Prim::View(View::Reshape)), &[product]);
        Ok(if reshaped { graph.push(reshape) } else { product })
    })
}

fn behind_reshape(graph: &Graph, index: usize) -> usize {
    let node = &graph.nodes[index];
    if node.prim() == Some(&Prim::View(View::Reshape)) { node.inputs[0] } else { index }
}

/// The product that `cast` reads, with a result of its dtype.
fn rounded(graph: &Graph, cast: &Node) -> Option<Node> {
    let product = &graph.nodes[behind_reshape(graph, cast.inputs[0])];
    (is_product(product) && product.dtype == DType::F32)
        .then(|| Node { dtype: cast.dtype, ..product.clone() })
}

/// The product at operand `position` of `node`, with `node` as its epilogue.
fn absorbed(graph: &Graph, node: &Node, position: usize) -> Option<Node> {
    let mut product = graph.nodes[behind_reshape(graph, node.inputs[position])].clone();
    let (prim, mut epilogue) = match product.op {
        NodeOp::Prim(prim @ (Prim::Matmul(_) | Prim::Conv(ConvKind::Forward, _))) => {
            (prim, Epilogue::default())
        }
        NodeOp::Product(prim, epilogue) => (prim, epilogue),
        _ => return None,
    };
    match node.prim()? {
        Prim::Unary(UnaryOp::Relu) => epilogue.relu = true,
        Prim::Binary(BinaryOp::Add) if epilogue == Epilogue::default() && !is_half(node) => {
            let axis = match prim {
                Prim::Matmul(_) if product.shape.last() == node.shape.last() => {
                    node.shape.len() - 1
                }
                Prim::Conv(..) if product.shape == node.shape => 1,
                _ => return None,
            };
            let mut bias = node.inputs[1 - position];
            if graph.nodes[bias].prim() == Some(&Prim::View(View::Broadcast)) {
                bias = graph.nodes[bias].inputs[0];
            }
            let vector = &graph.nodes[bias];
            if vector.shape[axis] != node.shape[axis] || vector.numel() != node.shape[axis] {
                return None;
            }
            product.inputs.push(bias);
            epilogue.bias = true;
        }
        _ => return None,
    }
    Some(Node { op: NodeOp::Product(prim, epilogue), ..product })
}
