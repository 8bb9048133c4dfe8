//! Kernels from outside the core and the backends.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::Primitive;
use crate::{DType, Result, Typed, Types};

/// A kernel that runs on the CPU as one launch of a program, on the memory that the program plans.
pub trait ExternalKernel: Send + Sync {
    fn name(&self) -> String;

    /// The types of its results, or `None` for operands that it does not take.
    fn infer(&self, inputs: &[Typed]) -> Option<Types>;

    /// Fills the results, which have the types that it has inferred. Nothing is empty.
    fn run(&self, inputs: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()>;
}

/// Contiguous elements, which are aligned for their dtype.
pub struct HostArray<'a, Bytes> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub bytes: Bytes,
}

/// Nothing is known of what it computes, so it equals only itself.
#[derive(Clone)]
pub struct External(pub Arc<dyn ExternalKernel>);

impl Primitive for External {
    fn name(&self) -> String {
        self.0.name()
    }

    fn infer(&self, inputs: &[Typed], _: Option<Typed>) -> Option<Types> {
        self.0.infer(inputs)
    }

    fn has_several_results(&self) -> bool {
        true
    }

    /// Its cost is unknown, so other threads get to run beside all but the smallest.
    fn work_per_element(&self) -> usize {
        256
    }
}

impl PartialEq for External {
    fn eq(&self, other: &External) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for External {}

impl Hash for External {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).addr().hash(state);
    }
}

impl fmt::Debug for External {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.name())
    }
}
