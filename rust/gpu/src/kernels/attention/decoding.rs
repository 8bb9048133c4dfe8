//! Attention of a few queries to many keys, which is limited by reading the keys and values.
//!
//! A group for each head would leave most of a device idle, so the keys are dealt out to *parts*,
//! and within a part to teams of threads. Each team keeps a running softmax of its keys, whose
//! columns its lanes share. A second kernel joins the parts.

use burnish_ir::{AttentionResult, ReduceOp};

use super::{Job, KEY, QUERY, VALUE, share};
use crate::code::{Local, THREADS, Term, Var, fma, repeat, size, when};
use crate::kernels::elementwise::{combine, decode, encode};
use crate::kernels::steps::clamp;
use crate::kernels::team::{Combiner, Team};
use crate::kernels::walk::Divisor;
use crate::kernels::{Array, LaunchPlan};

const MAX_QUERIES: usize = 4;
const MIN_KEYS: usize = 64;
/// The most columns that a lane keeps, of the query and of the output.
const MAX_COLUMNS: usize = 16;
/// A part has at least this many keys for each team, and a team at most so many.
const TURNS: (usize, usize) = (4, 1024);
/// A part's record holds its peak and its total, and then its sums.
const HEAD: usize = 2;

/// Does nothing unless `job` is of this kind.
pub(super) fn plan(plan: &mut LaunchPlan, job: &Job) -> Option<()> {
    let [(AttentionResult::Output, output)] = job.results[..] else { return None };
    if job.lens[QUERY] > MAX_QUERIES || job.lens[KEY] < MIN_KEYS {
        return None;
    }
    let (dtype, sides) = (job.dtype, [KEY, VALUE]);
    let run = job.alignment(KEY).min(job.alignment(VALUE));
    let runs = sides.map(|side| job.width(side) / run);
    let subgroup = plan.subgroup();
    let lanes = runs[0].max(runs[1]).next_power_of_two().min(subgroup);
    if runs.iter().any(|runs| runs.div_ceil(lanes) * run > MAX_COLUMNS) {
        return None;
    }
    let (team, across) = (Team { lanes, pace: 1 }, Team { lanes: THREADS / lanes, pace: lanes });
    let (rows, width) = (job.heads.len() * job.lens[QUERY], job.width(VALUE));
    let turns = job.lens[KEY].div_ceil(across.lanes);
    let parts = (plan.capabilities.groups / rows).min(turns / TURNS.0).max(turns.div_ceil(TURNS.1));
    let records: Array = plan.scratch(dtype, rows * parts * (HEAD + width));
    let reach = job.reach().max(records.reach());
    let record = |row: Var, part: Var| (row * size(parts) + part) * size(HEAD + width);

    plan.kernel("attention_parts", rows * parts, reach, |group, thread| {
        // Neighbouring groups have queries that share their keys.
        let (part, row) = Divisor::new(rows).divide(group);
        let (head, query) = Divisor::new(job.lens[QUERY]).divide(row);
        let (m, zero) = (&job.matrices(&job.buffers(), head), 0.0.of(dtype));
        let packed = sides.map(|side| job.arrays[side].packed(run));
        // The first column of each of the lane's runs, and whether it is there.
        let own = runs.map(|runs| {
            let own = (0..runs.div_ceil(lanes)).map(|n| clamp(team.lane(thread) + n * lanes, runs));
            own.map(|(index, is_there)| (index * run, is_there)).collect::<Vec<_>>()
        });
        let columns = |side: usize| {
            own[side]
                .iter()
                .flat_map(|&(first, is_there)| (0..run).map(move |n| (first + n, is_there)))
        };
        let load = |side: usize, key: Var, is_seen: Var| {
            let matrix = &m[sides[side]];
            let load = |&(first, is_there): &(Var, Var)| {
                packed[side].load_if(is_there & is_seen, matrix.at(key, first), run)
            };
            own[side]
                .iter()
                .flat_map(load)
                .map(|bits| decode(bits, matrix.dtype))
                .collect::<Vec<Var>>()
        };
        let asked: Vec<Var> =
            columns(0).map(|(column, valid)| m[QUERY].get(query, column, valid)).collect();
        let sums: Vec<Local> = columns(1).map(|_| Local::new(zero)).collect();
        let (peak, total) = (Local::new(job.hidden()), Local::new(zero));
        let (sight, scaling, stride) =
            (job.sight(m, query), job.scaling(), size(parts * across.lanes));
        let first = job.first_key(m, query, sight.end);
        let mut combiner = Combiner::new(thread, subgroup);
        repeat((sight.end - first + stride - 1) / stride, |turn| {
            let key = first + turn * stride + part * across.lanes + across.lane(thread);
            let is_seen = key.lt(sight.end);
            let (keys, values) = (load(0, key, is_seen), load(1, key, is_seen));
            let product = asked.iter().zip(keys).fold(zero, |sum, (&a, b)| fma(a, b, sum));
            let product = combiner.combine(team, ReduceOp::Sum, product, dtype);
            let score = job.score(m, (product, scaling), [query, key], sight);
            let highest = combine(ReduceOp::Max, peak.get(), score.value, dtype);
            let [shrinkage, odds] =
                [peak.get(), score.value].map(|it| job.odds(it, job.shift(highest)));
            peak.set(highest);
            total.set(fma(total.get(), shrinkage, odds));
            let weight = score.kept(odds);
            for (sum, value) in sums.iter().zip(values) {
                sum.set(fma(weight, value, sum.get() * shrinkage));
            }
        });

        let highest = combiner.combine(across, ReduceOp::Max, peak.get(), dtype);
        let shrinkage = job.odds(peak.get(), job.shift(highest));
        let mut add =
            |own: Local| combiner.combine(across, ReduceOp::Sum, own.get() * shrinkage, dtype);
        let (total, sums): (_, Vec<Var>) = (add(total), sums.into_iter().map(add).collect());
        let (records, start) = (records.buffer(), record(row, part));
        when(thread.eq(0), || {
            records.store(start, highest.bits());
            records.store(start + 1, total.bits());
        });
        for ((column, is_there), sum) in columns(1).zip(sums) {
            when(is_there & thread.lt(lanes), || records.store(start + HEAD + column, sum.bits()));
        }
    });

    plan.for_each("attention_join", rows * width, reach, |index| {
        let (row, column) = Divisor::new(width).divide(index);
        let (head, query) = Divisor::new(job.lens[QUERY]).divide(row);
        let (records, zero) = (records.buffer(), 0.0.of(dtype));
        let read = |part: Var, at: Var| records.load(record(row, part) + at).bitcast(dtype);
        let [peak, total, sum] = [job.hidden(), zero, zero].map(Local::new);
        let [first, second] = [0, 1].map(|at| index.like(at));
        repeat(size(parts), |part| {
            peak.set(combine(ReduceOp::Max, peak.get(), read(part, first), dtype))
        });
        repeat(size(parts), |part| {
            let odds = job.odds(read(part, first), job.shift(peak.get()));
            total.set(fma(odds, read(part, second), total.get()));
            sum.set(fma(odds, read(part, column + HEAD), sum.get()));
        });
        let to = &job.matrices(&job.buffers(), head)[output];
        to.buffer.store(to.at(query, column), encode(sum.get() * share(total.get()), to.dtype));
    });
    Some(())
}
