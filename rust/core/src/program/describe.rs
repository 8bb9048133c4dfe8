//! From a traced graph to the file's form of it.

use burnish_ir::{Formula, Freezer, KernelOp, Prim, Quantity, Result, Size, Symbols, bail};
use serde_json::{Value as Json, json};

use super::schema::{self, Fill, Op};
use crate::Value;
use crate::calls::{Call, CallKind};
use crate::composite::Attribute;
use crate::graph::{Graph, NodeOp};

/// What an input or a constant of a graph stands for.
pub(super) trait Sources {
    fn input(&mut self, index: usize) -> Result<Op>;
    fn constant(&mut self, value: &Value) -> Result<Op>;
}

struct OfBody;

impl Sources for OfBody {
    fn input(&mut self, index: usize) -> Result<Op> {
        Ok(Op::Input(index))
    }

    fn constant(&mut self, _: &Value) -> Result<Op> {
        unreachable!("a body takes its constants as inputs")
    }
}

pub(super) struct Describer<'a> {
    pub symbols: &'a mut Symbols,
    pub freezer: Freezer,
}

impl Describer<'_> {
    pub fn formula(&mut self, quantity: impl Into<Quantity>) -> Formula {
        self.freezer.formula(self.symbols, quantity.into())
    }

    pub fn formulas(&mut self, sizes: &[Size]) -> Vec<Formula> {
        sizes.iter().map(|&size| self.formula(size)).collect()
    }

    /// The bodies of `graph` have been flattened.
    pub fn graph(&mut self, graph: &Graph, sources: &mut dyn Sources) -> Result<schema::Graph> {
        let (mut nodes, mut places) = (Vec::new(), Vec::<usize>::new());
        for node in &graph.nodes {
            let op = match &node.op {
                // A file names no device.
                NodeOp::Prim(Prim::Transfer) => {
                    places.push(places[node.inputs[0]]);
                    continue;
                }
                NodeOp::Input(index) => sources.input(*index)?,
                NodeOp::Constant(at) if graph.constants[*at].numel() == 1 => {
                    Op::Fill(graph.constants[*at].scalar()?.into())
                }
                NodeOp::Constant(at) => sources.constant(&graph.constants[*at])?,
                &NodeOp::Number(number) => Op::Fill(match self.formula(number) {
                    named @ Formula::Named { .. } => Fill::Free(named),
                    _ => burnish_ir::Scalar::new(number.example(), node.dtype).into(),
                }),
                NodeOp::Prim(prim) => self.primitive(prim)?,
                NodeOp::Call(call) => self.call(call)?,
                NodeOp::Result(index) => Op::Result(*index),
                NodeOp::Stop => unreachable!("only a body that has not been flattened has one"),
            };
            let inputs = node.inputs.iter().map(|&input| places[input]).collect();
            places.push(nodes.len());
            nodes.push(schema::Node {
                op,
                inputs,
                dtype: node.dtype,
                shape: self.formulas(&node.shape),
            });
        }
        Ok(schema::Graph { nodes, outputs: graph.outputs.iter().map(|&at| places[at]).collect() })
    }

    fn primitive(&mut self, prim: &Prim<Size>) -> Result<Op> {
        match prim {
            &Prim::Fill(scalar) => Ok(Op::Fill(scalar.into())),
            Prim::Kernel(KernelOp::External(kernel)) => {
                bail!(Trace, "a file cannot hold the kernel {kernel:?}, which is machine code")
            }
            Prim::Kernel(KernelOp::Attention(how)) if how.page_size.is_some() => {
                bail!(Trace, "a file cannot hold attention to a paged cache")
            }
            Prim::Kernel(KernelOp::Attention(how)) if !how.scale.get().is_finite() => {
                bail!(
                    Argument,
                    "the scale of attention is {}, and has to be finite",
                    how.scale.get()
                )
            }
            _ => prim.map(|&size| Ok(self.formula(size))).map(Op::Prim),
        }
    }

    fn call(&mut self, call: &Call) -> Result<Op> {
        let bodies = call.graphs().map(|body| self.graph(body, &mut OfBody));
        let mut bodies = bodies.collect::<Result<Vec<_>>>()?.into_iter();
        let mut body = || bodies.next().expect("it has this body");
        Ok(match (call.kind(), call.label()) {
            (CallKind::Body, Some(label)) => {
                let attribute = |(key, value): &(&str, _)| ((*key).into(), self.attribute(value));
                let attributes = label.attributes.iter().map(attribute).collect();
                Op::Composite { name: label.name.into(), attributes, body: body() }
            }
            (CallKind::Body, None) => Op::Call { body: body() },
            (CallKind::Scan { carries, sequences, length, reverse }, _) => {
                Op::Scan { body: body(), carries, sequences, length: self.formula(length), reverse }
            }
            (CallKind::While, _) => Op::While { body: body() },
            (CallKind::Cond, _) => Op::Cond { if_true: body(), if_false: body() },
            (CallKind::Fourier { inverse, real }, _) => Op::Fourier { inverse, real },
            (CallKind::Linalg { kind, complex }, _) => Op::Linalg { routine: kind, complex },
            (CallKind::Host, _) => {
                bail!(
                    Trace,
                    "{call} runs Python, which a file cannot hold; call it around the program"
                )
            }
        })
    }

    fn attribute(&mut self, attribute: &Attribute) -> Json {
        match attribute {
            Attribute::None => Json::Null,
            Attribute::Bool(it) => json!(it),
            Attribute::Int(it) => json!(it),
            Attribute::Float(it) => json!(Fill::of(burnish_ir::Number::Float(it.get()))),
            Attribute::Text(it) => json!(it),
            Attribute::DType(it) => json!(it),
            Attribute::Axes(it) => json!(it),
            Attribute::Size(it) => json!(self.formula(*it)),
            Attribute::Sizes(it) => json!(self.formulas(it)),
            Attribute::Window(it) => json!(**it),
            Attribute::Words(it) => json!(it),
        }
    }
}
