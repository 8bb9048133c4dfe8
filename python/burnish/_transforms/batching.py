"""`vmap`."""

import numbers
from collections.abc import Callable
from typing import Any

from burnish import _core
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._transforms.leaves import ARRAYS, check_callable, per_leaf
from burnish._transforms.transformed import Transformed
from burnish._trees import _tree

__all__ = ["vmap"]


def _axes(name: str, spec: Any, tree: Any) -> list[int | None]:
    found = per_leaf("vmap", spec, tree, lambda x: x is None or isinstance(x, numbers.Integral))
    return [None if axis is None else _arguments.integer("vmap", name, axis) for axis in found]


def vmap(
    f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: int | None = None
) -> Callable[..., Any]:
    """Make a function of a batch from a function of one example. It does not loop.

    `in_axes` gives the axis that the examples lie along: one for all positional arguments, or a
    tuple with an entry or a tree for each. `None` shares an argument between the examples, as a
    module has to be. Keyword arguments are mapped along axis 0. `out_axes` places the examples in
    the results. Each example draws its own random numbers.

    >>> dot = bn.vmap(lambda row, v: (row * v).sum(), in_axes=(0, None))
    >>> dot(bn.asarray([[1, 2], [3, 4]]), bn.asarray([1, 1])).tolist()
    [3, 7]
    """
    check_callable("vmap", f)
    size = None if axis_size is None else _arguments.integer("vmap", "axis_size", axis_size, low=0)

    def batched(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(in_axes, tuple | list) and len(in_axes) != len(args):
            reason = f"in_axes has {len(in_axes)} entries for {len(args)} positional arguments"
            raise ArgumentError("vmap", reason, {"in_axes": in_axes})
        leaves = _tree.flatten((args, kwargs))[0]
        axes = _axes("in_axes", in_axes, args) + _axes("in_axes", 0, kwargs)
        mapped = {place: axis for place, axis in enumerate(axes) if axis is not None}
        for leaf in (leaves[place] for place in mapped):
            if not isinstance(leaf, ARRAYS):
                reason = f"cannot map over a {type(leaf).__name__}; give it None in in_axes"
                raise ArgumentError("vmap", reason, {"in_axes": in_axes})
        shape: _tree.Structure = None

        def flat(examples: list[Tensor]) -> tuple[list[Any], list[int | None]]:
            nonlocal shape
            given = dict(enumerate(leaves))
            handles: dict[tuple[int, int], Tensor] = {}
            for (place, axis), example in zip(mapped.items(), examples, strict=True):
                # One tensor under two names stays one handle.
                given[place] = handles.setdefault((id(leaves[place]), axis), example)
            own_args, own_kwargs = _tree.replaced((args, kwargs), given.values(), flags=False)
            result = f(*own_args, **own_kwargs)
            outputs, shape = _tree.flatten(result)
            return outputs, _axes("out_axes", out_axes, result)

        results = _core.vmap(flat, [leaves[place] for place in mapped], [*mapped.values()], size)
        return _tree.unflatten(shape, results)

    return Transformed(batched, vmap, f, in_axes=in_axes, out_axes=out_axes, axis_size=axis_size)
