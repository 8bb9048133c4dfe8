"""A description of the installation, for bug reports."""

import os

import numpy as np

from burnish import _core, _runtime
from burnish._errors import BurnishError

__all__ = ["summary"]

_VARIABLES = (
    "BURNISH_CACHE_DIR",
    "BURNISH_CUDA_LIBRARIES",
    "BURNISH_DEVICE",
    "BURNISH_GPU_KERNELS",
    "BURNISH_GPU_LIMITS",
    "BURNISH_JIT",
    "BURNISH_KERNEL_DIR",
    "BURNISH_RUNTIME",
    "BURNISH_SIMD",
    "BURNISH_CODEGEN",
    "CUDA_HOME",
    "CUDA_PATH",
    "CUDA_VISIBLE_DEVICES",
    "VK_DRIVER_FILES",
    "VK_ICD_FILENAMES",
)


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
    lines += ["", f"Runtime: {_runtime.WHEEL} ({', '.join(('cpu', *_core.BACKENDS))})"]
    lines += [
        f"  not burnish-{kind}: {why}"
        for kind, why in _runtime.PASSED_OVER.items()
        if kind not in _core.BACKENDS
    ]
    if _core.BACKENDS:
        lines.append(f"Kernel cache: {_core.kernel_cache() or 'none'}")
    # A broken set-up is when this text is needed most, so errors become part of it.
    try:
        lines += ["", f"Default device: {_core.default_device()}"]
    except BurnishError as error:
        lines += ["", f"Default device: none ({error.reason})"]
    for device in _core.devices():
        try:
            lines += _describe(device)
        except BurnishError as error:
            lines.append(f"{device}: does not start ({error.reason})")
    if missing := _core.missing_backends():
        lines += ["", "Missing backends:", *(f"  {name}: {why}" for name, why in missing.items())]
    return "\n".join(lines)


def _describe(device: _core.Device) -> list[str]:
    info = _core.device_info(device)
    note = " (software, so never chosen as the default)" if info.get("software") else ""
    facts = {
        "memory": info["memory"] and f"{info['memory'] / 2**30:.1f} GiB",
        "threads": info.get("threads"),
        "SIMD": info.get("simd"),
        "driver": info.get("driver"),
        "dtypes": ", ".join(dtype.name for dtype in info["dtypes"]),
    }
    if paths := info.get("fast_paths"):
        facts["proved"] = ", ".join(path for path, reason in paths.items() if reason is None)
        facts |= {f"turned off, {path}": reason for path, reason in paths.items()}
    details = (f"  {name}: {value}" for name, value in facts.items() if value)
    return [f"{device}: {info['name']}{note}", *details]
