"""Each row through a program file: as it is, and with its gradient for a batch of any size."""

import numpy as np
import pytest

import burnish as bn
from ops.arrays import HALVES, rng_for
from ops.compare import noting
from ops.derivatives import DIFFERENTIABLE, Problem, assert_slopes, telling_calls
from ops.modes import jit
from ops.row import several
from ops.sampling import IS_FULL
from ops.table import TABLE, each

# A file names no device, so one of them is enough. tests/export moves files between them.
pytestmark = [pytest.mark.no_cover, pytest.mark.parametrize("device", ["cpu"], indirect=True)]


def exported(function, arrays, folder, **options):
    bn.export(function, tuple(arrays), folder / "op.burnish", **options)
    return bn.load_program(folder / "op.burnish")


@each([op for op in TABLE if op.traceable_calls])
def test_values(op, tmp_path):
    pairs = [(dtype, call) for dtype in op.dtypes for call in op.traceable_calls]
    for dtype, call in pairs if IS_FULL else pairs[:: len(pairs) // 4 + 1]:
        dtype = call.operand_dtype(dtype)
        rng, function = rng_for(op.name, call, dtype), op.bind(call, dtype)
        with noting(call, dtype):
            program = exported(function, call.draw(rng, dtype), tmp_path, dynamic_batch=False)
            arrays = call.draw(rng, dtype)
            if dtype not in HALVES:
                op.check(program(*arrays), call, arrays, dtype)
                continue
            # Compiled code keeps extra precision between steps, where the oracle rounds.
            expected = several(jit(function)(*arrays))
            for got, compiled in zip(several(program(*arrays)), expected, strict=True):
                assert not op.initialises or got.tobytes() == compiled.tobytes()


@each([op for op in DIFFERENTIABLE if any(call.traceable for call in telling_calls(op))])
def test_gradients_at_another_batch_size(op, tmp_path):
    calls = [call for call in telling_calls(op) if call.traceable]
    for call in calls if IS_FULL else calls[:1]:
        problem = Problem(op, call)
        given = [problem.cotangent, *problem.inputs]
        with noting(call):
            examples = [np.stack([x] * 4) for x in given]
            program = exported(bn.vmap(problem.gradients), examples, tmp_path)
            for batch in (1, 7):
                gradients = [y[-1] for y in program(*(np.stack([x] * batch) for x in given))]
                assert_slopes(
                    lambda *inputs, p=problem: p.cotangent * p.oracle(*inputs),
                    problem.inputs,
                    gradients,
                    problem.rng,
                )
