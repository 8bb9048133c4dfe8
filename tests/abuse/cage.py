"""Running cases in child processes under caps, and saying which of them broke the contract.

A module of cases has `cases()`, which yields a label and a function for each, and `REFUSALS`, the
errors that they may raise. In `tests`, `python -m abuse.cage MODULE [WORD]` runs those whose
label holds the word, and prints the faults.
`BURNISH_TEST_ABUSE=SEED` asks for the long run from that seed, in place of the quick one.
"""

import importlib
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import burnish as bn
from burnish import _core

SEED = os.environ.get("BURNISH_TEST_ABUSE", "")
IS_LONG = bool(SEED)
MEMORY = 2 << 30
# Seconds for one case, far above what any needs: of the processor, and of waiting for it.
WORKING, WAITING = (120, 600) if IS_LONG else (30, 300)


def rng_for(*names):
    return random.Random(repr((SEED, names)))


def faults_in(module):
    """Run the cases of `module` in a new interpreter, and return a line for each fault."""
    command = [sys.executable, "-m", "abuse.cage", module]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    *faults, total = done.stdout.splitlines() or [""]
    assert total.endswith(" cases") and total != "0 cases", done.stderr[-2000:]
    return faults


def fault_of(case, refusals):
    """Run `case`, which may raise one of the `refusals`, and return what else went wrong."""
    panics = _core.panic_count()
    try:
        case()
    except refusals as error:
        if type(error) is bn.BurnishError:
            return f"an untyped error: {error}"
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = ([f for f in frames if "/burnish/" in f.filename] or frames)[-1]
        place = "/".join(Path(frame.filename).parts[-2:])
        return f"{type(error).__name__} at {place}:{frame.lineno}: {str(error)[:200]!r}"
    return "a panic" if _core.panic_count() > panics else None


def run(cases, refusals, report):
    """Run the cases in a child, and in a new one after each that ends its process."""
    position = memoryview(mmap.mmap(-1, 8)).cast("q")
    while position[0] < len(cases):
        if not (child := os.fork()):
            try:
                for label, case in cases[position[0] :]:
                    signal.setitimer(signal.ITIMER_PROF, WORKING)
                    signal.alarm(WAITING)
                    if fault := fault_of(case, refusals):
                        print(f"{label} => {fault}", file=report, flush=True)
                    position[0] += 1
            finally:
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if position[0] < len(cases):
            fault = "a hang" if -code in (signal.SIGPROF, signal.SIGALRM) else f"a crash ({code})"
            print(f"{cases[position[0]][0]} => {fault}", file=report, flush=True)
            position[0] += 1


def main(module, word=""):
    for limit, size in (("DATA", MEMORY), ("FSIZE", MEMORY), ("CORE", 0)):
        resource.setrlimit(getattr(resource, f"RLIMIT_{limit}"), (size, size))
    # A process that was started in the background ignores Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, open(os.dup(1), "w") as report:
        os.environ.update(BURNISH_DEVICE="cpu", HF_HUB_OFFLINE="1", HF_HOME=folder, TMPDIR=folder)
        tempfile.tempdir = folder
        found = importlib.import_module(f"abuse.{module}")
        os.chdir(folder)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        cases = [case for case in found.cases() if word in case[0]]
        run(cases, found.REFUSALS, report)
        print(len(cases), "cases", file=report)


if __name__ == "__main__":
    main(*sys.argv[1:])
