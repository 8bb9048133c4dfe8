//! Running tasks one after another.

use burnish_ir::{
    Arg, Buffer, Executable, KernelCall, Layout, Op, Operand, Result, Task, Use, kernel_as,
};
use smallvec::SmallVec;

use crate::journal::Journal;
use crate::quantized::Siblings;
use crate::{fused, memory, packed, scatter};

/// What this backend has for each primitive with a kernel of its own.
pub trait CpuKernel {
    /// The dense layout that an input must have, or `None` if any will do.
    fn input_layout(&self, shape: &[usize]) -> Option<Layout> {
        Some(Layout::contiguous(shape))
    }

    fn result_layout(&self, _index: usize, shape: &[usize], _inputs: &[Use]) -> Layout {
        Layout::contiguous(shape)
    }

    fn prepare(&self, call: &KernelCall, task: &Task) -> Box<dyn Launch>;
}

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
    inputs: SmallVec<[usize; 6]>,
    outputs: SmallVec<[usize; 3]>,
    is_plain_copy: bool,
}

pub struct CpuExecutable {
    steps: Vec<Step>,
    scratch: Vec<Option<usize>>,
}

impl CpuExecutable {
    pub fn new(tasks: &[Task], scratch: &[Option<usize>]) -> CpuExecutable {
        let (mut steps, mut rest) = (Vec::new(), tasks);
        while let Some(first) = rest.first() {
            let (count, launch): (_, Box<dyn Launch>) = match Siblings::at_start_of(rest) {
                Some(siblings) => (siblings.count(), Box::new(siblings)),
                None => (1, prepare(first)),
            };
            let own = rest.split_off(..count).expect("there are that many");
            steps.push(Step {
                launch,
                inputs: own.iter().flat_map(|it| &it.inputs).map(|used| used.slot).collect(),
                outputs: own.iter().flat_map(|it| &it.outputs).map(|used| used.slot).collect(),
                is_plain_copy: first.is_plain_copy(),
            });
        }
        CpuExecutable { steps, scratch: scratch.to_vec() }
    }
}

impl Executable for CpuExecutable {
    unsafe fn run(&self, args: &[Option<Arg>]) -> Result<()> {
        // SAFETY: the contract is the same. After an error, what has been written is put back.
        unsafe { self.run_steps(args) }.inspect_err(|_| packed::forget_all())
    }
}

impl CpuExecutable {
    /// # Safety
    /// That of [`Executable::run`].
    unsafe fn run_steps(&self, args: &[Option<Arg>]) -> Result<()> {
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
            writes.iter().for_each(|arg| packed::forget(arg.buffer));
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
    let (inputs, outputs) = (|| operands(&task.inputs), || operands(&task.outputs));
    match &task.op {
        Op::Fused(kernel) => Box::new(fused::FusedPlan::new(kernel, &inputs(), &outputs())),
        Op::Horizontal(_) => Box::new(fused::HorizontalPlan::new(task)),
        Op::Scatter(how) => scatter::plan(*how, &inputs(), &task.outputs[0].operand),
        Op::Kernel(call) => kernel_as!(&call.op, CpuKernel).prepare(call, task),
    }
}
