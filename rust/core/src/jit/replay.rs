//! A compiled function: its guards on tensors, and the replay.

use burnish_ir::{Buffer, DType, Device, Dims, Result, Tuple};

use super::programs::Runner;
use super::trace::State;
use crate::compiler::Pipeline;
use crate::precision::{self, Precisions};
use crate::value::Data;
use crate::{Tensor, Value, autodiff, device, eager, scope, tensor};

pub struct Compiled {
    runner: Runner,
    /// One for each of the graph's inputs. Its last outputs are for the written ones, in order.
    bindings: Vec<Binding>,
    /// The binding of each argument.
    arguments: Vec<usize>,
    results: Vec<Returned>,
    /// `None` if it does not depend on them.
    settings: Option<Settings>,
    /// The GPUs that are asked for bad indices before any state is assigned.
    awaited: Vec<Device>,
}

pub(super) enum Returned {
    Output {
        at: usize,
        complex: bool,
    },
    /// It depends on no input.
    Known(Value),
}

/// What a thread can set that changes a trace.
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
struct Binding {
    /// Its first place among the arguments.
    argument: Option<usize>,
    /// The handle, if the function reaches it by itself.
    captured: Option<Tensor>,
    shape: Dims,
    dtype: DType,
    device: Device,
    leaf: bool,
    tracked: bool,
    written: bool,
}

pub enum Outcome {
    Done(Vec<Value>),
    /// A guard failed, for this reason.
    Miss(String),
}

impl Compiled {
    /// `pinned` tells, for each argument, whether it has to be the same handle in every call.
    pub(super) fn new(
        runner: Runner,
        states: Vec<State>,
        arguments: Vec<usize>,
        pinned: &[bool],
        results: Vec<Returned>,
        settings: Option<Settings>,
        awaited: Vec<Device>,
    ) -> Compiled {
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
        Compiled { runner, bindings, arguments, results, settings, awaited }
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

    /// The reason that `call` would miss, if it would.
    pub fn mismatch(&self, args: &[Tensor]) -> Result<Option<String>> {
        Ok(if let Outcome::Miss(reason) = self.guarded(args, false)? { Some(reason) } else { None })
    }

    fn guarded(&self, args: &[Tensor], run: bool) -> Result<Outcome> {
        if let Some(reason) = self.settings.as_ref().and_then(Settings::mismatch) {
            return Ok(Outcome::Miss(reason.into()));
        }
        let Some(handles) = self.resolve(args) else {
            return Ok(Outcome::Miss("a different set of its tensors are one and the same".into()));
        };
        let work = if run { self.pipeline().map_or(usize::MAX, Pipeline::work) } else { 0 };
        eager::run_long(work, || {
            // Every replay locks in the order of the ids, so two never wait for each other.
            let mut guards: Vec<_> =
                handles.iter().map(|&(index, handle)| (index, handle, handle.lock())).collect();
            guards.sort_unstable_by_key(|&(index, ..)| index);
            for ((_, handle, guard), binding) in guards.iter().zip(&self.bindings) {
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
                if self.bindings[index].written {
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
                let value = Value { history: handle.leaf().cloned(), ..value };
                *guard = Some(value.complex_if(self.bindings[index].dtype.is_complex()));
            }
            let result = |result: &Returned| match result {
                &Returned::Output { at, complex } => outputs[at].clone().complex_if(complex),
                Returned::Known(value) => value.clone(),
            };
            Ok(Outcome::Done(self.results.iter().map(result).collect()))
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
        let is_donor = self.bindings[index].written
            && (self.awaited.is_empty() || value.device != Device::CPU);
        Ok(match (fits || value.numel() == 0, is_donor) {
            (false, _) => Some(eager::copy(value, value.dtype, layout)?),
            // A clone keeps the program from writing over its buffer.
            (true, false) => Some(value.stop_gradient()),
            (true, true) => None,
        })
    }

    /// Each binding's index and handle, in the order of their ids, if they alias as when traced.
    fn resolve<'a>(&'a self, args: &'a [Tensor]) -> Option<Vec<(usize, &'a Tensor)>> {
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

    /// The memory that keeping this costs.
    pub fn bytes(&self) -> usize {
        let literals = match &self.runner {
            Runner::Compiled { literals, .. } => &literals[..],
            Runner::Eager(_) => &[],
        };
        let known = self.results.iter().filter_map(|result| match result {
            Returned::Known(value) if !value.layout.is_broadcast() => Some(value),
            _ => None,
        });
        literals.iter().chain(known).map(|x| x.numel() * x.dtype.size()).sum::<usize>()
            + self.pipeline().map_or(0, Pipeline::retained_bytes)
    }

    pub fn explain(&self) -> String {
        let program = self.pipeline().map_or("not compiled yet".into(), Pipeline::to_string);
        let captured = self.bindings.iter().filter(|binding| binding.argument.is_none()).count();
        let written = self.bindings.iter().filter(|binding| binding.written).count();
        let (arguments, results) = (self.arguments.len(), self.results.len());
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
        let name = || {
            self.argument.map_or("a captured tensor".into(), |at| format!("tensor argument {at}"))
        };
        let records = (handle.is_leaf(), !handle.is_leaf() && autodiff::awaits_backward(value));
        Ok(if (value.dtype, value.shape()) != (self.dtype, &self.shape[..]) {
            Some(format!("{} changed from {}{} to {value}", name(), self.dtype, Tuple(&self.shape)))
        } else if value.device != self.device {
            Some(format!("{} moved from {} to {}", name(), self.device, value.device))
        } else if records != (self.leaf, self.tracked) {
            Some(format!("{} changed in requires_grad", name()))
        } else {
            None
        })
    }
}
