"""The benchmarks' models, by their sizes. `build` takes `burnish.nn` or `torch.nn`.

`example` is the shape of one input. `cost` is the multiply-adds of its forward pass.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


def _joined(numbers: Iterable[int], sign: str = "-") -> str:
    return sign.join(map(str, numbers))


def _side_after(side: int, kernel: int, stride: int = 1) -> int:
    """Of a window that is padded by `kernel // 2`."""
    return (side - kernel % 2) // stride + 1


@dataclass(frozen=True)
class Mlp:
    widths: tuple[int, ...]

    @property
    def example(self) -> tuple[int, ...]:
        return self.widths[:1]

    @property
    def classes(self) -> int:
        return self.widths[-1]

    def cost(self) -> int:
        return sum(inputs * outputs for inputs, outputs in itertools.pairwise(self.widths))

    def build(self, layers: Any) -> Any:
        parts = []
        for inputs, outputs in itertools.pairwise(self.widths):
            parts += [layers.Linear(inputs, outputs), layers.ReLU()]
        return layers.Sequential(*parts[:-1])

    def __str__(self) -> str:
        return _joined(self.widths)


@dataclass(frozen=True)
class Cnn:
    """Padded convolutions, each with ReLU and a 2x2 max-pool, and then an MLP."""

    side: int
    channels: tuple[int, ...]
    kernels: tuple[int, ...]
    hidden: int
    classes: int

    @property
    def example(self) -> tuple[int, ...]:
        return self.channels[0], self.side, self.side

    def _convolutions(self) -> Iterator[tuple[int, int, int, int]]:
        """Yield the channels in and out, the kernel, and the side of the result."""
        side = self.side
        for pair, kernel in zip(itertools.pairwise(self.channels), self.kernels, strict=True):
            side = _side_after(side, kernel)
            yield *pair, kernel, side
            side //= 2

    def _head(self) -> Mlp:
        *_, (_, channels, _, side) = self._convolutions()
        return Mlp((channels * (side // 2) ** 2, self.hidden, self.classes))

    def cost(self) -> int:
        costs = (a * b * (kernel * side) ** 2 for a, b, kernel, side in self._convolutions())
        return sum(costs) + self._head().cost()

    def build(self, layers: Any) -> Any:
        parts = []
        for inputs, outputs, kernel, _ in self._convolutions():
            conv = layers.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
            parts += [conv, layers.ReLU(), layers.MaxPool2d(2)]
        return layers.Sequential(*parts, layers.Flatten(), self._head().build(layers))

    def __str__(self) -> str:
        each = (f"{kernel}x{kernel} to {size}" for _, size, kernel, _ in self._convolutions())
        return f"{_joined(self.example, 'x')}, {', '.join(each)}, then {self._head()}"


@dataclass(frozen=True)
class Gpt:
    """A pre-norm causal transformer. It gives a row of logits for each token of the batch."""

    depth: int
    heads: int
    head_size: int
    classes: int
    length: int

    @property
    def example(self) -> tuple[int, ...]:
        return (self.length,)

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    def cost(self) -> int:
        block = 12 * self.width + 2 * self.length
        return self.length * self.width * (self.depth * block + self.classes)

    def build(self, layers: Any) -> Any:
        return _gpt(layers, self.depth, self.width, self.heads, self.classes, self.length)

    def __str__(self) -> str:
        blocks = (
            f"{self.depth} layers of width {self.width}, {self.heads} heads of {self.head_size}"
        )
        return f"{blocks}, vocabulary {self.classes}, length {self.length}"


@dataclass(frozen=True)
class ResNet:
    """Stages of basic blocks. Each stage but the first halves the side."""

    side: int
    stem_kernel: int
    widths: tuple[int, ...]
    blocks: tuple[int, ...]
    kernels: tuple[int, ...]
    classes: int

    @property
    def example(self) -> tuple[int, ...]:
        return 3, self.side, self.side

    def _blocks(self) -> Iterator[tuple[int, int, int, int]]:
        """Yield the channels in and out, the kernel and the stride."""
        inputs, stages = self.widths[0], zip(self.widths, self.blocks, self.kernels, strict=True)
        for stage, (width, count, kernel) in enumerate(stages):
            for block in range(count):
                yield inputs, width, kernel, 2 if stage and not block else 1
                inputs = width

    def cost(self) -> int:
        side = _side_after(self.side, self.stem_kernel, 2)
        total = 3 * self.widths[0] * (self.stem_kernel * side) ** 2
        side = _side_after(side, 3, 2)
        for inputs, outputs, kernel, stride in self._blocks():
            side = _side_after(side, kernel, stride)
            total += side**2 * outputs * ((inputs + outputs) * kernel**2 + inputs * (stride > 1))
        return total + self.widths[-1] * self.classes

    def build(self, layers: Any) -> Any:
        def normed(inputs: int, outputs: int, kernel: int, stride: int) -> Any:
            conv = layers.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
            return layers.Sequential(conv, layers.BatchNorm2d(outputs))

        class Block(layers.Module):
            def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
                super().__init__()
                self.first = normed(inputs, outputs, kernel, stride)
                self.second = normed(outputs, outputs, kernel, 1)
                self.skip = layers.Identity() if stride == 1 else normed(inputs, outputs, 1, stride)

            def forward(self, x: Any) -> Any:
                relu = layers.functional.relu
                return relu(self.second(relu(self.first(x))) + self.skip(x))

        return layers.Sequential(
            normed(3, self.widths[0], self.stem_kernel, 2),
            layers.ReLU(),
            layers.MaxPool2d(3, 2, 1),
            *(Block(*sizes) for sizes in self._blocks()),
            layers.AdaptiveAvgPool2d(1),
            layers.Flatten(),
            layers.Linear(self.widths[-1], self.classes),
        )

    def __str__(self) -> str:
        stem = f"{_joined(self.example, 'x')}, {self.stem_kernel}x{self.stem_kernel} stem"
        stages = f"widths {_joined(self.widths)}, blocks {_joined(self.blocks)}"
        return f"{stem}, {stages}, kernels {_joined(self.kernels)}, {self.classes} classes"


Model = Mlp | Cnn | Gpt | ResNet


def _gpt(layers: Any, depth: int, width: int, heads: int, vocabulary: int, length: int) -> Any:
    class Block(layers.Module):
        def __init__(self) -> None:
            super().__init__()
            self.mix_norm, self.mlp_norm = layers.LayerNorm(width), layers.LayerNorm(width)
            self.qkv, self.merge = layers.Linear(width, 3 * width), layers.Linear(width, width)
            self.up, self.down = layers.Linear(width, 4 * width), layers.Linear(4 * width, width)

        def forward(self, x: Any) -> Any:
            qkv = self.qkv(self.mix_norm(x))
            # PyTorch differentiates its own `split` faster than three slices.
            parts = qkv.chunk(3, -1) if hasattr(qkv, "chunk") else _thirds(qkv)
            q, k, v = (y.reshape(len(x), length, heads, -1).swapaxes(1, 2) for y in parts)
            mixed = layers.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.merge(mixed.swapaxes(1, 2).reshape(x.shape))
            return x + self.down(layers.functional.gelu(self.up(self.mlp_norm(x))))

    class Transformer(layers.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = layers.Embedding(vocabulary, width)
            self.places = layers.Embedding(length, width)
            self.blocks = layers.Sequential(*[Block() for _ in range(depth)])
            self.norm = layers.LayerNorm(width)
            self.head = layers.Linear(width, vocabulary, bias=False)

        def forward(self, tokens: Any) -> Any:
            x = self.blocks(self.tokens(tokens) + self.places.weight)
            return self.head(self.norm(x)).reshape(-1, vocabulary)

    return Transformer()


def _thirds(x: Any) -> list[Any]:
    width = x.shape[-1] // 3
    return [x[..., start : start + width] for start in (0, width, 2 * width)]
