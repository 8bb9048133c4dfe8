"""Running requests as one batch, and giving each its own rows or its own error."""

import logging
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError
from enum import Enum, auto
from typing import Any

from burnish import _core
from burnish._core import Tensor
from burnish._guards import Watch
from burnish.serve._models import Model, Names, Outputs, ProgramModel, check_rows

log = logging.getLogger("burnish.serve")

# How many kinds of request are remembered as examined. One that is forgotten is examined again.
_KINDS_KEPT = 1024


class Request:
    """The arguments of one call, which have `rows` rows. Only those of one `kind` can be joined."""

    __slots__ = ("inputs", "is_abandoned", "kind", "names", "rows")

    def __init__(self, names: Names, inputs: list[Tensor], rows: int) -> None:
        self.names, self.inputs, self.rows = names, inputs, rows
        self.kind: Hashable = (names, *[(x.dtype, x.shape[1:], x.device) for x in inputs])
        self.is_abandoned = False


class _Finding(Enum):
    """What is known of the model for one kind of request."""

    NOTHING = auto()
    # One call has had an effect, which may have been only to fill a cache.
    WARM = auto()
    INDEPENDENT = auto()
    UNMERGEABLE = auto()


class Runner:
    """Runs batches for one thread. `observe` is told how many rows each one had.

    With `independent_rows`, requests are merged without a look at the model's graph.
    """

    def __init__(
        self,
        model: Model,
        max_batch_size: int,
        *,
        independent_rows: bool = False,
        observe: Callable[[int], Any] = lambda rows: None,
    ) -> None:
        self._model, self._observe = model, observe
        self._size, self._is_vouched_for = max_batch_size, independent_rows
        self._found: dict[Hashable, _Finding] = {}
        # What the model's Python read when each kind was traced, on which its finding rests.
        self._read: dict[Hashable, list[Watch]] = {}
        # A free length makes many kinds, which mostly share one reason.
        self._reported: set[str] = set()
        self._presumed = _Finding.INDEPENDENT if independent_rows else _Finding.NOTHING
        if max_batch_size > 1 and isinstance(model, ProgramModel):
            obstacle = model.obstacle()
            if not (obstacle or independent_rows or model.has_other_free_sizes()):
                self._presumed = _Finding.INDEPENDENT
                obstacle = model.dependence({}, max_batch_size)
            if obstacle:
                log.warning("requests will run one by one: %s", obstacle)
                self._size = 1

    def capacity(self, kind: Hashable) -> int:
        """Return how many rows a batch may have. With 1, each request runs alone and as it came."""
        return 1 if self._finding(kind) is _Finding.UNMERGEABLE else self._size

    def run(self, batch: list[Request]) -> Iterator[Outputs | BaseException]:
        """Yield the outcome of each request, in order. They are all of one kind."""
        kind = batch[0].kind
        if len(batch) > 1 and any(watch.is_outdated() for watch in self._read.get(kind, ())):
            del self._read[kind], self._found[kind]
        while len(batch) > 1 and self._is_unknown(kind) and self._model.has_python:
            first, *batch = batch
            yield self._examined(first)
        outcomes: list[Outputs] | list[BaseException] | None
        try:
            outcomes = self._attempt(batch)
        except BaseException as error:
            outcomes = [error] if len(batch) == 1 else None
        # This is outside the handler, so that no error has another request's as its context.
        if outcomes is None:
            half = len(batch) // 2
            yield from self.run(batch[:half])
            yield from self.run(batch[half:])
        else:
            yield from outcomes

    def _examined(self, request: Request) -> Outputs | BaseException:
        """Run a request alone to see the model's effects in Python, and then read its graph."""
        watch = self._model.watch()
        try:
            outputs = self._model.run(request.names, request.inputs, watch)
        except BaseException as error:
            return error
        self._observe(request.rows)
        if watch.impure and self._finding(request.kind) is _Finding.NOTHING:
            self._note(request, _Finding.WARM)
            return outputs
        # A compiled part runs its Python only in a trace, so each of those is watched too.
        watches: list[Watch] = []
        obstacle = None
        if not watch.impure:
            obstacle = self._model.trace(request.names, request.inputs, watches, self._size)
        if effects := [each.impure for each in (watch, *watches) if each.impure]:
            remedy = "if that may happen for each batch instead, pass independent_rows=True"
            obstacle = f"the model has a side effect, since {effects[0]}; {remedy}"
        self._conclude(request, obstacle)
        if not obstacle:
            self._read[request.kind] = watches
        return outputs

    def _finding(self, kind: Hashable) -> _Finding:
        return self._found.get(kind, self._presumed)

    def _is_unknown(self, kind: Hashable) -> bool:
        return self._finding(kind) in (_Finding.NOTHING, _Finding.WARM)

    def _note(self, request: Request, finding: _Finding) -> None:
        if len(self._found) == _KINDS_KEPT:
            self._found, self._read, self._reported = {}, {}, set()
        self._found[request.kind] = finding

    def _conclude(self, request: Request, obstacle: str | None) -> None:
        self._note(request, _Finding.UNMERGEABLE if obstacle else _Finding.INDEPENDENT)
        if obstacle and obstacle not in self._reported:
            self._reported.add(obstacle)
            shapes = ", ".join(str(x.shape[1:]) for x in request.inputs)
            log.warning("requests with rows of shape %s will run one by one: %s", shapes, obstacle)

    def _attempt(self, batch: list[Request]) -> list[Outputs] | None:
        """Return each request's results, or `None` if several have to be run apart."""
        first, rows = batch[0], sum(request.rows for request in batch)
        if (len(batch) > 1 or rows > self._size) and self._can_regroup(first):
            merged = self._merged(batch, rows)
            self._observe(rows)
            return list(_split(merged, batch))
        if len(batch) > 1:
            return None
        outputs = self._model.run(first.names, first.inputs)
        self._observe(rows)
        return [outputs]

    def _can_regroup(self, request: Request) -> bool:
        """Whether its rows may run in other batches than the one that they came in."""
        model = self._model
        if self.capacity(request.kind) == 1:
            return False
        if self._is_vouched_for or not isinstance(model, ProgramModel):
            return True
        symbols = model.symbols(request.names, request.inputs)
        if symbols is None:
            return False
        if self._is_unknown(request.kind):
            self._conclude(request, model.dependence(symbols, self._size))
        # The finding covers batches up to the usual size, and a condition may part larger ones.
        return self.capacity(request.kind) > 1 and (
            request.rows <= self._size or model.goes_one_way(symbols, request.rows)
        )

    def _merged(self, batch: list[Request], rows: int) -> Outputs:
        """Run all the rows, in several pieces if a single request has more than a batch holds."""
        columns = [_join(column) for column in zip(*(each.inputs for each in batch), strict=True)]
        pieces = []
        for start in range(0, rows, self._size):
            if all(request.is_abandoned for request in batch):
                raise CancelledError
            inputs = [x[start : start + self._size] for x in columns]
            outputs = self._model.run(batch[0].names, inputs)
            check_rows(outputs.leaves, len(inputs[0]))
            pieces.append(outputs.leaves)
        return Outputs([_join(parts) for parts in zip(*pieces, strict=True)], outputs.structure)


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else _core.concat(parts)


def _split(outputs: Outputs, batch: list[Request]) -> Iterator[Outputs]:
    start = 0
    for request in batch:
        own = [x[start : start + request.rows] for x in outputs.leaves]
        yield Outputs(own, outputs.structure)
        start += request.rows
