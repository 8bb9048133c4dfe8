//! The operations. Each file is a family: its primitives' checks, derivatives and batching
//! rules, and the composites built from them.

mod activation;
mod assignment;
mod attention;
mod binary;
mod bits;
pub(crate) mod complex;
mod conv;
mod creation;
mod cumulative;
mod elementary;
mod expr;
mod formula;
mod gather;
mod indexing;
mod loss;
mod matmul;
mod norm;
mod pool;
mod promote;
mod quantized;
pub mod random;
mod reduce;
mod shape;
mod sort;
mod special;
mod unary;
mod window;

use burnish_ir::{Prim, Result};

pub use self::activation::*;
pub use self::assignment::assign_at;
pub(crate) use self::assignment::{Destination, Write};
pub(crate) use self::attention::parts::part as attention_part;
pub use self::attention::{Attention, attention};
pub use self::binary::*;
pub use self::bits::*;
pub use self::complex::{complex, conj, imag, real};
pub(crate) use self::conv::check_phases;
pub use self::conv::{ConvOptions, Padding, conv, conv_transpose};
pub use self::creation::*;
pub use self::cumulative::{cumulative_prod, cumulative_sum};
pub use self::elementary::*;
pub(crate) use self::expr::Expr;
pub(crate) use self::gather::{gather, scatter, take_axis};
pub use self::gather::{lookup, require, take, take_along_axis};
pub use self::indexing::{Index, index, nonzero};
pub use self::loss::*;
pub use self::matmul::{linear, matmul};
pub use self::norm::normalize;
pub(crate) use self::pool::MAX_TAPS;
pub use self::pool::{PoolOptions, avg_pool, max_pool};
pub(crate) use self::promote::common_shape;
pub use self::promote::{Term, promote, storable};
pub use self::quantized::{dequantize, quantized_linear};
pub use self::reduce::*;
pub use self::shape::*;
pub use self::sort::{argsort, searchsorted, sort};
pub use self::special::*;
pub use self::unary::*;
pub(crate) use self::window::{MAX_SETTING, output_sizes};
use crate::Value;
use crate::batch::Operands;
use crate::dispatch::apply_on;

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
    match *prim {
        Prim::Concat { axis } => return shape::concat_derivative(axis, d, wanted),
        Prim::Attention(part, how) => return attention::parts::derivative(part, how, d, wanted),
        _ => {}
    }
    let rule = |input: usize| match prim {
        _ if !wanted[input] => Ok(None),
        Prim::Unary(op) => unary::derivative(*op, d),
        Prim::Cast => d.cotangent.cast(d.inputs[0].dtype).map(Some),
        Prim::Binary(op) => binary::derivative(*op, d, input),
        Prim::Select => binary::select_derivative(d, input).map(Some),
        Prim::Reduce(op, axes) => reduce::derivative(*op, *axes, d).map(Some),
        Prim::View(view) => shape::view_derivative(view, d),
        Prim::Gather { axis, rule } => gather::derivative(*axis, *rule, d).map(Some),
        Prim::Scatter(how) => gather::scatter_derivative(*how, d, input).map(Some),
        Prim::Cumulative(op, axis) => cumulative::derivative(*op, *axis, d).map(Some),
        Prim::Matmul(precision) => matmul::derivative(*precision, d, input).map(Some),
        Prim::QuantizedMatmul(scheme) => quantized::derivative(*scheme, d, input).map(Some),
        Prim::Transfer => d.cotangent.to_device(d.inputs[0].device).map(Some),
        Prim::Conv(kind, conv) => conv::derivative(*kind, conv, d, input).map(Some),
        Prim::Pool(kind, window) => pool::derivative(*kind, window, d, input),
        Prim::Fill(_)
        | Prim::Iota
        | Prim::ArgSort
        | Prim::Dequantize(_)
        | Prim::Update(_)
        | Prim::Concat { .. }
        | Prim::Attention(..) => {
            unreachable!("{prim:?} has no rule by input")
        }
    };
    (0..d.inputs.len()).map(rule).collect()
}

/// A primitive's result for a whole batch.
pub(crate) fn batch(prim: &Prim, b: &Operands) -> Result<Value> {
    match prim {
        Prim::Gather { axis, rule } if !b.batched[0] => gather::batch_indices(*axis, *rule, b),
        Prim::Matmul(precision) => matmul::batch(*precision, b),
        Prim::QuantizedMatmul(scheme) => quantized::batch(*scheme, b),
        Prim::Conv(kind, conv) => conv::batch(*kind, conv, b),
        Prim::Pool(kind, window) => pool::batch(*kind, window, b),
        // The rest work alike along any axis that they do not name.
        _ => {
            let prim = shape::with_extra_axis(prim, 0);
            apply_on(prim, &b.all_whole()?.iter().collect::<Vec<_>>(), &b.shape, b.dtype, b.device)
        }
    }
}
