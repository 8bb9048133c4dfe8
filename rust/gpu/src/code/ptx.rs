//! NVIDIA's own instructions, for what CubeCL lacks. All but [`exchange`] need Ampere or later.

use burnish_ir::DType::{self, BF16, F32, U16, U32, U64};

use super::{Id, Instruction, Local, Packed, Shared, Term, Var, WIDEST_ACCESS, emit, select, with};

/// The threads that take part in one instruction for tensor cores.
pub const WARP: usize = 32;

#[derive(Debug, Hash)]
pub(super) struct Ptx {
    /// The results, if there are any, are `$0`. The operands follow.
    pub text: &'static str,
    /// A shared array stands for its address.
    pub operands: Vec<Id>,
    pub results: usize,
    /// Whether it needs neither other threads nor memory, and so may be moved or left out.
    pub is_pure: bool,
}

fn run<const N: usize>(
    text: &'static str,
    operands: &[Var],
    dtype: DType,
    is_pure: bool,
) -> [Var; N] {
    let operands = operands.iter().map(|operand| operand.id).collect();
    let number = with(|draft| {
        draft.code.ptx.push(Ptx { text, operands, results: N, is_pure });
        draft.code.ptx.len() - 1
    });
    let all = emit(Instruction::Ptx(number), dtype);
    std::array::from_fn(|at| emit(Instruction::Word(all.id, at), dtype))
}

fn pure(text: &'static str, operands: &[Var], dtype: DType) -> Var {
    run::<1>(text, operands, dtype, true)[0]
}

/// CubeCL's shuffle names only the threads that happen to be together, and would wait for no other.
pub(super) fn exchange(word: Var, mask: usize) -> Var {
    run::<1>("shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;", &[word, mask.of(U32)], U32, false)[0]
}

/// The float32 for the bits of a float16.
pub fn widen(bits: Var) -> Var {
    pure("cvt.f32.f16 $0, $1;", &[bits.to(U16)], F32)
}

/// The bits of the halves nearest to two float32, the first of them lower.
pub fn narrow([low, high]: [Var; 2], half: DType) -> Var {
    match half {
        BF16 => pure("cvt.rn.bf16x2.f32 $0, $1, $2;", &[high, low], U32),
        _ => pure("cvt.rn.f16x2.f32 $0, $1, $2;", &[high, low], U32),
    }
}

/// The greater float32, or the one that is not NaN.
pub fn max(a: Var, b: Var) -> Var {
    pure("max.f32 $0, $1, $2;", &[a, b], F32)
}

/// Bytes of two uint32, of which `high` has those from 4 on. Each hexadecimal digit picks one.
pub fn permute(low: Var, high: Var, picks: usize) -> Var {
    pure("prmt.b32 $0, $1, $2, $3;", &[low, high, picks.of(U32)], U32)
}

/// Closes a batch of [`Staging::copy`].
pub fn commit_copies() {
    run::<0>("cp.async.commit_group ;", &[], U32, false);
}

/// Waits for the thread's own batches of copies, or for all but the last.
pub fn await_copies(but_last: bool) {
    let text = if but_last { "cp.async.wait_group 1;" } else { "cp.async.wait_group 0;" };
    run::<0>(text, &[], U32, false);
}

/// Two to the power of a float32, to two units in the last place. Subnormal results are zero.
pub fn exp2(x: Var) -> Var {
    pure("ex2.approx.ftz.f32 $0, $1;", &[x], F32)
}

/// A warp's `a @ b + sums`, of 16 by 16 and 16 by 8 halves, which come in pairs.
///
/// With `(row, pair)` the quotient and the remainder of its lane by 4, a thread has:
/// - of `a`, that pair of that row in each 8 by 8 quarter, the quarters column by column;
/// - of `b`, that pair of the column numbered `row`, in the upper and the lower half;
/// - of the sums, both of that pair in that row, and then in the row 8 below.
pub fn multiply(half: DType, a: [Var; 4], b: [Var; 2], sums: [Var; 4]) -> [Var; 4] {
    macro_rules! text {
        ($half:literal) => {
            concat!(
                "mma.sync.aligned.m16n8k16.row.col.f32.",
                $half,
                ".",
                $half,
                ".f32 $0, {$1, $2, $3, $4}, {$5, $6}, {$7, $8, $9, $10};"
            )
        };
    }
    let text = if half == BF16 { text!("bf16") } else { text!("f16") };
    run(text, &[&a[..], &b, &sums].concat(), F32, false)
}

/// Adds that product to `sums`.
pub fn accumulate(half: DType, a: [Var; 4], b: [Var; 2], sums: &[Local; 4]) {
    let more = multiply(half, a, b, sums.map(Local::get));
    sums.iter().zip(more).for_each(|(sum, more)| sum.set(more));
}

/// Shared memory that is moved 16 bytes at a time, and indexed by uint32 counts of bytes.
///
/// CubeCL does not see it being used, so a kernel that has it must have no other.
#[derive(Clone, Copy)]
pub struct Staging(Var);

impl Staging {
    pub fn new(bytes: usize) -> Staging {
        let array = Shared::new(U32, bytes / 4, None);
        Staging(run::<1>("cvta.to.shared.u64 $0, $1;", &[array.0], U64, false)[0].to(U32))
    }

    /// The part from the byte `start` on.
    pub fn after(self, start: Var) -> Staging {
        Staging(self.0 + start)
    }

    /// Starts to copy the run at `index`, past the registers. Unless that is `valid`, it reads
    /// nothing, and writes zeros.
    pub fn copy(self, at: Var, from: Packed, index: Var, valid: Var) {
        let bytes = select(valid, WIDEST_ACCESS.of(U32), 0);
        let operands = [self.0 + at, from.address(index), bytes];
        run::<0>("cp.async.cg.shared.global [$0], [$1], 16, $2;", &operands, U32, false);
    }

    pub fn store(self, at: Var, [a, b, c, d]: [Var; 4]) {
        run::<0>(
            "st.shared.v4.b32 [$0], {$1, $2, $3, $4};",
            &[self.0 + at, a, b, c, d],
            U32,
            false,
        );
    }

    pub fn load(self, at: Var) -> [Var; 4] {
        run("ld.shared.v4.b32 $0, [$1];", &[self.0 + at], U32, false)
    }

    /// Four matrices of 8 by 8 halves, whose rows the warp's lanes name in turn. A thread gets its
    /// pair of each, as it would of a quarter of [`multiply`]'s `a`.
    pub fn matrices(self, row: Var, transposed: bool) -> [Var; 4] {
        let text = match transposed {
            true => "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 $0, [$1];",
            false => "ldmatrix.sync.aligned.m8n8.x4.shared.b16 $0, [$1];",
        };
        run(text, &[self.0 + row], U32, false)
    }
}
