//! Scatter-add.

use burnish_ir::{DType, IndexRule};

use super::walk::Walk;
use super::{Array, Plan};
use crate::code::{Buffer, Var, offset, repeat, size, when};
use crate::faults::Reporter;

/// Up to this many indices for each line, one thread adds them in order, so results repeat exactly.
const FEW: usize = 64;
/// Without atomics, one launch takes at most this many indices of a line, which bounds its time.
const AT_ONCE: usize = 1 << 14;

pub fn plan(plan: &mut Plan, axis: usize, rule: IndexRule, inputs: &[Array], out: &Array) {
    let [indices, values] = inputs else { unreachable!("scatter has two inputs") };
    let (shape, dtype) = (&values.layout.shape, out.dtype);
    let reach = indices.reach().max(values.reach()).max(out.reach());
    let strides = |at: usize| {
        let target = if at == axis { 0 } else { out.layout.strides[at] };
        [indices.layout.strides[at], values.layout.strides[at], target]
    };
    let walk = |skipped: Option<usize>| {
        let axes = (0..shape.len()).filter(|&at| Some(at) != skipped);
        axes.fold(Walk::new(3), |walk, at| walk.with(shape[at], strides(at))).in_order_of(1)
    };
    // Checks the index at these offsets and, if it is good, calls `add` with an offset and a value.
    let visit = |at: &[Var], add: &dyn Fn(Var, Var)| {
        let index = indices.buffer().load(at[0]).bitcast(DType::I64);
        let (position, found) =
            Reporter::new().locate(rule, index, out.layout.shape[axis], at[0].eq(at[0]));
        let target = at[2] + position * offset(out.layout.strides[axis]);
        when(found, || add(target, values.buffer().load(at[1]).bitcast(dtype)));
    };

    if shape[axis] > FEW && plan.abilities.adds_atomically(dtype) {
        let walk = walk(None);
        return plan.for_each("scatter_add", walk.len(), reach, |index| {
            let buffer = Buffer::atomic(out.source, dtype, &out.layout);
            visit(&walk.offsets(index), &|at, value| buffer.add(at, value));
        });
    }
    let lines = walk(Some(axis));
    for start in (0..shape[axis]).step_by(AT_ONCE) {
        plan.for_each("scatter_add_in_order", lines.len(), reach, |line| {
            let (buffer, line) = (out.buffer(), lines.offsets(line));
            repeat(size(AT_ONCE.min(shape[axis] - start)), |turn| {
                let step = |(&first, stride)| first + (turn + size(start)) * offset(stride);
                let at: Vec<Var> = line.iter().zip(strides(axis)).map(step).collect();
                visit(&at, &|at, value| {
                    buffer.store(at, (buffer.load(at).bitcast(dtype) + value).bits());
                });
            });
        });
    }
}
