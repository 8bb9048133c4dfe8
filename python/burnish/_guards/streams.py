"""Random generators and iterators on the host, whose use shows only in their position."""

import gc
import itertools
import sys
from collections.abc import Hashable
from types import GeneratorType
from typing import Any

import numpy as np

from burnish._guards.layouts import is_native, module_of, of_class


def generator_source(value: object) -> str | None:
    """Return the module that `value` is a random generator of, if it is one."""
    kind = type(value)
    # Whoever has a generator has imported its module.
    if (python := sys.modules.get("random")) and kind is getattr(python, "Random", None):
        return "random"
    if module_of(kind) == "torch._C" and kind.__name__ == "Generator":
        return "torch"
    if module_of(kind).startswith("numpy.random."):
        kinds = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
        return "numpy.random" if issubclass(kind, kinds) else None
    return None


def generator_state(generator: Any) -> Hashable:
    if (source := generator_source(generator)) == "random":
        return generator.getstate()  # type: ignore[no-any-return]
    if source == "torch":
        return _frozen(generator.get_state().numpy())
    if isinstance(generator, np.random.RandomState):
        return _frozen(generator.get_state(legacy=False))
    return _frozen(getattr(generator, "bit_generator", generator).state)


def _frozen(state: Any) -> Hashable:
    if isinstance(state, dict):
        return tuple(map(_frozen, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state


def is_iterator(value: object) -> bool:
    return any(
        "__next__" in of_class(each, "__dict__") for each in of_class(type(value), "__mro__")
    )


def sources(iterator: object) -> list[Any]:
    """Return the iterators that a native one, such as a `zip`, takes its items from."""
    if type(iterator) is GeneratorType:
        return []
    parts = gc.get_referents(iterator)
    parts += [each for part in parts if type(part) is tuple for each in part[:8]]
    return [part for part in parts if is_iterator(part)]


def position(iterator: Any) -> Hashable:
    """Return how far a native iterator has come, where it tells."""
    kind = type(iterator)
    if kind is itertools.count:
        return repr(iterator)
    if module_of(kind) == "_io":
        return _offset(iterator)
    if is_native(kind) and "__length_hint__" in vars(kind):
        # An endless `repeat` raises.
        try:
            return iterator.__length_hint__()  # type: ignore[no-any-return]
        except TypeError:
            return None
    return None


def _offset(file: Any) -> Hashable:
    try:
        # Writing is printing, and a text file stops telling its offset once it is iterated over.
        return None if file.writable() else file.tell()
    except (OSError, ValueError):
        return None
