"""Batches of tensors from arrays or from a dataset, in an order that can be resumed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from burnish import _core, random
from burnish._base import _arguments
from burnish._base._devices import use_device
from burnish._errors import FormatError
from burnish.data import _frames, _workers
from burnish.data._arrays import Rows, parts
from burnish.data._sources import Columns, Samples, source_of

if TYPE_CHECKING:
    from burnish._core import _DeviceLike

__all__ = ["Loader"]

_VERSION = 1


@dataclass
class _Position:
    """An epoch under way: the number that fixes its order, and the batches handed over."""

    key: int
    batches: int = 0
    # The rows before this one were handed over in batches of another size.
    first_row: int = 0


class Loader:
    """An iterable of batches of tensors. Each pass over it is one epoch.

    `data` is a tuple of arrays, tensors, frames or series of equal length, which gives tuples; one
    of them, which gives tensors; or a dataset with `__len__` and `__getitem__`, whose samples are
    stacked. `collate_fn` replaces the stacking: it takes a list of samples and returns the batch.
    Arrays in a batch become tensors on `device`, and float64 becomes float32.

    With `shuffle`, each epoch has a new order, fixed by `seed` or else drawn from `bn.random`.
    `num_workers` threads each keep up to two batches ready on the device, in the same order. In
    a dataset or `collate_fn`, `bn.random` is a stream of the batch's own, fixed in the same way,
    so random augmentation is the same after a resume and with any number of workers.

    >>> loader = bn.data.Loader((np.zeros((10, 3)), np.arange(10)), batch_size=4)
    >>> [(x.shape, y.tolist()) for x, y in loader]
    [((4, 3), [0, 1, 2, 3]), ((4, 3), [4, 5, 6, 7]), ((2, 3), [8, 9])]
    """

    def __init__(
        self,
        data: Any,
        batch_size: int = 32,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        device: _DeviceLike | None = None,
    ) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"Loader: collate_fn must be callable, got {type(collate_fn).__name__}")
        self._batch_size = _arguments.integer("Loader", "batch_size", batch_size, low=1)
        self._shuffle = bool(shuffle)
        self._drop_last = bool(drop_last)
        self._seed = None if seed is None else _arguments.integer("Loader", "seed", seed, low=0)
        self._workers = _arguments.integer("Loader", "num_workers", num_workers, low=0)
        self._device = None if device is None else _core.Device(device)
        self._source = source_of(data, collate_fn)
        # What a model with a schema reads again, by its own columns and categories.
        self._tables = (data, collate_fn) if _has_tables(data) else None
        # By thread, the source that `_reading` has put in its place, and what float64 becomes.
        self._readers: dict[int, tuple[Columns | Samples, _core.DType]] = {}
        self._epochs_begun = 0
        self._position: _Position | None = None
        self._resumes = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A stored pickle may lack `_tables`, and no thread of this process is reading the copy.
        vars(self).update({"_tables": None, **state, "_readers": {}})

    @property
    def batch_size(self) -> int:
        """The number of rows in each batch but, without `drop_last`, the last."""
        return self._batch_size

    @property
    def _examples(self) -> int:
        """The number of rows that one epoch hands over."""
        return min(len(self._source), len(self) * self._batch_size)

    @contextmanager
    def _reading(self, source: Columns | Samples, double: _core.DType) -> Iterator[None]:
        """Inside, this thread's batches come from `source`, with `double` in place of float64."""
        thread = threading.get_ident()
        outer, self._readers[thread] = self._readers.get(thread), (source, double)
        try:
            yield
        finally:
            if outer is None:
                self._readers.pop(thread, None)
            else:
                self._readers[thread] = outer

    def __len__(self) -> int:
        full, rest = divmod(len(self._source), self._batch_size)
        return full + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        if not self._resumes or self._position is None:
            self._position = _Position(self._next_key())
            self._epochs_begun += 1
        self._resumes = False
        return self._hand_over(self._position)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed over, as JSON scalars.

        An epoch lasts until its loop ends, so from within its last batch nothing is left of it.

        >>> first, second = (bn.data.Loader(np.arange(5), 2) for _ in range(2))
        >>> next(iter(first)).tolist()
        [0, 1]
        >>> second.load_state_dict(first.state_dict())
        >>> [batch.tolist() for batch in second]
        [[2, 3], [4]]
        """
        position = self._position
        return {
            "version": _VERSION,
            **self._layout(),
            "seed": self._seed,
            "epochs_begun": self._epochs_begun,
            "key": None if position is None else position.key,
            "batches": 0 if position is None else position.batches,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass carry on from where `state_dict` was taken, with the same seed.

        Within an epoch, the number of rows, `batch_size`, `shuffle` and `drop_last` must be as
        they were. With no `seed`, later epochs depend on `bn.random`, so restore that too.

        >>> loader = bn.data.Loader(np.arange(9), 9, shuffle=True, seed=0)
        >>> start = loader.state_dict()
        >>> [first] = loader
        >>> loader.load_state_dict(start)
        >>> [again] = loader
        >>> first.tolist() == again.tolist()
        True
        """
        self._check_state(state_dict)
        key = state_dict["key"]
        self._seed, self._epochs_begun = state_dict["seed"], state_dict["epochs_begun"]
        self._position = None if key is None else _Position(key, state_dict["batches"])
        self._resumes = True

    def _skip_to(self, row: int) -> None:
        """Carry on from this row of the epoch under way, which may lie within a batch."""
        assert self._position is not None
        batches = row // self._batch_size if row < self._examples else len(self)
        self._position = _Position(self._position.key, batches, row)

    def _own(self, rows: Rows | range) -> Rows | range:
        """Return the rows of a batch that this process reads."""
        return rows

    def _batch_seed(self, index: int, key: int) -> int:
        return _mixed([index, key])

    def _layout(self) -> dict[str, int]:
        """What decides, with an epoch's key, which rows are in which batch."""
        return {
            "rows": len(self._source),
            "batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
        }

    def _check_state(self, state: Mapping[str, Any]) -> None:
        op, remedy = "load_state_dict", "pass what Loader.state_dict returned"
        if not isinstance(state, Mapping):
            raise TypeError(f"{op}: expected a dict, got {type(state).__name__}")
        if state.get("version", _VERSION) != _VERSION:
            reason = f"expected version {_VERSION} of a loader's state, got {state['version']!r}"
            raise FormatError(op, f"{reason}; upgrade Burnish", {"version": state["version"]})
        if missing := [name for name in self.state_dict() if name not in state]:
            reason = f"the state lacks {_arguments.listed(missing)}; {remedy}"
            raise FormatError(op, reason, {"missing_keys": missing})
        for name in ("seed", "key", "epochs_begun", "batches"):
            value = state[name]
            is_count = type(value) is int and value >= 0
            if not is_count and not (value is None and name in ("seed", "key")):
                reason = f"{name!r} must be an int of at least 0, got {value!r}; {remedy}"
                raise FormatError(op, reason, {"name": name})
        if state["key"] is None:
            return
        if changed := {k: (state[k], now) for k, now in self._layout().items() if state[k] != now}:
            changes = ", ".join(f"{k} was {old} and is {new}" for k, (old, new) in changed.items())
            reason = f"cannot resume within an epoch, since {changes}; make the loader as before"
            raise FormatError(op, reason, changed)
        if state["batches"] > len(self):
            reason = f"an epoch has {len(self)} batches, but the state is after {state['batches']}"
            raise FormatError(op, f"{reason}; {remedy}", {"name": "batches"})

    def _next_key(self) -> int:
        if self._seed is not None:
            return _mixed([self._epochs_begun, self._seed])
        if self._shuffle or isinstance(self._source, Samples):
            return _mixed(random.integers(2, high=2**32, device="cpu").tolist())
        # Arrays in their own order leave nothing to chance, and so leave the global stream alone.
        return 0

    def _hand_over(self, position: _Position) -> Iterator[Any]:
        with closing(self._batches(replace(position))) as batches:
            for batch in batches:
                position.batches += 1
                yield batch
        if self._position is position:
            self._position = None

    def _batches(self, start: _Position) -> Generator[Any, None, None]:
        source, double = self._readers.get(threading.get_ident(), (self._source, _core.float32))
        size, device = self._batch_size, self._device
        order: Rows | range = range(len(source))
        if self._shuffle:
            order = np.random.default_rng(start.key).permutation(len(source))
        indices = range(start.batches, len(self))

        def make(index: int, stop: threading.Event | None = None) -> Any:
            rows = self._own(order[max(index * size, start.first_row) : (index + 1) * size])
            if not len(rows):
                return None
            if not isinstance(source, Samples):
                return source.batch(rows, double, device)
            # On the global stream, what a sample draws would depend on the threads' timing.
            with _workers.own_stream(self._batch_seed(index, start.key)):
                return source.batch(_workers.until(stop, rows), double, device)

        if not self._workers:
            return (make(index) for index in indices)
        default = _core.default_device()

        def work(index: int, stop: threading.Event) -> Any:
            with use_device(default):
                return make(index, stop)

        return _workers.in_order(work, indices, self._workers)


def _has_tables(data: object) -> bool:
    return any(_frames.is_frame(x) or _frames.is_series(x) for x in parts(data).values())


def _mixed(numbers: list[int]) -> int:
    """Hash `numbers` to 53 bits, which is what every reader of JSON keeps."""
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0]) >> 11
