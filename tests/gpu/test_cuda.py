"""The CUDA backend with no card: on a simulated driver, and with NVIDIA's compiler."""

import subprocess
import sys
from pathlib import Path

import pytest

from gpu.process import run
from machine import NVRTC

pytestmark = pytest.mark.nvrtc

DRIVER = "from gpu import simulator; driver = simulator.Driver()\n"


@pytest.mark.parametrize(
    "tests",
    [
        [
            "gpu/test_large_kernels.py",
            "gpu/test_products.py",
            "nn/test_attention_paged.py::test_pools_may_have_their_heads_side_by_side",
            "nn/test_attention_paged.py::test_nothing_outside_the_pool_is_read",
            "quantize/test_kernels.py::test_products_of_any_number_of_rows",
        ],
        [
            "gpu/test_bad_indices.py::test_a_replayed_graph_changes_nothing",
            "gpu/test_bad_indices.py::test_an_eager_write_raises_before_it_writes",
            "gpu/test_bad_indices.py::test_threads_that_look_up_at_once_each_get_their_own_errors",
            "gpu/test_devices.py",
            "gpu/test_dlpack.py",
            "gpu/test_graphs.py",
            "gpu/test_processes.py",
            "ops/test_convolution.py::test_chains_of_layers",
        ],
    ],
    ids=["kernels", "devices"],
)
def test_the_tests_of_a_gpu_pass(simulated, tests):
    # A kernel that kills the process names itself on stderr, which must not be captured.
    options = ["-qx", "-pno:cacheprovider", "--capture=sys", "-mcuda"]
    finished = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *tests],
        cwd=Path(__file__).parents[1],
        env=simulated(),
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_nvrtc_compiles_the_kernels_of_every_op(simulated):
    script = """
        import warnings
        from contextlib import suppress
        from ops.arrays import rng_for
        from ops.sampling import IS_FULL
        from ops.table import TABLE

        warnings.filterwarnings("ignore", ".* runs on the CPU")
        for op in TABLE:
            call = max(op.calls, key=lambda call: sum(np.prod(x.shape) for x in call.operands))
            # No kernel runs, so an op that reads values back may refuse what it finds.
            reads = not call.traceable or op.name.startswith("linalg.")
            refusals = (bn.ArgumentError, bn.OutOfMemory) if reads else ()
            # Rows share their primitives, so a few dtypes for each meet most of the pairs.
            drawn = [op.dtypes[i] for i in rng_for(op.name).permutation(len(op.dtypes))]
            dtypes = op.dtypes if IS_FULL else [op.usual_dtype, *drawn[:3]]
            for dtype in map(call.operand_dtype, dtypes):
                with suppress(*refusals):
                    op.bind(call, dtype)(*call.draw(rng_for(), dtype))
        print(_core.counters()["compiled"])
    """
    assert int(run(script, simulated(run=0, real_nvrtc=NVRTC))) > 600


@pytest.mark.parametrize("limits", ["", "wide,no-float-atomics"], ids=["usual", "limited"])
def test_nvrtc_compiles_each_form_of_kernel(simulated, limits, tmp_path):
    script = """
        F = nn.functional
        rows = bn.arange(99) % 2
        for dtype in ("float32", "float64"):
            for f, shape in [
                (lambda x: F.avg_pool2d(x, 2) + F.max_pool2d(x, 2), (2, 3, 8, 8)),
                (lambda x: x[rows] + x[rows[:1]], (2,)),
                (lambda x: F.softmax(x, -1), (2, 2**16)),
                (lambda x: F.softmax(x, 0), (300, 300)),
            ]:
                bn.jit(bn.grad(lambda x: (f(x) ** 2).sum()))(bn.ones(shape, dtype))
        for setting in ("highest", "tf32"):
            with bn.precision(matmul=setting, conv=setting):
                for m, k, n in [(3, 5, 7), (64, 4096, 64), (2048, 16, 2048)]:
                    bn.empty((m, k)) @ bn.empty((k, n))
                convolve = lambda x, w: F.conv2d(x, w, stride=2, padding=1, groups=2).sum()
                bn.grad(convolve, (0, 1))(bn.ones((4, 64, 9, 9)), bn.ones((128, 32, 3, 3)))
    """
    run(script, simulated(run=0, real_nvrtc=NVRTC, dump=tmp_path, limits=limits))
    code = "".join(file.read_text() for file in tmp_path.iterdir())
    assert "mma_sync" in code
    assert ("atom.relaxed.add.f32" in code) == ("atom.relaxed.add.f64" in code) == (not limits)
    assert ("atomicCAS" in code) == bool(limits)


@pytest.mark.parametrize("architecture", [75, 90, 120])
def test_nvrtc_compiles_training_steps(simulated, architecture, tmp_path):
    script = """
        model = nn.Sequential(
            *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3, stride=2)),
            *(nn.Flatten(), nn.Dropout(), nn.Linear(2304, 10)),
        )
        opt = optim.AdamW(model, lr=optim.cosine(1e-3, 9))
        loss = lambda model, x, y: nn.functional.cross_entropy(model(x), y)
        step = bn.jit(lambda x, y: opt.update(bn.grad(loss)(model, x, y)))
        step(bn.ones((64, 1, 28, 28)), bn.zeros(64, "int64"))
        bn.grad(lambda x: x[bn.arange(99) % 2].sum())(bn.ones(2))
    """
    run(script, simulated(run=0, real_nvrtc=NVRTC, arch=architecture, dump=tmp_path))
    code = "".join(file.read_text() for file in tmp_path.iterdir())
    assert ("mma_sync" in code) == (architecture >= 80)


def test_a_card_that_is_newer_than_nvrtc_gets_ptx(simulated, tmp_path):
    script = "assert (bn.arange(3.0) * 2).tolist() == [0, 2, 4]"
    run(script, simulated(arch=990, dump=tmp_path, real_nvrtc=NVRTC))
    assert {"compute_121" in file.read_text() for file in tmp_path.iterdir()} == {True}


def test_many_strided_updates_fit_the_parameters_of_a_launch(simulated):
    """The simulated NVRTC refuses a kernel with more than CUDA's 32,764 bytes of them."""
    script = """
        data = np.arange(3**6, dtype=np.float32).reshape((3,) * 6)
        weights = [bn.asarray(data + i) for i in range(330)]
        terms = [bn.asarray(data + i) for i in range(330)]
        turned = lambda x: x[::-1].transpose(5, 3, 1, 4, 2, 0)
        bn.jit(lambda: [w.assign(w + turned(term)) for w, term in zip(weights, terms)])()
        for i, w in enumerate(weights):
            assert np.array_equal(w.numpy(), data + turned(data) + 2 * i)
        print(_core.counters()["launches"])
    """
    assert 1 < int(run(script, simulated())) < 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": 0}, "lists no GPU; check nvidia-smi"),
        ({"version": 12080}, "serves CUDA 12.8.*driver 580"),
        ({"arch": 70}, "Turing"),
    ],
)
def test_a_card_that_cannot_be_used_leaves_the_cpu(simulated, settings, message):
    script = f"""
        import re, warnings
        with warnings.catch_warnings(record=True) as warned:
            assert not str(bn.ones(2).device).startswith("cuda")
        # Only a card that the driver lists is worth a warning.
        assert ["Turing" in str(each.message) for each in warned] == [True] * {"arch" in settings}
        assert re.search({message!r}, bn.summary())
        with pytest.raises(bn.DeviceError, match={message!r}):
            bn.ones(2, device="cuda")
    """
    run(script, simulated(**settings))


def test_two_cards(simulated):
    script = """
        assert bn.devices()[:2] == ["cuda:0", "cuda:1"]
        first, second = bn.arange(3.0), bn.ones(3, device="cuda:1")
        with pytest.raises(bn.DeviceError, match="cuda:0 and on cuda:1"):
            first + second
        both = bn.jit(lambda a, b: (a * 2).to(b.device) + b)(first, second)
        assert (both.device, both.tolist()) == ("cuda:1", [1, 3, 5])
        second[[7]]
        bn.synchronize("cuda:0")
        with pytest.raises(bn.IndexOutOfRange):
            bn.synchronize("cuda:1")
    """
    run(script, simulated(devices=2))


def scenario(simulated, script, **settings):
    run(DRIVER + "if True:" + script, simulated(**settings))


def test_memory_that_another_process_holds(simulated):
    script = """
        kept = bn.arange(4)
        bn.empty(2**26, "uint8").free()
        driver.hold(2**28 - driver.counters().live_bytes - 2**25)
        # This fits only once the freed block has gone back to the driver.
        large = bn.empty(2**26 + 2**24, "uint8")
        with pytest.raises(bn.OutOfMemory, match="cuda:0"):
            bn.empty(2**26, "uint8")
        assert (kept + 1).tolist() == [1, 2, 3, 4]
        driver.hold(0)
        assert bn.ones(2**20, "uint8")[-1].item() == 1
    """
    scenario(simulated, script, memory=2**28)


def test_a_refused_launch_raises_and_the_device_goes_on(simulated):
    script = """
        x = bn.arange(4.0)
        assert (x + 1).tolist() == [1, 2, 3, 4]
        driver.fail_next_launch(simulator.LAUNCH_OUT_OF_RESOURCES)
        y = x + 1
        # The result never gives a number, however often it is asked.
        for use in (bn.synchronize, y.tolist, y.tolist, lambda: (y + 1).tolist()):
            with pytest.raises(bn.DeviceError, match="cuda:0"):
                use()
        assert (x + 1).tolist() == [1, 2, 3, 4]
    """
    scenario(simulated, script)


def test_a_refused_result_reaches_no_state(simulated):
    script = """
        x, state = bn.arange(4.0), bn.zeros(4).copy()
        add = bn.jit(lambda y: state.assign(state + y))
        add(x + 1)
        for write in (add, state.assign, state.__iadd__):
            bn.synchronize()
            driver.fail_next_launch(simulator.LAUNCH_OUT_OF_RESOURCES)
            with pytest.raises(bn.DeviceError, match="cuda:0"):
                write(x + 1)
            assert state.tolist() == [1, 2, 3, 4]
    """
    scenario(simulated, script)


def test_an_eager_launch_does_not_wait_for_the_thread_of_the_device(simulated):
    script = """
        import threading

        x, is_held, goes_on = bn.arange(4.0), threading.Event(), threading.Event()
        # Its kernel is loaded, and the pool has the memory.
        assert len([x + 1 for _ in range(9)]) and (x + 1).tolist() == [1, 2, 3, 4]

        def hold(*_):
            is_held.set()
            assert goes_on.wait(60)

        holder = threading.Thread(target=_core.on_cuda_stream, args=(hold, [x], []))
        holder.start()
        is_held.wait()
        before = driver.counters().launches
        y = x + 1 + 1 + 1
        assert driver.counters().launches == before
        goes_on.set()
        holder.join()
        assert y.tolist() == [3, 4, 5, 6]
    """
    scenario(simulated, script)


@pytest.mark.parametrize(
    ("earlier", "launches", "raises"),
    [(0, 7, True), (1, 7, False), (5, 1, True)],
    ids=["launches", "capture", "graph"],
)
def test_a_step_that_is_refused_never_gives_wrong_numbers(simulated, earlier, launches, raises):
    """Each launch is refused in turn. After a refused capture, the kernels run one by one."""
    script = f"""
        w, rows = bn.eye(3), bn.arange(99) % 3
        # This is 33 throughout, and is added up by atomics.
        count = bn.grad(lambda x: x[rows].sum())

        def start(steps):
            x = bn.zeros((3, 3))
            step = bn.jit(lambda: x.assign(x @ w @ w @ w + count(x) - 32))
            for _ in range(steps):
                step()
            return x, step

        start(5)
        for after in range({launches}):
            x, step = start({earlier})
            driver.fail_next_launch(simulator.LAUNCH_OUT_OF_RESOURCES, after=after)
            if {raises}:
                pytest.raises(bn.DeviceError, step)
            else:
                step()
            try:
                assert x.tolist() == [[{earlier + (not raises)}] * 3] * 3
            except bn.DeviceError:
                assert {raises}
            x.assign(0)
            for _ in range(5):
                step()
            assert x.tolist() == [[5] * 3] * 3
    """
    scenario(simulated, script)


@pytest.mark.parametrize("late", [False, True])
def test_a_lost_device_raises_from_then_on(simulated, late):
    script = f"""
        x = bn.arange(4.0)
        (x + 1).tolist()
        driver.fail_next_launch(simulator.ILLEGAL_ADDRESS, late={late})
        with pytest.raises(bn.DeviceError):
            (x + 1).tolist()
        for use in (x.tolist, bn.synchronize, lambda: bn.ones(2**22)):
            with pytest.raises(bn.DeviceError, match="restart"):
                use()
        assert bn.ones(2, device="cpu").sum().item() == 2
    """
    scenario(simulated, script)


def test_a_spoilt_capture_does_not_show(simulated):
    script = """
        from gpu.test_graphs import follows_the_cpu
        bn.synchronize()
        driver.invalidate_next_capture()
        counts = follows_the_cpu(lambda run: run.train(10), "cuda:0")
        assert (driver.counters().captures, counts["captures"]) == (2, 1)
    """
    scenario(simulated, script, limits="no-trials")
