"""Networks that pass messages along the edges of graphs."""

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
    parameter,
    supervised,
)


def _node_classifier(
    xp: Library, draw: Draw, layers: list[Module], widths: tuple[int, ...]
) -> Network:
    """A batch is several graphs as one, and each layer is given its edges."""
    nn, degree, classes = xp.nn, draw.size(8), draw.size(20)

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers, self.head = nn.ModuleList(layers), nn.Linear(widths[-1], classes)

        def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
            for each in self.layers:
                x = each(x, sources, targets)
            return self.head(x)

    def data(rng: Rng, graphs: int, nodes: int) -> Batch:
        total = graphs * nodes
        ends = rng.integers(nodes, size=(2, graphs, degree * nodes))
        ends = (ends + nodes * np.arange(graphs)[:, None]).reshape(2, -1)
        # Each node also has an edge to itself.
        edges = (np.concatenate([each, np.arange(total)]) for each in ends)
        return normal(rng, total, widths[0]), *edges, rng.integers(classes, size=total)

    return Network(Model(), supervised(xp.F.cross_entropy), data, draw.sizes(12, 250))


def gcn(xp: Library, draw: Draw) -> Network:
    nn, widths = xp.nn, draw.widths(100, 128, 128)

    class Convolution(nn.Module):
        def __init__(self, before: int, after: int) -> None:
            super().__init__()
            self.linear = nn.Linear(before, after)

        def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
            nodes = x.shape[0]
            scale = xp.rsqrt(xp.sum_rows(xp.zeros(targets.shape) + 1, targets, nodes))
            weights = xp.take_rows(scale, sources) * xp.take_rows(scale, targets)
            messages = xp.take_rows(self.linear(x), sources) * weights[:, None]
            return xp.F.relu(xp.sum_rows(messages, targets, nodes))

    layers = [Convolution(*pair) for pair in itertools.pairwise(widths)]
    return _node_classifier(xp, draw, layers, widths)


def graph_attention(xp: Library, draw: Draw) -> Network:
    nn, heads, (features, size) = xp.nn, draw.among(4, 6, 8), draw.widths(100, 16)
    width = heads * size

    class Attention(nn.Module):
        def __init__(self, before: int) -> None:
            super().__init__()
            self.linear = nn.Linear(before, width, bias=False)
            self.ends = parameter(xp, 2, heads, size, fan_in=size)

        def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
            nodes, x = x.shape[0], self.linear(x).reshape(-1, heads, size)
            sent, received = (x * self.ends[0]).sum(2), (x * self.ends[1]).sum(2)
            scores = xp.take_rows(sent, sources) + xp.take_rows(received, targets)
            scores = xp.F.leaky_relu(scores, 0.2)
            weights = xp.exp(scores - xp.stop_gradient(scores.max()))
            weights = weights / xp.take_rows(xp.sum_rows(weights, targets, nodes), targets)
            messages = xp.take_rows(x, sources) * weights[..., None]
            return xp.F.elu(xp.sum_rows(messages, targets, nodes).reshape(-1, width))

    return _node_classifier(xp, draw, [Attention(features), Attention(width)], (features, width))


KINDS = gcn, graph_attention
