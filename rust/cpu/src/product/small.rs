//! A product that is one step of a larger kernel, on the calling thread.

use super::block::{Block, Blocking};
use super::{Geometry, Offsets, Pointers};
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
        let geometry = Geometry {
            a_rows: Offsets::line(rows, a[0]),
            a_depth: Offsets::line(depth, a[1]),
            b_depth: Offsets::line(depth, b[0]),
            b_column: b[1],
            c_rows: Offsets::line(rows, c),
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
        let [rows, depth, columns] = sizes.map(|size| 0..size);
        let (pointers, g) = (Pointers { a, b, c, bias: std::ptr::null() }, &self.geometry);
        let (c_rows, packed, on_block) = (&g.c_rows, None, None);
        let block =
            Block { pointers, packed, c_rows, relu: false, adds, rows, columns, depth, on_block };
        // SAFETY: the caller's contract.
        unsafe { self.blocking.run(g, &block) }
    }
}
