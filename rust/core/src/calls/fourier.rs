//! The discrete Fourier transform, on the CPU.

use std::fmt;
use std::sync::Arc;

use burnish_ir::{
    DType, Device, ExternalKernel, HostArray, Result, Size, Tuple, Type, Typed, Types, bail,
};
use burnish_linalg::Transform;
use bytemuck::{cast_slice, cast_slice_mut};

use super::{Call, CallKind, Callee, typed};
use crate::Value;
use crate::autodiff::MultiVjp;

/// Its operand and its result have a last axis for the parts of a number: two, or one if it is real.
#[derive(Clone, Copy)]
struct Fourier {
    inverse: bool,
    /// The length of the signal if that is real, and its spectrum only the half that is not mirrored.
    real: Option<usize>,
}

/// `sum(x[j] exp(-2 pi i j k / n))` along the last axis, or with `inverse`, with `+2 pi i`.
///
/// With the length of a `real` signal, it goes from that to the first `n / 2 + 1` terms, or back.
pub fn fourier(x: &Value, inverse: bool, real: Option<usize>) -> Result<Value> {
    let Some(&len) = x.sizes().last().filter(|&&len| len != 0) else {
        bail!(Shape, "expected an axis with at least one point, got shape {}", Tuple(x.sizes()); shape = x.sizes());
    };
    let (op, on_host) = (Fourier { inverse, real }, x.to_device(Device::CPU)?);
    if let Some([read, _]) = op.rows()
        && (real == Some(0) || len != read[0] || (x.dtype.is_complex() && !inverse))
    {
        bail!(Shape, "{x} is not the operand of {op} for a signal of {} points", real.unwrap_or(0));
    }
    let complex = x.dtype.complex();
    match (real, inverse) {
        (Some(_), false) => {
            op.of(&on_host.cast(complex.real())?.unsqueeze(x.rank())?)?.complex_if(true)
        }
        (Some(_), true) => {
            let signal = op.of(on_host.cast(complex)?.real_form())?;
            signal.reshape(&signal.sizes()[..x.rank()])?
        }
        (None, _) => op.of(on_host.cast(complex)?.real_form())?.complex_if(true),
    }
    .to_device(x.device)
}

impl Fourier {
    /// For a real signal, the last two sizes of the operand and of the result.
    fn rows(self) -> Option<[[usize; 2]; 2]> {
        let (signal, spectrum) = ([self.real?, 1], [self.real? / 2 + 1, 2]);
        Some(if self.inverse { [spectrum, signal] } else { [signal, spectrum] })
    }

    fn result(self, operand: &[Size]) -> Vec<Size> {
        match self.rows() {
            Some([_, made]) => [&operand[..operand.len() - 2], Size::constants(&made)].concat(),
            None => operand.to_vec(),
        }
    }

    fn of(self, parts: &Value) -> Result<Value> {
        let sizes = self.result(parts.sizes());
        if parts.is_empty() {
            return parts.reshape(&sizes);
        }
        Ok(Call::new(self, [typed(parts, &sizes)])
            .apply(std::slice::from_ref(parts))?
            .swap_remove(0))
    }
}

/// Half the spectrum of a signal of `len`, with each term that stands for two times `factor`.
fn weighted(spectrum: &Value, len: usize, factor: f32) -> Result<Value> {
    let weight = |term: usize| [if (2 * term).is_multiple_of(len) { 1.0 } else { factor }; 2];
    let weights: Vec<_> = (0..=len / 2).map(weight).collect();
    let weights =
        Value::from_bytes(cast_slice(&weights), &[weights.len(), 2], DType::F32, Device::CPU)?;
    spectrum.mul(&weights)
}

impl ExternalKernel for Fourier {
    fn name(&self) -> String {
        self.to_string()
    }

    fn infer(&self, inputs: &[Typed]) -> Option<Types> {
        let &[operand @ Typed { shape: &[.., len, parts], .. }] = inputs else { return None };
        let fits = self.rows().map_or(parts == 2, |[read, _]| read == [len, parts]);
        Type::only(operand.dtype, &self.result(operand.sizes))
            .filter(|_| fits && operand.is_wide_float())
    }

    fn run(&self, inputs: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
        let (HostArray { dtype, shape, bytes }, made) = (&inputs[0], &mut *results[0].bytes);
        let (stack, &[points, _]) = shape.split_last_chunk().expect("it has two axes");
        let (count, len) = (stack.iter().product(), self.real.unwrap_or(points));
        let transform = Transform { len, inverse: self.inverse, real: self.real.is_some() };
        let tasks = burnish_cpu::task_count(count, 2 * count * len * (len.ilog2() as usize + 1));
        let [read, written] =
            [bytes.len(), made.len()].map(|all| all / count * count.div_ceil(tasks));
        let parts = bytes.chunks(read).zip(made.chunks_mut(written)).collect();
        burnish_linalg::each(burnish_cpu::for_each, parts, |(given, made): (_, &mut [u8])| {
            match dtype {
                DType::F32 => {
                    burnish_linalg::fourier32(transform, cast_slice(given), cast_slice_mut(made))
                }
                _ => burnish_linalg::fourier64(transform, cast_slice(given), cast_slice_mut(made)),
            }
        });
        Ok(())
    }
}

impl Callee for Fourier {
    fn kind(&self) -> CallKind {
        CallKind::Fourier { inverse: self.inverse, real: self.real }
    }

    fn kernel(&self) -> Option<Arc<dyn ExternalKernel>> {
        Some(Arc::new(*self))
    }

    fn batch(&self, _: Size, inputs: &[Value], _: &[bool]) -> Result<Vec<Value>> {
        Ok(vec![self.of(&inputs[0])?])
    }
}

/// As a real linear map, its transpose is the transform in the other direction, but for the terms
/// that the way to a real signal counts twice.
impl MultiVjp for Fourier {
    fn pull_back(
        &self,
        _: &[Value],
        _: &[Value],
        cotangents: &[Option<Value>],
        _: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        let back = Fourier { inverse: !self.inverse, ..*self };
        let gradient = |g: &Value| match (self.real, self.inverse) {
            (None, _) => back.of(g),
            (Some(len), false) => back.of(&weighted(g, len, 0.5)?),
            (Some(len), true) => weighted(&back.of(g)?, len, 2.0),
        };
        Ok(vec![cotangents[0].as_ref().map(gradient).transpose()?])
    }
}

impl fmt::Display for Fourier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (inverse, real) = (if self.inverse { "i" } else { "" }, self.real.map_or("", |_| "r"));
        write!(f, "{inverse}{real}fft")
    }
}
