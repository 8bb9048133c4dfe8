"""Time one training step by itself, and list the kernels that take most of it."""

import argparse
import statistics

import burnish as bn
import ours
from report import show_bytes, show_seconds
from timing import take_turns
from work import Step
from workloads import workloads

ROUNDS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", help="such as mlp or gpt-124m")
    parser.add_argument("--device", default="cpu", help="cpu, cuda, vulkan or metal, or cuda:1")
    parser.add_argument("--kernels", type=int, default=15, help="how many to list")
    arguments = parser.parse_args()
    device = bn.Device(arguments.device)
    steps = {each.name: each.work for each in workloads(device.kind) if isinstance(each.work, Step)}
    if arguments.step not in steps:
        parser.error(f"no such step: {arguments.step}; choose from {', '.join(steps)}")
    side = ours.side(steps[arguments.step], device)
    print(f"{arguments.step} on {device}: the first call took {show_seconds(side.time(1))}")
    (times,) = take_turns([side], ROUNDS)
    peak = show_bytes(bn.memory_stats(device)["peak"])
    print(f"A step takes {show_seconds(statistics.median(times))}, with a peak of {peak}")
    with bn.profile() as profile:
        side.call()
    print(profile.table(arguments.kernels))


if __name__ == "__main__":
    main()
