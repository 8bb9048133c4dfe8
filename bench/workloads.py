"""The workloads and their targets, described apart from the libraries that run them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

LARGE = 1 << 24
# The target of a ratio that has to be known, whatever it is.
MEASURED = 0.0


@dataclass(frozen=True)
class Formula:
    """`function(library, *arrays)`, where the library is `burnish`, `torch` or `jax.numpy`."""

    function: Callable[..., Any]
    shape: tuple[int, ...]
    operands: int = 1
    dtype: str = "float32"
    compiled: bool = False

    def arrays(self) -> list[npt.NDArray[np.float32]]:
        return list(_normal(self.operands, *self.shape))


@dataclass(frozen=True)
class Step:
    """Forward, cross-entropy on ten classes, backward and Adam, for `model(library.nn)`."""

    model: Callable[[Any], Any]
    shape: tuple[int, ...]
    dtype = "float32"
    compiled = True
    # A small rate keeps the loss away from 0, where gradients turn subnormal and slow both sides.
    lr = 1e-5

    def arrays(self) -> list[npt.NDArray[Any]]:
        return [_normal(*self.shape), np.random.default_rng(0).integers(10, size=self.shape[0])]


Work = Formula | Step


@dataclass(frozen=True)
class Workload:
    name: str
    work: Work
    # The least ratio that is wanted, by kind of device.
    targets: dict[str, float]


def _normal(*shape: int) -> npt.NDArray[np.float32]:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def _softmax(xp: Any, a: Any) -> Any:
    return xp.nn.functional.softmax(a, -1)


def _chain(xp: Any, a: Any) -> Any:
    return xp.tanh(a * 0.5 + 1) * xp.exp(-a * a) + a


def _matmul(side: int, dtype: str = "float32") -> Formula:
    return Formula(lambda _, a, b: a @ b, (side, side), operands=2, dtype=dtype)


def _dense(layers: Any, widths: tuple[int, ...]) -> Any:
    parts = []
    for inputs, outputs in itertools.pairwise(widths):
        parts += [layers.Linear(inputs, outputs), layers.ReLU()]
    return layers.Sequential(*parts[:-1])


def _mlp(*widths: int, batch: int) -> Step:
    return Step(partial(_dense, widths=widths), (batch, widths[0]))


def _cnn(*channels: int, batch: int, side: int, kernel: int, hidden: int) -> Step:
    """Padded convolutions, each with ReLU and a 2x2 max-pool, and then an MLP."""

    def model(layers: Any) -> Any:
        parts, left = [], side
        for inputs, outputs in itertools.pairwise(channels):
            conv = layers.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
            parts += [conv, layers.ReLU(), layers.MaxPool2d(2)]
            left //= 2
        head = _dense(layers, (channels[-1] * left**2, hidden, 10))
        return layers.Sequential(*parts, layers.Flatten(), head)

    return Step(model, (batch, channels[0], side, side))


CNN = _cnn(1, 32, 64, batch=64, side=28, kernel=3, hidden=128)


def workloads(kind: str) -> list[Workload]:
    """Return what is measured on a kind of device."""
    streaming = {"cpu": 1, "cuda": 0.9}
    step = {"cpu": 1, "vulkan": MEASURED}
    if kind == "cpu":
        products = [Workload("matmul", _matmul(1024), {"cpu": 0.8})]
    else:
        products = [
            Workload("matmul", _matmul(4096), {"cuda": MEASURED}),
            Workload("matmul-bfloat16", _matmul(4096, "bfloat16"), {"cuda": MEASURED}),
        ]
    return [
        Workload("small-op", Formula(lambda _, a: a + a, (16,)), {"cpu": 1}),
        Workload("add", Formula(lambda _, a, b: a + b, (LARGE,), operands=2), streaming),
        Workload("exp", Formula(lambda xp, a: xp.exp(a), (LARGE,)), streaming),
        Workload("softmax", Formula(_softmax, (LARGE // 1024, 1024)), streaming),
        Workload("sum", Formula(lambda xp, a: xp.sum(a), (LARGE,)), {"cpu": 0.8}),
        *products,
        Workload("chain", Formula(_chain, (LARGE,), compiled=True), streaming),
        Workload("mlp", _mlp(784, 256, 128, 10, batch=128), step | {"cpu": 1.25, "cuda": 1.5}),
        Workload("cnn", CNN, step | {"cuda": 1.5}),
        Workload("mlp-odd", _mlp(301, 177, 93, 45, 10, batch=50), step),
        Workload("mlp-wide", _mlp(1024, 1024, 1024, 10, batch=512), step),
        Workload("cnn-odd", _cnn(3, 20, 50, batch=37, side=30, kernel=5, hidden=100), step),
        Workload("cnn-deep", _cnn(3, 64, 128, 256, batch=32, side=32, kernel=3, hidden=256), step),
    ]
