"""Loading, describing, running and saving programs."""

import os
import zlib

import numpy as np
import pytest

import burnish as bn
from capi.binding import BN, Failure

pytestmark = pytest.mark.capi

X = np.arange(15, dtype=np.float32).reshape(5, 3)
ROWS = np.array([2, 0, 1, 1, -1], np.int32)


def total(lib, program):
    return lib.get(lib.program_get_tensor(program, "total")).tolist()


def test_ports_have_names_dtypes_and_shapes(lib, counter):
    program, free = lib.program_load(counter, "cpu"), BN.FREE_SIZE
    assert lib.ports(program, "input") == [("x", "float32", [free, 3]), ("rows", "int32", [free])]
    outputs = [("sums", "float32", [3]), ("größe 🔥", "float32", [free])]
    assert lib.ports(program, "output") == outputs
    tensors = [("table", "float32", [3]), ("total", "float32", [3])]
    assert sorted(lib.ports(program, "tensor")) == tensors


def test_state_carries_over_runs_at_any_batch_size_and_into_a_file(lib, counter, place, tmp_path):
    data = np.fromfile(counter, np.uint8)
    program = lib.program_from_bytes(data, len(data), place)
    data[:] = 0
    before, expected = lib.program_get_tensor(program, "total"), np.zeros(3)
    for batch in (5, 1, 3):
        sums, picked = lib.run(program, lib.put(X[:batch]), lib.put(ROWS[:batch]))
        expected += X[:batch].sum(axis=0)
        assert lib.text("tensor_device", sums) == place
        assert lib.get(sums).tolist() == expected.tolist() == total(lib, program)
        assert lib.get(picked).tolist() == np.array([10, 20, 30])[ROWS[:batch]].tolist()
        lib.release_resources()
    assert lib.get(before).tolist() == [0, 0, 0]

    lib.program_set_tensor(program, "table", lib.put(X[1]))
    assert lib.get(lib.run(program, lib.put(0 * X), lib.put(ROWS))[1]).tolist() == [5, 3, 4, 4, 5]
    lib.program_save(program, path := tmp_path / "größe 🔥.burnish")
    saved = {name: x.tolist() for name, x in bn.load_program(path).state_dict().items()}
    assert saved == {"total": expected.tolist(), "table": [3, 4, 5]}
    assert total(lib, lib.program_load(counter, place)) == [0, 0, 0]


def test_an_int8_model_keeps_its_bytes_and_its_answers(lib, tmp_path):
    layers = bn.nn.Conv1d(16, 24, 3), bn.nn.ReLU(), bn.nn.Flatten(), bn.nn.Linear(48, 8)
    x = np.random.default_rng(0).normal(size=(5, 16, 4)).astype(np.float32)
    small = bn.quantize(bn.nn.Sequential(*layers), "int8", calibration=[x])
    bn.export(small, (x[:2],), path := tmp_path / "int8.burnish")
    program = lib.program_load(path, "cpu")
    assert ("0.weight_int8", "int8", [24, 48]) in lib.ports(program, "tensor")
    # The exact product would be a thousand times further off.
    np.testing.assert_allclose(lib.get(lib.run(program, lib.put(x))[0]), small(x), atol=1e-6)


def test_outputs_outlive_the_program(lib, counter):
    program = lib.program_load(counter, "cpu")
    sums, _ = lib.run(program, lib.put(X), lib.put(ROWS))
    lib.program_free(program)
    assert lib.get(sums).tolist() == X.sum(axis=0).tolist()


@pytest.mark.parametrize(
    ("inputs", "status", "message"),
    [
        ([], BN.ERROR_ARGUMENT, "got 0 tensors"),
        ([X, ROWS, X], BN.ERROR_ARGUMENT, "got 3 tensors"),
        ([X.T, ROWS], BN.ERROR_SHAPE, '"x" to have shape (batch, 3), got (3, 5)'),
        ([X, ROWS[:4]], BN.ERROR_SHAPE, "a batch of 5"),
        ([X[:0], ROWS[:0]], BN.ERROR_SHAPE, "at least 1"),
        ([X.astype(np.float64), ROWS], BN.ERROR_DTYPE, "float32, got float64"),
        ([X, ROWS + 1], BN.ERROR_INDEX, "3"),
    ],
)
def test_a_run_that_fails_changes_nothing(lib, counter, inputs, status, message):
    program, outputs = lib.program_load(counter, "cpu"), np.array([7, 7])
    handles = [lib.put(x) for x in inputs]
    assert lib.raw("program_run", program, handles, len(handles), outputs, 2) == status
    assert message in lib.error()
    assert (outputs.tolist(), total(lib, program)) == ([7, 7], [0, 0, 0])


def test_a_short_list_of_outputs_is_refused_before_the_state_moves(lib, counter):
    program = lib.program_load(counter, "cpu")
    inputs = [lib.put(X), lib.put(ROWS)]
    assert lib.raw("program_run", program, inputs, 2, np.array([0]), 1) == BN.ERROR_BUFFER
    assert total(lib, program) == [0, 0, 0]


def test_a_bad_index_is_reported_once_by_the_run_or_the_next_wait(lib, counter, place):
    program = lib.program_load(counter, place)
    with pytest.raises(Failure) as raised:
        lib.run(program, lib.put(X), lib.put(ROWS + 1))
        lib.synchronize(place)
    assert raised.value.status == BN.ERROR_INDEX
    assert lib.get(lib.run(program, lib.put(X), lib.put(ROWS))[1])[0] == 30


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [
        ("nothing", X[1], BN.ERROR_ARGUMENT),
        ("total", X, BN.ERROR_SHAPE),
        ("total", X[1, :1], BN.ERROR_SHAPE),
        ("total", X[1, 0], BN.ERROR_SHAPE),
        ("total", X[1:2], BN.ERROR_SHAPE),
        ("total", X[1].astype(np.float16), BN.ERROR_DTYPE),
    ],
)
def test_a_tensor_takes_only_its_own_shape_and_dtype(lib, counter, name, value, status):
    program = lib.program_load(counter, "cpu")
    assert lib.raw("program_set_tensor", program, name, lib.put(value)) == status
    assert total(lib, program) == [0, 0, 0]


def damaged(data):
    yield from (data[:size] for size in range(len(data)))
    yield from (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data)))
    yield data + b"\0"


def test_every_cut_and_every_altered_byte_is_refused(lib, counter, tmp_path):
    path, out = tmp_path / "damaged.burnish", np.zeros(1, np.int64)
    for at, data in enumerate(damaged(counter.read_bytes())):
        assert lib.raw("program_from_bytes", data, len(data), "cpu", out) == BN.ERROR_FORMAT
        if at % 16 == 0:
            path.write_bytes(data)
            assert lib.raw("program_load", path, "cpu", out) == BN.ERROR_FORMAT
            assert str(path) in lib.error()


def test_a_newer_file_and_a_wrong_graph_are_refused_despite_their_checksums(lib, counter):
    data = counter.read_bytes()
    body = data[16:].replace(b'\\"add\\"', b'\\"xor\\"')
    assert body != data[16:]
    for wrong, message in (
        (data[:8] + (999).to_bytes(4, "little") + data[12:], "999"),
        (data[:12] + zlib.crc32(body).to_bytes(4, "little") + body, "float32"),
    ):
        with pytest.raises(Failure, match=message) as raised:
            lib.program_from_bytes(wrong, len(wrong), "cpu")
        assert raised.value.status == BN.ERROR_FORMAT


def test_a_path_that_cannot_be_used_is_named(lib, counter, tmp_path):
    program, out = lib.program_load(counter, "cpu"), np.zeros(1, np.int64)
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "absent" / "größe 🔥.burnish", tmp_path / "folder"):
        assert lib.raw("program_load", path, "cpu", out) == BN.ERROR_FILE
        assert str(path) in lib.error()
        assert lib.raw("program_save", program, path) == BN.ERROR_FILE
        assert str(path) in lib.error()
    assert sorted(os.listdir(tmp_path)) == ["counter.burnish", "folder"]


def test_a_free_length_takes_any_size_that_meets_the_condition(lib, place, tmp_path):
    positions, path = bn.arange(4.0), tmp_path / "lengths.burnish"
    axes = {"x": {1: "length"}}
    bn.export(lambda x: x + positions[: x.shape[1]], X, path, input_names=["x"], dynamic_axes=axes)
    program = lib.program_load(path, place)
    assert lib.ports(program, "input") == [("x", "float32", [BN.FREE_SIZE] * 2)]

    with pytest.raises(Failure, match=r"length = 5.*length <= 4") as raised:
        lib.run(program, lib.put(np.ones((2, 5), np.float32)))
    assert raised.value.status == BN.ERROR_SHAPE
    for batch, length in [(2, 4), (1, 1), (7, 2)]:
        x = np.arange(batch * length, dtype=np.float32).reshape(batch, length)
        (y,) = lib.run(program, lib.put(x))
        assert lib.get(y).tolist() == (x + np.arange(length)).tolist()
