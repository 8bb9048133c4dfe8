//! Matrix products, whose rows, columns and depth may each be several axes. That covers matmul with
//! any strides, and convolution with no im2col buffer.
//!
//! A group makes one tile of the result. It brings slices of both factors into shared memory, and
//! each thread keeps a block of sums in registers. If there are too few tiles to fill the device,
//! the depth is cut into parts, which a second kernel adds up. On NVIDIA's cards, halves come through
//! a pipeline (`pipeline.rs`).

use std::ptr;

use burnish_ir::{DType, FastPath, Layout, Matmul, Precision, Scheme};

use super::epilogue::BoundEpilogue;
use super::factor::{Factor, Fetching};
use super::steps::clamp;
use super::sums::{Grid, RUN, SIDE, Slice, Sums, fills_cores};
use super::walk::{Divisor, Walk};
use super::{Array, GpuKernel, LaunchPlan, Operands, depthwise, library, pipeline};
use crate::code::{Local, Narrow, TensorCore, Var, barrier, offset, repeat, size, when};

/// The depth of the slices in shared memory. Tensor cores may take twice as many halves.
const DEPTH: usize = 16;
/// Bounds on the depth of a part. The upper one bounds rounding error and a thread's running time.
const PART_DEPTHS: (usize, usize) = (128, 8192);

/// The streams of a product's walks. After them comes one for each [`Bound`].
pub const LEFT: usize = 0;
pub const RIGHT: usize = 1;
pub const RESULT: usize = 2;
pub const STREAMS: usize = 3;

/// An axis of the left factor that reads as zero outside it. Its stream, from `start`, is `step`
/// times the position on it, and anything between those multiples reads as zero too.
pub struct Bound {
    pub start: isize,
    pub step: usize,
    pub size: usize,
    pub stride: isize,
}

/// Takes a part, and the offset of a run of sums in the result, their values and whether they are
/// there at all.
pub type Store<'a> = &'a dyn Fn(Var, Var, &[Var], Var);

pub struct Product<'a> {
    pub inputs: &'a [Array],
    /// The blocks that hold the right factor, which then only says where in them its values are.
    pub packed: Option<(Scheme, &'a Array)>,
    pub batches: Walk,
    pub rows: Walk,
    pub columns: Walk,
    pub depth: Walk,
    pub bounds: Vec<Bound>,
    /// The greatest size of a bound's stream.
    pub reach: usize,
}

pub fn matmul<'a>(inputs: &'a [Array], c: &Layout) -> Product<'a> {
    let (a, b) = (&inputs[0].layout, &inputs[1].layout);
    let (row, column) = (c.shape.len() - 2, c.shape.len() - 1);
    let batch = |walk: Walk, axis| walk.with(c.shape[axis], [a, b, c].map(|x| x.strides[axis]));
    let walk = |size, strides: [isize; STREAMS]| Walk::new(STREAMS).with(size, strides);
    Product {
        inputs,
        packed: None,
        batches: (0..row).fold(Walk::new(STREAMS), batch),
        rows: walk(c.shape[row], [a.strides[row], 0, c.strides[row]]),
        columns: walk(c.shape[column], [0, b.strides[column], c.strides[column]]),
        depth: walk(a.shape[column], [a.strides[column], b.strides[row], 0]),
        bounds: Vec::new(),
        reach: 0,
    }
}

/// How the work is shared out.
pub struct Tiling {
    /// A thread's rows and columns.
    pub block: [usize; 2],
    /// How many tiles cover the rows and the columns.
    tiles: [usize; 2],
    parts: usize,
    /// Slices in a part.
    slices: usize,
    pub depth: usize,
    core: Option<TensorCore>,
    pub fetching: [Fetching; 2],
    is_pipelined: bool,
}

/// The depths that a group sums over, in `slices` from `start` and short of `end`.
#[derive(Clone, Copy)]
pub struct Depths {
    pub start: Var,
    pub end: Var,
    pub slices: Var,
}

/// A thread's sums, with their rows and columns in the tile.
pub type Block = ([Vec<Var>; 2], Grid<Var>);

impl Product<'_> {
    pub fn plan(&self, plan: &mut LaunchPlan, precision: Precision, epilogue: BoundEpilogue) {
        if depthwise::suits(self) {
            return depthwise::plan(plan, self, epilogue);
        }
        let tiling = self.tiling(plan, precision);
        let groups = self.batches.len() * tiling.tiles[0] * tiling.tiles[1] * tiling.parts;
        let run = self.result_run(&self.columns, tiling.block[1]);
        let name = if tiling.is_pipelined { "pipelined_product" } else { "product" };
        self.launch(plan, name, [groups, tiling.parts, run], epilogue, |group, thread, store| {
            self.write(&tiling, run, [group, thread], store)
        });
    }

    /// Whether `stream` can be moved in aligned runs of `run` along `walk`, which is one of its own.
    pub fn has_runs(&self, stream: usize, walk: &Walk, run: usize) -> bool {
        let (len, stride) = walk.innermost(stream);
        let mut bounds = (STREAMS..).zip(&self.bounds).filter(|_| stream == LEFT);
        let all = [&self.batches, &self.rows, &self.columns, &self.depth];
        stride == 1
            && len.is_multiple_of(run)
            && walk.clone().in_runs(run).is_aligned(stream, run)
            && all.into_iter().all(|other| ptr::eq(other, walk) || other.is_aligned(stream, run))
            && bounds.all(|(position, bound)| {
                walk.innermost(position).1 == 0 && bound.stride.unsigned_abs().is_multiple_of(run)
            })
    }

    /// How many sums are stored at once by a thread that has `count` neighbours along `walk`.
    pub fn result_run(&self, walk: &Walk, count: usize) -> usize {
        if count >= RUN && self.has_runs(RESULT, walk, RUN) { RUN } else { 1 }
    }

    /// Adds a kernel that hands each `run` of each part to a [`Store`], and whatever has to follow.
    pub fn launch(
        &self,
        plan: &mut LaunchPlan,
        name: &'static str,
        [groups, parts, run]: [usize; 3],
        epilogue: BoundEpilogue,
        body: impl FnOnce(Var, Var, Store),
    ) {
        let reach =
            self.inputs.iter().map(Array::reach).fold(self.reach.max(self.depth.len()), usize::max);
        if parts == 1 {
            return plan.kernel(
                name,
                groups,
                reach.max(epilogue.steps().reach()),
                |group, thread| {
                    let write = epilogue.writer(run);
                    body(group, thread, &|_, at, sums, valid| write(at, sums, valid));
                },
            );
        }
        let len = epilogue.count();
        let sums = plan.scratch(self.inputs[0].dtype.widened(), len.saturating_mul(parts));
        plan.kernel(name, groups, reach.max(sums.reach()), |group, thread| {
            let (buffer, len) = (sums.packed(run), size(len));
            body(group, thread, &|part, at, sums, valid| {
                let bits: Vec<Var> = sums.iter().map(|sum| sum.bits()).collect();
                when(valid, || buffer.store(part * len + at, &bits));
            });
        });
        epilogue.add_parts(plan, &sums, parts);
    }

    /// The offset of a factor's element where the streams are, and whether it is within its bounds
    /// and `valid`.
    pub fn locate(&self, side: usize, streams: &[Var], mut valid: Var) -> (Var, Var) {
        let mut at = streams[side];
        for (stream, bound) in (STREAMS..).zip(&self.bounds).filter(|_| side == LEFT) {
            // A negative position wraps, and so is too large.
            let mut position = streams[stream] + offset(bound.start);
            valid = valid & position.lt(size(bound.size * bound.step));
            if bound.step > 1 {
                let between;
                (position, between) = Divisor::new(bound.step).divide(position);
                valid = valid & between.eq(0);
            }
            at = at + position * offset(bound.stride);
        }
        (at, valid)
    }

    fn tiling(&self, plan: &LaunchPlan, precision: Precision) -> Tiling {
        let (lens, dtype) = ([self.rows.len(), self.columns.len()], self.inputs[0].dtype);
        let tiles = |block: [usize; 2]| [0, 1].map(|side| lens[side].div_ceil(SIDE * block[side]));
        let count = |block| self.batches.len() * tiles(block).iter().product::<usize>();
        let fetching = |block: [usize; 2], depth| {
            [LEFT, RIGHT].map(|side| Fetching::new(self, side, SIDE * block[side] * depth))
        };
        // A product's groups are large, so fewer of them fill the device.
        let wanted = plan.capabilities.groups / 4;
        let most_parts = (self.depth.len() / PART_DEPTHS.0).max(1);
        let large = lens.map(|len| len.div_ceil(SIDE).next_power_of_two().min(8));
        // Each element that is fetched alone through a window takes registers for its position.
        let has_room = dtype != DType::F64
            && (self.bounds.is_empty() || fetching(large, DEPTH).iter().all(|it| it.run > 1));
        let is_filled = count(large) * (most_parts / 8).max(1) >= wanted;
        let block = if has_room && is_filled { large } else { large.map(|n| n.min(4)) };
        let core =
            plan.capabilities.tensor_core(self.inputs.iter().map(|input| input.dtype), precision);
        let core = core.filter(|_| fills_cores(block));
        let is_pipelined = core.is_some()
            && pipeline::suits(plan, self, fetching(block, pipeline::DEPTH))
            && plan.trusts(FastPath::Pipeline(dtype));
        let core = core.filter(|_| !is_pipelined && plan.trusts(FastPath::TensorCores(dtype)));
        let has_halves = core.is_some_and(|core| core.factors != Narrow::Tf32);
        // A window's positions take the registers that a deeper slice would.
        let has_room = plan.capabilities.has_large_shared_memory && self.bounds.is_empty();
        let depth = match has_halves && has_room {
            _ if is_pipelined => pipeline::DEPTH,
            true => 2 * DEPTH,
            false => DEPTH,
        };

        let slices = self.depth.len().div_ceil(depth);
        let parts = (wanted / count(block)).clamp(1, most_parts);
        let slices_each = slices.div_ceil(parts).min(PART_DEPTHS.1 / depth);
        Tiling {
            block,
            tiles: tiles(block),
            parts: slices.div_ceil(slices_each),
            slices: slices_each,
            depth,
            core,
            fetching: fetching(block, depth),
            is_pipelined,
        }
    }

    fn write(&self, tiling: &Tiling, run: usize, [group, thread]: [Var; 2], store: Store) {
        let (rest, column_tile) = Divisor::new(tiling.tiles[1]).divide(group);
        let (rest, row_tile) = Divisor::new(tiling.tiles[0]).divide(rest);
        let (part, batch) = Divisor::new(self.batches.len()).divide(rest);
        let batch = self.batches.offsets(batch);
        let corner = [row_tile * (SIDE * tiling.block[0]), column_tile * (SIDE * tiling.block[1])];
        let factors =
            [LEFT, RIGHT].map(|side| Factor::new(self, tiling, side, corner[side], &batch, thread));
        let (slices, each) = (size(tiling.slices), size(tiling.slices * tiling.depth));
        let end = ((part + 1) * each).min(size(self.depth.len()));
        let multiply = if tiling.is_pipelined { pipeline::multiply } else { multiply };
        let (places, sums) =
            multiply(tiling, &factors, Depths { start: part * each, end, slices }, thread);

        let line = |walk: &Walk, index: Var| {
            let (index, valid) = clamp(index, walk.len());
            (walk.offsets(index)[RESULT], valid)
        };
        let runs = self.columns.clone().in_runs(run);
        let columns = places[1].iter().step_by(run).map(|&at| line(&runs, (corner[1] + at) / run));
        let columns: Vec<_> = columns.collect();
        // The code for a sum may be long, so there is only one row of it. Each turn of the loop
        // takes the first row of registers, and moves the others up.
        let rows = sums.into_iter().zip(&places[0]);
        let rows: Vec<Vec<Local>> = rows
            .map(|(row, &place)| [place].into_iter().chain(row).map(Local::new).collect())
            .collect();
        repeat(size(rows.len()), |_| {
            let (row, row_valid) = line(&self.rows, corner[0] + rows[0][0].get());
            for (sums, &(column, valid)) in rows[0][1..].chunks(run).zip(&columns) {
                let sums: Vec<Var> = sums.iter().map(|sum| sum.get()).collect();
                store(part, batch[RESULT] + row + column, &sums, valid & row_valid);
            }
            for pair in rows.windows(2) {
                pair[0].iter().zip(&pair[1]).for_each(|(above, below)| above.set(below.get()));
            }
        });
    }
}

/// A tile's sums on any device.
fn multiply(tiling: &Tiling, factors: &[Factor; 2], depths: Depths, thread: Var) -> Block {
    let (dtype, depth) = (factors[LEFT].dtype(), tiling.depth);
    let is_verbatim = tiling.core.is_some_and(|core| core.factors != Narrow::Tf32);
    let slices = [LEFT, RIGHT].map(|side| {
        let held = if is_verbatim { DType::U16 } else { factors[side].dtype().widened() };
        Slice::new(held, depth, tiling.block[side], tiling.core)
    });
    let cores = tiling.core.map(|core| (core, Slice::band()));
    let sums = Sums::new(dtype.widened(), tiling.block, thread, cores);
    // Each turn fetches a slice while it multiplies the one before, which hides the wait.
    repeat(depths.slices + 1, |turn| {
        let places = Factor::locate(factors, depths.start + turn * depth, depths.end);
        let fetched = [LEFT, RIGHT].map(|side| factors[side].fetch(&places[side]));
        when(turn.gt(0), || sums.accumulate(slices, turn.like(0), depth));
        barrier();
        for side in [LEFT, RIGHT] {
            factors[side].keep(slices[side], &fetched[side], is_verbatim);
        }
        barrier();
    });
    (sums.places.clone(), sums.values())
}

impl GpuKernel for Matmul {
    fn input_layout(&self, _: &[usize]) -> Option<Layout> {
        None
    }

    fn plan(&self, plan: &mut LaunchPlan, launch: &Operands) {
        if library::plan(plan, launch).is_none() {
            let product = matmul(&launch.inputs[..2], &launch.epilogue().result.layout);
            launch.plan_product(plan, product, self.precision);
        }
    }
}
