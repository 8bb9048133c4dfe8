//! Sizes after their trace has ended: formulas of its symbols, and the conditions on those.
//!
//! Program files hold these, so the names that are serialized never change.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::polynomial::Polynomial;
use super::proof::Atom;
use super::symbols::RealExpression;
use super::{Quantity, Size, Sizes, Symbols};
use crate::{Result, bail, error};

/// The text of a formula stops at about this length. One from a file can double with each step.
const MAX_TEXT: usize = 200;

/// As in Python, a function of two integers gives an integer, but for `Div`, `Pow` and `Sqrt`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Function {
    Add,
    Sub,
    Mul,
    FloorDiv,
    Rem,
    Min,
    Max,
    Div,
    Pow,
    /// These two ignore their second operand. A floor is an integer.
    Sqrt,
    Floor,
}

impl Function {
    pub(super) fn keeps_integers(self) -> bool {
        !matches!(self, Function::Div | Function::Pow | Function::Sqrt | Function::Floor)
    }

    #[inline]
    pub(super) fn of_integers(self, a: i64, b: i64) -> Option<i128> {
        let floor = || Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0)));
        let (a, b) = (i128::from(a), i128::from(b));
        Some(match self {
            Function::Add => a + b,
            Function::Sub => a - b,
            Function::Mul => a * b,
            Function::FloorDiv => floor()?.into(),
            Function::Rem => a - b * i128::from(floor()?),
            Function::Min => a.min(b),
            Function::Max => a.max(b),
            Function::Div | Function::Pow | Function::Sqrt | Function::Floor => return None,
        })
    }

    /// NaN for what only integers have.
    pub(super) fn of_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Function::Add => a + b,
            Function::Sub => a - b,
            Function::Mul => a * b,
            Function::Div => a / b,
            Function::Pow => a.powf(b),
            Function::Sqrt => a.sqrt(),
            Function::Floor => a.floor(),
            Function::FloorDiv | Function::Rem | Function::Min | Function::Max => f64::NAN,
        }
    }

    /// Its sign or its name, and how tightly the sign binds.
    fn notation(self) -> (&'static str, Option<u8>) {
        match self {
            Function::Add => ("+", Some(1)),
            Function::Sub => ("-", Some(1)),
            Function::Mul => ("*", Some(2)),
            Function::FloorDiv => ("//", Some(2)),
            Function::Rem => ("%", Some(2)),
            Function::Div => ("/", Some(2)),
            Function::Pow => ("pow", None),
            Function::Min => ("min", None),
            Function::Max => ("max", None),
            Function::Sqrt => ("sqrt", None),
            Function::Floor => ("floor", None),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Relation {
    Eq,
    Ne,
    Lt,
    Le,
}

impl Relation {
    #[inline]
    pub(super) fn holds(self, order: Option<Ordering>) -> bool {
        match self {
            Relation::Eq => order == Some(Ordering::Equal),
            Relation::Ne => order != Some(Ordering::Equal),
            Relation::Lt => order == Some(Ordering::Less),
            Relation::Le => matches!(order, Some(Ordering::Less | Ordering::Equal)),
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a size")]
pub enum Formula {
    Int(i64),
    Float(f64),
    /// A symbol or, counting on after the symbols, a step.
    Named {
        size: usize,
    },
}

impl Formula {
    fn key(self) -> (u8, u64) {
        match self {
            Formula::Int(value) => (0, value as u64),
            Formula::Float(value) => (1, value.to_bits()),
            Formula::Named { size } => (2, size as u64),
        }
    }
}

impl PartialEq for Formula {
    fn eq(&self, other: &Formula) -> bool {
        self.key() == other.key()
    }
}

impl Eq for Formula {}

impl Hash for Formula {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.key().hash(state);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Condition(pub Formula, pub Relation, pub Formula);

/// Nothing here has been checked.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Formulas {
    pub symbols: Vec<String>,
    /// Each names only symbols and earlier steps.
    pub steps: Vec<(Function, Formula, Formula)>,
    pub conditions: Vec<Condition>,
}

/// What some [`Formulas`] come to. A step that overflows or divides by 0 has no value.
pub struct Values(Vec<Option<Quantity>>);

impl Values {
    pub fn quantity(&self, formula: Formula) -> Result<Quantity> {
        let value = match formula {
            Formula::Int(value) => Some(Size::new(value).into()),
            Formula::Float(value) => Some(value.into()),
            Formula::Named { size } => self.0.get(size).copied().flatten(),
        };
        value.ok_or_else(|| error!(Shape, "a size overflows, or is not defined"))
    }

    pub fn integer(&self, formula: Formula) -> Result<Size> {
        match self.quantity(formula)? {
            Quantity::Size(size) => Ok(size),
            Quantity::Real(_) => bail!(Shape, "a size is no integer"),
        }
    }

    pub fn size(&self, formula: Formula) -> Result<Size> {
        match self.integer(formula)? {
            size if size.example() >= 0 => Ok(size),
            size => bail!(Shape, "a size would be {size}, and cannot be negative"),
        }
    }

    pub fn shape(&self, formulas: &[Formula]) -> Result<Sizes> {
        formulas.iter().map(|&formula| self.size(formula)).collect()
    }
}

impl Formulas {
    /// Raises unless each formula names only what comes before it.
    pub fn check(&self) -> Result<()> {
        let steps = self.steps.iter().map(|&(_, a, b)| [a, b]).zip(self.symbols.len()..);
        let count = self.symbols.len() + self.steps.len();
        let conditions = self.conditions.iter().map(|&Condition(a, _, b)| ([a, b], count));
        for (operands, known) in steps.chain(conditions) {
            if operands.iter().any(|it| matches!(it, Formula::Named { size } if *size >= known)) {
                bail!(Format, "a size is made of one that does not come before it");
            }
        }
        Ok(())
    }

    /// Their values for a size of each symbol, or else the first condition that those break.
    pub fn evaluate(&self, symbols: &[Size]) -> std::result::Result<Values, Condition> {
        let mut values = Values(symbols.iter().map(|&size| Some(size.into())).collect());
        for &(function, a, b) in &self.steps {
            let operands = values.quantity(a).ok().zip(values.quantity(b).ok());
            values.0.push(operands.and_then(|(a, b)| a.apply(function, b)));
        }
        let holds = |&&Condition(a, relation, b): &&Condition| {
            let sides = values.quantity(a).ok().zip(values.quantity(b).ok());
            sides.is_some_and(|(a, b)| a.test(relation, b))
        };
        self.conditions.iter().find(|it| !holds(it)).map_or(Ok(values), |broken| Err(*broken))
    }

    /// As Python would write it.
    pub fn text(&self, formula: Formula) -> String {
        let mut text = String::new();
        self.write(formula, 0, 0, &mut text);
        text
    }

    pub fn condition_text(&self, Condition(a, relation, b): Condition) -> String {
        let signs = [["==", "=="], ["!=", "!="], ["<", ">"], ["<=", ">="]][relation as usize];
        match a {
            Formula::Named { .. } => format!("{} {} {}", self.text(a), signs[0], self.text(b)),
            _ => format!("{} {} {}", self.text(b), signs[1], self.text(a)),
        }
    }

    /// With brackets, unless it binds at least as tightly as `tightness`.
    fn write(&self, formula: Formula, tightness: u8, depth: usize, text: &mut String) {
        let (function, a, b) = match formula {
            _ if text.len() + depth > MAX_TEXT => return text.push('…'),
            Formula::Int(value) => return text.push_str(&value.to_string()),
            Formula::Float(value) => return text.push_str(&format!("{value:?}")),
            Formula::Named { size } => match size.checked_sub(self.symbols.len()) {
                None => return text.extend(self.symbols[size].chars().take(MAX_TEXT)),
                Some(step) if step < self.steps.len() => self.steps[step],
                Some(_) => return text.push('?'),
            },
        };
        let (sign, binding) = function.notation();
        let is_bare = binding.is_some_and(|binding| binding >= tightness);
        text.push_str(if binding.is_none() { sign } else { "" });
        text.push_str(if is_bare { "" } else { "(" });
        self.write(a, binding.unwrap_or(0), depth + 1, text);
        if !matches!(function, Function::Sqrt | Function::Floor) {
            text.push_str(&binding.map_or(", ".into(), |_| format!(" {sign} ")));
            self.write(b, binding.map_or(0, |binding| binding + 1), depth + 1, text);
        }
        text.push_str(if is_bare { "" } else { ")" });
    }
}

/// Writes the sizes of a trace as [`Formulas`]. Symbols must not be added meanwhile.
#[derive(Clone, Default)]
pub struct Freezer {
    pub(super) formulas: Formulas,
    steps: FxHashMap<(Function, Formula, Formula), usize>,
    atoms: FxHashMap<usize, Formula>,
}

impl Freezer {
    pub fn formula(&mut self, symbols: &mut Symbols, quantity: Quantity) -> Formula {
        match quantity {
            Quantity::Size(size) if !size.is_free() => Formula::Int(size.example()),
            Quantity::Size(size) => {
                let polynomial = symbols.polynomial(size);
                self.of_polynomial(symbols, &polynomial)
            }
            Quantity::Real(real) => {
                let known = real.id.and_then(|id| self.of_real(symbols, id));
                known.unwrap_or(Formula::Float(real.example))
            }
        }
    }

    pub fn finish(self, symbols: &Symbols) -> Formulas {
        Formulas { symbols: symbols.names.clone(), ..self.formulas }
    }

    pub(super) fn require(&mut self, a: Formula, relation: Relation, b: Formula) {
        let (conditions, condition) = (&mut self.formulas.conditions, Condition(a, relation, b));
        if !conditions.contains(&condition) {
            conditions.push(condition);
        }
    }

    fn step(&mut self, symbols: &Symbols, function: Function, a: Formula, b: Formula) -> Formula {
        let steps = &mut self.formulas.steps;
        let step = *self.steps.entry((function, a, b)).or_insert_with(|| {
            steps.push((function, a, b));
            steps.len() - 1
        });
        Formula::Named { size: symbols.names.len() + step }
    }

    fn of_real(&mut self, symbols: &mut Symbols, id: u32) -> Option<Formula> {
        let RealExpression { function, operands, .. } = *symbols.reals.get(&id)?;
        let [a, b] = operands.map(|operand| self.formula(symbols, operand));
        Some(self.step(symbols, function, a, b))
    }

    fn of_atom(&mut self, symbols: &mut Symbols, id: usize) -> Formula {
        if let Some(&known) = self.atoms.get(&id) {
            return known;
        }
        let (function, a, b) = match symbols.facts.atom(id).clone() {
            Atom::Symbol(size) => return Formula::Named { size },
            Atom::Of(function, a, b) => {
                (function, self.of_polynomial(symbols, &a), self.of_polynomial(symbols, &b))
            }
            Atom::Floor(real) => {
                let real = self.of_real(symbols, real).expect("its symbols have made it");
                (Function::Floor, real, Formula::Int(0))
            }
        };
        let formula = self.step(symbols, function, a, b);
        *self.atoms.entry(id).or_insert(formula)
    }

    pub(super) fn of_polynomial(&mut self, symbols: &mut Symbols, p: &Polynomial) -> Formula {
        let mut terms = p.terms().to_vec();
        terms.sort_by_key(|(_, coefficient)| *coefficient < 0);
        let mut sum = None;
        for (monomial, coefficient) in terms {
            let is_subtracted = sum.is_some() && coefficient < 0 && coefficient != i64::MIN;
            let factor = if is_subtracted { -coefficient } else { coefficient };
            let mut term = (factor != 1 || monomial.is_empty()).then_some(Formula::Int(factor));
            for &atom in monomial.iter().rev() {
                let atom = self.of_atom(symbols, atom);
                term = Some(term.map_or(atom, |it| self.step(symbols, Function::Mul, it, atom)));
            }
            let function = if is_subtracted { Function::Sub } else { Function::Add };
            sum = match sum.zip(term) {
                Some((sum, term)) => Some(self.step(symbols, function, sum, term)),
                None => term,
            };
        }
        sum.unwrap_or(Formula::Int(0))
    }
}
