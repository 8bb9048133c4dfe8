"""Time finished jobs on the CPU beside their peers. Above 1, a ratio says Burnish is faster."""

import argparse
import fnmatch
import gc
import json
import os
import statistics
import sys
import time
from pathlib import Path

from jobs import all_jobs
from jobs.job import Job
from timing import Mismatch, Side, in_new_process, take_turns

OURS, SCRIPTS = "Burnish", Path(__file__).resolve().parents[1]
PACKAGES = {"PyTorch": "torch", "transformers": "transformers", "ONNX Runtime": "onnxruntime"}
PACKAGES |= {"sentence-transformers": "sentence-transformers", "OpenVINO": "openvino"}
PACKAGES |= {"faster-whisper": "faster-whisper"}


def main() -> int:
    parser = argparse.ArgumentParser("python -m jobs", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'embed-*'")
    parser.add_argument("--rounds", type=int, default=5, help="how often each side is timed")
    parser.add_argument("--ratios-only", action="store_true", help="skip first calls and memory")
    parser.add_argument("--costs-only", action="store_true", help="measure only those")
    parser.add_argument("--strict", action="store_true", help="also fail if a target is missed")
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    options, known = parser.parse_args(), all_jobs()
    jobs = [job for job in known if any(fnmatch.fnmatch(job.name, p) for p in options.patterns)]
    if not jobs:
        parser.error(f"no such job; choose from {', '.join(job.name for job in known)}")
    os.environ["BURNISH_DEVICE"] = "cpu"
    if options.alone:
        _hide_scripts()
        print(json.dumps(_alone(jobs[0], options.alone)))
        return 0

    # These import Burnish, which a peer's own process is to be without.
    from report import Report, machine, show_bytes, show_seconds, versions

    _hide_scripts()
    report = Report()
    print(f"{machine('cpu')}; {versions(PACKAGES)}")
    if not options.costs_only:
        report.table("Job", "Peer", OURS, "Peer's time", "Ratio", "Target", "Agreement")
        for job in jobs:
            with report.attempt(job.name):
                (ours, *others), notes = _times(job, options.rounds)
                for (name, peer), theirs in zip(job.peers.items(), others, strict=True):
                    ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
                    times = [show_seconds(statistics.median(each)) for each in (ours, theirs)]
                    is_met, row = ratio >= peer.target, f"{job.name} ({name})"
                    verdict = report.verdict(row, f"{peer.target:g}", is_met)
                    report.row(
                        f"`{job.name}`", name, *times, f"{ratio:.2f}", verdict, notes[name] or ""
                    )
            gc.collect()
    if not options.ratios_only:
        report.table("Job", "Library", "Importing and loading", "First call", "Peak memory")
        paths = os.pathsep.join([str(SCRIPTS), os.environ.get("PYTHONPATH", "")])
        for job, name in [(each, name) for each in jobs for name in (OURS, *each.peers)]:
            with report.attempt(job.name):
                arguments = ["jobs", job.name, "--alone", name]
                *seconds, peak = in_new_process("-m", arguments, {"PYTHONPATH": paths})
                memory = show_bytes(peak) if peak else ""
                report.row(f"`{job.name}`", name, *map(show_seconds, seconds), memory)
    return report.finish(options.strict)


def _hide_scripts() -> None:
    """transformers would take `kernels.py` for the package of that name."""
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != SCRIPTS]


def _times(job: Job, rounds: int) -> tuple[list[list[float]], dict[str, str | None]]:
    """Return the seconds of each side in each round, ours first, and how their answers compare."""
    ours, theirs = job.ours(), {name: peer.setup() for name, peer in job.peers.items()}
    answer, notes = ours(), {}
    for name, call in theirs.items():
        try:
            notes[name] = job.compare(answer, call())
        except Mismatch as error:
            raise Mismatch(f"beside {name}, {error}") from None
    sides = [Side(call, lambda _: None, lambda x: x) for call in (ours, *theirs.values())]
    return take_turns(sides, rounds), notes


def _alone(job: Job, name: str) -> tuple[float, float, int | None]:
    """Return the seconds to set one side up and to call it once, and the process's peak bytes."""
    start = time.perf_counter()
    call = job.ours() if name == OURS else job.peers[name].setup()
    loaded = time.perf_counter()
    call()
    end, peak = time.perf_counter(), None
    if sys.platform == "linux":
        peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return loaded - start, end - loaded, peak


if __name__ == "__main__":
    sys.exit(main())
