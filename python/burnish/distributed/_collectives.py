"""The collectives on trees: checking them, and taking them apart into tensors that can travel."""

import functools
import numbers
from typing import Any, TypeVar

from burnish import _core
from burnish._array.common import cast, check_choice, named, tensor, widened
from burnish._base import _arguments
from burnish._core import DType, Tensor
from burnish._errors import ArgumentError, DTypeError
from burnish._trees import _names, _tree
from burnish.distributed import _buckets, _world
from burnish.distributed._notes import Facts, Note, TensorType

__all__ = ["all_gather", "all_reduce", "barrier", "broadcast"]

_T = TypeVar("_T")


def barrier() -> None:
    """Return once every rank has called this.

    >>> bn.distributed.barrier()
    """
    _exchange("barrier", "is in barrier", "broadcast", {}, [])


def broadcast(tree: _T, root: int = 0) -> _T:
    """Return the rank `root`'s tree. The other ranks pass one of the same shapes and dtypes.

    >>> model = nn.Linear(2, 1)
    >>> _ = model.load_state_dict(bn.distributed.broadcast(model.state_dict()))
    """
    op, size = "broadcast", _world.place("broadcast").size
    if not 0 <= (root := _arguments.integer(op, "root", root)) < size:
        reason = f"root must be a rank from 0 to {size - 1}, got {root}"
        raise ArgumentError(op, reason, {"root": root})
    return broadcast_as(op, f"is in broadcast from rank {root}", tree, root)


def all_gather(tree: _T) -> _T:
    """Return the tree with each leaf stacked over the ranks, on a new first axis.

    >>> bn.distributed.all_gather({"x": bn.ones((4, 3))})["x"].shape
    (1, 4, 3)
    """
    parts = _Parts("all_gather", tree)
    gathered = parts.exchange("is in all_gather", "gather", parts.leaves)
    return parts.rebuilt(gathered)  # type: ignore[no-any-return]


def all_reduce(tree: _T, op: str = "mean") -> _T:
    """Return the tree with each leaf's `"mean"`, `"sum"`, `"min"` or `"max"` over the ranks.

    Every rank gets the same bits, in the dtype that `bn.mean` or `bn.sum` would give. Float16 and
    bfloat16 are added as float32. Under `jit`, gradients travel while the rest of the backward pass
    runs. A gradient stays unreached only if it is so on every rank.

    >>> bn.distributed.all_reduce({"rows": 32, "loss": bn.asarray(0.5)}, "sum")["rows"].item()
    32
    """
    named("all_reduce")(check_choice)("op", op, ("mean", "sum", "min", "max"))
    return reduce_as("all_reduce", f"is in all_reduce with op={op!r}", tree, op)


def broadcast_as(op: str, doing: str, tree: _T, root: int) -> _T:
    """Do `broadcast` as a part of the call `op`."""
    parts = _Parts(op, tree)
    received = parts.exchange(doing, "broadcast", parts.leaves, root)
    return parts.rebuilt(received)  # type: ignore[no-any-return]


def reduce_as(op: str, doing: str, tree: _T, how: str) -> _T:
    """Do `all_reduce` as a part of the call `op`."""
    parts = _Parts(op, tree)
    dtypes = [_reduced_dtype(op, x.dtype, how) for x in parts.leaves]
    terms = [cast(x, dtype) for x, dtype in zip(parts.leaves, dtypes, strict=True)]
    terms = [widened(x) if x.dtype.kind == "f" else x for x in terms]
    totals = parts.exchange(doing, "sum" if how == "mean" else how, terms)
    if how == "mean":
        size = _world.place(op).size
        totals = [_divided(total, size) for total in totals]
    results = [cast(total, dtype) for total, dtype in zip(totals, dtypes, strict=True)]
    return parts.rebuilt(results)  # type: ignore[no-any-return]


def _divided(x: Tensor, count: int) -> Tensor:
    # A complex division would make NaN of an infinite part.
    return _core.complex(x.real / count, x.imag / count) if x.dtype.kind == "c" else x / count


def _reduced_dtype(op: str, dtype: DType, how: str) -> DType:
    if how in ("min", "max") and dtype.kind == "c":
        reason = f"complex numbers have no {how}, got {dtype.name}; pass their real parts or abs"
        raise DTypeError(op, reason, {"dtype": dtype})
    if how in ("min", "max") or dtype.kind in "fc":
        return dtype
    return _core.float32 if how == "mean" else _core.uint64 if dtype.kind == "u" else _core.int64


def _exchange(
    op: str, doing: str, kind: str, facts: Facts, leaves: list[Tensor], root: int = 0
) -> list[Tensor]:
    if _world.place(op).size == 1:
        return [x[None] if kind == "gather" else x.copy() for x in leaves]
    world = _world.joined()
    assert world is not None
    parts = [part for x in leaves for part in ((x.real, x.imag) if x.dtype.kind == "c" else (x,))]
    # The buckets and their routes follow from the devices, so the ranks have to agree on those.
    devices = list(dict.fromkeys(x.device for x in parts))
    if len(devices) > 1:
        facts = {**facts, "the order of devices": str([devices.index(x.device) for x in parts])}
    if world.nccl is not None:
        carried = sum(world.nccl.carries(x, kind) for x in parts)
        facts = {**facts, "the number of tensors on the card that NCCL has": str(carried)}
    moved = iter(_buckets.exchange(world, Note(op, doing, facts), kind, root, parts))
    return [
        _core.complex(next(moved), next(moved)) if x.dtype.kind == "c" else next(moved)
        for x in leaves
    ]


class _Parts:
    """A tree as tensors that can travel, and whether each gradient among them is reached."""

    def __init__(self, op: str, tree: object) -> None:
        self._op = op
        self.leaves, self._structure, self._facts = _taken_apart(op, tree)
        self._places = list(_tree.places(self._structure, tree, op))
        self._reached = [place.reached() for place in self._places]

    def exchange(self, doing: str, kind: str, terms: list[Tensor], root: int = 0) -> list[Tensor]:
        floats = [x for x in terms if x.dtype.kind == "f"]
        # Another rank may pass a `Grads` where this one passes a plain dict.
        if not (floats and _has_dict(self._structure)) or _world.place(self._op).size == 1:
            return _exchange(self._op, doing, kind, self._facts, terms, root)
        # With the dtype and device of a leaf, the flags share its bucket.
        dtype, device = floats[-1].dtype, floats[-1].device
        if any(isinstance(each, Tensor) for each in self._reached):
            own = _core.stack([_core.asarray(each, dtype, device=device) for each in self._reached])
        else:
            own = _core.asarray(self._reached, dtype, device=device)
        sent = [*terms, -own if kind == "min" else own]
        *results, flags = _exchange(self._op, doing, kind, self._facts, sent, root)
        for at, place in enumerate(self._places):
            if place.grads is not None and (self._reached[at] is not True or kind == "broadcast"):
                self._reached[at] = flags[..., at].any()
        return results

    def rebuilt(self, results: list[Tensor]) -> Any:
        tree = _tree.unflatten(self._structure, results)
        places = _tree.places(self._structure, tree, self._op)
        for place, reached in zip(places, self._reached, strict=True):
            place.mark(reached)
        return tree


def _has_dict(structure: _tree.Structure) -> bool:
    if structure is None:
        return False
    return issubclass(structure.kind, dict) or any(map(_has_dict, structure.children))


def _taken_apart(op: str, tree: object) -> tuple[list[Tensor], _tree.Structure, Facts]:
    """Return a tree's leaves as tensors, its structure, and what each leaf is by name."""
    given, structure = _tree.flatten(tree)
    leaves: list[Tensor] = []
    facts: dict[str, TensorType] = {}
    for keys, leaf in zip(_tree.paths(structure), given, strict=True):
        path = functools.reduce(_names.join, keys, "")
        name = repr(path) if path else "the tensor"
        if not (hasattr(leaf, "__array__") or isinstance(leaf, numbers.Number)):
            hint = "; pass its state_dict()" * hasattr(leaf, "state_dict")
            got = type(leaf).__name__ + f" at {name}" * bool(path)
            raise TypeError(f"{op}: expected tensors, arrays or numbers, got {got}{hint}")
        leaves.append(named(op)(tensor)(leaf))
        while name in facts:
            name += " again"
        facts[name] = TensorType.of(leaves[-1])
    return leaves, structure, facts
