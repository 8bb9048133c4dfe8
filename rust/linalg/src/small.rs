//! Eliminations of real matrices so small that `faer`'s allocations would take most of the time.

use crate::matrices::{Failure, Job, Kind};

type Matrix<const N: usize> = [[f64; N]; N];

/// The LU decomposition with partial pivoting, in place: the order of the rows, and its sign.
/// `None` at a pivot of zero.
fn eliminate<const N: usize>(lu: &mut Matrix<N>) -> Option<([usize; N], f64)> {
    let (mut order, mut sign): ([usize; N], _) = (std::array::from_fn(|row| row), 1.0);
    for k in 0..N {
        let larger =
            |best: usize, i: usize| if lu[i][k].abs() > lu[best][k].abs() { i } else { best };
        let best = (k + 1..N).fold(k, larger);
        lu.swap(k, best);
        order.swap(k, best);
        sign = if best == k { sign } else { -sign };
        let pivot = Some(lu[k]).filter(|pivot| pivot[k] != 0.0)?;
        for row in &mut lu[k + 1..N] {
            row[k] /= pivot[k];
            (k + 1..N).for_each(|j| row[j] -= row[k] * pivot[j]);
        }
    }
    Some((order, sign))
}

/// Solves `lu x = b` in place, row by row.
fn substitute<const N: usize>(lu: &Matrix<N>, x: &mut [f64]) {
    let width = x.len() / N;
    let mut subtract = |i: usize, others: std::ops::Range<usize>, divisor: f64| {
        for j in 0..width {
            let rest =
                others.clone().fold(x[i * width + j], |it, k| it - lu[i][k] * x[k * width + j]);
            x[i * width + j] = rest / divisor;
        }
    };
    (1..N).for_each(|i| subtract(i, 0..i, 1.0));
    (0..N).rev().for_each(|i| subtract(i, i + 1..N, lu[i][i]));
}

fn cholesky<const N: usize>(a: &Matrix<N>, out: &mut [f64]) -> Result<(), Failure> {
    out.fill(0.0);
    for (i, j) in (0..N).flat_map(|i| (0..=i).map(move |j| (i, j))) {
        let rest = (0..j).fold(a[i][j], |rest, k| rest - out[i * N + k] * out[j * N + k]);
        out[i * N + j] = match i == j {
            true if rest > 0.0 => rest.sqrt(),
            true => return Err(Failure::NotPositiveDefinite),
            false => rest / out[j * N + j],
        };
    }
    Ok(())
}

/// Does the job, unless it is not small, or is singular or of extreme size, and needs more care.
pub fn run(job: &mut Job) -> Option<Result<(), Failure>> {
    let sides = [of::<1>, of::<2>, of::<3>, of::<4>, of::<5>, of::<6>, of::<7>, of::<8>];
    sides.get(job.rows - 1)?(job)
}

fn of<const N: usize>(Job { kind, inputs, outputs, .. }: &mut Job) -> Option<Result<(), Failure>> {
    let is_usual = |it: &f64| it.abs() < 1e30;
    let is_known = matches!(kind, Kind::Cholesky | Kind::Solve | Kind::Det | Kind::LogDet);
    (is_known && inputs[0].iter().all(is_usual)).then_some(())?;
    let mut a = [[0.0; N]; N];
    for (row, given) in a.iter_mut().zip(inputs[0].chunks_exact(N)) {
        row.iter_mut().zip(given).for_each(|(it, given)| *it = *given);
    }
    if *kind == Kind::Cholesky {
        return Some(cholesky(&a, outputs[0]));
    }
    let (order, sign) = eliminate(&mut a)?;
    (0..N).all(|i| a[i][i].abs() > 1e-30).then_some(())?;
    let determinant = (0..N).fold(sign, |product, i| product * a[i][i]);
    match kind {
        Kind::Det => outputs[0][0] = determinant,
        Kind::LogDet => {
            (outputs[0][0], outputs[1][0]) = (determinant.signum(), determinant.abs().ln())
        }
        _ => {
            let width = inputs[1].len() / N;
            for (row, &from) in outputs[0].chunks_exact_mut(width).zip(&order) {
                row.iter_mut().zip(&inputs[1][from * width..]).for_each(|(it, given)| *it = *given);
            }
            substitute(&a, outputs[0]);
        }
    }
    Some(Ok(()))
}
