"""Each workload in its peer, on the card that Burnish uses."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import burnish as bn
import ours
from timing import Side
from workloads import Formula, Routine, Step, Work


class Absent(Exception):
    """The peer cannot run on this device."""


def choose(work: Work, device: bn.Device) -> tuple[str, Callable[[], Side]]:
    """Return the peer's name, and a function that makes its side or raises `Absent`."""
    if isinstance(work, Routine):
        return "NumPy", partial(_numpy, work)
    if isinstance(work, Step) and device.kind == "vulkan":
        return "Burnish on CUDA", partial(_own_cuda, work, device)
    if isinstance(work, Formula) and work.compiled:
        return "jax.jit", partial(_jax, work, device)
    return "PyTorch", partial(_torch, work, device)


def _numpy(work: Routine) -> Side:
    return Side(partial(work.function, np, *work.arrays()), lambda _: None, np.asarray)


def _same_card(device: bn.Device, cuda_names: list[str]) -> int:
    """Return which of a peer's CUDA devices is `device`. Vulkan numbers cards in its own way."""
    name = bn.device_info(device)["name"]
    if device.kind == "cuda" and device.index < len(cuda_names):
        return device.index
    if name not in cuda_names:
        raise Absent
    return cuda_names.index(name)


def _own_cuda(work: Step, device: bn.Device) -> Side:
    cards = [each for each in bn.devices() if each.kind == "cuda"]
    names = [bn.device_info(card)["name"] for card in cards]
    return ours.side(work, cards[_same_card(device, names)])


def _torch_device(device: bn.Device) -> tuple[str, Callable[[], None]]:
    """Return PyTorch's name for the device, and the function that waits for it."""
    if device.kind == "cpu":
        return "cpu", lambda: None
    if device.kind == "metal" and torch.backends.mps.is_available():
        return "mps", torch.mps.synchronize
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = _same_card(device, [torch.cuda.get_device_name(i) for i in range(count)])
    return f"cuda:{index}", partial(torch.cuda.synchronize, index)


def _torch(work: Work, device: bn.Device) -> Side:
    place, synchronize = _torch_device(device)
    # JAX takes every core that the process may use, as Burnish does. PyTorch is told to.
    torch.set_num_threads(bn.get_num_threads())
    arrays = [torch.tensor(array, device=place) for array in work.arrays()]
    if isinstance(work, Step):
        function = _torch_step(work, place)
    else:
        arrays = [array.to(getattr(torch, work.dtype)) for array in arrays]
        function = partial(work.function, torch)
    return Side(
        partial(function, *arrays),
        lambda _: synchronize(),
        lambda result: result.cpu().float().numpy(),
    )


def _torch_step(work: Step, place: str) -> Callable[..., Any]:
    model, weights = work.model(torch.nn), ours.initial_model(work).state_dict()
    model.load_state_dict({name: torch.from_numpy(w.numpy()) for name, w in weights.items()})
    opt = torch.optim.Adam(model.to(place).parameters(), lr=work.lr, fused=True)

    def step(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        opt.zero_grad()
        loss: Any = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        opt.step()
        return loss.detach()

    return step


def _jax(work: Formula, device: bn.Device) -> Side:
    # JAX would otherwise take three quarters of the card's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    if device.kind == "cpu":
        place = jax.devices("cpu")[0]
    else:
        cards = [each for each in jax.devices() if each.platform == "gpu"]
        place = cards[_same_card(device, [card.device_kind for card in cards])]
    arrays = [jax.device_put(array, place).astype(work.dtype) for array in work.arrays()]
    queue = partial(jax.jit(partial(work.function, jax.numpy)), *arrays)
    # On the CPU the other side finishes each call before the next, so JAX does too.
    call = (lambda: queue().block_until_ready()) if device.kind == "cpu" else queue
    return Side(
        call, jax.block_until_ready, lambda result: jax.device_get(result).astype("float32")
    )
