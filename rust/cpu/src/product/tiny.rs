//! Batches of matrices so small that setting up the ordinary kernel would take most of the time.

use std::marker::PhantomData;
use std::ops::Range;

use super::{Geometry, Pointers};
use crate::simd::{self, Entry, Isa, Real, Routine, lanes};
use crate::threads::{self, Shared};

/// The most rows, depth and columns.
const SIDE: usize = 16;

/// The pointers cover these matrices of the geometry, and nothing else touches those of `c`.
type Args<T> = (*const Geometry, Pointers<T>, Range<usize>);

pub struct Tiny<T>(Entry<Args<T>>);

impl<T: Real> Tiny<T> {
    pub fn new(g: &Geometry) -> Option<Self> {
        let axes = [&g.a_rows, &g.a_depth, &g.b_depth, &g.c_rows];
        let is_tiny = axes.iter().all(|it| it.len() <= SIDE && it.stride().is_some());
        (is_tiny && g.columns <= SIDE && g.batches[2].len() > 1)
            .then(|| Tiny(simd::select::<TinyLoop<T>>()))
    }

    /// # Safety
    /// The pointers cover the geometry, and nothing else touches `c`.
    pub unsafe fn run(&self, g: &Geometry, pointers: Pointers<T>) {
        let (shared, batches) = (Shared::new(pointers), g.batches[2].len());
        let work = batches * 8 * (8 + g.c_rows.len() * g.a_depth.len());
        // SAFETY: the caller's contract, and each task has its own matrices.
        threads::share_out(batches, work, &|own| unsafe { self.0(&(g, *shared.get(), own)) });
    }
}

struct TinyLoop<T>(PhantomData<T>);

impl<T: Real> Routine for TinyLoop<T> {
    type Args = Args<T>;

    #[inline(always)]
    unsafe fn run<S: Isa>(simd: S, (g, Pointers { a, b, c, finish }, batches): &Args<T>) {
        // SAFETY: the contract of `Args`.
        unsafe {
            let (g, zero, finish) = (&**g, T::splat(simd, 0.0.into()), finish.if_any());
            let [a_row, a_step, b_step, c_row] =
                [&g.a_rows, &g.a_depth, &g.b_depth, &g.c_rows].map(|it| it.stride().unwrap_or(0));
            let (rows, depth) = (g.c_rows.len() as isize, g.a_depth.len());
            let (mut factor, mut turned) = ([zero; SIDE], [[T::from(0.0); SIDE]; SIDE]);
            for batch in batches.clone() {
                let start = |operand: usize| g.starts[operand] + g.batches[operand].at(batch);
                let (a, c) = (a.offset(start(0)), c.offset(start(2)));
                let first_column = batch * g.finish_batch;
                let (mut b, mut b_step) = (b.offset(start(1)), b_step);
                if g.b_column != 1 {
                    for (k, row) in (0..).zip(&mut turned[..depth]) {
                        for (j, it) in (0..).zip(&mut row[..g.columns]) {
                            *it = b.offset(k * b_step + j * g.b_column).read_volatile();
                        }
                    }
                    (b, b_step) = (turned.as_ptr().cast(), SIDE as isize);
                }
                for column in (0..g.columns).step_by(lanes::<T, S>()) {
                    let left = g.columns - column;
                    for (k, it) in (0..).zip(&mut factor[..depth]) {
                        *it = T::load(simd, b.offset(k * b_step).add(column), left);
                    }
                    for i in 0..rows {
                        let mut sum = zero;
                        for (k, &it) in (0..).zip(&factor[..depth]) {
                            let own = T::splat(simd, *a.offset(i * a_row + k * a_step));
                            sum = T::mul_add(simd, [own, it, sum]);
                        }
                        let mut sums = [sum];
                        if let Some(finish) = finish {
                            finish.apply(simd, &mut sums, first_column + column, left);
                        }
                        T::store(simd, c.offset(i * c_row).add(column), left, sums[0]);
                    }
                }
            }
        }
    }
}
