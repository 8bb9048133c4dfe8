//! A few neighbouring positions of a grouped convolution, held in registers.

use std::hint::select_unpredictable;
use std::marker::PhantomData;
use std::ops::Range;

use super::super::lines::Row;
use crate::finish::Finish;
use crate::simd::{self, Entry, Isa, Real, Routine, lanes};

/// The most positions of a block, and the most taps of a run.
pub const POSITIONS: usize = 8;
pub const TAPS: usize = 7;

/// The longest run that a kernel has for at most so many `taps`.
pub fn run_len(taps: usize, permutes: bool) -> usize {
    match taps {
        5 | TAPS.. if !permutes => taps.min(TAPS),
        4 => 2,
        _ => taps.min(3),
    }
}

/// What padding reads as.
static ZEROS: [u64; 8] = [0; 8];

/// Taps along the line, each of which reads what the one before reads for the next position. One
/// load then serves them all.
pub struct Run {
    /// The column that the first tap reads for the first position of its phase.
    pub start: isize,
    pub taps: [usize; TAPS],
    pub len: usize,
}

/// How the channels fill the vectors. Each vector has whole groups.
pub struct Channels {
    /// For those that are read and those that are made: how many there are in all, and in a vector.
    pub all: [usize; 2],
    pub in_vector: [usize; 2],
    /// For each channel that a group reads, the words that the lanes take. Empty if each lane reads
    /// its own.
    pub sources: Vec<[u32; 16]>,
    /// The taps along a line, and the elements that the weights of one vector take.
    pub line_taps: usize,
    pub weights: usize,
}

/// Each row has `width` columns of all the channels that are read, and `made` has the block's
/// positions. The weights are by vector, row, tap, channel of the group, and lane. Nothing else touches
/// what is written, which for the gradient by the weight is the weights.
pub struct Block<T> {
    pub channels: *const Channels,
    pub vectors: Range<usize>,
    pub read: *const T,
    pub rows: *const [Row],
    pub runs: *const [Run],
    pub width: usize,
    /// The elements from one column to the next.
    pub pitch: isize,
    /// The columns by which the block lies past the start of its phase, and between its positions.
    pub first: isize,
    pub step: isize,
    pub made: *mut T,
    pub made_step: isize,
    pub weights: *mut T,
    pub finish: Finish<T>,
}

/// The kernels for each number of positions, less one.
pub fn kernels<T: Real>(permutes: bool, to_weights: bool) -> [Entry<Block<T>>; POSITIONS] {
    macro_rules! table {
        ($permutes:literal, $to_weights:literal) => { table!($permutes, $to_weights: 1 2 3 4 5 6 7 8) };
        ($permutes:literal, $to_weights:literal: $($count:literal)+) => {
            [$(simd::select::<BlockLoop<T, $count, $permutes, $to_weights>>()),+]
        };
    }
    match (permutes, to_weights) {
        (false, false) => table!(false, false),
        (false, true) => table!(false, true),
        (true, false) => table!(true, false),
        (true, true) => table!(true, true),
    }
}

struct BlockLoop<T, const COUNT: usize, const PERMUTES: bool, const TO_WEIGHTS: bool>(
    PhantomData<T>,
);

impl<T: Real, const COUNT: usize, const PERMUTES: bool, const TO_WEIGHTS: bool> Routine
    for BlockLoop<T, COUNT, PERMUTES, TO_WEIGHTS>
{
    type Args = Block<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, block: &Block<T>) {
        // A copy, so that the stores do not make the compiler read the fields again.
        let block = &Block { vectors: block.vectors.clone(), ..*block };
        // SAFETY: the contract of `Block`.
        unsafe {
            let Channels { all, in_vector, .. } = *block.channels;
            for vector in block.vectors.clone() {
                match all[0] - vector * in_vector[0] {
                    left if left < lanes::<T, S>() => Self::vector(simd, block, vector, left),
                    _ => Self::vector(simd, block, vector, lanes::<T, S>()),
                }
            }
        }
    }
}

/// The parts of the kernel, under its contract.
impl<T: Real, const COUNT: usize, const PERMUTES: bool, const TO_WEIGHTS: bool>
    BlockLoop<T, COUNT, PERMUTES, TO_WEIGHTS>
{
    /// One vector of channels, from whose start `readable` may be read.
    #[inline(always)]
    unsafe fn vector<S: Isa>(simd: S, block: &Block<T>, vector: usize, readable: usize) {
        // SAFETY: the contract of `Block`.
        unsafe {
            let Channels { all, in_vector, ref sources, line_taps, weights } = *block.channels;
            let (read, column) =
                (block.read.wrapping_add(vector * in_vector[0]), vector * in_vector[1]);
            let (made, count) = (block.made.add(column), in_vector[1].min(all[1] - column));
            let mut own = [T::splat(simd, 0.0.into()); COUNT];
            if TO_WEIGHTS {
                for (at, own) in (0..).zip(&mut own) {
                    *own = T::load(simd, made.offset(at * block.made_step), count);
                }
            }
            let sources = if PERMUTES { &sources[..] } else { &[[0; 16]] };
            let tap_step = sources.len() * lanes::<T, S>();
            for &(offset, row) in &*block.rows {
                let weights = block.weights.add(vector * weights + row * line_taps * tap_step);
                for run in &*block.runs {
                    for (channel, source) in sources.iter().enumerate() {
                        let x = (read.wrapping_offset(offset), readable, source);
                        let w = (weights.add(channel * lanes::<T, S>()), tap_step);
                        match run.len {
                            1 => Self::run_of::<S, 1>(simd, block, run, x, w, &mut own),
                            2 => Self::run_of::<S, 2>(simd, block, run, x, w, &mut own),
                            3 => Self::run_of::<S, 3>(simd, block, run, x, w, &mut own),
                            _ if PERMUTES => unreachable!("its runs are short"),
                            5 => Self::run_of::<S, 5>(simd, block, run, x, w, &mut own),
                            _ => Self::run_of::<S, TAPS>(simd, block, run, x, w, &mut own),
                        }
                    }
                }
            }
            if !TO_WEIGHTS {
                block.finish.apply(simd, &mut own, column, count);
                for (at, own) in (0..).zip(own) {
                    T::store(simd, made.offset(at * block.made_step), count, own);
                }
            }
        }
    }

    /// `own` has the block's sums or, for the gradient by the weight, its cotangents.
    #[inline(always)]
    unsafe fn run_of<S: Isa, const LEN: usize>(
        simd: S,
        block: &Block<T>,
        run: &Run,
        (row, readable, source): (*const T, usize, &[u32; 16]),
        (weights, tap_step): (*mut T, usize),
        own: &mut [T::Vector<S>; COUNT],
    ) {
        let (lanes, mut taps) = (lanes::<T, S>(), [T::splat(simd, 0.0.into()); LEN]);
        let mut column = block.first + run.start;
        let mut address = row.wrapping_offset(column.wrapping_mul(block.pitch));
        // SAFETY: the contract of `Block`, and a column outside the row is not read.
        unsafe {
            if !TO_WEIGHTS {
                for (tap, &number) in taps.iter_mut().zip(&run.taps) {
                    *tap = T::load(simd, weights.add(number * tap_step), lanes);
                }
            }
            // The sums stay in registers only if this loop is unrolled.
            macro_rules! loads {
                ($($load:literal)+) => {$(if const { $load + 1 < COUNT + LEN } {
                    let is_inside = (column as usize) < block.width;
                    let from = select_unpredictable(is_inside, address, ZEROS.as_ptr().cast());
                    let x = T::load(simd, from, readable);
                    let x = if PERMUTES { simd::permute(x, source) } else { x };
                    for (at, tap) in taps.iter_mut().enumerate() {
                        match own.get_mut(usize::wrapping_sub($load, at)) {
                            Some(own) if TO_WEIGHTS => *tap = T::mul_add(simd, [x, *own, *tap]),
                            Some(own) => *own = T::mul_add(simd, [x, *tap, *own]),
                            None => {}
                        }
                    }
                    column = column.wrapping_add(block.step);
                    address = address.wrapping_offset(block.step.wrapping_mul(block.pitch));
                })+};
            }
            loads!(0 1 2 3 4 5 6 7 8 9 10 11 12 13);
            let _ = (column, address);
            if TO_WEIGHTS {
                for (tap, &number) in taps.into_iter().zip(&run.taps) {
                    let sum = weights.add(number * tap_step);
                    T::store(simd, sum, lanes, T::add(simd, T::load(simd, sum, lanes), tap));
                }
            }
        }
    }
}
