"""One rank's copy of the model: making it the same as the others', and its random streams not."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from burnish import _core, random
from burnish._array.common import cast, widened
from burnish._core import Tensor
from burnish._trees import _names
from burnish.distributed._collectives import broadcast_as, reduce_as
from burnish.distributed._notes import Facts, TensorType
from burnish.optim._selection import is_trainable
from burnish.train._attributes import generators
from burnish.train._callbacks import Run
from burnish.train._checkpoint import other_parameters
from burnish.train._ranks.team import Ranks, checksum


class Replica:
    """A run's model and optimizer on this rank. `loss` may be a module with parameters."""

    def __init__(self, run: Run, loss: object) -> None:
        self._run, self._loss, self._team = run, loss, Ranks()

    def facts(self) -> Facts:
        """Return what has to be the same on every rank, since no copying could make it so."""
        model, optimizer = self._run.model, self._run.optimizer
        tensors = dict(model._tensors(unsaved=True)) | other_parameters(self._run, self._loss)
        facts: dict[str, str | TensorType] = {repr(n): TensorType.of(x) for n, x in tensors.items()}
        for path, module in model._walk():
            # A user's own description might hold the rank or an address.
            is_ours = type(module).__module__.startswith("burnish.")
            settings = f"({module.extra_repr()})" if is_ours else ""
            facts[f"layer {path!r}" if path else "the model"] = type(module).__name__ + settings
        facts |= {f"the {name}": "present" for name in generators(model)}
        facts["the optimizer"] = type(optimizer).__name__
        facts["the schedule"] = "a function" if optimizer._custom_schedule else "Burnish's"
        for name, value in vars(optimizer).items():
            if isinstance(value, bool | float):
                facts[f"the optimizer's {name.lstrip('_')}"] = str(value)
        for name, parameter in optimizer._params.items():
            group = optimizer._groups.get(name)
            state = "trained" if is_trainable(parameter) else "frozen"
            facts[f"the parameter {name!r}"] = state + f" with {group}" * bool(group)
        return facts

    def copy_first(self) -> None:
        """Take rank 0's weights, buffers and optimizer state."""
        optimizer = self._run.optimizer
        handles = [*self._parameters().values(), *self._run.model.buffers().values()]
        handles += [optimizer._step, optimizer._counts, optimizer._rate, optimizer._scale]
        # A frozen parameter has slots only if it was once trained.
        names = self._team.share("is copying the model", list(optimizer._slots))
        optimizer._prepare(names)
        handles += [slot for name in names for slot in optimizer._slots[name]]
        # One by one, so that no device has to hold the model twice.
        for handle in handles:
            value = broadcast_as("fit", "is copying the model", _core.stop_gradient(handle), 0)
            if self._team.rank:
                handle.assign(value)

    def mean_buffers(self, weight: float) -> list[tuple[Tensor, Tensor]]:
        """Return each buffer that differs between the ranks, with the value that all should have.

        That is the mean by each rank's `weight`, or for a count or a flag the maximum. A running
        average is linear in what it is fed, so this need not be done at every step.
        """
        doing, buffers = "is averaging buffers", self._run.model.buffers()
        if not any(self._team.any(doing, bool(buffers))):
            return []
        own = {name: checksum([buffer]) for name, buffer in buffers.items()}
        weights, checksums = zip(*self._team.collect(doing, (weight, own)), strict=True)
        share = weight / sum(weights) if sum(weights) else 1 / len(weights)
        differing = {n: b for n, b in buffers.items() if len({c.get(n) for c in checksums}) > 1}
        floats = {n: widened(b) * share for n, b in differing.items() if b.dtype.kind in "fc"}
        counts = {name: buffer for name, buffer in differing.items() if name not in floats}
        agreed = reduce_as("fit", doing, floats, "sum") | reduce_as("fit", doing, counts, "max")
        return [(buffer, cast(agreed[name], buffer.dtype)) for name, buffer in differing.items()]

    def average_buffers(self, weight: float) -> None:
        """Assign what `mean_buffers` returns."""
        for buffer, value in self.mean_buffers(weight):
            buffer.assign(value)

    def reconcile(self, *, frozen_too: bool) -> None:
        """Take rank 0's state again, with a warning, if the weights or the rate have parted."""
        parameters = [p for p in self._parameters().values() if frozen_too or is_trainable(p)]
        own = checksum(parameters), repr(self._run.optimizer._next_lr())
        first, *rest = self._team.collect("is comparing weights", own)
        if (rank := next((r for r, other in enumerate(rest, 1) if other != first), None)) is None:
            return
        self.copy_first()
        if self._team.rank == 0:
            warnings.warn(
                f"fit: after epoch {self._run.epoch}, rank {rank} had other weights or another lr "
                "than rank 0, and has taken rank 0's; either a callback changes them on some ranks "
                "only, or the ranks' processors round differently",
                RuntimeWarning,
                stacklevel=2,
            )

    def streams(self) -> dict[str, Tensor]:
        """Return the live states of `bn.random` and of the model's generators."""
        return {"random": random._stream()._state, **generators(self._run.model)}

    @contextmanager
    def own_streams(self) -> Iterator[None]:
        """Inside, each rank draws its own numbers. Streams that were alike are so again after."""
        doing, streams = "is parting random streams", _names.distinct(self.streams())
        before = self._team.collect(doing, {name: x.tolist() for name, x in streams.items()})
        for state in streams.values():
            state.assign(branched(state, self._team.rank))
        yield
        after = self._team.share(doing, {name: x.numpy() for name, x in streams.items()})
        for name, state in streams.items():
            if all(other.get(name) == before[0].get(name) for other in before):
                state.assign(after[name])

    def _parameters(self) -> dict[str, Tensor]:
        model = self._run.model
        return _names.distinct({**model.parameters(), **other_parameters(self._run, self._loss)})


def branched(state: Tensor, rank: int) -> Tensor:
    """Return the state of a rank's own stream. Rank 0 goes on as one process would."""
    return random._branched(state, rank) if rank else state
