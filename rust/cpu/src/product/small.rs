//! A product that is one step of a larger kernel, on the calling thread.

use std::ops::Range;

use super::block::{Block, Blocking};
use super::{Geometry, Offsets, Pointers};
use crate::finish::Finish;
use crate::simd::Real;

#[derive(Clone, Copy)]
pub struct Matrix<T> {
    pub start: *mut T,
    pub strides: [isize; 2],
}

impl<T> Matrix<T> {
    pub fn at(&self, row: usize, column: usize) -> *mut T {
        self.start
            .wrapping_offset(row as isize * self.strides[0] + column as isize * self.strides[1])
    }
}

pub struct Small<T> {
    geometry: Geometry,
    blocking: Blocking<T>,
}

impl<T: Real> Small<T> {
    /// For up to these rows, depth and columns, with the strides of `a` and `b` and the distance
    /// between the rows of `c`.
    pub fn new([rows, depth, columns]: [usize; 3], a: [isize; 2], b: [isize; 2], c: isize) -> Self {
        Small::with_rows(Offsets::line(rows, a[0]), [depth, columns], a[1], b, c)
    }

    /// The same where the rows of `a` lie at any offsets.
    pub fn with_rows(
        a_rows: Offsets,
        [depth, columns]: [usize; 2],
        a_step: isize,
        b: [isize; 2],
        c: isize,
    ) -> Self {
        let geometry = Geometry {
            c_rows: Offsets::line(a_rows.len(), c),
            a_rows,
            a_depth: Offsets::line(depth, a_step),
            b_depth: Offsets::line(depth, b[0]),
            b_column: b[1],
            columns,
            ..Geometry::default()
        };
        Small { blocking: Blocking::new(&geometry, 1, false), geometry }
    }

    /// `c = a @ b`, or with `adds`, `c += a @ b`.
    ///
    /// # Safety
    /// The pointers cover matrices of these sizes, and nothing else touches `c`.
    pub unsafe fn run(&self, sizes: [usize; 3], a: *const T, b: *const T, c: *mut T, adds: bool) {
        // SAFETY: the caller's contract.
        unsafe { self.run_part(sizes.map(|size| 0..size), a, b, c, adds) }
    }

    /// # Safety
    /// The pointers cover these rows, depths and columns, and nothing else touches them in `c`.
    pub unsafe fn run_part(
        &self,
        [rows, depth, columns]: [Range<usize>; 3],
        a: *const T,
        b: *const T,
        c: *mut T,
        adds: bool,
    ) {
        let (pointers, g) = (Pointers { a, b, c, finish: Finish::NONE }, &self.geometry);
        let (c_rows, packed, on_block) = (&g.c_rows, None, None);
        let block = Block { pointers, packed, c_rows, adds, rows, columns, depth, on_block };
        // SAFETY: the caller's contract.
        unsafe { self.blocking.run(g, &block) }
    }
}
