"""Which tensors and containers stay the caller's own inside a transform, and which are copies."""

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn, optim


@pytest.fixture(params=[lambda f: f, bn.jit], ids=["eager", "jit"])
def mode(request):
    return request.param


def test_a_write_to_the_result_of_a_checkpoint_reaches_its_other_names(mode):
    def loss(w, checkpoint):
        def block(h):
            doubled = 2 * h
            return h, doubled, doubled

        h = w * w
        same, first, second = checkpoint(block)(h)
        same *= 3
        first += w
        return (h + second).sum()

    w = torch.tensor([1.0, -2.0], requires_grad=True)
    loss(w, lambda f: f).backward()
    assert mode(bn.grad(loss))(bn.asarray([1.0, -2.0]), bn.checkpoint).tolist() == w.grad.tolist()


def test_a_checkpoint_changes_the_callers_containers_and_arrays():
    def block(cache, x):
        cache["keys"] = x * cache["mask"]
        x += 1

    cache, x = {"mask": np.array([0.0, 2.0])}, np.ones(2)
    bn.checkpoint(block)(cache, x)
    assert (cache["keys"].tolist(), x.tolist()) == ([0, 2], [2, 2])


def test_a_container_that_vmap_shares_is_the_callers_own():
    cache = {}
    scaled = bn.vmap(lambda cache, row: row * cache.setdefault("scale", 2), in_axes=(None, 0))
    assert scaled(cache, bn.ones(2)).tolist() == [2, 2] and cache == {"scale": 2}


@pytest.mark.parametrize("taken", [True, False])
def test_each_branch_changes_its_own_containers(mode, taken):
    def bump(state):
        state["count"] = state["count"] + 1
        return state

    state = {"count": bn.zeros(())}
    got = mode(lambda pred: bn.cond(pred, bump, lambda state: state, state))(bn.asarray(taken))
    assert (got["count"].item(), state["count"].item()) == (taken, 0)


@pytest.mark.parametrize(
    "loop",
    [
        lambda step, init: bn.scan(lambda carry, _: (step(carry), None), init, length=2),
        lambda step, init: bn.while_loop(lambda c: c["bias"].sum() > -9, step, init),
    ],
    ids=["scan", "while_loop"],
)
def test_a_loop_does_not_train_on_stale_copies_of_parameters(loop):
    model = nn.Linear(1, 1)
    opt, before = optim.SGD(model, 0.1), model.bias.tolist()

    def step(params):
        opt.update(bn.grad(lambda p: (p["weight"] * p["bias"]).sum())(params))
        return params

    with pytest.raises(bn.TraceError, match="close over the parameters"):
        loop(step, model.parameters())
    with pytest.raises(bn.DTypeError, match="got a module"):
        loop(step, model)
    assert model.bias.tolist() == before
