//! A group's product of two slices in shared memory, in registers or on tensor cores.
//!
//! The threads form a square, and each ends up with a *block* of the tile.

use burnish_ir::DType;

use crate::code::{
    Fragment, Local, Narrow, Shared, Side, TensorCore, Term, Var, barrier, fma, repeat, subgroup,
    when,
};

/// The side of the square of threads.
pub const SIDE: usize = 16;
/// A thread's rows and columns come in runs of up to this many, each one wide load.
pub const RUN: usize = 4;
/// The square's runs make up a *band* of a tile.
const BAND: usize = SIDE * RUN;

pub type Grid<T> = Vec<Vec<T>>;

/// The rows or the columns of the thread at `seat` along that side of the square.
pub fn places(seat: Var, count: usize) -> Vec<Var> {
    let run = count.min(RUN);
    let first = seat * run;
    (0..count).map(|at| first + (at / run * BAND + at % run)).collect()
}

/// Whether a tile of such blocks is large enough for tensor cores.
pub fn fills_cores(block: [usize; 2]) -> bool {
    block.iter().zip(TensorCore::TILE).all(|(count, least)| SIDE * count >= least)
}

/// Shared memory with a row for each step of depth.
#[derive(Clone, Copy)]
pub struct Slice {
    memory: Shared,
    stride: usize,
}

impl Slice {
    pub fn new(dtype: DType, depth: usize, block: usize, core: Option<TensorCore>) -> Slice {
        // Sixteen more bytes spread its columns over the banks, and keep its rows aligned.
        let narrow = core.map(|core| core.factors);
        let stride =
            SIDE * block + if matches!(narrow, Some(Narrow::F16 | Narrow::BF16)) { 8 } else { 4 };
        Slice { memory: Shared::new(dtype, depth * stride, narrow), stride }
    }

    /// Room for one band of a tile.
    pub fn band() -> Slice {
        Slice::new(DType::F32, BAND, RUN, None)
    }

    pub fn put(self, depth: Var, place: Var, value: Var) {
        self.memory.store(depth * self.stride + place, value);
    }

    pub fn row(self, depth: Var, places: &[Var]) -> Vec<Var> {
        let first = depth * self.stride;
        places.iter().map(|&place| self.memory.load(first + place)).collect()
    }
}

/// A tile's sums, at first zero.
pub struct Sums {
    /// The thread's rows and columns.
    pub places: [Vec<Var>; 2],
    kind: Kind,
}

enum Kind {
    Block(Grid<Local>),
    /// For each size that a warp may have, and with the room to unload them in.
    Fragments(TensorCore, Vec<Deal>, Slice),
}

/// A warp's fragments, if it has a certain size.
struct Deal {
    /// Whether it has, unless it can have no other. A driver keeps only the code for its choice.
    applies: Option<Var>,
    sums: Grid<Fragment>,
    /// The row and the column of the first, and how far the next ones are.
    corner: [Var; 2],
    paces: [usize; 2],
}

impl Deal {
    fn run(&self, f: impl FnOnce()) {
        match self.applies {
            Some(applies) => when(applies, f),
            None => f(),
        }
    }
}

impl Sums {
    pub fn new(
        dtype: DType,
        block: [usize; 2],
        thread: Var,
        cores: Option<(TensorCore, Slice)>,
    ) -> Sums {
        fn grid<T>([rows, columns]: [usize; 2], new: impl Fn() -> T) -> Grid<T> {
            (0..rows).map(|_| (0..columns).map(|_| new()).collect()).collect()
        }
        let kind = match cores {
            None => {
                let zero = 0.0.of(dtype);
                Kind::Block(grid(block, || Local::new(zero)))
            }
            Some((core, band)) => {
                let chosen = (core.sizes().count() > 1).then(subgroup);
                let deal = |threads: usize| {
                    let warp = chosen.map_or_else(|| thread / threads, |[number, _]| number);
                    let warps = core.warps(threads);
                    let paces = warps.map(|warps| warps * core.side);
                    let counts = [0, 1].map(|side| SIDE * block[side] / paces[side]);
                    Deal {
                        applies: chosen.map(|[_, size]| size.eq(threads)),
                        sums: grid(counts, || Fragment::zeros(core)),
                        corner: [warp / warps[1] * core.side, warp % warps[1] * core.side],
                        paces,
                    }
                };
                Kind::Fragments(core, core.sizes().map(deal).collect(), band)
            }
        };
        Sums { places: [places(thread / SIDE, block[0]), places(thread % SIDE, block[1])], kind }
    }

    /// Adds the product of `depth` rows of two slices, which begin at `start` in the left one.
    pub fn accumulate(&self, [left, right]: [Slice; 2], start: Var, depth: usize) {
        match &self.kind {
            Kind::Block(sums) => repeat(start.like(depth), |depth| {
                let right = right.row(depth, &self.places[1]);
                for (sums, a) in sums.iter().zip(left.row(start + depth, &self.places[0])) {
                    sums.iter().zip(&right).for_each(|(sum, &b)| sum.set(fma(a, b, sum.get())));
                }
            }),
            Kind::Fragments(core, deals, _) => deals.iter().for_each(|deal| {
                let load = |side: Side, slice: Slice, row: Var, count: usize| -> Vec<Fragment> {
                    let first = row * slice.stride + deal.corner[side as usize];
                    let places = (0..count).map(|n| first + n * deal.paces[side as usize]);
                    let factor = |at| Fragment::factor(*core, side, slice.memory, at, slice.stride);
                    places.map(factor).collect()
                };
                let step = |depth: usize| {
                    let right = load(Side::Right, right, start.like(depth), deal.sums[0].len());
                    let left = load(Side::Left, left, start + depth, deal.sums.len());
                    for (sums, a) in deal.sums.iter().zip(left) {
                        sums.iter().zip(&right).for_each(|(sum, &b)| sum.accumulate(a, b));
                    }
                };
                deal.run(|| (0..depth).step_by(core.depth).for_each(step));
            }),
        }
    }

    /// The thread's block.
    pub fn values(&self) -> Grid<Var> {
        let (deals, band) = match &self.kind {
            Kind::Block(sums) => {
                return sums.iter().map(|row| row.iter().map(|sum| sum.get()).collect()).collect();
            }
            Kind::Fragments(_, deals, band) => (deals, band),
        };
        // Which thread holds which sum of a fragment is not specified, so they go through memory.
        let unload = |Deal { sums, corner, paces, .. }: &Deal, down: usize, across: usize| {
            let [rows, columns] = paces.map(|pace| BAND / pace);
            for (i, sums) in sums[down * rows..].iter().take(rows).enumerate() {
                for (j, sum) in sums[across * columns..].iter().take(columns).enumerate() {
                    let at = (corner[0] + i * paces[0]) * band.stride + corner[1] + j * paces[1];
                    sum.unload(band.memory, at, band.stride);
                }
            }
        };
        let [rows, columns] = self.places.each_ref().map(|places| &places[..places.len().min(RUN)]);
        let mut values = vec![Vec::new(); self.places[0].len()];
        for (down, values) in values.chunks_mut(RUN).enumerate() {
            for across in 0..self.places[1].len().div_ceil(RUN) {
                deals.iter().for_each(|deal| deal.run(|| unload(deal, down, across)));
                barrier();
                for (values, &row) in values.iter_mut().zip(rows) {
                    values.extend(band.row(row, columns));
                }
                barrier();
            }
        }
        values
    }
}
