"""The server speaks the Open Inference Protocol, as tritonclient and plain JSON clients use it."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import burnish as bn

from .common import FOR_EVER, assert_close, embedding, mlp, program, rows
from .servers import message, serving

ORACLE = mlp()[1]
INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def extremes():
    """A row of the awkward values of each dtype, by its datatype."""
    arrays = [np.array([[True, False, True]])]
    arrays += [np.array([[np.iinfo(t).min, np.iinfo(t).max, 1]], t) for t in INTEGERS]
    for t in FLOATS:
        info = ml_dtypes.finfo(t)
        arrays.append(np.array([[info.max, info.smallest_subnormal, -0.0]], t))
    return {np_to_triton_dtype(x.dtype): x for x in arrays}


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    """Gives back an input of each dtype, with its columns reversed."""
    arrays = extremes()
    model = program(
        tmp_path_factory.mktemp("mirror"),
        lambda *inputs: tuple(x[:, ::-1] for x in inputs),
        *(np.tile(x, (2, 1)) for x in arrays.values()),
        input_names=list(arrays),
        output_names=[name.lower() for name in arrays],
    )
    with serving(model) as client:
        yield client


def as_json(**changes):
    """Return a request to the mirror, with other data for some datatypes."""
    inputs = []
    for name, x in extremes().items():
        data = (np.float64(x) if "F" in name else x).ravel().tolist()
        inputs.append({"name": name, "datatype": name, "shape": [1, 3], "data": data})
        inputs[-1]["data"] = changes.get(name, data)
    return {"inputs": inputs}


def data_of(reply):
    assert reply.status == 200, reply.body
    return {output["name"]: output["data"] for output in reply.json()["outputs"]}


def test_health_and_metadata(server):
    with server.triton() as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("model") and not client.is_model_ready("other")
        assert client.get_server_metadata() == {
            "name": "burnish",
            "version": bn.__version__,
            "extensions": ["binary_tensor_data"],
        }
        assert client.get_model_metadata("model") == {
            "name": "model",
            "platform": "burnish",
            "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}],
            "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 3]}],
        }


@pytest.mark.parametrize("count", [1, 3, 8, 9, 100])
@pytest.mark.parametrize("binary", [True, False])
def test_tritonclient_gets_the_models_outputs(server, count, binary):
    x, outputs = rows(count), [triton.InferRequestedOutput("y", binary)]
    result = server.infer({"x": x}, binary, outputs=outputs, request_id="a\nb é")
    assert_close(result.as_numpy("y"), ORACLE(x))
    assert ("data" not in result.get_output("y")) == binary
    assert (result.get_response()["id"], result.get_response()["model_name"]) == ("a\nb é", "model")


@pytest.mark.parametrize("encoding", ["gzip", "deflate"])
def test_tritonclient_may_compress(server, encoding):
    options = dict.fromkeys(
        ["request_compression_algorithm", "response_compression_algorithm"], encoding
    )
    assert_close(server.infer({"x": rows(5)}, **options).as_numpy("y"), ORACLE(rows(5)))


def test_data_may_be_nested_and_optional_fields_null(server):
    x = rows(3)
    request = message(x, data=x.tolist(), parameters=None)
    reply = server.post(request | {"id": None, "outputs": None, "parameters": {"priority": 1}})
    assert_close(data_of(reply)["y"], ORACLE(x).ravel())
    assert "id" not in reply.json() and "inference-header-content-length" not in reply.headers


def test_every_dtype_travels_exactly_as_binary_data_in_any_order(mirror):
    arrays = {name: np.concatenate([x, x[:, ::-1], x]) for name, x in reversed(extremes().items())}
    result = mirror.infer(arrays)
    for name, x in arrays.items():
        y = result.as_numpy(name.lower())
        assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x[:, ::-1].tobytes())


def test_every_dtype_travels_exactly_as_json(mirror):
    request = as_json()
    expected = {each["name"].lower(): each["data"][::-1] for each in request["inputs"]}
    # As text, so that true is not 1 and -0.0 is not 0.0.
    assert json.dumps(data_of(mirror.post(request))) == json.dumps(expected)


def test_outputs_come_as_asked_for(mirror):
    arrays, wanted = extremes(), {"fp64": True, "int8": False, "bool": True}
    outputs = [triton.InferRequestedOutput(*each) for each in wanted.items()]
    result = mirror.infer(arrays, outputs=outputs)
    got = [(each["name"], "data" not in each) for each in result.get_response()["outputs"]]
    assert got == list(wanted.items())
    for name in wanted:
        assert result.as_numpy(name).tolist() == arrays[name.upper()][:, ::-1].tolist()

    outputs = [{"name": "int8", "parameters": {"binary_data": False}}, {"name": "uint8"}]
    reply = mirror.post(
        as_json() | {"outputs": outputs, "parameters": {"binary_data_output": True}}
    )
    length = int(reply.headers["inference-header-content-length"])
    assert json.loads(reply.body[:length])["outputs"][0]["data"] == [1, 127, -128]
    assert reply.body[length:] == bytes([1, 255, 0])


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32", "FP64"])
@pytest.mark.parametrize(
    "data", [[math.nan, math.inf, -math.inf], ["NaN", "Infinity", "-Infinity"]]
)
def test_numbers_that_json_lacks_come_back_as_strings(mirror, datatype, data):
    got = data_of(mirror.post(as_json(**{datatype: data})))[datatype.lower()]
    assert got == ["-Infinity", "Infinity", "NaN"]


def test_tritonclient_reads_those_strings(tmp_path):
    x = np.array([[1, 0, -1, np.inf]], np.float32)
    with serving(program(tmp_path, bn.log, rows(2), input_names=["x"], output_names=["y"])) as s:
        y = s.infer({"x": x}, False, outputs=[triton.InferRequestedOutput("y", False)])
    np.testing.assert_array_equal(y.as_numpy("y"), [[0, -np.inf, np.nan, np.inf]])


@pytest.mark.parametrize(
    ("datatype", "value", "text"),
    [
        ("INT32", 1.5, "expected integers for INT32, got 1.5"),
        ("INT64", 2.0**53, "expected integers for INT64"),
        ("INT32", True, "got True"),
        ("INT32", "1", "got '1'"),
        ("INT32", math.nan, "got 'NaN'"),
        ("INT8", 128, "from -128 to 127 for INT8, got 128"),
        ("UINT8", -1, "from 0 to 255 for UINT8, got -1"),
        ("INT64", 2**63, "got 9223372036854775808"),
        ("UINT64", 2**64, "got 18446744073709551616"),
        ("UINT64", -1, "got -1"),
        ("BOOL", 1, "expected true or false for BOOL, got 1"),
        ("FP32", None, "expected numbers for FP32, got None"),
        ("FP32", "1.5", "got '1.5'"),
        ("FP32", False, "got False"),
        ("FP32", [1], "got [1]"),
        ("FP16", 70000, "too large for FP16"),
        ("BF16", 1e39, "too large for BF16"),
        ("FP32", -1e39, "too large for FP32"),
        pytest.param("FP64", 10**400, "too large for FP64", id="10**400"),
    ],
)
def test_no_number_is_truncated_or_wrapped(mirror, datatype, value, text):
    other = False if datatype == "BOOL" else 0
    reply = mirror.post(as_json(**{datatype: [other, value, other]}))
    reply.assert_error(400, text)
    reply.assert_error(400, f"input '{datatype}'")


def test_a_number_past_float64_is_not_read_as_infinity(mirror):
    body = json.dumps(as_json(FP64=[0, 12345, "NaN"])).replace("12345", "1e999")
    mirror.post(body.encode()).assert_error(400, "too large for FP64")


def test_inputs_must_agree_on_their_rows(mirror):
    request = as_json(INT8=[0] * 6)
    request["inputs"][1]["shape"] = [2, 3]
    mirror.post(request).assert_error(400, "'INT8': expected 1 rows like the others, got 2")


def test_concurrent_requests_of_any_size_get_their_own_rows(mlp_program, monkeypatch):
    sizes, run = set(), mlp_program._run
    monkeypatch.setattr(mlp_program, "_run", lambda x: sizes.add(len(x[0])) or run(x))

    def caller(seed):
        for count in np.random.default_rng(seed).integers(1, 20, 12).tolist():
            x = rows(count, 100 * seed + count)
            reply = server.post(message(x) | {"id": str(seed)})
            assert_close(data_of(reply)["y"], ORACLE(x).ravel())
            assert reply.json()["id"] == str(seed)

    with serving(mlp_program, max_batch_size=12, max_wait_ms=2) as server:
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(caller, range(12)))
        assert server.metrics()["burnish_batch_rows_count",] <= 144
    assert max(sizes) == 12


def test_requests_share_a_batch_and_a_bad_one_fails_alone(tmp_path):
    model, table = embedding()
    model = program(tmp_path, model, np.array([1, 2]), input_names=["x"], output_names=["y"])

    def send(*requests):
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(lambda x: server.post(message(np.array(x), "INT64")), requests))

    with serving(model, max_batch_size=6, max_wait_ms=FOR_EVER) as server:
        send([1], [2, 3], [4, 5, 6])
        metrics = server.metrics()
        first, bad, last = send([1], [2, 77], [4, 5, 6])
    assert (metrics["burnish_batch_rows_count",], metrics["burnish_batch_rows_sum",]) == (1, 6)
    bad.assert_error(400, "77")
    assert data_of(first)["y"] == table[1].tolist()
    assert data_of(last)["y"] == table[4:7].ravel().tolist()


@pytest.mark.parametrize(
    "model", [lambda x: x - x.mean(axis=0), lambda x: x.sum(axis=0), lambda x: x @ x.T]
)
def test_a_request_whose_rows_interact_is_not_split(model, tmp_path):
    loaded = program(tmp_path, model, rows(2), input_names=["x"], output_names=["y"])
    with serving(loaded, max_wait_ms=FOR_EVER) as server:
        for x in (rows(3), rows(11)):
            assert_close(server.infer({"x": x}).as_numpy("y"), model(np.float64(x)))


def test_a_training_step_advances_once_for_each_request_that_is_run(tmp_path):
    total = bn.zeros(())

    def step(x, rate):
        total.assign(total + rate * x.sum())
        return total.copy()

    rate, x = np.array(2, np.float32), np.ones((3, 4), np.float32)
    model = program(tmp_path, step, x, rate, input_names=["x", "rate"], output_names=["total"])
    with serving(model, max_wait_ms=FOR_EVER) as server:
        assert server.infer({"x": x, "rate": rate}).as_numpy("total") == 24
        with pytest.raises(InferenceServerException, match="no output has the name 'loss'"):
            server.infer({"x": x, "rate": rate}, outputs=[triton.InferRequestedOutput("loss")])
        assert server.infer({"rate": rate, "x": x[:1]}, False).as_numpy("total") == 32


def test_a_fixed_batch_is_served_as_it_is(tmp_path):
    x, names = rows(3), {"input_names": ["x"], "output_names": ["y"]}
    with serving(program(tmp_path, bn.negative, x, dynamic_batch=False, **names)) as server:
        assert server.send("GET", "/v2/models/model").json()["inputs"][0]["shape"] == [3, 4]
        assert_close(server.infer({"x": x}).as_numpy("y"), -x)
        server.post(message(x[:2])).assert_error(400, "expected shape [3, 4], got [2, 4]")


def test_complex_tensors_are_refused_at_the_start(tmp_path):
    with (
        pytest.raises(bn.DTypeError, match="complex64, which the protocol has no datatype for"),
        serving(program(tmp_path, bn.fft.fft, rows(2).astype(np.complex64))),
    ):
        pass
