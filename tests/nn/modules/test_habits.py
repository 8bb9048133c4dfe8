"""A habit from PyTorch or Optax that does not carry over raises, and says what to write."""

import pytest
import torch

import burnish as bn
from burnish import nn, optim
from burnish._base import _hints


def owners():
    """Return each table of hints, with our object that uses it and PyTorch's like it."""
    ours, theirs = nn.LSTM(32, 32), torch.nn.LSTM(2, 2)
    return [
        (_hints.MODULE, ours, theirs),
        (_hints.MODULE, bn.quantize(nn.Sequential(nn.Linear(32, 32)), "q8_0")[0], theirs),
        (_hints.PARAMETER, ours.weight_ih_l0, theirs.weight_ih_l0),
        (_hints.OPTIMIZER, optim.Adam(ours), torch.optim.Adam(theirs.parameters())),
        (_hints.NN, nn, torch.nn),
        (_hints.OPTIM, optim, torch.optim),
    ]


def test_each_hint_is_for_a_name_that_only_pytorch_has():
    for hints, ours, theirs in owners():
        # This one can be read, though not set.
        for name in hints.keys() - {"requires_grad"}:
            assert hasattr(theirs, name)
            with pytest.raises(AttributeError) as caught:
                getattr(ours, name)
            assert str(caught.value).endswith(f"has no attribute {name!r}; {hints[name]}")


def test_another_name_gets_the_plain_error():
    for _, ours, _ in owners():
        with pytest.raises(AttributeError, match=r"has no attribute 'wieght'$"):
            _ = ours.wieght


def test_a_property_that_fails_keeps_its_own_error():
    class Wrapper(nn.Module):
        @property
        def width(self):
            return self.inner.width

    with pytest.raises(AttributeError, match="'inner'"):
        _ = Wrapper().width


@pytest.mark.parametrize(("name", "remedy"), [("data", "assign"), ("grad", "value_and_grad")])
def test_a_write_to_a_parameter_that_would_do_nothing_raises(name, remedy):
    with pytest.raises(AttributeError, match=f"{name} cannot be set; .*{remedy}"):
        setattr(nn.Linear(2, 2).bias, name, bn.zeros(2))


@pytest.mark.parametrize(
    ("kind", "name"),
    [(optim.SGD, "momentum"), (optim.AdamW, "weight_decay"), (optim.Adam, "betas")],
)
def test_so_does_a_write_to_a_setting_of_an_optimizer(kind, name):
    opt = kind(nn.Linear(2, 2))
    with pytest.raises(AttributeError, match=f"{name} cannot be set, as only lr can"):
        setattr(opt, name, 0.5)
    opt.label = "critic"
    assert opt.label == "critic"


@pytest.mark.parametrize("lr", [1e-3, optim.cosine(1e-3, 10)])
def test_an_optimizer_made_from_a_rate_alone(lr):
    with pytest.raises(TypeError, match=r"write Adam\(model, lr=...\)"):
        optim.Adam(lr)


def test_the_loss_passed_along_with_the_gradients():
    model = nn.Linear(2, 1)
    with pytest.raises(bn.ArgumentError, match="pass only its gradients"):
        optim.SGD(model).update(bn.value_and_grad(lambda m: m(bn.ones(2)).sum())(model))
