"""The server refuses what is wrong, too large or too much, names the cause, and goes on."""

import gzip
import json
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import burnish as bn
from burnish.serve import _bodies
from burnish.serve._protocol import Protocol
from burnish.serve._refusal import Refusal

from .common import PATIENCE, Gate, assert_close, mlp, program, rows
from .servers import INFER, LIMITS, message, reply, serving, until

X, ORACLE = rows(2), mlp()[1]
GOOD = message(X)
TEXT = json.dumps(GOOD).encode()
LENGTH = "Inference-Header-Content-Length"


def assert_answered(answer):
    assert answer.status == 200, answer.body
    assert_close(answer.json()["outputs"][0]["data"], ORACLE(X).ravel())


def start_upload(connection, length, part=b"", **headers):
    connection.putrequest("POST", INFER)
    for name, value in {"Content-Length": length, **headers}.items():
        connection.putheader(name, value)
    connection.endheaders(part)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (b"", "not valid JSON"),
        (TEXT[:-1], "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"1" * 5000, "not valid JSON"),
        (b"[]", "a JSON object, got []"),
        ({}, "'x' is missing"),
        ({"inputs": {}}, "expected inputs to be a list"),
        ({"inputs": [3]}, "each input to be an object, got 3"),
        ({"inputs": GOOD["inputs"] * 2}, "'x' is given twice"),
        (message(X, name="z"), "no input has the name 'z'; the model has 'x'"),
        (message(X, name=["x"]), "no input has the name ['x']"),
        (message(X, "FP64"), "expected datatype FP32, got 'FP64'"),
        (message(X, shape=[4, 2]), "expected shape [-1, 4]"),
        (message(X, shape=[8]), "got [8]"),
        (message(X, shape=[-1, 4]), "got [-1, 4]"),
        (message(X[:0]), "a batch of at least 1, got [0, 4]"),
        (message(X, shape=[2.0, 4]), "got [2.0, 4]"),
        (message(X[:1], shape=[True, 4]), "got [True, 4]"),
        (message(X, shape=None), "got None"),
        (message(X, shape=[3, 4]), "expected 12 values for the shape [3, 4], got 8"),
        (message(X, data=X.T.tolist()), "flat, or nested as the shape [2, 4]"),
        (message(X, data=[[0] * 5, [0] * 3]), "flat, or nested"),
        (message(X, data=[[[0]] * 4] * 2), "expected numbers for FP32, got [0]"),
        (message(X, data="12345678"), "expected data to be a list"),
        (message(X, data=None), "got neither"),
        (message(X, parameters={"binary_data_size": 32}), "got both"),
        (message(X, parameters={"shared_memory_region": "a"}), "parameter shared_memory_region"),
        (GOOD | {"id": 3}, "expected id to be a string"),
        (GOOD | {"parameters": []}, "expected parameters to be an object"),
        (GOOD | {"parameters": {"binary_data_output": "no"}}, "to be a boolean"),
        (GOOD | {"parameters": {"sequence_id": 4}}, "parameter sequence_id"),
        (GOOD | {"outputs": [{"name": "z"}]}, "no output has the name 'z'; the model has 'y'"),
        (GOOD | {"outputs": [{"name": "y"}] * 2}, "'y' is given twice"),
        (GOOD | {"outputs": [{"name": "y", "parameters": {"classification": 2}}]}, "classificat"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_request_is_a_400(server, body, text):
    server.post(body).assert_error(400, text)
    assert_answered(server.post(GOOD))


@pytest.mark.parametrize(
    ("size", "sent", "length", "text"),
    [
        (28, 28, True, "a binary_data_size of 32 for the shape [2, 4], got 28"),
        (-32, 32, True, "got -32"),
        ("32", 32, True, "to be an integer"),
        (32, 31, True, "expected 32 bytes of binary data, got 31"),
        (32, 33, True, "1 bytes that belong to no input"),
        (32, 32, None, f"give its length as {LENGTH}"),
        (32, 0, None, "expected 32 bytes of binary data, got 0"),
        *((32, 32, bad, f"expected {LENGTH} to be from 1") for bad in ("0", "-1", "999", "²")),
    ],
)
def test_wrong_binary_data_is_a_400(server, size, sent, length, text):
    head = json.dumps(message(X, data=None, parameters={"binary_data_size": size})).encode()
    headers = {} if length is None else {LENGTH: len(head) if length is True else length}
    server.post(head + bytes(sent), headers).assert_error(400, text)


def test_any_json_in_any_field_is_accepted_or_refused(mlp_program):
    protocol = Protocol("model", mlp_program, 100)
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["x", "y"])
    keys = st.sampled_from(["name", "parameters", "binary_data", "binary_data_size"])
    values = st.recursive(leaves, lambda v: st.lists(v) | st.dictionaries(keys, v), max_leaves=6)
    outer = ["id", "inputs", "outputs", "parameters"]

    @settings(max_examples=200)
    @given(st.sampled_from([*outer, "name", "shape", "datatype", "data", "element"]), values)
    def check(key, value):
        fields = {"data": [0] * 7 + [value]} if key == "element" else {key: value}
        request = GOOD | fields if key in outer else message(X, **fields)
        try:
            assert protocol.decode(json.dumps(request).encode(), None).inputs[0].shape == (2, 4)
        except Refusal as refusal:
            assert refusal.status in (400, 413)

    check()


@pytest.mark.parametrize(
    ("method", "path", "status", "text"),
    [
        ("POST", "/v2/models/other/infer", 404, "name 'other'; this server has 'model'"),
        ("GET", "/v2/models/other", 404, "no model has the name"),
        ("POST", "/v2/models/model/versions/1/infer", 404, "models have no versions"),
        ("GET", "/v2/", 404, "no route"),
        ("GET", INFER, 405, "inference is POST"),
    ],
)
def test_a_wrong_route(server, method, path, status, text):
    server.send(method, path, TEXT).assert_error(status, text)


@pytest.mark.parametrize("count", [101, 2**64])
def test_too_many_rows_are_a_413(server, count):
    server.post(message(X, shape=[count, 4])).assert_error(413, "at most 100 rows")


def test_lists_are_bounded_in_number_and_in_depth(server, mlp_program):
    server.post(GOOD | {"extra": [[]] * 5000}).assert_error(413, "lists and objects")
    roomy, x = Protocol("model", mlp_program, 10**6), rows(5000)
    assert roomy.decode(json.dumps(message(x, data=x.tolist())).encode(), None).rows == 5000
    with pytest.raises(Refusal, match="nested too deeply"):
        roomy.decode(b"[" * 10**6, None)


def test_outputs_that_would_be_too_large_are_a_413(tmp_path):
    wide = program(tmp_path, lambda x: x[:, :1] * bn.ones(2**15), X, input_names=["x"])
    with serving(wide) as server:
        server.post(GOOD).assert_error(413, "the outputs for 2 rows would have 262144 bytes")
        assert server.post(message(X[:1])).status == 200


@pytest.mark.parametrize("way", ["plain", "chunked", "gzip", "deflate"])
def test_the_limit_on_a_body_is_exact(server, way):
    def post(size):
        body = TEXT.ljust(size)
        if way in ("plain", "chunked"):
            return server.post(body if way == "plain" else iter([body[:999], body[999:]]))
        compress = gzip.compress if way == "gzip" else zlib.compress
        return server.post(compress(body), {"Content-Encoding": way})

    post(LIMITS.max_body_bytes + 1).assert_error(413, "limit of 65536 bytes")
    assert_answered(post(LIMITS.max_body_bytes))


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with server.connect() as connection:
        start_upload(connection, 10**15)
        reply(connection).assert_error(413, "limit")


@pytest.mark.parametrize("persistence", ["close", "keep-alive"])
def test_a_client_that_sends_it_all_first_still_reads_its_413(server, persistence):
    with server.connect() as connection:
        connection.request("POST", INFER, bytes(2**25), {"Connection": persistence})
        reply(connection).assert_error(413, "limit")
        connection.request("POST", INFER, TEXT)
        assert_answered(reply(connection))


def test_a_small_body_is_not_inflated_past_the_limit(server):
    body = gzip.compress(bytes(2**25))
    assert len(body) < LIMITS.max_body_bytes
    tracemalloc.start()
    try:
        server.post(body, {"Content-Encoding": "gzip"}).assert_error(413, "limit")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("body", "encoding", "status", "text"),
    [
        (TEXT, "br", 415, "gzip or deflate, got 'br'"),
        (TEXT, "gzip", 400, "not valid gzip"),
        (zlib.compress(TEXT)[:-2], "deflate", 400, "one whole deflate stream"),
        (zlib.compress(TEXT) + b"x", "deflate", 400, "one whole deflate stream"),
    ],
    ids=["unknown", "plain", "short", "long"],
)
def test_bad_compression(server, body, encoding, status, text):
    server.post(body, {"Content-Encoding": encoding}).assert_error(status, text)


def test_a_body_that_stalls_is_a_408(server, monkeypatch):
    monkeypatch.setattr(_bodies, "READ_SECONDS", 0.05)
    with server.connect() as connection:
        start_upload(connection, 100, b"{")
        reply(connection).assert_error(408, "did not arrive")


def test_uploads_share_one_budget_and_return_it_when_they_leave(mlp_program, monkeypatch, caplog):
    monkeypatch.setattr(_bodies, "BODIES_HELD", 1)
    with serving(mlp_program) as server:
        with server.connect() as connection:
            start_upload(connection, 2**16, bytes(2**16 - 1))
            until(lambda: server.service._budget._held == 2**16 - 1)
            server.post(GOOD).assert_error(503, "hold 65535 of 65536 bytes")
        until(lambda: server.service._budget._held == 0)
        assert_answered(server.post(GOOD))
    assert not caplog.records


def test_a_full_queue_is_a_503_at_once_and_loses_nothing(mlp_program, monkeypatch):
    gate = Gate(mlp_program._run)
    with serving(mlp_program, max_queue_size=2) as server, ThreadPoolExecutor(3) as pool:
        monkeypatch.setattr(mlp_program, "_run", gate)
        accepted = [pool.submit(server.post, GOOD)]
        assert gate.reached.wait(PATIENCE)
        accepted += [pool.submit(server.post, GOOD) for _ in range(2)]
        server.await_queued(2)
        with server.connect() as connection:
            start_upload(connection, len(TEXT))
            refused = reply(connection)
        assert server.send("GET", "/v2/health/live").status == 200
        gate.opened.set()
        for each in accepted:
            assert_answered(each.result(PATIENCE))
    refused.assert_error(503, "the queue is full")
    assert refused.headers["retry-after"] == "1"


def test_a_fault_of_the_server_is_a_500_that_is_logged(mlp_program, monkeypatch, caplog):
    def lost(inputs):
        raise bn.DeviceError("run", "a private detail")

    with serving(mlp_program) as server:
        with monkeypatch.context() as patch:
            patch.setattr(mlp_program, "_run", lost)
            failed = server.post(GOOD)
        assert_answered(server.post(GOOD))
    failed.assert_error(500, "DeviceError")
    assert b"private" not in failed.body and "a private detail" in caplog.text


def test_the_token_guards_all_but_health(mlp_program):
    guarded = ["/v2", "/v2/models/model", "/v2/models/model/ready", "/metrics"]
    right = {"Authorization": "bearer s3cret"}
    with serving(mlp_program, "s3cret") as server:
        for wrong in ("", "s3cret", "Bearer", "Bearer s3cre", "Bearer s3crét", "Basic s3cret"):
            refused = server.post(GOOD, {"Authorization": wrong})
            refused.assert_error(401, "token")
            assert refused.headers["www-authenticate"] == "Bearer"
        assert {server.send("GET", path).status for path in [*guarded, "/v2/models/z"]} == {401}
        assert {server.send("GET", path, None, right).status for path in guarded} == {200}
        assert {server.send("GET", f"/v2/health/{it}").status for it in ("live", "ready")} == {200}
        assert_close(server.infer({"x": X}, headers=right).as_numpy("y"), ORACLE(X))


def test_text_from_a_request_stays_out_of_metrics_headers_and_logs(mlp_program, caplog):
    text = 'mark"} 1\r\nX-Mark: \x1b[31m\ud800'
    with serving(mlp_program) as server:
        answers = [
            server.post(GOOD | {"id": text}),
            server.post(message(X, name=text * 1000)),
            server.send("POST", "/v2/models/mark%22%0D%0AX-Mark:%201/infer", TEXT),
            server.send("MARK", "/mark%0A"),
        ]
        metrics = server.metrics()
    assert answers[0].json()["id"] == text
    for answer in answers[1:]:
        assert answer.json()["error"].isprintable() and len(answer.body) < 300
    assert "mark" not in f"{[dict(each.headers) for each in answers]}{metrics}{caplog.text}".lower()
    counts = {key[1]: n for key, n in metrics.items() if key[0] == "burnish_requests_total"}
    assert counts == {"200": 1, "400": 1, "404": 1}
    assert metrics["burnish_request_seconds_count",] == 1
