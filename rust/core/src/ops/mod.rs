//! The operations. Each file is a family: its primitives' checks and derivatives, and the
//! composites built from them.

mod binary;
mod conv;
mod creation;
mod gather;
mod indexing;
mod loss;
mod matmul;
mod pool;
mod promote;
pub mod random;
mod reduce;
mod shape;
mod unary;
mod window;

use burnish_ir::{Prim, Result};

pub use self::binary::*;
pub use self::conv::{ConvOptions, Padding, conv};
pub use self::creation::*;
pub use self::gather::{take, take_along_axis};
pub(crate) use self::indexing::placement;
pub use self::indexing::{Index, index};
pub use self::loss::*;
pub use self::matmul::{linear, matmul};
pub use self::pool::{PoolOptions, avg_pool, max_pool};
pub use self::promote::{Term, promote, storable};
pub use self::reduce::*;
pub use self::shape::*;
pub use self::unary::*;
use crate::Value;

/// What a derivative rule has to work with.
pub(crate) struct Derivative<'a> {
    pub inputs: &'a [Value],
    pub output: &'a Value,
    pub cotangent: &'a Value,
}

/// The cotangent of each wanted input of a primitive, or `None` where it is zero.
pub(crate) fn pull_back(
    prim: &Prim,
    d: &Derivative,
    wanted: &[bool],
) -> Result<Vec<Option<Value>>> {
    if let Prim::Concat { axis } = prim {
        return shape::concat_derivative(*axis, d, wanted);
    }
    let rule = |input: usize| match prim {
        _ if !wanted[input] => Ok(None),
        Prim::Unary(op) => unary::derivative(*op, d),
        Prim::Cast => d.cotangent.cast(d.inputs[0].dtype).map(Some),
        Prim::Binary(op) => binary::derivative(*op, d, input),
        Prim::Select => binary::select_derivative(d, input).map(Some),
        Prim::Reduce(op, axes) => reduce::derivative(*op, *axes, d).map(Some),
        Prim::View(view) => shape::view_derivative(view, d).map(Some),
        Prim::Update(region) => shape::update_derivative(region, d, input).map(Some),
        Prim::Gather { axis, rule } => gather::derivative(*axis, *rule, d).map(Some),
        Prim::ScatterAdd { axis, rule } => {
            gather::scatter_derivative(*axis, *rule, d, input).map(Some)
        }
        Prim::Matmul(precision) => matmul::derivative(*precision, d, input).map(Some),
        Prim::Transfer => d.cotangent.to_device(d.inputs[0].device).map(Some),
        Prim::Conv(kind, conv) => conv::derivative(*kind, conv, d, input).map(Some),
        Prim::Pool(kind, window) => pool::derivative(*kind, window, d, input),
        Prim::Fill(_) | Prim::Iota | Prim::Concat { .. } => {
            unreachable!("{prim:?} has no rule by input")
        }
    };
    (0..d.inputs.len()).map(rule).collect()
}
