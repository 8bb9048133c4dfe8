"""Requests are merged and padded only where that cannot change an answer."""

import numpy as np
import pytest

import burnish as bn
from burnish import _core, nn
from burnish.serve import Batcher, _independence

from .common import FOR_EVER, Recorded, assert_close, program, results, rows

# Each is written once, for NumPy as the oracle and for Burnish.
DEPENDENT = {
    "mean": lambda xp, x: x - x.mean(axis=0),
    "maximum": lambda xp, x: x / xp.abs(x).max(),
    "running sum": lambda xp, x: xp.cumulative_sum(x, axis=0),
    "order": lambda xp, x: xp.flip(x, axis=0),
    "position": lambda xp, x: x + xp.cumulative_sum(xp.ones_like(x), axis=0),
    "size": lambda xp, x: x / xp.ones_like(x).sum(axis=0),
    "faint": lambda xp, x: x + 1e-4 * x.mean(axis=0),
    "bools": lambda xp, x: x > x.mean(axis=0),
}


def assert_each_as_if_alone(model, oracle, x):
    with Batcher(model, 4, FOR_EVER) as batcher:
        futures = [batcher.submit(row) for row in x]
    assert_close(np.stack(results(futures)), np.concatenate([oracle(row[None]) for row in x]))


@pytest.mark.parametrize("exports", [False, True])
@pytest.mark.parametrize("name", DEPENDENT)
def test_rows_that_affect_each_other_run_alone(name, exports, tmp_path, caplog):
    def model(x):
        return DEPENDENT[name](bn, x)

    if exports:
        model = program(tmp_path, model, rows(3))
        Batcher(model).close()
        assert "one by one: rows that run together" in caplog.text
        caplog.clear()
    assert_each_as_if_alone(model, lambda x: DEPENDENT[name](np, x), rows(11))
    assert [record.message.count("one by one") for record in caplog.records] == [1]


def test_a_norm_without_running_statistics_is_noticed():
    def oracle(x):
        return (x - x.mean(axis=(0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 1)

    model = nn.BatchNorm1d(2, eps=1.0, track_running_stats=False)
    assert_each_as_if_alone(model, oracle, rows(16).reshape(8, 2, 4))


def test_equal_rows_prove_nothing_about_later_ones_but_are_still_batched(capsys):
    def model(x):
        print(len(x))
        return x - x.mean(axis=0)

    x = np.concatenate([np.ones((12, 4), np.float32), rows(4)])
    assert_each_as_if_alone(model, np.zeros_like, x)
    # One request and the trace; a batch and its test; three more batches.
    assert " ".join(capsys.readouterr().out.split()[:10]) == "1 1" + " 4 1 4 1 4" + " 4 4 4"


def test_rows_of_nan_prove_nothing():
    x = rows(8)
    x[[0, 3]] = np.nan
    assert_each_as_if_alone(lambda x: x - x.mean(axis=0), lambda x: x * 0, x)


def test_each_shape_is_tested_for_itself():
    with Batcher(lambda x: nn.functional.softmax(x, -1), 4, FOR_EVER) as batcher:
        results([batcher.submit(x) for x in rows(4)])
        assert [y.item() for y in results([batcher.submit(i / 2) for i in range(4)])] == [1] * 4


def test_what_seeded_inputs_miss_is_caught_on_real_ones(tmp_path):
    model = program(tmp_path, lambda x: bn.where(x.max() > 1e4, -x, x), rows(2))
    x = rows(4)
    x[1, 0] = 1e5
    assert_each_as_if_alone(model, lambda x: -x if x.max() > 1e4 else x, x)


def test_a_program_for_positive_inputs_is_still_tested(tmp_path, caplog):
    Batcher(program(tmp_path, lambda x: bn.log(x).sum(axis=1), rows(2))).close()
    assert not caplog.records
    Batcher(program(tmp_path, lambda x: bn.log(x).sum(axis=1) - bn.log(x).sum(), rows(2))).close()
    assert "rows that run together" in caplog.text


@pytest.mark.parametrize(
    ("model", "example", "reason"),
    [
        (lambda x: bn.sqrt(-1 - x * x), rows(2), "no finite result"),
        (lambda i: bn.arange(3.0)[i - 1000], np.full(2, 1000), "refused seeded inputs"),
        (lambda x: x.reshape(-1), rows(2), "one row for each row"),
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
        if len(x) not in made:
            made[len(x)] = bn.ones_like(x) * 2
        return x * made[len(x)]

    assert_each_as_if_alone(model, lambda x: 2 * x, rows(9))
    assert not caplog.records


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


def test_a_result_near_zero_is_judged_by_the_scale_of_its_batch(caplog):
    # As if another size of batch summed in another order.
    with Batcher(lambda x: x + 1e-7 * len(x), 2, FOR_EVER) as batcher:
        results([batcher.submit(x) for x in (0.0, 1.0)])
    assert not caplog.records


@pytest.mark.parametrize("variant", ["float32", "bfloat16", "q8_0", "conv", "attention"])
def test_rounding_is_not_taken_for_dependence(variant, device, tmp_path, caplog):
    bn.random.seed(0)
    model = nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(256, 256), nn.GELU())))
    x = bn.random.normal((8, 256))
    if variant == "bfloat16":
        if not _core.supports(device, bn.bfloat16):
            pytest.skip(f"{device} has no bfloat16")
        model, x = model.to(bn.bfloat16), x.astype(bn.bfloat16)
    elif variant == "q8_0":
        model = bn.quantize(model, "q8_0")
    elif variant == "conv":
        model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3))
        x = x.reshape(8, 4, 8, 8)
    elif variant == "attention":
        model, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), x.reshape(8, 8, 32)
    with Batcher(program(tmp_path, model, x[:2]), 8, FOR_EVER) as batcher:
        results([batcher.submit(row) for row in x])
    assert not caplog.records


def test_an_update_during_the_test_of_rows_does_not_count_against_them(monkeypatch, caplog):
    def update_first(*arguments):
        monkeypatch.undo()
        model.bias.assign(model.bias + 1)
        return _independence.agrees(*arguments)

    model, x = nn.Linear(4, 2), np.eye(4, dtype=np.float32)
    monkeypatch.setattr(_independence, "agrees", update_first)
    with Batcher(model, 4, FOR_EVER) as batcher:
        results([batcher.submit(row) for row in x])
        later = results([batcher.submit(row) for row in x])
    assert_close(np.stack(later), model.weight.numpy().T + model.bias.numpy())
    assert not caplog.records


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
