"""Compares random programs between PyTorch, plain code and `jit`.

In `tests`, `python -m jit.search.compare FIRST COUNT` tries that many seeds, and prints those that
fail. With a count of 1 it prints the program too.
"""

import random
import sys
import warnings

import numpy as np

from jit.search import worlds
from jit.search.programs import program


def check(seed):
    text = program(seed)
    states = random.getstate(), np.random.get_state()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "jit: .* compiled")
            runs = [
                worlds.run(text, each) for each in (worlds.Torch, worlds.Plain, worlds.Compiled)
            ]
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
    for call, (expected, *others) in enumerate(zip(*runs, strict=True)):
        kinds, numbers = zip(*expected[0], strict=True)
        for name, (found, streams) in zip(("plain code", "jit"), others, strict=True):
            where = f"seed {seed}, call {call}, {name}"
            assert streams == expected[1], f"{where}: the host's streams differ"
            assert tuple(kind for kind, _ in found) == kinds, f"{where}: the types differ"
            # Everything is float64, and a few hundred steps round.
            np.testing.assert_allclose([x for _, x in found], numbers, 1e-9, 1e-11, err_msg=where)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    if count == 1:
        print(program(first))
        check(first)
    failures = 0
    for seed in range(first, first + count):
        try:
            check(seed)
        except Exception as error:
            failures += 1
            print(seed, type(error).__name__, " ".join(str(error).split())[:200], flush=True)
    sys.exit(f"{failures} of {count} programs failed" if failures else None)
