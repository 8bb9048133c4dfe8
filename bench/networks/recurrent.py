"""Recurrent networks."""

from draws import Draw
from networks.network import (
    Batch,
    Library,
    Network,
    Rng,
    language_model,
    layer,
    normal,
    supervised,
)


def lstm(xp: Library, draw: Draw) -> Network:
    """A language model of two layers."""
    nn, (words, embedded, hidden) = xp.nn, draw.widths(1000, 128, 256)
    model = nn.Sequential(
        nn.Embedding(words, embedded),
        nn.LSTM(embedded, hidden, 2, batch_first=True),
        layer(xp, lambda result: result[0]),
        nn.Linear(hidden, words),
    )
    return language_model(xp, model, words, draw.sizes(16, 40))


def gru(xp: Library, draw: Draw) -> Network:
    """A classifier that reads a series both ways."""
    nn, (features, hidden), classes = xp.nn, draw.widths(40, 128), draw.size(10)
    model = nn.Sequential(
        nn.GRU(features, hidden, batch_first=True, bidirectional=True),
        layer(xp, lambda result: result[0].mean(1)),
        nn.Linear(2 * hidden, classes),
    )

    def data(rng: Rng, batch: int, length: int) -> Batch:
        return normal(rng, batch, length, features), rng.integers(classes, size=batch)

    return Network(model, supervised(xp.F.cross_entropy), data, draw.sizes(32, 60))


KINDS = lstm, gru
