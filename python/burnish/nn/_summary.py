"""The table that `Module.summary` gives, from one real call whose effects are then undone."""

from __future__ import annotations

import dataclasses
import itertools
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType, MethodType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from burnish import _core, random
from burnish._core import Tensor
from burnish._errors import BurnishError, TraceError
from burnish._transforms.gradients import vjp
from burnish._trees import _names, _tree
from burnish.nn import _training_flag
from burnish.nn._members import Members

if TYPE_CHECKING:
    from burnish.nn._module import Module

# The most shapes that one row lists, for a module that is called many times.
_SHAPES_SHOWN = 3


class _Observer(threading.local):
    # While a summary runs: by the id of each module, the shapes of its outputs, call by call.
    calls: dict[int, list[str]] | None = None


observer = _Observer()


def note(calls: dict[int, list[str]], module: Module, output: object) -> None:
    """Record one call of `module`."""
    shapes = [str(leaf.shape) for leaf in _tree.flatten(output)[0] if isinstance(leaf, Tensor)]
    text = shapes[0] if len(shapes) == 1 else f"[{_first_few(shapes, ', ')}]"
    calls.setdefault(id(module), []).append(text if shapes else type(output).__name__)


def summarize(model: Module, example: object) -> str:
    """Return the text of `Module.summary`."""
    if _core.in_transform():
        raise TraceError("summary", "call it outside jit and grad, where it can undo its effects")
    calls = _observe(model, example)
    rows = [("Module", "Type", "Output shape", "Parameters", "")]
    first_names: dict[int, str] = {}
    members = Members(model)
    for path, module in members.modules():
        name = path or "(model)"
        if (first := first_names.setdefault(id(module), name)) != name:
            rows.append((name, type(module).__name__, "", "", f"the same as {first}"))
        else:
            counted = _count_own(members, module, path, first_names)
            rows.append((name, type(module).__name__, _outputs(calls.get(id(module))), *counted))
    return "\n".join([*_table(rows), *_totals(model)])


def as_arguments(model: Module, example: object) -> tuple[Any, ...]:
    """Return the arguments for a call of `model` on `example`, or on the items of a tuple."""
    # With every weight quantized, a layer's empty buffer still has the dtype and the device.
    floats = (vars(each)["_floats"] for each in model.modules() if any(each._packed_weights()))
    like = next(itertools.chain(model.parameters().values(), floats), None)
    leaves, structure = _tree.flatten(example if type(example) is tuple else (example,))
    return tuple(_tree.unflatten(structure, [_as_input(leaf, like) for leaf in leaves]))


def evaluate_uncompiled(model: Module, arguments: tuple[Any, ...]) -> None:
    """Call `model` in evaluation mode, so that the Python of every module in it runs."""

    def run(unused: Tensor) -> Tensor:
        with _training_flag.private(model.modules()):
            model.eval()(*arguments)
        return unused

    # Within a transform, a compiled part runs as Python.
    vjp(run, _core.zeros((), device="cpu"))


def _observe(model: Module, example: object) -> dict[int, list[str]]:
    arguments = as_arguments(model, example)
    calls: dict[int, list[str]] = {}
    with restoring_state([list(model.modules()), arguments, random._stream()]):
        outer, observer.calls = observer.calls, calls
        try:
            evaluate_uncompiled(model, arguments)
        finally:
            observer.calls = outer
    return calls


def _as_input(leaf: object, like: Tensor | None) -> object:
    """Put host data on the model's device, with its floats in the model's dtype."""
    from burnish.data import _frames, _schema

    if _frames.is_frame(leaf) or _frames.is_series(leaf):
        leaf = _schema.Table.of(leaf).encode("summary", "the example", leaf, owner="it has")
    if not isinstance(leaf, np.ndarray):
        return leaf
    dtype = (_core.float32 if like is None else like.dtype) if leaf.dtype.kind == "f" else None
    return _core.asarray(leaf, dtype, device=None if like is None else like.device)


@contextmanager
def restoring_state(root: object) -> Iterator[None]:
    """Afterwards, put back every tensor, attribute and item that can be reached from `root`."""
    seen: dict[int, object] = {}
    waiting = [root]
    with ExitStack() as undo:
        while waiting:
            # What a hook or a callback has gathered is the caller's to keep.
            for _, item, _ in _names.walk(waiting.pop(), stop=(FunctionType, MethodType)):
                if id(item) in seen:
                    continue
                seen[id(item)] = item
                if isinstance(item, Tensor):
                    # A freed tensor has no value to keep.
                    with suppress(BurnishError):
                        undo.callback(_put_back, item, item.copy())
                elif isinstance(item, dict | set | list | deque):
                    undo.callback(_refill, item, item.copy())
                elif _keeps_state(item):
                    waiting.append(vars(item))
        yield


def _keeps_state(item: object) -> bool:
    is_record = isinstance(item, random.Generator | SimpleNamespace) or dataclasses.is_dataclass(
        type(item)
    )
    return (is_record or _tree.is_sealed(type(item))) and hasattr(item, "__dict__")


def _put_back(handle: Tensor, saved: Tensor) -> None:
    # The first restores a dtype or device, and the second a place on the tape of `backward`.
    _core.rebind(handle, saved)
    handle.assign(saved)


def _refill(container: Any, saved: Any) -> None:
    # Another thread may be reading it, so one that is as it was is left alone.
    now, then = ([*x, *(x.values() if isinstance(x, dict) else ())] for x in (container, saved))
    if list(map(id, now)) == list(map(id, then)):
        return
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(saved)


def _outputs(shapes: list[str] | None) -> str:
    if shapes is None:
        return "not called"
    text = _first_few(list(dict.fromkeys(shapes)), " or ")
    return text if len(shapes) == 1 else f"{text} in {len(shapes)} calls"


def _first_few(texts: list[str], separator: str) -> str:
    return separator.join(texts[:_SHAPES_SHOWN] + ["..."] * (len(texts) > _SHAPES_SHOWN))


def _count_own(
    members: Members, module: Module, path: str, first_names: dict[int, str]
) -> tuple[str, str]:
    """Return the size of the module's own parameters that are new to the table, and remarks."""
    new, remarks, packed = [], [], 0
    for key, leaf in members.parameters(module):
        name = _names.join(path, key)
        if (first := first_names.setdefault(id(leaf), name)) == name:
            new.append(leaf)
        else:
            remarks.append(f"{key} is {first}")
    if frozen := _size(p for p in new if not p._trainable):
        remarks.insert(0, "frozen" if frozen == _size(new) else f"{frozen:,} frozen")
    for key, buffers, scheme, size in module._packed_weights():
        name = _names.join(path, key)
        if (first := first_names.setdefault(id(buffers[0]), name)) == name:
            packed += size
            remarks.append(f"{key} in {scheme}, {_bytes(buffers):,} bytes")
        else:
            remarks.append(f"{key} is {first}")
    return f"{_size(new) + packed:,}" if new or packed else "", "; ".join(remarks)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size * tensor.dtype.itemsize for tensor in tensors)


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size for tensor in tensors)


def _table(rows: list[tuple[str, str, str, str, str]]) -> list[str]:
    a, b, c, d = (max(len(row[i]) for row in rows) for i in range(4))
    heading, *lines = (
        f"{name:{a}}  {kind:{b}}  {shape:{c}}  {count:>{d}}  {remarks}".rstrip()
        for name, kind, shape, count, remarks in rows
    )
    return [heading, "-" * len(heading), *lines, "-" * len(heading)]


def _totals(model: Module) -> list[str]:
    parameters = model.parameters().values()
    packed = {id(each[1][0]): each for m in model.modules() for each in m._packed_weights()}
    total, trainable = _size(parameters), _size(p for p in parameters if p._trainable)
    kinds = f"{trainable:,} trainable, {total - trainable:,} frozen"
    if quantized := sum(size for *_, size in packed.values()):
        kinds += f", {quantized:,} quantized"
    lines = [f"Parameters: {total + quantized:,} ({kinds})"]
    if packed:
        sizes: Counter[str | None] = Counter()
        for _, own, scheme, _ in packed.values():
            sizes[scheme] += _bytes(own)
        parts = [f"{size:,} in {scheme}" for scheme, size in sizes.most_common()]
        parts.append(f"{_bytes(parameters):,} not quantized")
        lines.append(f"Bytes: {sizes.total() + _bytes(parameters):,} ({', '.join(parts)})")
    counted = {id(each) for _, own, *_ in packed.values() for each in own}
    if buffers := _size(each for each in model.buffers().values() if id(each) not in counted):
        lines.append(f"Buffers: {buffers:,}")
    return lines
