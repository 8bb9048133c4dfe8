"""Networks of sound."""

import itertools

from draws import Draw
from networks.network import (
    Batch,
    Library,
    Module,
    Network,
    Rng,
    Tensor,
    classifier,
    layer,
    normal,
    per_token,
    perceptron,
    supervised,
)


def wavenet(xp: Library, draw: Draw) -> Network:
    """Gated, causal convolutions of growing dilation."""
    nn, (width, skip), kernel, levels = xp.nn, draw.widths(48, 96), draw.among(2, 3), 256

    class Block(nn.Module):
        def __init__(self, dilation: int) -> None:
            super().__init__()
            self.past = dilation * (kernel - 1)
            self.conv = nn.Conv1d(width, 2 * width, kernel, dilation=dilation)
            self.out = nn.Conv1d(width, width + skip, 1)

        def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
            y = self.conv(xp.F.pad(x, (self.past, 0)))
            y = self.out(xp.tanh(y[:, :width]) * xp.sigmoid(y[:, width:]))
            return x + y[:, :width], y[:, width:]

    class WaveNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.stem = nn.Conv1d(1, width, 1)
            self.blocks = nn.ModuleList([Block(2**at) for at in range(6)])
            self.head = nn.Sequential(nn.ReLU(), nn.Conv1d(skip, levels, 1))

        def forward(self, x: Tensor) -> Tensor:
            x, total = self.stem(x), 0
            for block in self.blocks:
                x, part = block(x)
                total = total + part
            return self.head(total)

    def data(rng: Rng, batch: int, length: int) -> Batch:
        return normal(rng, batch, 1, length), rng.integers(levels, size=(batch, length))

    return Network(WaveNet(), supervised(xp.F.cross_entropy), data, (4, draw.size(800)))


def keyword_spotter(xp: Library, draw: Draw) -> Network:
    """A classifier of raw waveforms, with a long first kernel."""
    nn, widths, classes = xp.nn, draw.widths(32, 64, 64, 128), draw.size(35)
    layers = []
    for at, (before, after) in enumerate(itertools.pairwise((1, *widths))):
        conv = nn.Conv1d(before, after, 3, padding=1) if at else nn.Conv1d(1, after, 80, 4)
        layers += conv, nn.BatchNorm1d(after), nn.ReLU(), nn.MaxPool1d(4)
    model = nn.Sequential(*layers, layer(xp, lambda x: x.mean(2)), nn.Linear(widths[-1], classes))
    return classifier(xp, model, 1, classes, draw.sizes(16, 8000))


def conformer(xp: Library, draw: Draw) -> Network:
    nn, (heads, size), bands, letters = xp.nn, draw.heads(160), 80, draw.size(64)
    width, kernel = heads * size, draw.among(15, 31)

    def feed_forward() -> Module:
        mlp = perceptron(xp, (width, 4 * width, width), nn.SiLU)
        return nn.Sequential(nn.LayerNorm(width), mlp)

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.last = feed_forward(), feed_forward()
            self.norms = nn.ModuleList([nn.LayerNorm(width) for _ in range(3)])
            self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
            self.conv = nn.Sequential(
                *(nn.Conv1d(width, 2 * width, 1), nn.GLU(1)),
                nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width),
                *(nn.BatchNorm1d(width), nn.SiLU(), nn.Conv1d(width, width, 1)),
            )

        def forward(self, x: Tensor) -> Tensor:
            x = x + 0.5 * self.first(x)
            y = self.norms[0](x)
            x = x + self.attention(y, y, y, need_weights=False)[0]
            x = x + self.conv(self.norms[1](x).swapaxes(1, 2)).swapaxes(1, 2)
            return self.norms[2](x + 0.5 * self.last(x))

    def data(rng: Rng, batch: int, frames: int) -> Batch:
        return normal(rng, batch, frames, bands), rng.integers(letters, size=(batch, frames))

    model = nn.Sequential(nn.Linear(bands, width), Block(), Block(), nn.Linear(width, letters))
    return Network(model, per_token(xp), data, (4, draw.size(120)))


KINDS = wavenet, keyword_spotter, conformer
