//! The arguments that convolution and pooling share.

use burnish_ir::{Dims, Result, Tuple, Window, bail};

use crate::Value;

/// Far beyond any real window, and small enough that offsets cannot overflow.
pub(crate) const MAX_SETTING: i64 = 1 << 20;

/// A setting given once or for each of `axes` spatial axes, none below `least`.
pub(super) fn per_axis(name: &str, given: &[i64], axes: usize, least: i64) -> Result<Dims> {
    if ![1, axes].contains(&given.len()) || given.iter().any(|n| !(least..=MAX_SETTING).contains(n))
    {
        bail!(
            Argument,
            "expected {name} to be one integer or {axes}, from {least} to {MAX_SETTING}, got {}",
            Tuple(given);
            argument = name.to_owned()
        );
    }
    Ok(given.iter().cycle().take(axes).map(|&n| n as usize).collect())
}

/// Runs `f` on `x` as `(batch, channels, spatial..)`. As in PyTorch, the batch axis may be left
/// out.
pub(super) fn batched(
    x: &Value,
    axes: usize,
    f: impl FnOnce(&Value) -> Result<Value>,
) -> Result<Value> {
    if x.rank() == axes + 1 {
        let y = f(&x.unsqueeze(0)?)?;
        return y.reshape(&y.shape()[1..]);
    }
    if x.rank() != axes + 2 {
        bail!(
            Shape,
            "expected an input of (batch, channels) and {axes} spatial axes, with or without the \
             batch, got {}",
            Tuple(x.shape());
            shape = x.shape()
        );
    }
    f(x)
}

/// The output's spatial sizes, with `after` as the padding at the far end. With `ceil`, a last
/// window that hangs over the end counts, unless it would start in the padding.
pub(crate) fn output_sizes(
    shape: &[usize],
    window: &Window,
    after: &[usize],
    ceil: bool,
) -> Result<Dims> {
    let size = |d: usize| {
        let (input, stride) = (shape[2 + d], window.stride[d]);
        let reach = window.size[d].saturating_sub(1) * window.dilation[d] + 1;
        let padded = input + window.padding[d] + after[d] + if ceil { stride - 1 } else { 0 };
        if input == 0 || window.size[d] == 0 || padded < reach {
            bail!(
                Shape,
                "a window of {} with dilation {} does not fit an input of {} with padding {}",
                Tuple(&window.size), Tuple(&window.dilation), Tuple(&shape[2..]),
                Tuple(&window.padding);
                shape = shape, window = &window.size
            );
        }
        let steps = (padded - reach) / stride;
        Ok(if ceil && steps * stride >= input + window.padding[d] { steps } else { steps + 1 })
    };
    (0..window.size.len()).map(size).collect()
}

/// What tells apart the compiled programs of one windowed operation.
pub(super) fn settings(window: &Window, rest: &[usize]) -> Vec<u64> {
    let Window { size, stride, dilation, padding } = window;
    [size, stride, dilation, padding].into_iter().flatten().chain(rest).map(|&n| n as u64).collect()
}
