//! Matrix products, whose rows, columns and depth may each be several axes. That covers matmul with
//! any strides, and convolution with no im2col buffer.
//!
//! A group makes one tile of the result. It brings slices of both factors into shared memory, and
//! each thread keeps a block of sums in registers. If there are too few tiles to fill the device,
//! the depth is cut into parts, which a second kernel adds up.

use burnish_ir::{DType, FastPath, Layout, Matmul, Precision, Scheme};

use super::elementwise::decode;
use super::epilogue::BoundEpilogue;
use super::steps::clamp;
use super::sums::{SIDE, Slice, Sums, fills_cores};
use super::walk::{Divisor, Walk, add_offsets};
use super::{Array, GpuKernel, LaunchPlan, Operands, depthwise, library, quantized};
use crate::code::{
    Buffer, Local, Narrow, THREADS, TensorCore, Var, barrier, offset, repeat, select, size, when,
};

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

/// Takes a part, and a sum's offset in the result, its value and whether it is there at all.
pub type Store<'a> = &'a dyn Fn(Var, Var, Var, Var);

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
struct Tiling {
    /// A thread's rows and columns.
    block: [usize; 2],
    /// How many tiles cover the rows and the columns.
    tiles: [usize; 2],
    parts: usize,
    /// Slices in a part.
    slices: usize,
    depth: usize,
    core: Option<TensorCore>,
}

impl Product<'_> {
    pub fn plan(&self, plan: &mut LaunchPlan, precision: Precision, epilogue: BoundEpilogue) {
        if depthwise::suits(self) {
            return depthwise::plan(plan, self, epilogue);
        }
        let tiling = self.tiling(plan, precision);
        let groups = self.batches.len() * tiling.tiles[0] * tiling.tiles[1] * tiling.parts;
        self.launch(plan, "product", groups, tiling.parts, epilogue, |group, thread, store| {
            self.write(&tiling, group, thread, store)
        });
    }

    /// Adds a kernel that hands each sum of each part to a [`Store`], and whatever has to follow.
    pub fn launch(
        &self,
        plan: &mut LaunchPlan,
        name: &'static str,
        groups: usize,
        parts: usize,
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
                    let write = epilogue.writer();
                    body(group, thread, &|_, at, sum, valid| write(at, sum, valid));
                },
            );
        }
        let len = epilogue.count();
        let sums = plan.scratch(self.inputs[0].dtype.widened(), len.saturating_mul(parts));
        plan.kernel(name, groups, reach.max(sums.reach()), |group, thread| {
            let (buffer, len) = (sums.buffer(), size(len));
            body(group, thread, &|part, at, sum, valid| {
                when(valid, || buffer.store(part * len + at, sum.bits()));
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
        let (lens, single) =
            ([self.rows.len(), self.columns.len()], self.inputs[0].dtype != DType::F64);
        let tiles = |block: [usize; 2]| [0, 1].map(|side| lens[side].div_ceil(SIDE * block[side]));
        let count = |block| self.batches.len() * tiles(block).iter().product::<usize>();
        // A product's groups are large, so fewer of them fill the device.
        let wanted = plan.capabilities.groups / 4;
        let large = lens.map(|len| len.div_ceil(SIDE).next_power_of_two().min(8));
        let block = if single && count(large) >= wanted { large } else { large.map(|n| n.min(4)) };
        let core =
            plan.capabilities.tensor_core(self.inputs.iter().map(|input| input.dtype), precision);
        let path = FastPath::TensorCores(self.inputs[0].dtype);
        let core = core.filter(|_| fills_cores(block) && plan.trusts(path));
        let has_halves = core.is_some_and(|core| core.factors != Narrow::Tf32);
        let depth =
            if has_halves && plan.capabilities.has_large_shared_memory { 2 * DEPTH } else { DEPTH };

        let slices = self.depth.len().div_ceil(depth);
        let parts = (wanted / count(block)).min(self.depth.len() / PART_DEPTHS.0).max(1);
        let slices_each = slices.div_ceil(parts).min(PART_DEPTHS.1 / depth);
        let parts = slices.div_ceil(slices_each);
        Tiling { block, tiles: tiles(block), parts, slices: slices_each, depth, core }
    }

    fn write(&self, tiling: &Tiling, group: Var, thread: Var, store: Store) {
        let (rest, column_tile) = Divisor::new(tiling.tiles[1]).divide(group);
        let (rest, row_tile) = Divisor::new(tiling.tiles[0]).divide(rest);
        let (part, batch) = Divisor::new(self.batches.len()).divide(rest);
        let batch = self.batches.offsets(batch);
        let corner = [row_tile * (SIDE * tiling.block[0]), column_tile * (SIDE * tiling.block[1])];
        let factors =
            [LEFT, RIGHT].map(|side| Factor::new(self, tiling, side, corner[side], &batch, thread));
        let cores = tiling.core.map(|core| (core, Slice::band()));
        let sums = Sums::new(self.inputs[0].dtype.widened(), tiling.block, thread, cores);

        // Each turn fetches a slice while it multiplies the one before, which hides the wait.
        let (slices, depth) = (size(tiling.slices), tiling.depth);
        let end = ((part + 1) * slices * depth).min(size(self.depth.len()));
        repeat(slices + 1, |turn| {
            let fetched = factors.each_ref().map(|f| f.fetch((part * slices + turn) * depth, end));
            when(turn.gt(0), || {
                sums.accumulate(factors.each_ref().map(|f| f.slice), turn.like(0), depth)
            });
            barrier();
            factors.iter().zip(fetched).for_each(|(factor, values)| factor.keep(&values));
            barrier();
        });

        let line = |side: usize, walk: &Walk, place: Var| {
            let (index, valid) = clamp(corner[side] + place, walk.len());
            (walk.offsets(index)[RESULT], valid)
        };
        let columns: Vec<_> = sums.places[1].iter().map(|&at| line(1, &self.columns, at)).collect();
        // The code for a sum may be long, so there is only one row of it. Each turn of the loop
        // takes the first row of registers, and moves the others up.
        let rows = sums.values().into_iter().zip(&sums.places[0]);
        let rows: Vec<Vec<Local>> = rows
            .map(|(row, &place)| [place].into_iter().chain(row).map(Local::new).collect())
            .collect();
        repeat(part.like(rows.len()), |_| {
            let (row, row_valid) = line(0, &self.rows, rows[0][0].get());
            for (sum, &(column, valid)) in rows[0][1..].iter().zip(&columns) {
                store(part, batch[RESULT] + row + column, sum.get(), valid & row_valid);
            }
            for pair in rows.windows(2) {
                pair[0].iter().zip(&pair[1]).for_each(|(above, below)| above.set(below.get()));
            }
        });
    }
}

/// One factor, and a thread's share in bringing its slices into shared memory.
struct Factor<'a> {
    product: &'a Product<'a>,
    side: usize,
    buffer: Buffer,
    /// A slice: for each step of depth, the tile's rows or columns.
    slice: Slice,
    /// Whether that holds the factor's own bits.
    is_verbatim: bool,
    shares: Vec<Share>,
}

/// An element of each slice that a thread fetches.
struct Share {
    line: Var,
    depth: Var,
    /// The streams at the start of its row or column, and whether there is one.
    offsets: Vec<Var>,
    valid: Var,
}

impl<'a> Factor<'a> {
    fn new(
        product: &'a Product,
        tiling: &Tiling,
        side: usize,
        corner: Var,
        batch: &[Var],
        thread: Var,
    ) -> Self {
        let (lines, width) = ([&product.rows, &product.columns][side], SIDE * tiling.block[side]);
        let array = &product.inputs[side];
        // Neighbouring threads fetch whichever neighbours lie closer in memory.
        let along_depth = product.depth.pace(side) < lines.pace(side);
        let (thread_line, thread_depth) = match along_depth {
            true => (thread / tiling.depth, thread % tiling.depth),
            false => (thread % width, thread / width),
        };
        let share = |at: usize| {
            let (line, depth) = match along_depth {
                true => (thread_line + at * (THREADS / tiling.depth), thread_depth),
                false => (thread_line, thread_depth + at * (THREADS / width)),
            };
            let (index, valid) = clamp(corner + line, lines.len());
            let mut offsets = lines.offsets(index);
            offsets[side] = offsets[side] + batch[side];
            Share { line, depth, offsets, valid }
        };
        let is_verbatim = tiling.core.is_some_and(|core| core.factors != Narrow::Tf32);
        let held = if is_verbatim { DType::U16 } else { array.dtype.widened() };
        Factor {
            product,
            side,
            buffer: product
                .packed
                .filter(|_| side == RIGHT)
                .map_or(array, |packed| packed.1)
                .buffer(),
            slice: Slice::new(held, tiling.depth, tiling.block[side], tiling.core),
            is_verbatim,
            shares: (0..width * tiling.depth / THREADS).map(share).collect(),
        }
    }

    /// The thread's share of the slice that begins at depth `start`, with zeros from `end` on.
    fn fetch(&self, start: Var, end: Var) -> Vec<Var> {
        let Product { depth, inputs, .. } = self.product;
        let fetch = |share: &Share| {
            let streams = add_offsets(&share.offsets, &depth.offsets(start + share.depth));
            let valid = share.valid & (start + share.depth).lt(end);
            let (at, valid) = self.product.locate(self.side, &streams, valid);
            if let Some((scheme, _)) = self.product.packed.filter(|_| self.side == RIGHT) {
                return select(
                    valid,
                    quantized::value(self.buffer, scheme, select(valid, at, 0)),
                    0.0,
                );
            }
            let bits = select(valid, self.buffer.load(select(valid, at, 0)), 0);
            if self.is_verbatim { bits } else { decode(bits, inputs[self.side].dtype) }
        };
        self.shares.iter().map(fetch).collect()
    }

    fn keep(&self, values: &[Var]) {
        for (share, &value) in self.shares.iter().zip(values) {
            self.slice.put(share.depth, share.line, value);
        }
    }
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
