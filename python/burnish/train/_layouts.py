"""Checking that saved state is laid out as it was written, before any of it is used.

A layout is a type, a tuple of alternatives, `[layout]` for a list, `{str: layout}` for a dict with
any names, or a dict of the layouts of the entries that must be there.
"""

from collections.abc import Mapping
from typing import Any

from burnish._errors import FormatError


def fits(value: object, layout: Any) -> bool:
    """Tell whether `value` has the layout."""
    if isinstance(layout, tuple):
        return any(fits(value, each) for each in layout)
    if isinstance(layout, list):
        return isinstance(value, list) and all(fits(item, layout[0]) for item in value)
    if not isinstance(layout, dict):
        return isinstance(value, layout) and not (type(value) is int and abs(value) >= 2**63)
    if not isinstance(value, Mapping):
        return False
    if str in layout:
        return all(isinstance(k, str) and fits(item, layout[str]) for k, item in value.items())
    return all(key in value and fits(value[key], inner) for key, inner in layout.items())


def check(op: str, state: object, layout: Mapping[str, Any]) -> None:
    """Refuse a callback's state dict in which an entry is missing or damaged."""
    for key, inner in layout.items():
        if not fits(state, {key: inner}):
            reason = f"the saved state has no valid {key!r}; load what state_dict returned"
            raise FormatError(op, reason, {"key": key})
