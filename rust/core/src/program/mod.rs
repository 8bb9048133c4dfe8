//! Exported programs: a graph with a free batch size, its weights and its state.
//!
//! A program is compiled by tracing its description, so it runs as a function under `jit` does.

mod apply;
mod check;
mod describe;
mod file;
mod generalise;
mod record;
mod schema;

use std::sync::Arc;

use burnish_ir::{Device, Error, Layout, Result, Tuple, bail, error};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use self::apply::{Pass, home};
pub use self::record::{Names, Recorder};
use self::schema::{Description, Single, Size, shape_at};
pub use self::schema::{Port, Returns};
use crate::jit::{self, Compiled, Outcome};
use crate::{Tensor, Value, autodiff, eager, scope, tensor};

/// What a program keeps of its compiled forms, one for each batch size. The one that was used
/// longest ago goes first.
const MAX_COMPILED: usize = 64;
const MAX_COMPILED_BYTES: usize = 256 << 20;

pub struct Program {
    description: Description,
    /// In the order of their handles' ids.
    tensors: Vec<(String, Tensor)>,
    places: FxHashMap<String, usize>,
    /// The places of the convolutions' weights on the CPU that no call writes.
    filters: Vec<usize>,
    device: Device,
    /// By batch size, with the latest in use last.
    compiled: Mutex<Vec<(usize, Arc<Compiled>)>>,
}

impl Program {
    /// Checks everything that does not depend on the batch size, and the rest for the smallest.
    fn new(
        description: Description,
        tensors: Vec<(String, Value)>,
        device: Device,
    ) -> Result<Program> {
        scope::untraced(|| {
            let places: FxHashMap<_, _> =
                tensors.iter().zip(0..).map(|((name, _), at)| (name.clone(), at)).collect();
            let handle = |(name, value): (String, Value)| {
                Ok((name, Tensor::new(value.to_device(home(device, value.dtype)?)?)))
            };
            let tensors = tensors.into_iter().map(handle).collect::<Result<_>>()?;
            let filters = description.filters().filter(|_| device == Device::CPU);
            let filters = filters.filter_map(|name| places.get(name).copied()).collect();
            let compiled = Mutex::default();
            let program = Program { description, tensors, places, filters, device, compiled };
            program.check().map_err(|error| error!(Format, "{}", error.reason()))?;
            Ok(program)
        })
    }

    fn check(&self) -> Result<()> {
        let Description { inputs, outputs, returns, writes, single, .. } = &self.description;
        let names = |ports: &[Port]| -> Vec<String> {
            ports.iter().map(|port| port.name.clone()).collect()
        };
        for names in [names(inputs), names(outputs), writes.clone()] {
            let mut seen = FxHashSet::default();
            if let Some(name) = names.iter().find(|&name| name.contains('\0') || !seen.insert(name))
            {
                bail!(Format, "the name {name:?} is repeated, or holds a zero byte");
            }
        }
        let is_known = |(axis, size): (usize, &Size)| {
            matches!(size, Size::Fixed(_)) || (axis == 0 && size.is_batch())
        };
        if !inputs.iter().all(|port| port.shape.iter().enumerate().all(is_known)) {
            bail!(Format, "an input has a free size other than its batch");
        }
        if *returns == Returns::Tensor && outputs.len() != 1 {
            bail!(Format, "it returns one tensor, and has {} outputs", outputs.len());
        }
        let least = if matches!(single, Single::Refused) { 2 } else { 1 };
        for batch in least..=if self.has_free_batch() { 2 } else { least } {
            jit::trace_types(&self.input_types(batch)?, |inputs| self.apply(batch, inputs))?;
        }
        if least > 1 && !self.has_free_batch() {
            bail!(Format, "it refuses its only batch size");
        }
        Ok(())
    }

    pub fn inputs(&self) -> &[Port] {
        &self.description.inputs
    }

    pub fn outputs(&self) -> &[Port] {
        &self.description.outputs
    }

    pub fn returns(&self) -> Returns {
        self.description.returns
    }

    /// The names of the tensors that each call replaces.
    pub fn writes(&self) -> &[String] {
        &self.description.writes
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// The JSON that its file holds.
    pub fn description(&self) -> String {
        serde_json::to_string(&self.description).expect("it is plain data")
    }

    pub fn tensor_names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.tensors.iter().map(|(name, _)| name.as_str())
    }

    /// The handle of one of its tensors. Calls read what is assigned to it.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        match self.places.get(name) {
            Some(&at) => Ok(&self.tensors[at].1),
            None => bail!(Argument, "the program has no tensor {name:?}"; name = name.to_owned()),
        }
    }

    /// Gives one of its tensors a value of the same shape and dtype, from any device.
    pub fn assign(&self, name: &str, value: &Value) -> Result<()> {
        let (handle, dtype) = (self.tensor(name)?, value.dtype);
        let old = handle.get()?;
        if old.dtype != dtype {
            bail!(DType, "expected {} for {name:?}, got {dtype}", old.dtype; expected = old.dtype, got = dtype);
        }
        handle.assign((&value.to_device(old.device)?).into())
    }

    /// All its tensors, as they are between two calls.
    pub fn tensors(&self) -> Result<Vec<(String, Value)>> {
        eager::run_long(usize::MAX, || {
            let guards: Vec<_> = self.tensors.iter().map(|(_, handle)| handle.lock()).collect();
            let named = self.tensor_names().zip(&guards);
            named
                .map(|(name, it)| Ok((name.into(), (*it).clone().ok_or_else(tensor::freed)?)))
                .collect()
        })
    }

    fn has_free_batch(&self) -> bool {
        self.inputs().iter().any(|port| port.shape.first().is_some_and(Size::is_batch))
    }

    fn input_types(&self, batch: usize) -> Result<Vec<Value>> {
        self.inputs().iter().map(|port| self.zeros(port, batch)).collect()
    }

    fn zeros(&self, port: &Port, batch: usize) -> Result<Value> {
        let zeros = Value::zeros(
            &shape_at(&port.shape, batch)?,
            port.dtype,
            home(self.device, port.dtype)?,
        );
        crate::value::check_shape(zeros.real_form().shape()).map(|()| zeros)
    }

    /// Checks `inputs` against the ports, and gives the batch size: 1 if that is not free.
    fn batch_of(&self, inputs: &[Value]) -> Result<usize> {
        let ports = self.inputs();
        if inputs.len() != ports.len() {
            let names: Vec<&str> = ports.iter().map(|port| port.name.as_str()).collect();
            bail!(Argument, "expected the inputs {names:?}, got {} tensors", inputs.len());
        }
        let mut batch: Option<(usize, &str)> = None;
        for (port @ Port { name, dtype, .. }, x) in ports.iter().zip(inputs) {
            let (sizes, got) = (port.shape(), x.shape());
            let fits = |(size, &got): (&Option<usize>, &usize)| size.map_or(got > 0, |n| n == got);
            if sizes.len() != got.len() || !sizes.iter().zip(got).all(fits) {
                let show = |size: &Option<usize>| size.map_or("batch".into(), |n| n.to_string());
                bail!(
                    Shape,
                    "expected the input {name:?} to have shape {}{}, got {}",
                    Tuple(&sizes.iter().map(show).collect::<Vec<String>>()),
                    if got.first() == Some(&0) { " with a batch of at least 1" } else { "" },
                    Tuple(got);
                    input = name.clone(), got = got
                );
            } else if x.dtype != *dtype {
                bail!(
                    DType,
                    "expected the input {name:?} to be {dtype}, got {}; convert it with astype",
                    x.dtype;
                    input = name.clone(), expected = *dtype, got = x.dtype
                );
            } else if sizes.first() == Some(&None) {
                let (size, first) = *batch.get_or_insert((got[0], name));
                if size != got[0] {
                    bail!(
                        Shape,
                        "the input {first:?} has a batch of {size}, and {name:?} one of {}",
                        got[0];
                        input = name.clone(), got = got
                    );
                }
            }
        }
        Ok(batch.map_or(1, |(size, _)| size))
    }

    /// Goes through the graph and assigns the state, as the exported function did.
    fn apply(&self, batch: usize, inputs: &[Value]) -> Result<Vec<Value>> {
        let Description { outputs: ports, writes, graph, single, .. } = &self.description;
        let graph = match single {
            Single::Refused if batch == 1 => bail!(Shape, "the exported function refused it"),
            Single::Graph(own) if batch == 1 => own,
            _ => graph,
        };
        let tensor = |name: &str| self.tensor(name)?.get();
        let inputs: Vec<Value> = inputs.iter().map(|x| x.real_form().clone()).collect();
        let mut outputs =
            Pass { batch, device: self.device, tensor: &tensor }.graph(graph, &inputs)?;

        let mut types =
            ports.iter().map(|port| self.zeros(port, batch)).collect::<Result<Vec<_>>>()?;
        for name in writes {
            types.push(tensor(name)?);
        }
        let fits = |(y, like): (&Value, &Value)| y.same_type(like.real_form());
        if outputs.len() != types.len() || !outputs.iter().zip(&types).all(fits) {
            bail!(Shape, "the graph's outputs are not those that the program lists");
        }
        for (name, next) in writes.iter().zip(outputs.split_off(ports.len())) {
            self.tensor(name)?.set(next)?;
        }
        Ok(outputs
            .into_iter()
            .zip(ports)
            .map(|(y, port)| y.complex_if(port.dtype.is_complex()))
            .collect())
    }

    fn compiled(&self, batch: usize) -> Result<Arc<Compiled>> {
        {
            let mut kept = self.compiled.lock();
            if let Some(at) = kept.iter().rposition(|(size, _)| *size == batch) {
                kept[at..].rotate_left(1);
                return Ok(kept[kept.len() - 1].1.clone());
            }
        }
        let new = eager::run_long(usize::MAX, || {
            let args: Vec<Tensor> = self.input_types(batch)?.into_iter().map(Tensor::new).collect();
            jit::compile(&args, |args| {
                let inputs = args.iter().map(Tensor::get).collect::<Result<Vec<_>>>()?;
                self.apply(batch, &inputs).map_err(|error| unsuited(batch, error))
            })
        })?;
        let (new, mut kept) = (Arc::new(new), self.compiled.lock());
        let mut bytes = new.bytes() + kept.iter().map(|(_, old)| old.bytes()).sum::<usize>();
        while kept.len() >= MAX_COMPILED || (bytes > MAX_COMPILED_BYTES && !kept.is_empty()) {
            bytes -= kept.remove(0).1.bytes();
        }
        kept.push((batch, new.clone()));
        Ok(new)
    }

    /// Stores the filters channels-last, as a convolution reads them. Gathering them in each call
    /// would take as long as the arithmetic of a small batch.
    fn arrange_filters(&self) -> Result<()> {
        let mut replaced = Vec::new();
        eager::run_long(0, || {
            for &at in &self.filters {
                let mut guard = self.tensors[at].1.lock();
                let value = guard.as_ref().ok_or_else(tensor::freed)?;
                // The graph that names it may be one that no batch size runs, and so unchecked.
                if value.rank() > 2
                    && let Some(arranged) =
                        eager::fit(value, &Layout::channels_last(value.shape()))?
                {
                    replaced.push(guard.replace(arranged));
                }
            }
            Ok(())
        })
    }

    /// Runs it, on inputs from any device. An error leaves its state as it was.
    pub fn run(&self, inputs: &[Value]) -> Result<Vec<Value>> {
        let batch = self.batch_of(inputs)?;
        // A file keeps no `stop_gradient` and no `custom_vjp`, so a gradient could be wrong.
        if scope::in_body() || inputs.iter().any(autodiff::is_tracked) {
            bail!(
                Trace,
                "a program cannot be differentiated, nor called in scan, cond, while_loop or \
                 checkpoint; apply bn.stop_gradient to its inputs, or export the gradient too"
            );
        }
        let moved = inputs.iter().map(|x| x.to_device(home(self.device, x.dtype)?));
        let moved = moved.collect::<Result<Vec<_>>>()?;
        if scope::is_tracing() || moved.iter().any(Value::is_traced) {
            return self.apply(batch, &moved).map_err(|error| unsuited(batch, error));
        }
        scope::untraced(|| {
            self.arrange_filters()?;
            let args: Vec<Tensor> = moved.into_iter().map(Tensor::new).collect();
            match self.compiled(batch)?.call(&args)? {
                Outcome::Done(results) => Ok(results),
                Outcome::Miss(_) => {
                    unreachable!("the inputs have been checked, and the tensors keep their types")
                }
            }
        })
    }
}

fn unsuited(batch: usize, error: Error) -> Error {
    let reason = format!("the program cannot take a batch of {batch}: {}", error.reason());
    Error::new(error.kind(), reason).with("batch", batch)
}
