"""Where a loader's batches come from: whole arrays, or a dataset of samples."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from burnish import _core, tree
from burnish._core import Device, DType, Tensor
from burnish._errors import DTypeError, ShapeError
from burnish.data import _frames
from burnish.data._arrays import (
    Array,
    Rows,
    as_array,
    count_rows,
    is_dataset,
    parts,
    refuse_nesting,
)
from burnish.data._collate import collate

Collate = Callable[[list[Any]], Any]


class Columns:
    """Arrays of equal length, from which a whole batch is taken in one call for each."""

    def __init__(self, data: object) -> None:
        named = {what: as_array("Loader", what, item) for what, item in parts(data).items()}
        self._rows = count_rows("Loader", named)
        self._lone = not isinstance(data, tuple)
        self.arrays = list(named.values())
        # Worked out once, since NumPy builds a dtype's name anew each time.
        self._double = [array.dtype.name == "float64" for array in self.arrays]

    def __len__(self) -> int:
        return self._rows

    def batch(self, rows: Rows | range, double: DType, device: Device | None) -> Any:
        """Return these rows as tensors on `device`, with `double` in place of float64."""
        taken = [
            _core.asarray(_take(array, rows), double if is_double else None, device=device)
            for array, is_double in zip(self.arrays, self._double, strict=True)
        ]
        return taken[0] if self._lone else tuple(taken)


def _take(array: Array, rows: Rows | range) -> Array:
    if isinstance(rows, range):
        return array[rows.start : rows.stop]
    # `take` is the quicker, but would first copy the whole of a strided array.
    if isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned:
        return array.take(rows, axis=0)
    return array[rows]


class Samples:
    """A dataset, whose samples are fetched one by one, passed through `read` and put together."""

    def __init__(
        self, dataset: Any, collate_fn: Collate | None, read: Callable[[Any], Any] | None = None
    ) -> None:
        count_rows("Loader", {"data": dataset})
        self.dataset, self.collate_fn = dataset, collate_fn
        self._read = read

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A stored pickle may hold `_dataset` and `_collate`, with `collate` itself for the default.
        if "_dataset" in state:
            collate_fn = None if state["_collate"] is collate else state["_collate"]
            state = {"dataset": state["_dataset"], "collate_fn": collate_fn, "_read": None}
        vars(self).update(state)

    def __len__(self) -> int:
        return len(self.dataset)

    def batch(self, rows: Iterable[int], double: DType, device: Device | None) -> Any:
        """Return these rows as `Columns.batch` does."""

        def place(leaf: object) -> object:
            if not isinstance(leaf, Tensor | np.ndarray):
                return leaf
            dtype = double if leaf.dtype.name == "float64" else None
            return _core.asarray(leaf, dtype, device=device)

        samples = [self.dataset[int(row)] for row in rows]
        if self._read is not None:
            samples = list(map(self._read, samples))
        return tree.map(place, (self.collate_fn or collate)(samples))


class Zipped:
    """Arrays of equal length as a dataset for a `collate_fn`, which may take text or lists."""

    def __init__(self, data: object) -> None:
        named = {what: _by_position(what, item) for what, item in parts(data).items()}
        self._rows = count_rows("Loader", named)
        self._lone = not isinstance(data, tuple)
        self._items = list(named.values())

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, row: int) -> Any:
        return self._items[0][row] if self._lone else tuple(item[row] for item in self._items)


# Stored pickles use this name.
_Zipped = Zipped


def _by_position(what: str, item: Any) -> Any:
    if isinstance(item, np.ndarray | Sequence):
        return item
    try:
        return as_array("Loader", what, item)
    except (DTypeError, ShapeError):
        if _frames.is_series(item):
            return _frames.to_list(item)
        raise


def source_of(data: Any, collate_fn: Collate | None) -> Columns | Samples:
    """Choose how to read `data`, and refuse what can be seen to be wrong with it."""
    refuse_nesting("Loader", data)
    _frames.refuse_misaligned("Loader", parts(data))
    if isinstance(data, tuple) or hasattr(data, "__array__"):
        return Samples(Zipped(data), collate_fn) if collate_fn else Columns(data)
    if not is_dataset(data):
        raise TypeError(
            "Loader: data must be a tuple of arrays, or a dataset with __len__ and __getitem__ "
            f"by position, got {type(data).__name__}"
        )
    return Samples(data, collate_fn)
