//! A compiled function with free sizes. Each new set of sizes is put into its graph, with no Python.

use std::sync::Arc;

use burnish_ir::{
    DType, Device, Dims, ErrorKind, Formula, Formulas, Layout, Number, Quantity, Result, Size,
    Symbols, error,
};
use rustc_hash::FxHashMap;

use super::programs::Runner;
use super::replay::{Compiled, Outcome};
use super::tail::Tail;
use crate::compiler::{self, Target};
use crate::graph::{Graph, NodeOp};
use crate::lru::Lru;
use crate::{Tensor, Value, eager, jit};

/// What it keeps of the programs for its sizes.
const MAX_PROGRAMS: usize = 4096;
const MAX_BYTES: usize = 128 << 20;

/// An axis of an argument.
#[derive(Clone, Copy)]
pub(super) struct FreeAxis {
    pub argument: usize,
    pub axis: usize,
}

pub struct Template {
    /// For the sizes that were traced.
    prototype: Compiled,
    graph: Graph,
    targets: Vec<Target>,
    /// With one, `graph` is its head.
    tail: Option<Tail>,
    /// Where each symbol's value comes from.
    axes: Vec<FreeAxis>,
    formulas: Formulas,
    /// The formula of each size in the graph, and of each number that the function returns.
    sizes: Vec<(Quantity, Formula)>,
    numbers: Vec<Formula>,
    programs: Lru<Dims, Arc<Instance>>,
}

struct Instance {
    compiled: Compiled,
    numbers: Vec<Number>,
}

impl Template {
    /// `prototype` runs `graph` one operation at a time. `examples` are the sizes that were traced.
    pub(super) fn new(
        mut prototype: Compiled,
        mut targets: Vec<Target>,
        (mut symbols, axes, examples): (Symbols, Vec<FreeAxis>, Dims),
        numbers: &[Quantity],
    ) -> Result<Template> {
        let mut graph = prototype.take_graph().pruned();
        let compile = |head: &Graph, targets: &[Target]| {
            compiler::compile(head.resized(&mut |size| Ok(size.constant()))?, targets)
        };
        let tail =
            eager::run_long(usize::MAX, || Tail::split_off(&mut graph, &mut targets, compile))?;
        let (mut freezer, mut sizes) = (symbols.freezer(), FxHashMap::default());
        graph.resized(&mut |size| {
            sizes.entry(size).or_insert_with(|| freezer.formula(&mut symbols, size));
            Ok(size)
        })?;
        let numbers = numbers.iter().map(|&it| freezer.formula(&mut symbols, it)).collect();
        let (formulas, sizes) = (freezer.finish(&symbols), sizes.into_iter().collect());
        let programs = Lru::new(MAX_PROGRAMS, MAX_BYTES);
        let template =
            Template { prototype, graph, targets, tail, axes, formulas, sizes, numbers, programs };
        template.instance(examples)?;
        Ok(template)
    }

    fn instance(&self, sizes: Dims) -> Result<Arc<Instance>> {
        self.programs.get_or_make(sizes.clone(), || {
            let instance = eager::run_long(usize::MAX, || self.specialise(&sizes))?;
            let bytes = instance.compiled.bytes();
            Ok((Arc::new(instance), bytes))
        })
    }

    fn specialise(&self, sizes: &[usize]) -> Result<Instance> {
        let values = self.formulas.evaluate(Size::constants(sizes)).map_err(|broken| {
            error!(Shape, "its sizes no longer have {}", self.formulas.condition_text(broken))
        })?;
        let found = self.sizes.iter().map(|&(size, formula)| Ok((size, values.quantity(formula)?)));
        let found: FxHashMap<_, _> = found.collect::<Result<_>>()?;
        let mut graph = self.graph.resized(&mut |size| Ok(found[&size]))?;

        let mut interface = self.prototype.interface.clone();
        for (&FreeAxis { argument, axis }, &size) in self.axes.iter().zip(sizes) {
            let input = interface.resize(argument, axis, size);
            let layout = &mut graph.inputs[input].1;
            let order = if layout.is_contiguous() {
                (0..layout.shape.len()).collect()
            } else {
                layout.order()
            };
            layout.shape[axis] = size;
            *layout = Layout::dense(&layout.shape, order.into_iter());
        }
        if !graph.check()? {
            graph = without_empty_tensors(graph)?;
        }
        let head = compiler::compile(graph, &self.targets)?;
        let pipeline = Arc::new(match &self.tail {
            Some(tail) => tail.after(head),
            None => head,
        });
        let runner = Runner::Compiled { pipeline, literals: Vec::new() };
        let number = |&formula: &Formula| Ok(values.quantity(formula)?.example());
        let numbers = self.numbers.iter().map(number).collect::<Result<_>>()?;
        Ok(Instance { compiled: self.prototype.like(interface, runner), numbers })
    }

    /// The program for `args`, or the reason that there is none.
    fn instance_for(&self, args: &[Tensor]) -> Result<std::result::Result<Arc<Instance>, String>> {
        let mut sizes = Dims::new();
        for &FreeAxis { argument, axis } in &self.axes {
            let value = args.get(argument).map(Tensor::get).transpose()?;
            match value.and_then(|value| value.shape().get(axis).copied()) {
                Some(size @ 1..) => sizes.push(size),
                _ => return Ok(Err(format!("tensor argument {argument} is empty"))),
            }
        }
        match self.instance(sizes) {
            // The function's own Python tells best what is wrong with such sizes.
            Err(error) if matches!(error.kind(), ErrorKind::Shape | ErrorKind::DType) => {
                Ok(Err(error.reason().into()))
            }
            instance => instance.map(Ok),
        }
    }

    /// Calls `f` on the program for `args`. It also gives the numbers that the function returns.
    pub(super) fn with_program(
        &self,
        args: &[Tensor],
        f: impl FnOnce(&Compiled) -> Result<Outcome>,
    ) -> Result<(Outcome, Vec<Number>)> {
        Ok(match self.instance_for(args)? {
            Ok(instance) => (f(&instance.compiled)?, instance.numbers.clone()),
            Err(reason) => (Outcome::Miss(reason), Vec::new()),
        })
    }

    pub(super) fn explain(&self, args: &[Tensor]) -> Result<String> {
        let conditions =
            self.formulas.conditions.iter().map(|&it| self.formulas.condition_text(it));
        let conditions: String = conditions.map(|text| format!("; {text}")).collect();
        let plan =
            self.instance_for(args)?.map_or_else(|reason| reason, |it| it.compiled.explain());
        Ok(format!("free sizes: {}{conditions}\n{plan}", self.formulas.symbols.join(", ")))
    }

    pub(super) fn stamp(&self) -> Option<u64> {
        self.prototype.stamp()
    }

    pub(super) fn bytes(&self) -> usize {
        self.programs.bytes() + self.tail.as_ref().map_or(0, Tail::bytes)
    }
}

/// Traces it again, which ends each empty tensor where it is made.
fn without_empty_tensors(graph: Graph) -> Result<Graph> {
    let mut types: Vec<_> = graph
        .inputs
        .iter()
        .map(|_| Value::zeros(&[Size::ZERO], DType::Bool, Device::CPU))
        .collect();
    for node in &graph.nodes {
        if let NodeOp::Input(at) = node.op {
            types[at] = node.zeros();
        }
    }
    let traced = jit::trace_types(&types, false, |inputs| graph.apply(inputs))?;
    Ok(Graph { inputs: graph.inputs, ..traced })
}
