"""Burnish's kernels use tensor cores exactly where the precision allows, on a simulated card."""

import textwrap

import pytest

from gpu.process import run
from machine import NVRTC

pytestmark = pytest.mark.nvrtc

PRELUDE = """
from contextlib import contextmanager
from gpu import products, simulator

driver = simulator.Driver()
# No size is a multiple of a tile's.
SIZES = 70, 45, 75

def tiles():
    bn.synchronize()
    return {kind: getattr(driver.counters(), f"{kind}_tiles") for kind in products.KINDS[1:]}

@contextmanager
def tensor_cores(kind):
    before = tiles()
    yield
    used = {name for name, count in tiles().items() if count > before[name]}
    assert used == {kind} - {"float32"}, f"{kind} ran on the tensor cores of {used}"
"""


def scenario(simulated, script, **settings):
    run(PRELUDE + textwrap.dedent(script), simulated(**settings))


# Each layout is a kernel, and those are slow to compile, so the kinds share them out.
@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        ("float32", ["plain"]),
        ("tf32", ["plain"]),
        ("float16", ["sliced", "batched"]),
        ("bfloat16", ["both transposed", "broadcast"]),
    ],
)
def test_matmul(simulated, kind, layouts):
    script = f"""
        for layout in {layouts}:
            for non_finite in (False, True):
                with tensor_cores({kind!r}):
                    products.check_matmul({kind!r}, SIZES, layout, non_finite)
    """
    scenario(simulated, script)


def test_a_layer_keeps_nan_through_relu(simulated):
    script = """
        with tensor_cores("bfloat16"):
            products.check_layer("bfloat16", SIZES, bias=True, relu=True)
    """
    scenario(simulated, script)


def test_convolution(simulated):
    script = """
        settings = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
        with tensor_cores("float16"):
            products.check_convolution("float16", (1, 132, 13, 9), (140, 66, 3, 2), **settings)
    """
    scenario(simulated, script)


@pytest.mark.parametrize(
    ("kind", "queries", "keys", "options"),
    [
        # Flash attention does not take these widths.
        ("float16", (1, 4, 70, 36), (1, 2, 70, 36), {"causal": True}),
        ("bfloat16", (1, 1, 70, 44), (1, 1, 83, 44), {"masked": True}),
        ("tf32", (2, 2, 70, 32), (2, 1, 90, 32), {"causal": True, "lengths": [90, 37]}),
        ("float32", (1, 1, 70, 32), (1, 1, 70, 32), {"causal": True}),
    ],
    ids=["float16", "bfloat16", "tf32", "float32"],
)
def test_attention(simulated, kind, queries, keys, options):
    script = f"""
        watch = lambda: tensor_cores({kind!r})
        products.check_attention({kind!r}, watch, {queries}, {keys}, **{options})
    """
    scenario(simulated, script)


@pytest.mark.parametrize(("architecture", "dtype"), [(75, "float16"), (120, "bfloat16")])
def test_nvrtc_compiles_halves_that_fit_a_small_card(simulated, architecture, dtype, tmp_path):
    """These two have the least shared memory of the cards with tensor cores for their dtype."""
    script = f"""
        from gpu import products

        x = bn.empty((1, 1, 70, 128), {dtype!r})
        attend = lambda x: nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        products.gradients(attend, x, x)
        x @ x.mT
        # Rows that are not aligned take the kernel that is not pipelined.
        x[..., 1:] @ x[..., 1:].mT
        bn.synchronize()
    """
    run(script, simulated(run=0, real_nvrtc=NVRTC, arch=architecture, dump=tmp_path))
    code = "".join(file.read_text() for file in tmp_path.iterdir())
    assert "mma_sync" in code and ("ldmatrix" in code) == (architecture >= 80)
