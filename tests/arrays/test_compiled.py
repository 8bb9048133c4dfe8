"""Operations whose Python runs once for each kind of call."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import burnish as bn
from burnish._array.common import compiled
from counted import Counted


def counted(function, **options):
    """Return the compiled function, and a list that grows whenever its Python runs."""
    runs = []

    def probe(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return compiled(probe, **options), runs


def ramp(*shape, dtype=bn.float32):
    return bn.asarray(np.arange(1, math.prod(shape) + 1).reshape(shape)).astype(dtype)


def test_the_python_runs_once_for_each_kind_of_call():
    f, runs = counted(lambda x, by: x * by + 1)
    for x in (ramp(2, 3), ramp(2, 3) + 1, ramp(3, 2), ramp(3, 2).T, ramp(2, 3, dtype=bn.int8)):
        for _ in range(2):
            assert f(x, 2).tolist() == (x.numpy() * 2 + 1).tolist()
    assert len(runs) == 4


def test_arguments_that_differ_in_any_way_have_their_own_programs():
    others = [1, 1.0, True, 0, 0.0, -0.0, False, None, "", "a", "\0a", "abcdefgh", "abcdefghi"]
    others += [(), [], (1,), [1], ((1,), 2), ((1, 2),), (1, (2,)), -1, 2**63, 2**64 + 1, math.nan]
    others += [bn.float32, bn.int32, 1j, np.float32(1), np.int64(1), range(1), {1: 2}, "\ud800"]
    names = list(map(repr, others))
    f = compiled(lambda x, other: x + names.index(repr(other)))
    x = ramp(1) - 1
    for _ in range(2):
        assert [f(x, other).item() for other in others] == list(range(len(others)))
        assert [f(x, other=other).item() for other in others] == list(range(len(others)))


def test_tensors_keep_their_places_in_keywords_and_lists():
    f, runs = counted(lambda parts=(), a=0, b=0: sum(parts) * 100 + a * 10 + b)
    one, two, three = (bn.asarray([n]) for n in (1, 2, 3))
    for _ in range(2):
        assert f(a=one, b=two).item() == 12
        assert f(b=one, a=two).item() == 21
        assert f([one, 4], b=three).item() == 503
        assert f((one, two), three, one).item() == 331
    assert len(runs) == 4


def test_one_tensor_in_two_places_does_not_tie_them():
    f, x = compiled(lambda a, b: a - 2 * b), ramp(2)
    assert f(x, x).tolist() == [-1, -2]
    assert f(x, x + 1).tolist() == [-3, -4]
    assert bn.grad(lambda x: f(x, x).sum())(x).tolist() == [-1, -1]
    assert bn.grad(lambda a: f(a, x).sum())(x + 1).tolist() == [1, 1]


def test_filled_tensors_keep_their_values_apart():
    f = compiled(lambda x: 1 / x)
    found = [f(bn.full(2, value)).tolist() for value in (2.0, 4.0, 0.0, -0.0)]
    assert found == [[0.5] * 2, [0.25] * 2, [math.inf] * 2, [-math.inf] * 2]


@pytest.mark.parametrize("function", [lambda x: x.copy(), lambda x: x * 1, lambda x: x.T[::-1].T])
def test_no_write_passes_between_an_argument_and_a_result(function):
    f = compiled(function)
    for _ in range(2):
        x = ramp(2, 2)
        first, second, expected = f(x), f(x), function(ramp(2, 2)).tolist()
        first[0] = 0
        assert x.tolist() == [[1, 2], [3, 4]]
        x[1] = 0
        assert second.tolist() == expected


def test_a_write_to_a_constant_result_does_not_reach_the_next():
    f, x = compiled(lambda x: bn.asarray([1.0, 2.0])), ramp(2)
    for _ in range(3):
        y = f(x)
        assert y.tolist() == [1, 2]
        y[0] = 9
        y += 1


def test_a_copy_of_borrowed_memory_is_a_copy():
    f, array = compiled(lambda x: x.copy()), np.ones(4, np.float32)
    f(ramp(4))
    y = f(bn.from_dlpack(array))
    array[:] = 2
    assert y.tolist() == [1] * 4


def test_what_no_program_can_do_is_left_to_the_python():
    x = ramp(2)
    assert compiled(lambda x: x)(x) is x
    assert compiled(lambda x: x * x.sum().item())(x).tolist() == [3, 6]
    assert compiled(lambda x: x.shape)(x) == (2,)

    def double(x):
        x *= 2
        return x + 1

    assert (compiled(double)(x).tolist(), x.tolist()) == ([3, 5], [2, 4])


def test_several_results_are_gathered():
    f, runs = counted(lambda x: (x + 1, x.argmax(), x * 1j), gather=tuple)
    for _ in range(2):
        assert [y.tolist() for y in f(ramp(2))] == [[2, 3], 1, [1j, 2j]]
    assert len(runs) == 1
    assert bn.grad(lambda x: (f(x)[0] * f(x)[2].imag).sum())(ramp(2)).tolist() == [3, 5]


def test_errors_carry_the_name_of_the_function():
    f, _ = counted(lambda x, at: x[at] + 1)
    assert f(ramp(3), bn.asarray([2])).tolist() == [4]
    with pytest.raises(bn.IndexOutOfRange, match=r"^probe: .*7"):
        f(ramp(3), bn.asarray([7]))
    with pytest.raises(bn.IndexOutOfRange, match=r"^probe: .*7"):
        bn.grad(lambda x: f(x, bn.asarray([7])).sum())(ramp(3))
    with pytest.raises(bn.IndexOutOfRange, match=r"^probe: .*float32"):
        f(ramp(3), ramp(1))
    with pytest.raises(TypeError, match="at"):
        f(ramp(3))


def test_transforms_see_through_it(device):
    f, runs = counted(lambda x, w: (x * x * x * w).sum())
    x, w = ramp(3).to(device), ramp(3).to(device) + 1

    def check():
        assert bn.grad(f)(x, w).tolist() == [6, 36, 108]
        assert bn.grad(lambda x: bn.grad(f)(x, w).sum())(x).tolist() == [12, 36, 72]
        assert bn.vmap(f)(x, w).tolist() == [2, 24, 108]
        assert bn.vmap(bn.grad(f))(x, w).tolist() == [6, 36, 108]

    check()
    runs.clear()
    check()
    assert not runs
    assert bn.jit(bn.grad(f))(x, w).tolist() == [6, 36, 108]


def test_a_function_under_jit_that_calls_one_is_replayed():
    f = Counted(lambda x: bn.tril(bn.linalg.inv(x)))
    for scale in (1, 2, 4):
        assert f(bn.eye(2) * scale).tolist() == [[1 / scale, 0], [0, 1 / scale]]
    assert f.runs == 1


def test_autocast_has_its_own_programs():
    f, x = compiled(lambda x: x @ x), ramp(2, 2)
    for _ in range(2):
        assert f(x).dtype == bn.float32
        with bn.autocast(bn.bfloat16):
            assert f(x).dtype == bn.bfloat16


def test_empty_tensors_have_results_and_gradients():
    f, x = compiled(lambda x, w: (x * w).sum() + w.sum()), ramp(0, 2)
    assert f(x, ramp(2)).item() == 3
    assert bn.grad(lambda w: f(x, w))(ramp(2)).tolist() == [1, 1]
    assert bn.grad(f)(x, ramp(2)).shape == (0, 2)


def test_threads_share_a_function():
    f = compiled(lambda x, by: x * by)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda n: f(ramp(2), n % 5).tolist(), range(100))
    assert list(found) == [[n % 5, n % 5 * 2] for n in range(100)]
