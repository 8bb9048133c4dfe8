//! A program as its file states it, which `docs/program-format.md` describes.
//!
//! Every name here is part of that format. Nothing here has been checked.

use burnish_ir::{
    AttentionPart, BinaryOp, ConvKind, DType, Dims, Number, PoolKind, ReduceOp, Result, Scalar,
    Scheme, UnaryOp, bail, error,
};
use burnish_linalg::Kind;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::value::check_shape;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Description {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub returns: Returns,
    pub writes: Vec<String>,
    pub graph: Graph,
    pub single: Single,
}

impl Description {
    /// The names of the tensors that are convolutions' weights, and that no call writes.
    pub fn filters(&self) -> impl Iterator<Item = &str> {
        let (nodes, written) = (&self.graph.nodes, FxHashSet::from_iter(&self.writes));
        let is_conv = |node: &&Node| matches!(node.op, Op::Conv { kind: ConvKind::Forward, .. });
        nodes.iter().filter(is_conv).filter_map(move |conv| {
            match &nodes.get(*conv.inputs.get(1)?)?.op {
                Op::Tensor { name } if !written.contains(name) => Some(name.as_str()),
                _ => None,
            }
        })
    }
}

/// An input or an output.
#[derive(Clone, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    pub(super) shape: Vec<Size>,
}

/// How Python gives the outputs.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Returns {
    Tensor,
    Tuple,
    Dict,
}

/// What serves a batch of 1, for which tracing leaves out broadcasts and sums.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Single {
    Same,
    Refused,
    Graph(Graph),
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Graph {
    pub nodes: Vec<Node>,
    pub outputs: Vec<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Node {
    #[serde(flatten)]
    pub op: Op,
    pub inputs: Vec<usize>,
    #[serde(with = "dtype_name")]
    pub dtype: DType,
    pub shape: Vec<Size>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
#[rustfmt::skip]
pub(super) enum Op {
    Input { index: usize },
    Tensor { name: String },
    Fill { value: Fill },
    Iota,
    Unary { function: UnaryOp },
    Binary { function: BinaryOp },
    Select,
    Cast,
    Bitcast,
    Reduce { function: ReduceOp, axes: Vec<usize> },
    Cumulative { function: ReduceOp, axis: usize },
    Argsort,
    Reshape,
    Broadcast,
    Permute { axes: Vec<usize> },
    Slice { starts: Vec<Size>, steps: Vec<isize> },
    Update { starts: Vec<Size>, steps: Vec<isize> },
    Concat { axis: usize },
    Gather { axis: usize, check: Check },
    Scatter { axis: usize, check: Check, adds: bool },
    Matmul { tf32: bool },
    Dequantize { #[serde(with = "scheme_name")] scheme: Scheme },
    QuantizedMatmul { #[serde(with = "scheme_name")] scheme: Scheme },
    Conv { kind: ConvKind, window: Window, groups: Size, tf32: bool },
    Pool { kind: PoolKind, window: Window },
    Attention { part: AttentionPart, scale: f64, tf32: bool },

    Scan { body: Graph, carries: usize, sequences: usize, length: Size, reverse: bool },
    While { body: Graph },
    Cond { if_true: Graph, if_false: Graph },
    Call { body: Graph },
    Fourier { inverse: bool },
    Linalg { #[serde(with = "RoutineName")] routine: Kind, complex: bool },
    Result { index: usize },
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Check {
    pub wraps: bool,
    pub name: String,
    pub refusal: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Window {
    pub size: Vec<usize>,
    pub stride: Vec<usize>,
    pub dilation: Vec<usize>,
    pub padding: Vec<usize>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a size")]
pub(super) enum Size {
    Fixed(usize),
    /// The coefficients of a polynomial in the batch size, from the constant on.
    Free {
        batch: Vec<i64>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected the value of a fill")]
pub(super) enum Fill {
    Bool(bool),
    Number(serde_json::Number),
    /// A float that JSON lacks.
    Special(String),
    Free {
        batch: Vec<serde_json::Number>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        power: Option<f64>,
    },
}

/// `None` if it overflows.
pub(super) fn polynomial(coefficients: &[i128], at: usize) -> Option<i128> {
    coefficients.iter().try_rfold(0i128, |sum, &c| sum.checked_mul(at as i128)?.checked_add(c))
}

impl Size {
    pub fn at(&self, batch: usize) -> Result<usize> {
        match self {
            Size::Fixed(size) => Ok(*size),
            Size::Free { batch: terms } => {
                polynomial(&terms.iter().map(|&c| c.into()).collect::<Vec<_>>(), batch)
                    .and_then(|size| usize::try_from(size).ok())
                    .ok_or_else(|| error!(Shape, "a size is negative or too large"))
            }
        }
    }

    pub fn is_batch(&self) -> bool {
        matches!(self, Size::Free { batch } if batch[..] == [0, 1])
    }
}

pub(super) fn sizes(list: &[usize]) -> Vec<Size> {
    list.iter().copied().map(Size::Fixed).collect()
}

pub(super) fn shape_at(sizes: &[Size], batch: usize) -> Result<Dims> {
    let shape = sizes.iter().map(|size| size.at(batch)).collect::<Result<Dims>>()?;
    check_shape(&shape).map(|()| shape)
}

impl Port {
    /// Its sizes, with `None` for those that depend on the batch.
    pub fn shape(&self) -> Vec<Option<usize>> {
        let fixed = |size: &Size| if let Size::Fixed(size) = *size { Some(size) } else { None };
        self.shape.iter().map(fixed).collect()
    }
}

impl Fill {
    pub fn of(scalar: Scalar) -> Fill {
        let number = match scalar.number() {
            Number::Bool(x) => return Fill::Bool(x),
            Number::Int(x) => serde_json::Number::from_i128(x),
            float => serde_json::Number::from_f64(float.to_f64()),
        };
        let special = || Fill::Special(scalar.number().to_f64().to_string().to_lowercase());
        number.map_or_else(special, Fill::Number)
    }

    pub fn at(&self, batch: usize, dtype: DType) -> Result<Scalar> {
        let float = |number: &serde_json::Number| number.as_f64().unwrap_or(f64::NAN);
        let number = match self {
            Fill::Bool(x) if dtype == DType::Bool => Some(Number::Bool(*x)),
            _ if dtype == DType::Bool => None,
            Fill::Bool(_) => None,
            Fill::Number(x) if dtype.is_float() => Some(Number::Float(float(x))),
            Fill::Number(x) => x.as_i128().map(Number::Int),
            Fill::Special(text) => {
                text.parse().ok().filter(|_| dtype.is_float()).map(Number::Float)
            }
            Fill::Free { batch: terms, power } if dtype.is_float() => {
                let sum = terms.iter().rfold(0.0, |sum, c| sum * batch as f64 + float(c));
                Some(Number::Float(power.map_or(sum, |power| sum.powf(power))))
            }
            Fill::Free { batch: terms, power } => {
                let terms: Option<Vec<_>> = terms.iter().map(|c| c.as_i128()).collect();
                let terms = terms.filter(|_| power.is_none());
                terms.and_then(|terms| polynomial(&terms, batch)).map(Number::Int)
            }
        };
        match number.filter(|number| number.fits(dtype)) {
            Some(number) => Ok(Scalar::new(number, dtype)),
            None => bail!(DType, "its value is no {dtype}"),
        }
    }
}

/// A module for serde's `with`, for a type that has a `name` and a way back from it.
macro_rules! by_name {
    ($module:ident, $kind:ty, $parse:expr) => {
        mod $module {
            use serde::de::Error;
            use serde::{Deserialize, Deserializer, Serializer};

            pub fn serialize<S: Serializer>(it: &$kind, to: S) -> Result<S::Ok, S::Error> {
                to.serialize_str(it.name())
            }

            pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<$kind, D::Error> {
                let name = String::deserialize(from)?;
                $parse(&name).ok_or_else(|| D::Error::custom(format!("{name:?} is unknown")))
            }
        }
    };
}

by_name!(dtype_name, burnish_ir::DType, burnish_ir::DType::from_name);
by_name!(scheme_name, burnish_ir::Scheme, |name: &str| name.parse().ok());

#[derive(Serialize, Deserialize)]
#[serde(remote = "Kind", rename_all = "snake_case")]
enum RoutineName {
    Cholesky,
    Solve,
    SolveTriangular { upper: bool, unit: bool },
    Det,
    LogDet,
    Cofactors,
    CofactorSlope,
    Qr { complete: bool },
    Eigh { vectors: bool },
    Eig,
    SingularValues,
    Svd { full: bool },
}
