"""The guide, the example and the benchmark run on two ranks."""

import re
import sys

import pytest

from distributed.launch import TESTS, mpirun, run, succeeded

pytestmark = pytest.mark.slow

ROOT = TESTS.parent

AFTERWARDS = """
for weight in dist.all_gather(model.state_dict()).values():
    assert weight[0].tobytes() == weight[1].tobytes()
assert history["val_accuracy"][-1] > 0.8 and loss.item() < history["loss"][0] / 2
"""


def test_the_guide(tmp_path):
    """Its blocks are marked `py`, since the test of all pages would start MPI in its process."""
    page = (ROOT / "docs" / "distributed.md").read_text("utf-8")
    script = "".join(re.findall(r"^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    shown = succeeded(mpirun(2, [sys.executable, "-c", script + AFTERWARDS], cwd=tmp_path))
    assert shown.count("Epoch 10/10") == 1 and (tmp_path / "model.safetensors").exists()


def test_the_example():
    example = ROOT / "examples" / "distributed_mnist.py"
    shown = succeeded(mpirun(2, [sys.executable, example, "--epochs", 1]))
    [accuracy] = re.findall(r"Ranks: 2. Held-out accuracy: ([\d.]+)%", shown)
    assert float(accuracy) > 85


def test_the_benchmark():
    options = ["mlp", "--rounds=1", "--epochs=1", "--scale=0.02", "--no-pytorch"]
    shown = succeeded(run([sys.executable, ROOT / "bench" / "distributed.py", *options]))
    size = 4 * (785 * 256 + 257 * 128 + 129 * 10)
    assert f"| `mlp` | Burnish | {size / 1e6:.2f} MB |" in shown and "GB/s" in shown
