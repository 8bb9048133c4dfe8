//! Convolution.

use std::sync::Arc;

use burnish_ir::{
    Conv, ConvKind, Dims, KernelOp, Result, Size, Sizes, Tuple, Window, bail, check_shape, examples,
};

use super::matmul::check_bias;
use super::promote::layer_factors;
use super::window::{batched, per_axis};
use super::{Derivative, Rules, by_input};
use crate::batch::Operands;
use crate::composite::{composite, label};
use crate::dispatch::apply_as;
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

/// The window that the options describe, the groups, and the padding at the far end of each axis.
fn describe(
    axes: usize,
    weight: &Value,
    channels: &str,
    options: &ConvOptions,
) -> Result<(Arc<Window>, usize, Dims)> {
    if weight.rank() != axes + 2 {
        bail!(
            Shape,
            "expected a weight of {channels} and {axes} spatial axes, got {}",
            Tuple(weight.sizes());
            weight = weight.sizes()
        );
    }
    let size = weight.sizes()[2..].iter().map(|size| size.fixed()).collect::<Dims>();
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
    Ok((Arc::new(Window { size, stride, dilation, padding }), groups, after))
}

/// Checks that `weight` splits into `groups`, and that an `x` of a valid rank has `channels`.
fn check_channels(
    x: &Value,
    axes: usize,
    weight: &Value,
    groups: usize,
    channels: Size,
) -> Result<()> {
    let of_weight = Tuple(weight.sizes());
    if weight.sizes()[0] % groups != 0 {
        bail!(
            Shape,
            "expected a weight whose first size is a multiple of the {groups} groups, got {of_weight}";
            weight = weight.sizes(), groups = groups
        );
    }
    match x.rank().checked_sub(axes + 1) {
        Some(axis @ (0 | 1)) if x.sizes()[axis] != channels => bail!(
            Shape,
            "a weight of {of_weight}{} takes {channels} input channels, and the input {} has {} on \
             axis {axis}; its axes are {}channels and then {axes} spatial ones",
            if groups > 1 { format!(" in {groups} groups") } else { String::new() },
            Tuple(x.sizes()), x.sizes()[axis], ["the ", "the batch, the "][axis];
            input = x.sizes(), weight = weight.sizes(), groups = groups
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
    let bias = bias.as_ref();
    check_forward(axes, [x, weight], bias, options, |x, window, shape| {
        layer("conv", ConvKind::Forward, window, [x, weight], bias, shape)
    })
}

/// Checks a convolution's arguments. `apply` gets a batch, the window, and the result's shape.
pub(super) fn check_forward(
    axes: usize,
    [x, weight]: [&Value; 2],
    bias: Option<&Value>,
    options: &ConvOptions,
    apply: impl FnOnce(&Value, &Arc<Window>, &[Size]) -> Result<Value>,
) -> Result<Value> {
    let (window, groups, after) = describe(axes, weight, "(out, in / groups)", options)?;
    check_bias(bias, weight.sizes()[0])?;
    check_channels(x, axes, weight, groups, weight.sizes()[1] * groups)?;
    batched(x, axes, |x| {
        let (channels, outputs) = (x.layout.shape[1], weight.sizes()[0]);
        let spatial = window.output_sizes(x.sizes(), &after, false)?;
        // A backend may pad the input, or in the other direction the output, by the window's reach.
        let padded = (0..axes).map(|d| 2 * (x.layout.shape[2 + d] + window.padding[d] + after[d]));
        let front = [x.layout.shape[0], channels.max(weight.layout.shape[0])];
        check_shape(&front.into_iter().chain(padded).collect::<Dims>())?;
        let shape = [&[x.sizes()[0], outputs], &spatial[..]].concat();
        apply(x, &window, &shape)
    })
}

/// A convolution of `shape`, with its bias.
fn layer(
    name: &'static str,
    kind: ConvKind,
    window: &Arc<Window>,
    factors: [&Value; 2],
    bias: Option<&Value>,
    shape: &[Size],
) -> Result<Value> {
    let inputs: Vec<_> = factors.into_iter().chain(bias).collect();
    composite(label!(name, window, shape), &inputs, |v| {
        let conv = Conv { kind, window: window.clone(), precision: precision::current().conv };
        let y = convolve(conv, &v[0].widen()?, &v[1].widen()?, shape)?;
        v.get(2).map_or(Ok(y.clone()), |bias| y.add(&bias.along(y.rank(), 1)?))?.cast(v[0].dtype)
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
    let bias = bias.as_ref();
    let (window, groups, _) = describe(axes, weight, "(in, out / groups)", options)?;
    let Window { size, stride, dilation, padding } = &*window;
    let (outputs, extra) =
        (weight.sizes()[1] * groups, per_axis("output_padding", extra, axes, 0)?);
    check_bias(bias, outputs)?;
    if (0..axes).any(|d| extra[d] >= stride[d].max(dilation[d])) {
        bail!(
            Argument,
            "output_padding must be less than the stride or the dilation, got {}",
            Tuple(&extra)
        );
    }
    check_channels(x, axes, weight, groups, weight.sizes()[0])?;
    batched(x, axes, |x| {
        let mut shape = Sizes::from_slice(&[x.sizes()[0], outputs]);
        let mut padded = examples(&shape);
        padded[1] = padded[1].max(x.layout.shape[1]);
        for d in 0..axes {
            let (input, reach) = (x.sizes()[2 + d], (Size::from(size[d]) - 1) * dilation[d] + 1);
            let full = (input - 1) * stride[d] + reach + extra[d];
            if input == 0 || size[d] == 0 || full <= 2 * padding[d] {
                bail!(
                    Shape,
                    "an input of {} and a window of {} leave no output with padding {}",
                    Tuple(&x.sizes()[2..]), Tuple(size), Tuple(padding);
                    shape = x.sizes(), window = size
                );
            }
            shape.push(full - 2 * padding[d]);
            padded.push(2 * full.example() as usize);
        }
        check_shape(&padded)?;
        layer("conv_transpose", ConvKind::InputGrad, &window, [x, weight], bias, &shape)
    })
}

pub(super) fn convolve(conv: Conv, a: &Value, b: &Value, shape: &[Size]) -> Result<Value> {
    conv.check_phases()?;
    apply_as(KernelOp::Conv(conv).into(), &[a, b], shape, a.dtype)
}

impl Rules for Conv {
    /// Each kind is the derivative of `sum(g * forward(x, w))` by one of `g`, `x` and `w`. So an
    /// input's gradient is the kind that makes that input, with the cotangent in the place of the
    /// output.
    fn derivative(&self, d: &Derivative, wanted: &[bool]) -> Result<Vec<Option<Value>>> {
        let (a, b, c) = (&d.inputs[0], &d.inputs[1], d.cotangent());
        by_input(wanted, |input| {
            let (kind, first, second) = match (self.kind, input) {
                (ConvKind::Forward, 0) => (ConvKind::InputGrad, c, b),
                (ConvKind::Forward, _) => (ConvKind::WeightGrad, a, c),
                (ConvKind::InputGrad, 0) => (ConvKind::Forward, c, b),
                (ConvKind::InputGrad, _) => (ConvKind::WeightGrad, c, a),
                (ConvKind::WeightGrad, 0) => (ConvKind::InputGrad, b, c),
                (ConvKind::WeightGrad, _) => (ConvKind::Forward, a, c),
            };
            let conv = Conv { kind, precision: self.precision.of_gradient(), ..self.clone() };
            convolve(conv, first, second, d.inputs[input].sizes())
        })
    }

    /// With one weight, the examples join the batch axis. Otherwise each has groups of its own.
    fn batch(&self, b: &Operands) -> Result<Vec<Value>> {
        let folded = |x: &Value, y: &Value, axis: usize| {
            let mut shape = b.shape[1..].to_vec();
            shape[axis] = shape[axis] * b.size;
            convolve(self.clone(), x, y, &shape)?.pull_out(axis, &b.shape)
        };
        let (second, out) = if self.kind == ConvKind::WeightGrad { (1, 0) } else { (0, 1) };
        Ok(vec![match self.kind != ConvKind::WeightGrad && !b.batched[1] {
            true => folded(&b.inputs[0].fold_into(0)?, &b.inputs[1], 0)?,
            false => folded(&b.whole(0)?.fold_into(1)?, &b.whole(1)?.fold_into(second)?, out)?,
        }])
    }
}
