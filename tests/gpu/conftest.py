"""The simulated card, which is built once for all the tests that use it."""

import os
import sys

import pytest

from gpu import simulator


@pytest.fixture(scope="session")
def simulated(tmp_path_factory, pytestconfig):
    """Makes the environment of a process with a simulated card."""
    base = tmp_path_factory.getbasetemp()
    # Parallel workers have their folders side by side, and share the build and its kernels.
    folder = (base.parent if hasattr(pytestconfig, "workerinput") else base) / "simulator"
    folder.mkdir(exist_ok=True)

    def environment(limits="", **settings):
        import fcntl  # Windows lacks it, and never gets here.

        if settings.get("libraries") and not all(map(simulator.real_library, simulator.LIBRARIES)):
            pytest.skip("the packages nvidia-cublas and nvidia-cudnn-cu13 are not installed")
        with open(folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            variables = simulator.build(folder, **settings)
        # Kernels from the cache would not reach NVIDIA's compiler, nor the dump.
        is_real = "real_nvrtc" in settings
        kernels = tmp_path_factory.mktemp("kernels") if is_real else folder / "kernels"
        packages = [folder, folder / "libraries"] if settings.get("libraries") else [folder]
        return variables | {
            # NVIDIA's own libraries cannot run on the simulated driver.
            "BURNISH_CUDA_LIBRARIES": "" if settings.get("libraries") else "none",
            # A kernel that does nothing would fail its trial.
            "BURNISH_GPU_LIMITS": f"no-trials,{limits}" if settings.get("run") == 0 else limits,
            # The simulated packages come before NVIDIA's.
            "PYTHONPATH": os.pathsep.join([*map(str, packages), *sys.path]),
            "BURNISH_CACHE_DIR": str(kernels),
            "BURNISH_DEVICE": "",
            "BURNISH_TEST_REQUIRE": "cuda",
        }

    return environment
