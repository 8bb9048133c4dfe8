//! A warp's products on NVIDIA's tensor cores, with every result in known registers.
//!
//! A warp *owns* 16 lines of one matrix, which it keeps, and multiplies them with a *tile* of
//! another's lines, which the group keeps in shared memory. The products are laid out as a left
//! factor is, so they can be multiplied with a tile in turn without leaving their registers.

use burnish_ir::DType::{self, F32, U32};

use crate::code::ptx::{self, Staging, WARP};
use crate::code::{Local, Packed, Side, Term, Var, select, threads, when, word};
use crate::kernels::tiles::{Lines, Matrix};

/// The lines that a warp owns, and the depth of one product.
pub const SIDE: usize = 16;
/// The halves in an access, and the columns of one product.
pub const RUN: usize = 8;

/// A thread's share of 16 lines by 8 columns of sums, or by 16 of halves.
pub type Block = [Var; 4];

/// Where a thread's sums lie.
pub struct Seat {
    /// Its two lines among the group's.
    pub lines: [Var; 2],
    /// The first of its two columns in each block.
    column: Var,
}

impl Seat {
    pub fn new(thread: Var) -> Seat {
        let line = thread / WARP * SIDE + thread % WARP / 4;
        Seat { lines: [line, line + SIDE / 2], column: thread % 4 * 2 }
    }

    /// The column of the value `at` in block number `block`. Its line is number `at / 2`.
    pub fn column(&self, block: usize, at: usize) -> Var {
        self.column + (block * RUN + at % 2)
    }

    /// The warp's own of `lines`, as a left factor. `pairs` moves two halves at a time.
    pub fn own(&self, from: &Matrix, pairs: Packed, width: usize, lines: Lines) -> Vec<Block> {
        let pair = |run: usize, line: usize| {
            if run * RUN >= width {
                return 0.of(U32);
            }
            let line = lines.first + self.lines[line];
            pairs.load_words_if(line.lt(lines.end), from.at(line, self.column(run, 0)), 2)[0]
        };
        let block = |step: usize| std::array::from_fn(|at| pair(2 * step + at / 2, at % 2));
        (0..width.div_ceil(SIDE)).map(block).collect()
    }
}

/// Some lines of a matrix of halves, in shared memory.
pub struct Tile {
    pub staging: Staging,
    /// Its first byte.
    pub start: usize,
    pub half: DType,
    pub lines: usize,
    pub width: usize,
    /// As a uint32.
    pub thread: Var,
}

/// What a thread has fetched of a tile, and whether each run is there.
pub struct Fetched(Vec<(Block, Var)>);

impl Tile {
    /// Sixteen more bytes put each of eight lines in other banks.
    pub fn stride(width: usize) -> usize {
        2 * (width.next_multiple_of(SIDE) + RUN)
    }

    /// The line and the first column of each run that the thread brings in.
    fn runs(&self) -> impl Iterator<Item = (Var, Var)> {
        let each = self.width.next_multiple_of(SIDE) / RUN;
        let numbers = (0..self.lines * each).step_by(threads()).map(|first| self.thread + first);
        numbers.map(move |number| (number / each, number % each * RUN))
    }

    pub fn address(&self, line: Var, column: Var) -> Var {
        line * Tile::stride(self.width) + column * 2 + self.start
    }

    /// Nothing waits for the loads before [`Self::keep`].
    pub fn fetch(&self, from: &Matrix, runs: Packed, lines: Lines) -> Fetched {
        let fetch = |(line, column): (Var, Var)| {
            let line = lines.first + line.to(word());
            let valid = line.lt(lines.end) & column.lt(self.width);
            let words = runs.load_words(select(valid, from.at(line, column.to(word())), 0), 0, RUN);
            (words.try_into().expect("a run is four words"), valid)
        };
        Fetched(self.runs().map(fetch).collect())
    }

    pub fn keep(&self, fetched: Fetched) {
        for ((line, column), (words, valid)) in self.runs().zip(fetched.0) {
            let words = words.map(|word| select(valid, word, 0));
            when(line.lt(self.lines), || self.staging.store(self.address(line, column), words));
        }
    }

    /// The square at a line and a column, whose depth lies along the lines or across them. It is one
    /// left factor, or two right ones.
    pub fn square(&self, [line, column]: [usize; 2], is_along: bool, role: Side) -> Block {
        let (lane, matrix) = (self.thread % RUN, self.thread % WARP / RUN);
        let [depth, side] = match role {
            Side::Left => [matrix / 2 * RUN, matrix % 2 * RUN],
            Side::Right => [matrix % 2 * RUN, matrix / 2 * RUN],
        };
        let first = if is_along {
            self.address(lane + side, depth)
        } else {
            self.address(lane + depth, side)
        };
        self.staging.matrices(first + (line * Tile::stride(self.width) + 2 * column), !is_along)
    }

    fn factors(&self, line: usize, column: usize, is_along: bool) -> [[Var; 2]; 2] {
        let [a, b, c, d] = self.square([line, column], is_along, Side::Right);
        [[a, b], [c, d]]
    }

    /// The products of the `own` lines with the tile's.
    pub fn products(&self, own: &[Block]) -> Vec<Block> {
        let mut sums = vec![[0.0.of(F32); 4]; self.lines / RUN];
        for (step, &own) in own.iter().enumerate() {
            for (square, sums) in sums.chunks_mut(2).enumerate() {
                for (sums, factor) in
                    sums.iter_mut().zip(self.factors(square * SIDE, step * SIDE, true))
                {
                    *sums = ptx::multiply(self.half, own, factor, *sums);
                }
            }
        }
        sums
    }

    /// Zeros, for [`Self::accumulate`].
    pub fn sums(&self) -> Vec<[Local; 4]> {
        let zero = 0.0.of(F32);
        (0..self.width / RUN).map(|_| [zero; 4].map(Local::new)).collect()
    }

    /// Adds the tile's lines to `sums`, each times its weights, which are rounded to halves.
    pub fn accumulate(&self, sums: &[[Local; 4]], weights: &[Block]) {
        for (step, weights) in weights.chunks(2).enumerate() {
            let pairs = weights.as_flattened().as_chunks().0;
            let weights = std::array::from_fn(|at| ptx::narrow(pairs[at], self.half));
            for (square, sums) in sums.chunks(2).enumerate() {
                for (sums, factor) in
                    sums.iter().zip(self.factors(step * SIDE, square * SIDE, false))
                {
                    ptx::accumulate(self.half, weights, factor, sums);
                }
            }
        }
    }
}
