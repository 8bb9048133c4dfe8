//! Convolution.

use std::sync::Arc;

use burnish_ir::{Conv, ConvKind, Dims, Prim, Result, Tuple, Window, bail};

use super::Derivative;
use super::matmul::check_bias;
use super::promote::layer_factors;
use super::window::{batched, output_sizes, per_axis, settings};
use crate::batch::Operands;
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

/// The convolution that the options describe, and its padding at the far end of each axis.
fn describe(
    axes: usize,
    weight: &Value,
    channels: &str,
    options: &ConvOptions,
) -> Result<(Arc<Conv>, Dims)> {
    if weight.rank() != axes + 2 {
        bail!(
            Shape,
            "expected a weight of {channels} and {axes} spatial axes, got {}",
            Tuple(weight.shape());
            weight = weight.shape()
        );
    }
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
    Ok((Arc::new(Conv { window, groups, precision }), after))
}

/// Checks that `weight` splits into `groups`, and that an `x` of a valid rank has `channels`.
fn check_channels(
    x: &Value,
    axes: usize,
    weight: &Value,
    groups: usize,
    channels: usize,
) -> Result<()> {
    let of_weight = Tuple(weight.shape());
    if !weight.shape()[0].is_multiple_of(groups) {
        bail!(
            Shape,
            "expected a weight whose first size is a multiple of the {groups} groups, got {of_weight}";
            weight = weight.shape(), groups = groups
        );
    }
    match x.rank().checked_sub(axes + 1) {
        Some(axis @ (0 | 1)) if x.shape()[axis] != channels => bail!(
            Shape,
            "a weight of {of_weight}{} takes {channels} input channels, and the input {} has {} on \
             axis {axis}; its axes are {}channels and then {axes} spatial ones",
            if groups > 1 { format!(" in {groups} groups") } else { String::new() },
            Tuple(x.shape()), x.shape()[axis], ["the ", "the batch, the "][axis];
            input = x.shape(), weight = weight.shape(), groups = groups
        ),
        _ => Ok(()),
    }
}

/// PyTorch's convolution, which is a cross-correlation, over `axes` spatial axes.
pub fn conv(
    axes: usize,
    x: &Value,
    weight: &Value,
    bias: Option<&Value>,
    options: &ConvOptions,
) -> Result<Value> {
    let (x, weight, bias) = &layer_factors(x, weight, bias)?;
    let (dtype, bias) = (x.dtype, bias.as_ref());
    let (conv, after) = describe(axes, weight, "(out, in / groups)", options)?;
    let Conv { groups, precision, .. } = *conv;
    check_bias(bias, weight.shape()[0])?;
    check_channels(x, axes, weight, groups, weight.shape()[1].saturating_mul(groups))?;
    batched(x, axes, |x| {
        let (channels, outputs) = (x.shape()[1], weight.shape()[0]);
        let shape =
            [&[x.shape()[0], outputs], &output_sizes(x.shape(), &conv.window, &after, false)?[..]]
                .concat();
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

/// PyTorch's transposed convolution. `extra` lengthens the output at the far end of each axis.
pub fn conv_transpose(
    axes: usize,
    x: &Value,
    weight: &Value,
    bias: Option<&Value>,
    options: &ConvOptions,
    extra: &[i64],
) -> Result<Value> {
    let (x, weight, bias) = &layer_factors(x, weight, bias)?;
    let (dtype, bias) = (x.dtype, bias.as_ref());
    let (conv, _) = describe(axes, weight, "(in, out / groups)", options)?;
    let Conv { window: Window { size, stride, dilation, padding }, groups, precision } = &*conv;
    let (outputs, extra) =
        (weight.shape()[1].saturating_mul(*groups), per_axis("output_padding", extra, axes, 0)?);
    check_bias(bias, outputs)?;
    if (0..axes).any(|d| extra[d] >= stride[d].max(dilation[d])) {
        bail!(
            Argument,
            "output_padding must be less than the stride or the dilation, got {}",
            Tuple(&extra)
        );
    }
    check_channels(x, axes, weight, *groups, weight.shape()[0])?;
    batched(x, axes, |x| {
        let channels = x.shape()[1];
        let (mut shape, mut padded) =
            (vec![x.shape()[0], outputs], vec![x.shape()[0], outputs.max(channels)]);
        for d in 0..axes {
            let spans = [(x.shape()[2 + d], stride[d]), (size[d], dilation[d])];
            let spans =
                spans.map(|(count, step)| count.checked_sub(1).map(|n| n.saturating_mul(step)));
            let full = spans[0]
                .zip(spans[1])
                .map(|(a, b)| a.saturating_add(b).saturating_add(1 + extra[d]));
            let Some(full) = full.filter(|&full| full > 2 * padding[d]) else {
                bail!(
                    Shape,
                    "an input of {} and a window of {} leave no output with padding {}",
                    Tuple(&x.shape()[2..]), Tuple(size), Tuple(padding);
                    shape = x.shape(), window = size
                );
            };
            shape.push(full - 2 * padding[d]);
            padded.push(full.saturating_mul(2));
        }
        check_shape(&padded)?;
        let inputs: Vec<_> = [x, weight].into_iter().chain(bias).collect();
        let settings =
            settings(&conv.window, &[&extra[..], &[*groups, *precision as usize]].concat());
        fused("conv_transpose", &settings, &inputs, |v| {
            let y = convolve(ConvKind::InputGrad, &conv, &v[0].widen()?, &v[1].widen()?, &shape)?;
            v.get(2).map_or(Ok(y.clone()), |bias| y.add(&bias.along(y.rank(), 1)?))?.cast(dtype)
        })
    })
}

/// With one weight, the examples join the batch axis. Otherwise each has groups of its own.
pub(super) fn batch(kind: ConvKind, conv: &Arc<Conv>, b: &Operands) -> Result<Value> {
    let folded = |axis: usize| {
        let mut shape = b.shape[1..].to_vec();
        shape[axis] *= b.size;
        shape
    };
    if kind != ConvKind::WeightGrad && !b.batched[1] {
        return convolve(kind, conv, &b.inputs[0].fold_into(0)?, &b.inputs[1], &folded(0))?
            .reshape(&b.shape);
    }
    let grouped = Arc::new(Conv { groups: conv.groups * b.size, ..(**conv).clone() });
    let (second, out) = if kind == ConvKind::WeightGrad { (1, 0) } else { (0, 1) };
    let (x, y) = (b.whole(0)?.fold_into(1)?, b.whole(1)?.fold_into(second)?);
    convolve(kind, &grouped, &x, &y, &folded(out))?.pull_out(out, &b.shape)
}

fn convolve(
    kind: ConvKind,
    conv: &Arc<Conv>,
    a: &Value,
    b: &Value,
    shape: &[usize],
) -> Result<Value> {
    check_phases(kind, &conv.window)?;
    apply(Prim::Conv(kind, conv.clone()), &[a, b], shape, a.dtype)
}

/// The CPU plans a product for each position within a stride that some tap reaches.
pub(crate) fn check_phases(kind: ConvKind, window: &Window) -> Result<()> {
    const MAX_PHASES: usize = 1 << 16;
    let each = window.size.iter().zip(&window.stride).map(|(size, stride)| *size.min(stride));
    if kind == ConvKind::InputGrad && each.fold(1, usize::saturating_mul) > MAX_PHASES {
        bail!(
            Argument,
            "in a transposed convolution or an input's gradient, a window and its stride may share \
             at most {MAX_PHASES} positions, got {} and {}",
            Tuple(&window.size),
            Tuple(&window.stride)
        );
    }
    Ok(())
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
