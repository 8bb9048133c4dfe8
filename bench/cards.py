"""Giving a peer the card that Burnish uses."""

import burnish as bn
from timing import Absent

# The vendor libraries that Burnish may call on CUDA.
LIBRARIES = "BURNISH_CUDA_LIBRARIES"


def same_card(device: bn.Device, cuda_names: list[str]) -> int:
    """Return which of a peer's CUDA devices is `device`. Vulkan numbers cards in its own way."""
    name = bn.device_info(device)["name"]
    if device.kind == "cuda" and device.index < len(cuda_names):
        return device.index
    if name not in cuda_names:
        raise Absent("it does not see this card")
    return cuda_names.index(name)
