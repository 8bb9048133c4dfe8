//! A traced computation.

use burnish_ir::{
    DType, Device, Dims, External, KernelOp, Layout, Prim, Quantity, Result, Scalar, Size, Typed,
    View, bail, check_shape, examples,
};
use smallvec::SmallVec;

use crate::Value;
use crate::calls::Call;
use crate::dispatch::{apply_on, apply_several};
use crate::ops::Term;

/// `S` is the kind of its sizes: [`Size`] as it is traced, and `usize` in the compiler.
#[derive(Clone)]
pub(crate) struct Graph<S = Size> {
    /// In order: a node names only earlier ones.
    pub nodes: Vec<Node<S>>,
    /// The dtype and strides that each input will have. Its offset is given at run time.
    pub inputs: Vec<(DType, Layout)>,
    pub constants: Vec<Value>,
    pub outputs: Vec<usize>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Node<S = Size> {
    pub op: NodeOp<S>,
    pub inputs: SmallVec<[usize; 3]>,
    pub shape: SmallVec<[S; 4]>,
    pub dtype: DType,
    pub device: Device,
}

/// A call, and a primitive with several results, has no value of its own. Only `Result` nodes read it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum NodeOp<S = Size> {
    Input(usize),
    Constant(usize),
    /// A number that is computed from free sizes, everywhere.
    Number(Quantity),
    Prim(Prim<S>),
    Call(Call),
    Result(usize),
    /// `stop_gradient`, in a body that may yet be differentiated.
    Stop,
}

impl<S> Default for Graph<S> {
    fn default() -> Self {
        let (nodes, inputs, constants, outputs) = Default::default();
        Graph { nodes, inputs, constants, outputs }
    }
}

impl<S: Copy> Node<S> {
    /// Another way to make a value of this node's type.
    pub fn remade(&self, op: NodeOp<S>, inputs: &[usize]) -> Self {
        Node { op, inputs: SmallVec::from_slice(inputs), shape: self.shape.clone(), ..*self }
    }

    pub fn prim(&self) -> Option<&Prim<S>> {
        if let NodeOp::Prim(prim) = &self.op { Some(prim) } else { None }
    }

    pub fn kernel(&self) -> Option<&KernelOp> {
        self.prim()?.kernel()
    }

    pub fn has_several_results(&self) -> bool {
        matches!(self.op, NodeOp::Call(_)) || self.prim().is_some_and(Prim::has_several_results)
    }
}

impl Node {
    /// A node of the type of `value`, with no inputs.
    pub fn standing_for(op: NodeOp, value: &Value) -> Node {
        let (shape, inputs) = (value.sizes().into(), SmallVec::new());
        Node { op, inputs, shape, dtype: value.dtype, device: value.device }
    }

    /// Zeros of its type.
    pub fn zeros(&self) -> Value {
        Value::zeros(&self.shape, self.dtype, self.device)
    }
}

impl Node<usize> {
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }
}

impl<S: Copy + From<usize>> Graph<S> {
    pub fn push(&mut self, node: Node<S>) -> usize {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    /// The node for a value that is known now, which has a buffer.
    pub fn constant(&mut self, value: Value) -> Node<S> {
        let (op, inputs) = (NodeOp::Constant(self.constants.len()), SmallVec::new());
        let shape = value.shape().iter().map(|&size| size.into()).collect();
        let node = Node { op, inputs, shape, dtype: value.dtype, device: value.device };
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

    /// Builds a new graph. `rewrite` gets it so far, each node's old index, and the node with its
    /// inputs renumbered; it returns the new node that stands for it.
    pub fn rebuild(
        mut self,
        mut rewrite: impl FnMut(&mut Self, usize, Node<S>) -> Result<usize>,
    ) -> Result<Self> {
        let mut renumbered = Vec::with_capacity(self.nodes.len());
        let old = std::mem::replace(&mut self.nodes, Vec::with_capacity(renumbered.capacity()));
        for (index, mut node) in old.into_iter().enumerate() {
            node.inputs.iter_mut().for_each(|input| *input = renumbered[*input]);
            renumbered.push(rewrite(&mut self, index, node)?);
        }
        self.outputs.iter_mut().for_each(|output| *output = renumbered[*output]);
        Ok(self)
    }

    /// Without the nodes that no output needs.
    pub fn pruned(mut self) -> Self {
        const DEAD: usize = usize::MAX;
        let mut places = vec![DEAD; self.nodes.len()];
        self.outputs.iter().for_each(|&output| places[output] = 0);
        for (index, node) in self.nodes.iter().enumerate().rev() {
            if places[index] != DEAD {
                node.inputs.iter().for_each(|&input| places[input] = 0);
            }
        }
        let (mut index, mut kept) = (0, 0);
        self.nodes.retain_mut(|node| {
            let is_live = places[index] != DEAD;
            if is_live {
                node.inputs.iter_mut().for_each(|input| *input = places[*input]);
                (places[index], kept) = (kept, kept + 1);
            }
            index += 1;
            is_live
        });
        self.outputs.iter_mut().for_each(|output| *output = places[*output]);
        self
    }
}

/// What a size or a number of one trace is in another.
pub(crate) type Resize<'a> = &'a mut dyn FnMut(Quantity) -> Result<Quantity>;

pub(crate) fn resize(size: Size, by: Resize) -> Result<Size> {
    match size.is_free().then(|| by(size.into())).transpose()? {
        Some(Quantity::Size(size)) => Ok(size),
        Some(Quantity::Real(_)) => unreachable!("a size stays an integer"),
        None => Ok(size),
    }
}

/// The value of `number` as `dtype`, if it fits.
fn scalar(number: Quantity, dtype: DType) -> Result<Scalar> {
    Term::Number(number.fix()).to_value(dtype, &[], Device::CPU)?;
    Ok(Scalar::new(number.example(), dtype))
}

impl Graph {
    /// Goes through its operations on `inputs`, as the traced function itself would.
    pub fn apply(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        self.apply_with(inputs, |_, _| Ok(None))
    }

    /// The same, where `instead` gets each primitive's node and operands, and may give its result.
    pub fn apply_with(
        &self,
        inputs: &[Value],
        mut instead: impl FnMut(usize, &[&Value]) -> Result<Option<Value>>,
    ) -> Result<Vec<Value>> {
        let mut values: Vec<SmallVec<[Value; 1]>> = Vec::with_capacity(self.nodes.len());
        let mut uses = self.use_counts();
        for (index, node) in self.nodes.iter().enumerate() {
            let Node { op, shape, dtype, device, .. } = node;
            let operands = || node.inputs.iter().map(|&input| &values[input][0]);
            let owned = || operands().cloned().collect::<Vec<_>>();
            let one = |value| SmallVec::from_buf([value]);
            let results = match op {
                NodeOp::Input(at) => one(inputs[*at].clone()),
                NodeOp::Constant(at) => one(self.constants[*at].clone()),
                &NodeOp::Number(number) => {
                    one(Term::from(number).to_value(*dtype, shape, *device)?)
                }
                &NodeOp::Prim(Prim::Fill(x)) => one(Value::splat(x, shape, *device)),
                NodeOp::Prim(Prim::Kernel(op)) if op.has_several_results() => {
                    apply_several(op.clone(), &owned())?.into()
                }
                NodeOp::Prim(prim) => {
                    let operands: SmallVec<[_; 3]> = operands().collect();
                    one(match instead(index, &operands)? {
                        Some(result) => result,
                        None => apply_on(prim.clone(), &operands, Some((shape, *dtype)), *device)?,
                    })
                }
                NodeOp::Stop => one(values[node.inputs[0]][0].stop_gradient()),
                NodeOp::Result(at) => one(values[node.inputs[0]][*at].clone()),
                NodeOp::Call(call) => call.apply(&owned())?.into(),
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

    /// The same operations with other sizes in the place of the free ones, also in its bodies. Its
    /// inputs keep the layouts that they had.
    pub fn resized(&self, by: Resize) -> Result<Graph> {
        let mut one = |node: &Node| {
            let op = match &node.op {
                NodeOp::Prim(prim) => NodeOp::Prim(prim.map(|&size| resize(size, by))?),
                NodeOp::Number(number) => match by(*number)? {
                    free if free.is_free() => NodeOp::Number(free),
                    known => NodeOp::Prim(Prim::Fill(scalar(known, node.dtype)?)),
                },
                NodeOp::Call(call) => NodeOp::Call(call.resized(by)?),
                NodeOp::Input(_) | NodeOp::Constant(_) | NodeOp::Result(_) | NodeOp::Stop => {
                    node.op.clone()
                }
            };
            let shape = node.shape.iter().map(|&size| resize(size, by)).collect::<Result<_>>()?;
            Ok(Node { op, shape, inputs: node.inputs.clone(), ..*node })
        };
        let nodes = self.nodes.iter().map(&mut one).collect::<Result<_>>()?;
        let Graph { inputs, constants, outputs, .. } = self;
        Ok(Graph {
            nodes,
            inputs: inputs.clone(),
            constants: constants.clone(),
            outputs: outputs.clone(),
        })
    }

    /// With bodies that have only what a file holds.
    pub fn with_flattened_calls(mut self) -> Result<Graph> {
        for node in &mut self.nodes {
            if let NodeOp::Call(call) = &mut node.op {
                *call = call.flattened()?;
            }
        }
        Ok(self)
    }

    /// Checks each primitive of a graph that has been given other sizes. Tells whether all its
    /// tensors have elements; if not, it has to be [applied](Self::apply) again to be compiled.
    pub fn check(&self) -> Result<bool> {
        let shapes: Vec<Dims> = self.nodes.iter().map(|node| examples(&node.shape)).collect();
        shapes.iter().try_for_each(|shape| check_shape(shape))?;
        if shapes.iter().any(|shape| shape.contains(&0)) {
            return Ok(false);
        }
        let typed = |at: usize| Typed {
            dtype: self.nodes[at].dtype,
            shape: &shapes[at],
            sizes: &self.nodes[at].shape,
        };
        for (index, node) in self.nodes.iter().enumerate() {
            let (maker, result) = match node.op {
                NodeOp::Result(at) => (&self.nodes[node.inputs[0]], at),
                _ => (node, 0),
            };
            let is_own =
                |prim: &&Prim<Size>| prim.has_several_results() != std::ptr::eq(maker, node);
            if let Some(prim) = maker.prim().filter(is_own) {
                let inputs: SmallVec<[_; 3]> = maker.inputs.iter().map(|&at| typed(at)).collect();
                if prim.infer(&inputs, Some(typed(index)))?[result].sizes != node.shape {
                    bail!(Shape, "an operation does not give {}", typed(index));
                }
            }
        }
        Ok(true)
    }

    /// For the compiler: with its sizes put in, and with calls of outside kernels as primitives.
    pub fn fixed(self) -> Result<Graph<usize>> {
        let mut nodes: Vec<Node<usize>> = Vec::with_capacity(self.nodes.len());
        for Node { op, inputs, shape, dtype, device } in self.nodes {
            let op = match op {
                NodeOp::Input(at) => NodeOp::Input(at),
                NodeOp::Constant(at) => NodeOp::Constant(at),
                NodeOp::Result(at) => NodeOp::Result(at),
                NodeOp::Stop => unreachable!("a body is applied again before it is compiled"),
                NodeOp::Number(number) => NodeOp::Prim(Prim::Fill(scalar(number, dtype)?)),
                // A free axis may have turned out to have one element.
                NodeOp::Prim(Prim::Reduce(op, axes)) => {
                    match axes.iter().filter(|&axis| nodes[inputs[0]].shape[axis] > 1).collect() {
                        none if none == Default::default() => {
                            NodeOp::Prim(Prim::View(View::Reshape))
                        }
                        axes => NodeOp::Prim(Prim::Reduce(op, axes)),
                    }
                }
                NodeOp::Prim(prim) => NodeOp::Prim(prim.fixed()),
                NodeOp::Call(call) => match call.kernel() {
                    Some(kernel) => NodeOp::Prim(KernelOp::External(External(kernel)).into()),
                    None => NodeOp::Call(call),
                },
            };
            let shape = shape.iter().map(|size| size.fixed()).collect();
            nodes.push(Node { op, inputs, shape, dtype, device });
        }
        Ok(Graph { nodes, inputs: self.inputs, constants: self.constants, outputs: self.outputs })
    }
}
