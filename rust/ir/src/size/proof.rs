//! What is known of a trace's sizes: their atoms, and the facts that conditions have established.
//!
//! A proof that fails costs only a needless condition or a longer formula, never a wrong result.

use rustc_hash::FxHashMap;

use super::polynomial::{AtomId, Polynomial};
use super::{Function, Relation};

/// Expressions nest a few deep in real programs. The limit bounds every recursion over them.
pub const MAX_DEPTH: usize = 48;
/// How many minima, maxima and quotients a proof looks into. Each may double its work.
const PROOF_DEPTH: usize = 6;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Atom {
    Symbol(usize),
    /// A floor quotient, a remainder, a minimum or a maximum.
    Of(Function, Polynomial, Polynomial),
    /// The floor of the real expression with this id.
    Floor(u32),
}

/// The least and the greatest value. The ends of `i128` stand for no bound.
type Bounds = (i128, i128);
const UNBOUNDED: Bounds = (i128::MIN, i128::MAX);

struct Entry {
    atom: Atom,
    bounds: Bounds,
    depth: usize,
    /// Earlier atoms that a condition has made it equal to.
    equals: Option<Polynomial>,
}

#[derive(Default)]
pub struct Facts {
    entries: Vec<Entry>,
    ids: FxHashMap<Atom, AtomId>,
    /// Polynomials that stand in these relations to 0, as in `0 <= p`.
    assumed: Vec<(Relation, Polynomial)>,
    /// The simplest form of each atom, under the facts so far.
    resolved: FxHashMap<AtomId, Polynomial>,
}

impl Facts {
    pub fn atom(&self, id: AtomId) -> &Atom {
        &self.entries[id].atom
    }

    pub fn depth(&self, p: &Polynomial) -> usize {
        p.atoms().map(|atom| self.entries[atom].depth).max().unwrap_or(0)
    }

    fn intern(&mut self, atom: Atom, bounds: Bounds, depth: usize) -> Option<Polynomial> {
        (depth < MAX_DEPTH).then_some(())?;
        let id = *self.ids.entry(atom).or_insert_with_key(|atom| {
            self.entries.push(Entry { atom: atom.clone(), bounds, depth, equals: None });
            self.entries.len() - 1
        });
        Some(self.entries[id].equals.clone().unwrap_or_else(|| Polynomial::atom(id)))
    }

    /// A free size is at least 1.
    pub fn symbol(&mut self, number: usize) -> Polynomial {
        self.intern(Atom::Symbol(number), (1, i128::MAX), 0).expect("it has no depth")
    }

    pub fn floor(&mut self, real: u32, depth: usize) -> Option<Polynomial> {
        self.intern(Atom::Floor(real), UNBOUNDED, depth + 1)
    }

    /// `p` in its simplest form.
    pub fn resolve(&mut self, p: &Polynomial) -> Polynomial {
        match self.assumed.is_empty() {
            true => p.clone(),
            false => p.substituted(|atom| self.resolve_atom(atom)).unwrap_or_else(|| p.clone()),
        }
    }

    fn resolve_atom(&mut self, id: AtomId) -> Option<Polynomial> {
        if let Some(known) = self.resolved.get(&id) {
            return Some(known.clone());
        }
        // Making it anew can lead back to it.
        self.resolved.insert(id, Polynomial::atom(id));
        let resolved = match (self.entries[id].equals.clone(), self.entries[id].atom.clone()) {
            (Some(equal), _) => self.resolve(&equal),
            (None, Atom::Of(function, a, b)) => {
                let (a, b) = (self.resolve(&a), self.resolve(&b));
                self.combine(function, &a, &b)?
            }
            (None, Atom::Symbol(_) | Atom::Floor(_)) => Polynomial::atom(id),
        };
        self.resolved.insert(id, resolved.clone());
        Some(resolved)
    }

    /// An integer function of two resolved polynomials. A divisor is not 0.
    pub fn combine(&mut self, f: Function, a: &Polynomial, b: &Polynomial) -> Option<Polynomial> {
        if let Some((a, b)) = a.as_constant().zip(b.as_constant()) {
            return Some(Polynomial::constant(f.of_integers(a, b)?.try_into().ok()?));
        }
        let (first, second) = (self.bounds(a), self.bounds(b));
        let bounds = match f {
            Function::Add => return a.plus(1, b),
            Function::Sub => return a.minus(b),
            Function::Mul => return a.times(b),
            Function::Min | Function::Max => {
                let [less, more] = if f == Function::Min { [a, b] } else { [b, a] };
                if self.is_nonnegative(&b.minus(a)?, PROOF_DEPTH) {
                    return Some(less.clone());
                } else if self.is_nonnegative(&a.minus(b)?, PROOF_DEPTH) {
                    return Some(more.clone());
                }
                let pick = if f == Function::Min { i128::min } else { i128::max };
                (pick(first.0, second.0), pick(first.1, second.1))
            }
            Function::FloorDiv | Function::Rem if let Some(exact) = a.over(b) => {
                return Some(if f == Function::Rem { Polynomial::default() } else { exact });
            }
            Function::FloorDiv if let Some(by @ 1..) = b.as_constant() => {
                return self.quotient(a, by);
            }
            Function::FloorDiv if first.0 >= 0 && second.0 > 0 => (0, first.1),
            Function::Rem if second.0 > 0 => (0, second.1 - i128::from(second.1 < i128::MAX)),
            Function::FloorDiv | Function::Rem => UNBOUNDED,
            Function::Div | Function::Pow | Function::Sqrt | Function::Floor => return None,
        };
        let depth = 1 + self.depth(a).max(self.depth(b));
        self.intern(Atom::Of(f, a.clone(), b.clone()), bounds, depth)
    }

    fn quotient(&mut self, a: &Polynomial, by: i64) -> Option<Polynomial> {
        let (whole, rest) = a.split(by);
        // (x // e + k) // d is (x + k e) // (e d), so a chain of strides stays one quotient.
        if let Some((inner, 1, k)) = rest.isolate()
            && let Atom::Of(Function::FloorDiv, x, e) = self.atom(inner).clone()
            && let Some(e @ 1..) = e.as_constant()
        {
            return whole.plus(1, &self.quotient(&x.plus(e, &k)?, e.checked_mul(by)?)?);
        }
        let (low, high) = self.bounds(&rest);
        let divided = |end: i128| if is_bounded(end) { end.div_euclid(by.into()) } else { end };
        if divided(low) == divided(high) {
            return whole.shifted(divided(low).try_into().ok()?);
        }
        let (atom, depth) = (Polynomial::constant(by), 1 + self.depth(&rest));
        let atom = Atom::Of(Function::FloorDiv, rest, atom);
        whole.plus(1, &self.intern(atom, (divided(low), divided(high)), depth)?)
    }

    fn bounds(&self, p: &Polynomial) -> Bounds {
        let times = |(a, b): Bounds, (c, d): Bounds| {
            let ends = [(a, c), (a, d), (b, c), (b, d)].map(|(x, y)| match x.checked_mul(y) {
                Some(product) if x == 0 || y == 0 || is_bounded(x) && is_bounded(y) => product,
                _ if (x < 0) == (y < 0) => i128::MAX,
                _ => i128::MIN,
            });
            (
                ends.into_iter().fold(i128::MAX, i128::min),
                ends.into_iter().fold(i128::MIN, i128::max),
            )
        };
        let plus = |a: i128, b: i128, unbounded: i128| {
            a.checked_add(b).filter(|_| is_bounded(a) && is_bounded(b)).unwrap_or(unbounded)
        };
        p.terms().iter().fold((0, 0), |(low, high), (monomial, coefficient)| {
            let factors = monomial.iter().map(|&atom| self.entries[atom].bounds);
            let term = factors.fold(((*coefficient).into(), (*coefficient).into()), times);
            (plus(low, term.0, i128::MIN), plus(high, term.1, i128::MAX))
        })
    }

    fn is_nonnegative(&self, p: &Polynomial, depth: usize) -> bool {
        let follows = |(relation, known): &(Relation, Polynomial)| {
            *relation == Relation::Le && p.minus(known).is_some_and(|it| self.bounds(&it).0 >= 0)
        };
        // Counted from their least values, all atoms only raise it, as in `a b - a`.
        let rises = || {
            let least = |atom: AtomId| self.entries[atom].bounds.0.try_into().ok();
            let shifted = p.substituted(|atom| Polynomial::atom(atom).shifted(least(atom)?));
            shifted.is_some_and(|it| it.terms().iter().all(|(_, coefficient)| *coefficient >= 0))
        };
        self.bounds(p).0 >= 0
            || self.bounds(p).1 >= 0
                && (rises()
                    || self.assumed.iter().any(follows)
                    || depth > 0 && self.is_nonnegative_within(p, depth - 1) == Some(true))
    }

    /// Tries with what the latest atom of `p` is made of in its place.
    fn is_nonnegative_within(&self, p: &Polynomial, depth: usize) -> Option<bool> {
        let (atom, c, rest) = p.isolate()?;
        let Atom::Of(function, a, b) = self.atom(atom) else { return None };
        let with =
            |x: &Polynomial| rest.plus(c, x).is_some_and(|it| self.is_nonnegative(&it, depth));
        match (function, c > 0) {
            (Function::Min, true) | (Function::Max, false) => Some(with(a) && with(b)),
            (Function::Min, false) | (Function::Max, true) => Some(with(a) || with(b)),
            // d (a // d) lies from a - d + 1 to a, and an integer p is at least 0 if d p > -d.
            (Function::FloorDiv, is_added) => {
                let d = b.as_constant().filter(|&d| d > 0)?;
                let bound = if is_added { a.shifted(1 - d)? } else { a.clone() };
                Some(self.is_nonnegative(&rest.scaled(d)?.plus(c, &bound)?.shifted(d - 1)?, depth))
            }
            _ => None,
        }
    }

    /// Whether 0 always stands in `relation` to a resolved polynomial.
    pub fn proves(&self, relation: Relation, p: &Polynomial) -> bool {
        let negated = p.scaled(-1).unwrap_or_else(|| p.clone());
        let at_least = |p: &Polynomial, least: i64| {
            p.shifted(-least).is_some_and(|it| self.is_nonnegative(&it, PROOF_DEPTH))
        };
        let is_assumed =
            || self.assumed.iter().any(|(r, it)| *r == relation && (it == p || *it == negated));
        match relation {
            Relation::Eq => p.as_constant() == Some(0) || is_assumed() || self.bounds(p) == (0, 0),
            Relation::Ne => at_least(p, 1) || at_least(&negated, 1) || is_assumed(),
            Relation::Lt => at_least(p, 1),
            Relation::Le => at_least(p, 0),
        }
    }

    /// Takes it that 0 stands in `relation` to a resolved polynomial.
    pub fn assume(&mut self, relation: Relation, p: Polynomial) -> Option<()> {
        self.resolved.clear();
        match relation {
            Relation::Lt => return self.assume(Relation::Le, p.shifted(-1)?),
            Relation::Ne if self.proves(Relation::Le, &p) => return self.assume(Relation::Lt, p),
            Relation::Ne if self.proves(Relation::Le, &p.scaled(-1)?) => {
                return self.assume(Relation::Lt, p.scaled(-1)?);
            }
            _ => self.assumed.push((relation, p.clone())),
        }
        let (atom, c, rest) = p.isolate()?;
        let entry = &mut self.entries[atom];
        if relation == Relation::Eq {
            entry.equals = Some(rest.over(&Polynomial::constant(c.checked_neg()?))?);
            // Where there is no remainder, a quotient is exact.
            if let Atom::Of(Function::Rem, a, b) = entry.atom.clone()
                && rest.as_constant() == Some(0)
            {
                let exact = self.combine(Function::FloorDiv, &a, &b)?.times(&b)?;
                self.assumed.push((Relation::Eq, a.minus(&exact)?));
            }
        } else if relation == Relation::Le {
            let (k, c, (low, high)) =
                (i128::from(rest.as_constant()?), c.into(), &mut entry.bounds);
            match c > 0 {
                true => *low = (*low).max(-k.div_euclid(c)),
                false => *high = (*high).min(k.div_euclid(-c)),
            }
            if low == high {
                entry.equals = Some(Polynomial::constant((*low).try_into().ok()?));
            }
        }
        Some(())
    }
}

fn is_bounded(end: i128) -> bool {
    end != i128::MIN && end != i128::MAX
}
