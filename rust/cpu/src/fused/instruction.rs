//! The instructions of the interpreter, which work on registers of one tile each.

use burnish_ir::{BinaryOp, IndexRule, Level, UnaryOp};

use super::native::Run;
use crate::copy::Copier;
use crate::loops::{Fold, Loop};

/// The index of a register.
pub type Reg = usize;

/// A stream, as one instruction sees it.
#[derive(Clone, Copy)]
pub struct Access {
    pub stream: usize,
    pub size: usize,
    pub strides: [isize; 2],
    pub copy: Copier,
}

#[derive(Clone, Copy)]
pub enum Indices {
    Each(Reg),
    /// An input that has one for each row of the tile.
    ByRow(Access),
}

/// What a loop does, if that is on float32.
#[derive(Clone, Copy)]
pub enum Meaning {
    Unary(UnaryOp),
    Binary(BinaryOp),
    /// An addition or a subtraction, whose second operand is a product.
    AddScaled(BinaryOp),
    Select,
    Other,
}

pub enum Instruction {
    Run(Box<Run>),
    /// Points `to` at a tile of memory, or at a copy of it if it is not contiguous.
    Load {
        to: Reg,
        from: Access,
    },
    /// Points `to` at a stream's one value.
    Point {
        to: Reg,
        from: Access,
    },
    Index {
        to: Reg,
        from: Access,
        start: isize,
        ramp: Loop,
    },
    Gather {
        to: Reg,
        from: Access,
        index: Indices,
        axis: (usize, isize),
        rule: IndexRule,
    },
    Call {
        to: Reg,
        function: Loop,
        meaning: Meaning,
        inputs: [Reg; 3],
    },
    /// Repeats a row register over the tile.
    Spread {
        to: Reg,
        from: Reg,
        strides: [isize; 2],
        copy: Copier,
    },
    Fold {
        total: Reg,
        from: [Reg; 2],
        fold: Fold,
    },
    /// Fails if a signed integer of `size` bytes is negative.
    CheckExponent {
        from: Reg,
        size: usize,
    },
    Store {
        to: Access,
        from: Reg,
    },
    /// Asks for cache lines from `start` bytes after a stream's tile.
    Prefetch {
        from: Access,
        start: isize,
        lines: usize,
    },
}

/// A reduction's accumulators.
pub struct Total {
    pub register: Reg,
    pub size: usize,
    pub identity: u64,
    pub fill: Copier,
    /// Folds other accumulators into these.
    pub merge: Fold,
}

/// The row steps that a pass needs, and then the pass over the block's tiles.
#[derive(Default)]
pub struct Stage {
    pub rows: Vec<Instruction>,
    pub totals: Vec<Total>,
    /// What is the same for each tile of the pass, and so runs before the first alone.
    pub invariants: Vec<Instruction>,
    pub elements: Vec<Instruction>,
}

#[derive(Clone, Copy)]
pub struct Register {
    /// Where it lies in a machine's scratch memory.
    pub home: usize,
    /// The output that it can be computed straight into.
    pub output: Option<Access>,
    /// Whether it has its home to itself, so that it can keep a tile that is loaded again.
    pub pinned: bool,
    /// Of one element.
    pub size: usize,
    pub level: Level,
}

impl Instruction {
    /// The registers written, and those read.
    pub fn registers(&self) -> (&[Reg], &[Reg]) {
        use std::slice::from_ref;
        match self {
            Self::Run(run) => (&run.written, &run.read),
            Self::Load { to, .. } | Self::Point { to, .. } | Self::Index { to, .. } => {
                (from_ref(to), &[])
            }
            Self::Gather { to, index: Indices::ByRow(_), .. } => (from_ref(to), &[]),
            Self::Gather { to, index: Indices::Each(from), .. } | Self::Spread { to, from, .. } => {
                (from_ref(to), from_ref(from))
            }
            Self::Call { to, inputs, .. } => (from_ref(to), inputs),
            Self::Prefetch { .. } => (&[], &[]),
            Self::Fold { from, .. } => (&[], from),
            Self::CheckExponent { from, .. } | Self::Store { from, .. } => (&[], from_ref(from)),
        }
    }
}
