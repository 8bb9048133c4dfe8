"""The containers name and order their modules as PyTorch's do."""

import operator
from collections import OrderedDict

import pytest
import torch

import burnish as bn
from burnish import nn


def layout(module):
    return [(name, tuple(x.shape)) for name, x in module.state_dict().items()]


LIST_EDITS = {
    "append": lambda layers, new: layers.append(new),
    "extend": lambda layers, new: layers.extend([new, new]),
    "insert": lambda layers, new: layers.insert(1, new),
    "replace": lambda layers, new: operator.setitem(layers, -1, new),
    "delete": lambda layers, new: operator.delitem(layers, 0),
    "delete a slice": lambda layers, new: operator.delitem(layers, slice(1, None)),
    "add in place": lambda layers, new: operator.iadd(layers, [new]),
}
DICT_EDITS = {
    "add": lambda layers, new: operator.setitem(layers, "a", new),
    "replace": lambda layers, new: operator.setitem(layers, "z", new),
    "update": lambda layers, new: layers.update([("m", new), ("c", new)]),
    "delete": lambda layers, new: operator.delitem(layers, "z"),
}


def linears(package):
    return [package.Linear(1, size) for size in (1, 2, 3)]


@pytest.mark.parametrize("edit", LIST_EDITS)
def test_editing_a_list(edit):
    ours, theirs = (package.ModuleList(linears(package)) for package in (nn, torch.nn))
    LIST_EDITS[edit](ours, nn.Linear(1, 9))
    LIST_EDITS[edit](theirs, torch.nn.Linear(1, 9))
    assert (len(ours), layout(ours)) == (len(theirs), layout(theirs))
    assert layout(ours[1:]) == layout(theirs[1:])
    assert layout(ours + ours) == layout(theirs + theirs)


@pytest.mark.parametrize("edit", DICT_EDITS)
def test_editing_a_dict(edit):
    ours, theirs = (
        package.ModuleDict(dict(zip("zmb", linears(package), strict=True)))
        for package in (nn, torch.nn)
    )
    DICT_EDITS[edit](ours, nn.Linear(1, 9))
    DICT_EDITS[edit](theirs, torch.nn.Linear(1, 9))
    assert (list(ours), layout(ours)) == (list(theirs), layout(theirs))
    assert list(ours.items()) == [(name, ours[name]) for name in theirs]


def test_a_compiled_function_follows_an_edit():
    layers = nn.ModuleList([nn.ReLU()])
    compiled = bn.jit(lambda x: [layer(x) for layer in layers])
    assert [y.item() for y in compiled(bn.asarray(-2.0))] == [0]
    layers.insert(0, nn.LeakyReLU(0.5))
    assert [y.item() for y in compiled(bn.asarray(-2.0))] == [-1, 0]
    del layers[1]
    assert [y.item() for y in compiled(bn.asarray(-2.0))] == [-1]


def test_a_refused_edit_changes_nothing():
    layers = nn.ModuleList(linears(nn))
    before = list(layers)
    with pytest.raises(TypeError, match="expected a Module, got int"):
        layers.extend([nn.ReLU(), 3])
    with pytest.raises(bn.IndexOutOfRange, match="index 3 is outside its 3 layers"):
        del layers[3]
    assert list(layers) == before


@pytest.mark.parametrize("name", ["", "a.b", "training", "keys"])
def test_a_name_that_cannot_be_an_attribute_is_refused(name):
    with pytest.raises(bn.ArgumentError, match=f"ModuleDict: .*{name!r}"):
        nn.ModuleDict({name: nn.ReLU()})


def test_pretrained_embeddings_are_a_frozen_copy():
    table, state = bn.asarray([[1.0, 2.0], [3.0, 4.0]]), bn.random.get_state().tolist()
    frozen = nn.Embedding.from_pretrained(table)
    live = nn.Embedding.from_pretrained(table, freeze=False, padding_idx=0)
    assert bn.random.get_state().tolist() == state
    table.assign(0)
    grads = bn.grad(lambda m: sum(layer([0, 1, 1]).sum() for layer in m))(
        nn.ModuleList([frozen, live])
    )
    assert {name: g.tolist() for name, g in grads.items()} == {"1.weight": [[0, 0], [2, 2]]}
    assert frozen.weight.tolist() == live.weight.tolist() == [[1, 2], [3, 4]]


def test_sequential_indexes_like_a_list():
    a, b, c = nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1)
    model = nn.Sequential(a, b, c)
    assert (len(model), list(model), model[-1]) == (3, [a, b, c], c)
    assert list(model[1:].append(a).parameters()) == ["2.weight", "2.bias", "3.weight", "3.bias"]
    model[-1] = nn.Linear(3, 5)
    assert model(bn.ones(2)).shape == (5,)
    assert nn.Sequential()(7) == 7


def test_repr_reads_as_pytorchs():
    def build(package):
        inner = package.Sequential(package.Flatten(), package.Linear(4, 2, bias=False))
        layers = OrderedDict(
            conv=package.Conv2d(2, 4, 3, padding=1, groups=2),
            act=package.ReLU(),
            pool=package.MaxPool2d(2),
            head=inner,
        )
        return package.Sequential(layers)

    assert repr(build(nn)) == repr(build(torch.nn))
