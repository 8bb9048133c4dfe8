//! A stable merge sort of unsigned keys, with a thread for each element.
//!
//! In each pass an element counts those that go before it, and so knows its place: at first among
//! a few neighbours, and then, by bisection, in the sorted run next to its own.

use burnish_ir::{ArgSort, DType};

use super::walk::Divisor;
use super::{Array, GpuKernel, LaunchPlan, Operands};
use crate::code::{Local, Var, repeat, select, size, word};

/// The length of the first sorted runs.
const FIRST_RUN: usize = 32;

impl GpuKernel for ArgSort {
    fn plan(&self, plan: &mut LaunchPlan, launch: &Operands) {
        add(plan, &launch.inputs[0], &launch.outputs[0]);
    }
}

fn add(plan: &mut LaunchPlan, keys: &Array, out: &Array) {
    let (count, len) = (out.layout.numel(), *out.layout.shape.last().expect("there is an axis"));
    let merges = len.div_ceil(FIRST_RUN).next_power_of_two().ilog2() as usize;
    // Passes write to the two sides in turn, and the last to the output.
    let mut sides = vec![(plan.scratch(keys.dtype, count), out.clone())];
    if merges > 0 {
        sides.push((plan.scratch(keys.dtype, count), plan.scratch(DType::I64, count)));
    }
    let write = |pass: usize, at: Var, key: Var, origin: Var| {
        let (keys, origins) = &sides[(merges - pass) % 2];
        keys.buffer().store(at, key);
        origins.buffer().store(at, origin);
    };

    plan.for_each("sort_runs", count, count, |index| {
        let (keys, position) = (keys.buffer(), Divisor::new(len).divide(index).1);
        let (key, own) = (keys.load(index), position % FIRST_RUN);
        let (start, place) = (index - own, Local::new(index - own));
        repeat((size(len) - (position - own)).min(FIRST_RUN), |turn| {
            let other = keys.load(start + turn);
            let goes_before = other.lt(key) | (other.eq(key) & turn.lt(own));
            place.set(place.get() + goes_before.to(word()));
        });
        write(0, place.get(), key, position.to(DType::U64));
    });
    for pass in 1..=merges {
        let (run, (keys, origins)) = (FIRST_RUN << (pass - 1), &sides[(merges - pass + 1) % 2]);
        plan.for_each("sort_merge", count, 2 * count, |index| {
            let (keys, position) = (keys.buffer(), Divisor::new(len).divide(index).1);
            let (key, row, width) = (keys.load(index), index - position, size(run));
            let own = position & (width - 1);
            let (start, is_second) = (position - own, (position & width).ne(0));
            let (other, before) = (start ^ width, Local::new(index.like(0)));
            repeat(size(run.ilog2() as usize + 1), |turn| {
                let tried = before.get() + (width >> turn);
                let exists = tried.le(width) & (other + tried).le(size(len));
                let found = keys.load(select(exists, row + other + tried - 1, index));
                let goes_before = found.lt(key) | (found.eq(key) & is_second);
                before.set(select(exists & goes_before, tried, before.get()));
            });
            let place = row + (start & !width) + own + before.get();
            write(pass, place, key, origins.buffer().load(index));
        });
    }
}
