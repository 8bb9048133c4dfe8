//! Cutting a kernel's shape into tiles.
//!
//! Axes are put in memory order and merged where every operand allows. A tile is a rectangle over
//! two of them. A *block* is the tiles that feed the same results of the reductions, and a *chunk*
//! is one tile of a block. Without reductions, each block is one tile.

use burnish_ir::{DType, Dims, Fused, Layout, Level, Operand, Step, StepOp, UnaryOp};
use smallvec::{SmallVec, smallvec};

/// The longest row that stays in registers from one pass to the next.
const LONGEST_KEPT_ROW: usize = 4096;
/// A tile's side when an operand is transposed: both directions then use whole cache lines.
const TRANSPOSED_SIDE: usize = 32;
const WIDE_TILE: [usize; 2] = [16, 256];

/// A tile with fewer elements spends most of its time on starting each step.
const SMALL_TILE: usize = 256;
/// Rows that are reduced, and any others, are too short for a vector below these lengths.
const SHORT_ROWS: [usize; 2] = [16, 4];

/// With fewer tiles than this, the operands are likely to be in the cache already.
const FEW_TILES: usize = 16;

/// One number for each stream. The streams are the inputs, outputs, scalars and indices, in order.
pub type PerStream = SmallVec<[isize; 12]>;

#[derive(Clone)]
struct Axis {
    size: usize,
    reduced: bool,
    strides: PerStream,
}

/// How a tile's elements map to the results of its reductions.
#[derive(Clone, Copy, PartialEq)]
pub enum Folding {
    Rows,
    Columns,
    Whole,
}

pub struct Tiling {
    pub height: usize,
    pub width: usize,
    /// That of the last tile of a row.
    pub min_width: usize,
    pub folding: Folding,
    /// Each stream's strides down and across a tile.
    pub strides: Vec<[isize; 2]>,
    pub kept: Grid,
    pub reduced: Grid,
    /// Whether each stream stays at one element throughout.
    pub uniform: Vec<bool>,
    /// Whether each stream shows the same tile more than once.
    pub repeats: Vec<bool>,
    pub first_output: usize,
    pub first_scalar: usize,
    pub first_index: usize,
}

/// Tiles, counted along some of the axes.
#[derive(Default)]
pub struct Grid(Vec<GridAxis>);

struct GridAxis {
    count: usize,
    /// How far each stream moves from one tile to the next.
    steps: PerStream,
    /// For an axis of the tile: which side it is, its length, and its length in the last tile.
    side: Option<(usize, usize, usize)>,
}

impl Tiling {
    pub fn new(kernel: &Fused, inputs: &[Operand], outputs: &[Operand]) -> Tiling {
        let mut axes = ordered_axes(kernel, inputs, outputs);
        let streams = inputs.len() + outputs.len() + kernel.scalars.len() + kernel.indices.len();
        let uniform = (0..streams).map(|s| axes.iter().all(|axis| axis.strides[s] == 0)).collect();
        let repeats = (0..streams).map(|s| axes.iter().any(|axis| axis.strides[s] == 0)).collect();
        let unit = |reduced| Axis { size: 1, reduced, strides: smallvec![0; streams] };
        let mut across = axes.pop().unwrap_or_else(|| unit(false));

        // The other side is of the other kind if there is one. In a map, it is the axis along which
        // a transposed operand is contiguous.
        let reduces = across.reduced || axes.iter().any(|axis| axis.reduced);
        let transposed = |axis: &Axis| is_transposed(axis, &across, inputs.len() + outputs.len());
        let partner =
            |axis: &Axis| if reduces { axis.reduced != across.reduced } else { transposed(axis) };
        let position = axes.iter().rposition(partner).or(axes.len().checked_sub(1));
        let position = position.map(|at| longer(&axes, at, across.size));
        let mut down = position.map_or_else(|| unit(across.reduced), |at| axes.remove(at));
        // The axes that lie within the tile's rows stay within them, so that memory is read once.
        let inner =
            axes.split_off(position.filter(|_| across.size < SMALL_TILE).unwrap_or(axes.len()));
        let is_turned = is_better_turned(kernel, &down, &across, inputs.len() + outputs.len());
        if is_turned {
            std::mem::swap(&mut down, &mut across);
        }
        let transposed = |axis: &Axis| is_transposed(axis, &across, inputs.len() + outputs.len());

        // If most operands lie along the tile's rows, those are long enough for them to stream.
        let memory = || down.strides.iter().zip(&across.strides).take(inputs.len() + outputs.len());
        let turned = memory().filter(|&(&down, across)| down == 1 && across.abs() > 1).count();
        let streaming = memory().filter(|&(&down, &across)| down != 0 && across == 1).count();
        let is_wide = !reduces && !is_turned && turned > 0 && streaming > 2 * turned;
        let capacity = if is_wide { WIDE_TILE[0] * WIDE_TILE[1] } else { capacity(kernel) };
        let width = if is_turned {
            even_piece(across.size, capacity / down.size, 16)
        } else if across.reduced && across.size <= LONGEST_KEPT_ROW && !transposed(&down) {
            across.size
        } else if transposed(&down) {
            let side = if is_wide { WIDE_TILE[1] } else { TRANSPOSED_SIDE };
            even_piece(across.size, side.max(capacity / down.size), 8)
        } else {
            even_piece(across.size, capacity, 64)
        };
        let height = even_piece(down.size, (capacity / width).max(1), 8);

        let mut tiling = Tiling {
            height,
            width,
            min_width: (across.size - 1) % width + 1,
            folding: match (down.reduced, across.reduced) {
                (true, true) => Folding::Whole,
                (false, true) => Folding::Rows,
                (_, false) => Folding::Columns,
            },
            strides: down.strides.iter().zip(&across.strides).map(|(&d, &a)| [d, a]).collect(),
            kept: Grid::default(),
            reduced: Grid::default(),
            uniform,
            repeats,
            first_output: inputs.len(),
            first_scalar: inputs.len() + outputs.len(),
            first_index: streams - kernel.indices.len(),
        };
        let outer = axes.into_iter().map(|axis| (axis, 1, None));
        let inner = inner.into_iter().map(|axis| (axis, 1, None));
        let sides = [(down, height, Some(0)), (across, width, Some(1))];
        for (axis, length, side) in outer.chain(sides).chain(inner) {
            let count = axis.size.div_ceil(length);
            let grid = if axis.reduced { &mut tiling.reduced } else { &mut tiling.kept };
            grid.0.push(GridAxis {
                count,
                steps: axis.strides.iter().map(|stride| stride * length as isize).collect(),
                side: side.map(|side| (side, length, axis.size - (count - 1) * length)),
            });
        }
        tiling
    }

    /// For a map over a matrix, whose caller places the tiles. Each has at most `width` elements.
    pub fn loose(kernel: &Fused, inputs: &[Operand], outputs: &[Operand]) -> Tiling {
        let strides = |layout: &Layout| [layout.strides[0], layout.strides[1]];
        Tiling {
            height: 1,
            width: capacity(kernel),
            strides: stream_layouts(kernel, inputs, outputs).iter().map(strides).collect(),
            kept: Grid::default(),
            reduced: Grid::default(),
            ..Tiling::new(kernel, inputs, outputs)
        }
    }

    /// Whether its operands are worth fetching ahead.
    pub fn is_long(&self) -> bool {
        self.kept.len() * self.reduced.len() >= FEW_TILES
    }

    /// How far a stream usually moves from one tile to the next, if there is more than one.
    pub fn step(&self, stream: usize) -> Option<isize> {
        let axes = self.kept.0.iter().chain(&self.reduced.0);
        axes.rev().find(|axis| axis.count > 1).map(|axis| axis.steps[stream])
    }

    /// How many results of a reduction a tile of these sides feeds.
    pub fn rows(&self, [height, width]: [usize; 2]) -> usize {
        match self.folding {
            Folding::Rows => height,
            Folding::Columns => width,
            Folding::Whole => 1,
        }
    }

    /// A stream's strides for the steps of `level`. The rows of a block form a tile of height 1.
    pub fn strides(&self, stream: usize, level: Level) -> [isize; 2] {
        let [down, across] = self.strides[stream];
        match level {
            Level::Element => [down, across],
            Level::Row => [0, if self.folding == Folding::Rows { down } else { across }],
        }
    }
}

/// Whether a tile with these strides and sides is one run of memory.
#[inline(always)]
pub fn is_run([down, across]: [isize; 2], [height, width]: [usize; 2]) -> bool {
    (across == 1 || width == 1) && (down == width as isize || height == 1)
}

/// Whether one of the first `streams` is contiguous `down` a tile, and not `across` it.
fn is_transposed(down: &Axis, across: &Axis, streams: usize) -> bool {
    let mut memory = down.strides.iter().zip(&across.strides).take(streams);
    memory.any(|(&down, across)| down == 1 && across.abs() > 1)
}

/// The axis `at`, unless that makes a small tile with rows of `width` and another of its kind is longer.
fn longer(axes: &[Axis], at: usize, width: usize) -> usize {
    let is_small = |at: usize| axes[at].size * width < SMALL_TILE;
    let alike = (0..axes.len()).rev().filter(|&other| axes[other].reduced == axes[at].reduced);
    let longer = |best: usize, other: usize| match is_small(best)
        && axes[other].size > 2 * axes[best].size
    {
        true => other,
        false => best,
    };
    alike.fold(at, longer)
}

/// Whether the rows are so short that it pays to transpose each tile on its way in and out.
fn is_better_turned(kernel: &Fused, down: &Axis, across: &Axis, streams: usize) -> bool {
    let has = |is_it: fn(&StepOp) -> bool| {
        kernel.steps.iter().any(|step| step.level == Level::Element && is_it(&step.op))
    };
    let moving = || down.strides.iter().zip(&across.strides).take(streams).filter(|it| *it.0 != 0);
    let runs = moving().filter(|&(&down, &step)| step == 1 && down == across.size as isize).count();
    let gains = match (down.reduced, across.reduced) {
        (false, false) => {
            2 * runs < moving().count()
                && has(|op| !matches!(op, StepOp::Load(_) | StepOp::Scalar(_)))
        }
        (down, across) => down != across,
    };
    gains
        && across.size < SHORT_ROWS[usize::from(!across.reduced)]
        && down.size >= TRANSPOSED_SIDE
        && !has(|op| matches!(op, StepOp::Gather { .. }))
}

/// The elements in a tile. The fewer steps need a register, the larger one stays in the L1 cache.
fn capacity(kernel: &Fused) -> usize {
    let computes =
        |step: &&Step| !matches!(step.op, StepOp::Load(_) | StepOp::Scalar(_) | StepOp::Reduce(..));
    let is_simple = |step: &&Step| match step.op {
        _ if step.level == Level::Row || step.dtype == DType::Bool => true,
        StepOp::Unary(op, _) if !matches!(op, UnaryOp::Neg | UnaryOp::Relu | UnaryOp::Sqrt) => {
            false
        }
        _ => step.dtype == DType::F32,
    };
    let steps = || kernel.steps.iter().filter(computes);
    match (steps().count(), steps().filter(|step| !is_simple(step)).count()) {
        (0, _) if !kernel.axes.is_empty() => 16 << 10,
        (0 | 1, _) => 4096,
        (_, 0..=2) => 2048,
        _ => 1024,
    }
}

/// The length that cuts `size` into near-equal pieces of at most `limit`, a multiple of `unit`
/// where that fits.
fn even_piece(size: usize, limit: usize, unit: usize) -> usize {
    size.div_ceil(size.div_ceil(limit)).next_multiple_of(unit).min(limit).min(size)
}

fn stream_layouts(kernel: &Fused, inputs: &[Operand], outputs: &[Operand]) -> Vec<Layout> {
    let still = Layout::splat(&kernel.shape);
    let mut layouts: Vec<Layout> = inputs.iter().chain(outputs).map(|o| o.layout.clone()).collect();
    layouts.extend(kernel.scalars.iter().map(|_| still.clone()));
    layouts.extend(kernel.indices.iter().cloned());
    for step in &kernel.steps {
        if let StepOp::Gather { input, axis, .. } = step.op {
            // The index moves along this axis, not the position.
            layouts[input].strides[axis] = 0;
        }
    }
    layouts
}

/// The axes longer than 1, outermost first, with neighbours merged.
fn ordered_axes(kernel: &Fused, inputs: &[Operand], outputs: &[Operand]) -> Vec<Axis> {
    let (layouts, still) = (stream_layouts(kernel, inputs, outputs), Layout::splat(&kernel.shape));
    let (read, written) = layouts[..inputs.len() + outputs.len()].split_at(inputs.len());
    let leader = written.iter().chain(read).find(|l| l.shape == kernel.shape && !l.is_broadcast());
    let order: Dims = leader.unwrap_or(&still).order();

    let mut axes: Vec<Axis> = Vec::new();
    for axis in order.into_iter().filter(|&axis| kernel.shape[axis] > 1) {
        let (size, reduced) = (kernel.shape[axis], kernel.axes.contains(axis));
        let stride = |l: &Layout| if l.shape[axis] == 1 { 0 } else { l.strides[axis] };
        let strides: PerStream = layouts.iter().map(stride).collect();
        match axes.last_mut() {
            Some(outer)
                if outer.reduced == reduced
                    && outer.strides.iter().zip(&strides).all(|(&o, s)| o == s * size as isize) =>
            {
                *outer = Axis { size: outer.size * size, reduced, strides };
            }
            _ => axes.push(Axis { size, reduced, strides }),
        }
    }
    axes
}

impl Grid {
    pub fn len(&self) -> usize {
        self.0.iter().map(|axis| axis.count).product()
    }
}

/// A position in a [`Grid`], with each stream's offset there.
pub struct Cursor<'a> {
    grid: &'a Grid,
    position: SmallVec<[usize; 6]>,
    pub offsets: PerStream,
}

impl<'a> Cursor<'a> {
    #[inline(always)]
    pub fn new(grid: &'a Grid, streams: usize) -> Self {
        Cursor { grid, position: smallvec![0; grid.0.len()], offsets: smallvec![0; streams] }
    }

    /// Goes to the tile `index`.
    pub fn seek(&mut self, mut index: usize) {
        for (axis, position) in self.grid.0.iter().zip(&mut self.position).rev() {
            let target;
            (index, target) =
                if index == 0 { (0, 0) } else { (index / axis.count, index % axis.count) };
            move_to(axis, position, target, &mut self.offsets);
        }
    }

    /// Goes to the next tile, or from the last to the first.
    #[inline]
    pub fn advance(&mut self) {
        for (axis, position) in self.grid.0.iter().zip(&mut self.position).rev() {
            let target = if *position + 1 < axis.count { *position + 1 } else { 0 };
            move_to(axis, position, target, &mut self.offsets);
            if target != 0 {
                return;
            }
        }
    }

    /// Sets those of a tile's sides that this grid decides.
    #[inline]
    pub fn measure(&self, sides: &mut [usize; 2]) {
        for (axis, &position) in self.grid.0.iter().zip(&self.position).rev() {
            let Some((side, length, last)) = axis.side else { continue };
            sides[side] = if position + 1 == axis.count { last } else { length };
        }
    }
}

#[inline]
fn move_to(axis: &GridAxis, position: &mut usize, target: usize, offsets: &mut [isize]) {
    let distance = target as isize - *position as isize;
    if distance != 0 {
        *position = target;
        offsets.iter_mut().zip(&axis.steps).for_each(|(offset, step)| *offset += step * distance);
    }
}
