"""The workloads and their targets, described apart from the libraries that run them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

import models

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
    """Forward, cross-entropy, backward and Adam, for `model(library.nn)`."""

    model: Callable[[Any], Any]
    shape: tuple[int, ...]
    classes: int = 10
    # Whether the input is classes too, and each of them has a target.
    takes_tokens: bool = False
    dtype = "float32"
    compiled = True
    # A small rate keeps the loss away from 0, where gradients turn subnormal and slow both sides.
    lr = 1e-5

    def arrays(self) -> list[npt.NDArray[Any]]:
        draw = partial(np.random.default_rng(0).integers, self.classes)
        if self.takes_tokens:
            return [draw(size=self.shape), draw(size=self.shape).ravel()]
        return [_normal(*self.shape), draw(size=self.shape[0])]


@dataclass(frozen=True)
class Routine:
    """`function(library, *arrays())`, where the library is `burnish` or `numpy`."""

    function: Callable[..., Any]
    arrays: Callable[[], list[npt.NDArray[Any]]]
    dtype = "float32"
    compiled = False


Work = Formula | Step | Routine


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


def _mlp(*widths: int, batch: int) -> Step:
    return Step(partial(models.mlp, widths=widths), (batch, widths[0]))


def _cnn(*channels: int, batch: int, side: int, kernel: int, hidden: int) -> Step:
    model = partial(models.cnn, channels=channels, side=side, kernel=kernel, hidden=hidden)
    return Step(model, (batch, channels[0], side, side))


def _gpt(depth: int, width: int, heads: int, vocabulary: int, batch: int, length: int) -> Step:
    sizes = {"depth": depth, "width": width, "heads": heads, "length": length}
    model = partial(models.gpt, vocabulary=vocabulary, **sizes)
    return Step(model, (batch, length), vocabulary, takes_tokens=True)


def _resnet(*widths: int, batch: int, side: int) -> Step:
    return Step(partial(models.resnet, widths=widths, classes=1000), (batch, 3, side, side), 1000)


CNN = _cnn(1, 32, 64, batch=64, side=28, kernel=3, hidden=128)


def _counts(*shape: int) -> npt.NDArray[np.float32]:
    """Small whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(shape).integers(-8, 9, shape).astype(np.float32)


def _sort(xp: Any, a: Any) -> Any:
    return np.sort(a, kind="stable") if xp is np else xp.sort(a, stable=True)


def _scatter_add(xp: Any, a: Any, indices: Any, values: Any) -> Any:
    if xp is not np:
        return a.at[indices].add(values)
    # Neither side changes its operand.
    result = a.copy()
    np.add.at(result, indices, values)
    return result


def _reduce(name: str, axis: int, xp: Any, a: Any) -> Any:
    return getattr(xp, name)(a, axis=axis)


def _routines(power: int, target: float) -> list[Workload]:
    """Array routines on `10**power` elements. Reductions take them in rows of 1000."""
    n = 10**power

    def indexed() -> list[npt.NDArray[Any]]:
        return [_normal(n), np.random.default_rng(0).integers(n, size=n)]

    routines = {
        "sort": Routine(_sort, lambda: [_normal(n)]),
        "cumulative-sum": Routine(lambda xp, a: xp.cumulative_sum(a), lambda: [_counts(n)]),
        "gather": Routine(lambda _, a, indices: a[indices], indexed),
        "scatter-add": Routine(_scatter_add, lambda: [*indexed(), _counts(n)]),
    }
    for name, axis in itertools.product(("sum", "max"), (0, 1)):
        reduce = partial(_reduce, name, axis)
        routines[f"{name}-axis{axis}"] = Routine(reduce, lambda: [_normal(n // 1000, 1000)])
    return [Workload(f"{name}-1e{power}", work, {"cpu": target}) for name, work in routines.items()]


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
        Workload("gpt-small", _gpt(4, 256, 4, 256, batch=8, length=128), step),
        Workload("resnet-18", _resnet(64, 128, 256, 512, batch=16, side=224), step),
        *(_routines(6, 1) + _routines(7, MEASURED) if kind == "cpu" else []),
    ]
