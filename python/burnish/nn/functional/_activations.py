"""Activations. At a corner, each has the derivative that PyTorch gives it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from burnish import _core
from burnish._array.common import (
    along,
    axis_index,
    cast,
    check_choice,
    compiled,
    inexact,
    tensor,
    tensors,
    widened,
)
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError
from burnish.nn._common import check_floats, check_shapes, number
from burnish.nn.functional._inplace import takes_inplace

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = [
    "elu",
    "gelu",
    "glu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "logsigmoid",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softplus",
    "swiglu",
    "tanh",
]


def _apply(formula: Callable[[Tensor], Tensor], input: _TensorLike) -> Tensor:
    """Work `formula` out in at least float32. Integers give float32."""
    x = inexact(tensor(input))
    if x.dtype.kind == "c":
        raise DTypeError("", f"expected real numbers, got {x.dtype.name}", {"dtype": x.dtype})
    return cast(formula(widened(x)), x.dtype)


def _named(name: str, formula: Callable[[Tensor], Tensor], x: Tensor, **settings: float) -> Tensor:
    """Apply `formula`, which in a trace is a composite that an exporter may know by its name."""
    if not _core.is_tracing():
        return formula(x)
    return _core.composite(name, settings, lambda inputs: [formula(inputs[0])], [x])[0]


def _clamp(x: Tensor, low: float, high: float) -> Tensor:
    def formula(x: Tensor) -> Tensor:
        floored = _core.relu(x) if low == 0 else _core.where(x <= low, low, x)
        return _core.where(floored >= high, high, floored)

    return _named("clamp", formula, x, low=low, high=high)


def _elu(x: Tensor, alpha: float) -> Tensor:
    # The exponential of a large input would overflow, and spoil the other branch's gradient.
    return _core.where(x > 0, x, alpha * _core.expm1(_core.where(x > 0, 0.0, x)))


def _decay(x: Tensor) -> Tensor:
    """Return `exp(-abs(x))`, which at 0 has the derivatives of `exp(x)`."""
    return _core.exp(_core.where(x > 0, -x, x))


def soft_relu(x: Tensor) -> Tensor:
    """Return `log(1 + exp(x))`."""
    return _core.relu(x) + _core.log1p(_decay(x))


def log_sigmoid(x: Tensor) -> Tensor:
    """Return `-soft_relu(-x)`, in steps that it can share with `soft_relu(x)`."""
    return _core.where(x > 0, 0.0, x) - _core.log1p(_decay(x))


def _mish(x: Tensor) -> Tensor:
    # With e = exp(x), the tanh is (e * e + 2 * e) / (e * e + 2 * e + 2). For a positive x, both
    # sides are divided by e * e.
    decay = _decay(x)
    above = _core.where(x > 0, 2 * decay + 1, decay * (decay + 2))
    return x * (above / (above + _core.where(x > 0, 2 * decay * decay, 2.0)))


@takes_inplace
def relu(input: _TensorLike, inplace: bool = False) -> Tensor:
    """`max(x, 0)`. Here and elsewhere, `inplace` assigns the result to `input` and returns that.

    >>> nn.functional.relu([-1.0, 2.0]).tolist()
    [0.0, 2.0]
    """
    return _core.relu(input)


@takes_inplace
@compiled
def relu6(input: _TensorLike, inplace: bool = False) -> Tensor:
    """`min(max(x, 0), 6)`.

    >>> nn.functional.relu6([-1.0, 2.0, 7.0]).tolist()
    [0.0, 2.0, 6.0]
    """
    return _apply(lambda x: _clamp(x, 0.0, 6.0), input)


@takes_inplace
@compiled
def leaky_relu(input: _TensorLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere.

    >>> nn.functional.leaky_relu([-2.0, 2.0], 0.25).tolist()
    [-0.5, 2.0]
    """
    slope = number("leaky_relu", "negative_slope", negative_slope)

    def formula(x: Tensor) -> Tensor:
        return _core.where(x > 0, x, slope * x)

    return _apply(lambda x: _named("leaky_relu", formula, x, slope=slope), input)


@compiled
def prelu(input: _TensorLike, weight: _TensorLike) -> Tensor:
    """`leaky_relu` with a tensor of slopes: one, or one for each channel on axis 1.

    >>> nn.functional.prelu([[-2.0, -2.0]], [0.5, 0.25]).tolist()
    [[-1.0, -0.5]]
    """
    x, slopes = tensors(input, weight)
    check_floats(x, weight=slopes)
    if slopes.size == 1 and slopes.ndim <= 1:
        slopes = slopes.reshape(())
    elif x.ndim > 1 and slopes.shape == x.shape[1:2]:
        slopes = slopes.reshape(slopes.shape + (1,) * (x.ndim - 2))
    else:
        reason = f"expected one slope, or one for each channel on axis 1 of {x.shape}, got shape"
        raise ShapeError("", f"{reason} {slopes.shape}", {"input": x.shape, "weight": slopes.shape})
    return cast(_core.where(x > 0, x, slopes * x), x.dtype)


@takes_inplace
@compiled
def elu(input: _TensorLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    >>> nn.functional.elu([-100.0, 2.0]).tolist()
    [-1.0, 2.0]
    """
    alpha = number("elu", "alpha", alpha)
    return _apply(lambda x: _elu(x, alpha), input)


@takes_inplace
@compiled
def selu(input: _TensorLike, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1.

    >>> round(nn.functional.selu(1.0).item(), 4)
    1.0507
    """
    return _apply(lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772), input)


@compiled
def gelu(input: _TensorLike, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x` times the normal distribution function at `x`, or its approximation by `tanh`.

    >>> round(nn.functional.gelu(1.0).item(), 4)
    0.8413
    """
    check_choice("approximate", approximate, ("none", "tanh"))
    return _core.gelu(input, approximate == "tanh")


@takes_inplace
def silu(input: _TensorLike, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`.

    >>> round(nn.functional.silu(1.0).item(), 4)
    0.7311
    """
    return _core.silu(input)


@takes_inplace
@compiled
def mish(input: _TensorLike, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`.

    >>> round(nn.functional.mish(1.0).item(), 4)
    0.8651
    """
    return _apply(_mish, input)


@compiled
def softplus(input: _TensorLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` is above `threshold`.

    >>> [round(y, 4) for y in nn.functional.softplus([0.0, 1000.0]).tolist()]
    [0.6931, 1000.0]
    """
    beta, threshold = number("softplus", "beta", beta), number("softplus", "threshold", threshold)
    if beta == 0:
        raise ArgumentError("", "beta must not be 0", {"beta": beta})

    def formula(x: Tensor) -> Tensor:
        scaled = x * beta
        return _core.where(scaled > threshold, x, soft_relu(scaled) / beta)

    return _apply(formula, input)


def sigmoid(input: _TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`.

    >>> nn.functional.sigmoid([0.0, 100.0]).tolist()
    [0.5, 1.0]
    """
    return _core.sigmoid(input)


def tanh(input: _TensorLike) -> Tensor:
    """The hyperbolic tangent.

    >>> nn.functional.tanh([0.0, 100.0]).tolist()
    [0.0, 1.0]
    """
    return _core.tanh(input)


@compiled
def logsigmoid(input: _TensorLike) -> Tensor:
    """`log(sigmoid(x))`, without underflow.

    >>> nn.functional.logsigmoid([-1000.0]).tolist()
    [-1000.0]
    """
    return _apply(log_sigmoid, input)


@takes_inplace
@compiled
def hardtanh(
    input: _TensorLike, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`x`, held between `min_val` and `max_val`.

    >>> nn.functional.hardtanh([-3.0, 0.5, 3.0]).tolist()
    [-1.0, 0.5, 1.0]
    """
    low, high = bounds("hardtanh", min_val, max_val)
    return _apply(lambda x: _clamp(x, low, high), input)


def bounds(op: str, min_val: float, max_val: float) -> tuple[float, float]:
    """Return the bounds of a `hardtanh`, which must be in order."""
    low, high = number(op, "min_val", min_val), number(op, "max_val", max_val)
    if low > high:
        reason = f"min_val must not be above max_val, got {low} and {high}"
        raise ArgumentError(op, reason, {"min_val": low, "max_val": high})
    return low, high


@takes_inplace
@compiled
def hardsigmoid(input: _TensorLike, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`.

    >>> nn.functional.hardsigmoid([-4.0, 0.0, 4.0]).tolist()
    [0.0, 0.5, 1.0]
    """
    return _apply(lambda x: _clamp(x + 3, 0.0, 6.0) / 6, input)


@takes_inplace
@compiled
def hardswish(input: _TensorLike, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`.

    >>> nn.functional.hardswish([-1.5, 4.0]).tolist()
    [-0.375, 4.0]
    """
    return _apply(lambda x: x * (_clamp(x + 3, 0.0, 6.0) / 6), input)


@compiled
def glu(input: _TensorLike, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second half.

    >>> nn.functional.glu([4.0, 6.0, 0.0, 0.0]).tolist()
    [2.0, 3.0]
    """

    def formula(x: Tensor) -> Tensor:
        axis = axis_index(dim, x.ndim)
        half, odd = divmod(x.shape[axis], 2)
        if odd:
            reason = f"expected an even size on axis {dim}, got shape {x.shape}"
            raise ShapeError("", reason, {"shape": x.shape, "dim": dim})
        return x[along(axis, slice(half))] * _core.sigmoid(x[along(axis, slice(half, None))])

    return _apply(formula, input)


@compiled
def swiglu(gate: _TensorLike, value: _TensorLike) -> Tensor:
    """`silu(gate) * value`, for two tensors of one shape.

    >>> nn.functional.swiglu([0.0, 100.0], [3.0, 2.0]).tolist()
    [0.0, 200.0]
    """
    x, y = tensors(gate, value)
    check_floats(x, value=y)
    check_shapes(x.shape, value=y)
    return _core.silu(x) * y
