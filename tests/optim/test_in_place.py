"""Outside `jit`, an update is one program. It has to follow all that the plain update would."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn, optim
from burnish.optim import _programs
from counted import Counted
from optim.twins import gradients, plain, twins


class PlainAdamW(optim.AdamW):
    """A subclass updates one operation at a time."""


def test_later_updates_run_no_rule_in_python(monkeypatch):
    model, _ = twins()
    opt = optim.AdamW(model)
    opt.update(gradients(model, 0))
    monkeypatch.setattr(optim.Adam, "_apply", None)
    opt.lr = optim.cosine(0.1, 5)
    opt.update(gradients(model, 1))
    assert opt.state_dict()["step"] == 2


def transposed(model, opt, grads):
    grads["0.weight"] = bn.asarray(np.ascontiguousarray(grads["0.weight"].T)).T


def broadcast(model, opt, grads):
    grads["0.weight"] = bn.full(model[0].weight.shape, 0.5)


def infinite(model, opt, grads):
    grads["1.bias"] = bn.asarray([np.inf, np.nan, 1.0])


def wider(model, opt, grads):
    grads["1.bias"] = bn.ones(3, bn.float64)


def recorded(model, opt, grads):
    grads["1.bias"] = bn.asarray([1.0, 2.0, 3.0], requires_grad=True) * 2


def own_gradient(model, opt, grads):
    grads["1.bias"] = model[1].bias


def frozen(model, opt, grads):
    model[0].freeze()


def moved(model, opt, grads):
    model.to(bn.float64)


def scheduled(model, opt, grads):
    opt.lr = lambda step: 0.5 if step < 2 else 0.25


@pytest.mark.parametrize("when", [0, 2])
@pytest.mark.parametrize(
    "change",
    [transposed, broadcast, infinite, wider, recorded, own_gradient, frozen, moved, scheduled],
)
def test_it_is_the_plain_update_after(change, when):
    def run(kind):
        model, _ = twins()
        opt, kept = kind(model, lr=0.125), []
        for step in range(4):
            grads = {name: bn.asarray(g) for name, g in gradients(model, step).items()}
            if step == when:
                change(model, opt, grads)
            kept += [
                *model.state_dict().values(),
                *[g for g in grads.values() if type(g) is bn.Tensor],
            ]
            opt.update(grads)
            model.unfreeze()
        return [bn.stop_gradient(x).numpy() for x in (*kept, *model.parameters().values())]

    for got, expected in zip(run(optim.AdamW), run(PlainAdamW), strict=True):
        assert_allclose(got, expected, rtol=1e-6, atol=1e-6, strict=True)


def test_a_plain_tensor_may_be_its_own_gradient_once():
    w, g = bn.ones(1), bn.ones(1)
    opt = optim.SGD([w], lr=0.5)
    opt.update([w])
    opt.update([g])
    opt.update([w])
    assert (w.item(), g.item()) == (0, 1)


def test_a_subclass_may_change_its_settings():
    class Cyclic(optim.SGD):
        def set_momentum(self, momentum):
            self._momentum = momentum

    opt = Cyclic([w := bn.zeros(1)], lr=1, momentum=0.5)
    opt.update([bn.ones(1)])
    opt.set_momentum(0.25)
    opt.update([bn.ones(1)])
    assert w.item() == -2.25


def test_sets_of_reached_parameters_that_never_recur_are_seldom_compiled():
    experts = [nn.Parameter(bn.zeros(1)) for _ in range(6)]
    opt, expected = optim.SGD(experts, lr=1), np.zeros(6)
    for step in range(1, 40):
        chosen = [at for at in range(6) if step >> at & 1]
        opt.update(bn.grad(lambda m, chosen: sum(m[at].sum() for at in chosen))(experts, chosen))
        expected[chosen] -= 1
    assert [p.item() for p in experts] == expected.tolist()
    assert opt._update_programs._programs.compilations <= _programs.FREE_TRACES + 1


@pytest.mark.parametrize("twin_of", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_updates_its_own_tensors(twin_of):
    model, _ = twins()
    opt = optim.Adam(model)
    opt.update(gradients(model, 0))
    before, (twin, twin_opt) = plain(model.state_dict()), twin_of((model, opt))
    twin_opt.update(gradients(model, 1))
    assert plain(model.state_dict()) == before
    opt.update(gradients(model, 1))
    assert plain(model.state_dict()) == plain(twin.state_dict())


def test_a_plain_update_does_not_retrace_a_compiled_one():
    opt = optim.SGD([w := bn.zeros(1)], lr=1)
    step = Counted(lambda g: opt.update([g]))
    step(bn.ones(1))
    opt.update([bn.ones(1)])
    step(bn.ones(1))
    assert (step.runs, w.item()) == (1, -3)
