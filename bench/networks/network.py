"""What a kind of network gives the benchmark, and the parts that several kinds share."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

# Each is of Burnish or of PyTorch.
Library: TypeAlias = Any
Module: TypeAlias = Any
Tensor: TypeAlias = Any

Array: TypeAlias = npt.NDArray[Any]
Batch: TypeAlias = tuple[Array, ...]
Rng: TypeAlias = np.random.Generator

# A small rate keeps the loss away from 0, where gradients turn subnormal and slow both sides.
ADAM_RATE, SGD_RATE = 1e-5, 1e-3


@dataclass(frozen=True)
class Network:
    # It gives one tensor.
    model: Module
    # `loss(model, *batch)`
    loss: Callable[..., Tensor]
    # `data(rng, *sizes)` gives a batch: the model's inputs, and then one target.
    data: Callable[..., Batch]
    # The number of examples, and then any other size that may change between batches.
    sizes: tuple[int, ...]
    # It draws numbers in training mode, so the libraries agree only in evaluation mode.
    random: bool = False
    # It trains by plain SGD in place of AdamW, and PyTorch's tables have sparse gradients.
    sparse: bool = False
    # PyTorch can write it as ONNX.
    onnx: bool = True

    def batch(self, sizes: Sequence[int] | None = None) -> Batch:
        sizes = sizes or self.sizes
        return self.data(np.random.default_rng(sizes), *sizes)

    def changing_sizes(self, count: int) -> list[tuple[int, ...]]:
        """Return sizes within half of the usual ones. None comes again until all have come."""
        ranges = (range(max(2, size // 2), size * 3 // 2 + 1) for size in self.sizes)
        every = list(itertools.product(*ranges))
        order = np.random.default_rng(self.sizes).permutation(len(every))
        return [every[order[at % len(every)]] for at in range(count)]


def normal(rng: Rng, *shape: int) -> Array:
    return rng.standard_normal(shape, dtype=np.float32)


def parameter(xp: Library, *shape: int, fan_in: int) -> Tensor:
    return xp.nn.Parameter(
        xp.asarray(normal(np.random.default_rng(shape), *shape) / math.sqrt(fan_in))
    )


def supervised(criterion: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda model, *batch: criterion(model(*batch[:-1]), batch[-1])


def per_token(xp: Library) -> Callable[..., Tensor]:
    """Cross-entropy with a label for each place in a sequence."""

    def criterion(logits: Tensor, labels: Tensor) -> Tensor:
        return xp.F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))

    return supervised(criterion)


def classifier(
    xp: Library, model: Module, channels: int, classes: int, sizes: tuple[int, ...]
) -> Network:
    """A network whose input has the shape `(batch, channels, *sides)`."""

    def data(rng: Rng, batch: int, *sides: int) -> Batch:
        return normal(rng, batch, channels, *sides), rng.integers(classes, size=batch)

    return Network(model, supervised(xp.F.cross_entropy), data, sizes)


def language_model(xp: Library, model: Module, words: int, sizes: tuple[int, ...]) -> Network:
    def data(rng: Rng, batch: int, length: int) -> Batch:
        return tuple(rng.integers(words, size=(2, batch, length)))

    return Network(model, per_token(xp), data, sizes)


def perceptron(xp: Library, widths: Sequence[int], activation: Callable[[], Module]) -> Module:
    layers = []
    for before, after in itertools.pairwise(widths):
        layers += xp.nn.Linear(before, after), activation()
    return xp.nn.Sequential(*layers[:-1])


def residual(xp: Library, *layers: Module, shortcut: Module = None) -> Module:
    class Residual(xp.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body = xp.nn.Sequential(*layers)
            self.shortcut = xp.nn.Identity() if shortcut is None else shortcut

        def forward(self, x: Tensor) -> Tensor:
            return self.shortcut(x) + self.body(x)

    return Residual()


def layer(xp: Library, function: Callable[[Tensor], Tensor]) -> Module:
    """A function as a module with no weights."""

    class Function(xp.nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            return function(x)

    return Function()
