"""Each row's values and result dtypes: for every dtype, layout and size, eager and compiled."""

import itertools

import numpy as np
import pytest

import burnish as bn
from counted import Counted
from ops.arrays import FLOAT64, rng_for
from ops.compare import assert_equal, noting
from ops.layouts import STRIDED, contiguous, keeping_values
from ops.modes import MODES, eagerly, jit
from ops.row import several
from ops.sampling import IS_FULL, cases, some
from ops.table import TABLE, each

UINT8 = np.dtype("uint8")
WITH_OPERANDS = [op for op in TABLE if any(call.operands for call in op.calls)]
SIZED = [op for op in TABLE if op.sized]

VECTOR_EDGES = [n + step for n in (8, 16, 64) for step in (-1, 0, 1)]
TILE_EDGES = [511, 512, 513, 1023, 1025, 2049, 4095, 4096, 4097]
THREAD_EDGES = [32_767, 32_769, 65_537, 140_001]


def check_call(op, call, dtype, run=eagerly):
    dtype = call.operand_dtype(dtype)
    run = run if call.traceable else eagerly
    arrays = call.draw(rng_for(op.name, call, dtype), dtype)
    with noting(call, dtype, run.__name__):
        op.check(run(op.bind(call, dtype), *arrays), call, arrays, dtype)


@pytest.mark.quick
@each(TABLE)
def test_values_for_every_dtype(op):
    # An empty call may launch nothing, so a sample has to meet each dtype without those.
    empty = [call for call in op.calls if call.is_empty]
    others = [call for call in op.calls if not call.is_empty]
    for dtype, call in cases(op.dtypes, others) + cases(op.dtypes, empty, keep=len(empty)):
        check_call(op, call, dtype)


@pytest.mark.sampled(3)
@each(WITH_OPERANDS)
def test_numpy_arrays_stand_in_for_tensors(op, device):
    dtype = op.usual_dtype
    for call in some(op.calls, 2):
        arrays = call.draw(rng_for(op.name, call), dtype)
        with noting(call):
            result = op.bind(call, dtype)(*arrays)
            op.check(result, call, arrays, dtype)
            assert all(tensor.device == device for tensor in several(result))


@pytest.mark.sampled(3)
@each(WITH_OPERANDS)
def test_inputs_are_left_alone(op):
    dtype = op.usual_dtype
    for call, run in cases(op.calls, MODES, keep=2):
        arrays = call.draw(rng_for(op.name, call), dtype)
        tensors = [bn.asarray(array) for array in arrays]
        (run if call.traceable else eagerly)(op.bind(call, dtype), *tensors)
        with noting(call, run.__name__):
            for tensor, array in zip(tensors, arrays, strict=True):
                assert_equal(tensor, array)


def check_five_calls(op, call, dtype, compile):
    dtype = call.operand_dtype(dtype)
    rng, program = rng_for(op.name, call, dtype), compile(op.bind(call, dtype))
    inputs = [call.draw(rng, dtype) for _ in range(5)]
    # No result is read before the last call, so one that a later call overwrites is caught.
    results = [program(*map(bn.asarray, arrays)) for arrays in inputs]
    for result, arrays in zip(results, inputs, strict=True):
        op.check(result, call, arrays, dtype)
    return program


@pytest.mark.sampled(3)
@pytest.mark.no_cover
@each([op for op in TABLE if op.traceable_calls])
def test_five_compiled_calls_with_changing_inputs(op):
    calls = op.traceable_calls
    every_call = [(call, op.usual_dtype) for call in calls]
    fullest = max(calls, key=lambda call: sum(np.prod(x.shape) for x in call.operands))
    chosen = some(every_call, 1) + cases([fullest], op.dtypes, keep=1)
    # A proof takes far longer than the calls, so one case replays and the others run their Python.
    replayed = rng_for(op.name).integers(len(chosen))
    for number, (call, dtype) in enumerate(chosen):
        with noting(call, dtype):
            if IS_FULL or number == replayed:
                assert check_five_calls(op, call, dtype, Counted).runs == 1
            else:
                check_five_calls(op, call, dtype, jit)


def check_layouts(op, call, dtype, layouts):
    dtype = call.operand_dtype(dtype)
    drawn = call.draw(rng_for(op.name, call, dtype), dtype)
    bases, views = zip(*(lay(a) for lay, a in zip(layouts, drawn, strict=True)), strict=True)

    def viewed(xp, operands):
        return [view(xp, base) for view, base in zip(views, operands, strict=True)]

    function, tensors = op.bind(call, dtype), [bn.asarray(base) for base in bases]
    arrays = [np.array(array) for array in viewed(np, bases)]
    results = {"eager": function(*viewed(bn, tensors))}
    if call.traceable:
        results["views passed to jit"] = jit(function)(*viewed(bn, tensors))
        results["views taken under jit"] = jit(lambda *xs: function(*viewed(bn, xs)))(*tensors)
    for how, result in results.items():
        with noting(call, dtype, how, [layout.__name__ for layout in layouts]):
            op.check(result, call, arrays, dtype)


@pytest.mark.sampled(3)
@pytest.mark.no_cover
@each(WITH_OPERANDS)
def test_strided_inputs(op):
    rng = rng_for(op.name)
    calls = [call for call in op.calls if call.operands] + ([op.sized(1500)] if op.sized else [])
    for call, layout in cases(calls, STRIDED, keep=2):
        # One operand gets the layout in question, and the others get it or any other.
        choices = [layout, contiguous, *STRIDED]
        layouts = [choices[min(rng.geometric(0.3), len(choices)) - 1] for _ in call.operands]
        # Repeating a row would take a matrix out of its domain.
        if any(operand.structured for operand in call.operands):
            layout, layouts = keeping_values(layout), [*map(keeping_values, layouts)]
        if layouts:
            layouts[rng.integers(len(layouts))] = layout
            dtype = (
                op.usual_dtype if rng.random() < 0.5 else op.dtypes[rng.integers(len(op.dtypes))]
            )
            check_layouts(op, call, dtype, layouts)


@pytest.mark.sampled(2)
@pytest.mark.no_cover
@each(SIZED)
def test_sizes_around_vectors_and_tiles(op):
    for dtype, n in cases(op.dtypes, VECTOR_EDGES + TILE_EDGES, keep=2):
        check_call(op, op.sized(n), dtype)


@pytest.mark.sampled(3)
@pytest.mark.no_cover
@each(SIZED)
def test_sizes_around_threading(op):
    for n, run in some(zip(THREAD_EDGES, itertools.cycle(MODES)), 1):
        check_call(op, op.sized(n), op.usual_dtype, run)
    for dtype in some([dtype for dtype in (UINT8, FLOAT64) if dtype in op.dtypes], 1):
        check_call(op, op.sized(THREAD_EDGES[-1]), dtype)
