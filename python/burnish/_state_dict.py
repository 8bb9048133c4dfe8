"""A dict of tensors that remembers which columns of a table they were computed from."""

from collections.abc import Mapping
from typing import Any, Self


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
    """Return `entries`, which stay a plain dict if there are no schemas."""
    return StateDict(entries, schemas) if schemas else entries


def schemas_of(state: object) -> dict[str, str]:
    """Return the schemas that a state dict carries."""
    return state.schemas if isinstance(state, StateDict) else {}
