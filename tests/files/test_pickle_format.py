"""Stored pickles open in every release."""

import functools
import pickle
from pathlib import Path

import pytest

import burnish as bn
from burnish import _core, nn

FORMATS = Path(__file__).parents[1] / "formats"


def test_version_1():
    stored = pickle.loads((FORMATS / "tensors-v1.pickle").read_bytes())
    assert {name: (x.tolist(), x.dtype.name) for name, x in stored.items()} == {
        "matrix": ([[1, -2, 3], [4, 5, 6]], "int16"),
        "leaf": (1.5, "bfloat16"),
        "parameter": ([0.25, -8.0], "float32"),
    }
    assert stored["leaf"].requires_grad and not (stored["parameter"] * 2).requires_grad
    assert type(stored["parameter"]) is nn.Parameter


def test_a_newer_version_is_refused():
    rebuild, (version, *arguments), _ = bn.ones(2).__reduce__()
    assert rebuild is _core.unpickle
    with pytest.raises(bn.FormatError, match="upgrade"):
        rebuild(version + 1, *arguments)


@pytest.fixture
def objects():
    return pickle.loads((FORMATS / "objects-v1.pickle").read_bytes())


def test_each_public_function_and_class_is_found_by_its_stored_name(objects):
    assert len(objects["public"]) > 300
    for name, stored in objects["public"].items():
        assert stored is functools.reduce(getattr, name.split("."), bn), name


def test_a_stored_optimizer_goes_on_with_its_schedule_and_momentum(objects):
    # From a weight of 1, SGD has made one update by a gradient of 1, at a rate of 0.5 that halves.
    model = objects["model"]
    objects["optimizer"].update(bn.grad(lambda model: model([[1.0]]).sum())(model))
    assert model.weight.item() == 1 - 0.5 - 0.25 * (0.5 + 1)


@pytest.mark.parametrize("kind", ["arrays", "dataset"])
def test_a_stored_loader_gives_its_batches_to_a_loop_and_to_evaluate(objects, kind):
    loader = objects["loaders"][kind]
    assert [(x.tolist(), y.tolist()) for x, y in loader] == [([1, 2], [2, 4]), ([3, 4], [6, 8])]
    model = nn.Sequential(nn.Unflatten(0, (-1, 1)), objects["model"])
    # The weight is 0.5, so the errors are 1.5 times 1, 2, 3 and 4.
    assert bn.train.evaluate(model, loader, loss="mse")["loss"] == 1.5**2 * 30 / 4


def test_a_stored_loader_keeps_its_collate_fn(objects):
    assert list(objects["loaders"]["collated"]) == [[(1, "a"), (2, "b")], [(3, "c")]]


def test_a_stored_compiled_method_keeps_its_instance(objects):
    for method in (objects["method"], pickle.loads(pickle.dumps(objects["method"]))):
        assert method(bn.asarray(1.0)).item() == 3


def test_stored_results_keep_their_values(objects):
    assert objects["history"]["loss"] == [7.5, 7.5]
    assert isinstance(objects["error"], bn.ShapeError) and objects["error"].op == "sum"
    assert type(objects["timing"]) is type(bn.benchmark(int))
    assert any("add" in kernel.name for kernel in objects["profile"].kernels)
