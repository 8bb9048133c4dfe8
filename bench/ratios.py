"""The table of each workload's time beside its peers'."""

import gc
import statistics
import sys
from dataclasses import dataclass

import burnish as bn
import ours
import peers
from report import Report, show_seconds
from timing import Absent, Mismatch, Side, compare, take_turns
from workloads import MEASURED, Goal, Peer, Workload


@dataclass(frozen=True)
class Times:
    """The seconds that a call took in each round, and why any side could not run."""

    ours: list[float]
    theirs: dict[Peer, list[float]]
    absent: dict[Peer, str]


def measure(workload: Workload, device: bn.Device, rounds: int) -> Times:
    """Time all the sides in the same rounds, after comparing their results."""
    work, our_side = workload.work, ours.side(workload.work, device)
    sides: dict[Peer, Side] = {}
    absent: dict[Peer, str] = {}
    for peer in (goal.peer for goal in workload.goals):
        try:
            sides[peer] = peers.side(peer, work, device)
        except Absent as reason:
            absent[peer] = str(reason)
    # For a training step, the later losses also show that the sides made the same updates.
    for _ in range(4):
        result = our_side.result()
        for peer, side in sides.items():
            try:
                compare(result, side.result(), work.dtype)
            except Mismatch as error:
                raise Mismatch(f"beside {peer}, {error}") from None
    our_times, *their_times = take_turns([our_side, *sides.values()], rounds)
    return Times(our_times, dict(zip(sides, their_times, strict=True)), absent)


def table(
    chosen: list[Workload], device: bn.Device, rounds: int, report: Report
) -> dict[str, float]:
    """Print the table. Return our median time for each workload that ran."""
    report.table("Workload", "Peer", "Burnish", "Peer's time", "Ratio", "Quartiles", "Target")
    seconds = {}
    for workload in chosen:
        with report.attempt(workload.name):
            try:
                times = measure(workload, device, rounds)
            except Absent as reason:
                times = Times([], {}, {goal.peer: str(reason) for goal in workload.goals})
            else:
                seconds[workload.name] = statistics.median(times.ours)
            for goal in workload.goals:
                _row(workload, goal, times, report)
        _release_memory(device)
    return seconds


def _row(workload: Workload, goal: Goal, times: Times, report: Report) -> None:
    peer, target, verdict = goal.peer, goal.target, ""
    if theirs := times.theirs.get(peer):
        ratios = [b / a for a, b in zip(times.ours, theirs, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        cells = show_seconds(statistics.median(theirs)), f"{median:.2f}", f"{low:.2f} to {high:.2f}"
    else:
        cells = f"absent: {times.absent[peer]}", "", ""
    if target is not None:
        text, met = "measured" if target == MEASURED else f"{target:g}", bool(theirs)
        verdict = report.verdict(f"{workload.name} ({peer})", text, met and median >= target)
    our_time = show_seconds(statistics.median(times.ours)) if times.ours else "absent"
    report.row(f"`{workload.name}`", peer, our_time, *cells, verdict)


def _release_memory(device: bn.Device) -> None:
    """What one library keeps for reuse on a card, the next workload's other sides may need."""
    if device.kind != "cpu":
        gc.collect()
        bn.empty_cache()
        if torch_peer := sys.modules.get("torch_peer"):
            torch_peer.release_memory()
