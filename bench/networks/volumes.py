"""Networks of things in three dimensions: voxels, points and rays."""

import itertools

import numpy as np

from draws import Draw
from networks.network import (
    Batch,
    Library,
    Network,
    Rng,
    Tensor,
    classifier,
    layer,
    normal,
    perceptron,
    supervised,
)


def voxels(xp: Library, draw: Draw) -> Network:
    nn, widths, classes, layers = xp.nn, draw.widths(16, 32, 64), draw.size(10), []
    for before, after in itertools.pairwise((1, *widths)):
        conv = nn.Conv3d(before, after, 3, padding=1)
        layers += conv, nn.BatchNorm3d(after), nn.ReLU(), nn.MaxPool3d(2)
    head = nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(widths[-1], classes)
    return classifier(xp, nn.Sequential(*layers, *head), 1, classes, (4, *draw.sizes(22, 28, 28)))


def pointnet(xp: Library, draw: Draw) -> Network:
    nn, widths, classes, layers = xp.nn, draw.widths(64, 128, 256), draw.size(40), []
    for before, after in itertools.pairwise((3, *widths)):
        layers += nn.Conv1d(before, after, 1), nn.BatchNorm1d(after), nn.ReLU()
    head = perceptron(xp, (widths[-1], draw.width(128), classes), nn.ReLU)
    model = nn.Sequential(*layers, layer(xp, lambda x: xp.amax(x, axis=2)), head)
    return classifier(xp, model, 3, classes, draw.sizes(12, 700))


def nerf(xp: Library, draw: Draw) -> Network:
    """A radiance field, rendered along rays."""
    nn, width, octaves = xp.nn, draw.width(128), draw.among(6, 8, 10)

    class Field(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("rates", xp.asarray(2 ** np.arange(octaves, dtype=np.float32)))
            self.first = perceptron(xp, (6 * octaves, width, width, width), nn.ReLU)
            self.second = perceptron(xp, (width + 6 * octaves, width, 4), nn.ReLU)

        def forward(self, points: Tensor) -> Tensor:
            angles = (points[..., None] * self.rates).reshape(*points.shape[:2], 3 * octaves)
            code = xp.concat([xp.sin(angles), xp.cos(angles)], -1)
            out = self.second(xp.concat([xp.F.relu(self.first(code)), code], -1))
            depth = 0.05 * xp.F.softplus(out[..., 3])
            weights = xp.exp(depth - depth.cumsum(1)) * (1 - xp.exp(-depth))
            return (weights[..., None] * xp.sigmoid(out[..., :3])).sum(1)

    def data(rng: Rng, rays: int, samples: int) -> Batch:
        return normal(rng, rays, samples, 3), rng.random((rays, 3), np.float32)

    return Network(Field(), supervised(xp.F.mse_loss), data, draw.sizes(160, 48))


KINDS = voxels, pointnet, nerf
