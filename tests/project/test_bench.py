"""The benchmarks' method: what is waited for, what is compared, and what counts as a failure."""

import importlib
import mmap
import sys
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import burnish as bn

CPU, MIB = bn.Device("cpu"), 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def bench(bench_scripts, monkeypatch):
    modules = SimpleNamespace(**{name: importlib.import_module(name) for name in bench_scripts})
    monkeypatch.setattr(modules.timing, "SECONDS_PER_ROUND", 0)
    monkeypatch.setattr(modules.timing, "SETTLE_SECONDS", 0)
    threads = torch.get_num_threads()
    yield modules
    torch.set_num_threads(threads)


@pytest.fixture
def main(bench, monkeypatch, capsys):
    """Run the command, on `only` if given. Return its status and the cells of each row."""

    def main(*arguments, only=None):
        if only:
            monkeypatch.setattr(bench.run, "workloads", lambda kind, seed: only)
        monkeypatch.setattr(sys, "argv", ["run.py", "--rounds", "2", *arguments])
        status = bench.run.main()
        rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| `")]
        return status, [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]

    return main


def named(bench, name, kind="cpu", seed=0):
    return next(each for each in bench.workloads.workloads(kind, seed) if each.name == name)


def small_step(bench, model):
    models = bench.models
    sizes = {
        "mlp": models.Mlp((9, 7, 5, 3)),
        "cnn": models.Cnn(14, (3, 5, 4, 6), (2, 7, 4), 9, 3),
        "gpt": models.Gpt(depth=2, heads=3, head_size=5, classes=11, length=7),
        "resnet": models.ResNet(37, 5, (4, 6, 5), (1, 2, 1), (3, 5, 3), 7),
    }
    return bench.work.Step(sizes[model], batch=5)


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
    def side(peer, work, device):
        return real(peer, replace(work, lr=0.0) if work == bench.workloads.MLP else work, device)

    real = bench.peers.side
    monkeypatch.setattr(bench.peers, "side", side)
    status, (_, mlp, variant) = main("--ratios-only", "mlp", "mlp-variant")
    assert (status, mlp[1]) == (1, "failed") and float(variant[4]) > 0


@pytest.mark.slow
def test_a_compiled_formula_is_timed_beside_jax(bench, main):
    chain = named(bench, "chain")
    status, (row,) = main("chain", only=[replace(chain, work=replace(chain.work, shapes=((99,),)))])
    assert (status, row[1]) == (0, "jax.jit") and float(row[4]) > 0


@pytest.mark.parametrize(("target", "verdict", "strict"), [(0, "measured", 0), (1e9, "missed", 1)])
def test_a_missed_target_fails_only_a_strict_run(bench, main, target, verdict, strict):
    only = [replace(named(bench, "small-op"), goals=(bench.workloads.Goal(target),))]
    status, (row,) = main("small-op", only=only)
    assert status == 0 and row[6].endswith(verdict)
    assert main("--strict", "small-op", only=only)[0] == strict


def test_ours_is_timed_when_the_peer_is_absent(bench, main, monkeypatch):
    def absent(device):
        raise bench.timing.Absent("no card")

    monkeypatch.setattr(bench.torch_peer, "place_of", absent)
    only = [replace(named(bench, "small-op"), goals=(bench.workloads.Goal(2),))]
    status, (row,) = main("small-op", only=only)
    assert status == 0 and row[2].endswith("s")
    assert row[3:7] == ["absent: no card", "", "", "2, missed"]


def test_no_target_is_met_if_torch_compile_cannot_run(bench, main, monkeypatch):
    def broken(*_):
        raise RuntimeError("no compiler\nand a long story")

    monkeypatch.setattr(torch, "compile", lambda *_, **options: broken)
    workload = named(bench, "gpt-small")
    goals = *workload.goals, bench.workloads.Goal(1e-9, bench.workloads.Peer.COMPILED)
    only = [replace(workload, work=small_step(bench, "gpt"), goals=goals)]
    status, (eager, compiled) = main("--strict", "--ratios-only", "gpt-small", only=only)
    assert status == 1 and float(eager[4]) > 0 and eager[6] == ""
    assert (compiled[3], compiled[6]) == ("absent: RuntimeError: no compiler", "1e-09, missed")


def test_a_graphed_step_starts_as_if_it_had_not_been_warmed_up(bench, monkeypatch):
    work = replace(small_step(bench, "mlp"), lr=0.05)
    capturing = []

    class Trainer(bench.torch_peer.Trainer):
        def __init__(self, work, place, capturable):
            assert capturable
            super().__init__(work, place)

        def __call__(self, *arrays):
            if not capturing:
                return super().__call__(*arrays)
            # As on a card, a capture runs nothing, and a replay fills in the same result.
            loss, step = torch.zeros(()), super().__call__
            assert self.opt.state, "the state would be made again by each replay"
            capturing[0].replay = lambda: loss.copy_(step(*arrays))
            return loss

    @contextmanager
    def graph(graph, **options):
        capturing.append(graph)
        yield
        capturing.clear()

    def stream():
        return SimpleNamespace(wait_stream=lambda _: None)

    fakes = {"device": nullcontext, "stream": nullcontext, "CUDAGraph": SimpleNamespace}
    fakes |= {"Stream": stream, "current_stream": stream, "graph": graph}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(bench.torch_peer, "Trainer", Trainer)
    sides = bench.peers.side(bench.workloads.Peer.GRAPH, work, CPU), bench.ours.side(work, CPU)
    losses, expected = ([float(side.result()) for _ in range(4)] for side in sides)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_both_sides_of_a_step_compute_in_its_dtype(bench, monkeypatch, dtype):
    work, seen = replace(small_step(bench, "mlp"), dtype=dtype), []
    for functional in (bn.nn.functional, torch.nn.functional):

        def loss(logits, y, real=functional.cross_entropy):
            seen.append(str(logits.dtype).rpartition(".")[2])
            return real(logits, y)

        monkeypatch.setattr(functional, "cross_entropy", loss)
    theirs = bench.peers.side(bench.workloads.Peer.EAGER, work, CPU)
    bench.timing.compare(bench.ours.side(work, CPU).result(), theirs.result(), dtype)
    assert seen == [dtype] * 2


def test_a_peer_is_given_the_same_card(bench, monkeypatch):
    monkeypatch.setattr(bn, "device_info", lambda device: {"name": "B"})
    cuda, vulkan = SimpleNamespace(kind="cuda", index=1), SimpleNamespace(kind="vulkan", index=0)
    assert bench.cards.same_card(cuda, ["B", "B"]) == 1
    assert bench.cards.same_card(vulkan, ["A", "B"]) == 1
    for device in (cuda, vulkan):
        with pytest.raises(bench.timing.Absent):
            bench.cards.same_card(device, ["A"])


def test_vendor_libraries_are_named_and_are_no_peer_of_vulkan(bench, monkeypatch):
    monkeypatch.setattr(bn, "device_info", lambda device: {"name": "A", "driver": "1"})
    cuda, vulkan = "cuda:0", SimpleNamespace(kind="vulkan")
    monkeypatch.delenv("BURNISH_CUDA_LIBRARIES", raising=False)
    assert bench.report.machine(cuda).endswith("vendor libraries: those installed")
    monkeypatch.setenv("BURNISH_CUDA_LIBRARIES", "cublaslt,cudnn")
    assert bench.report.machine(cuda).endswith("vendor libraries: cublaslt,cudnn")
    with pytest.raises(bench.timing.Absent, match="portable"):
        bench.peers.side(bench.workloads.Peer.OWN_CUDA, bench.workloads.MLP, vulkan)


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_each_seed_draws_other_shapes_of_the_same_cost_and_targets(bench, kind):
    runs = [bench.workloads.workloads(kind, seed) for seed in (0, 0, *range(1, 30))]
    originals = [e for e in runs[0] if not e.original]
    for original in originals:
        variants = [each for run in runs for each in run if each.original == original.name]
        first, again, *others = (str(each.work) for each in variants)
        assert first == again and len(set(others)) > 5
        for each in variants:
            assert 0.8 <= each.work.cost() / original.work.cost() <= 1.25
            assert str(each.work) != str(original.work) and each.work.dtype == original.work.dtype
            assert replace(each, name=original.name, work=original.work, original=None) == original


@pytest.mark.parametrize("model", ["mlp", "cnn", "gpt", "resnet"])
def test_a_model_of_odd_sizes_agrees_with_pytorch_and_has_its_stated_cost(bench, model):
    work = small_step(bench, model)
    workload = bench.workloads.Workload(model, work, (bench.workloads.Goal(None),))
    assert list(bench.ratios.measure(workload, CPU, 2).theirs) == ["PyTorch"]
    forward, (x, _) = bench.ours.initial_model(work), bench.ours.inputs(work, CPU)
    with bn.profile() as profile:
        forward(x)
    assert sum(kernel.flops for kernel in profile.kernels) == 2 * work.cost()


def test_traffic_is_that_of_a_steady_call_and_needs_no_peer(bench, main, monkeypatch):
    side = bench.ours.side(bench.workloads.MLP, CPU)
    side.call()
    with bn.profile() as profile:
        side.call()
    calls, size = (sum(getattr(k, field) for k in profile.kernels) for field in ("calls", "bytes"))
    monkeypatch.delattr(bench.peers, "side")
    status, (row,) = main("traffic-mlp")
    assert (status, row[:3]) == (0, ["`mlp`", str(calls), f"{size / 1e6:.1f} MB"])

    only = [named(bench, name) for name in ("add", "mlp", "mlp-variant")]
    assert main("traffic", only=only) == (0, [row])


@pytest.mark.parametrize(
    ("peak", "theirs", "verdict"),
    [(MIB, MIB, "no more"), (MIB + 1, MIB, "no more, missed"), (MIB, None, "no more, missed")],
)
def test_the_costs_of_a_step(bench, main, monkeypatch, peak, theirs, verdict):
    work, only = bench.workloads.MLP, [replace(named(bench, "mlp"), memory_is_limited=True)]
    times = bench.ratios.Times([0.003] * 2, {bench.workloads.Peer.EAGER: [1.0] * 2}, {})
    # Three products for each layer, but for the gradient of the input.
    flops = 2 * (3 * work.cost() - 128 * 784 * 256)
    footprint = bench.footprint.Footprint(0.2, peak)
    monkeypatch.setattr(bench.ratios, "measure", lambda *_: times)
    monkeypatch.setattr(
        bench.peak_rate, "measure", lambda *_: bench.peak_rate.Rate(flops / 2e-3, "", 0)
    )
    monkeypatch.setattr(bench.footprint, "measure", lambda *_: (footprint, theirs))
    status, (_, row) = main("--strict", "mlp", only=only)
    assert row[1:5] == ["3 ms", "2 ms", "1.50", "200 ms"] and row[7] == verdict
    assert status == ("missed" in verdict)


def test_the_peak_rate_is_the_best_of_either_library_at_any_size(bench, monkeypatch):
    times = iter([[[1.0, 1.0], [1.0, 1.0]], [[4.0, 4.0], [9.0, 2.0]], [[64.0] * 2, [64.0] * 2]])
    monkeypatch.setattr(bench.peak_rate, "CPU_SIDES", (10, 20, 40))
    monkeypatch.setattr(bench.peak_rate, "take_turns", lambda *_: next(times))
    assert bench.peak_rate.measure("float32", CPU, 2) == bench.peak_rate.Rate(8000, "PyTorch", 20)


@pytest.mark.slow
@on_linux
def test_the_resident_peak_counts_freed_memory_but_no_earlier_peak_and_no_file(bench, tmp_path):
    (path := tmp_path / "library").write_bytes(bytes(32 * MIB))
    np.ones(160 * MIB, np.uint8)
    peak = bench.footprint.watch_resident_set()
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        assert not any(mapped[:: mmap.PAGESIZE])
        np.ones(64 * MIB, np.uint8)
        assert 56 * MIB < peak() < 72 * MIB


@on_linux
def test_each_peak_holds_the_weights_and_only_that_librarys(bench, monkeypatch):
    def in_new_process(script, arguments, variables):
        # Importing PyTorch again would take longer than all of these tests.
        if arguments[0] == "torch":
            return bench.footprint._here(*arguments)
        return bench.timing.in_new_process(script, arguments, variables)

    # The largest of some variants, which stands well clear of the noise.
    seed = max(range(50), key=lambda seed: named(bench, "mlp-variant", seed=seed).work.model.cost())
    weights = 4 * named(bench, "mlp-variant", seed=seed).work.model.cost()
    monkeypatch.setattr(bench.footprint, "in_new_process", in_new_process)
    monkeypatch.setattr(bench.footprint, "PROCESSES", 1)
    monkeypatch.delattr(bench.ours, "initial_model")
    ours, theirs = bench.footprint.measure("mlp-variant", seed, CPU)
    # The weights and Adam's two moments.
    assert min(ours.peak, theirs) > 3 * weights


@pytest.mark.slow
def test_checkpoint_halves_the_peak_of_a_deep_network(main):
    status, rows = main("--strict", "checkpoint")
    assert [row[0] for row in rows] == ["`checkpoint (eager)`", "`checkpoint (jit)`"]
    assert status == 0, rows


def test_the_costs_of_jit_have_every_row_and_check_their_results(bench, monkeypatch, capsys):
    costs = bench.jit_costs
    small = {"mlp": small_step(bench, "mlp"), "transformer": small_step(bench, "gpt")}
    sizes = {"DEEP": replace(costs.DEEP, depth=1), "STEPS": small, "SHAPES": 3, "WARM_UP": 4}
    for name, value in (sizes | {"ROWS": 2}).items():
        monkeypatch.setattr(costs, name, value)
    monkeypatch.setattr(sys, "argv", ["jit_costs.py", "--rounds", "1"])
    assert costs.main() == 0
    assert capsys.readouterr().out.count("\n| `") == 2 + 9 + 3

    monkeypatch.setattr(bn, "sin", bn.tanh)
    monkeypatch.setattr(sys, "argv", ["jit_costs.py", "rows"])
    assert costs.main() == 1
