"""Ranks on GPUs: through host memory, and through a simulated NCCL on simulated cards."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from distributed.launch import TIMEOUT, mpirun, program, run, succeeded
from gpu import simulator
from gpu.conftest import simulated  # noqa: F401

pytestmark = pytest.mark.slow

LIBRARY = Path("nvidia", "nccl", "lib", "libnccl.so.2")


@pytest.fixture
def real_nccl():
    if found := next((f for entry in sys.path if (f := entry / LIBRARY).is_file()), None):
        return found
    pytest.skip("the package nvidia-nccl-cu13 is not installed")


def build(folder, real, environment):
    """Compile the simulated NCCL into `folder`, which is to come first on the path."""
    (folder / LIBRARY).parent.mkdir(parents=True)
    # NVIDIA's header includes these, and needs of them only what the source declares.
    for name in ("cuda_runtime", "cuda_fp16"):
        (folder / f"{name}.h").touch()
    includes = [f"-I{path}" for path in (folder, simulator.SOURCES, real.parents[1] / "include")]
    driver = environment["LD_LIBRARY_PATH"].split(os.pathsep)[0]
    source = Path(__file__).with_name("fake_nccl.cpp")
    command = ["c++", "-std=c++17", "-Wall", "-shared", "-fPIC", *includes, source]
    linking = ["-L", driver, "-lcuda", "-o", folder / LIBRARY]
    subprocess.run([*command, *linking], check=True, timeout=TIMEOUT)


@pytest.mark.nvrtc
@pytest.mark.parametrize("route", ["nccl", "host"])
def test_two_simulated_cards(route, simulated, real_nccl, tmp_path):  # noqa: F811
    environment = simulated(devices=2)
    build(tmp_path, real_nccl, environment)
    path = os.pathsep.join([str(tmp_path), environment["PYTHONPATH"]])
    environment |= {"PYTHONPATH": path, "FAKE_NCCL_FOLDER": tmp_path}
    shown = succeeded(mpirun(2, program("cards", route), environment))
    assert shown.count("all checks passed") == 2 and "fake" not in shown, shown
    assert shown.count("destroyed") == (2 if route == "nccl" else 0)


def test_two_ranks_on_one_gpu(gpu):
    assert succeeded(mpirun(2, program("cards", "host"))).count("all checks passed") == 2


def test_nvidias_library_has_all_that_is_called(real_nccl):
    script = "from burnish.distributed._nccl import _load; print(_load().ncclGetErrorString(4))"
    assert "invalid argument" in succeeded(run([sys.executable, "-c", script]))


def test_nccl_needs_a_card():
    ended = mpirun(2, [sys.executable, "-c", "import burnish; burnish.distributed.init(nccl=True)"])
    assert ended.returncode and "nccl=True needs a CUDA device" in ended.stdout
