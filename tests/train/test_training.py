"""Whole training steps: against PyTorch, across a restart, and under `jit`."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import burnish as bn
from burnish import nn, optim
from counted import Counted

pytestmark = pytest.mark.usefixtures("device")

modes = pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])
sizes = pytest.mark.parametrize("size", [3, 64, 513])


def mlp(n):
    return n.Sequential(
        n.Flatten(), n.Linear(784, 256), n.ReLU(), n.Linear(256, 128), n.ReLU(), n.Linear(128, 10)
    )


def cnn(n):
    return n.Sequential(
        *(n.Conv2d(1, 32, 3, padding=1), n.ReLU(), n.MaxPool2d(2)),
        *(n.Conv2d(32, 64, 3, padding=1), n.ReLU(), n.MaxPool2d(2)),
        *(n.Flatten(), n.Linear(3136, 128), n.ReLU(), n.Linear(128, 10)),
    )


def batches(count, shape, classes=10):
    """Return noisy copies of one pattern for each class, so that there is something to learn."""
    rng = np.random.default_rng(0)
    patterns = rng.normal(size=(classes, *shape[1:]))
    labels = rng.integers(classes, size=(count, shape[0]))
    return [((patterns[y] + rng.normal(size=shape) / 2).astype(np.float32), y) for y in labels]


def stepper(model, opt):
    def step(x, y):
        loss, grads = bn.value_and_grad(lambda m: nn.functional.cross_entropy(m(x), y))(model)
        opt.update(grads)
        return loss

    return step


def small(size, p=0.5):
    return nn.Sequential(nn.Linear(size, 16), nn.ReLU(), nn.Dropout(p), nn.Linear(16, 10))


@modes
@pytest.mark.parametrize("build", [mlp, cnn])
def test_ten_adam_steps_follow_pytorch(wrap, build):
    torch.manual_seed(0)
    ours, theirs = build(nn), build(torch.nn)
    ours.load_state_dict(theirs.state_dict())
    step, reference = wrap(stepper(ours, optim.Adam(ours))), torch.optim.Adam(theirs.parameters())
    losses, expected = [], []
    for x, y in batches(10, (32, 1, 28, 28)):
        losses.append(step(x, y))
        loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y))
        reference.zero_grad()
        loss.backward()
        reference.step()
        expected.append(loss.item())
    assert expected[-1] < 0.8 * expected[0]
    # Read only now, so that a loss overwritten by a later call would show.
    assert_allclose([loss.item() for loss in losses], expected, rtol=1e-3)


@modes
@sizes
def test_a_restart_from_a_file_equals_an_unbroken_run(wrap, size, tmp_path):
    first, *rest = batches(3, (8, size))
    bn.random.seed(0)
    model = small(size)
    opt = optim.Adam(model, lr=optim.cosine(0.1, 4))
    step = wrap(stepper(model, opt))
    step(*first)
    bn.save(tmp_path / "run", {"model": model, "opt": opt, "random": bn.random.get_state()})
    unbroken = [step(x, y).item() for x, y in rest]

    fresh = small(size)
    fresh_opt = optim.Adam(fresh)
    step = wrap(stepper(fresh, fresh_opt))
    # Stepping first shows that loading reaches a step that is already compiled.
    step(*first)
    saved = bn.load(tmp_path / "run")
    fresh.load_state_dict(saved["model"])
    fresh_opt.load_state_dict(saved["opt"])
    bn.random.set_state(saved["random"])
    assert [step(x, y).item() for x, y in rest] == unbroken
    for name, value in model.state_dict().items():
        assert_array_equal(fresh.state_dict()[name].numpy(), value.numpy())


@sizes
def test_replays_draw_new_masks_and_move_the_schedule(size):
    bn.random.seed(0)
    w, dropout = bn.zeros((size, 32)), nn.Dropout(0.5)
    opt = optim.SGD([w], lr=optim.cosine(1.0, 10))

    @Counted
    def step():
        w.assign(0)
        opt.update([bn.grad(lambda w: -dropout(w).sum())(w)])
        return w.copy()

    moves = [step().numpy() for _ in range(10)]
    assert step.runs == 1
    assert len({(move > 0).tobytes() for move in moves}) == 10
    rates = (1 + np.cos(np.pi * np.arange(10) / 10)) / 2
    assert_allclose([move.max() for move in moves], 2 * rates, rtol=1e-6)


@sizes
def test_a_compiled_run_with_dropout_equals_an_eager_one(size):
    def run(wrap):
        bn.random.seed(0)
        model = small(size)
        step = wrap(stepper(model, optim.SGD(model, lr=optim.cosine(0.02, 8), momentum=0.9)))
        return [step(x, y).item() for x, y in batches(8, (8, size))]

    assert_allclose(run(bn.jit), run(lambda f: f), rtol=1e-4)


@sizes
def test_eval_between_calls_switches_the_compiled_function(size):
    bn.random.seed(0)
    model, x = small(size), bn.random.normal((8, size))
    w1, b1, w2, b2 = (p.numpy() for p in model.parameters().values())
    expected = np.maximum(x.numpy() @ w1.T + b1, 0) @ w2.T + b2

    @Counted
    def predict(x):
        return model(x)

    for training in (True, False, False, True, False):
        model.train(training)
        assert np.allclose(predict(x).numpy(), expected, atol=1e-5) != training
    assert predict.runs == 2


@sizes
def test_one_compiled_method_serves_two_models(size):
    class Counting(nn.Module):
        def __init__(self, gain):
            self.gain = nn.Parameter(bn.full(size, gain))
            self.register_buffer("calls", bn.zeros(()))

        @bn.jit
        def forward(self, x):
            self.calls += 1
            return x * self.gain + self.calls

    a, b, x = Counting(2.0), Counting(-3.0), np.arange(size, dtype=np.float32)
    for model, gain, calls in [(a, 2, 1), (b, -3, 1), (a, 2, 2), (a, 2, 3), (b, -3, 2)]:
        assert_array_equal(model(x).numpy(), x * gain + calls)


def test_freezing_between_calls_stops_a_compiled_step_from_writing():
    bn.random.seed(0)
    model = small(5, p=0)
    step = bn.jit(stepper(model, optim.AdamW(model, lr=0.1)))
    for frozen, (x, y) in zip([False, True, True, False], batches(4, (8, 5)), strict=True):
        model[0].freeze() if frozen else model[0].unfreeze()
        before = model.state_dict()
        step(x, y)
        assert (model[0].weight.tolist() == before["0.weight"].tolist()) == frozen
        assert model[3].weight.tolist() != before["3.weight"].tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="reads resident memory from /proc")
def test_memory_is_flat_over_two_thousand_compiled_steps():
    # In a process of its own, where no memory freed by other tests can absorb a leak.
    script = """
import ctypes
import os
import numpy as np
import burnish as bn
from burnish import nn, optim

model = nn.Sequential(
    nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(392, 10)
)
opt = optim.AdamW(model, lr=optim.cosine(1e-3, 2200))
rng = np.random.default_rng(0)
loader = bn.data.Loader((rng.random((1600, 1, 16, 16)), rng.integers(10, size=1600)), 32)

@bn.jit
def step(x, y):
    loss, grads = bn.value_and_grad(lambda m: nn.functional.cross_entropy(m(x), y))(model)
    opt.update(grads)
    return loss

class Heap(ctypes.Structure):
    _fields_ = [(f"field{at}", ctypes.c_size_t) for at in range(10)]

libc = ctypes.CDLL(None)
libc.mallinfo2.restype = Heap
for _ in range(6):
    for _ in range(8):
        for x, y in loader:
            step(x, y).item()
    libc.malloc_trim(0)
    stats, heap = bn.memory_stats(), libc.mallinfo2()
    allocated = heap.field4 + heap.field7  # In mapped blocks, and in the arenas.
    with open("/proc/self/statm") as file:
        resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    print(opt.state_dict()["step"], stats["in_use"], stats["reserved"], allocated, resident)
"""
    # Under a GPU, a block of a megabyte is replaced again and again. Left to itself, glibc puts it
    # in a thread's arena, whose freed pages stay resident. A fixed threshold maps it by itself.
    variables = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**17)}
    output = subprocess.check_output([sys.executable, "-c", script], text=True, env=variables)
    growth = np.diff([np.array(line.split(), int) for line in output.splitlines()], axis=0)
    steps, in_use, reserved, allocated, _ = growth.sum(axis=0)
    assert (steps, in_use, reserved) == (2000, 0, 0)
    assert allocated < 2**17
    # A leak shows in each stretch, while the pages that small blocks hold come and go.
    assert np.median(growth[:, -1]) * len(growth) / steps < 2**20 / 1000
