//! A compiled function: one program, or several if it spans devices.
//!
//! A node's *depth* is the most transfers on any way from it to an output. The nodes of one depth
//! and device form a stage, and the deepest stages run first. So everything runs as late as it can:
//! a step on a GPU that takes its random state from the CPU is still one program there.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use burnish_ir::{DType, Device, Layout, Prim, Result};
use rustc_hash::FxHashMap;

use super::{Program, Target};
use crate::Value;
use crate::graph::{Graph, Node, NodeOp};

pub(crate) enum Pipeline {
    Single(Program),
    Staged { inputs: Vec<(DType, Layout)>, stages: Vec<Stage>, outputs: Vec<Origin> },
}

pub(crate) struct Stage {
    program: Program,
    /// Each is moved to the program's device if it is elsewhere.
    reads: Vec<Origin>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Input(usize),
    /// A stage, and one of its outputs.
    Stage(usize, usize),
}

/// A stage that is being put together.
#[derive(Default)]
struct Draft {
    graph: Graph,
    targets: Vec<Target>,
    reads: Vec<Origin>,
    /// The node here for each node of the whole.
    nodes: FxHashMap<usize, usize>,
}

impl Draft {
    /// The number of the input that comes from `origin`.
    fn read(&mut self, origin: Origin, input: (DType, Layout)) -> usize {
        self.reads.iter().position(|&read| read == origin).unwrap_or_else(|| {
            self.reads.push(origin);
            self.graph.inputs.push(input);
            self.reads.len() - 1
        })
    }
}

struct Splitter<'a> {
    graph: &'a Graph,
    stage_of: Vec<usize>,
    drafts: Vec<Draft>,
    /// Nodes that have been made outputs of their stages.
    exported: FxHashMap<usize, Origin>,
}

impl Splitter<'_> {
    fn output(&mut self, index: usize, target: Target) -> Origin {
        let stage = self.stage_of[index];
        let node = self.place(stage, index);
        let draft = &mut self.drafts[stage];
        draft.graph.outputs.push(node);
        draft.targets.push(target);
        Origin::Stage(stage, draft.targets.len() - 1)
    }

    /// An input of `stage` that holds the node `index` of an earlier one.
    fn import(&mut self, stage: usize, index: usize) -> NodeOp {
        let node = &self.graph.nodes[index];
        let layout = Layout::contiguous(&node.shape);
        let origin = match self.exported.get(&index) {
            Some(&origin) => origin,
            None => self.output(index, Target::Layout(layout.clone())),
        };
        self.exported.insert(index, origin);
        NodeOp::Input(self.drafts[stage].read(origin, (node.dtype, layout)))
    }

    /// The node in `stage` for the node `index`, whose operands have been placed in their own.
    fn place(&mut self, stage: usize, index: usize) -> usize {
        if let Some(&placed) = self.drafts[stage].nodes.get(&index) {
            return placed;
        }
        let (graph, node) = (self.graph, &self.graph.nodes[index]);
        let placed = match node.op {
            NodeOp::Input(at) => {
                let input = self.drafts[stage].read(Origin::Input(at), graph.inputs[at].clone());
                node.remade(NodeOp::Input(input), &[])
            }
            NodeOp::Constant(at) => self.drafts[stage].graph.constant(graph.constants[at].clone()),
            NodeOp::Prim(Prim::Fill(_) | Prim::Iota) => node.clone(),
            _ if self.stage_of[index] != stage => node.remade(self.import(stage, index), &[]),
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

/// Each node's stage, and each stage's device.
fn stages(graph: &Graph) -> (Vec<usize>, Vec<Device>) {
    let mut depths = vec![0; graph.nodes.len()];
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        let depth = depths[index] + usize::from(node.prim() == Some(&Prim::Transfer));
        node.inputs.iter().for_each(|&input| depths[input] = depths[input].max(depth));
    }
    let key = |index: usize| {
        let device = graph.nodes[index].device;
        (Reverse(depths[index]), device.kind as usize, device.index)
    };
    let devices: BTreeMap<_, _> =
        graph.nodes.iter().enumerate().map(|(index, node)| (key(index), node.device)).collect();
    let stage = |index| devices.range(..key(index)).count();
    ((0..graph.nodes.len()).map(stage).collect(), devices.into_values().collect())
}

impl Pipeline {
    pub(super) fn new(graph: Graph, targets: &[Target]) -> Result<Pipeline> {
        let device = graph.nodes.first().map_or(Device::CPU, |node| node.device);
        if graph.nodes.iter().all(|node| node.device == device) {
            return super::build(graph, targets, device).map(Pipeline::Single);
        }
        let (stage_of, devices) = stages(&graph);
        let drafts = devices.iter().map(|_| Draft::default()).collect();
        let mut splitter =
            Splitter { graph: &graph, stage_of, drafts, exported: Default::default() };
        for index in (0..graph.nodes.len()).filter(|&at| !graph.nodes[at].inputs.is_empty()) {
            splitter.place(splitter.stage_of[index], index);
        }
        let last = devices.len() - 1;
        let output = |(&index, target): (&usize, &Target)| {
            let target = match *target {
                Target::State(at) if splitter.stage_of[index] == last => {
                    let input = graph.inputs[at].clone();
                    Target::State(splitter.drafts[last].read(Origin::Input(at), input))
                }
                // A later stage may yet fail, or read the old value.
                Target::State(at) => Target::Layout(graph.inputs[at].1.clone()),
                _ => target.clone(),
            };
            splitter.output(index, target)
        };
        let outputs = graph.outputs.iter().zip(targets).map(output).collect();
        let stage = |(draft, device): (Draft, Device)| {
            Ok(Stage {
                program: super::build(draft.graph, &draft.targets, device)?,
                reads: draft.reads,
            })
        };
        let stages = splitter.drafts.into_iter().zip(devices).map(stage).collect::<Result<_>>()?;
        Ok(Pipeline::Staged { inputs: graph.inputs, stages, outputs })
    }

    fn programs(&self) -> impl Iterator<Item = &Program> {
        let (single, stages) = match self {
            Pipeline::Single(program) => (Some(program), &[][..]),
            Pipeline::Staged { stages, .. } => (None, &stages[..]),
        };
        single.into_iter().chain(stages.iter().map(|stage| &stage.program))
    }

    /// The strides that an input must have.
    pub fn layout(&self, input: usize) -> &Layout {
        match self {
            Pipeline::Single(Program { inputs, .. }) | Pipeline::Staged { inputs, .. } => {
                &inputs[input].1
            }
        }
    }

    /// Whether an output may be a view of `input`.
    pub fn passes_through(&self, input: usize) -> bool {
        match self {
            Pipeline::Single(program) => program.passes_through(input),
            Pipeline::Staged { stages, .. } => stages.iter().any(|Stage { program, reads }| {
                let at = reads.iter().position(|&read| read == Origin::Input(input));
                at.is_some_and(|at| program.passes_through(at))
            }),
        }
    }

    pub fn work(&self) -> usize {
        self.programs().map(|program| program.work).fold(0, usize::saturating_add)
    }

    pub fn retained_bytes(&self) -> usize {
        self.programs().map(Program::retained_bytes).sum()
    }

    /// As [`Program::run`].
    pub fn run(&self, inputs: &[&Value]) -> Result<Vec<Value>> {
        let (stages, outputs) = match self {
            Pipeline::Single(program) => return program.run(inputs),
            Pipeline::Staged { stages, outputs, .. } => (stages, outputs),
        };
        fn find<'a>(inputs: &[&'a Value], results: &'a [Vec<Value>], origin: Origin) -> &'a Value {
            match origin {
                Origin::Input(at) => inputs[at],
                Origin::Stage(stage, at) => &results[stage][at],
            }
        }
        let mut results = Vec::with_capacity(stages.len());
        for Stage { program, reads } in stages {
            let reads = || reads.iter().map(|&origin| find(inputs, &results, origin));
            let moved =
                |x: &Value| (x.device != program.device).then(|| x.transfer(program.device));
            let moved = reads().map(|x| moved(x).transpose()).collect::<Result<Vec<_>>>()?;
            let reads = reads().zip(&moved).map(|(read, moved)| moved.as_ref().unwrap_or(read));
            let outputs = program.run(&reads.collect::<Vec<_>>())?;
            results.push(outputs);
        }
        Ok(outputs.iter().map(|&origin| find(inputs, &results, origin).clone()).collect())
    }
}

impl fmt::Display for Pipeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Pipeline::Single(program) = self {
            return write!(f, "{program}");
        }
        let stage = |(index, program): (usize, &Program)| {
            format!("stage {} on {}\n{program}", index + 1, program.device)
        };
        f.write_str(&self.programs().enumerate().map(stage).collect::<Vec<_>>().join("\n"))
    }
}
