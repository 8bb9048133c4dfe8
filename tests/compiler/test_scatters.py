"""A compiled write into state at array indices is in place, and an error still changes nothing."""

from contextlib import nullcontext

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import burnish as bn
from plans import Plan

START = np.arange(600, dtype=np.float32).reshape(100, 6)


def writer():
    """Two states, and a step that writes both and then reads one."""
    rows, columns = bn.asarray(START), bn.asarray(START)

    def step(at, values, read):
        rows[at] = values
        columns.assign(columns.at[:, at % 6].add(values[:, 0]))
        return rows[read]

    return rows, columns, step


def arguments(at, read):
    return np.array(at), np.arange(6 * len(at), dtype=np.float32).reshape(-1, 6), np.array(read)


def test_writes_add_up_and_leave_snapshots_alone(device):
    rows, columns, step = writer()
    compiled, expected_rows, expected_columns = bn.jit(step), START.copy(), START.copy()
    snapshots = []
    for turn in range(7):
        at, values, read = arguments([turn, -1 - turn, 50 + 6 * turn], [turn, 99])
        expected_rows[at] = values
        np.add.at(expected_columns, (slice(None), at % 6), values[:, 0])
        assert_array_equal(compiled(at, values, read).numpy(), expected_rows[read])
        if turn == 3:
            snapshots = [(rows.copy(), expected_rows.copy())]
    for found, expected in [(rows, expected_rows), (columns, expected_columns), *snapshots]:
        assert_array_equal(found.numpy(), expected)


def test_no_second_copy_of_the_state_is_planned():
    plan = Plan(writer()[2], *arguments([1, 2], [3]))
    assert plan.in_place == 2 and plan.bytes < START.nbytes, plan


@pytest.mark.parametrize("context", [nullcontext, bn.profile])
@pytest.mark.parametrize(("at", "read"), [([4, 4, 7], [100]), ([4, 5, 100], [0])])
def test_an_error_in_the_write_or_after_it_changes_nothing(context, at, read):
    rows, columns, step = writer()
    compiled = bn.jit(step)
    compiled(*arguments([1, 2, 3], [0]))
    # Zeros are put back in another way than other values.
    rows[4] = 0
    before = rows.numpy(), columns.numpy()
    with context(), pytest.raises(bn.IndexOutOfRange):
        compiled(*arguments(at, read))
    assert_array_equal(rows.numpy(), before[0])
    assert_array_equal(columns.numpy(), before[1])


def test_values_that_are_the_state_itself_are_read_before_it_changes(device):
    state = bn.asarray(START)

    @bn.jit
    def reverse(at):
        state[at] = state

    reverse(np.arange(99, -1, -1))
    assert_array_equal(state.numpy(), START[::-1])
