"""Each workload in Burnish."""

from collections.abc import Callable
from functools import partial
from typing import Any

import burnish as bn
from burnish import nn, optim
from timing import Side
from workloads import Step, Work


def initial_model(step: Step) -> nn.Module:
    """Return the model on the CPU, with the weights that every side starts from."""
    with bn.use_device("cpu"):
        bn.random.seed(0)
        model: nn.Module = step.model(nn)
    return model


def side(work: Work, device: bn.Device) -> Side:
    arrays = [bn.asarray(array, device=device) for array in work.arrays()]
    if isinstance(work, Step):
        function = _step(work, device)
    else:
        arrays = [x.astype(work.dtype) if x.dtype.kind == "f" else x for x in arrays]
        function = partial(work.function, bn)
    bn.synchronize(device)
    return Side(
        partial(bn.jit(function) if work.compiled else function, *arrays),
        lambda _: bn.synchronize(device),
        lambda result: result.to("cpu").astype(bn.float32).numpy(),
    )


def _step(work: Step, device: bn.Device) -> Callable[..., Any]:
    model = initial_model(work).to(device)
    opt = optim.Adam(model, lr=work.lr)

    def loss_fn(model: nn.Module, x: bn.Tensor, y: bn.Tensor) -> bn.Tensor:
        return nn.functional.cross_entropy(model(x), y)

    def step(x: bn.Tensor, y: bn.Tensor) -> Any:
        loss, grads = bn.value_and_grad(loss_fn)(model, x, y)
        opt.update(grads)
        return loss

    return step
