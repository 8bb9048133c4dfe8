"""The wide benchmark: that its networks agree with PyTorch's, and what it counts as a failure."""

import importlib
import json
import math
import os
import sys
import time
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import burnish as bn

KINDS = 39
USED = "effort inference modes networks rows timing trainers training wide worker"


@pytest.fixture
def bench(bench_scripts, monkeypatch, tmp_path):
    modules = SimpleNamespace(**{name: importlib.import_module(name) for name in USED.split()})
    modules.brief = modules.effort.Effort(rounds=1, seconds=1e-9, batches=4)
    monkeypatch.setattr(modules.timing, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(modules.inference, "CACHE", tmp_path / "onnx")
    threads = torch.get_num_threads()
    with bn.use_device("cpu"):
        yield modules
    torch.set_num_threads(threads)


@pytest.fixture
def main(bench, monkeypatch, capsys):
    """Run the command in this process, with `measure` as its mode `compiled`."""

    def main(measure, *arguments):
        mode = bench.modes.MODES["compiled"]._replace(measure=measure)
        monkeypatch.setitem(bench.modes.MODES, "compiled", mode)
        monkeypatch.setattr(sys, "argv", ["wide.py", "--modes", "compiled", *map(str, arguments)])
        return bench.wide.main(), *capsys.readouterr()

    monkeypatch.setattr(bench.worker.Worker, "run", lambda _, limit, f, *arguments: f(*arguments))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return main


def pair(bench, name, seed=0):
    ours = bench.trainers.Ours(name, seed, compiled=True)
    theirs = bench.trainers.Theirs(name, seed, ours.weights())
    ours.network = replace(ours.network, sizes=(2, *ours.network.sizes[1:]))
    return ours, theirs


@pytest.mark.no_cover
@pytest.mark.parametrize("at", range(KINDS))
def test_each_network_has_the_losses_and_gradients_of_pytorchs(bench, at):
    assert len(bench.networks.KINDS) == KINDS
    bench.training.check(*pair(bench, list(bench.networks.KINDS)[at], seed=at))


@pytest.mark.parametrize(
    ("name", "weight"), [("tiny-mlp", "0.bias"), ("word2vec", "centres.weight")]
)
def test_one_wrong_gradient_is_a_mismatch(bench, name, weight):
    ours, theirs = pair(bench, name)
    theirs.network.model.get_parameter(weight).register_hook(lambda gradient: 1.1 * gradient)
    with pytest.raises(bench.timing.Mismatch, match=f"gradient of {weight}"):
        bench.training.check(ours, theirs)


def test_a_seed_decides_the_shapes_of_which_some_are_ragged(bench):
    seeds = 0, *range(12)
    first, again, *others = (bench.trainers.our_network("tiny-mlp", seed) for seed in seeds)
    np.testing.assert_equal(*map(bench.trainers.weights_of, (first, again)))
    shapes = {each.model[2].weight.shape for each in others}
    assert len(shapes) > 5 and {rows % 8 == 0 for rows, _ in shapes} == {True, False}


def test_no_sizes_come_twice_while_there_are_others(bench):
    network = replace(bench.trainers.our_network("tiny-mlp", 0), sizes=(4, 10))
    sizes = network.changing_sizes(60)
    assert sorted(sizes[:55]) == [(a, b) for a in range(2, 7) for b in range(5, 16)]


def test_changing_sizes_count_the_first_call(bench, monkeypatch):
    real, delays = bn.jit, [0.2]

    def jit(f):
        compiled = real(f)
        return lambda *batch: (time.sleep(delays.pop() if delays else 0), compiled(*batch))[1]

    monkeypatch.setattr(bn, "jit", jit)
    (whole,), (later,) = bench.training.changing_sizes("tiny-mlp", 0, bench.brief)
    assert 4 * whole.ours - 2 * later.ours >= 0.2 and whole.peer > 0


@pytest.mark.parametrize(
    "mode", ["jit", "program", pytest.param("c", marks=pytest.mark.capi("cc"))]
)
def test_inference_is_compared_with_a_file_that_is_exported_once(bench, monkeypatch, mode):
    measure = bench.modes.MODES[mode].measure
    ((single, batch),) = measure("tabular", 0, bench.brief)
    assert single.name == "tabular x1" != batch.name and min(single.ratio, batch.ratio) > 0
    monkeypatch.delattr(torch.onnx, "export")
    monkeypatch.setattr(bn.nn.ReLU, "forward", lambda _, x: x)
    with pytest.raises(bench.timing.Mismatch):
        measure("tabular", 0, bench.brief)


def test_the_means_the_worst_rows_and_the_stored_peers(bench, main, tmp_path):
    def measure(name, seed, effort):
        if name == "gru":
            raise bench.timing.Mismatch("they differ")
        peer = {"mlp": 8.0, "vgg": 0.5}[name] if effort.with_peer else math.nan
        return [[bench.rows.Row(name, 1.0 if effort.with_peer else 0.5, peer)]]

    file = "--json", tmp_path / "runs.json"
    status, out, err = main(measure, "--networks", "mlp,gru,vgg", "--worst", 1, *file)
    assert (status, err) == (1, "Failed: gru (compiled): they differ\n")
    assert "| Compiled steps | PyTorch | 2.00 |" in out and "| `mlp`" not in out
    assert "| Compiled steps | 1 of 2 | 0.50 `vgg`; 8.00 `mlp` |" in out
    status, out, _ = main(measure, "--networks", "mlp", "--ours-only", *file)
    assert status == 0 and "| 0.50 `vgg`; 16.00 `mlp` |" in out
    results, _ = json.loads(file[1].read_text()).values()
    assert results == {"Compiled steps": [["mlp", 0.5, 8], ["vgg", 1, 0.5]]}
    status, _, err = main(measure, "--networks", "mlp", "--ours-only", "--seed", 1, *file)
    assert status == 1 and "no peer's time" in err


def test_a_run_that_is_held_to_avx2_is_shown_beside_the_other(bench, main, tmp_path):
    def measure(name, *_):
        return [[bench.rows.Row(name, 1.0, 2.0 if os.environ["ATEN_CPU_CAPABILITY"] else 3.0)]]

    os.environ["ATEN_CPU_CAPABILITY"], file = "", ("--json", tmp_path / "runs.json")
    main(measure, *file)
    _, out, _ = main(measure, "--avx2", *file)
    assert "| Compiled steps | PyTorch | 3.00 | 2.00 |" in out
    assert f"| Compiled steps with AVX2 | 0 of {KINDS} | 2.00 " in out


def test_a_call_that_differs_fails_the_run_and_no_other_row(bench, main):
    def measure(*_):
        raise bench.timing.SomeDiffer("exp differs", [[bench.rows.Row("sin", 1.0, 3.0)]])

    status, out, err = main(measure, "--networks", "mlp")
    assert status == 1 and "exp differs" in err and "3.00 `sin`" in out


def test_a_slow_first_call_is_named(bench, main, monkeypatch):
    def in_new_process(script, arguments, variables):
        return 1, {"mlp": 0.1, "gru": 0.2, "vgg": 0.3}[arguments[1]]

    def measure(name, seed, effort):
        _, extras = bench.training.footprints(name, seed, replace(effort, with_peer=False))
        return [[], extras]

    monkeypatch.setattr(bench.training, "in_new_process", in_new_process)
    monkeypatch.setitem(bench.modes.MODES, "compiled", bench.modes.MODES["memory"])
    _, out, err = main(measure, "--networks", "mlp,gru,vgg")
    assert "200 ms at the median, and at most 300 ms (`vgg`)" in out
    assert err == "Targets missed: vgg (first call)\n"


def test_a_plot_keeps_its_text_and_is_the_same_each_time(bench, main, tmp_path):
    def measure(name, *_):
        return [[bench.rows.Row(name, 1.0, 3.0)]]

    first, second = tmp_path / "first.svg", tmp_path / "second.svg"
    assert [main(measure, "--plot", path)[0] for path in (first, second)] == [0, 0]
    assert first.read_bytes() == second.read_bytes()
    texts = {each.text for each in ElementTree.parse(first).iterfind(".//{*}text")}
    assert {"Compiled steps", "3.00"} <= texts
    with pytest.raises(SystemExit):
        main(measure, "--plot", tmp_path / "missing" / "plot.svg")


def test_a_profile_lists_kernels_and_needs_no_peer(bench, main, monkeypatch):
    monkeypatch.delattr(bench.training, "Theirs")
    status, out, _ = main(None, "--networks", "tiny-mlp", "--profile", 50)
    assert status == 0 and "GFLOP/s" in out and "| matmul | " in out


@pytest.mark.slow
def test_a_worker_outlives_a_crash_and_a_hang(bench):
    with bench.worker.Worker() as worker:
        for failure in ((60, os._exit, 1), (0.05, time.sleep, 60), (60, math.sqrt, -1)):
            with pytest.raises(bench.timing.Crashed):
                worker.run(*failure)
        assert worker.run(60, os.getpid) != os.getpid()


def test_a_side_waits_for_a_thread_that_still_spins(bench, monkeypatch):
    used = iter([0.0, 0.01, 0.01, 0.02, 0.02, 0.02, 9.0])
    clock = SimpleNamespace(process_time=used.__next__, sleep=lambda _: None)
    monkeypatch.setattr(bench.timing, "time", clock)
    bench.timing.settle()
    assert list(used) == [9.0]
