"""Learn to balance a pole on a cart, by policy gradient (REINFORCE).

    python examples/cart_pole.py

The world is plain NumPy, and plays a batch of episodes side by side. They end at different times,
so they are padded to one length and masked: `jit` would compile again for each new shape.
"""

import numpy as np

import burnish as bn
from burnish import nn, optim
from burnish.nn import functional as F

EPISODES = 32
HORIZON = 200
UPDATES = 40
DISCOUNT = 0.98


def advance(states, actions):
    """Push each cart left (0) or right (1) for 20 ms. The cart is 1 kg, the pole 0.1 kg and 1 m."""
    _, speed, angle, spin = states.T
    sin, cos = np.sin(angle), np.cos(angle)
    push = (20 * actions - 10 + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * push) / (2 / 3 - cos**2 / 22)
    return states + 0.02 * np.stack([speed, push - turn * cos / 22, spin, turn], axis=1)


def play(act, rng):
    """Return states, actions, and whether the episode was still on, each by (time, episode)."""
    states = np.zeros((HORIZON, EPISODES, 4), np.float32)
    actions = np.zeros((HORIZON, EPISODES), np.int64)
    playing = np.zeros((HORIZON, EPISODES), bool)
    state, upright = rng.uniform(-0.05, 0.05, (EPISODES, 4)), np.ones(EPISODES, bool)
    for time in range(HORIZON):
        states[time], playing[time] = state, upright
        actions[time] = act(states[time])
        state = advance(state, actions[time])
        upright &= (abs(state[:, 0]) < 2.4) & (abs(state[:, 2]) < np.radians(12))
        if not upright.any():
            break
    return states, actions, playing


def discounted(rewards):
    """Return what each moment goes on to earn."""

    def earlier(later, reward):
        total = reward + DISCOUNT * later
        return total, total

    return bn.scan(earlier, bn.zeros_like(rewards[0]), rewards, reverse=True)[1]


def loss_fn(policy, states, actions, playing):
    rewards = playing.astype(bn.float32)
    returns = discounted(rewards)
    # An action is good if its episode did better than the others that had lasted as long.
    usual = returns.sum(axis=1, keepdims=True) / rewards.sum(axis=1, keepdims=True).clip(1)
    chosen = bn.take_along_axis(F.log_softmax(policy(states)), actions[..., None], axis=-1)[..., 0]
    return -bn.where(playing, chosen * (returns - usual), 0).sum() / rewards.sum()


def main():
    bn.random.seed(0)
    rng = np.random.default_rng(0)
    policy = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
    opt = optim.Adam(policy, lr=optim.cosine(3e-2, UPDATES))

    @bn.jit
    def act(states):
        return bn.random.categorical(logits=policy(states))

    @bn.jit
    def learn(states, actions, playing):
        grads = bn.grad(loss_fn)(policy, states, actions, playing)
        opt.update(optim.clip_by_global_norm(grads, 0.5))

    for update in range(1, UPDATES + 1):
        states, actions, playing = play(act, rng)
        if update % 5 == 0:
            print(f"Update {update}: the pole stays up {playing.sum() / EPISODES:.0f} steps")
        learn(states, actions, playing)
    return policy


if __name__ == "__main__":
    main()
