//! A traced function, which can be run or applied again under other transforms.

use std::fmt;
use std::sync::OnceLock;

use burnish_ir::{Layout, Prim, Result};

use crate::compiler::{self, Pipeline, Target};
use crate::dispatch::apply_on;
use crate::graph::{Graph, NodeOp};
use crate::{Value, batch, eager, jit};

/// About what a node takes, in the graph and once compiled.
const BYTES_PER_NODE: usize = 1 << 10;

pub(super) struct Body {
    graph: Graph,
    /// Zeros of the types of its inputs and outputs.
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    /// The inputs that are random generators' states. Each has its next value at the same place
    /// among the outputs, and all examples of a batch share it.
    pub counters: Vec<usize>,
    /// In a loop, how many of the first outputs are the next values of the first inputs.
    pub carried: Option<usize>,
    compiled: OnceLock<Pipeline>,
}

impl Body {
    pub fn new(
        graph: Graph,
        inputs: Vec<Value>,
        counters: Vec<usize>,
        carried: Option<usize>,
    ) -> Body {
        let nodes = graph.outputs.iter().map(|&output| &graph.nodes[output]);
        let outputs =
            nodes.map(|node| Value::zeros(&node.shape, node.dtype, node.device)).collect();
        Body { graph, inputs, outputs, counters, carried, compiled: OnceLock::new() }
    }

    /// Goes through its operations on `inputs`, as the function itself would.
    pub fn apply(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        let mut values: Vec<Vec<Value>> = Vec::with_capacity(self.graph.nodes.len());
        for node in &self.graph.nodes {
            let operands = || node.inputs.iter().map(|&input| &values[input][0]);
            let value = match &node.op {
                NodeOp::Input(at) => inputs[*at].clone(),
                NodeOp::Prim(Prim::Fill(scalar)) => Value::splat(*scalar, &node.shape, node.device),
                NodeOp::Prim(prim) => {
                    let operands: Vec<_> = operands().collect();
                    apply_on(prim.clone(), &operands, &node.shape, node.dtype, node.device)?
                }
                NodeOp::Stop => values[node.inputs[0]][0].stop_gradient(),
                NodeOp::Result(at) => values[node.inputs[0]][*at].clone(),
                NodeOp::Call(call) => {
                    values.push(call.apply(&operands().cloned().collect::<Vec<_>>())?);
                    continue;
                }
                NodeOp::Constant(_) | NodeOp::Product(..) => unreachable!("a body has none"),
            };
            values.push(vec![value]);
        }
        Ok(self.graph.outputs.iter().map(|&output| values[output][0].clone()).collect())
    }

    /// Which outputs differ between examples, if the `batched` inputs do.
    pub fn spread(&self, batched: &[bool]) -> Vec<bool> {
        let mut flags: Vec<Vec<bool>> = Vec::with_capacity(self.graph.nodes.len());
        for node in &self.graph.nodes {
            let mut operands = node.inputs.iter().map(|&input| flags[input][0]);
            flags.push(match &node.op {
                NodeOp::Input(at) => vec![batched[*at]],
                NodeOp::Result(at) => vec![flags[node.inputs[0]][*at]],
                NodeOp::Call(call) => call.spread(&operands.collect::<Vec<_>>()),
                _ => vec![operands.any(|flag| flag)],
            });
        }
        self.graph.outputs.iter().map(|&output| flags[output][0]).collect()
    }

    /// For a loop's body: which inputs differ between examples in some turn.
    pub fn spread_over_turns(&self, batched: &[bool]) -> Vec<bool> {
        let mut flags = batched.to_vec();
        loop {
            let outputs = self.spread(&flags);
            let newly = (0..self.carried.unwrap_or(0)).filter(|&at| outputs[at] && !flags[at]);
            match newly.collect::<Vec<_>>() {
                newly if newly.is_empty() => return flags,
                newly => newly.into_iter().for_each(|at| flags[at] = true),
            }
        }
    }

    /// [`Self::apply`] for `size` examples. The outputs that are `whole` come as whole batches.
    pub fn map(
        &self,
        size: usize,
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
    pub fn flattened(&self) -> Result<Graph> {
        jit::trace_types(&self.inputs, |inputs| self.apply(inputs))
    }

    fn compiled(&self) -> Result<&Pipeline> {
        if let Some(pipeline) = self.compiled.get() {
            return Ok(pipeline);
        }
        let target = |(at, output): (usize, &Value)| match self.carried {
            Some(carried) if at < carried => Target::State(at),
            Some(_) => Target::Layout(Layout::contiguous(output.shape())),
            None => Target::Any,
        };
        let targets: Vec<Target> = self.outputs.iter().enumerate().map(target).collect();
        let pipeline = compiler::compile(self.flattened()?, &targets)?;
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
        let of_node = |node: &crate::graph::Node| match &node.op {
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
