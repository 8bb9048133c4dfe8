"""A compiled step that is replayed as a graph keeps the whole `jit` contract."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import burnish as bn
from burnish import _core, nn, optim

pytestmark = pytest.mark.usefixtures("gpu")


class Run:
    """A small training run, in which each step draws a mask and moves the learning rate."""

    def __init__(self, device, wrap=bn.jit):
        bn.random.seed(0)
        with bn.use_device(device):
            self.model = nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Dropout(0.3), nn.Linear(9, 4))
        self.opt = optim.Adam(self.model, lr=optim.cosine(0.05, 40))
        self.device, self.rng, self.losses = device, np.random.default_rng(0), []
        self.compiled = wrap(self.step)

    def step(self, x, y):
        loss, grads = bn.value_and_grad(lambda m: nn.functional.cross_entropy(m(x), y))(self.model)
        self.opt.update(grads)
        return loss

    def train(self, steps):
        for _ in range(steps):
            x = bn.asarray(self.rng.normal(size=(5, 6)), "float32", device=self.device)
            self.losses.append(self.compiled(x, self.rng.integers(4, size=5)))


def follows_the_cpu(scenario, gpu):
    """Compares the losses and whatever `scenario` returns, and gives the graphs' counts."""
    before, found = _core.counters(gpu), []
    for device, wrap in [(gpu, bn.jit), ("cpu", lambda f: f)]:
        run = Run(device, wrap)
        kept = scenario(run) or {}
        # Nothing is read before the end, so a result that a later replay overwrites is caught.
        found.append([x.numpy() for x in (*run.losses, *kept.values(), run.model[0].weight)])
    for ours, expected in zip(*found, strict=True):
        assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)
    return {name: count - before[name] for name, count in _core.counters(gpu).items()}


def test_a_steady_step_is_captured_once(gpu):
    counts = follows_the_cpu(lambda run: run.train(20), gpu)
    assert counts["captures"] == 1 and counts["replays"] >= 16


def test_a_snapshot_survives_and_the_step_is_captured_again(gpu):
    def scenario(run):
        run.train(6)
        snapshot = run.model.state_dict()
        run.train(8)
        return snapshot

    counts = follows_the_cpu(scenario, gpu)
    assert counts["captures"] == 2 and counts["replays"] >= 9


def test_state_that_is_kept_at_every_step(gpu):
    def scenario(run):
        kept = {}
        for step in range(12):
            run.train(1)
            kept[step] = run.model.state_dict()["3.weight"]
        return kept

    assert follows_the_cpu(scenario, gpu)["captures"] == 1


def test_changes_from_outside_reach_a_captured_step(gpu):
    def scenario(run):
        run.train(2)
        weights, slots = run.model.state_dict(), run.opt.state_dict()

        def write_in_place():
            run.model[3].bias[1] = 2.0

        changes = [
            lambda: setattr(run.opt, "lr", 0.2),
            lambda: bn.random.seed(5),
            write_in_place,
            lambda: run.model.load_state_dict(weights),
            lambda: run.opt.load_state_dict(slots),
            run.model.eval,
            run.model.train,
            bn.empty_cache,
        ]
        for change in changes:
            run.train(4)
            change()
        run.train(4)

    assert follows_the_cpu(scenario, gpu)["replays"] >= 16


def test_a_bad_index_in_a_replay_is_raised_once(gpu):
    run = Run(gpu)
    run.train(6)
    replays = _core.counters()["replays"]
    run.compiled(bn.ones((5, 6)), np.array([0, 1, 2, 3, 4]))
    assert _core.counters()["replays"] == replays + 1
    with pytest.raises(bn.IndexOutOfRange, match="index 4"):
        bn.synchronize()
    run.train(2)
    assert np.isfinite(run.losses[-1].item())


def chain(x, w):
    for _ in range(6):
        x = x @ w + 1
    return x, x.T[1:]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_inputs_may_be_views_or_earlier_results(dtype):
    w = np.roll(np.eye(3, dtype=dtype), 1, 0)
    data = np.arange(60, dtype=dtype).reshape(20, 3)
    compiled, stored, replays = bn.jit(chain), bn.asarray(data), _core.counters()["replays"]
    results = [compiled(stored[at : at + 5], w) for at in range(10)]
    for _ in range(5):
        results.append(compiled(results[-1][0], w))
    expected = [chain(data[at : at + 5], w) for at in range(10)]
    for _ in range(5):
        expected.append(chain(expected[-1][0], w))
    assert [[x.tolist() for x in pair] for pair in results] == [
        [x.tolist() for x in pair] for pair in expected
    ]
    assert _core.counters()["replays"] >= replays + 10


def test_threads_replay_graphs_that_share_their_workspace():
    shared, w = bn.jit(chain), np.eye(4, dtype=np.float32)

    def work(seed):
        compiled, x = shared if seed % 2 else bn.jit(chain), bn.full((4, 4), float(seed))
        for _ in range(25):
            x, _ = compiled(x, w)
        return x

    with ThreadPoolExecutor(6) as pool:
        for seed, x in enumerate(pool.map(work, range(6))):
            assert x.tolist() == [[seed + 150] * 4] * 4


def test_a_dropped_function_gives_its_memory_back(gpu, no_old_garbage):
    bn.empty_cache()
    compiled, x = bn.jit(chain), bn.ones((64, 64))
    before = bn.memory_stats()
    for _ in range(5):
        compiled(x, x)
    del compiled
    assert bn.memory_stats()["in_use"] == before["in_use"]
    bn.empty_cache()
    assert bn.memory_stats()["reserved"] == before["reserved"]
