//! Tracing functions into bodies.
//!
//! A body's inputs are its parameters and whatever the function uses from outside. A handle from
//! outside that it assigns to is both an input and an output, and is assigned after the call.

use burnish_ir::{Result, Tuple, bail};
use rustc_hash::FxHashMap;

use super::{Body, Call, typed};
use crate::graph::{Graph, NodeOp};
use crate::jit::Trace;
use crate::{Tensor, Value, batch, scope};

pub(super) struct Tracer {
    trace: Trace,
    parameters: Vec<Value>,
    branches: Vec<Branch>,
}

struct Branch {
    results: Vec<Value>,
    /// The last value of each state that it assigns to.
    written: FxHashMap<usize, Value>,
}

/// Bodies that share their inputs, and what a call of them takes from and gives to the outside.
pub(super) struct Closed<const N: usize> {
    bodies: [Body; N],
    /// How many parameters and results come before the state.
    front: usize,
    /// Each handle that is assigned to, its value so far, and whether it is a generator's.
    state: Vec<(Tensor, Value, bool)>,
    captured: Vec<Value>,
    complex: Vec<bool>,
}

impl Tracer {
    /// For functions whose parameters have the types of `like`.
    pub fn new(like: &[Value]) -> Tracer {
        let mut trace = Trace::for_body();
        let parameters = like.iter().map(|like| trace.contiguous_input(like)).collect();
        Tracer { trace, parameters, branches: Vec::new() }
    }

    /// Traces one function.
    pub fn branch(mut self, f: impl FnOnce(&[Value]) -> Result<Vec<Value>>) -> Result<Tracer> {
        let results;
        (results, self.trace) =
            scope::in_body_of(self.trace, || f(&self.parameters).map(|x| scope::adopt(&x)));
        let mut written = FxHashMap::default();
        for (index, state) in self.trace.states.iter_mut().enumerate() {
            if std::mem::take(&mut state.written) {
                written.insert(index, std::mem::replace(&mut state.current, state.input.1.clone()));
            }
        }
        self.branches.push(Branch { results: results?, written });
        Ok(self)
    }

    /// Adds to the results of its only function the tensors that this has made and stored outside
    /// itself, and gives their handles.
    pub fn keep_survivors(&mut self) -> Vec<Tensor> {
        let mut survivors = self.trace.live_handles();
        survivors.retain(|handle| {
            let own = handle.stored().ok().filter(|value| batch::level_of(value).is_none());
            own.map(|value| self.branches[0].results.push(value)).is_some()
        });
        survivors
    }

    /// What the function `branch` returned, which serves only for its types.
    pub fn results(&self, branch: usize) -> &[Value] {
        &self.branches[branch].results
    }

    /// A loop gives how many parameters it `carries` from turn to turn. `counters` are those of a
    /// body that these replace.
    pub fn finish<const N: usize>(
        self,
        carries: Option<usize>,
        counters: &[usize],
    ) -> Result<Closed<N>> {
        let Tracer { mut trace, parameters, branches } = self;
        let (front, count) = (carries.unwrap_or(0), parameters.len());
        let is_written =
            |index: &usize| branches.iter().any(|branch| branch.written.contains_key(index));
        let written: Vec<usize> = (0..trace.states.len()).filter(is_written).collect();
        let mut outputs = Vec::new();
        for Branch { results, written: last } in &branches {
            let next =
                |index: &usize| last.get(index).unwrap_or(&trace.states[*index].input.1).clone();
            let next: Vec<Value> = written.iter().map(next).collect();
            let all = results[..front].iter().chain(&next).chain(&results[front..]);
            outputs.push(all.map(|value| trace.node(value)).collect::<Result<Vec<_>>>()?);
        }
        let graph = |outputs| Graph { outputs, ..trace.graph.clone() }.pruned();
        let mut graphs = outputs.into_iter().map(graph).collect::<Vec<_>>();

        // Put the inputs in order, and drop what was captured for nothing.
        let values: Vec<Value> =
            parameters.iter().map(|x| x.real_form().clone()).chain(trace.take_captured()).collect();
        let states = || written.iter().map(|&index| &trace.states[index]);
        let mut order: Vec<usize> =
            (0..front).chain(states().map(|state| state.input.0)).chain(front..count).collect();
        let mut places: FxHashMap<usize, usize> = order.iter().copied().zip(0..).collect();
        for node in graphs.iter_mut().flat_map(|graph| &mut graph.nodes) {
            if let NodeOp::Input(input) = &mut node.op {
                *input = *places.entry(*input).or_insert_with(|| {
                    order.push(*input);
                    order.len() - 1
                });
            }
        }

        let types: Vec<Value> =
            order.iter().map(|&at| typed(&values[at], values[at].sizes())).collect();
        let own_counters = (front..).zip(states()).filter(|(_, state)| state.is_counter);
        let counters: Vec<usize> =
            counters.iter().copied().chain(own_counters.map(|(at, _)| at)).collect();
        let carried = carries.map(|carries| carries + written.len());
        let mut graphs = graphs.into_iter();
        let body = |_| {
            Body::new(
                graphs.next().expect("one for each branch"),
                types.clone(),
                counters.clone(),
                carried,
            )
        };
        let state = states().map(|state| {
            (
                state.handle.clone(),
                values[state.input.0].clone().complex_if(state.current.dtype.is_complex()),
                state.is_counter,
            )
        });
        Ok(Closed {
            bodies: std::array::from_fn(body),
            front,
            state: state.collect(),
            captured: order[count + written.len()..].iter().map(|&at| values[at].clone()).collect(),
            complex: branches[0].results.iter().map(|result| result.dtype.is_complex()).collect(),
        })
    }
}

impl<const N: usize> Closed<N> {
    pub fn writes_state(&self) -> bool {
        !self.state.is_empty()
    }

    /// Calls the callee that `make` makes of the bodies, on its `own` inputs and then those of the
    /// bodies, which have `given` for their parameters. It assigns the state, and gives the results.
    pub fn call(
        self,
        own: &[Value],
        given: &[Value],
        make: impl FnOnce([Body; N]) -> Call,
    ) -> Result<Vec<Value>> {
        let Closed { bodies, front, state, captured, complex } = self;
        let before =
            own.iter().chain(&given[..front]).chain(state.iter().map(|(_, value, _)| value));
        let inputs = before.chain(&given[front..]).chain(&captured);
        let mut outputs =
            make(bodies).apply(&inputs.map(|x| x.real_form().clone()).collect::<Vec<_>>())?;
        for ((handle, old, is_counter), new) in
            state.iter().zip(outputs.drain(front..front + state.len()))
        {
            handle.set(new.complex_if(old.dtype.is_complex()))?;
            if *is_counter {
                handle.mark_as_counter()?;
            }
        }
        Ok(outputs
            .into_iter()
            .zip(complex)
            .map(|(output, complex)| output.complex_if(complex))
            .collect())
    }
}

/// Checks that `got` begins with values of the types of `expected`. `roles` name the two.
pub(super) fn check_types(expected: &[Value], got: &[Value], roles: [&str; 2]) -> Result<()> {
    let [first, second] = roles;
    if got.len() < expected.len() {
        bail!(Argument, "{first} has {} tensors, and {second} has {}", expected.len(), got.len());
    }
    for (at, (a, b)) in expected.iter().zip(got).enumerate() {
        let differs = |a, b| format!("tensor {at} is {a} in {first}, and {b} in {second}");
        if a.sizes() != b.sizes() {
            let [expected, got] = [a, b].map(|x| format!("of shape {}", Tuple(x.sizes())));
            bail!(Shape, "{}", differs(expected, got); expected = a.sizes(), got = b.sizes());
        } else if a.dtype != b.dtype {
            let reason = differs(a.dtype.to_string(), b.dtype.to_string());
            bail!(DType, "{reason}; convert one with astype"; expected = a.dtype, got = b.dtype);
        } else if a.device != b.device {
            let reason = differs(format!("on {}", a.device), format!("on {}", b.device));
            bail!(Device, "{reason}; move one with `to`");
        }
    }
    Ok(())
}
