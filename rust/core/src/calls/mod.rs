//! Calls: operations with several results that are more than a primitive.
//!
//! They are control flow and composites, which hold traced functions as *bodies*, and the calls of
//! linear algebra, Fourier transforms and the host language. Like a primitive, each has a derivative
//! and a batching rule, written in our own operations. They see only real values.

mod body;
mod checkpoint;
mod cond;
mod custom;
mod fourier;
mod host;
mod linalg;
mod linalg_derivatives;
mod scan;
mod split;
mod subgraph;
mod tracer;
mod while_loop;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use burnish_ir::{Device, ExternalKernel, Result, Size};
pub use burnish_linalg::Kind as Decomposition;

use self::body::Body;
pub(crate) use self::checkpoint::apart;
pub use self::checkpoint::checkpoint;
pub use self::cond::cond;
pub(crate) use self::custom::straight_through;
pub use self::custom::{Backward, Forward, Rule, custom};
pub use self::fourier::fourier;
pub use self::host::host_call;
pub use self::linalg::decompose;
pub use self::scan::scan;
pub(crate) use self::subgraph::Subgraph;
pub use self::while_loop::while_loop;
use crate::autodiff::{self, MultiVjp, in_places};
use crate::composite::Label;
use crate::graph::{Graph, NodeOp, Resize, resize};
use crate::profile::{self, KernelInfo};
use crate::{Value, batch, eager, ops, scope};

/// What a callee is, apart from its bodies, for a file to store.
#[derive(PartialEq)]
pub(crate) enum CallKind {
    Scan {
        carries: usize,
        sequences: usize,
        length: Size,
        reverse: bool,
    },
    While,
    Cond,
    /// It only runs its body.
    Body,
    Fourier {
        inverse: bool,
        real: Option<usize>,
    },
    Linalg {
        kind: Decomposition,
        complex: bool,
    },
    Host,
}

trait Callee: MultiVjp + fmt::Display {
    fn kind(&self) -> CallKind;

    /// The name and attributes of a composite.
    fn label(&self) -> Option<&Label> {
        None
    }

    /// The kernel that it is in a compiled program, if it needs no stage of its own.
    fn kernel(&self) -> Option<Arc<dyn ExternalKernel>> {
        None
    }

    /// Carries it out, on inputs that are in memory or are splats.
    fn run(&self, inputs: Vec<Value>, _results: &[Value]) -> Result<Vec<Value>> {
        ops::run_external(&*self.kernel().expect("it is a kernel"), &Vec::from_iter(&inputs))
    }

    /// Which of its `results` differ between examples, if the `batched` inputs do.
    fn spread(&self, _batched: &[bool], results: usize) -> Vec<bool> {
        vec![true; results]
    }

    /// Its results for `size` examples: whole batches where [`Self::spread`] says so.
    fn batch(&self, size: Size, inputs: &[Value], batched: &[bool]) -> Result<Vec<Value>>;

    /// Its results, if it has a way of its own to get them under the transforms on `inputs`.
    fn instead(&self, _inputs: &[Value], _is_recorded: bool) -> Result<Option<Vec<Value>>> {
        Ok(None)
    }

    /// The body that takes its place once nothing can transform it any more.
    fn inlined(&self) -> Option<&Body> {
        None
    }

    /// Their inputs are its last ones, and their outputs match its results.
    fn bodies(&self) -> &[Body] {
        &[]
    }

    /// The same callee with other bodies, which may have more inputs at their end.
    fn with_bodies(&self, _bodies: Vec<Body>) -> Arc<dyn Callee> {
        unreachable!("{self} has no bodies")
    }

    /// The same for other sizes, which `bodies` have been given already.
    fn resized(&self, bodies: Vec<Body>, _by: Resize) -> Result<Arc<dyn Callee>> {
        Ok(self.with_bodies(bodies))
    }

    /// Whether its derivative is the user's own code.
    fn is_users_rule(&self) -> bool {
        false
    }

    /// Whether its gradient is that of its bodies.
    fn is_transparent(&self) -> bool {
        !self.bodies().is_empty()
    }
}

/// A callee, and zeros of the types of its results.
#[derive(Clone)]
pub(crate) struct Call {
    callee: Arc<dyn Callee>,
    pub results: Arc<[Value]>,
}

impl Call {
    fn new(callee: impl Callee + 'static, results: impl Into<Arc<[Value]>>) -> Call {
        Call { callee: Arc::new(callee), results: results.into() }
    }

    /// What `dispatch::apply` is for a primitive.
    pub fn apply(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        let inputs = scope::adopt(inputs);
        let references: Vec<&Value> = inputs.iter().collect();
        let tapes = autodiff::recording_tapes(&references);
        if let Some(outputs) = self.callee.instead(&inputs, !tapes.is_empty())? {
            return Ok(outputs);
        }
        let outputs = match batch::innermost(inputs.iter())? {
            Some(lanes) => {
                let (all, batched) = lanes.split_all(&inputs);
                let outputs = lanes.suspended(|| self.callee.batch(lanes.size, &all, &batched))?;
                lanes.examples(&outputs, &self.spread(&batched))
            }
            None => self.evaluate(inputs.iter().map(Value::detached).collect())?,
        };
        if tapes.is_empty() {
            return Ok(outputs);
        }
        // A result that no gradient can pass, such as a running mean, must not hold the tape.
        let flows = self.flows(&inputs.iter().map(autodiff::is_tracked).collect::<Vec<_>>());
        let recorded =
            autodiff::record_multi_vjp(&tapes, self.callee.clone(), &references, outputs.clone());
        let choose = |((recorded, plain), flows)| if flows { recorded } else { plain };
        Ok(recorded.into_iter().zip(outputs).zip(flows).map(choose).collect())
    }

    /// Which results a gradient may pass through to one of the `tracked` inputs.
    fn flows(&self, tracked: &[bool]) -> Vec<bool> {
        if !self.callee.is_transparent() {
            return vec![tracked.contains(&true); self.results.len()];
        }
        let mut flows = vec![false; self.results.len()];
        for body in self.callee.bodies() {
            let own = body.flows(&tracked[tracked.len() - body.inputs.len()..]);
            flows.iter_mut().zip(own).for_each(|(flows, own)| *flows |= own);
        }
        flows
    }

    fn evaluate(&self, inputs: Vec<Value>) -> Result<Vec<Value>> {
        let dissolves = |context: &mut scope::Context| {
            let is_named = |trace: &crate::jit::Trace| trace.keeps_names && self.label().is_some();
            context.outer.is_none() && context.trace.as_deref().is_some_and(|it| !is_named(it))
        };
        if let Some(body) = self.callee.inlined().filter(|_| scope::with(dissolves)) {
            return body.apply(&inputs);
        }
        let record = |context: &mut scope::Context| {
            context.trace.as_mut().map(|trace| trace.record_call(self, &inputs))
        };
        if let Some(recorded) = scope::with(record) {
            return recorded;
        }
        inputs.iter().try_for_each(eager::check_known)?;
        eager::run_long(usize::MAX, || self.run(inputs))
    }

    fn spread(&self, batched: &[bool]) -> Vec<bool> {
        match batched.contains(&true) {
            true => self.callee.spread(batched, self.results.len()),
            false => vec![false; self.results.len()],
        }
    }

    pub fn run(&self, inputs: Vec<Value>) -> Result<Vec<Value>> {
        // Any other call only runs kernels, which are timed one by one.
        if !profile::is_on() || self.kind() != CallKind::Host {
            return self.callee.run(inputs, &self.results);
        }
        let list =
            |values: &[Value]| values.iter().map(Value::to_string).collect::<Vec<_>>().join(", ");
        let operands = format!("{} -> {}", list(&inputs), list(&self.results));
        let bytes =
            inputs.iter().chain(&*self.results).map(|x| x.layout.numel() * x.dtype.size()).sum();
        let kernel = || KernelInfo::plain(&self.to_string(), operands, Device::CPU, bytes);
        profile::timed(Device::CPU, kernel, || self.callee.run(inputs, &self.results))
    }

    pub fn kind(&self) -> CallKind {
        self.callee.kind()
    }

    pub fn label(&self) -> Option<&Label> {
        self.callee.label()
    }

    pub fn kernel(&self) -> Option<Arc<dyn ExternalKernel>> {
        self.callee.kernel()
    }

    /// The same call, with bodies that have only what a file holds.
    pub fn flattened(&self) -> Result<Call> {
        if self.callee.bodies().is_empty() {
            return Ok(self.clone());
        }
        let bodies = self.callee.bodies().iter().map(Body::for_file).collect::<Result<Vec<_>>>()?;
        let callee = match self.label() {
            Some(label) => subgraph::named(only(bodies), label.clone()),
            None => self.callee.with_bodies(bodies),
        };
        Ok(Call { callee, results: self.results.clone() })
    }

    /// As [`Graph::resized`].
    pub fn resized(&self, by: Resize) -> Result<Call> {
        let bodies = self.callee.bodies().iter().map(|body| body.resized(by));
        let callee = match bodies.collect::<Result<Vec<_>>>()? {
            none if none.is_empty() => self.callee.clone(),
            bodies => self.callee.resized(bodies, by)?,
        };
        Ok(Call { callee, results: resized_types(&self.results, by)?.into() })
    }

    /// The graphs of its bodies, as they were traced.
    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        self.callee.bodies().iter().map(|body| &*body.graph)
    }

    /// The same call with further inputs of `types`. `rewrite` gets each body's index and graph, and
    /// the number that the first new input has there.
    pub fn with_inputs(
        &self,
        types: &[Value],
        rewrite: impl Fn(usize, &Graph, usize) -> Result<Graph>,
    ) -> Result<Call> {
        let remade = |(index, body): (usize, &Body)| {
            let graph = rewrite(index, &body.graph, body.inputs.len())?;
            let inputs = [&body.inputs, types].concat();
            Ok(Body::new(graph, inputs, body.counters.clone(), body.carried))
        };
        let bodies = self.callee.bodies().iter().enumerate().map(remade).collect::<Result<_>>()?;
        Ok(Call { callee: self.callee.with_bodies(bodies), results: self.results.clone() })
    }

    /// Whether it, or a call in its bodies, goes back into the host language.
    pub fn calls_host(&self) -> bool {
        self.any(|callee| callee.kind() == CallKind::Host)
    }

    /// Whether it, or a call in its bodies, has a derivative that is the user's own code.
    pub fn has_users_rule(&self) -> bool {
        self.any(|callee| callee.is_users_rule())
    }

    fn any(&self, test: fn(&dyn Callee) -> bool) -> bool {
        let mut nodes = self.graphs().flat_map(|graph| &graph.nodes);
        test(&*self.callee)
            || nodes.any(|node| matches!(&node.op, NodeOp::Call(it) if it.any(test)))
    }

    pub fn retained_bytes(&self) -> usize {
        self.callee.bodies().iter().map(Body::retained_bytes).sum()
    }
}

/// Two calls are never merged, so that what `checkpoint` computes again is not kept after all.
impl PartialEq for Call {
    fn eq(&self, other: &Call) -> bool {
        Arc::ptr_eq(&self.callee, &other.callee)
    }
}

impl Eq for Call {}

impl Hash for Call {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.callee).addr().hash(state);
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.callee)
    }
}

fn only(bodies: Vec<Body>) -> Body {
    bodies.into_iter().next().expect("it has one body")
}

/// Zeros of the type of `value`, with another shape.
fn typed(value: &Value, shape: &[Size]) -> Value {
    Value::zeros(shape, value.dtype, value.device)
}

fn resized_types(types: &[Value], by: Resize) -> Result<Vec<Value>> {
    let mut one = |like: &Value| {
        let sizes = like.sizes().iter().map(|&size| resize(size, by));
        Ok(typed(like, &sizes.collect::<Result<Vec<_>>>()?))
    };
    types.iter().map(&mut one).collect()
}

/// Each of `values` as a whole batch, if that is `needed`.
fn widened(size: Size, values: &[Value], batched: &[bool], needed: &[bool]) -> Result<Vec<Value>> {
    let one = |(at, value): (usize, &Value)| match needed[at] && !batched[at] {
        true => batch::repeated(value, size),
        false => Ok(value.clone()),
    };
    values.iter().enumerate().map(one).collect()
}
