//! Describing a group of nodes as a fused kernel.

use burnish_ir::{Dims, Fused, Layout, Level, Prim, Step, StepOp, Use, View};
use rustc_hash::FxHashMap;

use super::fuse::{Space, Unit};
use super::lower::{Lowering, Place, Source};

pub(super) struct KernelBuilder {
    pub kernel: Fused,
    pub inputs: Vec<Use>,
    /// The step that holds each node.
    steps: FxHashMap<usize, usize>,
}

impl KernelBuilder {
    pub fn new(space: &Space) -> Self {
        KernelBuilder {
            kernel: Fused::empty(&space.shape, space.axes),
            inputs: Vec::new(),
            steps: Default::default(),
        }
    }

    fn push(&mut self, op: StepOp, dtype: burnish_ir::DType, shape: &[usize]) -> usize {
        let level = if *self.kernel.shape == *shape { Level::Element } else { Level::Row };
        self.kernel.steps.push(Step { op, dtype, level });
        self.kernel.steps.len() - 1
    }

    /// A step that reads `place`.
    pub fn read(&mut self, place: Place) -> usize {
        let (dtype, shape) = (place.operand.dtype, place.operand.layout.shape.clone());
        let op = match place.source {
            Source::Fill(scalar) => {
                self.kernel.scalars.push(scalar);
                StepOp::Scalar(self.kernel.scalars.len() - 1)
            }
            Source::Iota => {
                self.kernel.indices.push(place.operand.layout);
                StepOp::Index(self.kernel.indices.len() - 1)
            }
            Source::Slot(slot) => {
                self.inputs.push(Use { slot, operand: place.operand });
                StepOp::Load(self.inputs.len() - 1)
            }
        };
        self.push(op, dtype, &shape)
    }

    /// The step for an operand: a member of the unit, a member broadcast back, or a read.
    fn operand(&mut self, lowering: &mut Lowering, unit: &Unit, index: usize) -> usize {
        if let Some(&step) = self.steps.get(&index) {
            return step;
        }
        let node = &lowering.graph.nodes[index];
        let is_broadcast = node.prim() == Some(&Prim::View(View::Broadcast));
        let step = if is_broadcast && unit.nodes.binary_search(&node.inputs[0]).is_ok() {
            self.push(StepOp::Spread(self.steps[&node.inputs[0]]), node.dtype, &node.shape)
        } else {
            self.read(lowering.place(index))
        };
        self.steps.insert(index, step);
        step
    }

    /// Adds a member of the unit, and gives its step.
    pub fn add(&mut self, lowering: &mut Lowering, unit: &Unit, index: usize) -> usize {
        let node = &lowering.graph.nodes[index];
        let op = if let Some(&Prim::Gather { axis, rule }) = node.prim() {
            let index = self.operand(lowering, unit, node.inputs[1]);
            self.inputs.push(lowering.stored(node.inputs[0]));
            StepOp::Gather { input: self.inputs.len() - 1, axis, index, rule }
        } else {
            let at: Dims =
                node.inputs.iter().map(|&input| self.operand(lowering, unit, input)).collect();
            match node.prim() {
                Some(&Prim::Unary(op)) => StepOp::Unary(op, at[0]),
                Some(&Prim::Binary(op)) => StepOp::Binary(op, at[0], at[1]),
                Some(&Prim::Reduce(op, _)) => StepOp::Reduce(op, at[0]),
                Some(Prim::Select) => StepOp::Select(at[0], at[1], at[2]),
                Some(Prim::Cast) => StepOp::Cast(at[0]),
                other => unreachable!("{other:?} does not fuse"),
            }
        };
        let step = self.push(op, node.dtype, &node.shape);
        self.steps.insert(index, step);
        step
    }

    /// The memory order of the first operand that fills the kernel's shape, or else of one that is
    /// gathered by whole rows, or else row-major.
    pub fn order(&self) -> Dims {
        let layout = |input: usize| &self.inputs[input].operand.layout;
        let loaded = |step: &Step| match step.op {
            StepOp::Load(input) => Some(layout(input)).filter(|it| it.shape == self.kernel.shape),
            _ => None,
        };
        let gathered = |step: &Step| match step.op {
            StepOp::Gather { input, axis, .. } => {
                Some(layout(input)).filter(|it| it.innermost() != Some(axis))
            }
            _ => None,
        };
        let steps = || self.kernel.steps.iter();
        let mut layouts = steps().filter_map(loaded).chain(steps().filter_map(gathered));
        let leader = layouts.find(|layout| !layout.is_broadcast());
        leader.map_or_else(|| (0..self.kernel.shape.len()).collect(), Layout::order)
    }
}
