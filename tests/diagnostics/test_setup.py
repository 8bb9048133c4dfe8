"""Devices, the summary, the smoke test and the commands."""

import os
import platform
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import burnish as bn
from burnish import _cli, _core


def python(*arguments, **variables):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def thread_override():
    # With one device, the override shows nowhere else.
    device = _core.swap_thread_device(None)
    _core.swap_thread_device(device)
    return device


def test_the_cpu_is_a_device():
    assert "cpu" in map(str, bn.devices())
    assert bn.default_device() in bn.devices()
    info = bn.device_info("cpu")
    assert info["name"]
    assert 0 < info["memory"] <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert {bn.bool, bn.uint64, bn.bfloat16, bn.float64} <= set(info["dtypes"])


def test_use_device_nests_unwinds_and_stays_in_its_thread():
    with pytest.raises(KeyError), bn.use_device("cpu") as device:
        with bn.use_device(device):
            assert bn.ones(1).device == bn.default_device() == device
        assert thread_override() == device
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(thread_override).result() is None
        raise KeyError
    assert thread_override() is None


@pytest.mark.parametrize("name", ["cuda:99", "abacus"])
@pytest.mark.parametrize(
    "call",
    [
        lambda d: bn.use_device(d).__enter__(),
        bn.set_default_device,
        bn.device_info,
        bn.memory_stats,
        bn.smoke_test,
    ],
)
def test_a_missing_device_is_named_and_changes_nothing(call, name):
    before = bn.default_device()
    with pytest.raises(bn.DeviceError, match=name.split(":")[0]):
        call(name)
    assert bn.ones(1).device == before


def test_memory_stats_follow_a_tensor(no_old_garbage):
    before = bn.memory_stats()["in_use"]
    x = bn.asarray(np.ones(2**20, np.float32))
    during = bn.memory_stats()
    assert during["in_use"] >= before + 4 * 2**20
    assert min(during["peak"], during["reserved"]) >= during["in_use"]
    x.free()
    assert bn.memory_stats()["in_use"] <= during["in_use"] - 4 * 2**20


def test_set_num_threads():
    before = bn.get_num_threads()
    try:
        bn.set_num_threads(3)
        with pytest.raises(bn.ArgumentError):
            bn.set_num_threads(0)
        assert "threads: 3" in bn.summary()
        assert bn.arange(10**6).sum().item() == sum(range(10**6))
    finally:
        bn.set_num_threads(before)


def test_summary_has_what_a_bug_report_needs():
    text = bn.summary()
    for fact in (bn.__version__, platform.python_version(), np.__version__, platform.machine()):
        assert fact in text
    assert bn.device_info("cpu")["name"] in text
    present = {device.kind for device in bn.devices()}
    for backend in {"cuda", "vulkan", "metal"} - present:
        assert f"{backend}: {_core.missing_backends()[backend]}" in text


@pytest.mark.slow
def test_smoke_test_reports_each_device_and_leaves_the_random_stream():
    state = bn.random.get_state().tolist()
    lines = bn.smoke_test().splitlines()
    assert [line.split(": ")[0] for line in lines] == [str(device) for device in bn.devices()]
    assert bn.random.get_state().tolist() == state


@pytest.mark.parametrize(
    ("name", "fault", "check"),
    [
        ("tanh", lambda real: lambda x: real(x) * 1.001, "elementwise"),
        ("tanh", lambda real: lambda x: real(x) * float("nan"), "elementwise"),
        ("conv2d", lambda real: lambda x, w, **k: real(x, w[..., ::-1], **k), "convolution"),
        ("linear", lambda real: lambda x, w: real(x, bn.stop_gradient(w) / 2 + w / 2), "gradient"),
        ("assign_all", lambda real: lambda handles, values: None, "weight after step 1"),
    ],
)
def test_smoke_test_catches_a_wrong_answer(monkeypatch, capsys, name, fault, check):
    monkeypatch.setattr(_core, name, fault(getattr(_core, name)))
    with pytest.raises(bn.DeviceError, match=check):
        bn.smoke_test("cpu")
    assert _cli.main(["smoke-test"]) == _cli.smoke_test_main([]) == 1
    assert capsys.readouterr().err.count(check) == 2


@pytest.mark.parametrize(
    ("command", "status", "text"),
    [
        ("burnish info", 0, "Default device: "),
        ("burnish --version", 0, bn.__version__),
        ("burnish smoke-test", 0, "compiled training ok"),
        ("smoke_test", 0, "compiled training ok"),
        ("smoke_test cuda:99", 1, "FAILED"),
        ("burnish", 2, "usage"),
    ],
)
def test_commands(command, status, text):
    """Each command runs as an installer's script would run its entry point."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    name, *arguments = command.split()
    module, function = project["scripts"][name].split(":")
    script = f"import sys; from {module} import {function}; sys.exit({function}())"
    result = python("-c", script, *arguments)
    assert result.returncode == status, result.stderr
    assert text in (result.stderr if status else result.stdout)


def test_info_explains_a_bad_default_device():
    result = python("-m", "burnish", "info", BURNISH_DEVICE="cuda:99")
    assert result.returncode == 0, result.stderr
    assert "BURNISH_DEVICE=cuda:99" in result.stdout
    assert "Default device: none" in result.stdout


def test_a_bare_import_reaches_every_subpackage_and_needs_only_numpy():
    script = """
import sys
before = set(sys.modules)
import burnish as bn
bn.nn.functional.dropout, bn.optim.Adam, bn.data.Loader, bn.random.seed, bn.tree.map
print(*sorted({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))
"""
    result = python("-c", script)
    assert result.stdout.split() == ["burnish", "numpy"], result.stderr


@pytest.mark.parametrize("name", ["data", "distributed", "fft", "models", "serve", "train"])
def test_a_subpackage_is_imported_at_its_first_use(name):
    loaded = f"'burnish.{name}' in sys.modules"
    result = python("-c", f"import sys, burnish; print({loaded}, burnish.{name}.__name__)")
    assert result.stdout.split() == ["False", f"burnish.{name}"], result.stderr
