"""`burnish serve`, as a process: its address, its flags, its token, and how it stops."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from burnish import _cli

from .common import FOR_EVER, PATIENCE, assert_close, exported, mlp, rows
from .servers import INFER, Client, message, reply, until

ORACLE = mlp()[1]


@contextmanager
def launched(file, *flags, max_files=None, **variables):
    command = [sys.executable, "-m", "burnish", "serve", file, "--port", "0", *map(str, flags)]
    if max_files:
        command = ["sh", "-c", f'ulimit -n {max_files} && exec "$@"', "sh", *command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
        watchdog = threading.Timer(PATIENCE, process.kill)
        watchdog.start()
        try:
            line = process.stdout.readline()
            found = re.fullmatch(r"Serving '.*' at http://127\.0\.0\.1:(\d+)\n", line)
            assert found, line or process.stderr.read()
            yield process, Client(int(found[1]))
        finally:
            watchdog.cancel()
            process.kill()


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
def test_sigterm_finishes_the_requests_that_wait_and_those_still_being_sent(mlp_file):
    x = rows(6)
    with (
        ThreadPoolExecutor(5) as pool,
        launched(mlp_file, "--max-wait-ms", FOR_EVER) as (process, server),
        server.connect() as slow,
        server.connect() as idle,
    ):
        idle.connect()
        body = json.dumps(message(x[5:])).encode()
        slow.request("POST", INFER, body[:9], {"Content-Length": len(body)})
        waiting = [pool.submit(server.post, message(row[None])) for row in x[:5]]
        server.await_queued(5)
        process.send_signal(signal.SIGTERM)
        answers = [each.result(PATIENCE) for each in waiting]
        until(lambda: is_refused(server.port))
        slow.send(body[9:])
        answers.append(reply(slow))
        assert process.communicate(timeout=PATIENCE) == ("", "")
    assert process.returncode == 0
    assert_close([answer.json()["outputs"][0]["data"] for answer in answers], ORACLE(x))


@pytest.mark.skipif(os.name != "posix", reason="it sends signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_right_after_the_address_ends_it_cleanly(mlp_file, number):
    with launched(mlp_file) as (process, _):
        process.send_signal(number)
        assert process.communicate(timeout=PATIENCE) == ("", "")
    assert process.returncode == 0


@pytest.mark.skipif(os.name != "posix", reason="it limits the open files")
def test_more_clients_than_files_and_bad_requests_leave_it_serving_with_a_short_log(mlp_file):
    with launched(mlp_file, max_files=80) as (process, server), ExitStack() as stack:
        address = "127.0.0.1", server.port
        for _ in range(30):
            with socket.create_connection(address, PATIENCE) as client:
                client.sendall(b"no request\r\n\r\n")
                assert client.recv(12) == b"HTTP/1.1 400"
        for _ in range(85):
            stack.enter_context(socket.create_connection(address, PATIENCE))
        x = rows(1)
        assert_close(server.post(message(x)).json()["outputs"][0]["data"], ORACLE(x[0]))
        process.terminate()
        _, log = process.communicate(timeout=PATIENCE)
    assert log.count("Invalid HTTP request") == 5 and "connections are in use" in log
    assert len(log.splitlines()) <= 10


def test_independent_rows_lets_it_regroup_rows_whatever_the_graph_shows(tmp_path):
    file = exported(tmp_path, lambda x: x * len(x), rows(2), input_names=["x"], output_names=["y"])
    with launched(file, "--independent-rows", "--max-batch-size", 2) as (_, server):
        assert_close(server.infer({"x": rows(4)}).as_numpy("y"), 2 * rows(4))


def test_the_name_is_the_stem_and_the_limits_are_the_flags(mlp_file, tmp_path):
    file = shutil.copy(mlp_file, tmp_path / "my digits.v2.burnish")
    flags = "--max-rows", 3, "--max-body-mb", 2**-10, "--max-batch-size", 2, "--device", "cpu"
    with launched(file, *flags) as (_, server), server.triton() as client:
        assert client.get_model_metadata("my digits.v2")["name"] == "my digits.v2"

        def post(body):
            return server.send("POST", "/v2/models/my%20digits.v2/infer", body)

        answer = post(json.dumps(message(rows(3))))
        assert_close(answer.json()["outputs"][0]["data"], ORACLE(rows(3)).ravel())
        post(json.dumps(message(rows(4)))).assert_error(413, "at most 3 rows")
        post(bytes(1025)).assert_error(413, "limit of 1024 bytes")


@pytest.mark.parametrize("source", ["variable", "file", "flag"])
def test_where_the_token_comes_from(mlp_file, tmp_path, source):
    (file := tmp_path / "token").write_text("file\n")
    flags = {"variable": (), "file": ("--token-file", file), "flag": ("--token", "flag")}
    with launched(mlp_file, *flags[source], BURNISH_SERVE_TOKEN="variable") as (_, server):
        for token in flags:
            answer = server.post(message(rows(1)), {"Authorization": f"Bearer {token}"})
            assert answer.status == (200 if token == source else 401)


@pytest.fixture
def failure(capsys, monkeypatch):
    """Run the command in this process, where it has to fail, and return its message."""
    monkeypatch.setattr("burnish.serve._server._Server.run", lambda *_: pytest.fail("it started"))
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def failure(*arguments):
        assert _cli.main(["serve", "--port", "0", *map(str, arguments)]) == 1
        out, err = capsys.readouterr()
        assert not out and err.startswith("error: ") and err.count("\n") == 1
        return err

    return failure


@pytest.mark.parametrize(
    ("flag", "value", "text"),
    [
        ("--port", 65536, "--port must be from 0 to 65535"),
        ("--host", "", "--host is empty"),
        ("--device", "cuda:99", "cuda:99"),
        ("--max-batch-size", 0, "--max-batch-size must be at least 1"),
        ("--max-wait-ms", "nan", "--max-wait-ms must be in"),
        ("--max-queue-size", 0, "--max-queue-size must be at least 1"),
        ("--max-rows", 0, "--max-rows must be at least 1"),
        ("--max-body-mb", "inf", "--max-body-mb must be in"),
        ("--token", " ", "got nothing"),
        ("--token", "two words", "got other characters"),
        ("--token-file", "no such file", "cannot read no such file"),
    ],
)
def test_a_bad_flag(failure, mlp_file, flag, value, text):
    assert text in failure(mlp_file, flag, value)


def test_an_empty_variable_does_not_turn_the_token_off(failure, mlp_file, monkeypatch):
    monkeypatch.setenv("BURNISH_SERVE_TOKEN", "")
    assert "expected BURNISH_SERVE_TOKEN to give" in failure(mlp_file)


def test_a_missing_or_damaged_file(failure, mlp_file, tmp_path):
    path = tmp_path / "cut.burnish"
    assert "cannot read" in failure(path)
    path.write_bytes(mlp_file.read_bytes()[:-1])
    assert "load_program" in failure(path)


def test_a_port_that_is_taken(failure, mlp_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --host or --port" in failure(
            mlp_file, "--port", taken.getsockname()[1]
        )


def test_a_missing_extra(failure, mlp_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install prometheus_client starlette uvicorn" in failure(mlp_file)
