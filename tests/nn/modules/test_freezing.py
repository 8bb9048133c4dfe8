"""Nothing in a frozen module moves, whatever trains the rest."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn, optim
from nn.modules.models import modes, sample, tied, values


def network(n):
    body = n.Sequential(n.Linear(3, 4, bias=False), n.BatchNorm1d(4), n.Tanh())
    return n.Sequential(n.Linear(3, 3), n.Tanh(), body, n.Linear(4, 2))


def stepper(model, opt):
    return lambda x: opt.update(bn.grad(lambda m: bn.square(m(x) - 1).mean())(model))


@modes
@pytest.mark.parametrize(
    "make",
    [
        lambda m: optim.SGD(m, 0.1, momentum=0.9, weight_decay=0.1),
        lambda m: optim.Adam(m, 0.1, weight_decay=0.1),
        lambda m: optim.AdamW(m, 0.1, groups=[{"params": m[2], "weight_decay": 0.5}]),
        lambda m: optim.RMSprop(m, momentum=0.9, weight_decay=0.1),
    ],
    ids=["SGD", "Adam", "AdamW", "RMSprop"],
)
def test_momentum_decay_and_running_statistics_stop_and_start_again(wrap, make):
    model = network(nn)
    step = wrap(stepper(model, make(model)))
    body = {f"2.{name}" for name in model[2].state_dict()}
    for seed, frozen in enumerate([False, True, True, False]):
        model[2].freeze() if frozen else model[2].unfreeze()
        before = values(model.train())
        step(sample(8, 3, seed=seed))
        still = {name for name, value in values(model).items() if value == before[name]}
        assert still == (body if frozen else set())


def test_fine_tuning_follows_pytorch_with_the_frozen_part_in_evaluation_mode(device):
    torch.manual_seed(0)
    ours, theirs = network(nn), network(torch.nn)
    ours.load_state_dict(theirs.state_dict())
    settings = {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}
    reference = torch.optim.SGD(theirs.parameters(), **settings)
    step = bn.jit(stepper(ours, optim.SGD(ours, **settings)))
    for seed, frozen in enumerate([False] * 2 + [True] * 3 + [False] * 2):
        ours[2].freeze() if frozen else ours[2].unfreeze()
        theirs[2].requires_grad_(not frozen).train(not frozen)
        step(sample(8, 3, seed=seed))
        reference.zero_grad()
        (theirs(torch.tensor(sample(8, 3, seed=seed))) - 1).square().mean().backward()
        reference.step()
    for name, expected in theirs.state_dict().items():
        assert_allclose(ours.state_dict()[name].numpy(), expected, atol=1e-5, err_msg=name)


def test_gradients_from_before_the_freeze_are_not_applied():
    model = network(nn)
    grads = bn.grad(lambda m: m(sample(8, 3)).sum())(model)
    opt, before = optim.AdamW(model), values(model[0].freeze())
    opt.update(grads)
    assert values(model[0]) == before


def test_a_part_can_be_unfrozen_inside_a_frozen_model():
    model = network(nn).freeze()
    model[2][1].unfreeze()
    assert list(bn.grad(lambda m: m(sample(8, 3)).sum())(model)) == ["2.1.weight", "2.1.bias"]
    assert model[2][1].num_batches_tracked.item() == 1


def test_freezing_one_holder_of_a_tied_parameter_freezes_it():
    model = tied()
    model[2].freeze()
    assert list(bn.grad(lambda m: m(sample(2, 3)).sum())(model)) == ["0.bias"]


def test_freezing_lasts_through_to_clone_and_loading():
    model = network(nn).freeze().to(bn.float64).clone()
    model.load_state_dict(network(nn).state_dict())
    before = values(model)
    assert bn.grad(lambda m: m(sample(8, 3).astype(np.float64)).sum())(model) == {}
    assert values(model) == before


def test_dropout_in_a_frozen_module_still_follows_the_mode():
    layer = nn.Dropout(1).freeze()
    assert (layer(bn.ones(1)).item(), layer.eval()(bn.ones(1)).item()) == (0, 1)


def test_pytorchs_way_of_freezing_raises_and_names_ours():
    with pytest.raises(AttributeError, match="freeze"):
        nn.Linear(1, 1).weight.requires_grad = False
