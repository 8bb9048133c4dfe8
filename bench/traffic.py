"""The kernels that one call of a step launches, and the bytes and arithmetic that they take."""

from dataclasses import dataclass

import burnish as bn
import ours
from report import Report
from work import Step


@dataclass(frozen=True)
class Traffic:
    launches: int
    bytes: int
    # Of products, convolutions and attention. Attention counts the pairs that a mask hides too.
    flops: int


def measure(work: Step, device: bn.Device) -> Traffic:
    arrays, step = ours.inputs(work, device), bn.jit(ours.step(work, device))
    # This compiles without running. The constants that it folds are no part of a later call.
    step.explain(*arrays)
    with bn.profile() as profile:
        step(*arrays)
    kernels = profile.kernels
    return Traffic(
        sum(each.calls for each in kernels),
        sum(each.bytes for each in kernels),
        sum(each.flops for each in kernels),
    )


def table(steps: dict[str, Step], device: bn.Device, report: Report) -> None:
    report.table("Step", "Kernels launched", "Bytes moved", "Arithmetic")
    for name, work in steps.items():
        with report.attempt(name):
            found = measure(work, device)
            sizes = f"{found.bytes / 1e6:,.1f} MB", f"{found.flops / 1e9:,.2f} GFLOP"
            report.row(f"`{name}`", found.launches, *sizes)
