//! Matrix products, whose rows, columns and depth may each be several axes. That covers matmul with
//! any strides, and convolution with no im2col buffer.
//!
//! A group makes one tile of the result. It brings slices of both factors into shared memory, and
//! each thread keeps a block of sums in registers. If there are too few tiles to fill the device,
//! the depth is cut into parts, which a second kernel adds up.

use burnish_ir::{
    Axes, BinaryOp, DType, Fused, Layout, Level, Precision, ReduceOp, Step, StepOp, UnaryOp,
};

use super::elementwise::unary;
use super::steps::clamp;
use super::walk::{Divisor, Walk};
use super::{Array, Plan, fused};
use crate::code::{
    Buffer, Fragment, Local, Shared, Side, THREADS, Term, Var, barrier, fma, offset, repeat,
    select, size, when,
};

/// A group's threads form a square of this side.
const SIDE: usize = 16;
/// The depth of the slices in shared memory.
const DEPTH: usize = 16;
/// Spreads a slice's columns over the banks of shared memory, and keeps its rows aligned.
const PADDING: usize = 4;
/// Bounds on the depth of a part. The upper one bounds rounding error and a thread's running time.
const PART_DEPTHS: (usize, usize) = (128, 8192);

/// The streams of a product's walks. After them comes one for each [`Bound`].
pub const LEFT: usize = 0;
pub const RIGHT: usize = 1;
pub const RESULT: usize = 2;
pub const BIAS: usize = 3;
pub const STREAMS: usize = 4;

/// An axis of the left factor that reads as zero outside it. Its stream, from `start`, is `step`
/// times the position on it, and anything between those multiples reads as zero too.
pub struct Bound {
    pub start: isize,
    pub step: usize,
    pub size: usize,
    pub stride: isize,
}

pub struct Product<'a> {
    /// The factors, and the bias if there is one.
    pub inputs: &'a [Array],
    /// It is dense.
    pub result: &'a Array,
    pub batches: Walk,
    pub rows: Walk,
    pub columns: Walk,
    pub depth: Walk,
    pub bounds: Vec<Bound>,
    /// The greatest size of a bound's stream.
    pub reach: usize,
    /// The result's axis along which the bias lies.
    pub bias_axis: usize,
}

pub fn matmul<'a>(inputs: &'a [Array], result: &'a Array) -> Product<'a> {
    let (a, b, c) = (&inputs[0].layout, &inputs[1].layout, &result.layout);
    let (row, column) = (c.shape.len() - 2, c.shape.len() - 1);
    let batch = |walk: Walk, axis| walk.with(c.shape[axis], [a, b, c].map(|x| x.strides[axis]));
    let walk = |size, strides: [isize; STREAMS]| Walk::new(STREAMS).with(size, strides);
    Product {
        inputs,
        result,
        batches: (0..row).fold(Walk::new(STREAMS), batch),
        rows: walk(c.shape[row], [a.strides[row], 0, c.strides[row], 0]),
        columns: walk(c.shape[column], [0, b.strides[column], c.strides[column], 1]),
        depth: walk(a.shape[column], [a.strides[column], b.strides[row], 0, 0]),
        bounds: Vec::new(),
        reach: 0,
        bias_axis: column,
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
    tensor_cores: bool,
}

impl Product<'_> {
    pub fn plan(&self, plan: &mut Plan, precision: Precision, relu: bool) {
        let tiling = self.tiling(plan, precision);
        let groups = self.batches.len() * tiling.tiles[0] * tiling.tiles[1] * tiling.parts;
        let arrays = self.inputs.iter().chain([self.result]).map(Array::reach);
        let reach = arrays.fold(self.reach.max(self.depth.len()), usize::max);
        if tiling.parts == 1 {
            return plan.kernel("product", groups, reach, |group, thread| {
                self.write(&tiling, self.result, self.inputs.get(2), relu, group, thread);
            });
        }
        let len = self.result.layout.numel().saturating_mul(tiling.parts);
        let parts = plan.scratch(self.result.dtype, len);
        plan.kernel("product", groups, reach.max(len), |group, thread| {
            self.write(&tiling, &parts, None, false, group, thread);
        });
        self.add_parts(plan, parts, tiling.parts, relu);
    }

    fn tiling(&self, plan: &Plan, precision: Precision) -> Tiling {
        let (lens, single) =
            ([self.rows.len(), self.columns.len()], self.result.dtype == DType::F32);
        let tiles = |block: [usize; 2]| [0, 1].map(|side| lens[side].div_ceil(SIDE * block[side]));
        let count = |block| self.batches.len() * tiles(block).iter().product::<usize>();
        // A product's groups are large, so fewer of them fill the device.
        let wanted = plan.abilities.groups / 4;
        let large = lens.map(|len| len.div_ceil(SIDE).next_power_of_two().min(8));
        let block = if single && count(large) >= wanted { large } else { large.map(|n| n.min(4)) };

        let slices = self.depth.len().div_ceil(DEPTH);
        let parts = (wanted / count(block)).min(self.depth.len() / PART_DEPTHS.0).max(1);
        let slices_each = slices.div_ceil(parts).min(PART_DEPTHS.1 / DEPTH);
        Tiling {
            block,
            tiles: tiles(block),
            parts: slices.div_ceil(slices_each),
            slices: slices_each,
            tensor_cores: single
                && precision == Precision::Tf32
                && plan.abilities.tf32
                && block[0] >= 4
                && block[1] >= 2,
        }
    }

    /// Adds up the results of `count` parts, which lie one after another, and applies the epilogue.
    fn add_parts(&self, plan: &mut Plan, parts: Array, count: usize, relu: bool) {
        let (dtype, result) = (self.result.dtype, &self.result.layout);
        let stacked = |array: &Array, count, stride, strides: &[isize]| Array {
            layout: Layout {
                shape: [count].into_iter().chain(result.shape.iter().copied()).collect(),
                strides: [stride].into_iter().chain(strides.iter().copied()).collect(),
                offset: array.layout.offset,
            },
            ..array.clone()
        };
        let mut inputs = vec![stacked(&parts, count, result.numel() as isize, &result.strides)];
        let mut ops = vec![StepOp::Load(0), StepOp::Reduce(ReduceOp::Sum, 0)];
        if let Some(bias) = self.inputs.get(2) {
            let strides = (0..result.shape.len()).map(|axis| isize::from(axis == self.bias_axis));
            inputs.push(stacked(bias, 1, 0, &strides.collect::<Vec<_>>()));
            ops.extend([StepOp::Load(1), StepOp::Binary(BinaryOp::Add, 1, 2)]);
        }
        ops.extend(relu.then_some(StepOp::Unary(UnaryOp::Relu, ops.len() - 1)));

        let mut sum = Fused::empty(&inputs[0].layout.shape, Axes::from_iter([0]));
        sum.outputs.push(ops.len() - 1);
        sum.steps.extend(ops.into_iter().map(|op| Step { op, dtype, level: Level::Row }));
        sum.steps[0].level = Level::Element;
        fused::plan(plan, &sum, &inputs, &[stacked(self.result, 1, 0, &result.strides)]);
    }

    fn write(
        &self,
        tiling: &Tiling,
        target: &Array,
        bias: Option<&Array>,
        relu: bool,
        group: Var,
        thread: Var,
    ) {
        let (rest, column_tile) = Divisor::new(tiling.tiles[1]).divide(group);
        let (rest, row_tile) = Divisor::new(tiling.tiles[0]).divide(rest);
        let (part, batch) = Divisor::new(self.batches.len()).divide(rest);
        let batch = self.batches.offsets(batch);
        let corner = [row_tile * (SIDE * tiling.block[0]), column_tile * (SIDE * tiling.block[1])];
        let factors =
            [LEFT, RIGHT].map(|side| Factor::new(self, tiling, side, corner[side], &batch, thread));
        let dtype = target.dtype;
        let sums = match tiling.tensor_cores {
            true => Sums::fragments(tiling.block, thread),
            false => Sums::blocks(tiling.block, thread, dtype),
        };

        // Each turn fetches a slice while it multiplies the one before, which hides the wait.
        let slices = size(tiling.slices);
        let end = ((part + 1) * slices * DEPTH).min(size(self.depth.len()));
        repeat(slices + 1, |turn| {
            let fetched = factors.each_ref().map(|f| f.fetch((part * slices + turn) * DEPTH, end));
            when(turn.gt(0), || sums.accumulate(&factors));
            barrier();
            factors.iter().zip(fetched).for_each(|(factor, values)| factor.keep(&values));
            barrier();
        });

        let (buffer, bias) = (target.buffer(), bias.map(Array::buffer));
        let first = batch[RESULT] + part * size(self.result.layout.numel());
        let lines = |side: usize, walk: &Walk| -> Vec<(Vec<Var>, Var)> {
            let line = |at| clamp(corner[side] + at, walk.len());
            let lines = positions(tiling.block, thread, side).into_iter().map(line);
            lines.map(|(index, valid)| (walk.offsets(index), valid)).collect()
        };
        let (rows, values) = (lines(0, &self.rows), sums.values(tiling.block, thread));
        for (j, (column, valid)) in lines(1, &self.columns).into_iter().enumerate() {
            let bias = bias.map(|bias| bias.load(batch[BIAS] + column[BIAS]).bitcast(dtype));
            for ((row, row_valid), values) in rows.iter().zip(&values) {
                let value = bias.map_or(values[j], |bias| values[j] + bias);
                let value = if relu { unary(UnaryOp::Relu, value, dtype) } else { value };
                let at = first + row[RESULT] + column[RESULT];
                when(valid & *row_valid, || buffer.store(at, value.bits()));
            }
        }
    }
}

/// A thread's rows or columns in the tile. They come in runs of up to four, each one wide load.
fn positions(block: [usize; 2], thread: Var, side: usize) -> Vec<Var> {
    let (place, run) = (if side == 0 { thread / SIDE } else { thread % SIDE }, block[side].min(4));
    let first = place * run;
    (0..block[side]).map(|at| first + (at / run * run * SIDE + at % run)).collect()
}

/// One factor, and a thread's share in bringing its slices into shared memory.
struct Factor<'a> {
    product: &'a Product<'a>,
    side: usize,
    buffer: Buffer,
    /// A slice: for each step of depth, the tile's rows or columns.
    slice: Shared,
    stride: usize,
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
            true => (thread / DEPTH, thread % DEPTH),
            false => (thread % width, thread / width),
        };
        let share = |at: usize| {
            let (line, depth) = match along_depth {
                true => (thread_line + at * (THREADS / DEPTH), thread_depth),
                false => (thread_line, thread_depth + at * (THREADS / width)),
            };
            let (index, valid) = clamp(corner + line, lines.len());
            let mut offsets = lines.offsets(index);
            offsets[side] = offsets[side] + batch[side];
            Share { line, depth, offsets, valid }
        };
        let stride = width + PADDING;
        Factor {
            product,
            side,
            buffer: array.buffer(),
            slice: Shared::new(array.dtype, DEPTH * stride, tiling.tensor_cores),
            stride,
            shares: (0..tiling.block[side]).map(share).collect(),
        }
    }

    /// The thread's share of the slice that begins at depth `start`, with zeros from `end` on.
    fn fetch(&self, start: Var, end: Var) -> Vec<Var> {
        let Product { depth, bounds, inputs, .. } = self.product;
        let fetch = |share: &Share| {
            let along = depth.offsets(start + share.depth);
            let mut valid = share.valid & (start + share.depth).lt(end);
            let mut at = share.offsets[self.side] + along[self.side];
            for (stream, bound) in (STREAMS..).zip(bounds).filter(|_| self.side == LEFT) {
                // A negative position wraps, and so is too large.
                let mut position = share.offsets[stream] + along[stream] + offset(bound.start);
                valid = valid & position.lt(size(bound.size * bound.step));
                if bound.step > 1 {
                    let between;
                    (position, between) = Divisor::new(bound.step).divide(position);
                    valid = valid & between.eq(0);
                }
                at = at + position * offset(bound.stride);
            }
            let bits = self.buffer.load(select(valid, at, 0));
            select(valid, bits, 0).bitcast(inputs[self.side].dtype)
        };
        self.shares.iter().map(fetch).collect()
    }

    fn keep(&self, values: &[Var]) {
        for (share, &value) in self.shares.iter().zip(values) {
            self.slice.store(share.depth * self.stride + share.line, value);
        }
    }
}

/// A tile's sums, by row and column, and where their rows and columns are in the tile.
enum Sums {
    Blocks(Vec<Vec<Local>>, [Vec<Var>; 2]),
    Fragments(Vec<Vec<Fragment>>, [Vec<Var>; 2]),
}

fn grid<T>(lines: &[Vec<Var>; 2], new: impl Fn() -> T) -> Vec<Vec<T>> {
    lines[0].iter().map(|_| lines[1].iter().map(|_| new()).collect()).collect()
}

impl Sums {
    fn blocks(block: [usize; 2], thread: Var, dtype: DType) -> Sums {
        let (lines, zero) = ([0, 1].map(|side| positions(block, thread, side)), 0.0.of(dtype));
        Sums::Blocks(grid(&lines, || Local::new(zero)), lines)
    }

    /// The group's eight warps form four rows of two.
    fn fragments(block: [usize; 2], thread: Var) -> Sums {
        let warp = thread / Fragment::THREADS;
        let lines = [(warp / 2, block[0] / 4), (warp % 2, block[1] / 2)].map(|(place, count)| {
            (0..count).map(|at| (place * count + at) * Fragment::SIDE).collect()
        });
        Sums::Fragments(grid(&lines, Fragment::zeros), lines)
    }

    fn accumulate(&self, factors: &[Factor; 2]) {
        let word = factors[0].shares[0].line.dtype;
        match self {
            Sums::Blocks(sums, lines) => repeat(DEPTH.of(word), |depth| {
                let [left, right] = [LEFT, RIGHT].map(|side| {
                    let (slice, first) = (factors[side].slice, depth * factors[side].stride);
                    lines[side].iter().map(|&line| slice.load(first + line)).collect::<Vec<_>>()
                });
                for (sums, &a) in sums.iter().zip(&left) {
                    sums.iter().zip(&right).for_each(|(sum, &b)| sum.set(fma(a, b, sum.get())));
                }
            }),
            Sums::Fragments(sums, lines) => {
                for depth in (0..DEPTH).step_by(Fragment::DEPTH) {
                    let [left, right] =
                        [(LEFT, Side::Left), (RIGHT, Side::Right)].map(|(at, side)| {
                            let Factor { slice, stride, .. } = factors[at];
                            let load = |&line| {
                                Fragment::factor(side, slice, line + depth * stride, stride)
                            };
                            lines[at].iter().map(load).collect::<Vec<_>>()
                        });
                    for (sums, &a) in sums.iter().zip(&left) {
                        sums.iter().zip(&right).for_each(|(sum, &b)| sum.accumulate(a, b));
                    }
                }
            }
        }
    }

    /// The sums at the thread's own [`positions`].
    fn values(&self, block: [usize; 2], thread: Var) -> Vec<Vec<Var>> {
        let (sums, lines) = match self {
            Sums::Blocks(sums, _) => {
                return sums.iter().map(|row| row.iter().map(|sum| sum.get()).collect()).collect();
            }
            Sums::Fragments(sums, lines) => (sums, lines),
        };
        // Which thread holds which sum of a fragment is not specified, so they go through memory.
        let stride = SIDE * block[1] + PADDING;
        let tile = Shared::new(DType::F32, SIDE * block[0] * stride, false);
        for (sums, &row) in sums.iter().zip(&lines[0]) {
            for (sum, &column) in sums.iter().zip(&lines[1]) {
                sum.unload(tile, row * stride + column, stride);
            }
        }
        barrier();
        let [rows, columns] = [0, 1].map(|side| positions(block, thread, side));
        let load = |row: Var| columns.iter().map(|&at| tile.load(row * stride + at)).collect();
        rows.into_iter().map(load).collect()
    }
}
