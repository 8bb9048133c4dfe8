"""Large uploads overlap kernels, on a simulated card that runs work as late as it may."""

import textwrap

import pytest

from gpu.process import run

pytestmark = pytest.mark.nvrtc

PRELUDE = """
from numpy.testing import assert_array_equal
from gpu import simulator

driver = simulator.Driver()
# A little over a megabyte of float32.
LENGTH = 2**18 + 3

def accumulate(steps, seed=0, add=lambda total, x: total + x):
    '''Nothing is read until the end, and each upload's memory is free for the next one.'''
    rng, source = np.random.default_rng(seed), np.empty(LENGTH, np.float32)
    total, expected = bn.asarray(np.zeros_like(source)), np.zeros_like(source)
    for _ in range(steps):
        source[:] = rng.integers(1000, size=LENGTH)
        expected += source
        x = bn.asarray(source)
        source[:] = np.nan
        total = add(total, x)
        del x
    assert_array_equal(total.numpy(), expected)
"""


def scenario(simulated, script, **settings):
    ending = "assert driver.counters().errors == 0"
    run(PRELUDE + textwrap.dedent(script) + ending, simulated(**settings))


def test_uploads_overlap_the_kernels_before_them(simulated):
    script = """
        accumulate(2)
        before = driver.counters().overlapped_bytes
        accumulate(20)
        # The first has no kernel to overlap, and making a staging buffer may wait for the device.
        assert driver.counters().overlapped_bytes - before >= 15 * 4 * LENGTH
    """
    scenario(simulated, script)


def test_uploads_feed_a_replayed_graph(simulated):
    script = """
        def add(total, x):
            # A program of one kernel is not worth a graph.
            for _ in range(3):
                total = total + 0 * total[::-1].max()
            return total + x

        accumulate(8, add=bn.jit(add))
        assert _core.counters()["replays"] >= 3 and driver.counters().overlapped_bytes > 0
    """
    scenario(simulated, script)


def test_sizes_on_either_side_of_a_staging_buffer(simulated):
    script = """
        rng = np.random.default_rng(0)
        sizes = [2**20, 2**20 - 1, 2**20 + 1, 2**25 + 5, 7, 2**23, 2**20]
        expected, uploaded = [np.frombuffer(rng.bytes(size), np.uint8) for size in sizes], []
        for source in map(np.copy, expected):
            uploaded.append(bn.asarray(source))
            source[:] = 0
        for found, values in zip(reversed(uploaded), reversed(expected)):
            assert np.array_equal(found.numpy(), values), len(values)
    """
    scenario(simulated, script)


def test_staging_memory_is_reused(simulated):
    script = """
        source, pinned = np.zeros(2**23, np.uint8), []
        for _ in range(2):
            for _ in range(40):
                bn.asarray(source)
            pinned.append(driver.counters().pinned_bytes)
        assert 2**23 < pinned[0] == pinned[1] < 40 * 2**23, pinned
    """
    scenario(simulated, script)


def test_threads_upload_to_two_cards(simulated):
    script = """
        from concurrent.futures import ThreadPoolExecutor

        def work(seed):
            with bn.use_device(f"cuda:{seed % 2}"):
                accumulate(6, seed)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    """
    scenario(simulated, script, devices=2)
