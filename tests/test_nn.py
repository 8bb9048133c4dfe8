"""Modules and layers, against PyTorch's."""

import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import burnish as bn
from burnish import nn

modes = pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])


def sample(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def values(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


class Nested(nn.Module):
    def __init__(self):
        self.stem = nn.Linear(3, 4)
        self.scale = nn.Parameter(bn.ones(4))
        self.register_buffer("seen", bn.zeros((), bn.int64))
        self.register_buffer("mean", bn.zeros(4))
        self.register_buffer("scratch", bn.zeros(2), persistent=False)
        self.blocks = [nn.Linear(4, 4), nn.Sequential(nn.Dropout(), nn.Linear(4, 4, bias=False))]
        self.heads = {"a": nn.Linear(4, 1), "b": (nn.Linear(4, 2),)}
        self.plain = bn.ones(2)


class TorchNested(torch.nn.Module):
    def __init__(self):
        super().__init__()
        tn = torch.nn
        self.stem = tn.Linear(3, 4)
        self.scale = tn.Parameter(torch.ones(4))
        self.register_buffer("seen", torch.tensor(7))
        self.register_buffer("mean", torch.arange(4.0))
        self.register_buffer("scratch", torch.zeros(2), persistent=False)
        inner = tn.Sequential(tn.Dropout(), tn.Linear(4, 4, bias=False))
        self.blocks = tn.ModuleList([tn.Linear(4, 4), inner])
        self.heads = tn.ModuleDict({"a": tn.Linear(4, 1), "b": tn.ModuleList([tn.Linear(4, 2)])})
        self.plain = torch.ones(2)


def tied(package=nn):
    model = package.Sequential(package.Linear(3, 3), package.ReLU(), package.Linear(3, 3))
    model[2].weight = model[0].weight
    return model


LAYERS = [
    ("Linear", (5, 3), {}, (4, 5)),
    ("Linear", (5, 3), {"bias": False}, (2, 4, 5)),
    ("Linear", (5, 3), {}, (5,)),
    ("Linear", (5, 3), {}, (0, 5)),
    ("Conv2d", (3, 4, 3), {}, (2, 3, 8, 7)),
    ("Conv2d", (3, 4, 3), {"padding": 1}, (3, 8, 7)),
    ("Conv2d", (3, 4, (3, 2), (2, 1), (1, 0), (1, 2)), {"bias": False}, (2, 3, 9, 8)),
    ("Conv2d", (4, 6, 3), {"groups": 2, "padding": "same"}, (2, 4, 6, 5)),
    ("Conv2d", (2, 2, 1), {"padding": "valid"}, (1, 2, 3, 3)),
    ("MaxPool2d", (2,), {}, (2, 3, 7, 6)),
    ("MaxPool2d", (3, 2, 1), {"ceil_mode": True}, (2, 3, 8, 7)),
    ("MaxPool2d", ((2, 3),), {"stride": (1, 2), "dilation": 2}, (1, 2, 8, 9)),
    ("Flatten", (), {}, (2, 3, 4)),
    ("Flatten", (), {}, (0, 3, 4)),
    ("Flatten", (0, -2), {}, (2, 3, 4)),
    ("Flatten", (-2,), {}, (2, 3, 4, 5)),
    ("Flatten", (0,), {}, ()),
    ("ReLU", (), {}, (3, 65)),
    ("Dropout", (0.3,), {}, (3, 5)),
]


@modes
@pytest.mark.parametrize(("name", "args", "kwargs", "shape"), LAYERS)
def test_layer_matches_pytorch(wrap, name, args, kwargs, shape):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(*args, **kwargs).eval()
    ours = getattr(nn, name)(*args, **kwargs).eval()
    ours.load_state_dict(theirs.state_dict())
    x = torch.tensor(sample(*shape), requires_grad=True)
    expected = theirs(x)
    cotangent = sample(*expected.shape, seed=1)
    expected.backward(torch.tensor(cotangent))

    def loss(layer, x):
        out = layer(x)
        return (out * cotangent).sum(), out

    (grads, dx), out = wrap(bn.grad(loss, argnums=(0, 1), has_aux=True))(
        ours, bn.asarray(sample(*shape))
    )
    assert out.shape == expected.shape
    assert_allclose(out.numpy(), expected.detach(), rtol=1e-5, atol=1e-5)
    assert_allclose(dx.numpy(), x.grad, rtol=1e-5, atol=1e-5)
    assert list(grads) == [key for key, _ in theirs.named_parameters()]
    for key, p in theirs.named_parameters():
        assert_allclose(grads[key].numpy(), p.grad, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "args", "kwargs"), [("Linear", (50, 400), {}), ("Conv2d", (8, 400, 3), {"groups": 2})]
)
def test_initial_weights_are_distributed_as_pytorchs(name, args, kwargs):
    bn.random.seed(0)
    torch.manual_seed(0)
    ours = getattr(nn, name)(*args, **kwargs).state_dict()
    for key, theirs in getattr(torch.nn, name)(*args, **kwargs).state_dict().items():
        assert stats.ks_2samp(ours[key].numpy().ravel(), theirs.ravel()).pvalue > 1e-3


def test_the_seed_fixes_initial_weights():
    def weights(seed):
        bn.random.seed(seed)
        return values(Nested())

    assert weights(1) == weights(1) != weights(2)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: nn.Linear(-1, 2), bn.ArgumentError, "in_features must be at least 0, got -1"),
        (lambda: nn.Linear(2.0, 2), TypeError, "in_features must be an int"),
        (lambda: nn.Linear(2, 2, dtype=bn.int32), bn.DTypeError, "int32"),
        (lambda: nn.Linear(2, 2, device="cuda:99"), bn.DeviceError, "cuda"),
        (lambda: nn.Linear(3, 2)(bn.ones((2, 4))), bn.ShapeError, r"\(2, 4\)"),
        (lambda: nn.Linear(3, 2)(np.ones((2, 3))), bn.DTypeError, "float64"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), bn.ArgumentError, "groups must divide"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), bn.ArgumentError, "one int or two"),
        (lambda: nn.Conv2d(3, 4, 3, stride=0), bn.ArgumentError, "stride"),
        (lambda: nn.Conv2d(3, 4, 3, padding="full"), bn.ArgumentError, "'full'"),
        (lambda: nn.Conv2d(3, 4, 3, 2, "same"), bn.ArgumentError, "stride of 1"),
        (lambda: nn.Conv2d(3, 4, 3)(bn.ones((1, 8, 8, 3))), bn.ShapeError, "conv2d"),
        (lambda: nn.MaxPool2d(0), bn.ArgumentError, "kernel_size"),
        (lambda: nn.Flatten()(bn.ones(3)), bn.ShapeError, r"\(3,\)"),
        (lambda: nn.Flatten(2, 1)(bn.ones((1, 2, 3))), bn.ShapeError, "axes 2 to 1"),
        (lambda: nn.Dropout(1.5), bn.ArgumentError, r"\[0, 1\], got 1.5"),
        (lambda: nn.Dropout(float("nan")), bn.ArgumentError, "nan"),
        (lambda: nn.Dropout()(bn.arange(3)), bn.DTypeError, "int64"),
        (lambda: nn.Parameter([1, 2]), bn.DTypeError, "register_buffer"),
        (lambda: nn.Module()(1), TypeError, "no forward"),
        (lambda: nn.ReLU().train("eval"), TypeError, "bool"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, "call it"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, r"\*layers"),
        (lambda: nn.Sequential({"train": nn.ReLU()}), bn.ArgumentError, "taken"),
        (lambda: nn.Sequential(nn.ReLU())[1], bn.IndexOutOfRange, "index 1"),
        (lambda: Nested().register_buffer("stem", bn.ones(1)), bn.ArgumentError, "already"),
        (lambda: Nested().register_buffer("a.b", bn.ones(1)), bn.ArgumentError, "dots"),
        (lambda: Nested().to(bn.int32), bn.DTypeError, "float dtype"),
        (lambda: Nested().to("cuda:99"), bn.DeviceError, "cuda"),
    ],
)
def test_bad_arguments(make, error, text):
    with pytest.raises(error, match=text):
        make()


@modes
@pytest.mark.parametrize("dtype", [bn.float32, bn.float16])
def test_dropout_keeps_the_mean_and_masks_the_gradient(wrap, dtype):
    bn.random.seed(0)

    def total(x):
        out = nn.functional.dropout(x, 0.75)
        return out.sum(), out

    dx, out = wrap(bn.grad(total, has_aux=True))(bn.ones(10_000, dtype))
    assert out.dtype == dtype
    assert set(out.tolist()) == {0, 4}
    assert stats.binomtest(np.count_nonzero(out.numpy()), 10_000, 0.25).pvalue > 1e-3
    assert_array_equal(dx.numpy(), out.numpy())


def test_dropout_at_the_extremes():
    x = bn.asarray([1.0, float("nan")])
    assert_array_equal(nn.Dropout(0)(x).numpy(), [1, np.nan])
    assert_array_equal(nn.Dropout(1)(x).numpy(), [0, np.nan])
    assert np.isnan(nn.Dropout(0.5)(bn.full(64, float("nan"))).numpy()).all()


def test_names_and_their_order_are_pytorchs():
    ours, theirs = Nested(), TorchNested()
    assert list(ours.parameters()) == [name for name, _ in theirs.named_parameters()]
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert ours.load_state_dict(theirs.state_dict()) == ([], [])
    assert values(ours) == values(theirs)


def test_parameters_in_containers_are_found():
    model = nn.Module()
    model.gains = [nn.Parameter([1.0]), {"low": nn.Parameter([2.0]), "note": "text"}]
    assert {name: p.item() for name, p in model.parameters().items()} == {
        "gains.0": 1,
        "gains.1.low": 2,
    }


def test_two_parameters_cannot_share_a_name():
    model = nn.Module()
    model.gains = {1: nn.Parameter([1.0]), "1": nn.Parameter([2.0])}
    with pytest.raises(bn.ArgumentError, match=r"gains\.1"):
        model.parameters()


def test_a_reference_back_to_the_parent_is_not_followed():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].owner = model
    assert list(model.parameters()) == ["0.weight", "0.bias"]
    assert not model.eval()[0].training
    assert "(owner): Sequential(...)" in repr(model)
    twin = model.clone()
    assert twin[0].owner is twin


def test_parameters_are_live_and_a_state_dict_is_a_snapshot():
    data = bn.ones(2)
    model = nn.Module()
    model.w = nn.Parameter(data)
    before = model.state_dict()
    model.parameters()["w"].assign(3)
    assert (model.w.tolist(), before["w"].tolist(), data.tolist()) == ([3, 3], [1, 1], [1, 1])


def test_a_plain_tensor_cannot_replace_a_parameter():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    with pytest.raises(TypeError, match="assign"):
        layer.weight = layer.weight * 2
    layer.weight *= 0
    layer.bias = None
    assert list(layer.parameters()) == ["weight"]
    assert layer.weight is weight
    assert layer(bn.ones(2)).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda d: d.pop("stem.bias"), bn.FormatError, "missing 'stem.bias'"),
        (lambda d: d.update(extra=bn.ones(1)), bn.FormatError, "unexpected 'extra'"),
        (lambda d: d.update({"heads.b.0.bias": bn.ones(1)}), bn.ShapeError, r"\(2,\).*\(1,\)"),
        (lambda d: d.update({"heads.b.0.bias": np.arange(2)}), bn.DTypeError, "int64"),
        (lambda d: d.update({"heads.b.0.bias": None}), bn.FormatError, "NoneType"),
        (lambda d: d.update(seen=np.float32(1.5)), bn.DTypeError, "'seen'"),
        (lambda d: d["heads.b.0.bias"].free(), bn.BurnishError, "free"),
    ],
)
def test_a_failed_load_changes_nothing(change, error, text):
    model, state = Nested(), Nested().state_dict()
    before = values(model)
    change(state)
    with pytest.raises(error, match=text):
        model.load_state_dict(state)
    assert values(model) == before


def test_a_lenient_load_reports_names_and_converts_floats():
    layer = nn.Linear(2, 1)
    weight, bias = layer.weight, layer.bias.tolist()
    result = layer.load_state_dict({"weight": np.array([[1.0, 2.0]]), "x": 0}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["bias"], ["x"])
    assert layer.weight is weight
    assert (weight.tolist(), weight.dtype, layer.bias.tolist()) == ([[1, 2]], bn.float32, bias)


def test_a_tied_parameter_counts_once_and_sums_its_gradients():
    torch.manual_seed(0)
    ours, theirs = tied(), tied(torch.nn)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    theirs(torch.tensor(sample(5, 3))).square().sum().backward()
    grads = bn.grad(lambda m: bn.square(m(sample(5, 3))).sum())(ours)
    assert list(grads) == list(ours.parameters()) == ["0.weight", "0.bias", "2.bias"]
    assert_allclose(grads["0.weight"].numpy(), theirs[0].weight.grad, rtol=1e-5, atol=1e-6)


def test_loading_a_tied_parameter():
    model, state = tied(), tied().state_dict()
    with pytest.raises(bn.FormatError, match="tied"):
        model.load_state_dict({**state, "2.weight": bn.ones((3, 3))})
    del state["0.weight"]
    model.load_state_dict(state)
    assert model[0].weight is model[2].weight
    assert model[0].weight.tolist() == state["2.weight"].tolist()


@pytest.mark.parametrize(
    "duplicate", [nn.Module.clone, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_is_independent_and_keeps_tying_modes_and_freezing(duplicate):
    model = tied().eval()
    model.register_buffer("seen", bn.zeros(1))
    model[0].freeze()
    twin, before = duplicate(model), values(model)
    assert values(twin) == before
    assert twin[0].weight is twin[2].weight
    assert not twin[1].training
    assert list(bn.grad(lambda m: m(sample(2, 3)).sum())(twin)) == ["2.bias"]
    twin[0].weight.assign(0)
    twin.seen += 1
    assert values(model) == before


def test_to_converts_floats_in_place():
    model = Nested()
    model.blocks[0].weight = model.blocks[1][1].weight
    handles, before = model.parameters(), model.stem.weight.numpy()
    assert model.to(bn.float16).to("cpu") is model
    assert all(p is handles[name] for name, p in model.parameters().items())
    assert {p.dtype for p in handles.values()} == {model.mean.dtype, model.scratch.dtype}
    assert (model.mean.dtype, model.seen.dtype) == (bn.float16, bn.int64)
    assert model.blocks[0].weight is model.blocks[1][1].weight
    assert_array_equal(model.stem.weight.numpy(), before.astype(np.float16))


def test_modes_reach_every_module_through_its_own_train_method():
    class AlwaysOn(nn.Dropout):
        def train(self, mode=True):
            return self

    model = Nested()
    model.pinned = AlwaysOn()
    assert model.eval() is model
    assert not any(m.training for m in (model, model.blocks[1][0], model.heads["b"][0]))
    assert model.pinned.training
    assert model.train().blocks[1][0].training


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
