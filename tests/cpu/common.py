"""What the tests of the CPU's kernels share."""

from contextlib import contextmanager

import burnish as bn


@contextmanager
def thread_count(count):
    before = bn.get_num_threads()
    bn.set_num_threads(count)
    try:
        yield
    finally:
        bn.set_num_threads(before)
