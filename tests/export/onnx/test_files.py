"""The file, its names, and what is refused."""

import os
import sys

import numpy as np
import onnx
import pytest

import burnish as bn
from burnish import nn
from burnish._export.onnx import files

from .runtime import Exported, check_batches, normal

X = np.ones((4, 32), np.float32)


def declared(values):
    return {
        x.name: [size.dim_param or size.dim_value for size in x.type.tensor_type.shape.dim]
        for x in values
    }


def test_names_and_shapes(tmp_path):
    layer = nn.Linear(32, 2)
    names = {"input_names": ["weight"], "output_names": ["bias", "constant"]}
    exported = Exported(lambda x: (layer(x), bn.concat([x, x])), [X], tmp_path, **names)
    model = onnx.load(exported.path)
    assert declared(model.graph.input) == {"weight": ["batch", 32]}
    assert declared(model.graph.output) == {"bias": ["batch", 2], "constant": ["2 * batch", 32]}
    assert [(x.domain, x.version) for x in model.opset_import] == [("", 20)]
    assert (model.producer_name, model.producer_version) == ("burnish", bn.__version__)
    np.testing.assert_allclose(exported(X)[0], layer(X), atol=1e-5)


def test_a_fixed_batch(tmp_path):
    graph = Exported(nn.Linear(32, 2), [X], tmp_path, dynamic_batch=False).graph
    assert [*declared(graph.input).values(), *declared(graph.output).values()] == [[4, 32], [4, 2]]


def test_an_input_and_an_output_of_one_name(tmp_path):
    with pytest.raises(bn.ArgumentError, match="'x'"):
        Exported(bn.exp, [X], tmp_path, input_names=["x"], output_names=["x"])


def test_the_same_model_gives_the_same_bytes(tmp_path):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    for name in ("a.onnx", "b.onnx"):
        bn.export(model, tuple(normal((3, 8))(4)), tmp_path / name)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_weights_past_the_limit_go_beside_the_model(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(33, 301), nn.Linear(301, 5), nn.Flatten())
    check_batches(model, normal((2, 33)), tmp_path)
    assert os.listdir(tmp_path) == ["model.onnx"]
    monkeypatch.setattr(files, "LIMIT", (tmp_path / "model.onnx").stat().st_size - 1)
    check_batches(model, normal((2, 33)), tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.onnx.data"]
    assert (tmp_path / "model.onnx").stat().st_size < 2000


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(bn.FileError, match=r"export: cannot write .*model.onnx: No space"):
        bn.export(bn.exp, (X,), path)
    assert os.listdir(tmp_path) == ["model.onnx"] and path.read_bytes() == b"old"


@pytest.mark.parametrize("name", ["missing/model.onnx", "folder.onnx"])
def test_a_path_that_cannot_be_written(name, tmp_path):
    (tmp_path / "folder.onnx").mkdir()
    with pytest.raises(bn.FileError, match=f"export: cannot write .*{os.path.basename(name)}"):
        bn.export(bn.exp, (X,), tmp_path / name)


def test_without_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(bn.MissingExtra, match="pip install onnx"):
        bn.export(bn.exp, (X,), tmp_path / "model.onnx")


def called(module):
    """A function is exported in the modes that its modules are in."""
    return lambda x: module(x)


def solved(x):
    return bn.linalg.solve(bn.eye(32) + x[0], x.T)


REFUSED = {
    "random numbers": lambda: called(nn.Dropout()),
    "writing state .*running_mean": lambda: called(nn.BatchNorm1d(32)),
    "linalg": lambda: lambda x: bn.cond(x.sum() > 0, solved, bn.matrix_transpose, x),
    "q8_0": lambda: bn.quantize(nn.Sequential(nn.Linear(32, 32)), "q8_0"),
    "depends on the batch": lambda: bn.vmap(lambda x: nn.functional.conv1d(x[None], x[None, None])),
    "complex": lambda: bn.fft.fft,
    "conv in float64": lambda: (
        lambda x: nn.functional.conv1d(x[:, None].astype(bn.float64), np.ones((1, 1, 2)))
    ),
}


@pytest.mark.parametrize("what", REFUSED)
def test_what_has_no_form_is_named_with_a_remedy_that_works(what, tmp_path):
    function = REFUSED[what]()
    with pytest.raises(bn.TraceError, match=f"^export: .*{what}.*no ONNX form.*\\.burnish file"):
        bn.export(function, (X,), tmp_path / "model.onnx")
    assert not os.listdir(tmp_path)
    bn.export(function, (X,), tmp_path / "model.burnish")
