"""Clipping by norm and by value, against PyTorch's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn, optim
from optim.twins import gradients, modes, plain, twins

CLIPS = [optim.clip_by_global_norm, optim.clip_by_value]
THEIRS = [torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_]
clips = pytest.mark.parametrize("clip", CLIPS)


@modes
@pytest.mark.parametrize(("clip", "reference"), list(zip(CLIPS, THEIRS, strict=True)))
def test_clipping_matches_pytorch(device, wrap, clip, reference):
    ours, theirs = twins()
    grads = bn.tree.map(bn.asarray, gradients(ours, 0))
    before, clip = plain(grads), wrap(clip)
    for limit in (0, 0.5, 100, float("inf")):
        for name, p in theirs.named_parameters():
            p.grad = torch.tensor(before[name])
        reference(theirs.parameters(), limit)
        for given in (limit, bn.asarray(limit, bn.float32)):
            clipped = clip(grads, given)
            for name, p in theirs.named_parameters():
                assert_allclose(clipped[name].numpy(), p.grad, rtol=1e-6)
    assert plain(grads) == before


@modes
def test_the_global_norm_is_that_of_one_long_vector(device, wrap):
    grads = gradients(twins()[0], 0)
    expected = np.linalg.norm(np.concatenate([g.ravel() for g in grads.values()]))
    assert wrap(optim.global_norm)([grads, None]).item() == pytest.approx(expected, rel=1e-6)


@modes
@clips
def test_clipped_grads_still_know_their_parameters(wrap, clip):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model.load_state_dict({"0.weight": [[4.0]], "1.weight": [[0.0]]})
    # This optimizer calls the parameter "weight", so only its identity can match it.
    opt = optim.SGD(model[1], lr=1)

    @wrap
    def step():
        clipped = clip(bn.grad(lambda m: m(bn.ones(1)).sum())(model), 0.5)
        opt.update(clipped)
        return clipped

    clipped = step()
    assert type(clipped) is bn.Grads
    assert clipped[model[1].weight].item() == -model[1].weight.item() == pytest.approx(0.5)


@clips
@pytest.mark.parametrize("dtype", [bn.float16, bn.bfloat16, bn.float64])
def test_each_gradient_keeps_its_dtype(clip, dtype):
    # The square of 4096 overflows float16.
    first, second = clip((bn.asarray([4096.0], dtype), bn.zeros(1)), 2)
    assert (first.dtype, second.dtype) == (dtype, bn.float32)
    assert first.item() == pytest.approx(2)


@clips
def test_a_nan_is_not_hidden(clip):
    assert np.isnan(clip([bn.asarray([np.nan, 9.0], bn.float32)], 1)[0][0].item())


@clips
def test_zeros_and_no_gradients_at_all_are_left_alone(clip):
    assert clip({}, 1) == {}
    assert plain(clip({"w": bn.zeros(2), "empty": bn.zeros(0)}, 1)) == {"w": [0, 0], "empty": []}


@clips
@pytest.mark.parametrize(
    ("grads", "limit", "error", "text"),
    [
        ([np.ones(2)], -1, bn.ArgumentError, "got -1"),
        ([np.ones(2)], float("nan"), bn.ArgumentError, "got nan"),
        ([np.ones(2)], None, TypeError, "must be a number"),
        ([np.arange(2)], 1, bn.DTypeError, "int64"),
        (nn.ReLU(), 1, TypeError, "from bn.grad, got ReLU"),
    ],
)
def test_bad_arguments(clip, grads, limit, error, text):
    with pytest.raises(error, match=f"^{clip.__name__}: .*{text}"):
        clip(grads, limit)


@clips
def test_a_bad_tensor_as_the_limit(clip):
    for call in (clip, bn.jit(clip)):
        with pytest.raises(bn.ArgumentError, match="at least 0"):
            call([bn.ones(2)], bn.asarray(-1.0))
    with pytest.raises(bn.ShapeError, match="one number"):
        clip([bn.ones(2)], bn.ones(2))


@pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("dtype", "unit"), [("float32", 2.0**63), ("bfloat16", 2.0**125), ("float64", 2.0**1000)]
)
def test_a_norm_whose_square_overflows(wrap, dtype, unit):
    grads = {"a": bn.asarray([3 * unit, 1e-3], dtype), "b": bn.asarray([-4 * unit], dtype)}
    assert wrap(optim.global_norm)(grads).item() == 5 * unit
    clipped = wrap(optim.clip_by_global_norm)(grads, 10.0)
    assert [clipped["a"][0].item(), clipped["b"].item()] == pytest.approx([6, -8], rel=1e-6)


def test_clipping_by_a_norm_that_itself_overflows():
    clipped = optim.clip_by_global_norm(bn.full(16, 2.0**127), 1024.0)
    assert clipped.tolist() == [256] * 16
