"""Reading pandas and Polars frames and series, without importing either library."""

import decimal
import itertools
import numbers
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from burnish._errors import ArgumentError, DTypeError, ShapeError

_Host = npt.NDArray[Any]


def _is(value: object, library: str, *classes: str) -> bool:
    # Whoever holds a frame has imported its library.
    module = sys.modules.get(library)
    return isinstance(value, tuple(getattr(module, name, ()) for name in classes))


def is_frame(value: object) -> bool:
    """Tell whether `value` is a table of named columns."""
    return _is(value, "pandas", "DataFrame") or _is(value, "polars", "DataFrame")


def from_arrow(value: Any) -> Any:
    """Return Arrow's table as a frame, whose columns keep their names, and all else as it is."""
    return value.to_pandas() if _is(value, "pyarrow", "Table", "RecordBatch") else value


def is_series(value: object) -> bool:
    """Tell whether `value` is one column."""
    return _is(value, "polars", "Series") or _is(value, "pandas", "Series", "Index", "Categorical")


def to_array(op: str, what: str, value: Any) -> _Host:
    """Return a series as a vector, or a frame as a matrix in the dtype that holds every column."""
    arrays = [(name, column(op, label(name, what), series)) for name, series in columns(value)]
    return stacked(op, what, arrays) if is_frame(value) else arrays[0][1]


def stacked(op: str, what: str, arrays: list[tuple[str | None, _Host]]) -> _Host:
    """Return a frame's columns, which have been read one by one, as a matrix."""
    if not arrays:
        raise ShapeError(op, f"expected at least one column in {what}, got none")
    for name, array in arrays:
        if array.ndim > 1:
            reason = f"{label(name, what)} holds a list in each row; pass it apart, as a series"
            raise ShapeError(op, reason, {"column": name})
    return np.stack([array for _, array in arrays], axis=1)


def refuse_misaligned(op: str, named: Mapping[str, Any]) -> None:
    """Raise if pandas would pair the rows in another way than their positions do."""
    indexes = {
        what: x.index for what, x in named.items() if _is(x, "pandas", "DataFrame", "Series")
    }
    for (first, a), (second, b) in itertools.pairwise(indexes.items()):
        if len(a) == len(b) and not a.equals(b) and a.is_unique and a.isin(b).all():
            raise ArgumentError(
                op,
                f"{first} and {second} have the same index in different orders; to pair their rows "
                "by it, use b.loc[a.index], and to pair them as they are, reset_index(drop=True)",
            )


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


def categories(series: Any) -> list[Any] | None:
    """Return the categories of a categorical series, in its order: as numbers, or else as text."""
    if not is_series(series):
        return None
    if _is(series.dtype, "polars", "Categorical"):
        series = _as_enum(series)
    if (listed := getattr(series.dtype, "categories", None)) is None:
        return None
    values = to_list(listed)
    return values if np.asarray(listed).dtype.kind in "biuf" else [str(value) for value in values]


def is_text(value: Any) -> bool:
    """Tell whether a series, an array or a list holds text, going by its first value."""
    if _is(value, "polars", "Series"):
        return _is(value.dtype, "polars", "String")
    if is_series(value):
        return value.dtype.kind in "OU" and isinstance(next(iter(value.dropna()), None), str)
    if isinstance(value, np.ndarray) and value.ndim:
        return value.dtype.kind in "OUT" and value.size > 0 and isinstance(value.item(0), str)
    return isinstance(value, list) and bool(value) and isinstance(value[0], str)


def factorized(value: Any) -> tuple[npt.NDArray[np.int64], list[str]]:
    """Return the distinct values as text, and each row's position among them, or -1 if missing."""
    if _is(value, "polars", "Series"):
        if _is(value.dtype, "polars", "String", "Categorical", "Enum"):
            value = _as_enum(value)
            codes = value.to_physical().cast(int).fill_null(-1).to_numpy()
            return codes, to_list(value.dtype.categories)
    elif is_series(value) and (value.dtype.name == "category" or is_text(value)):
        codes, values = value.factorize()
        return np.asarray(codes, np.int64), [str(each) for each in values]
    items = to_list(value) if is_series(value) else np.asarray(value, object).ravel().tolist()
    absent = is_missing(value) if is_series(value) else [not isinstance(x, str) for x in items]
    places: dict[str, int] = {}
    pairs = zip(items, absent, strict=True)
    found = [-1 if lacks else places.setdefault(str(item), len(places)) for item, lacks in pairs]
    shape = value.shape if isinstance(value, np.ndarray) else -1
    return np.array(found, np.int64).reshape(shape), list(places)


def as_row(value: Any) -> Any:
    """Return what a frame's `mean` and the like give as a frame of one row, or else `None`."""
    if _is(value, "pandas", "Series") and not _is(value.index, "pandas", "RangeIndex"):
        return value.to_frame().T
    return value if is_frame(value) and len(value) == 1 else None


def to_list(series: Any) -> list[Any]:
    """Return what a series holds, as Python objects."""
    return list(series.to_list() if _is(series, "polars", "Series") else series.tolist())


def is_missing(series: Any) -> _Host:
    """Tell for each row of a series whether it holds no value."""
    return np.asarray(series.is_null() if _is(series, "polars", "Series") else series.isna())


def label(name: str | None, what: str) -> str:
    """Name a column for a message."""
    return what if name is None else f"column {name!r} of {what}"


def columns(value: Any) -> list[tuple[str | None, Any]]:
    """Return a frame's columns with their names as text, or anything else as its one column."""
    if _is(value, "polars", "DataFrame"):
        return [(series.name, series) for series in value.get_columns()]
    if is_frame(value):
        return [(str(name), series) for name, series in value.items()]
    name = getattr(value, "name", None)
    return [(None if name in (None, "") else str(name), value)]


def column(op: str, what: str, series: Any) -> _Host:
    """Return a series as numbers. Categories of text are numbered as the series lists them."""
    if _is(series, "polars", "Series"):
        return _from_polars(op, what, series)
    return _from_pandas(op, what, sys.modules["pandas"].Series(series, copy=False))


def _from_pandas(op: str, what: str, series: Any) -> _Host:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return np.asarray(series)
    missing = is_missing(series)
    if dtype.name == "category":
        refuse_missing(op, what, "categories", missing)
        codes, listed = np.asarray(series.cat.codes, np.int64), np.asarray(dtype.categories)
        return listed[codes] if listed.dtype.kind in "biuf" else codes
    if dtype.kind == "O":
        return _from_objects(op, what, series.tolist(), missing)
    if dtype.kind not in "biuf":
        raise _not_numbers(op, what, str(dtype))
    plain = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", None))
    if dtype.kind == "f":
        return np.asarray(series.to_numpy(plain, na_value=np.nan))
    refuse_missing(op, what, "bools" if dtype.kind == "b" else "integers", missing)
    return np.asarray(series.to_numpy(plain))


def _from_polars(op: str, what: str, series: Any) -> _Host:
    dtype, missing = series.dtype, is_missing(series)
    if _is(dtype, "polars", "Categorical", "Enum"):
        refuse_missing(op, what, "categories", missing)
        if _is(dtype, "polars", "Categorical"):
            raise DTypeError(
                op,
                f"{what} is a Categorical, which lists no categories of its own, so other rows "
                "would number them differently; cast it to a pl.Enum",
            )
        return np.asarray(series.to_physical().to_numpy(), np.int64)
    if dtype.is_float():
        return np.asarray(series.to_numpy())
    if _is(dtype, "polars", "Boolean") or dtype.is_integer():
        refuse_missing(op, what, "integers" if dtype.is_integer() else "bools", missing)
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
    refuse_missing(op, what, "lists" if nested else "integers", missing)
    try:
        array = np.array(present)
    except ValueError as error:
        reason = f"{what} has rows of unequal shapes; pad them with bn.data.pad_sequence"
        raise ShapeError(op, reason) from error
    if array.dtype.kind not in "biuf":
        raise _not_numbers(op, what, "lists of other things" if nested else "over 64 bits")
    return array


def refuse_missing(op: str, what: str, kind: str, missing: _Host) -> None:
    """Raise if a value is missing where no NaN can stand for it."""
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
