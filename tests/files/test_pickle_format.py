"""Stored pickles of tensors open in every release."""

import pickle
from pathlib import Path

import pytest

import burnish as bn
from burnish import _core, nn


def test_version_1():
    stored = pickle.loads(
        (Path(__file__).parents[1] / "formats" / "tensors-v1.pickle").read_bytes()
    )
    assert {name: (x.tolist(), x.dtype.name) for name, x in stored.items()} == {
        "matrix": ([[1, -2, 3], [4, 5, 6]], "int16"),
        "leaf": (1.5, "bfloat16"),
        "parameter": ([0.25, -8.0], "float32"),
    }
    assert stored["leaf"].requires_grad and not (stored["parameter"] * 2).requires_grad
    assert type(stored["parameter"]) is nn.Parameter


def test_a_newer_version_is_refused():
    rebuild, (version, *arguments), _ = bn.ones(2).__reduce__()
    assert rebuild is _core.unpickle
    with pytest.raises(bn.FormatError, match="upgrade"):
        rebuild(version + 1, *arguments)
