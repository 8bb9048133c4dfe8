"""Requests are merged only where that cannot change an answer."""

from pathlib import Path

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from burnish.serve import Batcher

from .common import FOR_EVER, Recorded, assert_close, program, results, rows

# Each is written once, for NumPy as the oracle and for Burnish.
DEPENDENT = {
    "'mean' works along": lambda xp, x: x - x.mean(axis=0),
    "'max' works along": lambda xp, x: x / xp.maximum(xp.abs(x).max() / 1000, 1),
    "'cumulative_sum' works along": lambda xp, x: xp.cumulative_sum(x, axis=0),
    "'slice' works along": lambda xp, x: xp.flip(x, axis=0),
    "'sum' works along": lambda xp, x: x / xp.ones_like(x).sum(axis=0),
    "'arange' numbers the rows": lambda xp, x: x + xp.arange(len(x))[:, None],
    "uses the size of the batch": lambda xp, x: x + 1e-3 * len(x),
    "pairs each row with every other": lambda xp, x: x @ x.T @ x,
    "on the condition batch <= 2": lambda xp, x: -x if len(x) > 2 else x,
    "on the condition batch % 2 == 0": lambda xp, x: -x if len(x) % 2 else x,
}


def assert_each_as_if_alone(model, oracle, x):
    with Batcher(model, 4, FOR_EVER) as batcher:
        futures = [batcher.submit(row) for row in x]
    assert_close(np.stack(results(futures)), np.concatenate([oracle(row[None]) for row in x]))


@pytest.mark.parametrize("exports", [False, True])
@pytest.mark.parametrize("name", DEPENDENT)
def test_rows_that_affect_each_other_run_alone_and_the_log_says_why(
    name, exports, tmp_path, caplog
):
    def model(x):
        return DEPENDENT[name](bn, x)

    if exports:
        model = program(tmp_path, model, rows(2))
        Batcher(model).close()
        assert name in caplog.text
        caplog.clear()
    assert_each_as_if_alone(model, lambda x: DEPENDENT[name](np, x), rows(11))
    assert [record.message.count("one by one") for record in caplog.records] == [1]
    assert name in caplog.text


def test_a_norm_without_running_statistics_is_noticed():
    def oracle(x):
        return (x - x.mean(axis=(0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 1)

    model = nn.BatchNorm1d(2, eps=1.0, track_running_stats=False)
    assert_each_as_if_alone(model, oracle, rows(16).reshape(8, 2, 4))


def test_each_shape_is_examined_for_itself():
    with Batcher(lambda x: nn.functional.softmax(x, -1), 4, FOR_EVER) as batcher:
        results([batcher.submit(x) for x in rows(4)])
        assert [y.item() for y in results([batcher.submit(i / 2) for i in range(4)])] == [1] * 4


def test_a_function_is_traced_once_for_each_shape_and_sees_no_row_twice(capsys):
    def model(x):
        print(len(x))
        return -x

    assert_each_as_if_alone(model, np.negative, rows(11))
    assert capsys.readouterr().out.split() == ["1", "batch", "3", "4", "3"]


def test_a_condition_that_every_batch_meets_is_no_obstacle(tmp_path, caplog):
    model = program(tmp_path, lambda x: x if len(x) > 4 else -x, rows(2))
    assert_each_as_if_alone(model, np.negative, rows(8))
    assert not caplog.records
    Batcher(model, 5).close()
    assert "on the condition batch <= 4" in caplog.text


SINGLE = {
    "other function": (bn.negative, bn.abs),
    "other number": (lambda x: x * 2, lambda x: x * 3),
    "other axis": (lambda x: x.reshape(-1, 2, 2).sum(1), lambda x: x.reshape(-1, 2, 2).sum(2)),
    "other part": (lambda x: x[:, :2], lambda x: x[:, 2:]),
    "other order": (lambda x: x, lambda x: x[:, ::-1]),
    "transposed": (lambda x: x, lambda x: x.reshape(2, 2).T.reshape(1, 4)),
    "other broadcast": (
        lambda x: x.reshape(-1, 2, 2) * x[:, :2, None],
        lambda x: x.reshape(-1, 2, 2) * x[:, None, :2],
    ),
    "same": (lambda x: bn.exp(x) * x.sum(1)[:, None], lambda x: (bn.exp(x[0]) * x.sum())[None]),
}


@pytest.mark.parametrize("exports", [False, True])
@pytest.mark.parametrize("name", SINGLE)
def test_a_way_of_its_own_for_one_row_has_to_compute_the_same(name, exports, tmp_path, caplog):
    several, one = SINGLE[name]

    def model(x):
        return one(x) if len(x) == 1 else several(x)

    served = program(tmp_path, model, rows(2)) if exports else model
    assert_each_as_if_alone(served, lambda x: one(bn.asarray(x)), rows(8))
    assert (
        ("on the condition batch != 1" in caplog.text) == bool(caplog.records) == (name != "same")
    )


def test_a_function_whose_result_for_one_row_has_another_rank_runs_alone():
    def model(x):
        return x[:, 0] if len(x) == 1 else x[:, :1]

    assert_each_as_if_alone(model, model, rows(8))


def test_a_program_of_version_1_is_merged(caplog):
    model = bn.load_program(Path(__file__).parents[1] / "formats" / "program-v1-encoder.burnish")
    assert_each_as_if_alone(model, model, rows(24).reshape(8, 3, 4))
    assert not caplog.records


def test_an_output_that_may_have_fewer_rows_loses_its_batch_axis_too(tmp_path):
    assert_each_as_if_alone(program(tmp_path, lambda x: -x[:3], rows(2)), np.negative, rows(8))


@pytest.mark.parametrize(
    ("model", "example", "reason"),
    [
        (lambda x: x.reshape(-1), rows(2), "does not have the batch on axis 0"),
        (lambda x: x.sum(axis=0), rows(2), "does not have the batch on axis 0"),
        (lambda x: x.T, rows(2), "does not have the batch on axis 0"),
        (lambda x: x @ x.T, rows(2), "does not have the batch on axis 0"),
    ],
)
def test_a_program_that_cannot_be_merged_says_why(model, example, reason, tmp_path, caplog):
    Batcher(program(tmp_path, model, example)).close()
    assert "one by one" in caplog.text and reason in caplog.text


def test_a_program_that_writes_state_runs_once_for_each_request_in_order(tmp_path, caplog):
    total = bn.zeros((), bn.int64)

    def add(x):
        total.assign(10 * total + x.sum())
        return x * 0 + total

    with Batcher(program(tmp_path, add, np.array([0, 0])), 4, FOR_EVER) as batcher:
        got = results([batcher.submit(i) for i in (1, 2, 3, 4, 5)])
    assert [y.item() for y in got] == [1, 12, 123, 1234, 12345]
    assert "writes state" in caplog.text


@pytest.mark.parametrize("kind", ["module", "function", "compiled"])
def test_a_model_that_writes_state_sees_each_example_once_in_order(kind, caplog):
    class Digits(nn.Module):
        def forward(self, x):
            self.total.assign(10 * self.total + x.sum())
            return x

    module = Digits()
    module.register_buffer("total", bn.zeros((), bn.int64))
    model = {"module": module, "function": module.forward, "compiled": bn.jit(module)}[kind]
    with Batcher(model, 4, FOR_EVER) as batcher:
        futures = [batcher.submit(i) for i in range(1, 8)]
    assert [y.item() for y in results(futures)] == list(range(1, 8))
    assert module.total.item() == 1234567
    assert [record.message.count("writes state") for record in caplog.records] == [1]


@pytest.mark.parametrize("kind", ["module", "function", "compiled"])
@pytest.mark.parametrize("effect", ["counter", "tensor", "list", "numpy"])
def test_a_model_with_effects_in_python_sees_each_example_once(kind, effect, caplog):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.count, self.last, self.seen = 0, 0, []
            self.rng = np.random.default_rng(0)

        def forward(self, x):
            if effect == "counter":
                self.count += len(x)
            elif effect == "tensor":
                self.last = self.last + x.sum()
            elif effect == "list":
                self.seen.append(x)
            else:
                return x + int(self.rng.integers(100))
            return x + self.count + self.last + len(self.seen)

    module, plain = Stateful(), Stateful()
    model = {"module": module, "function": module.forward, "compiled": bn.jit(module)}[kind]
    with Batcher(model, 4, FOR_EVER) as batcher:
        futures = [batcher.submit(i) for i in range(7)]
    assert [y.item() for y in results(futures)] == [plain(bn.asarray([i])).item() for i in range(7)]
    assert module(bn.asarray([0])).item() == plain(bn.asarray([0])).item()
    assert [record.message.count("side effect") for record in caplog.records] == [1]


@pytest.mark.parametrize("kind", ["module", "function", "compiled"])
def test_an_ordinary_model_is_merged(kind, caplog):
    module = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    model = {"module": module, "function": module.forward, "compiled": bn.jit(module)}[kind]
    assert_each_as_if_alone(model, lambda x: module(x).numpy(), rows(16).reshape(8, 2, 4))
    assert not caplog.records


def test_a_function_that_draws_gets_the_numbers_of_plain_calls():
    def noisy(x):
        return x + bn.random.uniform(x.shape)

    bn.random.seed(0)
    expected = [noisy(bn.asarray(x[None]))[0] for x in rows(7)]
    bn.random.seed(0)
    with Batcher(noisy, 4, FOR_EVER) as batcher:
        futures = [batcher.submit(x) for x in rows(7)]
    assert_close(np.stack(results(futures)), np.stack(expected))


def test_a_function_that_cannot_be_traced_is_not_merged(caplog):
    def limited(x):
        x = np.asarray(x)
        return x / max(abs(x).max() / 1000, 1)

    # No test of the first rows could show that a later one matters.
    x = rows(8)
    x[6, 0] = 5000
    assert_each_as_if_alone(limited, limited, x)
    assert [record.message.count("independent_rows=True") for record in caplog.records] == [1]


def test_with_independent_rows_it_gets_each_batch_once(caplog):
    model = Recorded(lambda x: -np.asarray(x))
    with Batcher(model, 4, FOR_EVER, independent_rows=True) as batcher:
        futures = [batcher.submit(x) for x in rows(8)]
    assert_close(np.stack(results(futures)), -rows(8))
    assert (model.sizes(), caplog.records) == ([4, 4], [])


def test_what_a_function_makes_at_its_first_call_is_no_side_effect(caplog):
    made = {}

    def model(x):
        if x.shape[1] not in made:
            made[x.shape[1]] = bn.full(x.shape[1], 2.0)
        return x * made[x.shape[1]]

    assert_each_as_if_alone(model, lambda x: 2 * x, rows(9))
    assert not caplog.records


def test_the_trace_leaves_nothing_in_a_cache_that_grows_with_the_batch():
    cache = {"twos": bn.full((1, 4), 2.0)}

    def model(x):
        if len(cache["twos"]) < len(x):
            cache["twos"] = bn.ones_like(x) * 2
        return x * cache["twos"][: len(x)]

    assert_each_as_if_alone(model, lambda x: 2 * x, rows(9))
    assert_close(model(bn.asarray(rows(2))), 2 * rows(2))


def test_a_fixed_batch_and_an_input_without_one_are_given_whole(tmp_path):
    x = rows(3)
    with Batcher(program(tmp_path, bn.negative, x, dynamic_batch=False), 4, FOR_EVER) as batcher:
        assert_close(results([batcher.submit(x)])[0], -x)
    with Batcher(program(tmp_path, bn.multiply, x, np.float32(2)), 4, FOR_EVER) as batcher:
        got = results([batcher.submit(row, float(i)) for i, row in enumerate(x)])
    assert_close(np.stack(got), x * np.arange(3)[:, None])


def test_with_batches_of_one_a_function_sees_each_example_once_in_order():
    model, examples = Recorded(bn.negative), [0, [1], 2, [3], 4]
    with Batcher(model, 1, FOR_EVER) as batcher:
        results([batcher.submit(x) for x in examples])
    assert [batch.tolist() for batch in model.batches] == [[x] for x in examples]


CHANGE = None


@pytest.mark.parametrize("kind", ["module", "function", "compiled"])
@pytest.mark.parametrize("place", ["attribute", "global", "item"])
@pytest.mark.parametrize("change", ["mixing", "counting"])
def test_a_model_is_examined_again_after_a_value_changes(kind, place, change, monkeypatch):
    class Switched(nn.Module):
        def forward(self, x):
            now = self.change or CHANGE or options["change"]
            if now == "counting":
                self.count += len(x)
            return x - x.mean(axis=0) if now == "mixing" else x + self.count

    module, options, x = Switched(), {"change": None}, rows(8)
    module.change, module.count = None, 0
    model = {"module": module, "function": module.forward, "compiled": bn.jit(module)}[kind]
    with Batcher(model, 4, FOR_EVER) as batcher:
        assert_close(np.stack(results([batcher.submit(row) for row in x])), x)
        holder = {"attribute": vars(module), "global": globals(), "item": options}[place]
        monkeypatch.setitem(holder, "CHANGE" if place == "global" else "change", change)
        got = np.stack(results([batcher.submit(row) for row in x]))
    assert_close(got, 0 * x if change == "mixing" else x + np.arange(1, 9)[:, None])


def test_an_update_of_the_weights_is_no_reason_to_examine_again(capsys):
    def model(x):
        print(len(x))
        return layer(x)

    layer = nn.Linear(rows(1).shape[1], 2)
    with Batcher(model, 4, FOR_EVER) as batcher:
        results([batcher.submit(row) for row in rows(8)])
        capsys.readouterr()
        layer.bias.assign(layer.bias + 1)
        results([batcher.submit(row) for row in rows(8)])
    assert capsys.readouterr().out.split() == ["4", "4"]
