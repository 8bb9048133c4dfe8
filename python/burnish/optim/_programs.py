"""The programs with which an optimizer updates its state in place, outside `jit`."""

from collections.abc import Callable, Hashable, Iterable

from burnish import _core
from burnish._core import Tensor

MAX_PROGRAMS = 8
MAX_BYTES = 16 << 20
# A program serves one set of reached parameters, and a mixture of experts may never repeat one. So
# after this many traces, there is at most one in `TRACE_COST` updates.
FREE_TRACES, TRACE_COST = 16, 64


class UpdatePrograms:
    """Replays of an update. The core guards their tensors, and a key stands for all else."""

    def __init__(self) -> None:
        self._programs = _core.Programs(MAX_PROGRAMS, MAX_BYTES)
        # From the newest. The list is replaced and never changed, so threads need no lock.
        self._replays: list[tuple[Hashable, _core.Compiled]] = []
        self._credit = FREE_TRACES * TRACE_COST

    def replay(self, key: Hashable, inputs: list[Tensor]) -> bool:
        """Run a program that suits `inputs`, and return whether there was one."""
        self._credit = min(self._credit + 1, FREE_TRACES * TRACE_COST)
        for own, program in self._replays:
            if own == key and not isinstance(program.call(inputs), str):
                return True
        return False

    def add(
        self, key: Hashable, inputs: list[Tensor], state: Iterable[Tensor], run: Callable[[], None]
    ) -> None:
        """Compile `run`, which reads `inputs` and assigns to `state`, if that can and may pay."""
        if self._credit < TRACE_COST:
            return
        self._credit -= TRACE_COST
        recording, _ = _core.trace(run, inputs, ())
        try:
            if recording.obstacle([]) is None:
                # A gradient may be the very handle of a parameter.
                own = {*map(id, state)}
                pinned = [id(x) in own for x in inputs]
                program = recording.replay(self._programs, [], [], pinned, True)
                self._replays = [(key, program), *self._replays[: MAX_PROGRAMS - 1]]
        finally:
            recording.abandon()
