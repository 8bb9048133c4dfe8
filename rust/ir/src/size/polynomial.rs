//! Polynomials with integer coefficients, in a form that equal ones share.

use smallvec::{SmallVec, smallvec};

/// A symbol, or a function of polynomials that is no polynomial. One that is made of others is later.
pub type AtomId = usize;
/// A product of atoms, from the latest.
pub type Monomial = SmallVec<[AtomId; 2]>;

/// Real shapes have a few. The limit keeps a product of many sums from growing without bound.
const MAX_TERMS: usize = 64;

/// Its terms, from the highest degree. An operation gives `None` if it overflows or has too many.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Polynomial(Vec<(Monomial, i64)>);

impl Polynomial {
    pub fn constant(value: i64) -> Polynomial {
        Polynomial(if value == 0 { Vec::new() } else { vec![(Monomial::new(), value)] })
    }

    pub fn atom(atom: AtomId) -> Polynomial {
        Polynomial(vec![(smallvec![atom], 1)])
    }

    pub fn new(mut terms: Vec<(Monomial, i64)>) -> Option<Polynomial> {
        terms.sort_by(|(a, _), (b, _)| (b.len(), b).cmp(&(a.len(), a)));
        let mut merged = Vec::<(Monomial, i64)>::new();
        for (monomial, coefficient) in terms {
            match merged.last_mut() {
                Some((last, sum)) if *last == monomial => *sum = sum.checked_add(coefficient)?,
                _ => merged.push((monomial, coefficient)),
            }
        }
        merged.retain(|(_, coefficient)| *coefficient != 0);
        (merged.len() <= MAX_TERMS).then_some(Polynomial(merged))
    }

    pub fn terms(&self) -> &[(Monomial, i64)] {
        &self.0
    }

    pub fn atoms(&self) -> impl Iterator<Item = AtomId> {
        self.0.iter().flat_map(|(monomial, _)| monomial).copied()
    }

    pub fn as_constant(&self) -> Option<i64> {
        match &self.0[..] {
            [] => Some(0),
            [(monomial, value)] if monomial.is_empty() => Some(*value),
            _ => None,
        }
    }

    /// Its latest atom, that atom's coefficient and the other terms, if it is linear in that atom.
    pub fn isolate(&self) -> Option<(AtomId, i64, Polynomial)> {
        let atom = self.atoms().max()?;
        let (with, rest): (Vec<_>, _) = self.0.iter().cloned().partition(|it| it.0.contains(&atom));
        matches!(&with[..], [(monomial, _)] if monomial.len() == 1)
            .then(|| (atom, with[0].1, Polynomial(rest)))
    }

    /// `self + factor * other`.
    pub fn plus(&self, factor: i64, other: &Polynomial) -> Option<Polynomial> {
        let scaled = other.0.iter().map(|(it, c)| Some((it.clone(), c.checked_mul(factor)?)));
        Polynomial::new(self.0.iter().cloned().map(Some).chain(scaled).collect::<Option<_>>()?)
    }

    pub fn minus(&self, other: &Polynomial) -> Option<Polynomial> {
        self.plus(-1, other)
    }

    pub fn shifted(&self, by: i64) -> Option<Polynomial> {
        self.plus(1, &Polynomial::constant(by))
    }

    pub fn scaled(&self, factor: i64) -> Option<Polynomial> {
        Polynomial::default().plus(factor, self)
    }

    pub fn times(&self, other: &Polynomial) -> Option<Polynomial> {
        let product = |(a, x): &(Monomial, i64), (b, y): &(Monomial, i64)| {
            let mut monomial: Monomial = a.iter().chain(b).copied().collect();
            monomial.sort_unstable_by(|a, b| b.cmp(a));
            (monomial.len() <= MAX_TERMS).then_some((monomial, x.checked_mul(*y)?))
        };
        let terms = self.0.iter().flat_map(|a| other.0.iter().map(move |b| product(a, b)));
        Polynomial::new(terms.collect::<Option<_>>()?)
    }

    /// With `of` each atom in its place.
    pub fn substituted(
        &self,
        mut of: impl FnMut(AtomId) -> Option<Polynomial>,
    ) -> Option<Polynomial> {
        self.0.iter().try_fold(Polynomial::default(), |sum, (monomial, coefficient)| {
            let one = Polynomial::constant(1);
            let term = monomial.iter().try_fold(one, |product, &atom| product.times(&of(atom)?))?;
            sum.plus(*coefficient, &term)
        })
    }

    /// The quotient, if long division leaves no remainder.
    pub fn over(&self, divisor: &Polynomial) -> Option<Polynomial> {
        let (lead, by) = divisor.0.first()?;
        let (mut rest, mut quotient) = (self.clone(), Polynomial::default());
        while let Some((monomial, coefficient)) = rest.0.first() {
            let mut monomial = monomial.clone();
            for atom in lead {
                monomial.remove(monomial.iter().position(|it| it == atom)?);
            }
            (coefficient.checked_rem(*by)? == 0).then_some(())?;
            let term = Polynomial(vec![(monomial, coefficient / by)]);
            (quotient, rest) = (quotient.plus(1, &term)?, rest.minus(&term.times(divisor)?)?);
        }
        Some(quotient)
    }

    /// `(q, r)` such that it is `divisor * q + r`, with as much in `q` as goes there term by term.
    pub fn split(&self, divisor: i64) -> (Polynomial, Polynomial) {
        let (mut quotient, mut rest) = (Vec::new(), Vec::new());
        for (monomial, coefficient) in &self.0 {
            let is_whole = monomial.is_empty() || coefficient % divisor == 0;
            let part = if is_whole { coefficient.div_euclid(divisor) } else { 0 };
            let left = if is_whole { coefficient.rem_euclid(divisor) } else { *coefficient };
            quotient.extend((part != 0).then(|| (monomial.clone(), part)));
            rest.extend((left != 0).then(|| (monomial.clone(), left)));
        }
        (Polynomial(quotient), Polynomial(rest))
    }
}
