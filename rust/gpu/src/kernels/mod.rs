//! The kernels for each kind of task.

mod attention;
mod candidates;
mod convolution;
mod cumulative;
mod depthwise;
mod elementwise;
mod epilogue;
mod factor;
mod fragments;
mod fused;
mod horizontal;
mod library;
mod math;
mod pipeline;
mod pool;
mod probes;
mod product;
mod quantized;
mod reduction;
mod rollback;
mod runs;
mod scatter;
mod sort;
mod steps;
mod sums;
mod team;
mod tiles;
mod transpose;
mod walk;

use burnish_ir::{
    Backend, DType, Epilogue, External, FastPath, Fused, KernelCall, Layout, Op, Precision, Task,
    Use, cost, kernel_as,
};

pub use self::candidates::{Pick, Selection};
use self::epilogue::BoundEpilogue;
use self::product::Product;
pub use self::rollback::{Shortcuts, plan as plan_program};
use self::steps::Steps;
use crate::capabilities::Capabilities;
use crate::code::{
    Binding, Buffer, Kernel, Packed, Source, THREADS, Var, guard_stores, kernel, size, when,
};
use crate::device::Gpu;
use crate::faults::has_fault;
use crate::launch::Step;

/// An operand, and where it is.
#[derive(Clone)]
struct Array {
    source: Source,
    dtype: DType,
    layout: Layout,
}

impl Array {
    fn of(Use { slot, operand }: &Use) -> Array {
        Array { source: Source::Slot(*slot), dtype: operand.dtype, layout: operand.layout.clone() }
    }

    fn of_all(uses: &[Use]) -> Vec<Array> {
        uses.iter().map(Array::of).collect()
    }

    fn buffer(&self) -> Buffer {
        Buffer::new(self.source, self.dtype, &self.layout)
    }

    fn packed(&self, run: usize) -> Packed {
        Packed::new(self.source, self.dtype, &self.layout, run)
    }

    /// For a library, or for Burn.
    fn binding(&self, written: bool) -> Binding {
        Binding {
            written,
            needs_alignment: true,
            ..Binding::new(self.source, self.dtype, &self.layout, 0)
        }
    }

    fn is_aligned(&self) -> bool {
        library::is_aligned(self.dtype, &self.layout)
    }

    /// The greatest count or offset that walking it takes.
    fn reach(&self) -> usize {
        let (low, high) = self.layout.span();
        self.layout.numel().max(high.abs_diff(low))
    }
}

/// What this backend has for each primitive with a kernel of its own.
pub trait GpuKernel {
    /// The dense layout that an input must have, or `None` if any will do.
    fn input_layout(&self, shape: &[usize]) -> Option<Layout> {
        Some(Layout::contiguous(shape))
    }

    fn result_layout(&self, _index: usize, shape: &[usize], _inputs: &[Use]) -> Layout {
        Layout::contiguous(shape)
    }

    fn plan(&self, plan: &mut LaunchPlan, launch: &Operands);
}

/// Those of one launch of such a primitive.
pub struct Operands<'a> {
    call: &'a KernelCall,
    task: &'a Task,
    inputs: &'a [Array],
    outputs: &'a [Array],
}

impl<'a> Operands<'a> {
    /// That of a matmul or a convolution.
    fn epilogue(&self) -> &'a Epilogue {
        self.call.epilogue.as_ref().expect("a product has one")
    }

    /// Adds our own kernels for `product`.
    fn plan_product(&self, plan: &mut LaunchPlan, product: Product, precision: Precision) {
        let epilogue = BoundEpilogue::new(self.epilogue().clone(), self.inputs, self.outputs);
        product.plan(plan, precision, epilogue);
    }
}

impl GpuKernel for External {
    fn plan(&self, _: &mut LaunchPlan, _: &Operands) {
        unreachable!("the core moves the operands of {self:?} to the CPU")
    }
}

/// The kernels of some tasks, in order.
pub struct LaunchPlan {
    capabilities: Capabilities,
    pub gpu: &'static Gpu,
    selection: Selection,
    /// The number of the current task, and who does each that others could.
    task: usize,
    pub picks: Vec<Pick>,
    pub steps: Vec<Step>,
    /// The bytes of each [`Source::Scratch`].
    pub scratch: Vec<usize>,
    /// How many of those last to the end, and how many are taken with those of the current task.
    lasting: usize,
    taken: usize,
    /// The slots that the current task must leave alone while the record holds a fault.
    guarded: Vec<Source>,
}

impl LaunchPlan {
    pub fn new(gpu: &'static Gpu, selection: Selection) -> LaunchPlan {
        let (task, picks, steps, scratch, lasting, taken, guarded) = Default::default();
        LaunchPlan {
            capabilities: gpu.capabilities,
            gpu,
            selection,
            task,
            picks,
            steps,
            scratch,
            lasting,
            taken,
            guarded,
        }
    }

    fn trusts(&self, path: FastPath) -> bool {
        self.gpu.trusts(path)
    }

    fn may_need_alignment(&self) -> bool {
        self.selection != Selection::Portable
    }

    /// How many threads may exchange values with no barrier.
    fn subgroup(&self) -> usize {
        let size = self.capabilities.subgroup;
        if size > 1 && self.trusts(FastPath::Subgroups) { size } else { 1 }
    }

    fn add(&mut self, task: &Task) {
        let first = self.steps.len();
        self.add_kernels(task);
        self.bound_work(first, cost::work(task));
        self.task += 1;
    }

    /// Cuts each kernel from `first` on into launches that fit a submission. Each may have up to
    /// all of `work`.
    fn bound_work(&mut self, first: usize, work: usize) {
        for step in self.steps.split_off(first) {
            match step {
                Step::Kernel(kernel) => {
                    let parts = Kernel { work, ..kernel }.split(self.gpu.submissions.parts(work));
                    self.steps.extend(parts.into_iter().map(Step::Kernel));
                }
                whole => self.steps.push(whole),
            }
        }
    }

    fn add_kernels(&mut self, task: &Task) {
        let (inputs, outputs) = (Array::of_all(&task.inputs), Array::of_all(&task.outputs));
        self.taken = self.lasting;
        match &task.op {
            Op::Fused(kernel) => fused::plan(self, kernel, &inputs, &outputs),
            Op::Horizontal(_) => {
                let (mut inputs, mut outputs) = (&inputs[..], &outputs[..]);
                let parts = task.kernels().map(|(fused, reads, writes)| {
                    let steps = Steps {
                        fused,
                        inputs: &inputs[..reads.len()],
                        outputs: &outputs[..writes.len()],
                    };
                    (inputs, outputs) = (&inputs[reads.len()..], &outputs[writes.len()..]);
                    steps
                });
                horizontal::plan(self, parts.collect());
            }
            Op::Scatter(how) => scatter::plan(self, *how, &inputs, &outputs[0]),
            Op::Kernel(call) => {
                let launch = Operands { call, task, inputs: &inputs, outputs: &outputs };
                kernel_as!(&call.op, GpuKernel).plan(self, &launch);
            }
        }
    }

    /// A vector that lasts for the current task.
    fn scratch(&mut self, dtype: DType, len: usize) -> Array {
        let index = self.taken;
        self.taken += 1;
        self.scratch.resize(self.scratch.len().max(self.taken), 0);
        self.scratch[index] = self.scratch[index].max(len.saturating_mul(dtype.size()));
        Array { source: Source::Scratch(index), dtype, layout: Layout::contiguous(&[len]) }
    }

    /// A copy of `array` in a dense `layout`, which lasts for the current task.
    fn laid_out(&mut self, array: &Array, layout: Layout) -> Array {
        let kernel = Fused::copy(&layout.shape, array.dtype, array.dtype);
        let memory = self.scratch(array.dtype, layout.numel());
        let copy = Array { layout, ..memory };
        fused::plan(self, &kernel, std::slice::from_ref(array), std::slice::from_ref(&copy));
        copy
    }

    /// A vector that lasts to the end of the program.
    fn lasting_scratch(&mut self, dtype: DType, len: usize) -> Array {
        self.taken = self.lasting;
        self.lasting += 1;
        self.scratch(dtype, len)
    }

    fn kernel(
        &mut self,
        name: &'static str,
        groups: usize,
        reach: usize,
        f: impl FnOnce(Var, Var),
    ) {
        self.kernel_of(name, [groups, THREADS], reach, f);
    }

    /// The same, for so many groups of so many threads.
    fn kernel_of(
        &mut self,
        name: &'static str,
        groups: [usize; 2],
        reach: usize,
        f: impl FnOnce(Var, Var),
    ) {
        let guarded = |group, thread| {
            if !self.guarded.is_empty() {
                guard_stores(self.guarded.clone(), !has_fault());
            }
            f(group, thread);
        };
        let kernel = kernel(name, self.capabilities, groups, reach, guarded);
        self.steps.push(Step::Kernel(kernel));
    }

    /// Adds a kernel with a thread for each of `0..count`.
    fn for_each(&mut self, name: &'static str, count: usize, reach: usize, f: impl FnOnce(Var)) {
        self.kernel(name, count.div_ceil(THREADS), reach, |group, thread| {
            let index = group * THREADS + thread;
            when(index.lt(size(count)), || f(index));
        });
    }

    /// Adds kernels that make the copies, many in each, since a launch costs more than a small copy.
    /// With `after_faults`, they copy only while the record holds one.
    pub fn copy(&mut self, runs: &[Run], after_faults: bool) {
        for runs in runs.chunks(crate::MAX_OPERANDS / 2) {
            let longest = runs.iter().map(|run| run.len).max().expect("a chunk is not empty");
            let copy = |index: Var| {
                for run in runs {
                    let layout = Layout::contiguous(&[run.len]);
                    let [from, to] = [run.from, run.to]
                        .map(|slot| Buffer::new(Source::Slot(slot), run.dtype, &layout));
                    when(index.lt(size(run.len)), || to.store(index, from.load(index)));
                }
            };
            let first = self.steps.len();
            match after_faults {
                true => {
                    self.for_each("restore", longest, longest, |at| when(has_fault(), || copy(at)))
                }
                false => self.for_each("copies", longest, longest, copy),
            }
            self.bound_work(first, longest * runs.len());
        }
    }
}

/// A run of elements to copy from one slot to the start of another.
pub struct Run {
    pub from: usize,
    pub to: usize,
    pub dtype: DType,
    pub len: usize,
}

/// A kernel that only writes to slot 0. Launched with no work, it changes nothing.
pub fn blank(capabilities: Capabilities) -> Kernel {
    kernel("blank", capabilities, [1, THREADS], 1, |_, thread| {
        let buffer = Buffer::new(Source::Slot(0), DType::U32, &Layout::contiguous(&[1]));
        when(thread.eq(0), || buffer.store(thread, thread.to(DType::U32)));
    })
}
