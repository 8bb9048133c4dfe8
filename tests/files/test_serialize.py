"""Saving and loading, against the `safetensors` package."""

import json
import math
import os
import signal
import stat
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import burnish as bn
from burnish import nn, optim
from burnish._io import _files

FORMATS = Path(__file__).parents[1] / "formats"
DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES += ["float16", "bfloat16", "float32", "float64"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def spelled(value):
    """Return a form in which == tells apart types, order and tensors, and accepts NaN."""
    if isinstance(value, dict):
        return "dict", [(repr(key), spelled(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [spelled(item) for item in value]
    if isinstance(value, bn.Tensor | np.ndarray | torch.Tensor):
        return str(getattr(value.dtype, "name", value.dtype)).split(".")[-1], (
            tuple(value.shape),
            repr(value.tolist()),
        )
    return repr(value)


def by_name(tensors):
    return spelled(dict(sorted(tensors.items())))


def test_every_dtype_and_layout_passes_to_and_from_pytorch(path):
    base = np.arange(6).reshape(2, 3)
    theirs = {name: torch.tensor(base).to(getattr(torch, name)) for name in DTYPES}
    ours = {name: bn.asarray(base).astype(getattr(bn, name)) for name in DTYPES}
    views = {
        "scalar": lambda x: x[1, 1],
        "empty": lambda x: x[:0],
        "transposed": lambda x: x.T,
        "strided": lambda x: x[:, 1::2],
    }
    for name, view in views.items():
        theirs[name], ours[name] = view(torch.tensor(base)).contiguous(), view(bn.asarray(base))
    bn.save(path, ours)
    assert by_name(safetensors.torch.load_file(path)) == by_name(theirs)
    assert spelled(bn.load(path)) == spelled(theirs)
    safetensors.torch.save_file(theirs, path, metadata={"format": "pt"})
    assert by_name(bn.load(path)) == by_name(theirs)


def test_pytorch_runs_a_saved_model(path):
    def build(package):
        return package.Sequential(package.Conv2d(1, 2, 3), package.Flatten(), package.Linear(8, 3))

    ours, theirs = build(nn), build(torch.nn)
    bn.save(str(path), ours)
    theirs.load_state_dict(safetensors.torch.load_file(path))
    x = np.random.default_rng(0).normal(size=(2, 1, 4, 4)).astype(np.float32)
    np.testing.assert_allclose(ours(x).numpy(), theirs(torch.tensor(x)).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "value",
    [
        {},
        {"z": 1, "a": 1.0, "flag": True, "none": None, "text": 'naïve "\n', "big": 2**80},
        {"floats": [math.inf, -math.inf, math.nan, -0.0, 0.1, 5e-324]},
        {"list": [np.ones(2), (1, [np.zeros(1)]), {}, [], ()], "by_int": {0: "a", "0": "b"}},
        {"a.b": np.ones(1), "a": {"b": np.zeros(2)}, "a.b~": np.ones(3), "": np.ones(4)},
        {"__metadata__": np.ones(1), "burnish.tree": 1, "tensor": "x", "x": {"tensor": "x"}},
    ],
    ids=["empty", "scalars", "floats", "nesting", "clashing paths", "reserved words"],
)
def test_round_trip(path, value):
    bn.save(path, value)
    assert spelled(bn.load(path)) == spelled(value)
    with safetensors.safe_open(path, "numpy") as file:
        json.loads(file.metadata()["burnish.tree"], parse_constant=pytest.fail)


def test_modules_optimizers_and_numpy_scalars_inside_a_dict(path):
    model = nn.Linear(2, 1)
    opt = optim.Adam(model, lr=optim.cosine(0.1, 10))
    bn.save(path, {"model": model, "opt": opt, "best": np.float32(0.5), np.int64(3): np.True_})
    expected = {"model": model.state_dict(), "opt": opt.state_dict(), "best": 0.5, 3: True}
    assert spelled(bn.load(path)) == spelled(expected)
    assert {"model.weight", "opt.state.bias.exp_avg"} < set(safetensors.numpy.load_file(path))


def test_version_1_still_opens():
    expected = {
        "model": {"weight": np.array([[1.5, -2]], np.float32), "bias": np.array([3], np.float16)},
        "epoch": 7,
        "best": math.inf,
        "history": [0.5, (None, True, "done")],
        "classes": {0: np.array(5, np.int64)},
    }
    assert spelled(bn.load(FORMATS / "version1.safetensors")) == spelled(expected)


def test_version_2_still_opens():
    model, saved = nn.Linear(2, 2), bn.load(FORMATS / "version2.safetensors")
    model.load_state_dict(saved["model"])
    assert (saved["epoch"], model.weight.tolist()) == (7, [[1.5, -2], [0, 3]])
    assert bn.train.schema(model) == (["age", "plan"], {"plan": ["pro", "basic"]}, ["no", "yes"])


@pytest.mark.parametrize(
    ("version", "tree", "text"),
    [
        ("3", '{"dict":[["x",{"tensor":"x"}]]}', "version 3.*upgrade"),
        ("2", '{"dict":[["x",{"tensor":"x"}]]}', "checksum does not match"),
        ("1", '{"dict":[["x",{"tensor":"y"}]]}', "lacks the tensor 'y'"),
        ("1", '{"dict":[]}', "leaves out the tensors 'x'"),
        ("1", '{"dict":[["x"]]}', "unknown entry"),
        ("1", '{"dict":[[[],1]]}', "unknown entry"),
        ("1", '{"tensor":"x"}', "not describe a dict"),
        ("1", '{"dict":', "damaged"),
        pytest.param("1", "[" * 100_000, "damaged", id="deep"),
    ],
)
def test_metadata_that_cannot_be_trusted(path, version, tree, text):
    metadata = {"burnish.version": version, "burnish.tree": tree}
    safetensors.numpy.save_file({"x": np.ones(1)}, path, metadata)
    with pytest.raises(bn.FormatError, match=text) as caught:
        bn.load(path)
    assert caught.value.op == "load"


def test_a_file_cut_at_any_length_is_refused(path):
    bn.save(path, nn.Linear(3, 2))
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(bn.FormatError, match=path.name) as caught:
            bn.load(path)
        assert caught.value.op == "load"


def test_no_changed_byte_goes_unnoticed(path):
    value = {"w": bn.ones(3, bn.bfloat16), "ids": bn.arange(2), "epoch": 3}
    bn.save(path, value)
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(bn.FormatError):
            bn.load(path)


def test_the_checksum_is_as_the_manual_specifies(path):
    arrays = {"b": np.arange(2**20 + 6, dtype=np.int32).reshape(2, -1).T, "a": np.array(0.5)}
    bn.save(path, arrays)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    summed = f"burnish.tree\0{metadata['burnish.tree']}\0burnish.version\0002\0".encode()
    summed += b"a\0float64\0\0" + arrays["a"].tobytes()
    summed += b"b\0int32\0" + b"524291,2\0" + arrays["b"].tobytes()
    assert metadata["burnish.checksum"] == f"crc32:{zlib.crc32(summed):08x}"


@pytest.mark.parametrize(
    "save", ['bn.save(sys.argv[1], {"lost": x})', 'bn.export(abs, x, sys.argv[1] + ".burnish")']
)
def test_the_next_save_clears_what_a_killed_one_left_and_no_live_ones_work(path, save):
    script = f"""
import os, signal, sys
import burnish as bn
os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
x = bn.ones(2)
{save}
"""
    with _files.replacing(str(path.with_name("live")), None) as live:
        killed = subprocess.run([sys.executable, "-c", script, path.with_name("other")])
        assert (killed.returncode, len(os.listdir(path.parent))) == (-signal.SIGKILL, 2)
        bn.save(path, {})
        live.write(b"whole")
    assert sorted(os.listdir(path.parent)) == [path.name, "live"]
    assert path.with_name("live").read_bytes() == b"whole"


def test_another_hosts_work_is_cleared_only_once_it_is_idle(path):
    busy, idle = (path.with_name(f".burnish-00000000-{number}.tmp") for number in "12")
    for folder in (busy, idle):
        folder.mkdir()
        (folder / "file").touch()
    for each in (busy, idle, idle / "file"):
        os.utime(each, (0, 0))
    bn.save(path, {})
    assert set(path.parent.iterdir()) == {busy, path}


def test_threads_that_save_into_one_folder_lose_nothing(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: bn.save(tmp_path / str(i), {"i": i}), range(100)))
    assert {file.name: bn.load(file)["i"] for file in tmp_path.iterdir()} == {
        str(i): i for i in range(100)
    }


def test_saves_into_a_large_folder_do_not_each_list_it(path, monkeypatch):
    monkeypatch.setattr(_files, "_NAMES_FOR_EACH_SAVE", 10)
    for number in range(90):
        path.with_name(str(number)).touch()
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    for _ in range(20):
        bn.save(path, {})
    assert len(listed) == 2


def test_a_step_during_a_save_leaves_the_model_and_its_optimizer_of_one_step(path):
    class Interrupted(nn.Linear):
        def state_dict(self):
            step()
            return super().state_dict()

    def step():
        opt.update({"weight": bn.ones((1, 1))})
        count.assign(count + 1)

    model, count = nn.Linear(1, 1, bias=False), bn.zeros(())
    model.weight.assign(0)
    opt = optim.SGD(model, lr=1)
    step()
    bn.save(path, {"first": Interrupted(1, 1), "model": model, "opt": opt, "count": count})
    saved = bn.load(path)
    assert (-saved["model"]["weight"].item(), saved["opt"]["step"], saved["count"].item()) == (
        1,
    ) * 3
    assert opt.state_dict()["step"] == 2


def test_a_pytorch_pickle_is_refused(path):
    torch.save({"x": torch.ones(2)}, path)
    with pytest.raises(bn.FormatError):
        bn.load(path)


@pytest.mark.parametrize("name", ["absent/file", ".", "absent/", "a\0b"])
def test_a_path_that_is_no_file(tmp_path, name):
    path = f"{tmp_path}/{name}"
    for op, call in [("save", lambda: bn.save(path, {})), ("load", lambda: bn.load(path))]:
        with pytest.raises(bn.FileError, match=tmp_path.name) as caught:
            call()
        assert caught.value.op == op
    assert not list(tmp_path.iterdir())


def freed():
    x = bn.ones(2)
    x.free()
    return {"x": x}


def cyclic():
    value = {}
    value["self"] = value
    return value


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: bn.ones(2), TypeError, "put it in a dict"),
        (lambda: {"a": [bn.ones(1), {1, 2}]}, TypeError, r"'a\.1' of type builtins\.set"),
        (lambda: {(1, 2): 3}, TypeError, "keys"),
        (lambda: {"x": np.array(["text"])}, bn.DTypeError, "save: .*'x'"),
        (freed, bn.BurnishError, "free"),
        (cyclic, bn.ArgumentError, "contains itself"),
    ],
)
def test_a_refused_value_leaves_the_old_file(path, make, error, text):
    bn.save(path, {"old": bn.ones(2)})
    before = path.read_bytes()
    with pytest.raises(error, match=text):
        bn.save(path, make())
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_pytorchs_argument_order_is_explained(path):
    with pytest.raises(TypeError, match="first argument must be a path"):
        bn.save({"x": 1}, path)


def test_a_write_that_fails_midway_leaves_the_old_file(path):
    bn.save(path, {"old": bn.ones(2)})
    before = path.read_bytes()
    script = """
import resource, sys
import burnish as bn
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
try:
    bn.save(sys.argv[1], {"new": bn.ones(100_000)})
except bn.FileError as error:
    print(error)
"""
    message = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert message.startswith("save: ")
    assert str(path) in message
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_permissions_are_those_of_an_ordinary_write(path):
    ordinary = path.with_name("ordinary")
    ordinary.touch()
    bn.save(path, {})
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o600)
    bn.save(path, {})
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_link_is_written_through_and_a_pipe_is_not_replaced(path):
    link, pipe = path.with_name("latest"), path.with_name("pipe")
    link.symlink_to(path)
    bn.save(link, {"epoch": 2})
    assert link.is_symlink()
    assert bn.load(path) == {"epoch": 2}
    os.mkfifo(pipe)
    with pytest.raises(bn.FileError, match="not a regular file"):
        bn.save(pipe, {})
    assert pipe.is_fifo()


def test_loaded_tensors_outlive_their_file(path):
    bn.save(path, {"x": bn.arange(3)})
    loaded = bn.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert loaded["x"].tolist() == [0, 1, 2]
