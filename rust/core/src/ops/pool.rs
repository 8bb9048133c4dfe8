//! Pooling.

use std::sync::Arc;

use burnish_ir::{PoolKind, Prim, Result, Tuple, Window, bail};

use super::creation::positions;
use super::promote::layer_dtype;
use super::window::{batched, output_sizes, per_axis, settings};
use super::{Derivative, binary};
use crate::Value;
use crate::batch::Operands;
use crate::dispatch::{apply, fused};

/// A window's taps are numbered in float32, which counts exactly up to here.
pub(crate) const MAX_TAPS: usize = 1 << 24;

/// Each list has one number, or one for each spatial axis.
pub struct PoolOptions<'a> {
    pub size: &'a [i64],
    /// The window's size by default.
    pub stride: Option<&'a [i64]>,
    pub padding: &'a [i64],
    pub dilation: &'a [i64],
    pub ceil_mode: bool,
}

/// Checks the options and runs `define` on the batched input, the window and the result's shape.
fn pooling(
    name: &'static str,
    axes: usize,
    x: &Value,
    options: &PoolOptions,
    define: impl FnOnce(&Value, &Arc<Window>, &[usize]) -> Result<Value>,
) -> Result<Value> {
    let dtype = layer_dtype(x, &[])?;
    let window = Arc::new(Window {
        size: per_axis("kernel_size", options.size, axes, 1)?,
        stride: per_axis("stride", options.stride.unwrap_or(options.size), axes, 1)?,
        dilation: per_axis("dilation", options.dilation, axes, 1)?,
        padding: per_axis("padding", options.padding, axes, 0)?,
    });
    let (size, padding) = (&window.size, &window.padding);
    if padding.iter().zip(size).any(|(&padding, size)| padding > size / 2) {
        bail!(
            Argument,
            "padding may be at most half the window, got {} for {}",
            Tuple(padding),
            Tuple(size)
        );
    }
    if size.iter().fold(1usize, |taps, &size| taps.saturating_mul(size)) > MAX_TAPS {
        bail!(Argument, "a window may have at most {MAX_TAPS} elements, got {}", Tuple(size));
    }
    batched(x, axes, |x| {
        let shape =
            [&x.shape()[..2], &output_sizes(x.shape(), &window, padding, options.ceil_mode)?]
                .concat();
        let settings = settings(&window, &[options.ceil_mode.into()]);
        fused(name, &settings, &[x], |v| define(&v[0].widen()?, &window, &shape)?.cast(dtype))
    })
}

fn pool(kind: PoolKind, window: &Arc<Window>, inputs: &[&Value], shape: &[usize]) -> Result<Value> {
    apply(Prim::Pool(kind, window.clone()), inputs, shape, inputs[0].dtype)
}

pub(super) fn derivative(
    kind: PoolKind,
    window: &Arc<Window>,
    d: &Derivative,
    input: usize,
) -> Result<Option<Value>> {
    // The second input only chooses the taps.
    let transposed = match kind {
        _ if input == 1 => return Ok(None),
        PoolKind::Max => PoolKind::MaxGrad,
        PoolKind::MaxGrad => PoolKind::Max,
        PoolKind::Sum => PoolKind::SumGrad,
        PoolKind::SumGrad => PoolKind::Sum,
    };
    let inputs: Vec<_> = [d.cotangent].into_iter().chain(d.inputs.get(1)).collect();
    pool(transposed, window, &inputs, d.inputs[0].shape()).map(Some)
}

pub(super) fn batch(kind: PoolKind, window: &Arc<Window>, b: &Operands) -> Result<Value> {
    let inputs = b.all_whole()?.iter().map(|x| x.fold_into(0)).collect::<Result<Vec<_>>>()?;
    let shape = [&[b.size * b.shape[1]], &b.shape[2..]].concat();
    pool(kind, window, &inputs.iter().collect::<Vec<_>>(), &shape)?.reshape(&b.shape)
}

pub fn max_pool(axes: usize, x: &Value, options: &PoolOptions) -> Result<Value> {
    pooling("max_pool", axes, x, options, |x, window, shape| {
        pool(PoolKind::Max, window, &[x, &x.stop_gradient()], shape)
    })
}

/// A window that hangs over the padding's end divides by the elements that it covers.
pub fn avg_pool(
    axes: usize,
    x: &Value,
    options: &PoolOptions,
    count_include_pad: bool,
) -> Result<Value> {
    let name = if count_include_pad { "avg_pool" } else { "avg_pool_without_padding" };
    pooling(name, axes, x, options, |x, window, shape| {
        let sums = pool(PoolKind::Sum, window, &[x], shape)?;
        let mut count = super::Term::from(1).to_value(burnish_ir::DType::I64, &[], x.device)?;
        for d in 0..axes {
            let [size, stride, padding, input] =
                [window.size[d], window.stride[d], window.padding[d], x.shape()[2 + d]]
                    .map(|n| n as i128);
            let margin = if count_include_pad { padding } else { 0 };
            let start = positions(&sums, 2 + d)?.mul(stride)?.sub(padding)?;
            let end = binary::minimum((&start.add(size)?).into(), (input + margin).into())?;
            count = count.mul(&end.sub(&binary::maximum((&start).into(), (-margin).into())?)?)?;
        }
        sums.div(&count)
    })
}
