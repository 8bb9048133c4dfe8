//! A program as its file states it, which `docs/program-format.md` describes.
//!
//! Every name here is part of that format. Nothing here has been checked.

use std::fmt;

use burnish_ir::{DType, Formula, Formulas, Number, Prim, Quantity, Result, Scalar, Values, bail};
use burnish_linalg::Kind;
use rustc_hash::FxHashSet;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeSeed, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::ops::Term;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Description {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub returns: Returns,
    pub writes: Vec<String>,
    /// A call takes the first whose conditions hold.
    pub cases: Vec<Case>,
}

impl Description {
    /// The names of the tensors that are convolutions' weights, and that no call writes.
    pub fn filters(&self) -> impl Iterator<Item = &str> {
        let nodes = self.cases.first().map_or(&[][..], |case| &case.graph.nodes);
        let written = FxHashSet::from_iter(&self.writes);
        let is_conv = |node: &&Node| match &node.op {
            Op::Composite { name, .. } => name == "conv",
            Op::Prim(prim) => prim.kernel().is_some_and(|op| op.name() == "conv"),
            _ => false,
        };
        nodes.iter().filter(is_conv).filter_map(move |conv| {
            match &nodes.get(*conv.inputs.get(1)?)?.op {
                Op::Tensor(name) if !written.contains(name) => Some(name.as_str()),
                _ => None,
            }
        })
    }
}

/// One trace of the function.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Case {
    pub sizes: Formulas,
    /// A value for each symbol, for which the reader checks the graph.
    pub example: Vec<usize>,
    pub graph: Graph,
}

/// An input or an output.
#[derive(Clone, Serialize, Deserialize)]
pub struct Port {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<PortSize>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a size or the name of one")]
pub enum PortSize {
    Fixed(usize),
    /// For an input, a symbol. For an output, a formula as text, which only people read.
    Free(String),
}

impl PortSize {
    pub fn fixed(&self) -> Option<usize> {
        if let PortSize::Fixed(size) = *self { Some(size) } else { None }
    }
}

impl fmt::Display for PortSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            PortSize::Fixed(size) => size.fmt(f),
            PortSize::Free(name) => name.fmt(f),
        }
    }
}

/// How Python gives the outputs.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Returns {
    Tensor,
    Tuple,
    Dict,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Graph {
    pub nodes: Vec<Node>,
    pub outputs: Vec<usize>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Node {
    pub op: Op,
    pub inputs: Vec<usize>,
    pub dtype: DType,
    pub shape: Vec<Formula>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(remote = "Self", rename_all = "snake_case")]
#[rustfmt::skip]
pub(super) enum Op {
    Input(usize),
    Tensor(String),
    Fill(Fill),
    Result(usize),
    /// The reader needs only its body.
    Composite { name: String, attributes: serde_json::Map<String, serde_json::Value>, body: Graph },
    Scan { body: Graph, carries: usize, sequences: usize, length: Formula, reverse: bool },
    While { body: Graph },
    Cond { if_true: Graph, if_false: Graph },
    Call { body: Graph },
    Fourier { inverse: bool, real: Option<usize> },
    Linalg { #[serde(with = "RoutineName")] routine: Kind, complex: bool },
    /// It has no tag of its own.
    #[serde(skip)]
    Prim(Prim<Formula>),
}

const TAGS: [&str; 11] = [
    "input",
    "tensor",
    "fill",
    "result",
    "composite",
    "scan",
    "while",
    "cond",
    "call",
    "fourier",
    "linalg",
];

impl Serialize for Op {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        if let Op::Prim(prim) = self {
            prim.serialize(serializer)
        } else {
            Op::serialize(self, serializer)
        }
    }
}

/// For an untagged variant, serde would copy each body once for each body around it.
impl<'de> Deserialize<'de> for Op {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Op, D::Error> {
        deserializer.deserialize_any(OpVisitor)
    }
}

struct OpVisitor;

impl<'de> Visitor<'de> for OpVisitor {
    type Value = Op;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an operation")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> std::result::Result<Op, E> {
        Prim::deserialize(name.into_deserializer()).map(Op::Prim).map_err(|_: E| unknown(name))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<Op, A::Error> {
        let tag: String = map.next_key()?.unwrap_or_default();
        let whole = MapAccessDeserializer::new(Tagged(Some(&tag), map));
        match TAGS.contains(&&*tag) {
            true => Op::deserialize(whole),
            false => Prim::deserialize(whole).map(Op::Prim).map_err(|_| unknown(&tag)),
        }
    }
}

fn unknown<E: de::Error>(name: &str) -> E {
    E::custom(format_args!("the operation {name:.60?} is unknown, or its attributes are wrong"))
}

/// A map, with its first key put back.
struct Tagged<'a, A>(Option<&'a str>, A);

impl<'de, A: MapAccess<'de>> MapAccess<'de> for Tagged<'_, A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(
        &mut self,
        seed: K,
    ) -> std::result::Result<Option<K::Value>, A::Error> {
        match self.0.take() {
            Some(tag) => seed.deserialize(tag.into_deserializer()).map(Some),
            None => self.1.next_key_seed(seed),
        }
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(
        &mut self,
        seed: V,
    ) -> std::result::Result<V::Value, A::Error> {
        self.1.next_value_seed(seed)
    }
}

impl Op {
    pub fn bodies(&mut self) -> Vec<&mut Graph> {
        match self {
            Op::Composite { body, .. }
            | Op::Scan { body, .. }
            | Op::While { body }
            | Op::Call { body } => vec![body],
            Op::Cond { if_true, if_false } => vec![if_true, if_false],
            Op::Input(_)
            | Op::Tensor(_)
            | Op::Fill(_)
            | Op::Result(_)
            | Op::Fourier { .. }
            | Op::Linalg { .. }
            | Op::Prim(_) => Vec::new(),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Fill {
    Bool(bool),
    Number(serde_json::Number),
    /// A float that JSON lacks.
    Special(String),
    Free(Formula),
}

impl Fill {
    pub fn of(number: Number) -> Fill {
        let plain = match number {
            Number::Bool(x) => return Fill::Bool(x),
            Number::Int(x) => serde_json::Number::from_i128(x),
            float => serde_json::Number::from_f64(float.to_f64()),
        };
        plain
            .map_or_else(|| Fill::Special(number.to_f64().to_string().to_lowercase()), Fill::Number)
    }

    /// The number, if it suits `dtype`. Whether it fits is left to its reader.
    pub fn at(&self, values: &Values, dtype: DType) -> Result<Term<'static>> {
        let number = match self {
            Fill::Free(formula) => return values.quantity(*formula).map(Quantity::into),
            Fill::Bool(x) => (dtype == DType::Bool).then_some(Number::Bool(*x)),
            _ if dtype == DType::Bool => None,
            Fill::Number(x) if dtype.is_float() => x.as_f64().map(Number::Float),
            Fill::Number(x) => x.as_i128().map(Number::Int),
            Fill::Special(text) => {
                text.parse().ok().filter(|_| dtype.is_float()).map(Number::Float)
            }
        };
        match number {
            Some(number) => Ok(Term::Number(number)),
            None => bail!(DType, "its value is no {dtype}"),
        }
    }
}

impl From<Scalar> for Fill {
    fn from(scalar: Scalar) -> Fill {
        Fill::of(scalar.number())
    }
}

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
