"""Small models that hold every kind of attribute."""

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn

modes = pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])


def sample(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def values(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


class Nested(nn.Module):
    def __init__(self):
        self.stem = nn.Linear(3, 4)
        self.scale = nn.Parameter(bn.ones(4))
        self.register_buffer("seen", bn.zeros((), bn.int64))
        self.register_buffer("mean", bn.zeros(4))
        self.register_buffer("scratch", bn.zeros(2), persistent=False)
        self.blocks = [nn.Linear(4, 4), nn.Sequential(nn.Dropout(), nn.Linear(4, 4, bias=False))]
        self.heads = {"a": nn.Linear(4, 1), "b": (nn.Linear(4, 2),)}
        self.plain = bn.ones(2)


class TorchNested(torch.nn.Module):
    def __init__(self):
        super().__init__()
        tn = torch.nn
        self.stem = tn.Linear(3, 4)
        self.scale = tn.Parameter(torch.ones(4))
        self.register_buffer("seen", torch.tensor(7))
        self.register_buffer("mean", torch.arange(4.0))
        self.register_buffer("scratch", torch.zeros(2), persistent=False)
        inner = tn.Sequential(tn.Dropout(), tn.Linear(4, 4, bias=False))
        self.blocks = tn.ModuleList([tn.Linear(4, 4), inner])
        self.heads = tn.ModuleDict({"a": tn.Linear(4, 1), "b": tn.ModuleList([tn.Linear(4, 2)])})
        self.plain = torch.ones(2)


def tied(package=nn):
    model = package.Sequential(package.Linear(3, 3), package.ReLU(), package.Linear(3, 3))
    model[2].weight = model[0].weight
    return model
