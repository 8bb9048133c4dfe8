//! Sorting.

use serde::{Deserialize, Serialize};

use super::{Primitive, ensure, only};
use crate::{DType, Type, Typed, Types};

/// The int64 positions that put the last axis of uint32 or uint64 in order. Ties keep theirs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ArgSort {
    /// The compiler sets this where only so many of the first are read. A kernel may skip the rest.
    #[serde(skip)]
    pub first: Option<usize>,
}

impl Primitive for ArgSort {
    fn name(&self) -> String {
        "argsort".into()
    }

    fn infer(&self, inputs: &[Typed], _: Option<Typed>) -> Option<Types> {
        let keys = only(inputs)?;
        ensure!(keys.rank() > 0 && matches!(keys.dtype, DType::U32 | DType::U64));
        Type::only(DType::I64, keys.sizes)
    }

    fn work_per_element(&self) -> usize {
        32
    }
}
