"""The collectives, on several ranks and alone."""

import numpy as np
import pytest

import burnish as bn
from burnish import distributed as dist
from burnish import nn
from distributed.launch import mpirun, program, succeeded

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_against_numpy(ranks):
    assert succeeded(mpirun(ranks, program("collectives"))).count("all checks passed") == ranks


def test_alone_they_give_new_handles_of_the_same_types_as_on_many():
    x = bn.asarray([1, 2], bn.int8)
    copy = dist.broadcast(x)
    copy[0] = 5
    assert x.tolist() == [1, 2] and dist.all_gather(x).tolist() == [[1, 2]]
    for op in ("mean", "sum", "min", "max"):
        found = dist.all_reduce(x, op)
        assert (found.dtype, found.tolist()) == (getattr(x, op)().dtype, [1, 2])


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: dist.all_reduce(1, "prod"), bn.ArgumentError, "all_reduce: op must be one of"),
        (lambda: dist.all_reduce(1j, "max"), bn.DTypeError, "complex numbers have no max"),
        (lambda: dist.broadcast(1, 1), bn.ArgumentError, "root must be a rank from 0 to 0, got 1"),
        (lambda: dist.broadcast(1, -1), bn.ArgumentError, "root must be a rank"),
        (lambda: dist.broadcast(1, "0"), TypeError, "root must be an int"),
        (lambda: dist.broadcast(nn.Linear(1, 1)), TypeError, r"Linear; pass its state_dict\(\)"),
        (lambda: dist.all_gather({"a": ["b"]}), TypeError, "all_gather: .* got str at 'a.0'"),
        (lambda: dist.all_gather(np.array(["b"])), bn.DTypeError, "all_gather"),
        (lambda: dist.init(timeout=0), bn.ArgumentError, "timeout must be above 0"),
        (lambda: dist.init(start_timeout=None), TypeError, "start_timeout must be a number"),
        (lambda: dist.init(nccl="yes"), TypeError, "nccl must be a bool"),
        (bn.jit(dist.init), bn.TraceError, "outside jit"),
    ],
)
def test_bad_input(call, kind, text):
    with pytest.raises(kind, match=text):
        call()
