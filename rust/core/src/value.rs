//! The immutable values that tensors are handles on.

use std::fmt;
use std::sync::Arc;

use burnish_ir::{Buffer, DType, Device, Layout, Operand, Result, Scalar, Tuple, bail};

use crate::autodiff::Node;

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 32;

/// An array that never changes. Cloning it shares the memory.
#[derive(Clone)]
pub struct Value {
    pub(crate) dtype: DType,
    pub(crate) device: Device,
    pub(crate) layout: Layout,
    pub(crate) data: Data,
    /// How it was computed, if some gradient may need to know.
    pub(crate) history: Option<Arc<Node>>,
}

#[derive(Clone)]
pub(crate) enum Data {
    Buffer(Buffer),
    /// One element everywhere, with no memory. Every empty value is of this kind.
    Splat(Scalar),
    /// A node of the graph that a trace is building.
    Traced {
        trace: u64,
        node: usize,
    },
}

impl Value {
    pub(crate) fn new(data: Data, dtype: DType, layout: Layout, device: Device) -> Value {
        Value { dtype, device, layout, data, history: None }
    }

    pub(crate) fn splat(scalar: Scalar, shape: &[usize], device: Device) -> Value {
        Value::new(Data::Splat(scalar), scalar.dtype(), Layout::splat(shape), device)
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    pub fn rank(&self) -> usize {
        self.layout.shape.len()
    }

    pub fn numel(&self) -> usize {
        self.layout.numel()
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// Whether it stands for values that a compiled program will have, and so cannot be read.
    pub fn is_traced(&self) -> bool {
        matches!(self.data, Data::Traced { .. })
    }

    /// The same elements, through which no gradient flows.
    pub fn stop_gradient(&self) -> Value {
        Value::new(self.data.clone(), self.dtype, self.layout.clone(), self.device)
    }

    pub(crate) fn operand(&self) -> Operand {
        Operand { dtype: self.dtype, layout: self.layout.clone() }
    }

    pub(crate) fn same_type(&self, other: &Value) -> bool {
        (self.dtype, self.device, self.shape()) == (other.dtype, other.device, other.shape())
    }

    /// The buffer, if nothing else can see it change.
    pub(crate) fn sole_buffer(&self) -> Option<&Buffer> {
        match &self.data {
            Data::Buffer(buffer) if Arc::strong_count(buffer) == 1 && buffer.is_owned() => {
                // Pairs with the release of the last other reference, and so with its reads.
                std::sync::atomic::fence(std::sync::atomic::Ordering::Acquire);
                Some(buffer)
            }
            _ => None,
        }
    }
}

/// Shows the type, as in `float32(2, 3)`.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, Tuple(self.shape()))
    }
}

/// Refuses a shape whose offsets would overflow, so that no later arithmetic has to check.
pub(crate) fn check_shape(shape: &[usize]) -> Result<()> {
    if shape.len() > MAX_RANK {
        bail!(
            Shape,
            "a tensor has at most {MAX_RANK} axes, got {}",
            shape.len();
            rank = shape.len()
        );
    }
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size.max(1)));
    if count.is_none_or(|count| count > usize::MAX >> 6) {
        bail!(
            OutOfMemory,
            "shape {} has too many elements for any device",
            Tuple(shape);
            shape = shape
        );
    }
    Ok(())
}
