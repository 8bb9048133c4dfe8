"""Damaged copies of trees of values, and of bytes. Each comes with a text that says how."""

import math

import numpy as np

import burnish as bn

PLAIN = [None, True, 0, 1, -1, 3, 2**31 - 1, 2**40, 2**63, 2**64, 10**400, 0.5, 1e300, 5e-324]
PLAIN += [math.nan, math.inf, "", "junk", "\0", "\ud800", [], [[]], [None], [-1], ["junk"], {}]
PLAIN += [{"junk": 1}]
WITH_TENSORS = [
    *PLAIN,
    np.ones(()),
    np.ones(0),
    np.ones(7),
    np.full(2, -1),
    np.ones(2, "complex64"),
]


def edits(tree, values=PLAIN, path=""):
    """Yield each copy of `tree` in which one node is another value, or is missing or added."""
    for value in values:
        yield f"{path}={value!r:.30}", bn.asarray(value) if isinstance(value, np.ndarray) else value
    if isinstance(tree, dict):
        yield f"{path} and more", {**tree, "junk": next(iter(tree.values()), 1)}
        for key, item in _ends(list(tree.items()), 40):
            yield f"{path}/{key} gone", {k: v for k, v in tree.items() if k != key}
            for how, new in edits(item, values, f"{path}/{key}"):
                yield how, {**tree, key: new}
    elif isinstance(tree, list | tuple):
        yield f"{path} twice", tree + tree
        for i, item in _ends(list(enumerate(tree)), 6):
            yield f"{path}/{i} gone", tree[:i] + tree[i + 1 :]
            for how, new in edits(item, values, f"{path}/{i}"):
                yield how, type(tree)([*tree[:i], new, *tree[i + 1 :]])


def _ends(items, count):
    return items if len(items) <= count else items[: count - 1] + items[-1:]


def byte_edits(data, rng, count, within=None):
    """Yield copies of `data` that are cut short, or changed in their first `within` bytes."""
    for _ in range(count):
        at = rng.randrange(min(within or len(data), len(data)))
        number = rng.choice([0, 1, 9, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1])
        new = rng.choice(
            [rng.randbytes(1), number.to_bytes(8, "little"), b"%d" % rng.randrange(10)]
        )
        if rng.random() < 0.1:
            yield f"cut at {at}", data[:at]
        else:
            yield f"{new!r} at {at}", data[:at] + new + data[at + len(new) :]
