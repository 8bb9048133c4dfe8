"""Work that a traced function gives to other threads, which see nothing of the trace."""

from types import FrameType

from burnish import _core
from burnish._core import Tensor
from burnish._guards.reach import Reach

_STARTS = {("threading", "start"), ("concurrent.futures.thread", "submit")}
_WAITS = {("threading", "join"), ("threading", "wait"), ("concurrent.futures._base", "result")}
NAMES = frozenset(name for _, name in _STARTS | _WAITS)


class Workers:
    """Tells whether the order of a function's assignments and its workers' could matter.

    Any other thread's assignment may as well have come before the call, and so needs no check.
    """

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        # The tensors that the call is passed, which are no part of the reach.
        self.arguments: list[Tensor] = []
        # By id: each tensor that the function could have read when it gave out work, and its value.
        self._before: dict[int, tuple[Tensor, Tensor]] = {}
        self._has_assigned = self._may_have_read = False

    def note(self, frame: FrameType) -> None:
        """Take in a call of a function that has one of the `NAMES`."""
        call = frame.f_globals.get("__name__"), frame.f_code.co_name
        if call in _STARTS:
            targets = (node.target for node in self._reach.nodes.values())
            tensors = self.arguments + [x for x in targets if issubclass(type(x), Tensor)]
            self._has_assigned = any(map(_core.is_assigned, tensors))
            self._before = _core.untraced(lambda: _snapshots(tensors)) | self._before
        # Starting a thread waits too, until it runs.
        elif call in _WAITS and frame.f_back and frame.f_back.f_globals is not frame.f_globals:
            self._may_have_read |= self._has_assigned

    def conflict(self) -> str | None:
        if self._may_have_read:
            return "assigns to a tensor and then waits for a thread, which would see the old value"
        pairs = self._before.values()
        if pairs and not _core.untraced(lambda: all(_core.same_value(*pair) for pair in pairs)):
            return "gives work to a thread that assigns to one of its tensors"
        return None


def _snapshots(tensors: list[Tensor]) -> dict[int, tuple[Tensor, Tensor]]:
    return {id(x): (x, x.copy()) for x in tensors if not _core.is_traced(x)}
