//! The discrete Fourier transform, on the CPU.

use std::fmt;
use std::sync::Arc;

use burnish_ir::{
    DType, Device, ExternalKernel, HostArray, Result, Size, Tuple, Typed, Types, bail,
};
use bytemuck::cast_slice_mut;

use super::{Call, CallKind, Callee, typed};
use crate::Value;
use crate::autodiff::MultiVjp;

#[derive(Clone, Copy)]
struct Fourier {
    inverse: bool,
}

/// `sum(x[j] exp(-2 pi i j k / n))` along the last axis, or with `inverse`, with `+2 pi i`.
pub fn fourier(x: &Value, inverse: bool) -> Result<Value> {
    if x.sizes().last().is_none_or(|&len| len == 0) {
        bail!(Shape, "expected an axis with at least one point, got shape {}", Tuple(x.sizes()); shape = x.sizes());
    }
    let on_host = x.to_device(Device::CPU)?.cast(x.dtype.complex())?;
    transform(on_host.real_form(), inverse)?.complex_if(true).to_device(x.device)
}

fn transform(pairs: &Value, inverse: bool) -> Result<Value> {
    if pairs.is_empty() {
        return Ok(pairs.clone());
    }
    let call = Call::new(Fourier { inverse }, [typed(pairs, pairs.sizes())]);
    Ok(call.apply(std::slice::from_ref(pairs))?.swap_remove(0))
}

impl ExternalKernel for Fourier {
    fn name(&self) -> String {
        self.to_string()
    }

    fn infer(&self, inputs: &[Typed]) -> Option<Types> {
        let &[pairs @ Typed { shape: [.., _, 2], .. }] = inputs else { return None };
        pairs.kept().filter(|_| pairs.is_wide_float())
    }

    fn run(&self, inputs: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
        let (HostArray { dtype, shape, bytes }, rows) = (&inputs[0], &mut *results[0].bytes);
        let len = shape[shape.len() - 2];
        let (row_bytes, inverse) = (2 * len * dtype.size(), self.inverse);
        let count = rows.len() / row_bytes;
        let tasks = burnish_cpu::task_count(count, 2 * count * len * (len.ilog2() as usize + 1));
        let each = count.div_ceil(tasks) * row_bytes;
        let parts = rows.chunks_mut(each).zip(bytes.chunks(each)).collect();
        burnish_linalg::each(burnish_cpu::for_each, parts, |(rows, given): (&mut [u8], _)| {
            rows.copy_from_slice(given);
            match dtype {
                DType::F32 => burnish_linalg::fourier32(cast_slice_mut(rows), len, inverse),
                _ => burnish_linalg::fourier64(cast_slice_mut(rows), len, inverse),
            }
        });
        Ok(())
    }
}

impl Callee for Fourier {
    fn kind(&self) -> CallKind {
        CallKind::Fourier { inverse: self.inverse }
    }

    fn kernel(&self) -> Option<Arc<dyn ExternalKernel>> {
        Some(Arc::new(*self))
    }

    fn batch(&self, _: Size, inputs: &[Value], _: &[bool]) -> Result<Vec<Value>> {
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
        write!(f, "{}", if self.inverse { "ifft" } else { "fft" })
    }
}
