"""The benchmark of serving runs, and notices an answer that went to the wrong request."""

import importlib
import sys

import numpy as np
import pytest


@pytest.fixture
def bench(bench_scripts, monkeypatch):
    bench = importlib.import_module("serve")
    monkeypatch.setattr(bench, "WIDTHS", (8, 8))
    monkeypatch.setattr(sys, "argv", ["serve.py", "--rounds", "1", "--requests", "200", "--strict"])
    return bench


@pytest.mark.slow
def test_it_reports_each_load_and_a_missed_target(bench, monkeypatch, capsys):
    monkeypatch.setattr(bench, "TARGET", 1e9)
    assert bench.main() == 1
    shown = capsys.readouterr().out
    assert shown.count(" ms |") == 6 and "missed" in shown and "200 requests" in shown


def test_swapped_answers_from_the_batcher_fail_it(bench, monkeypatch, capsys):
    from burnish.serve import _runner

    split = _runner._split
    monkeypatch.setattr(_runner, "_split", lambda *args: reversed(list(split(*args))))
    assert bench.main() == 1 and "Mismatch" in capsys.readouterr().err


def test_one_answer_over_http_for_another_row_fails_it(bench, monkeypatch):
    request = bench.request
    monkeypatch.setattr(bench, "request", lambda i, row: request(i, np.roll(row, i == 17)))
    with pytest.raises(bench.Mismatch):
        bench.measure_server(bench.bn.Device("cpu"), 50)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the server's memory")
def test_the_endurance_run_notices_a_reply_that_went_astray(bench, monkeypatch, capsys):
    endurance = importlib.import_module("serve_endurance")
    check, cases = endurance.check, []
    monkeypatch.setattr(sys, "argv", ["serve_endurance.py", "--requests", "40"])
    monkeypatch.setattr(endurance, "FLAT_MIB", 1e9)
    monkeypatch.setattr(endurance, "check", lambda *each: (check(*each), cases.append(each)))
    assert endurance.main() == 0 and "Every answer was right" in capsys.readouterr().out
    (model, one), *_, (_, other) = (each for each in cases if each[1].kind == "chat")
    one.reply = other.reply
    with pytest.raises(bench.Mismatch):
        check(model, one)
