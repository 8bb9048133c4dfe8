"""Running a script in a process of its own."""

import os
import subprocess
import sys
import textwrap

PRELUDE = "import os, numpy as np, pytest, burnish as bn; from burnish import _core, nn, optim\n"
# From 3.12 on, Python warns of a fork beside threads, which is what some of the scripts test.
FORK_WARNING = "ignore:This process:DeprecationWarning"


def start(script, environment=os.environ, options=(), **variables):
    """`options` are Python's. A variable that is None is unset."""
    variables = {**environment, **variables}
    return subprocess.Popen(
        [sys.executable, *options, "-W", FORK_WARNING, "-c", PRELUDE + textwrap.dedent(script)],
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What it printed. It has to end well, and with no complaint."""
    output, errors = process.communicate(timeout=900)
    assert (process.returncode, errors) == (0, ""), output + errors
    return output


def run(script, environment=os.environ, **variables):
    return finish(start(script, environment, **variables))
