//! Large eliminations, a block at a time, on the caller's threads.
//!
//! `faer` threads only through a pool of its own. The blocks here depend on the shape alone, so the
//! result does not depend on the number of threads.

use faer::linalg::matmul::matmul;
use faer::traits::ComplexField;
use faer::{Accum, MatMut, Par, Side, prelude::*};

use crate::matrices::Failure;
use crate::{Threads, each};

const BLOCK: usize = 96;

/// Calls `f` with each strip of `x`'s columns, and the number of its first.
pub fn by_columns<T: Send>(threads: Threads, x: MatMut<T>, f: impl Fn(usize, MatMut<T>) + Sync) {
    let (mut strips, mut rest) = (Vec::new(), x);
    let width = rest.ncols().div_ceil(rest.ncols().div_ceil(BLOCK).max(1)).next_multiple_of(8);
    while rest.ncols() > 0 {
        let (own, strip) = (width.min(rest.ncols()), strips.len());
        let (first, others) = rest.split_at_col_mut(own);
        strips.push((strip * width, first));
        rest = others;
    }
    each(threads, strips, |(first, strip)| f(first, strip));
}

/// Turns the lower triangle of `a` into its Cholesky factor. What lies above is left arbitrary.
pub fn cholesky<T>(threads: Threads, mut a: MatMut<T>) -> Result<(), Failure>
where
    T: ComplexField<Canonical = T> + From<f64>,
{
    while a.nrows() > 0 {
        let side = if a.nrows() <= 2 * BLOCK { a.nrows() } else { BLOCK };
        let (mut corner, _, mut below, mut rest) = a.split_at_mut(side, side);
        let factor = corner.rb().llt(Side::Lower).map_err(|_| Failure::NotPositiveDefinite)?;
        corner.copy_from(factor.L());
        let factor = factor.L().conjugate().to_owned();
        by_columns(threads, below.rb_mut().transpose_mut(), |_, strip| {
            factor.solve_lower_triangular_in_place(strip)
        });
        let (below, adjoint) = (below.rb(), below.rb().adjoint().to_owned());
        by_columns(threads, rest.rb_mut(), |first, strip| {
            let (rows, columns) = (strip.nrows() - first, strip.ncols());
            let (left, right) = (below.subrows(first, rows), adjoint.subcols(first, columns));
            matmul(
                strip.subrows_mut(first, rows),
                Accum::Add,
                left,
                right,
                T::from(-1.0),
                Par::Seq,
            );
        });
        a = rest;
    }
    Ok(())
}
