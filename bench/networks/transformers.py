"""Transformers of text."""

from functools import partial

import numpy as np

from draws import Draw
from networks.network import (
    Batch,
    Library,
    Module,
    Network,
    Rng,
    Tensor,
    language_model,
    parameter,
    perceptron,
    residual,
    supervised,
)

# The most tokens in a sequence.
CONTEXT = 512


def _embedding(xp: Library, words: int, width: int) -> Module:
    class Embedding(xp.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.words = xp.nn.Embedding(words, width)
            self.places = xp.nn.Embedding(CONTEXT, width)

        def forward(self, ids: Tensor) -> Tensor:
            return self.words(ids) + self.places(xp.arange(ids.shape[1]))

    return Embedding()


def _causal_attention(xp: Library, heads: int, size: int) -> Module:
    nn, width = xp.nn, heads * size

    class Attention(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

        def forward(self, x: Tensor) -> Tensor:
            qkv = self.qkv(x).reshape(*x.shape[:2], 3, heads, size)
            q, k, v = xp.permute(qkv, (2, 0, 3, 1, 4))
            y = xp.F.scaled_dot_product_attention(q, k, v, is_causal=True)
            return self.out(y.swapaxes(1, 2).reshape(x.shape))

    return residual(xp, nn.LayerNorm(width), Attention())


def gpt(xp: Library, draw: Draw) -> Network:
    nn, (heads, size), words = xp.nn, draw.heads(224), draw.width(1000)
    width = heads * size
    layers = [_embedding(xp, words, width)]
    for _ in range(2):
        mlp = perceptron(xp, (width, 4 * width, width), partial(nn.GELU, "tanh"))
        layers += _causal_attention(xp, heads, size), residual(xp, nn.LayerNorm(width), mlp)
    model = nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, words, bias=False))
    return language_model(xp, model, words, (3, draw.width(200)))


def llama(xp: Library, draw: Draw) -> Network:
    """RMS norms, rotary positions, SwiGLU, and two heads of queries for each of keys."""
    nn, (shared, size), words = xp.nn, draw.heads(128), draw.width(1000)
    width, half, linear = 2 * shared * size, size // 2, partial(nn.Linear, bias=False)
    hidden = draw.width(8 * width // 3)
    angles = np.outer(np.arange(CONTEXT), 1e4 ** -(np.arange(size) % half / half))

    class Attention(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.q, self.out = linear(width, width), linear(width, width)
            self.k, self.v = linear(width, width // 2), linear(width, width // 2)
            self.register_buffer("cos", xp.asarray(np.cos(angles).astype(np.float32)))
            self.register_buffer("sin", xp.asarray(np.sin(angles).astype(np.float32)))

        def rotate(self, x: Tensor) -> Tensor:
            turned, length = xp.concat([-x[..., half:], x[..., :half]], -1), x.shape[2]
            return x * self.cos[:length] + turned * self.sin[:length]

        def forward(self, x: Tensor) -> Tensor:
            shape = *x.shape[:2], -1, size
            q, k, v = (f(x).reshape(shape).swapaxes(1, 2) for f in (self.q, self.k, self.v))
            y = xp.grouped_attention(self.rotate(q), self.rotate(k), v)
            return self.out(y.swapaxes(1, 2).reshape(x.shape))

    class SwiGlu(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.gate, self.up = linear(width, hidden), linear(width, hidden)
            self.down = linear(hidden, width)

        def forward(self, x: Tensor) -> Tensor:
            return self.down(xp.F.silu(self.gate(x)) * self.up(x))

    class RmsNorm(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight = nn.Parameter(xp.zeros(width) + 1)

        def forward(self, x: Tensor) -> Tensor:
            return x * xp.rsqrt((x**2).mean(-1)[..., None] + 1e-6) * self.weight

    blocks = (residual(xp, RmsNorm(), part()) for part in (Attention, SwiGlu) * 2)
    model = nn.Sequential(nn.Embedding(words, width), *blocks, RmsNorm(), linear(width, words))
    return language_model(xp, model, words, (4, draw.width(128)))


def bert(xp: Library, draw: Draw) -> Network:
    """A classifier of padded sentences, with dropout in its attention too."""
    nn, (heads, size), words, classes = xp.nn, draw.heads(224), draw.width(4000), draw.size(4)
    width = heads * size
    block = partial(nn.TransformerEncoderLayer, width, heads, 4 * width, 0.1, "gelu")

    class Bert(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding = nn.Sequential(_embedding(xp, words, width), nn.LayerNorm(width))
            self.blocks = nn.ModuleList([block(batch_first=True) for _ in range(2)])
            self.head = perceptron(xp, (width, width, classes), nn.Tanh)

        def forward(self, ids: Tensor) -> Tensor:
            x, padding = self.embedding(ids), ids == 0
            for each in self.blocks:
                x = each(x, src_key_padding_mask=padding)
            return self.head(x[:, 0])

    def data(rng: Rng, batch: int, length: int) -> Batch:
        real = np.arange(length) <= rng.integers(length // 2, length, (batch, 1))
        return rng.integers(1, words, (batch, length)) * real, rng.integers(classes, size=batch)

    return Network(Bert(), supervised(xp.F.cross_entropy), data, draw.sizes(6, 80), random=True)


def translator(xp: Library, draw: Draw) -> Network:
    """An encoder and a decoder that attends to it, with smoothed labels."""
    nn, (heads, size), words = xp.nn, draw.heads(192), draw.width(2000)
    width = heads * size
    options = {"dim_feedforward": 4 * width, "dropout": 0.0, "batch_first": True}

    class Translator(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embedding, self.head = _embedding(xp, words, width), nn.Linear(width, words)
            self.encoder = nn.TransformerEncoderLayer(width, heads, **options)
            self.decoder = nn.TransformerDecoderLayer(width, heads, **options)

        def forward(self, source: Tensor, target: Tensor) -> Tensor:
            memory, places = self.encoder(self.embedding(source)), xp.arange(target.shape[1])
            y = self.decoder(self.embedding(target), memory, tgt_mask=places[:, None] < places)
            return self.head(y).reshape(-1, words)

    def data(rng: Rng, batch: int, source: int, target: int) -> Batch:
        shapes = (batch, source), (batch, target), batch * target
        return tuple(rng.integers(words, size=shape) for shape in shapes)

    loss = supervised(partial(xp.F.cross_entropy, label_smoothing=0.1))
    return Network(Translator(), loss, data, draw.sizes(16, 32, 32))


def experts(xp: Library, draw: Draw) -> Network:
    """Each token goes to two experts, which drop those beyond their capacity."""
    nn, (heads, size), (words, hidden) = xp.nn, draw.heads(160), draw.widths(1000, 320)
    width, count = heads * size, draw.size(8)

    class Experts(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.router = nn.Linear(width, count)
            self.up = parameter(xp, count, width, hidden, fan_in=width)
            self.down = parameter(xp, count, hidden, width, fan_in=hidden)

        def forward(self, x: Tensor) -> Tensor:
            tokens = x.reshape(-1, width)
            capacity = 5 * tokens.shape[0] // (2 * count) + 1
            scores, chosen = xp.topk(self.router(tokens), 2)
            chosen = chosen.reshape(-1)
            picks = xp.F.one_hot(chosen, count)
            place = (picks.cumsum(0) * picks).sum(1) - 1
            fits, slot = place < capacity, chosen * capacity + place % capacity
            sent = xp.take_rows(tokens, xp.arange(chosen.shape[0]) // 2) * fits[:, None]
            y = xp.sum_rows(sent, slot, count * capacity).reshape(count, -1, width)
            y = (xp.F.gelu(y @ self.up) @ self.down).reshape(-1, width)
            gates = xp.F.softmax(scores, -1).reshape(-1) * fits
            y = xp.take_rows(y, slot) * gates[:, None]
            return y.reshape(-1, 2, width).sum(1).reshape(x.shape)

    layers = [_embedding(xp, words, width)]
    for _ in range(2):
        layers += _causal_attention(xp, heads, size), residual(xp, nn.LayerNorm(width), Experts())
    model = nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, words))
    return language_model(xp, model, words, draw.sizes(8, 72))


KINDS = gpt, llama, bert, translator, experts
