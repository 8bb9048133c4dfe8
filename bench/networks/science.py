"""Models of physical systems."""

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
    perceptron,
    supervised,
)


def fourier_operator(xp: Library, draw: Draw) -> Network:
    nn, width, modes = xp.nn, draw.width(24), draw.size(8)

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.local = nn.Conv2d(width, width, 1)
            self.weights = parameter(xp, 2, width, width, 2 * modes, modes, fan_in=width)

        def forward(self, x: Tensor) -> Tensor:
            batch, _, rows, columns = x.shape
            low = xp.fft.rfftn(x, None, (2, 3))[..., :modes]
            low = xp.concat([low[:, :, :modes], low[:, :, -modes:]], 2)
            low = xp.einsum("bixy,ioxy->boxy", low, xp.complex(*self.weights))
            high = xp.zeros((batch, width, rows - 2 * modes, modes), dtype=xp.complex64)
            spectrum = xp.concat([low[:, :, :modes], high, low[:, :, modes:]], 2)
            return xp.F.gelu(xp.fft.irfftn(spectrum, (rows, columns), (2, 3)) + self.local(x))

    def data(rng: Rng, batch: int, side: int) -> Batch:
        return normal(rng, batch, 3, 8 * side, 8 * side), normal(rng, batch, 1, 8 * side, 8 * side)

    model = nn.Sequential(nn.Conv2d(3, width, 1), Block(), Block(), nn.Conv2d(width, 1, 1))
    return Network(model, supervised(xp.F.mse_loss), data, draw.sizes(6, 8), onnx=False)


def gaussian_process(xp: Library, draw: Draw) -> Network:
    """The exact marginal likelihood, with a length scale for each feature."""
    nn, features = xp.nn, draw.size(8)

    class Kernel(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.log_lengths = nn.Parameter(xp.zeros(features) + 0.5)
            self.log_variances = nn.Parameter(xp.asarray(np.float32([0, -1])))

        def forward(self, x: Tensor) -> Tensor:
            x, (signal, noise) = x / xp.exp(self.log_lengths), xp.exp(self.log_variances)
            squares = (x**2).sum(1)
            distances = squares[:, None] + squares - 2 * x @ x.T
            return xp.linalg.cholesky(signal * xp.exp(-distances / 2) + noise * xp.eye(x.shape[0]))

    def loss(model: Module, x: Tensor, y: Tensor) -> Tensor:
        root = model(x)
        return 0.5 * (xp.solve_lower(root, y) ** 2).mean() + xp.log(root.diagonal()).mean()

    def data(rng: Rng, points: int) -> Batch:
        return normal(rng, points, features), normal(rng, points, 1)

    return Network(Kernel(), loss, data, (draw.size(500),), onnx=False)


def pinn(xp: Library, draw: Draw) -> Network:
    """The loss is the residual of Burgers' equation, so it holds second derivatives."""
    model = perceptron(xp, (2, *[draw.width(64)] * 4, 1), xp.nn.Tanh)

    def loss(model: Module, points: Tensor, forcing: Tensor) -> Tensor:
        def value(points: Tensor) -> tuple[Tensor, Tensor]:
            u = model(points)[:, 0]
            return u.sum(), u

        def along_x(points: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            first, u = xp.slope(value, points)
            return first[:, 0].sum(), (u, first)

        second, (u, first) = xp.slope(along_x, points)
        return xp.F.mse_loss(first[:, 1] + u * first[:, 0] - 0.1 * second[:, 0], forcing)

    def data(rng: Rng, points: int) -> Batch:
        return normal(rng, points, 2), normal(rng, points)

    return Network(model, loss, data, (draw.width(2000),))


KINDS = fourier_operator, gaussian_process, pinn
