"""A compiled function that tells how often its Python has run, and how often it was compiled."""

import io
from contextlib import redirect_stdout

import burnish as bn


class Counted:
    """It counts by printing, which is the one effect that does not make the Python run again."""

    def __init__(self, function):
        def printing(*args, **kwargs):
            print(end="\0")
            return function(*args, **kwargs)

        self.jitted, self._printed = bn.jit(printing), io.StringIO()

    def __call__(self, /, *args, **kwargs):
        with redirect_stdout(self._printed):
            return self.jitted(*args, **kwargs)

    @property
    def runs(self):
        return self._printed.getvalue().count("\0")

    @property
    def compilations(self):
        return self.jitted._cache.programs.compilations
