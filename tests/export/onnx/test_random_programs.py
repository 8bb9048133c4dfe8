"""Random programs with free sizes agree between eager code, `jit`, a program and ONNX Runtime.

For a longer search, set `BURNISH_TEST_PROGRAMS` to the number of programs.
"""

import os

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import burnish as bn

from .random_programs import program
from .runtime import Exported, normal

COUNT = int(os.environ.get("BURNISH_TEST_PROGRAMS", 20))
OPTIONS = {"dynamic_axes": {"x": {2: "length"}}}
EXAMPLE = (6, 12)
SIZES = [EXAMPLE, (1, 1), (1, 2), (2, 1), (3, 5), (7, 16), (2, 4099), (4098, 3)]


def draw(batch, length):
    return normal((2, length))(batch)[0]


def attempt(function, x):
    try:
        return np.asarray(function(bn.asarray(x)))
    except (bn.BurnishError, ZeroDivisionError):
        return None


def assert_close(got, expected, where):
    assert got is not None, where
    # A misplaced element is off by about as much as it is large.
    allowed = 1e-3 * np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(got, expected, rtol=0, atol=allowed, err_msg=where, strict=True)


def compare(function, folder):
    """Return how many of the sizes the exported forms take."""
    example = draw(*EXAMPLE)
    bn.export(function, (example,), folder / "model.burnish", **OPTIONS)
    loaded, compiled = bn.load_program(folder / "model.burnish"), bn.jit(function)
    exported, taken = Exported(function, [example], folder, **OPTIONS), 0
    for sizes in SIZES:
        x = draw(*sizes)
        expected, jitted, got = (attempt(form, x) for form in (function, compiled, loaded))
        if expected is None:
            assert jitted is None and got is None, sizes
        else:
            assert_close(jitted, expected, f"jit at {sizes}")
        if got is None:
            assert sizes != EXAMPLE
            with pytest.raises(InvalidArgument, match=None if expected is None else "expected "):
                exported(x)
        else:
            assert_close(got, expected, f"the program at {sizes}")
            assert_close(exported(x)[0], expected, f"ONNX at {sizes}")
            taken += 1
    return taken


def runnable(seed):
    """Return the first program from `seed` on that gives something for the example."""
    for turn in range(99):
        source, function = program(f"{seed}.{turn}")
        if np.size(result := attempt(function, draw(*EXAMPLE))) and result is not None:
            return source, function
    raise AssertionError("no program runs")


@pytest.mark.parametrize("seed", range(COUNT))
def test_every_form_agrees_at_every_size(seed, tmp_path):
    source, function = runnable(seed)
    print(source)
    compare(function, tmp_path)
