//! Giving every value a layout, and every unit its launches.

use burnish_ir::{
    Attention, AttentionPart, ConvKind, DType, Epilogue, Layout, Op, Operand, Prim, Region, Scalar,
    Task, Use, View,
};
use rustc_hash::FxHashMap;

use super::Target;
use super::fuse::{self, Space, Unit};
use super::kernel::KernelBuilder;
use super::memory::{Output, Schedule, Slot};
use crate::graph::{Graph, NodeOp};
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

pub(super) fn lower(graph: &Graph, units: &[Unit], targets: &[Target]) -> Schedule {
    let slots = (0..graph.inputs.len()).map(Slot::Input).collect();
    let plan = Schedule { slots, steps: Vec::new(), outputs: Vec::new(), pieced: Vec::new() };
    let mut lowering =
        Lowering { graph, places: vec![None; graph.nodes.len()], copies: Default::default(), plan };

    let required = |target: &Target| match target {
        Target::Any => None,
        Target::Layout(layout) => Some(layout.clone()),
        Target::State(input) | Target::Carry(input) => Some(graph.inputs[*input].1.clone()),
    };
    let mut preferred: FxHashMap<usize, Layout> = FxHashMap::default();
    for node in graph.nodes.iter().filter(|node| matches!(node.prim(), Some(Prim::Pool(..)))) {
        preferred
            .extend(node.inputs.iter().map(|&x| (x, Layout::channels_last(&graph.nodes[x].shape))));
    }
    preferred.extend(
        graph.outputs.iter().zip(targets).filter_map(|(&node, t)| Some((node, required(t)?))),
    );

    let mut siblings = FxHashMap::<_, Vec<(AttentionPart, usize)>>::default();
    for (index, node) in graph.nodes.iter().enumerate() {
        if let Some(&Prim::Attention(part, how)) = node.prim() {
            siblings.entry((how, &node.inputs)).or_default().push((part, index));
        }
    }

    let escapes = escaping(graph, units);
    for unit in units {
        let node = &graph.nodes[unit.nodes[0]];
        if fuse::is_fusible(node) {
            lowering.fused(unit, &escapes, &preferred);
        } else if let Some(&Prim::Attention(_, how)) = node.prim() {
            // The first part to come up brings the others.
            if let Some(parts) = siblings.remove(&(how, &node.inputs)) {
                lowering.attention(how, &node.inputs, parts);
            }
        } else {
            lowering.single(unit.nodes[0], preferred.get(&unit.nodes[0]));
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
                            let dense = Layout::contiguous(&base.operand.layout.shape);
                            let copy = self.stored_as(node.inputs[0], dense);
                            (Source::Slot(copy.slot), Layout::contiguous(&node.shape))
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

    fn contiguous(&mut self, nodes: &[usize]) -> Vec<Use> {
        let graph = self.graph;
        nodes
            .iter()
            .map(|&x| self.stored_as(x, Layout::contiguous(&graph.nodes[x].shape)))
            .collect()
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

    fn attention(&mut self, how: Attention, inputs: &[usize], parts: Vec<(AttentionPart, usize)>) {
        let inputs: Vec<Use> = inputs.iter().map(|&x| self.stored(x)).collect();
        let mut output = |&(part, index): &(AttentionPart, usize)| {
            // Heads that were split off a wider row go back into one, with no copy.
            let like = match part {
                AttentionPart::KeyGrad => &inputs[1].operand.layout,
                AttentionPart::ValueGrad => &inputs[2].operand.layout,
                _ => &inputs[0].operand.layout,
            };
            let (node, last) = (&self.graph.nodes[index], like.shape.len() - 1);
            let order = if like.is_broadcast() { (0..last).collect() } else { like.order() };
            let order = order.into_iter().filter(|&axis| axis != last).chain([last]);
            let output = self.temporary(node.dtype, Layout::dense(&node.shape, order));
            self.places[index] = Some(output.clone().into());
            output
        };
        let outputs = parts.iter().map(&mut output).collect();
        let op = Op::Attention(how, parts.into_iter().map(|(part, _)| part).collect());
        self.plan.steps.push(Task { op, inputs, outputs });
    }

    fn single(&mut self, index: usize, preferred: Option<&Layout>) {
        let node = &self.graph.nodes[index];
        let (prim, epilogue) = match &node.op {
            NodeOp::Prim(prim) => (prim, Epilogue::default()),
            NodeOp::Product(prim, epilogue) => (prim, *epilogue),
            _ => unreachable!("inputs and constants do not launch"),
        };
        let (shape, rank) = (&node.shape, node.shape.len());
        let layout = match prim {
            Prim::Matmul(_)
            | Prim::QuantizedMatmul(_)
            | Prim::Dequantize(_)
            | Prim::Cumulative(..)
            | Prim::ArgSort => Layout::contiguous(shape),
            // Against the weight this is one plain transpose, which an update reads quickly.
            Prim::Conv(ConvKind::WeightGrad, _) => Layout::dense(shape, (1..rank).chain([0])),
            Prim::Conv(..) | Prim::Pool(..) => Layout::channels_last(shape),
            // The rest are made of copies, which keep the first operand's order if it has one.
            _ => preferred.cloned().unwrap_or_else(|| {
                match self.place(node.inputs[0]).operand.layout {
                    first if first.is_broadcast() || first.shape.contains(&1) => {
                        Layout::contiguous(shape)
                    }
                    first => Layout::dense(shape, first.order().into_iter()),
                }
            }),
        };
        let output = self.temporary(node.dtype, layout);
        self.places[index] = Some(output.clone().into());

        let whole = Region::along(rank, 0, 0);
        let (op, inputs) = match prim {
            Prim::Concat { axis } => {
                self.plan.pieced.push(output.slot);
                let mut start = 0;
                for &input in &node.inputs {
                    self.copy_to_region(input, &output, &Region::along(rank, *axis, start));
                    start += self.graph.nodes[input].shape[*axis];
                }
                return;
            }
            Prim::Update(region) => {
                self.copy_to_region(node.inputs[0], &output, &whole);
                return self.copy_to_region(node.inputs[1], &output, region);
            }
            &Prim::Scatter(how) => {
                self.copy_to_region(node.inputs[0], &output, &whole);
                (Op::Scatter(how), node.inputs[1..].iter().map(|&x| self.stored(x)).collect())
            }
            &Prim::Cumulative(op, axis) => {
                (Op::Cumulative(op, axis), self.contiguous(&node.inputs))
            }
            Prim::ArgSort => (Op::ArgSort, self.contiguous(&node.inputs)),
            &Prim::QuantizedMatmul(scheme) => {
                (Op::QuantizedMatmul(scheme), self.contiguous(&node.inputs))
            }
            &Prim::Dequantize(scheme) => (Op::Dequantize(scheme), self.contiguous(&node.inputs)),
            Prim::Pool(kind, window) => {
                let graph = self.graph;
                let stored =
                    |&x: &usize| self.stored_as(x, Layout::channels_last(&graph.nodes[x].shape));
                (Op::Pool(*kind, window.clone()), node.inputs.iter().map(stored).collect())
            }
            _ => {
                let mut inputs: Vec<Use> =
                    node.inputs[..2].iter().map(|&x| self.stored(x)).collect();
                inputs.extend(self.contiguous(&node.inputs[2..]));
                match prim {
                    Prim::Conv(kind, conv) => (Op::Conv(*kind, conv.clone(), epilogue), inputs),
                    Prim::Matmul(precision) => (Op::Matmul(*precision, epilogue), inputs),
                    _ => unreachable!("{prim:?} has no kernel of its own"),
                }
            }
        };
        self.plan.steps.push(Task { op, inputs, outputs: vec![output] });
    }
}
