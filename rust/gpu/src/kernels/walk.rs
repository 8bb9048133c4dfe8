//! From one index to the offsets of several operands.

use std::cmp::Reverse;

use burnish_ir::DType;
use smallvec::SmallVec;

use crate::code::{Term, Var, offset, parameter, size, word};

/// A size to divide by.
pub struct Divisor {
    value: Var,
    /// A multiplier and a shift that divide a number below 2^31, several times faster.
    reciprocal: Option<(Var, Var)>,
}

impl Divisor {
    pub fn new(divisor: usize) -> Divisor {
        let reciprocal = (word() == DType::U32).then(|| {
            let (divisor, power) = (divisor as u64, divisor.next_power_of_two() as u64);
            let multiplier = ((power - divisor) << 32) / divisor + 1;
            (parameter(multiplier, DType::U32), parameter(power.ilog2().into(), DType::U32))
        });
        Divisor { value: size(divisor), reciprocal }
    }

    /// The quotient and the remainder.
    pub fn divide(&self, x: Var) -> (Var, Var) {
        let quotient = match self.reciprocal {
            Some((multiplier, shift)) => (x.mul_high(multiplier) + x) >> shift,
            None => x / self.value,
        };
        (quotient, x - quotient * self.value)
    }
}

/// Nested loops, from the outermost. Each has a size, and a stride for each *stream*: an operand's
/// offset, or anything else that grows evenly.
#[derive(Clone)]
pub struct Walk {
    streams: usize,
    axes: Vec<(usize, SmallVec<[isize; 8]>)>,
}

impl Walk {
    pub fn new(streams: usize) -> Walk {
        Walk { streams, axes: Vec::new() }
    }

    /// Adds an innermost axis. Streams that `strides` leaves out stand still.
    pub fn push(&mut self, size: usize, strides: impl IntoIterator<Item = isize>) {
        if size == 1 {
            return;
        }
        let mut strides: SmallVec<[isize; 8]> = strides.into_iter().collect();
        strides.resize(self.streams, 0);
        let continues = |outer: &[isize]| {
            outer.iter().zip(&strides).all(|(&a, b)| b.checked_mul(size as isize) == Some(a))
        };
        match self.axes.last_mut() {
            Some(outer) if continues(&outer.1) => *outer = (outer.0 * size, strides),
            _ => self.axes.push((size, strides)),
        }
    }

    pub fn with(mut self, size: usize, strides: impl IntoIterator<Item = isize>) -> Walk {
        self.push(size, strides);
        self
    }

    /// In the order in which `stream` lies in memory, so that neighbouring threads read neighbours.
    pub fn in_order_of(mut self, stream: usize) -> Walk {
        self.axes.sort_by_key(|axis| Reverse(distance(axis.1[stream])));
        let sorted = Walk::new(self.streams);
        self.axes.into_iter().fold(sorted, |walk, (size, strides)| walk.with(size, strides))
    }

    pub fn len(&self) -> usize {
        self.axes.iter().map(|axis| axis.0).product()
    }

    /// The stride of `stream`, if it is the same throughout.
    pub fn stride(&self, stream: usize) -> Option<isize> {
        (self.axes.len() <= 1).then(|| self.axes.first().map_or(0, |axis| axis.1[stream]))
    }

    /// How far `stream` moves from one index to the next.
    pub fn pace(&self, stream: usize) -> usize {
        self.axes.last().map_or(usize::MAX, |axis| distance(axis.1[stream]))
    }

    /// The size of the innermost axis, and the stride of `stream` along it.
    pub fn innermost(&self, stream: usize) -> (usize, isize) {
        self.axes.last().map_or((1, 0), |axis| (axis.0, axis.1[stream]))
    }

    /// With one index for each `run` of the innermost axis, whose size is a multiple of that.
    pub fn in_runs(mut self, run: usize) -> Walk {
        match self.axes.pop() {
            Some((size, strides)) => {
                self.with(size / run, strides.iter().map(|n| n * run as isize))
            }
            None => self,
        }
    }

    /// Whether `stream` is a multiple of `count` at each index.
    pub fn is_aligned(&self, stream: usize, count: usize) -> bool {
        self.axes.iter().all(|axis| axis.1[stream].unsigned_abs().is_multiple_of(count))
    }

    /// Takes out the axis along which `stream` moves least.
    pub fn take_nearest(&mut self, stream: usize) -> Walk {
        let axes = (0..self.axes.len()).rev();
        let nearest = axes.min_by_key(|&axis| distance(self.axes[axis].1[stream]));
        Walk { streams: self.streams, axes: Vec::from_iter(nearest.map(|at| self.axes.remove(at))) }
    }

    /// Each stream at `index`.
    pub fn offsets(&self, mut index: Var) -> Vec<Var> {
        let mut coordinates = Vec::new();
        for (axis, (size, _)) in self.axes.iter().enumerate().rev() {
            let coordinate;
            (index, coordinate) =
                if axis == 0 { (index, index) } else { Divisor::new(*size).divide(index) };
            coordinates.push(coordinate);
        }
        let strides = |stream: usize| self.axes.iter().rev().map(move |axis| axis.1[stream]);
        let mut offsets: Vec<Var> = Vec::new();
        for stream in 0..self.streams {
            let twin = (0..stream).find(|&earlier| strides(earlier).eq(strides(stream)));
            let terms = strides(stream).zip(&coordinates).filter(|&(stride, _)| stride != 0);
            let terms =
                terms.map(|(stride, &at)| if stride == 1 { at } else { at * offset(stride) });
            let sum = || terms.reduce(|sum, term| sum + term).unwrap_or_else(|| 0.of(word()));
            offsets.push(twin.map_or_else(sum, |twin| offsets[twin]));
        }
        offsets
    }
}

/// The offsets of a place that is reached by two walks.
pub fn add_offsets(a: &[Var], b: &[Var]) -> Vec<Var> {
    a.iter().zip(b).map(|(&a, &b)| a + b).collect()
}

/// A broadcast axis counts as the farthest, since it says nothing of the order in memory.
fn distance(stride: isize) -> usize {
    if stride == 0 { usize::MAX } else { stride.unsigned_abs() }
}
