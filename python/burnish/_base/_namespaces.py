"""The run-time side of a public module, whose names are those that it imports.

A name is listed once, in the `__all__` of the private module that defines it. The public module
imports that with `*`, which type checkers and editors follow as a re-export.
"""

import importlib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from burnish._base._hints import absent

_NOTHING: Mapping[str, str] = MappingProxyType({})
_PUBLIC_DUNDERS = {"__array_api_version__", "__array_namespace_info__", "__version__"}


def publish(
    namespace: dict[str, Any],
    *,
    lazy: Mapping[str, str] = _NOTHING,
    hints: Mapping[str, str] = _NOTHING,
) -> None:
    """Give a module its `__all__`, its names that are imported at first use, and its remedies.

    `lazy` gives the module that defines a name, or that is the name. `hints` says what to write in
    the place of an absent name.
    """
    owner = namespace["__name__"]
    names = {name for name in namespace if name[0] != "_" or name in _PUBLIC_DUNDERS}
    namespace["__all__"] = sorted({*names, *lazy})

    def __getattr__(name: str) -> Any:
        if name not in lazy:
            raise absent(f"module {owner!r}", name, hints)
        module = importlib.import_module(lazy[name])
        return module if lazy[name] == f"{owner}.{name}" else getattr(module, name)

    def __dir__() -> list[str]:
        return sorted({*namespace, *lazy})

    # Python looks up any name more slowly in a module that has a `__getattr__`.
    if lazy or hints:
        namespace.update(__getattr__=__getattr__, __dir__=__dir__)
