"""The first call of `cnn` in a new process, with an empty kernel cache and then a full one."""

import json
import tempfile
import time
from dataclasses import asdict, dataclass

import burnish as bn
import ours
from burnish import _core
from report import Report, show_seconds
from timing import compare, in_new_process
from workloads import CNN

NAME = "first-call"
# The most seconds that are wanted, by kind of device.
TARGETS = {"cold": {"cuda": 5}, "warm": {"cuda": 1}}
# Drivers keep compiled kernels too, which would make a cold start look better than it is.
_CACHES = (
    "BURNISH_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "MESA_SHADER_CACHE_DIR",
    "__GL_SHADER_DISK_CACHE_PATH",
)


@dataclass(frozen=True)
class FirstCall:
    # Starting the device, and putting the model, its optimizer and the batch there.
    set_up: float
    call: float
    loss: float
    compiled: int
    from_disk: int


def measure(device: bn.Device) -> dict[str, FirstCall]:
    """Return a result for each key of `TARGETS`, whose loss has been compared with the CPU's."""
    with tempfile.TemporaryDirectory() as folder:
        variables = dict.fromkeys(_CACHES, folder) | {"BURNISH_DEVICE": str(device)}
        results = {cache: FirstCall(**in_new_process(__file__, [], variables)) for cache in TARGETS}
    expected = ours.side(CNN, bn.Device("cpu")).result()
    for result in results.values():
        compare(result.loss, expected, CNN.dtype)
    return results


def table(device: bn.Device, report: Report) -> None:
    kernels = "Kernels compiled", "Read from disk"
    report.table("Kernel cache", "Set-up", "First call of `cnn`", *kernels, "Target")
    with report.attempt(NAME):
        for cache, result in measure(device).items():
            verdict = ""
            if limit := TARGETS[cache].get(device.kind):
                verdict = report.verdict(
                    f"{NAME} ({cache})", f"under {limit} s", result.call < limit
                )
            times = show_seconds(result.set_up), show_seconds(result.call)
            report.row(cache, *times, result.compiled, result.from_disk, verdict)


def _here() -> FirstCall:
    start = time.perf_counter()
    side = ours.side(CNN, bn.default_device())
    ready = time.perf_counter()
    side.wait(loss := side.call())
    done, counters = time.perf_counter(), _core.counters()
    return FirstCall(
        ready - start, done - ready, loss.item(), counters["compiled"], counters["from_disk"]
    )


if __name__ == "__main__":
    print(json.dumps(asdict(_here())))
