//! Grouping nodes into kernels, and ordering the kernels.
//!
//! Going from the outputs back, each node takes the latest *stage* that its readers allow: that of
//! a reader that it can fuse with, and one before any other. It then joins its readers of that
//! stage. Every edge between groups leads to a later stage, so the groups never form a cycle.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use burnish_ir::{Axes, Backend, BinaryOp, Dims, Prim, UnaryOp, View};
use smallvec::SmallVec;

use super::half_precision::is_half;
use super::{Graph, Node, NodeOp};

/// The most nodes in a kernel, which keeps its registers in the cache.
const MAX_GROUP: usize = 128;
/// A reduction joins a group only if it leaves this much room for what feeds it.
const ROOM_FOR_OPERANDS: usize = 16;

/// The most large results of matmuls and the like that a kernel may read. They are all alive at
/// once, and a sum over a long loop would otherwise keep every term.
const MAX_HELD: usize = 3;
pub(super) const LARGE: usize = 1 << 14;

/// What a kernel loops over.
#[derive(Clone, PartialEq)]
pub(super) struct Space {
    pub shape: Dims,
    pub axes: Axes,
}

/// One launch: fused nodes, or one node that has a kernel of its own.
pub(super) struct Unit {
    pub nodes: Vec<usize>,
    pub space: Space,
}

pub(super) fn is_fusible(node: &Node) -> bool {
    use Prim::*;
    matches!(node.prim(), Some(Unary(_) | Binary(_) | Select | Cast | Reduce(..) | Gather { .. }))
}

fn is_view(node: &Node) -> bool {
    matches!(node.prim(), Some(Prim::View(_)))
}

/// Whether a node takes a launch. Fills and iotas are made again in each kernel that reads them.
fn launches(node: &Node) -> bool {
    match &node.op {
        NodeOp::Input(_) | NodeOp::Constant(_) | NodeOp::Result(_) => false,
        NodeOp::Prim(prim) => !matches!(prim, Prim::Fill(_) | Prim::Iota | Prim::View(_)),
        NodeOp::Number(_) | NodeOp::Call(_) | NodeOp::Stop => unreachable!("a stage has none"),
    }
}

/// Whether each node is a bias, a ReLU or a rounding that is all that reads a kernel's result.
/// Those fuse only with each other, so that they become its epilogue and not part of a later kernel.
fn leading_epilogues(graph: &Graph, uses: &[usize], takes_halves: bool) -> Vec<bool> {
    let behind = |index: usize, view: View| match &graph.nodes[index] {
        node if node.prim() == Some(&Prim::View(view)) => node.inputs[0],
        _ => index,
    };
    // For each such node, and each result, the node of the kernel.
    let mut makers: Vec<Option<&Node>> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let follows = |position: usize| {
            let (input, source) =
                (node.inputs[position], behind(node.inputs[position], View::Reshape));
            let maker = makers[source].filter(|_| uses[input] == 1 && uses[source] == 1)?;
            let op = maker.kernel()?;
            let axis = op.bias_axis(node.shape.len());
            let fits = match node.prim()? {
                Prim::Cast => {
                    let rounds = op.is_product() || op.writes_any_rows();
                    takes_halves && op.takes_halves() && rounds && is_half(node)
                }
                Prim::Unary(UnaryOp::Relu) => axis.is_some(),
                Prim::Binary(BinaryOp::Add) if !is_fusible(&graph.nodes[source]) => {
                    let mut bias = &graph.nodes[node.inputs[1 - position]];
                    if bias.prim() == Some(&Prim::Cast) {
                        bias = &graph.nodes[bias.inputs[0]];
                    }
                    if bias.prim() == Some(&Prim::View(View::Broadcast)) {
                        bias = &graph.nodes[bias.inputs[0]];
                    }
                    bias.shape.get(axis?) == Some(&bias.numel())
                }
                _ => false,
            };
            fits.then_some(maker)
        };
        makers.push(match node.op {
            NodeOp::Prim(Prim::Kernel(_)) => Some(node),
            NodeOp::Result(_) => makers[node.inputs[0]],
            _ if is_fusible(node) => (0..node.inputs.len()).find_map(follows),
            _ => None,
        });
    }
    graph
        .nodes
        .iter()
        .zip(makers)
        .map(|(node, maker)| maker.is_some() && is_fusible(node))
        .collect()
}

impl Space {
    fn of(graph: &Graph, node: &Node) -> Space {
        match node.prim() {
            Some(&Prim::Reduce(_, axes)) => {
                Space { shape: graph.nodes[node.inputs[0]].shape.clone(), axes }
            }
            _ => Space { shape: node.shape.clone(), axes: Axes::default() },
        }
    }

    /// The space that can hold the nodes of both.
    fn join(&self, other: &Space) -> Option<Space> {
        let holds = |a: &Space, b: &Space| {
            a == b
                || (b.axes.is_empty() && (b.shape == a.shape || b.shape == a.axes.shrink(&a.shape)))
        };
        [(self, other), (other, self)]
            .into_iter()
            .find(|(a, b)| holds(a, b))
            .map(|(a, _)| a.clone())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Edge {
    Direct,
    /// A reduction's result, or something computed from it, broadcast back.
    Spread,
    /// Through memory.
    Stored,
}

struct Group {
    /// The group that this one was merged into, or itself.
    parent: usize,
    space: Space,
    stage: isize,
    size: usize,
    held: usize,
    /// At most how many inputs and outputs its kernel has.
    operands: usize,
}

fn find(groups: &mut [Group], mut group: usize) -> usize {
    while groups[group].parent != group {
        groups[group].parent = groups[groups[group].parent].parent;
        group = groups[group].parent;
    }
    group
}

/// For each node that is a reduction or is computed from one elementwise, the reduction's space.
fn reduction_spaces(graph: &Graph) -> Vec<Option<Space>> {
    let mut spaces: Vec<Option<Space>> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        spaces.push(match node.prim() {
            Some(Prim::Reduce(..)) => Some(Space::of(graph, node)),
            Some(Prim::Gather { .. }) => None,
            _ if is_fusible(node) => node.inputs.iter().find_map(|&input| spaces[input].clone()),
            _ => None,
        });
    }
    spaces
}

/// The node that each one is a view of, or itself.
pub(super) fn roots(graph: &Graph) -> Vec<usize> {
    let mut roots: Vec<usize> = Vec::with_capacity(graph.nodes.len());
    for (index, node) in graph.nodes.iter().enumerate() {
        roots.push(if is_view(node) { roots[node.inputs[0]] } else { index });
    }
    roots
}

/// The group of each node that launches, and the groups.
fn group(
    graph: &Graph,
    uses: &[usize],
    is_epilogue: &[bool],
    max_operands: usize,
) -> (Vec<usize>, Vec<Group>) {
    let (reduced, roots) = (reduction_spaces(graph), roots(graph));
    // How often each node is read, directly or through views.
    let mut reads = uses.to_vec();
    for (index, _) in graph.nodes.iter().enumerate().filter(|(_, node)| is_view(node)) {
        reads[roots[index]] += uses[index] - 1;
    }
    let is_held = |&&input: &&usize| {
        let root = &graph.nodes[roots[input]];
        let is_stored = launches(root) && !is_fusible(root) || matches!(root.op, NodeOp::Result(_));
        (is_stored || is_epilogue[roots[input]])
            && root.numel() >= LARGE
            && reads[roots[input]] == 1
    };
    let mut readers: Vec<SmallVec<[(usize, Edge); 2]>> = vec![SmallVec::new(); graph.nodes.len()];
    let (mut group_of, mut groups) = (vec![usize::MAX; graph.nodes.len()], Vec::<Group>::new());
    for (index, node) in graph.nodes.iter().enumerate().rev() {
        let mut edges = std::mem::take(&mut readers[index]);
        if is_view(node) || matches!(node.op, NodeOp::Result(_)) {
            let spreads = node.prim() == Some(&Prim::View(View::Broadcast))
                && reduced[node.inputs[0]].as_ref().is_some_and(|space| space.shape == node.shape);
            let through =
                |edge| if spreads && edge == Edge::Direct { Edge::Spread } else { Edge::Stored };
            readers[node.inputs[0]]
                .extend(edges.iter().map(|&(reader, edge)| (reader, through(edge))));
        }
        if !launches(node) {
            continue;
        }
        for (group, edge) in &mut edges {
            *group = find(&mut groups, *group);
            if !is_fusible(node) {
                *edge = Edge::Stored;
            }
        }
        let latest = |&(group, edge): &(usize, Edge)| {
            groups[group].stage - isize::from(edge == Edge::Stored)
        };
        let stage = edges.iter().map(latest).min().unwrap_or(0);
        edges.retain(|&mut (group, _)| groups[group].stage == stage);
        let is_read = |&&input: &&usize| {
            !matches!(graph.nodes[roots[input]].prim(), Some(Prim::Fill(_) | Prim::Iota))
        };
        let own_operands = 1 + node.inputs.iter().filter(is_read).count();
        // Readers in the same kernel load it no more, and if they are all, it is not stored either.
        let saved = edges.len() + usize::from(edges.len() == reads[index]);

        let own = Space::of(graph, node);
        let spread =
            reduced[index].as_ref().filter(|_| edges.iter().any(|&(_, edge)| edge == Edge::Spread));
        let mut joined: SmallVec<[usize; 2]> = edges.iter().map(|&(group, _)| group).collect();
        joined.sort_unstable();
        joined.dedup();
        let size = 1 + joined.iter().map(|&group| groups[group].size).sum::<usize>();
        let own_held = node.inputs.iter().filter(is_held).count();
        let held = own_held + joined.iter().map(|&group| groups[group].held).sum::<usize>();
        let operands = joined.iter().map(|&group| groups[group].operands).sum::<usize>();
        let operands = own_operands + operands - saved;
        let limit = MAX_GROUP - if own.axes.is_empty() { 0 } else { ROOM_FOR_OPERANDS };
        let start = spread.unwrap_or(&own).clone();
        let space = joined.iter().try_fold(start, |space, &group| space.join(&groups[group].space));

        let fits =
            size <= limit && operands <= max_operands && (held <= MAX_HELD || joined.is_empty());

        let parent = groups.len();
        match space.filter(|_| fits) {
            Some(space) => {
                joined.iter().for_each(|&group| groups[group].parent = parent);
                groups.push(Group { parent, space, stage, size, held, operands });
            }
            None => {
                let (stage, held, operands) = (stage - 1, own_held, own_operands);
                groups.push(Group { parent, space: own, stage, size: 1, held, operands })
            }
        }
        group_of[index] = parent;
        for (position, &input) in node.inputs.iter().enumerate() {
            let indexed = position == 0 && matches!(node.prim(), Some(Prim::Gather { .. }));
            let fuses = is_fusible(node) && !indexed && (is_epilogue[index] || !is_epilogue[input]);
            readers[input].push((parent, if fuses { Edge::Direct } else { Edge::Stored }));
        }
    }
    for group in group_of.iter_mut().filter(|group| **group != usize::MAX) {
        *group = find(&mut groups, *group);
    }
    (group_of, groups)
}

/// Moves a reduction into the kernel that makes its operand, if its own kernel would pass over the
/// elements for nothing else. A bias's gradient is the usual case.
fn pull_up_reductions(
    graph: &Graph,
    group_of: &mut [usize],
    groups: &mut [Group],
    is_epilogue: &[bool],
    max_operands: usize,
) {
    let mut has_elements = vec![false; groups.len()];
    for (node, &group) in graph.nodes.iter().zip(&*group_of).filter(|(node, _)| launches(node)) {
        has_elements[group] |= node.shape == groups[group].space.shape;
    }
    for (index, node) in graph.nodes.iter().enumerate() {
        let Some(Prim::Reduce(..)) = node.prim() else { continue };
        let operand = &graph.nodes[node.inputs[0]];
        if !is_fusible(operand) || is_epilogue[node.inputs[0]] || has_elements[group_of[index]] {
            continue;
        }
        let target = &mut groups[group_of[node.inputs[0]]];
        if let Some(space) = target.space.join(&Space::of(graph, node))
            && space.shape == operand.shape
            && target.space.shape == operand.shape
            && target.size < MAX_GROUP
            && target.operands < max_operands
        {
            (target.space, target.size) = (space, target.size + 1);
            target.operands += 1;
            group_of[index] = target.parent;
        }
    }
}

/// The launches, in an order as near to the program's own as their dependencies allow.
pub(super) fn schedule(graph: &Graph, backend: &dyn Backend) -> Vec<Unit> {
    let (uses, max_operands) = (graph.use_counts(), backend.max_operands());
    let is_epilogue = leading_epilogues(graph, &uses, backend.takes_halves());
    let (mut group_of, mut groups) = group(graph, &uses, &is_epilogue, max_operands);
    pull_up_reductions(graph, &mut group_of, &mut groups, &is_epilogue, max_operands);

    let mut members = vec![Vec::new(); groups.len()];
    let mut followers = vec![Vec::new(); groups.len()];
    let mut waits_for = vec![0; groups.len()];
    for (index, node) in graph.nodes.iter().enumerate() {
        if is_view(node) || matches!(node.op, NodeOp::Result(_)) {
            // A view is ready when what it looks at is.
            group_of[index] = group_of[node.inputs[0]];
        } else if launches(node) {
            let group = group_of[index];
            members[group].push(index);
            for source in node.inputs.iter().map(|&input| group_of[input]) {
                if source != usize::MAX && source != group {
                    followers[source].push(group);
                    waits_for[group] += 1;
                }
            }
        }
    }

    let entry = |members: &[Vec<usize>], group: usize| {
        members[group].last().map(|&last| Reverse((last, group)))
    };
    let first = (0..groups.len()).filter(|&group| waits_for[group] == 0);
    let mut ready: BinaryHeap<_> = first.filter_map(|group| entry(&members, group)).collect();
    let mut units = Vec::new();
    while let Some(Reverse((_, group))) = ready.pop() {
        let nodes = std::mem::take(&mut members[group]);
        let mut space = groups[group].space.clone();
        // Its reductions may all have moved away, which leaves a plain map over their results.
        if nodes.iter().all(|&node| Space::of(graph, &graph.nodes[node]).shape != space.shape) {
            space = Space::of(graph, &graph.nodes[nodes[0]]);
        }
        units.push(Unit { nodes, space });
        for &follower in &followers[group] {
            waits_for[follower] -= 1;
            if waits_for[follower] == 0 {
                ready.extend(entry(&members, follower));
            }
        }
    }
    units
}
