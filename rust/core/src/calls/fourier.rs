//! The discrete Fourier transform, on the CPU.

use std::fmt;

use burnish_ir::{DType, Device, Result, Tuple, bail};

use super::{Call, CallKind, Callee, typed};
use crate::Value;
use crate::autodiff::MultiVjp;
use crate::host::Blank;

struct Fourier {
    inverse: bool,
}

/// `sum(x[j] exp(-2 pi i j k / n))` along the last axis, or with `inverse`, with `+2 pi i`.
pub fn fourier(x: &Value, inverse: bool) -> Result<Value> {
    if x.shape().last().is_none_or(|&len| len == 0) {
        bail!(Shape, "expected an axis with at least one point, got shape {}", Tuple(x.shape()); shape = x.shape());
    }
    let on_host = x.to_device(Device::CPU)?.cast(x.dtype.complex())?;
    transform(on_host.real_form(), inverse)?.complex_if(true).to_device(x.device)
}

fn transform(pairs: &Value, inverse: bool) -> Result<Value> {
    let call = Call::new(Fourier { inverse }, [typed(pairs, pairs.shape())]);
    Ok(call.apply(std::slice::from_ref(pairs))?.swap_remove(0))
}

impl Callee for Fourier {
    fn kind(&self) -> CallKind {
        CallKind::Fourier { inverse: self.inverse }
    }

    fn run(&self, inputs: Vec<Value>, results: &[Value]) -> Result<Vec<Value>> {
        let pairs = &inputs[0];
        if pairs.numel() == 0 {
            return Ok(results.to_vec());
        }
        let (len, mut out) =
            (pairs.shape()[pairs.rank() - 2], Blank::new(pairs.shape(), pairs.dtype)?);
        let rows = out.bytes();
        rows.copy_from_slice(pairs.to_contiguous_host()?.bytes().expect("made contiguous"));
        match pairs.dtype {
            DType::F32 => {
                burnish_linalg::fourier32(bytemuck::cast_slice_mut(rows), len, self.inverse)
            }
            _ => burnish_linalg::fourier64(bytemuck::cast_slice_mut(rows), len, self.inverse),
        }
        Ok(vec![out.finish()])
    }

    fn batch(&self, _: usize, inputs: &[Value], _: &[bool]) -> Result<Vec<Value>> {
        Ok(vec![transform(&inputs[0], self.inverse)?])
    }
}

/// As a real linear map, its transpose is the transform in the other direction.
impl MultiVjp for Fourier {
    fn pull_back(
        &self,
        _: &[Value],
        _: &[Value],
        cotangents: &[Option<Value>],
        _: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        Ok(vec![cotangents[0].as_ref().map(|g| transform(g, !self.inverse)).transpose()?])
    }
}

impl fmt::Display for Fourier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on cpu", if self.inverse { "ifft" } else { "fft" })
    }
}
