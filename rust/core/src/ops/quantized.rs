//! Weights that are stored in blocks of few bits, or as halves.

use burnish_ir::{DType, Dims, Precision, Prim, Result, Scheme, Tuple, bail};

use super::matmul::{check_bias, product};
use super::{Derivative, matrix_transpose};
use crate::Value;
use crate::batch::Operands;
use crate::dispatch::{apply, fused};

/// The shape of the values that `blocks` holds.
fn unpacked(blocks: &Value, scheme: Scheme) -> Result<Dims> {
    let (name, (values, size)) = (scheme.name(), scheme.block());
    if blocks.dtype != scheme.dtype() {
        bail!(DType, "expected {name} to be stored as {}, got {}", scheme.dtype(), blocks.dtype; got = blocks.dtype);
    }
    let mut shape = Dims::from_slice(blocks.shape());
    let Some(last) = shape.last_mut().filter(|last| last.is_multiple_of(size)) else {
        bail!(
            Shape,
            "expected a last axis of whole {name} blocks of {size} elements, got shape {}",
            Tuple(blocks.shape());
            shape = blocks.shape()
        );
    };
    *last = (*last / size).saturating_mul(values);
    Ok(shape)
}

/// The float32 values of the blocks along the last axis.
pub fn dequantize(blocks: &Value, scheme: Scheme) -> Result<Value> {
    let shape = unpacked(blocks, scheme)?;
    match scheme {
        Scheme::F16 | Scheme::BF16 => blocks.cast(DType::F32),
        _ => apply(Prim::Dequantize(scheme), &[blocks], &shape, DType::F32),
    }
}

fn multiply(x: &Value, blocks: &Value, scheme: Scheme) -> Result<Value> {
    apply(
        Prim::QuantizedMatmul(scheme),
        &[x, blocks],
        &[x.shape()[0], blocks.shape()[0]],
        DType::F32,
    )
}

/// `x @ dequantize(blocks).T + bias`, in at least float32, and with a result of the dtype of `x`.
pub fn quantized_linear(
    x: &Value,
    blocks: &Value,
    scheme: Scheme,
    bias: Option<&Value>,
) -> Result<Value> {
    let shape = unpacked(blocks, scheme)?;
    if shape.len() != 2 || x.shape().last() != Some(&shape[1]) {
        bail!(
            Shape,
            "expected an input of (.., in) and a weight of (out, in), got {} and {}",
            Tuple(x.shape()), Tuple(&shape);
            input = x.shape(), weight = &shape[..]
        );
    }
    if let Some(other) = [x].into_iter().chain(bias).find(|value| !value.dtype.is_float()) {
        bail!(DType, "expected an input and a bias of floats, got {}", other.dtype; got = other.dtype);
    }
    check_bias(bias, shape[0])?;
    let inputs: Vec<_> = [x, blocks].into_iter().chain(bias).collect();
    fused("quantized_linear", &[scheme as u64], &inputs, |v| {
        let batch = &x.shape()[..x.rank() - 1];
        let rows = v[0].widen()?.reshape(&[batch.iter().product(), shape[1]])?;
        let y = match rows.dtype {
            DType::F32 => multiply(&rows, &v[1], scheme)?,
            wide => product(
                &rows,
                &matrix_transpose(&dequantize(&v[1], scheme)?.cast(wide)?)?,
                Precision::Highest,
            )?,
        };
        let y = y.reshape(&[batch, &shape[..1]].concat())?;
        v.get(2).map_or(Ok(y.clone()), |bias| y.add(&bias.cast(y.dtype)?))?.cast(x.dtype)
    })
}

/// Only halves can be asked for the weight's.
pub(super) fn derivative(scheme: Scheme, d: &Derivative, input: usize) -> Result<Value> {
    let (x, blocks, g) = (&d.inputs[0], &d.inputs[1], d.cotangent);
    match input {
        0 => product(g, &dequantize(blocks, scheme)?, Precision::Highest),
        _ => product(&matrix_transpose(g)?, x, Precision::Highest)?.cast(blocks.dtype),
    }
}

pub(super) fn batch(scheme: Scheme, b: &Operands) -> Result<Value> {
    if !b.batched[1] {
        return multiply(&b.inputs[0].fold_into(0)?, &b.inputs[1], scheme)?.reshape(&b.shape);
    }
    product(
        &b.whole(0)?,
        &matrix_transpose(&dequantize(&b.inputs[1], scheme)?)?,
        Precision::Highest,
    )
}
