"""Classifiers of images."""

import itertools
from dataclasses import replace
from functools import partial

from draws import Draw
from networks.network import (
    Library,
    Module,
    Network,
    Tensor,
    classifier,
    layer,
    parameter,
    perceptron,
    residual,
)


def _normed(
    xp: Library, before: int, after: int, kernel: int, stride: int = 1, groups: int = 1
) -> Module:
    conv = xp.nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)
    return xp.nn.Sequential(conv, xp.nn.BatchNorm2d(after))


def _pooled(xp: Library, draw: Draw, layers: list[Module], width: int, *sizes: int) -> Network:
    nn, classes = xp.nn, draw.size(100)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)
    return classifier(xp, nn.Sequential(*layers, *head), 3, classes, draw.sizes(*sizes))


def vgg(xp: Library, draw: Draw) -> Network:
    nn, widths, layers = xp.nn, draw.widths(32, 64, 128), []
    for before, after in itertools.pairwise((3, *widths)):
        layers += nn.Conv2d(before, after, 3, padding=1), nn.ReLU()
        layers += nn.Conv2d(after, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    return _pooled(xp, draw, layers, widths[-1], 16, 36, 36)


def resnet(xp: Library, draw: Draw) -> Network:
    nn, widths = xp.nn, draw.widths(32, 64, 128, 256)
    layers = [_normed(xp, 3, widths[0], 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    for at, (before, after) in enumerate(itertools.pairwise((widths[0], *widths))):
        first = _normed(xp, before, after, 3, 2 if at else 1)
        body = first, nn.ReLU(), _normed(xp, after, after, 3)
        shortcut = _normed(xp, before, after, 1, 2) if at else None
        layers += residual(xp, *body, shortcut=shortcut), nn.ReLU()
    return _pooled(xp, draw, layers, widths[-1], 10, 112, 112)


def resnext(xp: Library, draw: Draw) -> Network:
    """Bottlenecks around grouped convolutions."""
    nn, groups, before = xp.nn, draw.among(8, 16), draw.width(64)
    layers = [_normed(xp, 3, before, 3, 2), nn.ReLU()]
    for width, stride in ((128, 1), (256, 2), (256, 1)):
        inner, after = groups * draw.size(width / 2 / groups), draw.width(width)
        body = _normed(xp, before, inner, 1), nn.ReLU()
        body += _normed(xp, inner, inner, 3, stride, groups), nn.ReLU()
        body += (_normed(xp, inner, after, 1),)
        shortcut = _normed(xp, before, after, 1, stride)
        layers += residual(xp, *body, shortcut=shortcut), nn.ReLU()
        before = after
    return _pooled(xp, draw, layers, before, 8, 48, 48)


def mobilenet(xp: Library, draw: Draw) -> Network:
    """Inverted residuals around depthwise convolutions."""
    nn, widths = xp.nn, draw.widths(16, 24, 40, 80)

    def block(before: int, after: int, stride: int) -> list[Module]:
        inner = 4 * before
        depthwise = _normed(xp, inner, inner, 3, stride, inner)
        expand, project = _normed(xp, before, inner, 1), _normed(xp, inner, after, 1)
        return [expand, nn.ReLU6(), depthwise, nn.ReLU6(), project]

    layers = [_normed(xp, 3, widths[0], 3, 2), nn.ReLU6()]
    for before, after in itertools.pairwise(widths):
        layers += *block(before, after, 2), residual(xp, *block(after, after, 1))
    return _pooled(xp, draw, layers, widths[-1], 8, 96, 96)


def efficientnet(xp: Library, draw: Draw) -> Network:
    """Depthwise kernels of 5, with SiLU and squeeze-and-excitation."""
    nn, widths = xp.nn, draw.widths(24, 40, 80)

    class Excite(nn.Module):
        def __init__(self, width: int) -> None:
            super().__init__()
            self.down, self.up = nn.Conv2d(width, width // 16, 1), nn.Conv2d(width // 16, width, 1)

        def forward(self, x: Tensor) -> Tensor:
            return x * xp.sigmoid(self.up(xp.F.silu(self.down(xp.F.adaptive_avg_pool2d(x, 1)))))

    def block(before: int, after: int, stride: int) -> list[Module]:
        inner = 4 * before
        depthwise = _normed(xp, inner, inner, 5, stride, inner)
        expand, project = _normed(xp, before, inner, 1), _normed(xp, inner, after, 1)
        return [expand, nn.SiLU(), depthwise, nn.SiLU(), Excite(inner), project]

    layers = [_normed(xp, 3, widths[0], 3, 2), nn.SiLU()]
    for before, after in itertools.pairwise(widths):
        layers += *block(before, after, 2), residual(xp, *block(after, after, 1))
    return _pooled(xp, draw, layers, widths[-1], 8, 64, 64)


def densenet(xp: Library, draw: Draw) -> Network:
    """Each layer's result is joined to its input."""
    nn, (width, growth) = xp.nn, draw.widths(48, 24)

    class Grow(nn.Module):
        def __init__(self, width: int) -> None:
            super().__init__()
            self.body = nn.Sequential(
                *(nn.BatchNorm2d(width), nn.ReLU(), _normed(xp, width, 4 * growth, 1), nn.ReLU()),
                nn.Conv2d(4 * growth, growth, 3, padding=1, bias=False),
            )

        def forward(self, x: Tensor) -> Tensor:
            return xp.concat([x, self.body(x)], 1)

    layers = [nn.Conv2d(3, width, 3, 2, 1)]
    for _ in range(2):
        layers += (Grow(width + at * growth) for at in range(3))
        joined = width + 3 * growth
        width = joined // 2
        layers += nn.BatchNorm2d(joined), nn.ReLU(), nn.Conv2d(joined, width, 1), nn.AvgPool2d(2)
    return _pooled(xp, draw, layers, width, 8, 48, 48)


def convnext(xp: Library, draw: Draw) -> Network:
    nn, (narrow, wide) = xp.nn, draw.widths(64, 128)

    class Block(nn.Module):
        def __init__(self, width: int) -> None:
            super().__init__()
            self.mix = nn.Conv2d(width, width, 7, padding=3, groups=width)
            self.norm = nn.LayerNorm(width)
            self.mlp = perceptron(xp, (width, 4 * width, width), nn.GELU)
            self.scale = parameter(xp, width, fan_in=4)

        def forward(self, x: Tensor) -> Tensor:
            y = self.mlp(self.norm(xp.permute(self.mix(x), (0, 2, 3, 1))))
            return x + xp.permute(self.scale * y, (0, 3, 1, 2))

    layers = [nn.Conv2d(3, narrow, 4, 4), Block(narrow), Block(narrow)]
    layers += nn.Conv2d(narrow, wide, 2, 2), Block(wide), Block(wide)
    return _pooled(xp, draw, layers, wide, 8, 80, 80)


def _patches(xp: Library, draw: Draw, layers: list[Module], width: int, across: int) -> Network:
    """The layers get a row for each patch. Their weights fix the side of an image."""
    nn, classes, patch = xp.nn, draw.size(100), draw.among(4, 8, 16)
    model = nn.Sequential(
        *(nn.Conv2d(3, width, patch, patch), nn.Flatten(2), layer(xp, lambda x: x.swapaxes(1, 2))),
        *(*layers, nn.LayerNorm(width), layer(xp, lambda x: x.mean(1)), nn.Linear(width, classes)),
    )
    network = classifier(xp, model, 3, classes, (draw.size(12),))
    side = across * patch
    return replace(network, data=lambda rng, batch: network.data(rng, batch, side, side))


def vit(xp: Library, draw: Draw) -> Network:
    nn, (heads, size), across = xp.nn, draw.heads(192), draw.among(7, 8, 9)
    width, options = heads * size, {"batch_first": True, "norm_first": True}

    class Positions(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.table = parameter(xp, across**2, width, fan_in=width)

        def forward(self, x: Tensor) -> Tensor:
            return x + self.table

    block = partial(nn.TransformerEncoderLayer, width, heads, 4 * width, 0.0, "gelu", **options)
    return _patches(xp, draw, [Positions(), block(), block()], width, across)


def mixer(xp: Library, draw: Draw) -> Network:
    nn, (width, tokens, channels), across = xp.nn, draw.widths(192, 96, 768), draw.among(7, 8, 9)
    swap, layers = partial(layer, xp, lambda x: x.swapaxes(1, 2)), []
    for _ in range(3):
        over_tokens = perceptron(xp, (across**2, tokens, across**2), nn.GELU)
        over_channels = perceptron(xp, (width, channels, width), nn.GELU)
        layers.append(residual(xp, nn.LayerNorm(width), swap(), over_tokens, swap()))
        layers.append(residual(xp, nn.LayerNorm(width), over_channels))
    return _patches(xp, draw, layers, width, across)


KINDS = vgg, resnet, resnext, mobilenet, efficientnet, densenet, convnext, vit, mixer
