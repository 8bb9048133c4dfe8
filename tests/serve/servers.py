"""A server on a thread of the test's own process, and clients for any server."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import NamedTuple

import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from burnish.serve import _app, _program, _server

from .common import PATIENCE

INFER = "/v2/models/model/infer"
LIMITS = _app.Limits(8, 0, 64, 100, 2**16, 256)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        """Parse it as a strict parser would, which knows no NaN."""

        def refuse(word):
            raise AssertionError(f"{word} is not JSON")

        return json.loads(self.body, parse_constant=refuse)

    def assert_error(self, status, text):
        assert (self.status, self.headers["content-type"]) == (status, "application/json"), (
            self.body
        )
        assert text in self.json()["error"]


class Client:
    """Talks to a port on loopback."""

    def __init__(self, port):
        self.port = port

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE))

    def send(self, method, path, body=None, headers=None):
        with self.connect() as connection:
            connection.request(method, path, body, headers or {})
            return reply(connection)

    def post(self, message, headers=None):
        body = json.dumps(message).encode() if isinstance(message, dict) else message
        return self.send("POST", INFER, body, headers)

    def triton(self):
        return triton.InferenceServerClient(f"127.0.0.1:{self.port}", network_timeout=PATIENCE)

    def infer(self, arrays, binary=True, **options):
        """Send arrays by name through tritonclient."""
        inputs = [
            triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(
                x, binary
            )
            for name, x in arrays.items()
        ]
        with self.triton() as client:
            return client.infer("model", inputs, **options)

    def metrics(self):
        families = text_string_to_metric_families(self.send("GET", "/metrics").body.decode())
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    def await_queued(self, count):
        until(lambda: self.metrics()["burnish_queued_requests",] == count)


def reply(connection):
    response = connection.getresponse()
    return Reply(response.status, response.headers, response.read())


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def message(x, datatype="FP32", **fields):
    """Return a request with the one input `x`."""
    entry = {"name": "x", "shape": list(x.shape), "datatype": datatype, "data": x.ravel().tolist()}
    return {"inputs": [entry | fields]}


def serving(program, token=None, **limits):
    return running(_program.ProgramService("model", program, replace(LIMITS, **limits), token))


@contextmanager
def running(service):
    server = _server._Server(service)
    with _server._listen("127.0.0.1", 0) as listener:
        client = Client(listener.getsockname()[1])
        client.service, client.server_state = service, server.server_state
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join(PATIENCE)
            service.close()
    assert not thread.is_alive()
