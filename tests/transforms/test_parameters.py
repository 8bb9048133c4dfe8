"""`grad` remembers a model's parameters, and has to notice each change to them."""

import gc
import weakref

import pytest

import burnish as bn
from burnish import nn
from burnish._transforms.parameters import MIN_PATIENCE
from burnish.nn._members import Members


class Holder:
    pass


def make():
    class Net(nn.Module):
        def __init__(self):
            self.first, self.rest, self.spare = nn.Linear(1, 1), [nn.Linear(1, 1)], None
            self.history, self.holder, self.table = [1.0], Holder(), {"a": (nn.Linear(1, 1),)}
            inner = None
            self.function = lambda: inner

    model = Net()
    for _ in range(MIN_PATIENCE + 1):
        found(model)
    return model


def found(model):
    return bn.grad(lambda m: m.first.bias.sum())(model)


def new():
    return nn.Parameter(bn.ones(1))


def test_a_model_that_stays_the_same_is_not_searched_again(monkeypatch):
    model = make()
    model.history.append(2.0)
    monkeypatch.setattr(Members, "__init__", None)
    assert len(found(model)) == 6


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m, "extra", new()),
        lambda m: setattr(m, "spare", new()),
        lambda m: setattr(m.first, "weight", new()),
        lambda m: delattr(m.first, "weight"),
        lambda m: m.rest.append(new()),
        lambda m: m.rest.clear(),
        lambda m: m.rest[0].freeze(),
        lambda m: m.history.append(new()),
        lambda m: m.table.update(b=m.table.pop("a")),
        lambda m: setattr(m.holder, "weight", new()),
        lambda m: setattr(m.function.__closure__[0], "cell_contents", new()),
        lambda m: setattr(type(m), "parameters", lambda self: {"bias": self.first.bias}),
    ],
)
def test_a_change_is_seen_at_once(change):
    model = make()
    change(model)
    grads, expected = found(model), model._trainable_parameters()
    assert list(grads) == list(expected)
    assert all(grads[p] is grads[name] for name, p in expected.items())


def test_a_parameter_that_would_not_be_trained_is_still_refused():
    model = make()
    type(model).shared = new()
    with pytest.raises(bn.ArgumentError, match="in a class"):
        found(model)


def test_neither_a_model_nor_its_old_parameters_are_kept_alive():
    model = make()
    old, whole = weakref.ref(model.first.weight), weakref.ref(model)
    model.first.weight = new()
    assert old() is None
    del model
    gc.collect()
    assert whole() is None
