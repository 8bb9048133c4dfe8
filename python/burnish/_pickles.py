"""The names under which stored pickles look for modules that are in a package of their own.

A pickle names the module of each class and function that it holds.
"""

import sys

from burnish._base import _devices
from burnish._diagnostics import _profile, _smoke, _summary, _timing
from burnish._io import _serialize
from burnish._trees import _state_dict

sys.modules |= {
    "burnish._devices": _devices,
    "burnish._profile": _profile,
    "burnish._serialize": _serialize,
    "burnish._smoke": _smoke,
    "burnish._state_dict": _state_dict,
    "burnish._summary": _summary,
    "burnish._timing": _timing,
}
