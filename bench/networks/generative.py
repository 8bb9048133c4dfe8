"""Networks that make images."""

import itertools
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
    layer,
    normal,
    residual,
    supervised,
)


def unet(xp: Library, draw: Draw) -> Network:
    """The denoiser of a diffusion model."""
    nn, groups, time = xp.nn, 8, draw.width(64)
    a, b, c = (groups * draw.size(width / groups) for width in (32, 64, 96))

    def normed(before: int, after: int) -> Module:
        conv = nn.Conv2d(before, after, 3, padding=1)
        return nn.Sequential(nn.GroupNorm(groups, before), nn.SiLU(), conv)

    class Block(nn.Module):
        def __init__(self, before: int, after: int) -> None:
            super().__init__()
            self.first, self.second = normed(before, after), normed(after, after)
            self.time = nn.Linear(time, after)
            self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

        def forward(self, x: Tensor, t: Tensor) -> Tensor:
            return self.skip(x) + self.second(self.first(x) + self.time(t)[:, :, None, None])

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.time = nn.Sequential(nn.Linear(1, time), nn.SiLU())
            self.stem, self.head = nn.Conv2d(3, a, 3, padding=1), normed(a, 3)
            self.down = nn.ModuleList([Block(a, a), Block(a, b)])
            self.middle = Block(b, c)
            self.up = nn.ModuleList([Block(c + b, b), Block(b + a, a)])

        def forward(self, x: Tensor, t: Tensor) -> Tensor:
            x, t, skips = self.stem(x), self.time(t), []
            for block in self.down:
                skips.append(block(x, t))
                x = xp.F.avg_pool2d(skips[-1], 2)
            x = self.middle(x, t)
            for block in self.up:
                x = block(xp.concat([xp.F.interpolate(x, scale_factor=2.0), skips.pop()], 1), t)
            return self.head(x)

    def data(rng: Rng, batch: int, rows: int, columns: int) -> Batch:
        image, noise = normal(rng, 2, batch, 3, 4 * rows, 4 * columns)
        return image, normal(rng, batch, 1), noise

    return Network(UNet(), supervised(xp.F.mse_loss), data, draw.sizes(6, 8, 8))


def dcgan(xp: Library, draw: Draw) -> Network:
    """The generator, which is transposed convolutions."""
    nn, (code, *widths) = xp.nn, draw.widths(100, 256, 128, 64)
    layers = []
    for at, (before, after) in enumerate(itertools.pairwise((code, *widths))):
        conv = nn.ConvTranspose2d(before, after, 4, *((2, 1) if at else (1, 0)), bias=False)
        layers += conv, nn.BatchNorm2d(after), nn.ReLU()
    model = nn.Sequential(*layers, nn.ConvTranspose2d(widths[-1], 3, 4, 2, 1), nn.Tanh())

    def data(rng: Rng, batch: int) -> Batch:
        return normal(rng, batch, code, 1, 1), normal(rng, batch, 3, 32, 32)

    return Network(model, supervised(xp.F.mse_loss), data, (draw.size(32),))


def vae(xp: Library, draw: Draw) -> Network:
    nn, (a, b, code) = xp.nn, draw.widths(32, 64, 32)

    class Vae(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = nn.Sequential(
                *(nn.Conv2d(1, a, 4, 2, 1), nn.LeakyReLU(0.2)),
                *(nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU(0.2)),
                *(nn.Flatten(), nn.Linear(b * 7 * 7, 2 * code)),
            )
            self.decoder = nn.Sequential(
                *(nn.Linear(code, b * 7 * 7), nn.ReLU(), nn.Unflatten(1, (b, 7, 7))),
                *(nn.ConvTranspose2d(b, a, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(a, 1, 4, 2, 1)),
            )

        def forward(self, x: Tensor) -> Tensor:
            return self.decoder(self.encoder(x)[:, :code])

    def loss(model: Module, x: Tensor, target: Tensor) -> Tensor:
        moments = model.encoder(x)
        mean, log_var = moments[:, :code], moments[:, code:]
        z = mean + xp.exp(0.5 * log_var) * xp.normal_like(mean) if model.training else mean
        divergence = 0.5 * (mean**2 + xp.exp(log_var) - 1 - log_var).mean()
        return xp.F.binary_cross_entropy_with_logits(model.decoder(z), target) + divergence

    def data(rng: Rng, batch: int) -> Batch:
        return (rng.random((batch, 1, 28, 28), np.float32),) * 2

    return Network(Vae(), loss, data, (draw.width(96),), random=True)


def style_transfer(xp: Library, draw: Draw) -> Network:
    """Reflection padding, instance norms and bilinear resizing."""
    nn, (a, b) = xp.nn, draw.widths(32, 64)

    def conv(before: int, after: int, kernel: int, stride: int = 1) -> Module:
        return nn.Conv2d(before, after, kernel, stride, kernel // 2, padding_mode="reflect")

    def normed(before: int, after: int, kernel: int, stride: int = 1) -> list[Module]:
        return [conv(before, after, kernel, stride), nn.InstanceNorm2d(after, affine=True)]

    model = nn.Sequential(
        *(*normed(3, a, 9), nn.ReLU(), *normed(a, b, 3, 2), nn.ReLU()),
        *(residual(xp, *normed(b, b, 3), nn.ReLU(), *normed(b, b, 3)) for _ in range(2)),
        nn.Upsample(scale_factor=2.0, mode="bilinear"),
        *(*normed(b, a, 3), nn.ReLU(), conv(a, 3, 9)),
    )

    def data(rng: Rng, batch: int, rows: int, columns: int) -> Batch:
        return tuple(normal(rng, 2, batch, 3, 2 * rows, 2 * columns))

    return Network(model, supervised(xp.F.mse_loss), data, (3, *draw.sizes(26, 26)))


def super_resolution(xp: Library, draw: Draw) -> Network:
    """Residual blocks at full size, and then a shuffle of channels into pixels."""
    nn, width = xp.nn, draw.width(56)
    conv = partial(nn.Conv2d, kernel_size=3, padding=1)

    def shuffle(x: Tensor) -> Tensor:
        batch, _, rows, columns = x.shape
        x = xp.permute(x.reshape(batch, 3, 2, 2, rows, columns), (0, 1, 4, 2, 5, 3))
        return x.reshape(batch, 3, 2 * rows, 2 * columns)

    blocks = (residual(xp, conv(width, width), nn.PReLU(), conv(width, width)) for _ in range(3))
    model = nn.Sequential(conv(3, width), *blocks, conv(width, 12), layer(xp, shuffle))

    def data(rng: Rng, batch: int, rows: int, columns: int) -> Batch:
        return normal(rng, batch, 3, rows, columns), normal(rng, batch, 3, 2 * rows, 2 * columns)

    return Network(model, supervised(xp.F.l1_loss), data, (4, *draw.sizes(32, 32)))


KINDS = unet, dcgan, vae, style_transfer, super_resolution
