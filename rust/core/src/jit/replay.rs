//! A compiled function: its guards on tensors, and the replay.

use burnish_ir::{Buffer, DType, Device, Dims, Result, Tuple};

use super::programs::Runner;
use super::trace::State;
use crate::compiler::Pipeline;
use crate::graph::Graph;
use crate::precision::{self, Precisions};
use crate::value::Data;
use crate::{Tensor, Value, autodiff, device, eager, scope, tensor};

pub struct Compiled {
    pub(super) interface: Interface,
    runner: Runner,
    /// The GPUs that are asked for bad indices before any state is assigned.
    awaited: Vec<Device>,
}

/// What a traced function reads, writes and returns.
#[derive(Clone)]
pub(super) struct Interface {
    /// One for each state. The graph's last outputs are for the written ones, in order.
    pub bindings: Vec<Binding>,
    /// The binding of each argument.
    arguments: Vec<usize>,
    pub results: Vec<Returned>,
    /// `None` if it does not depend on them.
    settings: Option<Settings>,
}

#[derive(Clone)]
pub(super) enum Returned {
    Output {
        at: usize,
        complex: bool,
    },
    /// It depends on no input.
    Known(Value),
}

/// What a thread can set that changes a trace.
#[derive(Clone)]
pub(super) struct Settings {
    /// `None` if `BURNISH_DEVICE` names one that is missing.
    default_device: Option<Device>,
    precision: Precisions,
}

impl Settings {
    pub fn current() -> Settings {
        Settings { default_device: device::default().ok(), precision: precision::current() }
    }

    pub fn mismatch(&self) -> Option<&'static str> {
        let now = Settings::current();
        if now.default_device != self.default_device {
            return Some("the default device changed");
        }
        (now.precision != self.precision).then_some("the precision or autocast changed")
    }
}

/// A handle that the program reads or writes, and what it was like when traced.
#[derive(Clone)]
pub(super) struct Binding {
    /// Its first place among the arguments.
    argument: Option<usize>,
    /// The handle, if the function reaches it by itself.
    captured: Option<Tensor>,
    shape: Dims,
    pub dtype: DType,
    device: Device,
    leaf: bool,
    tracked: bool,
    pub written: bool,
}

pub enum Outcome {
    Done(Vec<Value>),
    /// A guard failed, for this reason.
    Miss(String),
}

impl Interface {
    /// `pinned` tells, for each argument, whether it has to be the same handle in every call.
    pub fn new(
        states: Vec<State>,
        arguments: Vec<usize>,
        pinned: &[bool],
        results: Vec<Returned>,
        settings: Option<Settings>,
    ) -> Interface {
        let binding = |State { handle, current, tracked, written, .. }| Binding {
            argument: None,
            leaf: handle.is_leaf(),
            captured: Some(handle),
            shape: current.layout.shape,
            dtype: current.dtype,
            device: current.device,
            tracked,
            written,
        };
        let mut bindings: Vec<Binding> = states.into_iter().map(binding).collect();
        for (position, &index) in arguments.iter().enumerate() {
            bindings[index].argument.get_or_insert(position);
            bindings[index].captured.take_if(|_| pinned.get(position) != Some(&true));
        }
        Interface { bindings, arguments, results, settings }
    }

    /// Gives an argument another size on `axis`, and returns its binding's index.
    pub fn resize(&mut self, argument: usize, axis: usize, size: usize) -> usize {
        self.bindings[self.arguments[argument]].shape[axis] = size;
        self.arguments[argument]
    }

    /// Each binding's index and handle, in the order of their ids, or else what has changed.
    pub fn resolve<'a>(
        &'a self,
        args: &'a [Tensor],
    ) -> std::result::Result<Vec<(usize, &'a Tensor)>, &'static str> {
        match self.settings.as_ref().and_then(Settings::mismatch) {
            Some(reason) => Err(reason),
            None => self.handles(args).ok_or("a different set of its tensors are one and the same"),
        }
    }

    /// `None` unless they alias as when traced.
    fn handles<'a>(&'a self, args: &'a [Tensor]) -> Option<Vec<(usize, &'a Tensor)>> {
        let handle = |binding: &'a Binding| {
            binding.captured.as_ref().or_else(|| args.get(binding.argument?))
        };
        let mut handles: Vec<_> = self
            .bindings
            .iter()
            .map(handle)
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .enumerate()
            .collect();
        let as_traced = |(arg, &index): (&Tensor, &usize)| arg.id() == handles[index].1.id();
        if args.len() != self.arguments.len() || !args.iter().zip(&self.arguments).all(as_traced) {
            return None;
        }
        handles.sort_unstable_by_key(|(_, handle)| handle.id());
        handles.windows(2).all(|pair| pair[0].1.id() != pair[1].1.id()).then_some(handles)
    }

    /// What the function returns, given the graph's outputs.
    pub fn results_of(&self, outputs: &[Value]) -> Vec<Value> {
        let result = |result: &Returned| match result {
            &Returned::Output { at, complex } => outputs[at].clone().complex_if(complex),
            Returned::Known(value) => value.clone(),
        };
        self.results.iter().map(result).collect()
    }
}

impl Compiled {
    pub(super) fn new(interface: Interface, runner: Runner, awaited: Vec<Device>) -> Compiled {
        Compiled { interface, runner, awaited }
    }

    /// The same function for other sizes.
    pub(super) fn like(&self, interface: Interface, runner: Runner) -> Compiled {
        Compiled::new(interface, runner, self.awaited.clone())
    }

    /// Takes the graph out of one that has not been compiled.
    pub(super) fn take_graph(&mut self) -> Graph {
        let Runner::Eager(graph) = &mut self.runner else { unreachable!("it has been compiled") };
        std::mem::take(graph)
    }

    /// Whether it runs as a program, and not one operation at a time.
    pub fn is_compiled(&self) -> bool {
        self.pipeline().is_some()
    }

    fn pipeline(&self) -> Option<&Pipeline> {
        if let Runner::Compiled { pipeline, .. } = &self.runner { Some(pipeline) } else { None }
    }

    /// Checks the guards and, if they hold, runs the program and assigns the state that it writes.
    /// An error leaves all state as it was.
    pub fn call(&self, args: &[Tensor]) -> Result<Outcome> {
        self.guarded(args, true)
    }

    /// Without `run`, it only checks the guards.
    pub(super) fn guarded(&self, args: &[Tensor], run: bool) -> Result<Outcome> {
        let handles = match self.interface.resolve(args) {
            Ok(handles) => handles,
            Err(reason) => return Ok(Outcome::Miss(reason.into())),
        };
        let work = if run { self.pipeline().map_or(usize::MAX, Pipeline::work) } else { 0 };
        eager::run_long(work, || {
            // Every replay locks in the order of the ids, so two never wait for each other.
            let mut guards: Vec<_> =
                handles.iter().map(|&(index, handle)| (index, handle, handle.lock())).collect();
            guards.sort_unstable_by_key(|&(index, ..)| index);
            for ((_, handle, guard), binding) in guards.iter().zip(&self.interface.bindings) {
                let value = guard.as_ref().ok_or_else(tensor::freed)?;
                if let Some(reason) = binding.mismatch(handle, value)? {
                    return Ok(Outcome::Miss(reason));
                }
            }
            if !run {
                return Ok(Outcome::Done(Vec::new()));
            }

            let (mut prepared, mut written) = (Vec::with_capacity(guards.len()), Vec::new());
            for (index, handle, guard) in guards {
                let value = guard.as_ref().expect("checked above").real_form();
                prepared.push(self.prepare(index, value)?);
                if self.interface.bindings[index].written {
                    written.push((index, handle, guard));
                }
            }
            let mut inputs: Vec<Option<&Value>> = prepared.iter().map(Option::as_ref).collect();
            for (index, _, guard) in &written {
                inputs[*index] = inputs[*index].or(guard.as_ref().map(Value::real_form));
            }
            let inputs = inputs.into_iter().flatten();
            let mut outputs = match &self.runner {
                Runner::Compiled { pipeline, literals } => {
                    pipeline.run(&inputs.chain(literals).collect::<Vec<_>>())?
                }
                Runner::Eager(graph) => {
                    let outputs = graph.apply(&inputs.cloned().collect::<Vec<_>>())?;
                    outputs.iter().map(Value::owned).collect::<Result<_>>()?
                }
            };
            self.awaited.iter().copied().try_for_each(device::check_indices)?;
            let next = outputs.drain(outputs.len() - written.len()..);
            for ((index, handle, mut guard), value) in written.into_iter().zip(next) {
                handle.advance_version();
                let value = Value { history: handle.leaf().cloned(), ..value };
                *guard = Some(value.complex_if(self.interface.bindings[index].dtype.is_complex()));
            }
            Ok(Outcome::Done(self.interface.results_of(&outputs)))
        })
    }

    /// What the runner takes for a binding that holds `value`, unless it may write over `value`.
    fn prepare(&self, index: usize, value: &Value) -> Result<Option<Value>> {
        let Some(program) = self.pipeline() else { return Ok(Some(value.stop_gradient())) };
        let layout = program.layout(index);
        // Borrowed memory may change, and a copy of it may have been optimised away.
        let usable = |buffer: &Buffer| buffer.is_owned() || !program.passes_through(index);
        let fits = matches!(&value.data, Data::Buffer(buffer) if usable(buffer))
            && value.layout.same_strides(layout);
        let is_donor = self.interface.bindings[index].written
            && (self.awaited.is_empty() || value.device != Device::CPU);
        Ok(match (fits || value.numel() == 0, is_donor) {
            (false, _) => Some(eager::copy(value, value.dtype, layout)?),
            // A clone keeps the program from writing over its buffer.
            (true, false) => Some(value.stop_gradient()),
            (true, true) => None,
        })
    }

    /// A number that changes whenever a captured tensor does, or `None` if one could change unseen.
    pub fn stamp(&self) -> Option<u64> {
        self.interface.bindings.iter().flat_map(|it| &it.captured).map(Tensor::version).sum()
    }

    /// The memory that keeping this costs.
    pub fn bytes(&self) -> usize {
        let literals = match &self.runner {
            Runner::Compiled { literals, .. } => &literals[..],
            Runner::Eager(_) => &[],
        };
        let known = self.interface.results.iter().filter_map(|result| match result {
            Returned::Known(value) if !value.layout.is_broadcast() => Some(value),
            _ => None,
        });
        literals.iter().chain(known).map(|x| x.numel() * x.dtype.size()).sum::<usize>()
            + self.pipeline().map_or(0, Pipeline::retained_bytes)
    }

    pub fn explain(&self) -> String {
        let program = self.pipeline().map_or("not compiled yet".into(), Pipeline::to_string);
        let captured =
            self.interface.bindings.iter().filter(|binding| binding.argument.is_none()).count();
        let written = self.interface.bindings.iter().filter(|binding| binding.written).count();
        let (arguments, results) = (self.interface.arguments.len(), self.interface.results.len());
        format!(
            "tensors: {arguments} passed, {captured} captured, {written} written, \
             {results} returned\n{program}"
        )
    }
}

impl Binding {
    fn mismatch(&self, handle: &Tensor, value: &Value) -> Result<Option<String>> {
        if value.is_traced() {
            return Err(scope::escaped());
        }
        if self.written {
            handle.check_writable()?;
        }
        scope::with(|context| handle.crossing().note_read(context, value));
        let records = (handle.is_leaf(), !handle.is_leaf() && autodiff::awaits_backward(value));
        let changed = || format!("{} changed in requires_grad", self.name());
        Ok(self
            .type_mismatch(value)
            .or_else(|| (records != (self.leaf, self.tracked)).then(changed)))
    }

    pub fn type_mismatch(&self, value: &Value) -> Option<String> {
        if (value.dtype, value.shape()) != (self.dtype, &self.shape[..]) {
            Some(format!(
                "{} changed from {}{} to {value}",
                self.name(),
                self.dtype,
                Tuple(&self.shape)
            ))
        } else if value.device != self.device {
            Some(format!("{} moved from {} to {}", self.name(), self.device, value.device))
        } else {
            None
        }
    }

    fn name(&self) -> String {
        self.argument.map_or("a captured tensor".into(), |at| format!("tensor argument {at}"))
    }
}
