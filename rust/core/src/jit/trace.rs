//! A trace under way: the graph so far, and the handles from outside that it has met.

use burnish_ir::{
    DType, Device, KernelOp, Layout, Prim, Quantity, Result, Scalar, Size, Sizes, Type, bail,
};
use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::capture::Captures;
use crate::calls::Call;
use crate::graph::{Graph, Node, NodeOp};
use crate::scope::{self, Context};
use crate::tensor::WeakTensor;
use crate::value::Data;
use crate::{Tensor, Value, autodiff, batch, compiler};

/// A step of a large model has tens of thousands of operations. Past this, it is a runaway loop.
const MAX_NODES: usize = 2_000_000;
/// Memory is set aside for this many nodes at a time.
const STRETCH: usize = 4096;

#[derive(Default)]
pub(crate) struct Trace {
    pub id: u64,
    pub graph: Graph,
    /// In a trace of `jit`, one for each of the graph's inputs, in order.
    pub states: Vec<State>,
    /// The state of each argument.
    pub(super) arguments: Vec<usize>,
    /// The state of each handle, by its id.
    known: FxHashMap<u64, usize>,
    /// The handles that have been made in it.
    pub made: Vec<WeakTensor>,
    /// How many nodes there is known to be memory for.
    room: usize,
    /// Whether it has run into a limit, so that its graph should not be run.
    pub is_exhausted: bool,
    /// Whether a composite stays one node, as in a body and for a file.
    pub keeps_names: bool,
    /// Whether it is of a function that control flow holds, for errors to say so.
    pub is_loop_body: bool,
    /// Only a body has these.
    pub(super) captures: Option<Captures>,
}

/// A handle from outside the trace.
#[derive(Clone)]
pub(crate) struct State {
    pub handle: Tensor,
    /// Whether it came with history that `backward` may want.
    pub tracked: bool,
    pub written: bool,
    /// Whether it is a random generator's.
    pub is_counter: bool,
    /// The graph's input that holds it at the start, and that input as a value.
    pub input: (usize, Value),
    pub current: Value,
}

impl Trace {
    pub(super) fn new() -> Trace {
        Trace { id: scope::next_id(), room: STRETCH, ..Trace::default() }
    }

    /// A trace whose first states are those of `args`. Those that have `sizes` are traced with them.
    pub(crate) fn with_arguments(args: &[Tensor], sizes: &[Option<Sizes>]) -> Result<Trace> {
        let mut trace = Trace::new();
        for (at, arg) in args.iter().enumerate() {
            let state = trace.state(arg, None, sizes.get(at).and_then(Option::as_deref))?;
            trace.arguments.push(state);
        }
        Ok(trace)
    }

    /// A body whose first states are those of `args`, as the transforms under way see them.
    pub(super) fn in_transform(args: &[Tensor]) -> Result<Trace> {
        let mut trace = Trace { is_loop_body: false, ..Trace::for_body() };
        let state = |arg| scope::with(|context| trace.state(arg, Some(context), None));
        trace.arguments = args.iter().map(state).collect::<Result<_>>()?;
        Ok(trace)
    }

    /// Its graph and its states. A body has captured nothing.
    pub(crate) fn duplicate(&self) -> Trace {
        let (graph, states) = (self.graph.clone(), self.states.clone());
        let captures = self.captures.as_ref().map(|_| Captures::default());
        Trace {
            id: self.id,
            graph,
            states,
            captures,
            keeps_names: self.keeps_names,
            ..Trace::default()
        }
    }

    /// The handles that have been made in it and are still alive.
    pub fn live_handles(&self) -> Vec<Tensor> {
        self.made.iter().filter_map(WeakTensor::upgrade).collect()
    }

    fn push(&mut self, node: Node) -> Value {
        let data = Data::Traced { trace: self.id, node: self.graph.nodes.len(), stopped: false };
        let value = Value::stand_in(data, node.dtype, &node.shape, node.device);
        self.graph.push(node);
        value
    }

    /// A new input of the type of `like`, which will come with `layout`.
    pub(super) fn input(&mut self, like: &Value, layout: Layout) -> Value {
        let op = NodeOp::Input(self.graph.inputs.len());
        self.graph.inputs.push((like.dtype, layout));
        if like.is_known_empty() {
            return Value::splat(Scalar::zero(like.dtype), like.sizes(), like.device);
        }
        self.push(Node::standing_for(op, like))
    }

    pub fn contiguous_input(&mut self, like: &Value) -> Value {
        let real = like.real_form();
        self.input(real, Layout::contiguous(&real.layout.shape)).complex_if(like.dtype.is_complex())
    }

    /// The node that holds the real form of `value`. One from outside the trace becomes a constant
    /// or, in a body, an input.
    pub fn node(&mut self, value: &Value) -> Result<usize> {
        let (value, in_body) = (value.real_form(), self.captures.is_some());
        let node = match value.data {
            Data::Traced { trace, node, stopped } if trace == self.id => match stopped && in_body {
                true => self.graph.nodes[node].remade(NodeOp::Stop, &[node]),
                false => return Ok(node),
            },
            Data::Splat(x) => Node::standing_for(NodeOp::Prim(Prim::Fill(x)), value),
            Data::Batched { level, .. } if !in_body || level > self.id => {
                return Err(batch::unreadable(level));
            }
            _ if in_body => {
                let stand_in = self.capture(value.detached());
                return self.node(&stand_in);
            }
            Data::Buffer(_) => self.graph.constant(value.detached()),
            _ => return Err(scope::escaped()),
        };
        Ok(self.graph.push(node))
    }

    pub fn record_call(&mut self, call: &Call, inputs: &[Value]) -> Result<Vec<Value>> {
        self.record_results(NodeOp::Call(call.clone()), inputs, &call.results, Device::CPU)
    }

    /// For a primitive that has several results.
    pub fn record_several(
        &mut self,
        op: &KernelOp,
        inputs: &[&Value],
        results: &[Type],
        device: Device,
    ) -> Result<Vec<Value>> {
        let zeros = |it: &Type| {
            burnish_ir::check_shape(&burnish_ir::examples(&it.sizes))?;
            Ok(Value::zeros(&it.sizes, it.dtype, device))
        };
        let results = results.iter().map(zeros).collect::<Result<Vec<_>>>()?;
        self.record_results(
            NodeOp::Prim(op.clone().into()),
            inputs.iter().copied(),
            &results,
            device,
        )
    }

    fn record_results<'a>(
        &mut self,
        op: NodeOp,
        inputs: impl IntoIterator<Item = &'a Value>,
        results: &[Value],
        device: Device,
    ) -> Result<Vec<Value>> {
        self.check_size()?;
        let inputs = inputs.into_iter().map(|input| self.node(input)).collect::<Result<_>>()?;
        let at =
            self.graph.push(Node { op, inputs, shape: Sizes::new(), dtype: DType::Bool, device });
        let result = |(index, like): (usize, &Value)| match like.is_known_empty() {
            true => like.clone(),
            false => self.push(Node {
                inputs: smallvec![at],
                ..Node::standing_for(NodeOp::Result(index), like)
            }),
        };
        Ok(results.iter().enumerate().map(result).collect())
    }

    fn check_size(&mut self) -> Result<()> {
        let len = self.graph.nodes.len();
        if len < self.room {
            return Ok(());
        }
        self.is_exhausted = true;
        if len >= MAX_NODES {
            bail!(
                Trace,
                "the traced function has more than {MAX_NODES} operations; Python loops unroll, \
                 so use bn.scan, or compile the body of the loop and call it repeatedly"
            );
        }
        // The list of nodes doubles as it grows, and handles and the tape take more besides.
        compiler::reserve(len, 3 * size_of::<Node>())?;
        (self.room, self.is_exhausted) = ((len + STRETCH).min(MAX_NODES), false);
        Ok(())
    }

    pub fn record(
        &mut self,
        prim: &Prim<Size>,
        inputs: &[&Value],
        result: &Type,
        device: Device,
    ) -> Result<Value> {
        self.check_size()?;
        let inputs = inputs.iter().map(|input| self.node(input)).collect::<Result<_>>()?;
        let op = NodeOp::Prim(prim.clone());
        Ok(self.push(Node { op, inputs, shape: result.sizes.clone(), dtype: result.dtype, device }))
    }

    /// A number that is computed from free sizes, with no axes.
    pub fn record_number(
        &mut self,
        number: Quantity,
        dtype: DType,
        device: Device,
    ) -> Result<Value> {
        self.check_size()?;
        let (inputs, shape) = Default::default();
        Ok(self.push(Node { op: NodeOp::Number(number), inputs, shape, dtype, device }))
    }

    /// The input for a value that a handle holds outside every scope.
    fn stored_input(&mut self, value: Value, sizes: Option<&[Size]>) -> Result<Value> {
        if value.is_traced() {
            return Err(scope::escaped());
        }
        let like = Value::zeros(
            sizes.unwrap_or(Size::constants(value.shape())),
            value.dtype,
            value.device,
        );
        Ok(value.map_real_form(|value| {
            // A dense layout is likely to come again. Any other is copied on the way in.
            let order = match value.layout.is_dense() {
                true => value.layout.order(),
                false => (0..value.rank()).collect(),
            };
            let input =
                self.input(like.real_form(), Layout::dense(value.shape(), order.into_iter()));
            Value { history: value.history, ..input }
        }))
    }

    /// The index of a handle's state.
    fn state(
        &mut self,
        handle: &Tensor,
        outer: Option<&mut Context>,
        sizes: Option<&[Size]>,
    ) -> Result<usize> {
        if let Some(&known) = self.known.get(&handle.id()) {
            return Ok(known);
        }
        let input = self.graph.inputs.len();
        let current = match outer {
            Some(outer) => handle.get_in(outer)?.map_real_form(|value| self.capture_anew(value)),
            None => self.stored_input(handle.stored()?, sizes)?,
        };
        self.states.push(State {
            handle: handle.clone(),
            tracked: !handle.is_leaf() && autodiff::awaits_backward(&current),
            written: false,
            is_counter: false,
            input: (input, current.clone()),
            current,
        });
        self.known.insert(handle.id(), self.states.len() - 1);
        Ok(self.states.len() - 1)
    }

    /// The state of a handle that the function reads or assigns. A body gives its `outer` context.
    pub fn touch(&mut self, handle: &Tensor, outer: Option<&mut Context>) -> Result<&mut State> {
        let index = self.state(handle, outer, None)?;
        Ok(&mut self.states[index])
    }

    /// The state of a handle, if the function has touched it.
    pub fn find(&self, handle: &Tensor) -> Option<&State> {
        self.known.get(&handle.id()).map(|&index| &self.states[index])
    }
}
