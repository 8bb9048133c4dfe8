//! Pooling.

use std::sync::Arc;

use burnish_ir::{KernelOp, Pool, PoolKind, Result, Size, Tuple, Window, bail};

use super::creation::positions;
use super::promote::layer_dtype;
use super::window::{batched, per_axis};
use super::{Derivative, Rules, binary, by_input};
use crate::Value;
use crate::batch::Operands;
use crate::composite::{composite, label};
use crate::dispatch::apply_as;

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
    define: impl FnOnce(&Value, &Arc<Window>, &[Size]) -> Result<Value>,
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
    if size.iter().fold(1usize, |taps, &size| taps.saturating_mul(size)) > Pool::MAX_TAPS {
        bail!(
            Argument,
            "a window may have at most {} elements, got {}",
            Pool::MAX_TAPS,
            Tuple(size)
        );
    }
    batched(x, axes, |x| {
        let shape = [&x.sizes()[..2], &window.output_sizes(x.sizes(), padding, options.ceil_mode)?]
            .concat();
        let label = label!(name, window = &window, ceil_mode = options.ceil_mode);
        composite(label, &[x], |v| define(&v[0].widen()?, &window, &shape)?.cast(dtype))
    })
}

fn pool(kind: PoolKind, window: &Arc<Window>, inputs: &[&Value], shape: &[Size]) -> Result<Value> {
    apply_as(
        KernelOp::Pool(Pool { kind, window: window.clone() }).into(),
        inputs,
        shape,
        inputs[0].dtype,
    )
}

impl Rules for Pool {
    fn derivative(&self, d: &Derivative, wanted: &[bool]) -> Result<Vec<Option<Value>>> {
        let transposed = match self.kind {
            PoolKind::Max => PoolKind::MaxGrad,
            PoolKind::MaxGrad => PoolKind::Max,
            PoolKind::Sum => PoolKind::SumGrad,
            PoolKind::SumGrad => PoolKind::Sum,
        };
        let inputs: Vec<_> = [d.cotangent()].into_iter().chain(d.inputs.get(1)).collect();
        // The second input only chooses the taps.
        let gradient = || pool(transposed, &self.window, &inputs, d.inputs[0].sizes());
        by_input(wanted, |input| (input == 0).then(gradient).transpose())
    }

    fn batch(&self, b: &Operands) -> Result<Vec<Value>> {
        let inputs = b.all_whole()?.iter().map(|x| x.fold_into(0)).collect::<Result<Vec<_>>>()?;
        let shape = [&[b.size * b.shape[1]], &b.shape[2..]].concat();
        Ok(vec![
            pool(self.kind, &self.window, &Vec::from_iter(&inputs), &shape)?.reshape(&b.shape)?,
        ])
    }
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
            let [size, stride, padding] =
                [window.size[d], window.stride[d], window.padding[d]].map(Size::from);
            let (input, margin) =
                (x.sizes()[2 + d], if count_include_pad { padding } else { Size::ZERO });
            let start = positions(&sums, 2 + d)?.mul(stride)?.sub(padding)?;
            let end = binary::minimum((&start.add(size)?).into(), (input + margin).into())?;
            count = count.mul(&end.sub(&binary::maximum((&start).into(), (-margin).into())?)?)?;
        }
        sums.div(&count)
    })
}
