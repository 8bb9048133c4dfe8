"""Settings and calls of each layer. `build(nn)` makes the layer from our `nn` or from PyTorch's."""

import dataclasses

import numpy as np
import torch

import burnish as bn
from nn.function_table import oracle, rope
from nn.twins import Call, X, between, constant, exactly, flags, labels


class Made:
    """A class's name and arguments. An argument may be a `Made` too, or an array."""

    def __init__(self, name, *args, **kwargs):
        self.name, self.args, self.kwargs = name, args, kwargs

    def __call__(self, nn):
        def own(x):
            if isinstance(x, np.ndarray):
                return bn.asarray(x) if nn is bn.nn else torch.tensor(x)
            return x(nn) if isinstance(x, Made) else x

        kind = (nn is torch.nn and STAND_INS.get(self.name)) or getattr(nn, self.name)
        return kind(*map(own, self.args), **{key: own(x) for key, x in self.kwargs.items()})

    def on(self, *args, **kwargs):
        return Row(self, Call(*args, **kwargs))


@dataclasses.dataclass
class Row:
    build: Made
    call: Call


class SwiGLU(torch.nn.Module):
    def __init__(self, features, hidden, bias=False):
        super().__init__()
        self.gate_proj = torch.nn.Linear(features, hidden, bias)
        self.up_proj = torch.nn.Linear(features, hidden, bias)
        self.down_proj = torch.nn.Linear(hidden, features, bias)

    def forward(self, x):
        return self.down_proj(torch.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class RoPE(torch.nn.Module):
    def __init__(self, dims=None, **options):
        super().__init__()
        self.options = {"dims": dims, **options}

    def forward(self, x, offset=0):
        return rope(x, offset, **self.options)


class Hardsigmoid(torch.nn.Module):
    def forward(self, x):
        return oracle("hardsigmoid")(x)


STAND_INS = {"SwiGLU": SwiGLU, "RoPE": RoPE, "Hardsigmoid": Hardsigmoid}
SIDES = (7, 6, 5)
CLASS_WEIGHTS = np.float32([0.5, 2, 1, 0.25])


def activations():
    x = X(3, 4, 6, scale=3)
    plain = "ReLU ReLU6 Sigmoid LogSigmoid Tanh SiLU Mish SELU Hardsigmoid Hardswish LeakyReLU ELU"
    for name in f"{plain} GELU Softplus Hardtanh PReLU GLU Softmax LogSoftmax".split():
        yield Made(name).on(x)
    for name, *args in (
        ("LeakyReLU", 0.3),
        ("ELU", 0.5),
        ("GELU", "tanh"),
        ("Softplus", 2.0, 3.0),
        ("Hardtanh", -2.0, 0.5),
        ("PReLU", 4, 0.1),
        ("GLU", 1),
        ("Softmax", -1),
        ("LogSoftmax", 1),
    ):
        yield Made(name, *args).on(x)
    yield Made("Softmax").on(X(2, 3, 4, 5))
    yield Made("SwiGLU", 6, 10).on(X(3, 6))
    yield Made("SwiGLU", 6, 10, True).on(X(2, 3, 6))


def simple():
    yield Made("Linear", 5, 3).on(X(2, 4, 5))
    yield Made("Identity", 3, any="thing").on(X(3))
    yield Made("Linear", 5, 3, bias=False).on(X(5))
    yield Made("Flatten").on(X(2, 3, 4))
    yield Made("Flatten", 0, -2).on(X(2, 3, 4))
    yield Made("Flatten", -2).on(X(2, 3, 4, 5))
    yield Made("Flatten", 0).on(X())
    yield Made("Unflatten", -2, (2, -1)).on(X(2, 6, 4))
    yield Made("Embedding", 7, 3).on(labels(7, 4, 5))
    yield Made("Embedding", 4, 3, padding_idx=-2).on(labels(4, 30))
    yield Made("Dropout", 1.0).on(X(3, 4))
    yield Made("Dropout2d", 1.0).on(X(2, 3, 4, 5))
    yield Made("Upsample", scale_factor=2).on(X(2, 3, 4, 5))
    yield Made("Upsample", (7, 3), mode="bicubic", align_corners=True).on(X(2, 3, 4, 5))
    yield Made("Upsample", None, 1.7, "linear", None, True).on(X(2, 3, 4))
    yield Made("Sequential", Made("Conv1d", 2, 3, 2), Made("BatchNorm1d", 3)).on(X(4, 2, 5))


def windows(n):
    x, single, kernel = X(2, 4, *SIDES[:n]), X(4, *SIDES[:n]), (2, 3, 4)[:n]
    conv, transpose = f"Conv{n}d", f"ConvTranspose{n}d"
    yield Made(conv, 4, 6, kernel, 2, 1, groups=2).on(x)
    yield Made(conv, 4, 3, 2, padding="same", dilation=3, bias=False).on(single)
    yield Made(conv, 4, 3, 2, (2, 1, 3)[:n], "valid", (1, 2, 1)[:n]).on(x)
    for mode in ("reflect", "replicate", "circular"):
        yield Made(conv, 4, 3, 3, 2, (2, 1, 0)[:n], padding_mode=mode).on(x)
        yield Made(conv, 4, 3, kernel, padding="same", padding_mode=mode).on(single)
    yield Made(transpose, 4, 6, kernel, 2, 1, 1, 2, True, 2).on(x)
    yield Made(transpose, 4, 3, 3, 2, bias=False).on(x, output_size=[16, 13, 12][:n])
    yield Made(transpose, 4, 3, 3, 2).on(single, output_size=[3, 15, 14, 12][: n + 1])
    yield Made(f"MaxPool{n}d", 2).on(x)
    yield Made(f"MaxPool{n}d", 2, 3, 1, 2, ceil_mode=True).on(x)
    yield Made(f"MaxPool{n}d", kernel, (1, 2, 1)[:n]).on(single)
    yield Made(f"AvgPool{n}d", 2).on(x)
    yield Made(f"AvgPool{n}d", 3, 2, 1, True, False).on(x)
    yield Made(f"AdaptiveAvgPool{n}d", 3).on(x)
    yield Made(f"AdaptiveMaxPool{n}d", (4, None, 2)[:n]).on(x)


def norms():
    yield Made("BatchNorm1d", 4).on(X(9, 4))
    for n in (1, 2, 3):
        x = X(3, 4, *(3, 2, 4)[:n])
        yield Made(f"BatchNorm{n}d", 4, 0.1, 0.3).on(x)
        yield Made(f"BatchNorm{n}d", 4, momentum=None, affine=False).on(x)
        yield Made(f"BatchNorm{n}d", 4, track_running_stats=False).on(x)
        yield Made(f"InstanceNorm{n}d", 4).on(x)
        yield Made(f"InstanceNorm{n}d", 4, 0.1, 0.3, True, True).on(x)
        yield Made(f"InstanceNorm{n}d", 4, momentum=None, track_running_stats=True).on(x)
        yield Made(f"InstanceNorm{n}d", 4, affine=True).on(X(4, *(3, 2, 4)[:n]))
        yield Made(f"InstanceNorm{n}d", 4, affine=True, bias=False).on(x)
        yield Made(f"BatchNorm{n}d", 4, bias=False).on(x)
        yield Made("GroupNorm", 2, 4, bias=False).on(x)
    x = X(3, 4, 5)
    yield Made("LayerNorm", 5).on(x)
    yield Made("LayerNorm", (4, 5), 0.1, bias=False).on(x)
    yield Made("LayerNorm", [5], elementwise_affine=False).on(x)
    yield Made("RMSNorm", 5).on(x)
    yield Made("RMSNorm", (4, 5), 0.1, False).on(x)
    yield Made("GroupNorm", 2, 4).on(x)
    yield Made("GroupNorm", 1, 4, 0.1, False).on(x)


def causal(size):
    return exactly(np.triu(np.ones((size, size), bool), 1))


def attentions():
    q, kv, padding = X(5, 3, 8), X(6, 3, 8), flags(3, 6, first=False)
    plain, name = Made("MultiheadAttention", 8, 2), "MultiheadAttention"
    for weights in ({}, {"need_weights": False}):
        yield plain.on(q, q, q, **weights)
        yield plain.on(q, q, q, attn_mask=causal(5), is_causal=True, **weights)
        yield plain.on(q, kv, kv, padding, attn_mask=flags(6, 5, 6, first=False), **weights)
        yield plain.on(q, kv, X(6, 3, 8), attn_mask=X(5, 6), average_attn_weights=False, **weights)
        yield plain.on(X(5, 8), X(6, 8), X(6, 8), flags(6, first=False), **weights)
        yield Made(name, 8, 4, 1.0, False, kdim=3, vdim=5, batch_first=True).on(
            X(3, 5, 8), X(3, 6, 3), X(3, 6, 5), constant(X(3, 6)), **weights
        )
        yield Made(name, 8, 2, add_bias_kv=True, add_zero_attn=True).on(
            q, kv, kv, padding, attn_mask=flags(5, 6, first=False), **weights
        )
    yield Made("RoPE").on(X(2, 5, 8))
    yield Made("RoPE", 4, base=50.0, interleaved=True).on(X(2, 5, 8), labels(9, 2))


def transformers():
    x, memory, own = X(5, 3, 8), X(6, 3, 8), flags(3, 5, first=False)
    other = {"batch_first": True, "norm_first": True, "bias": False, "layer_norm_eps": 0.1}
    masks = causal(5), flags(5, 6, first=False), own, flags(3, 6, first=False)
    encoder, decoder = (Made(f"Transformer{k}Layer", 8, 2, 12, 0.0) for k in ("Encoder", "Decoder"))
    yield encoder.on(x)
    yield encoder.on(x, causal(5), own, True)
    yield Made(encoder.name, 8, 2, 12, 0.0, "gelu", **other).on(X(3, 5, 8), None, own)
    yield Made(encoder.name, 8, 2, 12, 1.0, Made("PReLU")).on(X(5, 8))
    yield decoder.on(x, memory, *masks)
    yield Made(decoder.name, 8, 2, 12, 0.0, "gelu", **other).on(X(3, 5, 8), X(3, 6, 8))
    yield Made(decoder.name, 8, 2, 12, 1.0).on(x, memory)
    yield Made("TransformerEncoder", encoder, 2, Made("LayerNorm", 8)).on(x, causal(5), own)
    yield Made("TransformerDecoder", decoder, 2).on(x, memory, *masks)
    yield Made("Transformer", 8, 2, 1, 1, 12, 0.0).on(
        memory, x, flags(6, 6, first=False), *masks[:2], flags(3, 6, first=False), *masks[2:]
    )


def recurrences():
    for name, state in (("LSTM", lambda *shape: (X(*shape), X(*shape))), ("GRU", X)):
        yield Made(name, 3, 5).on(X(6, 2, 3))
        yield Made(name, 3, 5, 2, True, True, bidirectional=True).on(X(2, 6, 3), state(4, 2, 5))
        yield Made(name, 3, 5, 2, False, True).on(X(6, 3), state(2, 5))
        yield Made(name, 3, 5, 2, dropout=1.0).on(X(1, 2, 3))
        yield Made(f"{name}Cell", 3, 5).on(X(2, 3), state(2, 5))
        yield Made(f"{name}Cell", 3, 5, False).on(X(3))
    yield Made("LSTM", 3, 5, 2, bidirectional=True, proj_size=2).on(
        X(6, 3, 3), (X(4, 3, 2), X(4, 3, 5))
    )


def losses():
    x, chances, classes = X(6, 4), between(0, 1, 6, 4), labels(4, 6)
    for name, input, target, options in (
        ("MSELoss", x, chances, {}),
        ("L1Loss", x, chances, {}),
        ("HuberLoss", x, chances, {"delta": 0.4}),
        ("SmoothL1Loss", x, chances, {"beta": 0.4}),
        ("KLDivLoss", x, chances, {"log_target": True}),
        ("BCELoss", between(0, 1, 6, 4), chances, {"weight": CLASS_WEIGHTS}),
        (
            "BCEWithLogitsLoss",
            x,
            chances,
            {"weight": CLASS_WEIGHTS, "pos_weight": CLASS_WEIGHTS + 1},
        ),
        ("NLLLoss", x, classes, {"weight": CLASS_WEIGHTS, "ignore_index": 2}),
        ("CrossEntropyLoss", x, classes, {"ignore_index": 2, "label_smoothing": 0.1}),
        ("CrossEntropyLoss", x, chances, {"weight": CLASS_WEIGHTS}),
    ):
        yield Made(name).on(input, target)
        yield Made(name, reduction="none", **options).on(input, target)


LAYERS = {}
for rows in (
    *(activations(), simple(), *map(windows, (1, 2, 3)), norms()),
    *(attentions(), transformers(), recurrences(), losses()),
):
    for row in rows:
        LAYERS.setdefault(row.build.name, []).append(row)
WEIGHTED = [name for name, rows in LAYERS.items() if rows[0].build(torch.nn).state_dict()]
