//! Adding up the cotangents of one value.
//!
//! A loop over rows gives terms that are zero outside a small region, and its writes hide such
//! regions from earlier values. It would take quadratic time if each of those were made whole.

use std::collections::BTreeMap;
use std::sync::Arc;

use burnish_ir::{Region, Result, Scatter, Size, Sizes, examples, same_sizes};

use crate::{Value, in_place, ops};

/// Up to this many small terms go into a whole one singly, which a compiled loop does in place.
const FEW: usize = 4;

/// Sums of 16-bit floats are kept in float32, where small terms still count.
pub(super) struct Sum {
    /// Zeros of the value's type.
    like: Value,
    whole: Option<Value>,
    /// Runs of positions on `axis` that do not overlap, by their starts.
    bands: BTreeMap<usize, Band>,
    axis: usize,
    /// The small terms that are no such bands.
    pieces: Vec<(Arc<Region<Size>>, Value)>,
    /// How many small gathers have read the value.
    gathers: usize,
}

struct Band {
    len: usize,
    term: Option<Value>,
    /// Whether `whole` counts as zero here.
    hides_whole: bool,
}

fn plus(sum: Option<Value>, term: Value) -> Result<Value> {
    sum.map_or(Ok(term.clone()), |sum| sum.widen()?.add(&term.widen()?))
}

impl Sum {
    /// For cotangents of the type of `like`, on top of `start`.
    pub fn new(like: &Value, start: Option<Value>) -> Sum {
        let (bands, axis, pieces, gathers) = Default::default();
        Sum { like: ops::zeros_like(like), whole: start, bands, axis, pieces, gathers }
    }

    pub fn is_empty(&self) -> bool {
        self.whole.is_none() && self.bands.is_empty() && self.pieces.is_empty()
    }

    fn wide_zeros(&self) -> Value {
        Value::zeros(self.like.sizes(), self.like.dtype.widened(), self.like.device)
    }

    fn take_widened(&mut self) -> Result<Value> {
        self.whole.take().map_or_else(|| Ok(self.wide_zeros()), |whole| whole.widen())
    }

    pub fn add(&mut self, term: Value) -> Result<()> {
        self.uncover()?;
        self.whole = Some(plus(self.whole.take(), term)?);
        Ok(())
    }

    /// Counts a small gather, and tells whether it seems to be a loop's. The derivative of a lone one
    /// is better made whole, since that fuses.
    pub fn note_gather(&mut self) -> bool {
        self.gathers += 1;
        self.gathers > FEW
    }

    /// Takes out the terms that a put of one index for each line has hidden, and leaves zeros there.
    pub fn take_out_at(&mut self, how: Scatter, indices: &Value) -> Result<Value> {
        let rest = Sum { gathers: FEW, ..Sum::new(&self.like, None) };
        let whole = std::mem::replace(self, rest).unrounded()?.widen()?;
        let part = ops::gather(&whole, indices, how.axis, how.rule)?;
        self.whole = Some(in_place::scatter(how, whole, indices, &ops::zeros_like(&part))?);
        part.cast(self.like.dtype)
    }

    /// Adds `other`, which is a later version's.
    pub fn merge(&mut self, other: Sum) -> Result<()> {
        if !self.is_empty() {
            return self.add(other.unrounded()?);
        }
        *self = other;
        Ok(())
    }

    /// Adds `terms` where a gather has read them.
    pub fn add_at(&mut self, how: Scatter, indices: &Value, terms: &Value) -> Result<()> {
        self.uncover()?;
        self.whole = Some(in_place::scatter(how, self.take_widened()?, indices, &terms.widen()?)?);
        Ok(())
    }

    /// The band that is `region` with the sizes `shape`, unless that is none or overlaps another.
    fn band(&mut self, region: &Region<Size>, sizes: &[Size]) -> Option<&mut Band> {
        // A band has a fixed place, and is whole on the other axes whatever their sizes are.
        let starts = region.starts.iter().map(|start| Some(start.known()? as usize));
        let known = Region { starts: starts.collect::<Option<_>>()?, steps: region.steps.clone() };
        let axis = known.only_cut(&examples(sizes), &self.like.layout.shape)?;
        let mut whole = Sizes::from_slice(self.like.sizes());
        whole[axis] = sizes[axis];
        let steps_over = |(size, &step): (&Size, &isize)| step != 1 && !size.is(1);
        if !same_sizes(sizes, &whole) || sizes.iter().zip(&region.steps).any(steps_over) {
            return None;
        }
        let (start, len) = (known.starts[axis], sizes[axis].known()? as usize);
        let fits = |(&other, band): (&usize, &Band)| {
            other + band.len <= start || (other, band.len) == (start, len)
        };
        let last_before_its_end = self.bands.range(..start + len).next_back();
        if !(self.bands.is_empty() || axis == self.axis && last_before_its_end.is_none_or(fits)) {
            return None;
        }
        self.axis = axis;
        Some(self.bands.entry(start).or_insert(Band { len, term: None, hides_whole: false }))
    }

    pub fn add_in(&mut self, region: Arc<Region<Size>>, term: Value) -> Result<()> {
        match self.band(&region, term.sizes()) {
            Some(band) => band.term = Some(plus(band.term.take(), term)?),
            None => self.pieces.push((region, term)),
        }
        Ok(())
    }

    /// Takes out the part in `region`, of the type of `like`, and leaves zeros there. It gives
    /// `None`, and does nothing, if that would cost as much as the whole.
    pub fn take_out(&mut self, region: &Arc<Region<Size>>, like: &Value) -> Result<Option<Value>> {
        let whole = self.whole.clone();
        let is_banded = self.pieces.is_empty();
        let Some(band) = is_banded.then(|| self.band(region, like.sizes())).flatten() else {
            return Ok(None);
        };
        let part = match whole.filter(|_| !std::mem::replace(&mut band.hides_whole, true)) {
            Some(whole) => plus(band.term.take(), whole.slice(region.clone(), like.sizes())?)?,
            None => band.term.take().unwrap_or_else(|| ops::zeros_like(like)),
        };
        part.cast(like.dtype).map(Some)
    }

    /// Makes `whole` count everywhere again.
    fn uncover(&mut self) -> Result<()> {
        if self.bands.values().any(|band| band.hides_whole) { self.join_bands() } else { Ok(()) }
    }

    fn join_bands(&mut self) -> Result<()> {
        let (bands, axis, rank) = (std::mem::take(&mut self.bands), self.axis, self.like.rank());
        let (is_few, zeros) = (self.whole.is_some() && bands.len() <= FEW, self.wide_zeros());
        let is_zero = self.whole.is_none();
        let (mut whole, mut parts, mut end) = (self.take_widened()?, Vec::new(), 0);
        for (start, Band { len, term, hides_whole }) in bands {
            let shown = (!hides_whole && !is_zero).then(|| whole.narrow(axis, start, len));
            let part = match (shown.transpose()?, term) {
                (shown, Some(term)) => plus(shown, term)?.widen()?,
                (Some(_), None) => continue,
                (None, None) => zeros.narrow(axis, start, len)?,
            };
            if is_few {
                whole =
                    in_place::update(whole, &part, Region::along(rank, axis, start.into()).into())?;
            } else {
                parts.extend([whole.narrow(axis, end, start - end)?, part]);
                end = start + len;
            }
        }
        if !parts.is_empty() {
            parts.push(whole.narrow(axis, end, whole.sizes()[axis] - end)?);
            parts.retain(|part| !part.is_known_empty());
            whole = ops::concat(&parts, Some(axis as i64))?;
        }
        self.whole = Some(whole);
        Ok(())
    }

    /// The sum, which may be wider than the value.
    pub fn unrounded(mut self) -> Result<Value> {
        if !self.bands.is_empty() {
            self.join_bands()?;
        }
        for (region, term) in std::mem::take(&mut self.pieces) {
            let whole = self.take_widened()?;
            let new = whole.slice(region.clone(), term.sizes())?.add(&term.widen()?)?;
            self.whole = Some(in_place::update(whole, &new, region)?);
        }
        Ok(self.whole.unwrap_or(self.like))
    }

    pub fn finish(self) -> Result<Value> {
        let dtype = self.like.dtype;
        self.unrounded()?.cast(dtype)
    }
}
