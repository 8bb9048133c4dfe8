//! Running tasks one after another.

use burnish_ir::{Arg, Buffer, DType, Executable, Layout, Op, Operand, Result, Task, Use};
use smallvec::SmallVec;

use crate::journal::Journal;
use crate::product::{Matmul, Producer};
use crate::softmax_tile::Float;
use crate::{attention, conv, cumulative, followed, fused, memory, pool, quantized, scatter, sort};

/// An [`Op`] made ready for operands of fixed dtypes and layouts.
pub trait Launch: Send + Sync {
    /// # Safety
    /// Each buffer belongs to this backend and covers its operand. Nothing else reads or writes
    /// an output meanwhile, and no output overlaps an input unless its [`Op`] allows that.
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()>;

    /// Notes what [`Self::run`] would write over, if it may be in place before a step that fails.
    ///
    /// # Safety
    /// That of `run`, until the journal is dropped.
    unsafe fn note(&self, _inputs: &[Arg], _outputs: &[Arg], _journal: &mut Journal) -> Result<()> {
        Ok(())
    }
}

struct Step {
    launch: Box<dyn Launch>,
    inputs: Vec<usize>,
    outputs: Vec<usize>,
    is_plain_copy: bool,
}

pub struct CpuExecutable {
    steps: Vec<Step>,
    scratch: Vec<Option<usize>>,
}

impl CpuExecutable {
    pub fn new(tasks: &[Task], scratch: &[Option<usize>]) -> CpuExecutable {
        let slots = |uses: &[Use]| uses.iter().map(|used| used.slot).collect();
        let step = |task: &Task| Step {
            launch: prepare(task),
            inputs: slots(&task.inputs),
            outputs: slots(&task.outputs),
            is_plain_copy: task.is_plain_copy(),
        };
        CpuExecutable { steps: tasks.iter().map(step).collect(), scratch: scratch.to_vec() }
    }
}

impl Executable for CpuExecutable {
    unsafe fn run(&self, args: &[Option<Arg>]) -> Result<()> {
        let mut own = SmallVec::<[Option<Buffer>; 8]>::with_capacity(args.len());
        for bytes in &self.scratch {
            own.push(bytes.map(memory::allocate).transpose()?);
        }
        let arg = |&slot: &usize| {
            let own = own[slot].as_ref().map(|buffer| Arg { buffer, offset: 0 });
            own.or(args[slot]).expect("a slot that is used has a buffer")
        };
        // The latest slot that has taken over the memory of an input.
        let (mut journal, mut donated) = (Journal::default(), None);
        for step in &self.steps {
            let reads: SmallVec<[Arg; 12]> = step.inputs.iter().map(arg).collect();
            let writes: SmallVec<[Arg; 4]> = step.outputs.iter().map(arg).collect();
            if step.is_plain_copy && Buffer::ptr_eq(reads[0].buffer, writes[0].buffer) {
                donated = Some(step.outputs[0]).filter(|&slot| slot != step.inputs[0]).or(donated);
                continue;
            }
            // SAFETY: the caller's contract, and each scratch buffer is as large as its slot.
            unsafe {
                if donated == Some(step.outputs[0]) {
                    step.launch.note(&reads, &writes, &mut journal)?;
                }
                step.launch.run(&reads, &writes)?;
            }
        }
        journal.commit();
        Ok(())
    }
}

pub fn operands(uses: &[Use]) -> Vec<Operand> {
    uses.iter().map(|used| used.operand.clone()).collect()
}

fn prepare(task: &Task) -> Box<dyn Launch> {
    let (inputs, outputs) = (operands(&task.inputs), operands(&task.outputs));
    match &task.op {
        Op::Fused(kernel) => Box::new(fused::FusedPlan::new(kernel, &inputs, &outputs)),
        Op::Horizontal(_) => Box::new(fused::HorizontalPlan::new(task)),
        Op::Matmul(..) | Op::Conv(..) => Box::new(producer(&task.op, &inputs, &outputs[0])),
        Op::Followed(how) => {
            let product = producer(&how.product, &inputs[..how.factors], &how.result);
            Box::new(followed::EpiloguePlan::new(how, product, &inputs, &outputs))
        }
        Op::QuantizedMatmul(scheme) => {
            Box::new(quantized::Matmul::new(*scheme, &inputs, &outputs[0]))
        }
        Op::Dequantize(scheme) => {
            Box::new(quantized::Dequantize::new(*scheme, &inputs[0], &outputs[0]))
        }
        Op::Scatter(how) => scatter::plan(*how, &inputs, &outputs[0]),
        Op::Cumulative(op, axis) => cumulative::plan(*op, *axis, &inputs[0], &outputs[0]),
        Op::ArgSort => sort::plan(&inputs[0], &outputs[0]),
        op if outputs[0].dtype == DType::F32 => prepare_real::<f32>(op, &inputs, &outputs),
        op => prepare_real::<f64>(op, &inputs, &outputs),
    }
}

fn producer(op: &Op, inputs: &[Operand], output: &Operand) -> Box<dyn Producer> {
    fn typed<T: Float>(op: &Op, inputs: &[Operand], out: &Layout) -> Box<dyn Producer> {
        match op {
            Op::Matmul(_, epilogue) => Box::new(Matmul::<T>::new(inputs, out, *epilogue)),
            Op::Conv(kind, conv, epilogue) => {
                Box::new(conv::ConvPlan::<T>::new(*kind, conv, inputs, out, *epilogue))
            }
            _ => unreachable!("{op:?} is no product"),
        }
    }
    let typed = if output.dtype == DType::F32 { typed::<f32> } else { typed::<f64> };
    typed(op, inputs, &output.layout)
}

impl Launch for Box<dyn Producer> {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        // SAFETY: the contract is the same.
        unsafe { self.produce(inputs, &outputs[0], None) }
    }
}

/// Prepares one of the other kernels that exist for float32 and float64.
fn prepare_real<T: Float>(op: &Op, inputs: &[Operand], outputs: &[Operand]) -> Box<dyn Launch> {
    assert_eq!(outputs[0].dtype, T::DTYPE);
    let out = &outputs[0].layout;
    match op {
        Op::Pool(kind, window) => Box::new(pool::PoolPlan::<T>::new(*kind, window, inputs, out)),
        Op::Attention(how, parts) => {
            Box::new(attention::AttentionPlan::<T>::new(*how, parts, inputs, outputs))
        }
        _ => unreachable!("{op:?} is not for floats alone"),
    }
}
