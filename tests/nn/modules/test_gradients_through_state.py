"""Inside `grad`, copies of a model carry its gradient, and statistics and updates carry none."""

import copy

import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn, optim
from nn.modules.models import modes, sample

X = sample(4, 2)


def twins():
    torch.manual_seed(0)
    ours, theirs = nn.Linear(2, 2), torch.nn.Linear(2, 2)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def loss(model):
    return bn.tanh(model(X)).sum()


def loss_in_pytorch(weight, bias):
    return torch.nn.functional.linear(torch.tensor(X), weight, bias).tanh().sum()


def by_loading(model):
    twin = nn.Linear(2, 2)
    twin.load_state_dict(model.state_dict())
    return twin


def by_new_parameters(model):
    twin = nn.Linear(2, 2)
    twin.weight, twin.bias = nn.Parameter(model.weight), nn.Parameter(model.bias * 1)
    return twin


def by_converting(model):
    return model.clone().to(bn.float64).to(bn.float32)


@modes
@pytest.mark.parametrize(
    "duplicate", [nn.Module.clone, copy.deepcopy, by_loading, by_new_parameters, by_converting]
)
def test_maml_through_a_copy(wrap, duplicate):
    def outer(model):
        fast = duplicate(model)
        for name, gradient in bn.grad(loss)(fast).items():
            parameter = fast.parameters()[name]
            parameter.assign(parameter - 0.25 * gradient)
        return loss(fast)

    ours, theirs = twins()
    slow = list(theirs.parameters())
    inner = torch.autograd.grad(loss_in_pytorch(*slow), slow, create_graph=True)
    loss_in_pytorch(*(p - 0.25 * g for p, g in zip(slow, inner, strict=True))).backward()
    grads = wrap(lambda: bn.grad(outer)(ours))()
    for name, parameter in theirs.named_parameters():
        assert_allclose(grads[name], parameter.grad, rtol=1e-4, atol=1e-6)


@modes
def test_an_update_is_not_differentiated_and_later_uses_count(wrap):
    def outer(model):
        opt.update(bn.grad(loss)(model))
        nn.init.constant_(model.bias, 0.5)
        return loss(model)

    ours, theirs = twins()
    opt, reference = optim.Adam(ours, 0.1), torch.optim.Adam(theirs.parameters(), 0.1)
    loss_in_pytorch(*theirs.parameters()).backward()
    reference.step()
    reference.zero_grad()
    torch.nn.init.constant_(theirs.bias, 0.5)
    loss_in_pytorch(*theirs.parameters()).backward()
    grads = wrap(lambda: bn.grad(outer)(ours))()
    for name, parameter in theirs.named_parameters():
        assert_allclose(ours.parameters()[name], parameter.detach(), rtol=1e-5)
        assert_allclose(grads[name], parameter.grad, rtol=1e-4, atol=1e-6)


@modes
@pytest.mark.parametrize("kind", ["BatchNorm1d", "InstanceNorm1d"])
def test_running_statistics_carry_no_gradient(wrap, kind):
    def outer(norm, x):
        norm.train()(x * x)
        return (norm.eval()(x) ** 2).sum()

    ours, theirs = (getattr(n, kind)(2, track_running_stats=True) for n in (nn, torch.nn))
    x = torch.tensor(sample(3, 2, 4), requires_grad=True)
    outer(theirs, x).backward()
    gradient = wrap(bn.grad(lambda x: outer(ours, x)))(bn.asarray(x.detach().numpy()))
    assert_allclose(gradient, x.grad, rtol=1e-4, atol=1e-6)
