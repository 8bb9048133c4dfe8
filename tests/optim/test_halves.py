"""A 16-bit parameter is trained through a float32 master copy."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn, optim
from optim.test_state import FORMATS
from optim.twins import modes, plain

halves = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
GRADIENT = np.array([1.0, -2.0], np.float32)


def rounded(x, dtype):
    return x.detach().to(getattr(torch, dtype)).float().tolist()


def reference(start, steps):
    w = torch.tensor(start, requires_grad=True)
    opt = torch.optim.Adam([w], lr=1e-4)
    for _ in range(steps):
        w.grad = torch.tensor(GRADIENT)
        opt.step()
    return w


def trained(w, opt, steps, wrap=lambda f: f):
    update = wrap(lambda: opt.update({"w": bn.asarray(GRADIENT, w.dtype)}))
    for _ in range(steps):
        update()


@modes
@halves
def test_updates_below_the_spacing_add_up_as_in_float32(device, wrap, dtype):
    if getattr(bn, dtype) not in bn.device_info(device)["dtypes"]:
        pytest.skip(f"no {dtype} on {device}")
    w = bn.ones(2, dtype)
    trained(w, optim.Adam({"w": w}, 1e-4), 50, wrap)
    assert w.tolist() == rounded(reference([1.0, 1.0], 50), dtype) != [1, 1]


@modes
@halves
def test_the_master_copy_follows_an_assignment(wrap, dtype):
    w = bn.ones(2, dtype)
    opt = optim.Adam({"w": w}, 1e-4)
    trained(w, opt, 3, wrap)
    w.assign([0.5, 0.25])
    assert opt.state_dict()["state"]["w"]["master"].tolist() == [0.5, 0.25]
    trained(w, opt, 30, wrap)
    assert w.tolist() == rounded(reference([0.5, 0.25], 30), dtype)


@pytest.mark.parametrize("order", [1, -1])
def test_a_restart_keeps_the_digits_whichever_is_loaded_first(order, tmp_path):
    model, fresh = nn.Module(), nn.Module()
    model.w, fresh.w = (nn.Parameter(bn.full(2, x, bn.bfloat16)) for x in (1, 7))
    opt, resumed = optim.Adam(model, 1e-4), optim.Adam(fresh)
    trained(model.w, opt, 15)
    bn.save(tmp_path / "run", {"model": model, "opt": opt})
    for key, owner in [("model", fresh), ("opt", resumed)][::order]:
        owner.load_state_dict(bn.load(tmp_path / "run")[key])
    trained(fresh.w, resumed, 15)
    master = resumed.state_dict()["state"]["w"]["master"]
    assert_allclose(master, reference([1.0, 1.0], 30).detach(), rtol=1e-6)


def test_a_master_copy_comes_and_goes_with_the_dtype():
    model = nn.Linear(1, 1)
    opt, has_master = optim.SGD(model), []
    for dtype in (bn.float32, bn.float16, bn.float32):
        model.to(dtype)
        has_master.append("master" in opt.state_dict()["state"]["bias"])
    assert has_master == [False, True, False]


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_state_starts_its_master_copy_from_the_parameter(version):
    w = bn.asarray([3.0, 4.0], bn.bfloat16)
    opt, saved = optim.Adam({"w": w}), bn.load(FORMATS / f"optimizer-v{version}.safetensors")
    opt.load_state_dict(saved)
    assert plain(opt.state_dict()["state"]["w"]) == plain(saved["state"]["w"]) | {"master": [3, 4]}


def test_a_file_of_version_3_resumes_and_has_todays_layout():
    # It is from after 15 updates of a bfloat16 parameter of ones, which has not moved yet.
    w, saved = bn.ones(2, bn.bfloat16), bn.load(FORMATS / "optimizer-v3.safetensors")
    opt = optim.Adam({"w": w})
    opt.load_state_dict(saved)
    assert plain(opt.state_dict()) == plain(saved)
    trained(w, opt, 15)
    assert w.tolist() == rounded(reference([1.0, 1.0], 30), "bfloat16") != [1, 1]


@pytest.mark.parametrize(
    ("dtype", "value"), [(bn.float16, 1e5), (bn.bfloat16, 3.4e38), (bn.float32, -1e39)]
)
def test_a_finite_weight_is_not_loaded_or_converted_as_an_infinity(dtype, value):
    model = nn.Linear(1, 1).to(dtype)
    before = plain(model.state_dict())
    state = {"weight": np.zeros((1, 1)), "bias": np.array([value])}
    with pytest.raises(bn.DTypeError, match=f"'bias'.*range of {dtype.name}"):
        model.load_state_dict(state)
    assert plain(model.state_dict()) == before
    model.to(bn.float64).load_state_dict(state)
    with pytest.raises(bn.DTypeError, match="'bias'"):
        model.to(dtype)
    assert (model.weight.dtype, model.bias.item()) == (bn.float64, value)
    model.bias.assign(-np.inf)
    assert model.to(dtype).bias.item() == -np.inf


def test_nor_is_it_in_a_compiled_function():
    model = nn.Linear(1, 1, bias=False).to(bn.float16)
    load = bn.jit(lambda w: model.load_state_dict({"weight": w}))
    load(bn.full((1, 1), 2.0))
    with pytest.raises(bn.BurnishError, match="beyond the range"):
        load(bn.full((1, 1), 1e5))
    assert model.weight.item() == 2


def test_a_count_that_does_not_fit_is_not_wrapped():
    model = nn.Module()
    model.register_buffer("count", bn.zeros((), bn.int8))
    with pytest.raises(bn.DTypeError, match="300"):
        model.load_state_dict({"count": np.array(300)})
