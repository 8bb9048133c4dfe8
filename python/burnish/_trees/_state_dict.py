"""A dict of tensors that remembers which columns of a table they were computed from."""

import sys
import weakref
from collections.abc import Mapping
from typing import Any, Self

from burnish._core import Tensor, is_tracing

# By the id of a state dict's name or tensor: the schemas of the modules that begin with that entry,
# by how many parts of the name lie within the module.
_marks: dict[int, dict[int, str]] = {}
# A name cannot be referred to weakly, so the latest ones are kept, and used again.
_names: dict[tuple[Any, ...], tuple[str, str]] = {}
_NAMES_KEPT = 256


class StateDict(dict[Any, Any]):
    """A state dict with `schemas`: the JSON of `burnish.data._schema`, by the name of a module.

    They are no entries, so that PyTorch still loads the same names.
    """

    def __init__(self, entries: Any = (), schemas: Mapping[str, str] | None = None) -> None:
        super().__init__(entries)
        self.schemas = dict(schemas or {})

    def copy(self) -> Self:
        return type(self)(self, self.schemas)

    def __or__(self, other: Any) -> Any:
        merged = super().__or__(other)
        return merged if merged is NotImplemented else type(self)(merged, self.schemas)


def with_schemas(entries: dict[Any, Any], schemas: Mapping[str, str]) -> dict[Any, Any]:
    """Return `entries`, which stay a plain dict if there are no schemas.

    A new dict that is made of the same names, or of the same tensors, has the schemas too.
    """
    if not schemas:
        return entries
    if is_tracing():
        # Marking is an effect, which would keep the function from being replayed.
        return StateDict(entries, schemas)
    names = [name for name, x in entries.items() if type(name) is str and isinstance(x, Tensor)]
    marks: dict[str, dict[int, str]] = {}
    for path, schema in schemas.items():
        prefix = f"{path}." if path else ""
        if first := next((name for name in names if name.startswith(prefix)), None):
            marks.setdefault(first, {})[first[len(prefix) :].count(".") + 1] = schema
    for name, mark in marks.items():
        _marks[id(entries[name])] = mark
        weakref.finalize(entries[name], _marks.pop, id(entries[name]), None)
    keys = (_marked_name(name, marks[name]) if name in marks else name for name in entries)
    return StateDict(zip(keys, entries.values(), strict=True), schemas)


def _marked_name(name: str, mark: dict[int, str]) -> str:
    """Return an equal string that is no one else's. A subclass would not pass `torch.load`."""
    if len(name) < 2:
        # Python shares these.
        return name
    key, own = (name, *mark.items()), name[:1] + name[1:]
    # While an equal string is interned, this one never is.
    _names[key] = own, _ = _names.pop(key, (own, sys.intern(name)))
    _marks[id(own)] = mark
    for old in list(_names)[:-_NAMES_KEPT]:
        _marks.pop(id(_names.pop(old, (None,))[0]), None)
    return own


def schemas_of(state: object) -> dict[str, str]:
    """Return the schemas that a state dict carries, by the name of a module."""
    if isinstance(state, StateDict):
        return state.schemas
    found = {}
    for name, value in state.items() if _marks and isinstance(state, Mapping) else ():
        parts = str(name).split(".")
        for depth, schema in (_marks.get(id(value)) or _marks.get(id(name), {})).items():
            if depth <= len(parts):
                found[".".join(parts[:-depth])] = schema
    return found
