"""Functions on trees: tensors in tuples, lists, dicts and dataclasses. `None` holds no leaf."""

from collections.abc import Callable
from typing import Any

from burnish._trees import _tree

__all__ = ["leaves", "map"]


def leaves(tree: Any) -> list[Any]:
    """Return the leaves in order. A dict's come in its own order, where JAX sorts the keys.

    >>> bn.tree.leaves({"b": (1, None), "a": [2, 3]})
    [1, 2, 3]
    """
    return _tree.flatten(tree)[0]


def map(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Return `tree` with each leaf replaced by `f` of it and of its match in each of `rest`.

    An entry of a `Grads` stays unreached if it is so in each tree of gradients.

    >>> bn.tree.map(lambda a, b: a + b, {"x": 1, "y": (2,)}, {"y": (20,), "x": 10})
    {'x': 11, 'y': (22,)}
    """
    return _tree.map_leaves("tree.map", f, tree, rest)
