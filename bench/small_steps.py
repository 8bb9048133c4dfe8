"""Train small networks of odd sizes on the default device, and compare the losses with the CPU's.

They are just large enough for tensor cores, vendor libraries and graphs, so they suit a sanitizer.
"""

import argparse
import sys

import numpy as np

import burnish as bn
import ours
from models import Cnn, Gpt
from timing import compare
from work import Step

MODELS = {
    "cnn": Cnn(side=13, channels=(3, 33, 40), kernels=(3, 3), hidden=70, classes=10),
    "gpt": Gpt(depth=1, heads=2, head_size=32, classes=67, length=70),
}
# At this rate each update moves the loss by more than the tolerance, so a wrong gradient shows.
STEPS = {
    f"{name}-{dtype}": Step(model, 3, dtype, lr=1e-3)
    for name, model in MODELS.items()
    for dtype in ("float32", "bfloat16")
}
# The last is replayed as a graph.
CALLS = 4


def losses(work: Step, device: bn.Device) -> list[float]:
    side = ours.side(work, device)
    return [float(side.result()) for _ in range(CALLS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", nargs="?", choices=STEPS, help="all by default")
    chosen, device = parser.parse_args().step, bn.default_device()
    for name in [chosen] if chosen else STEPS:
        got, expected = losses(STEPS[name], device), losses(STEPS[name], bn.Device("cpu"))
        print(f"{name}: {np.round(got, 4)} on {device}, and {np.round(expected, 4)} on the CPU")
        # Float32 convolutions may round their factors to TF32, which is finer than bfloat16.
        compare(got, expected, "bfloat16")
    # The results are right without a fast path that failed its trial, which would go unnoticed.
    paths = bn.device_info(device).get("fast_paths", {})
    if off := [f"{path} is turned off: {reason}" for path, reason in paths.items() if reason]:
        sys.exit("\n".join(off))


if __name__ == "__main__":
    main()
