//! A compiled function inside `grad` or `vmap`.
//!
//! It is traced as the body of a loop is, which keeps what those need, and is then a [`Subgraph`] of
//! the values that its handles have there.

use burnish_ir::Result;

use super::Trace;
use super::replay::{Interface, Outcome, Returned, Settings};
use crate::calls::Subgraph;
use crate::graph::NodeOp;
use crate::{Tensor, Value, batch, scope};

pub struct Transformable {
    pub(super) interface: Interface,
    subgraph: Subgraph,
    inputs: Vec<Input>,
    /// Whether it draws random numbers, which under `vmap` differ between examples.
    draws: bool,
}

enum Input {
    Binding(usize),
    Constant(Value),
}

/// Whether a write to `handle` means more to an open `grad` than a new value.
fn is_differentiated(handle: &Tensor) -> bool {
    handle.is_leaf()
        || scope::with(|context| {
            let watches = context.gradients.iter().any(|it| it.watched.contains_key(&handle.id()));
            watches || !context.twins(handle).is_empty()
        })
}

impl Trace {
    /// For a body: the value of each input, and the state that it is, if it is one.
    fn sources(&self) -> Vec<(&Value, Option<usize>)> {
        let mut sources: Vec<_> = self.captured().iter().map(|value| (value, None)).collect();
        self.states.iter().enumerate().for_each(|(at, state)| sources[state.input.0].1 = Some(at));
        sources
    }

    /// Why this body cannot stand for later calls, if it cannot.
    pub(super) fn obstacle_in_transform(&self) -> Option<&'static str> {
        let mut calls = self.graph.nodes.iter().map(|node| &node.op);
        if calls.any(|op| matches!(op, NodeOp::Call(call) if call.has_users_rule())) {
            Some("the gradient of a custom_vjp runs Python")
        } else if self.sources().iter().any(|(value, state)| state.is_none() && !value.is_plain()) {
            Some("it draws random numbers for each example")
        } else if self.states.iter().any(|it| it.written && is_differentiated(&it.handle)) {
            Some("it assigns to a tensor that is being differentiated")
        } else {
            None
        }
    }

    /// Has the graph give `results`, and then the next value of each state that is written.
    fn give(&mut self, results: &[Value]) -> Result<()> {
        let next = self.states.iter().filter(|state| state.written).map(|it| it.current.clone());
        let outputs: Vec<Value> = results.iter().cloned().chain(next).collect();
        self.graph.outputs = outputs.iter().map(|y| self.node(y)).collect::<Result<_>>()?;
        Ok(())
    }

    /// Carries this body out, one operation at a time. It gives each surviving tensor its value and,
    /// if it `assigns`, each state.
    pub(super) fn finish_in_transform(mut self, assigns: bool) -> Result<()> {
        let own = |handle: Tensor| {
            Some((handle.stored().ok().filter(|it| batch::level_of(it).is_none())?, handle))
        };
        let (values, survivors): (Vec<_>, Vec<_>) =
            self.live_handles().into_iter().filter_map(own).unzip();
        self.states.iter_mut().for_each(|state| state.written &= assigns);
        self.give(&values)?;
        let graph = std::mem::take(&mut self.graph).pruned();
        let mut outputs = graph.apply(self.captured())?.into_iter();
        for ((handle, old), new) in survivors.iter().zip(&values).zip(outputs.by_ref()) {
            scope::with(|context| handle.enter(context));
            handle.set(new.complex_if(old.dtype.is_complex()))?;
        }
        let mut written = self.states.iter().filter(|state| state.written).zip(outputs);
        written
            .try_for_each(|(it, new)| it.handle.set(new.complex_if(it.current.dtype.is_complex())))
    }
}

impl Transformable {
    pub(super) fn new(
        mut trace: Trace,
        results: &[Value],
        pinned: &[bool],
        settings: Settings,
    ) -> Result<Transformable> {
        trace.give(results)?;
        let input = |(value, state): (&Value, Option<usize>)| {
            state.map_or_else(|| Input::Constant(value.clone()), Input::Binding)
        };
        let inputs = trace.sources().into_iter().map(input).collect();
        let subgraph = Subgraph::new(std::mem::take(&mut trace.graph), trace.captured());
        let returned =
            |(at, y): (usize, &Value)| Returned::Output { at, complex: y.dtype.is_complex() };
        let results = results.iter().enumerate().map(returned).collect();
        let draws = trace.states.iter().any(|state| state.is_counter);
        let interface =
            Interface::new(trace.states, trace.arguments, pinned, results, Some(settings));
        Ok(Transformable { interface, subgraph, inputs, draws })
    }

    pub(super) fn call(&self, args: &[Tensor]) -> Result<Outcome> {
        let mut handles = match self.interface.resolve(args) {
            Ok(handles) => handles,
            Err(reason) => return Ok(Outcome::Miss(reason.into())),
        };
        handles.sort_unstable_by_key(|&(index, _)| index);
        let (mut values, bindings) = (Vec::with_capacity(handles.len()), &self.interface.bindings);
        for (&(_, handle), binding) in handles.iter().zip(bindings) {
            values.push(handle.get()?);
            if let Some(reason) = binding.type_mismatch(&values[values.len() - 1]) {
                return Ok(Outcome::Miss(reason));
            } else if binding.written && is_differentiated(handle) {
                return Ok(Outcome::Miss(
                    "a tensor that it assigns to is being differentiated".into(),
                ));
            } else if binding.written {
                handle.check_writable()?;
            }
        }
        if self.draws && batch::is_open() {
            return Ok(Outcome::Miss("each example draws random numbers of its own".into()));
        }
        let input = |input: &Input| match input {
            Input::Binding(at) => values[*at].clone(),
            Input::Constant(value) => value.clone(),
        };
        let mut outputs = self.subgraph.call(&self.inputs.iter().map(input).collect::<Vec<_>>())?;
        let written = handles.iter().zip(bindings).filter(|(_, binding)| binding.written);
        for ((&(_, handle), binding), next) in
            written.zip(outputs.split_off(self.interface.results.len()))
        {
            handle.set(next.complex_if(binding.dtype.is_complex()))?;
        }
        Ok(Outcome::Done(self.interface.results_of(&outputs)))
    }

    pub(super) fn bytes(&self) -> usize {
        self.subgraph.expected_bytes()
    }
}
