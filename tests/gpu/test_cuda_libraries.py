"""cuBLASLt and cuDNN, on a simulated card with simulated libraries."""

import os
import subprocess
import textwrap

import pytest

from gpu.process import run

pytestmark = pytest.mark.nvrtc

PRELUDE = """
from contextlib import contextmanager
from gpu import products, simulator

driver = simulator.Driver()
MATMUL = {"cublasLtMatmul"}
CONVOLUTION = {f"cudnnConvolution{way}" for way in ("Forward", "BackwardData", "BackwardFilter")}
# Each has about two million multiply-adds, and odd sizes.
SIZES = 151, 131, 109
IMAGE, FILTERS = (3, 14, 19, 17), (18, 14, 3, 3)

def computed():
    return driver.library_calls(*MATMUL, *CONVOLUTION)

@contextmanager
def calling(functions, kind=None):
    start, counted = len(computed()), _core.counters()["library_calls"]
    yield
    calls = computed()[start:]
    assert {call["function"] for call in calls} == functions, driver.library_calls()[-9:]
    assert _core.counters()["library_calls"] - counted == len(calls)
    for call in calls:
        assert call["status"] == 0 and call["factors"] == kind, call
        assert call.get("sums", "float32") == "float32" and not call.get("flaw"), call
"""


def scenario(simulated, script, names=None, **settings):
    # The calls of a trial would count as the test's.
    environment = simulated(libraries=True, limits="no-trials", **settings)
    run(PRELUDE + textwrap.dedent(script), environment, BURNISH_CUDA_LIBRARIES=names)


def test_matmul(simulated):
    script = """
        for kind in products.KINDS:
            for layout in sorted(set(products.LAYOUTS) - {"sliced", "stepped", "crossed"}):
                with calling(MATMUL, kind):
                    products.check_matmul(kind, SIZES, layout, non_finite=layout != "plain")
            with calling(MATMUL, kind):
                products.check_layer(kind, SIZES, bias=True, relu=False)
    """
    scenario(simulated, script)


def test_relu_keeps_nan(simulated):
    """The library's own relu does not promise to, so Burnish has to see to it."""
    script = """
        products.check_layer("float32", SIZES, bias=True, relu=True)
        products.check_layer("float16", SIZES, bias=False, relu=True)
    """
    scenario(simulated, script)


def test_layouts_that_are_unaligned_or_that_one_call_cannot_describe(simulated):
    script = """
        for layout in ("sliced", "stepped", "crossed"):
            with calling(set()):
                products.check_matmul("float32", SIZES, layout)
    """
    scenario(simulated, script)


def test_convolution(simulated):
    script = """
        for image, filters, settings in [
            (IMAGE, FILTERS, dict(non_finite=True, padding=(1, 1))),
            ((3, 14, 38, 21), (18, 14, 3, 2), dict(stride=(2, 1), padding=(0, 2), dilation=(1, 3))),
            ((3, 28, 36, 33), (36, 14, 3, 3), dict(stride=(2, 2), padding=(1, 1), groups=2)),
        ]:
            for kind in products.KINDS:
                with calling(CONVOLUTION, kind):
                    products.check_convolution(kind, image, filters, **settings)
    """
    scenario(simulated, script)


def test_a_training_step_is_replayed_with_library_calls_in_its_graph(simulated):
    script = """
        def train(device, wrap):
            rng = np.random.default_rng(0)
            draw = lambda *shape: bn.asarray(rng.normal(size=shape) / 9, "float32", device=device)
            weights = [draw(*FILTERS), draw(17 * 15, 149)]

            def step(x):
                def loss(filters, matrix):
                    y = nn.functional.conv2d(x, filters).reshape(3 * 18, -1) @ matrix
                    return (y * y).sum()

                for weight, grad in zip(weights, bn.grad(loss, (0, 1))(*weights)):
                    weight.assign(weight - 1e-3 * grad)

            step = wrap(step)
            with products.precision("float32"):
                for _ in range(7):
                    step(draw(*IMAGE))
            return weights

        for found, expected in zip(train("cuda", bn.jit), train("cpu", lambda f: f)):
            products.assert_close(found, expected.numpy(), "float32", "a weight", slack=3)
        counts = _core.counters()
        assert counts["captures"] == 1 and counts["replays"] >= 3, counts
        captured = [call["function"] for call in computed() if call["captured"]]
        assert set(captured) == MATMUL | CONVOLUTION - {"cudnnConvolutionBackwardData"}, captured
        assert driver.counters().library_kernels >= 7 * len(captured)
        assert driver.counters().errors == 0
    """
    scenario(simulated, script)


@pytest.mark.parametrize("heuristics", ["unsupported", "empty"])
def test_portable_kernels_run_when_the_heuristics_find_nothing(simulated, heuristics):
    script = """
        with calling(set()):
            products.check_matmul("float32", SIZES)
            products.check_convolution("float32", IMAGE, FILTERS)
        asked = {call["function"] for call in driver.library_calls()}
        assert {"cublasLtMatmulAlgoGetHeuristic", "cudnnGetConvolutionForwardAlgorithm_v7"} <= asked
    """
    scenario(simulated, script, heuristics=heuristics)


@pytest.mark.parametrize("names", ["none", "cublaslt", "cudnn"])
def test_only_the_libraries_that_are_named_are_loaded(simulated, names):
    script = f"""
        with calling(MATMUL if {names == "cublaslt"} else set(), "float32"):
            products.check_matmul("float32", SIZES)
        with calling(CONVOLUTION if {names == "cudnn"} else set(), "float32"):
            products.check_convolution("float32", IMAGE, FILTERS)
        loaded = open("/proc/self/maps").read()
        assert ("libcudnn" in loaded) == {names == "cudnn"}
        # NVIDIA's cuDNN may load cuBLASLt for itself.
        assert {names != "none"} or "libcublasLt" not in loaded
    """
    scenario(simulated, script, names)


def test_a_small_product_stays_portable(simulated):
    script = """
        with calling(set()):
            products.check_matmul("float32", (70, 45, 75))
    """
    scenario(simulated, script)


def test_each_card_has_its_own_handles(simulated):
    script = """
        for device in ("cuda:0", "cuda:1", "cuda:0"):
            with bn.use_device(device):
                with calling(MATMUL, "float32"):
                    products.check_matmul("float32", SIZES)
                with calling(CONVOLUTION, "float32"):
                    products.check_convolution("float32", IMAGE, FILTERS)
    """
    scenario(simulated, script, devices=2)


def test_a_refused_call_never_gives_wrong_numbers(simulated):
    script = """
        products.check_matmul("float32", SIZES)
        driver.fail_next_launch(simulator.LAUNCH_OUT_OF_RESOURCES)
        try:
            products.check_matmul("float32", SIZES)
        except bn.DeviceError as error:
            assert "cuda:0" in str(error)
        assert computed()[-1]["status"] != 0
        products.check_matmul("float32", SIZES)
    """
    scenario(simulated, script)


def test_a_toolkits_copy_on_the_loaders_path_is_never_called(simulated, tmp_path):
    """Its names have no version, and would be found first by a search of the usual names."""
    source = "void abort(void); __attribute__((constructor)) static void opened(void) { abort(); }"
    for name in ("libcublasLt.so", "libcudnn.so"):
        command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / name]
        subprocess.run(command, input=source, text=True, check=True)
    script = """
        with calling(MATMUL, "float32"):
            products.check_matmul("float32", SIZES)
        with calling(CONVOLUTION, "float32"):
            products.check_convolution("float32", IMAGE, FILTERS)
    """
    environment = simulated(libraries=True, limits="no-trials")
    search = os.pathsep.join([str(tmp_path), environment["LD_LIBRARY_PATH"]])
    run(PRELUDE + textwrap.dedent(script), environment, LD_LIBRARY_PATH=search)


def test_a_librarys_product_does_not_become_state_after_a_bad_index(simulated):
    script = """
        a, b, total = bn.ones((151, 131)), bn.ones((131, 109)), bn.full((151, 109), 5.0)
        step = bn.jit(lambda rows: (total.assign(a @ b), a[rows]))
        with calling(MATMUL, "float32"):
            step(bn.asarray([999]))
        pytest.raises(bn.IndexOutOfRange, bn.synchronize)
        assert set(total.numpy().flat) == {5}
    """
    scenario(simulated, script)
