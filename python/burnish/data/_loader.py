"""Batches of tensors from arrays or from a dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from burnish import _arguments, _core, random, tree
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish.data._collate import Array, as_array, collate

if TYPE_CHECKING:
    from burnish._core import _DeviceLike


class Loader:
    """An iterable of batches of tensors. Each pass over it is one epoch.

    `data` is a tuple of arrays or tensors of equal length, which gives tuples; one array, which
    gives tensors; or a dataset with `__len__` and `__getitem__`, whose samples are stacked.
    `collate_fn` replaces the stacking: it takes a list of samples and returns the batch. Arrays
    in a batch become tensors on `device`, and float64 becomes float32.

    With `shuffle`, each epoch has a new order, fixed by `seed` or else drawn from `bn.random`.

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
        device: _DeviceLike | None = None,
    ) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise TypeError(f"Loader: collate_fn must be callable, got {type(collate_fn).__name__}")
        self._batch_size = _arguments.integer("Loader", "batch_size", batch_size, low=1)
        self._shuffle = bool(shuffle)
        self._drop_last = bool(drop_last)
        self._seed = None if seed is None else _arguments.integer("Loader", "seed", seed, low=0)
        self._collate_fn = collate_fn
        self._device = None if device is None else _core.Device(device)
        self._data = _as_dataset(data)
        self._epoch = 0

    @property
    def batch_size(self) -> int:
        """The number of rows in each batch but, without `drop_last`, the last."""
        return self._batch_size

    def __len__(self) -> int:
        full, rest = divmod(len(self._data), self._batch_size)
        return full + bool(rest and not self._drop_last)

    def __iter__(self) -> Iterator[Any]:
        order, size = self._next_order(), self._batch_size
        return (self._batch(order[i * size : (i + 1) * size]) for i in range(len(self)))

    def _next_order(self) -> npt.NDArray[np.int64]:
        if not self._shuffle:
            return np.arange(len(self._data))
        if self._seed is None:
            entropy = random.integers(2, high=2**32, device="cpu").tolist()
        else:
            entropy = [self._epoch, self._seed]
        self._epoch += 1
        return np.random.default_rng(entropy).permutation(len(self._data))

    def _batch(self, rows: npt.NDArray[np.int64]) -> Any:
        if isinstance(self._data, _Columns) and self._collate_fn is None:
            batch = self._data[rows]
        else:
            batch = (self._collate_fn or collate)([self._data[row] for row in rows.tolist()])
        return tree.map(self._place, batch)

    def _place(self, leaf: object) -> object:
        if not isinstance(leaf, Tensor | np.ndarray):
            return leaf
        dtype = _core.float32 if leaf.dtype.name == "float64" else None
        return _core.asarray(leaf, dtype, device=self._device)


class _Columns:
    """Arrays read as one dataset, from which a whole batch is taken in one call per array."""

    def __init__(self, data: object) -> None:
        self._lone = not isinstance(data, tuple)
        self._arrays: list[Array] = []
        for position, item in enumerate(data if isinstance(data, tuple) else [data]):
            what = "data" if self._lone else f"data[{position}]"
            self._arrays.append(as_array(what, item))
            if self._arrays[-1].ndim == 0:
                raise ShapeError(
                    "Loader",
                    f"{what} must have an axis of rows, got a scalar; "
                    "a tuple holds whole arrays, and a list holds samples",
                )
        if not self._arrays:
            raise ArgumentError("Loader", "expected at least one array, got an empty tuple")
        lengths = [len(array) for array in self._arrays]
        if len(set(lengths)) > 1:
            raise ShapeError(
                "Loader", f"the arrays must be equally long, got {lengths}", {"lengths": lengths}
            )

    def __len__(self) -> int:
        return len(self._arrays[0])

    def __getitem__(self, rows: int | npt.NDArray[np.int64]) -> Any:
        taken = tuple(array[rows] for array in self._arrays)
        return taken[0] if self._lone else taken


def _as_dataset(data: Any) -> Any:
    if isinstance(data, tuple) or hasattr(data, "__array__"):
        return _Columns(data)
    indexable = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not indexable or isinstance(data, Mapping | str | bytes):
        raise TypeError(
            "Loader: data must be a tuple of arrays, or a dataset with __len__ and __getitem__ "
            f"by position, got {type(data).__name__}"
        )
    return data
