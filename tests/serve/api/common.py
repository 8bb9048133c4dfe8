"""Serving a model in this process, and asking it through the `openai` package."""

import json
import threading
from contextlib import contextmanager
from dataclasses import replace

import openai
import pytest

from burnish.serve._openai.service import ModelService

from ..common import PATIENCE
from ..servers import LIMITS, running


def client_of(port, token="none", strict=True):
    """With `strict`, the package checks each answer against the types of the specification."""
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key=token,
        max_retries=0,
        timeout=PATIENCE,
        http_client=openai.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=strict,
    )


@contextmanager
def serving(model, token=None, cache_bytes=None, draft=None, **limits):
    limits = replace(LIMITS, **{"max_body_bytes": 2**20} | limits)
    service = ModelService("model", model, limits, token, cache_bytes=cache_bytes, draft=draft)
    with (
        running(service) as server,
        client_of(server.port, token or "none") as server.api,
        # The package's types deny two things that OpenAI's own servers send: base64 embeddings,
        # and a chunk of a text completion with no finish reason.
        client_of(server.port, token or "none", strict=False) as server.lenient,
    ):
        yield server


def post(server, route, message):
    return server.send("POST", f"/v1/{route}", json.dumps(message).encode())


def assert_refused(reply, status, text, param=None):
    error = reply.json()["error"]
    assert (reply.status, reply.headers["content-type"]) == (status, "application/json"), error
    assert set(error) == {"message", "type", "param", "code"}
    assert text in error["message"] and error["param"] == param


@contextmanager
def refusal(text, kind=openai.BadRequestError, **fields):
    with pytest.raises(kind) as caught:
        yield
    assert text in caught.value.body["message"]
    assert {name: caught.value.body[name] for name in fields} == fields


class Turnstile:
    """Wraps a function, which then runs only as often as it is allowed to."""

    def __init__(self, function):
        self._function, self._turns = function, threading.Semaphore(0)
        self.reached = self.calls = 0

    def __call__(self, *arguments):
        self.reached += 1
        assert self._turns.acquire(timeout=PATIENCE)
        try:
            return self._function(*arguments)
        finally:
            self.calls += 1

    def allow(self, count=10**6):
        self._turns.release(count)
