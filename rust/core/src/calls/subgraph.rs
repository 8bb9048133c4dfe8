//! A traced function that stays compiled under `grad` and `vmap`: a composite, or one under `jit`.
//!
//! The innermost transform on its inputs turns it into other such functions, which are kept, and
//! leaves those to the transforms further out.

use std::fmt;
use std::sync::Arc;

use burnish_ir::{Result, Size, Strides};

use super::split::Split;
use super::{Body, Call, CallKind, Callee};
use crate::autodiff::{self, BACKWARD, MultiVjp};
use crate::batch::{self, Lanes};
use crate::compiler::{self, Pipeline, Target};
use crate::composite::Label;
use crate::graph::Graph;
use crate::jit::{self, Trace};
use crate::lru::Lru;
use crate::value::Data;
use crate::{Value, eager, in_place, scope};

/// How many programs, derivatives and batched forms each keeps.
const MAX_FORMS: usize = 16;

pub(crate) struct Subgraph {
    pub(super) body: Body,
    label: Option<Label>,
    /// The body's last inputs.
    constants: Vec<Value>,
    /// Whether each result is complex.
    complex: Vec<bool>,
    /// By the strides of the inputs.
    programs: Lru<Vec<Strides>, Arc<Pipeline>>,
    /// By the inputs that are differentiated.
    splits: Lru<Vec<bool>, Option<Arc<Split>>>,
    /// By the number of examples, and the inputs that have them.
    batched: Lru<(usize, Vec<bool>), Arc<Subgraph>>,
}

impl Subgraph {
    /// That of a `graph` of real values, which keeps what a transform needs.
    pub fn new(graph: Graph, inputs: &[Value]) -> Subgraph {
        let types = inputs.iter().map(|x| super::typed(x.real_form(), x.real_form().sizes()));
        let complex = vec![false; graph.outputs.len()];
        Subgraph {
            body: Body::new(graph.pruned(), types.collect(), Vec::new(), None),
            label: None,
            constants: Vec::new(),
            complex,
            programs: Lru::new(MAX_FORMS, usize::MAX),
            splits: Lru::new(MAX_FORMS, usize::MAX),
            batched: Lru::new(MAX_FORMS, usize::MAX),
        }
    }

    /// Traces `define`, which uses no handle from outside, on values of the types of `like`.
    pub fn trace(
        label: Option<Label>,
        like: &[Value],
        define: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
    ) -> Result<Arc<Subgraph>> {
        let mut trace = Trace::for_body();
        let inputs: Vec<Value> = like.iter().map(|like| trace.contiguous_input(like)).collect();
        let (results, mut trace) = scope::untraced(|| scope::in_body_of(trace, || define(&inputs)));
        if !trace.states.is_empty() {
            crate::bail!(Trace, "a composite has to take all its tensors as inputs");
        }
        let results = results?;
        trace.graph.outputs = results.iter().map(|y| trace.node(y)).collect::<Result<_>>()?;
        let complex = results.iter().map(|y| y.dtype.is_complex()).collect();
        let constants = trace.take_captured();
        let subgraph = Subgraph::new(trace.graph, &[&inputs[..], &constants].concat());
        Ok(Arc::new(Subgraph { label, constants, complex, ..subgraph }))
    }

    /// About what it takes once it has a derivative and their programs.
    pub fn expected_bytes(&self) -> usize {
        let constants = self.constants.iter().map(|x| x.layout.numel() * x.dtype.size());
        8 * self.body.retained_bytes() + constants.sum::<usize>()
    }

    pub fn call(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        let all = inputs.iter().map(Value::real_form).chain(&self.constants);
        let outputs = self.call_on_reals(&all.cloned().collect::<Vec<_>>())?;
        Ok(outputs.into_iter().zip(&self.complex).map(|(y, &it)| y.complex_if(it)).collect())
    }

    fn call_on_reals(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        if scope::is_tracing() {
            let Some(label) = self.label.clone() else { return self.body.apply(inputs) };
            let (callee, results) =
                (named(self.body.clone(), label), self.body.outputs.clone().into());
            return Call { callee, results }.apply(inputs);
        }
        match autodiff::recording_tapes(&Vec::from_iter(inputs))[..] {
            // `backward` may run while the other tapes are open, and they then record its steps.
            [BACKWARD, _, ..] => self.body.apply(inputs),
            [.., tape] => {
                let wanted: Vec<_> = inputs.iter().map(|x| autodiff::is_own_on(x, tape)).collect();
                let split = || Ok::<_, burnish_ir::Error>((Split::new(&self.body, &wanted), 0));
                match self.splits.get_or_make(wanted.clone(), split)? {
                    Some(split) => split.record(inputs, tape),
                    None => self.body.apply(inputs),
                }
            }
            [] => match batch::innermost(inputs.iter())? {
                Some(lanes) => self.call_on_batch(inputs, lanes),
                None => self.run(inputs),
            },
        }
    }

    fn call_on_batch(&self, inputs: &[Value], lanes: Lanes) -> Result<Vec<Value>> {
        let (all, batched) = lanes.split_all(inputs);
        let (key, whole) = ((lanes.size.fixed(), batched.clone()), self.body.spread(&batched));
        let map = |all: &[Value]| self.body.map(lanes.size, all, &batched, &whole);
        let mapped =
            self.batched.get_or_make(key, || Subgraph::trace(None, &all, map).map(|it| (it, 0)))?;
        Ok(lanes.examples(&lanes.suspended(|| mapped.call(&all))?, &whole))
    }

    fn run(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        // A number that is an input may change with each call, and must not be compiled in.
        let stored = |x: &Value| if x.is_empty() { Ok(x.detached()) } else { in_place::stored(x) };
        let inputs = inputs.iter().map(stored).collect::<Result<Vec<_>>>()?;
        let compile = || {
            let (graph, _) = jit::trace_values(&Vec::from_iter(&inputs), |x| self.body.apply(x))?;
            let targets = vec![Target::Any; graph.outputs.len()];
            compiler::compile(graph, &targets).map(|pipeline| (Arc::new(pipeline), 0))
        };
        let strides = inputs.iter().map(|x| x.layout.strides.clone()).collect();
        let pipeline = self.programs.get_or_make(strides, compile)?;
        let buffers: Vec<_> = inputs.iter().filter(|x| matches!(x.data, Data::Buffer(_))).collect();
        eager::run_long(pipeline.work(), || pipeline.run(&buffers))
    }
}

/// A composite in a trace. Under any transform it is its definition, so it needs no rules.
struct Named {
    body: Body,
    label: Option<Label>,
}

pub(super) fn named(body: Body, label: Label) -> Arc<dyn Callee> {
    Arc::new(Named { body, label: Some(label) })
}

impl Callee for Named {
    fn kind(&self) -> CallKind {
        CallKind::Body
    }

    fn label(&self) -> Option<&Label> {
        self.label.as_ref()
    }

    fn instead(&self, inputs: &[Value], is_recorded: bool) -> Result<Option<Vec<Value>>> {
        let is_batched = inputs.iter().any(|input| batch::level_of(input).is_some());
        (is_recorded || is_batched).then(|| self.body.apply(inputs)).transpose()
    }

    fn run(&self, mut inputs: Vec<Value>, _: &[Value]) -> Result<Vec<Value>> {
        self.body.run(&mut inputs)
    }

    fn spread(&self, batched: &[bool], _: usize) -> Vec<bool> {
        self.body.spread(batched)
    }

    fn batch(&self, _: Size, _: &[Value], _: &[bool]) -> Result<Vec<Value>> {
        unreachable!("`instead` takes batched inputs")
    }

    fn inlined(&self) -> Option<&Body> {
        Some(&self.body)
    }

    fn bodies(&self) -> &[Body] {
        std::slice::from_ref(&self.body)
    }

    /// Its attributes need not describe another body.
    fn with_bodies(&self, bodies: Vec<Body>) -> Arc<dyn Callee> {
        Arc::new(Named { body: super::only(bodies), label: None })
    }
}

impl MultiVjp for Named {
    fn pull_back(
        &self,
        _: &[Value],
        _: &[Value],
        _: &[Option<Value>],
        _: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        unreachable!("`instead` takes recorded inputs")
    }
}

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.label.as_ref().map_or("composite", |it| it.name), self.body)
    }
}
