"""The table of each step's floor, first call and peak memory."""

import burnish as bn
import footprint
import peak_rate
import traffic
from report import Report, show_bytes, show_seconds
from work import Step
from workloads import Workload


def table(
    timed: list[tuple[Workload, float]], seed: int, device: bn.Device, rounds: int, report: Report
) -> None:
    """Print a row for each step, which comes with the seconds that it takes us."""
    rates = {}
    for dtype in dict.fromkeys(workload.work.dtype for workload, _ in timed):
        print(flush=True)
        with report.attempt(f"peak of {dtype}"):
            best = peak_rate.measure(dtype, device, rounds)
            rates[dtype] = best.flops_per_second
            rate = f"{best.flops_per_second / 1e9:,.0f} GFLOP/s"
            print(f"Peak of {dtype} matmul: {rate}, by {best.library} at {best.side} square.")

    times = "Burnish", "Floor", "Multiple of floor", "First call's extra"
    report.table("Step", *times, "Peak memory", "PyTorch's", "Target")
    for workload, seconds in timed:
        name, work = workload.name, workload.work
        assert isinstance(work, Step)
        with report.attempt(name):
            floors = "", ""
            if work.dtype in rates:
                floor = traffic.measure(work, device).flops / rates[work.dtype]
                floors = show_seconds(floor), f"{seconds / floor:.2f}"
                # The new processes need the room.
                bn.empty_cache()
            ours, their_peak = footprint.measure(name, seed, device)
            memory = _memory(workload, ours.peak, their_peak, report)
            report.row(
                f"`{name}`", show_seconds(seconds), *floors, show_seconds(ours.extra), *memory
            )


def _memory(workload: Workload, ours: int | None, theirs: int | None, report: Report) -> list[str]:
    verdict = ""
    if workload.memory_is_limited:
        met = ours is not None and theirs is not None and ours <= theirs
        verdict = report.verdict(f"{workload.name} (memory)", "no more", met)
    return [*("absent" if peak is None else show_bytes(peak) for peak in (ours, theirs)), verdict]
