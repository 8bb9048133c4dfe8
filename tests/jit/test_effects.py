"""A compiled call has the plain call's result and effects, whichever way it takes."""

import contextlib
import copy
import dataclasses
import functools
import gc
import pickle
import random
import threading
import weakref
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

import burnish as bn
from burnish import nn, optim
from burnish._jit import replay
from counted import Counted

# Enough for a function to be proved, to be traced without a proof, and to settle.
CALLS = 8
ONES = np.ones(2, np.float32)


def agree(scenario):
    """`scenario(wrap)` returns a function of a call's number, which gives what can be seen."""

    def seen(wrap):
        bn.random.seed(0)
        call = scenario(wrap)
        leaves = [leaf for n in range(CALLS) for leaf in bn.tree.leaves(call(n))]
        return np.concatenate([np.ravel(leaf) for leaf in leaves])

    np.testing.assert_allclose(seen(bn.jit), seen(lambda f: f), rtol=1e-5, atol=1e-6)


def in_use():
    return bn.memory_stats()["in_use"]


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


class TestTheTwoWays:
    def test_a_pure_function_runs_its_python_once_for_each_setting(self):
        settings = {"scale": 2}
        f = Counted(lambda x: x * settings["scale"])
        for settings["scale"] in (2, 3, 2):
            assert [f(ONES)[0].item() for _ in range(CALLS)] == [settings["scale"]] * CALLS
        assert f.runs == 2
        assert f.jitted.explain(ONES).startswith("python: not run again")

    def test_an_impure_one_runs_it_once_in_each_call_and_compiles_once(self):
        log = []
        f = Counted(lambda x: (log.append(len(log)), x * 2)[1])
        assert [f(ONES * n)[0].item() for n in range(CALLS)] == list(range(0, 2 * CALLS, 2))
        assert (log, f.compilations) == (list(range(CALLS)), 1)
        assert f.jitted.explain(ONES).startswith("python: runs on each call, since it changes")

    def test_one_that_has_stopped_changing_comes_to_replay(self):
        f = Counted(lambda x, weight: x * weight)
        for n in range(50):
            f(ONES, n / 50)
        for _ in range(600):
            f(ONES, 1.5)
        runs = f.runs
        assert (f(ONES, 1.5).tolist(), f.runs) == ([1.5, 1.5], runs)

    @pytest.mark.parametrize("period", [1, 2, 4])
    def test_proofs_that_do_not_pay_become_rare(self, period, monkeypatch):
        proofs = []
        monkeypatch.setattr(
            replay, "Watch", lambda *args, watch=replay.Watch: proofs.append(0) or watch(*args)
        )
        f = bn.jit(lambda x, weight: x * weight)
        assert [f(ONES, n // period)[0].item() for n in range(400)] == [
            n // period for n in range(400)
        ]
        assert len(proofs) <= 400 / 16

    def test_a_reachable_tensor_is_told_from_other_arguments(self):
        special = bn.ones(2)
        f = bn.jit(lambda x: x + (10 if x is special else 0))
        others = [bn.ones(2), bn.ones(2), special, bn.ones(2), special]
        assert [f(x)[0].item() for x in others] == [1, 1, 11, 1, 11]

    def test_the_order_of_keywords_counts(self):
        f = bn.jit(lambda **named: bn.stack(list(named.values())))
        a, b = bn.asarray(1), bn.asarray(2)
        assert (f(a=a, b=b).tolist(), f(b=b, a=a).tolist()) == ([1, 2], [2, 1])

    def test_equal_keys_of_different_types(self):
        f = bn.jit(lambda table: sum(key * value for key, value in table.items()))
        results = [f({key: bn.asarray(3)}) for key in (1, 1.0, True)]
        assert [x.dtype for x in results] == [(key * bn.asarray(3)).dtype for key in (1, 1.0, True)]


class TestStoredTensors:
    def test_in_an_attribute_a_list_and_a_nonlocal(self):
        def scenario(wrap):
            model, history, hidden = nn.Linear(2, 2), [], bn.zeros(2)

            @wrap
            def step(x):
                nonlocal hidden
                hidden = bn.tanh(model(x) + hidden)
                model.aux = hidden.sum()
                history.append({"twice": 2 * hidden})

            return lambda n: [step(bn.full(2, n / 4)), hidden, model.aux, history]

        agree(scenario)

    def test_an_argument_that_is_kept_is_the_caller_s_own(self):
        kept, x = [], bn.ones(2)
        f = bn.jit(kept.append)
        for _ in range(CALLS):
            f(x)
        assert [each is x for each in kept] == [True] * CALLS

    def test_what_is_cached_on_first_use_is_then_replayed(self):
        class Cached(nn.Module):
            @functools.cached_property
            def table(self):
                return bn.exp(bn.arange(2.0))

        model = Cached()
        f = Counted(lambda x: x * model.table)
        for _ in range(CALLS):
            np.testing.assert_allclose(f(ONES).numpy(), np.exp([0, 1]), rtol=1e-6)
        assert f.runs == 2

    def test_a_parameter_that_is_made_on_first_use_can_be_trained(self):
        class Lazy(nn.Module):
            def forward(self, x):
                if not hasattr(self, "weight"):
                    self.weight = nn.Parameter(bn.random.normal(x.shape) / x.std())
                return (x * self.weight).sum()

        def scenario(wrap):
            model, x = Lazy(), bn.asarray([1.0, 4.0])
            predict = wrap(model)
            predict(x)
            opt = optim.SGD(model, lr=0.01)
            step = wrap(lambda: opt.update(bn.grad(lambda m: m(x) ** 2)(model)))
            return lambda n: [step(), predict(x), model.weight.copy()]

        agree(scenario)

    def test_a_result_that_is_a_new_object_is_new_each_time(self):
        f = bn.jit(lambda x: (SimpleNamespace(y=x * 2), nn.Parameter(x * 3), np.zeros(1)))
        for n, (holder, parameter, array) in enumerate([f(ONES * n) for n in range(CALLS)]):
            array += 1
            assert (holder.y[0].item(), parameter[0].item(), array[0]) == (2 * n, 3 * n, 1)
            assert type(parameter) is nn.Parameter

    def test_a_result_keeps_the_identity_of_its_containers(self):
        shared = [1]
        f = bn.jit(lambda passed: (passed, shared, *2 * [[passed[0] + 1]]))
        for _ in range(CALLS):
            result = f(passed := [bn.ones(())])
            assert result[0] is passed and result[1] is shared and result[2] is result[3]

    @pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
    def test_they_get_their_values_when_the_python_raises(self, error):
        kept, total = [], bn.zeros(2)

        @bn.jit
        def fail(x):
            total.assign(total + 1)
            kept.append(x * 3)
            raise error

        for n in range(CALLS):
            with pytest.raises(error):
                fail(ONES * n)
        assert [x[0].item() for x in kept] == list(range(0, 3 * CALLS, 3))
        assert total.tolist() == [0, 0]

    def test_they_get_their_values_when_ctrl_c_comes_after_the_python(self, monkeypatch):
        def interrupt(proof):
            raise KeyboardInterrupt

        kept = []
        monkeypatch.setattr(replay.Proof, "obstacle", interrupt)
        with pytest.raises(KeyboardInterrupt):
            bn.jit(lambda x: kept.append(x * 3))(ONES)
        assert kept[0].tolist() == [3, 3]

    @pytest.mark.parametrize("wrap", [lambda f: f, bn.jit], ids=["eager", "jit"])
    def test_from_inside_a_checkpoint_with_their_gradient(self, wrap):
        holder = SimpleNamespace()

        def block(x):
            holder.aux = (x**3).sum()
            return bn.sin(x)

        gradient = wrap(bn.grad(lambda x: bn.checkpoint(block)(x).sum() + holder.aux))
        for n in range(CALLS):
            x = np.array([n / 4, 1.0])
            np.testing.assert_allclose(gradient(x).numpy(), np.cos(x) + 3 * x**2, rtol=1e-12)
            assert holder.aux.item() == pytest.approx((x**3).sum())

    @pytest.mark.parametrize("kind", [bn.asarray, nn.Parameter])
    @pytest.mark.parametrize("is_pure", [True, False])
    def test_returned_state_is_a_snapshot(self, kind, is_pure):
        state, log = kind(bn.zeros(2)), []

        @bn.jit
        def bump():
            state.assign(state + 1)
            return {"state": state, "noise": is_pure or log.append(0)}

        assert [x["state"][0].item() for x in [bump() for _ in range(CALLS)]] == [
            n + 1 for n in range(CALLS)
        ]


class TestReturnedArguments:
    def test_parameters_keep_training_their_model(self):
        def scenario(wrap):
            bn.random.seed(0)
            model = nn.Linear(2, 1)
            held, opt, calls = [model.parameters()], optim.SGD(model, 0.1), bn.zeros(())

            @wrap
            def step(params):
                opt.update(bn.grad(lambda p: (p["weight"] ** 2).sum() + p["bias"].sum())(params))
                calls.assign(calls + 1)
                return params, calls

            def call(_):
                given = held.pop()
                held.append(step(given)[0])
                return [held[0] is given, model.state_dict()]

            return call

        agree(scenario)

    @pytest.mark.parametrize("kind", [bn.asarray, nn.Parameter])
    def test_a_written_tensor_stays_itself(self, kind):
        state = first = kind(bn.zeros(1))
        bump = bn.jit(lambda x: (x.assign(x + 1), x)[1])
        for _ in range(CALLS):
            state = bump(state)
        assert state is first and first.item() == CALLS


class TestCaughtErrors:
    def test_a_broad_handler_does_not_hide_a_read(self):
        total = bn.zeros(())

        @bn.jit
        def normalise(x):
            total.assign(total + 1)
            try:
                return x / x.max().item()
            except Exception:
                return x

        for _ in range(CALLS):
            with pytest.raises(bn.TraceError, match=r"normalise has caught .*item"):
                normalise(bn.ones(2))
        assert total.item() == 0

    def test_a_handler_may_expect_it(self):
        @bn.jit
        def double(x):
            with contextlib.suppress(bn.TraceError):
                print(x.item())
            return 2 * x

        assert double(bn.ones(())).item() == 2


class TestChangedArguments:
    @pytest.mark.parametrize("make", [bn.asarray, np.asarray], ids=["tensors", "arrays"])
    def test_lists_dicts_and_dataclasses(self, make):
        @dataclasses.dataclass
        class State:
            w: object
            steps: int = 0

        def scenario(wrap):
            @wrap
            def step(state, table, rows):
                state.w, state.steps = state.w / 2, state.steps + 1
                table["sum"] = table.pop("sum") + state.w
                table["count"] += 1
                rows.append(rows[-1] + state.w)

            state, rows = State(make(ONES)), [make(ONES)]
            table = defaultdict(int, sum=make(ONES))
            return lambda n: [step(state, table, rows), state, table, rows]

        agree(scenario)

    def test_a_container_under_two_names_is_one(self):
        def grow(a, b):
            a.append(0)
            length = len(b)
            a.pop()
            return a[0] * length

        f, first, second = bn.jit(grow), [ONES], [ONES]
        pairs = [(first, second), (first, first)] * 2
        assert [f(*pair)[0].item() for pair in pairs] == [1, 2, 1, 2]
        assert len(first) == 1 and first[0] is ONES

    @pytest.mark.parametrize("off", ["0", "1"])
    def test_a_write_to_an_array_reaches_it(self, off, monkeypatch):
        def bump(x, batch):
            x += 1
            batch["y"][0] = x.sum()

        monkeypatch.setenv("BURNISH_JIT", off)
        f, x, y = Counted(bump), np.zeros(2), np.zeros(3)
        for n in range(1, CALLS):
            f(x, batch := {"y": y})
            assert (x.tolist(), y.tolist(), batch["y"] is y) == ([n, n], [2 * n, 0, 0], True)
        assert f.runs == (1 if off == "1" else CALLS - 1)

    @pytest.mark.parametrize("is_replay", [False, True])
    @pytest.mark.parametrize("problem", ["read-only", "shares memory"])
    def test_a_write_that_cannot_reach_an_array_raises_first(self, problem, is_replay):
        count, array = bn.zeros(()), np.zeros(3)

        @bn.jit
        def f(x, y):
            count.assign(count + 1)
            x += y

        if is_replay:
            f(np.zeros(2), np.zeros(2))
        x = np.broadcast_to(0.0, 2) if problem == "read-only" else array[1:]
        with pytest.raises(bn.TraceError, match=f"{problem}.*pass a copy"):
            f(x, array[:2])
        assert count.item() == is_replay

    def test_a_masked_array_keeps_its_mask(self):
        f = bn.jit(lambda x, masked: x * masked.sum())
        masked = np.ma.array([1.0, 2.0, 4.0], mask=[False, True, False])
        assert f(bn.ones(()), masked).item() == 5
        masked.mask[2] = True
        assert f(bn.ones(()), masked).item() == 1

    def test_containers_in_a_circle_raise(self):
        circle = []
        circle.append(circle)
        with pytest.raises(bn.ArgumentError, match="in a circle"):
            bn.jit(len)(circle)


@pytest.mark.usefixtures("no_collector")
class TestLifetimes:
    @pytest.mark.parametrize("collects", [False, True])
    @pytest.mark.parametrize("keeps", [False, True])
    def test_a_sweep_trains_its_current_model(self, collects, keeps):
        def scenario(wrap):
            model, opt, old = None, None, []
            step = wrap(lambda x: opt.update(bn.grad(lambda m: (m(x) ** 2).sum())(model)))

            def trial(n):
                nonlocal model, opt
                old.append(model if keeps else None)
                model = nn.Linear(2, 1)
                opt = optim.SGD(model, lr=0.1)
                if collects and n == 1:
                    gc.collect()
                return [step(bn.ones(2)), step(bn.ones(2)), model.state_dict()]

            return trial

        agree(scenario)

    @pytest.mark.parametrize("is_pure", [True, False])
    def test_a_sweep_gives_each_model_back_at_once(self, is_pure):
        @bn.jit
        def step(model, opt, x):
            scale = 1 if is_pure else random.random()
            opt.update(bn.grad(lambda m: scale * m(x).sum())(model))

        before = in_use()
        for _ in range(CALLS):
            model = nn.Linear(2, 50_000)
            opt = optim.Adam(model)
            for _ in range(3):
                step(model, opt, ONES)
            alive, size = weakref.ref(model), model.weight.nbytes
            del model, opt
            assert alive() is None
            assert in_use() - before < size / 10

    def test_a_dropped_function_gives_its_constants_back(self):
        table, before = np.ones(100_000, np.float32), in_use()
        f = bn.jit(lambda x: (x * table).sum())
        assert f(bn.ones(())).item() == len(table)
        del f
        assert in_use() <= before

    def test_a_stored_tensor_that_is_replaced_is_given_back(self):
        holder = SimpleNamespace(h=bn.zeros(100_000))
        f = bn.jit(lambda: setattr(holder, "h", holder.h + 1))
        before = in_use()
        for _ in range(CALLS):
            f()
        assert holder.h.min().item() == CALLS
        assert in_use() - before < 2 * holder.h.nbytes


def test_threads_whose_models_come_and_go_each_get_their_own_answer():
    f, wrong = bn.jit(lambda model, x: model(x)), []

    def work(seed):
        for n in range(15):
            model = nn.Linear(2, 1, bias=False)
            model.weight.assign(seed + n)
            wrong.extend(n for _ in range(12) if f(model, ONES).item() != 2 * (seed + n))
        wrong.append(None)

    threads = [threading.Thread(target=work, args=(100 * at,)) for at in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [None] * 4


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_a_copy_of_a_compiled_model_has_weights_of_its_own(twin):
    model = nn.Linear(2, 1, bias=False)
    model.weight.assign(1)
    compiled = bn.jit(model)
    compiled(ONES)
    other = twin(compiled)
    model.weight.assign(5)
    assert (compiled(ONES).item(), other(ONES).item()) == (10, 2)
