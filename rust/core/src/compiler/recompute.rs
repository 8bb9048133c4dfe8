//! Working a value out again where that saves storing it.
//!
//! The derivative of an activation usually shares steps with the activation, and reads the same input.
//! A kernel that has all the operands of such a value gets its own copy of the steps.

use burnish_ir::{Prim, Result};
use rustc_hash::{FxHashMap, FxHashSet};

use super::fuse::{self, Unit};
use super::{Graph, Node};

/// The most steps that are repeated for one value.
const MAX_STEPS: usize = 12;

/// The graph with such copies, if it needs any. Only these `units` are considered.
pub(super) fn repeat(graph: &Graph, units: &[Unit]) -> Result<Option<Graph>> {
    let mut unit_of = vec![None; graph.nodes.len()];
    // Each unit and what it reads from memory, and the other units that read each node.
    let (mut reads, mut readers) = (FxHashSet::default(), vec![Vec::new(); graph.nodes.len()]);
    for (at, unit) in units.iter().enumerate() {
        unit.nodes.iter().for_each(|&node| unit_of[node] = Some(at));
        for &input in unit.nodes.iter().flat_map(|&node| &graph.nodes[node].inputs) {
            if unit_of[input] != Some(at) && reads.insert((at, input)) {
                readers[input].push(at);
            }
        }
    }
    let mut is_stored_anyway = vec![false; graph.nodes.len()];
    let others = graph.nodes.iter().filter(|node| !is_repeatable(node) && !is_reduction(node));
    for &node in others.flat_map(|node| &node.inputs).chain(&graph.outputs) {
        is_stored_anyway[node] = true;
    }

    // For each node, the units that get a copy of it.
    let mut copies = FxHashMap::<usize, Vec<usize>>::default();
    for (index, node) in graph.nodes.iter().enumerate() {
        if is_stored_anyway[index] || !is_repeatable(node) || node.numel() < fuse::LARGE {
            continue;
        }
        let steps =
            |&unit: &usize| Some((unit, steps(graph, index, |x| reads.contains(&(unit, x)))?));
        for (unit, steps) in
            readers[index].iter().map(steps).collect::<Option<Vec<_>>>().unwrap_or_default()
        {
            steps.into_iter().for_each(|step| copies.entry(step).or_default().push(unit));
        }
    }
    if copies.is_empty() {
        return Ok(None);
    }

    // By unit, and by the new number of the original.
    let mut made = FxHashMap::<(usize, usize), usize>::default();
    let rewrite = |graph: &mut Graph, index: usize, node: Node| {
        let within = |made: &FxHashMap<_, usize>, unit: Option<usize>| {
            let own = |&input: &usize| unit.and_then(|unit| made.get(&(unit, input)).copied());
            let inputs = node.inputs.iter().map(|input| own(input).unwrap_or(*input));
            Node { inputs: inputs.collect(), ..node.clone() }
        };
        let original = graph.push(within(&made, unit_of[index]));
        for &unit in copies.get(&index).into_iter().flatten() {
            let copy = graph.push(within(&made, Some(unit)));
            made.insert((unit, original), copy);
        }
        Ok(original)
    };
    Ok(Some(graph.clone().rebuild(rewrite)?.pruned()))
}

fn is_repeatable(node: &Node) -> bool {
    matches!(node.prim(), Some(Prim::Unary(_) | Prim::Binary(_) | Prim::Select | Prim::Cast))
}

fn is_reduction(node: &Node) -> bool {
    matches!(node.prim(), Some(Prim::Reduce(..)))
}

/// The nodes that make `value` from constants and from those that are `at_hand`, if a few do.
fn steps(graph: &Graph, value: usize, at_hand: impl Fn(usize) -> bool) -> Option<Vec<usize>> {
    let (mut steps, mut done) = (vec![value], 0);
    while let Some(&step) = steps.get(done) {
        if done == MAX_STEPS || !is_repeatable(&graph.nodes[step]) {
            return None;
        }
        for &input in &graph.nodes[step].inputs {
            let is_constant = matches!(graph.nodes[input].prim(), Some(Prim::Fill(_)));
            if !is_constant && !at_hand(input) && !steps.contains(&input) {
                steps.push(input);
            }
        }
        done += 1;
    }
    Some(steps)
}
