"""Time each workload beside its peer, and print the ratios as a Markdown table.

A ratio is the peer's time divided by ours, so above 1 Burnish is faster.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import burnish as bn
from workloads import WORKLOADS, Workload

SECONDS_PER_ROUND = 0.15
# Both libraries' idle threads spin for a while. This lets them go to sleep before the other runs.
SETTLE_SECONDS = 0.03


def _time(function: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) / calls


def _round(function: Callable[[], Any], calls: int) -> float:
    time.sleep(SETTLE_SECONDS)
    function()
    return _time(function, calls)


def _show(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.3g} µs"


def _measure(workload: Workload, rounds: int) -> list[str]:
    pair = workload.build()
    first_call = _time(pair.ours, 1)
    pair.theirs()
    # For a training step, later losses also show that both sides made the same updates.
    for _ in range(3):
        ours, theirs = np.asarray(pair.ours()), np.asarray(pair.theirs())
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())

    calls = 1
    while _time(pair.theirs, calls) * calls < SECONDS_PER_ROUND / 2:
        calls *= 2
    times = [(_round(pair.ours, calls), _round(pair.theirs, calls)) for _ in range(rounds)]
    ratios = [theirs / ours for ours, theirs in times]
    low, ratio, high = statistics.quantiles(ratios, n=4)
    our_time, their_time = map(statistics.median, zip(*times, strict=True))
    return [
        f"`{workload.name}`",
        workload.peer,
        _show(our_time),
        _show(their_time),
        f"{ratio:.2f}",
        f"{low:.2f} to {high:.2f}",
        f"{workload.target:g}" + ("" if ratio >= workload.target else ", missed"),
        _show(first_call) if workload.compiled else "",
    ]


def main() -> None:
    names = [workload.name for workload in WORKLOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--rounds", type=int, default=21, help="how often each side is timed")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(names):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")

    # JAX takes every core that the process may use, as Burnish does. PyTorch is told to.
    torch.set_num_threads(bn.get_num_threads())
    info = bn.device_info("cpu")
    print(
        f"{info['name']}, {info['simd']}, {info['threads']} threads; PyTorch {torch.__version__}\n"
    )
    header = [
        "Workload",
        "Peer",
        "Burnish",
        "Peer's time",
        "Ratio",
        "Quartiles",
        "Target",
        "First call",
    ]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    with bn.use_device("cpu"):
        for workload in WORKLOADS:
            if workload.name in (arguments.workloads or names):
                print(f"| {' | '.join(_measure(workload, arguments.rounds))} |", flush=True)


if __name__ == "__main__":
    main()
