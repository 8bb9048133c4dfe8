//! Small matrix products within one group, as steps of a larger kernel.
//!
//! The threads form a square. Each holds a block of a tile, whose rows are the group's *own* lines
//! and whose columns are the *other* lines, or else columns of a result.

use burnish_ir::{DType, ReduceOp};

use super::elementwise::combine;
use crate::code::{Buffer, Local, Shared, Term, Var, barrier, fma, repeat, select, when};

/// The side of the square of threads, and the depth of a slice in shared memory.
pub const SIDE: usize = 16;
/// Spreads a slice's columns over the banks of shared memory, and keeps its rows aligned.
const PADDING: usize = 4;

pub type Grid<T> = Vec<Vec<T>>;

pub struct Matrix {
    pub buffer: Buffer,
    pub dtype: DType,
    pub start: Var,
    pub strides: [Var; 2],
    pub width: Var,
}

/// A tile's rows of a matrix. Those from `end` on read as zero.
#[derive(Clone, Copy)]
pub struct Lines {
    pub first: Var,
    pub end: Var,
}

impl Matrix {
    fn at(&self, row: Var, column: Var) -> Var {
        self.start + row * self.strides[0] + column * self.strides[1]
    }

    /// Zero unless `valid`.
    pub fn bits(&self, row: Var, column: Var, valid: Var) -> Var {
        select(valid, self.buffer.load(select(valid, self.at(row, column), 0)), 0)
    }

    pub fn get(&self, row: Var, column: Var, valid: Var) -> Var {
        self.bits(row, column, valid & column.lt(self.width)).bitcast(self.dtype)
    }
}

/// Shared memory with a row for each step of depth.
struct Slice {
    memory: Shared,
    stride: usize,
}

impl Slice {
    fn new(dtype: DType, depth: usize, block: usize) -> Slice {
        let stride = SIDE * block + PADDING;
        Slice { memory: Shared::new(dtype, depth * stride, false), stride }
    }

    fn put(&self, depth: Var, place: Var, value: Var) {
        self.memory.store(depth * self.stride + place, value);
    }

    fn row(&self, depth: Var, places: &[Var]) -> Vec<Var> {
        places.iter().map(|&place| self.memory.load(depth * self.stride + place)).collect()
    }
}

pub struct Tiles {
    /// How many of the own lines and of the other lines a thread has.
    pub block: [usize; 2],
    /// Where those lie in the tile, and where its columns of a result do.
    pub places: [Vec<Var>; 3],
    dtype: DType,
    /// The thread's row and column in the square.
    seat: [Var; 2],
    left: Slice,
    right: Slice,
    weights: Slice,
}

impl Tiles {
    pub fn new(dtype: DType, block: [usize; 2], columns: usize, thread: Var) -> Tiles {
        let seat = [thread / SIDE, thread % SIDE];
        // Runs of up to four are each one wide load.
        let places = |(seat, count): (Var, usize)| {
            let run = count.min(4);
            (0..count).map(|at| seat * run + (at / run * run * SIDE + at % run)).collect()
        };
        Tiles {
            block,
            places: [(seat[0], block[0]), (seat[1], block[1]), (seat[1], columns)].map(places),
            dtype,
            seat,
            left: Slice::new(dtype, SIDE, block[0]),
            right: Slice::new(dtype, SIDE, block[1].max(columns)),
            weights: Slice::new(dtype, SIDE * block[1], block[0]),
        }
    }

    /// A variable for each of the thread's own lines.
    pub fn per_line(&self, value: Var) -> Vec<Local> {
        (0..self.block[0]).map(|_| Local::new(value)).collect()
    }

    fn zeros(&self, columns: usize) -> Grid<Local> {
        let zero = 0.0.of(self.dtype);
        (0..self.block[0]).map(|_| (0..columns).map(|_| Local::new(zero)).collect()).collect()
    }

    /// The thread's block of a result, at first zero.
    pub fn sums(&self) -> Grid<Local> {
        self.zeros(self.places[2].len())
    }

    /// Adds the product of `left`, from `start` on, and the right slice.
    fn multiply(&self, sums: &Grid<Local>, left: &Slice, start: Var, columns: &[Var]) {
        barrier();
        repeat(start.like(SIDE), |depth| {
            let right = self.right.row(depth, columns);
            for (sums, a) in sums.iter().zip(left.row(start + depth, &self.places[0])) {
                sums.iter().zip(&right).for_each(|(sum, &b)| sum.set(fma(a, b, sum.get())));
            }
        });
        barrier();
    }

    /// The dot product of each own line of one matrix with each other line of another.
    pub fn products(&self, factors: [(&Matrix, Lines); 2]) -> Grid<Var> {
        let (sums, [row, depth]) = (self.zeros(self.block[1]), self.seat);
        repeat((factors[0].0.width + (SIDE - 1)) / SIDE, |turn| {
            for (side, (matrix, lines)) in factors.into_iter().enumerate() {
                for place in (0..self.block[side]).map(|at| row + at * SIDE) {
                    let line = lines.first + place;
                    let value = matrix.get(line, turn * SIDE + depth, line.lt(lines.end));
                    [&self.left, &self.right][side].put(depth, place, value);
                }
            }
            self.multiply(&sums, &self.left, turn.like(0), &self.places[1]);
        });
        sums.iter().map(|row| row.iter().map(|sum| sum.get()).collect()).collect()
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
        repeat(depth.like(self.block[1]), |turn| {
            let line = lines.first + turn * SIDE + depth;
            for place in (0..self.places[2].len()).map(|at| first + at * SIDE) {
                self.right.put(depth, place, factor.get(line, column + place, line.lt(lines.end)));
            }
            self.multiply(sums, &self.weights, turn * SIDE, &self.places[2]);
        });
    }

    /// For each own line, the reduction of what its threads give.
    pub fn gather(&self, op: ReduceOp, values: impl Iterator<Item = Var>) -> Vec<Var> {
        values.zip(&self.places[0]).for_each(|(x, &own)| self.left.put(self.seat[1], own, x));
        barrier();
        let zero = self.seat[0].like(0);
        let totals: Vec<_> =
            self.left.row(zero, &self.places[0]).into_iter().map(Local::new).collect();
        repeat(zero.like(SIDE - 1), |turn| {
            for (total, x) in totals.iter().zip(self.left.row(turn + 1, &self.places[0])) {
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
                when(valid, || to.buffer.store(to.at(row, column), value.bits()));
            }
        }
    }
}
