//! A traced function, which can be run or applied again under other transforms.

use std::fmt;
use std::sync::{Arc, OnceLock};

use burnish_ir::{Layout, Prim, Quantity, Result, Size, View};

use super::Call;
use crate::compiler::{self, Pipeline, Target};
use crate::graph::{Graph, Node, NodeOp, Resize};
use crate::lru::Lru;
use crate::{Value, batch, eager, jit};

/// About what a node takes, in the graph and once compiled.
const BYTES_PER_NODE: usize = 1 << 10;

/// How many of its forms for other sizes it keeps.
const MAX_RESIZED: usize = 256;

/// Clones share its program.
#[derive(Clone)]
pub(super) struct Body {
    pub graph: Arc<Graph>,
    /// Zeros of the types of its inputs and outputs.
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// The inputs that are random generators' states. Each has its next value at the same place
    /// among the outputs, and all examples of a batch share it.
    pub counters: Vec<usize>,
    /// In a loop, how many of the first outputs are the next values of the first inputs.
    pub carried: Option<usize>,
    compiled: Arc<OnceLock<Pipeline>>,
    resized: Arc<OnceLock<Resized>>,
}

/// A loop's body seldom depends on all of a function's free sizes, and never on the loop's length.
struct Resized {
    free: Vec<Quantity>,
    /// By the values of those.
    bodies: Lru<Vec<Quantity>, Body>,
}

impl Body {
    pub fn new(
        graph: Graph,
        inputs: Vec<Value>,
        counters: Vec<usize>,
        carried: Option<usize>,
    ) -> Body {
        let outputs = graph.outputs.iter().map(|&output| graph.nodes[output].zeros()).collect();
        let (graph, compiled, resized) = (graph.into(), Arc::default(), Arc::default());
        Body { graph, inputs, outputs, counters, carried, compiled, resized }
    }

    /// As [`Graph::resized`].
    pub fn resized(&self, by: Resize) -> Result<Body> {
        let remade = |by: Resize| {
            let inputs = super::resized_types(&self.inputs, by)?;
            Ok(Body::new(self.graph.resized(by)?, inputs, self.counters.clone(), self.carried))
        };
        let Resized { free, bodies } = self.resized.get_or_init(|| {
            let mut free = rustc_hash::FxHashSet::default();
            let _: Result<_> = remade(&mut |size| {
                free.insert(size);
                Ok(size)
            });
            Resized { free: free.into_iter().collect(), bodies: Lru::new(MAX_RESIZED, usize::MAX) }
        });
        let values = free.iter().map(|&size| by(size)).collect::<Result<Vec<_>>>()?;
        if values == *free {
            return Ok(self.clone());
        }
        bodies.get_or_make(values, || remade(by).map(|body| (body, 0)))
    }

    /// Goes through its operations on `inputs`, as the function itself would.
    pub fn apply(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        self.graph.apply(inputs)
    }

    /// Which outputs differ between examples, if the `batched` inputs do.
    pub fn spread(&self, batched: &[bool]) -> Vec<bool> {
        self.propagate(batched, Call::spread, |_| true)
    }

    /// For a loop's body: which inputs differ between examples in some turn.
    pub fn spread_over_turns(&self, batched: &[bool]) -> Vec<bool> {
        self.over_turns(batched, Body::spread).0
    }

    /// Which outputs, in some turn, a gradient can pass through to one of the `tracked` inputs.
    pub fn flows(&self, tracked: &[bool]) -> Vec<bool> {
        fn once(body: &Body, tracked: &[bool]) -> Vec<bool> {
            let passes = |node: &Node| node.dtype.is_float() && node.op != NodeOp::Stop;
            body.propagate(tracked, Call::flows, passes)
        }
        let (mut tracked, outputs) = self.over_turns(tracked, once);
        // A loop may have no turns.
        tracked.truncate(self.carried.unwrap_or(0));
        tracked.extend_from_slice(&outputs[tracked.len()..]);
        tracked
    }

    /// The flags of the outputs, where a node that `passes` has one if any of its operands does.
    fn propagate(
        &self,
        inputs: &[bool],
        through: fn(&Call, &[bool]) -> Vec<bool>,
        passes: fn(&Node) -> bool,
    ) -> Vec<bool> {
        let mut flags: Vec<Vec<bool>> = Vec::with_capacity(self.graph.nodes.len());
        for node in &self.graph.nodes {
            let mut operands = node.inputs.iter().map(|&input| flags[input][0]);
            flags.push(match &node.op {
                NodeOp::Input(at) => vec![inputs[*at]],
                // The results of a primitive share one flag.
                NodeOp::Result(at) => match &flags[node.inputs[0]][..] {
                    &[flag] => vec![flag],
                    each => vec![each[*at]],
                },
                NodeOp::Call(call) => through(call, &operands.collect::<Vec<_>>()),
                NodeOp::Prim(prim) if prim.has_several_results() => vec![operands.any(|flag| flag)],
                _ => vec![passes(node) && operands.any(|flag| flag)],
            });
        }
        self.graph.outputs.iter().map(|&output| flags[output][0]).collect()
    }

    /// The inputs and outputs that have a flag in some turn, if `turn` gives one turn's outputs.
    fn over_turns(
        &self,
        first: &[bool],
        turn: fn(&Body, &[bool]) -> Vec<bool>,
    ) -> (Vec<bool>, Vec<bool>) {
        let (mut flags, carried) = (first.to_vec(), self.carried.unwrap_or(0));
        loop {
            let outputs = turn(self, &flags);
            match (0..carried).filter(|&at| outputs[at] && !flags[at]).collect::<Vec<_>>() {
                newly if newly.is_empty() => return (flags, outputs),
                newly => newly.into_iter().for_each(|at| flags[at] = true),
            }
        }
    }

    /// For each input, whether a derivative may need its elements. It needs none of a tensor that
    /// is only written to and passed on.
    pub fn reads(&self) -> Vec<bool> {
        let (mut is_read, mut inputs) =
            (vec![false; self.graph.nodes.len()], vec![false; self.inputs.len()]);
        for (index, node) in self.graph.nodes.iter().enumerate().rev() {
            let only_moves = matches!(
                node.prim(),
                Some(Prim::Update(_) | Prim::Scatter(_) | Prim::View(View::Reshape))
            );
            for (position, &input) in node.inputs.iter().enumerate() {
                is_read[input] |= is_read[index] || !only_moves || position > 0;
            }
            if let NodeOp::Input(at) = node.op {
                inputs[at] |= is_read[index];
            }
        }
        inputs
    }

    /// [`Self::apply`] for `size` examples. The outputs that are `whole` come as whole batches.
    pub fn map(
        &self,
        size: Size,
        inputs: &[Value],
        batched: &[bool],
        whole: &[bool],
    ) -> Result<Vec<Value>> {
        batch::open(size, |lanes| {
            let outputs = self.apply(&lanes.examples(inputs, batched))?;
            let finish = |(output, &whole): (Value, &bool)| {
                if whole { lanes.whole(&output) } else { Ok(output) }
            };
            outputs.into_iter().zip(whole).map(finish).collect()
        })
    }

    /// Its graph, without what only a transform needs.
    fn flattened(&self, keeps_names: bool) -> Result<Graph> {
        jit::trace_types(&self.inputs, keeps_names, |inputs| self.apply(inputs))
    }

    /// With only what a file holds, also in its own calls.
    pub fn for_file(&self) -> Result<Body> {
        let graph = self.flattened(true)?.pruned().with_flattened_calls()?;
        Ok(Body::new(graph, self.inputs.clone(), self.counters.clone(), self.carried))
    }

    fn compiled(&self) -> Result<&Pipeline> {
        if let Some(pipeline) = self.compiled.get() {
            return Ok(pipeline);
        }
        let target = |(at, output): (usize, &Value)| match self.carried {
            Some(carried) if at < carried => Target::Carry(at),
            Some(_) => Target::Layout(Layout::contiguous(output.shape())),
            None => Target::Any,
        };
        let targets: Vec<Target> = self.outputs.iter().enumerate().map(target).collect();
        let pipeline = compiler::compile(self.flattened(false)?, &targets)?;
        Ok(self.compiled.get_or_init(|| pipeline))
    }

    /// Runs it on `inputs`, which it leaves in the form that it takes them in. In a loop, it may
    /// write over those that are carried.
    pub fn run(&self, inputs: &mut [Value]) -> Result<Vec<Value>> {
        let pipeline = self.compiled()?;
        for (at, input) in inputs.iter_mut().enumerate() {
            if let Some(fitted) = eager::fit(input, pipeline.layout(at))? {
                *input = fitted;
            }
        }
        pipeline.run(&inputs.iter().collect::<Vec<_>>())
    }

    pub fn retained_bytes(&self) -> usize {
        let of_node = |node: &Node| match &node.op {
            NodeOp::Call(call) => call.retained_bytes(),
            _ => BYTES_PER_NODE,
        };
        self.graph.nodes.iter().map(of_node).sum()
    }
}

/// Its plan, indented, on lines of its own.
impl fmt::Display for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plan = self.compiled().map_or_else(|error| error.to_string(), Pipeline::to_string);
        plan.lines().try_for_each(|line| write!(f, "\n    {line}"))
    }
}
