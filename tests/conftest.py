"""What every test shares: devices, the Hypothesis profiles, and the check that nothing panicked."""

import gc
import os
import random
import signal
import sys
from pathlib import Path

# The oracles read these as they load, and so do the processes that tests start. On inputs as small
# as ours, their further threads only spin, and XLA's optimiser takes longer than it saves.
os.environ.update(MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", JAX_DISABLE_MOST_OPTIMIZATIONS="1")
# Burnish follows this one, and its kernels are to be tested on every core.
os.environ.pop("OMP_NUM_THREADS", None)

import hypothesis
import numpy as np
import pytest

import burnish as bn
from burnish import _core
from capi import tools as capi
from machine import DEVICES, GPU_KINDS, GPUS, lack

pytest_plugins = ["selection"]

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")

# A test, and any process that it starts, is on the CPU unless it asks for `device` or `gpu`.
os.environ["BURNISH_DEVICE"] = "cpu"
# With RUST_BACKTRACE set, the kernel compiler would capture one for each error that it discards.
os.environ["RUST_LIB_BACKTRACE"] = "0"
# Timing would change kernels, and so counts and last digits, in the middle of a test.
os.environ.setdefault("BURNISH_GPU_KERNELS", "rule")


def pytest_sessionstart():
    for marker in filter(None, os.environ.get("BURNISH_TEST_REQUIRE", "").split(",")):
        if reason := capi.lack() if marker == "capi" else lack(marker):
            raise pytest.UsageError(f"the {marker} tests are required, and cannot run: {reason}")


def pytest_collection_finish():
    # The oracles and the collected tests are millions of objects, which live to the end. Each full
    # pass of the garbage collector would take a second over them.
    gc.freeze()


def pytest_sessionfinish():
    # Native libraries would report as leaks what Python does not collect at its exit.
    gc.unfreeze()


def pytest_runtest_setup(item):
    for marker in (*GPU_KINDS, "lavapipe", "nvrtc"):
        if item.get_closest_marker(marker) and (reason := lack(marker)):
            pytest.skip(f"no {marker}: {reason}")
    for mark in item.iter_markers("capi"):
        if reason := capi.lack(mark.args):
            pytest.skip(f"no capi: {reason}")


def _default(device, monkeypatch):
    monkeypatch.setenv("BURNISH_DEVICE", str(device))
    bn.set_default_device(device)
    with bn.precision(conv="highest"):
        yield device
    bn.set_default_device("cpu")
    # An error that is still to be raised belongs to this test.
    bn.synchronize(device)


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """Runs the test with each device as the default, and with convolutions in full float32."""
    yield from _default(request.param, monkeypatch)


@pytest.fixture(params=GPUS)
def gpu(request, monkeypatch):
    """As `device`, for each kind of GPU."""
    yield from _default(request.param, monkeypatch)


@pytest.fixture
def unrounded():
    """Has quantized layers take their inputs as they are, as an oracle in floats does."""
    with bn.precision(quantized="exact"):
        yield


@pytest.fixture
def interruptible():
    """Makes Ctrl-C raise, even if the tests were started in the background, which ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def bench_scripts(monkeypatch):
    """Gives the names of the scripts in `bench/`, and lets only this test import them.

    Some share a name with a folder of tests, and `kernels` with a package that transformers tries.
    """
    folder = Path(__file__).parents[1] / "bench"
    names = [file.stem for file in folder.glob("*.py")]
    monkeypatch.syspath_prepend(folder)
    for name in names:
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield names
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def no_old_garbage():
    """For a test that counts memory, which would fall if older tensors were collected meanwhile."""
    gc.collect()


@pytest.fixture(autouse=True)
def same_draws():
    """Seeds the global streams, so that no test depends on chance or on those before it."""
    seed = 104_729  # No test's own, so a test that forgets to seed does not pass by luck.
    bn.random.seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


@pytest.fixture(autouse=True)
def no_panic(request):
    """Fail a test in which the core panicked, even if the test caught the resulting error."""
    before = _core.panic_count()
    yield
    allowed = 1 if request.node.get_closest_marker("panics") else 0
    assert _core.panic_count() - before == allowed, "the Rust core panicked"
