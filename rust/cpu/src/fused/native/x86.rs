//! Machine code for a loop over a tile, in AVX2 or AVX-512.
//!
//! The function's one argument points at a [`Header`], which an address and a pitch in bytes for each
//! operand follow.

use super::{Arithmetic, Comparison, Operation, Value};

#[repr(C)]
pub struct Header {
    pub rows: usize,
    /// How many of a row's elements fill whole vectors.
    pub whole: usize,
    /// The lanes of the rest: a bit for each with AVX-512, and otherwise a word.
    pub rest: [u32; 8],
}

const RAX: u8 = 0;
const RCX: u8 = 1;
const RDI: u8 = 7;
/// The general registers that hold operands' addresses. The function has to restore the last six.
const POINTERS: [u8; 10] = [8, 9, 10, 11, 3, 5, 12, 13, 14, 15];
/// The first vector registers hold what one operation reads from memory, and its steps.
const SPARE: u8 = 4;
/// With AVX2, the last vector register selects the lanes of a partial vector.
const LANES: u8 = 15;

/// An opcode's map, its prefix, and itself.
type Opcode = (u8, u8, u8);
const LOAD: Opcode = (1, 0, 0x10);
const STORE: Opcode = (1, 0, 0x11);
const BROADCAST: Opcode = (2, 1, 0x18);
const MASKED_LOAD: Opcode = (2, 1, 0x2C);
const MASKED_STORE: Opcode = (2, 1, 0x2E);
const COMPARE: Opcode = (1, 0, 0xC2);
const BLEND_BY_VECTOR: Opcode = (3, 1, 0x4A);
const BLEND_BY_MASK: Opcode = (2, 1, 0x65);

#[derive(Clone, Copy)]
enum Place {
    Register(u8),
    /// At an address in a general register, plus a number, and perhaps plus the column.
    Memory {
        base: u8,
        offset: usize,
        is_indexed: bool,
    },
}

struct Assembler<'a> {
    code: Vec<u8>,
    is_wide: bool,
    /// For each operand, whether it runs along a row, and does not repeat one element.
    is_vector: &'a [bool],
    /// For each operand, the general register with its address, or the vector one with its element.
    held: Vec<Option<u8>>,
    /// The vector register of each operation's result.
    results: Vec<u8>,
}

/// `None` if the values in between do not fit in the registers.
pub fn assemble(
    operations: &[Operation],
    strides: &[[isize; 2]],
    is_wide: bool,
) -> Option<Vec<u8>> {
    let is_vector: &[bool] = &strides.iter().map(|&[_, across]| across == 1).collect::<Vec<_>>();
    let moves_down = |at: usize| strides[at][0] != 0;
    let (results, unused) = allocate(operations, if is_wide { 32 } else { LANES })?;
    let (mut pointers, mut unused) = (POINTERS.into_iter(), unused);
    let held = is_vector.iter().map(|&it| if it { pointers.next() } else { unused.next() });
    let mut it = Assembler { code: Vec::new(), is_wide, is_vector, held: held.collect(), results };
    let held = it.held.clone().into_iter().enumerate();
    let (pointers, elements): (Vec<_>, Vec<_>) =
        held.filter_map(|(at, held)| Some((at, held?))).partition(|&(at, _)| is_vector[at]);
    let saved = &POINTERS[4..pointers.len().max(4)];
    let rest = argument(std::mem::offset_of!(Header, rest));

    saved.iter().for_each(|&register| it.code.extend([0x40 | register >> 3, 0x50 | register & 7]));
    pointers.iter().for_each(|&(at, register)| it.general(0x8B, register, address(at)));
    it.general(0x8B, 6, argument(0)); // mov rsi, rows
    it.general(0x8B, 2, argument(8)); // mov rdx, whole
    match is_wide {
        true => it.with_operand(&[0xC5, 0xF8, 0x90], 1, rest), // kmovw k1, rest
        false => it.vector(LOAD, [LANES, 0], rest, 0),
    }

    let (of_rows, uniform): (Vec<_>, Vec<_>) =
        elements.into_iter().partition(|&(at, _)| moves_down(at));
    uniform.iter().for_each(|&(at, register)| it.load(register, at, false));
    let row = it.code.len();
    of_rows.iter().for_each(|&(at, register)| it.load(register, at, false));
    it.code.extend([0x31, 0xC9, 0x48, 0x85, 0xD2]); // xor ecx, ecx; test rdx, rdx
    let start = it.jump(0x84, 0); // jz
    it.body(operations, false);
    it.code.extend([0x48, 0x83, 0xC1, if is_wide { 16 } else { 8 }]); // add rcx, lanes
    it.code.extend([0x48, 0x39, 0xD1]); // cmp rcx, rdx
    it.jump(0x82, start); // jb
    it.land(start);
    it.with_operand(&[0x83], 7, rest); // cmp rest, 0
    it.code.push(0);
    let start = it.jump(0x84, 0); // jz
    it.body(operations, true);
    it.land(start);
    for (at, held) in it.held.clone().into_iter().enumerate().filter(|&(at, _)| moves_down(at)) {
        let pitch = argument(size_of::<Header>() + 16 * at + 8);
        match held.filter(|_| is_vector[at]) {
            Some(register) => it.general(0x03, register, pitch), // add
            None => {
                it.general(0x8B, RAX, pitch);
                it.general(0x01, RAX, address(at)); // add to memory
            }
        }
    }
    it.code.extend([0x48, 0xFF, 0xCE]); // dec rsi
    it.jump(0x85, row); // jnz

    let pop = |&register: &u8| [0x40 | register >> 3, 0x58 | register & 7];
    it.code.extend(saved.iter().rev().flat_map(pop));
    it.code.extend([0xC5, 0xF8, 0x77, 0xC3]); // vzeroupper; ret
    Some(it.code)
}

/// A register below `end` for each result, which is free again after its last use, and those that
/// are never used.
fn allocate(operations: &[Operation], end: u8) -> Option<(Vec<u8>, std::ops::Range<u8>)> {
    let mut last_use: Vec<usize> = (0..operations.len()).collect();
    for (at, operation) in operations.iter().enumerate() {
        for value in operation.inputs() {
            if let Value::Result(result) = *value {
                last_use[result] = at;
            }
        }
    }
    let (mut results, mut free, mut unused) = (Vec::new(), Vec::new(), SPARE..end);
    for at in 0..operations.len() {
        results.push(free.pop().or_else(|| unused.next())?);
        free.extend((0..=at).filter(|&it| last_use[it] == at).map(|it| results[it]));
    }
    Some((results, unused))
}

fn argument(offset: usize) -> Place {
    Place::Memory { base: RDI, offset, is_indexed: false }
}

fn address(operand: usize) -> Place {
    argument(size_of::<Header>() + 16 * operand)
}

impl Place {
    /// The number whose high bits go into a prefix.
    fn number(self) -> u8 {
        let (Place::Register(number) | Place::Memory { base: number, .. }) = self;
        number
    }
}

impl Assembler<'_> {
    /// An instruction's `start`, and then the bytes that name a register and a place.
    fn with_operand(&mut self, start: &[u8], register: u8, place: Place) {
        self.code.extend(start);
        let register = (register & 7) << 3;
        match place {
            Place::Register(other) => self.code.push(0xC0 | register | other & 7),
            Place::Memory { base, offset, is_indexed } => {
                let index = if is_indexed { 0x80 | RCX << 3 } else { 0x20 };
                self.code.extend([0x84 | register, index | base & 7]);
                self.code.extend((offset as u32).to_le_bytes());
            }
        }
    }

    /// An instruction on 64 bits.
    fn general(&mut self, opcode: u8, register: u8, place: Place) {
        self.with_operand(
            &[0x48 | register >> 3 << 2 | place.number() >> 3, opcode],
            register,
            place,
        );
    }

    /// With AVX-512, `masking` is a mask register's number, and 0x80 to zero the other lanes.
    fn vector(&mut self, opcode: Opcode, [register, first]: [u8; 2], place: Place, masking: u8) {
        let ((map, prefix, opcode), other) = (opcode, place.number());
        let high = !(register >> 3 << 7 | other >> 4 << 6 | (other >> 3 & 1) << 5) & 0xE0;
        let middle = (!first & 15) << 3 | 4 | prefix;
        if self.is_wide {
            let (high, last) = (high | !register & 16 | map, masking | 0x40 | (!first & 16) >> 1);
            self.with_operand(&[0x62, high, middle, last, opcode], register, place);
        } else {
            self.with_operand(&[0xC4, high | map, middle, opcode], register, place);
        }
    }

    /// A conditional jump to `target`. It gives its own end, for [`Self::land`].
    fn jump(&mut self, condition: u8, target: usize) -> usize {
        let end = self.code.len() + 6;
        self.code.extend([0x0F, condition]);
        self.code.extend((target as i32 - end as i32).to_le_bytes());
        end
    }

    /// Has the jump that ends at `end` lead here.
    fn land(&mut self, end: usize) {
        let distance = (self.code.len() - end) as i32;
        self.code[end - 4..end].copy_from_slice(&distance.to_le_bytes());
    }

    fn elements(&mut self, operand: usize, offset: usize) -> Place {
        let is_indexed = self.is_vector[operand];
        let base = self.held[operand].filter(|_| is_indexed).unwrap_or_else(|| {
            self.general(0x8B, RAX, address(operand));
            RAX
        });
        Place::Memory { base, offset, is_indexed }
    }

    fn load(&mut self, to: u8, operand: usize, is_partial: bool) {
        let place = self.elements(operand, 0);
        match (self.is_vector[operand], is_partial, self.is_wide) {
            (false, ..) => self.vector(BROADCAST, [to, 0], place, 0),
            (true, false, _) => self.vector(LOAD, [to, 0], place, 0),
            (true, true, true) => self.vector(LOAD, [to, 0], place, 0x81),
            (true, true, false) => self.vector(MASKED_LOAD, [to, LANES], place, 0),
        }
    }

    /// The register that holds `value`, which is `spare` if it has to be loaded.
    fn fetch(&mut self, value: Value, spare: u8, is_partial: bool) -> u8 {
        match value {
            Value::Result(at) => self.results[at],
            Value::Operand(at) => {
                self.held[at].filter(|_| !self.is_vector[at]).unwrap_or_else(|| {
                    self.load(spare, at, is_partial);
                    spare
                })
            }
        }
    }

    /// `to = if a compares to b { x } else { y }`. It may write over the register 0.
    fn choose(&mut self, predicate: u8, to: u8, [a, b, x, y]: [u8; 4]) {
        self.vector(COMPARE, [if self.is_wide { 2 } else { 0 }, a], Place::Register(b), 0);
        self.code.push(predicate);
        if self.is_wide {
            self.vector(BLEND_BY_MASK, [to, y], Place::Register(x), 2);
        } else {
            self.vector(BLEND_BY_VECTOR, [to, y], Place::Register(x), 0);
            self.code.push(0);
        }
    }

    fn body(&mut self, operations: &[Operation], is_partial: bool) {
        for (at, operation) in operations.iter().enumerate() {
            let (to, mut read) = (self.results[at], [0; 4]);
            for (spare, &value) in (0..).zip(operation.inputs()) {
                read[spare as usize] = self.fetch(value, spare, is_partial);
            }
            let mut plain = |opcode, [to, a, b]: [u8; 3]| {
                self.vector((1, 0, opcode), [to, a], Place::Register(b), 0)
            };
            let [a, b, ..] = read;
            match *operation {
                Operation::Binary(how, _) => {
                    let opcode = match how {
                        Arithmetic::Add => 0x58,
                        Arithmetic::Sub => 0x5C,
                        Arithmetic::Mul => 0x59,
                        Arithmetic::Div => 0x5E,
                        Arithmetic::And => 0x54,
                        Arithmetic::Xor => 0x57,
                        Arithmetic::Min => 0x5D,
                        Arithmetic::Greatest | Arithmetic::Max => 0x5F,
                    };
                    plain(opcode, [to, a, b]);
                    if matches!(how, Arithmetic::Min | Arithmetic::Max) {
                        // The instruction passes a NaN on only from its second operand.
                        self.vector(LOAD, [1, 0], Place::Register(a), 0);
                        self.choose(3, to, [1, 1, 1, to]);
                    }
                }
                Operation::Sqrt(_) => plain(0x51, [to, 0, a]),
                Operation::Choose(how, _) => {
                    let predicate = match how {
                        Comparison::Equal => 0,
                        Comparison::Unequal => 4,
                        Comparison::Less => 0x11,
                        Comparison::AtMost => 0x12,
                    };
                    self.choose(predicate, to, read);
                }
                Operation::Store(_, operand) => {
                    let place = self.elements(operand, 0);
                    match is_partial && !self.is_wide {
                        true => self.vector(MASKED_STORE, [a, LANES], place, 0),
                        false => self.vector(STORE, [a, 0], place, is_partial.into()),
                    }
                }
                Operation::Prefetch(_) if is_partial => {}
                Operation::Prefetch(operand) => {
                    let place = self.elements(operand, crate::simd::PAGE_AHEAD);
                    self.with_operand(&[0x40 | place.number() >> 3, 0x0F, 0x18], 1, place);
                }
            }
        }
    }
}
