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
        /// Whether `stop_gradient` has been applied, which a body has to remember.
        stopped: bool,
    },
    /// One example of `all`, whose first axis runs over the examples of the `vmap` called `level`.
    /// The history of `all` is for tapes outside that call, and the value's own for those inside.
    Batched {
        level: u64,
        all: Box<Value>,
    },
    /// A real value with a last axis of 2. It is the outermost wrapper, and has no history itself.
    Complex(Box<Value>),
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

    /// Whether it stands for the values of a compiled program or of a batch, and so cannot be read.
    pub fn is_traced(&self) -> bool {
        matches!(self.real_form().data, Data::Traced { .. } | Data::Batched { .. })
    }

    /// Whether it has no history and no wrapper.
    pub(crate) fn is_plain(&self) -> bool {
        self.history.is_none() && !matches!(self.data, Data::Batched { .. } | Data::Complex(_))
    }

    /// The same elements, through which no gradient flows.
    pub fn stop_gradient(&self) -> Value {
        let data = match &self.data {
            &Data::Traced { trace, node, .. } => Data::Traced { trace, node, stopped: true },
            Data::Batched { level, all } => {
                Data::Batched { level: *level, all: Box::new(all.stop_gradient()) }
            }
            Data::Complex(pair) => Data::Complex(Box::new(pair.stop_gradient())),
            data => data.clone(),
        };
        Value::new(data, self.dtype, self.layout.clone(), self.device)
    }

    /// Without its own history. Transforms further out still see through it.
    pub(crate) fn detached(&self) -> Value {
        Value::new(self.data.clone(), self.dtype, self.layout.clone(), self.device)
    }

    /// Its type and its history, with zeros for any elements that it has in memory or in a trace.
    pub(crate) fn without_elements(&self) -> Value {
        match &self.data {
            Data::Buffer(_) | Data::Traced { .. } => Value {
                history: self.history.clone(),
                ..Value::zeros(self.shape(), self.dtype, self.device)
            },
            Data::Complex(pair) => pair.without_elements().complex_if(true),
            Data::Splat(_) | Data::Batched { .. } => self.clone(),
        }
    }

    pub(crate) fn real_form_mut(&mut self) -> &mut Value {
        match self {
            Value { data: Data::Complex(pair), .. } => pair,
            _ => self,
        }
    }

    /// Itself or, if it is complex, the real value that holds its parts on a last axis of 2.
    pub(crate) fn real_form(&self) -> &Value {
        if let Data::Complex(pair) = &self.data { pair } else { self }
    }

    /// The value whose [`Self::real_form`] this is.
    pub(crate) fn complex_if(self, complex: bool) -> Value {
        if !complex {
            return self;
        }
        let (dtype, device) = (self.dtype.complex(), self.device);
        let layout = Layout::contiguous(&self.shape()[..self.rank() - 1]);
        Value::new(Data::Complex(Box::new(self)), dtype, layout, device)
    }

    pub(crate) fn map_real_form(self, f: impl FnOnce(Value) -> Value) -> Value {
        if let Data::Complex(pair) = self.data { f(*pair).complex_if(true) } else { f(self) }
    }

    /// Zeros of any dtype, with no memory. They also serve to describe a type.
    pub(crate) fn zeros(shape: &[usize], dtype: DType, device: Device) -> Value {
        let zero = Scalar::zero(dtype.real());
        match dtype.is_complex() {
            true => Value::splat(zero, &[shape, &[2]].concat(), device).complex_if(true),
            false => Value::splat(zero, shape, device),
        }
    }

    pub(crate) fn operand(&self) -> Operand {
        Operand { dtype: self.dtype, layout: self.layout.clone() }
    }

    /// Whether it is `other`, apart from their histories.
    pub fn is(&self, other: &Value) -> bool {
        (self.dtype, self.device, &self.layout) == (other.dtype, other.device, &other.layout)
            && match (&self.data, &other.data) {
                (Data::Buffer(a), Data::Buffer(b)) => Arc::ptr_eq(a, b),
                (Data::Splat(a), Data::Splat(b)) => a == b,
                (Data::Traced { trace, node, .. }, Data::Traced { trace: t, node: n, .. }) => {
                    (trace, node) == (t, n)
                }
                (Data::Batched { level, all }, Data::Batched { level: l, all: other }) => {
                    level == l && all.is(other)
                }
                (Data::Complex(a), Data::Complex(b)) => a.is(b),
                _ => false,
            }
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
