//! The launch of the integer kernel. Successive products of the same rows, such as a query's, a key's
//! and a value's, are one launch: the rows are rounded once, and the threads meet once.

use burnish_ir::{Arg, KernelOp, Op, QuantizedMatmul, Result, Scheme, Task};

use super::integer::{IntegerPlan, Kernel, MAX_WEIGHTS};
use crate::executable::Launch;
use crate::memory;

/// Its operands are those of its tasks in turn.
pub struct Siblings {
    plan: IntegerPlan,
    count: usize,
    /// The offsets of each task's rows, weight and result.
    starts: [[isize; 3]; MAX_WEIGHTS],
}

fn scheme_of(task: &Task) -> Option<Scheme> {
    let Op::Kernel(call) = &task.op else { return None };
    let KernelOp::QuantizedMatmul(QuantizedMatmul { scheme, rounds: true }) = call.op else {
        return None;
    };
    Some(scheme)
}

/// Whether the tasks may run at once.
fn are_independent(a: &Task, b: &Task) -> bool {
    let spares = |a: &Task, b: &Task| {
        b.inputs.iter().chain(&b.outputs).all(|it| it.slot != a.outputs[0].slot)
    };
    spares(a, b) && spares(b, a)
}

impl Siblings {
    /// For as many of the first `tasks` as can go together, if the first is such a product.
    pub fn at_start_of(tasks: &[Task]) -> Option<Siblings> {
        let (scheme, x) = (scheme_of(&tasks[0])?, &tasks[0].inputs[0]);
        let kernel = Kernel::best(scheme).filter(|_| x.operand.layout.numel() > 0)?;
        let joins = |&at: &usize| {
            let task = &tasks[at];
            scheme_of(task) == Some(scheme)
                && (task.inputs[0].slot, &task.inputs[0].operand) == (x.slot, &x.operand)
                && tasks[..at].iter().all(|earlier| are_independent(earlier, task))
        };
        let count = 1 + (1..tasks.len().min(MAX_WEIGHTS)).take_while(joins).count();
        let (mut columns, mut starts) = ([0; MAX_WEIGHTS], [[0; 3]; MAX_WEIGHTS]);
        for (at, Task { inputs, outputs, .. }) in tasks[..count].iter().enumerate() {
            columns[at] = outputs[0].operand.layout.shape[1];
            starts[at] = [&inputs[0], &inputs[1], &outputs[0]].map(|it| it.operand.layout.offset);
        }
        let sizes = [0, 1].map(|axis| x.operand.layout.shape[axis]);
        Some(Siblings { plan: IntegerPlan::new(scheme, kernel, sizes, columns), count, starts })
    }

    pub fn count(&self) -> usize {
        self.count
    }
}

impl Launch for Siblings {
    unsafe fn run(&self, inputs: &[Arg], outputs: &[Arg]) -> Result<()> {
        let pair = |at: usize| {
            let at = at.min(self.count - 1);
            let [_, blocks, y] = self.starts[at];
            (
                memory::address::<u8>(&inputs[2 * at + 1], blocks).cast_const(),
                memory::address(&outputs[at], y),
            )
        };
        // SAFETY: the caller's contract, the operands are contiguous, and no result is another operand.
        unsafe {
            self.plan
                .multiply(memory::address(&inputs[0], self.starts[0][0]), std::array::from_fn(pair))
        }
    }
}
