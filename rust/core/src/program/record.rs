//! Making a program of a function, by tracing it at one batch size or at several.

use burnish_ir::{Device, Error, Result, bail};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Program;
use super::describe::{self, Sources};
use super::generalise::{depends_on_batch, generalise};
use super::schema::{Description, Graph, Op, Port, Returns, Single, shape_at, sizes};
use crate::jit::{self, Trace};
use crate::{Tensor, Value};

/// The traces so far. Until the end, a tensor's name is its position.
#[derive(Default)]
pub struct Recorder {
    tensors: Tensors,
    traces: Vec<(usize, Description)>,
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
            return Ok(Op::Input { index });
        }
        Ok(Op::Tensor {
            name: self.tensors.of_handle(&self.trace.states[index].handle)?.to_string(),
        })
    }

    fn constant(&mut self, value: &Value) -> Result<Op> {
        Ok(Op::Tensor { name: self.tensors.of_constant(value)?.to_string() })
    }
}

impl Recorder {
    /// Traces `function` on tensors of the types of `like`, which make a batch of `batch`.
    pub fn trace<T, E: From<Error>>(
        &mut self,
        batch: usize,
        like: &[Value],
        function: impl FnOnce(&[Tensor]) -> std::result::Result<(Vec<Value>, T), E>,
    ) -> std::result::Result<T, E> {
        let zeros = |x: &Value| Tensor::new(Value::zeros(x.shape(), x.dtype, x.device));
        let (trace, results, extra) =
            jit::trace(&like.iter().map(zeros).collect::<Vec<_>>(), function)?;
        let description = self.describe(trace, like, &results)?;
        // A Python loop over the rows would make the later, larger traces slow.
        let length = |description: &Description| description.graph.nodes.len();
        if batch > 1 && self.traces.iter().any(|(n, d)| *n > 1 && length(d) != length(&description))
        {
            return Err(depends_on_batch("it decides which operations there are").into());
        }
        self.traces.push((batch, description));
        Ok(extra)
    }

    fn describe(
        &mut self,
        mut trace: Trace,
        args: &[Value],
        results: &[Value],
    ) -> Result<Description> {
        if let Some(at) = trace.states[..args.len()].iter().position(|state| state.written) {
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
        let graph = std::mem::take(&mut trace.graph);
        let mut sources =
            OfTrace { trace: &trace, arguments: args.len(), tensors: &mut self.tensors };
        let port =
            |x: &Value| Port { name: String::new(), dtype: x.dtype, shape: sizes(x.shape()) };
        Ok(Description {
            inputs: args.iter().map(port).collect(),
            outputs: results.iter().map(port).collect(),
            returns: Returns::Tuple,
            writes: writes.iter().map(|(at, _)| at.to_string()).collect(),
            graph: describe::graph(graph, &mut sources)?,
            single: Single::Same,
        })
    }

    /// One trace makes a fixed batch. A free one takes four or more of over 1, and one of 1 unless
    /// the function refuses that.
    pub fn finish(mut self, names: Names) -> Result<Program> {
        self.traces.sort_by_key(|(batch, _)| *batch);
        let mut description = match &self.traces[..] {
            [(_, only)] => only.clone(),
            [(1, single), rest @ ..] => with_single(generalise(rest)?, single)?,
            all => Description { single: Single::Refused, ..generalise(all)? },
        };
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
        let single =
            if let Single::Graph(graph) = &mut description.single { Some(graph) } else { None };
        for graph in [&mut description.graph].into_iter().chain(single) {
            share_nodes(graph);
            for node in &mut graph.nodes {
                if let Op::Tensor { name } = &mut node.op {
                    rename(name);
                }
            }
        }
        description.writes.iter_mut().for_each(rename);
        Program::new(description, tensors, Device::CPU)
    }
}

/// Gives a batch of 1 its own graph, unless that gives other types, as a bare `squeeze` does.
fn with_single(general: Description, single: &Description) -> Result<Description> {
    let types = |description: &Description| {
        let of = |port: &Port| Ok((port.dtype, shape_at(&port.shape, 1)?));
        description.outputs.iter().map(of).collect::<Result<Vec<_>>>().ok()
    };
    let fits = general.writes == single.writes && types(&general) == types(single);
    let single = if fits { Single::Graph(single.graph.clone()) } else { Single::Same };
    Ok(Description { single, ..general })
}

/// Merges nodes that are alike. Before the sizes are formulas, two may be so by chance.
fn share_nodes(graph: &mut Graph) {
    let (mut seen, mut places) = (FxHashMap::default(), Vec::<usize>::new());
    for mut node in std::mem::take(&mut graph.nodes) {
        node.inputs.iter_mut().for_each(|input| *input = places[*input]);
        match &mut node.op {
            Op::Scan { body, .. } | Op::While { body } | Op::Call { body } => share_nodes(body),
            Op::Cond { if_true, if_false } => [if_true, if_false].into_iter().for_each(share_nodes),
            _ => {}
        }
        let text = serde_json::to_string(&node).expect("a node is plain data");
        places.push(*seen.entry(text).or_insert_with(|| {
            graph.nodes.push(node);
            graph.nodes.len() - 1
        }));
    }
    graph.outputs.iter_mut().for_each(|output| *output = places[*output]);
}
