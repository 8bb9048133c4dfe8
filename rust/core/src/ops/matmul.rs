//! Matrix products.

use burnish_ir::{DType, KernelOp, Matmul, Precision, ReduceOp, Result, Size, Sizes, Tuple, bail};

use super::promote::{common_shape, layer_factors};
use super::{Derivative, Rules, by_input, matrix_transpose};
use crate::batch::Operands;
use crate::composite::{composite, label};
use crate::dispatch::apply;
use crate::{Value, precision};

/// `(batch.., m, k)` by `(batch.., k, n)`, of one dtype.
pub(crate) fn product(a: &Value, b: &Value, precision: Precision) -> Result<Value> {
    let last = a.rank() - 1;
    let mut shape = Sizes::from_slice(a.sizes());
    shape[last] = b.sizes()[last];
    // A stack of outer products has no sums.
    if a.dtype.is_float() && a.rank() > 2 && a.sizes()[last].is(1) {
        return a.mul(b);
    } else if a.dtype.real().is_float() {
        return apply(KernelOp::Matmul(Matmul { precision }).into(), &[a, b]);
    }
    // Integers stay exact: this is one fused kernel, which never stores the terms.
    composite(label!("integer_matmul"), &[a, b], |v| {
        let terms = v[0].unsqueeze(last + 1)?.mul(&v[1].unsqueeze(last - 1)?)?;
        terms.reduce(ReduceOp::Sum, [last].into_iter().collect())?.reshape(&shape)
    })
}

impl Rules for Matmul {
    fn derivative(&self, d: &Derivative, wanted: &[bool]) -> Result<Vec<Option<Value>>> {
        by_input(wanted, |input| derivative(self.precision.of_gradient(), d, input))
    }

    fn batch(&self, b: &Operands) -> Result<Vec<Value>> {
        Ok(vec![batch(self.precision, b)?])
    }
}

fn derivative(precision: Precision, d: &Derivative, input: usize) -> Result<Value> {
    let (a, b, g) = (&d.inputs[0], &d.inputs[1], d.cotangent());
    if input == 0 {
        return product(g, &matrix_transpose(b)?, precision);
    }
    // A layer's weight comes transposed. Its gradient then has to be, to lie as the weight does.
    if crate::autodiff::is_transpose(b) {
        return matrix_transpose(&product(&matrix_transpose(g)?, a, precision)?);
    }
    product(&matrix_transpose(a)?, g, precision)
}

/// A matrix that all examples share takes part in one tall product.
fn batch(precision: Precision, b: &Operands) -> Result<Value> {
    let (left, right) = (&b.inputs[0], &b.inputs[1]);
    match b.batched[..] {
        [_, false] if right.rank() == 2 => {
            product(&left.fold_into(0)?, right, precision)?.reshape(&b.shape)
        }
        [false, _] if left.rank() == 2 && precision != Precision::Int8 => {
            let tall = product(
                &matrix_transpose(right)?.fold_into(0)?,
                &matrix_transpose(left)?,
                precision,
            )?;
            matrix_transpose(&tall.reshape(&[b.size, b.shape[2], b.shape[1]])?)
        }
        _ => product(&b.whole(0)?, &b.whole(1)?, precision),
    }
}

/// NumPy's `matmul`: batch axes broadcast, and a vector counts as a row or a column.
pub fn matmul(a: &Value, b: &Value) -> Result<Value> {
    let (dtype, precisions) = (a.dtype.promote(b.dtype), precision::current());
    if dtype.widened() != DType::F32 || (dtype == DType::F32 && precisions.autocast.is_none()) {
        return as_given(a, b);
    }
    // As one program, it can read halves as they are.
    let factors = [&precision::factor(a)?, &precision::factor(b)?];
    composite(label!("half_precision_matmul"), &factors, |v| as_given(&v[0], &v[1]))
}

/// [`matmul`] without `autocast`.
pub(super) fn as_given(a: &Value, b: &Value) -> Result<Value> {
    let (left, right) = (a.sizes(), b.sizes());
    if a.rank() == 0 || b.rank() == 0 {
        bail!(
            Shape,
            "expected operands with at least one axis, got {} and {}; use `*` to scale",
            Tuple(left), Tuple(right);
            left = left, right = right
        );
    }
    let (depth, right_depth) = (left[a.rank() - 1], right[b.rank().saturating_sub(2)]);
    if depth != right_depth {
        bail!(
            Shape,
            "inner sizes differ: {} has {depth}, {} has {right_depth}",
            Tuple(left), Tuple(right);
            left = left, right = right
        );
    }
    let (left_batch, rows) = left[..a.rank() - 1].split_at(a.rank().saturating_sub(2));
    let (right_batch, columns) =
        (&right[..b.rank().saturating_sub(2)], &right[(b.rank() - 1).max(1)..]);
    let Ok(batch) = common_shape(&[left_batch, right_batch]) else {
        bail!(
            Shape,
            "the batch axes of {} and {} cannot be broadcast together",
            Tuple(left), Tuple(right);
            left = left, right = right
        );
    };

    let dtype = a.dtype.promote(b.dtype);
    let (a, b) = (a.cast(dtype)?.cast(dtype.widened())?, b.cast(dtype)?.cast(dtype.widened())?);
    let (m, n): (Size, Size) = (rows.iter().product(), columns.iter().product());
    let precision = precision::current().matmul;
    let result = if right_batch.is_empty() {
        // One tall product, which also makes the gradient of `b` one product and not a sum of many.
        let tall = [left_batch.iter().product::<Size>() * m, depth];
        product(&a.reshape(&tall)?, &b.reshape(&[depth, n])?, precision)?
    } else {
        let batched =
            |x: &Value, matrix: [Size; 2]| x.broadcast_to(&[&batch[..], &matrix].concat());
        product(&batched(&a, [m, depth])?, &batched(&b, [depth, n])?, precision)?
    };
    result.reshape(&[&batch[..], rows, columns].concat())?.cast(dtype)
}

/// `x @ weight.T + bias`, for a weight of `(out, in)`.
pub fn linear(x: &Value, weight: &Value, bias: Option<&Value>) -> Result<Value> {
    let (x, weight, bias) = &layer_factors(x, weight, bias)?;
    let (dtype, bias) = (x.dtype, bias.as_ref());
    check_linear(x, weight.sizes(), bias)?;
    let inputs: Vec<_> = [x, weight].into_iter().chain(bias).collect();
    composite(label!("linear"), &inputs, |v| {
        let y = as_given(&v[0].widen()?, &matrix_transpose(&v[1].widen()?)?)?;
        v.get(2).map_or(Ok(y.clone()), |bias| y.add(bias))?.cast(dtype)
    })
}

pub(super) fn check_linear(x: &Value, weight: &[Size], bias: Option<&Value>) -> Result<()> {
    if weight.len() != 2 || x.sizes().last() != Some(&weight[1]) {
        bail!(
            Shape,
            "expected an input of (.., in) and a weight of (out, in), got {} and {}",
            Tuple(x.sizes()), Tuple(weight);
            input = x.sizes(), weight = weight
        );
    }
    check_bias(bias, weight[0])
}

/// A layer's bias has one element for each output.
pub(super) fn check_bias(bias: Option<&Value>, outputs: Size) -> Result<()> {
    let expected = &[outputs][..];
    if let Some(bias) = bias.filter(|bias| bias.sizes() != expected) {
        bail!(
            Shape,
            "expected a bias of shape {}, got {}",
            Tuple(expected), Tuple(bias.sizes());
            expected = expected, got = bias.sizes()
        );
    }
    Ok(())
}
