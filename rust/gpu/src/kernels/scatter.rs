//! Scatter.

use burnish_ir::{DType, Layout, Scatter};

use super::walk::Walk;
use super::{Array, Plan};
use crate::code::{Buffer, Var, offset, repeat, size, when};
use crate::faults::Reporter;

/// Up to this many indices for each line, one thread writes them in order, so results repeat exactly.
const FEW: usize = 64;
/// Without atomics, one launch takes at most this many indices of a line, which bounds its time.
const AT_ONCE: usize = 1 << 14;

pub fn plan(plan: &mut Plan, how: Scatter, inputs: &[Array], out: &Array) {
    let Scatter { axis, rule, adds } = how;
    let [indices, values] = inputs else { unreachable!("scatter has two inputs") };
    let shape = &values.layout.shape;
    let dtype = if adds && out.dtype.is_float() { out.dtype } else { out.dtype.bits() };
    let reach = indices.reach().max(values.reach()).max(out.reach());
    let strides = |at: usize| {
        let target = if at == axis { 0 } else { out.layout.strides[at] };
        [indices.layout.strides[at], values.layout.strides[at], target, isize::from(at == axis)]
    };
    let walk = |skipped: Option<usize>| {
        let axes = (0..shape.len()).filter(|&at| Some(at) != skipped);
        axes.fold(Walk::new(4), |walk, at| walk.with(shape[at], strides(at))).in_order_of(1)
    };
    // Checks the index at these offsets and, if it is good, calls `write` with an offset and a value.
    let visit = |at: &[Var], write: &dyn Fn(Var, Var)| {
        let index = indices.buffer().load(at[0]).bitcast(DType::I64);
        let (position, found) =
            Reporter::new().locate(rule, index, out.layout.shape[axis], at[0].eq(at[0]));
        let target = at[2] + position * offset(out.layout.strides[axis]);
        when(found, || write(target, values.buffer().load(at[1]).bitcast(dtype)));
    };

    if adds && shape[axis] > FEW && plan.abilities.adds_atomically(dtype) {
        let walk = walk(None);
        return plan.for_each("scatter_add", walk.len(), reach, |index| {
            let buffer = Buffer::atomic(out.source, dtype, &out.layout);
            visit(&walk.offsets(index), &|at, value| buffer.add(at, value));
        });
    }
    if !adds && shape[axis] > FEW && shape[axis] <= u32::MAX as usize {
        // Each value claims its element with its number along the axis, and the highest writes.
        let (walk, layout) = (walk(None), Layout { offset: 0, ..out.layout.clone() });
        let claims = Array { layout, ..plan.scratch(DType::U32, out.reach()) };
        let mut pass = |name, step: &dyn Fn(Var, Var, Var)| {
            plan.for_each(name, walk.len(), reach, |index| {
                let at = walk.offsets(index);
                visit(&at, &|target, value| step(target, value, at[3].to(DType::U32)));
            });
        };
        pass("scatter_clear", &|at, _, number| claims.buffer().store(at, number.like(0)));
        pass("scatter_claim", &|at, _, number| {
            Buffer::atomic(claims.source, DType::U32, &claims.layout).raise(at, number);
        });
        return pass("scatter_put", &|at, value, number| {
            when(claims.buffer().load(at).eq(number), || out.buffer().store(at, value));
        });
    }
    let lines = walk(Some(axis));
    for start in (0..shape[axis]).step_by(AT_ONCE) {
        plan.for_each("scatter_in_order", lines.len(), reach, |line| {
            let (buffer, line) = (out.buffer(), lines.offsets(line));
            repeat(size(AT_ONCE.min(shape[axis] - start)), |turn| {
                let step = |(&first, stride)| first + (turn + size(start)) * offset(stride);
                let at: Vec<Var> = line.iter().zip(strides(axis)).map(step).collect();
                visit(&at, &|at, value| {
                    let new = if adds { buffer.load(at).bitcast(dtype) + value } else { value };
                    buffer.store(at, new.bits());
                });
            });
        });
    }
}
