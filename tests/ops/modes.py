"""Ways to run a function of tensors: eagerly or compiled, and on each device."""

import functools
import math

import numpy as np
import pytest

import burnish as bn
from machine import PRESENT, marks


def _tensors(arguments):
    return [bn.asarray(a) if isinstance(a, np.ndarray) else a for a in arguments]


def eagerly(function, *arguments):
    result = function(*_tensors(arguments))
    bn.synchronize()
    return result


def jit(function):
    """For a few calls, each of which runs its Python and then the program that a replay would.

    The proof that allows a replay takes far longer than one operation's test does.
    """
    program = bn.jit(function)
    program._cache._proving.debt = math.inf
    return program


def compiled(function, *arguments):
    """The result of a second call, which unlike the first gets buffers that were used before."""
    program, tensors = jit(function), _tensors(arguments)
    program(*tensors)
    bn.synchronize()
    result = program(*tensors)
    bn.synchronize()
    return result


def _on(device, mode, function, *arguments):
    with bn.use_device(device), bn.precision(conv="highest"):
        return mode(function, *arguments)


MODES = (eagerly, compiled)


def modes_of(call):
    return MODES if call.traceable else (eagerly,)


in_both_modes = pytest.mark.parametrize("run", MODES)

everywhere = pytest.mark.parametrize(
    "run",
    [
        pytest.param(
            functools.partial(_on, device, mode),
            id=f"{device}-{mode.__name__}",
            marks=marks(device),
        )
        for device in PRESENT
        for mode in MODES
    ],
)
