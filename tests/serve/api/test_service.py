"""Names, the token, limits, clients that leave, faults, and the command."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import openai
import pytest

import burnish as bn

from ..common import PATIENCE
from ..servers import until
from ..test_command import failure, launched  # noqa: F401
from .common import Turnstile, assert_refused, client_of, post, refusal, serving

ENDLESS = {"prompt": "Once", "max_tokens": 1000, "ignore_eos": True}


@contextmanager
def stepwise(model, **options):
    """Serve with an engine that takes only the steps that it is allowed."""
    with serving(model, **options) as server:
        engine = server.service.stepper.engine
        engine.step = steps = Turnstile(engine.step)
        try:
            yield server, steps
        finally:
            steps.allow()


def metric(server, name, *labels):
    return server.metrics().get((f"burnish_{name}", *labels), 0)


def test_models_names_and_routes(server):
    (card,) = server.api.models.list()
    assert card.id == "model" and server.api.models.retrieve("model") == card
    with refusal("this server has 'model'", openai.NotFoundError, code="model_not_found"):
        server.api.models.retrieve("owner/other")
    with refusal("'gpt-4o'", openai.NotFoundError, param="model"):
        server.api.completions.create(model="gpt-4o", prompt="a")
    with refusal("serves only /v1/completions, /v1/chat/completions"):
        server.api.audio.transcriptions.create(model="model", file=b"")
    assert_refused(server.send("POST", "/chat/completions"), 404, "ends in /v1")
    assert_refused(server.send("GET", "/v1/completions"), 405, "no route")


def test_the_token_is_the_api_key(twins):
    with serving(twins.ours, "secret") as server, client_of(server.port, "guess") as stranger:
        assert server.api.completions.create(model="model", prompt="a").choices
        for ask in (stranger.models.list, lambda: stranger.embeddings.create(model="x", input="a")):
            with refusal("token", openai.AuthenticationError, code="invalid_api_key"):
                ask()
        assert [server.send("GET", path).status for path in ("/health", "/metrics")] == [200, 401]


@pytest.mark.parametrize("streams", [False, True])
def test_a_full_queue_refuses_at_once_and_clients_that_leave_free_their_places(twins, streams):
    body = json.dumps(ENDLESS | {"stream": streams})
    with (
        stepwise(twins.ours, max_batch_size=1, max_queue_size=1) as (server, steps),
        server.connect() as running,
        server.connect() as waiting,
    ):
        running.request("POST", "/v1/completions", body)
        steps.allow(2)
        until(lambda: steps.reached == 3)
        waiting.request("POST", "/v1/completions", body)
        server.await_queued(1)
        assert_refused(reply := post(server, "completions", ENDLESS), 503, "queue")
        assert reply.headers["retry-after"] == "1" and metric(server, "running_replies") == 1
        waiting.close()
        server.await_queued(0)
        running.close()
        until(lambda: metric(server, "requests_total", "499") == 2)
        steps.allow(1)
        until(lambda: steps.calls == 3)
        assert metric(server, "running_replies") == metric(server, "cache_used_bytes") == 0
        steps.allow()
        answer = post(server, "completions", {"prompt": "Twice", "temperature": 0})
        assert answer.json()["choices"][0]["text"] == twins.text("Twice", 16)


def test_a_full_cache_refuses_at_once(twins):
    # A token has keys and values of 16 floats in each of two layers.
    with (
        stepwise(twins.ours, cache_bytes=256 * 256) as (server, steps),
        ThreadPoolExecutor(1) as pool,
    ):
        too_long = post(server, "completions", {"prompt": "a" * 300})
        assert_refused(too_long, 400, "cache")
        first = pool.submit(post, server, "completions", {"prompt": "a" * 200})
        until(lambda: steps.reached)
        assert_refused(post(server, "completions", {"prompt": "b" * 200}), 503, "cache")
        steps.allow()
        assert first.result(PATIENCE).status == 200


def test_an_answer_that_is_not_read_is_cut_off_at_the_limit(twins):
    message = ENDLESS | {"n": 16, "logprobs": 20, "stream": True}
    with serving(twins.ours, max_body_bytes=2**20) as server, server.connect() as connection:
        assert_refused(post(server, "completions", message | {"stream": False}), 413, "unread")
        until(lambda: not server.server_state.connections)
        connection.connect()
        until(lambda: len(server.server_state.connections) == 1)
        (own,) = server.server_state.connections
        own.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        before = metric(server, "generated_tokens_total")
        connection.request("POST", "/v1/completions", json.dumps(message))
        until(lambda: own.flow.write_paused and not metric(server, "running_replies"))
        assert metric(server, "generated_tokens_total") - before < 8000
        last = connection.getresponse().read().split(b"\n\n")[-2]
        assert "unread" in json.loads(last.removeprefix(b"data: "))["error"]["message"]


def test_a_fault_ends_a_stream_with_an_error_and_the_server_goes_on(server, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(server.service.stepper.engine, "step", lambda: 1 / 0)
        stream = server.lenient.completions.create(model="model", prompt="a", stream=True)
        with refusal("its log has more", openai.APIError, type="server_error"):
            list(stream)
    assert "ZeroDivisionError" in caplog.text
    assert server.api.completions.create(model="model", prompt="a").choices


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
def test_the_command_serves_a_gguf_file_and_finishes_a_stream_after_sigterm(twins, tmp_path):
    bn.models.save(file := tmp_path / "tiny.llama.gguf", twins.ours)
    expected = bn.quantize(bn.models.load(file), "q8_0").generate("Once", logprobs=True)
    flags = "--threads", 1, "--quantize", "q8_0", "--cache-mb", 1, "--draft", "ngram"
    with ExitStack() as stack:
        process, server = stack.enter_context(launched(file, *flags))
        api = stack.enter_context(client_of(server.port, strict=False))
        assert [card.id for card in api.models.list()] == ["tiny.llama"]
        assert metric(server, "cache_budget_bytes") == 2**20
        options = {"temperature": 0, "logprobs": 0, "stream_options": {"include_usage": True}}
        stream = api.completions.create(
            model=str(file), prompt="Once", stream=True, extra_body=ENDLESS, **options
        )
        process.send_signal(signal.SIGTERM)
        first, *_, last = stream
        assert process.communicate(timeout=PATIENCE) == ("", "")
    assert (process.returncode, last.usage.completion_tokens) == (0, 1000)
    assert first.choices[0].logprobs.token_logprobs[0] == pytest.approx(expected.logprobs[0], 1e-4)


def test_flags_and_models_that_do_not_suit(failure, twins, mlp_file, tmp_path):  # noqa: F811
    assert "--quantize is for a pretrained model" in failure(mlp_file, "--quantize", "q8_0")
    assert "--independent-rows is for a program" in failure(twins.folder, "--independent-rows")
    assert "--threads must be at least 1" in failure(twins.folder, "--threads", 0)
    assert "--cache-mb must be in" in failure(twins.folder, "--cache-mb", 0)
    assert "q9" in failure(twins.folder, "--quantize", "q9")
    assert "no file or folder" in failure(tmp_path / "absent")
    bn.models.save(tmp_path, bn.models.BERT({"vocab_size": 2, "hidden_size": 12}))
    assert "--draft is for a language model" in failure(tmp_path, "--draft", "ngram")
    assert "has no tokenizer" in failure(tmp_path)
