"""Statistics of data, and scaling by them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from burnish import _core
from burnish._array.common import axis_indices, check_choice, operation
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError
from burnish._trees._state_dict import schemas_of, with_schemas
from burnish.data import _frames, _schema
from burnish.data._arrays import as_array
from burnish.data._schema import Table

if TYPE_CHECKING:
    from burnish._core import _Ints

__all__ = ["normalize", "stats"]

_NEEDED = {"standard": ("mean", "std"), "minmax": ("min", "max")}
_SLOT, _OWNER = "input.0", "stats was computed on"


@operation
def stats(data: Any, *, axis: _Ints | None = 0) -> dict[str, Tensor]:
    """Return the `"count"`, `"mean"`, `"std"`, `"min"` and `"max"` of each column, NaNs apart.

    `axis` names the axes that are reduced, or is `None` for all. `"std"` divides by the count, and
    is exactly 0 for a constant column. The dict suits `normalize(stats=)` and `bn.save`, and
    remembers a frame's columns and categories.

    >>> found = bn.data.stats([[1, 10], [3, 10]])
    >>> found["mean"].tolist(), found["std"].tolist()
    ([2.0, 10.0], [1.0, 0.0])
    """
    table = _table_of(data)
    x = _floats("stats", data, table)
    axes = axis_indices(axis, x.ndim)
    found = {name: value.squeeze(axes) for name, value in _measure(x, axes).items()}
    if table is None or (1 in axes if table.is_frame else table.columns[0].categories is None):
        return found
    return with_schemas(found, {"": _schema.dumps({_SLOT: table})})


@operation
def normalize(
    data: Any,
    method: Literal["standard", "minmax", "l2"] = "standard",
    *,
    axis: _Ints | Literal["auto"] | None = "auto",
    stats: Mapping[str, Any] | None = None,
) -> Tensor:
    """Scale each column to mean 0 and deviation 1, or to [0, 1], or each row to length 1.

    `axis` names the axes that are reduced: by default the first, or for `"l2"` the last. Pass
    the training data's `stats` to scale other data as it was; a frame's columns and categories are
    matched with theirs. A constant column becomes 0. A NaN and a row of zeros stay as they are. The
    result is float32, unless `data` is a float64 tensor.

    >>> train = np.array([[0.0, 5.0], [4.0, 5.0]])
    >>> bn.data.normalize(train).tolist()
    [[-1.0, 0.0], [1.0, 0.0]]
    >>> bn.data.normalize([[1.0, 5.0]], "minmax", stats=bn.data.stats(train)).tolist()
    [[0.25, 0.0]]
    """
    check_choice("method", method, (*_NEEDED, "l2"))
    if isinstance(axis, str):
        check_choice("axis", axis, ("auto",))
        axis = -1 if method == "l2" else 0
    if (table := _table_of(data)) is not None:
        table = _schema.loads("", schemas_of(stats).get("")).get(_SLOT, table)
    x = _floats("normalize", data, table)
    axes = axis_indices(axis, x.ndim)
    if method == "l2":
        if stats is not None:
            raise ArgumentError("", "'l2' scales each row by its own length, so leave out stats")
        scaled = _unit_length(x, axes)
    else:
        names = _NEEDED[method]
        found = _measure(x, axes) if stats is None else _given(stats, names, x, axes, table)
        offset, scale = (found[name] for name in names)
        scaled = (x - offset) / _nonzero(scale - offset if method == "minmax" else scale)
    if isinstance(data, Tensor):
        return scaled.astype(_core.float64 if data.dtype == _core.float64 else _core.float32)
    return _core.asarray(scaled, _core.float32, device=_core.default_device())


def _table_of(data: object) -> Table | None:
    return Table.of(data) if _frames.is_frame(data) or _frames.is_series(data) else None


def _floats(op: str, data: object, table: Table | None) -> Tensor:
    """Return `data` as floats. Host data stays on the CPU, in float64 if it needs the digits."""
    array = table.encode("", "data", data, owner=_OWNER) if table else as_array("", "data", data)
    x = array if isinstance(array, Tensor) else _core.asarray(array, device="cpu")
    if x.dtype.kind == "c":
        raise DTypeError("", f"expected real numbers, got {x.dtype.name}", {"dtype": x.dtype})
    if not x.size:
        raise ShapeError("", f"the data is empty: it has shape {x.shape}", {"shape": x.shape})
    if not isinstance(array, Tensor) and (infinite := np.isinf(array)).any():
        place = tuple(np.argwhere(infinite)[0].tolist())
        reason = f"expected finite numbers or NaN, got {array[place]} at {place}; replace it first"
        raise ArgumentError("", reason, {"position": place})
    is_long = x.dtype.kind in "iu" and x.dtype.itemsize > 2 and x.device.kind == "cpu"
    floats = x.astype(_core.float64 if is_long or x.dtype == _core.float64 else _core.float32)
    if isinstance(array, Tensor) and x.dtype.kind == "f":
        # Reading a tensor would wait for its device, or fail under `jit`.
        reason = "expected finite numbers or NaN, got an infinity; replace it first"
        floats = floats + _core.require(op, ~_core.isinf(x).any(), reason).astype(floats.dtype)
    return floats


def _measure(x: Tensor, axes: tuple[int, ...]) -> dict[str, Tensor]:
    """Return what `stats` does, with the reduced axes kept."""
    present = ~_core.isnan(x)
    count = present.sum(axes, keepdims=True)
    low = _core.where(present, x, math.inf).min(axes, keepdims=True)
    high = _core.where(present, x, -math.inf).max(axes, keepdims=True)
    # A mean of equal numbers can be off by a rounding, which would then pass for their spread.
    mean = _core.where(present, x, 0).sum(axes, keepdims=True) / count
    mean = _core.where(low == high, low, mean)
    deviations = _core.where(present, x - mean, 0)
    std = _length(deviations, axes) / _core.sqrt(count.astype(x.dtype))
    low, high = (_core.where(count > 0, bound, math.nan) for bound in (low, high))
    return {"count": count, "mean": mean, "std": std, "min": low, "max": high}


def _length(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Return the L2 norm, whose squares neither overflow nor vanish. At 0 its gradient is 0."""
    largest = _core.stop_gradient(_core.abs(x).max(axes, keepdims=True))
    squares = _core.square(x / _nonzero(largest)).sum(axes, keepdims=True)
    return largest * _core.sqrt(_nonzero(squares))


def _unit_length(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x / _nonzero(_length(_core.where(_core.isnan(x), 0, x), axes))


def _nonzero(divisor: Tensor) -> Tensor:
    return _core.where(divisor == 0, 1, divisor)


def _given(
    stats: Mapping[str, Any],
    names: tuple[str, ...],
    x: Tensor,
    axes: tuple[int, ...],
    table: Table | None,
) -> dict[str, Tensor]:
    """Return the caller's statistics as `_measure` would."""
    if not isinstance(stats, Mapping):
        raise TypeError(f"normalize: stats must be a dict, got {type(stats).__name__}")
    expected = tuple(size for i, size in enumerate(x.shape) if i not in axes)
    kept = tuple(1 if i in axes else size for i, size in enumerate(x.shape))
    found = {}
    for name in names:
        if name not in stats:
            raise ArgumentError("", f"stats lacks {name!r}; pass what bn.data.stats returned")
        given = stats[name]
        if table and table.is_frame and axes == (0,) and (row := _frames.as_row(given)) is not None:
            numeric = Table(tuple(c._replace(categories=None) for c in table.columns), True)
            given = numeric.encode("", f"stats[{name!r}]", row, owner="data has")[0]
        value = _core.asarray(as_array("", name, given), x.dtype, device=x.device)
        if value.shape not in (expected, ()):
            raise ShapeError(
                "",
                f"data of shape {x.shape}, reduced over axes {axes}, needs a {name!r} of shape "
                f"{expected}, got {value.shape}; use the columns and axis that stats was given",
                {"expected": expected, "got": value.shape},
            )
        found[name] = value.reshape(kept) if value.ndim else value
    return found
