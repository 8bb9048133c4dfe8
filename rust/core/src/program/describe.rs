//! From a traced graph to the file's form of it, with every size still fixed.

use burnish_ir::{IndexRule, Precision, Prim, Result, View, bail};

use super::schema::{self, Check, Fill, Op, Size, sizes};
use crate::calls::{Call, CallKind};
use crate::compiler::remove_dead;
use crate::graph::{Graph, NodeOp};
use crate::{MAX_RANK, Value};

/// What an input or a constant of a graph stands for.
pub(super) trait Sources {
    fn input(&mut self, index: usize) -> Result<Op>;
    fn constant(&mut self, value: &Value) -> Result<Op>;
}

struct OfBody;

impl Sources for OfBody {
    fn input(&mut self, index: usize) -> Result<Op> {
        Ok(Op::Input { index })
    }

    fn constant(&mut self, _: &Value) -> Result<Op> {
        unreachable!("a body takes its constants as inputs")
    }
}

pub(super) fn graph(graph: Graph, sources: &mut dyn Sources) -> Result<schema::Graph> {
    let graph = remove_dead(graph)?;
    let (mut nodes, mut places) = (Vec::new(), Vec::<usize>::new());
    for node in &graph.nodes {
        let op = match &node.op {
            // A file names no device.
            NodeOp::Prim(Prim::Transfer) => {
                places.push(places[node.inputs[0]]);
                continue;
            }
            NodeOp::Input(index) => sources.input(*index)?,
            NodeOp::Constant(at) if node.numel() == 1 => {
                Op::Fill { value: Fill::of(graph.constants[*at].scalar()?) }
            }
            NodeOp::Constant(at) => sources.constant(&graph.constants[*at])?,
            NodeOp::Prim(prim) => primitive(prim)?,
            NodeOp::Call(call) => routine(call)?,
            NodeOp::Result(index) => Op::Result { index: *index },
            NodeOp::Stop | NodeOp::Product(..) => unreachable!("a trace of `jit` has none"),
        };
        let inputs = node.inputs.iter().map(|&input| places[input]).collect();
        places.push(nodes.len());
        nodes.push(schema::Node { op, inputs, dtype: node.dtype, shape: sizes(&node.shape) });
    }
    Ok(schema::Graph { nodes, outputs: graph.outputs.iter().map(|&at| places[at]).collect() })
}

fn primitive(prim: &Prim) -> Result<Op> {
    let check = |rule: IndexRule| Check {
        wraps: rule.wraps,
        name: rule.op.into(),
        refusal: rule.refusal.map(Into::into),
    };
    let window = |window: &burnish_ir::Window| schema::Window {
        size: window.size.to_vec(),
        stride: window.stride.to_vec(),
        dilation: window.dilation.to_vec(),
        padding: window.padding.to_vec(),
    };
    let is_tf32 = |precision| precision == Precision::Tf32;
    Ok(match *prim {
        Prim::Fill(scalar) => Op::Fill { value: Fill::of(scalar) },
        Prim::Iota => Op::Iota,
        Prim::Unary(function) => Op::Unary { function },
        Prim::Binary(function) => Op::Binary { function },
        Prim::Select => Op::Select,
        Prim::Cast => Op::Cast,
        Prim::Reduce(function, axes) => {
            Op::Reduce { function, axes: (0..MAX_RANK).filter(|&at| axes.contains(at)).collect() }
        }
        Prim::Cumulative(function, axis) => Op::Cumulative { function, axis },
        Prim::ArgSort => Op::Argsort,
        Prim::View(View::Reshape) => Op::Reshape,
        Prim::View(View::Broadcast) => Op::Broadcast,
        Prim::View(View::Bitcast) => Op::Bitcast,
        Prim::View(View::Permute(ref axes)) => Op::Permute { axes: axes.to_vec() },
        Prim::View(View::Slice(ref region)) => {
            Op::Slice { starts: sizes(&region.starts), steps: region.steps.to_vec() }
        }
        Prim::Update(ref region) => {
            Op::Update { starts: sizes(&region.starts), steps: region.steps.to_vec() }
        }
        Prim::Concat { axis } => Op::Concat { axis },
        Prim::Gather { axis, rule } => Op::Gather { axis, check: check(rule) },
        Prim::Scatter(how) => {
            Op::Scatter { axis: how.axis, check: check(how.rule), adds: how.adds }
        }
        Prim::Matmul(precision) => Op::Matmul { tf32: is_tf32(precision) },
        Prim::Dequantize(scheme) => Op::Dequantize { scheme },
        Prim::QuantizedMatmul(scheme) => Op::QuantizedMatmul { scheme },
        Prim::Conv(kind, ref conv) => Op::Conv {
            kind,
            window: window(&conv.window),
            groups: Size::Fixed(conv.groups),
            tf32: is_tf32(conv.precision),
        },
        Prim::Pool(kind, ref pooled) => Op::Pool { kind, window: window(pooled) },
        Prim::Attention(_, how) if !how.scale().is_finite() => {
            bail!(Argument, "the scale of attention is {}, and has to be finite", how.scale())
        }
        Prim::Attention(part, how) => {
            Op::Attention { part, scale: how.scale(), tf32: is_tf32(how.precision) }
        }
        Prim::Transfer => unreachable!("transfers are left out"),
    })
}

fn routine(call: &Call) -> Result<Op> {
    let body = |at: usize| graph(call.body(at)?, &mut OfBody);
    Ok(match call.kind() {
        CallKind::Scan { carries, sequences, length, reverse } => {
            Op::Scan { body: body(0)?, carries, sequences, length: Size::Fixed(length), reverse }
        }
        CallKind::While => Op::While { body: body(0)? },
        CallKind::Cond => Op::Cond { if_true: body(0)?, if_false: body(1)? },
        CallKind::Body => Op::Call { body: body(0)? },
        CallKind::Fourier { inverse } => Op::Fourier { inverse },
        CallKind::Linalg { kind, complex } => Op::Linalg { routine: kind, complex },
        CallKind::Host => {
            bail!(Trace, "{call} runs Python, which a file cannot hold; call it around the program")
        }
    })
}
