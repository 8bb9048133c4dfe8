//! Runs of simple float32 steps, as machine code.
//!
//! The interpreter stores each step's tile and loads it again. A *run* keeps those values in the
//! processor's registers, and reads strided and broadcast operands where they lie. It gives the same
//! bits, so the interpreter can take over wherever code may not be generated.

mod memory;
mod select;
mod x86;

use std::mem::MaybeUninit;
use std::sync::OnceLock;

pub use self::select::gather;
use self::x86::Header;
use super::instruction::{Access, Reg};
use crate::simd::{self, Level};

const MAX_OPERANDS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Value {
    Operand(usize),
    /// Of the operation at this position.
    Result(usize),
}

#[derive(Clone, Copy)]
enum Arithmetic {
    Add,
    Sub,
    Mul,
    Div,
    And,
    Xor,
    Min,
    Max,
    /// The first if it is greater, and otherwise the second.
    Greatest,
}

#[derive(Clone, Copy)]
enum Comparison {
    Equal,
    Unequal,
    Less,
    AtMost,
}

#[derive(Clone, Copy)]
enum Operation {
    Binary(Arithmetic, [Value; 2]),
    Sqrt([Value; 1]),
    /// Compares the first two, and takes the third if that holds, or else the fourth.
    Choose(Comparison, [Value; 4]),
    Store([Value; 1], usize),
    /// Asks for what an operand holds a page further on.
    Prefetch(usize),
}

impl Operation {
    fn inputs(&self) -> &[Value] {
        match self {
            Self::Binary(_, inputs) => inputs,
            Self::Sqrt(inputs) | Self::Store(inputs, _) => inputs,
            Self::Choose(_, inputs) => inputs,
            Self::Prefetch(_) => &[],
        }
    }
}

/// Where a run reads or writes.
#[derive(Clone, Copy)]
pub enum Operand {
    Stream(Access),
    Tile(Reg),
    /// A register that it writes.
    Target(Reg),
    /// A row register, seen with these strides.
    Spread(Reg, [isize; 2]),
    Constant(&'static u32),
}

impl Operand {
    /// For a tile of `width`, in elements.
    pub fn strides(&self, width: usize) -> [isize; 2] {
        match *self {
            Self::Stream(Access { strides, .. }) | Self::Spread(_, strides) => strides,
            Self::Tile(_) | Self::Target(_) => [width as isize, 1],
            Self::Constant(_) => [0, 0],
        }
    }
}

pub struct Run {
    function: usize,
    lanes: usize,
    pub operands: Vec<Operand>,
    pub written: Vec<Reg>,
    pub read: Vec<Reg>,
}

/// Whether this process runs generated code. `BURNISH_CODEGEN=0` turns that off.
fn is_on() -> bool {
    static IS_ON: OnceLock<bool> = OnceLock::new();
    *IS_ON.get_or_init(|| {
        let is_allowed = std::env::var_os("BURNISH_CODEGEN").is_none_or(|it| it != "0");
        is_allowed && simd::level() >= Level::Avx2 && memory::executable(vec![0xC3]).is_some()
    })
}

impl Run {
    fn new(operations: &[Operation], operands: Vec<Operand>) -> Option<Run> {
        (operands.len() <= MAX_OPERANDS).then_some(())?;
        let strides: Vec<_> = operands.iter().map(|it| it.strides(1)).collect();
        let code = x86::assemble(operations, &strides, simd::level() == Level::Avx512)?;
        let (mut written, mut read) = (Vec::new(), Vec::new());
        for operand in &operands {
            match *operand {
                Operand::Target(register) => written.push(register),
                Operand::Tile(register) | Operand::Spread(register, _) => read.push(register),
                Operand::Stream(_) | Operand::Constant(_) => {}
            }
        }
        let lanes = simd::lanes_in_use::<f32>();
        Some(Run { function: memory::executable(code)?, lanes, operands, written, read })
    }

    /// # Safety
    /// Each operand's `address` covers a tile of `sides` at its strides. What is written overlaps
    /// only a stream with the same strides, and nothing else touches it.
    #[inline]
    pub unsafe fn call(&self, sides: [usize; 2], mut address: impl FnMut(&Operand) -> *const u8) {
        const HEADER: usize = size_of::<Header>() / 16;
        let ([height, width], mut is_flat) = (sides, true);
        let mut table = [MaybeUninit::<[usize; 2]>::uninit(); HEADER + MAX_OPERANDS];
        for (entry, operand) in table[HEADER..].iter_mut().zip(&self.operands) {
            let [down, across] = operand.strides(width);
            is_flat &= down == across * width as isize;
            entry.write([address(operand).expose_provenance(), (4 * down) as usize]);
        }
        let [rows, len] = if is_flat { [1, height * width] } else { sides };
        let left = len & (self.lanes - 1);
        let rest = match self.lanes {
            16 => [(1 << left) - 1; 8],
            _ => std::array::from_fn(|lane| if lane < left { u32::MAX } else { 0 }),
        };
        // SAFETY: the caller's contract. The table starts with room for the header, and the function
        // has been assembled for these operands, with this processor's usual way of calling.
        unsafe {
            table.as_mut_ptr().cast::<Header>().write(Header { rows, whole: len - left, rest });
            let function = std::ptr::with_exposed_provenance::<u8>(self.function);
            let function: unsafe extern "C" fn(*mut [usize; 2]) = std::mem::transmute(function);
            function(table.as_mut_ptr().cast());
        }
    }
}
