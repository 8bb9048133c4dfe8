"""A description of the installation, for bug reports."""

import os

import numpy as np

from burnish import _core
from burnish._errors import DeviceError

_VARIABLES = ("BURNISH_DEVICE", "BURNISH_JIT")


def summary() -> str:
    """Return a text that gives versions, each device, and why each missing backend is missing.

    The command `burnish info` prints it.

    >>> bn.summary().splitlines()[0] == f"Burnish {bn.__version__}"
    True
    """
    import platform

    lines = [
        f"Burnish {_core.__version__}",
        f"Python {platform.python_version()} ({platform.python_implementation()})",
        f"NumPy {np.__version__}",
        f"Platform {platform.platform()}",
    ]
    lines += [f"{key}={os.environ[key]}" for key in _VARIABLES if key in os.environ]
    try:
        lines += ["", f"Default device: {_core.default_device()}"]
    except DeviceError as error:
        # A broken set-up is when this text is needed most.
        lines += ["", f"Default device: none ({error.reason})"]
    for device in _core.devices():
        info = _core.device_info(device)
        lines += [
            f"{device}: {info['name']}",
            f"  memory: {info['memory'] / 2**30:.1f} GiB",
            f"  threads: {info['threads']}",
            f"  SIMD: {info['simd']}",
            f"  dtypes: {', '.join(dtype.name for dtype in info['dtypes'])}",
        ]
    if missing := _core.missing_backends():
        lines += ["", "Missing backends:", *(f"  {name}: {why}" for name, why in missing.items())]
    return "\n".join(lines)
