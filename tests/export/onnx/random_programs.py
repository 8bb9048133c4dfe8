"""Random functions of `(batch, 2, length)`, written for any sizes as users write theirs."""

import math
import random

import numpy as np

import burnish as bn
from burnish import nn
from burnish.nn import functional as F

WEIGHT = np.random.default_rng(0).normal(size=(2, 2, 4)).astype(np.float32) / 3

# Each is an expression in `x` that keeps three axes, with two channels on the middle one.
# `{a}` is a free axis, `{s}` a slice, `{k}` and `{m}` are from 1 to 4, and `{f}` another step.
STEPS = [
    "x[{s}]",
    "x[:, :, {s}]",
    "x[:, :, {s}]",
    "x[:, ::-1, {s}]",
    "x[:, :, x.shape[2] // {k} :]",
    "x[: (len(x) + {k}) // ({k} + 1)]",
    "x[:, :, : x.shape[2] - x.shape[2] % {k}]",
    "x + x[-1] * x[:, :, {k} - 1, None]",
    "written(x, np.s_[:, :, {s}], {k})",
    "written(x, np.s_[{s}], x[:1])",
    "x.transpose(2, 1, 0)",
    "x.transpose(1, 0, 2).reshape(1, 2, -1)",
    "x.reshape(len(x), -1, 2).swapaxes(1, 2)",
    "bn.concat([x, x[{s}]])",
    "bn.concat([x[:, :, {s}], -x], 2)",
    "bn.roll(x, {k}, {a})",
    "bn.flip(x, {a})",
    "bn.repeat(x, 2, {a})",
    "F.pad(x, ({k}, {m}), mode='{pad}')",
    "x - x.mean({a}, keepdims=True)",
    "x + x.sum({a}, keepdims=True) / math.sqrt(x.shape[{a}] + 1) / 9",
    "x.{extreme}({a}, keepdims=True) - x",
    "x + (x > 9).sum({a}, keepdims=True)",
    "x * (x.shape[{a}] % {k} + 1) / {k}",
    "x + bn.arange(x.shape[2]) / (x.size + 1)",
    "x + bn.linspace(0, 1, x.shape[2] + 1)[1:]",
    "x if x.shape[{a}] > {k} else -x",
    "x if x.shape[{a}] % {k} else x + 1",
    "bn.take(x, bn.arange(x.shape[{a}]) * {k} % x.shape[{a}], {a})",
    "bn.cumulative_sum(x, axis={a}) / (x.shape[{a}] + 1)",
    "bn.sort(x, axis={a}, descending={flag})",
    "bn.sin(x) + bn.tril(x, {k})",
    "F.softmax(x, {a}) + x",
    "F.layer_norm(x, x.shape[1:], eps=0.1)",
    "F.group_norm(x, 2, eps=0.1)",
    "F.gelu(x.swapaxes(1, 2) @ WEIGHT[:, :, 0]).swapaxes(1, 2)",
    "(x @ x.swapaxes(1, 2) / (x.shape[2] + 1)) @ x",
    "F.conv1d(x, WEIGHT[:, :, :{k}], None, {m}, {k} // 2, {d})",
    "F.conv1d(x, WEIGHT[:, :1, :{k}], padding='same', dilation={d}, groups=2)",
    "F.conv_transpose1d(x, WEIGHT[:, :, :{k}], None, {d}, {k} // 3, {d} - 1)",
    "F.max_pool1d(x, {k}, {m}, {k} // 2, ceil_mode={flag})",
    "F.avg_pool1d(x, {k}, {m}, {k} // 2, {flag}, {m} > 2)",
    "F.adaptive_avg_pool1d(x, {k})",
    "F.adaptive_max_pool1d(x, {k})",
    "F.interpolate(x, scale_factor={k} / 2, mode='{resizing}')",
    "F.interpolate(x, {k}, mode='{resizing}')",
    "attended(x, {flag})",
    "GRU(x.swapaxes(1, 2))[0].swapaxes(1, 2)",
    "bn.scan(lambda c, row: (c / 2 + row, c), bn.ones(x.shape[1:]), x, reverse={flag})[1]",
    "bn.cond(x.sum() < 1e9, lambda x: {f}, lambda x: -({f}), x)",
    "bn.grad(lambda x: bn.sin({f}).sum())(x) / 9 + x",
    "bn.grad(lambda x: bn.sin({f}).sum())(x) / 9 + x",
    "bn.vmap(lambda row: (lambda x: {f})(row[None])[:1].sum(0))(x)",
]
# A gradient jumps where two elements are equal, so rounding could decide it.
_WITH_JUMPS = ("sort", "max", "extreme")


def written(x, key, values):
    x = x.copy()
    x[key] = values
    return x


def attended(x, is_causal):
    rows = x.swapaxes(1, 2)
    queries, keys = (rows[:, :40], rows[:, :40]) if is_causal else (rows, rows[:, :40])
    return F.scaled_dot_product_attention(queries, keys, keys, is_causal=is_causal).swapaxes(1, 2)


def _step(rng, steps):
    ends = [None, None, None, 0, 1, 2, 5, -1, -2, -5, 2048, -4096]
    span = [rng.choice(ends), rng.choice(ends), rng.choice([None, None, 2, 3, -1, -2])]
    step = rng.choice(steps)
    plain = [each for each in STEPS if not any(word in each for word in ("{f}", *_WITH_JUMPS))]
    return step.format(
        a=rng.choice([0, 2]),
        s=":".join("" if each is None else str(each) for each in span),
        k=rng.randint(1, 4),
        m=rng.randint(1, 4),
        d=rng.randint(1, 2),
        flag=rng.random() < 0.5,
        extreme=rng.choice(["max", "min"]),
        pad=rng.choice(["constant", "reflect", "replicate", "circular"]),
        resizing=rng.choice(["nearest", "linear"]),
        f=_step(rng, plain) if "{f}" in step else "",
    )


def program(seed):
    """Return the source of a function, and the function."""
    rng = random.Random(seed)
    lines = [f"    x = {_step(rng, STEPS)}\n" for _ in range(rng.randint(2, 5))]
    source = f"def function(x):\n{''.join(lines)}    return x\n"
    bn.random.seed(0)
    names = {"bn": bn, "F": F, "np": np, "math": math, "GRU": nn.GRU(2, 2, batch_first=True)}
    names |= {"WEIGHT": WEIGHT, "written": written, "attended": attended}
    exec(source, names)
    return source, names["function"]
