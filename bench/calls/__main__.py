"""Time eager calls beside PyTorch's. Above 1, a ratio says that Burnish is faster."""

import argparse
import dataclasses
import json
import random
import sys
from pathlib import Path

import rows
from calls.grid import Case, run
from calls.scope import DTYPES, LAYOUTS
from calls.sizes import SIZES, lengths
from report import Report


def main() -> int:
    parser = argparse.ArgumentParser("python -m calls", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for calls")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, help="alone, these are contiguous")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, help="alone, these are float32")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="draws the sizes")
    parser.add_argument("--worst", type=int, default=30, help="how many rows to print")
    parser.add_argument("--json", type=Path, help="a file for every case")
    options = parser.parse_args()

    print(f"Seed {options.seed}")
    for size in options.sizes:
        print(f"- {size}: {lengths(size, options.seed)}", flush=True)
    results = run(options.seed, options.pattern, options.sizes, options.dtypes, options.layouts)
    if options.json:
        options.json.write_text(json.dumps({"seed": options.seed, **dataclasses.asdict(results)}))
    if counted := [case for case in results.cases if not case.lazy]:
        rows.table([case.row for case in counted], "Peer", options.worst)
        _print_groups(counted)
    if lazy := dict.fromkeys(f"`{case.call}`" for case in results.cases if case.lazy):
        print("\nLeft out where we put off a copy or a fill that the peer makes:", ", ".join(lazy))
    for failure in results.failures:
        print(f"Failed: {failure}", file=sys.stderr)
    return 1 if results.failures or not results.cases else 0


def _print_groups(cases: list[Case]) -> None:
    report = Report()
    report.table("Cases", "Count", "Mean", "Worst", "Which is")
    for field in ("size", "dtype", "layout"):
        for value in dict.fromkeys(getattr(case, field) for case in cases):
            group = [case.row for case in cases if getattr(case, field) == value]
            worst, mean = rows.worst_first(group)[0], f"{rows.mean(group):.2f}"
            report.row(value, str(len(group)), mean, f"{worst.ratio:.2f}", f"`{worst.name}`")


if __name__ == "__main__":
    sys.exit(main())
