//! Making one task of two, of which the second may read the first's results.

use burnish_ir::{Epilogue, Fused, KernelCall, Layout, Level, Op, Step, StepOp, Task, Use, View};

/// The slot of a product's result while it is the input of its epilogue.
const UNSTORED: usize = usize::MAX;

/// A fused kernel and its operands.
#[derive(Clone)]
struct Piece {
    kernel: Fused,
    inputs: Vec<Use>,
    outputs: Vec<Use>,
}

/// One task that does the work of both. It keeps those of `first`'s outputs that are `needed`.
pub(super) fn merge(
    first: &Task,
    second: &Task,
    needed: impl Fn(usize) -> bool,
    takes_halves: bool,
) -> Option<Task> {
    let call = match &first.op {
        Op::Fused(_) => {
            let (first, second) = Piece::of(first)?.in_one_space(Piece::of(second)?)?;
            let Piece { kernel, inputs, outputs } = first.joined(second, needed)?;
            return Some(Task { op: Op::Fused(kernel), inputs, outputs });
        }
        Op::Kernel(call) => call,
        Op::Horizontal(_) | Op::Scatter(_) => return None,
    };
    let (second, outputs) = (Piece::of(second)?, first.outputs.clone());
    let Some(Epilogue { result, kernel, .. }) = &call.epilogue else {
        return redirected(
            first,
            &second,
            needed,
            call.op.writes_any_rows().then_some(takes_halves)?,
        );
    };
    let (factors, others) = first.inputs.split_at(2);
    let inputs = [&[Use { slot: UNSTORED, operand: result.clone() }], others].concat();
    let so_far = Piece { kernel: kernel.clone(), inputs, outputs };
    let second = second.after(&so_far).filter(|second| !second.kernel.can_fail())?;
    let Piece { kernel, mut inputs, outputs } = so_far.joined(second, &needed)?;
    inputs.splice(..1, factors.iter().cloned());
    let epilogue = Epilogue { result: result.clone(), kernel, inputs: (2..inputs.len()).collect() };
    let (op, results) = (call.op.clone(), call.results.clone());
    let op = Op::Kernel(Box::new(KernelCall { op, results, epilogue: Some(epilogue) }));
    Some(Task { op, inputs, outputs })
}

/// Has a kernel write a result where `copy` would have put it. If it `can_round`, that may also be
/// as a 16-bit float.
fn redirected(
    first: &Task,
    copy: &Piece,
    needed: impl Fn(usize) -> bool,
    can_round: bool,
) -> Option<Task> {
    let is_copy = match copy.kernel.steps[..] {
        [_] => true,
        [load, Step { op: StepOp::Cast(0), dtype, .. }] => {
            can_round && dtype.widened() == load.dtype
        }
        _ => false,
    };
    let read =
        copy.inputs.first().filter(|it| is_copy && copy.outputs.len() == 1 && !needed(it.slot))?;
    let at = first.outputs.iter().position(|output| output.slot == read.slot)?;
    let mut task = first.clone();
    task.outputs[at] = copy.restated(read, &first.outputs[at])?.outputs.swap_remove(0);
    (task.outputs[at].operand.layout.strides.last() == Some(&1)).then_some(task)
}

/// Whether a slot's elements are the first of its buffer, each seen once.
fn is_whole(layout: &Layout) -> bool {
    layout.offset == 0 && layout.is_dense()
}

impl Piece {
    fn of(task: &Task) -> Option<Piece> {
        let Op::Fused(kernel) = &task.op else { return None };
        let (inputs, outputs) = (task.inputs.clone(), task.outputs.clone());
        Some(Piece { kernel: kernel.clone(), inputs, outputs })
    }

    fn is_map(&self) -> bool {
        self.kernel.axes.is_empty()
    }

    /// The axis along which its operands of the full shape mostly lie.
    fn grain(&self) -> Option<usize> {
        let mut layouts = self.outputs.iter().chain(&self.inputs).map(|used| &used.operand.layout);
        layouts.find(|it| it.shape == self.kernel.shape && !it.is_broadcast())?.innermost()
    }

    /// This map in the shape of `to`, which is its own operand `from` as another task sees it.
    fn restated(&self, from: &Use, to: &Use) -> Option<Piece> {
        let (from, to) = (&from.operand, &to.operand);
        let (dtypes_agree, from, to) = (from.dtype == to.dtype, &from.layout, &to.layout);
        let is_same = from.shape == self.kernel.shape && from.numel() == to.numel();
        if !(self.is_map() && dtypes_agree && is_same && is_whole(from) && is_whole(to)) {
            return None;
        }
        let mut piece = self.clone();
        if !from.same_strides(to) {
            if self.kernel.steps.iter().any(|step| matches!(step.op, StepOp::Gather { .. })) {
                return None;
            }
            let operands = piece.inputs.iter_mut().chain(&mut piece.outputs);
            for layout in operands.map(|it| &mut it.operand.layout).chain(&mut piece.kernel.indices)
            {
                *layout = layout.restated(from, to)?;
            }
            piece.kernel.shape = to.shape.clone();
        }
        Some(piece)
    }

    /// This map as steps of `host`, whose shape or whose rows' shape it has.
    fn within(mut self, host: &Piece) -> Option<Piece> {
        let Fused { shape, axes, .. } = &host.kernel;
        if self.kernel.shape != *shape {
            (self.kernel.shape == axes.shrink(shape)).then_some(())?;
            self.kernel.steps.iter_mut().for_each(|step| step.level = Level::Row);
        }
        (self.kernel.shape, self.kernel.axes) = (shape.clone(), *axes);
        Some(self)
    }

    /// This map as steps of `first`, one of whose outputs it reads.
    fn after(&self, first: &Piece) -> Option<Piece> {
        let restated = |read: &Use| {
            self.restated(read, first.outputs.iter().find(|output| output.slot == read.slot)?)
        };
        let piece = self.inputs.iter().find_map(restated)?.within(first)?;
        piece.goes_with(first).then_some(piece)
    }

    /// This map as steps of `second`, which reads one of its outputs, perhaps spread over its rows.
    fn before(&self, second: &Piece) -> Option<Piece> {
        let Fused { shape, axes, .. } = &second.kernel;
        let restated = |read: &Use| {
            let (output, mut read) =
                (self.outputs.iter().find(|it| it.slot == read.slot)?, read.clone());
            if read.operand.layout.is_broadcast() && read.operand.layout.shape == *shape {
                read.operand.layout.shape = axes.shrink(shape);
            }
            self.restated(output, &read)
        };
        let piece = second.inputs.iter().find_map(restated)?.within(second)?;
        piece.goes_with(second).then_some(piece)
    }

    /// Whether the two, of one shape, are fastest in the same order.
    fn goes_with(&self, other: &Piece) -> bool {
        self.grain().zip(other.grain()).is_none_or(|(a, b)| a == b)
    }

    /// The two with one shape and one set of reduced axes.
    fn in_one_space(self, second: Piece) -> Option<(Piece, Piece)> {
        if let Some(second) = second.after(&self) {
            return Some((self, second));
        }
        if let Some(first) = self.before(&second) {
            return Some((first, second));
        }
        let (own, other) = (&self.kernel, &second.kernel);
        let fits = !self.is_map() && own.axes == other.axes && own.shape == other.shape;
        (fits && self.goes_with(&second)).then_some((self, second))
    }

    fn push(&mut self, step: Step) -> usize {
        let steps = &mut self.kernel.steps;
        steps.iter().position(|&known| known == step).unwrap_or_else(|| {
            steps.push(step);
            steps.len() - 1
        })
    }

    /// The step that has what a load of `read` would give, if this kernel can tell.
    fn loaded(&mut self, read: &Use, load: Step) -> Option<usize> {
        let mut written = self.outputs.iter().zip(&self.kernel.outputs);
        let Some((output, &step)) = written.find(|(output, _)| output.slot == read.slot) else {
            let is_same = |step: &Step| matches!(step.op, StepOp::Load(at) if self.inputs[at] == *read && step.level == load.level);
            return self.kernel.steps.iter().position(is_same).or_else(|| {
                self.inputs.push(read.clone());
                Some(self.push(Step { op: StepOp::Load(self.inputs.len() - 1), ..load }))
            });
        };
        let (stored, wanted) = (&output.operand.layout, &read.operand.layout);
        let spread = stored.view(&View::Broadcast, &self.kernel.shape)?;
        match (self.kernel.steps[step].level, load.level) {
            _ if output.operand.dtype != read.operand.dtype || stored.offset != wanted.offset => {
                None
            }
            (Level::Row, Level::Element) if spread.same_strides(wanted) => {
                Some(self.push(Step { op: StepOp::Spread(step), ..load }))
            }
            (own, other) => (own == other && stored.same_strides(wanted)).then_some(step),
        }
    }

    /// Appends the steps of `second`, which is in the same space.
    fn joined(mut self, second: Piece, needed: impl Fn(usize) -> bool) -> Option<Piece> {
        let (scalars, indices) = (self.kernel.scalars.len(), self.kernel.indices.len());
        let mut places: Vec<usize> = Vec::new();
        for &step in &second.kernel.steps {
            let op = match step.op.with_operands(|operand| places[operand]) {
                StepOp::Load(input) => {
                    places.push(self.loaded(&second.inputs[input], step)?);
                    continue;
                }
                StepOp::Gather { input, axis, index, rule } => {
                    let source = &second.inputs[input];
                    self.outputs.iter().all(|output| output.slot != source.slot).then_some(())?;
                    self.inputs.push(source.clone());
                    StepOp::Gather { input: self.inputs.len() - 1, axis, index, rule }
                }
                StepOp::Scalar(at) => StepOp::Scalar(scalars + at),
                StepOp::Index(at) => StepOp::Index(indices + at),
                op => op,
            };
            places.push(self.push(Step { op, ..step }));
        }
        self.kernel.scalars.extend(second.kernel.scalars);
        self.kernel.indices.extend(second.kernel.indices);
        let own = self.outputs.into_iter().zip(self.kernel.outputs).filter(|it| needed(it.0.slot));
        let added =
            second.outputs.into_iter().zip(second.kernel.outputs.iter().map(|&at| places[at]));
        (self.outputs, self.kernel.outputs) = own.chain(added).unzip();
        Some(self)
    }
}
