//! Tensor cores, which multiply small matrices of narrow floats and add them up in float32.

use burnish_ir::DType;
use cubecl_core::ir::{ElemType, FloatKind};

use super::{Id, Instruction, Shared, THREADS, Term, Var, emit, statement};

#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Narrow {
    Tf32,
    F16,
    BF16,
}

impl Narrow {
    pub const ALL: [Narrow; 3] = [Narrow::Tf32, Narrow::F16, Narrow::BF16];

    pub fn element(self) -> ElemType {
        ElemType::Float(match self {
            Narrow::Tf32 => FloatKind::TF32,
            Narrow::F16 => FloatKind::F16,
            Narrow::BF16 => FloatKind::BF16,
        })
    }
}

/// A *warp*, which is a subgroup, makes a square of `side` from factors of `depth`.
#[derive(Clone, Copy, Debug, Hash)]
pub struct TensorCore {
    pub factors: Narrow,
    pub side: usize,
    pub depth: usize,
    /// The fewest and the most threads that a driver may give a warp.
    threads: [usize; 2],
}

impl TensorCore {
    /// The fewest rows and columns that a group's warps share evenly.
    pub const TILE: [usize; 2] = [64, 32];

    pub fn new(
        factors: Narrow,
        side: usize,
        depth: usize,
        threads: [usize; 2],
    ) -> Option<TensorCore> {
        let is_known = [side, depth].iter().all(|n| matches!(n, 8 | 16))
            && threads.iter().all(|n| matches!(n, 8 | 16 | 32 | 64));
        let core = TensorCore { factors, side, depth, threads };
        (is_known && core.warps(threads[0])[1] * side <= Self::TILE[1]).then_some(core)
    }

    /// Each number of threads that a warp may have.
    pub fn sizes(self) -> impl Iterator<Item = usize> {
        let [fewest, most] = self.threads.map(usize::ilog2);
        (fewest..=most).map(|power| 1 << power)
    }

    /// How many rows and columns a group's warps form, if each has `threads`.
    pub fn warps(self, threads: usize) -> [usize; 2] {
        let rows = (Self::TILE[0] / self.side).min(THREADS / threads);
        [rows, THREADS / threads / rows]
    }
}

/// Which factor of a product.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub enum Side {
    Left,
    Right,
}

/// A piece of a result or of a factor, which a warp holds.
#[derive(Clone, Copy)]
pub struct Fragment(Id);

impl Fragment {
    pub fn zeros(core: TensorCore) -> Fragment {
        Fragment(emit(Instruction::Accumulator(core), DType::F32).id)
    }

    /// From memory in which each step of depth is `stride` further.
    pub fn factor(
        core: TensorCore,
        side: Side,
        from: Shared,
        index: Var,
        stride: usize,
    ) -> Fragment {
        let stride = stride.of(DType::U32).id;
        Fragment(emit(Instruction::Factor(core, side, from.at(index), stride), DType::F32).id)
    }

    pub fn accumulate(self, left: Fragment, right: Fragment) {
        statement(Instruction::Accumulate(self.0, left.0, right.0));
    }

    /// To memory in which each row is `stride` further.
    pub fn unload(self, to: Shared, index: Var, stride: usize) {
        statement(Instruction::Unload(self.0, to.at(index), stride.of(DType::U32).id));
    }
}
