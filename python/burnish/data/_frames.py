"""Reading pandas and Polars frames and series by position, without importing either library."""

import decimal
import numbers
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish._errors import DTypeError, ShapeError

_Host = npt.NDArray[Any]


def _is(value: object, library: str, *classes: str) -> bool:
    # Whoever holds a frame has imported its library.
    module = sys.modules.get(library)
    return isinstance(value, tuple(getattr(module, name, ()) for name in classes))


def is_frame(value: object) -> bool:
    """Tell whether `value` is a table of named columns."""
    return _is(value, "pandas", "DataFrame") or _is(value, "polars", "DataFrame")


def is_series(value: object) -> bool:
    """Tell whether `value` is one column."""
    return _is(value, "polars", "Series") or _is(value, "pandas", "Series", "Index", "Categorical")


def to_array(op: str, what: str, value: Any) -> _Host:
    """Return a series as a vector, or a frame as a matrix in the dtype that holds every column."""
    if not is_frame(value):
        name = getattr(value, "name", None)
        return _column(op, what if name in (None, "") else _label(name, what), value)
    columns = []
    for name, series in _columns(value):
        columns.append(_column(op, _label(name, what), series))
        if columns[-1].ndim > 1:
            reason = f"{_label(name, what)} holds a list in each row; pass it apart, as a series"
            raise ShapeError(op, reason, {"column": name})
    if not columns:
        raise ShapeError(op, f"expected at least one column in {what}, got none")
    return np.stack(columns, axis=1)


def from_object_array(op: str, what: str, array: _Host) -> _Host:
    """Return an array of Python objects as numbers. `None` counts as missing."""
    items = array.ravel().tolist()
    missing = np.array([item is None for item in items], bool)
    if not array.ndim and missing.all():
        raise _not_numbers(op, what, "None")
    values = _from_objects(op, what, items, missing)
    return values.reshape(array.shape + values.shape[1:])


def take(value: Any, rows: npt.NDArray[np.int64]) -> Any:
    """Return some rows of a frame or series, whose categories keep their numbers."""
    if not _is(value, "polars", "DataFrame", "Series"):
        return value.take(rows)
    if is_frame(value):
        unlisted = [s for s in value.get_columns() if _is(s.dtype, "polars", "Categorical")]
        return value.with_columns([_as_enum(series) for series in unlisted])[rows]
    return (_as_enum(value) if _is(value.dtype, "polars", "Categorical") else value)[rows]


def count_categories(value: Any) -> int | None:
    """Return how many categories a series lists, if it is read as their numbers."""
    if not is_series(value) or _is(value.dtype, "polars", "Categorical"):
        return None
    categories = getattr(value.dtype, "categories", None)
    if categories is None or np.asarray(categories).dtype.kind in "biuf":
        return None
    return len(categories)


def to_list(series: Any) -> list[Any]:
    """Return what a series holds, as Python objects."""
    return list(series.to_list() if _is(series, "polars", "Series") else series.tolist())


def is_missing(series: Any) -> _Host:
    """Tell for each row of a series whether it holds no value."""
    return np.asarray(series.is_null() if _is(series, "polars", "Series") else series.isna())


def _label(name: object, what: str) -> str:
    return f"column {name!r} of {what}"


def _columns(frame: Any) -> Iterator[tuple[Any, Any]]:
    if _is(frame, "polars", "DataFrame"):
        yield from ((series.name, series) for series in frame.get_columns())
    else:
        yield from frame.items()


def _column(op: str, what: str, series: Any) -> _Host:
    if _is(series, "polars", "Series"):
        return _from_polars(op, what, series)
    return _from_pandas(op, what, sys.modules["pandas"].Series(series, copy=False))


def _from_pandas(op: str, what: str, series: Any) -> _Host:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return np.asarray(series)
    missing = is_missing(series)
    if dtype.name == "category":
        _refuse_missing(op, what, "categories", missing)
        codes, categories = np.asarray(series.cat.codes, np.int64), np.asarray(dtype.categories)
        return categories[codes] if categories.dtype.kind in "biuf" else codes
    if dtype.kind == "O":
        return _from_objects(op, what, series.tolist(), missing)
    if dtype.kind not in "biuf":
        raise _not_numbers(op, what, str(dtype))
    plain = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", None))
    if dtype.kind == "f":
        return np.asarray(series.to_numpy(plain, na_value=np.nan))
    _refuse_missing(op, what, "bools" if dtype.kind == "b" else "integers", missing)
    return np.asarray(series.to_numpy(plain))


def _from_polars(op: str, what: str, series: Any) -> _Host:
    dtype, missing = series.dtype, is_missing(series)
    if _is(dtype, "polars", "Categorical", "Enum"):
        _refuse_missing(op, what, "categories", missing)
        if _is(dtype, "polars", "Categorical"):
            warnings.warn(
                f"{op}: {what} is a Categorical, which lists no categories of its own, so its "
                "values are numbered in sorted order, and other rows may get other numbers; "
                "cast it to a pl.Enum to fix them",
                stacklevel=2,
            )
            series = _as_enum(series)
        return np.asarray(series.to_physical().to_numpy(), np.int64)
    if dtype.is_float():
        return np.asarray(series.to_numpy())
    if _is(dtype, "polars", "Boolean") or dtype.is_integer():
        _refuse_missing(op, what, "integers" if dtype.is_integer() else "bools", missing)
        if not _is(dtype, "polars", "Int128", "UInt128"):
            return np.asarray(series.to_numpy())
    elif not _is(dtype, "polars", "Decimal", "List", "Array", "Object"):
        raise _not_numbers(op, what, str(dtype))
    return _from_objects(op, what, series.to_list(), missing)


def _as_enum(series: Any) -> Any:
    # The codes of a Categorical are shared by every such column, in order of first use.
    text = series.cast(str)
    return text.cast(sys.modules["polars"].Enum(text.drop_nulls().unique().sort()))


def _from_objects(op: str, what: str, items: list[Any], missing: _Host) -> _Host:
    """Read Python objects that are all numbers, or all lists of numbers of one shape."""
    present = [item for item, absent in zip(items, missing, strict=True) if not absent]
    kinds = {type(item) for item in present}
    for kind in kinds:
        if not issubclass(kind, numbers.Real | decimal.Decimal | np.bool_ | np.ndarray | list):
            raise _not_numbers(op, what, kind.__name__)
    nested = any(issubclass(kind, np.ndarray | list) for kind in kinds)
    if not nested and not all(issubclass(kind, numbers.Integral | np.bool_) for kind in kinds):
        floats = np.full(len(items), np.nan)
        floats[~missing] = present
        return floats
    _refuse_missing(op, what, "lists" if nested else "integers", missing)
    try:
        array = np.array(present)
    except ValueError as error:
        reason = f"{what} has rows of unequal shapes; pad them with bn.data.pad_sequence"
        raise ShapeError(op, reason) from error
    if array.dtype.kind not in "biuf":
        raise _not_numbers(op, what, "lists of other things" if nested else "over 64 bits")
    return array


def _refuse_missing(op: str, what: str, kind: str, missing: _Host) -> None:
    if missing.any():
        count, first = int(missing.sum()), int(missing.argmax())
        raise DTypeError(
            op,
            f"{what} holds {kind}, which cannot be missing, but {count} of them "
            f"{'is' if count == 1 else 'are'}, first at position {first}; fill or drop those rows",
            {"missing": count, "position": first},
        )


def _not_numbers(op: str, what: str, found: str) -> DTypeError:
    return DTypeError(
        op,
        f"{what} must hold real numbers, bools or categories, got {found}; drop it, or encode it "
        "(text as a pandas 'category' or a Polars Enum, a date as a number)",
        {"dtype": found},
    )
