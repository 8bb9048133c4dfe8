//! What a kernel can read and write.

use burnish_ir::{DType, Layout};

use super::var::Term;
use super::{
    Binding, BufferType, Instruction, Narrow, Place, Source, Var, emit, offset, statement, when,
    with,
};

/// A thread's own variable.
#[derive(Clone, Copy)]
pub struct Local(Var);

impl Local {
    pub fn new(value: Var) -> Local {
        let local = Local(emit(Instruction::Local, value.dtype));
        local.set(value);
        local
    }

    pub fn get(self) -> Var {
        emit(Instruction::Load(Place::Local(self.0.id)), self.0.dtype)
    }

    pub fn set(self, value: Var) {
        statement(Instruction::Store(Place::Local(self.0.id), self.0.like(value).id));
    }
}

/// An array that a group's threads share.
#[derive(Clone, Copy)]
pub struct Shared(pub(super) Var);

impl Shared {
    /// A `narrow` one is read only by tensor cores. It rounds the float32 that it is given, and
    /// takes a uint16 as the bits of a half.
    pub fn new(dtype: DType, len: usize, narrow: Option<Narrow>) -> Shared {
        Shared(emit(Instruction::Shared { len, narrow }, dtype))
    }

    pub(super) fn at(self, index: Var) -> Place {
        Place::Shared(self.0.id, index.id)
    }

    pub fn load(self, index: Var) -> Var {
        emit(Instruction::Load(self.at(index)), self.0.dtype)
    }

    pub fn store(self, index: Var, value: Var) {
        statement(Instruction::Store(self.at(index), self.0.like(value).id));
    }
}

/// Device memory, indexed from an operand's first element.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub(super) index: usize,
    pub(super) element: DType,
    pub(super) first: Var,
}

impl Buffer {
    /// Holds unsigned integers of the size of `dtype`, so that operands of different dtypes can
    /// be one buffer.
    pub fn new(source: Source, dtype: DType, layout: &Layout) -> Buffer {
        Buffer::declare(
            source,
            BufferType { element: dtype.bits(), is_atomic: false, run: 1 },
            layout,
        )
    }

    pub fn atomic(source: Source, dtype: DType, layout: &Layout) -> Buffer {
        Buffer::declare(source, BufferType { element: dtype, is_atomic: true, run: 1 }, layout)
    }

    pub(super) fn declare(source: Source, ty: BufferType, layout: &Layout) -> Buffer {
        let BufferType { element, run, .. } = ty;
        let index = with(|draft| {
            let binding = Binding::new(source, element, layout, draft.parameters.len());
            draft.code.buffers.push(ty);
            draft.bindings.push(Binding { run, ..binding });
            draft.bindings.len() - 1
        });
        Buffer { index, element, first: offset(0) }
    }

    fn at(self, index: Var, writes: bool) -> Place {
        with(|draft| draft.bindings[self.index].written |= writes);
        Place::Buffer(self.index, (self.first + index).id)
    }

    pub fn load(self, index: Var) -> Var {
        emit(Instruction::Load(self.at(index, false)), self.element)
    }

    pub fn store(self, index: Var, value: Var) {
        self.write(Instruction::Store(self.at(index, true), value.of(self.element).id));
    }

    pub(super) fn write(self, store: Instruction) {
        let condition = with(|draft| {
            draft.bindings[self.index].written = true;
            let (sources, condition) = draft.guard.as_ref()?;
            sources.contains(&draft.bindings[self.index].source).then_some(*condition)
        });
        match condition {
            Some(condition) => when(condition, || statement(store)),
            None => statement(store),
        }
    }

    /// Adds `value` to an atomic buffer of unsigned integers that hold its bits.
    pub fn add_by_exchange(self, index: Var, value: Var) {
        let (guess, again) = (Local::new(0.of(self.element)), Local::new(index.eq(index)));
        statement(Instruction::While(again.0.id));
        let old = guess.get();
        let new = (old.bitcast(value.dtype) + value).bits();
        let seen = emit(
            Instruction::AtomicCompareSwap(self.at(index, true), old.id, new.id),
            self.element,
        );
        guess.set(seen);
        again.set(seen.ne(old));
        statement(Instruction::End);
    }

    pub fn add(self, index: Var, value: Var) {
        emit(Instruction::AtomicAdd(self.at(index, true), value.of(self.element).id), self.element);
    }

    /// For unsigned integers.
    pub fn raise(self, index: Var, value: Var) {
        emit(Instruction::AtomicMax(self.at(index, true), value.of(self.element).id), self.element);
    }

    /// Returns what was there.
    pub fn swap(self, index: Var, value: Var) -> Var {
        emit(Instruction::AtomicSwap(self.at(index, true), value.of(self.element).id), self.element)
    }
}
