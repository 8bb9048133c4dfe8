"""`profile` and `benchmark`."""

import json
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import burnish as bn
from burnish import nn, optim
from burnish._diagnostics import _timing


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def counts(report):
    return {each.name: (each.calls, each.bytes, each.flops) for each in report.kernels}


def test_calls_bytes_and_flops(device):
    a, b, row = map(bn.asarray, (normal(5, 7), normal(7, 3), normal(3)))
    images, weight = bn.asarray(normal(2, 4, 6, 6)), bn.asarray(normal(6, 2, 3, 3))
    with bn.profile() as report:
        for _ in range(3):
            a @ b + row
        bn.exp(row)
        nn.functional.conv2d(images, weight, groups=2)
    assert counts(report) == {
        "matmul": (3, 3 * 4 * (35 + 21 + 15), 3 * 2 * 5 * 7 * 3),
        "fused[add]": (3, 3 * 4 * (15 + 3 + 15), 0),
        "fused[exp]": (1, 4 * 6, 0),
        "conv": (1, 4 * (288 + 108 + 192), 2 * 192 * 18),
    }
    assert {each.device for each in report.kernels} == {str(device)}
    assert 0 < sum(each.seconds for each in report.kernels) <= report.seconds


def test_a_profiled_step_trains_as_any_other(device):
    def losses(profiled):
        bn.random.seed(0)
        model = nn.Sequential(nn.Linear(6, 5), nn.Dropout(), nn.Linear(5, 1))
        opt, x, seen = optim.Adam(model, lr=0.1), bn.asarray(normal(4, 6)), []

        @bn.jit
        def step(x):
            loss, grads = bn.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
            opt.update(grads)
            return loss

        for turn in range(8):
            if turn in profiled:
                with bn.profile() as report:
                    seen.append(step(x))
                assert sum(each.name.startswith("matmul+bias") for each in report.kernels) == 2
            else:
                seen.append(step(x))
        return [loss.item() for loss in seen]

    assert losses({0, 4, 5}) == losses(())


def test_transfers_show(gpu):
    with bn.profile() as report:
        bn.asarray(normal(4)).numpy()
    assert counts(report) == {"upload": (1, 16, 0), "download": (1, 16, 0)}


def test_loops_and_decompositions_show():
    a = bn.asarray(normal(3, 3))
    with bn.profile() as report:
        bn.scan(lambda carry, _: (carry @ a, None), a, None, length=5)
        bn.linalg.det(a)
    assert counts(report)["matmul"][0] == 5
    assert [each.calls for each in report.kernels if each.name.startswith("det")] == [1]


def test_the_table_and_the_trace(tmp_path):
    a = bn.asarray(normal(64, 64))
    with bn.profile() as report:
        bn.tanh(a @ a) @ a
    lines = str(report).splitlines()
    assert len(lines) == 4 and lines[-1].startswith("Total: 3 calls")
    assert "float32(64, 64), float32(64, 64) -> float32(64, 64)" in str(report)
    assert report.table(limit=1).splitlines()[2].startswith("1 more")

    report.save_trace(tmp_path / "trace.json")
    track, *events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert track["args"] == {"name": "cpu"}
    assert [event["name"] for event in events] == ["matmul", "fused[tanh]", "matmul"]
    assert events[0]["args"]["flops"] == 2 * 64**3
    assert 0 <= events[0]["ts"] < events[0]["ts"] + events[0]["dur"] <= events[1]["ts"]
    with pytest.raises(bn.FileError, match="cannot write"):
        report.save_trace(tmp_path / "missing" / "trace.json")


def test_other_threads_are_left_out():
    a = bn.asarray(normal(4))
    with bn.profile() as report:
        thread = threading.Thread(target=bn.exp, args=(a,))
        thread.start()
        thread.join()
    assert report.kernels == [] and "Total: 0 calls" in str(report)


def test_misuse_and_errors_leave_it_usable():
    a = bn.asarray(normal(4))
    with pytest.raises(bn.TraceError, match="around the call"):
        bn.jit(lambda: bn.profile().__enter__())()
    with pytest.raises(bn.ArgumentError, match="do not nest"), bn.profile() as outer:
        bn.exp(a)
        bn.profile().__enter__()
    with bn.profile() as later:
        bn.sin(a)
    assert (list(counts(outer)), list(counts(later))) == (["fused[exp]"], ["fused[sin]"])


def test_benchmark_leaves_out_the_first_calls(monkeypatch):
    clock, costs = [0], iter([5, 3, 3, *[1, 2, 4, 8, 16]])
    monkeypatch.setattr(_timing, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    timing = bn.benchmark(
        lambda at: clock.insert(at, clock[0] + next(costs)), 0, warmup=2, rounds=5
    )
    assert timing == (4, 2, 8, 5, 5)
    assert str(timing) == "4 s a call (quartiles 2 s to 8 s, 5 calls); first 5 s"
    with pytest.raises(bn.ArgumentError, match="rounds"):
        bn.benchmark(print, rounds=1)
