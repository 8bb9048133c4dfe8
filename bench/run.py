"""Time a few standard workloads on a GPU beside their peers, and print Markdown tables.

A ratio is the peer's time divided by ours, so above 1 Burnish is faster. The exit status is 1 if a
workload fails, or if its results differ from a peer's. They run on the CPU too, but its benchmark
is `wide.py`.
"""

import argparse
import fnmatch
import os
import sys

import burnish as bn
import checkpointing
import first_call
import ratios
import step_costs
import traffic
from cards import LIBRARIES
from report import Report, machine, versions
from work import Step
from workloads import SEED, Workload, workloads

TRAFFIC = "traffic"


def _counted(found: list[Workload]) -> dict[str, Workload]:
    """Return the steps whose traffic is counted, by the names that select them."""
    steps = (each for each in found if isinstance(each.work, Step) and each.original is None)
    return {f"{TRAFFIC}-{each.name}": each for each in steps}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    examples = f"mlp, '*-variant', {TRAFFIC}, {TRAFFIC}-cnn or {first_call.NAME}"
    parser.add_argument("workloads", nargs="*", help=f"such as {examples}; all by default")
    parser.add_argument("--device", default="cpu", help="cpu, cuda, vulkan or metal, or cuda:1")
    parser.add_argument("--rounds", type=int, default=21, help="how often each side is timed")
    parser.add_argument("--seed", type=int, default=SEED, help="draws the variants' shapes")
    parser.add_argument(
        "--ratios-only", action="store_true", help="skip the steps' floors, first calls and memory"
    )
    parser.add_argument("--strict", action="store_true", help="also fail if a target is missed")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    if arguments.device.startswith("vulkan"):
        # The steps' peer is the same kernels on CUDA, which reads this as it starts.
        os.environ.setdefault(LIBRARIES, "none")
    try:
        arguments.device = bn.Device(arguments.device)
    except bn.BurnishError as error:
        parser.error(error.reason)
    kind = arguments.device.kind
    found = workloads(kind, arguments.seed)
    names = [*(workload.name for workload in found), *_counted(found)]
    names += [checkpointing.NAME if kind == "cpu" else first_call.NAME]
    patterns = [f"{each}-*" if each == TRAFFIC else each for each in arguments.workloads or ["*"]]
    if unknown := [each for each in patterns if not fnmatch.filter(names, each)]:
        parser.error(f"no such workload: {', '.join(unknown)}; choose from {', '.join(names)}")
    arguments.workloads = {name for each in patterns for name in fnmatch.filter(names, each)}
    return arguments


def _time(chosen: list[Workload], arguments: argparse.Namespace, report: Report) -> None:
    device, rounds, seed = arguments.device, arguments.rounds, arguments.seed
    if variants := [each for each in chosen if each.original]:
        report.table("Variant", f"Shapes drawn with seed {seed}")
        for each in variants:
            report.row(f"`{each.name}`", each.work)
    seconds = ratios.table(chosen, device, rounds, report)
    steps = [each for each in chosen if isinstance(each.work, Step) and each.name in seconds]
    if steps and not arguments.ratios_only:
        timed = [(each, seconds[each.name]) for each in steps]
        step_costs.table(timed, seed, device, rounds, report)


def main() -> int:
    arguments, report = _arguments(), Report()
    device, names = arguments.device, arguments.workloads
    bn.set_default_device(device)
    print(f"{machine(device)}; {versions({'PyTorch': 'torch', 'JAX': 'jax'})}")
    found = workloads(device.kind, arguments.seed)
    chosen = [each for each in found if each.name in names]
    if chosen:
        _time(chosen, arguments, report)
    if steps := {each.name: each.work for name, each in _counted(found).items() if name in names}:
        traffic.table(steps, device, report)
    if first_call.NAME in names:
        first_call.table(device, report)
    if checkpointing.NAME in names:
        checkpointing.table(device, report)
    return report.finish(arguments.strict)


if __name__ == "__main__":
    sys.exit(main())
