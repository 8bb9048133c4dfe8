"""A training step whose gradient is the weighted mean of the ranks'."""

from typing import Any

from burnish import _core, tree
from burnish._array.common import widened
from burnish._core import Tensor
from burnish._grads import Grads
from burnish.distributed._collectives import reduce_as
from burnish.train._step import Step, zero_gradient


class SharedStep(Step):
    """Each rank's loss and gradient count by the terms in its mean, as batches do in `accumulate`.

    A rank with no batch adds zeros. All that decides an update or a fault is then computed from
    the sums, which have the same bits everywhere, so the ranks need not agree on it again.
    """

    def learn(self, batch: Any) -> Tensor:
        buffers, trained = self._buffers(), self._trained()
        # A rank with no batch has to know the dtype too, so it cannot be the loss's.
        dtype = _core.result_type(_core.float32, *(p.dtype for p in trained.values()))
        own = loss = _core.zeros((), dtype, device=self._device)
        if batch is None:
            grads = Grads({name: zero_gradient(p) for name, p in trained.items()})
            for name in grads:
                grads._mark(name, False)
        else:
            loss, terms, grads = self._differentiate(batch)
            own = _core.asarray(terms, dtype, device=self._device)
            loss = _core.asarray(loss, dtype, device=self._device)

        sent: dict[str, Any] = {"loss": loss * own, "weight": own}
        if self.settings.accumulate == 1:
            sent["gradients"] = tree.map(lambda grad: _weighted(grad, own), grads)
        sums = reduce_as("fit", "is in a training step", sent, "sum")
        loss = sums["loss"] / _core.where(sums["weight"] > 0, sums["weight"], 1)
        self._count(loss, buffers)
        if self.settings.accumulate == 1:
            super()._apply_sum(sums["gradients"], sums["weight"])
        elif batch is not None:
            self._gather(grads, own.astype(_core.float32))
        return loss  # type: ignore[no-any-return]

    def _apply_sum(self, totals: Grads, weight: Tensor) -> None:
        own: dict[str, Any] = {"weight": weight, "gradients": totals}
        sums = reduce_as("fit", "is in an update", own, "sum")
        super()._apply_sum(sums["gradients"], sums["weight"])


def _weighted(grad: Tensor, weight: Tensor) -> Tensor:
    grad = widened(grad)
    return grad * _core.asarray(weight, grad.dtype, device=grad.device)
