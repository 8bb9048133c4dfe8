//! A compiled function: its guards on tensors, and the replay.

use burnish_ir::{Buffer, DType, Device, Result, Tuple};

use super::Trace;
use crate::compiler::{self, Pipeline, Target};
use crate::precision::{self, Precisions};
use crate::value::Data;
use crate::{Tensor, Value, autodiff, device, eager, scope, tensor};

pub struct Compiled {
    /// `None` if `backward` outside the function has to see its operations.
    program: Option<Pipeline>,
    /// One for each of the program's inputs.
    bindings: Vec<Binding>,
    /// The binding of each argument.
    arguments: Vec<usize>,
    /// Whether each result is complex. The other outputs are for the written bindings, in order.
    results: Vec<bool>,
    /// `None` if it does not depend on them.
    settings: Option<Settings>,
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

    fn mismatch(&self) -> Option<&'static str> {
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
    shape: Vec<usize>,
    dtype: DType,
    device: Device,
    leaf: bool,
    tracked: bool,
    written: bool,
}

pub enum Outcome {
    Done(Vec<Value>),
    /// The guards hold, but the function has to run as plain code.
    RunEagerly,
    /// A guard failed, for this reason.
    Miss(String),
}

impl Compiled {
    pub(super) fn new(
        mut trace: Trace,
        results: &[Value],
        settings: Option<Settings>,
    ) -> Result<Compiled> {
        let mut targets = vec![Target::Any; results.len()];
        let mut outputs = results.to_vec();
        let mut bindings = Vec::new();
        for (index, state) in trace.states.iter().enumerate() {
            if state.written {
                targets.push(Target::State(index));
                outputs.push(state.current.clone());
            }
            bindings.push(Binding {
                argument: None,
                captured: state.captured.then(|| state.handle.clone()),
                shape: state.current.shape().to_vec(),
                dtype: state.current.dtype,
                device: state.current.device,
                leaf: state.handle.is_leaf(),
                tracked: state.tracked,
                written: state.written,
            });
        }
        for (position, &index) in trace.arguments.iter().enumerate() {
            bindings[index].argument.get_or_insert(position);
        }
        trace.graph.outputs =
            outputs.iter().map(|value| trace.node(value)).collect::<Result<_>>()?;

        let needs_tape =
            results.iter().any(autodiff::awaits_backward) || bindings.iter().any(|b| b.tracked);
        let program =
            (!needs_tape).then(|| compiler::compile(trace.graph, &targets)).transpose()?;
        Ok(Compiled {
            program,
            bindings,
            arguments: trace.arguments,
            results: results.iter().map(|result| result.dtype.is_complex()).collect(),
            settings,
        })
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
        let program = self.program.as_ref().filter(|_| run);
        eager::run_long(program.map_or(0, Pipeline::work), || {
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
            let Some(program) = program else { return Ok(Outcome::RunEagerly) };

            // A clone of a value that is only read keeps the program from writing over its buffer.
            let (mut prepared, mut written) = (Vec::with_capacity(guards.len()), Vec::new());
            for (index, handle, guard) in guards {
                let value = guard.as_ref().expect("checked above").real_form();
                let layout = program.layout(index);
                // Borrowed memory may change, and a copy of it may have been optimised away.
                let usable = |buffer: &Buffer| buffer.is_owned() || !program.passes_through(index);
                let fits = matches!(&value.data, Data::Buffer(buffer) if usable(buffer))
                    && value.layout.same_strides(layout);
                prepared.push(match (fits || value.numel() == 0, self.bindings[index].written) {
                    (false, _) => Some(eager::copy(value, value.dtype, layout)?),
                    (true, false) => Some(value.stop_gradient()),
                    (true, true) => None,
                });
                if self.bindings[index].written {
                    written.push((index, handle, guard));
                }
            }
            let mut inputs: Vec<Option<&Value>> = prepared.iter().map(Option::as_ref).collect();
            for (index, _, guard) in &written {
                inputs[*index] = inputs[*index].or(guard.as_ref().map(Value::real_form));
            }
            let mut outputs = program.run(&inputs.into_iter().flatten().collect::<Vec<_>>())?;
            for ((index, handle, mut guard), value) in
                written.into_iter().zip(outputs.drain(self.results.len()..))
            {
                let value = Value { history: handle.leaf().cloned(), ..value };
                *guard = Some(value.dressed(self.bindings[index].dtype.is_complex()));
            }
            let results = outputs.into_iter().zip(&self.results);
            Ok(Outcome::Done(results.map(|(value, &complex)| value.dressed(complex)).collect()))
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
        self.program.as_ref().map_or(0, Pipeline::retained_bytes)
    }

    pub fn explain(&self) -> String {
        let Some(program) = &self.program else {
            return "not compiled: a tensor that records for `backward` enters or leaves the \
                function, so it runs eagerly; call `backward` inside it, or use \
                bn.value_and_grad"
                .into();
        };
        let captured = self.bindings.iter().filter(|binding| binding.captured.is_some()).count();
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
        let name = || {
            self.argument.map_or("a captured tensor".into(), |at| format!("tensor argument {at}"))
        };
        let records = (handle.is_leaf(), !handle.is_leaf() && autodiff::awaits_backward(value));
        Ok(if (value.dtype, value.shape()) != (self.dtype, &self.shape) {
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
