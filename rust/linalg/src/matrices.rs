//! One matrix's decomposition or solve, in double precision.

use std::cmp::Ordering;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use faer::linalg::solvers::{DenseSolveCore, Eigen, PartialPivLu, Solve};
use faer::traits::ComplexField;
use faer::{Mat, MatMut, MatRef, Side, c64};

use crate::blocked::{self, by_columns};
use crate::{Threads, small};

/// What to work out of `a`, and of `b` for a solve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// The lower factor, from the lower triangle.
    Cholesky,
    Solve,
    /// It reads one triangle, and with `unit` not its diagonal.
    SolveTriangular {
        upper: bool,
        unit: bool,
    },
    Det,
    /// The determinant's sign, and the real logarithm of its size.
    LogDet,
    /// The determinant's derivative by each element.
    Cofactors,
    /// The derivative of a real matrix's cofactors in the direction `b`.
    CofactorSlope,
    /// `q` and `r`.
    Qr {
        complete: bool,
    },
    /// Real ascending eigenvalues, from the lower triangle, and perhaps the vectors as columns.
    Eigh {
        vectors: bool,
    },
    /// Complex eigenvalues, and complex vectors as columns.
    Eig,
    /// Real descending singular values.
    SingularValues,
    /// The singular values, `u` and `vh`.
    Svd {
        full: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Failure {
    Singular,
    NotPositiveDefinite,
    NotFinite,
    NoConvergence,
}

/// Matrices are row-major and not empty. A complex one has its parts interleaved.
pub struct Job<'a, 'b> {
    pub kind: Kind,
    pub threads: Threads,
    pub rows: usize,
    pub columns: usize,
    pub inputs: &'a [&'b [f64]],
    pub outputs: &'a mut [&'b mut [f64]],
}

trait Field: ComplexField<Real = f64, Canonical = Self> + Pod + From<f64> {
    fn widen(self) -> c64;
    fn narrow(x: c64) -> Self;
}

impl Field for f64 {
    fn widen(self) -> c64 {
        self.into()
    }

    fn narrow(x: c64) -> f64 {
        x.re
    }
}

impl Field for c64 {
    fn widen(self) -> c64 {
        self
    }

    fn narrow(x: c64) -> c64 {
        x
    }
}

fn size<T: Field>(x: T) -> f64 {
    x.widen().norm()
}

fn store<T: Field>(out: &mut [f64], matrix: MatRef<T>) {
    MatMut::from_row_major_slice_mut(cast_slice_mut(out), matrix.nrows(), matrix.ncols())
        .copy_from(matrix);
}

/// `out` as a matrix of `rows`, filled with the right side of a solve.
fn unknowns<'a, T: Field>(out: &'a mut [f64], right_side: &[f64], rows: usize) -> MatMut<'a, T> {
    out.copy_from_slice(right_side);
    let out: &mut [T] = cast_slice_mut(out);
    let columns = out.len() / rows;
    MatMut::from_row_major_slice_mut(out, rows, columns)
}

fn has_zero_pivot<T: Field>(triangle: MatRef<T>) -> bool {
    (0..triangle.nrows()).any(|i| size(triangle[(i, i)]) == 0.0)
}

/// The power of two that brings the largest element near 1, so that no square overflows.
fn unit<T: Field>(a: MatRef<T>) -> f64 {
    let largest = a.norm_max();
    if largest > 0.0 && largest.is_finite() {
        2f64.powi((largest.log2() as i32).clamp(-1000, 1000))
    } else {
        1.0
    }
}

fn scaled<T: Field>(a: MatRef<T>, factor: f64) -> Mat<T> {
    Mat::from_fn(a.nrows(), a.ncols(), |i, j| T::narrow(a[(i, j)].widen() * factor))
}

/// `a` divided by its [`unit`], and that unit. Iterations need not end on what is not finite.
fn balanced<T: Field>(a: MatRef<T>) -> Result<(Mat<T>, f64), Failure> {
    let unit = unit(a);
    a.is_all_finite().then(|| (scaled(a, 1.0 / unit), unit)).ok_or(Failure::NotFinite)
}

/// The factors whose product is the determinant.
fn pivots<T: Field>(lu: &PartialPivLu<T>) -> Vec<c64> {
    let mut pivots: Vec<c64> = (0..lu.U().nrows()).map(|i| lu.U()[(i, i)].widen()).collect();
    // The elimination has divided by a pivot of zero, so those after it mean nothing.
    if pivots.contains(&0.0.into()) {
        return vec![0.0.into()];
    }
    let mut order = lu.P().arrays().0.to_vec();
    for i in 0..order.len() {
        while order[i] != i {
            let other = order[i];
            order.swap(i, other);
            pivots[0] = -pivots[0];
        }
    }
    pivots
}

fn determinant<T: Field>(lu: &PartialPivLu<T>) -> T {
    // A power of two is split off at each step, so only the result can overflow.
    let (mut product, mut exponent) = (T::from(1.0), 0);
    for pivot in pivots(lu) {
        let shift = |x: c64| if x.norm().is_normal() { x.norm().log2() as i32 } else { 0 };
        let mut reduced = |x: c64| {
            let shift = shift(x).clamp(-1000, 1000);
            exponent += i64::from(shift);
            T::narrow(x * 2f64.powi(-shift))
        };
        product = reduced(product.widen()) * reduced(pivot);
    }
    let half = 2f64.powi((exponent / 2).clamp(-1000, 1000) as i32);
    T::narrow(product.widen() * half * half * 2f64.powi((exponent % 2) as i32))
}

fn cofactors<T: Field>(a: MatRef<T>) -> Result<Mat<T>, Failure> {
    let lu = a.partial_piv_lu();
    let (det, inverse) = (determinant(&lu), lu.inverse());
    let n = a.nrows();
    if (size(det).is_normal() && inverse.is_all_finite()) || !a.is_all_finite() {
        return Ok(Mat::from_fn(n, n, |i, j| det * inverse[(j, i)]));
    }
    // With a = u s vh, the cofactors are det(u vh) conj(u t vh), where t holds the products of
    // all the singular values but one.
    let svd = a.svd().map_err(|_| Failure::NoConvergence)?;
    let others = |skipped| (0..n).filter(move |&k| k != skipped).map(|k| size(svd.S()[k]));
    let t: Vec<T> = (0..n).map(|j| others(j).product::<f64>().into()).collect();
    let turn = determinant(&(svd.U() * svd.V().adjoint()).partial_piv_lu());
    let left = Mat::from_fn(n, n, |i, j| T::narrow(svd.U()[(i, j)].widen().conj()) * t[j] * turn);
    Ok(left * svd.V().transpose())
}

/// With `a = u s vh`, it is the slope at the diagonal matrix `s`, turned back. Nothing is divided.
fn cofactor_slope<T: Field>(a: MatRef<T>, direction: MatRef<T>) -> Result<Mat<T>, Failure> {
    let n = a.nrows();
    if !a.is_all_finite() {
        return Ok(Mat::from_fn(n, n, |_, _| f64::NAN.into()));
    }
    let svd = a.svd().map_err(|_| Failure::NoConvergence)?;
    let s: Vec<f64> = (0..n).map(|k| size(svd.S()[k])).collect();
    let others = |i, j| (0..n).filter(|&k| k != i && k != j).map(|k| s[k]).product::<f64>();
    let turned = svd.U().adjoint() * direction * svd.V();
    let h = |i: usize, j: usize| turned[(i, j)].widen().re;
    let sign = determinant(&(svd.U() * svd.V().adjoint()).partial_piv_lu()).widen().re.signum();
    let slope = |i, j| match i == j {
        true => (0..n).filter(|&k| k != i).map(|k| h(k, k) * others(i, k)).sum::<f64>(),
        false => -h(j, i) * others(i, j),
    };
    Ok(svd.U() * Mat::from_fn(n, n, |i, j| T::from(sign * slope(i, j))) * svd.V().adjoint())
}

impl Job<'_, '_> {
    pub fn run(mut self, complex: bool) -> Result<(), Failure> {
        match complex {
            true => self.run_as::<c64>(),
            false => small::run(&mut self).unwrap_or_else(|| self.run_as::<f64>()),
        }
    }

    fn run_as<T: Field>(self) -> Result<(), Failure> {
        let Job { kind, threads, rows, columns, inputs, outputs: out } = self;
        let a = MatRef::<T>::from_row_major_slice(cast_slice(inputs[0]), rows, columns);
        let right_side = || {
            let b: &[T] = cast_slice(inputs[1]);
            MatRef::from_row_major_slice(b, rows, b.len() / rows).to_owned()
        };
        let lower = || {
            Mat::from_fn(rows, rows, |i, j| match j.cmp(&i) {
                Ordering::Less => a[(i, j)],
                Ordering::Equal => a[(i, j)].widen().re.into(),
                Ordering::Greater => 0.0.into(),
            })
        };
        let spectrum = |out: &mut [f64], value: &dyn Fn(usize) -> f64| {
            out.iter_mut().enumerate().for_each(|(i, out)| *out = value(i));
        };
        match kind {
            Kind::Cholesky => {
                let factor: &mut [T] = cast_slice_mut(out[0]);
                factor.copy_from_slice(cast_slice(inputs[0]));
                factor.iter_mut().step_by(rows + 1).for_each(|it| *it = it.widen().re.into());
                blocked::cholesky(threads, MatMut::from_row_major_slice_mut(factor, rows, rows))?;
                let lines = factor.chunks_exact_mut(rows).enumerate();
                lines.for_each(|(i, row)| row[i + 1..].fill(0.0.into()));
            }
            Kind::Solve => {
                let lu = a.partial_piv_lu();
                if has_zero_pivot(lu.U()) {
                    return Err(Failure::Singular);
                }
                by_columns(threads, unknowns::<T>(out[0], inputs[1], rows), |_, x| {
                    lu.solve_in_place(x)
                });
            }
            Kind::SolveTriangular { unit: false, .. } if has_zero_pivot(a) => {
                return Err(Failure::Singular);
            }
            Kind::SolveTriangular { upper, unit } => {
                by_columns(threads, unknowns::<T>(out[0], inputs[1], rows), |_, x| {
                    match (upper, unit) {
                        (false, false) => a.solve_lower_triangular_in_place(x),
                        (false, true) => a.solve_unit_lower_triangular_in_place(x),
                        (true, false) => a.solve_upper_triangular_in_place(x),
                        (true, true) => a.solve_unit_upper_triangular_in_place(x),
                    }
                });
            }
            Kind::Det => cast_slice_mut(out[0])[0] = determinant(&a.partial_piv_lu()),
            Kind::LogDet => {
                let pivots = pivots(&a.partial_piv_lu());
                let sign = |x: &c64| match x.norm() {
                    0.0 => 0.0.into(),
                    _ if x.im == 0.0 => x.re.signum().into(),
                    size => x / size,
                };
                cast_slice_mut(out[0])[0] = T::narrow(pivots.iter().map(sign).product());
                out[1][0] = pivots.iter().map(|x| x.norm().ln()).sum();
            }
            Kind::Cofactors => store(out[0], cofactors(a)?.as_ref()),
            Kind::CofactorSlope => {
                store(out[0], cofactor_slope(a, right_side().as_ref())?.as_ref())
            }
            Kind::Qr { complete } => {
                let unit = unit(a);
                let qr = scaled(a, 1.0 / unit).qr();
                let q = if complete { qr.compute_Q() } else { qr.compute_thin_Q() };
                let r = Mat::from_fn(q.ncols(), columns, |i, j| match i <= j {
                    true => T::narrow(qr.thin_R()[(i, j)].widen() * unit),
                    false => 0.0.into(),
                });
                store(out[0], q.as_ref());
                store(out[1], r.as_ref());
            }
            Kind::Eigh { vectors: false } => {
                let (a, unit) = balanced(lower().as_ref())?;
                let values = a.self_adjoint_eigenvalues(Side::Lower);
                let values = values.map_err(|_| Failure::NoConvergence)?;
                spectrum(out[0], &|i| values[i] * unit);
            }
            Kind::Eigh { vectors: true } => {
                let (a, unit) = balanced(lower().as_ref())?;
                let found =
                    a.self_adjoint_eigen(Side::Lower).map_err(|_| Failure::NoConvergence)?;
                spectrum(out[0], &|i| found.S()[i].widen().re * unit);
                store(out[1], found.U());
            }
            Kind::Eig => {
                let (a, unit) = balanced(a)?;
                let found: Eigen<f64> = a.eigen().map_err(|_| Failure::NoConvergence)?;
                let norms: Vec<f64> = found.U().col_iter().map(|column| column.norm_l2()).collect();
                store(out[0], Mat::from_fn(1, rows, |_, j| found.S()[j] * unit).as_ref());
                let vectors = Mat::from_fn(rows, rows, |i, j| found.U()[(i, j)] / norms[j]);
                store(out[1], vectors.as_ref());
            }
            Kind::SingularValues => {
                let (a, unit) = balanced(a)?;
                let values = a.singular_values().map_err(|_| Failure::NoConvergence)?;
                spectrum(out[0], &|i| values[i] * unit);
            }
            Kind::Svd { full } => {
                let (a, unit) = balanced(a)?;
                let svd = if full { a.svd() } else { a.thin_svd() };
                let svd = svd.map_err(|_| Failure::NoConvergence)?;
                spectrum(out[0], &|i| svd.S()[i].widen().re * unit);
                store(out[1], svd.U());
                store(out[2], svd.V().adjoint().to_owned().as_ref());
            }
        }
        Ok(())
    }
}
