//! The primitives: the only operations that graphs, gradients and backends know.
//!
//! Each file is a family, with its primitives' attributes and the rule that infers their results'
//! types. Backends trust that rule with unchecked memory accesses, so it runs on every application,
//! whether that comes from an operation or from a file. Operands are already promoted and broadcast.
//!
//! Program files hold the names that are serialized, so those never change.

mod attention;
mod conv;
mod elementwise;
mod external;
mod gather;
mod matmul;
mod pool;
mod quantized;
mod reduce;
mod sort;
#[cfg(test)]
mod tests;
mod view;
mod window;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::attention::{Attention, AttentionGrad, AttentionResult, Limit, Pattern};
pub use self::conv::{Conv, ConvKind};
pub use self::elementwise::{BinaryOp, UnaryOp};
pub use self::external::{External, ExternalKernel, HostArray};
pub use self::gather::{IndexRule, Scatter};
pub use self::matmul::{Matmul, Precision};
pub use self::pool::{Pool, PoolKind};
pub use self::quantized::{Dequantize, QuantizedMatmul};
pub use self::reduce::{Cumulative, ReduceOp};
pub use self::sort::ArgSort;
pub use self::view::{Region, View};
pub use self::window::Window;
use crate::{Axes, DType, Layout, Result, Scalar, Size, Tuple, Type, Typed, Types, Use, error};

/// Returns `None` from a rule of inference unless the condition holds.
macro_rules! ensure {
    ($condition:expr) => {
        ($condition).then_some(())?
    };
}
use ensure;

/// `S` is the kind of its sizes: [`Size`] in a trace, `usize` once they have been put in, and a
/// formula in a file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[serde(bound(serialize = "S: Serialize", deserialize = "S: Deserialize<'de>"))]
pub enum Prim<S = usize> {
    /// One value everywhere. A file has a form of its own for this.
    #[serde(skip)]
    Fill(Scalar),
    /// `0, 1, 2, ..` as a vector of int64.
    Iota,
    Unary(UnaryOp),
    Binary(BinaryOp),
    /// `(condition, a, b)`.
    Select,
    /// To the result's dtype. To the same dtype, it is a copy.
    Cast,
    /// The reduced axes stay, with size 1.
    Reduce(ReduceOp, Axes),
    /// `(x, index)`: `out[.., i, ..] = x[.., index[.., i, ..], ..]`, with an int64 index.
    Gather {
        axis: usize,
        rule: IndexRule,
    },
    /// `(x, index, values)`: `x` with each value written where `Gather` would have read it.
    Scatter(Scatter),
    /// `(x, values)`: `x` with a region replaced.
    Update(#[serde(with = "crate::serial::shared")] Arc<Region<S>>),
    Concat {
        axis: usize,
    },
    /// A copy on the result's device. It is the only primitive whose operand is on another.
    #[serde(skip)]
    Transfer,
    #[serde(untagged)]
    View(View<S>),
    /// The compiler knows each of the others, and treats all of these alike.
    #[serde(untagged)]
    Kernel(KernelOp),
}

/// The primitives that have a kernel of their own. Each is a type that implements [`Primitive`],
/// and a trait in the core and in each backend.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KernelOp {
    Cumulative(Cumulative),
    Argsort(ArgSort),
    Matmul(Matmul),
    QuantizedMatmul(QuantizedMatmul),
    Dequantize(Dequantize),
    Conv(Conv),
    Pool(Pool),
    Attention(Attention),
    AttentionGrad(AttentionGrad),
    #[serde(skip)]
    External(External),
}

/// The primitive in a [`KernelOp`], as a trait that each of them implements.
#[macro_export]
macro_rules! kernel_as {
    ($op:expr, $trait:path) => {
        match $op {
            $crate::KernelOp::Cumulative(it) => it as &dyn $trait,
            $crate::KernelOp::Argsort(it) => it,
            $crate::KernelOp::Matmul(it) => it,
            $crate::KernelOp::QuantizedMatmul(it) => it,
            $crate::KernelOp::Dequantize(it) => it,
            $crate::KernelOp::Conv(it) => it,
            $crate::KernelOp::Pool(it) => it,
            $crate::KernelOp::Attention(it) => it,
            $crate::KernelOp::AttentionGrad(it) => it,
            $crate::KernelOp::External(it) => it,
        }
    };
}

pub trait Primitive {
    /// For plans and profiles.
    fn name(&self) -> String;

    /// As [`Prim::infer`], with `None` for operands that it does not take.
    fn infer(&self, inputs: &[Typed], asked: Option<Typed>) -> Option<Types>;

    /// Whether it has a list of results, each of which a graph reads through a node of its own.
    fn has_several_results(&self) -> bool {
        false
    }

    /// Whether its kernels can leave out the results that nothing reads.
    fn can_skip_results(&self) -> bool {
        false
    }

    /// Whether its kernels can write a result in any layout whose rows are contiguous.
    fn writes_any_rows(&self) -> bool {
        false
    }

    /// Whether it may have 16-bit operands and results, on a backend that
    /// [takes them](crate::Backend::takes_halves).
    fn takes_halves(&self) -> bool {
        false
    }

    /// Whether it has two factors and one result, which can go through an [`Epilogue`](crate::Epilogue).
    fn is_product(&self) -> bool {
        false
    }

    /// The axis along which a layer's bias lies, in a result of `rank`.
    fn bias_axis(&self, _rank: usize) -> Option<usize> {
        None
    }

    /// The multiply-adds that make these `results`, of which the first has `layout`.
    fn multiply_adds(&self, _inputs: &[Use], _results: &[usize], _layout: &Layout) -> usize {
        0
    }

    /// About how many elements' worth of time each element takes, besides those.
    fn work_per_element(&self) -> usize {
        1
    }
}

impl std::ops::Deref for KernelOp {
    type Target = dyn Primitive;

    fn deref(&self) -> &Self::Target {
        kernel_as!(self, Primitive)
    }
}

impl<S> From<KernelOp> for Prim<S> {
    fn from(op: KernelOp) -> Prim<S> {
        Prim::Kernel(op)
    }
}

impl<S> Prim<S> {
    pub fn kernel(&self) -> Option<&KernelOp> {
        if let Prim::Kernel(op) = self { Some(op) } else { None }
    }

    pub fn has_several_results(&self) -> bool {
        self.kernel().is_some_and(|op| op.has_several_results())
    }

    /// The same primitive, with `f` of each of its sizes.
    pub fn map<T, E>(
        &self,
        f: impl FnMut(&S) -> std::result::Result<T, E>,
    ) -> std::result::Result<Prim<T>, E> {
        Ok(match *self {
            Prim::Fill(scalar) => Prim::Fill(scalar),
            Prim::Iota => Prim::Iota,
            Prim::Unary(op) => Prim::Unary(op),
            Prim::Binary(op) => Prim::Binary(op),
            Prim::Select => Prim::Select,
            Prim::Cast => Prim::Cast,
            Prim::Reduce(op, axes) => Prim::Reduce(op, axes),
            Prim::Gather { axis, rule } => Prim::Gather { axis, rule },
            Prim::Scatter(how) => Prim::Scatter(how),
            Prim::Update(ref region) => Prim::Update(region.map(f)?.into()),
            Prim::Concat { axis } => Prim::Concat { axis },
            Prim::Transfer => Prim::Transfer,
            Prim::View(ref view) => Prim::View(view.map(f)?),
            Prim::Kernel(ref op) => Prim::Kernel(op.clone()),
        })
    }
}

impl Prim<Size> {
    /// With each of its sizes fixed.
    pub fn fixed(&self) -> Prim {
        let Ok(fixed) = self.map::<_, std::convert::Infallible>(|size| Ok(size.fixed()));
        fixed
    }

    /// The types of its results. Some do not follow from the operands, as a reshape's does not.
    /// Those have to be `asked` for, and are checked.
    #[inline]
    pub fn infer(&self, inputs: &[Typed], asked: Option<Typed>) -> Result<Types> {
        self.results(inputs, asked).ok_or_else(|| refusal(inputs, asked))
    }

    #[inline]
    fn results(&self, inputs: &[Typed], asked: Option<Typed>) -> Option<Types> {
        match self {
            Prim::Fill(scalar) => asked.filter(|it| it.dtype == scalar.dtype())?.kept(),
            Prim::Iota => {
                ensure!(inputs.is_empty());
                asked.filter(|it| (it.dtype, it.rank()) == (DType::I64, 1))?.kept()
            }
            Prim::Unary(op) => op.infer(inputs),
            Prim::Binary(op) => op.infer(inputs),
            Prim::Select => elementwise::infer_select(inputs),
            Prim::Cast => Type::only(asked?.dtype, only(inputs)?.sizes),
            Prim::Reduce(_, axes) => reduce::infer(*axes, only(inputs)?),
            Prim::Gather { axis, .. } => gather::infer_gather(*axis, inputs),
            Prim::Scatter(how) => how.infer(inputs),
            Prim::Update(region) => view::infer_update(region, inputs),
            Prim::Concat { axis } => view::infer_concat(*axis, inputs),
            Prim::Transfer => only(inputs)?.kept(),
            Prim::View(view) => view.infer(only(inputs)?, asked),
            Prim::Kernel(op) => op.infer(inputs, asked),
        }
    }
}

#[cold]
fn refusal(inputs: &[Typed], asked: Option<Typed>) -> crate::Error {
    let result = asked.map_or("anything".into(), |asked| asked.to_string());
    error!(Shape, "the operation cannot make {result} of {}", Tuple(&inputs[..inputs.len().min(8)]))
}

fn only<'a>(inputs: &[Typed<'a>]) -> Option<Typed<'a>> {
    if let [x] = inputs { Some(*x) } else { None }
}

/// Whether both have `axis`, and the same size on each other one.
fn agree_beside(axis: usize, a: &[usize], b: &[usize]) -> bool {
    a.len() == b.len() && axis < a.len() && (0..a.len()).all(|at| at == axis || a[at] == b[at])
}
