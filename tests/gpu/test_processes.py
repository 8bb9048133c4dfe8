"""What shows only in a new process: starting, `fork`, lesser devices and the kernel cache."""

import json
import os
import sys

import pytest

import burnish as bn
from burnish import _core
from gpu.process import finish, run, start

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and fork")


@on_linux
def test_importing_and_using_the_cpu_start_no_driver_and_no_thread():
    run(
        """
        assert len(os.listdir("/proc/self/task")) == 1
        assert bn.ones(3).sum().item() == 3
        libraries = open("/proc/self/maps").read()
        assert not any(name in libraries for name in ("libvulkan", "libcuda", "libnvrtc"))
        assert len(os.listdir("/proc/self/task")) == 1
        """,
        OPENBLAS_NUM_THREADS=1,
    )


def test_the_default_is_the_best_hardware():
    best = next(d for d in bn.devices() if not bn.device_info(d).get("software"))
    assert run("print(bn.default_device())", BURNISH_DEVICE=None).strip() == best


@pytest.mark.vulkan
def test_without_a_vulkan_driver_the_cpu_works_and_the_remedy_is_named(tmp_path):
    run(
        """
        assert bn.ones(3).sum().item() == 3
        assert "vulkan: no Vulkan driver lists a device; install" in bn.summary()
        with pytest.raises(bn.DeviceError, match="install your GPU's driver"):
            bn.ones(3, device="vulkan")
        """,
        BURNISH_DEVICE=None,
        VK_DRIVER_FILES=tmp_path / "none.json",
        VK_ICD_FILENAMES=tmp_path / "none.json",
    )


@on_linux
def test_after_a_fork_the_cpu_works_and_a_used_gpu_raises(gpu):
    run("""
        import signal
        x = bn.ones(3) + 1
        if not (child := os.fork()):
            signal.alarm(30)
            for use in (x.tolist, lambda: x + 1, lambda: bn.ones(2), bn.synchronize):
                with pytest.raises(bn.DeviceError, match="spawn"):
                    use()
            assert bn.ones(3, device="cpu").sum().item() == 3
            del x
            bn.empty_cache()
            raise SystemExit
        assert os.waitpid(child, 0)[1] == 0
        assert x.tolist() == [2, 2, 2]
    """)


def test_a_process_may_end_with_work_in_flight(gpu):
    run("""
        x = bn.ones((300, 300))
        step = bn.jit(lambda: x.assign(bn.tanh(x @ x @ x @ x @ x)))
        for _ in range(8):
            step()
    """)


def test_a_device_without_float64_names_the_remedy_and_still_trains(gpu):
    run(
        """
        assert bn.float64 not in bn.device_info()["dtypes"]
        x = bn.arange(4.0)
        for make in (
            lambda: bn.asarray(np.ones(2)),
            lambda: x.astype("float64"),
            lambda: x + np.ones(4),
            lambda: bn.random.normal(2, dtype="float64"),
            lambda: bn.ones(2, "float64", device="cpu").to(x.device),
        ):
            with pytest.raises(bn.DTypeError, match=r"has no float64.*astype"):
                make()
        assert bn.asarray(np.ones(2), "float32").tolist() == [1, 1]
        x[:2] = np.array([5.0, 6.0])
        assert x.tolist() == [5, 6, 2, 3]
        big = bn.asarray([2**40, 2**40 + 1])
        assert (big > 2**40 + 0.5).tolist() == [False, True]
        assert bn.arange(0, 1, 0.1).tolist() == np.arange(0, 1, 0.1).astype("f").tolist()

        from gpu.test_graphs import follows_the_cpu
        assert follows_the_cpu(lambda run: run.train(8), x.device)["replays"]
        [batch] = bn.data.Loader(np.ones((2, 2)))
        assert bn.smoke_test(x.device)
        """,
        BURNISH_GPU_LIMITS="no-float64",
        PYTHONPATH=os.pathsep.join(sys.path),
    )


def test_64_bit_offsets_and_sums_without_atomics(gpu):
    run(
        """
        bn.smoke_test(bn.default_device())
        data = np.arange(24 * 700, dtype=np.float32).reshape(24, 700) % 11
        x, rows = bn.asarray(data), np.arange(20_000) % 7
        assert np.array_equal(x[::-1, ::-3].T.sum(axis=1), data[::-1, ::-3].sum(axis=0))
        gradient = bn.grad(lambda x: x[rows, :2].sum())(x)
        assert gradient[:, 0].tolist() == np.bincount(rows, minlength=24).tolist()
        """,
        BURNISH_GPU_LIMITS="wide,no-atomics",
    )


WORK = """
import json
x = bn.asarray(np.arange(6, dtype=np.float32).reshape(2, 3))
assert ((x + 1) @ x.T).sum(axis=0).tolist() == [25, 88]
print(json.dumps(_core.counters()))
"""


def sources(process):
    """How many kernels it compiled, and how many it found on disk."""
    counters = json.loads(finish(process))
    return counters["compiled"], counters["from_disk"]


@pytest.fixture
def work(gpu, tmp_path):
    if gpu.kind == "metal":
        pytest.skip("macOS caches Metal's kernels itself")
    return lambda folder=tmp_path: start(WORK, BURNISH_CACHE_DIR=folder)


def test_processes_share_a_cache(work):
    together = [sources(process) for process in [work() for _ in range(3)]]
    assert {sum(counts) for counts in together} == {3}
    assert sources(work()) == (0, 3)


def test_a_damaged_cache_is_compiled_again(work, tmp_path):
    assert sources(work()) == (3, 0)
    cut, flipped, swapped = sorted(tmp_path.glob("*/*"))
    whole = flipped.read_bytes()
    swapped.write_bytes(whole)
    flipped.write_bytes(whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:])
    cut.write_bytes(cut.read_bytes()[:20])
    assert sources(work()) == (3, 0)
    assert sources(work()) == (0, 3)


def test_a_cache_that_cannot_be_written_costs_only_time(work, tmp_path):
    # Unlike permissions, a file in the folder's place stops root too.
    (tmp_path / "file").touch()
    assert sources(work(tmp_path / "file" / "cache")) == (3, 0)


def test_only_old_kernels_of_other_builds_are_removed(work, tmp_path):
    old, recent, foreign = (tmp_path / f"kernels-{name}" for name in ("0" * 32, "1" * 32, "mine"))
    for folder in (old, recent, foreign):
        folder.mkdir()
    for folder in (old, foreign):
        os.utime(folder, (0, 0))
    sources(work())
    assert (old.exists(), recent.exists(), foreign.exists()) == (False, True, True)


@pytest.mark.skipif(not _core.BACKENDS, reason="this build has no GPU backend")
def test_info_names_the_cache(tmp_path):
    assert f"Kernel cache: {tmp_path}\n" in run("print(bn.summary())", BURNISH_CACHE_DIR=tmp_path)
