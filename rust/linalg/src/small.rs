//! Eliminations of real matrices so small that `faer`'s allocations would take most of the time.

use crate::matrices::{Failure, Job, Kind};

const SIDE: usize = 8;

type Matrix = [[f64; SIDE]; SIDE];

/// The LU decomposition with partial pivoting, in place: the order of the rows, and its sign.
/// `None` at a pivot of zero.
fn eliminate(lu: &mut Matrix, n: usize) -> Option<([usize; SIDE], f64)> {
    let (mut order, mut sign): ([usize; SIDE], _) = (std::array::from_fn(|row| row), 1.0);
    for k in 0..n {
        let larger =
            |best: usize, i: usize| if lu[i][k].abs() > lu[best][k].abs() { i } else { best };
        let best = (k + 1..n).fold(k, larger);
        lu.swap(k, best);
        order.swap(k, best);
        sign = if best == k { sign } else { -sign };
        let pivot = Some(lu[k]).filter(|pivot| pivot[k] != 0.0)?;
        for row in &mut lu[k + 1..n] {
            row[k] /= pivot[k];
            (k + 1..n).for_each(|j| row[j] -= row[k] * pivot[j]);
        }
    }
    Some((order, sign))
}

/// Solves `lu x = b` in place, row by row.
fn substitute(lu: &Matrix, n: usize, x: &mut [f64]) {
    let width = x.len() / n;
    let mut subtract = |i: usize, others: std::ops::Range<usize>, divisor: f64| {
        for j in 0..width {
            let rest =
                others.clone().fold(x[i * width + j], |it, k| it - lu[i][k] * x[k * width + j]);
            x[i * width + j] = rest / divisor;
        }
    };
    (1..n).for_each(|i| subtract(i, 0..i, 1.0));
    (0..n).rev().for_each(|i| subtract(i, i + 1..n, lu[i][i]));
}

fn cholesky(a: &Matrix, n: usize, out: &mut [f64]) -> Result<(), Failure> {
    out.fill(0.0);
    for (i, j) in (0..n).flat_map(|i| (0..=i).map(move |j| (i, j))) {
        let rest = (0..j).fold(a[i][j], |rest, k| rest - out[i * n + k] * out[j * n + k]);
        out[i * n + j] = match i == j {
            true if rest > 0.0 => rest.sqrt(),
            true => return Err(Failure::NotPositiveDefinite),
            false => rest / out[j * n + j],
        };
    }
    Ok(())
}

/// Does the job, unless it is not small, or is singular or of extreme size, and needs more care.
pub fn run(Job { kind, rows: n, inputs, outputs, .. }: &mut Job) -> Option<Result<(), Failure>> {
    let n = *n;
    let is_usual = |it: &f64| it.abs() < 1e30;
    let is_known = matches!(kind, Kind::Cholesky | Kind::Solve | Kind::Det | Kind::LogDet);
    (is_known && n <= SIDE && inputs[0].iter().all(is_usual)).then_some(())?;
    let mut a = [[0.0; SIDE]; SIDE];
    for (row, given) in a.iter_mut().zip(inputs[0].chunks_exact(n)) {
        row.iter_mut().zip(given).for_each(|(it, given)| *it = *given);
    }
    if *kind == Kind::Cholesky {
        return Some(cholesky(&a, n, outputs[0]));
    }
    let (order, sign) = eliminate(&mut a, n)?;
    (0..n).all(|i| a[i][i].abs() > 1e-30).then_some(())?;
    let determinant = (0..n).fold(sign, |product, i| product * a[i][i]);
    match kind {
        Kind::Det => outputs[0][0] = determinant,
        Kind::LogDet => {
            (outputs[0][0], outputs[1][0]) = (determinant.signum(), determinant.abs().ln())
        }
        _ => {
            let width = inputs[1].len() / n;
            for (row, &from) in outputs[0].chunks_exact_mut(width).zip(&order) {
                row.iter_mut().zip(&inputs[1][from * width..]).for_each(|(it, given)| *it = *given);
            }
            substitute(&a, n, outputs[0]);
        }
    }
    Some(Ok(()))
}
