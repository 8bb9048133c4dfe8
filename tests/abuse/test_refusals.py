"""One case of each kind of bad argument or damage, of which the quick run draws only a sample."""

import math

import numpy as np
import pytest

import burnish as bn
from abuse.calls import Example
from abuse.parsers import CONFIGS
from burnish import nn, optim

X = np.ones((2, 2), np.float32)
W = bn.ones(2)
HUGE = 10**400


def llama(**options):
    return bn.models.Llama(CONFIGS["Llama"] | options)


REFUSED = {
    "a dict as positions": (TypeError, "got dict", lambda: bn.split(X, {1: 1})),
    "a string as axes": (TypeError, "got str", lambda: bn.linalg.vector_norm(X, axis="")),
    "a size beyond floats": (bn.ArgumentError, "at most", lambda: nn.Linear(HUGE, 1)),
    "a rate beyond floats": (bn.ArgumentError, "lr", lambda: optim.cosine(HUGE, 2)),
    "too many layers": (bn.ArgumentError, "65536", lambda: nn.GRU(1, 1, 2**16 + 1)),
    "an array as a number": (bn.ShapeError, "fftfreq", lambda: bn.fft.fftfreq(2, d=X)),
    "an array as a choice": (
        bn.ArgumentError,
        "reduction",
        lambda: nn.functional.nll_loss(X, [0, 1], reduction=X),
    ),
    "an array as a filler": (TypeError, "value", lambda: nn.functional.pad(X, (1, 1), value=X)),
    "a path without bytes": (bn.FileError, "file name", lambda: bn.load("\ud800")),
    "a log without bytes": (bn.FileError, "file name", lambda: bn.train.CSVLog("\ud800")),
    "NaN in integers": (bn.DTypeError, "nan", lambda: bn.pad([1], 1, constant_values=math.nan)),
    "complex in floats": (bn.DTypeError, "complex", lambda: bn.nan_to_num(X, nan=1j)),
    "a seed as a generator": (TypeError, "Generator", lambda: nn.init.normal_(W, generator=0)),
    "a mask as a cache": (TypeError, "mask", lambda: llama()([[1]], [[1]])),
    "a name as modules": (TypeError, "pairs", lambda: nn.ModuleDict("ab")),
    "a vanishing factor": (bn.FormatError, "rope_theta", lambda: llama(rope_theta=5e-324)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    kind, words, call = REFUSED[name]
    with pytest.raises(kind, match=words):
        call()


def test_a_number_may_come_as_a_tensor():
    assert bn.fft.fftfreq(2, d=bn.asarray(0.25)).tolist() == [0, -2]


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        ("history", [[]], "'history'"),
        ("sums/weight", None, "'sums'"),
        ("sums/gradients", {"junk": X}, "'junk' has a gradient"),
        ("sums/scores/loss/sum", X, "sums of shape"),
        ("callbacks/EarlyStopping.1/best", "junk", "'best'"),
        ("callbacks/EarlyStopping.1/weights", [], "'weights'"),
    ],
)
def test_damage_deep_in_a_checkpoint_is_named(path, value, words, tmp_path):
    def fit(epochs):
        model = nn.Linear(2, 2)
        options = {"callbacks": [bn.train.EarlyStopping("loss")], "checkpoint": tmp_path}
        options |= {"loss": "mse", "epochs": epochs, "verbose": False}
        bn.train.fit(model, (X, X), optimizer=optim.SGD(model), **options)

    fit(1)
    state = owner = bn.load(file := tmp_path / "checkpoint.safetensors")
    *parents, key = path.split("/")
    for parent in parents:
        owner = owner[parent]
    owner[key] = value
    bn.save(file, state)
    with pytest.raises(bn.BurnishError, match=words):
        fit(2)


def test_spoiling_blames_burnish_for_its_own_errors_only():
    example = Example("bn.Grads({'a': bn.ones(1)}).pop('a').junk")
    site = len(example.sites) - 1
    example.spoil(site, 0, "x")
    with pytest.raises(KeyError):
        example.spoil(site, 0, "'b'")
