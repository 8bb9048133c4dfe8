"""The first layers of any model, and `Sequential`, against PyTorch's."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import burnish as bn
from burnish import nn
from modules.models import Nested, modes, sample, values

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
        (lambda: nn.Sequential(nn.ReLU), TypeError, "call it"),
        (lambda: nn.Sequential([nn.ReLU()]), TypeError, r"\*layers"),
        (lambda: nn.Sequential({"train": nn.ReLU()}), bn.ArgumentError, "taken"),
        (lambda: nn.Sequential(nn.ReLU())[1], bn.IndexOutOfRange, "index 1"),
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
