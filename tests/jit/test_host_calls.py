"""Calls back into Python from a compiled function, which collectives are made of."""

import subprocess
import sys

import pytest

import burnish as bn
from burnish import _core


def test_it_runs_at_each_replay_and_an_error_changes_nothing():
    seen, total = [], bn.zeros(())

    def double(inputs):
        seen.append(inputs[0].item())
        if seen[-1] < 0:
            raise KeyError("mine")
        return [inputs[0] * 2]

    @bn.jit
    def step(x):
        total.assign(total + 1)
        total.assign(total + _core.host_call("double", double, [x + 1], [x])[0])

    for x in (1.0, 4.0):
        step(bn.asarray(x))
    with pytest.raises(KeyError, match="mine"):
        step(bn.asarray(-9.0))
    assert (seen, total.item()) == ([2, 5, -8], 16)


# While the step holds the lock of `total` and waits for the GIL, the other thread wants that lock.
MEDDLING = """
import os, threading, time
import burnish as bn
from burnish import _core

total, inside = bn.zeros(()), threading.Event()

def pause(inputs):
    inside.set()
    time.sleep(0.2)
    return inputs

def meddle():
    inside.wait()
    {}

step = bn.jit(lambda x: total.assign(total + _core.host_call("pause", pause, [x], [x])[0]))
other = threading.Thread(target=meddle)
other.start()
step(bn.ones(()))
other.join()
print(total.item())
"""


@pytest.mark.parametrize(
    ("action", "total"),
    [
        ("total.item()", 1),
        ("total.__iadd__(5)", 6),
        ("bn.jit(lambda: total.assign(total * 3))()", 3),
        ("os.wait() if os.fork() else os._exit(0)", 1),
    ],
)
def test_another_thread_cannot_deadlock_it(action, total):
    command = [sys.executable, "-c", MEDDLING.format(action)]
    assert float(subprocess.check_output(command, timeout=60)) == total
