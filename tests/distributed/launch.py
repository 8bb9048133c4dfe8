"""Starting ranks with the `mpirun` of the package `mpich`."""

import os
import pickle
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

TESTS = Path(__file__).parents[1]
MPIRUN = Path(sysconfig.get_path("scripts"), "mpirun")
# Only a hang takes this long.
TIMEOUT = 200


def run(command, environment=os.environ, cwd=None, **variables):
    """Return the finished process, whose `stdout` has its errors too."""
    path = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(TESTS)]))
    variables = {**environment, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": 1, **variables}
    with subprocess.Popen(
        [str(part) for part in command],
        env={name: str(value) for name, value in variables.items()},
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate(timeout=TIMEOUT)[0]
        except subprocess.TimeoutExpired:
            # The launcher passes this on to its ranks.
            process.send_signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            raise
    return subprocess.CompletedProcess(command, process.returncode, output)


def program(name, *arguments):
    return [sys.executable, "-m", f"distributed.ranks.{name}", *arguments]


def mpirun(ranks, command, *options, **variables):
    return run([MPIRUN, "-n", ranks, *command], *options, **variables)


def succeeded(process):
    assert process.returncode == 0, process.stdout
    return process.stdout


def leave(folder, rank, value):
    """On a rank, leave a value for `left`."""
    Path(folder, f"rank{rank}.pickle").write_bytes(pickle.dumps(value))


def left(folder, ranks):
    return [pickle.loads(Path(folder, f"rank{r}.pickle").read_bytes()) for r in range(ranks)]


def run_checks(names):
    """On a rank, call the functions named `check_...` in order."""
    for name, check in list(names.items()):
        if name.startswith("check_"):
            check()
    print("all checks passed", flush=True)
