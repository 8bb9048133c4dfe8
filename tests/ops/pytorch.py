"""PyTorch as an oracle on NumPy arrays."""

import numpy as np
import torch

import burnish as bn
from ops.arrays import widen

functional = torch.nn.functional

# The inputs are small, and idle workers would spin on the cores that Burnish is using.
torch.set_num_threads(1)


def _to_torch(value):
    if not isinstance(value, np.ndarray):
        return value
    return torch.from_numpy(np.array(widen(value), order="C"))


def on_arrays(function):
    def oracle(*args, **kwargs):
        return function(
            *map(_to_torch, args), **{k: _to_torch(v) for k, v in kwargs.items()}
        ).numpy()

    return oracle


def torch_vjp(function, arrays, draw_cotangent):
    """The cotangent drawn for the output's shape, then the float64 output and gradients."""
    inputs = [_to_torch(array).requires_grad_() for array in arrays]
    output = function(*inputs)
    cotangent = draw_cotangent(tuple(output.shape))
    gradients = torch.autograd.grad(output, inputs, _to_torch(cotangent), materialize_grads=True)
    return cotangent, [result.detach().numpy() for result in (output, *gradients)]


def burnish_vjp(function):
    """A function of a cotangent and the inputs that gives the output and the gradients."""

    def both(cotangent, *inputs):
        output, pull_back = bn.vjp(function, *inputs)
        return [output, *pull_back(cotangent)]

    return both
