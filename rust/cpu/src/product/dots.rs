//! Products with few rows or few columns, as dot products.
//!
//! With both factors contiguous along the depth, vectors can run along it. Nothing is packed, so the
//! large factor is read once, which is all that such a product has time for.

use std::marker::PhantomData;

use super::Geometry;
use super::block::Block;
use crate::simd::{self, Entry, Isa, Real, Routine, lanes};

/// The most rows or columns. With more, a tile's sums make better use of each load.
const FEW: usize = 8;
/// Below this depth, adding up a vector's lanes takes longer than the rest.
const MIN_DEPTH: usize = 48;
/// How many lines of the large factor are read at once.
const MANY: usize = 4;

pub fn suit(g: &Geometry) -> bool {
    let (few, depth) = (g.c_rows.len().min(g.columns), g.a_depth.len());
    let is_contiguous = g.a_depth.stride() == Some(1) && g.b_depth.stride() == Some(1);
    is_contiguous && few <= FEW && depth >= MIN_DEPTH
}

/// Each line has `depth` readable elements, and `sums` is writable.
struct Lines<T> {
    few: [*const T; 2],
    many: [*const T; MANY],
    depth: usize,
    sums: *mut [[T; MANY]; 2],
}

/// The kernels for one line of the small factor, and for two.
pub struct Dots<T>([Entry<Lines<T>>; 2]);

impl<T: Real> Dots<T> {
    pub fn new(g: &Geometry) -> Option<Self> {
        suit(g).then(|| Dots([simd::select::<DotLoop<T, 1>>(), simd::select::<DotLoop<T, 2>>()]))
    }

    /// # Safety
    /// The pointers cover the geometry, and nothing else touches the block's part of `c`.
    pub unsafe fn run(&self, g: &Geometry, block: &Block<T>) {
        let (pointers, first) = (block.pointers, block.depth.start as isize);
        let sides = [block.rows.clone(), block.columns.clone()];
        let line = |side: usize, at: usize| match (side, at.min(sides[side].end - 1)) {
            (0, row) => pointers.a.wrapping_offset(g.a_rows.at(row) + first),
            (_, column) => pointers.b.wrapping_offset(column as isize * g.b_column + first),
        };
        let (few, many) = if g.c_rows.len() <= g.columns { (0, 1) } else { (1, 0) };
        for start in sides[many].clone().step_by(MANY) {
            let lines = std::array::from_fn(|at| line(many, start + at));
            for pair in sides[few].clone().step_by(2) {
                let (count, mut sums) = (2.min(sides[few].end - pair), [[T::from(0.0); MANY]; 2]);
                let (own, depth) = ([line(few, pair), line(few, pair + 1)], block.depth.len());
                // SAFETY: the caller's contract. A line past the last is the last again.
                unsafe {
                    self.0[count - 1](&Lines { few: own, many: lines, depth, sums: &mut sums })
                };
                for (i, sums) in (pair..).zip(&sums[..count]) {
                    for (j, &sum) in (start..sides[many].end).zip(sums) {
                        let (row, column) = if few == 0 { (i, j) } else { (j, i) };
                        // SAFETY: the caller's contract, and the element is in the block.
                        unsafe { store(block, row, column, sum) };
                    }
                }
            }
        }
        block.on_block(block.rows.clone());
    }
}

/// # Safety
/// The element lies in the block, and no other task writes it.
unsafe fn store<T: Real>(block: &Block<T>, row: usize, column: usize, mut sum: T) {
    let (c, bias) = (block.pointers.c, block.pointers.bias);
    // SAFETY: the caller vouches for the element, and the bias has one for each column.
    unsafe {
        let c = c.offset(block.c_rows.at(row)).add(column);
        if block.adds {
            sum += *c;
        }
        if !bias.is_null() {
            sum += *bias.add(column);
        }
        *c = if block.relu && sum < 0.0.into() { 0.0.into() } else { sum };
    }
}

struct DotLoop<T, const COUNT: usize>(PhantomData<T>);

impl<T: Real, const COUNT: usize> DotLoop<T, COUNT> {
    /// Adds the products of up to a vector of elements from `at` on, of which `left` remain.
    ///
    /// # Safety
    /// The contract of [`Lines`], each of which has `at + left` elements.
    #[inline(always)]
    unsafe fn step<S: Isa>(
        simd: S,
        sums: &mut [[T::Vector<S>; MANY]; COUNT],
        lines: &Lines<T>,
        at: usize,
        left: usize,
    ) {
        for j in 0..MANY {
            // SAFETY: the contract of `Lines`.
            unsafe {
                let y = T::load(simd, lines.many[j].add(at), left);
                for (sums, few) in sums.iter_mut().zip(lines.few) {
                    sums[j] = T::mul_add(simd, [T::load(simd, few.add(at), left), y, sums[j]]);
                }
            }
        }
    }
}

impl<T: Real, const COUNT: usize> Routine for DotLoop<T, COUNT> {
    type Args = Lines<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, lines: &Lines<T>) {
        let (lanes, mut sums) = (lanes::<T, S>(), [[T::splat(simd, 0.0.into()); MANY]; COUNT]);
        let whole = lines.depth / lanes * lanes;
        // SAFETY: the contract of `Lines`.
        unsafe {
            for at in (0..whole).step_by(lanes) {
                Self::step(simd, &mut sums, lines, at, lanes);
            }
            if whole < lines.depth {
                Self::step(simd, &mut sums, lines, whole, lines.depth - whole);
            }
            for (totals, sums) in (*lines.sums).iter_mut().zip(sums) {
                for (total, sum) in totals.iter_mut().zip(sums) {
                    *total = T::total(simd, sum);
                }
            }
        }
    }
}
