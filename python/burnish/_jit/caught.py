"""Reads of a traced tensor that would go unnoticed: under `except Exception`, or as text."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from burnish._core import Tensor
from burnish._errors import TraceError, tracing
from burnish._trees import _names, _tree

_R = TypeVar("_R")


def uncaught(run: Callable[[], _R]) -> _R:
    """Call `run`, and raise if it has caught the refusal to read a traced tensor.

    The plain call would have read the values, and so would not have taken that handler.
    """
    raised: list[TraceError] = []
    outer, tracing.raised = tracing.raised, raised
    try:
        result = run()
        for error in raised:
            if place := _handler(error):
                reason = f"{place} has caught an error that the plain call does not raise ({error})"
                raise TraceError("jit", reason) from error
        return result
    finally:
        tracing.raised = outer
        # An error holds its frames, this one among them, and they hold tensors.
        raised.clear()


def refuse_placeholders(
    op: str, kept: Iterable[object], is_old: Callable[[object], bool] | None = None
) -> None:
    """Raise if the text of a traced tensor is in what outlives a trace, or in its containers.

    With `is_old`, the attributes of a user's new objects are looked into too.
    """
    values, seen = list(kept), set()
    # The list grows meanwhile.
    for value in values:
        if type(value) is str and "(<traced>, shape=" in value:
            reason = f"the function keeps the text of a tensor that has no values yet ({value!r})"
            raise TraceError(op, f"{reason}; return or store the tensor, and format it outside")
        if type(value) is Tensor or id(value) in seen or (is_old and is_old(value)):
            continue
        seen.add(id(value))
        if (parts := _tree.split(value)) is not None:
            values += [*(parts[0] or ()), *parts[2]]
        elif is_old and _names.is_record(type(value)):
            values += _tree.attributes(value).values()


def _handler(error: TraceError) -> str | None:
    """Name the function that caught a refusal to read, unless it expected one or only logs."""
    if error.__traceback__ is None or "while jit traces" not in error.reason:
        return None
    frame = error.__traceback__.tb_frame
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if package in ("burnish", "logging") or "TraceError" in frame.f_code.co_names:
        return None
    return frame.f_code.co_qualname
