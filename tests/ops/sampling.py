"""Fewer cases on a GPU in software, which takes tens of milliseconds to compile each kernel.

The CPU and real cards run every case, and so does any device with `BURNISH_TEST_FULL=1`. These
functions sample the cases within a test, and the marker `sampled` those of `parametrize`.
"""

import functools
import inspect
import itertools
import os

import hypothesis
from hypothesis import strategies as st

import burnish as bn
from ops.arrays import rng_for

IS_FULL = os.environ.get("BURNISH_TEST_FULL") == "1"


def thinned(device=None):
    """Whether a device, or else the default one, gets only a sample."""
    return not IS_FULL and bn.device_info(device).get("software", False)


@functools.lru_cache(maxsize=1)
def _rng_of(test):
    return rng_for(test)


def cases(*axes, keep=None):
    """The product of the axes, or on a software GPU `keep` members of it.

    No axis repeats a value before it has given all of them, and by default the sample is just
    large enough to hold every value of every axis. The test's name is the seed, so each row of
    the table gets other cases, and gets the same ones when it is run alone.
    """
    axes = [list(axis) for axis in axes]
    product = list(itertools.product(*axes))
    keep = max(map(len, axes)) if keep is None else keep
    if len(product) <= keep or not thinned():
        return product
    rng = _rng_of(os.environ["PYTEST_CURRENT_TEST"])

    def shuffled(axis):
        while True:
            yield from (axis[i] for i in rng.permutation(len(axis)))

    return list(itertools.islice(zip(*map(shuffled, axes), strict=True), keep))


def some(items, keep):
    """`cases` for one axis."""
    return [item for (item,) in cases(items, keep=keep)]


def searching(examples, keep, **settings):
    """Runs a test on Hypothesis's `data`: `examples` times, or `keep` times on a software GPU."""

    def decorate(test):
        @functools.wraps(test)
        def search(**arguments):
            rounds = hypothesis.settings(max_examples=keep if thinned() else examples, **settings)
            rounds(hypothesis.given(data=st.data())(test))(**arguments)

        parameters = inspect.signature(test).parameters.values()
        search.__signature__ = inspect.Signature([p for p in parameters if p.name != "data"])
        return search

    return decorate
