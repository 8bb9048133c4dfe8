//! Device memory that is read and written in *runs* of neighbouring elements, an access for each.
//!
//! An access has to be aligned to its size. The kernel sees to that for its indices. Whether an
//! operand's first element is aligned shows only at a launch, which otherwise takes a variant that
//! moves that operand's elements one by one.

use burnish_ir::{DType, Layout};

use super::{Buffer, BufferType, Instruction, Source, Term, Var, emit, select, with};

/// In bytes.
pub const WIDEST_ACCESS: usize = 16;

impl BufferType {
    /// What an access is made of. Elements are packed into 32 bits, the first of them lowest.
    pub(super) fn word(self) -> DType {
        match (self.element.size(), self.element.size() * self.run) {
            (8, _) | (_, 1) => self.element,
            (_, 2) => DType::U16,
            _ => DType::U32,
        }
    }

    pub(super) fn words(self) -> usize {
        self.element.size() * self.run / self.word().size()
    }
}

#[derive(Clone, Copy)]
pub struct Packed {
    buffer: Buffer,
    ty: BufferType,
}

impl Packed {
    /// Every index and length will be a multiple of `run`, which is a power of two.
    pub fn new(source: Source, dtype: DType, layout: &Layout, run: usize) -> Packed {
        let run = run.min(WIDEST_ACCESS / dtype.size());
        let ty = BufferType { element: dtype.bits(), is_atomic: false, run };
        Packed { buffer: Buffer::declare(source, ty, layout), ty }
    }

    /// The words that hold `len` elements, which begin `skipped` after `index`.
    pub fn load_words(self, index: Var, skipped: usize, len: usize) -> Vec<Var> {
        let (index, word) = (self.buffer.first + index, self.ty.word());
        let access = |nth| {
            let all = emit(Instruction::LoadWords(self.buffer.index, index.id, nth), word);
            (0..self.ty.words()).map(move |at| emit(Instruction::Word(all.id, at), word))
        };
        (skipped / self.ty.run..(skipped + len) / self.ty.run).flat_map(access).collect()
    }

    /// That of the run at `index`. No variant makes up for an operand that is not aligned.
    pub(super) fn address(self, index: Var) -> Var {
        with(|draft| draft.bindings[self.buffer.index].needs_alignment = true);
        emit(Instruction::Address(self.buffer.index, (self.buffer.first + index).id), DType::U64)
    }

    /// The bits of `len` elements from `index` on.
    pub fn load(self, index: Var, len: usize) -> Vec<Var> {
        self.split(self.load_words(index, 0, len).into_iter())
    }

    /// The same if `valid`, and otherwise zeros, whatever `index` is.
    pub fn load_if(self, valid: Var, index: Var, len: usize) -> Vec<Var> {
        self.split(self.load_words_if(valid, index, len).into_iter())
    }

    /// The words that hold those.
    pub fn load_words_if(self, valid: Var, index: Var, len: usize) -> Vec<Var> {
        let words = self.load_words(select(valid, index, 0), 0, len);
        words.into_iter().map(|word| select(valid, word, 0)).collect()
    }

    /// The bits of the elements in `words`.
    pub fn split(self, words: impl Iterator<Item = Var>) -> Vec<Var> {
        let element = self.buffer.element;
        let split = |word: Var| {
            let shifts = (0..8 * word.dtype.size()).step_by(8 * element.size());
            shifts.map(move |shift| if shift == 0 { word } else { word >> shift }.to(element))
        };
        words.flat_map(split).collect()
    }

    pub fn store_words(self, index: Var, words: &[Var]) {
        let index = self.buffer.first + index;
        for (nth, words) in words.chunks(self.ty.words()).enumerate() {
            let words = std::array::from_fn(|at| Some(words.get(at)?.of(self.ty.word()).id));
            self.buffer.write(Instruction::StoreWords(self.buffer.index, index.id, nth, words));
        }
    }

    pub fn store(self, index: Var, bits: &[Var]) {
        let (word, size) = (self.ty.word(), self.buffer.element.size());
        let join = |bits: &[Var]| {
            let later = bits.iter().enumerate().skip(1);
            later.fold(bits[0].to(word), |all, (at, bits)| all | bits.to(word) << (8 * size * at))
        };
        self.store_words(index, &bits.chunks(word.size() / size).map(join).collect::<Vec<_>>());
    }
}
