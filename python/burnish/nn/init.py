"""PyTorch's initialisers. Each assigns to the tensor that it is given, and returns it.

A weight is `(out, in, window..)`, so its fan-in is `in * window` and its fan-out `out * window`.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from burnish import _core, linalg, random
from burnish._array.common import _UNSHARED, cast, check_choice, check_rank, is_lost, operation
from burnish._base import _arguments
from burnish._core import DType, Tensor
from burnish._errors import ArgumentError
from burnish.nn._common import check_floats, number
from burnish.nn._parameter import unrecorded

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_T = TypeVar("_T", bound=Tensor)
_F = TypeVar("_F", bound=Callable[..., Tensor])
_Fan = Literal["fan_in", "fan_out"]

_GAINS = {
    "linear": 1.0,
    **{f"{kind}{axes}d": 1.0 for kind in ("conv", "conv_transpose") for axes in (1, 2, 3)},
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def _initialiser(function: _F) -> _F:
    """As `operation`, and refuse a call whose tensor and result are both thrown away."""
    op, fill = function.__name__, operation(function)

    @functools.wraps(function)
    def run(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: expected a tensor to assign to, got {type(tensor).__name__}")
        if sys.getrefcount(tensor) <= _UNSHARED and is_lost(tensor, sys._getframe(1)):
            raise ArgumentError(
                op,
                "this write would vanish: a slice or a transpose is a new tensor, not a window "
                f"on the old one; store the result, as in x[a:b] = nn.init.{op}(x[a:b], ..)",
            )
        return fill(tensor, *args, **kwargs)

    return run  # type: ignore[return-value]


def _stream(generator: object) -> Any:
    if not isinstance(generator, random.Generator | None):
        got = type(generator).__name__
        raise TypeError(f"generator must be a bn.random.Generator or None, got {got}")
    return generator or random


def _drawn_as(tensor: Tensor) -> DType:
    check_floats(tensor)
    return _core.result_type(tensor, _core.float32)


def _assigned(tensor: _T, value: Tensor) -> _T:
    tensor.assign(unrecorded(tensor, cast(value, tensor.dtype)))
    return tensor


def _fans(tensor: Tensor) -> dict[str, int]:
    check_rank(tensor, 2, name="a weight")
    outputs, inputs, *window = tensor.shape
    # An empty weight draws nothing, so any fan above 0 will do.
    return {"fan_in": inputs * math.prod(window) or 1, "fan_out": outputs * math.prod(window) or 1}


@operation
def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that makes up for the variance that an activation takes away.

    `param` is the negative slope of "leaky_relu".

    >>> nn.init.calculate_gain("leaky_relu", 1.0)
    1.0
    """
    check_choice("nonlinearity", nonlinearity, (*_GAINS, "leaky_relu"))
    if nonlinearity != "leaky_relu":
        return _GAINS[nonlinearity]
    slope = 0.01 if param is None else number("calculate_gain", "param", param)
    return math.sqrt(2 / (1 + slope * slope))


@_initialiser
def constant_(tensor: _T, val: float) -> _T:
    """Fill with `val`.

    >>> nn.init.constant_(nn.Linear(3, 2).bias, 0.5).tolist()
    [0.5, 0.5]
    """
    return _assigned(tensor, _core.full_like(tensor, val))


@_initialiser
def zeros_(tensor: _T) -> _T:
    """Fill with 0.

    >>> nn.init.zeros_(nn.Linear(3, 2).bias).tolist()
    [0.0, 0.0]
    """
    return constant_(tensor, 0)


@_initialiser
def ones_(tensor: _T) -> _T:
    """Fill with 1.

    >>> nn.init.ones_(nn.Linear(3, 2).bias).tolist()
    [1.0, 1.0]
    """
    return constant_(tensor, 1)


@_initialiser
def eye_(tensor: _T) -> _T:
    """Fill a matrix with 1 on the diagonal and 0 elsewhere.

    >>> nn.init.eye_(nn.Linear(3, 2).weight).tolist()
    [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """
    check_rank(tensor, 2, 2)
    return _assigned(tensor, _core.eye(*tensor.shape, dtype=tensor.dtype, device=tensor.device))


@_initialiser
def uniform_(
    tensor: _T, a: float = 0.0, b: float = 1.0, generator: random.Generator | None = None
) -> _T:
    """Draw evenly from `a` up to `b`, with `generator` or else `bn.random`.

    >>> bn.all(nn.init.uniform_(bn.zeros(100), 2.0, 3.0) >= 2).item()
    True
    """
    if number("uniform_", "a", a) > number("uniform_", "b", b):
        raise ArgumentError("", f"a must not be above b, got {a} and {b}", {"a": a, "b": b})
    dtype, draw = _drawn_as(tensor), _stream(generator).uniform
    return _assigned(tensor, draw(tensor.shape, low=a, high=b, dtype=dtype, device=tensor.device))


@_initialiser
def normal_(
    tensor: _T, mean: float = 0.0, std: float = 1.0, generator: random.Generator | None = None
) -> _T:
    """Draw from a normal distribution.

    >>> round(nn.init.normal_(bn.zeros(100_000), std=0.02).std().item(), 3)
    0.02
    """
    mean, std = number("normal_", "mean", mean), _arguments.real("normal_", "std", std)
    dtype, draw = _drawn_as(tensor), _stream(generator).normal
    values = draw(tensor.shape, loc=mean, scale=std, dtype=dtype, device=tensor.device)
    return _assigned(tensor, values)


@_initialiser
def trunc_normal_(
    tensor: _T,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: random.Generator | None = None,
) -> _T:
    """Draw from the part of a normal distribution between the values `a` and `b`.

    >>> bn.all(abs(nn.init.trunc_normal_(bn.zeros(1000))) <= 2).item()
    True
    """
    op = "trunc_normal_"
    mean, a, b = number(op, "mean", mean), number(op, "a", a), number(op, "b", b)
    if _arguments.real(op, "std", std) == 0 or a >= b:
        raise ArgumentError(op, f"expected std above 0 and a below b, got {std}, {a} and {b}")
    # Evenly drawn values of erf, mapped back. At -1 and 1 that would give infinities.
    dtype = _drawn_as(tensor)
    edge = 1 - 2.0 ** (-24 if dtype == _core.float32 else -53)
    width = std * math.sqrt(2)
    low, high = (max(-edge, min(math.erf((x - mean) / width), edge)) for x in (a, b))
    levels = uniform_(_core.zeros_like(tensor, dtype), low, high, generator)
    return _assigned(tensor, _core.clip(_core.erfinv(levels) * width + mean, a, b))


def _xavier_std(op: str, tensor: Tensor, gain: float) -> float:
    return _arguments.real(op, "gain", gain) * math.sqrt(2 / sum(_fans(tensor).values()))


@_initialiser
def xavier_uniform_(tensor: _T, gain: float = 1.0, generator: random.Generator | None = None) -> _T:
    """Draw evenly, with a standard deviation of `gain * sqrt(2 / (fan_in + fan_out))`.

    >>> round(nn.init.xavier_uniform_(bn.zeros((100, 100))).std().item(), 2)
    0.1
    """
    bound = math.sqrt(3) * _xavier_std("xavier_uniform_", tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


@_initialiser
def xavier_normal_(tensor: _T, gain: float = 1.0, generator: random.Generator | None = None) -> _T:
    """As `xavier_uniform_`, from a normal distribution.

    >>> round(nn.init.xavier_normal_(bn.zeros((100, 100))).std().item(), 2)
    0.1
    """
    return normal_(tensor, 0.0, _xavier_std("xavier_normal_", tensor, gain), generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(tensor)
    check_choice("mode", mode, tuple(fans))
    return calculate_gain(nonlinearity, a) / math.sqrt(fans[mode])


@_initialiser
def kaiming_uniform_(
    tensor: _T,
    a: float = 0,
    mode: _Fan = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: random.Generator | None = None,
) -> _T:
    """Draw evenly, with a standard deviation of `calculate_gain(nonlinearity, a) / sqrt(fan)`.

    >>> round(nn.init.kaiming_uniform_(bn.zeros((100, 200))).std().item(), 2)
    0.1
    """
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


@_initialiser
def kaiming_normal_(
    tensor: _T,
    a: float = 0,
    mode: _Fan = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: random.Generator | None = None,
) -> _T:
    """As `kaiming_uniform_`, from a normal distribution.

    >>> round(nn.init.kaiming_normal_(bn.zeros((200, 100)), mode="fan_out").std().item(), 2)
    0.1
    """
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


@_initialiser
def orthogonal_(tensor: _T, gain: float = 1, generator: random.Generator | None = None) -> _T:
    """Draw orthonormal rows, or columns if those are fewer, times `gain`. Later axes count as one.

    >>> w = nn.init.orthogonal_(bn.zeros((2, 5)))
    >>> bn.allclose(w @ w.T, bn.eye(2), atol=1e-5).item()
    True
    """
    gain, dtype = number("orthogonal_", "gain", gain), _drawn_as(tensor)
    check_rank(tensor, 2, name="a weight")
    rows, columns = len(tensor), math.prod(tensor.shape[1:])
    tall = _core.zeros((max(rows, columns), min(rows, columns)), dtype, device="cpu")
    q, r = linalg.qr(normal_(tall, generator=generator))
    # With a positive diagonal in R, every Q is equally likely.
    q = _core.where(linalg.diagonal(r) < 0, -q, q) * gain
    return _assigned(tensor, (q.T if rows < columns else q).reshape(tensor.shape).to(tensor.device))
