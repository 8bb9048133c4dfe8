"""The losses that the core does not have. None broadcasts its target."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from burnish import _core
from burnish._array.common import (
    cast,
    check_choice,
    check_integers,
    check_rank,
    compiled,
    tensor,
    tensors,
    widened,
)
from burnish._base import _arguments
from burnish._base._sizes import stretches
from burnish._core import DType, Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError
from burnish.nn._common import check_floats, check_shapes, narrowed, operands
from burnish.nn.functional._activations import log_sigmoid, soft_relu

if TYPE_CHECKING:
    from burnish._core import _Reduction, _TensorLike

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "nll_loss",
    "smooth_l1_loss",
]

REDUCTIONS = ("mean", "sum", "none")


def _pair(input: _TensorLike, target: _TensorLike) -> tuple[Tensor, Tensor, DType]:
    """Return both in at least float32, and the dtype that they promote to."""
    x, y = tensors(input, target)
    if x.shape != y.shape:
        raise ShapeError(
            "",
            f"the input has shape {x.shape} but the target has {y.shape}; a loss never "
            "broadcasts, so reshape one",
            {"input": x.shape, "target": y.shape},
        )
    kinds = x.dtype.kind + y.dtype.kind
    if "c" in kinds:
        reason = f"expected real tensors, got {x.dtype.name} and {y.dtype.name}"
        raise DTypeError("", reason, {"input": x.dtype, "target": y.dtype})
    dtype = _core.result_type(x, y) if "f" in kinds else _core.float32
    wide = dtype if dtype.itemsize > 2 else _core.float32
    return cast(x, wide), cast(y, wide), dtype


def _factor(name: str, given: _TensorLike, x: Tensor) -> Tensor:
    """Return weights that broadcast to the input's shape without enlarging it."""
    factor = tensor(given, x.device)
    sizes = zip(reversed(factor.shape), reversed(x.shape), strict=False)
    if factor.ndim > x.ndim or not all(stretches(size, full) for size, full in sizes):
        reason = f"expected a {name} that broadcasts to {x.shape}, got shape {factor.shape}"
        raise ShapeError("", reason, {"input": x.shape, name: factor.shape})
    return cast(factor, x.dtype)


def _reduced(losses: Tensor, reduction: str, dtype: DType) -> Tensor:
    check_choice("reduction", reduction, REDUCTIONS)
    if reduction != "none":
        losses = losses.mean() if reduction == "mean" else losses.sum()
    return narrowed(losses, dtype)


@compiled
def l1_loss(input: _TensorLike, target: _TensorLike, *, reduction: _Reduction = "mean") -> Tensor:
    """The mean absolute difference.

    >>> nn.functional.l1_loss([1.0, 2.0], [1.0, 5.0]).item()
    1.5
    """
    x, y, dtype = _pair(input, target)
    return _reduced(abs(x - y), reduction, dtype)


def _huber(error: Tensor, delta: float) -> Tensor:
    is_small = abs(error) < delta
    # The square of a large error could overflow, and spoil the gradient of the other branch.
    small = _core.where(is_small, error, 0.0)
    return _core.where(is_small, 0.5 * small * small, delta * (abs(error) - 0.5 * delta))


def check_delta(op: str, delta: float) -> float:
    """Return the `delta` of a Huber loss, which must be positive."""
    if _arguments.real(op, "delta", delta) == 0:
        raise ArgumentError(op, "delta must be positive, got 0; use l1_loss", {"delta": delta})
    return float(delta)


@compiled
def huber_loss(
    input: _TensorLike, target: _TensorLike, reduction: _Reduction = "mean", delta: float = 1.0
) -> Tensor:
    """Half the squared difference up to `delta`, and a line of slope `delta` beyond it.

    >>> nn.functional.huber_loss([0.0, 0.0], [0.5, 3.0], reduction="none").tolist()
    [0.125, 2.5]
    """
    x, y, dtype = _pair(input, target)
    return _reduced(_huber(x - y, check_delta("huber_loss", delta)), reduction, dtype)


@compiled
def smooth_l1_loss(
    input: _TensorLike, target: _TensorLike, *, reduction: _Reduction = "mean", beta: float = 1.0
) -> Tensor:
    """The Huber loss with `delta=beta`, divided by `beta`. At `beta=0` it is `l1_loss`.

    >>> nn.functional.smooth_l1_loss([0.0, 0.0], [1.0, 3.0], reduction="none", beta=2).tolist()
    [0.25, 2.0]
    """
    beta = _arguments.real("smooth_l1_loss", "beta", beta)
    x, y, dtype = _pair(input, target)
    return _reduced(_huber(x - y, beta) / beta if beta else abs(x - y), reduction, dtype)


@compiled
def binary_cross_entropy(
    input: _TensorLike,
    target: _TensorLike,
    weight: _TensorLike | None = None,
    *,
    reduction: _Reduction = "mean",
) -> Tensor:
    """The cross-entropy of probabilities with targets from 0 to 1. Logarithms stop at -100.

    A probability or a target outside [0, 1] raises. NaN gives NaN.

    >>> nn.functional.binary_cross_entropy([0.0, 1.0], [1.0, 1.0], reduction="none").tolist()
    [100.0, 0.0]
    """
    p, y, dtype = _pair(input, target)
    zero = _core.require(
        "binary_cross_entropy",
        ~((p < 0) | (p > 1) | (y < 0) | (y > 1)).any(),
        "expected probabilities and targets from 0 to 1, got some outside; for logits use "
        "binary_cross_entropy_with_logits",
    )
    y = y + zero
    # The derivative is (p - y) / max(p * (1 - p), 1e-12), as in PyTorch. Where that floor applies,
    # the logarithms are constants, and a term whose value is zero carries the derivative.
    fixed = _core.stop_gradient(p)
    is_edge = fixed * (1 - fixed) < 1e-12
    inner = _core.where(is_edge, fixed, p)
    log_yes, log_no = (
        _core.where(is_edge, _core.maximum(_core.stop_gradient(log), -100.0), log)
        for log in (_core.log(inner), _core.log1p(-inner))
    )
    derivative = _core.where(is_edge, (fixed - y) * 1e12, 0.0)
    losses = derivative * (p - fixed) - y * log_yes - (1 - y) * log_no
    if weight is not None:
        losses = losses * _factor("weight", weight, p)
    return _reduced(losses, reduction, dtype)


@compiled
def binary_cross_entropy_with_logits(
    input: _TensorLike,
    target: _TensorLike,
    weight: _TensorLike | None = None,
    *,
    reduction: _Reduction = "mean",
    pos_weight: _TensorLike | None = None,
) -> Tensor:
    """The cross-entropy of `sigmoid(input)` with targets from 0 to 1, without overflow.

    `weight` scales each loss and `pos_weight` its positive term. Both broadcast to the input.

    >>> nn.functional.binary_cross_entropy_with_logits([100.0, 100.0], [1.0, 0.0]).item()
    50.0
    """
    x, y, dtype = _pair(input, target)
    positive = y if pos_weight is None else y * _factor("pos_weight", pos_weight, x)
    losses = (1 - y) * soft_relu(x) - positive * log_sigmoid(x)
    if weight is not None:
        losses = losses * _factor("weight", weight, x)
    return _reduced(losses, reduction, dtype)


@compiled
def nll_loss(
    input: _TensorLike,
    target: _TensorLike,
    weight: _TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: _Reduction = "mean",
) -> Tensor:
    """Minus the log-probabilities `(batch, classes, ..)` at the class indices `(batch, ..)`.

    `weight` has one entry for each class, and a mean divides by the sum of those that are used.

    >>> nn.functional.nll_loss([[-1.0, -2.0], [-3.0, -4.0]], [1, 0]).item()
    2.5
    """
    check_choice("reduction", reduction, REDUCTIONS)
    ignore_index = _arguments.integer("nll_loss", "ignore_index", ignore_index)
    x, labels = tensors(input, target)
    _, (weights,) = operands(x, weight)
    check_floats(x)
    check_rank(x, 1, name="log-probabilities")
    check_integers(labels, "class indices")
    axis = min(x.ndim - 1, 1)
    check_shapes(x.shape[:axis] + x.shape[axis + 1 :], target=labels)
    check_shapes((x.shape[axis],), weight=weights)

    labels = cast(labels, _core.int64)
    is_counted = labels != ignore_index
    classes = _core.arange(x.shape[axis], device=x.device)
    # Looking each label up refuses the negative ones, which indexing would count from the end.
    labels = _core.lookup("nll_loss", classes, _core.where(is_counted, labels, 0))
    picked = widened(_core.take_along_axis(x, _core.expand_dims(labels, axis), axis).squeeze(axis))
    shares = cast(is_counted, picked.dtype)
    if weights is not None:
        shares = shares * cast(weights, picked.dtype).take(labels)
    losses = _core.where(is_counted, -picked, 0.0) * shares
    if reduction == "mean":
        return narrowed(losses.sum() / shares.sum(), x.dtype)
    return _reduced(losses, reduction, x.dtype)


@compiled
def kl_div(
    input: _TensorLike,
    target: _TensorLike,
    *,
    reduction: _Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)`, for an input of log-probabilities.

    "batchmean" divides the sum by the size of the first axis, which gives the mean divergence.

    >>> nn.functional.kl_div([[-2.0, -1.0]], [[1.0, 0.0]], reduction="batchmean").item()
    2.0
    """
    check_choice("reduction", reduction, (*REDUCTIONS, "batchmean"))
    x, y, dtype = _pair(input, target)
    if log_target:
        losses = _core.exp(y) * (y - x)
    else:
        losses = y * (_core.log(_core.where(y == 0, 1.0, y)) - x)
    if reduction == "batchmean":
        return narrowed(losses.sum() / (x.shape[0] if x.ndim else 1), dtype)
    return _reduced(losses, reduction, dtype)
