"""Saving, resuming and copying an optimizer."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import optim
from optim.twins import gradients, modes, plain, twins

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.mark.parametrize(
    ("name", "settings", "lr"),
    [
        ("SGD", {}, 0.1),
        ("SGD", {"momentum": 0.8, "dampening": 0.5}, optim.step_decay(0.1, 2, warmup_steps=1)),
        ("Adam", {"amsgrad": True}, optim.exponential(0.1, 0.9, warmup_steps=5)),
        ("AdamW", {}, optim.cosine(0.1, 8, end=0.01)),
        ("RMSprop", {"momentum": 0.5, "centered": True}, 0.01),
    ],
)
def test_a_restart_from_a_file_gives_the_same_bits(device, name, settings, lr, tmp_path):
    def run(model, opt, steps):
        update = bn.jit(opt.update)
        for step in steps:
            update(gradients(model, step))
        return plain(model.state_dict()), plain(opt.state_dict())

    model, fresh = twins()[0], twins()[0]
    opt = getattr(optim, name)(model, lr, **settings)
    opt._lr_scale = 0.5
    run(model, opt, range(3))
    bn.save(tmp_path / "run", {"model": model, "opt": opt})

    saved, resumed = bn.load(tmp_path / "run"), getattr(optim, name)(fresh, 9.0, **settings)
    fresh.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["opt"])
    assert run(fresh, resumed, range(3, 7)) == run(model, opt, range(3, 7))


@pytest.mark.parametrize(("version", "lr"), [(1, 0.1), (2, 0.05)])
def test_a_file_of_each_version_resumes_as_pytorch_goes_on(version, lr):
    # Each file is from after two updates by these gradients, on a cosine from 0.1 over 4 steps.
    # In version 2 the rate has since been halved.
    grad = np.array([1.0, -2.0], np.float32)
    theirs = torch.zeros(2, requires_grad=True)
    reference = torch.optim.Adam([theirs], lr=lr / 2)
    theirs.grad = torch.tensor(grad)
    for _ in range(2):
        reference.step()
    theirs.data.zero_()
    theirs.grad = torch.ones(2)
    reference.step()

    w = bn.zeros(2)
    opt = optim.Adam({"w": w})
    opt.load_state_dict(bn.load(FORMATS / f"optimizer-v{version}.safetensors"))
    opt.update({"w": bn.ones(2)})
    assert_allclose(w.numpy(), theirs.detach(), rtol=1e-6)


def test_only_the_version_of_a_float32_state_differs_from_version_2():
    saved, opt = bn.load(FORMATS / "optimizer-v2.safetensors"), optim.Adam({"w": bn.zeros(2)})
    opt.load_state_dict(saved)
    assert plain(opt.state_dict()) == plain(saved) | {"version": 3}


def test_a_schedule_of_ones_own_goes_on_from_the_loaded_step():
    w = bn.zeros(())
    first, second = (optim.SGD([w], lr=lambda step: step + 1) for _ in range(2))
    first.update([-bn.ones(())])
    second.load_state_dict(first.state_dict())
    second.update([-bn.ones(())])
    assert w.item() == 1 + 2


def test_the_state_of_another_kind_of_optimizer_is_refused():
    model, _ = twins()
    with pytest.raises(bn.FormatError, match="missing 'square_avg'; unexpected 'exp_avg'"):
        optim.RMSprop(model).load_state_dict(optim.Adam(model).state_dict())


@modes
def test_loading_rewinds_the_step_the_rate_and_the_slots(wrap):
    model, _ = twins()
    model[0].freeze()
    opt = optim.Adam(model, lr=optim.cosine(0.1, 8, warmup_steps=1))
    update = wrap(opt.update)
    for step in range(2):
        update(gradients(model, step))
    saved = model.state_dict(), opt.state_dict()
    model.unfreeze()

    def finish():
        for step in range(2, 6):
            update(gradients(model, step))
        return plain(model.state_dict()), plain(opt.state_dict())

    first = finish()
    opt.lr = 5.0
    model.load_state_dict(saved[0])
    opt.load_state_dict(saved[1])
    assert finish() == first


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda s: s.pop("step"), bn.FormatError, "missing 'step'"),
        (lambda s: s.update(version=4), bn.FormatError, "got 4; upgrade Burnish"),
        (lambda s: s.update(lr_scale=-1), bn.FormatError, "lr_scale"),
        (lambda s: s.update(step=-1), bn.FormatError, "-1"),
        (lambda s: s.update(lr={"linear": {}}), bn.FormatError, "linear"),
        (lambda s: s.update(lr=-1), bn.FormatError, "-1"),
        (lambda s: s.update(state=[]), bn.FormatError, "must be a dict"),
        (lambda s: s["state"].pop("1.bias"), bn.FormatError, "missing '1.bias'"),
        (lambda s: s["state"].update({"1.bias": {"step": 2}}), bn.FormatError, "'exp_avg'"),
        (lambda s: s["state"]["1.bias"].update(exp_avg=bn.ones(2)), bn.ShapeError, "1.bias"),
    ],
)
def test_a_failed_load_changes_nothing(change, error, text):
    model, _ = twins()
    opt = optim.Adam(model)
    state = optim.Adam(model, lr=0.5).state_dict()
    opt.update(gradients(model, 0))
    before = plain(opt.state_dict())
    change(state)
    with pytest.raises(error, match=text):
        opt.load_state_dict(state)
    assert plain(opt.state_dict()) == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_optimizer_trains_the_copied_model(duplicate):
    model, _ = twins()
    opt = optim.Adam(model, lr=optim.cosine(0.1, 5))
    opt.update(gradients(model, 0))
    twin, twin_opt = duplicate((model, opt))
    twin_opt.update(gradients(model, 1))
    assert plain(twin.state_dict()) != plain(model.state_dict())
    opt.update(gradients(model, 1))
    assert plain(twin.state_dict()) == plain(model.state_dict())
