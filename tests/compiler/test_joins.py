"""Launches that the compiler joins, and some that it must not: the values, and the plan.

The entries are small whole numbers, so that NumPy gives the one right answer.
"""

import numpy as np
import pytest

import burnish as bn
from ops.arrays import FLOAT32, rng_for, whole
from ops.compare import assert_equal, noting
from ops.layouts import STRIDED, contiguous, lay_out
from ops.modes import compiled
from ops.sampling import some
from plans import Plan

pytestmark = pytest.mark.usefixtures("device")


def draw(*shapes):
    rng = rng_for(shapes)
    return [np.array(whole(-3, 3)(rng, shape, FLOAT32)) for shape in shapes]


def check(function, arrays, layout=contiguous):
    """Compares `function(xp, *arrays)`, a list, with NumPy, and returns its plan."""
    arrays, tensors = zip(*(lay_out(layout, array) for array in arrays), strict=True)
    with np.errstate(invalid="ignore"):
        expected = function(np, *arrays)
    results = compiled(lambda *inputs: function(bn, *inputs), *tensors)
    plan = Plan(lambda *inputs: function(bn, *inputs), *tensors)
    with noting(layout.__name__, plan):
        for result, array in zip([*results, *tensors], [*expected, *arrays], strict=True):
            assert_equal(result, array)
    return plan


def bitcast(xp, x, dtype):
    return x.view(dtype) if xp is np else bn._core.bitcast(x, dtype)


# The shapes of the inputs, the function, and its launches for contiguous inputs.
JOINED = {
    "across a reshape": (
        [(6, 35), (6, 35), (21, 10)],
        lambda xp, a, b, c: [(a * b).reshape(21, 10) - c],
        ["fused"],
    ),
    "across a transpose": (
        [(6, 35), (35,), (6, 35)],
        lambda xp, a, b, c: [(a * b).T - c.T],
        ["fused"],
    ),
    "with a value that is also a result": (
        [(6, 35), (6, 35)],
        lambda xp, a, b: [a * b, (a * b).reshape(-1) + a.reshape(-1), a],
        ["fused"],
    ),
    "with axes of size 1": (
        [(1, 7, 1, 5), (1, 7, 1, 5)],
        lambda xp, a, b: [(a * b).reshape(5, 1, 7) + 1],
        ["fused"],
    ),
    "from rank 0": ([(), ()], lambda xp, a, b: [(a * b).reshape(1, 1) + 1], ["fused"]),
    "with positions": (
        [(6, 35), (6, 35)],
        lambda xp, a, b: [xp.where(xp.arange(210) % 4 == 1, (a * b).reshape(-1), 9)],
        ["fused"],
    ),
    "a map into a reduction": (
        [(6, 35), (6, 35)],
        lambda xp, a, b: [(a * b).reshape(10, 21).sum(1)],
        ["fused"],
    ),
    "a map of the rows after a reduction": (
        [(6, 5, 7), (30,)],
        lambda xp, a, b: [a.max(2).reshape(-1) * b],
        ["fused"],
    ),
    "a map of the rows before a reduction": (
        [(6, 35), (2, 3)],
        lambda xp, a, b: [(a * (b * b).reshape(6, 1)).sum(1)],
        ["fused"],
    ),
    "reductions side by side": (
        [(37, 9), (37, 9)],
        lambda xp, a, b: [a.sum(0), b.max(0), (a * b).min(0)],
        ["fused"],
    ),
    "a product's tail": (
        [(19, 7), (7, 21), (19, 21), (19, 1)],
        lambda xp, a, b, c, d: [(a @ b) * d - c],
        ["matmul+fused"],
    ),
    "a tail that also gives the product": (
        [(19, 7), (7, 21)],
        lambda xp, a, b: [(a @ b) * 2, a @ b, a @ b > 0],
        ["matmul+fused"],
    ),
    "a tail that reads a factor": (
        [(19, 19)],
        lambda xp, a: [a @ a - a.T],
        ["matmul+fused"],
    ),
    "a tail across a reshape": (
        [(19, 7), (7, 21), (57, 7)],
        lambda xp, a, b, c: [(a @ b * 2).reshape(57, 7) - c],
        ["matmul+fused"],
    ),
    "a tail into a concatenation": (
        [(19, 7), (7, 21), (19, 2)],
        lambda xp, a, b, c: [xp.concatenate([c, a @ b * 2], axis=1)],
        ["matmul+fused", "copy"],
    ),
    "independent maps": (
        [(), (1, 3), (300, 3), (5, 2, 53)],
        lambda xp, a, b, c, d: [a * a, b * b, c > 0, d * d],
        ["horizontal"],
    ),
}

# Each has a reader that needs more of a value than the element at its own position.
APART = {
    "a transpose of itself": ([(9, 9)], lambda xp, a: [(a @ a).T - a @ a]),
    "a flip": ([(9, 9)], lambda xp, a: [(a @ a)[::-1] * 2]),
    "a shift": ([(9, 9)], lambda xp, a: [(a @ a)[1:] - (a @ a)[:-1]]),
    "a gather": ([(9, 9)], lambda xp, a: [(a @ a)[xp.arange(9) * 2 % 9] + a @ a]),
    "sums along the other axis": ([(9, 9)], lambda xp, a: [(a - a.sum(1)).max(1)]),
    "reductions over other axes": ([(9, 9)], lambda xp, a: [a.sum(0), a.max(1)]),
    "a whole concatenation": (
        [(9, 9)],
        lambda xp, a: [xp.concatenate([a * 2, a @ a]).reshape(-1) + 1],
    ),
    "a bitcast": ([(9, 9)], lambda xp, a: [bitcast(xp, a @ a + 0.5, "int32") + 1]),
}


@pytest.mark.parametrize("name", JOINED)
def test_joined_launches(name):
    shapes, function, kinds = JOINED[name]
    arrays = draw(*shapes)
    assert check(function, arrays).kinds == kinds
    arrays[0].flat[0], arrays[-1].flat[-1] = np.inf, np.nan
    check(function, arrays)
    for layout in some(STRIDED, 1):
        check(function, arrays, layout)


@pytest.mark.parametrize("name", APART)
def test_launches_that_stay_apart(name):
    shapes, function = APART[name]
    assert len(check(function, draw(*shapes)).kinds) > 1


def test_a_write_to_a_slice_comes_between_its_readers():
    def function(xp, a, b):
        y = a @ b
        before = y * 2
        y[1:3, ::2] = a[:2, :5] + 1
        return [before, y.reshape(-1) + 1, y]

    check(function, draw((9, 9), (9, 9)))


def test_more_maps_than_a_kernel_has_operands():
    arrays = draw(*[(n, 3) for n in range(1, 41)])
    assert check(lambda xp, *inputs: [x * x for x in inputs], arrays).kinds == ["horizontal"]


@pytest.mark.parametrize(("size", "kinds"), [(2**18, ["horizontal"]), (2**18 + 1, ["fused"] * 2)])
def test_only_small_maps_share_a_launch(size, kinds):
    assert check(lambda xp, a, b: [a * a, b * b], draw((size,), (70_001,))).kinds == kinds


@pytest.mark.parametrize(("rows", "stored"), [(127, 3), (128, 2)])
def test_a_large_value_is_computed_again_and_not_stored(rows, stored):
    def function(xp, x, w):
        z = x @ w
        slope = z * z - 1
        return [((slope * z % 5) @ w) * slope + z]

    plan = check(function, draw((rows, 128), (128, 128)))
    assert plan.kinds == ["matmul+fused"] * 2
    assert len(plan.launches[0].writes) == stored


def check_steps(update, arrays, snapshots):
    """Runs `update(*state)`, which gives the next state, three times. Returns its plan."""
    state = [bn.asarray(array.copy()) for array in arrays]

    def step():
        for handle, value in zip(state, update(*(x.copy() for x in state)), strict=True):
            handle.assign(value)

    program, plan, seen = bn.jit(step), Plan(step), []
    for _ in range(3):
        if snapshots:
            seen += zip([x.copy() for x in state], arrays, strict=True)
        program()
        arrays = update(*arrays)
    with noting(plan):
        for tensor, array in [*seen, *zip(state, arrays, strict=True)]:
            assert_equal(tensor, array)
    return plan


UPDATES = {
    "each from the other": lambda a, b, c: (b[:, 0] + 1, a[:, None] * b, c + 1),
    "each from the next": lambda a, b, c: (a + b[:, 1], b + c, c + a[3]),
    "from a new value": lambda a, b, c: (a + 1, b - (a + 1)[::-1, None], c + 1),
    "from itself reversed": lambda a, b, c: (a[::-1] + 1, b[::-1, ::-1] + 1, c + 1),
    "from a product": lambda a, b, c: (a + 1, (b @ (b.T @ b) + a[:, None]) % 5, c + 1),
}


@pytest.mark.parametrize("snapshots", [False, True])
@pytest.mark.parametrize("name", UPDATES)
def test_updates_read_the_state_from_before_the_step(name, snapshots):
    check_steps(UPDATES[name], draw((5003,), (5003, 3), ()), snapshots)


@pytest.mark.parametrize("snapshots", [False, True])
def test_a_swap_of_state(snapshots):
    check_steps(lambda a, b, c: (b, a + 1, c.T + 1), draw((9, 9), (9, 9), (70, 70)), snapshots)


@pytest.mark.parametrize("snapshots", [False, True])
def test_updates_of_any_size_are_one_launch_in_place(snapshots):
    arrays = draw((), (257,), (2**18 + 3,), (3, 1, 5))
    plan = check_steps(lambda *state: [x * 2 + 1 for x in state], arrays, snapshots)
    assert (plan.kinds, plan.in_place, plan.bytes) == (["horizontal"], 4, 0)


def test_updates_wait_for_an_index_that_may_be_bad(device):
    *arrays, table = draw((5,), (300, 3), (7,))
    state = [bn.asarray(array.copy()) for array in arrays]

    def step(table, index):
        for x in state:
            x += 1
        return (table * 2).reshape(-1)[index] + 1

    plan, program = Plan(step, table, np.array([6])), bn.jit(step)
    assert (plan.kinds[-1], plan.in_place) == ("horizontal", 2)
    assert_equal(program(table, np.array([6])), table[6:] * 2 + 1)
    with pytest.raises(IndexError):
        program(table, np.array([7])).numpy()
    for tensor, array in zip(state, arrays, strict=True):
        assert_equal(tensor, array + 1)
