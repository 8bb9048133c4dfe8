"""Networks of embedding tables: tabular data, recommenders and word vectors."""

import itertools

import numpy as np

from draws import Draw
from networks.network import (
    Batch,
    Library,
    Module,
    Network,
    Rng,
    Tensor,
    normal,
    perceptron,
    supervised,
)


def _lookups(tables: Module, ids: Tensor) -> list[Tensor]:
    return [table(ids[:, at]) for at, table in enumerate(tables)]


def tabular(xp: Library, draw: Draw) -> Network:
    nn, numbers, hidden = xp.nn, draw.size(14), draw.widths(400, 200)
    levels = draw.sizes(4, 7, 12, 30, 50, 200, 1000, 3000)
    widths = [round(1.6 * count**0.45) for count in levels]

    class Tabular(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tables = nn.ModuleList(list(map(nn.Embedding, levels, widths)))
            self.norm, layers = nn.BatchNorm1d(numbers), []
            for before, after in itertools.pairwise((numbers + sum(widths), *hidden)):
                layers += nn.Linear(before, after), nn.ReLU(), nn.BatchNorm1d(after)
                layers.append(nn.Dropout(0.1))
            self.body = nn.Sequential(*layers, nn.Linear(hidden[-1], 1))

        def forward(self, x: Tensor, ids: Tensor) -> Tensor:
            return self.body(xp.concat([self.norm(x), *_lookups(self.tables, ids)], 1))

    def data(rng: Rng, batch: int) -> Batch:
        ids = rng.integers(levels, size=(batch, len(levels)))
        return normal(rng, batch, numbers), ids, normal(rng, batch, 1)

    return Network(Tabular(), supervised(xp.F.mse_loss), data, (draw.width(512),), random=True)


def dlrm(xp: Library, draw: Draw) -> Network:
    """A recommender: large tables, and the dot products of each pair of their rows."""
    nn, numbers, width = xp.nn, draw.size(13), draw.width(32)
    levels = draw.sizes(60000, 30000, 10000, 10000, 3000, 1000, 1000, 300, 100, 30)
    bottom, top, fields = draw.widths(256, 64), draw.widths(512, 256), len(levels) + 1
    pairs = np.flatnonzero(np.tri(fields, k=-1))

    class Dlrm(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tables = nn.ModuleList([nn.Embedding(count, width) for count in levels])
            self.bottom = perceptron(xp, (numbers, *bottom, width), nn.ReLU)
            self.top = perceptron(xp, (width + len(pairs), *top, 1), nn.ReLU)
            self.register_buffer("pairs", xp.asarray(pairs))

        def forward(self, x: Tensor, ids: Tensor) -> Tensor:
            x = self.bottom(x)
            rows = xp.stack([x, *_lookups(self.tables, ids)], 1)
            products = (rows @ rows.swapaxes(1, 2)).reshape(-1, fields**2)
            return self.top(xp.concat([x, products[:, self.pairs]], 1))

    def data(rng: Rng, batch: int) -> Batch:
        ids = rng.integers(levels, size=(batch, len(levels)))
        return normal(rng, batch, numbers), ids, rng.integers(2, size=(batch, 1)).astype("f4")

    loss = supervised(xp.F.binary_cross_entropy_with_logits)
    return Network(Dlrm(), loss, data, (draw.width(1024),))


def word2vec(xp: Library, draw: Draw) -> Network:
    """Skip-grams with negative samples. A batch touches few of the tables' rows."""
    nn, (words, width), samples = xp.nn, draw.widths(50000, 64), draw.size(6)

    class SkipGram(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.centres, self.contexts = nn.Embedding(words, width), nn.Embedding(words, width)

        def forward(self, centre: Tensor, contexts: Tensor) -> Tensor:
            return (self.contexts(contexts) * self.centres(centre)).sum(2) / width**0.5

    def data(rng: Rng, batch: int) -> Batch:
        signs = np.tile(np.float32([1] + [-1] * (samples - 1)), (batch, 1))
        return *(rng.integers(words, size=(batch, count)) for count in (1, samples)), signs

    loss = supervised(lambda scores, signs: -xp.F.logsigmoid(signs * scores).sum())
    return Network(SkipGram(), loss, data, (draw.width(1024),), sparse=True)


KINDS = tabular, dlrm, word2vec
