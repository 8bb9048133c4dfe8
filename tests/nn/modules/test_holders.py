"""A layer is trained, saved and copied with its model, wherever the model holds it."""

import collections
import copy
import dataclasses
import functools
import itertools
import logging
import pickle
import queue
import types

import numpy as np
import pytest
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn, optim
from burnish._trees import _names
from nn.modules.models import modes, sample, values


@dataclasses.dataclass(slots=True)
class Record:
    layer: nn.Module


class Plain:
    def __init__(self, layer):
        self.layer = layer

    def apply(self, x):
        return self.layer(x)


def through(layer, x):
    return layer(x)


def decorated(layer):
    @functools.wraps(layer, updated=())
    def wrapper(x):
        return layer(x)

    return wrapper


def called(held):
    return held


def attribute(held):
    return held.layer


def with_attribute(holder, layer):
    holder.layer = layer
    return holder


# How a layer is held, how to call it then, and its name.
PICKLABLE = {
    "checkpoint": (bn.checkpoint, called, "block"),
    "vmap": (bn.vmap, called, "block"),
    "jit": (bn.jit, called, "block"),
    "stacked": (lambda m: bn.jit(bn.vmap(bn.checkpoint(m))), called, "block"),
    "partial": (functools.partial, called, "block"),
    "argument": (lambda m: functools.partial(through, m), called, "block.args.0"),
    "method": (lambda m: bn.checkpoint(m.forward), called, "block"),
    "method of an object": (lambda m: Plain(m).apply, called, "block.layer"),
    "dataclass": (Record, attribute, "block.layer"),
    "namespace": (lambda m: types.SimpleNamespace(layer=m), attribute, "block.layer"),
    "object": (Plain, attribute, "block.layer"),
    "deque": (lambda m: collections.deque([m]), lambda held: held[0], "block.0"),
    "mapping": (lambda m: collections.UserDict(a=m), lambda held: held["a"], "block.a"),
    "OrderedDict": (
        lambda m: with_attribute(collections.OrderedDict(), m),
        attribute,
        "block.layer",
    ),
    "on a partial": (lambda m: with_attribute(functools.partial(abs), m), attribute, "block.layer"),
    "array": (lambda m: np.array([m]), lambda held: held[0], "block.0"),
}
HOLDERS = PICKLABLE | {
    "closure": (lambda m: lambda x: m(x), called, "block.m"),
    "on a function": (lambda m: with_attribute(lambda: None, m), attribute, "block.layer"),
    "default": (lambda m: lambda x, m=m: m(x), called, "block.defaults.0"),
    "decorator": (decorated, called, "block"),
    "closure in a transform": (lambda m: bn.checkpoint(lambda x: m(x)), called, "block.m"),
    "closure in a partial": (lambda m: functools.partial(lambda x: m(x)), called, "block.m"),
}


class Holding(nn.Module):
    def __init__(self, how):
        self.how, self.block = how, HOLDERS[how][0](nn.Linear(2, 3))

    def forward(self, x):
        return HOLDERS[self.how][1](self.block)(x)


@modes
@pytest.mark.parametrize("how", HOLDERS)
def test_a_held_layer_is_named_and_trained(wrap, how):
    model, x, name = Holding(how), sample(4, 2), HOLDERS[how][2]
    before = model.state_dict()
    assert list(before) == [f"{name}.weight", f"{name}.bias"]
    opt = optim.SGD(model, 0.5)
    wrap(lambda x: opt.update(bn.grad(lambda m: m(x).sum())(model)))(bn.asarray(x))
    moved = before[f"{name}.weight"] - model.state_dict()[f"{name}.weight"]
    assert_allclose(moved, np.tile(0.5 * x.sum(0), (3, 1)), rtol=1e-5)
    assert [each.training for each in model.eval().modules()] == [False, False]


def queued(layer):
    waiting = queue.SimpleQueue()
    waiting.put(layer)
    return waiting


@pytest.mark.parametrize(
    "hide",
    [
        lambda m: itertools.cycle([m]),
        lambda m: zip([1], iter([m]), strict=True),
        lambda m: with_attribute(nn.Parameter(bn.ones(1)), m),
        lambda m: type("Settings", (), {"layer": m})(),
        lambda m: type("Block", (type("Base", (nn.Module,), {"layers": [m]}),), {})(),
        queued,
    ],
)
def test_a_layer_with_no_name_raises_unless_it_has_another_or_is_frozen(hide):
    model, layer = nn.Module(), nn.Linear(2, 3)
    model.block = hide(layer)
    with pytest.raises(bn.ArgumentError, match=r"'block.*' holds a Linear in a class, an iterator"):
        model.parameters()
    model.named = layer
    assert {"named.weight", "named.bias"} <= model.parameters().keys()
    del model.named
    layer.freeze()
    assert not any(each is layer.weight for each in model.parameters().values())


def test_a_class_may_keep_its_instances_and_layers_without_parameters():
    class Net(nn.Module):
        made, squash = [], nn.Tanh()

        def __init__(self):
            self.layer = nn.Linear(1, 1, bias=False)
            self.made.append(self)

    assert [list(each.parameters()) for each in (Net(), Net())] == [["layer.weight"]] * 2


def test_a_clone_has_its_own_cached_method():
    model = nn.Embedding(3, 2)
    model.row = functools.lru_cache(2)(model.forward)
    twin, before = model.clone(), model.weight.tolist()
    twin.weight.assign(7)
    assert (model.row(1).tolist(), twin.row(1).tolist()) == (before[1], [7, 7])
    assert twin.row.cache_info().maxsize == 2


def unpickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    ("how", "duplicate"),
    [*((how, copy.deepcopy) for how in HOLDERS), *((how, unpickled) for how in PICKLABLE)],
)
def test_a_copy_computes_with_its_own_layer(how, duplicate):
    model, x = Holding(how), bn.asarray(sample(4, 2))
    expected = model(x).tolist()
    twin = duplicate(model)
    assert twin(x).tolist() == expected
    for parameter in twin.parameters().values():
        parameter.assign(0)
    assert (twin(x).any().item(), model(x).tolist()) == (False, expected)


def test_a_clones_functions_refer_to_the_clone_and_share_the_rest():
    class Net(nn.Module):
        def __init__(self, log):
            self.layer = nn.Linear(1, 1)
            self.steps = [bn.checkpoint(lambda x: log.append(self) or self.layer(x))]

    log = []
    model = Net(log)
    twin = model.clone()
    twin.steps[0](bn.ones(1))
    assert log == [twin]


def test_a_closure_that_a_clone_cannot_replace_is_refused():
    model, layer = nn.Module(), nn.Linear(1, 1)
    model.steps = (lambda x: layer(x),)
    with pytest.raises(bn.ArgumentError, match=r"steps\.0.*list"):
        model.clone()


def test_a_second_way_to_a_layer_adds_no_name():
    model, layer = nn.Module(), nn.Linear(1, 1)
    model.early, model.record = bn.checkpoint(layer), Record(layer)
    model.layer, model.no_decay = layer, {layer.bias}
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]


def test_a_layer_does_not_own_the_model_that_it_calls_back():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[0].callback, model[0].context = model.forward, types.SimpleNamespace(parent=model)
    model[0].freeze().eval()
    assert [p.requires_grad for p in model.parameters().values()] == [False, False, True, True]
    assert [each.training for each in model.modules()] == [True, False, True]


def test_optimizers_and_loggers_are_not_looked_into():
    model, other = nn.Module(), nn.Linear(1, 1)
    model.optimizer, model.log = optim.SGD(other), logging.LoggerAdapter(None, {"model": other})
    assert model.parameters() == {}


def test_a_long_collection_is_searched_if_it_holds_layers_and_passed_over_if_not(monkeypatch):
    model, records = nn.Module(), [(np.ones(1), 0.5)] * 5000
    model.memory = Plain(collections.deque(records))
    model.mixed = Plain([*records[:2000], nn.Parameter([1.0]), *records[:2000]])
    assert list(model.parameters()) == ["mixed.layer.2000"]
    del model.mixed
    names = []
    monkeypatch.setattr(_names, "join", lambda *parts: names.append(parts) or "name")
    assert model.parameters() == {}
    assert len(names) < 20


def test_a_long_chain_of_objects_is_followed():
    model, held = nn.Module(), nn.Parameter([1.0])
    for _ in range(2000):
        held = Plain(held)
    model.chain = held
    assert len(model.parameters()) == 1


@pytest.mark.parametrize(
    "hold", [lambda m: {m}, lambda m: [frozenset([Plain(m)])], lambda m: {m: 1}]
)
def test_a_holder_without_order_raises(hold):
    model = nn.Module()
    model.block = hold(nn.Linear(1, 1))
    for call in (model.parameters, model.state_dict, model.freeze):
        with pytest.raises(bn.ArgumentError, match=r"'block.*holds a Linear in a set"):
            call()


@pytest.mark.parametrize("container", [nn.Sequential, lambda *layers: nn.ModuleList(layers)])
def test_a_container_keeps_a_layer_that_is_wrapped_in_place(container):
    layers = container(nn.Linear(2, 2), nn.Linear(2, 2), bn.checkpoint(nn.Linear(2, 2)))
    before, first = values(layers), layers[0]
    layers[0] = bn.checkpoint(first)
    setattr(layers, "1", bn.vmap(layers[1]))
    x = bn.ones((1, 2))
    assert (len(layers), values(layers), len(before)) == (3, before, 6)
    assert_allclose(layers[0](x), first(x), rtol=1e-6)


def test_trainable_parameters_say_requires_grad_and_record_nothing():
    layer = nn.Linear(2, 1)
    assert layer.weight.requires_grad
    assert not (layer.weight * 2).requires_grad
    assert np.asarray(layer.weight).shape == (1, 2)
    assert not layer.freeze().weight.requires_grad
