//! The immutable values that tensors are handles on.

use std::fmt;
use std::sync::Arc;

use burnish_ir::{
    Buffer, DType, Device, Layout, Operand, Scalar, Size, Sizes, Tuple, Typed, examples,
};

use crate::autodiff::Node;

/// An array that never changes. Cloning it shares the memory.
#[derive(Clone)]
pub struct Value {
    pub(crate) dtype: DType,
    pub(crate) device: Device,
    /// With the examples of any free sizes.
    pub(crate) layout: Layout,
    /// Its sizes, if any of them is free. Only a value with no memory has such.
    pub(crate) free: Option<Arc<Sizes>>,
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
        Value { dtype, device, layout, free: None, data, history: None }
    }

    /// A value whose layout means nothing, since its elements are elsewhere.
    pub(crate) fn stand_in(data: Data, dtype: DType, sizes: &[Size], device: Device) -> Value {
        let layout = match data {
            Data::Splat(_) => Layout::splat(&examples(sizes)),
            _ => Layout::contiguous(&examples(sizes)),
        };
        let free = sizes.iter().any(|size| size.is_free()).then(|| Arc::new(sizes.into()));
        Value { dtype, device, layout, free, data, history: None }
    }

    pub(crate) fn splat(scalar: Scalar, sizes: &[Size], device: Device) -> Value {
        Value::stand_in(Data::Splat(scalar), scalar.dtype(), sizes, device)
    }

    /// Its shape, in which a size may be free. Operations compute with these.
    #[inline]
    pub fn sizes(&self) -> &[Size] {
        self.free.as_deref().map_or(Size::constants(&self.layout.shape), |sizes| sizes)
    }

    /// How many elements it has.
    pub fn size(&self) -> Size {
        self.sizes().iter().product()
    }

    /// Its shape, on the condition that each free size stays as it is in this call.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.free.iter().flat_map(|sizes| sizes.iter()).for_each(|size| _ = size.fix());
        &self.layout.shape
    }

    /// [`Self::size`], on that condition.
    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    pub fn rank(&self) -> usize {
        self.layout.shape.len()
    }

    pub(crate) fn has_free_sizes(&self) -> bool {
        self.free.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.is_known_empty() || self.sizes().iter().any(|&size| size == 0)
    }

    /// As [`is_known_empty`].
    #[inline]
    pub(crate) fn is_known_empty(&self) -> bool {
        is_known_empty(self.sizes())
    }

    #[inline]
    pub(crate) fn typed(&self) -> Typed<'_> {
        Typed { dtype: self.dtype, shape: &self.layout.shape, sizes: self.sizes() }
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
        self.with_data(data)
    }

    /// Without its own history. Transforms further out still see through it.
    pub(crate) fn detached(&self) -> Value {
        self.with_data(self.data.clone())
    }

    fn with_data(&self, data: Data) -> Value {
        Value { layout: self.layout.clone(), free: self.free.clone(), data, history: None, ..*self }
    }

    /// Its type and its history, with zeros for any elements that it has in memory or in a trace.
    pub(crate) fn without_elements(&self) -> Value {
        match &self.data {
            Data::Buffer(_) | Data::Traced { .. } => Value {
                history: self.history.clone(),
                ..Value::zeros(self.sizes(), self.dtype, self.device)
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
        let sizes = Sizes::from_slice(&self.sizes()[..self.rank() - 1]);
        Value::stand_in(Data::Complex(Box::new(self)), dtype, &sizes, device)
    }

    pub(crate) fn map_real_form(self, f: impl FnOnce(Value) -> Value) -> Value {
        if let Data::Complex(pair) = self.data { f(*pair).complex_if(true) } else { f(self) }
    }

    /// Zeros of any dtype, with no memory. They also serve to describe a type.
    pub fn zeros(sizes: &[Size], dtype: DType, device: Device) -> Value {
        let zero = Scalar::zero(dtype.real());
        match dtype.is_complex() {
            true => Value::splat(zero, &[sizes, &[2.into()]].concat(), device).complex_if(true),
            false => Value::splat(zero, sizes, device),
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

    /// Free sizes that are equal in this call are so on condition. Unequal ones record nothing.
    pub(crate) fn same_type(&self, other: &Value) -> bool {
        let pairs = || self.sizes().iter().zip(other.sizes());
        (self.dtype, self.device, &self.layout.shape)
            == (other.dtype, other.device, &other.layout.shape)
            && (self.free.is_none() && other.free.is_none() || pairs().all(|(a, &b)| a.matches(b)))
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
        write!(f, "{}{}", self.dtype, Tuple(&self.layout.shape))
    }
}

/// Whether there are no elements. Only a yes becomes a condition, so the code for a no has to be
/// right for empty tensors too.
#[inline]
pub(crate) fn is_known_empty(sizes: &[Size]) -> bool {
    sizes.iter().any(|size| size.vanishes())
}
