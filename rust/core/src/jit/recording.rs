//! A finished trace of one call, and the two things that can become of it.

use burnish_ir::{
    Device, Dims, Formula, Number, Prim, Quantity, Result, Size, Sizes, Symbols, examples,
};

use super::programs::{Programs, Runner, Urgency};
use super::replay::{Compiled, Interface, Outcome, Returned, Settings};
use super::survivors::Survivors;
use super::template::{FreeAxis, Template};
use super::trace::State;
use super::transformable::Transformable;
use super::{Trace, in_trace, structure};
use crate::compiler::Target;
use crate::graph::{Graph, Node, NodeOp};
use crate::value::Data;
use crate::{Error, Tensor, Value, autodiff, bail, scope};

/// On the CPU, tracing an operation on fewer elements costs more than fusing it saves.
const WORTH_TRACING: usize = 8192;

pub struct Recording {
    trace: Trace,
    /// As they were when the call began.
    settings: Settings,
    symbols: Symbols,
    /// Each symbol, and where it comes from.
    free: Vec<(Size, FreeAxis)>,
}

/// What stands for later calls.
pub enum Replay {
    /// With the numbers that the function returns.
    Fixed(Box<Compiled>, Vec<Number>),
    Free(Box<Template>),
    InTransform(Box<Transformable>),
}

/// Traces `function`, which uses `args` and any other handles as they are. `free` has, for each
/// argument, a bit for each axis whose size may vary. If it fails, the recording is abandoned.
pub fn record<T, E: From<Error>>(
    args: &[Tensor],
    free: &[u32],
    function: impl FnOnce() -> std::result::Result<T, E>,
) -> std::result::Result<(Recording, T), E> {
    let (settings, mut symbols, mut axes) = (Settings::current(), Symbols::default(), Vec::new());
    let (result, trace) = if super::in_transform() {
        scope::in_body_of(Trace::in_transform(args)?, function)
    } else if free.iter().all(|&bits| bits == 0) || Symbols::are_open() {
        in_trace(Trace::with_arguments(args, &[])?, function)
    } else {
        let mut sizes = Vec::new();
        for (argument, (arg, bits)) in args.iter().zip(free).enumerate() {
            let (value, is_first) =
                (arg.stored()?, args[..argument].iter().all(|it| it.id() != arg.id()));
            let mut own = Sizes::from_slice(Size::constants(value.shape()));
            for axis in
                (0..own.len()).filter(|axis| bits >> axis & 1 == 1 && is_first && !value.is_empty())
            {
                own[axis] =
                    symbols.fresh(format!("in{argument}.shape[{axis}]"), value.shape()[axis]);
                axes.push((own[axis], FreeAxis { argument, axis }));
            }
            sizes.push(Some(own));
        }
        symbols.open(|| Result::Ok(in_trace(Trace::with_arguments(args, &sizes)?, function)))?
    };
    let recording = Recording { trace, settings, symbols, free: axes };
    match result {
        Ok(result) => Ok((recording, result)),
        Err(error) => {
            recording.abandon();
            Err(error)
        }
    }
}

impl Replay {
    /// Checks the guards and, if they hold and it is to `run`, runs it. It also gives the numbers that
    /// the function returns.
    pub fn call(&self, args: &[Tensor], run: bool) -> Result<(Outcome, Vec<Number>)> {
        match self {
            Replay::Fixed(compiled, numbers) => Ok((compiled.guarded(args, run)?, numbers.clone())),
            Replay::Free(template) => template.with_program(args, |it| it.guarded(args, run)),
            Replay::InTransform(function) => Ok((function.call(args)?, Vec::new())),
        }
    }

    /// As [`Compiled::stamp`].
    pub fn stamp(&self) -> Option<u64> {
        match self {
            Replay::Fixed(compiled, _) => compiled.stamp(),
            Replay::Free(template) => template.stamp(),
            Replay::InTransform(_) => None,
        }
    }

    /// Whether it runs as a program, and not one operation at a time.
    pub fn is_compiled(&self) -> bool {
        !matches!(self, Replay::Fixed(compiled, _) if !compiled.is_compiled())
    }

    pub fn explain(&self, args: &[Tensor]) -> Result<String> {
        match self {
            Replay::Fixed(compiled, _) => Ok(compiled.explain()),
            Replay::Free(template) => template.explain(args),
            Replay::InTransform(_) => unreachable!("there is no plan inside a transform"),
        }
    }

    /// The memory that keeping this costs.
    pub fn bytes(&self) -> usize {
        match self {
            Replay::Fixed(compiled, _) => compiled.bytes(),
            Replay::Free(template) => template.bytes(),
            Replay::InTransform(function) => function.bytes(),
        }
    }
}

impl Recording {
    pub fn has_made(&self, handle: &Tensor) -> bool {
        handle.is_from(self.trace.id)
    }

    fn is_in_transform(&self) -> bool {
        self.trace.captures.is_some()
    }

    /// Whether a replay would leave each symbol free.
    fn stay_free(&mut self) -> Vec<bool> {
        let graph = &self.trace.graph;
        // A call of the host may have kept a size, and borrowed memory has to be an input.
        let calls_host = |node: &Node| matches!(&node.op, NodeOp::Call(call) if call.calls_host());
        let may_vary = !self.free.is_empty()
            && !graph.nodes.iter().any(calls_host)
            && structure::literals(graph).iter().all(structure::Literal::is_fixed);
        let is_free = |&(size, _): &(Size, _)| {
            may_vary && matches!(self.symbols.simplest(size.into()), Formula::Named { .. })
        };
        self.free.iter().map(is_free).collect()
    }

    /// For each of `count` arguments, a bit for each free axis that the trace has had to fix. One
    /// of size 1 does not count, since it may only have been broadcast.
    pub fn fixed_axes(&mut self, count: usize) -> Vec<u32> {
        let (mut bits, stay_free) = (vec![0; count], self.stay_free());
        for (&(size, FreeAxis { argument, axis }), is_free) in self.free.iter().zip(stay_free) {
            bits[argument] |= u32::from(!is_free && size.example() > 1) << axis;
        }
        bits
    }

    /// Its trace, with the sizes of this call in the place of the free ones.
    fn fixed(&self) -> impl FnOnce(Graph) -> Result<Graph> + use<> {
        let has_symbols = !self.free.is_empty();
        move |graph| {
            if has_symbols { graph.resized(&mut |size| Ok(size.constant())) } else { Ok(graph) }
        }
    }

    /// Why no later call can do without its Python, as far as the core can tell.
    pub fn obstacle(&self, results: &[Tensor]) -> Option<&'static str> {
        let awaits = |handle: &Tensor| handle.stored().is_ok_and(|x| autodiff::awaits_backward(&x));
        let records = |state: &State| {
            state.tracked || (!state.handle.is_leaf() && autodiff::awaits_backward(&state.current))
        };
        if let Some(reason) =
            self.is_in_transform().then(|| self.trace.obstacle_in_transform()).flatten()
        {
            return Some(reason);
        } else if self.trace.states.iter().any(records) || results.iter().any(awaits) {
            return Some("a tensor that records for `backward` enters or leaves it");
        }
        self.settings.mismatch().map(|_| "it changes the default device or the precision")
    }

    /// What replays the call, and gives the values of `results`, which it has made, and of `numbers`. `pinned` tells,
    /// for each argument, whether the function may also reach it by itself.
    pub fn replay(
        mut self,
        programs: &Programs,
        results: &[Tensor],
        numbers: &[Quantity],
        pinned: &[bool],
        by: Urgency,
    ) -> Result<Replay> {
        let values = results.iter().map(Tensor::stored).collect::<Result<Vec<_>>>()?;
        if self.is_in_transform() {
            let function = Transformable::new(self.trace, &values, pinned, self.settings)?;
            return Ok(Replay::InTransform(Box::new(function)));
        }
        if !self.stay_free().contains(&true) {
            let fixed = self.fixed();
            let runner = |graph, targets| programs.runner(fixed(graph)?, targets, by);
            let compiled = self.trace.compile(&values, pinned, Some(self.settings), runner)?;
            return Ok(Replay::Fixed(
                Box::new(compiled),
                numbers.iter().map(|it| it.example()).collect(),
            ));
        }
        let mut kept = Vec::new();
        let prototype =
            self.trace.compile(&values, pinned, Some(self.settings), |graph, targets| {
                kept = targets;
                Ok(Runner::Eager(graph))
            })?;
        let (sizes, axes): (Sizes, _) = self.free.into_iter().unzip();
        let examples: Dims = examples(&sizes);
        Ok(Replay::Free(Box::new(Template::new(
            prototype,
            kept,
            (self.symbols, axes, examples),
            numbers,
        )?)))
    }

    /// Runs the graph: it assigns the state, and gives each surviving tensor its elements.
    /// Tells whether that was better than the plain call: it ran compiled, and was either faster or
    /// assigned its state all at once.
    pub fn finish(self, programs: &Programs) -> Result<bool> {
        if self.is_in_transform() {
            return self.trace.finish_in_transform(true).map(|()| false);
        }
        let (survivors, fixed) = (Survivors::of(&self.trace), self.fixed());
        let nodes = survivors.nodes();
        let awaiting = self.trace.states.iter().filter(|state| {
            state.written && !state.handle.is_leaf() && autodiff::awaits_backward(&state.current)
        });
        let histories: Vec<_> = awaiting
            .map(|state| (state.handle.clone(), state.current.real_form().history.clone()))
            .collect();
        let gains = self.trace.states.iter().any(|it| it.written) || is_heavy(&self.trace.graph);
        let runner = |graph, targets| programs.runner(fixed(graph)?, targets, Urgency::Once);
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
        let fixed = self.fixed();
        let runner = |graph, targets| programs.runner(fixed(graph)?, targets, Urgency::Now);
        let compiled = copy.compile_nodes(&nodes, runner);
        self.abandon();
        Ok(compiled?.explain())
    }

    /// Assigns no state. The function may have stored tensors outside itself, and those get their
    /// elements if that can be done.
    pub fn abandon(mut self) {
        if self.is_in_transform() {
            _ = (!self.trace.is_exhausted).then(|| self.trace.finish_in_transform(false));
            return;
        }
        let survivors = Survivors::of(&self.trace);
        let nodes = survivors.nodes();
        if nodes.is_empty() || self.trace.is_exhausted {
            return;
        }
        self.trace.states.iter_mut().for_each(|state| state.written = false);
        let fixed = self.fixed();
        let runner = |graph: Graph, _| {
            let graph = fixed(graph.pruned())?;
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
    let numel = |node: usize| examples(&graph.nodes[node].shape).iter().product::<usize>();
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
        mut self,
        results: &[Value],
        pinned: &[bool],
        settings: Option<Settings>,
        runner: impl FnOnce(Graph, Vec<Target>) -> Result<Runner>,
    ) -> Result<Compiled> {
        let node = |value: &Value| match value.real_form().data {
            Data::Traced { trace, node, .. } if trace == self.id => Ok(Some(node)),
            Data::Splat(_) if value.has_free_sizes() => self.node(value).map(Some),
            _ => Ok(None),
        };
        let own = results.iter().map(node).collect::<Result<Vec<_>>>()?;
        // In the order of `Survivors::nodes`, so that both ways find the same program.
        let mut nodes: Vec<usize> = own.iter().flatten().copied().collect();
        nodes.sort_unstable();
        nodes.dedup();
        let returned = |(value, node): (&Value, Option<usize>)| match node
            .map(|node| nodes.binary_search(&node))
        {
            Some(Ok(at)) => Ok(Returned::Output { at, complex: value.dtype.is_complex() }),
            _ => crate::eager::check_known(value).map(|()| Returned::Known(value.stop_gradient())),
        };
        let results = results.iter().zip(own).map(returned).collect::<Result<_>>()?;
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
        Ok(Compiled::new(
            Interface::new(states, self.arguments, pinned, results, settings),
            runner,
            awaited,
        ))
    }
}
