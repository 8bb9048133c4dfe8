"""Optimizers and schedules, against PyTorch's."""

import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn, optim

modes = pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])


def twins(dtype="float32"):
    """Return one small model in Burnish and in PyTorch."""
    torch.manual_seed(0)
    theirs = torch.nn.Sequential(torch.nn.Linear(13, 5), torch.nn.Linear(5, 3))
    ours = nn.Sequential(nn.Linear(13, 5), nn.Linear(5, 3))
    ours.load_state_dict(theirs.state_dict())
    return ours.to(dtype), theirs.to(getattr(torch, dtype))


def gradients(model, seed):
    rng = np.random.default_rng(seed)
    return {n: rng.normal(size=p.shape).astype(p.dtype.name) for n, p in model.parameters().items()}


def torch_step(optimizer, model, grads):
    for name, p in model.named_parameters():
        p.grad = torch.tensor(grads[name]) if p.requires_grad else None
    optimizer.step()


def assert_same(ours, theirs, tolerance=1e-6):
    for name, expected in theirs.state_dict().items():
        got = ours.state_dict()[name].numpy()
        assert_allclose(got, expected, rtol=tolerance, atol=tolerance, err_msg=name)


def plain(tree):
    if isinstance(tree, dict):
        return {key: plain(value) for key, value in tree.items()}
    return tree.tolist() if isinstance(tree, bn.Tensor) else tree


RULES = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.03, "momentum": 0.9}),
    ("SGD", {"lr": 0.03, "momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.03, "momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.2}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.99999)}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3}),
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
@pytest.mark.parametrize(("name", "settings"), [RULES[3], RULES[-1]])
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
        (lambda m: optim.Adam(nn.ReLU()), bn.ArgumentError, "no parameters"),
        (lambda m: optim.Adam(list(m.parameters())), TypeError, "is a dict"),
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
        (lambda m: optim.cosine(0.1, 10.5), TypeError, "steps must be an int"),
    ],
)
def test_bad_arguments(make, error, text):
    with pytest.raises(error, match=text):
        make(twins()[0])


def test_cosine_matches_pytorchs_after_a_linear_warm_up():
    reference = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    annealing = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 16, eta_min=0.01)
    expected = [0.3 * step / 4 for step in range(4)]
    for _ in range(17):
        expected += annealing.get_last_lr()
        reference.step()
        annealing.step()
    expected += [0.01] * 30
    schedule = optim.cosine(0.3, 20, end=0.01, warmup_steps=4)
    assert_allclose([schedule(step) for step in range(51)], expected, rtol=1e-12)
    assert_allclose(schedule(bn.arange(51)).numpy(), expected, rtol=1e-6)


def test_setting_the_rate_does_not_retrace():
    w, traces = bn.zeros((), bn.float64), []
    opt = optim.SGD([w], lr=1)

    @bn.jit
    def rate_used():
        traces.append(1)
        w.assign(0)
        opt.update([-bn.ones_like(w)])
        return w.copy()

    for step, lr in enumerate([0.5, 0.1, optim.cosine(2, 4), optim.cosine(1, 9, end=0.2), 0.0]):
        opt.lr = lr
        assert opt.lr == lr
        assert rate_used().item() == pytest.approx(lr(step) if callable(lr) else lr, rel=1e-12)
    assert len(traces) == 1


@modes
def test_the_rate_can_be_set_inside_a_step_but_not_to_a_tensor(wrap):
    opt = optim.SGD([bn.zeros(())])
    set_rate = wrap(lambda lr: setattr(opt, "lr", lr))
    for lr in (0.1, 0.2, 0.1):
        set_rate(lr)
        assert opt.lr == lr
    with pytest.raises(TypeError, match="set a number outside"):
        set_rate(bn.asarray(0.3))
    assert opt.lr == 0.1


@modes
def test_a_function_of_the_step_is_a_schedule(wrap):
    w = bn.zeros(())
    opt = optim.SGD([w], lr=lambda step: 1 / (step + 1))
    update = wrap(opt.update)
    for _ in range(4):
        update([-bn.ones(())])
    assert w.item() == pytest.approx(1 + 1 / 2 + 1 / 3 + 1 / 4)
    for lr, total in [(lambda step: 2.0, 2), (3, 5)]:
        opt.lr = lr
        update([-bn.ones(())])
        assert w.item() == pytest.approx(25 / 12 + total)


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
