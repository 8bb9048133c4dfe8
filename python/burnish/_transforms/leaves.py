"""Between the trees that users' functions see and the flat lists of the core."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from burnish import _core
from burnish._core import Tensor
from burnish._trees import _tree

ARRAYS = (Tensor, np.ndarray)
NUMBERS = (int, float, complex, np.generic)


def check_callable(op: str, *functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise TypeError(f"{op} expected a function, got {type(function).__name__}")


class Template:
    """A tree without its tensors and arrays. Its other leaves stay as they are."""

    def __init__(self, tree: Any, flags: bool = False) -> None:
        leaves, self.structure = _tree.flatten(tree, flags=flags)
        self.places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, ARRAYS)]
        self._rest = [None if isinstance(leaf, ARRAYS) else leaf for leaf in leaves]

    def take(self, tree: Any, op: str) -> list[Any]:
        """Return what `tree` holds in the tensors' places."""
        leaves = _tree.leaves_like(self.structure, tree, op)
        return [leaves[place] for place in self.places]

    def fill(self, tensors: Iterable[Any]) -> Any:
        leaves = list(self._rest)
        for place, tensor in zip(self.places, tensors, strict=True):
            leaves[place] = tensor
        return _tree.unflatten(self.structure, leaves)


def split(tree: Any, *, flags: bool = False) -> tuple[list[Any], Template]:
    template = Template(tree, flags)
    return template.take(tree, "tree"), template


def with_tensors(tree: Any) -> Any:
    """Copy the containers, with tensors for NumPy arrays, beside the first tensor if any."""
    leaves, structure = _tree.flatten(tree, flags=True)
    device = next((x.device for x in leaves if isinstance(x, Tensor)), None)
    arrays = {id(x): _core.asarray(x, device=device) for x in leaves if isinstance(x, np.ndarray)}
    return _tree.unflatten(structure, [arrays.get(id(x), x) for x in leaves])


def per_leaf(op: str, spec: Any, tree: Any, is_leaf: Callable[[Any], bool]) -> list[Any]:
    """Return an entry of `spec` for each leaf of `tree`. One entry may stand for a subtree."""
    if is_leaf(spec):
        return [spec] * len(_tree.flatten(tree)[0])
    parts = _tree.split(tree)
    if parts is None:
        return [spec]
    keys, extra, children = parts[0], parts[1], list(parts[2])
    kind = type(spec) if {type(spec), type(tree)} <= {list, tuple} else type(tree)
    entries = _tree.leaves_like(_tree.Branch(kind, keys, extra, (None,) * len(children)), spec, op)
    pairs = zip(entries, children, strict=True)
    return [leaf for entry, child in pairs for leaf in per_leaf(op, entry, child, is_leaf)]
