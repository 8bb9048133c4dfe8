"""The kinds of work that are timed, described apart from the libraries that run them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import numpy.typing as npt

from models import Gpt, Model


def normal(*shape: int, seed: int = 0) -> npt.NDArray[np.float32]:
    return np.random.default_rng((seed, *shape)).standard_normal(shape, dtype=np.float32)


@dataclass(frozen=True)
class Formula:
    """`function(library, *arrays())`, where the library is `burnish`, `torch` or `jax.numpy`."""

    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    dtype: str = "float32"
    compiled: bool = False

    def arrays(self) -> list[npt.NDArray[np.float32]]:
        return [normal(*shape, seed=seed) for seed, shape in enumerate(self.shapes)]

    def cost(self) -> int:
        return math.prod(self.shapes[0])

    def __str__(self) -> str:
        return " and ".join("x".join(map(str, shape)) for shape in self.shapes)


class Product(Formula):
    """A formula that multiplies two matrices."""

    @classmethod
    def of(cls, rows: int, depth: int, columns: int, dtype: str = "float32") -> "Product":
        return cls(lambda _, a, b: a @ b, ((rows, depth), (depth, columns)), dtype)

    def cost(self) -> int:
        return super().cost() * self.shapes[1][1]


@dataclass(frozen=True)
class Step:
    """Forward, cross-entropy, backward and Adam."""

    model: Model
    batch: int
    # The parameters are float32, and any other dtype is reached by autocast.
    dtype: str = "float32"
    # A small rate keeps the loss away from 0, where gradients turn subnormal and slow both sides.
    lr: float = 1e-5
    compiled = True

    def arrays(self) -> list[npt.NDArray[Any]]:
        shape = self.batch, *self.model.example
        draw = partial(np.random.default_rng(0).integers, self.model.classes)
        if isinstance(self.model, Gpt):
            return [draw(size=shape), draw(size=shape).ravel()]
        return [normal(*shape), draw(size=self.batch)]

    def cost(self) -> int:
        return self.batch * self.model.cost()

    def __str__(self) -> str:
        return f"{self.model}; batch {self.batch}"


Work = Formula | Step
