//! Products of one column in many batches that lie side by side, as a depthwise convolution is.
//!
//! A tile would be nearly empty, and would read its batch with a stride. Here a thread sums a run of
//! batches for one row, and its neighbours take the next runs.

use super::LaunchPlan;
use super::elementwise::decode;
use super::epilogue::BoundEpilogue;
use super::product::{LEFT, Product, RESULT, RIGHT};
use super::steps::clamp;
use super::walk::{Divisor, add_offsets};
use crate::code::{Local, THREADS, Term, WIDEST_ACCESS, fma, offset, repeat, size};

/// Bounds on the depth of a part. The upper one bounds rounding error.
const PART_DEPTHS: (usize, usize) = (64, 1024);

pub fn suits(product: &Product) -> bool {
    product.columns.len() == 1 && product.batches.innermost(LEFT).1 == 1
}

pub fn plan(plan: &mut LaunchPlan, product: &Product, epilogue: BoundEpilogue) {
    let Product { inputs, rows, depth, .. } = product;
    let (dtype, batches) = (inputs[LEFT].dtype.widened(), product.batches.innermost(LEFT).0);
    let run = (WIDEST_ACCESS / inputs[LEFT].dtype.size()).min(1 << batches.trailing_zeros());
    let runs = product.batches.clone().in_runs(run);
    let is_packed = [LEFT, RIGHT].map(|side| product.has_runs(side, &product.batches, run));
    let count = runs.len() * rows.len();
    let parts = (plan.capabilities.groups * THREADS / count).min(depth.len() / PART_DEPTHS.0);
    let each = depth.len().div_ceil(parts.max(1)).min(PART_DEPTHS.1);
    let parts = depth.len().div_ceil(each);
    let groups = (count * parts).div_ceil(THREADS);
    let stored = product.result_run(&product.batches, run);
    product.launch(plan, "depthwise", [groups, parts, stored], epilogue, |group, thread, store| {
        let (index, valid) = clamp(group * THREADS + thread, count * parts);
        let (rest, batch) = Divisor::new(runs.len()).divide(index);
        let (part, row) = Divisor::new(rows.len()).divide(rest);
        let start = add_offsets(&runs.offsets(batch), &rows.offsets(row));
        let paces = [LEFT, RIGHT, RESULT].map(|stream| offset(product.batches.innermost(stream).1));
        let buffers =
            [LEFT, RIGHT].map(|side| inputs[side].packed(if is_packed[side] { run } else { 1 }));
        let sums: Vec<Local> = (0..run).map(|_| Local::new(0.0.of(dtype))).collect();
        let first = part * size(each);
        repeat((size(depth.len()) - first).min(size(each)), |turn| {
            let streams = add_offsets(&start, &depth.offsets(first + turn));
            let [left, right] = [LEFT, RIGHT].map(|side| {
                let (at, is_there) = product.locate(side, &streams, turn.eq(turn));
                let one = |n: usize| buffers[side].load_if(is_there, at + paces[side] * n, 1)[0];
                let bits = match is_packed[side] {
                    true => buffers[side].load_if(is_there, at, run),
                    false => (0..run).map(one).collect(),
                };
                bits.into_iter().map(|bits| decode(bits, inputs[side].dtype)).collect::<Vec<_>>()
            });
            for (sum, (a, b)) in sums.iter().zip(left.into_iter().zip(right)) {
                sum.set(fma(a, b, sum.get()));
            }
        });
        let sums: Vec<_> = sums.iter().map(|sum| sum.get()).collect();
        for (n, sums) in sums.chunks(stored).enumerate() {
            store(part, start[RESULT] + paces[RESULT] * (n * stored), sums, valid);
        }
    });
}
