"""The collectives on trees: checking them, and taking them apart into tensors that can travel."""

import numbers
from collections.abc import Iterator
from typing import TypeVar

from burnish import _arguments, _core, _names, _tree
from burnish._array.common import cast, check_choice, named, tensor, widened
from burnish._core import DType, Tensor
from burnish._errors import ArgumentError, DTypeError
from burnish._grads import Grads
from burnish.distributed import _buckets, _world
from burnish.distributed._notes import Facts, Note, TensorType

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
    leaves, structure, facts = _taken_apart("all_gather", tree)
    gathered = _exchange("all_gather", "is in all_gather", "gather", facts, leaves)
    return _tree.unflatten(structure, gathered)  # type: ignore[no-any-return]


def all_reduce(tree: _T, op: str = "mean") -> _T:
    """Return the tree with each leaf's `"mean"`, `"sum"`, `"min"` or `"max"` over the ranks.

    Every rank gets the same bits, in the dtype that `bn.mean` or `bn.sum` would give. Halves are
    added as float32. Under `jit`, gradients travel while the rest of the backward pass runs.

    >>> bn.distributed.all_reduce({"rows": 32, "loss": bn.asarray(0.5)}, "sum")["rows"].item()
    32
    """
    named("all_reduce")(check_choice)("op", op, ("mean", "sum", "min", "max"))
    return reduce_as("all_reduce", f"is in all_reduce with op={op!r}", tree, op)


def broadcast_as(op: str, doing: str, tree: _T, root: int) -> _T:
    """Do `broadcast` as a part of the call `op`."""
    leaves, structure, facts = _taken_apart(op, tree)
    received = _exchange(op, doing, "broadcast", facts, leaves, root)
    return _tree.unflatten(structure, received)  # type: ignore[no-any-return]


def reduce_as(op: str, doing: str, tree: _T, how: str) -> _T:
    """Do `all_reduce` as a part of the call `op`."""
    leaves, structure, facts = _taken_apart(op, tree)
    dtypes = [_reduced_dtype(op, x.dtype, how) for x in leaves]
    terms = [cast(x, dtype) for x, dtype in zip(leaves, dtypes, strict=True)]
    terms = [widened(x) if x.dtype.kind == "f" else x for x in terms]
    totals = _exchange(op, doing, "sum" if how == "mean" else how, facts, terms)
    if how == "mean":
        size = _world.place(op).size
        totals = [_divided(total, size) for total in totals]
    results = (cast(total, dtype) for total, dtype in zip(totals, dtypes, strict=True))
    return _tree.unflatten(structure, results)  # type: ignore[no-any-return]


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


def _taken_apart(op: str, tree: object) -> tuple[list[Tensor], _tree.Structure, Facts]:
    """Return a tree's leaves as tensors, its structure, and what each leaf is by name."""
    given, structure = _tree.flatten(tree)
    leaves: list[Tensor] = []
    facts: dict[str, TensorType] = {}
    for path, leaf in zip(_paths(structure, ""), given, strict=True):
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


def _paths(structure: _tree.Structure, prefix: str) -> Iterator[str]:
    if structure is None:
        yield prefix
        return
    # The keys of a result of `backward` are numbers of handles, which differ from rank to rank.
    handles = structure.extra if structure.kind is Grads else ()
    unnamed = {key for key, name in handles if key == name}
    for position, child in enumerate(structure.children):
        key = position if structure.keys is None else structure.keys[position]
        yield from _paths(child, _names.join(prefix, position if key in unnamed else key))
