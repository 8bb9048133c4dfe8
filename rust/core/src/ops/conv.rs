//! Convolution.

use std::sync::Arc;

use burnish_ir::{Conv, ConvKind, Dims, Prim, Result, Tuple, Window, bail};

use super::Derivative;
use super::matmul::check_bias;
use super::promote::layer_dtype;
use super::window::{batched, output_sizes, per_axis, settings};
use crate::dispatch::{apply, fused};
use crate::value::check_shape;
use crate::{Value, precision};

pub enum Padding<'a> {
    /// Zeros on both sides of each axis.
    Each(&'a [i64]),
    /// As much as keeps the size. An odd amount puts the extra zero at the end.
    Same,
}

/// Each list has one number, or one for each spatial axis.
pub struct ConvOptions<'a> {
    pub stride: &'a [i64],
    pub padding: Padding<'a>,
    pub dilation: &'a [i64],
    pub groups: i64,
}

/// PyTorch's convolution, which is a cross-correlation, over `axes` spatial axes.
pub fn conv(
    axes: usize,
    x: &Value,
    weight: &Value,
    bias: Option<&Value>,
    options: &ConvOptions,
) -> Result<Value> {
    let dtype = layer_dtype(x, &[Some(weight), bias])?;
    if weight.rank() != axes + 2 {
        bail!(
            Shape,
            "expected a weight of (out, in / groups) and {axes} spatial axes, got {}",
            Tuple(weight.shape());
            weight = weight.shape()
        );
    }
    check_bias(bias, weight)?;
    let size = Dims::from_slice(&weight.shape()[2..]);
    let stride = per_axis("stride", options.stride, axes, 1)?;
    let dilation = per_axis("dilation", options.dilation, axes, 1)?;
    let groups = per_axis("groups", &[options.groups], 1, 1)?[0];
    let (padding, after): (Dims, Dims) = match options.padding {
        Padding::Each(padding) => {
            per_axis("padding", padding, axes, 0)?.into_iter().map(|n| (n, n)).unzip()
        }
        Padding::Same if stride.iter().any(|&step| step != 1) => {
            bail!(Argument, "padding=\"same\" needs a stride of 1, got {}", Tuple(&stride))
        }
        Padding::Same => {
            let totals = size
                .iter()
                .zip(&dilation)
                .map(|(size, dilation)| size.saturating_sub(1) * dilation);
            totals.map(|total| (total / 2, total - total / 2)).unzip()
        }
    };
    let (window, precision) =
        (Window { size, stride, dilation, padding }, precision::current().conv);
    let conv = Arc::new(Conv { window, groups, precision });

    batched(x, axes, |x| {
        let (channels, outputs) = (x.shape()[1], weight.shape()[0]);
        if weight.shape()[1].checked_mul(groups) != Some(channels) || outputs % groups != 0 {
            bail!(
                Shape,
                "a weight of {} in {groups} group(s) takes {} input channels and makes a multiple \
                 of {groups}; the input {} has {channels}",
                Tuple(weight.shape()), weight.shape()[1].saturating_mul(groups), Tuple(x.shape());
                input = x.shape(), weight = weight.shape(), groups = groups
            );
        }
        let shape =
            [&[x.shape()[0], outputs], &output_sizes(x, &conv.window, &after, false)?[..]].concat();
        // A backend may pad the input, or in the other direction the output, by the window's reach.
        let padded = (0..axes).map(|d| 2 * (x.shape()[2 + d] + conv.window.padding[d] + after[d]));
        check_shape(
            &[x.shape()[0], channels.max(outputs)].into_iter().chain(padded).collect::<Dims>(),
        )?;
        let inputs: Vec<_> = [x, weight].into_iter().chain(bias).collect();
        fused(
            "conv",
            &settings(&conv.window, &[&after[..], &[groups, precision as usize]].concat()),
            &inputs,
            |v| {
                let y = convolve(ConvKind::Forward, &conv, &v[0].widen()?, &v[1].widen()?, &shape)?;
                v.get(2).map_or(Ok(y.clone()), |bias| y.add(&bias.along(y.rank(), 1)?))?.cast(dtype)
            },
        )
    })
}

fn convolve(
    kind: ConvKind,
    conv: &Arc<Conv>,
    a: &Value,
    b: &Value,
    shape: &[usize],
) -> Result<Value> {
    apply(Prim::Conv(kind, conv.clone()), &[a, b], shape, a.dtype)
}

/// Each kind is the derivative of `sum(g * forward(x, w))` by one of `g`, `x` and `w`. So an
/// input's gradient is the kind that makes that input, with the cotangent in the place of the
/// output.
pub(super) fn derivative(
    kind: ConvKind,
    conv: &Arc<Conv>,
    d: &Derivative,
    input: usize,
) -> Result<Value> {
    let (a, b, c) = (&d.inputs[0], &d.inputs[1], d.cotangent);
    let (kind, first, second) = match (kind, input) {
        (ConvKind::Forward, 0) => (ConvKind::InputGrad, c, b),
        (ConvKind::Forward, _) => (ConvKind::WeightGrad, a, c),
        (ConvKind::InputGrad, 0) => (ConvKind::Forward, c, b),
        (ConvKind::InputGrad, _) => (ConvKind::WeightGrad, c, a),
        (ConvKind::WeightGrad, 0) => (ConvKind::InputGrad, b, c),
        (ConvKind::WeightGrad, _) => (ConvKind::Forward, a, c),
    };
    convolve(kind, conv, first, second, d.inputs[input].shape())
}
