//! Running a kernel's instructions on one thread.
//!
//! Every `unsafe fn` here has the contract of `Launch::run`, and no two machines run the same tile.

use std::ops::Range;

use burnish_ir::{BinaryOp, Result};
use smallvec::SmallVec;

use super::FusedPlan;
use super::gather::Source;
use super::instruction::{Access, Indices, Instruction, Reg, Stage};
use super::native::Operand;
use super::tiling::{Cursor, Folding, is_run};
use crate::copy::{Copier, CopyArgs};
use crate::loops::{FoldArgs, LoopArgs};
use crate::memory::Scratch;

/// Where each input, output and scalar starts in one run.
pub struct Bases {
    pub addresses: SmallVec<[*mut u8; 12]>,
    /// For each input and output, whether it is an output that lies over an input. A result then
    /// reaches it only by its store.
    pub in_place: SmallVec<[bool; 12]>,
}

#[derive(Clone, Copy)]
struct Slot {
    /// Where the register's value is now: at its home, in an input, or in an output.
    at: *const u8,
    /// For a pinned register, the tile that its home holds.
    holds: (*const u8, [usize; 2]),
}

pub struct Machine<'a> {
    plan: &'a FusedPlan,
    bases: &'a Bases,
    /// They lie in the scratch memory, after the registers.
    slots: &'a mut [Slot],
    block: Cursor<'a>,
    chunk: Cursor<'a>,
    scratch: *mut u8,
    _scratch: Scratch,
}

/// Fills the dense tile at `to`.
///
/// # Safety
/// `from` covers a tile of `sides` at `strides`, and `to` has room for it.
#[inline(always)]
unsafe fn fetch(
    copy: Copier,
    to: *mut u8,
    from: *const u8,
    strides: [isize; 2],
    sides: [usize; 2],
) {
    let [height, width] = if strides == [0, 0] { [1, sides[0] * sides[1]] } else { sides };
    let to_strides = [width as isize, 1];
    // SAFETY: the caller vouches for both tiles.
    unsafe { copy(&CopyArgs { to, to_strides, from, from_strides: strides, height, width }) }
}

/// Its `unsafe` functions have the contract of `Launch::run` for the operands at its bases, and no
/// two machines may run the same tile at once.
impl<'a> Machine<'a> {
    #[inline(always)]
    pub fn new(plan: &'a FusedPlan, bases: &'a Bases, block: usize) -> Self {
        let streams = plan.tiling.strides.len();
        let empty = Slot { at: std::ptr::null(), holds: (std::ptr::null(), [0; 2]) };
        let (count, homes) = (plan.code.registers.len(), plan.code.scratch_bytes);
        let mut scratch = Scratch::new(homes + count * size_of::<Slot>());
        // SAFETY: the homes take whole cache lines, the slots fit after them, and the machine keeps
        // the scratch memory for as long as it has the slots.
        let slots = unsafe {
            let first = scratch.start().add(homes).cast::<Slot>();
            (0..count).for_each(|at| first.add(at).write(empty));
            std::slice::from_raw_parts_mut(first, count)
        };
        let mut machine = Machine {
            plan,
            bases,
            slots,
            block: Cursor::new(&plan.tiling.kept, streams),
            chunk: Cursor::new(&plan.tiling.reduced, streams),
            scratch: scratch.start(),
            _scratch: scratch,
        };
        if block > 0 {
            machine.block.seek(block);
        }
        machine
    }

    /// A machine for part of a pass over `block`, which reads this one's row registers.
    pub fn helper(&self, block: usize) -> Machine<'a> {
        let helper = Machine::new(self.plan, self.bases, block);
        helper.slots.iter_mut().zip(&*self.slots).for_each(|(slot, own)| slot.at = own.at);
        helper
    }

    pub unsafe fn run_blocks(&mut self, count: usize) -> Result<()> {
        let chunks = self.plan.tiling.reduced.len();
        for _ in 0..count {
            for stage in &self.plan.code.stages {
                // SAFETY: the caller's contract.
                unsafe {
                    if !stage.rows.is_empty() {
                        self.run_rows(stage)?;
                    }
                    if !stage.elements.is_empty() {
                        self.run_pass(stage, 0..chunks)?;
                    }
                }
            }
            self.block.advance();
        }
        Ok(())
    }

    /// Runs one tile of a kernel with a [loose](super::Tiling::loose) tiling.
    pub unsafe fn run_tile(&mut self, [row, column]: [usize; 2], sides: [usize; 2]) -> Result<()> {
        for (offset, [down, across]) in self.block.offsets.iter_mut().zip(&self.plan.tiling.strides)
        {
            *offset = row as isize * down + column as isize * across;
        }
        // SAFETY: the caller's contract.
        unsafe { self.execute(&self.plan.code.stages[0].elements, sides) }
    }

    pub unsafe fn run_rows(&mut self, stage: &Stage) -> Result<()> {
        // SAFETY: the caller's contract. A row stream has no stride along the chunks.
        unsafe { self.execute(&stage.rows, [1, self.rows()]) }
    }

    pub unsafe fn run_pass(&mut self, stage: &Stage, chunks: Range<usize>) -> Result<()> {
        self.reset_totals(stage);
        self.chunk.seek(chunks.start);
        let mut sides = [1; 2];
        self.block.measure(&mut sides);
        if !stage.invariants.is_empty() {
            // SAFETY: the caller's contract.
            unsafe { self.execute(&stage.invariants, [self.plan.tiling.height, sides[1]])? };
        }
        for _ in chunks {
            self.chunk.measure(&mut sides);
            // SAFETY: the caller's contract.
            unsafe { self.execute(&stage.elements, sides)? };
            self.chunk.advance();
        }
        Ok(())
    }

    /// A copy of each of the stage's accumulators.
    pub fn totals(&self, stage: &Stage) -> Vec<Vec<u64>> {
        let copy = |register, size: usize| {
            let mut words = vec![0; self.rows()];
            // SAFETY: an accumulator has one element for each row, of at most a word.
            unsafe { self.home(register).copy_to(words.as_mut_ptr().cast(), self.rows() * size) };
            words
        };
        stage.totals.iter().map(|total| copy(total.register, total.size)).collect()
    }

    /// Sets the stage's accumulators to the fold of other machines' [`Self::totals`], in order.
    pub fn merge<'p>(&mut self, stage: &Stage, partials: impl Iterator<Item = &'p Vec<Vec<u64>>>) {
        self.reset_totals(stage);
        for (total, partial) in partials.flat_map(|partials| stage.totals.iter().zip(partials)) {
            let (accumulators, tiles) = (self.home(total.register), [partial.as_ptr().cast(); 2]);
            // SAFETY: both have one element for each row.
            unsafe {
                (total.merge)(&FoldArgs { accumulators, tiles, height: 1, width: self.rows() })
            };
        }
    }

    fn rows(&self) -> usize {
        let mut sides = [1; 2];
        self.block.measure(&mut sides);
        self.plan.tiling.rows(sides)
    }

    #[inline(always)]
    fn reset_totals(&mut self, stage: &Stage) {
        for total in &stage.totals {
            let (home, identity) = (self.home(total.register), std::ptr::from_ref(&total.identity));
            // SAFETY: an accumulator has one element for each row.
            unsafe { fetch(total.fill, home, identity.cast(), [0, 0], [1, self.rows()]) };
            self.slots[total.register].at = home;
        }
    }

    #[inline(always)]
    fn home(&self, register: Reg) -> *mut u8 {
        self.scratch.wrapping_add(self.plan.code.registers[register].home)
    }

    #[inline(always)]
    fn offset(&self, access: &Access) -> isize {
        self.block.offsets[access.stream] + self.chunk.offsets[access.stream]
    }

    #[inline(always)]
    fn address(&self, access: &Access) -> *mut u8 {
        let base = self.bases.addresses[access.stream];
        base.wrapping_offset(self.offset(access) * access.size as isize)
    }

    /// Chooses where a register is written: straight into its output if that is one run.
    #[inline(always)]
    fn target(&mut self, register: Reg, sides: [usize; 2]) -> *mut u8 {
        let at = match &self.plan.code.registers[register].output {
            Some(out) if !self.bases.in_place[out.stream] && is_run(out.strides, sides) => {
                self.address(out)
            }
            _ => self.home(register),
        };
        self.slots[register].at = at;
        at
    }

    unsafe fn execute(&mut self, code: &[Instruction], sides: [usize; 2]) -> Result<()> {
        let ([height, width], len) = (sides, sides[0] * sides[1]);
        for instruction in code {
            // SAFETY: the cursors keep each stream's tile inside its operand, a home holds a whole
            // tile, and no register shares its home with one that its instruction reads.
            unsafe {
                match *instruction {
                    Instruction::Run(ref run) => run.call(sides, |operand| match *operand {
                        Operand::Stream(ref access) => self.address(access),
                        Operand::Tile(from) | Operand::Spread(from, _) => self.slots[from].at,
                        Operand::Target(to) => self.target(to, sides),
                        Operand::Constant(word) => std::ptr::from_ref(word).cast(),
                    }),
                    Instruction::Call { to, function, inputs, .. } => {
                        let inputs = inputs.map(|input| self.slots[input].at);
                        function(&LoopArgs { out: self.target(to, sides), inputs, len });
                    }
                    Instruction::Prefetch { ref from, start, lines } => {
                        let start = self.address(from).wrapping_offset(start);
                        (0..lines)
                            .for_each(|line| crate::simd::prefetch(start.wrapping_add(64 * line)));
                    }
                    Instruction::Point { to, ref from } => self.slots[to].at = self.address(from),
                    Instruction::Load { to, ref from } => self.load(to, from, sides),
                    Instruction::Store { ref to, from } => {
                        let (from, address) = (self.slots[from].at, self.address(to));
                        if from != address {
                            let (to_strides, from_strides) = (to.strides, [width as isize, 1]);
                            let args = CopyArgs {
                                to: address,
                                to_strides,
                                from,
                                from_strides,
                                height,
                                width,
                            };
                            match is_run(to_strides, sides) {
                                true => from.copy_to_nonoverlapping(address, len * to.size),
                                false => (to.copy)(&args),
                            }
                        }
                    }
                    Instruction::Fold { total, from, fold } => {
                        let whole = self.plan.tiling.folding == Folding::Whole;
                        let [height, width] = if whole { [1, len] } else { sides };
                        let (accumulators, tiles) =
                            (self.home(total), from.map(|it| self.slots[it].at));
                        fold(&FoldArgs { accumulators, tiles, height, width });
                    }
                    Instruction::Spread { to, from, strides, copy } => {
                        let from = self.slots[from].at;
                        fetch(copy, self.target(to, sides), from, strides, sides);
                    }
                    Instruction::Index { to, ref from, start, ramp } => {
                        let (out, start) = (self.target(to, sides), start + self.offset(from));
                        for row in 0..height {
                            let line = [start + row as isize * from.strides[0], from.strides[1]];
                            let line = line.map(|x| x as i64);
                            let (out, inputs) =
                                (out.add(8 * row * width), [line.as_ptr().cast(); 3]);
                            ramp(&LoopArgs { out, inputs, len: width });
                        }
                    }
                    Instruction::Gather { to, ref from, index, axis, rule } => {
                        let indices = match index {
                            Indices::Each(register) => (self.slots[register].at.cast(), None),
                            Indices::ByRow(it) => {
                                (self.address(&it).cast_const().cast(), Some(it.strides[0]))
                            }
                        };
                        let source =
                            Source { start: self.address(from), strides: from.strides, axis, rule };
                        let out = self.target(to, sides);
                        match from.size {
                            1 => source.gather::<u8>(out.cast(), indices, sides)?,
                            2 => source.gather::<u16>(out.cast(), indices, sides)?,
                            4 => source.gather::<u32>(out.cast(), indices, sides)?,
                            _ => source.gather::<u64>(out.cast(), indices, sides)?,
                        }
                    }
                    Instruction::CheckExponent { from, size } => {
                        check_exponents(
                            std::slice::from_raw_parts(self.slots[from].at, len * size),
                            size,
                        )?;
                    }
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn load(&mut self, to: Reg, from: &Access, sides: [usize; 2]) {
        let address = self.address(from).cast_const();
        if is_run(from.strides, sides) {
            self.slots[to].at = address;
            return;
        }
        let target = self.target(to, sides);
        if self.plan.code.registers[to].pinned
            && std::mem::replace(&mut self.slots[to].holds, (address, sides)) == (address, sides)
        {
            return;
        }
        // SAFETY: the caller's contract.
        unsafe { fetch(from.copy, target, address, from.strides, sides) }
    }
}

fn check_exponents(bytes: &[u8], size: usize) -> Result<()> {
    let Some(negative) = bytes.chunks_exact(size).find(|bytes| bytes[size - 1] >= 0x80) else {
        return Ok(());
    };
    let mut word = [0xFF; 8];
    word[..size].copy_from_slice(negative);
    Err(BinaryOp::negative_power(i64::from_le_bytes(word)))
}
