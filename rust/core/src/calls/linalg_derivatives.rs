//! The derivatives of decompositions and solves of real matrices.
//!
//! As in PyTorch and JAX, the gradient by a matrix that is taken to be symmetric is symmetric.

use burnish_ir::{DType, Result, Size, bail};
use burnish_linalg::Kind;

use super::linalg::on_host;
use crate::Value;
use crate::ops::{self, Expr};

/// Matrix algebra on stacks.
impl Expr {
    fn dot(&self, other: &Expr) -> Expr {
        self.zip(other, ops::matmul)
    }

    fn t(&self) -> Expr {
        self.map(ops::matrix_transpose)
    }

    /// With a new axis of size 1 at `axis`.
    fn lift(&self, axis: i64) -> Expr {
        self.map(|x| ops::expand_dims(x, &[axis]))
    }

    /// Each element's column less its row.
    fn diagonals(&self) -> Expr {
        self.map(|x| ops::positions(x, x.rank() - 1)?.sub(&ops::positions(x, x.rank() - 2)?))
    }

    fn symmetric(&self) -> Expr {
        (self + self.t()) * 0.5
    }

    fn solve(&self, kind: Kind, b: &Expr) -> Expr {
        self.zip(b, |a, b| Ok(on_host(kind, &[a.clone(), b.clone()])?.swap_remove(0)))
    }

    fn solve_upper(&self, b: &Expr) -> Expr {
        self.solve(Kind::SolveTriangular { upper: true, unit: false }, b)
    }

    fn inverse_transposed(&self) -> Expr {
        let identity = self
            .zip(&self.diagonals().eq(0), |a, ones| ones.cast(DType::F64)?.broadcast_to(a.sizes()));
        self.t().solve(Kind::Solve, &identity)
    }

    /// `1 / (v[j] - v[i])` at `(i, j)`, and 0 on the diagonal.
    fn inverse_gaps(&self) -> Expr {
        let gaps = self.lift(-2) - self.lift(-1);
        let diagonal = gaps.diagonals().eq(0);
        diagonal.select(0.0, 1.0 / diagonal.select(1.0, gaps))
    }
}

pub(super) fn pull_back(
    kind: Kind,
    inputs: &[Value],
    outputs: &[Value],
    cotangents: &[Option<Value>],
    wanted: &[bool],
) -> Result<Vec<Option<Value>>> {
    let a = &inputs[0];
    let (m, n) = (a.sizes()[a.rank() - 2], a.sizes()[a.rank() - 1]);
    let given = |at: usize| cotangents.get(at).and_then(Option::as_ref).map(Expr::from);
    let g = |at: usize| given(at).unwrap_or_else(|| (&ops::zeros_like(&outputs[at])).into());
    let y = |at: usize| Expr::from(&outputs[at]);
    let anew = |kind| {
        Result::Ok(
            on_host(kind, std::slice::from_ref(a))?.iter().map(Expr::from).collect::<Vec<_>>(),
        )
    };
    let a = Expr::from(a);
    let gradient = match kind {
        Kind::Cholesky => {
            let (upper, inner) = (y(0).t(), y(0).t().dot(&g(0)));
            let place = inner.diagonals();
            let lower = place.lt(0).select(&inner, place.eq(0).select(&inner * 0.5, 0.0));
            upper.solve_upper(&upper.solve_upper(&lower).t()).symmetric()
        }
        Kind::Solve => {
            let by_b = a.t().solve(kind, &g(0));
            return Ok(vec![Some((-by_b.dot(&y(0).t())).value()?), Some(by_b.value()?)]);
        }
        Kind::SolveTriangular { upper, unit } => {
            let by_b = a.t().solve(Kind::SolveTriangular { upper: !upper, unit }, &g(0));
            let depth = if upper { a.diagonals() } else { -a.diagonals() };
            let by_a = depth.ge(i128::from(unit)).select(-by_b.dot(&y(0).t()), 0.0);
            return Ok(vec![Some(by_a.value()?), Some(by_b.value()?)]);
        }
        Kind::Det => g(0).lift(-1).lift(-1) * &anew(Kind::Cofactors)?[0],
        Kind::LogDet if given(1).is_none() => return Ok(vec![None]),
        Kind::LogDet => g(1).lift(-1).lift(-1) * a.inverse_transposed(),
        Kind::Cofactors => a.solve(Kind::CofactorSlope, &g(0)),
        // It is symmetric in its direction. Only the third derivative of det needs an inverse.
        Kind::CofactorSlope => {
            let by_direction = Some(a.solve(kind, &g(0)).value()?);
            if !wanted[0] {
                return Ok(vec![None, by_direction]);
            }
            let (b, d) = (a.inverse_transposed(), Expr::from(&inputs[1]));
            let inner_product =
                |x: &Expr, y: &Expr| (x * y).map(|x| x.total((x.rank() - 2..x.rank()).collect()));
            let (p, q) = (b.dot(&d.t()), b.dot(&g(0).t()));
            let mixed =
                p.dot(&q) + q.dot(&p) - inner_product(&g(0), &b) * &p - inner_product(&d, &b) * &q;
            let by_a = inner_product(&g(0), &y(0)) * &b + mixed.dot(&anew(Kind::Cofactors)?[0]);
            return Ok(vec![Some(by_a.value()?), by_direction]);
        }
        Kind::Qr { complete: true } if m > n => {
            bail!(
                Argument,
                "the complete QR of a tall matrix is not unique, and has no gradient; use mode=\"reduced\""
            )
        }
        Kind::Qr { .. } if m >= n => qr(&y(0), &y(1), &g(0), &g(1)),
        // With a = [x y] and r = [u v], x = q u is square and v = q.T y.
        Kind::Qr { .. } => {
            let left = |x: &Expr| x.map(|x| x.narrow(x.rank() - 1, 0, m));
            let right = |x: &Expr| x.map(|x| x.narrow(x.rank() - 1, m, n - m));
            let (q, by_v) = (y(0), right(&g(1)));
            let by_x = qr(&q, &left(&y(1)), &(g(0) + right(&a).dot(&by_v.t())), &left(&g(1)));
            ops::concat(&[by_x.value()?, q.dot(&by_v).value()?], Some(-1)).into()
        }
        Kind::Eigh { vectors } => {
            let v = if vectors { y(1) } else { anew(Kind::Eigh { vectors: true })?.swap_remove(1) };
            let mut left = &v * g(0).lift(-2);
            if let Some(by_v) = given(1) {
                left = left + v.dot(&(y(0).inverse_gaps() * v.t().dot(&by_v)));
            }
            left.dot(&v.t()).symmetric()
        }
        Kind::Svd { full: true } if m != n && (given(1).is_some() || given(2).is_some()) => {
            bail!(
                Argument,
                "the full SVD of an oblong matrix is not unique, and has no gradient; use full_matrices=False"
            )
        }
        Kind::Svd { full } if !full || m == n => {
            svd(&y(0), &y(1), &y(2), [0, 1, 2].map(given), m, n)
        }
        Kind::Svd { .. } | Kind::SingularValues => {
            let thin = anew(Kind::Svd { full: false })?;
            (&thin[1] * g(0).lift(-2)).dot(&thin[2])
        }
        Kind::Eig => unreachable!("its results are complex"),
    };
    Ok(vec![Some(gradient.value()?)])
}

/// For a square `r`: `(by_q + q s) r^-T`, where `s` mirrors the lower half of `r by_r.T - by_q.T q`.
fn qr(q: &Expr, r: &Expr, by_q: &Expr, by_r: &Expr) -> Expr {
    let inner = r.dot(&by_r.t()) - by_q.t().dot(q);
    let mirrored = inner.diagonals().le(0).select(&inner, inner.t());
    r.solve_upper(&(by_q + q.dot(&mirrored)).t()).t()
}

/// For the thin factors of an `m` by `n` matrix, of whose cotangents at least one is given.
fn svd(
    s: &Expr,
    u: &Expr,
    vh: &Expr,
    [by_s, by_u, by_vh]: [Option<Expr>; 3],
    m: Size,
    n: Size,
) -> Expr {
    let (row, column) = (s.lift(-2), s.lift(-1));
    let turning =
        |inner_product: &Expr| (s * s).inverse_gaps() * (inner_product - inner_product.t());
    let mut terms = Vec::new();
    terms.extend(by_s.map(|by_s| (u * by_s.lift(-2)).dot(vh)));
    if let Some(by_u) = by_u {
        let inner_product = u.t().dot(&by_u);
        let within = u.dot(&(turning(&inner_product) * &row));
        terms.push(
            if m > n { within + (by_u - u.dot(&inner_product)) / &row } else { within }.dot(vh),
        );
    }
    if let Some(by_vh) = by_vh {
        let inner_product = vh.dot(&by_vh.t());
        let within = (turning(&inner_product) * &column).dot(vh);
        terms.push(u.dot(&if n > m {
            within + (by_vh - inner_product.t().dot(vh)) / &column
        } else {
            within
        }));
    }
    terms.into_iter().reduce(|sum, term| sum + term).expect("a cotangent is given")
}
