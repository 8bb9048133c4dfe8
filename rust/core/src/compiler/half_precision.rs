//! Keeping halves as halves in memory, for a backend whose products read them.
//!
//! Operations widen a half before they compute with it. Here a product takes the half itself, and
//! any other reader gets a cast of its own, which fuses with it. So the wide form is never stored.

use burnish_ir::{Conv, DType, KernelOp, Matmul, Precision, Prim, Result, View};

use super::fuse::is_fusible;
use super::{Graph, Node, NodeOp};

pub(super) fn narrow(graph: Graph) -> Result<Graph> {
    // For each new node that is a widened half, that half.
    let mut halves: Vec<Option<usize>> = Vec::new();
    graph.rebuild(|graph, _, mut node| {
        let first = node.inputs.first().copied();
        let half = match node.prim() {
            Some(Prim::Cast)
                if node.dtype == DType::F32 && is_half(&graph.nodes[node.inputs[0]]) =>
            {
                first
            }
            Some(Prim::View(view)) if *view != View::Bitcast => {
                halves[node.inputs[0]].map(|half| {
                    let dtype = graph.nodes[half].dtype;
                    graph.push(Node { dtype, ..node.remade(node.op.clone(), &[half]) })
                })
            }
            Some(Prim::Gather { .. }) => halves[node.inputs[0]].map(|source| {
                let (dtype, index) = (graph.nodes[source].dtype, node.inputs[1]);
                let half =
                    graph.push(Node { dtype, ..node.remade(node.op.clone(), &[source, index]) });
                node = node.remade(NodeOp::Prim(Prim::Cast), &[half]);
                half
            }),
            _ => {
                reroute(graph, &mut node, &halves);
                None
            }
        };
        let index = graph.push(node);
        halves.resize(index, None);
        halves.push(half);
        Ok(index)
    })
}

pub(super) fn is_half(node: &Node) -> bool {
    matches!(node.dtype, DType::F16 | DType::BF16)
}

fn reroute(graph: &mut Graph, node: &mut Node, halves: &[Option<usize>]) {
    let reads_halves = node.kernel().is_some_and(|op| op.takes_halves());
    let fuses = is_fusible(node);
    for input in &mut node.inputs {
        match halves[*input] {
            Some(half) if reads_halves => *input = half,
            Some(half) if fuses => {
                *input = graph.push(graph.nodes[*input].remade(NodeOp::Prim(Prim::Cast), &[half]));
            }
            _ => {}
        }
    }
}

/// Tells each product whose factors are widened bfloat16 values so, for a backend that reads them
/// in float32.
pub(super) fn mark_bf16(graph: &mut Graph) {
    let mut is_bf16: Vec<bool> = Vec::with_capacity(graph.nodes.len());
    for Node { op, inputs, dtype, .. } in &mut graph.nodes {
        let all_are = inputs.iter().all(|&input| is_bf16[input]);
        is_bf16.push(match op {
            _ if *dtype == DType::BF16 => true,
            NodeOp::Prim(Prim::Cast) => all_are && *dtype == DType::F32,
            NodeOp::Prim(Prim::View(view)) => all_are && *view != View::Bitcast,
            NodeOp::Prim(Prim::Kernel(
                KernelOp::Matmul(Matmul {
                    precision: precision @ (Precision::Highest | Precision::Tf32),
                })
                | KernelOp::Conv(Conv { precision: precision @ Precision::Tf32, .. }),
            )) if all_are => {
                *precision = Precision::Bf16;
                false
            }
            _ => false,
        });
    }
}
