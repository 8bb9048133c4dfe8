"""Khronos's validation layer, with its checks of synchronisation, on training steps."""

import pytest

from gpu.process import run
from machine import LAVAPIPE

pytestmark = [pytest.mark.vulkan, pytest.mark.lavapipe]

# The third and fourth calls replay a graph, and float16 takes the cooperative matrices.
TRAINING = """
model = nn.Sequential(
    nn.Conv2d(3, 8, 3),
    nn.MaxPool2d(2),
    nn.Flatten(2),
    nn.Linear(9, 32),
    nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True),
    nn.Flatten(),
    nn.Linear(8 * 32, 5),
)
opt, rng = optim.SGD(model, lr=0.05), np.random.default_rng(0)

def loss(model, x, y):
    with bn.autocast("float16"):
        return nn.functional.cross_entropy(model(x), y)

@bn.jit
def step(x, y):
    value, grads = bn.value_and_grad(loss)(model, x, y)
    opt.update(grads)
    return value

x, y = rng.standard_normal((9, 3, 8, 8), np.float32), rng.integers(5, size=9)
losses = [step(x, y) for _ in range(4)]
assert losses[-1].item() < losses[0].item()
"""


def validated(script, folder):
    """Return what the layer says of a script."""
    log, settings = folder / "log", folder / "vk_layer_settings.txt"
    options = {
        "validate_sync": "true",
        "syncval_shader_accesses_heuristic": "true",
        "report_flags": "error,warn,info",
        "debug_action": "VK_DBG_LAYER_ACTION_LOG_MSG",
        "check_shaders_caching": "false",
        "log_filename": log,
    }
    settings.write_text("".join(f"khronos_validation.{k} = {v}\n" for k, v in options.items()))
    run(
        script,
        BURNISH_DEVICE="vulkan",
        VK_INSTANCE_LAYERS="VK_LAYER_KHRONOS_validation",
        VK_LAYER_PATH=LAVAPIPE / "share" / "vulkan" / "explicit_layer.d",
        VK_LAYER_SETTINGS_PATH=settings,
        LD_LIBRARY_PATH=LAVAPIPE / "lib",
    )
    return log.read_text()


def test_the_layer_finds_nothing_wrong_with_training(tmp_path):
    said = validated(TRAINING, tmp_path)
    # The layer introduces itself, with the checks that it has turned on.
    assert "synchronization" in said.lower()
    assert "Validation Error" not in said and "Validation Warning" not in said, said


def test_the_layer_would_report_a_fault(tmp_path):
    script = """
        from ctypes import CDLL, byref, c_uint64, c_void_p
        vulkan, instance = CDLL("libvulkan.so.1"), c_void_p()
        # A `VkInstanceCreateInfo` with flags that do not exist.
        vulkan.vkCreateInstance((c_uint64 * 8)(1, 0, 1 << 20), None, byref(instance))
    """
    assert "Validation Error" in validated(script, tmp_path)
