"""The update rules. Each is arithmetic alone: `Optimizer` holds the state and does the writing."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from burnish import _core
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish.optim._optimizer import Optimizer
from burnish.optim._schedules import Schedule

__all__ = ["SGD", "Adam", "AdamW", "RMSprop"]


class SGD(Optimizer):
    """Gradient descent with optional momentum. `Optimizer` describes `params`, `lr` and `groups`.

    >>> w = bn.asarray([1.0])
    >>> opt = optim.SGD([w], lr=0.25, momentum=0.5)
    >>> opt.update([bn.ones(1)])
    >>> opt.update([bn.ones(1)])
    >>> w.tolist()
    [0.375]
    """

    def __init__(
        self,
        params: object,
        lr: float | Schedule = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        groups: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        self._momentum = _arguments.real("SGD", "momentum", momentum)
        self._dampening = _arguments.real("SGD", "dampening", dampening, at_most=1)
        self._nesterov = bool(nesterov)
        if nesterov and (not momentum or dampening):
            raise ArgumentError(
                "SGD",
                "nesterov needs a momentum above 0 and no dampening, "
                f"got momentum={momentum} and dampening={dampening}",
                {"momentum": momentum, "dampening": dampening},
            )
        super().__init__(params, lr, weight_decay, groups, ("momentum_buffer",) if momentum else ())

    def _scalars(self, lr: Tensor, count: Tensor, weight_decay: Tensor) -> Sequence[Tensor]:
        # The first gradient becomes the velocity as it is, undamped.
        return lr, 1 - self._dampening * (count > 1).astype(lr.dtype)

    def _apply(
        self,
        param: Tensor,
        grad: Tensor,
        slots: Sequence[Tensor],
        scalars: Sequence[Tensor],
        weight_decay: float,
    ) -> tuple[Tensor, Sequence[Tensor]]:
        lr, gain = scalars
        if weight_decay:
            grad = grad + weight_decay * param
        if not self._momentum:
            return param - lr * grad, ()
        velocity = self._momentum * slots[0] + (gain * grad if self._dampening else grad)
        direction = grad + self._momentum * velocity if self._nesterov else velocity
        return param - lr * direction, (velocity,)


class Adam(Optimizer):
    """Adam, with `weight_decay` added to the gradient. `Optimizer` describes the shared arguments.

    >>> w = bn.asarray([1.0, 1.0])
    >>> optim.Adam([w], lr=0.25).update([bn.asarray([100.0, -0.5])])
    >>> [round(value, 4) for value in w.tolist()]
    [0.75, 1.25]
    """

    _decoupled = False

    def __init__(
        self,
        params: object,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        groups: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        op = type(self).__name__
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise TypeError(f"{op}: betas must be a pair of numbers, got {betas!r}")
        self._beta1 = _arguments.real(op, "betas[0]", betas[0], below=1)
        self._beta2 = _arguments.real(op, "betas[1]", betas[1], below=1)
        self._eps = _arguments.real(op, "eps", eps)
        self._amsgrad = bool(amsgrad)
        slot_names = ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * self._amsgrad)
        super().__init__(params, lr, weight_decay, groups, slot_names)

    def _scalars(self, lr: Tensor, count: Tensor, weight_decay: Tensor) -> Sequence[Tensor]:
        # lr (m / c1) / (sqrt(v / c2) + eps) = (lr sqrt(c2) / c1) m / (sqrt(v) + eps sqrt(c2)),
        # which leaves one root and one division for each element.
        root = _core.sqrt(_bias_correction(self._beta2, count))
        step_size = lr * root / _bias_correction(self._beta1, count)
        return step_size, self._eps * root, 1 - lr * weight_decay

    def _apply(
        self,
        param: Tensor,
        grad: Tensor,
        slots: Sequence[Tensor],
        scalars: Sequence[Tensor],
        weight_decay: float,
    ) -> tuple[Tensor, Sequence[Tensor]]:
        step_size, eps, shrink = scalars
        if weight_decay and self._decoupled:
            param = param * shrink
        elif weight_decay:
            grad = grad + weight_decay * param
        mean = self._beta1 * slots[0] + (1 - self._beta1) * grad
        square = self._beta2 * slots[1] + (1 - self._beta2) * grad * grad
        moments = [mean, square]
        if self._amsgrad:
            moments.append(_core.maximum(slots[2], square))
        return param - step_size * (mean / (_core.sqrt(moments[-1]) + eps)), moments


class AdamW(Adam):
    """Adam with decoupled decay: each step first multiplies a weight by `1 - lr * weight_decay`.

    >>> w = bn.asarray([8.0])
    >>> optim.AdamW([w], lr=0.5, weight_decay=0.5).update([bn.zeros(1)])
    >>> w.tolist()
    [6.0]
    """

    _decoupled = True

    def __init__(
        self,
        params: object,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        groups: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, groups=groups)


class RMSprop(Optimizer):
    """Steps divided by a running root mean square of the gradient, or with `centered` its spread.

    `Optimizer` describes `params`, `lr` and `groups`.

    >>> w = bn.asarray([1.0, 1.0])
    >>> optim.RMSprop([w], lr=0.25, alpha=0.75).update([bn.asarray([100.0, -0.5])])
    >>> [round(value, 4) for value in w.tolist()]
    [0.5, 1.5]
    """

    def __init__(
        self,
        params: object,
        lr: float | Schedule = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        groups: Iterable[Mapping[str, Any]] = (),
    ) -> None:
        self._alpha = _arguments.real("RMSprop", "alpha", alpha, below=1)
        self._eps = _arguments.real("RMSprop", "eps", eps)
        self._momentum = _arguments.real("RMSprop", "momentum", momentum)
        self._centered = bool(centered)
        used = {"square_avg": True, "grad_avg": centered, "momentum_buffer": momentum}
        super().__init__(params, lr, weight_decay, groups, tuple(k for k in used if used[k]))

    def _scalars(self, lr: Tensor, count: Tensor, weight_decay: Tensor) -> Sequence[Tensor]:
        return (lr,)

    def _apply(
        self,
        param: Tensor,
        grad: Tensor,
        slots: Sequence[Tensor],
        scalars: Sequence[Tensor],
        weight_decay: float,
    ) -> tuple[Tensor, Sequence[Tensor]]:
        [lr] = scalars
        if weight_decay:
            grad = grad + weight_decay * param
        square = self._alpha * slots[0] + (1 - self._alpha) * grad * grad
        new_slots = [square]
        if self._centered:
            mean = self._alpha * slots[1] + (1 - self._alpha) * grad
            new_slots.append(mean)
            # Rounding can take the variance of a steady gradient below zero.
            square = _core.maximum(square - mean * mean, 0)
        direction = grad / (_core.sqrt(square) + self._eps)
        if self._momentum:
            direction = self._momentum * slots[-1] + direction
            new_slots.append(direction)
        return param - lr * direction, new_slots


def _bias_correction(beta: float, count: Tensor) -> Tensor:
    """Return `1 - beta ** count`, without the cancellation of that form for beta near 1."""
    return -_core.expm1(count * math.log(beta)) if beta else _core.ones_like(count)
