"""Random programs, compared between NumPy or PyTorch, eager Burnish and `jit`.

They look for faults in fusion, layouts, buffer reuse and in-place updates. For a longer search
with fresh seeds, set `BURNISH_TEST_PROGRAMS` to the number of programs for each test.
"""

import os

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck
from hypothesis import strategies as st

import burnish as bn
from ops.arrays import FLOAT64, rng_for
from ops.compare import assert_close, assert_equal, noting
from ops.interpreters import Burnish, NumPy, PyTorch
from ops.modes import MODES
from ops.programs import programs
from ops.sampling import searching

LONG_RUN = os.environ.get("BURNISH_TEST_PROGRAMS")
on_random_programs = searching(
    int(LONG_RUN or 100),
    keep=int(LONG_RUN or 6),
    derandomize=not LONG_RUN,
    deadline=None,
    database=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
pytestmark = [pytest.mark.no_cover, pytest.mark.filterwarnings("ignore:overflow encountered")]

CALLS = 3
KINDS = {
    "float32": {"dtype": "float32"},
    "int64": {"dtype": "int64"},
    "int16": {"dtype": "int16"},
    "smooth": {"dtype": "float64", "exact": False},
}

# Half of float64's digits are left for errors to grow in. A misplaced element costs all of them.
SMOOTH_ULPS = 2**26


def assert_agree(program, tensors, arrays):
    for index, (tensor, array) in enumerate(zip(tensors, arrays, strict=True)):
        with noting(f"result {index}"):
            if program.exact:
                assert_equal(tensor, array)
            else:
                assert_close(tensor, array, FLOAT64, SMOOTH_ULPS, floor=1)


def eager(function):
    return function


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@on_random_programs
def test_values(kind, device, data):
    program = data.draw(programs(**KINDS[kind]))
    function, rng = program.function(), rng_for(program.source)
    inputs = [program.draw_leaves(rng) for _ in range(CALLS)]
    expected = [function(NumPy(), *leaves)[0] for leaves in inputs]

    for transform in (eager, bn.jit):
        step = transform(lambda *leaves: function(Burnish(), *leaves)[0])
        with bn.use_device(device), noting(transform.__name__):
            tensors = [[bn.asarray(leaf) for leaf in leaves] for leaves in inputs]
            results = [step(*leaves) for leaves in tensors]
            for call in range(CALLS):
                assert_agree(program, results[call], expected[call])
                assert_agree(program, tensors[call], inputs[call])


def run_with_state(program, transform, inputs, captured, snapshots):
    """Everything that each call leaves behind, read only once the last call is over."""
    function = program.function()
    state = {i: bn.asarray(inputs[0][i]) for i in captured}

    @transform
    def step(arguments):
        handles = state | arguments
        return function(Burnish(), *(handles[i] for i in sorted(handles)))[0]

    seen = []
    for leaves in inputs:
        arguments = {i: bn.asarray(leaf) for i, leaf in enumerate(leaves) if i not in captured}
        outputs = step(arguments)
        # A snapshot shares the state's buffer, which rules out updating it in place.
        after = {i: x.copy() if snapshots else bn.asarray(x.numpy()) for i, x in state.items()}
        seen.append([*outputs, *((arguments | after)[i] for i in range(len(leaves)))])
    return seen


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float32", "int64"])
@on_random_programs
def test_assignments(kind, device, data):
    snapshots = data.draw(st.booleans())
    program = data.draw(programs(**KINDS[kind], writes=True))
    captured = [i for i in range(len(program.shapes)) if data.draw(st.integers(0, 3)) < 3]
    rng = rng_for(program.source)
    inputs = [program.draw_leaves(rng) for _ in range(CALLS)]

    expected, state = [], inputs[0]
    for leaves in inputs:
        leaves = [state[i] if i in captured else leaf for i, leaf in enumerate(leaves)]
        outputs, state = program.function()(NumPy(), *leaves)
        expected.append([*outputs, *state])

    for transform in (eager, bn.jit):
        with bn.use_device(device):
            seen = run_with_state(program, transform, inputs, captured, snapshots)
        for call in range(CALLS):
            with noting(transform.__name__, f"call {call}", f"captured {captured}"):
                assert_agree(program, seen[call], expected[call])


def gradients_by_pytorch(function, leaves, rng):
    leaves = [torch.from_numpy(leaf).requires_grad_() for leaf in leaves]
    outputs = function(PyTorch(), *leaves)[0]
    weights = [np.array(rng.standard_normal(tuple(output.shape))) for output in outputs]
    loss = sum((x * torch.from_numpy(w)).sum() for x, w in zip(outputs, weights, strict=True))
    loss = loss + 0 * leaves[0].sum()
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return weights, [gradient.numpy() for gradient in gradients]


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False], ids=["with kinks", "smooth"])
@on_random_programs
def test_gradients(exact, device, data):
    program = data.draw(programs("float64", exact=exact, limit=256 if exact else None))
    function, rng = program.function(), rng_for(program.source)

    def loss(leaves, weights):
        outputs = function(Burnish(), *leaves)[0]
        return sum((x * w).sum() for x, w in zip(outputs, weights, strict=True))

    steps = {"eager": bn.grad(loss), "jit": bn.jit(bn.grad(loss))}
    for _ in range(2):
        leaves = program.draw_leaves(rng)
        weights, expected = gradients_by_pytorch(function, leaves, rng)
        for name, step in steps.items():
            with bn.use_device(device):
                gradients = step([*map(bn.asarray, leaves)], [*map(bn.asarray, weights)])
            for index, (gradient, exact_gradient) in enumerate(
                zip(gradients, expected, strict=True)
            ):
                with noting(name, f"gradient {index}"):
                    assert_close(gradient, exact_gradient, FLOAT64, SMOOTH_ULPS, floor=1)


def long_chain(xp, x, y):
    for i in range(400):
        x = (x * 3 + y + i) % 11
    return [x]


def many_live_values(xp, x, y):
    terms = [x * i + y for i in range(150)]
    return [sum(a * b for a, b in zip(terms, reversed(terms), strict=True))]


def many_outputs(xp, x, y):
    return [x * y + i for i in range(100)]


def many_views(xp, x, y):
    return [sum(x[i : i + 90] * y[::-1][i : i + 90] for i in range(100))]


def many_reductions(xp, x, y):
    return [xp.max(x * i - y, axis=i % 2) for i in range(60)]


def repeated_doubling(xp, x, y):
    """Recomputing a shared value at each use would take 2**60 steps."""
    for _ in range(60):
        x = (x[::-1] + x[:, ::-1] + y) % 11
    return [x]


def many_writes(xp, x, y):
    x = xp.copy(x)
    for i in range(150):
        x = xp.put(x, i, x[i - 1] + y[i])
    return [x]


def many_parts(xp, x, y):
    return [xp.concat([x[i : i + 1] + y[0] for i in reversed(range(190))], 0) * 2]


def high_rank(xp, x, y):
    shape, order = (2, 3, 2, 2, 3, 2, 2, 3), (7, 0, 5, 2, 4, 6, 3, 1)
    x, y = (v.reshape(-1)[:864].reshape(shape) for v in (x, y))
    mixed = xp.permute_dims(x, order) * xp.flip(xp.permute_dims(y, order), (0, 3, 6))
    return [mixed, mixed - xp.sum(mixed, (0, 2, 4, 6), keepdims=True)]


@pytest.mark.parametrize("dtype", ["float64", "int64"])
@pytest.mark.parametrize(
    "function",
    [
        long_chain,
        many_live_values,
        many_outputs,
        many_views,
        many_reductions,
        repeated_doubling,
        many_writes,
        many_parts,
        high_rank,
    ],
)
def test_programs_larger_than_the_search_reaches(function, dtype, device):
    leaves = rng_for(function.__name__).integers(-4, 5, (2, 190, 7)).astype(dtype)
    expected = function(NumPy(), *leaves)
    for run in MODES:
        with bn.use_device(device), noting(run.__name__):
            results = run(lambda x, y: function(Burnish(), x, y), *leaves)
            for result, array in zip(results, expected, strict=True):
                assert_equal(result, array)
