//! A few rows times a quantized weight, which is limited by reading the weight.
//!
//! A thread decodes a strip of each of several columns, which share the strip of the rows. Its
//! nearest neighbours take the next strips, and the next ones other columns, so a subgroup reads
//! little of the rows.

use burnish_ir::{DType, ReduceOp, Scheme};

use super::blocks::{STRIP, Strips};
use crate::code::{Local, THREADS, Term, Var, WIDEST_ACCESS, fma, repeat, select, size, when};
use crate::kernels::elementwise::decode;
use crate::kernels::steps::clamp;
use crate::kernels::team::{Combiner, Team};
use crate::kernels::walk::Divisor;
use crate::kernels::{Array, LaunchPlan};

/// A thread's columns, and its most rows.
const COLUMNS: usize = 4;
const ROWS: usize = 2;
/// The neighbours that share a column.
const NEAR: Team = Team { lanes: 8, pace: 1 };
/// The threads that read the same strips of the rows.
const BESIDE: Team = Team { lanes: 4, pace: NEAR.lanes };

pub fn plan(plan: &mut LaunchPlan, scheme: Scheme, [x, blocks, y]: [&Array; 3]) {
    let (rows, depth, columns) = (x.layout.shape[0], x.layout.shape[1], y.layout.shape[1]);
    let has_blocks = scheme.block().0 > 1;
    let len = if has_blocks { STRIP } else { (WIDEST_ACCESS / 2).min(1 << depth.trailing_zeros()) };
    let (strips, block) = (depth / len, NEAR.lanes * BESIDE.lanes);
    // Further blocks of threads share a column only while there are too few columns to go round.
    let row_groups = rows.div_ceil(ROWS);
    let wanted = plan.capabilities.groups * THREADS / (row_groups * columns.div_ceil(COLUMNS));
    let far = 1 << (wanted.min(strips) / NEAR.lanes).clamp(1, THREADS / block).ilog2();
    let (far, each) = (Team { lanes: far, pace: block }, THREADS / (NEAR.lanes * far) * COLUMNS);
    let reach = [x, blocks, y].map(Array::reach).into_iter().fold(depth * columns, usize::max);
    let (groups, subgroup) = (row_groups * columns.div_ceil(each), plan.subgroup());
    plan.kernel("quantized_dots", groups, reach, |group, thread| {
        // Neighbouring groups take the same columns, which are then read from memory once.
        let (column_group, row_group) = Divisor::new(row_groups).divide(group);
        let seat = thread / (block * far.lanes) * BESIDE.lanes + BESIDE.lane(thread);
        let lane = far.lane(thread) * NEAR.lanes + NEAR.lane(thread);
        let lines = |first: Var, count: usize, len: usize| -> Vec<(Var, Var)> {
            (0..count).map(|at| clamp(first + at, len)).collect()
        };
        let own_rows = lines(row_group * ROWS, rows.min(ROWS), rows);
        let own_columns = lines(column_group * each + seat * COLUMNS, COLUMNS, columns);
        let weights: Box<dyn Fn(Var, Var) -> Vec<Var>> = if has_blocks {
            let strips = Strips::new(scheme, blocks);
            Box::new(move |first, strip| strips.load(first, strip))
        } else {
            let (halves, value) = (blocks.packed(len), |bits| decode(bits, scheme.dtype()));
            Box::new(move |first, strip| {
                halves.load((first + strip) * len, len).into_iter().map(value).collect()
            })
        };
        let (input, x, y, zero) = (x.dtype, x.packed(len), y.buffer(), 0.0.of(DType::F32));
        let sums = |_| own_rows.iter().map(|_| Local::new(zero)).collect::<Vec<_>>();
        let (sums, stride): (Vec<_>, _) = (own_columns.iter().map(sums).collect(), size(strips));
        let lanes = NEAR.lanes * far.lanes;
        repeat(size(strips.div_ceil(lanes)), |turn| {
            let (strip, within) = clamp(turn * lanes + lane, strips);
            let inputs = own_rows.iter().map(|&(row, _)| x.load((row * stride + strip) * len, len));
            let inputs = inputs.map(|bits| bits.into_iter().map(|it| decode(it, input)).collect());
            let inputs: Vec<Vec<Var>> = inputs.collect();
            for (&(column, _), sums) in own_columns.iter().zip(&sums) {
                let weights = weights(column * stride, strip);
                for (inputs, sum) in inputs.iter().zip(sums) {
                    let terms = inputs.iter().zip(&weights);
                    let more = terms.fold(sum.get(), |sum, (&x, &w)| fma(x, w, sum));
                    sum.set(select(within, more, sum.get()));
                }
            }
        });
        let mut combiner = Combiner::new(thread, subgroup);
        for (&(column, has_column), sums) in own_columns.iter().zip(&sums) {
            for (&(row, has_row), sum) in own_rows.iter().zip(sums) {
                let add = |sum, team| combiner.combine(team, ReduceOp::Sum, sum, DType::F32);
                let total = [NEAR, far].into_iter().fold(sum.get(), add);
                when(has_row & has_column & lane.eq(0), || {
                    y.store(row * size(columns) + column, total.bits())
                });
            }
        }
    });
}
