//! Adding up the cotangents of one value.

use std::sync::Arc;

use burnish_ir::{Region, Result, Scatter};

use crate::{Value, in_place, ops};

/// Up to this many pieces are added to a sum one by one where that cannot be done at once in place.
/// For more, the compiler makes one concatenation.
const FEW_PIECES: usize = 4;

/// Sums of 16-bit floats are kept in float32, where small terms still count.
pub(super) struct Sum {
    /// Zeros of the value's type.
    like: Value,
    whole: Option<Value>,
    /// Terms that are zero outside a small region. A loop over rows would take quadratic time if
    /// each of them were made whole.
    pieces: Vec<(Arc<Region>, Value)>,
}

impl Sum {
    /// For cotangents of the type of `like`, on top of `start`.
    pub fn new(like: &Value, start: Option<Value>) -> Sum {
        Sum { like: ops::zeros_like(like), whole: start, pieces: Vec::new() }
    }

    fn wide_zeros(&self) -> Value {
        Value::zeros(self.like.shape(), self.like.dtype.widened(), self.like.device)
    }

    fn take_widened(&mut self) -> Result<Value> {
        self.whole.take().map_or_else(|| Ok(self.wide_zeros()), |whole| whole.widen())
    }

    pub fn add(&mut self, term: Value) -> Result<()> {
        self.whole = Some(match self.whole.take() {
            Some(whole) => whole.widen()?.add(&term.widen()?)?,
            None => term,
        });
        Ok(())
    }

    pub fn add_in(&mut self, region: Arc<Region>, term: Value) {
        self.pieces.push((region, term));
    }

    /// Adds `terms` where a gather has read them.
    pub fn add_at(&mut self, how: Scatter, indices: &Value, terms: &Value) -> Result<()> {
        let whole = self.take_widened()?;
        self.whole = Some(ops::scatter(how, &whole, indices, &terms.widen()?)?);
        Ok(())
    }

    /// The sum, which may be wider than the value.
    pub fn unrounded(mut self) -> Result<Value> {
        let pieces = std::mem::take(&mut self.pieces);
        let is_eager = pieces.iter().map(|(_, term)| term).chain(&self.whole).all(in_place::suits);
        let one_by_one = is_eager || (self.whole.is_some() && pieces.len() <= FEW_PIECES);
        for (region, term) in pieces {
            if one_by_one {
                let whole = self.take_widened()?;
                let new = whole.slice(region.clone(), term.shape())?.add(&term.widen()?)?;
                self.whole = Some(in_place::update(whole, &new, region)?);
            } else {
                self.add(ops::update(&self.wide_zeros(), &term.widen()?, region)?)?;
            }
        }
        Ok(self.whole.unwrap_or(self.like))
    }

    pub fn finish(self) -> Result<Value> {
        let dtype = self.like.dtype;
        self.unrounded()?.cast(dtype)
    }
}
