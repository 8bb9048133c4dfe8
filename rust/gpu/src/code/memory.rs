//! What a kernel can read and write.

use burnish_ir::{DType, Layout};

use super::var::Term;
use super::{Binding, Id, Instruction, Place, Source, Var, emit, offset, statement, with};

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
pub struct Shared(Var);

impl Shared {
    /// With `tf32`, it rounds the float32 that it is given to what tensor cores take.
    pub fn new(dtype: DType, len: usize, tf32: bool) -> Shared {
        Shared(emit(Instruction::Shared { len, tf32 }, dtype))
    }

    fn at(self, index: Var) -> Place {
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
    index: usize,
    element: DType,
    first: Var,
}

impl Buffer {
    /// Holds unsigned integers of the size of `dtype`, so that operands of different dtypes can
    /// be one buffer.
    pub fn new(source: Source, dtype: DType, layout: &Layout) -> Buffer {
        Buffer::declare(source, dtype.bits(), false, layout)
    }

    pub fn atomic(source: Source, dtype: DType, layout: &Layout) -> Buffer {
        Buffer::declare(source, dtype, true, layout)
    }

    fn declare(source: Source, element: DType, atomic: bool, layout: &Layout) -> Buffer {
        let index = with(|draft| {
            draft.code.buffers.push((element, atomic));
            draft.bindings.push(Binding {
                source,
                written: false,
                element_size: element.size(),
                offset: layout.offset,
                span: layout.span(),
                parameter: draft.parameters.len(),
            });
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
        statement(Instruction::Store(self.at(index, true), value.of(self.element).id));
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

/// Which factor of a product.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Side {
    Left,
    Right,
}

/// A piece of a matrix that 32 threads hold for a tensor core: 16 by 16 of a result, or 16 by a
/// depth of 8 of a factor.
#[derive(Clone, Copy)]
pub struct Fragment(Id);

impl Fragment {
    pub const THREADS: usize = 32;
    pub const SIDE: usize = 16;
    pub const DEPTH: usize = 8;

    pub fn zeros() -> Fragment {
        Fragment(emit(Instruction::Accumulator, DType::F32).id)
    }

    /// From memory in which each step of depth is `stride` further.
    pub fn factor(side: Side, from: Shared, index: Var, stride: usize) -> Fragment {
        let stride = stride.of(DType::U32).id;
        Fragment(emit(Instruction::Factor(side, from.at(index), stride), DType::F32).id)
    }

    pub fn accumulate(self, left: Fragment, right: Fragment) {
        statement(Instruction::Accumulate(self.0, left.0, right.0));
    }

    /// To memory in which each row is `stride` further.
    pub fn unload(self, to: Shared, index: Var, stride: usize) {
        statement(Instruction::Unload(self.0, to.at(index), stride.of(DType::U32).id));
    }
}
