//! Making a program of a function, by tracing it with free sizes.

use burnish_ir::{Device, Error, Formula, Formulas, Result, Size, Sizes, Symbols, bail};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Program;
use super::describe::{Describer, Sources};
use super::schema::{Case, Description, Graph, Op, Port, PortSize, Returns};
use crate::jit::{self, Trace};
use crate::{Tensor, Value, ops};

/// The traces so far. Until the end, a tensor's name is its position.
#[derive(Default)]
pub struct Recorder {
    tensors: Tensors,
    description: Option<Description>,
    /// The sizes of the first trace's results, in that case's formulas.
    results: Vec<Vec<Formula>>,
}

/// The symbols of a program's inputs, in the order that they first appear.
pub struct FreeSizes {
    pub names: Vec<String>,
    /// The size that each is traced with. One that has 1 is fixed at that.
    pub examples: Vec<usize>,
    /// For each axis of each input, its symbol.
    pub axes: Vec<Vec<Option<usize>>>,
}

/// What a program calls things.
pub struct Names {
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub returns: Returns,
    /// The first name of a handle counts. Those with none are numbered.
    pub tensors: Vec<(Tensor, String)>,
}

#[derive(Default)]
struct Tensors {
    /// Each value, and its handle unless it is a constant.
    all: Vec<(Value, Option<Tensor>)>,
    by_handle: FxHashMap<u64, usize>,
    /// Each trace makes its constants anew, so they are known by their bytes.
    by_checksum: FxHashMap<u32, Vec<usize>>,
}

impl Tensors {
    fn of_handle(&mut self, handle: &Tensor) -> Result<usize> {
        if !self.by_handle.contains_key(&handle.id()) {
            self.all.push((handle.stored()?.real_form().stop_gradient(), Some(handle.clone())));
            self.by_handle.insert(handle.id(), self.all.len() - 1);
        }
        Ok(self.by_handle[&handle.id()])
    }

    fn of_constant(&mut self, value: &Value) -> Result<usize> {
        let host = value.to_contiguous_host()?;
        let alike = self.by_checksum.entry(crc32fast::hash(host.bytes().expect("contiguous")));
        let alike = alike.or_default();
        for &at in &*alike {
            let other = &self.all[at].0;
            if other.same_type(value) && other.to_contiguous_host()?.bytes() == host.bytes() {
                return Ok(at);
            }
        }
        alike.push(self.all.len());
        self.all.push((value.clone(), None));
        Ok(self.all.len() - 1)
    }
}

struct OfTrace<'a> {
    trace: &'a Trace,
    arguments: usize,
    tensors: &'a mut Tensors,
}

impl Sources for OfTrace<'_> {
    fn input(&mut self, index: usize) -> Result<Op> {
        if index < self.arguments {
            return Ok(Op::Input(index));
        }
        Ok(Op::Tensor(self.tensors.of_handle(&self.trace.states[index].handle)?.to_string()))
    }

    fn constant(&mut self, value: &Value) -> Result<Op> {
        Ok(Op::Tensor(self.tensors.of_constant(value)?.to_string()))
    }
}

impl Recorder {
    /// Adds a case: a trace of `function` on tensors of the types of `like`, but for their `free`
    /// sizes. It gives, for each symbol, the first that it has to equal, or `None` if it was fixed.
    pub fn trace<T, E: From<Error>>(
        &mut self,
        like: &[Value],
        free: &FreeSizes,
        function: impl FnOnce(&[Tensor]) -> std::result::Result<(Vec<Value>, T), E>,
    ) -> std::result::Result<(Vec<Option<usize>>, T), E> {
        if Symbols::are_open() {
            bail!(Trace, "call it outside any function that is being traced");
        }
        let mut symbols = Symbols::default();
        symbols.keeps_empty = true;
        let own = free.names.iter().zip(&free.examples);
        let own: Sizes = own.map(|(name, &example)| symbols.fresh(name.clone(), example)).collect();
        let sizes = |(x, axes): (&Value, &Vec<Option<usize>>)| {
            let size = |(&size, symbol): (&usize, &Option<usize>)| {
                symbol.map_or(size.into(), |at| own[at])
            };
            Some(x.shape().iter().zip(axes).map(size).collect::<Sizes>())
        };
        let sizes: Vec<_> = like.iter().zip(&free.axes).map(sizes).collect();
        let zeros = |(x, sizes): (&Value, &Option<Sizes>)| {
            let shape = burnish_ir::examples(sizes.as_deref().unwrap_or_default());
            burnish_ir::check_shape(&shape)?;
            Ok(Tensor::new(Value::zeros(Size::constants(&shape), x.dtype, x.device)))
        };
        let args = like.iter().zip(&sizes).map(zeros).collect::<Result<Vec<_>>>()?;

        let (trace, results, writes, extra) = symbols.open(|| {
            own.iter().for_each(|size| _ = size.matches(1));
            let mut trace = Trace::with_arguments(&args, &sizes)?;
            trace.keeps_names = true;
            let (outcome, mut trace) = jit::in_trace(trace, || {
                let (results, extra) = function(&args)?;
                Ok::<_, E>((self.conformed(results, &own)?, extra))
            });
            let (results, extra) = outcome?;
            let writes = self.close(&mut trace, args.len(), &results)?;
            Ok::<_, E>((trace, results, writes, extra))
        })?;
        let equal = |&size: &Size| match symbols.simplest(size.into()) {
            Formula::Named { size } => Some(Some(size).filter(|&it| it < own.len())),
            _ => None,
        };
        let equals =
            own.iter().map(equal).enumerate().map(|(at, it)| Some(it?.unwrap_or(at))).collect();

        let mut describer = Describer { freezer: symbols.freezer(), symbols: &mut symbols };
        let mut sources =
            OfTrace { trace: &trace, arguments: args.len(), tensors: &mut self.tensors };
        let graph = describer.graph(&trace.graph, &mut sources)?;
        let shapes: Vec<_> = results.iter().map(|y| describer.formulas(y.sizes())).collect();
        let sizes = describer.freezer.finish(&symbols);
        self.add(
            Case { sizes, example: free.examples.clone(), graph },
            (like, free),
            (&results, shapes),
            writes,
        )?;
        Ok((equals, extra))
    }

    /// `results` with the ranks of the first trace's. A bare `squeeze` drops a free axis of size 1,
    /// which a program keeps.
    fn conformed(&self, results: Vec<Value>, symbols: &[Size]) -> Result<Vec<Value>> {
        let Some(first) = self.description.as_ref().filter(|it| it.outputs.len() == results.len())
        else {
            return Ok(results);
        };
        let conformed = |(y, shape): (Value, &Vec<Formula>)| {
            if y.rank() == shape.len() {
                return Ok(y);
            }
            let formulas = Formulas { conditions: Vec::new(), ..first.cases[0].sizes.clone() };
            let values = formulas.evaluate(symbols).expect("there is no condition");
            ops::reshape(&y, &values.shape(shape)?)
        };
        results.into_iter().zip(&self.results).map(conformed).collect()
    }

    /// Gives the graph its outputs, and returns the names of the tensors that it writes.
    fn close(
        &mut self,
        trace: &mut Trace,
        arguments: usize,
        results: &[Value],
    ) -> Result<Vec<String>> {
        if let Some(at) = trace.states[..arguments].iter().position(|state| state.written) {
            bail!(
                Trace,
                "the function assigns to its tensor argument {at}, which a program cannot do; \
                 return the new value, or assign to a tensor that the function holds"
            );
        }
        let mut writes = Vec::new();
        for state in trace.states.iter().filter(|state| state.written) {
            writes.push((self.tensors.of_handle(&state.handle)?, state.current.clone()));
        }
        writes.sort_by_key(|(at, _)| *at);
        let outputs = results.iter().chain(writes.iter().map(|(_, next)| next));
        trace.graph.outputs = outputs.map(|value| trace.node(value)).collect::<Result<_>>()?;
        trace.graph = std::mem::take(&mut trace.graph).pruned().with_flattened_calls()?;
        Ok(writes.iter().map(|(at, _)| at.to_string()).collect())
    }

    fn add(
        &mut self,
        case: Case,
        (like, free): (&[Value], &FreeSizes),
        (results, shapes): (&[Value], Vec<Vec<Formula>>),
        writes: Vec<String>,
    ) -> Result<()> {
        let output = |(y, shape): (&Value, &Vec<Formula>)| {
            let size = |&size: &Formula| match size {
                Formula::Int(size) => PortSize::Fixed(size as usize),
                free => PortSize::Free(case.sizes.text(free)),
            };
            Port { name: String::new(), dtype: y.dtype, shape: shape.iter().map(size).collect() }
        };
        let outputs: Vec<Port> = results.iter().zip(&shapes).map(output).collect();
        if let Some(first) = &mut self.description {
            let fits = |(general, own): (&Port, &Port)| {
                let mut sizes = general.shape.iter().zip(&own.shape);
                general.dtype == own.dtype && sizes.all(|(a, b)| a.fixed().is_none() || a == b)
            };
            if first.writes != writes
                || first.outputs.len() != outputs.len()
                || !first.outputs.iter().zip(&outputs).all(fits)
            {
                bail!(Trace, "the function has other results or other state for these sizes");
            }
            first.cases.push(case);
            return Ok(());
        }
        let input = |(x, axes): (&Value, &Vec<Option<usize>>)| {
            let size = |(&size, symbol): (&usize, &Option<usize>)| {
                symbol.map_or(PortSize::Fixed(size), |at| PortSize::Free(free.names[at].clone()))
            };
            Port {
                name: String::new(),
                dtype: x.dtype,
                shape: x.shape().iter().zip(axes).map(size).collect(),
            }
        };
        let inputs = like.iter().zip(&free.axes).map(input).collect();
        self.description = Some(Description {
            inputs,
            outputs,
            returns: Returns::Tuple,
            writes,
            cases: vec![case],
        });
        self.results = shapes;
        Ok(())
    }

    /// Whether some case so far takes these values of the symbols.
    pub fn accepts(&self, sizes: &[usize]) -> bool {
        let sizes: Sizes = sizes.iter().map(|&size| size.into()).collect();
        self.description.iter().flat_map(|it| &it.cases).any(|it| it.sizes.evaluate(&sizes).is_ok())
    }

    /// Whether the function has used `handle` and, if so, how early.
    pub fn position(&self, handle: &Tensor) -> Option<usize> {
        self.tensors.by_handle.get(&handle.id()).copied()
    }

    pub fn finish(self, names: Names) -> Result<Program> {
        let mut description = self.description.expect("it has been traced");
        description.returns = names.returns;
        let ports = description.inputs.iter_mut().zip(names.inputs);
        for (port, name) in ports.chain(description.outputs.iter_mut().zip(names.outputs)) {
            port.name = name;
        }

        let given: FxHashMap<u64, String> =
            names.tensors.into_iter().rev().map(|(handle, name)| (handle.id(), name)).collect();
        let (mut tensors, mut taken) = (Vec::new(), FxHashSet::default());
        let mut renamed = FxHashMap::<String, String>::default();
        let mut rename = |name: &mut String| {
            let choose = |position: &String| {
                let (value, handle) = &self.tensors.all[position.parse::<usize>().expect("ours")];
                let known = handle.as_ref().and_then(|handle| given.get(&handle.id()).cloned());
                let mut name = known.unwrap_or_else(|| format!("tensor.{}", tensors.len()));
                while name == "__metadata__" || !taken.insert(name.clone()) {
                    name.push('~');
                }
                tensors.push((name.clone(), value.clone()));
                name
            };
            *name = renamed.entry(name.clone()).or_insert_with_key(choose).clone();
        };
        for Case { graph, .. } in &mut description.cases {
            share_nodes(graph);
            for node in &mut graph.nodes {
                if let Op::Tensor(name) = &mut node.op {
                    rename(name);
                }
            }
        }
        description.writes.iter_mut().for_each(rename);
        Program::new(description, tensors, Device::CPU)
    }
}

/// Merges nodes that are alike.
fn share_nodes(graph: &mut Graph) {
    let (mut seen, mut places) = (FxHashMap::default(), Vec::<usize>::new());
    for mut node in std::mem::take(&mut graph.nodes) {
        node.inputs.iter_mut().for_each(|input| *input = places[*input]);
        node.op.bodies().into_iter().for_each(share_nodes);
        let text = serde_json::to_string(&node).expect("a node is plain data");
        places.push(*seen.entry(text).or_insert_with(|| {
            graph.nodes.push(node);
            graph.nodes.len() - 1
        }));
    }
    graph.outputs.iter_mut().for_each(|output| *output = places[*output]);
}
