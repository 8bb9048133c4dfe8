"""Time many kinds of network and every eager call beside their peers, on the CPU.

A ratio is the peer's time divided by ours, and a mean is geometric. Each pair is timed in turns,
with the same threads, after their results have been compared. The exit status is 1 if any work
fails or differs from its peer's.
"""

import argparse
import dataclasses
import fnmatch
import json
import math
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import burnish as bn
import rows
import summary
from effort import QUICK, Effort
from modes import MODES, TABLES, WITH_AVX2
from networks import KINDS
from report import Report, machine, show_seconds, versions
from rows import Row
from summary import Results
from timing import Absent, Crashed, Mismatch, SomeDiffer, take_turns
from worker import Worker

# ONNX Runtime has no such setting. It takes the widest instructions that the processor has.
AVX2 = {
    "BURNISH_SIMD": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}
# The seconds after which one network, or all the calls, count as hung.
NETWORK_LIMIT, CALLS_LIMIT = 300, 3600


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--modes", help=f"of {', '.join(MODES)}; all, or with --avx2 {', '.join(WITH_AVX2)}")
    add("--networks", default="*", help=f"names or patterns, with commas: {', '.join(KINDS)}")
    add("--seed", type=int, default=0, help="draws the shapes")
    add("--quick", action="store_true", help="fewer and shorter rounds, batches and calls")
    add("--rounds", type=int, help="how often each side is timed")
    add("--batches", type=int, help="the length of a run whose sizes change")
    add("--avx2", action="store_true", help="hold us and PyTorch to AVX2; ONNX Runtime cannot be")
    add("--worst", type=int, default=10, help="how many rows of each table to print; 0 for all")
    add("--profile", type=int, nargs="?", const=8, metavar="N", help="list our N costliest kernels")
    add("--json", type=Path, metavar="FILE", help="add the rows to FILE, and summarise it all")
    add("--ours-only", action="store_true", help="take the peers' times from that file, unchecked")
    add("--plot", type=Path, metavar="FILE", help="draw the ratios, and that file's, as an SVG")
    arguments = parser.parse_args()

    def choose(patterns: str, names: Iterable[str]) -> list[str]:
        found = {pattern: fnmatch.filter(names, pattern) for pattern in patterns.split(",")}
        if unknown := [pattern for pattern, matches in found.items() if not matches]:
            parser.error(f"nothing is called {', '.join(unknown)}; choose from {', '.join(names)}")
        return list(dict.fromkeys(name for matches in found.values() for name in matches))

    usual = "compiled" if arguments.profile else ",".join(WITH_AVX2 if arguments.avx2 else MODES)
    arguments.modes = choose(arguments.modes or usual, MODES)
    arguments.networks = choose(arguments.networks, KINDS)
    counts = {key: getattr(arguments, key) for key in ("rounds", "batches")}
    counts = {key: count for key, count in counts.items() if count is not None}
    if min(counts.values(), default=1) < 1 or arguments.seed < 0:
        parser.error("--rounds and --batches must be at least 1, and --seed at least 0")
    effort = QUICK if arguments.quick else Effort()
    arguments.effort = dataclasses.replace(effort, with_peer=not arguments.ours_only, **counts)
    if arguments.profile and (bare := [name for name in arguments.modes if not MODES[name].ours]):
        parser.error(f"--profile cannot take {', '.join(bare)}")
    # A run is too long to learn only at its end that a file cannot be written.
    for path, suffix in ((arguments.json, ".json"), (arguments.plot, ".svg")):
        if path and (path.suffix != suffix or not path.parent.is_dir()):
            parser.error(f"expected a {suffix} file in a folder that exists, got {path}")
    if arguments.ours_only and not (arguments.json and arguments.json.exists()):
        parser.error("--ours-only needs the --json file of an earlier run")
    return arguments


def _each(
    worker: Worker, mode: str, names: list[str], report: Report, function: Any, *arguments: Any
) -> Iterator[Any]:
    """Yield the result for each network that gives one."""
    limit, names = (NETWORK_LIMIT, names) if MODES[mode].by_network else (CALLS_LIMIT, ["calls"])
    for name in names:
        try:
            yield worker.run(limit, function, name, *arguments)
        except Absent as reason:
            print(f"Left out of {mode}: {name}, since {reason}", flush=True)
        except SomeDiffer as error:
            report.failed.append(f"{name} ({mode}): {error.args[0]}")
            yield error.args[1]
        except (Crashed, Mismatch) as error:
            report.failed.append(f"{name} ({mode}): {error}")


def _profile(name: str, mode: str, seed: int, count: int) -> list[tuple[str, Counter[str]]]:
    """For each of a network's calls, return its table and each kernel's share of its time."""
    found = []
    for label, side in MODES[mode].ours(name, seed).items():
        side.call()
        (times,) = take_turns([side], QUICK.rounds, QUICK.seconds)
        with bn.profile() as profile:
            side.call()
        # Profiling has a cost of its own, so the whole is the time of a plain call.
        seconds, shares = statistics.median(times), Counter[str]()
        whole = max(seconds, sum(kernel.seconds for kernel in profile.kernels))
        for kernel in profile.kernels:
            shares[kernel.name.partition("[")[0].partition("+")[0]] += kernel.seconds / whole
        shares["outside kernels"] = 1 - shares.total()
        heading = f"{label} ({mode}): {show_seconds(seconds)}"
        found.append((f"\n{heading}\n{profile.table(count)}", shares))
    return found


def _profiles(worker: Worker, mode: str, arguments: argparse.Namespace, report: Report) -> None:
    total: Counter[str] = Counter()
    settings = mode, arguments.seed, arguments.profile
    for found in _each(worker, mode, arguments.networks, report, _profile, *settings):
        for table, shares in found:
            print(table, flush=True)
            total.update(shares)
    report.table(f"Kernel ({mode})", "Mean share")
    for name, share in total.most_common(20):
        report.row(name, f"{share / total.total():.1%}")


def _measure(
    worker: Worker, mode: str, arguments: argparse.Namespace, earlier: Results, report: Report
) -> Results:
    tables, measure, *_ = MODES[mode]
    settings = arguments.seed, arguments.effort
    found = list(_each(worker, mode, arguments.networks, report, measure, *settings))
    results = {}
    for at, table in enumerate(tables):
        peers, kept = {row.name: row.peer for row in earlier.get(table.title, [])}, []
        for row in (row for each in found for row in each[at]):
            if not math.isnan(row.peer):
                kept.append(row)
            elif row.name in peers:
                kept.append(row._replace(peer=peers[row.name]))
            else:
                report.failed.append(f"{row.name} ({mode}): {arguments.json} has no peer's time")
        if kept:
            print(f"\n## {table.title}")
            rows.table(kept, table.peer, arguments.worst or None, table.show)
            results[table.title] = kept
    return results


def _read(path: Path | None) -> dict[str, Results]:
    """Return the results of each kind of run, under its heading."""
    runs = json.loads(path.read_text()) if path and path.exists() else {}
    return {
        heading: {title: [Row(*row) for row in found] for title, found in results.items()}
        for heading, results in runs.items()
    }


def main() -> int:
    arguments, report = _arguments(), Report()
    runs = _read(arguments.json)
    peers = versions({"PyTorch": "torch", "ONNX Runtime": "onnxruntime"})
    heading = f"{machine('cpu')}; {peers}; seed {arguments.seed}"
    plain, held = (runs.setdefault(each, {}) for each in (heading, f"{heading}; held to AVX2"))
    stored = held if arguments.avx2 else plain
    os.environ.update({"BURNISH_DEVICE": "cpu"} | (AVX2 if arguments.avx2 else {}))
    with Worker() as worker:
        print(worker.run(NETWORK_LIMIT, machine, "cpu"), flush=True)
        for mode in arguments.modes:
            if arguments.profile:
                _profiles(worker, mode, arguments, report)
                continue
            start = time.perf_counter()
            for title, new in _measure(worker, mode, arguments, stored, report).items():
                stored[title] = list({r.name: r for r in stored.get(title, []) + new}.values())
            print(f"Measured in {time.perf_counter() - start:.0f} s", flush=True)
            if arguments.json:
                arguments.json.write_text(json.dumps(runs))
    if stored and not arguments.profile:
        print(f"\n## Summary\n\n{heading}")
        summary.show(plain, held, report)
    if arguments.plot and stored:
        import plot

        main_tables = (title for title in TABLES if TABLES[title].is_main and title in stored)
        lines = {f"{title}\nvs {TABLES[title].peer}": stored[title] for title in main_tables}
        plot.save(lines, heading + "; held to AVX2" * arguments.avx2, arguments.plot)
    return report.finish(strict=False)


if __name__ == "__main__":
    sys.exit(main())
