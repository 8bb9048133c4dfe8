"""The loss and the metrics of one pass over some data, summed on the device."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from burnish import _core, nn
from burnish._base._devices import float64_device
from burnish._core import Tensor
from burnish._errors import ShapeError
from burnish.nn._module import Module
from burnish.train import _metrics
from burnish.train._batches import Batches, call, count_rows
from burnish.train._losses import Loss
from burnish.train._metrics import Metric, Sums, Totals
from burnish.train._targets import Reading, Targets


class Scores:
    """Running totals, which a compiled function adds to and the host reads when it wants them."""

    def __init__(
        self,
        model: Module,
        batches: Batches,
        loss: Loss,
        metrics: dict[str, Metric],
        reading: Reading,
    ) -> None:
        self._model, self._batches, self._loss, self._metrics = model, batches, loss, metrics
        self._targets = Targets(
            batches.op,
            batches.name,
            loss.kind,
            loss.ignore_index,
            batches.targets(),
            reading,
        )
        if _ends_in_sigmoid(model):
            reading.found_kind = "probabilities"
        self._has_met = False
        # In float32, a count would stop growing at 2**24.
        self._device = float64_device(batches.device)
        self._totals: dict[str, dict[str, Tensor]] = {}

    def modules(self) -> list[Module]:
        """Return the loss and the metrics that are modules, and so have modes."""
        functions = [self._loss.function, *(metric.function for metric in self._metrics.values())]
        return [function for function in functions if isinstance(function, Module)]

    def meet(self, batch: Any) -> None:
        """Learn what the first batch shows of the targets. Call it outside compiled code."""
        if not self._has_met and batch is not None:
            self._targets.meet(self._batches.pair(batch)[1])
            self._has_met = True

    def forward(self, batch: Any) -> tuple[Tensor, tuple[Tensor | int, Any, Any, int]]:
        """Return a batch's loss, and the other arguments of `add`, of which its weight is first."""
        inputs, target = self._batches.pair(batch)
        rows = count_rows((target, inputs))
        output, target = self._targets.reconciled(call(self._model, inputs), target)
        loss, weight = self._loss(output, target, rows, self._targets)
        return loss, (weight, output, target, rows)

    def add(self, loss: Tensor, weight: Tensor | int, output: Any, target: Any, rows: int) -> None:
        """Count a batch."""
        self._add("loss", _metrics.weighted(loss, weight))
        for name, metric in self._metrics.items():
            self._add(name, metric.sums(output, target, rows, self._targets))

    def loss(self) -> float:
        """Return the mean loss so far. This waits for the device, and for every rank."""
        return _metrics.mean(self._pooled(["loss"])["loss"], self._targets)

    def results(self) -> dict[str, float]:
        """Return the loss and each metric so far. This waits for the device, and for every rank."""
        totals = self._pooled(["loss", *self._metrics])
        found = {name: m.result(totals[name], self._targets) for name, m in self._metrics.items()}
        return {"loss": _metrics.mean(totals["loss"], self._targets), **found}

    def check(self) -> None:
        """Raise if a metric has met targets that it cannot score, however the outputs are read."""
        for totals in self._pooled(list(self._metrics)).values():
            _metrics.refuse_bad_classes(totals, self._targets)

    def weight(self) -> float:
        """Return the number or weight of the terms in this rank's loss so far."""
        return float(self._totals["loss"]["count"]) if self._totals else 0.0

    def reset(self) -> None:
        """Begin another pass."""
        for totals in self._totals.values():
            for total in totals.values():
                total.assign(0)

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """Return the totals."""
        return self._totals

    def load_state_dict(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Carry on from saved totals."""
        for name, sums in state.items():
            if name == "loss" or name in self._metrics:
                self._add(name, dict(sums))

    def _add(self, name: str, sums: Sums) -> None:
        totals = self._totals.setdefault(name, {})
        for key, value in sums.items():
            shape = getattr(value, "shape", ())
            if key not in totals:
                # A tensor made inside a trace would be reset by every call.
                zeros = partial(_core.zeros, shape, _core.float64, device=self._device)
                totals[key] = _core.untraced(zeros)
            elif (earlier := totals[key].shape) != shape:
                reason = f"expected sums of shape {earlier} for {name!r}, as before, got {shape}"
                remedy = "the outputs have changed width, or the checkpoint is damaged"
                raise ShapeError(self._batches.op, f"{reason}; {remedy}", {"name": name})
            if isinstance(value, Tensor):
                value = _core.stop_gradient(value).to(self._device).astype(_core.float64)
            totals[key].assign(totals[key] + value)

    def _pooled(self, names: list[str]) -> dict[str, Totals]:
        own = {
            name: {key: total.tolist() for key, total in self._totals.get(name, {}).items()}
            for name in names
        }
        return added(self._batches.team.collect(f"is scoring {self._batches.name}", own))


def _ends_in_sigmoid(model: Module) -> bool:
    while type(model) is nn.Sequential and len(model):
        model = model[-1]
    return type(model) is nn.Sigmoid


def added(ranks: Iterable[Mapping[str, Mapping[str, Any]]]) -> dict[str, Totals]:
    """Add up the ranks' totals. A rank that has had no batch has none."""
    found: dict[str, Totals] = {}
    for own in ranks:
        for name, totals in own.items():
            sums = found.setdefault(name, {})
            for key, total in totals.items():
                sums[key] = np.add(sums.get(key, 0), total).tolist()
    return found
