//! Composites: named functions that are defined in other operations.
//!
//! Eager code runs one as a single compiled program, and its gradient as another. In the body of a
//! loop and in an exported program it is one node, which an exporter may know by its name. Anywhere
//! else in a trace, it is its definition.

use std::cell::RefCell;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use burnish_ir::{Axes, DType, Device, Dims, FloatBits, Result, Size, Sizes, Window};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::calls::Subgraph;
use crate::dispatch::common_device;
use crate::precision::{self, Precisions};
use crate::{Value, autodiff, batch, eager, scope};

/// Each thread keeps the definitions of composites up to this size, and then starts afresh.
const MAX_BYTES: usize = 64 << 20;

/// A composite's name and attributes. With its inputs' types and the precision in force, they must
/// decide everything that its definition does.
#[derive(Clone, PartialEq, Eq)]
pub struct Label {
    pub name: &'static str,
    pub attributes: SmallVec<[(&'static str, Attribute); 3]>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Attribute {
    None,
    Bool(bool),
    Int(i64),
    Float(FloatBits),
    Text(&'static str),
    DType(DType),
    Axes(Axes),
    Size(Size),
    Sizes(Sizes),
    Window(Arc<Window>),
    /// A key that only the caller can read.
    Words(Vec<u64>),
}

/// A [`Label`], as in `label!("softmax", axes)` or `label!("take", axis = 0)`.
macro_rules! label {
    ($name:expr $(, $key:ident $(= $value:expr)?)*) => {
        $crate::composite::Label {
            name: $name,
            attributes: smallvec::smallvec![$((stringify!($key), label!(@ $key $($value)?).into())),*],
        }
    };
    (@ $key:ident) => { $key };
    (@ $key:ident $value:expr) => { $value };
}
pub(crate) use label;

macro_rules! attributes {
    ($($source:ty => |$x:ident| $attribute:expr,)+) => {$(
        impl From<$source> for Attribute {
            fn from($x: $source) -> Attribute {
                $attribute
            }
        }
    )+};
}

attributes! {
    bool => |x| Attribute::Bool(x),
    i64 => |x| Attribute::Int(x),
    usize => |x| Attribute::Size(x.into()),
    f64 => |x| Attribute::Float(FloatBits::new(x)),
    &'static str => |x| Attribute::Text(x),
    DType => |x| Attribute::DType(x),
    Axes => |x| Attribute::Axes(x),
    Size => |x| Attribute::Size(x),
    &[Size] => |x| Attribute::Sizes(x.into()),
    &Arc<Window> => |x| Attribute::Window(x.clone()),
}

impl Hash for Label {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
        self.attributes.iter().for_each(|(_, value)| value.hash(state));
    }
}

impl Label {
    fn has_free_sizes(&self) -> bool {
        self.attributes.iter().any(|(_, value)| match value {
            Attribute::Size(size) => size.is_free(),
            Attribute::Sizes(sizes) => sizes.iter().any(|size| size.is_free()),
            _ => false,
        })
    }
}

/// Applies the composite that `define` makes of its inputs. That must use no other value.
pub(crate) fn composite(
    label: Label,
    inputs: &[&Value],
    define: impl FnOnce(&[Value]) -> Result<Value>,
) -> Result<Value> {
    Ok(composite_of_several(label, inputs, |inputs| Ok(vec![define(inputs)?]))?.swap_remove(0))
}

/// As [`composite`], for several results.
pub fn composite_of_several(
    label: Label,
    inputs: &[&Value],
    define: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Vec<Value>> {
    let owned = || inputs.iter().map(|&input| input.clone()).collect::<Vec<_>>();
    let is_transformed = |x: &&Value| autodiff::is_tracked(x) || batch::level_of(x).is_some();
    let keeps_names = scope::with(|context| context.trace.as_ref().map(|it| it.keeps_names));
    match (keeps_names, inputs.iter().any(is_transformed)) {
        (None, false) => eager::run_composite(label, inputs, common_device(inputs)?, define),
        // A trace gets its derivative and its batching from its parts, and fuses those itself.
        (Some(_), true) | (Some(false), _) => define(&owned()),
        // A trace ends at an empty tensor, and a tape goes on.
        (None, true) if inputs.iter().any(|x| x.is_empty()) => define(&owned()),
        (Some(true), false) | (None, true) => definition(label, &owned(), define)?.call(&owned()),
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    label: Label,
    precision: Precisions,
    inputs: SmallVec<[(DType, Device, Dims); 3]>,
}

thread_local! {
    static DEFINITIONS: RefCell<(FxHashMap<Key, Arc<Subgraph>>, usize)> = RefCell::default();
}

pub(crate) fn forget_definitions() {
    DEFINITIONS.take();
}

fn definition(
    label: Label,
    inputs: &[Value],
    define: impl FnOnce(&[Value]) -> Result<Vec<Value>>,
) -> Result<Arc<Subgraph>> {
    // Each trace has symbols of its own, and has to record the definition's conditions on them.
    if label.has_free_sizes() || inputs.iter().any(Value::has_free_sizes) {
        return Subgraph::trace(Some(label), inputs, define);
    }
    let types = inputs.iter().map(|x| (x.dtype, x.device, x.layout.shape.clone())).collect();
    let key = Key { label, precision: precision::current(), inputs: types };
    if let Some(known) = DEFINITIONS.with_borrow(|(known, _)| known.get(&key).cloned()) {
        return Ok(known);
    }
    let subgraph = Subgraph::trace(Some(key.label.clone()), inputs, define)?;
    if DEFINITIONS.with_borrow(|(_, bytes)| *bytes > MAX_BYTES) {
        forget_definitions();
    }
    DEFINITIONS.with_borrow_mut(|(known, bytes)| {
        *bytes += subgraph.expected_bytes();
        known.insert(key, subgraph.clone());
    });
    Ok(subgraph)
}
