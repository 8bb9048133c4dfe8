//! From a kernel's steps to instructions.
//!
//! A kernel whose reductions feed later steps takes several passes over a block. If the block is
//! one tile, values stay in their registers between passes; otherwise each pass computes its own.

use burnish_ir::{BinaryOp, DType, Fused, Level, Operand, ReduceOp, Step, StepOp, UnaryOp};

use super::instruction::{Access, Indices, Instruction, Meaning, Reg, Register, Stage, Total};
use super::tiling::{Folding, Tiling, is_run};
use super::{native, prefetch, registers};
use crate::copy::copier;
use crate::loops::{self, Loop, Operands};

pub struct Code {
    pub stages: Vec<Stage>,
    pub registers: Vec<Register>,
    pub scratch_bytes: usize,
}

/// A rough time for one element, where a simple vectorised step is 1.
pub fn cost(kernel: &Fused) -> usize {
    let of = |op| match op {
        StepOp::Scalar(_) => 0,
        StepOp::Unary(UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Relu | UnaryOp::Not, _) => 1,
        StepOp::Unary(..) | StepOp::Binary(BinaryOp::Div, ..) => 4,
        StepOp::Gather { .. } | StepOp::Binary(BinaryOp::Philox, ..) => 16,
        StepOp::Binary(BinaryOp::Pow | BinaryOp::Rem | BinaryOp::FloorDiv, ..) => 64,
        _ => 1,
    };
    let elements = kernel.steps.iter().filter(|step| step.level == Level::Element);
    elements.map(|step| of(step.op)).sum::<usize>() + 1
}

struct Builder<'a> {
    kernel: &'a Fused,
    tiling: &'a Tiling,
    inputs: &'a [Operand],
    stages: Vec<Stage>,
    registers: Vec<Register>,
    /// The register that holds each step, in its widened dtype.
    known: Vec<Option<Reg>>,
}

impl Code {
    pub fn new(kernel: &Fused, inputs: &[Operand], tiling: &Tiling) -> Code {
        let (mut stages, mut registers) = Code::instructions(kernel, inputs, tiling);
        if native::gather(&mut stages, &registers, tiling).is_none() {
            (stages, registers) = Code::instructions(kernel, inputs, tiling);
        }
        prefetch::interleave(&mut stages, tiling);
        let scratch_bytes = registers::assign(&stages, &mut registers, tiling);
        Code { stages, registers, scratch_bytes }
    }

    fn instructions(
        kernel: &Fused,
        inputs: &[Operand],
        tiling: &Tiling,
    ) -> (Vec<Stage>, Vec<Register>) {
        // A step's stage is the longest chain of reductions before it.
        let mut depths: Vec<usize> = Vec::with_capacity(kernel.steps.len());
        for step in &kernel.steps {
            let before = step.op.operands().map(|operand| depths[operand]).max().unwrap_or(0);
            depths.push(before + usize::from(matches!(step.op, StepOp::Reduce(..))));
        }
        let known = vec![None; kernel.steps.len()];
        let mut builder =
            Builder { kernel, tiling, inputs, stages: vec![], registers: vec![], known };
        let mut totals = Vec::new();
        for depth in 0..=depths.iter().copied().max().unwrap_or(0) {
            builder.stages.push(Stage::default());
            for (step, total) in totals.drain(..) {
                builder.finish_reduction(step, total);
            }
            for (index, step) in kernel.steps.iter().enumerate() {
                if step.level == Level::Element && tiling.reduced.len() > 1 {
                    builder.known[index] = None;
                }
            }
            for index in (0..depths.len()).filter(|&index| depths[index] == depth + 1) {
                totals.extend(builder.start_reduction(index).map(|total| (index, total)));
            }
            // Stores come last, since an output may lie over an input.
            let outputs = kernel.outputs.iter().enumerate().filter(|&(_, &s)| depths[s] == depth);
            let stores: Vec<_> = outputs.map(|(output, &s)| builder.store(output, s)).collect();
            for (level, store) in stores {
                builder.emit(level, store);
            }
        }
        (builder.stages, builder.registers)
    }
}

impl Builder<'_> {
    fn stage(&mut self) -> &mut Stage {
        self.stages.last_mut().expect("a stage is open")
    }

    fn emit(&mut self, level: Level, instruction: Instruction) {
        match level {
            Level::Row => self.stage().rows.push(instruction),
            Level::Element => self.stage().elements.push(instruction),
        }
    }

    fn register(&mut self, level: Level, size: usize) -> Reg {
        self.registers.push(Register { size, level, home: 0, output: None, pinned: false });
        self.registers.len() - 1
    }

    /// Emits an instruction that writes a new register of `dtype`.
    fn define(&mut self, level: Level, dtype: DType, make: impl FnOnce(Reg) -> Instruction) -> Reg {
        let to = self.register(level, dtype.size());
        self.emit(level, make(to));
        to
    }

    fn call(&mut self, level: Level, dtype: DType, function: Loop, inputs: &[Reg]) -> Reg {
        let inputs = [0, 1, 2].map(|i| inputs[i.min(inputs.len() - 1)]);
        self.define(level, dtype, |to| Instruction::Call {
            to,
            function,
            meaning: Meaning::Other,
            inputs,
        })
    }

    /// Says what the call that has just made `register` of operands of `dtype` does.
    fn meaning(&mut self, register: Reg, dtype: DType, what: Meaning) -> Reg {
        if (dtype, self.registers[register].level) == (DType::F32, Level::Element)
            && let Some(Instruction::Call { meaning, .. }) = self.stage().elements.last_mut()
        {
            *meaning = what;
        }
        register
    }

    fn convert(&mut self, level: Level, register: Reg, from: DType, to: DType) -> Reg {
        if from == to { register } else { self.call(level, to, loops::cast(from, to), &[register]) }
    }

    fn access(&self, stream: usize, level: Level, dtype: DType) -> Access {
        let size = dtype.size();
        Access { stream, size, strides: self.tiling.strides(stream, level), copy: copier(size) }
    }

    fn load(&mut self, stream: usize, level: Level, dtype: DType) -> Reg {
        let from = self.access(stream, level, dtype);
        let register = self.define(level, dtype, |to| Instruction::Load { to, from });
        self.registers[register].pinned = self.tiling.repeats[stream];
        register
    }

    /// Whether a step is one float all over a tile, which some loops can take as it is.
    fn is_single(&self, index: usize) -> bool {
        let (step, tiling) = (self.kernel.steps[index], self.tiling);
        step.dtype.is_float()
            && match step.op {
                StepOp::Scalar(_) => true,
                StepOp::Load(input) => tiling.uniform[input] && step.dtype == step.dtype.widened(),
                StepOp::Spread(_) => tiling.rows([tiling.height, tiling.width]) == 1,
                _ => false,
            }
    }

    /// A register that points at the one value of such a step.
    fn single(&mut self, index: usize) -> Reg {
        let step = self.kernel.steps[index];
        let stream = match step.op {
            StepOp::Scalar(scalar) => self.tiling.first_scalar + scalar,
            StepOp::Load(input) => input,
            StepOp::Spread(row) => return self.value(row),
            _ => unreachable!("{step:?} has many values"),
        };
        let from = self.access(stream, step.level, step.dtype.widened());
        let to = self.register(step.level, 0);
        self.emit(step.level, Instruction::Point { to, from });
        to
    }

    /// The register that holds a step, computing it first if need be.
    fn value(&mut self, index: usize) -> Reg {
        if let Some(register) = self.known[index] {
            return register;
        }
        let step = self.kernel.steps[index];
        let (level, wide) = (step.level, step.dtype.widened());
        let register = match step.op {
            StepOp::Scalar(scalar) => self.load(self.tiling.first_scalar + scalar, level, wide),
            StepOp::Index(layout) => {
                let from = self.access(self.tiling.first_index + layout, level, wide);
                let (start, ramp) = (self.kernel.indices[layout].offset, loops::ramp());
                self.define(level, wide, |to| Instruction::Index { to, from, start, ramp })
            }
            StepOp::Load(_) | StepOp::Gather { .. } | StepOp::Cast(_) => {
                let stored = self.stored_value(index);
                self.convert(level, stored, step.dtype, wide)
            }
            StepOp::Unary(op, a) => {
                let a = self.value(a);
                let result = self.call(level, wide, loops::unary(op, wide), &[a]);
                self.meaning(result, wide, Meaning::Unary(op))
            }
            StepOp::Binary(op, a, b) => match self.add_scaled(level, op, a, b) {
                Some(sum) => sum,
                None => self.binary(level, op, a, b),
            },
            StepOp::Select(condition, a, b) => {
                let inputs = [condition, a, b].map(|operand| self.value(operand));
                let result = self.call(level, wide, loops::select(wide.size()), &inputs);
                self.meaning(result, wide, Meaning::Select)
            }
            StepOp::Spread(row) => {
                let (from, copy) = (self.value(row), copier(wide.size()));
                let strides = match self.tiling.folding {
                    Folding::Rows => [1, 0],
                    Folding::Columns => [0, 1],
                    Folding::Whole => [0, 0],
                };
                if self.tiling.folding != Folding::Columns || self.tiling.reduced.len() == 1 {
                    self.define(level, wide, |to| Instruction::Spread { to, from, strides, copy })
                } else {
                    // Each tile of the pass needs the same rows, or fewer of them.
                    let to = self.register(level, wide.size());
                    self.registers[to].pinned = true;
                    self.stage().invariants.push(Instruction::Spread { to, from, strides, copy });
                    to
                }
            }
            StepOp::Reduce(..) => unreachable!("a reduction is finished before its stage"),
        };
        self.known[index] = Some(register);
        register
    }

    /// A new register with a step in its own dtype, which for a half is narrower than its value's.
    fn stored_value(&mut self, index: usize) -> Reg {
        let step = self.kernel.steps[index];
        let (level, dtype) = (step.level, step.dtype);
        match step.op {
            StepOp::Load(input) => self.load(input, level, dtype),
            StepOp::Gather { input, axis, index, rule } => {
                let (index, from) = (self.indices(index), self.access(input, level, dtype));
                let layout = &self.inputs[input].layout;
                let axis = (layout.shape[axis], layout.strides[axis]);
                self.define(level, dtype, |to| Instruction::Gather { to, from, index, axis, rule })
            }
            StepOp::Cast(a) => {
                let (a, from) = (self.value(a), self.kernel.steps[a].dtype.widened());
                if from == dtype {
                    // A real copy: a pointer into an input would not survive a store over it.
                    return self.call(level, dtype, loops::cast(from, dtype), &[a]);
                }
                let via = match (from, dtype) {
                    (DType::F64, DType::F16 | DType::BF16) => from,
                    _ => dtype.widened(),
                };
                let a = self.convert(level, a, from, via);
                self.convert(level, a, via, dtype)
            }
            _ => {
                let wide = self.value(index);
                self.convert(level, wide, dtype.widened(), dtype)
            }
        }
    }

    fn indices(&mut self, index: usize) -> Indices {
        if let Step { op: StepOp::Load(input), level, dtype } = self.kernel.steps[index]
            && let access @ Access { strides: [_, 0], .. } = self.access(input, level, dtype)
        {
            return Indices::ByRow(access);
        }
        Indices::Each(self.value(index))
    }

    /// One loop for a sum whose term is something times a scalar, as in every optimizer's update.
    fn add_scaled(&mut self, level: Level, op: BinaryOp, a: usize, b: usize) -> Option<Reg> {
        let orders = match op {
            BinaryOp::Add => &[(a, b), (b, a)][..],
            BinaryOp::Sub => &[(a, b)],
            _ => return None,
        };
        for &(base, term) in orders {
            let Step { op: StepOp::Binary(BinaryOp::Mul, x, y), dtype, .. } =
                self.kernel.steps[term]
            else {
                continue;
            };
            if !dtype.is_float() || self.known[term].is_some() || self.is_single(base) {
                continue;
            }
            if let Some((scaled, scale)) =
                [(x, y), (y, x)].into_iter().find(|&(_, scale)| self.is_single(scale))
            {
                let inputs = [self.value(base), self.value(scaled), self.single(scale)];
                let function = loops::add_scaled(op == BinaryOp::Sub, dtype.widened());
                let sum = self.call(level, dtype.widened(), function, &inputs);
                return Some(self.meaning(sum, dtype.widened(), Meaning::AddScaled(op)));
            }
        }
        None
    }

    fn binary(&mut self, level: Level, op: BinaryOp, a: usize, b: usize) -> Reg {
        let dtype = self.kernel.steps[a].dtype.widened();
        let (operands, inputs) = if self.is_single(b) {
            (Operands::ScalarRight, [self.value(a), self.single(b)])
        } else if self.is_single(a) {
            (Operands::ScalarLeft, [self.single(a), self.value(b)])
        } else {
            (Operands::Vectors, [self.value(a), self.value(b)])
        };
        if op.can_fail(dtype) {
            self.emit(level, Instruction::CheckExponent { from: inputs[1], size: dtype.size() });
        }
        let result =
            self.call(level, op.result(dtype), loops::binary(op, dtype, operands), &inputs);
        self.meaning(result, dtype, Meaning::Binary(op))
    }

    /// The loads that a step multiplies, if a sum can read them where they lie. It then does not
    /// wait for memory in one loop and add in another.
    fn factors(&self, index: usize) -> Option<[usize; 2]> {
        let (steps, tiling) = (&self.kernel.steps, self.tiling);
        let Step {
            op: StepOp::Binary(BinaryOp::Mul, a, b), dtype: DType::F32 | DType::F64, ..
        } = steps[index]
        else {
            return None;
        };
        let factors = match steps[a].op {
            StepOp::Cast(narrow) if a == b && steps[narrow].dtype == DType::F32 => [narrow; 2],
            _ => [a, b],
        };
        let is_in_place = |&step: &usize| match steps[step].op {
            StepOp::Load(input) => is_run(tiling.strides[input], [tiling.height, tiling.width]),
            _ => false,
        };
        (self.known[index].is_none() && factors.iter().all(is_in_place)).then_some(factors)
    }

    /// If the step is a reduction, folds its operand into accumulators during this stage's pass.
    fn start_reduction(&mut self, index: usize) -> Option<(Reg, DType)> {
        let StepOp::Reduce(op, operand) = self.kernel.steps[index].op else { return None };
        let dtype = self.kernel.steps[index].dtype.widened();
        let accumulator = loops::accumulator(op, dtype);
        let (from, fold) = match (self.tiling.folding, self.factors(operand)) {
            (Folding::Columns, _) => ([self.value(operand); 2], loops::fold_columns(op, dtype)),
            (_, Some(factors)) if op == ReduceOp::Sum => {
                let fold = loops::sum_products(dtype, self.kernel.steps[factors[0]].dtype);
                (factors.map(|factor| self.value(factor)), fold)
            }
            _ => ([self.value(operand); 2], loops::fold_rows(op, dtype, self.tiling.min_width)),
        };
        let size = accumulator.size();
        let total = self.register(Level::Row, size);
        self.emit(Level::Element, Instruction::Fold { total, from, fold });
        self.stage().totals.push(Total {
            register: total,
            size,
            identity: op.identity(accumulator).bits(),
            fill: copier(size),
            merge: loops::fold_columns(op, accumulator),
        });
        Some((total, accumulator))
    }

    fn finish_reduction(&mut self, index: usize, (total, accumulator): (Reg, DType)) {
        let dtype = self.kernel.steps[index].dtype.widened();
        self.known[index] =
            Some(self.call(Level::Row, dtype, loops::cast(accumulator, dtype), &[total]));
    }

    /// Computes an output, and gives the instruction that stores it.
    fn store(&mut self, output: usize, index: usize) -> (Level, Instruction) {
        let step = self.kernel.steps[index];
        let is_half = step.dtype != step.dtype.widened();
        let from = if is_half { self.stored_value(index) } else { self.value(index) };
        let to = self.access(self.tiling.first_output + output, step.level, step.dtype);
        if !self.registers[from].pinned {
            self.registers[from].output = Some(to);
        }
        (step.level, Instruction::Store { to, from })
    }
}
