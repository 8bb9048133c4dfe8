//! The kernels for each kind of task. They are chosen by rule, so nothing is ever tuned.

mod attention;
mod convolution;
mod cumulative;
mod elementwise;
mod ending;
mod fused;
mod library;
mod maps;
mod math;
mod pool;
mod product;
mod quantized;
mod reduction;
mod scatter;
mod sort;
mod steps;
mod sums;
mod tiles;
mod walk;

use burnish_ir::{DType, Fused, Layout, Op, Operand, Task, Use};

use self::ending::Ending;
use self::steps::Steps;
use crate::abilities::Abilities;
use crate::code::{Binding, Buffer, Kernel, Source, THREADS, Var, kernel, size, when};
use crate::device::Gpu;
use crate::launch::Step;

/// An operand, and where it is.
#[derive(Clone)]
struct Array {
    source: Source,
    dtype: DType,
    layout: Layout,
}

impl Array {
    fn buffer(&self) -> Buffer {
        Buffer::new(self.source, self.dtype, &self.layout)
    }

    fn binding(&self, written: bool) -> Binding {
        Binding { written, ..Binding::new(self.source, self.dtype, &self.layout, 0) }
    }

    /// The greatest count or offset that walking it takes.
    fn reach(&self) -> usize {
        let (low, high) = self.layout.span();
        self.layout.numel().max(high.abs_diff(low))
    }
}

/// The kernels of some tasks, in order.
pub struct Plan {
    abilities: Abilities,
    /// The device whose vendor's libraries may be used.
    library_device: Option<&'static Gpu>,
    pub steps: Vec<Step>,
    /// The bytes of each [`Source::Scratch`].
    pub scratch: Vec<usize>,
    /// How many of those the current task has taken.
    taken: usize,
}

impl Plan {
    pub fn new(abilities: Abilities, library_device: Option<&'static Gpu>) -> Plan {
        Plan { abilities, library_device, steps: Vec::new(), scratch: Vec::new(), taken: 0 }
    }

    pub fn add(&mut self, task: &Task) {
        let arrays = |uses: &[Use]| -> Vec<Array> {
            let array = |Use { slot, operand }: &Use| Array {
                source: Source::Slot(*slot),
                dtype: operand.dtype,
                layout: operand.layout.clone(),
            };
            uses.iter().map(array).collect()
        };
        let (inputs, outputs) = (arrays(&task.inputs), arrays(&task.outputs));
        self.taken = 0;
        match &task.op {
            Op::Fused(kernel) => fused::plan(self, kernel, &inputs, &outputs),
            Op::Maps(_) => {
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
                maps::plan(self, parts.collect());
            }
            Op::Matmul(..) | Op::Conv(..) => {
                self.product(&task.op, &inputs, &task.outputs[0].operand, None, &outputs);
            }
            Op::Followed(how) => {
                let (factors, others) = inputs.split_at(how.factors);
                self.product(
                    &how.product,
                    factors,
                    &how.result,
                    Some((&how.tail, others)),
                    &outputs,
                );
            }
            Op::QuantizedMatmul(scheme) => quantized::matmul(self, *scheme, &inputs, &outputs),
            Op::Dequantize(scheme) => quantized::dequantize(self, *scheme, &inputs[0], &outputs[0]),
            Op::Pool(kind, window) => pool::plan(self, *kind, window, &inputs, &outputs[0]),
            Op::Attention(how, parts) => attention::plan(self, *how, parts, &inputs, &outputs),
            Op::Scatter(how) => scatter::plan(self, *how, &inputs, &outputs[0]),
            Op::Cumulative(op, axis) => cumulative::plan(self, *op, *axis, &inputs[0], &outputs[0]),
            Op::ArgSort => sort::plan(self, &inputs[0], &outputs[0]),
        }
    }

    fn product(
        &mut self,
        op: &Op,
        inputs: &[Array],
        result: &Operand,
        tail: Option<(&Fused, &[Array])>,
        outputs: &[Array],
    ) {
        let (factors, layout) = (&inputs[..2], &result.layout);
        let (product, precision, epilogue, axis) = match op {
            Op::Matmul(precision, epilogue) => {
                (product::matmul(factors, layout), *precision, epilogue, layout.shape.len() - 1)
            }
            Op::Conv(kind, conv, epilogue) => {
                (convolution::product(*kind, conv, factors, layout), conv.precision, epilogue, 1)
            }
            _ => unreachable!("{op:?} is no product"),
        };
        let bias = inputs.get(2).map(|bias| (bias, axis));
        let ending = Ending { result, bias, relu: epilogue.relu, tail, outputs };
        if library::plan(self, op, factors, ending).is_none() {
            product.plan(self, precision, &ending);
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

    fn kernel(
        &mut self,
        name: &'static str,
        groups: usize,
        reach: usize,
        f: impl FnOnce(Var, Var),
    ) {
        self.steps.push(Step::Kernel(kernel(name, self.abilities, groups, reach, f)));
    }

    /// Adds a kernel with a thread for each of `0..count`.
    fn for_each(&mut self, name: &'static str, count: usize, reach: usize, f: impl FnOnce(Var)) {
        self.kernel(name, count.div_ceil(THREADS), reach, |group, thread| {
            let index = group * THREADS + thread;
            when(index.lt(size(count)), || f(index));
        });
    }
}

/// A run of elements to copy from one slot to the start of another.
pub struct Run {
    pub from: usize,
    pub to: usize,
    pub dtype: DType,
    pub len: usize,
}

/// Kernels that make the copies, many in each, since a launch costs more than a small copy.
pub fn copies(abilities: Abilities, runs: &[Run]) -> Vec<Step> {
    let mut plan = Plan::new(abilities, None);
    for runs in runs.chunks(crate::MAX_OPERANDS / 2) {
        let longest = runs.iter().map(|run| run.len).max().expect("a chunk is not empty");
        plan.for_each("copies", longest, longest, |index| {
            for run in runs {
                let layout = Layout::contiguous(&[run.len]);
                let [from, to] = [run.from, run.to]
                    .map(|slot| Buffer::new(Source::Slot(slot), run.dtype, &layout));
                when(index.lt(size(run.len)), || to.store(index, from.load(index)));
            }
        });
    }
    plan.steps
}

/// A kernel that only writes to slot 0. Launched with no work, it changes nothing.
pub fn blank(abilities: Abilities) -> Kernel {
    kernel("blank", abilities, 1, 1, |_, thread| {
        let buffer = Buffer::new(Source::Slot(0), DType::U32, &Layout::contiguous(&[1]));
        when(thread.eq(0), || buffer.store(thread, thread.to(DType::U32)));
    })
}
