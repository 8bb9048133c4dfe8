"""New layers and `nn.init` draw from the distributions that PyTorch's do."""

import inspect

import numpy as np
import pytest
import torch
from scipy import stats

import burnish as bn
from burnish import nn
from nn.layer_table import WEIGHTED, Made
from nn.twins import assert_close

ENCODER, DECODER = (Made(f"Transformer{kind}Layer", 96, 4, 200) for kind in ("Encoder", "Decoder"))
# Each weight is large enough to show its distribution, and its fans differ.
LARGE = [
    Made("Linear", 30, 400),
    Made("Embedding", 100, 40, padding_idx=3),
    Made("PReLU", 3),
    Made("SwiGLU", 90, 300, True),
    *(
        Made(f"Conv{kind}{n}d", 12, 400, 3, groups=2)
        for kind in ("", "Transpose")
        for n in (1, 2, 3)
    ),
    *(Made(f"BatchNorm{n}d", 3) for n in (1, 2, 3)),
    Made("LayerNorm", 3),
    Made("RMSNorm", 3),
    Made("GroupNorm", 1, 3),
    Made("MultiheadAttention", 200, 4, add_bias_kv=True),
    Made("MultiheadAttention", 100, 4, kdim=20, vdim=300),
    ENCODER,
    DECODER,
    Made("TransformerEncoder", ENCODER, 2),
    Made("TransformerDecoder", DECODER, 2),
    Made("Transformer", 96, 4, 1, 1, 200),
    Made("LSTM", 10, 80, 2, bidirectional=True, proj_size=20),
    *(Made(name, 10, 80) for name in ("GRU", "LSTMCell", "GRUCell")),
]
DRAWS = [
    ("uniform_", {}),
    ("uniform_", {"a": -3, "b": 0.5}),
    ("normal_", {}),
    ("normal_", {"mean": 2, "std": 0.1}),
    ("trunc_normal_", {}),
    ("trunc_normal_", {"std": 0.02}),
    ("trunc_normal_", {"mean": 1, "std": 2, "a": 0.5, "b": 6}),
    *((f"xavier_{kind}_", given) for kind in ("uniform", "normal") for given in ({}, {"gain": 3})),
    *(
        (f"kaiming_{kind}_", given)
        for kind in ("uniform", "normal")
        for given in ({}, {"a": 2}, {"mode": "fan_out", "nonlinearity": "tanh"})
    ),
    ("orthogonal_", {}),
    ("orthogonal_", {"gain": 2}),
]
FILLS = [("zeros_", ()), ("ones_", ()), ("eye_", ()), ("constant_", (-2.5,))]
# A stack copies the layer that it is given, wherever that is.
placeable = pytest.mark.parametrize(
    "made", [made for made in LARGE if not made.name.endswith("coder")], ids=lambda made: made.name
)


@pytest.fixture(autouse=True)
def seeded():
    bn.random.seed(0)
    torch.manual_seed(0)


def assert_distributed_alike(ours, theirs, what=""):
    ours, theirs = ours.numpy().ravel(), theirs.numpy().ravel()
    assert ours.dtype == theirs.dtype and (ours == 0).sum() == (theirs == 0).sum(), what
    if np.ptp(theirs) == 0:
        np.testing.assert_array_equal(ours, theirs, what)
        return
    # Some 300 pairs are compared, so by chance one of them fails for one seed in 300.
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-5, what
    # The logarithm of a ratio of spreads has a standard error of at most 1 / sqrt(n).
    assert abs(np.log(ours.std() / theirs.std())) < 4.5 / np.sqrt(ours.size), what


def test_every_layer_with_parameters_and_every_initialiser_has_a_row():
    assert {made.name for made in LARGE} == set(WEIGHTED) - {"Sequential"}
    assert {name for name, _ in DRAWS + FILLS} | {"calculate_gain"} == set(nn.init.__all__)


@pytest.mark.parametrize("made", LARGE, ids=lambda made: made.name)
def test_a_new_layer(made):
    ours, theirs = made(nn).state_dict(), made(torch.nn).state_dict()
    assert list(ours) == list(theirs)
    for name in theirs:
        assert ours[name].shape == theirs[name].shape
        assert_distributed_alike(ours[name], theirs[name], name)


@placeable
def test_a_layer_is_made_in_the_dtype_that_it_is_given(made):
    state = getattr(nn, made.name)(*made.args, **made.kwargs, dtype=bn.bfloat16).state_dict()
    assert {x.dtype for x in state.values()} - {bn.int64} == {bn.bfloat16}


@placeable
def test_a_layer_is_made_on_the_device_that_it_is_given(made, gpu):
    with bn.use_device("cpu"):
        state = getattr(nn, made.name)(*made.args, **made.kwargs, device=gpu).state_dict()
    assert {x.device for x in state.values()} == {gpu}


@pytest.mark.parametrize(("name", "options"), DRAWS)
def test_an_initialiser_draws_as_pytorchs_does(name, options, device):
    weight = nn.Parameter(bn.zeros((100, 10, 3, 2)))
    assert getattr(nn.init, name)(weight, **options) is weight
    assert weight.device == device
    expected = getattr(torch.nn.init, name)(torch.zeros(weight.shape), **options)
    assert_distributed_alike(weight, expected)


@pytest.mark.parametrize(("name", "args"), FILLS)
def test_an_initialiser_fills_as_pytorchs_does(name, args, device):
    weight = bn.full((3, 4), 7.0)
    assert getattr(nn.init, name)(weight, *args) is weight
    assert weight.tolist() == getattr(torch.nn.init, name)(torch.zeros(3, 4), *args).tolist()


@pytest.mark.parametrize("name", nn.init.__all__)
def test_the_arguments_are_pytorchs(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(init, name)).parameters.values()]
        for init in (nn.init, torch.nn.init)
    )
    assert ours == theirs


@pytest.mark.parametrize("name", dict(DRAWS))
@pytest.mark.parametrize("dtype", [bn.float16, bn.bfloat16, bn.float64], ids=str)
def test_a_generator_decides_the_draw_and_spares_the_global_stream(name, dtype):
    before = bn.random.get_state().tolist()
    first, again, other = (
        getattr(nn.init, name)(bn.zeros((4, 5), dtype), generator=bn.random.Generator(seed))
        for seed in (1, 1, 2)
    )
    assert first.dtype == dtype and first.tolist() == again.tolist() != other.tolist()
    assert bn.random.get_state().tolist() == before


@pytest.mark.parametrize("name", dict(DRAWS))
def test_an_empty_weight_stays_empty(name):
    assert getattr(nn.init, name)(bn.zeros((0, 3))).shape == (0, 3)


@pytest.mark.parametrize("shape", [(3, 8), (8, 3), (5, 5), (4, 2, 3)])
def test_orthogonal_weights_have_equal_singular_values(shape):
    weight = nn.init.orthogonal_(bn.zeros(shape), gain=2).numpy().reshape(shape[0], -1)
    assert_close(bn.asarray(np.linalg.svdvals(weight)), np.full(min(weight.shape), 2.0))


def test_an_orthogonal_weight_favours_no_sign():
    corners = [nn.init.orthogonal_(bn.zeros((2, 2)))[0, 0].item() for _ in range(100)]
    assert stats.binomtest(sum(corner > 0 for corner in corners), 100).pvalue > 1e-3


def test_gains():
    names = [
        "linear",
        "conv1d",
        "conv3d",
        "conv_transpose2d",
        "sigmoid",
        "tanh",
        "relu",
        "selu",
        "leaky_relu",
    ]
    for args in [*([name] for name in names), ["leaky_relu", 0.3], ["relu", 0.3]]:
        assert nn.init.calculate_gain(*args) == pytest.approx(torch.nn.init.calculate_gain(*args))


def test_a_compiled_function_sees_a_weight_that_is_drawn_anew():
    layer = nn.Linear(2, 2, bias=False)
    compiled = bn.jit(layer)
    compiled(bn.ones(2))
    nn.init.constant_(layer.weight, 3)
    assert compiled(bn.ones(2)).tolist() == [6, 6]


def test_the_seed_fixes_initial_weights():
    def weights(seed):
        bn.random.seed(seed)
        return [x.tolist() for x in nn.TransformerEncoderLayer(4, 2, 4).state_dict().values()]

    assert weights(1) == weights(1) != weights(2)


@pytest.mark.parametrize("name", [*dict(DRAWS), "zeros_", "ones_", "eye_"])
def test_filling_a_slice_raises_unless_the_result_is_kept(name):
    fill, weight = getattr(nn.init, name), bn.full((4, 3), 7.0)
    with pytest.raises(bn.ArgumentError, match=f"{name}: this write would vanish"):
        fill(weight[:2])
    weight[:2] = fill(weight[:2])
    assert (weight == 7).sum(1).tolist() == [0, 0, 3, 3]


def test_so_does_a_call_with_more_arguments():
    layer = nn.LSTM(2, 3)
    with pytest.raises(bn.ArgumentError, match=r"x\[a:b\] = nn.init.constant_"):
        nn.init.constant_(layer.bias_ih_l0[3:6], 1.0)
    with pytest.raises(bn.ArgumentError, match="would vanish"):
        nn.init.normal_(layer.weight_ih_l0.T, std=0.1)
    bias = layer.bias_ih_l0
    nn.init.constant_(tensor=bias, val=2)
    assert set(layer.bias_ih_l0.tolist()) == {2}
