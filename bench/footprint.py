"""A step's first call and its peak memory, each library's in a new process."""

import ctypes
import gc
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import burnish as bn
import ours
from timing import Absent, in_new_process
from work import Step
from workloads import workloads

LATER_CALLS = 4
# A process has only one first call, and one time is noisy.
PROCESSES = 3
_STATUS, _RESET = Path("/proc/self/status"), Path("/proc/self/clear_refs")


@dataclass(frozen=True)
class Footprint:
    # The seconds by which the first call exceeds the median of the later ones.
    extra: float
    # In bytes, if it can be measured here.
    peak: int | None


def measure(name: str, seed: int, device: bn.Device) -> tuple[Footprint, int | None]:
    """Return our median extra time with our highest peak, and PyTorch's peak."""

    def run(library: str) -> Any:
        variables = {"BURNISH_DEVICE": str(device)}
        return in_new_process(__file__, [library, name, str(seed)], variables)

    runs = [Footprint(**run("burnish")) for _ in range(PROCESSES)]
    peak = None if runs[0].peak is None else max(each.peak for each in runs)
    return Footprint(statistics.median(each.extra for each in runs), peak), run("torch")


def watch_resident_set() -> Callable[[], int | None]:
    """Return a function that gives how far the resident set has risen above its present size.

    It leaves out the pages of the libraries' own code, which are read in as they are first run.
    PyTorch has far more of them, and they are no memory of the step's.
    """

    def size(key: str) -> int:
        return int(_STATUS.read_text().partition(f"\n{key}:")[2].split()[0]) * 1024

    if sys.platform != "linux":
        return lambda: None
    gc.collect()
    try:
        # Imports leave freed memory resident, in which a small model would fit unseen.
        ctypes.CDLL(None).malloc_trim(0)
        # Linux then forgets the earlier peak, such as that of making the batch.
        _RESET.write_text("5")
    except (AttributeError, OSError):
        return lambda: None
    before = size("RssAnon")
    return lambda: size("VmHWM") - size("RssFile") - size("RssShmem") - before


def of_burnish(work: Step, device: bn.Device) -> Footprint:
    arrays = ours.inputs(work, device)
    peak = watch_resident_set() if device.kind == "cpu" else lambda: bn.memory_stats(device)["peak"]
    side = ours.side(work, device, arrays)
    first, *later = (side.time(1) for _ in range(1 + LATER_CALLS))
    return Footprint(first - statistics.median(later), peak())


def peak_of_torch(work: Step, device: bn.Device) -> int | None:
    """The model keeps PyTorch's initial weights, since making Burnish's would add to the peak."""
    import torch

    import torch_peer

    try:
        place = torch_peer.place_of(device)
    except Absent:
        return None
    arrays = torch_peer.inputs(work, place)
    peak = watch_resident_set() if place.type == "cpu" else lambda: None
    trainer = torch_peer.Trainer(work, place)
    for _ in range(1 + LATER_CALLS):
        trainer(*arrays)
    return torch.cuda.max_memory_allocated(place) if place.type == "cuda" else peak()


def _here(library: str, name: str, seed: str) -> object:
    device = bn.default_device()
    work = next(each.work for each in workloads(device.kind, int(seed)) if each.name == name)
    assert isinstance(work, Step)
    return peak_of_torch(work, device) if library == "torch" else asdict(of_burnish(work, device))


if __name__ == "__main__":
    print(json.dumps(_here(*sys.argv[1:])))
