"""The columns and categories of a table, by which another table is read alike."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import numpy.typing as npt

from burnish._base._arguments import listed
from burnish._errors import ArgumentError, DTypeError, FormatError, ShapeError
from burnish.data import _frames

_VERSION = 1


class Column(NamedTuple):
    name: str | None
    # Text stands for its position here. A number stands for itself.
    categories: tuple[Any, ...] | None


@dataclass(frozen=True)
class Table:
    """A frame's columns, or the one of a series or of an array of text."""

    columns: tuple[Column, ...]
    is_frame: bool

    @classmethod
    def of(cls, value: Any, *, text_too: bool = False) -> Self:
        """Describe a frame or a series. With `text_too`, text is categories, in sorted order."""
        columns = []
        for name, series in _frames.columns(value):
            categories = _frames.categories(series)
            if categories is None and text_too and _frames.is_text(series):
                categories = sorted(_frames.factorized(series)[1])
            columns.append(Column(name, None if categories is None else tuple(categories)))
        return cls(tuple(columns), _frames.is_frame(value))

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns if column.name is not None]

    @property
    def has_text(self) -> bool:
        return any(_is_text(column.categories) for column in self.columns)

    def takes_codes(self, value: Any) -> bool:
        """Tell whether `encode` with `codes_too` matches none of `value` with this table's text."""
        texts = [column.categories for column in self.columns if _is_text(column.categories)]
        given = [series for _, series in _frames.columns(value)]
        return all(_are_codes(series, known or ()) for known in texts for series in given)

    def fits_row(self, series: Any) -> bool:
        """Tell whether a series is a row of floats that is in order, and needs no `encode`."""
        names = map(str, getattr(series, "index", ()))
        is_plain = not any(column.categories for column in self.columns)
        return is_plain and list(names) == self.names and series.dtype.kind == "f"

    def encode(
        self, op: str, what: str, value: Any, *, owner: str, codes_too: bool = False
    ) -> npt.NDArray[Any]:
        """Return `value` as numbers, with these columns in this order, numbered as they were.

        `owner` ends the sentence "a column that ...". With `codes_too`, numbers in the place of
        text are taken for its positions.
        """
        arrays = []
        chosen = self._chosen(op, what, value, owner)
        for (_, known), (name, series) in zip(self.columns, chosen, strict=True):
            label = _frames.label(name, what)
            arrays.append((name, _encoded(op, label, series, known, owner, codes_too)))
        return _frames.stacked(op, what, arrays) if _frames.is_frame(value) else arrays[0][1]

    def _chosen(self, op: str, what: str, value: Any, owner: str) -> list[tuple[str | None, Any]]:
        given, count = _frames.columns(value), len(self.columns)
        names = [name for name, _ in given]
        if not (self.is_frame and _frames.is_frame(value)):
            if len(given) == count:
                return given
            expected = f"a frame with the columns {listed(self.names)}" if count > 1 else "a series"
            got = f"the columns {listed(names)}" if _frames.is_frame(value) else "one column"
            raise ShapeError(op, f"expected {what} to be {expected}, which {owner}, got {got}")
        if names == self.names:
            return given
        by_name, counts = dict(given), Counter(names) | Counter(self.names)
        if missing := [name for name in self.names if name not in by_name]:
            known = set(self.names)
            others = [name for name in names if name not in known]
            reason = f"{what} lacks the column{'s' * (len(missing) > 1)} {listed(missing)}"
            remedy = f"add that, or rename one of {listed(others)}" if others else "add that"
            details = {"missing": missing, "others": others}
            raise ArgumentError(op, f"{reason}, which {owner}; {remedy}", details)
        if repeated := list(dict.fromkeys(name for name in self.names if counts[name] > 1)):
            reason = f"cannot match the columns of {what}, since several are named"
            raise ArgumentError(
                op, f"{reason} {listed(repeated)}; rename them", {"names": repeated}
            )
        return [(name, by_name[name]) for name in self.names]


def _is_text(categories: Sequence[Any] | None) -> bool:
    return bool(categories and isinstance(categories[0], str))


def _holds_text(series: Any) -> bool:
    own = _frames.categories(series)
    return _frames.is_text(series) if own is None else _is_text(own)


def _are_codes(series: Any, known: tuple[str, ...]) -> bool:
    return not (_holds_text(series) or any(label.lstrip("-").isdigit() for label in known))


def _encoded(
    op: str, what: str, series: Any, known: tuple[Any, ...] | None, owner: str, codes_too: bool
) -> npt.NDArray[Any]:
    if known and _is_text(known):
        if codes_too and _are_codes(series, known):
            return _frames.column(op, what, series)
        codes, values = _frames.factorized(series)
        _frames.refuse_missing(op, what, "categories", codes < 0)
        places = {category: place for place, category in enumerate(known)}
        _refuse_unseen(op, what, [value for value in values if value not in places], known, owner)
        return np.array([places[value] for value in values], np.int64)[codes]
    is_categorical = _frames.categories(series) is not None
    if _holds_text(series) and (is_categorical or not _frames.is_series(series)):
        reason = f"{what} holds text, but {owner} numbers there"
        raise DTypeError(op, f"{reason}; convert it to numbers")
    numbers = _frames.column(op, what, series)
    if known:
        _refuse_unseen(op, what, np.setdiff1d(numbers, known).tolist(), known, owner)
    return numbers


def _refuse_unseen(
    op: str, what: str, unseen: list[Any], known: tuple[Any, ...], owner: str
) -> None:
    if unseen:
        raise ArgumentError(
            op,
            f"{what} has the unseen {'categories' if len(unseen) > 1 else 'category'} "
            f"{listed(unseen)}; {owner} {listed(known)}, so use those, or drop such rows",
            {"unseen": unseen, "categories": list(known)},
        )


def dumps(tables: Mapping[str, Table]) -> str:
    """Return tables, by the argument that each is for, as the text that files hold."""
    described = {
        slot: {"frame": table.is_frame, "columns": table.columns} for slot, table in tables.items()
    }
    return json.dumps({"version": _VERSION, "tables": described}, separators=(",", ":"))


def loads(op: str, text: str | None) -> dict[str, Table]:
    """Undo `dumps`. `None` stands for no tables."""
    if text is None:
        return {}
    try:
        found = json.loads(text)
        if (version := found["version"]) == _VERSION:
            return {slot: _table(**each) for slot, each in found["tables"].items()}
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise FormatError(op, "the saved schema is damaged; load the file again") from error
    reason = f"the saved schema has version {version}, and this release reads {_VERSION}"
    raise FormatError(op, f"{reason}; upgrade Burnish", {"version": version})


def of_inputs(text: str) -> str | None:
    """Return a schema without its targets, or `None` if it has nothing else."""
    tables = {slot: t for slot, t in loads("schema", text).items() if slot.startswith("input")}
    return dumps(tables) if tables else None


def _table(frame: bool, columns: list[Any]) -> Table:
    listing = (Column(name, None if known is None else tuple(known)) for name, known in columns)
    return Table(tuple(listing), frame)
