//! The end of a graph that has no free size, which is compiled once for all sizes.
//!
//! In a training step that is the optimizer's update, and most of the nodes.

use std::sync::Arc;

use burnish_ir::{Device, Prim, Quantity, Result};

use crate::compiler::{self, Origin, Pipeline, Target};
use crate::graph::{Graph, Node, NodeOp};

/// A shorter tail saves less than a second program costs.
const MIN_NODES: usize = 32;

/// What follows the rest of the graph, its *head*.
pub(super) struct Tail {
    /// Its inputs are the whole graph's, and then the head's first outputs.
    pipeline: Arc<Pipeline>,
    /// The outputs of the whole, in stage 0, which is the head, or in stage 1.
    outputs: Vec<Origin>,
}

fn has_free_shape(node: &Node) -> bool {
    node.shape.iter().any(|size| size.is_free())
}

fn is_free(graph: &Graph, node: &Node) -> Result<bool> {
    let mut found =
        has_free_shape(node) || node.inputs.iter().any(|&it| has_free_shape(&graph.nodes[it]));
    let mut note = |size: Quantity| {
        found |= size.is_free();
        Ok(size)
    };
    match &node.op {
        NodeOp::Number(number) => _ = note(*number)?,
        NodeOp::Prim(prim) => _ = prim.map(|&size| note(size.into()))?,
        NodeOp::Call(call) => _ = call.resized(&mut note)?,
        NodeOp::Input(_) | NodeOp::Constant(_) | NodeOp::Result(_) | NodeOp::Stop => {}
    }
    Ok(found)
}

/// For each node: whether only the head can make it. Both make what costs nothing.
fn belongs_to_head(graph: &Graph) -> Result<Vec<bool>> {
    let is_free =
        graph.nodes.iter().map(|node| is_free(graph, node)).collect::<Result<Vec<_>>>()?;
    let mut in_head = is_free.clone();
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        let is_needed = in_head[index];
        node.inputs.iter().for_each(|&input| in_head[input] |= is_needed);
    }
    for (index, node) in graph.nodes.iter().enumerate() {
        let follows = node.inputs.first().is_some_and(|&input| in_head[input]);
        in_head[index] = is_free[index]
            || match node.op {
                NodeOp::Input(_) | NodeOp::Constant(_) | NodeOp::Prim(Prim::Fill(_)) => false,
                NodeOp::Prim(Prim::View(_)) => in_head[index] && follows,
                NodeOp::Result(_) => follows,
                _ => in_head[index],
            };
    }
    Ok(in_head)
}

impl Tail {
    /// Leaves the head in `graph` and `targets`, if there is a tail that is worth having. `compile`
    /// compiles a head for the sizes that were traced.
    pub fn split_off(
        graph: &mut Graph,
        targets: &mut Vec<Target>,
        compile: impl FnOnce(&Graph, &[Target]) -> Result<Pipeline>,
    ) -> Result<Option<Tail>> {
        let in_head = belongs_to_head(graph)?;
        // State that the head made would be copied, and a GPU replays one program best.
        let is_state = |(&node, target): (&usize, &Target)| in_head[node] && *target != Target::Any;
        if graph.outputs.iter().zip(&*targets).any(is_state)
            || graph.nodes.iter().any(|node| node.device != Device::CPU)
        {
            return Ok(None);
        }
        let (mut tail, mut passed) = (graph.clone(), Vec::new());
        let own = graph.nodes.iter().zip(&in_head).filter(|(_, in_head)| !**in_head);
        if own.clone().filter(|(node, _)| !node.inputs.is_empty()).count() < MIN_NODES {
            return Ok(None);
        }
        for &input in own.flat_map(|(node, _)| &node.inputs) {
            if in_head[input] && !matches!(tail.nodes[input].op, NodeOp::Input(_)) {
                let op = NodeOp::Input(graph.inputs.len() + passed.len());
                tail.nodes[input] = graph.nodes[input].remade(op, &[]);
                passed.push(input);
            }
        }
        let (count, mut own_targets, mut outputs) = (passed.len(), Vec::new(), Vec::new());
        tail.outputs.clear();
        for (&node, target) in graph.outputs.iter().zip(&*targets) {
            let list = if in_head[node] { &mut passed } else { &mut tail.outputs };
            outputs.push(Origin::Stage(usize::from(!in_head[node]), list.len()));
            list.push(node);
            own_targets.extend((!in_head[node]).then(|| target.clone()));
        }
        *targets = vec![Target::Any; passed.len()];
        let types: Vec<_> = passed[..count].iter().map(|&at| graph.nodes[at].zeros()).collect();
        *graph = Graph { outputs: passed, ..std::mem::take(graph) }.pruned();

        let head = compile(graph, targets)?;
        let passed =
            types.iter().enumerate().map(|(at, x)| (x.dtype, head.likely_layout(at, x.shape())));
        tail.inputs.extend(passed);
        let tail = tail.pruned();
        Ok(Some(Tail { pipeline: Arc::new(compiler::compile(tail, &own_targets)?), outputs }))
    }

    pub fn after(&self, head: Pipeline) -> Pipeline {
        let (head, tail) = (Box::new(head), self.pipeline.clone());
        Pipeline::Chained { head, tail, outputs: self.outputs.clone() }
    }

    pub fn bytes(&self) -> usize {
        self.pipeline.retained_bytes()
    }
}
