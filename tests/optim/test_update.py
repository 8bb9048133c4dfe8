"""Which gradient goes to which parameter, and what an optimizer refuses."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn, optim
from optim.twins import assert_same, gradients, modes, plain, torch_step, twins


def test_grads_are_matched_by_parameter_whatever_their_names():
    model, _ = twins()
    before = model.state_dict()
    grads = bn.grad(lambda m: m(bn.ones(13)).sum())(model)
    optim.SGD(model[1], lr=1).update(bn.tree.map(lambda g: g * 2, grads))
    assert model[0].weight.tolist() == before["0.weight"].tolist()
    assert_allclose(model[1].bias.numpy(), before["1.bias"].numpy() - 2, rtol=1e-6)


def test_several_modules_and_nested_tensors_can_be_trained_together():
    a, b, offset = nn.Linear(1, 1), nn.Linear(1, 1), bn.zeros(1)
    params = {"nets": [a, b], "offset": offset}
    start = a.bias.item(), b.bias.item()

    def loss(params):
        return (params["nets"][0].bias + 2 * params["nets"][1].bias + 3 * params["offset"]).sum()

    optim.SGD(params, lr=1).update(bn.grad(loss)(params))
    assert_allclose(
        [a.bias.item(), b.bias.item(), offset.item()], [start[0] - 1, start[1] - 2, -3], atol=1e-6
    )


def test_a_tied_parameter_is_updated_once():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = model[0].weight
    model[0].weight.assign(3)
    opt = optim.SGD(model, lr=0.5, groups=[{"params": "1.weight", "lr_scale": 0.5}])
    opt.update(bn.grad(lambda m: m(bn.ones(1)).sum())(model))
    assert model[1].weight.item() == 3 - 0.25 * (2 * 3)


def test_training_with_backward():
    x = bn.asarray([4.0, -8.0], requires_grad=True)
    opt = optim.SGD([x], lr=0.25)
    for _ in range(3):
        opt.update((x * x).sum().backward())
    assert x.tolist() == [0.5, -1]


@modes
@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        (lambda g: g.pop("1.bias"), bn.ArgumentError, "no gradient for '1.bias'"),
        (lambda g: g.update(bias=bn.ones(3)), bn.ArgumentError, "named 'bias'"),
        (lambda g: g.update({"1.bias": bn.ones(1)}), bn.ShapeError, r"\(3,\).*\(1,\)"),
        (lambda g: g.update({"1.bias": bn.arange(3)}), bn.DTypeError, "int64"),
    ],
)
def test_a_failed_update_changes_nothing(wrap, change, error, text):
    model, _ = twins()
    opt = optim.Adam(model)
    opt.update(gradients(model, 0))
    before, grads = (plain(model.state_dict()), plain(opt.state_dict())), gradients(model, 1)
    change(grads)
    with pytest.raises(error, match=text):
        wrap(opt.update)(grads)
    assert (plain(model.state_dict()), plain(opt.state_dict())) == before


@modes
def test_a_skipped_update_changes_nothing_even_with_nan_gradients(device, wrap):
    ours, theirs = twins()
    opt, reference = optim.AdamW(ours, lr=0.1), torch.optim.AdamW(theirs.parameters(), lr=0.1)
    update = wrap(opt._update)
    for step, is_taken in enumerate([True, False, True]):
        grads = gradients(ours, step)
        if is_taken:
            torch_step(reference, theirs, grads)
        update({n: g if is_taken else g * np.nan for n, g in grads.items()}, bn.asarray(is_taken))
    assert_same(ours, theirs)
    assert opt.state_dict()["step"] == 2


def test_gradients_of_another_model_are_refused():
    model, _ = twins()
    with pytest.raises(bn.ArgumentError, match="no gradient"):
        optim.SGD(model).update(bn.grad(lambda m: m(bn.ones(13)).sum())(model.clone()))


def grouped(*groups):
    return lambda m: optim.SGD(m, groups=groups)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda m: optim.SGD(m, lr=-1), bn.ArgumentError, "lr must be in"),
        (lambda m: optim.SGD(m, lr=float("inf")), bn.ArgumentError, "got inf"),
        (lambda m: optim.SGD(m, lr="0.1"), TypeError, "lr must be a number"),
        (lambda m: optim.SGD(m, nesterov=True), bn.ArgumentError, "nesterov"),
        (lambda m: optim.Adam(m, betas=(0.9, 1)), bn.ArgumentError, r"\[0, 1\), got 1"),
        (lambda m: optim.Adam(m, betas=0.9), TypeError, "pair"),
        (lambda m: optim.AdamW(m, weight_decay=-1), bn.ArgumentError, "AdamW: weight_decay"),
        (lambda m: optim.RMSprop(m, alpha=1), bn.ArgumentError, "RMSprop: alpha"),
        (lambda m: optim.Adam(nn.ReLU()), bn.ArgumentError, "no parameters"),
        (lambda m: optim.Adam(list(m.parameters())), TypeError, "is a dict"),
        (lambda m: optim.Adam([{"params": m, "lr": 0.1}]), TypeError, "groups="),
        (lambda m: optim.Adam([np.ones(2)]), TypeError, "ndarray"),
        (lambda m: optim.Adam([bn.arange(2)]), bn.DTypeError, "int64"),
        (lambda m: optim.Adam(m).update(None), TypeError, "NoneType"),
        (lambda m: optim.Adam(m, groups={"params": m}), TypeError, "list"),
        (grouped({"params": "0.bias", "lr": 1}), bn.ArgumentError, "'lr_scale'"),
        (grouped({"params": ["2.bias"]}), bn.ArgumentError, "'2.bias'"),
        (grouped({"params": nn.Linear(1, 1)}), bn.ArgumentError, "not being trained"),
        (
            grouped({"params": "0.bias", "lr_scale": 1}, {"params": "0.bias", "lr_scale": 2}),
            bn.ArgumentError,
            "two groups",
        ),
        (
            lambda m: optim.SGD(m, lr=lambda step: bn.ones(4)).update(gradients(m, 0)),
            bn.ShapeError,
            "one number",
        ),
        (lambda m: optim.cosine(0.1, 0), bn.ArgumentError, "steps"),
        (lambda m: optim.cosine(0.1, 5, warmup_steps=5), bn.ArgumentError, "warm-up"),
        (lambda m: optim.step_decay(0.1, 0), bn.ArgumentError, "step_decay: step_size"),
        (lambda m: optim.exponential(0.1, -1), bn.ArgumentError, "exponential: gamma"),
        (lambda m: optim.exponential(0.1, 1, warmup_steps=-1), bn.ArgumentError, "warmup_steps"),
        (lambda m: optim.cosine(0.1, 10.5), TypeError, "steps must be an int"),
    ],
)
def test_bad_arguments(make, error, text):
    with pytest.raises(error, match=text):
        make(twins()[0])
