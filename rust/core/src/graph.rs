//! A traced computation.

use burnish_ir::{DType, Device, Dims, Epilogue, Layout, Prim, Result};
use smallvec::SmallVec;

use crate::Value;
use crate::calls::Call;
use crate::dispatch::apply_on;

#[derive(Clone, Default)]
pub(crate) struct Graph {
    /// In order: a node names only earlier ones.
    pub nodes: Vec<Node>,
    /// The dtype and strides that each input will have. Its offset is given at run time.
    pub inputs: Vec<(DType, Layout)>,
    pub constants: Vec<Value>,
    pub outputs: Vec<usize>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub op: NodeOp,
    pub inputs: SmallVec<[usize; 3]>,
    pub shape: Dims,
    pub dtype: DType,
    pub device: Device,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum NodeOp {
    Input(usize),
    Constant(usize),
    Prim(Prim),
    /// A matmul or a forward convolution that has taken in the steps after it.
    Product(Prim, Epilogue),
    /// It has no value of its own. Only `Result` nodes read it.
    Call(Call),
    Result(usize),
    /// `stop_gradient`, in a body that may yet be differentiated.
    Stop,
}

impl Node {
    /// A node of the type of `value`, with no inputs.
    pub fn standing_for(op: NodeOp, value: &Value) -> Node {
        let (shape, inputs) = (value.layout.shape.clone(), SmallVec::new());
        Node { op, inputs, shape, dtype: value.dtype, device: value.device }
    }

    /// Another way to make a value of this node's type.
    pub fn remade(&self, op: NodeOp, inputs: &[usize]) -> Node {
        Node { op, inputs: SmallVec::from_slice(inputs), shape: self.shape.clone(), ..*self }
    }

    pub fn prim(&self) -> Option<&Prim> {
        if let NodeOp::Prim(prim) = &self.op { Some(prim) } else { None }
    }

    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }
}

impl Graph {
    pub fn push(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// The node for a value that is known now, which has a buffer.
    pub fn constant(&mut self, value: Value) -> Node {
        let node = Node::standing_for(NodeOp::Constant(self.constants.len()), &value);
        self.constants.push(value);
        node
    }

    /// How many times each node is read. Being an output counts once.
    pub fn use_counts(&self) -> Vec<usize> {
        let mut counts = vec![0; self.nodes.len()];
        let reads = self.nodes.iter().flat_map(|node| &node.inputs);
        reads.chain(&self.outputs).for_each(|&node| counts[node] += 1);
        counts
    }

    /// Goes through its operations on `inputs`, as the traced function itself would.
    pub fn apply(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        let mut values: Vec<Vec<Value>> = Vec::with_capacity(self.nodes.len());
        let mut uses = self.use_counts();
        for node in &self.nodes {
            let operands = || node.inputs.iter().map(|&input| &values[input][0]);
            let results = match &node.op {
                NodeOp::Input(at) => vec![inputs[*at].clone()],
                NodeOp::Constant(at) => vec![self.constants[*at].clone()],
                &NodeOp::Prim(Prim::Fill(x)) => vec![Value::splat(x, &node.shape, node.device)],
                NodeOp::Prim(prim) => {
                    let operands: Vec<_> = operands().collect();
                    vec![apply_on(prim.clone(), &operands, &node.shape, node.dtype, node.device)?]
                }
                NodeOp::Stop => vec![values[node.inputs[0]][0].stop_gradient()],
                NodeOp::Result(at) => vec![values[node.inputs[0]][*at].clone()],
                NodeOp::Call(call) => call.apply(&operands().cloned().collect::<Vec<_>>())?,
                NodeOp::Product(..) => unreachable!("only the compiler makes these"),
            };
            values.push(results);
            for &input in &node.inputs {
                uses[input] -= 1;
                if uses[input] == 0 {
                    values[input].clear();
                }
            }
        }
        Ok(self.outputs.iter().map(|&output| values[output][0].clone()).collect())
    }

    /// Builds a new graph. `rewrite` gets it so far, each node's old index, and the node with its
    /// inputs renumbered; it returns the new node that stands for it.
    pub fn rebuild(
        mut self,
        mut rewrite: impl FnMut(&mut Graph, usize, Node) -> Result<usize>,
    ) -> Result<Graph> {
        let mut renumbered = Vec::with_capacity(self.nodes.len());
        for (index, mut node) in std::mem::take(&mut self.nodes).into_iter().enumerate() {
            node.inputs.iter_mut().for_each(|input| *input = renumbered[*input]);
            renumbered.push(rewrite(&mut self, index, node)?);
        }
        self.outputs.iter_mut().for_each(|output| *output = renumbered[*output]);
        Ok(self)
    }
}
