//! The primitives: the only operations that graphs, gradients and backends know.
//!
//! A primitive comes with its result's shape and dtype, which `core` has worked out and checked.
//! Operands are already promoted and broadcast. Program files hold the names of the variants that
//! are serialized, so those never change.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Axes, DType, Dims, Error, Number, Scalar, Scheme, Strides, error};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Prim {
    /// One value everywhere.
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
    View(View),
    /// `(x, index)`: `out[.., i, ..] = x[.., index[.., i, ..], ..]`, with an int64 index.
    Gather {
        axis: usize,
        rule: IndexRule,
    },
    /// `(x, index, values)`: `x` with each value written where `Gather` would have read it.
    Scatter(Scatter),
    /// The running sum or product along an axis, of float32, float64 or int64.
    Cumulative(ReduceOp, usize),
    /// The int64 positions that put the last axis of uint32 or uint64 in order. Ties keep theirs.
    ArgSort,
    /// `(x, values)`: `x` with a region replaced.
    Update(Arc<Region>),
    Concat {
        axis: usize,
    },
    /// `(batch.., m, k)` by `(batch.., k, n)`, on floats.
    Matmul(Precision),
    /// Float32 of `(m, k)` by the transpose of `n` rows of blocks, each of `k` values.
    QuantizedMatmul(Scheme),
    /// From bytes along the last axis to float32.
    Dequantize(Scheme),
    Conv(ConvKind, Arc<Conv>),
    Pool(PoolKind, Arc<Window>),
    /// One result of attention. Those with the same operands are made in one launch.
    Attention(AttentionPart, Attention),
    /// A copy on the result's device. It is the only primitive whose operand is on another.
    Transfer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scatter {
    pub axis: usize,
    pub rule: IndexRule,
    /// Whether values add up, which takes 32 or 64 bits. Otherwise the last along `axis` stays.
    pub adds: bool,
}

/// What a float32 product may do to its factors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    Highest,
    /// Round them to 11 significant bits, for NVIDIA's tensor cores. Sums stay float32.
    Tf32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnaryOp {
    Neg,
    Abs,
    Sign,
    /// Logical on bools, bitwise on integers.
    Not,
    Relu,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Tanh,
    Erf,
    Sigmoid,
    Floor,
    Ceil,
    Trunc,
    /// Halves go to the even neighbour.
    Round,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    Div,
    FloorDiv,
    /// Takes the sign of the divisor.
    Rem,
    Pow,
    /// `Max` and `Min` give NaN if either operand is NaN.
    Max,
    Min,
    And,
    Or,
    Xor,
    Shl,
    Shr,
    Eq,
    Ne,
    Lt,
    Le,
    /// `(key, counter)` as uint64: the first two words of Philox-4x32-10.
    Philox,
}

impl BinaryOp {
    pub fn result(self, operands: DType) -> DType {
        if matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le) {
            DType::Bool
        } else {
            operands
        }
    }

    /// Whether some values make it fail: an integer to a negative power.
    pub fn can_fail(self, operands: DType) -> bool {
        self == Self::Pow && operands.is_signed_int()
    }

    pub fn negative_power(exponent: i64) -> Error {
        error!(
            Argument,
            "an integer cannot be raised to the negative power {exponent}; convert the base to a \
             float first";
            exponent = exponent
        )
        .in_op("pow")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReduceOp {
    Sum,
    Prod,
    Max,
    Min,
}

impl ReduceOp {
    pub fn identity(self, dtype: DType) -> Scalar {
        match self {
            Self::Sum => Scalar::zero(dtype),
            Self::Prod => Scalar::new(Number::Int(1), dtype),
            Self::Max => Scalar::lowest(dtype),
            Self::Min => Scalar::highest(dtype),
        }
    }
}

/// Another arrangement of the same elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum View {
    Reshape,
    /// Stretches axes of size 1. The rank stays.
    Broadcast,
    Permute(Dims),
    Slice(Arc<Region>),
    /// The same bits as the result's dtype, which has the same size.
    Bitcast,
}

/// Where a slice starts on each axis and how it steps. Its sizes come from the other side's shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    pub starts: Dims,
    pub steps: Strides,
}

impl Region {
    /// Starts at `start` on `axis`, at 0 on the others, and skips nothing.
    pub fn along(rank: usize, axis: usize, start: usize) -> Region {
        let starts = (0..rank).map(|a| if a == axis { start } else { 0 }).collect();
        Region { starts, steps: Strides::from_elem(1, rank) }
    }

    /// The axis along which it takes a run of positions, if its sizes `shape` are those of `whole`
    /// on all the others, and it takes everything in order.
    pub fn only_cut(&self, shape: &[usize], whole: &[usize]) -> Option<usize> {
        let mut cut = (0..whole.len()).filter(|&axis| shape[axis] != whole[axis]);
        let in_order = self.steps.iter().zip(shape).all(|(&step, &size)| step == 1 || size == 1);
        cut.next().filter(|_| cut.next().is_none() && in_order)
    }
}

/// How indices are checked. A compiled program fails far from the call, so it carries the name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

/// A window that slides over the spatial axes of `(batch, channels, spatial..)`. Output `o` reads
/// input `o * stride + tap * dilation - padding`; how far it slides follows from the shapes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub size: Dims,
    pub stride: Dims,
    pub dilation: Dims,
    /// Before the first element.
    pub padding: Dims,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    pub window: Window,
    pub groups: usize,
    pub precision: Precision,
}

/// Convolution is linear in `x`, `w` and the cotangent `g`, so these three are closed under
/// differentiation. `w` is `(out channels, in channels / groups, window..)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConvKind {
    /// `(x, w)` to the output.
    Forward,
    /// `(g, w)` to the shape of `x`.
    InputGrad,
    /// `(x, g)` to the shape of `w`.
    WeightGrad,
}

/// `softmax(query @ key.T * scale + mask) @ value`, on float32 or float64.
///
/// The operands are a query of `(batch.., heads, L, E)`, a key of `(batch.., shared heads, S, E)`,
/// a value of `(batch.., shared heads, S, V)`, and int64 *limits* of `(batch.., heads, L, 1)`: how
/// many of the first keys each query sees. They lie from 0 to `S`, and never fall along `L`. A last
/// operand, if there is one, is a mask of `(batch.., heads, L, S)`: bools, or floats to add.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub scale_bits: u64,
    pub precision: Precision,
}

impl Attention {
    pub fn scale(self) -> f64 {
        f64::from_bits(self.scale_bits)
    }
}

/// After the limits, a gradient also takes the output's cotangent, the statistics, and each
/// query's *delta*: the dot product of its output and its cotangent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AttentionPart {
    Output,
    /// For each query, `(a, b)` such that a probability is `exp(score - a) * b`. One logarithm of
    /// the total would lose `b` beside the huge scores that masks make.
    Statistics,
    QueryGrad,
    KeyGrad,
    ValueGrad,
}

impl AttentionPart {
    pub fn is_gradient(self) -> bool {
        !matches!(self, Self::Output | Self::Statistics)
    }
}

/// Two pairs of transposes. Padding never wins a maximum and adds nothing to a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PoolKind {
    /// `(v, x)`: `v` where each window of `x` has its first maximum. Max-pooling is `(x, x)`.
    #[serde(rename = "pick")]
    Max,
    /// `(g, x)`: adds each `g` where its window of `x` has its first maximum.
    #[serde(rename = "unpick")]
    MaxGrad,
    /// `(x)`: the sum of each window.
    Sum,
    /// `(g)`: adds each `g` to its whole window.
    #[serde(rename = "unsum")]
    SumGrad,
}
