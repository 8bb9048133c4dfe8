"""The functions of `nn.functional`."""

from calls.pair import Pair, alike

_ACTIVATIONS = "relu6 selu silu mish logsigmoid hardswish hardsigmoid gelu leaky_relu elu softplus"
_DISTANCES = ("mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "cosine_similarity")
_INPUTS = {1: "sequence", 2: "image", 3: "volume"}
_ATTENTION = "F.scaled_dot_product_attention(query, key, value"
# PyTorch has no such function, so this is how its models write one.
_ROPE = (
    "torch.cat([(lo := query[..., : features // 2]) * (cos := (angles := torch.outer("
    "torch.arange(tokens), 1e4 ** (torch.arange(0, features, 2).double() / -features)))"
    ".cos().to(dtype)) - (hi := query[..., features // 2 :]) * (sin := angles.sin().to(dtype)),"
    " hi * cos + lo * sin], -1)"
)


def _windows(rank: int, x: str) -> list[Pair]:
    return alike(
        f"F.conv{rank}d({x}, filters{rank}, offset, padding=1)",
        f"F.conv_transpose{rank}d({x}, filters{rank}, offset, stride={2 if rank < 3 else 1})",
        *(f"F.{kind}_pool{rank}d({x}, 2)" for kind in ("avg", "max")),
        *(f"F.adaptive_{kind}_pool{rank}d({x}, 3)" for kind in ("avg", "max")),
    )


PAIRS = [
    *alike(*(f"F.{name}(x)" for name in [*_ACTIVATIONS.split(), "hardtanh", "glu", "normalize"])),
    *alike("F.gelu(x, approximate='tanh')", "F.prelu(image, gain)"),
    Pair("F.swiglu(x, y)", "F.silu(x) * y"),
    *alike("F.softmax(x, -1)", "F.softmax(x, 0)", "F.log_softmax(x, -1)", "F.softmax(points, -1)"),
    *alike("F.linear(a, weight, bias)", "F.linear(depth, weight, bias)"),
    *(pair for rank, x in _INPUTS.items() for pair in _windows(rank, x)),
    *alike("F.conv2d(image, pointwise)", "F.conv2d(image, filters2, stride=2, padding=1)"),
    *alike("F.conv2d(image, depthwise, padding=1, groups=channels)"),
    *alike("F.conv2d(image, grouped, padding=1, groups=4)", "F.adaptive_avg_pool2d(image, 1)"),
    *alike("F.max_pool2d(image, 3, 2, 1)", "F.avg_pool2d(image, 3, 1, 1)"),
    Pair("bn.reduce_window(x, 'max', (1, 3))", "F.max_pool1d(x, 3, 1)"),
    *alike(
        *(
            f"F.interpolate(image, scale_factor=2, mode='{mode}')"
            for mode in ("nearest", "bilinear", "bicubic")
        ),
        "F.interpolate(image, (h * 2 // 3, w * 2 // 3), mode='bilinear')",
        "F.interpolate(sequence, scale_factor=2, mode='linear')",
        "F.interpolate(volume, scale_factor=1.5, mode='trilinear')",
        *(
            f"F.pad(image, (2, 2, 2, 2), '{mode}')"
            for mode in ("constant", "reflect", "replicate", "circular")
        ),
    ),
    *alike("F.embedding(rows, x)", "F.embedding(ids, table)", "F.one_hot(labels, c)"),
    Pair("F.dropout(x, 0.1)", random=True),
    Pair("F.dropout2d(image, 0.1)", random=True),
    *alike("F.layer_norm(x, (c,), row, shift)", "F.rms_norm(x, (c,), row, 1e-6)"),
    *alike("F.group_norm(image, 4, gain, offset)", "F.instance_norm(image)"),
    *alike("F.batch_norm(image, means, variances, gain, offset)"),
    *alike("F.batch_norm(image, None, None, gain, offset, True)"),
    *alike(f"{_ATTENTION})", f"{_ATTENTION}, is_causal=True)", f"{_ATTENTION}, scores)"),
    Pair("F.rope(query)", _ROPE),
    *alike(*(f"F.{name}(x, y)" for name in _DISTANCES)),
    *alike("F.cross_entropy(x, labels)", "F.cross_entropy(x, labels, label_smoothing=0.1)"),
    *alike("F.nll_loss(x, labels)", "F.kl_div(x, chances, reduction='batchmean')"),
    *alike("F.binary_cross_entropy(unit, chances)"),
    *alike("F.binary_cross_entropy_with_logits(x, chances)"),
]
