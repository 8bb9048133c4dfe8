"""Programs with free sizes besides the batch, in a `Batcher` and over HTTP."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import burnish as bn
from burnish.serve import Batcher

from .common import FOR_EVER, assert_close, program, results, rows
from .servers import message, serving

NAMES = {"input_names": ["x"], "output_names": ["y"]}
LENGTH = {"dynamic_axes": {"x": {1: "length"}}, **NAMES}
POSITIONS = np.arange(6, dtype=np.float32) / 4


def centred(x):
    """It works for NumPy too, and takes a length of up to 6. Padding would move the mean."""
    table = bn.asarray(POSITIONS) if isinstance(x, bn.Tensor) else POSITIONS
    return x - x.mean(axis=1, keepdims=True) + table[: x.shape[1]]


def sequences(count, length):
    return np.random.default_rng(length).normal(size=(count, length)).astype(np.float32)


def post_all(server, arrays):
    with ThreadPoolExecutor(len(arrays)) as pool:
        return list(pool.map(lambda x: server.post(message(x)), arrays))


def output(reply):
    (y,) = reply.json()["outputs"]
    return np.reshape(y["data"], y["shape"])


@pytest.fixture
def model(tmp_path):
    return program(tmp_path, centred, rows(2), **LENGTH)


def test_examples_of_one_length_are_merged_and_a_long_one_fails_alone(model, monkeypatch, caplog):
    shapes, run = [], model._run
    monkeypatch.setattr(model, "_run", lambda x: shapes.append(x[0].shape) or run(x))
    examples = [sequences(3, length)[at] for at in range(3) for length in (1, 3, 7, 6)]
    with Batcher(model, 3, FOR_EVER) as batcher:
        futures = [batcher.submit(x) for x in examples]
    for x, future in zip(examples, futures, strict=True):
        if len(x) == 7:
            assert isinstance(future.exception(0), bn.ShapeError)
            assert "length <= 6" in str(future.exception(0))
        else:
            assert_close(future.result(0), centred(x[None])[0])
    assert sorted(shapes) == [(1, 7)] * 3 + [(3, 1), (3, 3), (3, 6)]
    assert not caplog.records


def test_the_server_merges_by_length_and_names_a_broken_condition(model):
    arrays = [sequences(count, length) for length in (2, 7, 5) for count in (1, 3)]
    with serving(model, max_batch_size=4, max_wait_ms=FOR_EVER) as server:
        metadata = server.send("GET", "/v2/models/model").json()
        replies, metrics = post_all(server, arrays), server.metrics()
        empty = server.post(message(sequences(1, 0)))
    assert [metadata[key][0]["shape"] for key in ("inputs", "outputs")] == [[-1, -1]] * 2
    for x, reply in zip(arrays, replies, strict=True):
        if x.shape[1] == 7:
            reply.assert_error(400, "length <= 6")
        else:
            assert_close(output(reply), centred(x))
    assert (metrics["burnish_batch_rows_count",], metrics["burnish_batch_rows_sum",]) == (2, 8)
    empty.assert_error(400, "[-1, -1], where -1 is a free size of at least 1, got [1, 0]")


def test_rows_that_affect_each_other_are_reported_once_for_all_lengths(tmp_path, caplog):
    model = program(tmp_path, lambda x: x - x.mean(axis=0), rows(2), **LENGTH)
    with Batcher(model, 2, FOR_EVER) as batcher:
        got = results([batcher.submit(x) for length in (2, 3) for x in sequences(2, length)])
    assert [y.tolist() for y in got] == [[0] * 2] * 2 + [[0] * 3] * 2
    assert [record.message.count("'mean' works along") for record in caplog.records] == [1]


def test_a_length_on_the_first_axis_is_no_batch(tmp_path, caplog):
    axes = {"x": {0: "length", 1: "batch"}}
    model = program(tmp_path, bn.negative, rows(2), dynamic_axes=axes, **NAMES)
    with Batcher(model, 2, FOR_EVER) as batcher:
        assert_close(results([batcher.submit(rows(1))])[0], -rows(1))
    assert "'x' does not have the batch on axis 0" in caplog.text


def test_sizes_that_have_to_be_equal_are_one_batch_whatever_their_names(tmp_path, caplog):
    options = {"dynamic_batch": False, "dynamic_axes": {"a": [0, 1], "b": [0, 1]}}
    model = program(tmp_path, bn.subtract, rows(2), rows(2), input_names=["a", "b"], **options)
    with Batcher(model, 2, FOR_EVER) as batcher:
        got = results([batcher.submit(b=x, a=3 * x) for x in sequences(2, 5)])
    assert_close(np.stack(got), 2 * sequences(2, 5))
    assert not caplog.records


def test_a_request_that_breaks_a_condition_on_the_batch_is_not_run_in_pieces(tmp_path):
    model = program(tmp_path, lambda x: x if len(x) > 10 else -x, rows(2), **NAMES)
    with serving(model, max_batch_size=4) as server:
        assert_close(output(server.post(message(rows(10)))), -rows(10))
        server.post(message(rows(11))).assert_error(400, "batch <= 10")


def test_the_limit_on_outputs_counts_the_length(tmp_path):
    model = program(tmp_path, lambda x: x[:, :, None] * x[:, None], rows(2), **LENGTH)
    with serving(model, max_body_bytes=4 * 50 * 50) as server:
        assert server.post(message(sequences(1, 50))).status == 200
        server.post(message(sequences(1, 51))).assert_error(413, f"{4 * 51 * 51} bytes")


def test_nested_data_may_be_longer_than_a_request_has_rows(tmp_path):
    model = program(tmp_path, lambda x: x.sum(axis=1), np.ones((2, 3, 1), np.float32), **LENGTH)
    x = np.ones((1, 5000, 1))
    with serving(model, max_rows=2) as server:
        assert output(server.post(message(x, data=x.tolist()))).tolist() == [[5000]]


def test_a_huge_length_with_no_data_is_refused(tmp_path):
    model = program(tmp_path, lambda x: x, np.ones((2, 3, 0), np.float32), **LENGTH)
    with serving(model) as server:
        assert server.post(message(np.ones(0), shape=[1, 10**30, 0])).status == 400
