//! Fused kernels with reductions.
//!
//! Some threads, the *lanes*, share a row. They pass over its elements once for each reduction that
//! the next depends on, and combine what they found through shared memory. If there are too few
//! rows to fill the device, each is cut into *parts*, and each pass is a kernel of its own that
//! begins by combining the parts' results. No sum uses atomics, so results repeat exactly.

use burnish_ir::{DType, Level, ReduceOp, StepOp};

use super::elementwise::{combine, held, identity};
use super::steps::{Bound, Point, Steps, clamp};
use super::walk::{Divisor, Walk};
use super::{Array, LaunchPlan, fused, math};
use crate::code::{Local, Shared, THREADS, Var, barrier, repeat, select, size, when};

/// Each round of combining divides the lanes by this.
const RADIX: usize = 8;
/// The most turns of a thread's loop, which bounds the rounding error of its own sum.
const MAX_TURNS: usize = 256;
/// A row is cut only into parts of at least this many turns.
const MIN_TURNS: usize = 8;

#[derive(Clone, Copy)]
struct Reduction {
    step: usize,
    op: ReduceOp,
    operand: usize,
    dtype: DType,
}

struct Shape<'a> {
    steps: Steps<'a>,
    rows: Walk,
    elements: Walk,
    /// Whether neighbouring threads are on one row, and not on neighbouring rows.
    along_rows: bool,
    lanes: usize,
    unroll: usize,
    parts: usize,
    /// In a part.
    turns: usize,
    /// How many passes have to end before each step is known.
    pass_of: Vec<usize>,
    reductions: Vec<Reduction>,
}

impl<'a> Shape<'a> {
    fn new(steps: Steps<'a>, wanted_groups: usize) -> Self {
        let (rows, elements) = (steps.walk(false), steps.walk(true));
        let along_rows = elements.pace(steps.leader()) <= rows.pace(steps.leader());
        let unroll = fused::unrolling(steps.fused);
        let most = match rows.len() {
            _ if along_rows => THREADS,
            ..32 => 64,
            rows if rows < wanted_groups * THREADS => 8,
            _ => 1,
        };
        let enough = [1, 8, 64].into_iter().find(|lanes| elements.len() <= 4 * lanes);
        let lanes = enough.unwrap_or(THREADS).min(most);

        let turns = elements.len().div_ceil(lanes * unroll);
        let parts = (wanted_groups / rows.len().div_ceil(THREADS / lanes)).min(turns / MIN_TURNS);
        let turns_each = turns.div_ceil(parts.max(1)).min(MAX_TURNS);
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
            along_rows,
            lanes,
            unroll,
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
    let shape = Shape::new(steps, plan.capabilities.groups);
    let (rows, last) = (shape.rows.len(), shape.last_pass());
    let row_groups = rows.div_ceil(THREADS / shape.lanes);
    if shape.parts == 1 {
        return plan.kernel("reduce", row_groups, steps.reach(), |group, thread| {
            let mut thread = Thread::new(&shape, group, group.like(0), thread);
            for pass in 0..=last {
                let found = thread.pass(pass);
                for ((_, reduction), value) in shape.gathered_in(pass).zip(found) {
                    thread.row.values[reduction.step] = Some(value);
                }
            }
            thread.store_rows();
        });
    }

    // For each reduction, row and part, the result in a 64-bit word.
    let results = plan.scratch(DType::U64, (shape.reductions.len() * rows * shape.parts).max(1));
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
    bound: Bound<'a>,
    number: Var,
    lane: Var,
    part: Var,
    row_index: Var,
    row: Point,
    /// The thread's elements, if it has so few that it keeps their values from pass to pass.
    kept: Vec<Point>,
    /// A word for each thread, of 32 and of 64 bits.
    shared: [Option<Shared>; 2],
}

impl<'a> Thread<'a> {
    fn new(shape: &'a Shape, group: Var, part: Var, number: Var) -> Self {
        let (lanes, rows_each) = (shape.lanes, THREADS / shape.lanes);
        let (lane, row) = match shape.along_rows {
            true => (number % lanes, number / lanes),
            false => (number / rows_each, number % rows_each),
        };
        let (row_index, valid) = clamp(group * rows_each + row, shape.rows.len());
        let bound = shape.steps.bind();
        let row = bound.point(shape.rows.offsets(row_index), valid);
        let (kept, shared) = Default::default();
        Thread { shape, bound, number, lane, part, row_index, row, kept, shared }
    }

    fn points(&self, turn: Var) -> Vec<Point> {
        let Shape { lanes, unroll, turns, ref elements, .. } = *self.shape;
        let first = (self.part * size(turns) + turn) * (lanes * unroll) + self.lane;
        let point = |at: usize| {
            let (index, valid) = clamp(first + at * lanes, elements.len());
            let offsets = elements.offsets(index).into_iter().zip(&self.row.offsets);
            self.bound.point(offsets.map(|(a, &b)| a + b).collect(), valid & self.row.valid)
        };
        (0..unroll).map(point).collect()
    }

    /// Goes over the part's elements, stores those that are due, and gives the part's reductions.
    fn pass(&mut self, pass: usize) -> Vec<Var> {
        let shape = self.shape;
        for (index, step) in shape.steps.fused.steps.iter().enumerate() {
            if step.level == Level::Row && shape.pass_of[index] <= pass {
                self.bound.value(index, &mut self.row, &[]);
            }
        }
        if !shape.has_work(pass) {
            return Vec::new();
        }
        let reductions: Vec<_> = shape.gathered_in(pass).map(|(_, reduction)| reduction).collect();
        let totals: Vec<_> =
            reductions.iter().map(|r| Local::new(identity(r.op, r.dtype))).collect();
        let visit = |thread: &Thread, points: &mut [Point]| {
            let (bound, rows) = (&thread.bound, &thread.row.values);
            for (reduction, total) in reductions.iter().zip(&totals) {
                for at in &mut *points {
                    let term = bound.value(reduction.operand, at, rows);
                    reduction.take(total, term, at.valid);
                }
            }
            let due = || bound.outputs(Level::Element).filter(|due| shape.pass_of[due.1] == pass);
            for at in &mut *points {
                due().for_each(|(_, step)| _ = bound.value(step, at, rows));
            }
            for at in points.iter().filter(|_| due().next().is_some()) {
                when(at.valid, || due().for_each(|(output, _)| bound.store(output, at)));
            }
        };
        if shape.turns == 1 && shape.unroll > 1 {
            let mut kept = std::mem::take(&mut self.kept);
            if kept.is_empty() {
                kept = self.points(self.lane.like(0));
            }
            visit(self, &mut kept);
            self.kept = kept;
        } else {
            repeat(size(shape.turns), |turn| visit(self, &mut self.points(turn)));
        }
        reductions.iter().zip(totals).map(|(&r, total)| self.share(r, total.get())).collect()
    }

    /// As [`Self::pass`], with the earlier passes' results read from `results`, and its own stored.
    fn pass_in_parts(&mut self, pass: usize, results: &Array) {
        let (shape, results) = (self.shape, results.buffer());
        let first =
            |number: usize, row: Var| (size(number * shape.rows.len()) + row) * size(shape.parts);
        for (number, reduction) in (0..pass).flat_map(|earlier| shape.gathered_in(earlier)) {
            let total = Local::new(identity(reduction.op, reduction.dtype));
            let first = first(number, self.row_index);
            repeat(size(shape.parts.div_ceil(shape.lanes)), |turn| {
                let (part, valid) = clamp(turn * shape.lanes + self.lane, shape.parts);
                reduction.take(&total, reduction.unpack(results.load(first + part)), valid);
            });
            self.row.values[reduction.step] = Some(self.share(reduction, total.get()));
        }
        let found = self.pass(pass);
        for ((number, _), value) in shape.gathered_in(pass).zip(found) {
            let at = first(number, self.row_index) + self.part;
            when(self.row.valid & self.lane.eq(0), || {
                results.store(at, pack(value).to(DType::U64))
            });
        }
    }

    /// Combines `value` over the row's lanes, and gives the result to each.
    fn share(&mut self, reduction: Reduction, mut value: Var) -> Var {
        let Shape { mut lanes, along_rows, .. } = *self.shape;
        if lanes == 1 {
            return value;
        }
        let word = pack(value).dtype;
        let shared = *self.shared[usize::from(word == DType::U64)]
            .get_or_insert_with(|| Shared::new(word, THREADS, None));
        let pace = if along_rows { 1 } else { THREADS / lanes };
        let gather = |first: Var, count: usize, pace: usize| {
            let values = (0..count).map(|at| reduction.unpack(shared.load(first + at * pace)));
            values.reduce(|a, b| combine(reduction.op, a, b, reduction.dtype)).expect("some lanes")
        };
        shared.store(self.number, pack(value));
        barrier();
        while lanes > RADIX {
            lanes /= RADIX;
            let combined = || pack(gather(self.number, RADIX, lanes * pace));
            when(self.lane.lt(lanes), || shared.store(self.number, combined()));
            barrier();
        }
        value = gather(self.number - self.lane * pace, lanes, pace);
        barrier();
        if value.dtype.is_float() { math::settle(value) } else { value }
    }

    fn store_rows(&self) {
        when(self.row.valid & self.lane.eq(0) & self.part.eq(0), || {
            let outputs = self.bound.outputs(Level::Row);
            outputs.for_each(|(output, _)| self.bound.store(output, &self.row));
        });
    }
}

fn pack(value: Var) -> Var {
    if value.dtype == DType::Bool { value.to(DType::U32) } else { value.bits() }
}

impl Reduction {
    fn take(self, total: &Local, term: Var, valid: Var) {
        let term = select(valid, term, identity(self.op, self.dtype));
        total.set(combine(self.op, total.get(), term, self.dtype));
    }

    fn unpack(self, word: Var) -> Var {
        match held(self.dtype) {
            DType::Bool => word.ne(0),
            dtype if dtype.size() == 8 => word.bitcast(dtype),
            dtype => word.to(DType::U32).bitcast(dtype),
        }
    }
}
