"""What `jit` and the other transforms share as decorators."""

import sys
from typing import Any


def global_name(wrapper: object) -> str | None:
    """Return the name of a decorated function, under which it has replaced its original."""
    name = getattr(wrapper, "__qualname__", "")
    found: Any = sys.modules.get(wrapper.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is wrapper else None
