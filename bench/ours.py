"""Each workload in Burnish."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy.typing as npt

import burnish as bn
from burnish import nn, optim
from timing import Absent, Side
from work import Step, Work


def initial_model(step: Step) -> nn.Module:
    """Return the model on the CPU, with the weights that every side starts from."""
    with bn.use_device("cpu"):
        bn.random.seed(0)
        model: nn.Module = step.model.build(nn)
    return model


def initial_weights(step: Step) -> dict[str, npt.NDArray[Any]]:
    return {name: weight.numpy() for name, weight in initial_model(step).state_dict().items()}


def inputs(work: Work, device: bn.Device) -> list[bn.Tensor]:
    if getattr(bn, work.dtype) not in bn.device_info(device)["dtypes"]:
        raise Absent(f"no {work.dtype}")
    arrays = [bn.asarray(array, device=device) for array in work.arrays()]
    if isinstance(work, Step):
        return arrays
    return [x.astype(work.dtype) if x.dtype.kind == "f" else x for x in arrays]


def side(work: Work, device: bn.Device, arrays: list[bn.Tensor] | None = None) -> Side:
    arrays = arrays or inputs(work, device)
    function = step(work, device) if isinstance(work, Step) else partial(work.function, bn)
    bn.synchronize(device)
    return Side(
        partial(bn.jit(function) if work.compiled else function, *arrays),
        lambda _: bn.synchronize(device),
        lambda result: result.to("cpu").astype(bn.float32).numpy(),
    )


def step(work: Step, device: bn.Device) -> Callable[..., Any]:
    model = initial_model(work).to(device)
    opt = optim.Adam(model, lr=work.lr)

    def loss_fn(model: nn.Module, x: bn.Tensor, y: bn.Tensor) -> bn.Tensor:
        with bn.autocast(None if work.dtype == "float32" else work.dtype):
            return nn.functional.cross_entropy(model(x), y)

    def train(x: bn.Tensor, y: bn.Tensor) -> Any:
        loss, grads = bn.value_and_grad(loss_fn)(model, x, y)
        opt.update(grads)
        return loss

    return train
