//! Layers whose weight is int8, with a scale for each output.
//!
//! Each is an ordinary product with the widened weight, so it has that product's derivative and runs
//! on any device. Its precision lets the compiler multiply integers.

use burnish_ir::{Conv, ConvKind, DType, Precision, Result, Tuple, bail};

use super::conv::{ConvOptions, check_forward, convolve};
use super::matmul::{check_linear, product};
use super::matrix_transpose;
use super::quantized::check_floats;
use crate::composite::{composite, label};
use crate::{Value, precision};

/// `linear(x, weight) * scales + bias`, in at least float32, and with a result of the dtype of `x`.
pub fn int8_linear(
    x: &Value,
    weight: &Value,
    scales: &Value,
    bias: Option<&Value>,
) -> Result<Value> {
    check_linear(x, weight.sizes(), bias)?;
    composite(label!("int8_linear"), &checked(x, weight, scales, bias)?, |v| {
        let (batch, (outputs, inputs)) = (&x.sizes()[..x.rank() - 1], weight.sizes().split_at(1));
        let rows = v[0].widen()?.reshape(&[batch.iter().product(), inputs[0]])?;
        let weight = matrix_transpose(&v[1].cast(rows.dtype)?)?;
        let y = product(&rows, &weight, rounding(Precision::Highest))?;
        finish(&y, v)?.reshape(&[batch, outputs].concat())
    })
}

/// The same for a convolution over the weight's spatial axes.
pub fn int8_conv(
    x: &Value,
    weight: &Value,
    scales: &Value,
    bias: Option<&Value>,
    options: &ConvOptions,
) -> Result<Value> {
    let axes = weight.rank().saturating_sub(2).max(1);
    check_forward(axes, [x, weight], bias, options, |x, window, shape| {
        composite(label!("int8_conv", window, shape), &checked(x, weight, scales, bias)?, |v| {
            let (x, precision) = (v[0].widen()?, rounding(precision::current().conv));
            let conv = Conv { kind: ConvKind::Forward, window: window.clone(), precision };
            finish(&convolve(conv, &x, &v[1].cast(x.dtype)?, shape)?, v)
        })
    })
}

fn rounding(exact: Precision) -> Precision {
    if precision::current().rounds_quantized { Precision::Int8 } else { exact }
}

fn checked<'a>(
    x: &'a Value,
    weight: &'a Value,
    scales: &'a Value,
    bias: Option<&'a Value>,
) -> Result<Vec<&'a Value>> {
    check_floats(x, bias)?;
    if weight.dtype != DType::I8 || !scales.dtype.is_float() {
        bail!(
            DType,
            "expected a weight of int8 and scales of floats, got {} and {}",
            weight.dtype,
            scales.dtype
        );
    } else if scales.sizes() != &weight.sizes()[..1] {
        bail!(
            Shape,
            "expected a scale for each output of a weight of {}, got {}",
            Tuple(weight.sizes()),
            Tuple(scales.sizes())
        );
    }
    Ok([x, weight, scales].into_iter().chain(bias).collect())
}

/// Applies the scales and the bias among the `checked` inputs along the second axis.
fn finish(y: &Value, inputs: &[Value]) -> Result<Value> {
    let spread = |vector: &Value| vector.cast(y.dtype)?.along(y.rank(), 1);
    let y = y.mul(&spread(&inputs[2])?)?;
    inputs.get(3).map_or(Ok(y.clone()), |bias| y.add(&spread(bias)?))?.cast(inputs[0].dtype)
}
