//! Fused kernels with reductions.
//!
//! Some threads, the *lanes*, share a row. They pass over its elements once for each reduction that
//! the next depends on, and combine what they found. If there are too few
//! rows to fill the device, each is cut into *parts*, and each pass is a kernel of its own that
//! begins by combining the parts' results. No sum uses atomics, so results repeat exactly.
//!
//! Where rows lie side by side, as a batch norm's channels do, a thread takes several *abreast*.

use burnish_ir::{DType, Level, ReduceOp, StepOp};

use super::elementwise::{combine, identity};
use super::runs::{BoundRuns, Runs};
use super::steps::{Point, Steps, clamp};
use super::team::{Combiner, Team, pack, unpack};
use super::walk::{Divisor, Walk, add_offsets};
use super::{Array, LaunchPlan, fused};
use crate::code::{Local, THREADS, Var, repeat, select, size, when};

/// The most turns of a thread's loop, and the most terms in them, which bound the rounding error of
/// its own sum.
const MAX_TURNS: usize = 256;
const MAX_TERMS: usize = 1024;
/// A row is cut only into parts of at least this many turns.
const MIN_TURNS: usize = 8;
/// The most elements that a thread keeps from pass to pass, so that a row is read once.
const MAX_KEPT: usize = 24;
/// The most rows that a thread takes abreast.
const MAX_ABREAST: usize = 4;

#[derive(Clone, Copy)]
struct Reduction {
    step: usize,
    op: ReduceOp,
    operand: usize,
    dtype: DType,
}

struct Shape<'a> {
    steps: Steps<'a>,
    /// With an index for each run, which lies either along a row or across `abreast` rows.
    rows: Walk,
    elements: Walk,
    runs: Runs,
    abreast: usize,
    /// Whether neighbouring threads are on one row, and not on neighbouring rows.
    along_rows: bool,
    lanes: usize,
    /// The runs that a thread takes in a turn.
    unroll: usize,
    subgroup: usize,
    parts: usize,
    /// In a part.
    turns: usize,
    /// How many passes have to end before each step is known.
    pass_of: Vec<usize>,
    reductions: Vec<Reduction>,
}

impl<'a> Shape<'a> {
    fn new(steps: Steps<'a>, plan: &LaunchPlan) -> Self {
        let (rows, elements) = (steps.walk(false), steps.walk(true));
        let along_rows = elements.pace(steps.leader()) <= rows.pace(steps.leader());
        let (wanted_groups, len) = (plan.capabilities.groups, steps.fused.steps.len());
        let is_large = fused::is_large(plan, steps.fused);
        let is_swift = is_large && len <= 4 * fused::SHORT;
        let moved = match (is_swift, along_rows) {
            (true, true) => Runs::new(steps, elements.clone(), Some(&rows)),
            (true, false) => Runs::up_to(MAX_ABREAST, steps, rows.clone(), Some(&elements)),
            (false, _) => Runs::single(steps, elements.clone()),
        };
        let (run, abreast) = if along_rows { (moved.len, 1) } else { (1, moved.len) };
        let (rows, elements) = (rows.in_runs(abreast), elements.in_runs(run));
        let runs = elements.len();
        let kept = if len <= 2 * fused::SHORT { MAX_KEPT } else { MAX_KEPT / 3 } / run;
        let (lanes, unroll) = if is_swift && along_rows && runs <= kept * THREADS {
            // Eight neighbours read whole lines of the cache.
            let lanes = runs.div_ceil(kept).max(runs.min(8)).next_power_of_two();
            (lanes, runs.div_ceil(lanes))
        } else {
            let most = match rows.len() {
                _ if along_rows => THREADS,
                rows @ ..32 if abreast > 1 => THREADS / rows.next_power_of_two(),
                ..32 => 64,
                rows if rows < wanted_groups * THREADS => 8,
                _ => 1,
            };
            let enough = [1, 8, 64].into_iter().find(|lanes| runs <= 4 * lanes);
            let unroll = if moved.len == 1 { 4 } else { 2 };
            (
                enough.unwrap_or(THREADS).min(most),
                if is_large && len <= fused::SHORT { unroll } else { 1 },
            )
        };
        let subgroup = if is_large && along_rows && lanes > 1 { plan.subgroup() } else { 1 };

        let turns = runs.div_ceil(lanes * unroll);
        let parts = (wanted_groups / rows.len().div_ceil(THREADS / lanes)).min(turns / MIN_TURNS);
        let turns_each =
            turns.div_ceil(parts.max(1)).min(MAX_TURNS).min(MAX_TERMS / (run * unroll));
        let parts = turns.div_ceil(turns_each);

        let (mut pass_of, mut reductions) = (Vec::new(), Vec::new());
        for (index, step) in steps.fused.steps.iter().enumerate() {
            let mut pass = step.op.operands().map(|operand| pass_of[operand]).max().unwrap_or(0);
            if let StepOp::Reduce(op, operand) = step.op {
                reductions.push(Reduction { step: index, op, operand, dtype: step.dtype });
                pass += 1;
            }
            pass_of.push(pass);
        }
        let turns = turns_each;
        Shape {
            steps,
            rows,
            elements,
            runs: moved,
            abreast,
            along_rows,
            lanes,
            unroll,
            subgroup,
            parts,
            turns,
            pass_of,
            reductions,
        }
    }

    fn last_pass(&self) -> usize {
        self.pass_of.iter().copied().max().unwrap_or(0)
    }

    /// The reductions that `pass` gathers, each with its number.
    fn gathered_in(&self, pass: usize) -> impl Iterator<Item = (usize, Reduction)> {
        let all = self.reductions.iter().copied().enumerate();
        all.filter(move |(_, reduction)| self.pass_of[reduction.step] == pass + 1)
    }

    fn has_work(&self, pass: usize) -> bool {
        let fused = self.steps.fused;
        let is_due =
            |&step: &usize| fused.steps[step].level == Level::Element && self.pass_of[step] == pass;
        pass < self.last_pass() || fused.outputs.iter().any(is_due)
    }
}

pub fn plan(plan: &mut LaunchPlan, steps: Steps) {
    let shape = Shape::new(steps, plan);
    let (rows, last) = (shape.rows.len(), shape.last_pass());
    let row_groups = rows.div_ceil(THREADS / shape.lanes);
    if shape.parts == 1 {
        return plan.kernel("reduce", row_groups, steps.reach(), |group, thread| {
            let mut thread = Thread::new(&shape, group, group.like(0), thread);
            for pass in 0..=last {
                let found = thread.pass(pass);
                for (row, found) in thread.rows.iter_mut().zip(found) {
                    for ((_, reduction), value) in shape.gathered_in(pass).zip(found) {
                        row.values[reduction.step] = Some(value);
                    }
                }
            }
            thread.store_rows();
        });
    }

    // For each reduction, part and row, the result in a 64-bit word.
    let results = plan
        .scratch(DType::U64, (shape.reductions.len() * rows * shape.abreast * shape.parts).max(1));
    for pass in 0..=last {
        let parts = if shape.has_work(pass) { shape.parts } else { 1 };
        let reach = steps.reach().max(results.reach());
        plan.kernel("reduce_parts", row_groups * parts, reach, |group, thread| {
            let (group, part) = Divisor::new(parts).divide(group);
            let mut thread = Thread::new(&shape, group, part, thread);
            thread.pass_in_parts(pass, &results);
            if pass == last {
                thread.store_rows();
            }
        });
    }
}

/// A thread of the kernel that is being written.
struct Thread<'a> {
    shape: &'a Shape<'a>,
    memory: BoundRuns<'a>,
    team: Team,
    combiner: Combiner,
    lane: Var,
    part: Var,
    row_index: Var,
    rows: Vec<Point>,
    /// The thread's runs, if it has so few that it keeps their values from pass to pass.
    kept: Vec<Vec<Point>>,
}

impl<'a> Thread<'a> {
    fn new(shape: &'a Shape, group: Var, part: Var, number: Var) -> Self {
        let (lanes, rows_each) = (shape.lanes, THREADS / shape.lanes);
        let (pace, row) =
            if shape.along_rows { (1, number / lanes) } else { (rows_each, number % rows_each) };
        let (team, combiner) = (Team { lanes, pace }, Combiner::new(number, shape.subgroup));
        let (row_index, valid) = clamp(group * rows_each + row, shape.rows.len());
        let memory = shape.runs.bind(shape.steps);
        let rows = memory.points(&shape.rows.offsets(row_index), valid, shape.abreast);
        let lane = team.lane(number);
        Thread { shape, memory, team, combiner, lane, part, row_index, rows, kept: Vec::new() }
    }

    fn runs(&self, turn: Var) -> Vec<Vec<Point>> {
        let Shape { lanes, unroll, turns, elements: ref walk, .. } = *self.shape;
        let first = (self.part * size(turns) + turn) * (lanes * unroll) + self.lane;
        let run = |at: usize| {
            let (index, valid) = clamp(first + at * lanes, walk.len());
            let offsets = add_offsets(&walk.offsets(index), &self.rows[0].offsets);
            self.memory.load(&offsets, valid & self.rows[0].valid)
        };
        (0..unroll).map(run).collect()
    }

    /// Goes over the part's elements, stores those that are due, and gives each row's reductions in
    /// the part.
    fn pass(&mut self, pass: usize) -> Vec<Vec<Var>> {
        let shape = self.shape;
        for (index, step) in shape.steps.fused.steps.iter().enumerate() {
            if step.level == Level::Row && shape.pass_of[index] <= pass {
                self.rows.iter_mut().for_each(|row| _ = self.memory.bound.value(index, row, &[]));
            }
        }
        if !shape.has_work(pass) {
            return Vec::new();
        }
        let reductions: Vec<_> = shape.gathered_in(pass).map(|(_, reduction)| reduction).collect();
        let zeros = |_| reductions.iter().map(|r| Local::new(identity(r.op, r.dtype))).collect();
        let totals: Vec<Vec<Local>> = self.rows.iter().map(zeros).collect();
        let due =
            self.memory.bound.outputs(Level::Element).filter(|due| shape.pass_of[due.1] == pass);
        let (outputs, steps): (Vec<usize>, Vec<usize>) = due.unzip();
        let visit = |thread: &Thread, runs: &mut [Vec<Point>]| {
            let bound = &thread.memory.bound;
            for run in &mut *runs {
                let of_rows = run.chunks_mut(shape.runs.len / shape.abreast);
                for ((points, Point { values: row, .. }), totals) in
                    of_rows.zip(&thread.rows).zip(&totals)
                {
                    for (reduction, total) in reductions.iter().zip(totals) {
                        let terms =
                            points.iter_mut().map(|at| bound.value(reduction.operand, at, row));
                        let term =
                            terms.reduce(|a, b| combine(reduction.op, a, b, reduction.dtype));
                        reduction.take(total, term.expect("a run has elements"), points[0].valid);
                    }
                    for at in points {
                        steps.iter().for_each(|&step| _ = bound.value(step, at, row));
                    }
                }
            }
            runs.iter().for_each(|run| thread.memory.store(&outputs, run));
        };
        if shape.turns == 1 && shape.unroll * shape.runs.len > 1 {
            let mut kept = std::mem::take(&mut self.kept);
            if kept.is_empty() {
                kept = self.runs(self.lane.like(0));
            }
            visit(self, &mut kept);
            self.kept = kept;
        } else {
            repeat(size(shape.turns), |turn| visit(self, &mut self.runs(turn)));
        }
        let shared = |totals: Vec<Local>| {
            reductions.iter().zip(totals).map(|(&r, total)| self.share(r, total.get())).collect()
        };
        totals.into_iter().map(shared).collect()
    }

    /// As [`Self::pass`], with the earlier passes' results read from `results`, and its own stored.
    fn pass_in_parts(&mut self, pass: usize, results: &Array) {
        let (shape, results, row_index) = (self.shape, results.buffer(), self.row_index);
        // Neighbouring threads read neighbouring results.
        let place = |number: usize, nth: usize, part: Var| {
            let [rows, parts] = [shape.rows.len(), shape.parts].map(size);
            let within =
                if shape.along_rows { row_index * parts + part } else { part * rows + row_index };
            size(number * shape.abreast + nth) * rows * parts + within
        };
        for (number, reduction) in (0..pass).flat_map(|earlier| shape.gathered_in(earlier)) {
            let zero = identity(reduction.op, reduction.dtype);
            let totals: Vec<Local> = self.rows.iter().map(|_| Local::new(zero)).collect();
            repeat(size(shape.parts.div_ceil(shape.lanes)), |turn| {
                let (part, valid) = clamp(turn * shape.lanes + self.lane, shape.parts);
                for (nth, total) in totals.iter().enumerate() {
                    let found = results.load(place(number, nth, part));
                    reduction.take(total, unpack(found, reduction.dtype), valid);
                }
            });
            for (nth, total) in totals.iter().enumerate() {
                self.rows[nth].values[reduction.step] = Some(self.share(reduction, total.get()));
            }
        }
        for (nth, found) in self.pass(pass).into_iter().enumerate() {
            for ((number, _), value) in shape.gathered_in(pass).zip(found) {
                let at = place(number, nth, self.part);
                when(self.rows[0].valid & self.lane.eq(0), || {
                    results.store(at, pack(value).to(DType::U64))
                });
            }
        }
    }

    /// Combines `value` over the row's lanes, and gives the result to each.
    fn share(&mut self, reduction: Reduction, value: Var) -> Var {
        self.combiner.combine(self.team, reduction.op, value, reduction.dtype)
    }

    fn store_rows(&self) {
        when(self.rows[0].valid & self.lane.eq(0) & self.part.eq(0), || {
            let bound = &self.memory.bound;
            for (output, _) in bound.outputs(Level::Row) {
                self.rows.iter().for_each(|row| bound.store(output, row));
            }
        });
    }
}

impl Reduction {
    fn take(self, total: &Local, term: Var, valid: Var) {
        let term = select(valid, term, identity(self.op, self.dtype));
        total.set(combine(self.op, total.get(), term, self.dtype));
    }
}
