//! Products with few rows or few columns, as dot products.
//!
//! With both factors contiguous along the depth, vectors can run along it. The large factor is not
//! packed, and is read once, which is all that such a product has time for. In a convolution to a few
//! channels, its depth is a run for each tap, and the small factor is copied to lie likewise.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::block::Block;
use super::packing::Packer;
use super::{Geometry, Offsets};
use crate::memory::Scratch;
use crate::simd::{self, Entry, Isa, Real, Routine, lanes};

/// The most rows or columns. With more, a tile's sums make better use of each load.
const FEW: usize = 8;
pub const FEW_CHANNELS: usize = 4;
/// Below this depth, adding up a vector's lanes takes longer than the rest.
const MIN_DEPTH: usize = 48;
const MIN_RUN: usize = 16;
/// How many lines of the small factor and of the large one are read at once.
const TOGETHER: usize = 3;
const MANY: usize = 4;
/// How many lines of the large factor a call of the kernel takes.
const GROUP: usize = 64;

pub fn is_contiguous(g: &Geometry) -> bool {
    g.a_depth.stride() == Some(1) && g.b_depth.stride() == Some(1)
}

pub fn suit(g: &Geometry) -> bool {
    let (rows, depth) = (g.c_rows.len(), g.a_depth.len());
    let first_run = g.a_depth.lines(0..depth).next();
    let has_runs = first_run.is_some_and(|(_, _, stride, len)| stride == 1 && len >= MIN_RUN);
    let is_narrow = has_runs && g.columns <= FEW_CHANNELS && (rows >= GROUP || depth >= 8 * GROUP);
    // A small weight stays packed, and a tile then has no lanes to add up.
    let is_small_layer = rows > TOGETHER && depth <= 512 && (256..=2048).contains(&g.columns);
    let has_few = rows.min(g.columns) <= FEW && !(is_small_layer && g.batches[2].len() == 1);
    depth >= MIN_DEPTH && (is_narrow || (is_contiguous(g) && has_few))
}

/// Each line of `few` has the depth in a row. Each of the others, at `lines` from `many`, has it in
/// `runs` of an offset and a length. `sums` is writable.
struct Lines<T> {
    few: [*const T; TOGETHER],
    many: *const T,
    lines: *const [isize],
    runs: *const [(isize, usize)],
    sums: *mut [[T; GROUP]; TOGETHER],
}

/// The kernels for each number of lines of the small factor.
pub struct Dots<T>([Entry<Lines<T>>; TOGETHER]);

impl<T: Real> Dots<T> {
    pub fn new(g: &Geometry) -> Option<Self> {
        use simd::select;
        suit(g).then(|| {
            Dots([select::<DotLoop<T, 1>>(), select::<DotLoop<T, 2>>(), select::<DotLoop<T, 3>>()])
        })
    }

    /// # Safety
    /// The pointers cover the geometry, and nothing else touches the block's part of `c`.
    pub unsafe fn run(&self, g: &Geometry, block: &Block<T>) {
        let (pointers, first, depth) = (block.pointers, block.depth.start, block.depth.len());
        let (mut b, mut columns) =
            (pointers.b.wrapping_add(first), Offsets::line(g.columns, g.b_column));
        let mut scratch = (g.b_depth.stride() != Some(1))
            .then(|| Scratch::new(g.columns * depth * size_of::<T>()));
        if let Some(to) = scratch.as_mut().map(|scratch| scratch.start().cast::<T>()) {
            let (from, all) = ((pointers.b, &columns, &g.b_depth), 0..g.columns);
            // SAFETY: the caller's contract, and the scratch has room for the columns.
            unsafe { Packer::new::<T>(false).rows((to, depth), from, all, block.depth.clone()) };
            (b, columns) = (to, Offsets::line(g.columns, depth as isize));
        }
        let is_wide = g.c_rows.len() <= g.columns && g.a_depth.stride() == Some(1);
        let runs: SmallVec<[_; 16]> = match is_wide {
            true => smallvec::smallvec![(0, depth)],
            false => {
                g.a_depth.lines(block.depth.clone()).map(|(_, at, _, len)| (at, len)).collect()
            }
        };
        let a = pointers.a.wrapping_add(if is_wide { first } else { 0 });
        let sides = [(a, &g.a_rows, block.rows.clone()), (b, &columns, block.columns.clone())];
        let [few, many] = if is_wide { [&sides[0], &sides[1]] } else { [&sides[1], &sides[0]] };
        let [mut lines, mut c_rows] = [[MaybeUninit::uninit(); GROUP]; 2];
        let mut sums = [[T::from(0.0); GROUP]; TOGETHER];
        for start in many.2.clone().step_by(GROUP) {
            let len = GROUP.min(many.2.end - start);
            let lines = many.1.fill(start, &mut lines[..len]);
            let c_rows = if is_wide { &[] } else { block.c_rows.fill(start, &mut c_rows[..len]) };
            for own in few.2.clone().step_by(TOGETHER) {
                let count = TOGETHER.min(few.2.end - own);
                let line = |at: usize| few.0.wrapping_offset(few.1.at(own + at.min(count - 1)));
                let (few, runs) = (std::array::from_fn(line), &runs[..]);
                // SAFETY: the caller's contract, and the elements are in the block.
                unsafe {
                    self.0[count - 1](&Lines { few, many: many.0, lines, runs, sums: &mut sums });
                    for (at, sums) in (own..).zip(&sums[..count]) {
                        if is_wide {
                            let row = block.c_rows.at(at);
                            (start..)
                                .zip(&sums[..len])
                                .for_each(|(column, &it)| store(block, row, column, it));
                        } else {
                            c_rows
                                .iter()
                                .zip(sums)
                                .for_each(|(&row, &it)| store(block, row, at, it));
                        }
                    }
                }
            }
        }
        if let Some(finish) = pointers.finish.starting_at(block.columns.start).if_any() {
            for row in block.rows.clone() {
                let c = pointers.c.wrapping_offset(block.c_rows.at(row));
                // SAFETY: the caller's contract, and these are the block's columns.
                unsafe { finish.apply_to_row(c.add(block.columns.start), block.columns.len()) };
            }
        }
        block.on_block(block.rows.clone());
    }
}

/// # Safety
/// The element, in the row at this offset, lies in the block, and no other task writes it.
#[inline(always)]
unsafe fn store<T: Real>(block: &Block<T>, row: isize, column: usize, mut sum: T) {
    // SAFETY: the caller vouches for the element.
    unsafe {
        let c = block.pointers.c.wrapping_offset(row).add(column);
        if block.adds {
            sum += *c;
        }
        *c = sum;
    }
}

struct DotLoop<T, const COUNT: usize>(PhantomData<T>);

impl<T: Real, const COUNT: usize> DotLoop<T, COUNT> {
    /// Adds the products of up to a vector of elements, of which `left` remain, from these offsets.
    /// The lines that come next lie `ahead` elements on.
    ///
    /// # Safety
    /// The lines have those elements.
    #[inline(always)]
    unsafe fn step<S: Isa>(
        simd: S,
        sums: &mut [[T::Vector<S>; MANY]; COUNT],
        (few, done): (&[*const T; TOGETHER], usize),
        (many, at): (&[*const T; MANY], isize),
        (left, ahead): (usize, isize),
    ) {
        for j in 0..MANY {
            simd::prefetch(many[j].wrapping_offset(at + ahead).cast());
            // SAFETY: the caller's contract.
            unsafe {
                let y = T::load(simd, many[j].wrapping_offset(at), left);
                for i in 0..COUNT {
                    sums[i][j] =
                        T::mul_add(simd, [T::load(simd, few[i].add(done), left), y, sums[i][j]]);
                }
            }
        }
    }
}

impl<T: Real, const COUNT: usize> Routine for DotLoop<T, COUNT> {
    type Args = Lines<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, &Lines { few, many, lines, runs, sums: totals }: &Lines<T>) {
        let lanes = lanes::<T, S>();
        // SAFETY: the contract of `Lines`. A line past the last is the last again.
        unsafe {
            for (first, offsets) in (0..).step_by(MANY).zip((*lines).chunks(MANY)) {
                let mut own = [many; MANY];
                for (j, line) in own.iter_mut().enumerate() {
                    *line = many.wrapping_offset(offsets[j.min(offsets.len() - 1)]);
                }
                let ahead = MANY as isize * (offsets[1.min(offsets.len() - 1)] - offsets[0]);
                let (mut sums, mut done) = ([[T::splat(simd, 0.0.into()); MANY]; COUNT], 0);
                for &(start, len) in &*runs {
                    let whole = len / lanes * lanes;
                    for at in (0..whole).step_by(lanes) {
                        Self::step(
                            simd,
                            &mut sums,
                            (&few, done + at),
                            (&own, start + at as isize),
                            (lanes, ahead),
                        );
                    }
                    if whole < len {
                        let (few, own) = ((&few, done + whole), (&own, start + whole as isize));
                        Self::step(simd, &mut sums, few, own, (len - whole, ahead));
                    }
                    done += len;
                }
                for (totals, sums) in (*totals).iter_mut().zip(sums) {
                    for (total, sum) in totals[first..first + MANY].iter_mut().zip(sums) {
                        *total = T::total(simd, sum);
                    }
                }
            }
        }
    }
}
