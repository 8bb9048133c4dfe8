"""Normalisation. Each function works in at least float32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from burnish import _core
from burnish._array.common import (
    axis_index,
    axis_indices,
    cast,
    check_rank,
    compiled,
    compiled_into,
    operation,
    tensor,
    tensors,
    widened,
)
from burnish._array.shapes import broadcast_shapes
from burnish._base import _arguments
from burnish._base._sizes import larger
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish.nn._common import check_floats, check_shapes, narrowed, number, operands

if TYPE_CHECKING:
    from burnish._core import _Ints, _TensorLike

__all__ = [
    "batch_norm",
    "cosine_similarity",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "normalize",
    "rms_norm",
]


def trailing_shape(op: str, given: int | Sequence[int]) -> tuple[int, ...]:
    """Return a `normalized_shape` as a tuple."""
    sizes = given if isinstance(given, Sequence) else (given,)
    if not sizes:
        raise ArgumentError(op, "normalized_shape must have at least one size, got none")
    return tuple(_arguments.integer(op, "normalized_shape", size, low=0) for size in sizes)


def _trailing_axes(x: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    if x.shape[-len(shape) :] != shape:
        reason = f"expected an input whose shape ends in {shape}, got {x.shape}"
        raise ShapeError("", reason, {"input": x.shape, "normalized_shape": shape})
    return tuple(range(x.ndim - len(shape), x.ndim))


def _reshaped(x: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    return None if x is None else x.reshape(shape)


@compiled
def layer_norm(
    input: _TensorLike,
    normalized_shape: int | Sequence[int],
    weight: _TensorLike | None = None,
    bias: _TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Give the last axes, of `normalized_shape`, mean 0 and variance 1; then scale and shift.

    >>> nn.functional.layer_norm([[1.0, 5.0]], (2,), eps=0).tolist()
    [[-1.0, 1.0]]
    """
    shape = trailing_shape("layer_norm", normalized_shape)
    eps = _arguments.real("layer_norm", "eps", eps)
    x, (scale, shift) = operands(input, weight, bias)
    check_floats(x, weight=scale, bias=shift)
    check_shapes(shape, weight=scale, bias=shift)
    return _core.normalize(x, _trailing_axes(x, shape), scale, shift, eps, True)


@compiled
def rms_norm(
    input: _TensorLike,
    normalized_shape: int | Sequence[int],
    weight: _TensorLike | None = None,
    eps: float | None = None,
) -> Tensor:
    """Divide by the root mean square over the last axes, of `normalized_shape`; then scale.

    `eps` defaults to the machine epsilon of float32, or of float64 for such an input.

    >>> nn.functional.rms_norm([[2.0, -2.0]], (2,), eps=0).tolist()
    [[1.0, -1.0]]
    """
    shape = trailing_shape("rms_norm", normalized_shape)
    x, (scale,) = operands(input, weight)
    check_floats(x, weight=scale)
    check_shapes(shape, weight=scale)
    if eps is None:
        eps = 2.0**-52 if x.dtype == _core.float64 else 2.0**-23
    eps = _arguments.real("rms_norm", "eps", eps)
    return _core.normalize(x, _trailing_axes(x, shape), scale, None, eps, False)


@compiled
def group_norm(
    input: _TensorLike,
    num_groups: int,
    weight: _TensorLike | None = None,
    bias: _TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each group of channels in each example of `(batch, channels, ..)`.

    `weight` and `bias` have one entry for each channel.

    >>> nn.functional.group_norm([[1.0, 3.0, 8.0, 0.0]], 2, eps=0).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """
    groups = _arguments.integer("group_norm", "num_groups", num_groups, low=1)
    eps = _arguments.real("group_norm", "eps", eps)
    x, (scale, shift) = operands(input, weight, bias)
    check_floats(x, weight=scale, bias=shift)
    check_rank(x, 2, name="an input")
    channels = x.shape[1]
    if channels % groups:
        reason = f"expected a number of channels that {groups} groups divide, got shape {x.shape}"
        raise ShapeError("", reason, {"input": x.shape, "num_groups": groups})
    check_shapes((channels,), weight=scale, bias=shift)
    terms = [term for term in (scale, shift) if term is not None]

    def define(inputs: list[Tensor]) -> list[Tensor]:
        own = (None if scale is None else inputs[1], None if shift is None else inputs[-1])
        return [narrowed(_by_groups(widened(inputs[0]), groups, *own, eps), inputs[0].dtype)]

    settings = {"groups": groups, "eps": eps, "weighted": scale is not None}
    return _core.composite("group_norm", settings, define, [x, *terms])[0]


def _by_groups(
    x: Tensor, groups: int, scale: Tensor | None, shift: Tensor | None, eps: float
) -> Tensor:
    """Take each channel's moments, and pool those within groups.

    Every pass over `x` then runs along all of the channels or all of the positions, whichever lie
    side by side in memory, and never along one group's few channels.
    """
    batch, channels, *space = x.shape
    axes, count = tuple(range(2, x.ndim)), larger(math.prod(space), 1)
    each, grouped = (batch, channels) + (1,) * len(space), (batch, groups, channels // groups)
    # The result is the same for any pivot, so that needs no gradient.
    mean = x.sum(axes, keepdims=True) / count
    pivot = _core.stop_gradient(mean)
    deviations = x - pivot
    spread = (deviations * deviations).sum(axes, keepdims=True) / count
    spread = spread - (mean - pivot) * (mean - pivot)

    means = mean.reshape(grouped)
    centre = means.mean(2, keepdims=True)
    apart = means - centre
    variance = (spread.reshape(grouped) + apart * apart).mean(2, keepdims=True)
    factor = _core.broadcast_to(_core.rsqrt(variance + eps), grouped)
    if scale is not None:
        factor = factor * scale.reshape(grouped[1:])
    offset = (pivot.reshape(grouped) - centre) * factor
    if shift is not None:
        offset = offset + shift.reshape(grouped[1:])
    return deviations * factor.reshape(each) + offset.reshape(each)


@operation
def batch_norm(
    input: _TensorLike,
    running_mean: _TensorLike | None,
    running_var: _TensorLike | None,
    weight: _TensorLike | None = None,
    bias: _TensorLike | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel of `(batch, channels, ..)`; then scale and shift.

    In training it uses the batch's statistics, and assigns to the running ones a step of
    `momentum` towards them. Otherwise it uses the running ones.

    >>> mean, var = bn.zeros(1), bn.ones(1)
    >>> x = bn.asarray([[1.0], [3.0]])
    >>> nn.functional.batch_norm(x, mean, var, training=True, momentum=0.5, eps=0).tolist()
    [[-1.0], [1.0]]
    >>> mean.tolist(), var.tolist()
    ([1.0], [1.5])
    """
    found = _batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    return found[0] if len(found) == 1 else _assigned(found, running_mean, running_var)


def _assigned(found: Sequence[Tensor], running_mean: Any, running_var: Any) -> Tensor:
    """Return a norm's result, and assign the running statistics that follow it."""
    y, mean, var = found
    running_mean.assign(mean)
    running_var.assign(var)
    return y


@compiled_into(list)
def _batch_norm(
    input: _TensorLike,
    running_mean: _TensorLike | None,
    running_var: _TensorLike | None,
    weight: _TensorLike | None,
    bias: _TensorLike | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
) -> list[Tensor]:
    """Return the result, and then any new running statistics."""
    eps = _arguments.real("batch_norm", "eps", eps)
    if not isinstance(momentum, Tensor):
        momentum = _arguments.real("batch_norm", "momentum", momentum, at_most=1)
    x, (mean, var, scale, shift) = operands(input, running_mean, running_var, weight, bias)
    check_floats(x, weight=scale, bias=shift, running_mean=mean, running_var=var)
    check_rank(x, 2, name="an input")
    check_shapes(x.shape[1:2], weight=scale, bias=shift, running_mean=mean, running_var=var)
    if (mean is None) != (var is None) or (mean is None and not training):
        raise ArgumentError(
            "", "expected both running_mean and running_var, or neither and training=True"
        )
    each = (x.shape[1],) + (1,) * (x.ndim - 2)
    if mean is not None and var is not None and not training:
        factor = _core.rsqrt(widened(var) + eps)
        factor = factor if scale is None else factor * scale
        offset = -(mean * factor) if shift is None else shift - mean * factor
        return [narrowed(x * factor.reshape(each) + offset.reshape(each), x.dtype)]

    axes = (0, *range(2, x.ndim))
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        raise ShapeError(
            "",
            f"expected more than one value for each channel in training, got shape {x.shape}; "
            "use a larger batch, drop the last one, or call eval()",
            {"input": x.shape},
        )
    if mean is not running_mean or var is not running_var:
        raise TypeError("batch_norm: training assigns to the running statistics; pass tensors")
    y = _core.normalize(x, axes, _reshaped(scale, each), _reshaped(shift, each), eps, True)
    if mean is None or var is None or not count:
        return [y]
    seen = widened(_core.stop_gradient(x))
    biased = seen.var(axes)
    unbiased = biased + biased / (count - 1)
    return [y, _moved(mean, seen.mean(axes), momentum), _moved(var, unbiased, momentum)]


def _moved(running: Tensor, value: Tensor, momentum: float | Tensor) -> Tensor:
    moved = (1 - momentum) * widened(running) + momentum * value
    return _core.stop_gradient(cast(moved, running.dtype))


@operation
def instance_norm(
    input: _TensorLike,
    running_mean: _TensorLike | None = None,
    running_var: _TensorLike | None = None,
    weight: _TensorLike | None = None,
    bias: _TensorLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Standardise each channel of each example of `(batch, channels, ..)`; then scale and shift.

    Running statistics, if given, move by `momentum` towards the average of the examples' own.
    Without `use_input_stats` they are used instead, and left as they are.

    >>> nn.functional.instance_norm([[[1.0, 3.0]], [[8.0, 0.0]]], eps=0).tolist()
    [[[-1.0, 1.0]], [[1.0, -1.0]]]
    """
    found = _instance_norm(
        input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps
    )
    return found[0] if len(found) == 1 else _assigned(found, running_mean, running_var)


@compiled_into(list)
def _instance_norm(
    input: _TensorLike,
    running_mean: _TensorLike | None,
    running_var: _TensorLike | None,
    weight: _TensorLike | None,
    bias: _TensorLike | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    """Return the result, and then any new running statistics."""
    eps = _arguments.real("instance_norm", "eps", eps)
    momentum = _arguments.real("instance_norm", "momentum", momentum, at_most=1)
    x, (mean, var, scale, shift) = operands(input, running_mean, running_var, weight, bias)
    check_floats(x, weight=scale, bias=shift, running_mean=mean, running_var=var)
    check_rank(x, 3, name="an input")
    check_shapes(x.shape[1:2], weight=scale, bias=shift, running_mean=mean, running_var=var)
    if (mean is None) != (var is None) or (mean is None and not use_input_stats):
        raise ArgumentError(
            "", "expected both running_mean and running_var, or neither and use_input_stats=True"
        )
    if not use_input_stats:
        return [batch_norm(x, mean, var, scale, shift, eps=eps)]
    if math.prod(x.shape[2:]) == 1:
        reason = f"expected more than one value in each channel of an example, got shape {x.shape}"
        raise ShapeError("", reason, {"input": x.shape})
    if mean is not running_mean or var is not running_var:
        raise TypeError("instance_norm: it assigns to the running statistics; pass tensors")
    axes, each = tuple(range(2, x.ndim)), (x.shape[1],) + (1,) * (x.ndim - 2)
    # With a weight for each example, its gradient shares the sums that the input's needs.
    scale, shift = (
        None if term is None else _core.broadcast_to(term.reshape(each), (x.shape[0], *each))
        for term in (scale, shift)
    )
    y = _core.normalize(x, axes, scale, shift, eps, True)
    if mean is None or var is None or not x.size:
        return [y]
    seen = widened(_core.stop_gradient(x))
    means, variances = seen.mean(axes).mean(0), seen.var(axes, ddof=1).mean(0)
    return [y, _moved(mean, means, momentum), _moved(var, variances, momentum)]


@compiled
def normalize(input: _TensorLike, p: float = 2.0, dim: _Ints = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the `p`-norm along `dim`, or by `eps` if that is larger.

    >>> nn.functional.normalize([[1.0, -3.0], [0.0, 0.0]], p=1).tolist()
    [[0.25, -0.75], [0.0, 0.0]]
    """
    p, eps = number("normalize", "p", p), _arguments.real("normalize", "eps", eps)
    if p <= 0:
        raise ArgumentError("", f"p must be positive, got {p}", {"p": p})
    x = tensor(input)
    check_floats(x)
    axes, wide = axis_indices(dim, x.ndim), widened(x)
    if x.size == 0:
        return x.copy()
    if p == math.inf:
        norm = abs(wide).max(axes, keepdims=True)
    else:
        # The derivative of `abs` at 0 would hide the square's curvature.
        total = (wide * wide if p == 2 else _power(abs(wide), p)).sum(axes, keepdims=True)
        norm = _power(total, 1 / p)
    return narrowed(wide / _core.maximum(norm, eps), x.dtype)


@compiled
def cosine_similarity(x1: _TensorLike, x2: _TensorLike, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Return the cosine of the angle between vectors along `dim`. The two inputs broadcast.

    A length below `eps` counts as `eps`.

    >>> nn.functional.cosine_similarity([[2.0, 0.0]], [[-3.0, 0.0], [0.0, 1.0]]).tolist()
    [-1.0, 0.0]
    """
    eps = _arguments.real("cosine_similarity", "eps", eps)
    a, b = tensors(x1, x2)
    check_floats(a)
    check_floats(b)
    shape = broadcast_shapes(a.shape, b.shape)
    axis = axis_index(dim, len(shape))

    def unit(x: Tensor) -> Tensor:
        # Only `axis` is spread first, so that all pairs of n vectors take n lengths.
        own = (1,) * (len(shape) - x.ndim) + x.shape
        spread = _core.broadcast_to(widened(x), (*own[:axis], shape[axis], *own[axis + 1 :]))
        return normalize(spread, dim=axis, eps=eps)

    return narrowed((unit(a) * unit(b)).sum(axis), _core.result_type(a, b))


def _power(x: Tensor, p: float) -> Tensor:
    """Return `x ** p`, whose derivative at 0 is taken as 0 where it would be infinite."""
    return x**p if p >= 1 else _core.where(x == 0, 0.0, _core.where(x == 0, 1.0, x) ** p)
