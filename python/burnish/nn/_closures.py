"""Copying the functions that a module holds. `deepcopy` leaves them on the original's layers."""

import copy
import functools
from collections import deque
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._trees import _names
from burnish._trees._names import is_part

_FUNCTIONS: tuple[type, ...] = (FunctionType, type(functools.cache(len)))


def rebind(original: object, twin: object, memo: dict[int, Any]) -> None:
    """Give `twin`, a deep copy of `original`, functions of its own where they hold layers."""
    nodes = list(_names.walk(original, stop=_FUNCTIONS))
    stale = {id(x): x for _, x, _ in nodes if isinstance(x, _FUNCTIONS) and _holds_parts(x)}
    if not stale:
        return
    fresh = {key: _copied(function, memo) for key, function in stale.items()}
    for holder in (twin, *(memo.get(id(held.item)) for held in nodes)):
        _replace(holder, fresh)
    for name, item, _ in _names.walk(twin, stop=_FUNCTIONS):
        if id(item) in stale:
            raise ArgumentError(
                "clone",
                f"the function at {name!r} uses the original's layers, and its holder cannot be "
                "changed; keep it in an attribute, a list or a dict, or make it a method",
                {"name": name},
            )


def _holds_parts(value: object) -> bool:
    return any(is_part(held.item) for held in _names.walk(value))


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """Return a copy of `value` if it belongs to the model, and otherwise `value` itself."""
    if not _holds_parts(value):
        return memo.get(id(value), value) if isinstance(value, Tensor) else value
    if not isinstance(value, _FUNCTIONS):
        rebind(value, twin := copy.deepcopy(value, memo), memo)
        return twin
    if id(value) in memo:
        return memo[id(value)]
    if not isinstance(value, FunctionType):
        cached: Any = value
        cache = functools.lru_cache(**cached.cache_parameters())
        return memo.setdefault(id(value), cache(_copied(cached.__wrapped__, memo)))
    # A variable that holds nothing of the model's stays shared with the enclosing function.
    old = value.__closure__ or ()
    cells = tuple(CellType() if _is_copied(cell, memo) else cell for cell in old)
    twin = memo[id(value)] = FunctionType(value.__code__, value.__globals__, closure=cells)
    for name in functools.WRAPPER_ASSIGNMENTS:
        setattr(twin, name, getattr(value, name))
    for cell, source in zip(cells, old, strict=True):
        if cell is not source:
            cell.cell_contents = _copied(source.cell_contents, memo)
    twin.__defaults__ = tuple(_copied(each, memo) for each in value.__defaults__ or ())
    twin.__kwdefaults__ = {k: _copied(x, memo) for k, x in (value.__kwdefaults__ or {}).items()}
    vars(twin).update({key: _copied(each, memo) for key, each in vars(value).items()})
    return twin


def _is_copied(cell: CellType, memo: dict[int, Any]) -> bool:
    with suppress(ValueError):
        value = cell.cell_contents
        return _holds_parts(value) or (isinstance(value, Tensor) and id(value) in memo)
    return False


def _replace(holder: Any, fresh: dict[int, Any]) -> None:
    """Put the new functions in the places of the old ones that `holder` itself has."""
    if isinstance(holder, functools.partial):
        function, *args = (fresh.get(id(each), each) for each in (holder.func, *holder.args))
        holder.__setstate__((function, tuple(args), holder.keywords, vars(holder)))  # type: ignore[attr-defined]
        holder = holder.keywords
    elif not isinstance(holder, dict | list | deque):
        holder = getattr(holder, "__dict__", {})
    for key, item in list(
        enumerate(holder) if isinstance(holder, list | deque) else holder.items()
    ):
        if id(item) in fresh:
            holder[key] = fresh[id(item)]
