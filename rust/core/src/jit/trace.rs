//! A trace under way: the graph so far, and the handles from outside that it has met.

use burnish_ir::{DType, Device, Layout, Prim, Result, Scalar, bail};
use rustc_hash::FxHashMap;

use crate::graph::{Graph, Node, NodeOp};
use crate::value::Data;
use crate::{Tensor, Value, autodiff, scope};

/// A step of a large model has tens of thousands of operations. Past this, it is a runaway loop.
const MAX_NODES: usize = 2_000_000;

pub(crate) struct Trace {
    pub id: u64,
    pub graph: Graph,
    /// One for each of the graph's inputs, in order.
    pub(super) states: Vec<State>,
    /// The state of each argument.
    pub(super) arguments: Vec<usize>,
    /// By handle id: its state, and whether the handle is an argument's stand-in.
    known: FxHashMap<u64, (usize, bool)>,
}

/// A handle from outside the trace.
pub(super) struct State {
    pub handle: Tensor,
    /// What the function is given in its place, if it is an argument.
    stand_in: Option<Tensor>,
    /// Whether the function reached it other than as an argument.
    pub captured: bool,
    /// Whether it came with history that `backward` may want.
    pub tracked: bool,
    pub written: bool,
    pub current: Value,
}

impl Trace {
    pub(super) fn new() -> Trace {
        let (states, arguments, known) = Default::default();
        Trace { id: scope::next_id(), graph: Graph::default(), states, arguments, known }
    }

    fn push(&mut self, node: Node) -> Value {
        let (dtype, layout, device) = (node.dtype, Layout::contiguous(&node.shape), node.device);
        Value::new(
            Data::Traced { trace: self.id, node: self.graph.push(node) },
            dtype,
            layout,
            device,
        )
    }

    /// A new input of the type of `like`, which will come with `layout`.
    pub(super) fn input(&mut self, like: &Value, layout: Layout) -> Value {
        let op = NodeOp::Input(self.graph.inputs.len());
        self.graph.inputs.push((like.dtype, layout));
        if like.numel() == 0 {
            return Value::splat(Scalar::zero(like.dtype), like.shape(), like.device);
        }
        self.push(Node::standing_for(op, like))
    }

    /// The node that holds `value`. A value from outside the trace becomes a constant.
    pub(super) fn node(&mut self, value: &Value) -> Result<usize> {
        let node = match value.data {
            Data::Traced { trace, node } if trace == self.id => return Ok(node),
            Data::Traced { .. } => return Err(scope::escaped()),
            Data::Splat(x) => Node::standing_for(NodeOp::Prim(Prim::Fill(x)), value),
            Data::Buffer(_) => self.graph.constant(value.stop_gradient()),
        };
        Ok(self.graph.push(node))
    }

    pub fn record(
        &mut self,
        prim: &Prim,
        inputs: &[&Value],
        shape: &[usize],
        dtype: DType,
        device: Device,
    ) -> Result<Value> {
        if self.graph.nodes.len() >= MAX_NODES {
            bail!(
                Trace,
                "the traced function has more than {MAX_NODES} operations; Python loops unroll, \
                 so compile the body of the loop and call it repeatedly"
            );
        }
        let inputs = inputs.iter().map(|input| self.node(input)).collect::<Result<_>>()?;
        let op = NodeOp::Prim(prim.clone());
        Ok(self.push(Node { op, inputs, shape: shape.into(), dtype, device }))
    }

    /// The index of a handle's state, and whether the handle is a stand-in.
    fn state(&mut self, handle: &Tensor) -> Result<(usize, bool)> {
        if let Some(&known) = self.known.get(&handle.id()) {
            return Ok(known);
        }
        let value = handle.stored()?;
        if value.is_traced() {
            return Err(scope::escaped());
        }
        // A dense layout is likely to come again. Any other is copied on the way in.
        let order = if value.layout.is_dense() {
            value.layout.order()
        } else {
            (0..value.rank()).collect()
        };
        let mut current = self.input(&value, Layout::dense(value.shape(), order.into_iter()));
        current.history.clone_from(&value.history);
        self.states.push(State {
            handle: handle.clone(),
            stand_in: None,
            captured: false,
            tracked: !handle.is_leaf() && autodiff::awaits_backward(&value),
            written: false,
            current,
        });
        self.known.insert(handle.id(), (self.states.len() - 1, false));
        Ok((self.states.len() - 1, false))
    }

    /// A stand-in for an argument. If the function got the handle itself, nobody could tell whether
    /// it used the argument or a closure that happens to hold the same tensor in this call.
    pub(super) fn argument(&mut self, handle: &Tensor) -> Result<Tensor> {
        let (index, _) = self.state(handle)?;
        self.arguments.push(index);
        let State { stand_in, current, .. } = &mut self.states[index];
        let stand_in = stand_in
            .get_or_insert_with(|| Tensor::with_leaf(current.clone(), handle.leaf().cloned()));
        self.known.insert(stand_in.id(), (index, true));
        Ok(stand_in.clone())
    }

    fn touch(&mut self, handle: &Tensor) -> Result<&mut State> {
        let (index, is_stand_in) = self.state(handle)?;
        self.states[index].captured |= !is_stand_in;
        Ok(&mut self.states[index])
    }

    pub fn read(&mut self, handle: &Tensor) -> Result<Value> {
        Ok(self.touch(handle)?.current.clone())
    }

    /// Returns the value that it replaces.
    pub fn write(&mut self, handle: &Tensor, value: Value) -> Result<Value> {
        let state = self.touch(handle)?;
        state.written = true;
        Ok(std::mem::replace(&mut state.current, value))
    }
}
