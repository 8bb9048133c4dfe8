"""The workloads. Each builds one computation, from the same data, in Burnish and in its peer."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import burnish as bn
from burnish import nn, optim

LARGE = 1 << 24


@dataclass
class Pair:
    """Two functions that return the same numbers, call after call."""

    ours: Callable[[], Any]
    theirs: Callable[[], Any]


@dataclass
class Workload:
    name: str
    peer: str
    target: float
    build: Callable[[], Pair]
    compiled: bool = False


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def _eager(ours: Callable[..., Any], theirs: Callable[..., Any], *shape: int) -> Pair:
    data = _normal(*shape)
    return Pair(partial(ours, bn.asarray(data)), partial(theirs, torch.tensor(data)))


def _chain() -> Pair:
    import jax

    def chain(xp: Any, a: Any) -> Any:
        return xp.tanh(a * 0.5 + 1) * xp.exp(-a * a) + a

    data = _normal(LARGE)
    theirs, array = jax.jit(partial(chain, jax.numpy)), jax.numpy.asarray(data)
    ours = partial(bn.jit(partial(chain, bn)), bn.asarray(data))
    return Pair(ours, lambda: theirs(array).block_until_ready())


def mlp(layers: Any, widths: tuple[int, ...]) -> Any:
    """Build an MLP from `layers`, which is Burnish's `nn` or PyTorch's."""
    parts = []
    for inputs, outputs in itertools.pairwise(widths):
        parts += [layers.Linear(inputs, outputs), layers.ReLU()]
    return layers.Sequential(*parts[:-1])


def cnn(
    layers: Any, side: int, channels: tuple[int, ...], kernel: int, head: tuple[int, ...]
) -> Any:
    """Build padded convolutions, each with ReLU and a 2x2 max-pool, and then an MLP."""
    parts = []
    for inputs, outputs in itertools.pairwise(channels):
        conv = layers.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
        parts += [conv, layers.ReLU(), layers.MaxPool2d(2)]
        side //= 2
    return layers.Sequential(*parts, layers.Flatten(), mlp(layers, (channels[-1] * side**2, *head)))


def _step(build: Callable[[Any], Any], *shape: int) -> Pair:
    """Forward, cross-entropy, backward and Adam, on ten classes, from the same weights."""
    torch.manual_seed(0)
    model, peer = build(nn), build(torch.nn)
    model.load_state_dict({name: weight.numpy() for name, weight in peer.state_dict().items()})
    # A small rate keeps the loss away from 0, where gradients turn subnormal and slow both sides.
    opt = optim.Adam(model, lr=1e-5)
    peer_opt = torch.optim.Adam(peer.parameters(), lr=1e-5, fused=True)
    inputs, labels = _normal(*shape), np.random.default_rng(0).integers(10, size=shape[0])

    def loss_fn(model: nn.Module, x: bn.Tensor, y: bn.Tensor) -> bn.Tensor:
        return nn.functional.cross_entropy(model(x), y)

    @bn.jit
    def ours(x: bn.Tensor, y: bn.Tensor) -> Any:
        loss, grads = bn.value_and_grad(loss_fn)(model, x, y)
        opt.update(grads)
        return loss

    def theirs(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        peer_opt.zero_grad()
        loss = torch.nn.functional.cross_entropy(peer(x), y)
        loss.backward()
        peer_opt.step()
        return loss.detach()

    return Pair(
        partial(ours, bn.asarray(inputs), bn.asarray(labels)),
        partial(theirs, torch.tensor(inputs), torch.tensor(labels)),
    )


def _eager_workload(name: str, target: float, ours: Any, theirs: Any, *shape: int) -> Workload:
    return Workload(name, "PyTorch", target, partial(_eager, ours, theirs, *shape))


def _mlp_workload(name: str, target: float, widths: tuple[int, ...], batch: int) -> Workload:
    build = partial(_step, partial(mlp, widths=widths), batch, widths[0])
    return Workload(name, "PyTorch", target, build, compiled=True)


def _cnn_workload(
    name: str, batch: int, side: int, channels: tuple[int, ...], kernel: int, hidden: int
) -> Workload:
    model = partial(cnn, side=side, channels=channels, kernel=kernel, head=(hidden, 10))
    return Workload(
        name, "PyTorch", 1, partial(_step, model, batch, channels[0], side, side), compiled=True
    )


WORKLOADS = [
    _eager_workload("small-op", 1, lambda a: a + a, lambda a: a + a, 16),
    _eager_workload("add", 1, lambda a: a[0] + a[1], lambda a: a[0] + a[1], 2, LARGE),
    _eager_workload("exp", 1, bn.exp, torch.exp, LARGE),
    _eager_workload(
        "softmax", 1, nn.functional.softmax, partial(torch.softmax, dim=-1), LARGE // 1024, 1024
    ),
    _eager_workload("sum", 0.8, bn.sum, torch.sum, LARGE),
    _eager_workload("matmul", 0.8, lambda a: a[0] @ a[1], lambda a: a[0] @ a[1], 2, 1024, 1024),
    Workload("chain", "jax.jit", 1, _chain, compiled=True),
    _mlp_workload("mlp", 1.25, (784, 256, 128, 10), batch=128),
    _cnn_workload("cnn", batch=64, side=28, channels=(1, 32, 64), kernel=3, hidden=128),
    _mlp_workload("mlp-odd", 1, (301, 177, 93, 45, 10), batch=50),
    _mlp_workload("mlp-wide", 1, (1024, 1024, 1024, 10), batch=512),
    _cnn_workload("cnn-odd", batch=37, side=30, channels=(3, 20, 50), kernel=5, hidden=100),
    _cnn_workload("cnn-deep", batch=32, side=32, channels=(3, 64, 128, 256), kernel=3, hidden=256),
]
