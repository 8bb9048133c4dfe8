"""The update rules, with groups and freezing, against PyTorch's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.optim import lr_scheduler

import burnish as bn
from burnish import optim
from optim.twins import assert_same, gradients, modes, torch_step, twins

RULES = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.03, "momentum": 0.9}),
    ("SGD", {"lr": 0.03, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.03, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.2}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.99999)}),
    ("Adam", {"lr": 0.03, "betas": (0.9, 0.5), "amsgrad": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "eps": 0.1, "weight_decay": 0.2, "momentum": 0.5}),
    ("RMSprop", {"alpha": 0.8, "centered": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
]


# Each rule with all of its terms in use.
FULLEST = [
    ("SGD", {"momentum": 0.8, "nesterov": True}),
    ("Adam", {"amsgrad": True}),
    ("AdamW", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
]


@modes
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-12)])
@pytest.mark.parametrize(("name", "settings"), RULES)
def test_rule_matches_pytorch(wrap, dtype, tolerance, name, settings):
    ours, theirs = twins(dtype)
    opt = getattr(optim, name)(ours, **settings)
    reference = getattr(torch.optim, name)(theirs.parameters(), **settings)
    update = wrap(opt.update)
    for step in range(8):
        update(gradients(ours, step))
        torch_step(reference, theirs, gradients(ours, step))
    assert_same(ours, theirs, tolerance)
    for key, p in theirs.named_parameters():
        for slot, expected in reference.state[p].items():
            got = opt.state_dict()["state"][key][slot]
            assert_allclose(np.asarray(got), expected, rtol=tolerance, atol=tolerance)


@modes
@pytest.mark.parametrize(("name", "settings"), FULLEST)
def test_a_long_run_with_groups_and_a_schedule_follows_pytorch(device, wrap, name, settings):
    ours, theirs = twins()
    groups = [{"params": ours[0], "lr_scale": 0.25}, {"params": ours[1], "weight_decay": 0}]
    lr = optim.cosine(0.02, 60)
    opt = getattr(optim, name)(ours, lr, weight_decay=0.3, groups=groups, **settings)
    reference = getattr(torch.optim, name)(
        [
            {"params": theirs[0].parameters(), "lr": 0.005},
            {"params": theirs[1].parameters(), "weight_decay": 0},
        ],
        0.02,
        weight_decay=0.3,
        **settings,
    )
    annealing, update = lr_scheduler.CosineAnnealingLR(reference, 60), wrap(opt.update)
    for step in range(50):
        update(gradients(ours, step))
        torch_step(reference, theirs, gradients(ours, step))
        annealing.step()
    # Each of 50 steps may round a weight of about 1 differently, by 6e-8.
    assert_same(ours, theirs, 3e-6)
    assert {slot.device for slot in tensors(opt.state_dict())} == {device}


def tensors(tree):
    return [leaf for leaf in bn.tree.leaves(tree) if isinstance(leaf, bn.Tensor)]


@modes
def test_slots_follow_a_model_to_another_device_and_back(gpu, wrap):
    ours, theirs = twins()
    opt = optim.AdamW(ours.to("cpu"), lr=0.1)
    reference, update = torch.optim.AdamW(theirs.parameters(), lr=0.1), wrap(opt.update)
    for step, place in enumerate(["cpu", "cpu", gpu, gpu, "cpu", "cpu"]):
        grads = gradients(ours.to(place), step)
        update({name: bn.asarray(g, device=place) for name, g in grads.items()})
        torch_step(reference, theirs, grads)
        assert {str(slot.device) for slot in tensors(opt.state_dict())} == {str(place)}
    assert_same(ours, theirs)


def test_centered_rmsprop_survives_a_steady_gradient():
    w = bn.zeros(64)
    opt = optim.RMSprop([w], alpha=0.5, centered=True)
    for _ in range(40):
        opt.update([bn.linspace(0.1, 3, 64)])
    assert np.isfinite(w.numpy()).all()


@modes
@pytest.mark.parametrize(
    "first_layer",
    [
        lambda m: m[0],
        lambda m: ["0.weight", "0.bias"],
        lambda m: m[0].parameters().values(),
        lambda m: lambda name, p: name.startswith("0."),
    ],
    ids=["module", "names", "tensors", "predicate"],
)
def test_groups_match_pytorchs(wrap, first_layer):
    ours, theirs = twins()
    groups = [
        {"params": first_layer(ours), "lr_scale": 0.1},
        {"params": lambda name, p: p.ndim == 1, "weight_decay": 0},
    ]
    update = wrap(optim.AdamW(ours, lr=0.1, weight_decay=0.5, groups=groups).update)
    reference = torch.optim.AdamW(
        [
            {"params": [theirs[0].weight], "lr": 0.01},
            {"params": [theirs[0].bias], "lr": 0.01, "weight_decay": 0},
            {"params": [theirs[1].weight]},
            {"params": [theirs[1].bias], "weight_decay": 0},
        ],
        lr=0.1,
        weight_decay=0.5,
    )
    for step in range(4):
        update(gradients(ours, step))
        torch_step(reference, theirs, gradients(ours, step))
    assert_same(ours, theirs)


@modes
@pytest.mark.parametrize(("name", "settings"), [RULES[3], RULES[-1], RULES[-4]])
def test_freezing_and_unfreezing_match_pytorch(wrap, name, settings):
    ours, theirs = twins()
    ours[0].freeze()
    opt = getattr(optim, name)(ours, **settings)
    assert opt.state_dict()["state"]["0.weight"] == {"step": 0}
    reference = getattr(torch.optim, name)(theirs.parameters(), **settings)
    update = wrap(opt.update)
    for step, trainable in enumerate([False] * 3 + [True] * 3 + [False] * 2 + [True] * 2):
        ours[0].unfreeze() if trainable else ours[0].freeze()
        theirs[0].requires_grad_(trainable)
        update(gradients(ours, step))
        torch_step(reference, theirs, gradients(ours, step))
        assert_same(ours, theirs)


@modes
def test_slots_follow_a_parameter_to_another_dtype(wrap):
    ours, theirs = twins()
    opt, reference = optim.Adam(ours, lr=0.1), torch.optim.Adam(theirs.parameters(), lr=0.1)
    update = wrap(opt.update)
    for step in range(6):
        if step == 3:
            ours.to(bn.float64)
        grads = gradients(ours, step)
        update(grads)
        torch_step(reference, theirs, {n: g.astype(np.float32) for n, g in grads.items()})
    assert opt.state_dict()["state"]["0.bias"]["exp_avg"].dtype == bn.float64
    assert_same(ours, theirs)


@modes
@pytest.mark.parametrize("dtype", [bn.float16, bn.bfloat16])
def test_half_precision_parameters_have_float32_slots(wrap, dtype):
    # The square of this gradient is zero in float16, which would make the step enormous.
    w = bn.ones(3, dtype)
    opt = optim.Adam({"w": w}, lr=0.25)
    wrap(opt.update)({"w": bn.full(3, 2.0**-13, dtype)})
    assert (w.dtype, w.tolist()) == (dtype, [0.75] * 3)
    assert opt.state_dict()["state"]["w"]["exp_avg_sq"].dtype == bn.float32
