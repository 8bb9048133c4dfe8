"""A run that is killed outright, again and again, ends as one that never was."""

import os
import random
import signal
import subprocess
import sys

import pytest

import burnish as bn

from . import killable

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL"),
]


def start(folder, *moment):
    command = [sys.executable, killable.__file__, folder, *map(str, moment)]
    # Compiling Burnish's modules anew would be most of each run's time.
    caching = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder.parent / "code")}
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | caching)


def contents(path):
    if path.suffix == ".csv":
        return path.read_bytes()
    return bn.tree.map(lambda x: x.tobytes() if isinstance(x, bn.Tensor) else x, bn.load(path))


def test_twenty_kills_change_no_bit(tmp_path):
    calm, killed = tmp_path / "calm", tmp_path / "killed"
    rng = random.Random(0)
    steps = sorted(rng.sample(range(1, killable.STEPS - 20), 20))
    kinds = rng.sample(["step"] * 12 + ["write"] * 4 + ["rename"] * 4, 20)
    resumed_at = set()
    for step, kind in zip(steps, kinds, strict=True):
        result = start(killed, step, kind, rng.uniform(0, 0.003))
        assert result.returncode == -signal.SIGKILL, result.stderr
        # A kill inside a save leaves its folder, and the next run takes that away.
        assert (kind != "step") <= len(list(killed.glob("*.tmp"))) <= 1
        resumed_at |= {line for line in result.stdout.splitlines() if "Resumed" in line}
    assert len(resumed_at) >= 5

    for folder in (killed, calm):
        result = start(folder)
        assert result.returncode == 0, result.stderr
    names = ["best.safetensors", "checkpoint.safetensors", "log.csv", "result.safetensors"]
    assert sorted(os.listdir(killed)) == names
    for name in names:
        assert contents(killed / name) == contents(calm / name), name
