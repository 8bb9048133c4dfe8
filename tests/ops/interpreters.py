"""The namespaces in which the programs of `programs.py` run.

Each falls back on its library, and defines only what the libraries spell differently. The writing
functions return the new value: Burnish's write to the handle, and the oracles' make a new array.
"""

import numpy as np
import scipy.special
import torch

import burnish as bn
from ops.pytorch import functional, on_arrays
from ops.table.reductions import logsumexp


class Interpreter:
    s_ = np.s_

    def __getattr__(self, name):
        return getattr(self.library, name)

    def get(self, x, key):
        return x[key]

    def assign(self, x, value):
        return value

    def accumulate(self, x, value):
        return x + value


class Burnish(Interpreter):
    library = bn
    conv2d = staticmethod(bn.nn.functional.conv2d)
    max_pool2d = staticmethod(bn.nn.functional.max_pool2d)

    def copy(self, x):
        return x.copy()

    def put(self, x, key, value):
        x[key] = value
        return x

    def assign(self, x, value):
        x.assign(value)
        return x

    def accumulate(self, x, value):
        x += value
        return x


class NumPy(Interpreter):
    library = np
    concat = staticmethod(np.concatenate)
    permute_dims = staticmethod(np.transpose)
    sigmoid = staticmethod(scipy.special.expit)

    def astype(self, x, dtype):
        return x.astype(dtype)

    def relu(self, x):
        return np.maximum(x, 0)

    def logsumexp(self, x, axis, keepdims):
        return logsumexp(x, axis=axis, keepdims=keepdims)

    def put(self, x, key, value):
        x = np.array(x)
        x[key] = value
        return x

    def conv2d(self, x, weight, padding):
        return on_arrays(functional.conv2d)(x, weight, padding=padding).astype(x.dtype)

    def max_pool2d(self, x, *window):
        return on_arrays(functional.max_pool2d)(x, *window).astype(x.dtype)


class PyTorch(Interpreter):
    library = torch
    copy = staticmethod(torch.clone)
    max = staticmethod(torch.amax)
    min = staticmethod(torch.amin)
    permute_dims = staticmethod(torch.permute)
    conv2d = staticmethod(functional.conv2d)
    max_pool2d = staticmethod(functional.max_pool2d)

    def astype(self, x, dtype):
        return x.to(getattr(torch, dtype))

    def clip(self, x, low, high):
        return torch.where(x < low, low, torch.where(x > high, high, x))

    def take(self, x, indices, axis):
        return x.index_select(axis, indices % x.shape[axis])

    def take_along_axis(self, x, indices, axis):
        return x.gather(axis, indices % x.shape[axis])

    def _places(self, x, key):
        """PyTorch has no negative steps, so NumPy says which elements a key selects."""
        return torch.from_numpy(np.array(np.arange(x.numel()).reshape(x.shape)[key]))

    def get(self, x, key):
        places = self._places(x, key)
        return x.reshape(-1)[places.reshape(-1)].reshape(places.shape)

    def put(self, x, key, value):
        places = self._places(x, key)
        value = value.broadcast_to(places.shape).reshape(-1)
        return x.reshape(-1).index_copy(0, places.reshape(-1), value).reshape(x.shape)
