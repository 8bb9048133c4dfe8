"""Compiling the steps of generation and of the jobs."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from burnish._jit import Jitted

# Their callers did not ask for `jit`, and could do nothing about its warnings.
compiled = functools.partial(Jitted, warns=False)

_OWN: weakref.WeakKeyDictionary[Any, dict[Any, Jitted[..., Any]]] = weakref.WeakKeyDictionary()


def compiled_for(model: Any, function: Callable[..., Any]) -> Jitted[..., Any]:
    """Return `function` compiled for one model, so that no other uses up its budget of proofs."""
    own = _OWN.setdefault(model, {})
    return own.get(function) or own.setdefault(function, compiled(function))
