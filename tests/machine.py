"""What this machine can test, as parameters that carry the marker of their kind of device."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import burnish as bn
from burnish import _core

GPU_KINDS = ("cuda", "vulkan", "metal")
NVRTC = next(
    (file for entry in sys.path for file in Path(entry).glob("nvidia/cu13/lib/libnvrtc.so.13")),
    None,
)
# The conda prefix that holds lavapipe, if `VK_DRIVER_FILES` names its manifest there.
LAVAPIPE = Path(os.environ.get("VK_DRIVER_FILES", "").partition("share/vulkan/icd.d/lvp_icd")[0])
_LAVAPIPE_FILES = {
    "mesa-lavapipe": "lib/libvulkan_lvp.so",
    "libvulkan-headers": "include/vulkan/vulkan.h",
    "vulkan-validation-layers": "lib/libVkLayer_khronos_validation.so",
}

# Cards of one kind run the same code, so the best of each stands for the rest.
_BEST = {device.kind: device for device in reversed(bn.devices())}


def marks(device):
    return [getattr(pytest.mark, device.kind)] if device.kind in GPU_KINDS else []


PRESENT = [_BEST[kind] for kind in ("cpu", *GPU_KINDS) if kind in _BEST]
DEVICES = [pytest.param(device, id=str(device), marks=marks(device)) for device in PRESENT]
# The absent kinds are here too, so that a run reports them as skipped.
GPUS = [
    pytest.param(_BEST.get(kind), id=kind, marks=getattr(pytest.mark, kind)) for kind in GPU_KINDS
]


def lack(marker):
    """Why tests with this marker cannot run here, or None if they can."""
    if marker == "lavapipe":
        for package, file in _LAVAPIPE_FILES.items():
            if not (LAVAPIPE / file).exists():
                return f"VK_DRIVER_FILES names no lavapipe beside conda-forge's {package}"
        return lack("vulkan") if shutil.which("cc") else "cc is not installed"
    if marker != "nvrtc":
        return (
            None if marker in _BEST else _core.missing_backends().get(marker, "it does not start")
        )
    if "cuda" not in _core.BACKENDS:
        return "this build has no CUDA backend; use make test FEATURES=cuda"
    if sys.platform != "linux":
        return "the simulated driver needs Linux"
    return None if NVRTC else "the package nvidia-cuda-nvrtc 13 is not installed"
