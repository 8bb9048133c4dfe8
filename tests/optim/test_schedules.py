"""Learning rates: the schedules against PyTorch's, and setting the rate of a compiled step."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch.optim import lr_scheduler

import burnish as bn
from burnish import optim
from optim.twins import modes

SCHEDULES = {
    "cosine": (
        lambda warm: optim.cosine(0.3, 30 + warm, end=0.01, warmup_steps=warm),
        lambda opt: lr_scheduler.CosineAnnealingLR(opt, 30, eta_min=0.01),
    ),
    "step_decay": (
        lambda warm: optim.step_decay(0.3, 7, 0.5, warmup_steps=warm),
        lambda opt: lr_scheduler.StepLR(opt, 7, 0.5),
    ),
    "exponential": (
        lambda warm: optim.exponential(0.3, 0.9, warmup_steps=warm),
        lambda opt: lr_scheduler.ExponentialLR(opt, 0.9),
    ),
}


def schedule_and_rates(name, warm):
    """Return a schedule, and its first rates: a straight line, and then PyTorch's."""
    ours, theirs = SCHEDULES[name]
    reference = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler, rates = theirs(reference), [0.3 * step / warm for step in range(warm)]
    for _ in range(31):
        rates += scheduler.get_last_lr()
        reference.step()
        scheduler.step()
    return ours(warm), rates


@pytest.mark.parametrize("warm", [0, 4])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_gives_pytorchs_rates(name, warm):
    schedule, rates = schedule_and_rates(name, warm)
    assert_allclose([schedule(step) for step in range(len(rates))], rates, rtol=1e-12)
    assert_allclose(schedule(bn.arange(len(rates))).numpy(), rates, rtol=1e-6)
    assert eval(repr(schedule), vars(optim)) == schedule


@modes
@pytest.mark.parametrize("name", SCHEDULES)
def test_each_update_uses_the_rate_for_the_updates_before_it(device, wrap, name):
    (schedule, rates), w = schedule_and_rates(name, 4), bn.zeros(())
    opt = optim.SGD([w], lr=schedule)

    @wrap
    def rate_used():
        w.assign(0)
        opt.update([-bn.ones(())])
        return w.copy()

    assert_allclose([rate_used().item() for _ in rates], rates, rtol=1e-6)


def test_schedules_at_their_ends():
    cosine = optim.cosine(0.3, 20, end=0.01)
    assert [cosine(step) for step in (20, 21, 10**12)] == [0.01] * 3
    assert optim.exponential(0.3, 0.5)(10**12) == 0
    assert optim.exponential(0.3, 1, warmup_steps=2)(10**12) == 0.3
    assert [optim.step_decay(0.3, 2, 0)(step) for step in range(3)] == [0.3, 0.3, 0]


@modes
@pytest.mark.parametrize("lr", [2.0, optim.cosine(2, 10**12), lambda step: 2.0])
def test_the_plateau_factor_scales_any_rate_until_the_rate_is_set(wrap, lr):
    w = bn.zeros(())
    opt = optim.SGD([w], lr=lr)
    update = wrap(opt.update)
    opt._lr_scale = 0.25
    update([-bn.ones(())])
    assert (w.item(), opt._next_lr()) == (0.5, 0.5)
    opt.lr = lr
    update([-bn.ones(())])
    assert w.item() == 2.5


def test_setting_the_rate_does_not_retrace(capsys):
    w = bn.zeros((), bn.float64)
    opt = optim.SGD([w], lr=1)

    @bn.jit
    def rate_used():
        print("traced")
        w.assign(0)
        opt.update([-bn.ones_like(w)])
        return w.copy()

    curves = [optim.cosine(1, 9, end=0.2), optim.step_decay(1, 2), optim.exponential(2, 0.5)]
    for step, lr in enumerate([0.5, 0.1, *curves, 0.0]):
        opt.lr = lr
        assert opt.lr == lr
        assert rate_used().item() == pytest.approx(lr(step) if callable(lr) else lr, rel=1e-12)
    assert capsys.readouterr().out == "traced\n"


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
