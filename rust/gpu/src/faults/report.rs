//! The record of the first bad index or exponent, as kernels write it and the host reads it.

use burnish_ir::{BinaryOp, DType, Error, IndexRule, Layout};
use parking_lot::Mutex;

use crate::code::{Buffer, Source, Term, Var, parameter, select, when, word};

/// The record's 32-bit words: a flag, the kind of fault, the value and the axis's size.
const WORDS: usize = 6;
pub const RECORD_BYTES: usize = 4 * WORDS;

/// Every kind of fault that some kernel reports. There is one for each operation that indexes.
static KINDS: Mutex<Vec<Fault>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Index(IndexRule),
    Power,
}

impl Fault {
    fn number(self) -> usize {
        let mut kinds = KINDS.lock();
        kinds.iter().position(|&kind| kind == self).unwrap_or_else(|| {
            kinds.push(self);
            kinds.len() - 1
        })
    }
}

/// The error in a record, if it holds one.
pub fn read(record: &[u8]) -> Option<Error> {
    let [header, value, size]: [u64; 3] = bytemuck::pod_read_unaligned(&record[..RECORD_BYTES]);
    (header != 0).then(|| match KINDS.lock()[(header >> 32) as usize] {
        Fault::Index(rule) => rule.out_of_range(value as i64, size as usize),
        Fault::Power => BinaryOp::negative_power(value as i64),
    })
}

/// Whether the record holds a fault, in a kernel that reports none.
pub fn has_fault() -> Var {
    Buffer::new(Source::Faults, DType::U32, &Layout::contiguous(&[WORDS])).load(0.of(word())).ne(0)
}

/// The position that the int64 `index` names on an axis of `len` elements, and whether there is
/// one. If not, the position is 0.
pub fn position(rule: IndexRule, index: Var, len: Var) -> (Var, Var) {
    let position = index.bits();
    let position =
        if rule.wraps { select(index.lt(0), position + len, position) } else { position };
    let found = position.lt(len);
    (select(found, position.to(word()), 0), found)
}

/// The record, in the kernel that is being written.
pub struct Reporter(Buffer);

impl Reporter {
    pub fn new() -> Reporter {
        Reporter(Buffer::atomic(Source::Faults, DType::U32, &Layout::contiguous(&[WORDS])))
    }

    /// `value` and `size` have 64 bits.
    pub fn report(&self, condition: Var, fault: Fault, value: Var, size: Var) {
        let write = |at: usize, value: Var| self.0.swap(at.of(word()), value.to(DType::U32));
        when(condition, || {
            // Only the thread that raises the flag fills in the rest.
            when(write(0, 1.of(DType::U32)).eq(0), || {
                write(1, parameter(fault.number() as u64, DType::U32));
                for (at, number) in [(2, value.bits()), (4, size)] {
                    write(at, number);
                    write(at + 1, number >> 32);
                }
            });
        });
    }

    /// As [`position`], and reports a `counted` index that names none.
    pub fn locate(&self, rule: IndexRule, index: Var, len: usize, counted: Var) -> (Var, Var) {
        let len = parameter(len as u64, DType::U64);
        let (position, found) = position(rule, index, len);
        self.report(counted & !found, Fault::Index(rule), index, len);
        (position, found)
    }
}
