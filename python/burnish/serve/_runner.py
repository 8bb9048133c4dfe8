"""Running requests as one batch, and giving each its own rows or its own error."""

import logging
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import CancelledError
from enum import Enum, auto
from typing import Any

from burnish import _core
from burnish._core import Tensor
from burnish._guards import Watch
from burnish.serve import _independence
from burnish.serve._models import Model, Names, Outputs, ProgramModel, check_rows

log = logging.getLogger("burnish.serve")

# How many kinds of request are remembered as tested. One that is forgotten is tested again.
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
    STATELESS = auto()
    # The test of independence passed, but on equal rows, which proves less.
    ALIKE = auto()
    INDEPENDENT = auto()
    UNMERGEABLE = auto()


class Runner:
    """Runs batches for one thread. `observe` is told how many rows each one had, before padding.

    With `independent_rows`, the model is neither traced nor tested before its requests are merged.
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
        self._size = max_batch_size
        self._found: dict[Hashable, _Finding] = {}
        # What the model's Python read when each kind was traced, on which its finding rests.
        self._read: dict[Hashable, Watch] = {}
        self._presumed = _Finding.INDEPENDENT if independent_rows else _Finding.NOTHING
        if max_batch_size > 1 and isinstance(model, ProgramModel):
            obstacle = model.obstacle
            if not independent_rows:
                self._presumed = _Finding.STATELESS
                obstacle = obstacle or _independence.rehearse(model, max_batch_size)
            if obstacle:
                log.warning("requests will run one by one: %s", obstacle)
                self._size = 1

    def capacity(self, kind: Hashable) -> int:
        """Return how many rows a batch may have. With 1, each request runs alone and as it came."""
        return 1 if self._finding(kind) is _Finding.UNMERGEABLE else self._size

    def run(self, batch: list[Request]) -> Iterator[Outputs | BaseException]:
        """Yield the outcome of each request, in order. They are all of one kind."""
        kind = batch[0].kind
        if len(batch) > 1 and kind in self._read and self._read[kind].is_outdated():
            del self._read[kind], self._found[kind]
        # Nothing runs twice, or padded, until the model is known to have no effects.
        while len(batch) > 1 and self._finding(kind) in (_Finding.NOTHING, _Finding.WARM):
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
        """Run a request alone, and learn whether the model has effects in Python or on tensors."""
        watch = self._model.watch()
        try:
            outputs = self._model.run(request.names, request.inputs, watch)
        except BaseException as error:
            return error
        self._observe(request.rows)
        if not watch.impure:
            # A compiled part runs its Python only in the trace.
            read = self._model.watch()
            obstacle = self._model.trace(request.names, request.inputs, read)
            self._note(request, _Finding.UNMERGEABLE if obstacle else _Finding.STATELESS, obstacle)
            if not obstacle:
                self._read[request.kind] = read
        elif self._finding(request.kind) is _Finding.NOTHING:
            self._note(request, _Finding.WARM)
        else:
            remedy = "if that may happen for each batch instead, pass independent_rows=True"
            reason = f"the model has a side effect, since {watch.impure}; {remedy}"
            self._note(request, _Finding.UNMERGEABLE, reason)
        return outputs

    def _finding(self, kind: Hashable) -> _Finding:
        return self._found.get(kind, self._presumed)

    def _note(self, request: Request, finding: _Finding, obstacle: str | None = None) -> None:
        if len(self._found) == _KINDS_KEPT:
            self._found, self._read = {}, {}
        self._found[request.kind] = finding
        if obstacle:
            self._read.pop(request.kind, None)
            shapes = ", ".join(str(x.shape[1:]) for x in request.inputs)
            log.warning("requests with rows of shape %s will run one by one: %s", shapes, obstacle)

    def _attempt(self, batch: list[Request]) -> list[Outputs] | None:
        """Return each request's results, or `None` if several have to be run apart."""
        first, rows = batch[0], sum(request.rows for request in batch)
        if rows > 1 and self.capacity(first.kind) > 1 and (merged := self._merged(batch, rows)):
            self._observe(rows)
            return list(_split(merged, batch))
        if len(batch) > 1:
            return None
        outputs = self._model.run(first.names, first.inputs)
        self._observe(rows)
        return [outputs]

    def _merged(self, batch: list[Request], rows: int) -> Outputs | None:
        """Run all the rows, in several pieces if a single request has more than a batch holds."""
        columns = [_join(column) for column in zip(*(each.inputs for each in batch), strict=True)]
        pieces = []
        for start in range(0, rows, self._size):
            if all(request.is_abandoned for request in batch):
                raise CancelledError
            count = min(self._size, rows - start)
            size = min(1 << (count - 1).bit_length(), self._size)
            # Zeros may be no valid input, so the padding repeats a real row.
            inputs = [_padded(x[start : start + count], size) for x in columns]
            outputs = self._model.run(batch[0].names, inputs)
            check_rows(outputs.leaves, size)
            if size > 1 and not self._is_independent(batch[0], inputs, outputs):
                return None
            pieces.append([x[:count] for x in outputs.leaves])
        return Outputs([_join(parts) for parts in zip(*pieces, strict=True)], outputs.structure)

    def _is_independent(self, request: Request, inputs: list[Tensor], outputs: Outputs) -> bool:
        """Test the first batch of each kind against its rows alone."""
        known = self._finding(request.kind)
        if known is _Finding.INDEPENDENT:
            return True
        alike = _independence.unlike_first(inputs) is None
        if alike and known is _Finding.ALIKE:
            return True
        verdict = _independence.agrees(self._model, request.names, inputs, outputs)
        if verdict is None:
            return False
        if verdict:
            self._note(request, _Finding.ALIKE if alike else _Finding.INDEPENDENT)
        elif _independence.repeats(self._model, request.names, inputs, outputs):
            self._note(request, _Finding.UNMERGEABLE, _independence.DEPENDENT)
        return verdict


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    return parts[0] if len(parts) == 1 else _core.concat(parts)


def _padded(x: Tensor, size: int) -> Tensor:
    return _join((x, *[x[-1:]] * (size - len(x))))


def _split(outputs: Outputs, batch: list[Request]) -> Iterator[Outputs]:
    start = 0
    for request in batch:
        own = [x[start : start + request.rows] for x in outputs.leaves]
        yield Outputs(own, outputs.structure)
        start += request.rows
