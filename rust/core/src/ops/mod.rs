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
mod external;
mod formula;
mod gather;
mod indexing;
mod int8;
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

use burnish_ir::{KernelOp, Prim, Result, Size, kernel_as};

pub use self::activation::*;
pub use self::assignment::assign_at;
pub(crate) use self::assignment::{Destination, Write};
pub(crate) use self::attention::kernel as attention_kernel;
pub use self::attention::*;
pub use self::binary::*;
pub use self::bits::*;
pub use self::complex::{complex, conj, imag, real};
pub use self::conv::*;
pub use self::creation::*;
pub use self::cumulative::*;
pub use self::elementary::*;
pub(crate) use self::expr::Expr;
pub use self::external::external;
pub(crate) use self::external::run_external;
pub use self::gather::*;
pub use self::indexing::*;
pub use self::int8::*;
pub use self::loss::*;
pub(crate) use self::matmul::product as matrix_product;
pub use self::matmul::*;
pub use self::norm::*;
pub use self::pool::*;
pub(crate) use self::promote::common_shape;
pub use self::promote::{Term, promote, storable};
pub use self::quantized::*;
pub use self::reduce::*;
pub use self::shape::*;
pub use self::sort::*;
pub use self::special::*;
pub use self::unary::*;
use crate::Value;
use crate::autodiff::MultiVjp;
use crate::batch::Operands;

/// What a derivative rule has to work with.
pub(crate) struct Derivative<'a> {
    pub inputs: &'a [Value],
    pub outputs: &'a [Value],
    /// `None` stands for zeros.
    pub cotangents: &'a [Option<Value>],
}

/// For a primitive with one result.
impl<'a> Derivative<'a> {
    fn output(&self) -> &'a Value {
        &self.outputs[0]
    }

    fn cotangent(&self) -> &'a Value {
        self.cotangents[0].as_ref().expect("a step is reached through its result")
    }
}

/// What the core has for each primitive with a kernel of its own.
pub(crate) trait Rules {
    /// The cotangent of each wanted input, or `None` where it is zero.
    fn derivative(&self, d: &Derivative, wanted: &[bool]) -> Result<Vec<Option<Value>>>;

    /// Its results for a whole batch.
    fn batch(&self, b: &Operands) -> Result<Vec<Value>>;
}

/// What `rule` gives for each wanted input.
fn by_input<T: Into<Option<Value>>>(
    wanted: &[bool],
    rule: impl Fn(usize) -> Result<T>,
) -> Result<Vec<Option<Value>>> {
    let one =
        |(input, &wanted): (usize, &bool)| Ok(if wanted { rule(input)?.into() } else { None });
    wanted.iter().enumerate().map(one).collect()
}

/// As [`Rules::derivative`], for any primitive.
pub(crate) fn pull_back(
    prim: &Prim<Size>,
    d: &Derivative,
    wanted: &[bool],
) -> Result<Vec<Option<Value>>> {
    match prim {
        Prim::Fill(_) | Prim::Iota => Ok(Vec::new()),
        Prim::Unary(op) => by_input(wanted, |_| unary::derivative(*op, d)),
        Prim::Binary(op) => by_input(wanted, |input| binary::derivative(*op, d, input)),
        Prim::Select => by_input(wanted, |input| binary::select_derivative(d, input)),
        Prim::Cast => by_input(wanted, |_| d.cotangent().cast(d.inputs[0].dtype)),
        Prim::Reduce(op, axes) => by_input(wanted, |_| reduce::derivative(*op, *axes, d)),
        Prim::Gather { axis, rule } => by_input(wanted, |_| gather::derivative(*axis, *rule, d)),
        Prim::Scatter(how) => by_input(wanted, |input| gather::scatter_derivative(*how, d, input)),
        Prim::Update(region) => {
            update_derivative(region, d.cotangent().clone(), &d.inputs[1], wanted)
        }
        Prim::Concat { axis } => shape::concat_derivative(*axis, d, wanted),
        Prim::Transfer => by_input(wanted, |_| d.cotangent().to_device(d.inputs[0].device)),
        Prim::View(view) => by_input(wanted, |_| shape::view_derivative(view, d)),
        Prim::Kernel(op) => kernel_as!(op, Rules).derivative(d, wanted),
    }
}

impl MultiVjp for KernelOp {
    fn pull_back(
        &self,
        inputs: &[Value],
        outputs: &[Value],
        cotangents: &[Option<Value>],
        wanted: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        kernel_as!(self, Rules).derivative(&Derivative { inputs, outputs, cotangents }, wanted)
    }
}

/// As [`Rules::batch`], for any primitive.
pub(crate) fn batch(prim: &Prim<Size>, b: &Operands) -> Result<Vec<Value>> {
    match prim {
        Prim::Kernel(op) => kernel_as!(op, Rules).batch(b),
        Prim::Gather { axis, rule } if !b.batched[0] => {
            Ok(vec![gather::batch_indices(*axis, *rule, b)?])
        }
        // The rest work alike along any axis that they do not name.
        _ => b.apply(shape::with_extra_axis(prim, 0)),
    }
}
