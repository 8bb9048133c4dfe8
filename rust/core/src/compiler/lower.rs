//! Giving every value a layout, and every unit its launches.

use std::collections::BTreeMap;

use burnish_ir::{
    Backend, DType, Dims, Epilogue, KernelCall, KernelOp, Layout, Op, Operand, Prim, Region,
    Scalar, Size, Task, Typed, Use, View, examples,
};
use rustc_hash::FxHashMap;

use super::Target;
use super::fuse::{self, Space, Unit};
use super::kernel::KernelBuilder;
use super::memory::{Output, Schedule, Slot};
use super::{Graph, Node, NodeOp};
use crate::value::Data;

/// Where a node's elements come from.
#[derive(Clone)]
pub(super) struct Place {
    pub source: Source,
    pub operand: Operand,
}

#[derive(Clone, Copy)]
pub(super) enum Source {
    Slot(usize),
    Fill(Scalar),
    /// Each element is its own offset.
    Iota,
}

pub(super) struct Lowering<'a> {
    pub graph: &'a Graph,
    backend: &'a dyn Backend,
    places: Vec<Option<Place>>,
    /// Copies already made, by node and layout.
    copies: FxHashMap<(usize, Layout), Use>,
    plan: Schedule,
}

impl From<Use> for Place {
    fn from(Use { slot, operand }: Use) -> Place {
        Place { source: Source::Slot(slot), operand }
    }
}

pub(super) fn lower(
    graph: &Graph,
    units: &[Unit],
    targets: &[Target],
    backend: &dyn Backend,
) -> Schedule {
    let slots = (0..graph.inputs.len()).map(Slot::Input).collect();
    let plan = Schedule { slots, steps: Vec::new(), outputs: Vec::new(), pieced: Vec::new() };
    let mut lowering = Lowering {
        graph,
        backend,
        places: vec![None; graph.nodes.len()],
        copies: Default::default(),
        plan,
    };

    let required = |target: &Target| match target {
        Target::Any => None,
        Target::Layout(layout) => Some(layout.clone()),
        Target::State(input) | Target::Carry(input) => Some(graph.inputs[*input].1.clone()),
    };
    let mut preferred: FxHashMap<usize, Layout> = FxHashMap::default();
    // The nodes of the results of each primitive that has several.
    let mut results = FxHashMap::<usize, Vec<(usize, usize)>>::default();
    for (index, node) in graph.nodes.iter().enumerate() {
        if let NodeOp::Result(at) = node.op {
            results.entry(node.inputs[0]).or_default().push((at, index));
        } else if let Some(op) = node.kernel() {
            let wanted = |&x: &usize| Some((x, backend.input_layout(op, &graph.nodes[x].shape)?));
            preferred.extend(node.inputs.iter().filter_map(wanted));
        }
    }
    preferred.extend(
        graph.outputs.iter().zip(targets).filter_map(|(&node, t)| Some((node, required(t)?))),
    );

    let escapes = escaping(graph, units);
    for unit in units {
        let node = &graph.nodes[unit.nodes[0]];
        if fuse::is_fusible(node) {
            lowering.fused(unit, &escapes, &preferred);
        } else if let Some(op) = node.kernel() {
            let own = results.remove(&unit.nodes[0]);
            lowering.kernel(op, node, own.unwrap_or_else(|| vec![(0, unit.nodes[0])]));
        } else {
            lowering.copies(unit.nodes[0], preferred.get(&unit.nodes[0]));
        }
    }
    for (&index, target) in graph.outputs.iter().zip(targets) {
        let output = match (required(target), lowering.place(index)) {
            (None, Place { source: Source::Fill(scalar), operand }) => {
                Output::Fill(scalar, operand.layout.shape)
            }
            (_, Place { operand, .. }) if operand.layout.numel() == 0 => {
                Output::Fill(Scalar::zero(operand.dtype), operand.layout.shape)
            }
            (None, _) => Output::Stored(lowering.stored(index)),
            (Some(layout), _) => Output::Stored(lowering.stored_as(index, layout)),
        };
        if let (Target::State(input) | Target::Carry(input), Output::Stored(stored)) =
            (target, &output)
            && let Slot::Temporary { state, bytes } = &mut lowering.plan.slots[stored.slot]
            && *bytes == stored.operand.layout.numel() * stored.operand.dtype.size()
        {
            *state = Some(*input);
        }
        lowering.plan.outputs.push(output);
    }
    lowering.plan
}

/// Whether each node is read from outside its unit, directly or through views.
fn escaping(graph: &Graph, units: &[Unit]) -> Vec<bool> {
    let roots = fuse::roots(graph);
    let mut escapes = vec![false; graph.nodes.len()];
    graph.outputs.iter().for_each(|&output| escapes[roots[output]] = true);
    for unit in units {
        for &input in unit.nodes.iter().flat_map(|&node| &graph.nodes[node].inputs) {
            escapes[roots[input]] |= unit.nodes.binary_search(&roots[input]).is_err();
        }
    }
    escapes
}

impl Lowering<'_> {
    fn temporary(&mut self, dtype: DType, layout: Layout) -> Use {
        self.plan.slots.push(Slot::Temporary { bytes: layout.numel() * dtype.size(), state: None });
        Use { slot: self.plan.slots.len() - 1, operand: Operand { dtype, layout } }
    }

    /// Where a node is. The first call for a reshape that strides cannot express emits a copy.
    pub fn place(&mut self, index: usize) -> Place {
        let mut chain = vec![index];
        while let Some(&top) = chain.last().filter(|&&top| self.places[top].is_none()) {
            let node = &self.graph.nodes[top];
            let (source, layout) = match &node.op {
                NodeOp::Input(input) => (Source::Slot(*input), self.graph.inputs[*input].1.clone()),
                NodeOp::Constant(constant) => {
                    let value = &self.graph.constants[*constant];
                    let Data::Buffer(buffer) = &value.data else {
                        unreachable!("a constant is stored")
                    };
                    self.plan.slots.push(Slot::Constant(buffer.clone()));
                    (Source::Slot(self.plan.slots.len() - 1), value.layout.clone())
                }
                NodeOp::Prim(Prim::Fill(scalar)) => {
                    (Source::Fill(*scalar), Layout::splat(&node.shape))
                }
                NodeOp::Prim(Prim::Iota) => (Source::Iota, Layout::contiguous(&node.shape)),
                NodeOp::Prim(Prim::View(view)) => {
                    let Some(base) = &self.places[node.inputs[0]] else {
                        chain.push(node.inputs[0]);
                        continue;
                    };
                    match base.operand.layout.view(view, &node.shape) {
                        Some(layout) if *view != View::Bitcast => (base.source, layout),
                        Some(_) => {
                            let Use { slot, operand } = self.stored(node.inputs[0]);
                            (Source::Slot(slot), operand.layout)
                        }
                        None => {
                            let dense = base.operand.layout.for_reshape(&node.shape);
                            let layout =
                                dense.view(view, &node.shape).expect("it is made for this");
                            (Source::Slot(self.stored_as(node.inputs[0], dense).slot), layout)
                        }
                    }
                }
                _ => unreachable!("a node is read before its launch"),
            };
            self.places[top] =
                Some(Place { source, operand: Operand { dtype: node.dtype, layout } });
            chain.pop();
        }
        self.places[index].clone().expect("placed above")
    }

    /// A node in memory, with any strides.
    pub fn stored(&mut self, index: usize) -> Use {
        match self.place(index) {
            Place { source: Source::Slot(slot), operand } => Use { slot, operand },
            Place { source, operand: Operand { dtype, layout } } => {
                // Only the distinct elements are made; broadcast axes stay broadcast.
                let shape: Vec<_> = layout
                    .axes()
                    .map(|(size, stride)| if stride == 0 { 1 } else { size })
                    .collect();
                let mut stored = self.temporary(dtype, Layout::contiguous(&shape));
                let distinct = Layout { shape: shape[..].into(), ..layout.clone() };
                self.copy(
                    Place { source, operand: Operand { dtype, layout: distinct } },
                    stored.clone(),
                );
                let broadcast = stored.operand.layout.view(&View::Broadcast, &layout.shape);
                stored.operand.layout = broadcast.expect("broadcasting needs no copy");
                stored
            }
        }
    }

    /// A node in memory, with the dense `layout`.
    fn stored_as(&mut self, index: usize, layout: Layout) -> Use {
        let place = self.place(index);
        if let Source::Slot(slot) = place.source
            && place.operand.layout.same_strides(&layout)
        {
            return Use { slot, operand: place.operand };
        }
        let key = (index, layout);
        if let Some(copy) = self.copies.get(&key) {
            return copy.clone();
        }
        let copy = self.temporary(place.operand.dtype, key.1.clone());
        self.copy(place, copy.clone());
        self.copies.insert(key, copy.clone());
        copy
    }

    fn copy(&mut self, from: Place, to: Use) {
        let mut builder = KernelBuilder::new(&Space {
            shape: to.operand.layout.shape.clone(),
            axes: Default::default(),
        });
        builder.kernel.outputs = vec![builder.read(from)];
        self.plan.steps.push(Task {
            op: Op::Fused(builder.kernel),
            inputs: builder.inputs,
            outputs: vec![to],
        });
    }

    fn copy_to_region(&mut self, index: usize, to: &Use, region: &Region) {
        let layout = to.operand.layout.slice(region, &self.graph.nodes[index].shape);
        let from = self.place(index);
        self.copy(
            from,
            Use { slot: to.slot, operand: Operand { dtype: to.operand.dtype, layout } },
        );
    }

    fn fused(&mut self, unit: &Unit, escapes: &[bool], preferred: &FxHashMap<usize, Layout>) {
        let mut builder = KernelBuilder::new(&unit.space);
        let steps: Vec<usize> =
            unit.nodes.iter().map(|&node| builder.add(self, unit, node)).collect();
        let order = builder.order();
        let mut outputs = Vec::new();
        for (&index, step) in unit.nodes.iter().zip(steps).filter(|&(&index, _)| escapes[index]) {
            let node = &self.graph.nodes[index];
            let natural = || Layout::dense(&node.shape, order.iter().copied());
            let output =
                self.temporary(node.dtype, preferred.get(&index).cloned().unwrap_or_else(natural));
            self.places[index] = Some(output.clone().into());
            builder.kernel.outputs.push(step);
            outputs.push(output);
        }
        self.plan.steps.push(Task {
            op: Op::Fused(builder.kernel),
            inputs: builder.inputs,
            outputs,
        });
    }

    /// `results` has the number and the node of each result that is read.
    fn kernel(&mut self, op: &KernelOp, node: &Node, results: Vec<(usize, usize)>) {
        let (graph, backend) = (self.graph, self.backend);
        let input = |&x: &usize| match backend.input_layout(op, &graph.nodes[x].shape) {
            Some(layout) => self.stored_as(x, layout),
            None => self.stored(x),
        };
        let inputs: Vec<Use> = node.inputs.iter().map(input).collect();
        let mut types: BTreeMap<usize, (DType, Dims)> = BTreeMap::new();
        if op.has_several_results() && !op.can_skip_results() {
            let typed: Vec<_> = inputs.iter().map(|input| typed(&input.operand)).collect();
            let all = op.infer(&typed, None).expect("its operands have been checked");
            types.extend(all.iter().map(|it| (it.dtype, examples(&it.sizes))).enumerate());
        }
        for &(at, index) in &results {
            types.insert(at, (graph.nodes[index].dtype, graph.nodes[index].shape.clone()));
        }
        let mut outputs = Vec::new();
        for (&at, (dtype, shape)) in &types {
            let output = self.temporary(*dtype, backend.result_layout(op, at, shape, &inputs));
            for &(_, index) in results.iter().filter(|(number, _)| *number == at) {
                self.places[index] = Some(output.clone().into());
            }
            outputs.push(output);
        }
        let epilogue = op.is_product().then(|| Epilogue::plain(outputs[0].operand.clone()));
        let call = KernelCall { op: op.clone(), results: types.into_keys().collect(), epilogue };
        self.plan.steps.push(Task { op: Op::Kernel(Box::new(call)), inputs, outputs });
    }

    /// The order in memory of the largest operand that has one. An axis of 1 has no place in that,
    /// unless it is the batch, or is the last and holds the parts of each element.
    fn following(&mut self, node: &Node) -> Layout {
        let (shape, mut best) = (&node.shape, None::<Layout>);
        let is_part = |it: &Layout, axis: usize| {
            axis + 1 == shape.len() && [it.shape[axis], shape[axis]] == [1, 2]
        };
        let is_flat = |it: &Layout, axis: usize| {
            it.shape[axis] == 1 && axis > 0 && shape[axis] > 1 && !is_part(it, axis)
        };
        for &input in node.inputs.iter().filter(|&&x| self.graph.nodes[x].dtype == node.dtype) {
            let layout = self.place(input).operand.layout;
            let has_order = layout.shape.len() == shape.len()
                && !layout.is_broadcast()
                && !(0..shape.len()).any(|axis| is_flat(&layout, axis));
            if has_order && best.as_ref().is_none_or(|best| layout.numel() > best.numel()) {
                best = Some(layout);
            }
        }
        let Some(best) = best else { return Layout::contiguous(shape) };
        let (units, others): (Dims, Dims) =
            best.order().into_iter().partition(|&axis| best.shape[axis] == 1);
        let (parts, units): (Dims, Dims) =
            units.into_iter().partition(|&axis| is_part(&best, axis));
        Layout::dense(shape, units.into_iter().chain(others).chain(parts))
    }

    /// Lowers a primitive that is made of copies.
    fn copies(&mut self, index: usize, preferred: Option<&Layout>) {
        let node = &self.graph.nodes[index];
        let rank = node.shape.len();
        let layout = preferred.cloned().unwrap_or_else(|| self.following(node));
        let output = self.temporary(node.dtype, layout);
        self.places[index] = Some(output.clone().into());
        let whole = Region::along(rank, 0, 0);
        match node.prim() {
            Some(&Prim::Concat { axis }) => {
                self.plan.pieced.push(output.slot);
                let mut start = 0;
                for &input in &node.inputs {
                    self.copy_to_region(input, &output, &Region::along(rank, axis, start));
                    start += self.graph.nodes[input].shape[axis];
                }
            }
            Some(Prim::Update(region)) => {
                self.copy_to_region(node.inputs[0], &output, &whole);
                self.copy_to_region(node.inputs[1], &output, region);
            }
            Some(&Prim::Scatter(how)) => {
                self.copy_to_region(node.inputs[0], &output, &whole);
                let inputs = node.inputs[1..].iter().map(|&x| self.stored(x)).collect();
                self.plan.steps.push(Task { op: Op::Scatter(how), inputs, outputs: vec![output] });
            }
            other => unreachable!("{other:?} is not made of copies"),
        }
    }
}

fn typed(Operand { dtype, layout }: &Operand) -> Typed<'_> {
    Typed { dtype: *dtype, shape: &layout.shape, sizes: Size::constants(&layout.shape) }
}
