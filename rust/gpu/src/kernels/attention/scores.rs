//! From the product of a query and a key to its weight, and back, for every kernel of attention.

use burnish_ir::{Attention, BinaryOp, DType, Limit, Number, ReduceOp, Scalar, UnaryOp};

use super::{Job, KEY, LIMITS, QUERY};
use crate::code::{Term, Var, select, size, word};
use crate::kernels::elementwise::{binary, decode, identity, scalar, unary};
use crate::kernels::math::choose;
use crate::kernels::tiles::Matrix;

/// The keys that a query sees.
#[derive(Clone, Copy)]
pub struct Sight {
    pub end: Var,
    pub start: Option<Var>,
    /// Its seed and its threshold, as uint32.
    pub dropout: Option<[Var; 2]>,
}

#[derive(Clone, Copy)]
pub struct Score {
    pub value: Var,
    /// That of the soft cap, if there is one.
    slope: Option<Var>,
    /// Whether dropout, if there is any, keeps its weight.
    is_kept: Option<Var>,
}

impl Score {
    /// `x`, or zero if the weight is dropped.
    pub fn kept(self, x: Var) -> Var {
        self.is_kept.map_or(x, |is_kept| choose(is_kept, x, x.like(0.0)))
    }
}

/// The launch's numbers that scores depend on.
#[derive(Clone, Copy)]
pub struct Scaling {
    scale: Var,
    /// The soft cap, and the scale divided by it.
    cap: Option<[Var; 2]>,
}

impl Job<'_> {
    /// That column of the limits, from 0 to `most`. It is zero for a query past the last.
    fn limit(&self, m: &[Matrix], column: Limit, query: Var, most: Var) -> Var {
        let is_there = query.lt(size(self.lens[QUERY]));
        let limit = m[LIMITS].bits(query, query.like(column as usize), is_there);
        select(
            limit.bitcast(DType::I64).lt(0),
            most.like(0),
            limit.min(most.to(DType::U64)).to(most.dtype),
        )
    }

    pub(super) fn end(&self, m: &[Matrix], query: Var) -> Var {
        self.limit(m, Limit::End, query, size(self.lens[KEY]))
    }

    pub(super) fn start(&self, m: &[Matrix], query: Var) -> Option<Var> {
        self.has(Limit::Start).then(|| self.limit(m, Limit::Start, query, size(self.lens[KEY])))
    }

    /// The first key that `query`, or any later one, may see before `end`.
    pub(super) fn first_key(&self, m: &[Matrix], query: Var, end: Var) -> Var {
        self.start(m, query).map_or(0.of(word()), |start| start.min(end))
    }

    pub(super) fn has(&self, column: Limit) -> bool {
        self.width(LIMITS) > column as usize
    }

    pub(super) fn sight(&self, m: &[Matrix], query: Var) -> Sight {
        let dropout = self.has(Limit::Threshold).then(|| {
            let is_there = query.lt(size(self.lens[QUERY]));
            let seed = m[LIMITS].bits(query, query.like(Limit::Seed as usize), is_there);
            let most = u64::from(u32::MAX).of(DType::U32);
            [seed.to(DType::U32), self.limit(m, Limit::Threshold, query, most)]
        });
        Sight { end: self.end(m, query), start: self.start(m, query), dropout }
    }

    pub(super) fn scaling(&self) -> Scaling {
        let number = |x: f64| scalar(Scalar::new(Number::Float(x), self.dtype));
        let scale = self.how.scale.get();
        let cap = self.how.softcap.map(|cap| [cap.get(), scale / cap.get()].map(number));
        Scaling { scale: number(scale), cap }
    }

    pub(super) fn hidden(&self) -> Var {
        identity(ReduceOp::Max, self.dtype)
    }

    fn is_hidden(&self, score: Var) -> Var {
        score.bits().eq(self.hidden().bits())
    }

    /// It is hidden unless the query sees the key, and the mask lets it.
    pub(super) fn score(
        &self,
        m: &[Matrix],
        (product, scaling): (Var, Scaling),
        [query, key]: [Var; 2],
        sight: Sight,
    ) -> Score {
        let (mut value, slope) = match scaling.cap {
            None => (product * scaling.scale, None),
            Some([cap, scale]) => {
                let tanh = unary(UnaryOp::Tanh, product * scale, self.dtype);
                (tanh * cap, Some(tanh.like(1.0) - tanh * tanh))
            }
        };
        let mut is_seen =
            sight.start.into_iter().fold(key.lt(sight.end), |it, start| it & key.ge(start));
        if let Some(mask) = self.mask.map(|at| &m[at]) {
            match decode(mask.bits(query, key, is_seen), mask.dtype) {
                keep if mask.dtype == DType::Bool => is_seen = is_seen & keep,
                bias => value = binary(BinaryOp::Add, value, bias, mask.dtype),
            }
        }
        let is_kept = sight.dropout.map(|[seed, threshold]| draw(seed, key).ge(threshold));
        Score { value: choose(is_seen, value, self.hidden()), slope, is_kept }
    }

    /// What is taken from the scores, whose greatest is `peak`, before their exponential.
    pub(super) fn shift(&self, peak: Var) -> Var {
        choose(self.is_hidden(peak), peak.like(0.0), peak)
    }

    pub(super) fn odds(&self, score: Var, shift: Var) -> Var {
        unary(UnaryOp::Exp, binary(BinaryOp::Sub, score, shift, self.dtype), self.dtype)
    }

    /// The gradient by a query's product with a key, from `grad` by their weight.
    pub(super) fn product_grad(
        &self,
        score: Score,
        [probability, grad, delta]: [Var; 3],
        scaling: Scaling,
    ) -> Var {
        let grad = probability * (score.kept(grad) - delta) * scaling.scale;
        let grad = score.slope.map_or(grad, |slope| grad * slope);
        choose(self.is_hidden(score.value), grad.like(0.0), grad)
    }
}

/// [`Attention::draw`].
fn draw(seed: Var, key: Var) -> Var {
    let mix = |word: Var, (shift, factor): (u32, u32)| {
        (word ^ word >> u64::from(shift)) * u64::from(factor)
    };
    let start = seed + key.to(DType::U32) * u64::from(Attention::KEY_STEP);
    Attention::MIXING.into_iter().fold(start, mix)
}
