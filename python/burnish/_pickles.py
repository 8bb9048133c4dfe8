"""The names under which stored pickles look for modules, classes and functions.

A pickle names the module of each class and function that it holds. Those that moved are here.
"""

import sys
from typing import Any

from burnish import _jit
from burnish._base import _devices
from burnish._diagnostics import _profile, _smoke, _summary, _timing
from burnish._io import _serialize
from burnish._jit.jitted import _Method
from burnish._transforms import checkpoint, control
from burnish._trees import _state_dict


class _StoredMethod(_Method[Any]):
    """A compiled method whose instance is stored as `_instance`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__(state["_jitted"], state["_instance"])
        self.__class__ = _Method  # type: ignore[assignment]


vars(_jit)["_Method"] = _StoredMethod
vars(control)["checkpoint"] = checkpoint.checkpoint
sys.modules |= {
    "burnish._devices": _devices,
    "burnish._profile": _profile,
    "burnish._serialize": _serialize,
    "burnish._smoke": _smoke,
    "burnish._state_dict": _state_dict,
    "burnish._summary": _summary,
    "burnish._timing": _timing,
}
