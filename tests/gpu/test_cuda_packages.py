"""Finding NVIDIA's compiler, headers and libraries, and naming what is missing."""

import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from gpu import simulator
from gpu.process import run

pytestmark = [
    pytest.mark.nvrtc,
    pytest.mark.skipif(Path("/usr/local/cuda-13").exists(), reason="a toolkit has every part"),
]

HEADERS = {"crt": "crt/mma.h", "cccl": "nv/target"}
PRODUCT = """
import warnings
from gpu import products, simulator

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(2):
        products.check_matmul("float16", (70, 45, 75))
said, tiles = [str(each.message) for each in caught], simulator.Driver().counters().float16_tiles
"""


def without_nvidia(folder, substitute):
    """A stand-in for an entry of `sys.path`, with everything in it but NVIDIA's packages."""
    if not Path(folder, "nvidia").is_dir():
        return folder
    substitute.mkdir()
    for entry in Path(folder).iterdir():
        if entry.name != "nvidia":
            (substitute / entry.name).symlink_to(entry)
    return str(substitute)


@pytest.fixture
def machine(simulated, tmp_path):
    """The simulated toolkit, as the only one of NVIDIA's packages; and a way to run scripts."""
    environment = simulated()
    built = simulator.toolkit(environment["PYTHONPATH"].split(os.pathsep)[0])
    toolkit = shutil.copytree(built, simulator.toolkit(tmp_path / "first"))
    others = [without_nvidia(entry, tmp_path / str(i)) for i, entry in enumerate(sys.path)]
    path = [str(tmp_path / "first"), str(tmp_path / "second"), *others]
    environment |= {"PYTHONPATH": os.pathsep.join(path), "CUDA_PATH": None, "CUDA_HOME": None}

    def run_there(script, prelude="", **variables):
        script = prelude + textwrap.dedent(script)
        return run(script, environment, options=["-S"], **variables)

    return toolkit, run_there


def test_headers_are_found_in_other_packages_and_in_a_toolkit(machine, tmp_path):
    toolkit, run_there = machine
    second = simulator.toolkit(tmp_path / "second") / "include"
    cccl = tmp_path / "cuda" / "include" / "cccl"
    for folder, target in [("crt", second), ("nv", cccl)]:
        target.mkdir(parents=True)
        shutil.move(toolkit / "include" / folder, target)
    dump = tmp_path / "dump"
    variables = {"CUDA_PATH": tmp_path / "cuda", "FAKE_CUDA_DUMP": dump}
    variables |= {"BURNISH_CACHE_DIR": tmp_path / "cache", "BURNISH_GPU_LIMITS": "no-trials"}
    run_there("assert tiles and not said, said", PRODUCT, **variables)
    options = next(dump.iterdir()).read_text().splitlines()[0].split()
    assert {f"--include-path={at}" for at in (toolkit / "include", second, cccl)} <= set(options)


@pytest.mark.parametrize("package", HEADERS)
def test_without_a_header_only_tensor_cores_are_lost(machine, package):
    toolkit, run_there = machine
    (toolkit / "include" / HEADERS[package]).unlink()
    script = f"""
        [warning] = said
        assert not tiles and "do without tensor cores (float16)" in warning
        for text in (warning, bn.summary()):
            assert "{HEADERS[package]} was not found; run pip install" in text
            assert "nvidia-cuda-{package}" in text
    """
    run_there(script, PRODUCT)


def test_without_nvrtc_the_cpu_works_and_the_remedy_is_named(machine):
    toolkit, run_there = machine
    (toolkit / "lib" / "libnvrtc.so.13").unlink()
    script = """
        assert bn.default_device().kind != "cuda"
        print(bn.summary())
    """
    assert '(libnvrtc.so.13) was not found; run pip install "nvidia-cuda-nvrtc' in run_there(script)


@pytest.mark.parametrize(
    ("names", "message"),
    [("cublaslt", "nvidia-cublas"), ("cudnn", "nvidia-cudnn-cu13"), ("cutensor", "cutensor")],
)
def test_a_library_that_is_asked_for_and_cannot_be_had_is_named(machine, names, message):
    script = f"""
        with pytest.raises(bn.DeviceError, match={message!r}):
            bn.ones(2, device="cuda")
    """
    machine[1](script, BURNISH_CUDA_LIBRARIES=names)


def test_a_library_that_is_absent_is_not_missed_and_a_broken_one_is_named(machine):
    toolkit, run_there = machine
    (toolkit / "lib" / "libcublasLt.so.13").write_text("cut short")
    script = """
        import warnings
        from gpu import products

        with warnings.catch_warnings(record=True) as caught:
            products.check_matmul("float32", (151, 131, 109))
            products.check_convolution("float32", (3, 14, 19, 17), (18, 14, 3, 3))
        print(*(each.message for each in caught), sep="\\n")
    """
    [warning] = run_there(script, BURNISH_CUDA_LIBRARIES=None).splitlines()
    assert "do without cuBLASLt" in warning and 'pip install "nvidia-cublas' in warning


def test_a_card_that_does_not_start_is_passed_over_with_the_reason(simulated):
    script = """
        with pytest.warns(RuntimeWarning, match='cuda:0.*LIMITS has "no-tensorcores"'):
            assert bn.ones(1).device == bn.Device("cpu")
    """
    run(script, simulated(limits="no-tensorcores"), BURNISH_DEVICE=None)
