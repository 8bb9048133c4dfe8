"""Loading, copying and tied parameters."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn, optim
from nn.modules.models import Nested, modes, sample, tied, values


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_pytorchs_own_tensors_load_as_copies(dtype):
    state, layer = torch.nn.Linear(3, 2, dtype=dtype).state_dict(), nn.Linear(3, 2)
    expected = state["weight"].tolist()
    layer.load_state_dict(state)
    state["weight"].zero_()
    assert layer.weight.tolist() == expected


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


def test_a_clone_of_a_compiled_part_uses_the_clones_weights():
    model = nn.Module()
    model.part = bn.jit(nn.Linear(1, 1, bias=False))
    model.load_state_dict({"part.weight": [[2.0]]})
    assert model.part(bn.ones(1)).item() == 2
    twin = model.clone()
    twin.load_state_dict({"part.weight": [[3.0]]})
    assert (model.part(bn.ones(1)).item(), twin.part(bn.ones(1)).item()) == (2, 3)


@modes
def test_tying_survives_clone_to_save_and_load_and_trains_as_in_pytorch(wrap, tmp_path):
    torch.manual_seed(0)
    first, theirs, x = tied(), tied(torch.nn), sample(5, 3).astype(np.float64)
    first.load_state_dict(theirs.state_dict())
    bn.save(tmp_path / "model", first.clone().to(bn.float64))
    ours = tied().clone().to(bn.float64)
    ours.load_state_dict(bn.load(tmp_path / "model"))

    opt, reference = optim.AdamW(ours, 0.1), torch.optim.AdamW(theirs.double().parameters(), 0.1)
    step = wrap(lambda: opt.update(bn.grad(lambda m: bn.square(m(x)).sum())(ours)))
    for _ in range(5):
        step()
        reference.zero_grad()
        theirs(torch.tensor(x)).square().sum().backward()
        reference.step()
    assert ours[0].weight is ours[2].weight
    for name, expected in theirs.state_dict().items():
        assert_allclose(ours.state_dict()[name].numpy(), expected, rtol=1e-10)
