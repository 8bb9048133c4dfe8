"""One model in Burnish and in PyTorch, and the means to step and compare the two."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import burnish as bn
from burnish import nn

modes = pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])


def twins(dtype="float32"):
    """Return one small model in Burnish and in PyTorch."""
    torch.manual_seed(0)
    theirs = torch.nn.Sequential(torch.nn.Linear(13, 5), torch.nn.Linear(5, 3))
    ours = nn.Sequential(nn.Linear(13, 5), nn.Linear(5, 3))
    ours.load_state_dict(theirs.state_dict())
    return ours.to(dtype), theirs.to(getattr(torch, dtype))


def gradients(model, seed):
    rng = np.random.default_rng(seed)
    return {n: rng.normal(size=p.shape).astype(p.dtype.name) for n, p in model.parameters().items()}


def torch_step(optimizer, model, grads):
    for name, p in model.named_parameters():
        p.grad = torch.tensor(grads[name]) if p.requires_grad else None
    optimizer.step()


def assert_same(ours, theirs, tolerance=1e-6):
    for name, expected in theirs.state_dict().items():
        got = ours.state_dict()[name].numpy()
        assert_allclose(got, expected, rtol=tolerance, atol=tolerance, err_msg=name)


def plain(tree):
    if isinstance(tree, dict):
        return {key: plain(value) for key, value in tree.items()}
    return tree.tolist() if isinstance(tree, bn.Tensor) else tree
