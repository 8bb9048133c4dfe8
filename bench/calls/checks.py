"""Running both statements of a pair once, to see that they compute the same."""

from typing import Any

import numpy as np
import torch

import burnish as bn
from calls.operands import Array
from calls.pair import Pair
from timing import Absent, Mismatch

# As a share of the largest result. These tell another computation from rounding, which the peer
# may do at each step. Accuracy is for the tests of the ops.
TOLERANCES = {"float64": 1e-9, "float32": 1e-3, "float16": 2**-6, "bfloat16": 2**-4}
# How many standard errors two samples' means may be apart.
STANDARD_ERRORS = 8
_READ_AS = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


def check(pair: Pair, ours: dict[str, Any], theirs: dict[str, Any], dtype: str) -> bool:
    """Compare the results, and return whether ours puts off a copy or a fill that the peer makes.

    A side that does not take a 16-bit dtype is `Absent`.
    """
    halves = dtype in ("float16", "bfloat16")
    try:
        expected = _run(pair.peer_statement, theirs)
    except (RuntimeError, TypeError) as error:
        if not halves:
            raise
        raise Absent(str(error)) from error
    # Asked first, since reading a result changes what its storage says of itself.
    peer_writes = not all(_is_view(each, theirs) for each in expected)
    before = bn.memory_stats()["in_use"]
    results = _run(pair.ours, ours)
    stored = bn.memory_stats()["in_use"] - before

    try:
        _compare_results(pair, results, expected, dtype)
    except Mismatch:
        if not halves or "out" in theirs:
            raise
        # Some of PyTorch's kernels count or sum in 16 bits, and overflow or drift.
        widened = {name: _widen(value) for name, value in theirs.items()}
        _compare_results(pair, results, _run(pair.peer_statement, widened), dtype)

    if "out" in ours:
        return stored < 0
    needed = sum(each.nbytes for each in results if isinstance(each, bn.Tensor) and each.ndim)
    return 2 * stored < needed and peer_writes


def _run(statement: str, variables: dict[str, Any]) -> list[Any]:
    if "out" in variables:
        exec(statement, variables)
        return [variables["out"]]
    result = eval(statement, dict(variables))
    return list(result) if isinstance(result, tuple | list) else [result]


def _widen(value: Any) -> Any:
    if torch.is_tensor(value):
        return value.to(_widen(value.dtype))
    return torch.float32 if value is torch.float16 or value is torch.bfloat16 else value


def _read(result: Any) -> Array:
    if torch.is_tensor(result):
        result = result.to(_READ_AS.get(result.dtype, result.dtype)).resolve_conj().resolve_neg()
    array = np.asarray(result)
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def _compare_results(pair: Pair, results: list[Any], expected: list[Any], dtype: str) -> None:
    # A cast rounds to its result's dtype, whatever its operand's.
    made = [str(each.dtype).removeprefix("torch.") for each in expected if torch.is_tensor(each)]
    tolerance = max(TOLERANCES[name] for name in (dtype, *made) if name in (dtype, "bfloat16"))
    observed = [pair.observe([_read(each) for each in side]) for side in (results, expected)]
    if len(observed[0]) != len(observed[1]):
        raise Mismatch(f"there are {len(observed[0])} and {len(observed[1])} results")
    for a, b in zip(*observed, strict=True):
        if a.shape != b.shape:
            raise Mismatch(f"the results have shapes {a.shape} and {b.shape}")
        if pair.random:
            _compare_samples(a, b)
        elif a.size:
            _compare(a, b, tolerance)


def _compare(ours: Array, theirs: Array, tolerance: float) -> None:
    if np.array_equal(ours, theirs):
        return
    if theirs.dtype.kind in "biu":
        raise Mismatch(f"{np.count_nonzero(ours != theirs)} of {ours.size} elements differ")
    error, allowed = np.abs(ours - theirs).max(), tolerance * max(np.abs(theirs).max(), 1)
    # Written so that NaN and infinity fail.
    if not error <= allowed < np.inf:
        raise Mismatch(f"the results differ by {error:.3g}, and {allowed:.3g} is allowed")


def _compare_samples(ours: Array, theirs: Array) -> None:
    """Compare two moments. In images, only the channels are taken to be drawn independently."""
    if theirs.size < 100:
        return
    independent = theirs.size if theirs.ndim < 3 else theirs.shape[0] * theirs.shape[1]
    for power in (1, 2):
        a, b = (sample.astype(float) ** power for sample in (ours, theirs))
        allowed = STANDARD_ERRORS * b.std() * np.sqrt(2 / independent)
        if not abs(a.mean() - b.mean()) <= allowed:
            raise Mismatch(f"moment {power} of the draws is {a.mean():.3g} and {b.mean():.3g}")


def _is_view(result: Any, variables: dict[str, Any]) -> bool:
    if not torch.is_tensor(result):
        return False
    # Memory that PyTorch has borrowed, as from a buffer, is not resizable.
    storage = result.untyped_storage()
    operands = [each.untyped_storage() for each in variables.values() if torch.is_tensor(each)]
    return not storage.resizable() or storage.data_ptr() in {each.data_ptr() for each in operands}
