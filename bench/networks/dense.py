"""Networks of dense layers: classifiers, and the actors and critics of control."""

from draws import Draw
from networks.network import (
    Batch,
    Library,
    Module,
    Network,
    Rng,
    Tensor,
    classifier,
    normal,
    perceptron,
    supervised,
)


def _vectors(xp: Library, widths: tuple[int, ...], batch: int) -> Network:
    return classifier(xp, perceptron(xp, widths, xp.nn.ReLU), widths[0], widths[-1], (batch,))


def mlp(xp: Library, draw: Draw) -> Network:
    return _vectors(xp, (*draw.widths(784, 512, 512, 256), draw.size(10)), draw.width(256))


def tiny_mlp(xp: Library, draw: Draw) -> Network:
    return _vectors(xp, (*draw.widths(20, 64, 32), draw.size(4)), draw.width(32))


def ppo(xp: Library, draw: Draw) -> Network:
    """A Gaussian policy and its value function, with the clipped objective."""
    nn, (senses, actions), hidden = xp.nn, draw.sizes(27, 8), draw.widths(128, 128)

    class Agent(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.actor = perceptron(xp, (senses, *hidden, actions), nn.Tanh)
            self.critic = perceptron(xp, (senses, *hidden, 1), nn.Tanh)
            self.log_std = nn.Parameter(xp.zeros(actions))

        def forward(self, state: Tensor) -> Tensor:
            return self.actor(state)

    def loss(agent: Module, state: Tensor, rollout: Tensor) -> Tensor:
        old, gain, value, action = rollout[:, 0], rollout[:, 1], rollout[:, 2], rollout[:, 3:]
        distance = (action - agent(state)) / xp.exp(agent.log_std)
        ratio = xp.exp((-0.5 * distance**2 - agent.log_std).sum(1) - old)
        surrogate = xp.minimum(ratio * gain, xp.clip(ratio, 0.8, 1.2) * gain).mean()
        error = xp.F.mse_loss(agent.critic(state)[:, 0], value)
        return 0.5 * error - surrogate - 0.01 * agent.log_std.sum()

    def data(rng: Rng, batch: int) -> Batch:
        rollout = normal(rng, batch, 3 + actions)
        rollout[:, 0] = -0.5 * (rollout[:, 3:] ** 2).sum(1)
        return normal(rng, batch, senses), rollout

    return Network(Agent(), loss, data, (draw.width(512),))


def dqn(xp: Library, draw: Draw) -> Network:
    """The values of actions from four frames of a game, through large strided kernels."""
    nn, (a, b, hidden), actions, side = xp.nn, draw.widths(32, 64, 512), draw.size(12), 84
    model = nn.Sequential(
        *(nn.Conv2d(4, a, 8, 4), nn.ReLU(), nn.Conv2d(a, b, 4, 2), nn.ReLU()),
        *(nn.Conv2d(b, b, 3), nn.ReLU(), nn.Flatten()),
        perceptron(xp, (b * 7 * 7, hidden, actions), nn.ReLU),
    )

    def data(rng: Rng, batch: int) -> Batch:
        return normal(rng, batch, 4, side, side), normal(rng, batch, actions)

    return Network(model, supervised(xp.F.smooth_l1_loss), data, (draw.size(32),))


KINDS = mlp, tiny_mlp, ppo, dqn
