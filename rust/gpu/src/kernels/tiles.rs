//! Small matrix products within one group, as steps of a larger kernel.
//!
//! The threads form a square. Each holds a block of a tile, whose rows are the group's *own* lines
//! and whose columns are the *other* lines, or else columns of a result.

use burnish_ir::{DType, ReduceOp};

use super::elementwise::{combine, decode, encode};
use super::sums::{Grid, SIDE, Slice, Sums, places};
use crate::code::{Buffer, Local, TensorCore, Term, Var, barrier, repeat, select, when};

pub struct Matrix {
    pub buffer: Buffer,
    pub dtype: DType,
    pub start: Var,
    pub strides: [Var; 2],
    pub width: Var,
    pub pages: Option<PageTable>,
}

/// Where the rows of a matrix lie, in pages of `size` rows.
pub struct PageTable {
    /// A row of int64.
    pub numbers: Box<Matrix>,
    pub size: usize,
    /// The pool's last page.
    pub last: Var,
}

impl PageTable {
    /// It is in the pool even if `row` is past the end.
    fn slot(&self, row: Var) -> Var {
        let (numbers, place) = (&self.numbers, (row / self.size).min(self.numbers.width - 1));
        let page = numbers.buffer.load(numbers.start + place * numbers.strides[1]);
        page.min(self.last.to(DType::U64)).to(row.dtype) * self.size + row % self.size
    }
}

/// A tile's rows of a matrix. Those from `end` on read as zero.
#[derive(Clone, Copy)]
pub struct Lines {
    pub first: Var,
    pub end: Var,
}

impl Matrix {
    pub fn at(&self, row: Var, column: Var) -> Var {
        let row = self.pages.as_ref().map_or(row, |pages| pages.slot(row));
        self.start + row * self.strides[0] + column * self.strides[1]
    }

    /// Zero unless `valid`.
    pub fn bits(&self, row: Var, column: Var, valid: Var) -> Var {
        select(valid, self.buffer.load(select(valid, self.at(row, column), 0)), 0)
    }

    pub fn get(&self, row: Var, column: Var, valid: Var) -> Var {
        decode(self.bits(row, column, valid & column.lt(self.width)), self.dtype)
    }
}

pub struct Tiles {
    /// How many of the own lines and of the other lines a thread has.
    pub block: [usize; 2],
    /// Where those lie in the tile, and where its columns of a result do.
    pub places: [Vec<Var>; 3],
    dtype: DType,
    thread: Var,
    /// The thread's row and column in the square.
    seat: [Var; 2],
    core: Option<TensorCore>,
    /// Slices, whose depth is the side of the square.
    left: Slice,
    right: Slice,
    weights: Slice,
    /// Where threads pass values to each other.
    exchange: Slice,
}

impl Tiles {
    pub fn new(
        dtype: DType,
        block: [usize; 2],
        columns: usize,
        thread: Var,
        core: Option<TensorCore>,
    ) -> Tiles {
        let (seat, left) =
            ([thread / SIDE, thread % SIDE], Slice::new(dtype, SIDE, block[0], core));
        Tiles {
            block,
            places: [
                places(seat[0], block[0]),
                places(seat[1], block[1]),
                places(seat[1], columns),
            ],
            dtype,
            thread,
            seat,
            core,
            left,
            right: Slice::new(dtype, SIDE, block[1].max(columns), core),
            weights: Slice::new(dtype, SIDE * block[1], block[0], core),
            exchange: if core.is_some() { Slice::band() } else { left },
        }
    }

    /// A variable for each of the thread's own lines.
    pub fn per_line(&self, value: Var) -> Vec<Local> {
        (0..self.block[0]).map(|_| Local::new(value)).collect()
    }

    /// The thread's block of a result, at first zero.
    pub fn sums(&self) -> Grid<Local> {
        let zero = 0.0.of(self.dtype);
        self.places[0]
            .iter()
            .map(|_| self.places[2].iter().map(|_| Local::new(zero)).collect())
            .collect()
    }

    /// A product of the own lines and `columns` for each thread. For each of `turns`, `fill` puts the
    /// right slice in place, and gives the left one and its first row.
    fn multiply(
        &self,
        columns: usize,
        turns: Var,
        fill: impl FnOnce(Var) -> (Slice, Var),
    ) -> Grid<Var> {
        let cores = self.core.map(|core| (core, self.exchange));
        let sums = Sums::new(self.dtype, [self.block[0], columns], self.thread, cores);
        repeat(turns, |turn| {
            let (left, start) = fill(turn);
            barrier();
            sums.accumulate([left, self.right], start, SIDE);
            barrier();
        });
        sums.values()
    }

    /// The dot product of each own line of one matrix with each other line of another.
    pub fn products(&self, factors: [(&Matrix, Lines); 2]) -> Grid<Var> {
        let [row, depth] = self.seat;
        self.multiply(self.block[1], (factors[0].0.width + (SIDE - 1)) / SIDE, |turn| {
            for (side, (matrix, lines)) in factors.into_iter().enumerate() {
                for place in (0..self.block[side]).map(|at| row + at * SIDE) {
                    let line = lines.first + place;
                    let value = matrix.get(line, turn * SIDE + depth, line.lt(lines.end));
                    [&self.left, &self.right][side].put(depth, place, value);
                }
            }
            (self.left, turn.like(0))
        })
    }

    /// `sums += weights @ factor[lines, column..]`.
    pub fn accumulate(
        &self,
        sums: &Grid<Local>,
        weights: &Grid<Var>,
        factor: &Matrix,
        lines: Lines,
        column: Var,
    ) {
        for (row, &own) in weights.iter().zip(&self.places[0]) {
            row.iter()
                .zip(&self.places[1])
                .for_each(|(&x, &other)| self.weights.put(other, own, x));
        }
        let [depth, first] = self.seat;
        let terms = self.multiply(self.places[2].len(), depth.like(self.block[1]), |turn| {
            let line = lines.first + turn * SIDE + depth;
            for place in (0..self.places[2].len()).map(|at| first + at * SIDE) {
                self.right.put(depth, place, factor.get(line, column + place, line.lt(lines.end)));
            }
            (self.weights, turn * SIDE)
        });
        for (sum, term) in sums.iter().flatten().zip(terms.into_iter().flatten()) {
            sum.set(sum.get() + term);
        }
    }

    /// For each own line, the reduction of what its threads give.
    pub fn gather(&self, op: ReduceOp, values: impl Iterator<Item = Var>) -> Vec<Var> {
        values.zip(&self.places[0]).for_each(|(x, &own)| self.exchange.put(self.seat[1], own, x));
        barrier();
        let zero = self.seat[0].like(0);
        let totals: Vec<_> =
            self.exchange.row(zero, &self.places[0]).into_iter().map(Local::new).collect();
        repeat(zero.like(SIDE - 1), |turn| {
            for (total, x) in totals.iter().zip(self.exchange.row(turn + 1, &self.places[0])) {
                total.set(combine(op, total.get(), x, self.dtype));
            }
        });
        barrier();
        totals.iter().map(|total| total.get()).collect()
    }

    /// Writes the thread's block of a result, by row and column.
    pub fn store(&self, to: &Matrix, lines: Lines, column: Var, f: impl Fn(usize, usize) -> Var) {
        for (i, &own) in self.places[0].iter().enumerate() {
            for (j, &place) in self.places[2].iter().enumerate() {
                let (row, column, value) = (lines.first + own, column + place, f(i, j));
                let valid = row.lt(lines.end) & column.lt(to.width);
                when(valid, || to.buffer.store(to.at(row, column), encode(value, to.dtype)));
            }
        }
    }
}
