"""Work that requests share batches for: texts to embed, pairs to score, windows of sound."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Job:
    """Some of one request's items. `run` gives a result for each item of any jobs of one `kind`."""

    kind: Hashable
    run: Callable[[list[Any]], Sequence[Any]]
    items: list[Any]
    rows: int = field(init=False)

    def __post_init__(self) -> None:
        self.rows = len(self.items)


class JobRunner:
    """Runs up to `size` items together for a scheduler. `observe` is told each batch's size."""

    def __init__(self, size: int, observe: Callable[[int], Any]) -> None:
        self.size, self._observe = size, observe

    def capacity(self, kind: Hashable) -> int:
        return self.size

    def run(self, batch: list[Job]) -> Iterator[Sequence[Any] | BaseException]:
        items = [item for job in batch for item in job.items]
        outcome = _attempt(batch[0], items)
        if not isinstance(outcome, BaseException):
            self._observe(len(items))
            start = 0
            for job in batch:
                yield outcome[start : start + job.rows]
                start += job.rows
        elif len(batch) == 1:
            yield outcome
        else:
            # Only the job at fault fails, and with an error of its own.
            for job in batch:
                yield from self.run([job])


def _attempt(job: Job, items: list[Any]) -> Sequence[Any] | BaseException:
    try:
        return job.run(items)
    except BaseException as error:
        return error
