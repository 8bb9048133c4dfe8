"""What the parts of a training step cost, in launches and in passes over memory."""

import math

import numpy as np
import pytest

import burnish as bn
from burnish import nn, optim
from burnish.nn import functional as F
from plans import Plan

BATCHES = pytest.mark.parametrize("batch", [(7,), (4, 65)], ids=str)


def blank(*shape):
    return np.zeros(shape, np.float32)


def labels(count):
    return np.zeros(count, np.int64)


def training_step(model, half=None):
    optimizer = optim.Adam(model)

    def step(x, y):
        with bn.autocast(half):
            loss, gradients = bn.value_and_grad(lambda m: F.cross_entropy(m(x), y))(model)
        optimizer.update(gradients)
        return loss

    return step


def classifier(norm):
    features = [nn.Conv2d(3, 5, 3), norm, nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(180, 33), nn.GELU(), nn.Linear(33, 10))


@pytest.mark.parametrize("normalised", [False, True])
def test_adam_is_one_launch_and_all_state_is_updated_in_place(device, normalised):
    model = classifier(nn.BatchNorm2d(5) if normalised else nn.Identity())
    plan = Plan(training_step(model), blank(4, 3, 8, 8), labels(4))
    parameters, last = 8 if normalised else 6, plan.launches[-1]
    assert last.kind == "horizontal"
    # Each parameter has two moments.
    assert sum(write.dtype == "float32" for write in last.writes) == 3 * parameters
    assert all(write.place.startswith("in") for write in last.writes)
    # Batch norm has a mean, a variance and a count, and Adam has two counts.
    assert plan.in_place == 3 * parameters + 3 * normalised + 2


@BATCHES
def test_a_bias_with_gelu_is_a_products_epilogue(device, batch):
    inputs = blank(*batch, 30), blank(130, 30), blank(130)
    assert Plan(lambda *x: F.gelu(F.linear(*x)), *inputs).kinds == ["matmul+bias+fused"]


@BATCHES
def test_a_residual_is_a_products_epilogue(device, batch):
    inputs = blank(*batch, 30), blank(30, 30), blank(30)
    assert Plan(lambda x, w, b: x + F.linear(x, w, b), *inputs).kinds == ["matmul+bias+fused"]


def test_a_residual_is_a_convolutions_epilogue(device):
    def block(image, w, b):
        x = F.conv2d(image, w, b)
        return F.relu(x + F.conv2d(x, w, b, padding=1))

    inputs = blank(2, 5, 9, 9), blank(5, 5, 3, 3), blank(5)
    assert Plan(block, *inputs).kinds == ["conv+bias", "conv+bias+fused"]


@BATCHES
@pytest.mark.parametrize(
    "layer",
    [lambda x, w, b: F.softmax(x, -1), lambda x, w, b: F.layer_norm(x, (130,), w, b)],
    ids=["softmax", "layer_norm"],
)
def test_a_normalisation_is_one_kernel_in_each_direction(device, layer, batch):
    def backward(x, w, b, cotangent):
        return bn.vjp(lambda x: layer(x, w, b), x)[1](cotangent)

    inputs = blank(*batch, 130), blank(130), blank(130)
    for plan in Plan(layer, *inputs), Plan(backward, *inputs, blank(*batch, 130)):
        assert (plan.kinds, plan.bytes) == (["fused"], inputs[0].nbytes)


@pytest.mark.parametrize("rows", [3, 65])
@pytest.mark.parametrize("gradient", [False, True])
def test_cross_entropy_passes_over_the_logits_in_one_kernel(device, gradient, rows):
    loss = bn.value_and_grad(F.cross_entropy) if gradient else F.cross_entropy
    plan = Plan(loss, blank(rows, 1001), labels(rows))

    def large(operands):
        return [x for x in operands if math.prod(x.shape) > rows]

    (launch,) = (x for x in plan.launches if large(x.reads + x.writes))
    assert len(large(launch.writes)) == gradient


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0)
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.block(x).mean(1))


@pytest.mark.parametrize(
    ("model", "shape", "kinds"),
    [
        (lambda: classifier(nn.BatchNorm2d(5)), (4, 3, 8, 8), {"conv", "conv_weight_grad"}),
        (Attending, (4, 40, 32), {"attention", "attention_grad"}),
    ],
    ids=["convolutions", "attention"],
)
def test_under_autocast_every_product_reads_halves(gpu, model, shape, kinds):
    plan = Plan(training_step(model(), bn.bfloat16), blank(*shape), labels(4))
    seen = set()
    for launch in plan.launches:
        kind = launch.kind.partition("+")[0]
        if kind.startswith(("matmul", "conv", "attention")):
            seen.add(kind)
            factors = launch.reads[: 3 if kind.startswith("attention") else 2]
            assert {factor.dtype for factor in factors} == {"bfloat16"}, launch
    assert seen == {"matmul", *kinds}


def test_sums_that_wait_to_be_added_hold_no_large_buffers():
    x = blank(500, 500)
    assert Plan(lambda x: sum(((x + n) @ x).sum() for n in range(30)), x).bytes < 4 * x.nbytes


def test_small_updates_that_wait_hold_no_large_buffers():
    state, x = [bn.asarray(blank(10)) for _ in range(100)], blank(250, 250)

    def step(x):
        for total in state:
            x = x @ x
            total += x[0, :10]

    assert Plan(step, x).bytes < 20 * x.nbytes
