"""The benchmarks' method: what is waited for, what is compared, and what counts as a failure."""

import importlib
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import burnish as bn


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    names = ("memory", "ours", "peers", "run", "timing", "workloads")
    modules = SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    monkeypatch.setattr(modules.timing, "SECONDS_PER_ROUND", 0)
    return modules


@pytest.fixture
def main(bench, monkeypatch, capsys):
    """Run the command, and return its status and the cells of each row."""

    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["run.py", "--rounds", "2", *arguments])
        status = bench.run.main()
        rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| `")]
        return status, [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]

    return main


def test_a_time_includes_the_work_that_was_only_queued(bench):
    queue = []
    side = bench.timing.Side(lambda: queue.append(0.01), lambda _: time.sleep(sum(queue)), None)
    assert side.time(5) >= 0.01
    assert len(queue) == 5


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [([1.001], [1.0]), ([np.nan], [np.nan]), ([1.0], [np.inf]), ([1.0], [1.0, 1.0])],
)
def test_other_results_are_a_mismatch(bench, ours, theirs):
    with pytest.raises(bench.timing.Mismatch):
        bench.timing.compare(ours, theirs, "float32")


def test_a_peer_that_skips_its_updates_fails_the_run_and_no_other_row(bench, main, monkeypatch):
    def choose(work, device):
        frozen = type("Frozen", (bench.workloads.Step,), {"lr": 0.0})
        return real(frozen(work.model, work.shape) if work.shape == (128, 784) else work, device)

    real = bench.peers.choose
    monkeypatch.setattr(bench.peers, "choose", choose)
    status, (mlp, odd) = main("mlp", "mlp-odd")
    assert (status, mlp[1], odd[1]) == (1, "failed", "PyTorch")
    assert float(odd[4]) > 0


@pytest.mark.parametrize(("target", "verdict", "strict"), [(0, "measured", 0), (1e9, "missed", 1)])
def test_a_missed_target_fails_only_a_strict_run(bench, main, monkeypatch, target, verdict, strict):
    workload = replace(bench.workloads.workloads("cpu")[0], targets={"cpu": target})
    monkeypatch.setattr(bench.run, "workloads", lambda kind: [workload])
    status, (row,) = main(workload.name)
    assert status == 0 and row[6].endswith(verdict)
    assert main("--strict", workload.name)[0] == strict


def test_ours_is_timed_when_the_peer_is_absent(bench, main, monkeypatch):
    def absent(device):
        raise bench.peers.Absent

    monkeypatch.setattr(bench.peers, "_torch_device", absent)
    status, (row,) = main("small-op")
    assert status == 0 and row[2].endswith("s")
    assert row[3:7] == ["absent", "", "", "1, missed"]


def test_a_peer_is_given_the_same_card(bench, monkeypatch):
    monkeypatch.setattr(bn, "device_info", lambda device: {"name": "B"})
    cuda, vulkan = SimpleNamespace(kind="cuda", index=1), SimpleNamespace(kind="vulkan", index=0)
    assert bench.peers._same_card(cuda, ["B", "B"]) == 1
    assert bench.peers._same_card(vulkan, ["A", "B"]) == 1
    for device in (cuda, vulkan):
        with pytest.raises(bench.peers.Absent):
            bench.peers._same_card(device, ["A"])


def test_array_routines_agree_with_numpy(bench, main, monkeypatch):
    monkeypatch.setattr(bench.timing, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(bench.run, "workloads", lambda kind: bench.workloads._routines(4, 0))
    status, rows = main("*-1e4")
    assert status == 0 and [row[1] for row in rows] == ["NumPy"] * 8

    monkeypatch.setattr(bn, "sort", lambda x, stable: x)
    assert main("sort-*") == (1, [["`sort-1e4`", "failed", *[""] * 6]])


def test_checkpoint_halves_the_peak_of_a_deep_network(main):
    status, rows = main("--strict", "checkpoint")
    assert [row[0] for row in rows] == ["`checkpoint (eager)`", "`checkpoint (jit)`"]
    assert status == 0, rows
