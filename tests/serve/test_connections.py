"""What clients that leave, linger or crowd in may cost the server."""

import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

import burnish as bn
from burnish.serve import _connections, _logs

from .common import PATIENCE, Gate, Recorded, assert_close, mlp, program, rows
from .servers import INFER, message, reply, serving, until

ORACLE, X = mlp()[1], rows(1)


def assert_answered(answer, x=X):
    assert_close(answer.json()["outputs"][0]["data"], ORACLE(x).ravel())


def connect(server):
    return closing(socket.create_connection(("127.0.0.1", server.port), PATIENCE))


def is_closed(client):
    """Wait for the server to close it."""
    try:
        return client.recv(1) == b""
    except ConnectionResetError:
        return True


@pytest.fixture
def gated(mlp_program, monkeypatch):
    """Holds each later run of the program at a gate, and records its input."""

    def gated():
        real = mlp_program._run
        seen = Recorded(lambda x: real([x]))
        gate = Gate(lambda inputs: seen(*inputs))
        monkeypatch.setattr(mlp_program, "_run", gate)
        return gate, seen

    return gated


def test_the_work_of_clients_that_left_is_dropped(mlp_program, gated, caplog):
    with serving(mlp_program) as server:
        assert_answered(server.post(message(rows(8))), rows(8))
        gate, seen = gated()
        with server.connect() as running, server.connect() as waiting:
            running.request("POST", INFER, json.dumps(message(rows(80))))
            assert gate.reached.wait(PATIENCE)
            waiting.request("POST", INFER, json.dumps(message(rows(4))))
            server.await_queued(1)
        until(lambda: server.metrics().get(("burnish_requests_total", "499")) == 2)
        assert server.metrics()["burnish_queued_requests",] == server.service._budget._held == 0
        gate.opened.set()
        assert_answered(server.post(message(X)))
    # Of ten pieces, only the one that had begun.
    assert seen.sizes() == [8, 1]
    assert not caplog.records


def test_one_that_leaves_does_not_take_the_rest_of_its_batch(mlp_program, gated):
    with serving(mlp_program, max_batch_size=2, max_wait_ms=1e9) as server:
        gate, _ = gated()
        with server.connect() as staying:
            with server.connect() as leaving:
                for client in (staying, leaving):
                    client.request("POST", INFER, json.dumps(message(X)))
                assert gate.reached.wait(PATIENCE)
            until(lambda: ("burnish_requests_total", "499") in server.metrics())
            gate.opened.set()
            assert_answered(reply(staying))


@pytest.mark.parametrize("sent", [b"", b"GET /v2 HTTP/1.1\r\nHost"])
@pytest.mark.parametrize("was_answered", [False, True])
def test_a_connection_with_no_whole_request_is_closed(mlp_program, monkeypatch, sent, was_answered):
    with serving(mlp_program) as server, server.connect() as connection:
        if was_answered:
            connection.request("GET", "/v2")
            reply(connection)
            monkeypatch.setattr(_connections, "IDLE_SECONDS", 0.1)
            connection.request("GET", "/v2")
            reply(connection)
        else:
            monkeypatch.setattr(_connections, "IDLE_SECONDS", 0.1)
            connection.connect()
        connection.sock.sendall(sent)
        assert is_closed(connection.sock)


def test_a_client_that_never_reads_its_answer_is_dropped(tmp_path, monkeypatch):
    wide = program(tmp_path, lambda x: bn.tile(x, (1, 2**21)), X, input_names=["x"])
    body = json.dumps(message(X) | {"parameters": {"binary_data_output": True}})
    with serving(wide, max_batch_size=1) as server, server.connect() as connection:
        connection.request("GET", "/v2")
        reply(connection)
        monkeypatch.setattr(_connections, "IDLE_SECONDS", 0.1)
        connection.request("POST", INFER, body)
        assert connection.sock.recv(12) == b"HTTP/1.1 200"
        until(lambda: not server.server_state.connections)


def test_waiting_for_an_answer_is_not_being_idle(mlp_program, gated, monkeypatch):
    monkeypatch.setattr(_connections, "GRACE_SECONDS", 0.05)
    with serving(mlp_program, max_connections=2) as server, server.connect() as working:
        gate, _ = gated()
        working.request("POST", INFER, json.dumps(message(X)))
        assert gate.reached.wait(PATIENCE)
        (connection,) = server.server_state.connections
        connection.loop.call_soon_threadsafe(connection._expire)
        with connect(server) as idle, connect(server):
            assert is_closed(idle)
        gate.opened.set()
        assert_answered(reply(working))


def test_idle_connections_make_way_for_a_new_client(mlp_program, monkeypatch):
    monkeypatch.setattr(_connections, "GRACE_SECONDS", 0.2)
    with serving(mlp_program, max_connections=3) as server, ExitStack() as stack:
        idle = [stack.enter_context(connect(server)) for _ in range(6)]
        with server.connect() as connection:
            connection.request("POST", INFER, json.dumps(message(X)))
            assert_answered(reply(connection))
            assert len(server.server_state.connections) <= 3
        assert all(map(is_closed, idle[:4]))


def test_more_busy_clients_than_places_take_turns_and_lose_nothing(mlp_program, monkeypatch):
    monkeypatch.setattr(_connections, "GRACE_SECONDS", PATIENCE)
    answered = set()

    def caller(seed):
        # Each keeps asking until all have had a turn.
        with server.connect() as connection:
            until(lambda: ask(connection, seed))

    def ask(connection, seed):
        connection.request("POST", INFER, json.dumps(message(rows(1, seed))))
        assert_answered(reply(connection), rows(1, seed))
        answered.add(seed)
        return len(answered) == 6

    with serving(mlp_program, max_connections=2) as server, ThreadPoolExecutor(6) as pool:
        list(pool.map(caller, range(6)))


def test_a_flood_of_one_message_is_counted_and_hides_no_other():
    limit = _logs.RateLimit()

    def passed(line, times):
        fields = ({"msg": "%s", "args": ("bad",), "lineno": line, "created": t} for t in times)
        return [r.getMessage() for r in map(logging.makeLogRecord, fields) if limit.filter(r)]

    assert passed(1, np.linspace(0, 59, 1000)) == ["bad"] * 5
    assert passed(2, [59]) == ["bad"]
    assert passed(1, [61, 62]) == ["bad (995 like this were left out before it)", "bad"]
