"""What a module finds among its attributes, and what it does to all of them."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import burnish as bn
from burnish import nn, optim
from nn.modules.models import Nested, TorchNested, modes, sample, tied, values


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


def test_modules_and_buffers_are_listed_as_by_pytorch():
    ours, theirs = Nested(), TorchNested()
    for model in (ours, theirs):
        model.again = model.stem
    # A plain list or dict is no module, unlike PyTorch's containers.
    containers = torch.nn.ModuleList | torch.nn.ModuleDict
    names = [name for name, m in theirs.named_modules() if not isinstance(m, containers)]
    assert [name for name, _ in ours.named_modules()] == names
    assert list(ours.modules()) == [module for _, module in ours.named_modules()]
    assert list(ours.children()) == [ours.stem, *ours.blocks, ours.heads["a"], *ours.heads["b"]]
    assert list(ours.buffers()) == [name for name, _ in theirs.named_buffers()]
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))


def test_apply_visits_inner_modules_first_as_pytorch_does():
    def visits(n):
        seen, model = [], n.Sequential(n.Sequential(n.ReLU(), n.Tanh()), n.Dropout())
        assert model.apply(lambda module: seen.append(type(module).__name__)) is model
        return seen

    assert visits(nn) == visits(torch.nn)


@modes
def test_a_buffer_moves_once_in_a_step_and_is_not_trained(wrap):
    class Counting(nn.Linear):
        def forward(self, x):
            self.total += x.sum()
            return super().forward(x) * self.total

    model = Counting(2, 1)
    model.register_buffer("total", np.float32(0))
    opt = optim.AdamW(model, weight_decay=0.5)
    step = wrap(lambda x: opt.update(bn.grad(lambda m: m(x).sum())(model)))
    for _ in range(3):
        step(bn.ones(2))
    assert model.total.item() == 6
    assert list(opt.state_dict()["state"]) == ["weight", "bias"]


def test_a_buffer_may_be_empty_replaced_or_deleted():
    model = nn.Module()
    model.register_buffer("table", None)
    assert values(model) == {}
    model.table = np.arange(2)
    assert values(model) == {"table": [0, 1]}
    del model.table
    assert values(model) == model.buffers() == {}


def test_to_a_device_moves_every_tensor_and_a_compiled_function_follows(gpu):
    with bn.use_device("cpu"):
        model, mixed = tied(), Nested()
    run, x = bn.jit(model), sample(2, 3)
    expected = run(bn.asarray(x, device="cpu")).numpy()
    model.to(gpu)
    assert_allclose(run(bn.asarray(x)).numpy(), expected, atol=1e-6)
    assert model[0].weight is model[2].weight
    mixed.to(str(gpu))
    assert {t.device for t in (mixed.parameters() | mixed.buffers()).values()} == {gpu}
    assert (mixed.seen.dtype, str(mixed.plain.device)) == (bn.int64, "cpu")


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


def test_a_deep_override_of_train_runs_once_and_holds_beside_a_reference_back():
    class Pinned(nn.Sequential):
        def train(self, mode=True):
            calls.append(mode)
            return super().train(True)

    calls, pinned, last = [], Pinned(nn.Dropout()), nn.Dropout()
    model = nn.Sequential(nn.Sequential(nn.Sequential(pinned)), last)
    last.owner = model
    model.eval()
    assert calls == [False]
    assert [m.training for m in model.modules()] == [False, False, False, True, True, False]


def test_eval_refuses_a_layer_that_would_keep_its_mode():
    model = nn.Module()
    model.layers = {nn.Dropout()}
    with pytest.raises(bn.ArgumentError, match="in a set"):
        model.eval()


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: nn.Parameter([1, 2]), bn.DTypeError, "register_buffer"),
        (lambda: nn.Module()(1), TypeError, "no forward"),
        (lambda: nn.ReLU().train("eval"), TypeError, "bool"),
        (lambda: Nested().register_buffer("stem", bn.ones(1)), bn.ArgumentError, "already"),
        (lambda: Nested().register_buffer("a.b", bn.ones(1)), bn.ArgumentError, "dots"),
        (lambda: Nested().register_buffer("a", nn.Parameter([1.0])), TypeError, "copy"),
        (lambda: Nested().to(bn.int32), bn.DTypeError, "float dtype"),
        (lambda: Nested().to("cuda:99"), bn.DeviceError, "cuda"),
        (lambda: Nested().load_state_dict("model.safetensors"), TypeError, "bn.load"),
    ],
)
def test_bad_arguments(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_children_and_buffers_have_the_names_that_they_have_in_pytorch():
    def names(n):
        shared = n.BatchNorm1d(2)
        model = n.Sequential(shared, n.Sequential(n.BatchNorm1d(2)), shared, n.ReLU())
        return [list(dict(pairs)) for pairs in (model.named_children(), model.named_buffers())]

    assert names(nn) == names(torch.nn)
