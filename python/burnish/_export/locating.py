"""Finding the line of the user's code at which something comes about."""

import linecache
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_LIBRARIES = {"burnish", "numpy", *sys.stdlib_module_names}


def first_line(run: Callable[[], object], has_happened: Callable[[], bool]) -> str | None:
    """Call `run`, and quote the line of the user's code that made `has_happened` true."""
    current: tuple[str, int] | None = None
    is_found = False
    caller = sys._getframe()

    def step(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal current, is_found
        if not _is_users(frame):
            return None
        is_found = is_found or has_happened()
        if not is_found:
            # After a return, the rest of the line that called goes on.
            current = _users_line(frame.f_back if event == "return" else frame, caller)
        return step

    previous = sys.gettrace()
    sys.settrace(step)
    try:
        run()
    finally:
        sys.settrace(previous)
    if current is None or not is_found:
        return None
    source = linecache.getline(*current).strip()
    return f"{current[0]}:{current[1]}" + (f" (`{source}`)" if source else "")


def _users_line(frame: FrameType | None, outermost: FrameType) -> tuple[str, int] | None:
    while frame and frame is not outermost:
        if _is_users(frame):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def _is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES
