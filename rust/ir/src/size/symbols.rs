//! The free sizes of one trace, the expressions made of them, and the conditions on them.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::polynomial::Polynomial;
use super::proof::{Atom, Facts, MAX_DEPTH};
use super::{Formula, Freezer, Function, ID_BITS, Quantity, Real, Relation, Size};

#[derive(Default)]
pub struct Symbols {
    /// Whether the graph is never run for its examples, so that it may hold what is empty in those.
    pub keeps_empty: bool,
    pub(super) names: Vec<String>,
    pub(super) facts: Facts,
    /// By their bits. A size that is not here belongs to a trace that has ended.
    polynomials: FxHashMap<i64, Polynomial>,
    sizes: FxHashMap<Polynomial, Size>,
    pub(super) reals: FxHashMap<u32, RealExpression>,
    /// Each is written as it was when it was recorded, and so relies only on those before it.
    pub(super) conditions: Freezer,
}

#[derive(Clone, Copy)]
pub(super) struct RealExpression {
    pub function: Function,
    pub operands: [Quantity; 2],
    depth: usize,
}

thread_local! {
    static OPEN: RefCell<Option<Symbols>> = const { RefCell::new(None) };
}

/// Calls `f` on this thread's open symbols, if it has any.
#[inline(never)]
pub(super) fn with<R>(f: impl FnOnce(&mut Symbols) -> R) -> Option<R> {
    OPEN.with_borrow_mut(|open| open.as_mut().map(f))
}

/// Ids are shared by all threads, so that no trace takes another's expression for its own.
fn next_id() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Relaxed) % (1 << ID_BITS)
}

impl Symbols {
    /// Whether this thread is inside [`Self::open`]. Those calls cannot nest.
    pub fn are_open() -> bool {
        OPEN.with_borrow(Option::is_some)
    }

    /// A new free size, for an `example` of at least 1. A huge example stays a constant.
    pub fn fresh(&mut self, name: String, example: usize) -> Size {
        let symbol = self.facts.symbol(self.names.len());
        self.names.push(name);
        self.intern(symbol, example as i128).unwrap_or_else(|| {
            let constant = Polynomial::constant(example as i64);
            let symbol = self.facts.symbol(self.names.len() - 1);
            self.assume(&symbol, Relation::Eq, &constant);
            example.into()
        })
    }

    /// Runs `f`, in which their sizes are free.
    pub fn open<R>(&mut self, f: impl FnOnce() -> R) -> R {
        struct Close<'a>(&'a mut Symbols);
        impl Drop for Close<'_> {
            fn drop(&mut self) {
                *self.0 = OPEN.take().expect("they were opened");
            }
        }
        assert!(!Symbols::are_open(), "symbols do not nest");
        OPEN.set(Some(std::mem::take(self)));
        let _close = Close(self);
        f()
    }

    /// How many conditions this thread's open symbols have.
    pub fn condition_count() -> usize {
        with(|symbols| symbols.conditions.formulas.conditions.len()).unwrap_or(0)
    }

    /// A number of this thread's open symbols as text, such as `2 * batch`.
    pub fn describe(quantity: Quantity) -> Option<String> {
        with(|symbols| {
            let mut freezer = Freezer::default();
            let formula = freezer.formula(symbols, quantity);
            freezer.finish(symbols).text(formula)
        })
    }

    /// Gives `quantity` as a formula with no conditions beside it, for a look at its form.
    pub fn simplest(&mut self, quantity: Quantity) -> Formula {
        Freezer::default().formula(self, quantity)
    }

    /// What writes their sizes as formulas, beside the conditions.
    pub fn freezer(&self) -> Freezer {
        self.conditions.clone()
    }

    pub(super) fn polynomial(&mut self, size: Size) -> Polynomial {
        match self.polynomials.get(&size.0) {
            Some(polynomial) => self.facts.resolve(&polynomial.clone()),
            None => Polynomial::constant(size.example()),
        }
    }

    fn intern(&mut self, polynomial: Polynomial, example: i128) -> Option<Size> {
        if polynomial.as_constant().is_some() {
            return Some(Size::new(example));
        }
        Size::has_room_for(example).then_some(())?;
        Some(*self.sizes.entry(polynomial).or_insert_with_key(|polynomial| {
            let size = Size::expression(next_id(), example as i64);
            self.polynomials.insert(size.0, polynomial.clone());
            size
        }))
    }

    pub(super) fn proves(&mut self, a: Size, relation: Relation, b: Size) -> bool {
        let (a, b) = (self.polynomial(a), self.polynomial(b));
        b.minus(&a).is_some_and(|gap| self.facts.proves(relation, &gap))
    }

    fn assume(&mut self, a: &Polynomial, relation: Relation, b: &Polynomial) {
        let gap = b.minus(a);
        if gap.as_ref().is_some_and(|gap| self.facts.proves(relation, gap)) {
            return;
        }
        // `min(n, 512) == n` reads better as `n <= 512`.
        for (one, other) in [(a, b), (b, a)].into_iter().filter(|_| relation == Relation::Eq) {
            if let Some((atom, 1, rest)) = one.isolate()
                && let Atom::Of(Function::Min, x, y) = self.facts.atom(atom).clone()
                && rest.as_constant() == Some(0)
                && (x == *other || y == *other)
            {
                self.assume(other, Relation::Le, if x == *other { &y } else { &x });
                gap.and_then(|gap| self.facts.assume(relation, gap));
                return;
            }
        }
        let mut conditions = std::mem::take(&mut self.conditions);
        let [left, right] = [a, b].map(|side| conditions.of_polynomial(self, side));
        conditions.require(left, relation, right);
        self.conditions = conditions;
        gap.and_then(|gap| self.facts.assume(relation, gap));
    }

    fn record(&mut self, a: Quantity, relation: Relation, b: Quantity) {
        if let (Quantity::Size(a), Quantity::Size(b)) = (a, b) {
            let (a, b) = (self.polynomial(a), self.polynomial(b));
            return self.assume(&a, relation, &b);
        }
        let mut conditions = std::mem::take(&mut self.conditions);
        let [left, right] = [a, b].map(|side| conditions.formula(self, side));
        conditions.require(left, relation, right);
        self.conditions = conditions;
    }

    /// Makes it a condition that each size in `quantity` is its example.
    pub(super) fn fix(&mut self, quantity: Quantity) {
        match quantity {
            Quantity::Size(size) => {
                self.record(quantity, Relation::Eq, Size(size.example()).into())
            }
            Quantity::Real(Real { id, .. }) => {
                if let Some(&RealExpression { operands, .. }) =
                    id.and_then(|it| self.reals.get(&it))
                {
                    operands.into_iter().for_each(|operand| self.fix(operand));
                }
            }
        }
    }

    fn depth(&mut self, quantity: Quantity) -> usize {
        match quantity {
            Quantity::Size(size) => {
                let polynomial = self.polynomial(size);
                self.facts.depth(&polynomial)
            }
            Quantity::Real(Real { id, .. }) => {
                id.and_then(|id| self.reals.get(&id)).map_or(0, |it| it.depth)
            }
        }
    }
}

/// Records that `a` stands in `relation` to `b`, or that it does not.
#[cold]
pub(super) fn record(a: Quantity, relation: Relation, b: Quantity, holds: bool) {
    with(|symbols| match relation {
        _ if holds => symbols.record(a, relation, b),
        Relation::Eq => symbols.record(a, Relation::Ne, b),
        Relation::Ne => symbols.record(a, Relation::Eq, b),
        Relation::Lt => symbols.record(b, Relation::Le, a),
        Relation::Le => symbols.record(b, Relation::Lt, a),
    });
}

/// The expression that `build` makes or, if it is past some limit, `None` with `operands` fixed.
fn built<T>(operands: &[Quantity], build: impl FnOnce(&mut Symbols) -> Option<T>) -> Option<T> {
    with(|symbols| {
        let expression = build(symbols);
        operands.iter().filter(|_| expression.is_none()).for_each(|&it| symbols.fix(it));
        expression
    })?
}

#[cold]
pub(super) fn combine(function: Function, a: Size, b: Size, example: i128) -> Size {
    let expression = built(&[a.into(), b.into()], |symbols| {
        function.of_integers(a.example(), b.example())?;
        let (a, b) = (symbols.polynomial(a), symbols.polynomial(b));
        let polynomial = symbols.facts.combine(function, &a, &b)?;
        symbols.intern(polynomial, example)
    });
    expression.unwrap_or(Size::new(example))
}

pub(super) fn real(function: Function, operands: [Quantity; 2], example: f64) -> Quantity {
    let build = |symbols: &mut Symbols| {
        // Operands count in full, so that the whole tree of a real stays small.
        let depth = 1 + operands.map(|operand| symbols.depth(operand)).iter().sum::<usize>();
        let id = (depth < MAX_DEPTH).then(next_id)?;
        symbols.reals.insert(id, RealExpression { function, operands, depth });
        Some(id)
    };
    let id = operands.iter().any(|it| it.is_free()).then(|| built(&operands, build));
    Quantity::Real(Real { example, id: id.flatten() })
}

pub(super) fn floor(real: Quantity, example: i128) -> Size {
    let expression = built(&[real], |symbols| {
        let Quantity::Real(Real { id: Some(id), .. }) = real else { return None };
        let polynomial = symbols.facts.floor(id, symbols.reals.get(&id)?.depth)?;
        symbols.intern(polynomial, example)
    });
    expression.unwrap_or(Size::new(example))
}
