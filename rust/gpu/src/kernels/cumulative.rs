//! Running sums and products.
//!
//! A line is cut into chunks, and each is run through alone. The chunks' totals are then run
//! through in the same way, and each chunk takes in the total of those before it.

use burnish_ir::{Cumulative, Layout, ReduceOp};

use super::elementwise::{combine, identity};
use super::walk::Divisor;
use super::{Array, GpuKernel, LaunchPlan, Operands};
use crate::code::{Local, Shared, THREADS, barrier, repeat, select, size, when};

/// The chunk that one thread takes in order.
const SERIAL: usize = 64;

impl GpuKernel for Cumulative {
    fn plan(&self, plan: &mut LaunchPlan, launch: &Operands) {
        add(plan, self.function, self.axis, &launch.inputs[0], &launch.outputs[0]);
    }
}

fn add(plan: &mut LaunchPlan, op: ReduceOp, axis: usize, input: &Array, out: &Array) {
    let (shape, dtype, reach) = (&out.layout.shape, out.dtype, out.reach());
    let [outer, len, inner]: [usize; 3] =
        [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()];
    // Along the innermost axis, a group shares a chunk, so that its loads are neighbours.
    let together = inner == 1 && len > SERIAL;
    let chunk = if together { THREADS } else { SERIAL };
    let chunks = len.div_ceil(chunk);
    let per_chunk = |plan: &mut LaunchPlan| Array {
        layout: Layout::contiguous(&[outer, chunks, inner]),
        ..plan.scratch(dtype, outer * chunks * inner)
    };
    let totals = per_chunk(plan);

    if together {
        plan.kernel("cumulative_shared", outer * chunks, reach, |group, thread| {
            let (line, part) = Divisor::new(chunks).divide(group);
            let position = part * THREADS + thread;
            let at = line * size(len) + position.min(size(len - 1));
            let mut total = input.buffer().load(at).bitcast(dtype);
            let shared = Shared::new(dtype, THREADS, None);
            for distance in (0..THREADS.ilog2()).map(|round| 1usize << round) {
                shared.store(thread, total);
                barrier();
                let earlier = shared.load(thread - thread.min(distance));
                total = select(thread.ge(distance), combine(op, earlier, total, dtype), total);
                barrier();
            }
            when(position.lt(size(len)), || out.buffer().store(at, total.bits()));
            when(thread.eq(THREADS - 1), || totals.buffer().store(group, total.bits()));
        });
    } else {
        plan.for_each("cumulative", outer * chunks * inner, reach, |index| {
            let (rest, column) = Divisor::new(inner).divide(index);
            let (line, part) = Divisor::new(chunks).divide(rest);
            let (from, to) = (input.buffer(), out.buffer());
            let (start, total) = (part * SERIAL, Local::new(identity(op, dtype)));
            repeat((size(len) - start).min(SERIAL), |turn| {
                let at = (line * size(len) + start + turn) * size(inner) + column;
                let x = from.load(at).bitcast(dtype);
                total.set(select(turn.eq(0), x, combine(op, total.get(), x, dtype)));
                to.store(at, total.get().bits());
            });
            totals.buffer().store(index, total.get().bits());
        });
    }
    if chunks == 1 {
        return;
    }

    let running = per_chunk(plan);
    add(plan, op, 1, &totals, &running);
    plan.for_each("cumulative_carry", out.layout.numel(), reach, |index| {
        let (rest, column) = Divisor::new(inner).divide(index);
        let (line, position) = Divisor::new(len).divide(rest);
        when(position.ge(chunk), || {
            let before = (line * size(chunks) + position / chunk - 1) * size(inner) + column;
            let (before, to) = (running.buffer().load(before).bitcast(dtype), out.buffer());
            to.store(index, combine(op, before, to.load(index).bitcast(dtype), dtype).bits());
        });
    });
}
