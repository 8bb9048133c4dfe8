"""Compiling the steps of generation and of the jobs."""

import functools

from burnish._jit import Jitted

# Their callers did not ask for `jit`, and could do nothing about its warnings.
compiled = functools.partial(Jitted, warns=False)
