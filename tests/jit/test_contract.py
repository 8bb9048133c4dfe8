"""The `jit` contract in docs/jit.md, as far as it is about tensors."""

import gc
import threading
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import burnish as bn
from burnish import nn, optim
from burnish._jit import cache
from counted import Counted

pytestmark = pytest.mark.usefixtures("device")


class Scale(nn.Module):
    def __init__(self, factor=2.0):
        super().__init__()
        self.factor = factor
        self.shifts = []
        self.weight = nn.Parameter(np.ones(2, np.float32))

    def forward(self, x):
        return x * self.weight * self.factor + sum(self.shifts) + (1 if self.training else 0)


def descent(model, opt):
    def step(x):
        opt.update(bn.grad(lambda m: (m(x) ** 2).sum())(model))

    return Counted(step)


ONES = np.ones(2, np.float32)


class TestHandlesAreFound:
    def test_by_argument_closure_and_attribute(self):
        closed, holder = bn.zeros(2), SimpleNamespace(total=bn.zeros(2))

        def accumulate(passed, x):
            passed += x
            closed.assign(closed + 2 * x)
            holder.total[0] += 3 * x[0]

        f, first, second = Counted(accumulate), bn.zeros(2), bn.zeros(2)
        for passed in (first, first, second):
            f(passed, ONES)
        assert (first.tolist(), second.tolist()) == ([2, 2], [1, 1])
        assert (closed.tolist(), holder.total.tolist()) == ([6, 6], [9, 0])
        assert f.runs == 1

    def test_a_captured_handle_is_read_on_every_call(self):
        w = bn.asarray([1.0, 2.0])
        f = Counted(lambda x: x * w)
        assert f(ONES).tolist() == [1, 2]
        w.assign(np.array([5.0, 6.0]))
        assert (f(ONES).tolist(), f.runs) == ([5, 6], 1)

    def test_a_read_after_a_write_sees_the_write(self):
        a, b = bn.asarray([1.0]), bn.asarray([2.0])

        @bn.jit
        def swap():
            old = a.copy()
            a.assign(b)
            b.assign(old)
            return a - b

        assert [swap().item() for _ in range(3)] == [1, -1, 1]

    def test_a_handle_made_inside_is_not_state(self):
        @bn.jit
        def f(x):
            total = bn.asarray(np.zeros(2, np.float32))
            total += x
            return total

        assert [f(ONES).tolist() for _ in range(3)] == [[1, 1]] * 3


class TestTrainingStateIsHandles:
    def test_steps_rate_and_checkpoint_follow_pytorch_with_one_trace(self):
        model = Scale().eval()
        opt = optim.Adam(model, lr=0.1)
        step = descent(model, opt)
        weight = torch.ones(2, requires_grad=True)
        peer = torch.optim.Adam([weight], lr=0.1)
        for lr in (0.1, 0.1, 0.03):
            opt.lr = peer.param_groups[0]["lr"] = lr
            saved = model.state_dict(), opt.state_dict()
            step(ONES)
            peer.zero_grad()
            ((2 * weight) ** 2).sum().backward()
            peer.step()
        model.load_state_dict(saved[0])
        opt.load_state_dict(saved[1])
        step(ONES)
        np.testing.assert_allclose(model.weight.numpy(), weight.detach().numpy(), rtol=1e-6)
        assert step.runs == 1

    def test_seeding_reaches_a_compiled_function(self):
        draw = Counted(lambda: bn.random.uniform((4,)))
        bn.random.seed(3)
        eager = [bn.random.uniform((4,)).tolist() for _ in range(3)]
        draw()
        bn.random.seed(3)
        assert [draw().tolist() for _ in range(3)] == eager
        assert (len({tuple(numbers) for numbers in eager}), draw.runs) == (3, 1)

    def test_a_slot_made_during_a_trace_is_state(self):
        model = Scale(factor=1.0).eval()
        model.freeze()
        opt = optim.SGD(model, lr=0.25, momentum=0.5)
        model.unfreeze()
        step, weight, velocity = descent(model, opt), 1.0, 0.0
        for _ in range(4):
            step(ONES)
            velocity = 0.5 * velocity + 2 * weight
            weight -= 0.25 * velocity
            assert model.weight.tolist() == [weight, weight]


class TestGuards:
    def test_each_signature_is_traced_once(self):
        def scale(x, factor=1):
            return bn.tree.map(lambda leaf: leaf * factor, x)

        ints = np.array([1, 2], np.int32)
        calls = [(ONES,), (ONES[:1],), (ints,), ([ONES],), ((ONES,),), ({"a": ONES},)]
        calls += [(ints, 2), (ints, 2.0), (ints, True)]
        f = Counted(scale)
        for args in calls * 2:
            got, expected = f(*args), scale(bn.tree.map(bn.asarray, args[0]), *args[1:])
            assert repr(got) == repr(expected)
        assert f.runs == len(calls)

    def test_the_sign_of_zero_and_nan_are_values_like_any_other(self):
        f = Counted(lambda x, c: x / c)
        assert [f(ONES, c)[0].item() for c in (0.0, -0.0)] == [np.inf, -np.inf]
        assert all(np.isnan(f(ONES, float("nan"))[0].item()) for _ in range(2))
        assert f.runs == 3

    def test_an_argument_that_was_changed_in_place(self):
        class Config:
            factor = 0

        config, f = Config(), bn.jit(lambda x, config: x * config.factor)
        for config.factor in (2, 3):
            assert f(ONES, config).tolist() == [config.factor] * 2

    def test_keywords_are_part_of_the_signature(self):
        f = bn.jit(lambda a, b: a - 2 * b)
        assert f(a=ONES, b=3 * ONES).tolist() == [-5, -5]
        assert f(b=ONES, a=3 * ONES).tolist() == [1, 1]

    def test_a_captured_handle_that_changes_dtype(self):
        model = Scale().eval()
        f = bn.jit(lambda x: model(x))
        assert f(ONES).dtype == bn.float32
        model.to(bn.float64)
        assert f(ONES).dtype == bn.float64

    def test_which_handles_alias(self):
        w = bn.asarray([1.0])

        def bump(x):
            x += 1
            return w * 10

        f, other = Counted(bump), bn.asarray([5.0])
        assert [f(x).item() for x in (w, other, w, other)] == [20, 20, 30, 30]
        assert (other.item(), f.runs) == (7, 2)

    @pytest.mark.parametrize("call", [lambda m, x: m(x), lambda m, x: m.forward(x)])
    def test_a_module_s_attributes_structure_and_mode(self, call):
        model = Scale()
        f = Counted(lambda x: call(model, x))
        changes = [
            (lambda: None, 3),
            (model.eval, 2),
            (lambda: setattr(model, "factor", 5.0), 5),
            (lambda: model.shifts.append(10), 15),
            (lambda: setattr(model, "weight", nn.Parameter(2 * ONES)), 20),
        ]
        for change, expected in changes:
            change()
            assert f(ONES).tolist() == f(ONES).tolist() == [expected, expected]
        assert f.runs == len(changes)

    def test_a_failed_guard_evicts_nothing(self):
        model = nn.Sequential(Scale(), Scale())
        f = Counted(lambda x: model(x))
        for _ in range(3):
            model.train()
            assert f(ONES).tolist() == [7, 7]
            model.eval()
            assert f(ONES).tolist() == [4, 4]
        assert f.runs == 2

    def test_freezing(self):
        model = nn.Sequential(Scale(1.0), Scale(1.0)).eval()
        step = descent(model, optim.SGD(model, lr=0.25))
        step(ONES)
        model[0].freeze()
        step(ONES)
        assert (model[0].weight.tolist(), model[1].weight.tolist()) == ([0.5] * 2, [0.4375] * 2)

    def test_modules_are_held_weakly(self):
        f = bn.jit(lambda model, x: model(x))
        before = bn.memory_stats()["in_use"]
        model = nn.Linear(2, 100_000)
        f(model, ONES)
        alive = weakref.ref(model)
        del model
        assert alive() is None
        assert bn.memory_stats()["in_use"] <= before


class TestBoundedCache:
    @pytest.mark.filterwarnings("ignore:jit")
    def test_the_entry_used_longest_ago_goes(self, monkeypatch):
        monkeypatch.setattr(cache, "MAX_ENTRIES", 4)
        f = Counted(lambda x: sum(x))
        for n in range(2, 6):
            f(bn.ones(1))
            f(bn.ones(n))
        assert (f(bn.ones(1)).item(), f.runs) == (1, 5)
        assert (f(bn.ones(2)).item(), f.runs) == (2, 6)

    def test_constants_count_against_the_bytes(self, monkeypatch):
        monkeypatch.setattr(cache, "MAX_BYTES", 3 << 20)
        f = bn.jit(lambda x: (x.sum() * np.full(1 << 18, 2, np.float32)).sum() + 0 * sum(x))
        gc.collect()
        before = bn.memory_stats()["in_use"]
        for n in range(1, 9):
            assert f(bn.ones(n)).item() == n << 19
        assert 1 << 20 <= bn.memory_stats()["in_use"] - before <= 3 << 20

    def test_repeated_compilations_warn_once_with_the_cause(self):
        f = bn.jit(lambda x: sum(x))
        with pytest.warns(RuntimeWarning, match=r"10 times.*float64\(10, 2\)") as caught:
            for n in range(1, 14):
                f(np.ones((n, 2)))
        assert [warning.filename for warning in caught] == [__file__]

    def test_hits_never_warn(self):
        f = bn.jit(lambda x: x + 1)
        with warnings.catch_warnings(action="error"):
            assert [f(ONES * n)[0].item() for n in range(30)] == list(range(1, 31))


class TestStateAdvancesOnce:
    def test_tracing_and_explaining_do_not_show(self):
        count = bn.zeros((), dtype=bn.int64)
        f = bn.jit(lambda: count.assign(count + 1))
        f.explain()
        assert count.item() == 0
        for expected in (1, 2, 3):
            f()
            assert count.item() == expected

    def test_an_exception_while_tracing_changes_nothing(self):
        total, error = bn.zeros(2), KeyboardInterrupt()

        def fail(x):
            total.assign(total + x)
            raise error

        with pytest.raises(KeyboardInterrupt) as caught:
            bn.jit(fail)(ONES)
        assert caught.value is error
        assert total.tolist() == [0, 0]

    def test_a_bad_index_after_a_write_is_raised_once(self, device):
        total = bn.zeros(100_000)

        @bn.jit
        def f(index):
            total.assign(total + 1)
            return bn.take(total, index)

        assert f(np.array([5])).tolist() == [1]
        with pytest.raises(bn.IndexOutOfRange, match="take: index 100000"):
            f(np.array([100_000])).tolist()
        assert f(np.array([5])).tolist() == [2]
        assert (total == 2).all()

    def test_an_allocation_that_fails_changes_nothing(self):
        count = bn.zeros(())

        @bn.jit
        def f(x):
            count.assign(count + 1)
            return bn.broadcast_to(x, (1 << 45,)) + count

        with pytest.raises(bn.OutOfMemory):
            f(bn.ones(1))
        assert count.item() == 0

    def test_threads_that_share_state_run_one_at_a_time(self):
        a, b = bn.zeros(200_000), bn.zeros(200_000)
        up = bn.jit(lambda: (a.assign(a + 1), b.assign(b + 1)))
        down = bn.jit(lambda: (b.assign(b + 2), a.assign(a + 2)))
        threads = [
            threading.Thread(target=lambda f=f: [f() for _ in range(50)]) for f in (up, down) * 4
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert (a == 600).all() and (b == 600).all()


class TestResultsSurvive:
    SIZE = 100_000

    @pytest.mark.parametrize(
        "keep",
        [bn.Tensor.copy, np.asarray, lambda x: x[::2], lambda x: x.reshape(2, -1)],
        ids=["copy", "array", "slice", "reshape"],
    )
    def test_snapshots_of_state(self, keep):
        state = bn.zeros(self.SIZE)
        f = bn.jit(lambda: state.assign(state + 1))
        assert "1 updated in place" in f.explain()
        kept = []
        for _ in range(3):
            f()
            f()
            kept.append(keep(state))
        assert [np.unique(snapshot).tolist() for snapshot in kept] == [[2], [4], [6]]

    def test_returned_old_and_new_values_of_state(self):
        state = bn.zeros(self.SIZE)

        @bn.jit
        def f():
            old = state[:]
            state.assign(state + 1)
            return old, state

        results = [f() for _ in range(4)]
        assert [(old.max().item(), new.min().item()) for old, new in results] == [
            (n, n + 1) for n in range(4)
        ]

    def test_borrowed_memory_is_never_written(self):
        array = np.zeros(self.SIZE, np.float32)
        state = bn.asarray(array, copy=False)
        bn.jit(lambda: state.assign(state + 1))()
        assert (state == 1).all() and not array.any()

    def test_state_that_moved_to_another_layout(self):
        grid = np.arange(12, dtype=np.float32).reshape(3, 4)
        state = bn.zeros((4, 3))
        f = Counted(lambda: state.assign(state + 1))
        for moved in (bn.asarray(grid.T), bn.asarray(grid).T, bn.asarray(grid).T[::-1]):
            state.assign(moved)
            f()
            assert state.tolist() == (moved.numpy() + 1).tolist()
        assert f.runs == 1

    def test_writing_to_a_returned_constant(self):
        f = bn.jit(lambda: (bn.asarray(ONES), bn.zeros(2)))
        for _ in range(2):
            ones, zeros = f()
            assert (ones.tolist(), zeros.tolist()) == ([1, 1], [0, 0])
            ones[0] = zeros[0] = 9


class TestTracedValues:
    @pytest.mark.parametrize(
        "read", [bool, float, np.asarray, bn.Tensor.item, bn.Tensor.tolist, bn.Tensor.tobytes]
    )
    def test_reading_raises_with_a_remedy(self, read):
        with pytest.raises(bn.TraceError, match="return it from the function"):
            bn.jit(lambda x: read(x.sum()))(ONES)

    def test_nested_jit_inlines(self):
        count = bn.zeros(2)

        @bn.jit
        def inner(x):
            count.assign(count + 1)
            return bn.exp(x)

        outer = bn.jit(lambda x: inner(x) * inner(x + 1))
        np.testing.assert_allclose(outer(ONES).numpy(), np.exp([3.0, 3.0]), rtol=1e-6)
        assert count.tolist() == [2, 2]
        assert "fused[exp add exp mul]" in outer.explain(ONES)

    def test_aliased_arguments(self):
        def bump(a, b):
            a += 1
            return b * 1, a is b

        f, x, y = Counted(bump), bn.zeros(1), bn.zeros(1)
        results = [f(*pair) for pair in [(x, x), (x, y), (y, y), (y, x)]]
        assert [(b.item(), same) for b, same in results] == [(1, 1), (0, 0), (1, 1), (2, 0)]
        assert f.runs == 2
