//! Common subexpressions, constant folding, exact identities and dead code.

use std::ops::Range;

use burnish_ir::{
    ArgSort, BinaryOp, DType, Device, KernelOp, Number, Prim, Result, Scalar, Size, View,
};
use rustc_hash::FxHashMap;

use super::{Graph, Node, NodeOp};
use crate::{Value, eager};

/// Folding may always make a constant this large. Beyond it, none larger than its operands.
const SMALL_CONSTANT: usize = 4096;
const MAX_WRITES_SKIPPED: usize = 64;
/// A read from before some writes may cost one copy of the whole, which this many pay for.
const LONG_SWEEP: usize = 8;

/// Successive writes to `base`, which all lie in `range` of `axis`.
struct Sweep {
    base: usize,
    axis: usize,
    range: Range<usize>,
    writes: usize,
}

/// With `folding`, it runs whatever has only constant operands.
pub(super) fn simplify(graph: Graph, folding: bool) -> Result<Graph> {
    #[allow(clippy::mutable_key_type, reason = "a call is hashed by its address")]
    let mut seen = FxHashMap::with_capacity_and_hasher(graph.nodes.len(), Default::default());
    let mut sweeps = FxHashMap::<usize, Sweep>::default();
    graph.rebuild(|graph, _, mut node| {
        merge_views(graph, &mut node);
        read_before_sweep(graph, &sweeps, &mut node);
        select_in_place_of_sorting(graph, &mut node);
        if let Some(same) = identity(graph, &node).or_else(|| forwarded(graph, &node)) {
            return Ok(same);
        }
        if let Some(scalar) = evident(graph, &node) {
            node = node.remade(NodeOp::Prim(Prim::Fill(scalar)), &[]);
        } else if folding && let Some(folded) = fold(graph, &node)? {
            node = folded;
        }
        let sweep = sweep_of(graph, &sweeps, &node);
        let index = *seen.entry(node).or_insert_with_key(|node| graph.push(node.clone()));
        sweeps.extend(sweep.map(|sweep| (index, sweep)));
        Ok(index)
    })
}

/// The sweep that `node` ends, if it writes a run of positions on one axis.
fn sweep_of(graph: &Graph, sweeps: &FxHashMap<usize, Sweep>, node: &Node) -> Option<Sweep> {
    let Prim::Update(region) = node.prim()? else { return None };
    let sizes = &graph.nodes[node.inputs[1]].shape;
    let axis = region.only_cut(sizes, &node.shape)?;
    let (start, end) = (region.starts[axis], region.starts[axis] + sizes[axis]);
    Some(match sweeps.get(&node.inputs[0]).filter(|it| it.axis == axis) {
        Some(it) => {
            let range = start.min(it.range.start)..end.max(it.range.end);
            Sweep { range, writes: it.writes + 1, ..*it }
        }
        None => Sweep { base: node.inputs[0], axis, range: start..end, writes: 1 },
    })
}

/// Has a slice that a sweep has not reached read its base. Otherwise a gradient that needs each row
/// as it was would keep each version of the whole.
fn read_before_sweep(graph: &Graph, sweeps: &FxHashMap<usize, Sweep>, node: &mut Node) {
    if let Some(Prim::View(View::Slice(read))) = node.prim()
        && let Some(&Sweep { base, axis, ref range, writes }) = sweeps.get(&node.inputs[0])
        && writes >= LONG_SWEEP
        && read.only_cut(&node.shape, &graph.nodes[base].shape) == Some(axis)
        && (read.starts[axis] >= range.end || read.starts[axis] + node.shape[axis] <= range.start)
    {
        node.inputs[0] = base;
    }
}

/// Gives a slice of the first few of an order a sort of its own, which need find only those.
fn select_in_place_of_sorting(graph: &mut Graph, node: &mut Node) {
    if let Some(Prim::View(View::Slice(read))) = node.prim()
        && let sort = &graph.nodes[node.inputs[0]]
        && sort.kernel() == Some(&KernelOp::Argsort(ArgSort { first: None }))
        && let last = node.shape.len() - 1
        && let end = read.starts[last] + node.shape[last]
        && (read.steps[last] == 1
            && end <= sort.shape[last] / 2 + 1
            && end < sort.shape[last]
            && sort.device == Device::CPU)
    {
        let op = NodeOp::Prim(KernelOp::Argsort(ArgSort { first: Some(end) }).into());
        node.inputs[0] = graph.push(sort.remade(op, &sort.inputs));
    }
}

/// Makes one view of two in a row of the same kind.
fn merge_views(graph: &Graph, node: &mut Node) {
    let NodeOp::Prim(Prim::View(outer)) = &mut node.op else { return };
    let input = &graph.nodes[node.inputs[0]];
    match (outer, input.prim()) {
        (View::Reshape, Some(Prim::View(View::Reshape)))
        | (View::Broadcast, Some(Prim::View(View::Broadcast))) => {}
        (View::Permute(outer), Some(Prim::View(View::Permute(inner)))) => {
            outer.iter_mut().for_each(|axis| *axis = inner[*axis]);
        }
        _ => return,
    }
    node.inputs[0] = input.inputs[0];
}

/// The values that a recent write has put into the very slice that `node` reads. Otherwise a loop
/// that reads the rows that it has written would keep each version of the whole.
fn forwarded(graph: &Graph, node: &Node) -> Option<usize> {
    let Prim::View(View::Slice(read)) = node.prim()? else { return None };
    let mut update = &graph.nodes[node.inputs[0]];
    for _ in 0..MAX_WRITES_SKIPPED {
        let Prim::Update(written) = update.prim()? else { return None };
        let sizes = &graph.nodes[update.inputs[1]].shape;
        if (written, sizes) == (read, &node.shape) {
            return Some(update.inputs[1]);
        }
        let is_apart = |axis: usize| {
            let (a, b) = (read.starts[axis], written.starts[axis]);
            (read.steps[axis], written.steps[axis]) == (1, 1)
                && (a + node.shape[axis] <= b || b + sizes[axis] <= a)
        };
        (0..sizes.len()).find(|&axis| is_apart(axis))?;
        update = &graph.nodes[update.inputs[0]];
    }
    None
}

fn filled_with(node: &Node) -> Option<Scalar> {
    if let Some(&Prim::Fill(scalar)) = node.prim() { Some(scalar) } else { None }
}

/// The number that `node` is everywhere, if nothing has to run to know that: whether a number is a
/// NaN, and a broadcast of that.
fn evident(graph: &Graph, node: &Node) -> Option<Scalar> {
    let operand = filled_with(&graph.nodes[*node.inputs.first()?])?;
    match node.prim()? {
        Prim::Binary(BinaryOp::Ne) if node.inputs[0] == node.inputs[1] => {
            Some(Scalar::new(Number::Int(operand.number().to_f64().is_nan().into()), DType::Bool))
        }
        Prim::View(View::Broadcast | View::Reshape) if node.dtype == DType::Bool => Some(operand),
        _ => None,
    }
}

/// The operand that `node` equals, bit for bit.
fn identity(graph: &Graph, node: &Node) -> Option<usize> {
    let input = |position: usize| &graph.nodes[node.inputs[position]];
    let is_one =
        |position| filled_with(input(position)) == Some(Scalar::new(Number::Int(1), node.dtype));
    let position = match node.prim()? {
        Prim::View(View::Reshape | View::Broadcast) if input(0).shape == node.shape => 0,
        Prim::View(View::Permute(axes)) if axes.is_sorted() => 0,
        Prim::Binary(BinaryOp::Mul | BinaryOp::Div) if is_one(1) => 0,
        Prim::Binary(BinaryOp::Mul) if is_one(0) => 1,
        Prim::Binary(BinaryOp::Or) if filled_with(input(1)) == Some(Scalar::zero(node.dtype)) => 0,
        Prim::Select if node.inputs[1] == node.inputs[2] => 1,
        Prim::Select => 2 - filled_with(input(0))?.bits() as usize,
        _ => return None,
    };
    Some(node.inputs[position])
}

/// The constant that `node` is, if its operands are known and it is worth keeping.
fn fold(graph: &mut Graph, node: &Node) -> Result<Option<Node>> {
    let fill = |scalar| Some(node.remade(NodeOp::Prim(Prim::Fill(scalar)), &[]));
    let prim = match &node.op {
        NodeOp::Constant(index) if node.numel() == 1 => {
            return Ok(fill(graph.constants[*index].scalar()?));
        }
        NodeOp::Prim(prim) if !node.inputs.is_empty() && !prim.has_several_results() => prim,
        _ => return Ok(None),
    };
    let operands = node.inputs.iter().map(|&input| &graph.nodes[input]);
    if let Some(scalars) = operands.clone().map(filled_with).collect::<Option<Vec<_>>>() {
        return Ok(match prim {
            Prim::View(_) | Prim::Transfer => fill(scalars[0].bitcast(node.dtype)),
            Prim::Unary(_) | Prim::Binary(_) | Prim::Cast => {
                // A GPU would compile a kernel for this one number.
                let device = Device::CPU;
                let values: Vec<_> =
                    scalars.iter().map(|&x| Value::splat(x, &[], device)).collect();
                fill(
                    eager::run(prim, &values.iter().collect::<Vec<_>>(), &[], node.dtype, device)?
                        .scalar()?,
                )
            }
            _ => None,
        });
    }

    // It may be a weight, which a product reads as it is.
    if super::int8::widened(graph, node).is_some() {
        return Ok(None);
    }
    let known = |operand: &Node| match operand.op {
        NodeOp::Constant(index) => Some(graph.constants[index].clone()),
        _ => Some(Value::splat(
            filled_with(operand)?,
            Size::constants(&operand.shape),
            operand.device,
        )),
    };
    let Some(values) = operands.map(known).collect::<Option<Vec<_>>>() else { return Ok(None) };
    let stored = values.iter().filter(|value| !value.layout.is_broadcast()).map(Value::numel).max();
    if !matches!(prim, Prim::View(View::Broadcast) | Prim::Transfer)
        && node.numel() > stored.unwrap_or(0).max(SMALL_CONSTANT)
    {
        return Ok(None);
    }
    let value =
        eager::run(prim, &values.iter().collect::<Vec<_>>(), &node.shape, node.dtype, node.device)?;
    Ok(if value.numel() == 1 { fill(value.scalar()?) } else { Some(graph.constant(value)) })
}
