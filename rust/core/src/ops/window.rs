//! The arguments that convolution and pooling share.

use burnish_ir::{Dims, Result, Tuple, Window, bail};

use crate::Value;

const MAX_SETTING: i64 = Window::MAX_SETTING as i64;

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
        return y.reshape(&y.sizes()[1..]);
    }
    if x.rank() != axes + 2 {
        bail!(
            Shape,
            "expected an input of (batch, channels) and {axes} spatial axes, with or without the \
             batch, got {}",
            Tuple(x.sizes());
            shape = x.sizes()
        );
    }
    f(x)
}
