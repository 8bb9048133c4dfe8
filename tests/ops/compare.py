"""Comparisons of a tensor with an oracle's array. All of them check shape and dtype too."""

from contextlib import contextmanager

import numpy as np
import pytest

import burnish as bn
from ops.arrays import COMPLEXES, FLOATS, cast, epsilon, widest


@contextmanager
def noting(*facts):
    """Says which round of a loop a failure came from."""
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        error.add_note("with " + ", ".join(map(str, facts)))
        raise


def read(tensor, shape, dtype):
    assert isinstance(tensor, bn.Tensor)
    assert tensor.shape == shape
    assert tensor.dtype == dtype
    return tensor.numpy()


class WrongValues(AssertionError):
    def __init__(self, good, actual, expected):
        self.good, self.actual, self.expected = good, actual, expected
        places = [tuple(place.tolist()) for place in np.argwhere(~good)]
        lines = [f"  at {at}: {actual[at]}, expected {expected[at]}" for at in places[:6]]
        super().__init__("\n".join([f"{len(places)} of {good.size} values are wrong", *lines]))


def assert_all(good, actual, expected):
    __tracebackhide__ = True
    if not good.all():
        raise WrongValues(good, actual, expected)


def agree(actual, expected, signed_zeros=False):
    """Where they are equal, part by part. A NaN equals a NaN."""
    if expected.dtype in COMPLEXES:
        real = agree(actual.real, expected.real, signed_zeros)
        return real & agree(actual.imag, expected.imag, signed_zeros)
    with np.errstate(invalid="ignore"):
        good = actual == expected
        if expected.dtype in FLOATS:
            if signed_zeros:
                good &= np.signbit(actual) == np.signbit(expected)
            good |= np.isnan(actual) & np.isnan(expected)
    return np.asarray(good)


def assert_equal(tensor, expected, dtype=None, *, signed_zeros=False):
    """The tensor is `expected`, rounded to `dtype` if one is given. A NaN equals a NaN."""
    __tracebackhide__ = True
    expected = np.asarray(expected) if dtype is None else cast(expected, dtype)
    actual = read(tensor, expected.shape, expected.dtype)
    assert_all(agree(actual, expected, signed_zeros), actual, expected)


def assert_within(tensor, exact, dtype, bound):
    """The tensor is `exact` rounded to `dtype`, or is no further than `bound` from `exact`."""
    __tracebackhide__ = True
    exact = np.asarray(exact, widest(dtype))
    with np.errstate(all="ignore"):
        actual = read(tensor, exact.shape, dtype).astype(exact.dtype)
        good = agree(actual, cast(exact, dtype).astype(exact.dtype))
        good |= np.isfinite(actual) & np.isfinite(exact) & (np.abs(actual - exact) <= bound)
    assert_all(np.asarray(good), actual, exact)


def assert_close(tensor, exact, dtype, ulps, floor=0.0):
    """Errors are within `ulps` epsilons of the largest expected value, or of `floor`."""
    __tracebackhide__ = True
    magnitudes = np.abs(np.asarray(exact, widest(dtype)))
    largest = np.max(magnitudes, initial=floor, where=np.isfinite(magnitudes))
    assert_within(tensor, exact, dtype, ulps * epsilon(dtype) * largest)


@contextmanager
def raises(error, op=None, mentions=()):
    """Expects a typed error that names `op` and the values, and leaves the device working."""
    with pytest.raises(error) as caught:
        yield caught
    if op is not None:
        assert caught.value.op == op
    assert caught.value.reason
    for text in mentions:
        assert text in str(caught.value)
    assert (bn.asarray([1, 2]) + 1).tolist() == [2, 3]
