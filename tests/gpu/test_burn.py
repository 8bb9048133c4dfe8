"""Burn's kernels for matmul and convolution, which `BURNISH_GPU_KERNELS=burn` asks for."""

import os
import sys
import textwrap

import pytest

from gpu.process import run

PRELUDE = """
from gpu import products

def makers(step, *args):
    lines = step.explain(*args).splitlines()
    return [line.rpartition("[by ")[2][:-1] for line in lines if "[by" in line]
"""

TRAINING = """
class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 128), nn.Linear(128, 10)
        self.block = nn.TransformerEncoderLayer(128, 4, 128, dropout=0.0, batch_first=True)

    def forward(self, tokens):
        return self.head(self.block(self.embedding(tokens)).mean(axis=1))

rng = np.random.default_rng(0)
MODELS = {
    "mlp": (
        lambda: nn.Sequential(
            nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 10)
        ),
        rng.standard_normal((64, 128), np.float32),
    ),
    "cnn": (
        lambda: nn.Sequential(
            nn.Conv2d(4, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
            nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 10),
        ),
        rng.standard_normal((64, 4, 8, 8), np.float32),
    ),
    "transformer": (Transformer, rng.integers(10, size=(4, 16))),
}

def train(build, x, device):
    with bn.use_device("cpu"):
        bn.random.seed(0)
        model = build()
    opt = optim.SGD(model.to(device), lr=0.05)

    @bn.jit
    def step(x, y):
        loss, grads = bn.value_and_grad(lambda m: nn.functional.cross_entropy(m(x), y))(model)
        opt.update(grads)
        return loss

    batch = [bn.asarray(each, device=device) for each in (x, np.arange(len(x)) % 10)]
    return [step(*batch).item() for _ in range(6)], step.explain(*batch)

for name, (build, x) in MODELS.items():
    (losses, plan), (expected, _) = (train(build, x, device) for device in ("vulkan", "cpu"))
    np.testing.assert_allclose(losses, expected, rtol=1e-4, err_msg=name)
    assert losses[-1] < losses[0]
    by_burn = [line for line in plan.splitlines() if "[by Burn " in line]
    if os.environ["BURNISH_GPU_KERNELS"] == "burn":
        assert any(" matmul" in line for line in by_burn), plan
        assert any(" conv" in line for line in by_burn) == (name == "cnn"), plan
    else:
        assert not by_burn, plan
"""


def on_vulkan(script, kernels="burn"):
    script, path = PRELUDE + textwrap.dedent(script), os.pathsep.join(sys.path)
    run(script, BURNISH_DEVICE="vulkan", BURNISH_GPU_KERNELS=kernels, PYTHONPATH=path)


def on_cuda(environment, script):
    run(PRELUDE + textwrap.dedent(script), environment, BURNISH_GPU_KERNELS="burn")


@pytest.mark.vulkan
@pytest.mark.parametrize("kernels", ["burn", "burnish"])
def test_three_models_train_to_the_losses_of_the_cpu(kernels):
    on_vulkan(TRAINING, kernels)


@pytest.mark.vulkan
def test_ragged_views_on_vulkan():
    script = """
        for layout in ("narrowed", "broadcast", "sliced"):
            products.check_matmul("float32", (101, 112, 107), layout, non_finite=True)
        settings = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2), "groups": 2}
        products.check_convolution("float32", (5, 32, 19, 17), (36, 16, 3, 2), **settings)
        paths = bn.device_info()["fast_paths"]
        assert paths["Burn's matmul (float32)"] is paths["Burn's convolution (float32)"] is None
    """
    on_vulkan(script)


@pytest.mark.nvrtc
def test_tensor_cores_on_cuda(simulated):
    script = """
        for layout in ("plain", "left transposed", "right transposed"):
            products.check_matmul("bfloat16", (152, 136, 104), layout, non_finite=True)
        products.check_layer("bfloat16", (152, 136, 104), bias=True, relu=True)
        products.check_convolution("bfloat16", (3, 16, 19, 17), (24, 16, 3, 3), padding=(1, 1))
        x, w = bn.ones((152, 136), "bfloat16").copy(), bn.ones((136, 104), "bfloat16").copy()
        assert makers(bn.jit(bn.matmul), x, w) == ["Burn async-mma"]
        assert bn.device_info()["fast_paths"]["Burn's convolution (bfloat16)"] is None
    """
    on_cuda(simulated(), script)


@pytest.mark.nvrtc
def test_float32_is_rounded_only_where_the_precision_allows(simulated):
    script = """
        from gpu import simulator

        def tiles(kind):
            bn.synchronize()
            before = simulator.Driver().counters().tf32_tiles
            products.check_matmul(kind, (152, 136, 104), "right transposed")
            return simulator.Driver().counters().tf32_tiles - before

        tiles("float32")
        assert tiles("float32") == 0 and tiles("tf32") > 0
        x = bn.ones((152, 136)).copy()
        assert makers(bn.jit(lambda x: x @ x.T), x) == ["Burn unit"]
    """
    on_cuda(simulated(), script)


@pytest.mark.nvrtc
def test_a_wrong_kernel_fails_its_trial(simulated):
    script = """
        with pytest.warns(RuntimeWarning) as caught:
            products.check_matmul("bfloat16", (152, 136, 104))
        assert any("do without Burn's matmul (bfloat16)" in str(it.message) for it in caught)
    """
    on_cuda(simulated(version=13100, wrong="tensor-cores"), script)
