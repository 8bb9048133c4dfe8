"""A model's schema: reading frames and text labels as they were read when it was fitted."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

from burnish._base._arguments import listed
from burnish._errors import ArgumentError, BurnishError, DTypeError
from burnish.data import _frames, _schema
from burnish.data._schema import Table
from burnish.nn import Embedding
from burnish.nn._module import Module, require_module

__all__ = ["Schema", "forget_schema", "schema"]

_INPUT, _TARGET = "input", "target"
_OWNER = "the model was fitted on"


class Schema(NamedTuple):
    """What `schema` returns: `columns`, `categories` by column, and the classes' `labels`."""

    columns: list[str]
    categories: dict[str, list[Any]]
    labels: list[str] | None


def schema(model: Module) -> Schema | None:
    """Return the columns, categories and labels that `model` was fitted on, if it knows any.

    Output `i` of a classifier is the score of `labels[i]`.

    >>> model, pets = nn.Linear(1, 2), np.array(["dog", "cat"])
    >>> options = dict(loss="cross_entropy", optimizer=optim.SGD(model), epochs=1, verbose=False)
    >>> _ = bn.train.fit(model, (np.ones((2, 1)), pets), **options)
    >>> bn.train.schema(model).labels
    ['cat', 'dog']
    """
    if not (tables := _schema.loads("schema", require_module("schema", model)._schema)):
        return None
    inputs = [c for slot, t in tables.items() if slot.startswith(_INPUT) for c in t.columns]
    named = {column.name: column.categories for column in inputs if column.name is not None}
    target = tables[_TARGET].columns if _TARGET in tables else ()
    labels = target[0].categories if len(target) == 1 else None
    return Schema(
        list(named),
        {name: list(categories) for name, categories in named.items() if categories is not None},
        list(labels) if labels and isinstance(labels[0], str) else None,
    )


def forget_schema(model: Module) -> None:
    """Let the next `fit` take other columns or labels, as after replacing a first or last layer.

    >>> model = nn.Linear(1, 2)
    >>> bn.train.forget_schema(model)
    >>> bn.train.schema(model) is None
    True
    """
    for module in require_module("forget_schema", model).modules():
        vars(module).pop("_schema", None)


class Tables:
    """The schema that one call reads all its data by. `saved` is that of a checkpoint.

    With `text_labels`, a target of text that the schema lacks becomes classes.
    """

    def __init__(
        self, op: str, model: object, *, saved: str | None = None, text_labels: bool = False
    ) -> None:
        self._op, self._model, self._text_labels = op, require_module(op, model), text_labels
        self._tables = _schema.loads(op, saved or self._model._schema)
        self._owner = "the checkpoint's model was fitted on" if saved else _OWNER
        self._is_attached = self._has_met_sample = False
        # Numbers say nothing of what a head's outputs stand for, and the head may be new. So a
        # fit keeps earlier labels only once its data names them.
        earlier = () if saved else self._tables.items()
        self._unconfirmed = {slot for slot, t in earlier if slot.startswith(_TARGET) and t.has_text}

    def attach(self) -> None:
        """Make this the model's schema, with whatever is learned from now on."""
        self._is_attached = True
        if self._tables:
            kept = {slot: t for slot, t in self._tables.items() if slot not in self._unconfirmed}
            self._model._schema = _schema.dumps(kept) if kept else None

    @contextmanager
    def attached(self, has_learned: Callable[[], bool]) -> Iterator[None]:
        """Do `attach`, and undo it after an error that leaves the model as it was."""
        before = vars(self._model).get("_schema")
        self.attach()
        try:
            yield
        except BaseException:
            if not has_learned() and self._model._schema != before:
                self._model._schema = before
            raise

    @cached_property
    def has_quantities(self) -> bool:
        """Whether the integers of an input frame are quantities, and not indices."""
        return not any(isinstance(module, Embedding) for module in self._model.modules())

    def _has_frames(self) -> bool:
        tables = (*self._tables.values(), *self._of_parts)
        return bool(tables) and any(table.is_frame for table in tables)

    def row(self, name: int | str, value: Any) -> Any:
        """Return one example of an argument of `forward`, as an array if it is rows of a frame."""
        return self._row(f"{_INPUT}.{name}", "the example", value)

    def sample(self, name: str, sample: Any, *, has_target: bool, learns: bool) -> Any:
        """Return a dataset's sample, with arrays for the rows of frames and a number for text."""
        if learns and not self._has_met_sample:
            self._learn_rows(sample)
            self._has_met_sample = True
        what = f"a sample of {name}"
        if has_target and isinstance(sample, tuple) and sample[1:] and isinstance(sample[-1], str):
            sample = (*sample[:-1], self._label(what, sample[-1], learns))
        if not self._has_frames():
            return sample
        return self._with_leaves(what, sample, has_target, self._row)

    def _label(self, what: str, label: str, learns: bool) -> Any:
        """Number a label by the classes that are known. Finding more would read every sample."""
        if _TARGET in self._tables:
            return self._encoded(_TARGET, what, [label], learns)[0]
        if not self._text_labels:
            return label
        names: list[str] = getattr(self._model, "_class_names", list)()
        if label in names:
            return names.index(label)
        reason = f"{what} has the label {label!r}, and the model has no class of that name"
        remedy = "a dataset's labels are not known in advance, so have it give the class's number"
        if names:
            remedy += f", or set model.labels, which are {listed(names)}"
        raise DTypeError(self._op, f"{reason}; {remedy}", {"label": label})

    def _learn_rows(self, sample: Any) -> None:
        def learn(slot: str, what: str, value: Any) -> Any:
            row = _frames.as_row(value) if _frames.is_series(value) else None
            # The index of a slice of one column is no list of names.
            is_row = row is not None and all(isinstance(name, str) for name in row.columns)
            if is_row or _frames.is_frame(value):
                frame = row if is_row else value
                known = self._table(slot := self._by_position(slot), frame)
                # Other workers may be reading the dict.
                self._tables = self._tables | {slot: known or Table.of(frame)}
            return value

        self._with_leaves("data", sample, True, learn)
        if self._is_attached:
            self.attach()

    def _row(self, slot: str, what: str, value: Any) -> Any:
        is_frame = _frames.is_frame(value)
        if not (is_frame or _frames.is_series(value)):
            return value
        table = self._tables.get(slot := self._by_position(slot))
        if not is_frame and table is not None and not self._of_parts and table.fits_row(value):
            return value
        frame = value if is_frame else _frames.as_row(value)
        table = None if frame is None else self._table(slot, frame)
        if table is None or not table.is_frame:
            return value
        if is_frame:
            array = table.encode(self._op, what, frame, owner=self._owner)
        elif {*table.names}.isdisjoint(map(str, frame.columns)):
            # A series with none of the names is not a row of such a table, but a list of numbers.
            return value
        else:
            array = table.encode(self._op, what, frame.infer_objects(), owner=self._owner)[0]
        return array.astype(float) if slot.startswith(_INPUT) and self.has_quantities else array

    def encoded(
        self, name: str, data: Any, *, has_target: bool, learns: bool, collated: bool = False
    ) -> Any:
        """Return data or a batch with arrays for its tables. It is `data` itself if it has none.

        If it is to be `collated` by the user's function, only frames and categories are read.
        """

        def leaf(slot: str, what: str, value: Any) -> Any:
            value = _frames.from_arrow(value)
            is_table = _frames.is_frame(value) or _frames.categories(value) is not None
            if is_table or (not collated and (_frames.is_series(value) or _frames.is_text(value))):
                return self._encoded(slot, what, value, learns)
            return value

        return self._with_leaves(name, data, has_target, leaf)

    def _with_leaves(
        self, name: str, data: Any, has_target: bool, leaf: Callable[[str, str, Any], Any]
    ) -> Any:
        if not (has_target and isinstance(data, tuple | list) and len(data) > 1):
            return self._inputs(name, data, leaf)
        *inputs, target = data
        if len(inputs) == 1:
            inputs = [self._inputs(f"{name}[0]", inputs[0], leaf)]
        else:
            inputs = list(self._inputs(name, tuple(inputs), leaf))
        parts = (*inputs, map_arrays(_TARGET, f"{name}[{len(inputs)}]", target, leaf))
        return data if all(a is b for a, b in zip(parts, data, strict=True)) else parts

    def _inputs(self, what: str, inputs: Any, leaf: Callable[[str, str, Any], Any]) -> Any:
        if isinstance(inputs, tuple | Mapping):
            return map_arrays(_INPUT, what, inputs, leaf)
        return leaf(f"{_INPUT}.0", what, inputs)

    def _encoded(self, slot: str, what: str, value: Any, learns: bool) -> Any:
        is_target, slot = slot.startswith(_TARGET), self._by_position(slot)
        table = self._table(slot, value)
        if table is not None:
            try:
                self._check_names(slot, what, value, table, learns)
                array = table.encode(self._op, what, value, owner=self._owner, codes_too=is_target)
            except BurnishError as error:
                if learns and self._owner == _OWNER:
                    error.add_note("To fit it on other tables, call bn.train.forget_schema(model).")
                raise
            if slot in self._unconfirmed and not table.takes_codes(value):
                self._unconfirmed.discard(slot)
                if self._is_attached:
                    self.attach()
        else:
            table = Table.of(value, text_too=learns and is_target and self._text_labels)
            table = self._in_order_of_classes(table) if is_target else table
            has_categories = any(column.categories for column in table.columns)
            if not learns or not (
                has_categories or table.is_frame or (table.names and not is_target)
            ):
                return value
            array = table.encode(self._op, what, value, owner=self._owner)
        if learns and slot not in self._tables:
            self._tables[slot] = table
            if self._is_attached:
                self.attach()
        return array

    def _in_order_of_classes(self, target: Table) -> Table:
        """Number a target's labels as a pretrained head does, if it knows them all."""
        names: list[str] = getattr(self._model, "_class_names", list)()
        if len(target.columns) != 1 or not {*(target.columns[0].categories or [None])} <= {*names}:
            return target
        column = _schema.Column(target.columns[0].name, tuple(names))
        return Table((column,), target.is_frame)

    def _by_position(self, slot: str) -> str:
        """Name an argument of `forward` alike, whether it is passed by position or by keyword."""
        kind, *path = slot.split(".", 2)
        if kind == _INPUT and not path[0].isdigit():
            parameters = inspect.signature(self._model.forward).parameters.values()
            names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
            path[0] = str(names.index(path[0])) if path[0] in names else path[0]
        return ".".join([kind, *path])

    @cached_property
    def _of_parts(self) -> list[Table]:
        """The input frames of the fitted models that have been wrapped in this one."""
        texts = {module._schema for module in self._model.modules() if module is not self._model}
        schemas = (_schema.loads(self._op, text) for text in sorted(t for t in texts if t))
        tables = (t for each in schemas for slot, t in each.items() if slot.startswith(_INPUT))
        return [table for table in tables if table.is_frame]

    def _table(self, slot: str, value: Any) -> Table | None:
        """Return the table that the model, or else a part of it, has for a value."""
        table = self._tables.get(slot)
        if slot.startswith(_TARGET) or not (self._of_parts and _frames.is_frame(value)):
            return table
        names = {*table.names} if table else {name for name, _ in _frames.columns(value)}
        found = {t for t in (table, *self._of_parts) if t and {*t.names} == names}
        if len(found) > 1:
            raise ArgumentError(
                self._op,
                f"parts of the model were fitted on {listed(sorted(map(str, names)))} in "
                "different orders, or with other categories; fit them on one table, or call "
                "bn.train.forget_schema(model) if its forward sees to that",
            )
        # A frame of a part's width with some of its names lacks the rest, which `encode` says.
        near = (t for t in self._of_parts if len(t.names) == len(names) and names & {*t.names})
        return next(iter(found), None) or next(near, None)

    def _check_names(self, slot: str, what: str, value: Any, table: Table, learns: bool) -> None:
        own = set(table.names)
        names = [name for name, _ in _frames.columns(value) if name not in own]
        if _frames.is_frame(value):
            if (
                learns
                and table.is_frame
                and names
                and own <= {n for n, _ in _frames.columns(value)}
            ):
                reason = f"{what} has the columns {listed(names)} besides those that {self._owner}"
                raise ArgumentError(self._op, f"{reason}; drop them", {"others": names})
        elif names and any(t.names == names for t in self._tables.values() if not t.is_frame):
            reason = f"{what} is the column {names[0]!r}, which {self._owner} in another place"
            raise ArgumentError(
                self._op, f"{reason}; pass the series in that order", {"slot": slot}
            )


def map_arrays(slot: str, what: str, node: Any, leaf: Callable[[str, str, Any], Any]) -> Any:
    """Apply `leaf` inside tuples and dicts. One in which nothing changes stays the same object.

    Unlike in a tree, a list is a leaf here: it holds an array's rows.
    """
    if not isinstance(node, tuple | Mapping):
        return leaf(slot, what, node)
    items = dict(node if isinstance(node, Mapping) else enumerate(node))
    new = {k: map_arrays(f"{slot}.{k}", f"{what}[{k!r}]", item, leaf) for k, item in items.items()}
    if all(new[key] is item for key, item in items.items()):
        return node
    return new if isinstance(node, Mapping) else tuple(new.values())
