"""A GPU that shares the host's memory, where an upload may bypass the queue; and losing it."""

import json
import subprocess
import textwrap
from pathlib import Path

import pytest

from gpu.process import run
from machine import LAVAPIPE

pytestmark = [pytest.mark.vulkan, pytest.mark.lavapipe]

CONTROLS = """
import ctypes
busy, lose = (ctypes.c_int.in_dll(ctypes.CDLL(os.environ["DRIVER"]), n) for n in ("busy", "lose"))
assert not bn.device_info()["software"]
"""


@pytest.fixture(scope="module")
def on_integrated(tmp_path_factory):
    """Runs a script on the driver in `integrated.c`."""
    folder = tmp_path_factory.mktemp("integrated")
    library, manifest = folder / "integrated.so", folder / "integrated.json"
    source, real = Path(__file__).with_name("integrated.c"), LAVAPIPE / "lib" / "libvulkan_lvp.so"
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f'-DLAVAPIPE="{real}"']
    subprocess.run(["cc", *flags, "-I", LAVAPIPE / "include", source, "-o", library], check=True)
    driver = {"library_path": str(library), "api_version": "1.3.0"}
    manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
    variables = {"VK_DRIVER_FILES": manifest, "DRIVER": library, "BURNISH_DEVICE": "vulkan"}
    return lambda script: run(CONTROLS + textwrap.dedent(script), **variables)


def test_an_upload_does_not_overtake_an_older_one_to_the_same_memory(on_integrated):
    on_integrated("""
        x = bn.asarray(np.ones((64, 64), np.float32))
        (x @ x).numpy()
        # CubeCL holds back up to 32 writes, and submits once it has queued 64.
        for size in (1, 1000, 100_000):
            busy.value = 1
            product = x @ x
            unused = [bn.asarray(np.ones(size, np.float32)) for _ in range(40)]
            del unused
            busy.value = 0
            kept = [bn.asarray(np.full(size, 2, np.float32)) for _ in range(40)]
            assert [set(each.tolist()) for each in kept] == [{2}] * 40
            assert (product.numpy() == 64).all()
    """)


def test_an_upload_does_not_overtake_a_kernel_that_uses_the_same_memory(on_integrated):
    on_integrated("""
        for busy.value in (0, 1, 0):
            results = [bn.asarray(np.full(1000, i, np.float32)) + 1 for i in range(40)]
            # Each of these is dropped before its kernel has written it.
            for each in results:
                each * 2
            kept = [bn.asarray(np.full(1000, -i, np.float32)) for i in range(40)]
            assert [set(each.tolist()) for each in results] == [{i + 1} for i in range(40)]
            assert [set(each.tolist()) for each in kept] == [{-i} for i in range(40)]
    """)


def test_training_on_fresh_batches_gives_numpys_weights(on_integrated):
    on_integrated("""
        rng, expected, w = np.random.default_rng(0), np.zeros(5), bn.zeros(5)

        @bn.jit
        def step(x, y):
            w.assign(w - 0.1 * bn.grad(lambda w: bn.mean((x @ w - y) ** 2))(w))

        for number in range(20):
            busy.value = number % 3 == 0
            x, y = rng.standard_normal((33, 5), np.float32), rng.standard_normal(33, np.float32)
            step(x, y)
            expected -= 0.1 * 2 * x.T @ (x @ expected - y) / 33
        np.testing.assert_allclose(w.numpy(), expected, rtol=0, atol=1e-5)
    """)


@pytest.mark.parametrize("when", [1, 2], ids=["at once", "after a timeout"])
@pytest.mark.parametrize("wait", ["y.tolist()", "bn.synchronize()"])
def test_a_lost_device_raises_and_never_gives_numbers(on_integrated, when, wait):
    on_integrated(f"""
        x = bn.arange(4.0)
        assert (x + 1).tolist() == [1, 2, 3, 4]
        lose.value = {when}
        # A wait that never ends has to fail the test.
        import faulthandler; faulthandler.dump_traceback_later(30, exit=True)
        with pytest.raises(bn.DeviceError, match="vulkan:0"):
            y = x + 2
            {wait}
        for use in (x.tolist, bn.synchronize, lambda: bn.ones(2**22)):
            with pytest.raises(bn.DeviceError, match="restart"):
                use()
        assert bn.ones(2, device="cpu").sum().item() == 2
    """)
