"""A device tries each fast path at its first use, and does without one that gives wrong numbers."""

import textwrap

import pytest

from gpu.process import run

pytestmark = pytest.mark.nvrtc

PRELUDE = """
import contextlib, warnings
from gpu import products, simulator
from gpu.test_graphs import follows_the_cpu

driver = simulator.Driver()
IMAGE, FILTERS = (3, 14, 19, 17), (18, 14, 3, 3)

def attention(kind, width=40):
    # These are the trial's own sizes, whose programs must not outlive it.
    shapes = (1, 2, 70, width), (1, 1, 70, width)
    products.check_attention(kind, contextlib.nullcontext, *shapes, causal=True)

def counts():
    rows = bn.asarray(np.arange(300) % 3)
    assert bn.grad(lambda x: x[rows].sum())(bn.ones(3)).tolist() == [100] * 3

def sums_of_rows():
    assert (bn.arange(2**18) % 2**9).reshape(-1, 2**9).sum(axis=1).tolist() == [511 * 256] * 512

USES = {
    "tensor cores (float16)": lambda: products.check_matmul("float16", (70, 45, 75)),
    "pipelined products (float16)": lambda: products.check_matmul("float16", (72, 40, 72)),
    "attention": lambda: attention("float32"),
    "attention on tensor cores (float16)": lambda: attention("float16", width=36),
    "flash attention (float16)": lambda: attention("float16"),
    "atomics (float32)": counts,
    "subgroups": sums_of_rows,
    "graphs": lambda: follows_the_cpu(lambda run: run.train(6), "cuda:0"),
    "cuBLASLt (float32)": lambda: products.check_matmul("float32", (151, 131, 109)),
    "cuDNN (float32)": lambda: products.check_convolution("float32", IMAGE, FILTERS),
}

def warnings_of(*uses):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for use in uses:
            use()
    assert all(each.category is RuntimeWarning for each in caught)
    return [str(each.message) for each in caught]

def assert_turned_off(path, *other_uses):
    [warning] = warnings_of(USES[path], USES[path], *other_uses)
    assert f"cuda:0 will do without {path}," in warning and "the CPU gives" in warning, warning
    reason = bn.device_info()["fast_paths"][path]
    assert reason in warning and f"turned off, {path}: {reason}" in bn.summary()
"""


def scenario(simulated, script, version, **settings):
    """Verdicts are kept by the driver's version, so each test has its own. Kernels are shared."""
    run(PRELUDE + textwrap.dedent(script), simulated(version=13000 + 10 * version, **settings))


def test_sound_paths_are_proved_at_their_first_use(simulated):
    script = """
        assert bn.device_info()["fast_paths"] == {}
        for path, use in USES.items():
            assert warnings_of(use) == []
            assert bn.device_info()["fast_paths"][path] is None
        [proved] = [line for line in bn.summary().splitlines() if "proved:" in line][:1]
        assert all(path in proved for path in USES) and "turned off" not in bn.summary()
    """
    scenario(simulated, script, 1, libraries=True)


def test_wrong_paths_are_turned_off_with_one_warning_each(simulated):
    script = """
        for path in (path for path in USES if path != "attention"):
            assert_turned_off(path)
        assert bn.device_info()["fast_paths"]["attention"] is None
        assert _core.counters()["replays"] == _core.counters()["library_calls"] == 0
    """
    wrong = "tensor-cores,atomics,subgroups,graphs,cublaslt,cudnn"
    scenario(simulated, script, 2, libraries=True, wrong=wrong)


def test_wrong_attention_is_composed_of_other_operations_in_a_loaded_program_too(
    simulated, tmp_path
):
    script = f"""
        attend = lambda x: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        both = lambda x: [attend(x), bn.grad(lambda x: (attend(x) ** 2).sum())(x)]
        x = np.random.default_rng(0).normal(size=(1, 2, 70, 40)).astype("f")
        file = {str(tmp_path / "both.burnish")!r}
        with bn.use_device("cpu"):
            expected = [each.numpy() for each in both(bn.asarray(x))]
            bn.export(both, x, file, dynamic_batch=False)

        def loaded():
            found = bn.tree.leaves(bn.load_program(file, device="cuda")(x))
            for pair in zip(found, expected, strict=True):
                products.assert_close(*pair, "float32", "a loaded program", slack=2)

        assert_turned_off("attention", loaded)
    """
    scenario(simulated, script, 3, wrong="attention")


def test_a_verdict_is_kept_until_the_driver_changes(simulated):
    path = "atomics (float32)"
    scenario(simulated, f"assert_turned_off({path!r})", 4, wrong="atomics")
    # This driver is sound, so a second trial would pass.
    script = f"""
        assert "turned off, {path}" in bn.summary()
        assert driver.counters().launches == 0
        assert_turned_off({path!r})
    """
    scenario(simulated, script, 4)
    script = f"""
        assert warnings_of(USES[{path!r}]) == []
        assert bn.device_info()["fast_paths"] == {{{path!r}: None}}
    """
    scenario(simulated, script, 5)


def test_threads_that_need_a_path_at_once_share_its_trial(simulated):
    script = """
        from concurrent.futures import ThreadPoolExecutor

        def together():
            with ThreadPoolExecutor(4) as pool:
                for future in [pool.submit(counts) for _ in range(4)]:
                    future.result()

        assert len(warnings_of(together)) == 1
    """
    scenario(simulated, script, 6, wrong="atomics")


def test_a_trial_neither_takes_nor_is_failed_by_an_earlier_bad_index(simulated):
    script = """
        bn.ones(3)[bn.asarray([7])]
        with pytest.raises(bn.IndexOutOfRange):
            counts()
        counts()
        assert bn.device_info()["fast_paths"] == {"atomics (float32)": None}
    """
    scenario(simulated, script, 7)
