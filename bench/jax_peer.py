"""A formula in plain JAX."""

import os
from functools import partial

import jax
import jax.numpy as jnp

import burnish as bn
from cards import same_card
from timing import Side
from work import Formula

# JAX would otherwise take three quarters of the card's memory, when it first looks for devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def side(work: Formula, device: bn.Device) -> Side:
    if device.kind == "cpu":
        place = jax.devices("cpu")[0]
    else:
        cards = [each for each in jax.devices() if each.platform == "gpu"]
        place = cards[same_card(device, [card.device_kind for card in cards])]
    arrays = [array.astype(work.dtype) for array in jax.device_put(work.arrays(), place)]
    call = partial(jax.jit(partial(work.function, jnp)), *arrays)
    return Side(
        call, jax.block_until_ready, lambda result: jax.device_get(result).astype("float32")
    )
