"""A physics-informed network: solve the heat equation from the equation alone, with no data.

    python examples/heat_equation.py

A rod from x = 0 to 1 starts at the temperature sin(pi x), and its ends are held at 0. The network
learns the u(x, t) for which du/dt = DIFFUSIVITY * d2u/dx2. The loss holds a second derivative, so
each step takes a third.
"""

import burnish as bn
from burnish import nn, optim

DIFFUSIVITY = 0.2
STEPS = 1500
POINTS = 256


class Temperature(nn.Module):
    def __init__(self):
        self.net = nn.Sequential(
            nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
        )

    def forward(self, x, t):
        return self.net(bn.stack([2 * x - 1, 2 * t - 1], axis=-1))[..., 0]


def residual(u, x, t):
    """Return how far `u` is from obeying the equation at one point."""
    u_t = bn.grad(u, argnums=1)
    u_xx = bn.grad(bn.grad(u))
    return u_t(x, t) - DIFFUSIVITY * u_xx(x, t)


def loss_fn(u, x, t):
    inside = bn.vmap(residual, in_axes=(None, 0, 0))(u, x, t)
    at_start = u(x, bn.zeros_like(t)) - bn.sin(bn.pi * x)
    at_ends = u(bn.round(x), t)
    return (inside**2).mean() + 10 * (at_start**2 + at_ends**2).mean()


def main():
    bn.random.seed(0)
    u = Temperature()
    opt = optim.Adam(u, lr=optim.cosine(2e-2, STEPS))

    @bn.jit
    def step():
        x, t = bn.random.uniform((2, POINTS))
        loss, grads = bn.value_and_grad(loss_fn)(u, x, t)
        opt.update(grads)
        return loss

    for done in range(1, STEPS + 1):
        loss = step()
        if done % 500 == 0:
            print(f"Step {done}: loss {loss:.1e}")

    x, t = bn.meshgrid(bn.linspace(0, 1, 101), bn.linspace(0, 1, 101))
    exact = bn.sin(bn.pi * x) * bn.exp(-DIFFUSIVITY * bn.pi**2 * t)
    print(f"Largest difference from the exact solution: {abs(u(x, t) - exact).max():.4f}")
    return u


if __name__ == "__main__":
    main()
