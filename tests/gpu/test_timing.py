"""A product that keeps coming back gets the fastest of its candidates that is right."""

import textwrap

import pytest

from gpu.process import run

pytestmark = pytest.mark.nvrtc

PRELUDE = """
from gpu import products, simulator

(x, a), (w, b) = products.draw("float32", (152, 136)), products.draw("float32", (104, 136))
state = bn.zeros(()).copy()

@bn.jit
def layer(x, w):
    state.assign(state + 1)
    return bn.maximum(x @ w.T, 0)

def repeat(count):
    before = state.item()
    for _ in range(count):
        products.assert_close(layer(x, w), np.maximum(a @ b.T, 0), "float32", "a layer")
    assert state.item() == before + count
    return _core.counters()["timed"]

def maker():
    [line] = [line for line in layer.explain(x, w).splitlines() if "matmul" in line]
    return line.partition("[by ")[2].removesuffix("]")
"""


def scenario(environment, script, kernels="timed"):
    return run(PRELUDE + textwrap.dedent(script), environment, BURNISH_GPU_KERNELS=kernels)


def test_a_product_is_timed_once_it_recurs_and_its_winner_is_kept(simulated):
    environment = simulated("eager-timing", libraries=True, version=13200)
    script = """
        assert repeat(8) == 0 and maker() == "NVIDIA"
        in_use = bn.memory_stats()["in_use"]
        assert repeat(1) == repeat(12) == 1
        assert bn.memory_stats()["in_use"] == in_use
        print(maker())
    """
    winner = scenario(environment, script)
    assert scenario(environment, "print(maker()); assert repeat(12) == 0") == winner


@pytest.mark.parametrize(("kernels", "expected"), [("rule", "NVIDIA"), ("burnish", "")])
def test_a_setting_fixes_the_choice(simulated, kernels, expected):
    script = f"assert repeat(12) == 0 and maker() == {expected!r}"
    scenario(simulated("eager-timing", libraries=True, version=13210), script, kernels)


def test_a_candidate_that_gives_other_results_loses(simulated):
    """With no trials, the wrong library is the rule's choice."""
    script = """
        with pytest.warns(RuntimeWarning, match="will not use the kernel of NVIDIA"):
            for _ in range(10):
                layer(x, w)
        assert repeat(3) == 1 and maker() != "NVIDIA"
    """
    settings = {"libraries": True, "version": 13220, "wrong": "cublaslt"}
    scenario(simulated("eager-timing,no-trials", **settings), script)


def test_an_unknown_setting_is_refused(simulated):
    script = """
        with pytest.raises(bn.DeviceError, match="takes timed, rule, burn or burnish"):
            bn.ones(3, device="cuda").sum().item()
    """
    run(script, simulated(), BURNISH_GPU_KERNELS="fastest")


ATTENTION = """
import contextlib

def attend(queries, keys, causal):
    for _ in range(10):
        products.check_attention("bfloat16", contextlib.nullcontext, queries, keys, causal=causal)
    return len(simulator.Driver().library_calls("cudnnBackendExecute"))
"""


def test_attention_goes_to_cudnn_once_that_has_won(simulated):
    """The simulated library is many times faster than a simulated kernel."""
    script = """
        from burnish.nn import functional as F

        first = attend((2, 4, 70, 40), (2, 2, 70, 40), True)
        assert 0 < first < attend((1, 1, 33, 16), (1, 1, 90, 16), False)
        assert bn.device_info()["fast_paths"]["cuDNN's attention (bfloat16)"] is None

        # The heads lie inside the positions, and our own kernels go on from its statistics.
        def loss(x):
            q, k, v = x.reshape(2, 70, 3, 2, 40).transpose(2, 0, 3, 1, 4)
            return (F.scaled_dot_product_attention(q, k, v, is_causal=True) ** 2).sum()

        (x, a), slope = products.draw("bfloat16", (2, 70, 240)), bn.jit(bn.grad(loss))
        found = [slope(x) for _ in range(10)][-1]
        [line] = [line for line in slope.explain(x).splitlines() if "[by NVIDIA]" in line]
        assert " attention: " in line
        expected = bn.grad(loss)(bn.asarray(a, "float32", device="cpu")).numpy()
        products.assert_close(found, expected, "bfloat16", "a gradient", slack=2)
    """
    environment = simulated("eager-timing", libraries=True, version=13230)
    scenario(environment, ATTENTION + textwrap.dedent(script))


def test_attention_that_cudnn_declines_stays_ours_in_silence(simulated):
    environment = simulated("eager-timing", libraries=True, version=13240, heuristics="empty")
    scenario(environment, ATTENTION + "assert attend((1, 1, 70, 40), (1, 1, 70, 40), True) == 0")
