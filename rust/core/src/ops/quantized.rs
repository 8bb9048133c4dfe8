//! Weights that are stored in blocks of few bits, or as halves.

use burnish_ir::{
    DType, Dequantize, KernelOp, Precision, QuantizedMatmul, Result, Scheme, Sizes, Tuple, bail,
};

use super::matmul::{check_linear, product};
use super::{Derivative, Rules, by_input, matrix_transpose};
use crate::Value;
use crate::batch::Operands;
use crate::composite::{composite, label};
use crate::dispatch::apply;

/// The shape of the values that `blocks` holds.
fn unpacked(blocks: &Value, scheme: Scheme) -> Result<Sizes> {
    let (name, (values, size)) = (scheme.name(), scheme.block());
    if blocks.dtype != scheme.dtype() {
        bail!(DType, "expected {name} to be stored as {}, got {}", scheme.dtype(), blocks.dtype; got = blocks.dtype);
    }
    let mut shape = Sizes::from_slice(blocks.sizes());
    let Some(last) = shape.last_mut().filter(|last| **last % size == 0) else {
        bail!(
            Shape,
            "expected a last axis of whole {name} blocks of {size} elements, got shape {}",
            Tuple(blocks.sizes());
            shape = blocks.sizes()
        );
    };
    *last = *last / size * values;
    Ok(shape)
}

/// The float32 values of the blocks along the last axis.
pub fn dequantize(blocks: &Value, scheme: Scheme) -> Result<Value> {
    unpacked(blocks, scheme)?;
    match scheme {
        Scheme::F16 | Scheme::BF16 => blocks.cast(DType::F32),
        _ => apply(KernelOp::Dequantize(Dequantize { scheme }).into(), &[blocks]),
    }
}

fn multiply(x: &Value, blocks: &Value, how: QuantizedMatmul) -> Result<Value> {
    apply(KernelOp::QuantizedMatmul(how).into(), &[x, blocks])
}

pub(super) fn check_floats(x: &Value, bias: Option<&Value>) -> Result<()> {
    if let Some(other) = [x].into_iter().chain(bias).find(|value| !value.dtype.is_float()) {
        bail!(DType, "expected an input and a bias of floats, got {}", other.dtype; got = other.dtype);
    }
    Ok(())
}

/// `x @ dequantize(blocks).T + bias`, in at least float32, and with a result of the dtype of `x`.
pub fn quantized_linear(
    x: &Value,
    blocks: &Value,
    scheme: Scheme,
    bias: Option<&Value>,
) -> Result<Value> {
    let shape = unpacked(blocks, scheme)?;
    check_linear(x, &shape, bias)?;
    check_floats(x, bias)?;
    let inputs: Vec<_> = [x, blocks].into_iter().chain(bias).collect();
    let rounds = crate::precision::current().rounds_quantized;
    composite(label!("quantized_linear", scheme = scheme.name()), &inputs, |v| {
        let batch = &x.sizes()[..x.rank() - 1];
        let rows = v[0].widen()?.reshape(&[batch.iter().product(), shape[1]])?;
        let y = match rows.dtype {
            DType::F32 => multiply(&rows, &v[1], QuantizedMatmul { scheme, rounds })?,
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

impl Rules for QuantizedMatmul {
    /// It passes straight through any rounding. Only a 16-bit weight can be asked for its own.
    fn derivative(&self, d: &Derivative, wanted: &[bool]) -> Result<Vec<Option<Value>>> {
        let (x, blocks, g) = (&d.inputs[0], &d.inputs[1], d.cotangent());
        by_input(wanted, |input| match input {
            0 => product(g, &dequantize(blocks, self.scheme)?, Precision::Highest),
            _ => product(&matrix_transpose(g)?, x, Precision::Highest)?.cast(blocks.dtype),
        })
    }

    fn batch(&self, b: &Operands) -> Result<Vec<Value>> {
        let (x, blocks) = (&b.inputs[0], &b.inputs[1]);
        let weights = || matrix_transpose(&dequantize(blocks, self.scheme)?);
        Ok(vec![match b.batched[1] {
            true => product(&b.whole(0)?, &weights()?, Precision::Highest)?,
            false => multiply(&x.fold_into(0)?, blocks, *self)?.reshape(&b.shape)?,
        }])
    }
}

impl Rules for Dequantize {
    /// Bytes have none.
    fn derivative(&self, _: &Derivative, _: &[bool]) -> Result<Vec<Option<Value>>> {
        Ok(vec![None])
    }

    fn batch(&self, b: &Operands) -> Result<Vec<Value>> {
        b.apply(KernelOp::Dequantize(*self).into())
    }
}
