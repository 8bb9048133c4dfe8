//! Finding the runs among a kernel's instructions.

use burnish_ir::{BinaryOp, Level, UnaryOp};

use super::super::instruction::{Instruction, Meaning, Reg, Register, Stage};
use super::super::tiling::Tiling;
use super::{Arithmetic, Comparison, Operand, Operation, Run, Value};

/// A smaller tile, or a narrower one, is not worth the call.
const MIN_ELEMENTS: usize = 32;
const MIN_WIDTH: usize = 4;

/// What is known of a register.
#[derive(Clone, Copy)]
enum Origin {
    Other,
    /// It is a copy of what a run can read in place.
    Operand(Operand),
    Comparison(Comparison, [Reg; 2]),
}

struct Selector<'a> {
    registers: &'a [Register],
    origins: Vec<Origin>,
    /// For each register, how many instructions read it.
    readers: Vec<usize>,
    tiling: &'a Tiling,
    reduces: bool,
}

/// Puts runs in the place of the instructions that they can do. `None` means that there was no
/// memory for their code, and that the stages are spoiled.
pub fn gather(stages: &mut [Stage], registers: &[Register], tiling: &Tiling) -> Option<()> {
    let mut code = stages.iter().flat_map(|stage| &stage.elements);
    let is_large = tiling.height * tiling.width >= MIN_ELEMENTS && tiling.width >= MIN_WIDTH;
    if !(is_large && code.any(|it| matches!(it, Instruction::Call { .. })) && super::is_on()) {
        return Some(());
    }
    let (origins, readers) = (vec![Origin::Other; registers.len()], vec![0; registers.len()]);
    let reduces = stages.iter().any(|stage| !stage.totals.is_empty());
    let mut selector = Selector { registers, origins, readers, tiling, reduces };
    for stage in stages.iter() {
        stage.invariants.iter().chain(&stage.elements).for_each(|it| selector.note(it));
    }
    for stage in stages.iter_mut() {
        stage.elements = selector.pass(std::mem::take(&mut stage.elements))?;
    }

    // What only the runs needed is no longer computed.
    let mut is_read = vec![false; registers.len()];
    let lists = stages.iter_mut().rev().flat_map(|it| [&mut it.elements, &mut it.invariants]);
    for list in lists {
        list.reverse();
        list.retain(|instruction| {
            let (written, read) = instruction.registers();
            let is_idle =
                |&it: &Reg| !is_read[it] && !matches!(selector.origins[it], Origin::Other);
            let is_live = !written.first().is_some_and(is_idle);
            read.iter().for_each(|&register| is_read[register] |= is_live);
            is_live
        });
        list.reverse();
    }
    Some(())
}

fn arithmetic(op: BinaryOp) -> Option<Arithmetic> {
    Some(match op {
        BinaryOp::Add => Arithmetic::Add,
        BinaryOp::Sub => Arithmetic::Sub,
        BinaryOp::Mul => Arithmetic::Mul,
        BinaryOp::Div => Arithmetic::Div,
        BinaryOp::Min => Arithmetic::Min,
        BinaryOp::Max => Arithmetic::Max,
        _ => return None,
    })
}

fn comparison(op: BinaryOp) -> Option<Comparison> {
    Some(match op {
        BinaryOp::Eq => Comparison::Equal,
        BinaryOp::Ne => Comparison::Unequal,
        BinaryOp::Lt => Comparison::Less,
        BinaryOp::Le => Comparison::AtMost,
        _ => return None,
    })
}

impl Selector<'_> {
    fn note(&mut self, instruction: &Instruction) {
        match *instruction {
            Instruction::Load { to, from } | Instruction::Point { to, from }
                if from.size == 4 && matches!(from.strides[1], 0 | 1) =>
            {
                self.origins[to] = Origin::Operand(Operand::Stream(from));
            }
            Instruction::Spread { to, from, strides, .. } if self.registers[to].size == 4 => {
                self.origins[to] = Origin::Operand(Operand::Spread(from, strides));
            }
            Instruction::Call { to, meaning: Meaning::Binary(op), inputs: [a, b, _], .. }
                if let Some(how) = comparison(op) =>
            {
                self.origins[to] = Origin::Comparison(how, [a, b]);
            }
            _ => {}
        }
        // A run may compare again, and so counts as a reader of what has been compared.
        for register in instruction.registers().1.iter().copied().chain(self.compared(instruction))
        {
            self.readers[register] += 1;
        }
    }

    /// What a selection's condition compares.
    fn compared(&self, instruction: &Instruction) -> impl Iterator<Item = Reg> + use<> {
        let compared = match *instruction {
            Instruction::Call { meaning: Meaning::Select, inputs: [condition, ..], .. }
                if let Origin::Comparison(_, compared) = self.origins[condition] =>
            {
                Some(compared)
            }
            _ => None,
        };
        compared.into_iter().flatten()
    }

    fn is_simple(&self, instruction: &Instruction) -> bool {
        let Instruction::Call { meaning, .. } = *instruction else { return false };
        match meaning {
            Meaning::Unary(op) => {
                matches!(op, UnaryOp::Neg | UnaryOp::Abs | UnaryOp::Relu | UnaryOp::Sqrt)
            }
            Meaning::Binary(op) => arithmetic(op).is_some(),
            Meaning::AddScaled(_) => true,
            Meaning::Select => self.compared(instruction).next().is_some(),
            Meaning::Other => false,
        }
    }

    /// Sorts a pass into layers. Simple steps go in the odd ones, so that their runs are long.
    fn pass(&self, code: Vec<Instruction>) -> Option<Vec<Instruction>> {
        let (stores, code): (Vec<_>, Vec<_>) =
            code.into_iter().partition(|it| matches!(it, Instruction::Store { .. }));
        let (mut layers, mut layer_of) = (Vec::<Vec<_>>::new(), vec![0usize; self.registers.len()]);
        for instruction in code {
            let (is_simple, (written, read)) =
                (self.is_simple(&instruction), instruction.registers());
            let skipped = self.compared(&instruction).count() / 2;
            let read = read[skipped..].iter().copied().chain(self.compared(&instruction));
            let earliest = read.map(|register| layer_of[register]).max().unwrap_or(0);
            let layer = if is_simple { earliest | 1 } else { earliest.next_multiple_of(2) };
            written.iter().for_each(|&register| layer_of[register] = layer);
            layers.resize_with(layers.len().max(layer + 1), Vec::new);
            layers[layer].push(instruction);
        }
        // An output may lie over an input, so a run stores only if nothing after it reads one.
        let last = layers.len().saturating_sub(1).saturating_sub(layers.len() % 2);
        let is_last = last % 2 == 1 && (self.reduces || layers.len() == last + 1);
        let source = |store: &Instruction| store.registers().1[0];
        let may_store = is_last && stores.iter().all(|it| !self.is_loaded(source(it)));
        let (own, others): (Vec<_>, Vec<_>) = stores.into_iter().partition(|store| {
            let fits = matches!(store, Instruction::Store { to, .. } if to.strides[1] == 1);
            may_store && fits && layer_of[source(store)] == last
        });
        if may_store {
            layers[last].extend(own);
        }

        let mut code = Vec::new();
        for (number, layer) in layers.into_iter().enumerate() {
            if number % 2 == 0 { code.extend(layer) } else { self.runs(&layer, &mut code)? }
        }
        code.extend(others);
        Some(code)
    }

    fn is_loaded(&self, register: Reg) -> bool {
        matches!(self.origins[register], Origin::Operand(Operand::Stream(_)))
    }

    /// As few runs as the processor's registers allow.
    fn runs(&self, steps: &[Instruction], code: &mut Vec<Instruction>) -> Option<()> {
        if steps.is_empty() {
            return Some(());
        } else if let Some(run) = self.run(steps) {
            code.push(Instruction::Run(Box::new(run)));
            return Some(());
        }
        let (first, second) = (steps.len() > 1).then(|| steps.split_at(steps.len() / 2))?;
        self.runs(first, code).and_then(|()| self.runs(second, code))
    }

    fn run(&self, steps: &[Instruction]) -> Option<Run> {
        let mut run =
            Draft { selector: self, operations: vec![], operands: vec![], values: vec![] };
        let mut outside = self.readers.clone();
        for step in steps {
            let read = step.registers().1.iter().copied().chain(self.compared(step));
            read.for_each(|register| outside[register] -= 1);
        }
        // A comparison that only this run's selections read will not be made on its own.
        for (register, origin) in self.origins.iter().enumerate() {
            if let Origin::Comparison(_, [a, b]) = *origin
                && outside[register] == 0
            {
                [a, b, b].into_iter().for_each(|compared| outside[compared] -= 1);
            }
        }
        for step in steps {
            match *step {
                Instruction::Call { to, meaning, inputs, .. } => {
                    let value = run.compute(meaning, inputs);
                    run.values.push((to, value));
                    if outside[to] > 0 {
                        run.store(value, Operand::Target(to));
                    }
                }
                Instruction::Store { to, from } => {
                    let value = run.value(from);
                    run.store(value, Operand::Stream(to));
                }
                _ => unreachable!("only those are simple"),
            }
        }
        let moves_on = |&at: &usize| match run.operands[at] {
            Operand::Stream(it) => it.strides[1] == 1 && !self.tiling.repeats[it.stream],
            _ => false,
        };
        let streams = (0..run.operands.len()).filter(moves_on).filter(|_| self.tiling.is_long());
        run.operations.extend(streams.map(Operation::Prefetch));
        Run::new(&run.operations, run.operands)
    }
}

struct Draft<'a> {
    selector: &'a Selector<'a>,
    operations: Vec<Operation>,
    operands: Vec<Operand>,
    values: Vec<(Reg, Value)>,
}

impl Draft<'_> {
    fn push(&mut self, operation: Operation) -> Value {
        self.operations.push(operation);
        Value::Result(self.operations.len() - 1)
    }

    fn operand(&mut self, operand: Operand) -> Value {
        self.operands.push(operand);
        Value::Operand(self.operands.len() - 1)
    }

    fn store(&mut self, value: Value, to: Operand) {
        self.operands.push(to);
        self.push(Operation::Store([value], self.operands.len() - 1));
    }

    fn value(&mut self, register: Reg) -> Value {
        if let Some(&(_, value)) = self.values.iter().find(|(own, _)| *own == register) {
            return value;
        }
        let Selector { origins, registers, .. } = self.selector;
        let value = self.operand(match origins[register] {
            Origin::Operand(operand) => operand,
            _ if registers[register].level == Level::Row => Operand::Spread(register, [0, 0]),
            _ => Operand::Tile(register),
        });
        self.values.push((register, value));
        value
    }

    fn compute(&mut self, meaning: Meaning, [a, b, c]: [Reg; 3]) -> Value {
        let mut with = |how, constant| {
            Operation::Binary(how, [self.operand(Operand::Constant(constant)), self.value(a)])
        };
        let operation = match meaning {
            Meaning::Unary(UnaryOp::Neg) => with(Arithmetic::Xor, &0x8000_0000),
            Meaning::Unary(UnaryOp::Abs) => with(Arithmetic::And, &0x7FFF_FFFF),
            Meaning::Unary(UnaryOp::Relu) => with(Arithmetic::Greatest, &0),
            Meaning::Unary(UnaryOp::Sqrt) => Operation::Sqrt([self.value(a)]),
            Meaning::Binary(op) if let Some(how) = arithmetic(op) => {
                Operation::Binary(how, [a, b].map(|it| self.value(it)))
            }
            Meaning::AddScaled(op) if let Some(how) = arithmetic(op) => {
                let term = Operation::Binary(Arithmetic::Mul, [b, c].map(|it| self.value(it)));
                Operation::Binary(how, [self.value(a), self.push(term)])
            }
            Meaning::Select if let Origin::Comparison(how, [x, y]) = self.selector.origins[a] => {
                Operation::Choose(how, [x, y, b, c].map(|it| self.value(it)))
            }
            _ => unreachable!("it is not simple"),
        };
        self.push(operation)
    }
}
