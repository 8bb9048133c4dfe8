//! Reading and writing at positions that a tensor gives.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize};

use super::{agree_beside, ensure};
use crate::{DType, Error, Type, Typed, Types, error};

/// The texts that files bring are kept for good, up to this many of up to this length.
const MAX_TEXTS: usize = 1024;
const MAX_TEXT_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Scatter {
    pub axis: usize,
    pub rule: IndexRule,
    /// Whether values add up, which takes 32 or 64 bits. Otherwise the last along `axis` stays.
    pub adds: bool,
}

impl Scatter {
    pub(super) fn infer(self, inputs: &[Typed]) -> Option<Types> {
        let &[x, index, values] = inputs else { return None };
        ensure!(index.is(DType::I64, values.shape) && values.dtype == x.dtype);
        ensure!(agree_beside(self.axis, index.shape, x.shape));
        ensure!(!self.adds || x.dtype.size() >= 4);
        x.kept()
    }
}

pub(super) fn infer_gather(axis: usize, inputs: &[Typed]) -> Option<Types> {
    let &[x, index] = inputs else { return None };
    ensure!(index.dtype == DType::I64 && agree_beside(axis, x.shape, index.shape));
    // No index is in range on an empty axis.
    ensure!(x.shape[axis] > 0 || index.is_empty());
    Type::only(x.dtype, index.sizes)
}

/// How indices are checked. A compiled program fails far from the call, so it carries the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct IndexRule {
    pub op: &'static str,
    /// Whether a negative index counts from the end.
    pub wraps: bool,
    /// What a bad index means, if it stands for a failed check of other values.
    pub refusal: Option<&'static str>,
}

impl IndexRule {
    pub const fn new(op: &'static str, wraps: bool) -> IndexRule {
        IndexRule { op, wraps, refusal: None }
    }

    /// The position that `index` names on an axis of `size` elements.
    #[inline(always)]
    pub fn locate(self, index: i64, size: usize) -> Option<usize> {
        let position = if self.wraps && index < 0 { index + size as i64 } else { index };
        ((position as u64) < size as u64).then_some(position as usize)
    }

    pub fn out_of_range(self, index: i64, size: usize) -> Error {
        if let Some(reason) = self.refusal {
            return error!(Argument, "{reason}").in_op(self.op);
        }
        error!(
            Index,
            "index {index} is out of range for an axis of size {size}";
            index = index, size = size
        )
        .in_op(self.op)
    }
}

impl<'a> Deserialize<'a> for IndexRule {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<IndexRule, D::Error> {
        #[derive(Deserialize)]
        struct Stored {
            op: String,
            wraps: bool,
            refusal: Option<String>,
        }
        let Stored { op, wraps, refusal } = Stored::deserialize(from)?;
        let refusal = refusal.as_deref().and_then(kept);
        Ok(IndexRule { op: kept(&op).unwrap_or("program"), wraps, refusal })
    }
}

/// `text` for as long as the process lives, unless files have brought too much of it.
fn kept(text: &str) -> Option<&'static str> {
    static TEXTS: Mutex<BTreeSet<&'static str>> = Mutex::new(BTreeSet::new());
    let mut texts = TEXTS.lock();
    let is_plain = text.len() <= MAX_TEXT_BYTES && !text.contains(char::is_control);
    if is_plain && texts.len() < MAX_TEXTS && !texts.contains(text) {
        texts.insert(String::leak(text.into()));
    }
    texts.get(text).copied()
}
