"""What one compiled function keeps, and the way that each call takes.

There is no lock, since a weak reference's callback may drop a replay at any moment, on any thread.
Each change is one operation on a list or a dict, and a race can only lose a replay.
"""

import itertools
import operator
import warnings
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from burnish import _core
from burnish._errors import TraceError
from burnish._jit.call import Call, HostArrays, Signature
from burnish._jit.replay import Proof, Replay, with_snapshots

# For replays, and for programs. The one that was used longest ago goes first.
MAX_ENTRIES = 64
MAX_BYTES = 256 << 20
COMPILATIONS_BEFORE_WARNING = 10
# About how many plain calls a proof takes as long as.
PROOF_COST = 16
# A replay that serves one call is likely to serve more, so that call counts as this many.
FIRST_USE = 10
# The share of a plain call's time that may go on attempts which never pay.
WASTE = 1 / 32
# Looking at a call takes as long as a tiny function does. So once this many in a row have run as
# plain code, ever more calls do so unseen between two that are looked at, up to the maximum.
PLAIN_STREAK = 32
MAX_UNCHECKED = 127
# A function whose conditions sort its sizes into more cases than this is traced for each size.
MAX_CASES = 6

_clock = itertools.count(1)
_last_used = operator.attrgetter("last_used")


class Budget:
    """Limits attempts that may be in vain. Its debt is counted in plain calls.

    It counts and never times, so that a program takes the same ways, and rounds alike, in each run.
    """

    __slots__ = ("_forgiven", "_limit", "debt")

    def __init__(self, limit: int) -> None:
        self._limit, self.debt = limit, 0.0
        # What each refusal takes off the debt. The first waits are short, as a change may be over.
        self._forgiven = 1.0

    def allows(self) -> bool:
        if self.debt <= self._limit:
            return True
        self.debt -= self._forgiven
        if self.debt <= self._limit:
            self._forgiven = max(self._forgiven / 4, WASTE)
        return False

    def add(self, cost: float) -> None:
        self.debt = max(self.debt + cost, 0.0)


def _kind(key: Signature) -> Hashable:
    """No size is free inside `grad` or `vmap`, so there all calls pay for each other's proofs."""
    return None if _core.in_transform() else key[0]


class Cache:
    def __init__(self, *, warns: bool) -> None:
        self.programs = _core.Programs(MAX_ENTRIES, MAX_BYTES)
        self.axes = _core.FreeAxes()
        # The replay that served the last call, if another such call needs no bookkeeping.
        self.recent: Replay | None = None
        # By the kind of call and its numbers, from the one that was used last.
        self._replays: dict[Signature, list[Replay]] = {}
        # For each kind of call whose replays have not yet paid for their proofs.
        self._unpaid: dict[Hashable, Budget] = {}
        # For proofs that fail, of whatever kind of call.
        self._proving = Budget(7 * PROOF_COST)
        # For traces whose structure does not come again, or is too light to gain from compiling.
        self._tracing = Budget(8)
        self._warns = warns
        self.reached: HostArrays = weakref.WeakValueDictionary()
        # How many calls in a row have run as plain code, and how many more may skip `run`.
        self._streak = self.unchecked = 0

    def run(self, function: Callable[..., Any], call: Call) -> Any:
        key, cause, cases = call.signature(self.axes), None, 0
        self.recent = None
        for replay in (group := self._replays.get(key, ())):
            changed = replay.guards.mismatch(function, call.objects)
            outcome = changed or replay.run(call)
            if not isinstance(outcome, str):
                replay.last_used, self._streak = next(_clock), 0
                if cause is not None and isinstance(group, list):
                    group.sort(key=_last_used, reverse=True)
                if self._unpaid and (budget := self._unpaid.get(kind := _kind(key))):
                    budget.add(-1 if replay.has_served else -FIRST_USE)
                    replay.has_served = True
                    if not budget.debt:
                        self._unpaid.pop(kind, None)
                elif replay.form is not None:
                    replay.types, self.recent = key[0][0], replay
                return replay.result(outcome, call.inputs)
            cause, cases = cause or outcome, cases + (not changed)
        if cases >= MAX_CASES:
            free = self.axes.wanted(call.inputs)
            self.axes.settle(call.inputs, free, free)
        budget = self._unpaid.get(kind := _kind(key))
        if (budget is None or budget.allows()) and self._proving.allows():
            result = self._prove(function, call, kind)
        elif not _core.in_transform() and self._tracing.allows():
            result = self._trace(function, call)
        else:
            self._streak += 1
            self.unchecked = min((self._streak - PLAIN_STREAK) // 2, MAX_UNCHECKED)
            return call.run_plain(function)
        if self._warns and self.programs.compilations >= COMPILATIONS_BEFORE_WARNING:
            self._warn(function, call, cause)
        return result

    def _trace(self, function: Callable[..., Any], call: Call) -> Any:
        args, kwargs = call.arguments()

        def traced() -> tuple[Any, bool]:
            result = function(*args, **kwargs)
            call.claim(filter(_core.is_assigned, call.inputs))
            return with_snapshots(result, call)

        recording, (result, has_snapshots) = call.trace(traced)
        try:
            self._note_trace(has_paid := recording.finish(self.programs), has_snapshots)
            self._streak = 0 if has_paid else self._streak
        except BaseException:
            recording.abandon()
            raise
        return result

    def _note_trace(self, has_paid: bool, has_snapshots: bool) -> None:
        # Only a trace can tell which results to copy, so a function that needs that keeps tracing.
        self._tracing.add(-1 if has_paid or has_snapshots else 1)

    def _proof(self, function: Callable[..., Any], call: Call) -> tuple[Proof | None, list[int]]:
        """Trace a call, with those axes free that have changed. Return them too.

        There is no proof if the function has to run as plain code, as it may in `grad` or `vmap`.
        """
        # A trace ends at an empty tensor, and a gradient has to go on.
        if _core.in_transform() and not all(x.size for x in call.inputs):
            return None, []
        free, proof = self.axes.wanted(call.inputs), Proof(function, call)
        try:
            proof.run(free)
            return proof, free
        except Exception as error:
            reads_values = isinstance(error, TraceError) and _core.in_transform()
            if reads_values and not proof.watch.impure:
                proof.watch.undo()
                return None, free
            if not any(free) or proof.watch.unproved:
                raise
        # It has had no effect, and may need true integers. If not, it fails in its own words.
        proof = Proof(function, call)
        proof.run()
        self.axes.settle(call.inputs, free, free)
        return proof, [0] * len(free)

    def _replay(self, proof: Proof, free: list[int], *, at_once: bool) -> Replay:
        inputs = proof.call.inputs
        self.axes.settle(inputs, free, proof.recording.fixed_axes(len(inputs)))
        return Replay(proof, self.programs, at_once=at_once)

    def _prove(self, function: Callable[..., Any], call: Call, kind: Hashable) -> Any:
        proof, free = self._proof(function, call)
        if proof is None:
            self._proving.add(8 * PROOF_COST)
            return call.run_plain(function)
        try:
            if len(self._unpaid) > 4 * MAX_ENTRIES:
                self._unpaid.clear()
            obstacle = proof.obstacle()
            self._proving.add(PROOF_COST if obstacle else -PROOF_COST)
            if obstacle:
                self._owe(kind)
                self._note_trace(proof.recording.finish(self.programs), proof.has_snapshots)
                return proof.plain_result()
            replay = self._replay(proof, free, at_once=False)
        except BaseException:
            proof.recording.abandon()
            raise
        key = call.signature(self.axes)
        self._owe(_kind(key))
        self._note_trace(replay.program.is_compiled, proof.has_snapshots)
        outcome = replay.program.call(call.inputs)
        if isinstance(outcome, str):
            raise TraceError("jit", f"another thread interfered with tracing: {outcome}")
        if replay.program.is_compiled:
            self._keep(key, replay)
        return replay.result(outcome, call.inputs)

    def _owe(self, kind: Hashable) -> None:
        self._unpaid.setdefault(kind, Budget(2 * PROOF_COST)).add(PROOF_COST)

    @property
    def has_replays(self) -> bool:
        return bool(self._replays)

    def forgive(self) -> None:
        """Count all proofs so far as paid for."""
        self._unpaid.clear()

    def find(self, function: Callable[..., Any], call: Call) -> Replay | None:
        """Return the replay that would serve a call, without running it."""
        for replay in self._replays.get(call.signature(self.axes), ()):
            if replay.guards.hold(function, call.objects) and not isinstance(
                replay.program.call(call.inputs, run=False), str
            ):
                return replay
        return None

    def explain(self, function: Callable[..., Any], call: Call) -> str:
        if (replay := self.find(function, call)) is None:
            proof, free = self._proof(function, call)
            assert proof is not None
            try:
                if obstacle := proof.obstacle():
                    plan = proof.recording.explain(self.programs)
                    return f"python: runs on each call, since {obstacle}\n{plan}"
                replay = self._replay(proof, free, at_once=True)
            except BaseException:
                proof.recording.abandon()
                raise
            self._keep(call.signature(self.axes), replay)
        plan = replay.program.explain(call.inputs)
        return f"python: not run again, since guards cover all that it reads\n{plan}"

    def _keep(self, key: Signature, replay: Replay) -> None:
        """Hold a replay, and so the tensors that it captured, until an object in it dies."""
        # The callback holds both weakly, to keep them out of a cycle.
        owner, weak = weakref.ref(self), weakref.ref(replay)

        def forget(_: object, *, is_module: bool) -> None:
            if (cache := owner()) is not None and (dead := weak()) is not None:
                cache._drop(key, dead)
                # The programs hold constants of the model, such as its masks and tables.
                # The replays of other models keep their own.
                if is_module:
                    cache.programs = _core.Programs(MAX_ENTRIES, MAX_BYTES)

        replay.last_used, self.recent = next(_clock), None
        self._replays.setdefault(key, []).insert(0, replay)
        replay.expire_with_referents(forget)
        kept = [(key, each) for key, group in self._replays.copy().items() for each in group[:]]
        kept.sort(key=lambda entry: -entry[1].last_used)
        totals = itertools.accumulate(each.program.nbytes for _, each in kept)
        for at, (entry, total) in enumerate(zip(kept, totals, strict=True)):
            if at >= MAX_ENTRIES or (at and total > MAX_BYTES):
                self._drop(*entry)

    def _drop(self, key: Signature, replay: Replay) -> None:
        if self.recent is replay:
            self.recent = None
        group = self._replays.get(key, [])
        with suppress(ValueError):
            group.remove(replay)
        if not group:
            self._replays.pop(key, None)

    def _warn(self, function: Callable[..., Any], call: Call, cause: str | None) -> None:
        self._warns = False
        types = ", ".join(f"{x.dtype.name}{x.shape}" for x in call.inputs[:8]) or "no tensors"
        name = getattr(function, "__qualname__", type(function).__name__)
        warnings.warn(
            f"jit: {name} has been compiled {self.programs.compilations} times, which is slow; "
            f"this time {cause or f'it was passed {types}'}. Each new way through its Python, and "
            "each new size that it needs to know, is a new program",
            RuntimeWarning,
            stacklevel=4,
        )
