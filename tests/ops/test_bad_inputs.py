"""Each row's bad inputs raise a typed error that names the op, and the next call works."""

import contextlib
import itertools

import numpy as np
import pytest

import burnish as bn
from ops.arrays import DTYPES, rng_for
from ops.compare import noting, raises
from ops.modes import jit, modes_of
from ops.row import TESTED, Call
from ops.sampling import cases
from ops.table import TABLE, each

WITH_OPERANDS = [op for op in TABLE if any(call.operands for call in op.calls)]


def assert_still_works(op):
    call, dtype = op.calls[0], op.usual_dtype
    arrays = call.draw(rng_for(op.name), dtype)
    op.check(op.bind(call, dtype)(*map(bn.asarray, arrays)), call, arrays, dtype)


@pytest.mark.parametrize(
    ("op", "bad"),
    [pytest.param(op, bad, id=f"{op}-{i}") for op in TABLE for i, bad in enumerate(op.bad)],
)
def test_listed_bad_inputs(op, bad):
    arrays = bad.call.draw(rng_for(op.name), op.usual_dtype)
    for run in modes_of(bad.call):
        with noting(bad.call, run.__name__), raises(bad.error, None, bad.mentions) as caught:
            run(op.bind(bad.call, op.usual_dtype), *arrays)
        assert caught.value.op in (op.error_name, bad.blames or op.error_name), caught.value
        assert_still_works(op)


@pytest.mark.sampled(3)
@each([op for op in TABLE if set(op.dtypes) != set(DTYPES)])
def test_other_dtypes_are_refused(op):
    call = next(call for call in op.calls if call.operands or call.result is TESTED)
    for dtype, run in itertools.product(set(DTYPES) - set(op.dtypes), modes_of(call)):
        arrays = call.draw(rng_for(op.name), dtype)
        with noting(dtype, run.__name__), raises(bn.DTypeError, op.error_name, [dtype.name]):
            run(op.bind(call, dtype), *arrays)
    assert_still_works(op)


@each([op for op in TABLE if op.traceable_calls != list(op.calls)])
def test_shapes_that_depend_on_values_cannot_be_traced(op):
    dtype = op.usual_dtype
    for call in [call for call in op.calls if not call.traceable and not call.is_empty]:
        function, arrays = op.bind(call, dtype), call.draw(rng_for(op.name), dtype)
        with noting(call, "jit"), raises(bn.TraceError, op.error_name):
            jit(function)(*arrays)
        with noting(call, "vmap"), raises(bn.TraceError, op.error_name):
            bn.vmap(function)(*(np.stack([array, array]) for array in arrays))
    assert_still_works(op)


@pytest.mark.sampled(3)
@each(WITH_OPERANDS)
def test_freed_operands_are_refused(op):
    call = max(op.calls, key=lambda call: len(call.operands))
    arrays = call.draw(rng_for(op.name), op.usual_dtype)
    for position in range(len(arrays)):
        tensors = [bn.asarray(array) for array in arrays]
        tensors[position].free()
        # A spelling may touch its first operand before the op does.
        name = None if op.spelling and position == 0 else op.error_name
        with noting(call, position), raises(bn.ArgumentError, name, ["freed"]):
            op.bind(call, op.usual_dtype)(*tensors)
    assert_still_works(op)


@each(WITH_OPERANDS)
def test_operands_that_are_not_numbers_are_refused(op):
    call = next(call for call in op.calls if call.operands)
    with pytest.raises(TypeError):
        op.bind(call, op.usual_dtype)(*(object() for _ in call.operands))


def with_one_integer_changed(value, number):
    """Each copy of nested arguments in which one integer has become `number`."""
    if type(value) is int:
        yield number
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from ({**value, key: new} for new in with_one_integer_changed(item, number))
    elif isinstance(value, tuple):
        for i, item in enumerate(value):
            for new in with_one_integer_changed(item, number):
                yield (*value[:i], new, *value[i + 1 :])


@each(
    [
        op
        for op in TABLE
        if any(any(with_one_integer_changed((c.args, c.kwargs), 1)) for c in op.calls)
    ]
)
def test_extreme_integer_arguments_never_panic(op):
    """Sizes, axes and strides that overflow must give a result or a typed error."""
    typed = tuple(bn.BurnishError.__subclasses__())
    numbers = [0, -1, 2**62, 2**63 - 1, -(2**63), 2**64]
    for call, number in cases(op.calls, numbers):
        arrays = call.draw(rng_for(op.name), op.usual_dtype)
        for args, kwargs in with_one_integer_changed((call.args, call.kwargs), number):
            changed = Call(*args, **kwargs)
            with noting(changed), contextlib.suppress(*typed):
                op.bind(changed, op.usual_dtype)(*arrays)
                # A GPU reports a bad index late.
                bn.synchronize()
    assert_still_works(op)
