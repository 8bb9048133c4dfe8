"""Choosing among a program's cases, and failing for an input that none of them takes.

ONNX has no assertion, so a broken condition is an index out of range. A runtime's error names the
node that failed, and that node's name is the condition.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

from burnish._export.onnx import views
from burnish._export.onnx.builder import Builder, Value
from burnish._export.onnx.formulas import Condition, Polynomial, atom

_RELATIONS: dict[str, Callable[[Value, Value], Value]] = {
    "eq": Value.equals,
    "ne": lambda a, b: ~a.equals(b),
    "lt": operator.lt,
    "le": operator.le,
}


def holds(b: Builder, conditions: Sequence[Condition]) -> Value:
    """Return whether all of them do, as a vector of one."""
    truths = []
    for each in conditions:
        sides = [b.number(each.a), b.number(each.b)]
        dtype = "int64" if all(x.dtype == "int64" for x in sides) else "float64"
        truths.append(_RELATIONS[each.relation](*(x.cast(dtype) for x in sides)))
    return functools.reduce(operator.and_, truths) if truths else b.constant([True], "bool")


def verdict(b: Builder, cases: Sequence[Sequence[Condition]]) -> Value | None:
    """Return a vector of one 0 that fails for sizes which the program refuses, if there are any."""
    checks = []
    # A runtime does not check that the axes which share a name have one size.
    for x in b.main.inputs:
        for axis, size in enumerate(x.shape):
            if isinstance(size, Polynomial) and b.symbols[size] != (x, axis):
                first, at = b.symbols[size]
                text = f"{x.name}.shape[{axis}] == {first.name}.shape[{at}]"
                checks.append((b.axis_size(x, axis).equals(b.number(size)), text))
    if all(cases):
        later = [holds(b, conditions) for conditions in cases[1:]]
        for each in cases[0]:
            checks.append((functools.reduce(operator.or_, later, holds(b, [each])), each.text))
    if not checks:
        return None
    # The conditions leave out whatever follows from this.
    names = [name for size in b.symbols for (name,), _ in size.terms]
    zero = b.constant([0])
    for truth, text in [(b.number(atom(name)) > 0, f"{name} >= 1") for name in names] + checks:
        # Each reads the one before, so the first that is broken is the one to fail.
        zero = b.add("Gather", [zero, (~truth).cast("int64")], *zero.type, axis=0)
        assert zero.step is not None
        zero.step.name = f"expected {text}"
    return zero


def after(zero: Value, x: Value) -> Value:
    """Return a copy of `x` that has to wait for `zero`.

    A Reshape would copy nothing, but ONNX Runtime merges it into the next, and drops the checks.
    """
    work = views.with_rank(x.cast("float32") if x.dtype == "bfloat16" else x, max(x.rank, 1))
    copy = x.builder.add("Expand", [work, zero + 1], *work.type)
    # The runtime cannot infer that shape, and fuses operators only where it knows theirs.
    copy.is_declared = True
    return views.reshape(copy.cast(x.dtype), x.shape)


def waits_for(zero: Value, x: Value) -> bool:
    """Whether `x` is made of `zero`, without a look into subgraphs."""
    waiting, seen = [x], {x}
    while waiting and zero not in seen:
        step = waiting.pop().step
        new = {each for each in (step.inputs if step else ()) if each is not None} - seen
        seen |= new
        waiting.extend(new)
    return zero in seen
