"""`Batcher` gives each caller the answer to its own example."""

import asyncio
import concurrent.futures
import dataclasses
import gc

import numpy as np
import pytest

import burnish as bn
from burnish import nn
from burnish.serve import Batcher

from .common import (
    FOR_EVER,
    PATIENCE,
    Gate,
    Recorded,
    assert_close,
    embedding,
    mlp,
    program,
    results,
    rows,
)


@pytest.mark.parametrize("kind", ["module", "function", "program"])
def test_each_thread_gets_its_own_answers(kind, tmp_path, caplog):
    model, oracle = mlp()
    if kind == "function":
        model = model.eval().forward
    elif kind == "program":
        model = program(tmp_path, model, rows(2))

    def caller(seed):
        for x in rows(40, seed):
            assert_close(batcher.submit(x).result(PATIENCE), oracle(x))

    with Batcher(model, 6, 1) as batcher, concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(caller, range(16)))
    assert not caplog.records


def test_each_task_gets_its_own_answer():
    (model, oracle), x = mlp(), rows(50)

    async def main():
        with Batcher(model, 8, 1) as batcher:
            first = await batcher.submit(x[0])
            second = await asyncio.wrap_future(batcher.submit(x[1]))
            return [first, second, *await asyncio.gather(*map(batcher.submit, x[2:]))]

    assert_close(np.stack(asyncio.run(asyncio.wait_for(main(), PATIENCE))), oracle(x))


def test_a_module_is_left_in_its_modes_and_its_new_weights_are_used():
    (model, oracle), x = mlp(), rows(1)[0]
    model[2].eval()
    with Batcher(model, max_wait_ms=0) as batcher:
        assert_close(batcher.submit(x).result(PATIENCE), oracle(x))
        assert [each.training for each in model.modules()] == [True, True, True, False, True]
        model[3].weight.assign(-model[3].weight)
        assert_close(batcher.submit(x).result(PATIENCE), -oracle(x))


def test_a_modules_python_is_not_run_for_each_batch(capsys):
    class Talking(nn.Module):
        def forward(self, x):
            print("ran")
            return -x

    with Batcher(Talking(), max_wait_ms=0) as batcher:
        assert [batcher.submit(i).result(PATIENCE).item() for i in range(9)] == [*range(0, -9, -1)]
    assert capsys.readouterr().out.count("ran") <= 2


def test_serving_a_module_leaves_its_fit_on_another_thread_as_it_was():
    def fit(model):
        bn.random.seed(0)
        data, opt = (rows(64), rows(64, 2)[:, :3]), bn.optim.SGD(model, lr=0.1)
        bn.train.fit(model, data, loss="mse", optimizer=opt, epochs=3, batch_size=2, verbose=False)
        return model[0].weight.tolist()

    model = mlp()[0]
    with Batcher(model, max_wait_ms=0) as batcher, concurrent.futures.ThreadPoolExecutor() as pool:
        fitted = pool.submit(fit, model)
        while not fitted.done():
            batcher.submit(rows(1)[0]).result(PATIENCE)
    assert fitted.result() == fit(mlp()[0])


def test_a_full_batch_does_not_wait_and_a_partial_one_does():
    double = Recorded(lambda x: 2 * x)
    with Batcher(double, 4, FOR_EVER, independent_rows=True) as batcher:
        futures = [batcher.submit(i) for i in range(11)]
        assert isinstance(futures[0], concurrent.futures.Future)
        assert [y.item() for y in results(futures[:8])] == list(range(0, 16, 2))
        assert not any(future.done() or future.running() for future in futures[8:])
    assert [y.item() for y in results(futures[8:])] == [16, 18, 20]
    assert [batch.tolist() for batch in double.batches[-2:]] == [[4, 5, 6, 7], [8, 9, 10]]


def test_a_partial_batch_runs_once_its_time_has_passed():
    with Batcher(bn.negative, 32, 5) as batcher:
        assert batcher.submit(3).result(PATIENCE).item() == -3


def test_new_sizes_of_batch_do_not_run_a_modules_python(capsys):
    class Double(nn.Module):
        def forward(self, x):
            print("ran")
            return 2 * x

    with Batcher(Double(), 12, FOR_EVER, independent_rows=True) as batcher:
        for count in range(1, 13):
            # The scheduler's lock keeps its thread away until all of these are waiting.
            with batcher._scheduler._changed:
                batcher._scheduler.hurry()
                futures = [batcher.submit(i) for i in range(count)]
            assert [y.item() for y in results(futures)] == list(range(0, 2 * count, 2))
    assert capsys.readouterr().out.count("ran") <= 3


def test_shapes_and_dtypes_are_batched_apart():
    total = Recorded(lambda x: x.sum(axis=1))
    kinds = [(2, np.int64), (3, np.int64), (2, np.float32)]
    examples = [np.arange(i, i + n, dtype=dtype) for i in range(8) for n, dtype in kinds]
    with Batcher(total, 4, FOR_EVER, independent_rows=True) as batcher:
        got = results([batcher.submit(x) for x in examples])
    assert [(y.item(), y.dtype.name) for y in got] == [(x.sum(), x.dtype.name) for x in examples]
    assert total.sizes() == [4] * 6


def test_a_rare_shape_is_not_starved_by_full_batches():
    seen = Recorded(lambda x: x)
    gate = Gate(seen)
    with Batcher(gate, 2, 0, independent_rows=True) as batcher:
        batcher.submit([0])
        assert gate.reached.wait(PATIENCE)
        for example in ([1, 1], [2], [3], [4], [5]):
            batcher.submit(example)
        gate.opened.set()
    assert seen.batches[1].tolist() == [[1, 1]]


def test_several_inputs_and_structured_outputs():
    @dataclasses.dataclass
    class Output:
        difference: object
        extras: dict
        nothing: None = None

    def model(a, b, *, scale):
        return Output(a - b, {"scaled": (np.asarray(a * scale),)})

    with Batcher(model, 4, FOR_EVER, independent_rows=True) as batcher:
        got = results([batcher.submit(i, scale=10, b=2 * i) for i in range(4)])
    expected = [Output(-i, {"scaled": (10 * i,)}) for i in range(4)]
    assert [bn.tree.map(lambda y: y.item(), each) for each in got] == expected


@pytest.mark.parametrize("kind", ["array", "borrowed", "tensor", "list"])
def test_later_changes_to_an_input_do_not_matter(kind):
    array = np.ones(2, np.float32)
    x = {
        "array": array,
        "borrowed": bn.asarray(array, copy=False),
        "tensor": bn.ones(2),
        "list": [1.0, 1.0],
    }[kind]
    with Batcher(bn.negative, 4, FOR_EVER) as batcher:
        future = batcher.submit(x)
        array[0] = x[0] = 7
    assert future.result(0).tolist() == [-1, -1]


@pytest.mark.parametrize(
    "x", [np.array([[1j, 2], [3, 4j]]), np.zeros((2, 0, 3)), np.array([True, False])]
)
def test_complex_empty_and_boolean_examples(x):
    with Batcher(lambda x: x, 2, FOR_EVER) as batcher:
        got = results([batcher.submit(row) for row in x])
    np.testing.assert_array_equal(np.stack(got), x, strict=True)


def test_a_model_may_assign_to_its_input(caplog):
    def model(x):
        x += 1
        return x

    with Batcher(model, 4, FOR_EVER) as batcher:
        assert [y.item() for y in results([batcher.submit(i) for i in range(4)])] == [1, 2, 3, 4]
    assert not caplog.records


def test_one_answer_does_not_hold_its_batch():
    gc.collect()
    before = bn.memory_stats("cpu")["in_use"]
    with Batcher(bn.negative, 16, FOR_EVER) as batcher:
        kept = results([batcher.submit(np.full(2**16, i, np.float32)) for i in range(16)])[0]
    assert bn.memory_stats("cpu")["in_use"] - before < 2 * kept.nbytes


@pytest.mark.parametrize("dtype", [bn.bfloat16, bn.float32, bn.float64])
@pytest.mark.parametrize("exports", [False, True])
def test_doubles_take_the_models_dtype(dtype, exports, tmp_path):
    model = nn.Linear(1, 1, bias=False).to(dtype)
    model.weight.assign(1)
    if exports:
        model = program(tmp_path, model, bn.ones((2, 1), dtype))
    with Batcher(model, 2, FOR_EVER) as batcher:
        got = results([batcher.submit([0.1]), batcher.submit(np.array([0.1]))])
    expected = {bn.bfloat16: 205 / 2048, bn.float32: float(np.float32(0.1)), bn.float64: 0.1}[dtype]
    assert [(y.dtype, y.item()) for y in got] == [(dtype, expected)] * 2


def test_a_program_takes_names_and_python_integers(tmp_path):
    a, b = np.ones((2, 2), np.int32), np.ones(2, np.float32)
    model = program(tmp_path, lambda a, b: {"a": -a, "b": b / 2}, a, b, input_names=["a", "b"])
    with Batcher(model, 2, FOR_EVER) as batcher:
        got = results([batcher.submit(b=i, a=[i, 5]) for i in range(2)])
        with pytest.raises(bn.DTypeError):
            batcher.submit([2**40, 0], 1)
        truncated, misnamed = batcher.submit([1.5, 0], 1), batcher.submit([1, 0], c=1)
    assert [(y["a"].tolist(), y["b"].item()) for y in got] == [([0, -5], 0), ([-1, -5], 0.5)]
    assert isinstance(truncated.exception(0), bn.DTypeError)
    assert "'c'" in str(misnamed.exception(0))


@pytest.mark.parametrize("bad", [{0}, {7}, {2, 3, 5}])
@pytest.mark.parametrize("exports", [False, True])
def test_a_bad_index_fails_alone(bad, exports, device, tmp_path):
    model, table = embedding()
    if exports:
        model = program(tmp_path, model, np.array([1, 2]))
    with Batcher(model, 8, FOR_EVER) as batcher:
        futures = [batcher.submit(100 + i if i in bad else i) for i in range(8)]
    for i, future in enumerate(futures):
        if i in bad:
            error = future.exception(0)
            assert isinstance(error, bn.IndexOutOfRange) and str(100 + i) in str(error)
            assert error.__context__ is None
        else:
            assert future.result(0).tolist() == table[i].tolist()
            assert future.result(0).device == bn.Device("cpu")


def test_bad_indices_of_one_batcher_reach_neither_another_nor_other_code(device):
    model, table = embedding()
    with Batcher(model, 1) as spoiled, Batcher(lambda i: model(i), 1) as sound:
        bad, good = [spoiled.submit(100) for _ in range(20)], [sound.submit(3) for _ in range(20)]
        while not bad[-1].done():
            assert (bn.ones(2) * 2).tolist() == [2, 2]
    assert all(isinstance(future.exception(0), bn.IndexOutOfRange) for future in bad)
    assert [y.tolist() for y in results(good)] == [table[3].tolist()] * 20


def test_a_wrong_shape_fails_alone():
    (model, oracle), x = mlp(), rows(3)
    with Batcher(model, 4, FOR_EVER) as batcher:
        first, wrong, *rest = [batcher.submit(each) for each in (x[0], x[0, :3], *x[1:])]
    assert isinstance(wrong.exception(0), bn.ShapeError)
    assert_close(np.stack(results([first, *rest])), oracle(x))


def test_scalars_that_together_look_like_one_example_each_fail():
    with Batcher(nn.Linear(4, 4), 4, FOR_EVER) as batcher:
        results([batcher.submit(x) for x in rows(4)])
        futures = [batcher.submit(float(i)) for i in range(4)]
    assert all(isinstance(future.exception(0), bn.ShapeError) for future in futures)


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemExit, StopIteration])
def test_the_models_own_exception_reaches_its_caller_unchanged(kind):
    error = kind("mine")

    def model(x):
        if (x == 2).any():
            raise error
        return -x

    with Batcher(model, 4, FOR_EVER, independent_rows=True) as batcher:
        futures = [batcher.submit(i) for i in range(8)]
        assert futures.pop(2).exception(PATIENCE) is error
        assert [y.item() for y in results(futures)] == [0, -1, -3, -4, -5, -6, -7]


@pytest.mark.parametrize(
    ("model", "kind", "text"),
    [
        (bn.sum, bn.ShapeError, "1 rows on its first axis, got shape ()"),
        (lambda x: x.T, bn.ShapeError, "got shape (4, 1)"),
        (lambda x: "done", bn.DTypeError, "return tensors, got str"),
    ],
)
def test_an_output_without_a_row_for_each_example_is_refused(model, kind, text):
    with Batcher(model, 4, FOR_EVER) as batcher:
        futures = [batcher.submit(x) for x in rows(4)]
    assert all(isinstance(f.exception(0), kind) and text in str(f.exception(0)) for f in futures)


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"model": "model.burnish"}, TypeError, "a module, a function or a Program, got str"),
        ({"max_batch_size": 0}, bn.ArgumentError, "max_batch_size must be at least 1"),
        ({"max_batch_size": 2.0}, TypeError, "max_batch_size must be an int"),
        ({"max_wait_ms": -1}, bn.ArgumentError, "max_wait_ms must be in"),
        ({"max_wait_ms": float("nan")}, bn.ArgumentError, "max_wait_ms must be in"),
        ({"max_queue_size": 0}, bn.ArgumentError, "max_queue_size must be at least 1"),
    ],
)
def test_bad_settings(options, kind, text):
    with pytest.raises(kind, match=text):
        Batcher(**{"model": bn.negative} | options)


def test_what_is_no_example_is_refused_at_once():
    with Batcher(bn.negative, max_wait_ms=0) as batcher:
        with pytest.raises(TypeError, match="expected an example"):
            batcher.submit()
        with pytest.raises(TypeError, match="str"):
            batcher.submit("text")
        with pytest.raises(bn.TraceError, match="outside jit"):
            bn.jit(batcher.submit)(bn.ones(2))
        assert batcher.submit(1).result(PATIENCE).item() == -1
