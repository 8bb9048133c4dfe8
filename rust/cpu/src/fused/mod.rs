//! The kernel generator: an interpreter that runs a fused kernel over tiles that fit in the L1
//! cache, each step a vector loop. It needs no compiler and no compile time.
//!
//! [`tiling`] cuts the shape into tiles, [`code`] turns the steps into instructions on registers
//! of one tile each, and a [`machine`] runs them. Where it may, [`native`] joins simple steps in machine
//! code. This file shares the tiles out among threads.

mod code;
mod gather;
mod horizontal;
mod instruction;
mod machine;
mod native;
mod prefetch;
mod rectangles;
mod registers;
mod tiling;

use std::sync::OnceLock;

use burnish_ir::{Arg, Buffer, DType, DenseArg, DenseOp, Error, Fused, Operand, Result, Scalar};
use smallvec::SmallVec;

use self::code::Code;
pub use self::horizontal::HorizontalPlan;
use self::machine::{Bases, Machine};
pub use self::rectangles::Rectangles;
use self::tiling::Tiling;
use crate::executable::Launch;
use crate::loops::{self, LoopArgs, Operands};
use crate::memory;
use crate::threads::{self, Shared};

/// With fewer blocks than this, a long reduction is split into segments for the threads. The split
/// depends on the shape alone, so the result does not depend on the number of threads.
const FEW_BLOCKS: usize = 16;
const MAX_SEGMENTS: usize = 64;
const WORK_PER_SEGMENT: usize = 128 << 10;

pub struct FusedPlan {
    tiling: Tiling,
    code: Code,
    /// The inputs, then the outputs.
    operands: Vec<Operand>,
    scalars: Vec<u64>,
    work: usize,
}

impl FusedPlan {
    pub fn new(kernel: &Fused, inputs: &[Operand], outputs: &[Operand]) -> FusedPlan {
        FusedPlan::with_tiling(kernel, inputs, outputs, Tiling::new(kernel, inputs, outputs))
    }

    fn with_tiling(
        kernel: &Fused,
        inputs: &[Operand],
        outputs: &[Operand],
        tiling: Tiling,
    ) -> FusedPlan {
        let code = Code::new(kernel, inputs, &tiling);
        let widen = |x: &Scalar| Scalar::new(x.number(), x.dtype().widened()).bits();
        FusedPlan {
            work: kernel.shape.iter().product::<usize>().saturating_mul(code::cost(kernel)),
            scalars: kernel.scalars.iter().map(widen).collect(),
            operands: [inputs, outputs].concat(),
            tiling,
            code,
        }
    }

    fn bases(&self, inputs: &[Arg], outputs: &[Arg]) -> Bases {
        let args = inputs.iter().chain(outputs).zip(&self.operands);
        let memory = args.map(|(arg, operand)| memory::operand_address(arg, operand));
        let scalars = self.scalars.iter().map(|word| std::ptr::from_ref(word).cast_mut().cast());
        let covers = |out: &Arg| inputs.iter().any(|it| Buffer::ptr_eq(it.buffer, out.buffer));
        Bases {
            addresses: memory.chain(scalars).collect(),
            in_place: inputs.iter().map(|_| false).chain(outputs.iter().map(covers)).collect(),
        }
    }

    /// Runs one block, with each pass shared among the threads.
    ///
    /// # Safety
    /// As [`Launch::run`], for the operands at `bases`. `block` is one of the tiling's.
    unsafe fn run_split(&self, bases: &Bases, block: usize, segments: usize) -> Result<()> {
        let chunks = self.tiling.reduced.len();
        let mut machine = Machine::new(self, bases, block);
        for stage in &self.code.stages {
            // SAFETY: the contract of `Launch::run`. Segments cover different tiles, and only read
            // the rows that `machine` holds.
            unsafe {
                machine.run_rows(stage)?;
                if stage.elements.is_empty() {
                    continue;
                }
                let partials: Vec<_> = (0..segments).map(|_| OnceLock::new()).collect();
                let leader = Shared::new(&machine);
                try_each(segments, |segment| {
                    let mut helper = leader.get().helper(block);
                    helper.run_pass(stage, threads::share(chunks, segments, segment))?;
                    partials[segment].get_or_init(|| helper.totals(stage));
                    Ok(())
                })?;
                machine.merge(stage, partials.iter().filter_map(OnceLock::get));
            }
        }
        Ok(())
    }
}

impl Launch for FusedPlan {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let bases = Shared::new(self.bases(inputs, outputs));
        let (blocks, chunks) = (self.tiling.kept.len(), self.tiling.reduced.len());
        if blocks == 1 && chunks == 1 {
            // SAFETY: the caller's contract.
            return unsafe { Machine::new(self, bases.get(), 0).run_blocks(1) };
        }
        let segments = (self.work / blocks / WORK_PER_SEGMENT).min(chunks).min(MAX_SEGMENTS);
        if blocks < FEW_BLOCKS && segments > 1 {
            // SAFETY: the caller's contract.
            return (0..blocks)
                .try_for_each(|b| unsafe { self.run_split(bases.get(), b, segments) });
        }
        let tasks = threads::task_count(blocks, self.work);
        try_each(tasks, |task| {
            let blocks = threads::share(blocks, tasks, task);
            // SAFETY: the caller's contract, and each block has its own elements of each output.
            unsafe { Machine::new(self, bases.get(), blocks.start).run_blocks(blocks.len()) }
        })
    }
}

/// Runs every task, and gives an error if any had one.
fn try_each(tasks: usize, task: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    let failure = OnceLock::<Error>::new();
    threads::for_each(tasks, &|index| {
        if let Err(error) = task(index) {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// Calls one loop directly, where it has the form that these operands need.
///
/// # Safety
/// As for `Backend::map_dense`.
pub unsafe fn map_dense(
    op: DenseOp,
    dtype: DType,
    inputs: &[DenseArg],
    len: usize,
) -> Result<Option<Buffer>> {
    use DenseArg::{Run, Scalar};
    if dtype != dtype.widened() {
        return Ok(None);
    }
    let (function, result) = match (op, inputs) {
        (DenseOp::Unary(op), [Run(_)]) => (loops::unary(op, dtype), dtype),
        (DenseOp::Binary(op), [a, b]) if !op.can_fail(dtype) => {
            let operands = match (a, b) {
                (Run(_), Run(_)) => Operands::Vectors,
                _ if len == 1 => Operands::Vectors,
                (Scalar(_), Run(_)) if dtype.is_float() => Operands::ScalarLeft,
                (Run(_), Scalar(_)) if dtype.is_float() => Operands::ScalarRight,
                _ => return Ok(None),
            };
            (loops::binary(op, dtype, operands), op.result(dtype))
        }
        _ => return Ok(None),
    };
    let word = |input: &DenseArg| if let Scalar(x) = input { x.bits() } else { 0 };
    let words: SmallVec<[u64; 2]> = inputs.iter().map(word).collect();
    let buffer = memory::allocate(len * result.size())?;
    let out = memory::address(&Arg { buffer: &buffer, offset: 0 }, 0);
    let mut args = LoopArgs { out, inputs: [std::ptr::null(); 3], len };
    for ((address, input), word) in args.inputs.iter_mut().zip(inputs).zip(&words) {
        *address = match input {
            Run(arg) => {
                memory::address(&Arg { offset: 0, ..*arg }, arg.offset * dtype.size() as isize)
            }
            Scalar(_) => std::ptr::from_ref(word).cast(),
        };
    }
    // SAFETY: the caller vouches for the runs, and the output is new.
    unsafe { function(&args) };
    Ok(Some(buffer))
}
