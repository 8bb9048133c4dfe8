"""Time each workload beside its peer, and print the ratios as a Markdown table.

A ratio is the peer's time divided by ours, so above 1 Burnish is faster. The exit status is 1 if a
workload fails, or if its results differ from its peer's.
"""

import argparse
import fnmatch
import statistics
import sys

import numpy as np
import torch

import burnish as bn
import first_call
import memory
import ours
import peers
from timing import Crashed, Mismatch, compare, take_turns
from workloads import MEASURED, Workload, workloads

FIRST_CALL, CHECKPOINT = "first-call", "checkpoint"
FAILURES = (Mismatch, Crashed, bn.BurnishError)


class Report:
    """Prints rows as they come, and keeps the names of those that fell short."""

    def __init__(self) -> None:
        self.failed: list[str] = []
        self.missed: list[str] = []
        self._columns: tuple[str, ...] = ()

    def table(self, *columns: str) -> None:
        self._columns = columns
        print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")

    def row(self, *cells: object) -> None:
        cells += ("",) * (len(self._columns) - len(cells))
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    def fail(self, name: str, error: Exception) -> None:
        self.failed.append(f"{name}: {error}")
        self.row(f"`{name}`", "failed")

    def verdict(self, name: str, target: str, met: bool) -> str:
        if not met:
            self.missed.append(name)
        return target if met else f"{target}, missed"


def _show(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e3)):
        if seconds * scale >= 0.9995:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def _measure(workload: Workload, device: bn.Device, rounds: int, report: Report) -> None:
    name, work = workload.name, workload.work
    peer, make_peer = peers.choose(work, device)

    def verdict(ratio: float | None) -> str:
        if (target := workload.targets.get(device.kind)) is None:
            return ""
        text = "measured" if target == MEASURED else f"{target:g}"
        return report.verdict(name, text, ratio is not None and ratio >= target)

    if getattr(bn, work.dtype) not in bn.device_info(device)["dtypes"]:
        return report.row(f"`{name}`", peer, f"no {work.dtype}", "", "", "", verdict(None))
    our_side = ours.side(work, device)
    first = _show(our_side.time(1))
    try:
        their_side = make_peer()
    except peers.Absent:
        (our_times,) = take_turns([our_side], rounds)
        cells = ["absent", "", "", verdict(None)]
    else:
        their_side.time(1)
        # For a training step, later losses also show that both sides made the same updates.
        for _ in range(3):
            compare(our_side.result(), their_side.result(), work.dtype)
        our_times, their_times = take_turns([our_side, their_side], rounds)
        ratios = [b / a for a, b in zip(our_times, their_times, strict=True)]
        low, ratio, high = statistics.quantiles(ratios, n=4)
        their_time = _show(statistics.median(their_times))
        cells = [their_time, f"{ratio:.2f}", f"{low:.2f} to {high:.2f}", verdict(ratio)]
    our_time = _show(statistics.median(our_times))
    report.row(f"`{name}`", peer, our_time, *cells, first if work.compiled else "")


def _measure_first_call(device: bn.Device, report: Report) -> None:
    for cache, result in first_call.measure(device).items():
        verdict = ""
        if limit := first_call.TARGETS[cache].get(device.kind):
            name = f"{FIRST_CALL} ({cache})"
            verdict = report.verdict(name, f"under {limit} s", result.call < limit)
        times = _show(result.set_up), _show(result.call)
        report.row(cache, *times, result.compiled, result.from_disk, verdict)


def _measure_memory(device: bn.Device, mode: str, report: Report) -> None:
    plain, checkpointed = (peak.bytes for peak in memory.measure(device, mode))
    name, ratio = f"{CHECKPOINT} ({mode})", plain / checkpointed
    verdict = report.verdict(name, str(memory.TARGET), ratio >= memory.TARGET)
    sizes = (f"{size / 2**20:.0f} MiB" for size in (plain, checkpointed))
    report.row(f"`{name}`", *sizes, f"{ratio:.2f}", verdict)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", help=f"such as mlp, '*-1e6' or {FIRST_CALL}; all by default"
    )
    parser.add_argument("--device", default="cpu", help="cpu, cuda, vulkan or metal, or cuda:1")
    parser.add_argument("--rounds", type=int, default=21, help="how often each side is timed")
    parser.add_argument("--strict", action="store_true", help="also fail if a target is missed")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    try:
        arguments.device = bn.Device(arguments.device)
    except bn.BurnishError as error:
        parser.error(error.reason)
    kind = arguments.device.kind
    names = [workload.name for workload in workloads(kind)]
    names += [CHECKPOINT if kind == "cpu" else FIRST_CALL]
    if unknown := [name for name in arguments.workloads if not fnmatch.filter(names, name)]:
        parser.error(f"no such workload: {', '.join(unknown)}; choose from {', '.join(names)}")
    patterns = arguments.workloads or ["*"]
    arguments.workloads = [name for each in patterns for name in fnmatch.filter(names, each)]
    return arguments


def main() -> int:
    arguments, report = _arguments(), Report()
    device = arguments.device
    bn.set_default_device(device)
    info = bn.device_info(device)
    about = info["driver"] if "driver" in info else f"{info['simd']}, {info['threads']} threads"
    versions = f"PyTorch {torch.__version__}, NumPy {np.__version__}"
    print(f"{device}: {info['name']}, {about}; {versions}")

    if chosen := [each for each in workloads(device.kind) if each.name in arguments.workloads]:
        times = "Burnish", "Peer's time", "Ratio", "Quartiles"
        report.table("Workload", "Peer", *times, "Target", "First call")
    for workload in chosen:
        try:
            _measure(workload, device, arguments.rounds, report)
        except FAILURES as error:
            report.fail(workload.name, error)
    if FIRST_CALL in arguments.workloads:
        kernels = "Kernels compiled", "Read from disk"
        report.table("Kernel cache", "Set-up", "First call of `cnn`", *kernels, "Target")
        try:
            _measure_first_call(device, report)
        except FAILURES as error:
            report.fail(FIRST_CALL, error)
    if CHECKPOINT in arguments.workloads:
        peaks = f"Peak of a {memory.LAYERS}-layer gradient", "With `checkpoint`"
        report.table("Workload", *peaks, "Ratio", "Target")
        for mode in memory.MODES:
            try:
                _measure_memory(device, mode, report)
            except FAILURES as error:
                report.fail(f"{CHECKPOINT} ({mode})", error)

    for failure in report.failed:
        print(f"Failed: {failure}", file=sys.stderr)
    if report.missed:
        print(f"Targets missed: {', '.join(report.missed)}", file=sys.stderr)
    return 1 if report.failed or (arguments.strict and report.missed) else 0


if __name__ == "__main__":
    sys.exit(main())
