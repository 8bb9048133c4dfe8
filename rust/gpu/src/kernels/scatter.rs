//! Scatter.

use burnish_ir::{DType, FastPath, Layout, Scatter};

use super::walk::Walk;
use super::{Array, LaunchPlan};
use crate::capabilities::AtomicAdd;
use crate::code::{Buffer, Term, Var, offset, parameter, repeat, select, size, when, word};
use crate::faults::{Reporter, has_fault, position};

/// Up to this many indices for each line, one thread writes them in order, so results repeat exactly.
const FEW: usize = 64;
/// Without atomics, one launch takes at most this many indices of a line, which bounds its time.
const AT_ONCE: usize = 1 << 14;

/// Along the axis `at`: those of the indices, the values, the line in `out`, and the place on `axis`.
fn strides(axis: usize, inputs: &[Array], out: &Array, at: usize) -> [isize; 4] {
    let target = if at == axis { 0 } else { out.layout.strides[at] };
    [inputs[0].layout.strides[at], inputs[1].layout.strides[at], target, isize::from(at == axis)]
}

fn walk(axis: usize, inputs: &[Array], out: &Array, skipped: Option<usize>) -> Walk {
    let shape = &inputs[1].layout.shape;
    let axes = (0..shape.len()).filter(|&at| Some(at) != skipped);
    let with = |walk: Walk, at| walk.with(shape[at], strides(axis, inputs, out, at));
    axes.fold(Walk::new(4), with).in_order_of(1)
}

/// Notes in `journal`, for each value, one more than the offset that it goes to, or 0 if there is
/// none; and what is there now.
pub fn save(
    plan: &mut LaunchPlan,
    how: Scatter,
    inputs: &[Array],
    out: &Array,
    journal: &[Array; 2],
) {
    let (Scatter { axis, rule, .. }, [offsets, olds]) = (how, journal);
    let (walk, reach) = (walk(axis, inputs, out, None), inputs[0].reach().max(out.reach()));
    plan.for_each("scatter_save", walk.len(), reach.max(inputs[1].reach()), |number| {
        let (at, len) =
            (walk.offsets(number), parameter(out.layout.shape[axis] as u64, DType::U64));
        let (position, found) =
            position(rule, inputs[0].buffer().load(at[0]).bitcast(DType::I64), len);
        let target = at[2] + position * offset(out.layout.strides[axis]);
        offsets.buffer().store(number, select(found, target + 1, 0).to(DType::U64));
        olds.buffer().store(number, out.buffer().load(target));
    });
}

/// Puts back what [`save`] has noted, if the record holds a fault.
pub fn undo(plan: &mut LaunchPlan, out: &Array, [offsets, olds]: &[Array; 2]) {
    plan.for_each("scatter_undo", olds.reach(), out.reach().max(olds.reach()), |number| {
        when(has_fault(), || {
            let after = offsets.buffer().load(number).to(word());
            when(after.ne(0), || {
                out.buffer().store(after - 1.of(word()), olds.buffer().load(number))
            });
        });
    });
}

pub fn plan(plan: &mut LaunchPlan, how: Scatter, inputs: &[Array], out: &Array) {
    let Scatter { axis, rule, adds } = how;
    let [indices, values] = inputs else { unreachable!("scatter has two inputs") };
    let shape = &values.layout.shape;
    let dtype = if adds && out.dtype.is_float() { out.dtype } else { out.dtype.bits() };
    let reach = indices.reach().max(values.reach()).max(out.reach());
    let walk = |skipped| walk(axis, inputs, out, skipped);
    // Checks the index at these offsets and, if it is good, calls `write` with an offset and a value.
    let visit = |at: &[Var], write: &dyn Fn(Var, Var)| {
        let index = indices.buffer().load(at[0]).bitcast(DType::I64);
        let (position, found) =
            Reporter::new().locate(rule, index, out.layout.shape[axis], at[0].eq(at[0]));
        let target = at[2] + position * offset(out.layout.strides[axis]);
        when(found, || write(target, values.buffer().load(at[1]).bitcast(dtype)));
    };

    let atomic_add = plan.capabilities.atomic_add(dtype).filter(|_| adds && shape[axis] > FEW);
    if let Some(way) = atomic_add.filter(|_| plan.trusts(FastPath::Atomics(dtype))) {
        let walk = walk(None);
        return plan.for_each("scatter_add", walk.len(), reach, |index| {
            let buffer = |dtype| Buffer::atomic(out.source, dtype, &out.layout);
            visit(&walk.offsets(index), &|at, value| match way {
                AtomicAdd::Native => buffer(dtype).add(at, value),
                AtomicAdd::ByExchange => buffer(dtype.bits()).add_by_exchange(at, value),
            });
        });
    }
    let is_many = (FEW + 1..=u32::MAX as usize).contains(&shape[axis]);
    if !adds && is_many && plan.trusts(FastPath::Atomics(DType::U32)) {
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
                let at: Vec<Var> =
                    line.iter().zip(strides(axis, inputs, out, axis)).map(step).collect();
                visit(&at, &|at, value| {
                    let new = if adds { buffer.load(at).bitcast(dtype) + value } else { value };
                    buffer.store(at, new.bits());
                });
            });
        });
    }
}
