"""Dotted names, such as `layers.0.weight`, for the things inside nested containers."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from burnish._errors import ArgumentError

_T = TypeVar("_T")


def join(prefix: str, key: object) -> str:
    """Return the name of `key` inside the thing called `prefix`."""
    return f"{prefix}.{key}" if prefix else str(key)


def named_leaves(
    value: object, *, stop: tuple[type, ...] = (), _name: str = "", _open: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield what lists, tuples and dicts hold, by name. Instances of `stop` are not entered."""
    if not isinstance(value, dict | list | tuple) or isinstance(value, stop):
        yield _name, value
    elif id(value) not in _open:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named_leaves(
                item, stop=stop, _name=join(_name, key), _open=(*_open, id(value))
            )


def by_name(op: str, named: Iterable[tuple[str, _T]]) -> dict[str, _T]:
    """Gather pairs into a dict, refusing to let one object hide another of the same name."""
    result: dict[str, _T] = {}
    for name, item in named:
        if result.setdefault(name, item) is not item:
            raise ArgumentError(
                op, f"two tensors are both named {name!r}; rename one of them", {"name": name}
            )
    return result


def distinct(named: dict[str, _T]) -> dict[str, _T]:
    """Keep each object once, under its first name."""
    first: dict[int, tuple[str, _T]] = {}
    for name, item in named.items():
        first.setdefault(id(item), (name, item))
    return dict(first.values())
