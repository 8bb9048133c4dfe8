"""The functions that a program's text calls: in plain Burnish, under `jit`, and in PyTorch."""

import numpy as np
import torch

import burnish as bn
from burnish import nn


def numbers(seed):
    return np.random.default_rng(seed).normal(size=3)


def snapshot(tree):
    """Return the numbers in a tree as they are now, each with the name of its type."""
    if isinstance(tree, list | tuple):
        return [number for branch in tree for number in snapshot(branch)]
    if isinstance(tree, bn.Tensor | torch.Tensor):
        return [("tensor", number) for number in np.ravel(tree.tolist())]
    return [(type(tree).__name__, float(tree))]


class Plain:
    Module, ModuleList, tanh = nn.Module, nn.ModuleList, bn.tanh
    assign, checkpoint = bn.Tensor.assign, bn.checkpoint

    def compile(f):
        return f

    def tensor(seed):
        return bn.asarray(numbers(seed), bn.float64)

    def parameter(seed):
        return nn.Parameter(Plain.tensor(seed))

    def read(value):
        return value

    def parameters(net):
        return list(net.parameters().values())

    def set_trainable(layer, is_trainable):
        # The first layer's weight always trains, so that a gradient always reaches something.
        layer.weight = nn.Parameter(layer.weight)
        layer.unfreeze() if is_trainable else layer.freeze()

    def repeat(f):
        return lambda h: bn.scan(lambda h, _: (f(h), None), h, length=2)[0]

    def choose(f):
        return lambda h: bn.cond(h.sum() > 0.1, f, bn.negative, h)

    def differentiate(loss, net):
        value, grads = bn.value_and_grad(lambda _: loss())(net)
        return value, list(grads.values())

    def descend(net, grads):
        trained = [p for p in net.parameters().values() if p.requires_grad]
        for p, grad in zip(trained, grads, strict=True):
            p.assign(p - 0.1 * bn.tanh(grad))


class Compiled(Plain):
    compile = bn.jit


class Torch:
    Module, ModuleList, tanh = torch.nn.Module, torch.nn.ModuleList, torch.tanh

    def compile(f):
        return f

    checkpoint = compile

    def tensor(seed):
        return torch.tensor(numbers(seed))

    def parameter(seed):
        return torch.nn.Parameter(Torch.tensor(seed))

    def read(value):
        # PyTorch refuses a write to a tensor that it has saved for the gradient.
        return value.clone() if isinstance(value, torch.Tensor) else value

    def assign(target, value):
        (target.data if isinstance(target, torch.nn.Parameter) else target).copy_(value)

    def parameters(net):
        return list(net.parameters())

    def set_trainable(layer, is_trainable):
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), is_trainable)

    def repeat(f):
        return lambda h: f(f(h))

    def choose(f):
        return lambda h: f(h) if h.sum() > 0.1 else -h

    def differentiate(loss, net):
        # With new leaves, what earlier calls have left in the state is a constant.
        fresh = {
            p: torch.nn.Parameter(p.detach().clone(), p.requires_grad) for p in net.parameters()
        }
        for layer in net.layers:
            layer.weight = fresh[layer.weight]
        value = loss()
        return value, torch.autograd.grad(value, [p for p in fresh.values() if p.requires_grad])

    def descend(net, grads):
        trained = [p for p in net.parameters() if p.requires_grad]
        for p, grad in zip(trained, grads, strict=True):
            p.data = p.data - 0.1 * torch.tanh(grad)


def run(text, world):
    """Return the result and the state after each of a program's calls."""
    names = {name: getattr(world, name) for name in dir(world) if not name.startswith("_")}
    names |= {"snapshot": snapshot, "__name__": __name__}
    exec(text, names)
    return list(names["run"]())
