//! Cutting a graph into stages, at transfers and at calls.
//!
//! A node's *depth* is the most such cuts on any way from it to an output. The nodes of one depth
//! and device form a stage, each call is one, and the deepest run first. So everything runs as late
//! as it can: a step on a GPU that takes its random state from the CPU is still one program there.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use burnish_ir::{DType, Device, Layout, Prim};
use rustc_hash::FxHashMap;

use super::Target;
use super::{Graph, Node, NodeOp};
use crate::calls::Call;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Input(usize),
    /// A stage, and one of its outputs.
    Stage(usize, usize),
}

/// A stage before it is compiled.
pub(super) struct Draft {
    /// Without one, the stage is `graph`.
    pub call: Option<Call>,
    pub graph: Graph,
    pub device: Device,
    pub targets: Vec<Target>,
    pub reads: Vec<Origin>,
    inputs: FxHashMap<Origin, usize>,
    /// The node here for each node of the whole.
    nodes: FxHashMap<usize, usize>,
}

impl Draft {
    /// The number of the input that comes from `origin`.
    fn read(&mut self, origin: Origin, input: (DType, Layout)) -> usize {
        *self.inputs.entry(origin).or_insert_with(|| {
            self.reads.push(origin);
            self.graph.inputs.push(input);
            self.reads.len() - 1
        })
    }
}

/// Whether a node is a result of a call.
fn is_of_call(graph: &Graph, node: &Node) -> bool {
    matches!(node.op, NodeOp::Result(_))
        && matches!(graph.nodes[node.inputs[0]].op, NodeOp::Call(_))
}

struct Splitter<'a> {
    graph: &'a Graph,
    stage_of: Vec<usize>,
    drafts: Vec<Draft>,
    /// Nodes that have been made outputs of their stages.
    exported: FxHashMap<usize, Origin>,
}

impl Splitter<'_> {
    fn output(&mut self, stage: usize, index: usize, target: Target) -> Origin {
        let node = self.place(stage, index);
        let draft = &mut self.drafts[stage];
        draft.graph.outputs.push(node);
        draft.targets.push(target);
        Origin::Stage(stage, draft.targets.len() - 1)
    }

    /// Where later stages find the node `index`.
    fn export(&mut self, index: usize) -> Origin {
        let node = &self.graph.nodes[index];
        let origin = match (&node.op, self.exported.get(&index)) {
            (_, Some(&origin)) => origin,
            (&NodeOp::Input(at), _) => Origin::Input(at),
            (&NodeOp::Result(at), _) if is_of_call(self.graph, node) => {
                Origin::Stage(self.stage_of[node.inputs[0]], at)
            }
            _ => self.output(
                self.stage_of[index],
                index,
                Target::Layout(Layout::contiguous(&node.shape)),
            ),
        };
        self.exported.insert(index, origin);
        origin
    }

    /// An input of `stage` that holds the node `index` of an earlier one.
    fn import(&mut self, stage: usize, index: usize) -> NodeOp {
        let (origin, node) = (self.export(index), &self.graph.nodes[index]);
        let input = match origin {
            // Only a dense layout survives a transfer.
            Origin::Input(at)
                if node.device == self.drafts[stage].device
                    || self.graph.inputs[at].1.is_dense() =>
            {
                self.graph.inputs[at].clone()
            }
            Origin::Input(_) | Origin::Stage(..) => (node.dtype, Layout::contiguous(&node.shape)),
        };
        NodeOp::Input(self.drafts[stage].read(origin, input))
    }

    /// The node in `stage` for the node `index`, whose operands have been placed in their own.
    fn place(&mut self, stage: usize, index: usize) -> usize {
        if let Some(&placed) = self.drafts[stage].nodes.get(&index) {
            return placed;
        }
        let (graph, node) = (self.graph, &self.graph.nodes[index]);
        // What costs nothing is made again in each stage that reads it.
        let is_free = matches!(node.prim(), Some(Prim::Fill(_) | Prim::Iota | Prim::View(_)));
        let placed = match node.op {
            NodeOp::Constant(at) => self.drafts[stage].graph.constant(graph.constants[at].clone()),
            NodeOp::Input(_) => node.remade(self.import(stage, index), &[]),
            _ if is_of_call(graph, node) => node.remade(self.import(stage, index), &[]),
            _ if self.stage_of[index] != stage && !is_free => {
                node.remade(self.import(stage, index), &[])
            }
            NodeOp::Prim(Prim::Transfer) => node.remade(self.import(stage, node.inputs[0]), &[]),
            _ => {
                let inputs = node.inputs.iter().map(|&input| self.place(stage, input));
                Node { inputs: inputs.collect(), ..node.clone() }
            }
        };
        let draft = &mut self.drafts[stage];
        *draft.nodes.entry(index).or_insert(draft.graph.push(placed))
    }
}

/// Each node's stage, and an empty draft for each stage.
fn assign(graph: &Graph) -> (Vec<usize>, Vec<Draft>) {
    let mut depths = vec![0; graph.nodes.len()];
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        let cuts = node.prim() == Some(&Prim::Transfer) || is_of_call(graph, node);
        let depth = depths[index] + usize::from(cuts);
        node.inputs.iter().for_each(|&input| depths[input] = depths[input].max(depth));
    }
    // A primitive's results are made together, and so as early as any is needed.
    for (index, node) in graph.nodes.iter().enumerate() {
        if matches!(node.op, NodeOp::Result(_)) && !is_of_call(graph, node) {
            depths[index] = depths[node.inputs[0]];
        }
    }
    // At one depth, the calls come after the programs, which make their operands.
    let key = |index: usize| {
        let Node { op, device, .. } = &graph.nodes[index];
        let call = matches!(op, NodeOp::Call(_)).then_some(index);
        (Reverse(depths[index]), call, device.kind as usize, device.index)
    };
    let mut stages: BTreeMap<_, _> = (0..graph.nodes.len()).map(|at| (key(at), at)).collect();
    let mut drafts = Vec::new();
    for member in stages.values_mut() {
        let Node { op, device, .. } = &graph.nodes[std::mem::replace(member, drafts.len())];
        let call = if let NodeOp::Call(call) = op { Some(call.clone()) } else { None };
        let (graph, targets, reads, inputs, nodes) = Default::default();
        drafts.push(Draft { call, graph, device: *device, targets, reads, inputs, nodes });
    }
    ((0..graph.nodes.len()).map(|at| stages[&key(at)]).collect(), drafts)
}

/// The stages, and where each of the graph's outputs is.
pub(super) fn split(graph: &Graph, targets: &[Target]) -> (Vec<Draft>, Vec<Origin>) {
    let (stage_of, drafts) = assign(graph);
    let last = drafts.len() - 1;
    let mut splitter = Splitter { graph, stage_of, drafts, exported: Default::default() };
    for (index, node) in graph.nodes.iter().enumerate().filter(|(_, node)| !node.inputs.is_empty())
    {
        let stage = splitter.stage_of[index];
        match node.op {
            NodeOp::Call(_) => {
                splitter.drafts[stage].reads =
                    node.inputs.iter().map(|&x| splitter.export(x)).collect();
            }
            _ if is_of_call(graph, node) => {}
            _ => drop(splitter.place(stage, index)),
        }
    }
    let output = |(&index, target): (&usize, &Target)| {
        let (own, device) = (splitter.stage_of[index], graph.nodes[index].device);
        // On a GPU, only the last stage knows whether any has met a bad index.
        let can_wait = device != Device::CPU && device == splitter.drafts[last].device;
        let mut input =
            |at| splitter.drafts[last].read(Origin::Input(at), graph.inputs[at].clone());
        let (stage, target) = match *target {
            Target::Any if is_of_call(graph, &graph.nodes[index]) => {
                return splitter.export(index);
            }
            Target::State(at) if own == last || can_wait => (last, Target::State(input(at))),
            Target::Carry(at) if own == last => (last, Target::Carry(input(at))),
            // A later stage may yet fail, or read the old value.
            Target::State(at) | Target::Carry(at) => {
                (own, Target::Layout(graph.inputs[at].1.clone()))
            }
            _ => (own, target.clone()),
        };
        splitter.output(stage, index, target)
    };
    let outputs = graph.outputs.iter().zip(targets).map(output).collect();
    (splitter.drafts, outputs)
}
