"""One training step, written so that it compiles whole and never waits for the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from burnish import _core, tree
from burnish._array.common import widened
from burnish._base._devices import autocast
from burnish._core import Device, DType, Tensor
from burnish._grads import Grads
from burnish._transforms.gradients import value_and_grad
from burnish.nn._module import Module
from burnish.nn._parameter import Parameter
from burnish.optim._clipping import clip_by_global_norm, clip_by_value, global_norm, sum_of_squares
from burnish.optim._optimizer import Optimizer
from burnish.optim._selection import is_trainable
from burnish.train._scores import Scores

# What can stop being finite. The device holds a position in this.
_FAULTS = (None, "loss", "gradient")


class LossScale:
    """A factor on the loss that keeps small gradients from vanishing in float16.

    It halves when a gradient overflows, and that update is skipped. It doubles after `PATIENCE`
    updates in a row. The numbers are those of PyTorch's `GradScaler`.
    """

    FIRST, PATIENCE = 2.0**16, 2000
    # A gradient that is not finite even at the least scale has not merely overflowed.
    LEAST, MOST = 2.0**-16, 2.0**64

    def __init__(self, device: Device) -> None:
        self.value = _core.full((), self.FIRST, _core.float32, device=device)
        self.streak = _core.zeros((), _core.int64, device=device)

    def adapt(self, is_finite: Tensor) -> Tensor:
        """Move the scale after an update, and return whether the next one can succeed."""
        can_continue = is_finite | (self.value > self.LEAST)
        streak = _core.where(is_finite, self.streak + 1, 0)
        grows = streak >= self.PATIENCE
        factor = _core.where(is_finite, _core.where(grows, 2.0, 1.0), 0.5)
        self.value.assign(_core.minimum(self.value * factor, self.MOST))
        self.streak.assign(_core.where(grows, 0, streak))
        return can_continue


@dataclass(frozen=True)
class Settings:
    accumulate: int
    clip_norm: float | None
    clip_value: float | None
    autocast: DType | None


class Step:
    """`learn` takes a batch. With accumulation, `update` then applies what has been gathered.

    Once a loss or a gradient is not finite, the device notes the step and refuses every later
    update. So the host may look only now and then, and still finds the model as it was before.
    """

    def __init__(
        self,
        model: Module,
        optimizer: Optimizer,
        scores: Scores,
        settings: Settings,
        device: Device,
    ) -> None:
        self._model, self._optimizer, self._device = model, optimizer, device
        self.scores, self.settings = scores, settings
        dtypes = {settings.autocast, *(p.dtype for p in optimizer._params.values())}
        self._scale = LossScale(device) if _core.float16 in dtypes else None
        self._steps = _core.zeros((), _core.int64, device=device)
        self._fault = _core.zeros((), _core.int64, device=device)
        # The weighted sum of the gradients since the last update, and the sum of their weights.
        self._gathered: dict[str, Tensor] = {}
        # For each parameter of the optimizer, whether the loss of any of those batches reached it.
        self._reached = _core.zeros(len(optimizer._params), _core.bool, device=device)
        self._weight = _core.zeros((), _core.float32, device=device)

    def learn(self, batch: Any) -> Tensor:
        """Differentiate a batch's loss, count its scores, and return the loss."""
        buffers = self._buffers()
        loss, terms, grads = self._differentiate(batch)
        self._count(loss, buffers)
        weight = _core.asarray(terms, _core.float32, device=self._device)
        if self.settings.accumulate == 1:
            self._apply(grads, weight)
        else:
            self._gather(grads, weight)
        return loss

    def update(self) -> None:
        """Apply the mean of the gathered gradients, as if their batches had been one."""
        totals = Grads({name: self._total(name) for name in self._trained()})
        for index, name in enumerate(self._optimizer._params):
            if name in totals:
                totals._mark(name, self._reached[index])
        self._apply_sum(totals, self._weight)
        self._reached.assign(False)
        for total in (self._weight, *self._gathered.values()):
            total.assign(0)

    def fault(self) -> tuple[str, int] | None:
        """Return what was first not finite, and in which step. This waits for the device."""
        what = _FAULTS[int(self._fault)]
        return None if what is None else (what, int(self._steps))

    def state_dict(self, *, gathering: bool) -> dict[str, Any]:
        """Return what steps carry over, which has gradients only if some await an update."""
        scale = self._scale and {"value": self._scale.value, "streak": self._scale.streak}
        flags = zip(self._optimizer._params, self._reached.tolist(), strict=True)
        return {
            "scores": self.scores.state_dict(),
            "loss_scale": scale,
            "gradients": {
                name: self._total(name) for name, reached in flags if reached and gathering
            },
            "weight": self._weight,
        }

    def load_state_dict(self, state: Mapping[str, Any], steps: int) -> None:
        """Carry on from what `state_dict` returned after so many steps."""
        self.scores.load_state_dict(state["scores"])
        values = [(self._weight, state["weight"])]
        values += [(self._total(name), grad) for name, grad in state["gradients"].items()]
        reached = [name in state["gradients"] for name in self._optimizer._params]
        values.append((self._reached, _core.asarray(reached)))
        if self._scale is not None and (scale := state["loss_scale"]) is not None:
            values += [(self._scale.value, scale["value"]), (self._scale.streak, scale["streak"])]
        for handle, value in values:
            handle.assign(value.to(handle.device))
        self._steps.assign(steps)

    def _buffers(self) -> list[tuple[Tensor, Tensor]]:
        """Return each buffer with a snapshot of it."""
        saved = self._model._saved("fit").values()
        return [(each, each.copy()) for each in saved if not isinstance(each, Parameter)]

    def _differentiate(self, batch: Any) -> tuple[Tensor, Tensor | int, Grads]:
        """Count a batch's scores, and return its loss, its weight and its scaled gradients."""

        def scaled_loss(_: object) -> tuple[Tensor, Any]:
            with autocast(self.settings.autocast):
                loss, rest = self.scores.forward(batch)
            factor = 1 if self._scale is None else self._scale.value.to(loss.device)
            return loss * factor, (loss, rest)

        (_, (loss, rest)), grads = value_and_grad(scaled_loss, has_aux=True)(self._trained())
        self.scores.add(loss, *rest)
        return loss, rest[0], grads

    def _count(self, loss: Tensor, buffers: list[tuple[Tensor, Tensor]]) -> None:
        """Count a step. If its loss or an earlier one is not finite, put the buffers back."""
        self._steps.assign(self._steps + (self._fault == 0).astype(_core.int64))
        self._require("loss", _core.isfinite(loss))
        for buffer, before in buffers:
            buffer.assign(_core.where((self._fault == 0).to(buffer.device), buffer, before))

    def _trained(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._optimizer._params.items() if is_trainable(p)}

    def _total(self, name: str) -> Tensor:
        if name not in self._gathered:
            parameter = self._optimizer._params[name]
            # A tensor made inside a trace would be reset by every call.
            self._gathered[name] = _core.untraced(partial(zero_gradient, parameter))
        return self._gathered[name]

    def _gather(self, grads: Grads, weight: Tensor) -> None:
        self._weight.assign(self._weight + weight)
        reached = grads.keys() - grads.unreached
        flags = [name in reached for name in self._optimizer._params]
        self._reached.assign(self._reached | _core.asarray(flags, device=self._device))
        for name, grad in grads.items():
            total = self._total(name)
            total.assign(total + widened(grad) * weight.to(grad.device))

    def _require(self, what: str, condition: Tensor) -> None:
        is_first = (self._fault == 0) & ~condition.to(self._device)
        self._fault.assign(_core.where(is_first, _FAULTS.index(what), self._fault))

    def _apply_sum(self, totals: Grads, weight: Tensor) -> None:
        divisor = _core.where(weight > 0, weight, 1)
        self._apply(tree.map(lambda g: g / divisor.to(g.device), totals), weight)

    def _apply(self, grads: Grads, weight: Tensor) -> None:
        if (scale := self._scale) is not None:
            grads = tree.map(lambda g: widened(g) / scale.value.to(g.device), grads)
        # Unless it is clipped, a gradient whose square overflows would spoil an optimizer's slots.
        is_clipped = self.settings.clip_norm is not None or self.settings.clip_value is not None
        size = global_norm(grads) if is_clipped else sum_of_squares(grads)
        is_finite = _core.isfinite(size).to(self._device)
        self._require(
            "gradient", is_finite if self._scale is None else self._scale.adapt(is_finite)
        )
        if self.settings.clip_value is not None:
            grads = clip_by_value(grads, self.settings.clip_value)
        if self.settings.clip_norm is not None:
            grads = clip_by_global_norm(grads, self.settings.clip_norm)
        self._optimizer._update(grads, is_finite & (self._fault == 0) & (weight > 0))


def zero_gradient(parameter: Tensor) -> Tensor:
    """Return zeros for a parameter, in the dtype that its gradients are added in."""
    dtype = _core.result_type(parameter.dtype, _core.float32)
    return _core.zeros(parameter.shape, dtype, device=parameter.device)
