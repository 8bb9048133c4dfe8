"""Calls of each function in `nn.functional`, and the oracles that PyTorch lacks."""

import itertools

import numpy as np
import torch

from nn.twins import Call, X, between, constant, exactly, flags, labels

CORNERS = exactly([-100.0, -6.0, -3.0, -1.0, 0.0, 1.0, 3.0, 6.0, 21.0, 100.0])
ACTIVATION = [Call(X(3, 23, scale=3)), Call(CORNERS), Call(X())]
REDUCTIONS = ["mean", "sum", "none"]
QKV = X(2, 4, 5, 8), X(2, 4, 7, 8), X(2, 4, 7, 3)
SQUARE = X(2, 4, 5, 8), X(2, 4, 5, 8), X(2, 4, 5, 3)
GROUPED = X(2, 6, 5, 8), X(2, 2, 7, 8), X(2, 2, 7, 3)
TIES = exactly(np.random.default_rng(0).integers(2, size=(2, 2, 7, 5)).astype(float))


def losses(*args, **kwargs):
    return [Call(*args, **kwargs, reduction=reduction) for reduction in REDUCTIONS]


def running(channels):
    return constant(X(channels)), constant(between(0.5, 2, channels))


def windows(axes):
    x = X(2, 3, *(9, 8, 7)[:axes])
    return [Call(x, 2), Call(x, 3, 2, 1, ceil_mode=True), Call(X(3, *(9, 8, 7)[:axes]), 3, 1)]


def adaptive(axes):
    x = X(2, 3, *(8, 7, 6)[:axes])
    sizes = [1, 2, 3, 5, 11, (3, None, 2)[:axes]]
    single = [Call(X(channels, *(8, 7, 6)[:axes]), size) for channels, size in ((3, 3), (9, 5))]
    # Wide windows are sliced out if they are few, and otherwise gathered.
    wide = [Call(X(1, 2, length), size) for length, size in ((41, 7), (110, 17)) if axes == 1]
    return [*(Call(x, size) for size in sizes), *single, *wide]


def convolutions(axes, **options):
    return [Call(X(2, 4, *(7, 6, 5)[:axes]), X(4, 4, *(3, 2, 3)[:axes]), X(4), **options)]


def resamplings():
    for mode, axes in (("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)):
        x = X(2, 2, *(5, 4, 3)[:axes])
        grids = [{"size": (8, 3, 1)[:axes]}, {"size": 1}, *({"scale_factor": f} for f in (2, 1.7))]
        for grid, aligned in itertools.product(grids, (None, True)):
            yield Call(x, **grid, mode=mode, align_corners=aligned)
        # No size changes. PyTorch's bicubic then resamples, but has the gradient of a copy.
        yield Call(constant(x) if mode == "bicubic" else x, scale_factor=1.1, mode=mode)
        yield Call(x, scale_factor=(1.1, 2.5, 0.5)[:axes], mode=mode)
        yield Call(x, scale_factor=1.7, mode=mode, recompute_scale_factor=True)
    for mode, axes in itertools.product(("nearest", "nearest-exact", "area"), (1, 2, 3)):
        x = X(2, 2, *(5, 4, 3)[:axes])
        yield Call(x, (8, 3, 6)[:axes], mode=mode)
        yield from (Call(x, scale_factor=factor, mode=mode) for factor in (3, 1.7, 0.5))
    # With many channels, these are moved to the end.
    yield Call(X(2, 9, 5), 7)
    yield Call(X(1, 8, 3, 4, 2), (6, 3, 5), mode="trilinear")
    # In float32, 41 steps of 1 / 41 fall short of the next value.
    yield Call(X(1, 1, 1, 3), (1, 123))


def paddings():
    for mode in ("constant", "reflect", "replicate", "circular"):
        yield Call(X(2, 3, 5), (4, 2), mode)
        yield Call(X(2, 3, 5), (-2, 2), mode)
        yield Call(X(2, 3, 5, 4), (1, 0, 2, 3), mode)
        yield Call(X(1, 2, 3, 4, 5), (1, 2, 0, 0, 2, -1), mode)
    yield Call(X(3, 4), (1, 2, 3, 0), value=-2.5)
    yield Call(X(3, 0), (1, 2))
    yield Call(labels(9, 2, 3), (1, 1), value=7)


FUNCTIONS = {
    # Activations
    **dict.fromkeys(["relu", "relu6", "selu", "silu", "mish", "sigmoid", "tanh"], ACTIVATION),
    **dict.fromkeys(["logsigmoid", "hardswish", "hardsigmoid"], ACTIVATION),
    "gelu": [*ACTIVATION, Call(X(70, scale=3), approximate="tanh")],
    "leaky_relu": [*ACTIVATION, Call(CORNERS, 2.5)],
    "elu": [*ACTIVATION, Call(CORNERS, 0.5)],
    "softplus": [*ACTIVATION, Call(CORNERS, 2.0, 3.0), Call(CORNERS, -0.5)],
    "hardtanh": [*ACTIVATION, Call(CORNERS, -3.0, 6.0)],
    "prelu": [Call(X(2, 3, 4), X(3)), Call(X(2, 3), X(1)), Call(CORNERS, X())],
    "glu": [Call(X(3, 8)), Call(X(4, 3), 0)],
    "swiglu": [Call(X(3, 8), X(3, 8))],
    **{name: [Call(X(3, 5), 0), Call(X(3, 5), -1)] for name in ("softmax", "log_softmax")},
    # Linear maps and windows
    "linear": [Call(X(2, 3, 4), X(5, 4), X(5))],
    **{f"conv{n}d": convolutions(n, stride=2, padding=1) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": convolutions(n, stride=2, output_padding=1) for n in (1, 2, 3)},
    **{f"{kind}_pool{n}d": windows(n) for kind in ("avg", "max") for n in (1, 2, 3)},
    **{f"adaptive_{kind}_pool{n}d": adaptive(n) for kind in ("avg", "max") for n in (1, 3)},
    "adaptive_avg_pool2d": adaptive(2),
    "adaptive_max_pool2d": [*adaptive(2), Call(TIES, (3, 2))],
    "interpolate": list(resamplings()),
    "pad": list(paddings()),
    "embedding": [
        Call(labels(5, 3, 7), X(5, 4)),
        Call(labels(3, 20), X(3, 4), -1),
        Call(labels(3), X(3, 4), 0),
    ],
    "one_hot": [Call(labels(5, 3, 4), 6), Call(labels(2), 2)],
    # Between 0 and 1, the masks are random. See test_dropout.py.
    **{
        name: [Call(X(2, 3, 4, 5), 0.0), Call(X(2, 3, 4, 5), 1.0), Call(X(2, 3, 4, 5), 0.5, False)]
        for name in ("dropout", "dropout2d")
    },
    # Norms
    "layer_norm": [Call(X(3, 4, 5), (5,)), Call(X(3, 4, 5), (4, 5), X(4, 5), X(4, 5), 0.1)],
    "rms_norm": [Call(X(3, 5), (5,), eps=1e-6), Call(X(3, 4, 5), (4, 5), X(4, 5), 0.1)],
    "group_norm": [Call(X(3, 8), 2), Call(X(2, 6, 3, 2), 3, X(6), X(6), 0.1)],
    "batch_norm": [
        Call(X(5, 3), None, None, training=True),
        Call(X(4, 3, 5), *running(3), X(3), X(3), True, 0.3, 0.1),
        Call(X(4, 3, 2, 5), *running(3), X(3), X(3)),
        Call(X(1, 3), *running(3), None, X(3)),
    ],
    "instance_norm": [
        Call(X(2, 3, 5)),
        Call(X(4, 3, 2, 5), *running(3), X(3), X(3), True, 0.3, 0.1),
        Call(X(4, 3, 1), *running(3), X(3), None, False),
    ],
    "cosine_similarity": [
        Call(X(3, 5), X(3, 5)),
        Call(X(3, 1, 5), X(4, 5), -1),
        Call(X(1, 4), X(3, 4), 0),
        Call(exactly([[0.0, 0.0], [0.0, 3.0]]), X(2, 2, scale=100), eps=0.5),
    ],
    "normalize": [
        *(Call(X(3, 5), p) for p in (2.0, 1.0, 3.0, np.inf)),
        *(Call(exactly([[0.0, 0.0], [0.0, 3.0]]), p, eps=0.5) for p in (2.0, 1.0, 0.5)),
        Call(X(3, 4, 5), dim=(0, -1)),
    ],
    # Attention
    "scaled_dot_product_attention": [
        Call(*QKV),
        Call(X(5, 8), X(7, 8), X(7, 3), scale=0.7),
        Call(*QKV, flags(2, 1, 5, 7, first=True)),
        Call(*QKV, X(5, 7)),
        Call(*SQUARE, is_causal=True),
        Call(*SQUARE, dropout_p=1.0),
        Call(*GROUPED, enable_gqa=True),
        Call(*GROUPED, X(6, 5, 7), enable_gqa=True),
        Call(X(2, 4, 5, 8), X(2, 1, 7, 8), X(2, 1, 7, 3)),
        Call(*QKV, is_causal=True, q_offset=2),
        Call(*QKV, kv_lengths=exactly([3, 7])),
        Call(*GROUPED, is_causal=True, enable_gqa=True, q_offset=labels(3, 2), kv_lengths=6),
    ],
    "rope": [
        Call(X(5, 8)),
        Call(X(2, 3, 5, 8), 4, interleaved=True),
        Call(X(2, 3, 5, 7), labels(9, 2), dims=4, base=50.0),
        Call(X(2, 3, 1, 8), labels(9), dims=6, interleaved=True),
    ],
    # Losses
    **{name: losses(X(4, 5), X(4, 5)) for name in ("mse_loss", "l1_loss")},
    "huber_loss": [*losses(X(4, 5), X(4, 5), delta=0.7), Call(CORNERS, exactly([0.0] * 10))],
    "smooth_l1_loss": [
        *losses(X(4, 5), X(4, 5), beta=0.7),
        *(Call(CORNERS, exactly([0.0] * 10), beta=beta) for beta in (0.0, 1.0)),
    ],
    "binary_cross_entropy": [
        *losses(between(0, 1, 4, 5), between(0, 1, 4, 5)),
        *losses(between(0, 1, 4, 5), between(0, 1, 4, 5), constant(between(0, 2, 5))),
    ],
    "binary_cross_entropy_with_logits": [
        *losses(X(4, 5, scale=3), between(0, 1, 4, 5)),
        *losses(CORNERS, between(0, 1, 10)),
        Call(X(4, 5), between(0, 1, 4, 5), constant(between(0, 2, 4, 1))),
        Call(X(4, 5), between(0, 1, 4, 5), pos_weight=constant(between(0, 2, 5))),
    ],
    "kl_div": [
        *losses(X(4, 5), between(0, 1, 4, 5)),
        Call(X(4, 5), X(4, 5), reduction="batchmean", log_target=True),
        Call(X(2, 2), constant(exactly([[0.0, 1.0], [0.5, 0.5]])), reduction="batchmean"),
    ],
    **{
        name: [
            *losses(X(6, 4), labels(4, 6)),
            *losses(X(3, 4, 2, 5), labels(4, 3, 2, 5), constant(between(0, 2, 4)), ignore_index=1),
            Call(X(3, 4), exactly([2, -100, 0])),
            Call(X(4), labels(4)),
        ]
        for name in ("nll_loss", "cross_entropy")
    },
}


def attention(q, k, v, attn_mask=None, *, q_offset=None, kv_lengths=None, **options):
    """PyTorch's attention, with the two extra arguments spelled out as a mask."""
    if q_offset is not None or kv_lengths is not None:
        rows, columns = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
        attn_mask = torch.ones(len(rows), len(columns), dtype=torch.bool)
        if options.pop("is_causal", False):
            attn_mask = columns <= rows + torch.as_tensor(q_offset).reshape(-1, 1, 1, 1)
        if kv_lengths is not None:
            attn_mask = attn_mask & (columns < torch.as_tensor(kv_lengths).reshape(-1, 1, 1, 1))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask, **options)


def rope(x, offset=0, *, dims=None, base=10000.0, interleaved=False):
    """Each pair is a complex number, which is multiplied by one of modulus 1."""
    dims, offset = dims or x.shape[-1], torch.as_tensor(offset)
    places = offset.reshape(*offset.shape, *[1] * (x.ndim - offset.ndim))
    places = places + torch.arange(x.shape[-2])[:, None]
    turns = torch.exp(1j * places.double() / base ** (torch.arange(0, dims, 2).double() / dims))
    first = torch.arange(0, dims, 2) if interleaved else torch.arange(dims // 2)
    second = first + (1 if interleaved else dims // 2)
    turned, y = torch.complex(x[..., first], x[..., second]) * turns, x.clone()
    y[..., first], y[..., second] = turned.real, turned.imag
    return y


ORACLES = {
    # PyTorch's own has a slope that is good to only seven digits, in float64 too.
    "hardsigmoid": lambda x: torch.nn.functional.relu6(x + 3) / 6,
    "rope": rope,
    "scaled_dot_product_attention": attention,
    "swiglu": lambda gate, value: torch.nn.functional.silu(gate) * value,
}


def oracle(name):
    return ORACLES.get(name) or getattr(torch.nn.functional, name)
