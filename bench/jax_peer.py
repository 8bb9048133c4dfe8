"""A formula, or the step of an MLP, in plain JAX."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import burnish as bn
import ours
from cards import same_card
from models import Mlp
from timing import Side
from work import Step, Work

# JAX would otherwise take three quarters of the card's memory, when it first looks for devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_BETA1, _BETA2, _EPS = 0.9, 0.999, 1e-8


def side(work: Work, device: bn.Device) -> Side:
    if device.kind == "cpu":
        place = jax.devices("cpu")[0]
    else:
        cards = [each for each in jax.devices() if each.platform == "gpu"]
        place = cards[same_card(device, [card.device_kind for card in cards])]
    arrays = jax.device_put(work.arrays(), place)
    if isinstance(work, Step):
        call = _step(work, arrays, place)
    else:
        arrays = [array.astype(work.dtype) for array in arrays]
        queue = partial(jax.jit(partial(work.function, jnp)), *arrays)
        # On the CPU the other side finishes each call before the next, so JAX does too.
        call = (lambda: queue().block_until_ready()) if device.kind == "cpu" else queue
    return Side(
        call, jax.block_until_ready, lambda result: jax.device_get(result).astype("float32")
    )


def _step(work: Step, arrays: list[jax.Array], place: Any) -> Callable[[], jax.Array]:
    """Each call needs the one before, so JAX may queue them, as it does in a training loop."""
    assert isinstance(work.model, Mlp)
    # JAX's libraries keep a weight as inputs by outputs.
    params = [jnp.array(w.T.copy(), device=place) for w in ours.initial_weights(work).values()]
    means, squares = ([jnp.zeros_like(p) for p in params] for _ in range(2))
    state = params, means, squares, jnp.zeros((), jnp.float32, device=place)
    update = jax.jit(partial(_update, work.lr), donate_argnums=0)

    def call() -> jax.Array:
        nonlocal state
        state, loss = update(state, *arrays)
        return loss

    return call


def _loss(params: list[jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    *hidden, last = zip(params[::2], params[1::2], strict=True)
    for weight, bias in hidden:
        x = jax.nn.relu(x @ weight + bias)
    return -jnp.take_along_axis(jax.nn.log_softmax(x @ last[0] + last[1]), y[:, None], 1).mean()


def _update(lr: float, state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, jax.Array]:
    params, means, squares, count = state
    loss, grads = jax.value_and_grad(_loss)(params, x, y)
    count += 1

    def moved(p: jax.Array, mean: jax.Array, square: jax.Array) -> jax.Array:
        return p - lr * (mean / (1 - _BETA1**count)) / (
            jnp.sqrt(square / (1 - _BETA2**count)) + _EPS
        )

    means = jax.tree.map(lambda mean, g: _BETA1 * mean + (1 - _BETA1) * g, means, grads)
    squares = jax.tree.map(lambda square, g: _BETA2 * square + (1 - _BETA2) * g * g, squares, grads)
    return (jax.tree.map(moved, params, means, squares), means, squares, count), loss
