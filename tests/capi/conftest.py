"""The library through ctypes, and the files that the example apps read."""

import pytest

import burnish as bn
from capi.binding import Library
from capi.digits import Digits, write_bad_files
from machine import GPU_KINDS


@pytest.fixture
def lib():
    with Library() as library:
        yield library


@pytest.fixture(
    params=["cpu", *(pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in GPU_KINDS)]
)
def place(request):
    """The name of each kind of device. The library is built with the features that Python has."""
    return "cpu" if request.param == "cpu" else f"{request.param}:0"


@pytest.fixture
def counter(tmp_path):
    """A program that adds the column sums of `x` to `total`, and also gives `rows` of `table`."""

    class Counter(bn.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", bn.zeros(3))
            self.table = bn.nn.Parameter(bn.asarray([10.0, 20.0, 30.0]))

        def forward(self, x, rows):
            self.total += x.sum(axis=0)
            return {"sums": self.total + 0, "größe 🔥": self.table[rows]}

    path = tmp_path / "counter.burnish"
    bn.export(Counter(), (bn.ones((2, 3)), bn.zeros(2, dtype=bn.int32)), path)
    return path


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    return Digits(tmp_path_factory.mktemp("digits"))


@pytest.fixture(scope="session")
def bad_files(digits, tmp_path_factory):
    return write_bad_files(digits, tmp_path_factory.mktemp("bad"))
