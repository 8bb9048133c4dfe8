//! Exported programs: a graph with free sizes, its weights and its state.
//!
//! A program is compiled by tracing its description, so it runs as a function under `jit` does.

mod apply;
mod describe;
mod file;
mod record;
mod schema;
mod version1;

use std::sync::Arc;

use burnish_ir::{
    Device, Dims, Error, Layout, Result, Size, Sizes, Tuple, Values, bail, check_shape, error,
    examples,
};
use rustc_hash::{FxHashMap, FxHashSet};

use self::apply::{Pass, home};
pub use self::record::{FreeSizes, Names, Recorder};
use self::schema::{Case, Description};
pub use self::schema::{Port, PortSize, Returns};
use crate::jit::{self, Compiled, Outcome};
use crate::lru::Lru;
use crate::{Tensor, Value, autodiff, eager, scope, tensor};

/// What a program keeps of its compiled forms, one for each set of sizes.
const MAX_COMPILED: usize = 1024;
const MAX_COMPILED_BYTES: usize = 256 << 20;

/// Each is checked against all the inputs.
const MAX_CASES: usize = 256;

pub struct Program {
    description: Description,
    /// In the order of their handles' ids.
    tensors: Vec<(String, Tensor)>,
    places: FxHashMap<String, usize>,
    /// The places of the convolutions' weights on the CPU that no call writes.
    filters: Vec<usize>,
    device: Device,
    /// The number of each free size of the inputs, in the order that they first appear.
    symbols: FxHashMap<String, usize>,
    compiled: Lru<Dims, Arc<Compiled>>,
}

impl Program {
    /// Checks everything, and each graph at the sizes of its example.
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
            let mut symbols = FxHashMap::default();
            for size in description.inputs.iter().flat_map(|port| &port.shape) {
                if let PortSize::Free(name) = size {
                    let next = symbols.len();
                    symbols.entry(name.clone()).or_insert(next);
                }
            }
            let compiled = Lru::new(MAX_COMPILED, MAX_COMPILED_BYTES);
            let program =
                Program { description, tensors, places, filters, device, symbols, compiled };
            program.check().map_err(|error| error!(Format, "{}", error.reason()))?;
            Ok(program)
        })
    }

    fn check(&self) -> Result<()> {
        let Description { inputs, outputs, returns, writes, cases } = &self.description;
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
        if *returns == Returns::Tensor && outputs.len() != 1 {
            bail!(Format, "it returns one tensor, and has {} outputs", outputs.len());
        } else if cases.is_empty() {
            bail!(Format, "it has no graph");
        } else if cases.len() > MAX_CASES {
            bail!(Format, "it has {} cases, and a program has at most {MAX_CASES}", cases.len());
        }
        for case @ Case { sizes, example, .. } in cases {
            let is_ours = |(at, name): (usize, &String)| self.symbols.get(name) == Some(&at);
            if [sizes.symbols.len(), example.len()] != [self.symbols.len(); 2]
                || !sizes.symbols.iter().enumerate().all(is_ours)
                || example.contains(&0)
            {
                bail!(Format, "a graph has other free sizes than the inputs");
            }
            sizes.check()?;
            let example: Sizes = example.iter().map(|&size| size.into()).collect();
            let values = sizes
                .evaluate(&example)
                .map_err(|_| error!(Format, "an example breaks its own conditions"))?;
            jit::trace_types(&self.input_types(&example)?, false, |inputs| {
                self.apply(case, &values, inputs)
            })?;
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

    /// What its free sizes have to satisfy, as text, for each of the cases that it tries in turn.
    pub fn conditions(&self) -> Vec<Vec<String>> {
        let texts = |Case { sizes, .. }: &Case| {
            sizes.conditions.iter().map(|&it| sizes.condition_text(it)).collect()
        };
        self.description.cases.iter().map(texts).collect()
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

    fn input_types(&self, symbols: &[Size]) -> Result<Vec<Value>> {
        let zeros = |port: &Port| {
            let size = |size: &PortSize| match size {
                &PortSize::Fixed(size) => size.into(),
                PortSize::Free(name) => symbols[self.symbols[name]],
            };
            let sizes: Sizes = port.shape.iter().map(size).collect();
            check_shape(&[&examples(&sizes)[..], &[2][..port.dtype.is_complex().into()]].concat())?;
            Ok(Value::zeros(&sizes, port.dtype, home(self.device, port.dtype)?))
        };
        self.inputs().iter().map(zeros).collect()
    }

    /// Checks `inputs` against the ports, and gives the value of each symbol.
    fn bind(&self, inputs: &[Value]) -> Result<Sizes> {
        let ports = self.inputs();
        if inputs.len() != ports.len() {
            let names: Vec<&str> = ports.iter().map(|port| port.name.as_str()).collect();
            bail!(Argument, "expected the inputs {names:?}, got {} tensors", inputs.len());
        }
        let mut found = Vec::<(Size, &str)>::new();
        for (Port { name, dtype, shape }, x) in ports.iter().zip(inputs) {
            let got = x.sizes();
            let fits = |(size, &got): (&PortSize, &Size)| {
                size.fixed().map_or_else(|| got > 0, |n| got == n)
            };
            if shape.len() != got.len() || !shape.iter().zip(got).all(fits) {
                let is_empty =
                    |(size, got): (&PortSize, &Size)| size.fixed().is_none() && got.example() == 0;
                bail!(
                    Shape,
                    "expected the input {name:?} to have shape {}{}, got {}",
                    Tuple(shape),
                    if shape.iter().zip(got).any(is_empty) { " with free sizes of at least 1" } else { "" },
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
            }
            for (size, &own) in shape.iter().zip(got) {
                let PortSize::Free(symbol) = size else { continue };
                match found.get(self.symbols[symbol]) {
                    None => found.push((own, name)),
                    Some(&(size, first)) if size != own => bail!(
                        Shape,
                        "the input {first:?} has a {symbol} of {size}, and {name:?} one of {own}";
                        input = name.clone(), got = got
                    ),
                    Some(_) => {}
                }
            }
        }
        Ok(found.into_iter().map(|(size, _)| size).collect())
    }

    /// Goes through the first case whose conditions hold for `symbols`.
    fn apply_for(&self, symbols: &[Size], inputs: &[Value]) -> Result<Vec<Value>> {
        let cases = &self.description.cases;
        let refused = |error: Error| {
            let each = cases[0].sizes.symbols.iter().zip(symbols);
            let sizes: Vec<_> = each.map(|(name, size)| format!("{name} = {size}")).collect();
            let reason =
                format!("the program cannot take {}: {}", sizes.join(", "), error.reason());
            Error::new(error.kind(), reason).with("sizes", symbols)
        };
        let mut outcomes =
            cases.iter().map(|case| case.sizes.evaluate(symbols).map(|it| (case, it)));
        let first = outcomes.next().expect("it has a case");
        let (case, values) =
            first.or_else(|broken| outcomes.flatten().next().ok_or(broken)).map_err(|broken| {
                let condition = cases[0].sizes.condition_text(broken);
                let reason = error!(Shape, "it was exported on the condition {condition}");
                refused(reason).with("condition", condition)
            })?;
        self.apply(case, &values, inputs).map_err(refused)
    }

    /// Goes through a graph and assigns the state, as the exported function did.
    fn apply(&self, case: &Case, sizes: &Values, inputs: &[Value]) -> Result<Vec<Value>> {
        let Description { outputs: ports, writes, .. } = &self.description;
        let tensor = |name: &str| self.tensor(name)?.get();
        let inputs: Vec<Value> = inputs.iter().map(|x| x.real_form().clone()).collect();
        let mut outputs =
            Pass { sizes, device: self.device, tensor: &tensor }.graph(&case.graph, &inputs)?;

        let unlisted = || error!(Shape, "the graph's outputs are not those that the program lists");
        let is_listed = |(y, Port { dtype, shape, .. }): (&Value, &Port)| {
            let pair = dtype.is_complex().then_some(Some(2));
            let sizes: Vec<_> = shape.iter().map(PortSize::fixed).chain(pair).collect();
            let fits = |(size, own): (&Option<usize>, &usize)| size.is_none_or(|size| size == *own);
            (y.dtype, y.rank()) == (dtype.real(), sizes.len())
                && sizes.iter().zip(&y.layout.shape).all(fits)
        };
        if outputs.len() != ports.len() + writes.len() || !outputs.iter().zip(ports).all(is_listed)
        {
            return Err(unlisted());
        }
        let next = outputs.split_off(ports.len());
        for (name, next) in writes.iter().zip(&next) {
            next.same_type(&tensor(name)?).then_some(()).ok_or_else(unlisted)?;
        }
        for (name, next) in writes.iter().zip(next) {
            self.tensor(name)?.set(next)?;
        }
        Ok(outputs
            .into_iter()
            .zip(ports)
            .map(|(y, port)| y.complex_if(port.dtype.is_complex()))
            .collect())
    }

    fn compiled(&self, symbols: &[Size]) -> Result<Arc<Compiled>> {
        let compile = || {
            let args: Vec<Tensor> =
                self.input_types(symbols)?.into_iter().map(Tensor::new).collect();
            jit::compile(&args, |args| {
                self.apply_for(symbols, &args.iter().map(Tensor::get).collect::<Result<Vec<_>>>()?)
            })
        };
        self.compiled.get_or_make(examples(symbols), || {
            let compiled = eager::run_long(usize::MAX, compile)?;
            let bytes = compiled.bytes();
            Ok((Arc::new(compiled), bytes))
        })
    }

    /// Stores the filters channels-last, as a convolution reads them. Gathering them in each call
    /// would take as long as the arithmetic of a small batch.
    fn arrange_filters(&self) -> Result<()> {
        let mut replaced = Vec::new();
        eager::run_long(0, || {
            for &at in &self.filters {
                let mut guard = self.tensors[at].1.lock();
                let value = guard.as_ref().ok_or_else(tensor::freed)?;
                // The graph that names it may be one that no call runs, and so unchecked.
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
        let symbols = self.bind(inputs)?;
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
            return self.apply_for(&symbols, &moved);
        }
        scope::untraced(|| {
            self.arrange_filters()?;
            let args: Vec<Tensor> = moved.into_iter().map(Tensor::new).collect();
            match self
                .compiled(&symbols.iter().map(|size| size.fixed().into()).collect::<Sizes>())?
                .call(&args)?
            {
                Outcome::Done(results) => Ok(results),
                Outcome::Miss(_) => {
                    unreachable!("the inputs have been checked, and the tensors keep their types")
                }
            }
        })
    }
}
