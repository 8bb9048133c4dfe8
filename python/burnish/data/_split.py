"""Dividing data into parts for training, validation and testing."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from burnish import random
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, ShapeError
from burnish.data import _frames
from burnish.data._arrays import Rows, count_rows, is_dataset, parts, refuse_nesting

__all__ = ["split"]

_OP = "split"


def split(
    data: Any,
    sizes: Sequence[float] = (0.8, 0.2),
    *,
    shuffle: bool = True,
    stratify: Any = None,
    seed: int | None = None,
) -> list[Any]:
    """Divide the rows of `data` into parts, each of the same form as `data`.

    `data` is an array, tensor, list, frame, series or dataset, or a tuple of them, whose rows stay
    together. `sizes` are fractions that add up to 1, or counts that add up to the number of rows.
    `stratify` holds a label for each row, and every part gets its share of each label.

    The shuffle is fixed by `seed`, or else drawn from `bn.random`.

    >>> x, y = np.zeros((10, 3)), np.arange(10) % 2
    >>> (x_train, y_train), (x_test, y_test) = bn.data.split((x, y), (0.8, 0.2), stratify=y)
    >>> x_train.shape, sorted(y_test.tolist())
    ((8, 3), [0, 1])
    """
    if not isinstance(data, tuple) and not is_dataset(data):
        got = type(data).__name__
        raise TypeError(f"{_OP}: data must be an array, a dataset or a tuple of them, got {got}")
    refuse_nesting(_OP, data)
    _frames.refuse_misaligned(_OP, {**parts(data), "stratify": stratify})
    total = count_rows(_OP, parts(data))
    counts = _counts(sizes, total)
    seed = None if seed is None else _arguments.integer(_OP, "seed", seed, low=0)
    classes = None if stratify is None else _classes(stratify, total)
    if classes is not None and not shuffle:
        raise ArgumentError(_OP, "stratify chooses rows at random, so it needs shuffle=True")

    order = np.arange(total)
    if shuffle:
        entropy = random.integers(2, high=2**32, device="cpu").tolist() if seed is None else seed
        generator = np.random.default_rng(entropy)
        order = generator.permutation(total)
    if classes is None:
        chosen = np.split(order, np.cumsum(counts)[:-1])
    else:
        chosen = [order[places] for places in _deal(classes[order], counts, generator)]
    if isinstance(data, tuple):
        return [tuple(_take(item, rows) for item in data) for rows in chosen]
    return [_take(data, rows) for rows in chosen]


def _counts(sizes: Any, total: int) -> list[int]:
    """Return the number of rows in each part."""
    if not isinstance(sizes, tuple | list):
        raise TypeError(
            f"{_OP}: sizes must be a tuple, as in (0.8, 0.2), got {type(sizes).__name__}; "
            "several arrays go in one tuple, as in split((x, y))"
        )
    shares = np.array([_arguments.real(_OP, "each of sizes", size) for size in sizes])
    are_counts = all(isinstance(size, numbers.Integral) for size in sizes)
    if are_counts and shares.sum() == total:
        counts = shares.astype(np.int64)
    elif abs(shares.sum() - 1) < 1e-6:
        # The rows left over by rounding down go to the parts that lost most by it.
        exact = shares / shares.sum() * total
        counts = exact.astype(np.int64)
        counts[np.argsort(counts - exact, kind="stable")[: total - counts.sum()]] += 1
    else:
        raise ArgumentError(
            _OP,
            f"sizes must be fractions that add up to 1, or counts that add up to the {total} "
            f"rows, got {shares.sum():g} in all",
            {"sizes": sizes, "rows": total},
        )
    if not counts.all():
        raise ArgumentError(
            _OP,
            f"every part needs a row, but {total} would be divided as {counts.tolist()}; "
            "give the empty part more, or leave it out",
            {"counts": counts.tolist()},
        )
    return [int(count) for count in counts]


def _classes(labels: Any, total: int) -> Rows:
    """Number the labels, which may be text or rows of several values, by first appearance."""
    if not is_dataset(labels) or getattr(labels, "ndim", 1) == 0:
        raise TypeError(f"{_OP}: stratify must hold a label for each row, got {labels!r:.40}")
    if len(labels) != total:
        reason = f"stratify must hold a label for each of the {total} rows, got {len(labels)}"
        raise ShapeError(_OP, reason, {"lengths": [total, len(labels)]})
    if _frames.is_series(labels):
        rows = zip(_frames.to_list(labels), _frames.is_missing(labels), strict=True)
        keys = [(None if is_missing else label,) for label, is_missing in rows]
    else:
        table = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
        keys = [tuple(row) for row in table.reshape(total, -1).tolist()]
    numbering: dict[tuple[Any, ...], int] = {}
    try:
        classes = np.array([numbering.setdefault(key, len(numbering)) for key in keys], np.int64)
    except TypeError as error:
        raise ArgumentError(_OP, f"stratify must hold numbers or text ({error})") from error
    for key in numbering:
        for label in key:
            if label is None or (isinstance(label, float) and not label.is_integer()):
                raise ArgumentError(
                    _OP,
                    f"stratify must hold classes, got {label}; fill in missing labels, and put "
                    "a continuous target in bins",
                    {"label": label},
                )
    return classes


def _deal(classes: Rows, counts: list[int], generator: np.random.Generator) -> list[Rows]:
    """Return each part's positions, ascending, with every class in proportion.

    With the rows lined up by class, a part takes evenly spaced ones of those that are left. So
    its size is exact, and its share of a class is within one row of its share of what was left.
    """
    left = np.argsort(classes, kind="stable")
    dealt = []
    for count in counts:
        picks = (np.arange(count) * len(left) + generator.integers(len(left))) // count
        dealt.append(np.sort(left[picks]))
        left = np.delete(left, picks)
    return dealt


def _take(item: Any, rows: Rows) -> Any:
    if _frames.is_frame(item) or _frames.is_series(item):
        return _frames.take(item, rows)
    if isinstance(item, Tensor | np.ndarray):
        return item[rows]
    if hasattr(item, "__array__"):
        return np.asarray(item)[rows]
    if type(item) in (list, tuple, range):
        return [item[row] for row in rows.tolist()]
    return Subset(item, rows)


class Subset:
    """Some rows of a dataset, which are fetched only when they are asked for."""

    def __init__(self, dataset: Any, rows: Rows) -> None:
        self._dataset, self._rows = dataset, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, position: int) -> Any:
        return self._dataset[int(self._rows[position])]

    def __repr__(self) -> str:
        return f"<{len(self)} rows of a {type(self._dataset).__name__}>"
