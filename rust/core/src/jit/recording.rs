//! A finished trace of one call, and the two things that can become of it.

use burnish_ir::{Device, Prim, Result};

use super::programs::{Programs, Runner, Urgency};
use super::replay::{Compiled, Outcome, Returned, Settings};
use super::survivors::Survivors;
use super::trace::State;
use super::{Trace, in_trace};
use crate::compiler::{self, Target};
use crate::graph::{Graph, Node, NodeOp};
use crate::value::Data;
use crate::{Error, Tensor, Value, autodiff, bail};

/// On the CPU, tracing an operation on fewer elements costs more than fusing it saves.
const WORTH_TRACING: usize = 8192;

pub struct Recording {
    trace: Trace,
    /// As they were when the call began.
    settings: Settings,
}

/// Traces `function`, which uses `args` and any other handles as they are. If it fails, the
/// recording is abandoned.
pub fn record<T, E: From<Error>>(
    args: &[Tensor],
    function: impl FnOnce() -> std::result::Result<T, E>,
) -> std::result::Result<(Recording, T), E> {
    let settings = Settings::current();
    let (result, trace) = in_trace(Trace::with_arguments(args)?, function);
    let recording = Recording { trace, settings };
    match result {
        Ok(result) => Ok((recording, result)),
        Err(error) => {
            recording.abandon();
            Err(error)
        }
    }
}

impl Recording {
    pub fn has_made(&self, handle: &Tensor) -> bool {
        handle.is_from(self.trace.id)
    }

    /// Why no later call can do without its Python, as far as the core can tell.
    pub fn obstacle(&self, results: &[Tensor]) -> Option<&'static str> {
        let awaits = |handle: &Tensor| handle.stored().is_ok_and(|x| autodiff::awaits_backward(&x));
        let records = |state: &State| {
            state.tracked || (!state.handle.is_leaf() && autodiff::awaits_backward(&state.current))
        };
        if self.trace.states.iter().any(records) || results.iter().any(awaits) {
            return Some("a tensor that records for `backward` enters or leaves it");
        }
        self.settings.mismatch().map(|_| "it changes the default device or the precision")
    }

    /// What replays the call, and gives the values of `results`, which it has made. `pinned` tells,
    /// for each argument, whether the function may also reach it by itself.
    pub fn replay(
        self,
        programs: &Programs,
        results: &[Tensor],
        pinned: &[bool],
        by: Urgency,
    ) -> Result<Compiled> {
        let values = results.iter().map(Tensor::stored).collect::<Result<Vec<_>>>()?;
        let runner = |graph, targets| programs.runner(graph, targets, by);
        self.trace.compile(&values, pinned, Some(self.settings), runner)
    }

    /// Runs the graph: it assigns the state, and gives each surviving tensor its elements.
    /// Tells whether that was better than the plain call: it ran compiled, and was either faster or
    /// assigned its state all at once.
    pub fn finish(self, programs: &Programs) -> Result<bool> {
        let survivors = Survivors::of(&self.trace);
        let nodes = survivors.nodes();
        let awaiting = self.trace.states.iter().filter(|state| {
            state.written && !state.handle.is_leaf() && autodiff::awaits_backward(&state.current)
        });
        let histories: Vec<_> = awaiting
            .map(|state| (state.handle.clone(), state.current.real_form().history.clone()))
            .collect();
        let gains = self.trace.states.iter().any(|it| it.written) || is_heavy(&self.trace.graph);
        let runner = |graph, targets| programs.runner(graph, targets, Urgency::Once);
        let compiled = self.trace.compile_nodes(&nodes, runner)?;
        survivors.fill(&nodes, &run(&compiled)?);
        for (handle, history) in histories {
            handle.lock().iter_mut().for_each(|x| x.real_form_mut().history = history.clone());
        }
        Ok(gains && compiled.is_compiled())
    }

    /// The plan of [`Self::finish`]. The recording is then abandoned.
    pub fn explain(self, programs: &Programs) -> Result<String> {
        let (nodes, copy) = (Survivors::of(&self.trace).nodes(), self.trace.duplicate());
        let runner = |graph, targets| programs.runner(graph, targets, Urgency::Now);
        let compiled = copy.compile_nodes(&nodes, runner);
        self.abandon();
        Ok(compiled?.explain())
    }

    /// Assigns no state. The function may have stored tensors outside itself, and those get their
    /// elements if that can be done.
    pub fn abandon(mut self) {
        let survivors = Survivors::of(&self.trace);
        let nodes = survivors.nodes();
        if nodes.is_empty() || self.trace.is_exhausted {
            return;
        }
        self.trace.states.iter_mut().for_each(|state| state.written = false);
        let runner = |graph, _| {
            let graph = compiler::remove_dead(graph)?;
            if graph.nodes.iter().any(|it| matches!(&it.op, NodeOp::Call(it) if it.calls_host())) {
                bail!(Trace, "the other ranks would not join in a collective");
            }
            Ok(Runner::Eager(graph))
        };
        if let Ok(values) = self.trace.compile_nodes(&nodes, runner).and_then(|it| run(&it)) {
            survivors.fill(&nodes, &values);
        }
    }
}

fn is_heavy(graph: &Graph) -> bool {
    let is_costly = |it: &Node| it.device != Device::CPU || matches!(it.op, NodeOp::Call(_));
    let computes = |it: &&Node| !matches!(it.prim(), None | Some(Prim::Fill(_) | Prim::View(_)));
    let numel = |node: usize| graph.nodes[node].shape.iter().product::<usize>();
    let size = |it: &Node| it.inputs.iter().map(|&at| numel(at)).max().unwrap_or(0);
    let computed = graph.nodes.iter().filter(computes);
    graph.nodes.iter().any(is_costly)
        || computed.clone().map(size).fold(0, usize::saturating_add)
            >= WORTH_TRACING * computed.count()
}

fn run(compiled: &Compiled) -> Result<Vec<Value>> {
    match compiled.call(&[])? {
        Outcome::Done(values) => Ok(values),
        Outcome::Miss(reason) => bail!(Trace, "another thread interfered with tracing: {reason}"),
    }
}

impl Trace {
    /// With the values of `nodes` as its results, and no arguments.
    fn compile_nodes(
        mut self,
        nodes: &[usize],
        runner: impl FnOnce(Graph, Vec<Target>) -> Result<Runner>,
    ) -> Result<Compiled> {
        self.arguments.clear();
        let results = (0..nodes.len()).map(|at| Returned::Output { at, complex: false }).collect();
        self.close(nodes.to_vec(), results, &[], None, runner)
    }

    pub(super) fn compile(
        self,
        results: &[Value],
        pinned: &[bool],
        settings: Option<Settings>,
        runner: impl FnOnce(Graph, Vec<Target>) -> Result<Runner>,
    ) -> Result<Compiled> {
        let node = |value: &Value| match value.real_form().data {
            Data::Traced { trace, node, .. } if trace == self.id => Some(node),
            _ => None,
        };
        // In the order of `Survivors::nodes`, so that both ways find the same program.
        let mut nodes: Vec<usize> = results.iter().filter_map(node).collect();
        nodes.sort_unstable();
        nodes.dedup();
        let returned = |value: &Value| match node(value).map(|node| nodes.binary_search(&node)) {
            Some(Ok(at)) => Ok(Returned::Output { at, complex: value.dtype.is_complex() }),
            _ => crate::eager::check_known(value).map(|()| Returned::Known(value.stop_gradient())),
        };
        let results = results.iter().map(returned).collect::<Result<_>>()?;
        self.close(nodes, results, pinned, settings, runner)
    }

    /// The outputs are `nodes`, and then the next value of each state that is written.
    fn close(
        mut self,
        mut nodes: Vec<usize>,
        results: Vec<Returned>,
        pinned: &[bool],
        settings: Option<Settings>,
        runner: impl FnOnce(Graph, Vec<Target>) -> Result<Runner>,
    ) -> Result<Compiled> {
        let (mut targets, states) =
            (vec![Target::Any; nodes.len()], std::mem::take(&mut self.states));
        for (index, state) in states.iter().enumerate().filter(|(_, state)| state.written) {
            targets.push(Target::State(index));
            nodes.push(self.node(&state.current)?);
        }
        // A GPU takes its own state back after a bad index. The CPU's has to wait for its verdict,
        // but for a generator's, which nearly every step writes.
        let waits = |it: &State| it.written && !it.is_counter && it.current.device == Device::CPU;
        let mut awaited = Vec::new();
        if states.iter().any(waits) {
            for Node { device, .. } in &self.graph.nodes {
                if *device != Device::CPU && !awaited.contains(device) {
                    awaited.push(*device);
                }
            }
        }
        let runner = runner(Graph { outputs: nodes, ..self.graph }, targets)?;
        Ok(Compiled::new(runner, states, self.arguments, pinned, results, settings, awaited))
    }
}
