"""`profile`: the time, calls and bytes of each kernel in a block of code."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from burnish import _core
from burnish._base import _arguments
from burnish._diagnostics._timing import show_seconds
from burnish._errors import FileError, TraceError
from burnish._io._serialize import as_path

__all__ = ["profile"]

_NAME_WIDTH = 44


class Kernel(NamedTuple):
    """All the calls of one kernel on operands of one type. The numbers are totals."""

    name: str
    operands: str
    device: str
    calls: int
    seconds: float
    bytes: int
    flops: int


class Profile:
    """What `profile` has recorded. It is filled in when the block ends."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._kernels: list[Kernel] = []
        self._calls: list[tuple[int, float, float]] = []

    @property
    def kernels(self) -> list[Kernel]:
        """The kernels, from the one that took longest in all."""
        return sorted(self._kernels, key=lambda kernel: -kernel.seconds)

    def table(self, limit: int | None = 20) -> str:
        """Return a line for each of the `limit` costliest kernels, and the totals of all."""
        if limit is not None:
            limit = _arguments.integer("table", "limit", limit, low=0)
        kernels = self.kernels
        total = sum(kernel.seconds for kernel in kernels)
        titles = "Time", "Share", "Calls", "MB", "GB/s", "GFLOP/s", "Kernel", "Operands"
        rows = [titles, *(_cells(kernel, total) for kernel in kernels[:limit])]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([*map(str.rjust, row[:6], widths), row[6].ljust(widths[6]), row[7]])
            for row in rows
        ]
        if rest := kernels[len(rows) - 1 :]:
            lines.append(f"{len(rest)} more: {show_seconds(sum(each.seconds for each in rest))}")
        calls, size = sum(each.calls for each in kernels), sum(each.bytes for each in kernels)
        share = f"{show_seconds(total)} of the block's {show_seconds(self.seconds)}"
        return "\n".join([*lines, f"Total: {calls} calls, {size / 1e6:.1f} MB, {share}"])

    def __str__(self) -> str:
        return self.table()

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the first 1,048,576 calls as a Chrome trace, which Perfetto opens."""
        import json

        path = as_path("save_trace", path)
        tracks = {name: at for at, name in enumerate({k.device: 0 for k in self._kernels}, 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
            for name, track in tracks.items()
        ]
        for index, start, seconds in self._calls:
            name, operands, device, calls, _, size, flops = self._kernels[index]
            about = {"operands": operands, "bytes": size // calls, "flops": flops // calls}
            place = {"pid": 1, "tid": tracks[device], "ts": start * 1e6, "dur": seconds * 1e6}
            events.append({"ph": "X", "name": name, **place, "args": about})
        try:
            with open(path, "w", encoding="utf-8") as file:
                json.dump({"traceEvents": events}, file)
        except OSError as error:
            reason, details = f"cannot write {path}: {error.strerror}", {"errno": error.errno}
            raise FileError("save_trace", reason, {"path": path, **details}) from error


def _cells(kernel: Kernel, total: float) -> tuple[str, ...]:
    name, operands, device, calls, seconds, size, flops = kernel
    nanoseconds = max(seconds * 1e9, 1)
    return (
        show_seconds(seconds),
        f"{seconds / total:.1%}" if total else "",
        str(calls),
        f"{size / 1e6:.1f}",
        f"{size / nanoseconds:.1f}",
        f"{flops / nanoseconds:.1f}" if flops else "",
        name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..]",
        operands if device == "cpu" else f"{operands} on {device}",
    )


@contextmanager
def profile() -> Iterator[Profile]:
    """Time each kernel, eager or compiled, that this thread runs inside a `with` block.

    Kernels then run one at a time, with a wait for the device after each. Run the code once
    beforehand, or a GPU's times include compiling. Print the result for a table.

    >>> a = bn.random.normal((8, 8))
    >>> with bn.profile() as report:
    ...     b = a @ a @ a
    >>> [(kernel.name, kernel.calls, kernel.flops) for kernel in report.kernels]
    [('matmul', 2, 2048)]
    """
    if _core.is_tracing():
        raise TraceError("profile", "nothing runs while tracing; put the block around the call")
    report = Profile()
    _core.start_profile()
    try:
        yield report
    finally:
        report.seconds, rows, report._calls = _core.stop_profile()
        report._kernels = [Kernel(*row) for row in rows]
