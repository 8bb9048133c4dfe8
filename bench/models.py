"""The benchmarks' models. Each is built from `layers`, which is `burnish.nn` or `torch.nn`."""

import itertools
from typing import Any


def mlp(layers: Any, widths: tuple[int, ...]) -> Any:
    parts = []
    for inputs, outputs in itertools.pairwise(widths):
        parts += [layers.Linear(inputs, outputs), layers.ReLU()]
    return layers.Sequential(*parts[:-1])


def cnn(layers: Any, channels: tuple[int, ...], side: int, kernel: int, hidden: int) -> Any:
    """Padded convolutions, each with ReLU and a 2x2 max-pool, and then an MLP."""
    parts = []
    for inputs, outputs in itertools.pairwise(channels):
        conv = layers.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
        parts += [conv, layers.ReLU(), layers.MaxPool2d(2)]
        side //= 2
    head = mlp(layers, (channels[-1] * side**2, hidden, 10))
    return layers.Sequential(*parts, layers.Flatten(), head)


def gpt(layers: Any, depth: int, width: int, heads: int, vocabulary: int, length: int) -> Any:
    """A pre-norm causal transformer. It gives a row of logits for each token of the batch."""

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


def resnet(layers: Any, widths: tuple[int, ...], classes: int) -> Any:
    """ResNet-18, for the widths 64, 128, 256 and 512."""

    def normed(inputs: int, outputs: int, kernel: int, stride: int) -> Any:
        conv = layers.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return layers.Sequential(conv, layers.BatchNorm2d(outputs))

    class Block(layers.Module):
        def __init__(self, inputs: int, outputs: int, stride: int) -> None:
            super().__init__()
            self.first = normed(inputs, outputs, 3, stride)
            self.second = normed(outputs, outputs, 3, 1)
            self.skip = layers.Identity() if stride == 1 else normed(inputs, outputs, 1, stride)

        def forward(self, x: Any) -> Any:
            relu = layers.functional.relu
            return relu(self.second(relu(self.first(x))) + self.skip(x))

    parts = [normed(3, widths[0], 7, 2), layers.ReLU(), layers.MaxPool2d(3, 2, 1)]
    for stage, (inputs, outputs) in enumerate(itertools.pairwise((widths[0], *widths))):
        parts += [Block(inputs, outputs, 2 if stage else 1), Block(outputs, outputs, 1)]
    head = layers.AdaptiveAvgPool2d(1), layers.Flatten(), layers.Linear(widths[-1], classes)
    return layers.Sequential(*parts, *head)
