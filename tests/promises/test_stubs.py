"""What `make stubs` writes, and the names that type checkers and `import *` find."""

import ast
import runpy
from types import SimpleNamespace

import pytest

import burnish as bn
from burnish import _core
from promises.listing import ROOT


@pytest.fixture(scope="module")
def stubs():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "rust" / "python" / "stubs.py")))


def test_the_generated_files_match_the_core(stubs):
    for path, text in stubs.files(_core).items():
        stored, expected = (ast.unparse(ast.parse(each)) for each in (path.read_bytes(), text))
        assert stored == expected, f"{path.name} is out of date: run `make stubs`"


def test_a_signature_follows_from_names_and_defaults(stubs):
    def function(x, /, axis=None, weight=None, *, eps=1e-5, keepdims=False, stride=...): ...

    assert stubs.declaration("f", function) == (
        "def f(x: _TensorLike, /, axis: _Ints | None=None, weight: _TensorLike | None=None, *, "
        "eps: float=1e-05, keepdims: _Bool=False, stride: _Ints=...) -> Tensor:\n    ...\n"
    )


def test_import_star_and_dir_give_the_public_names_and_no_helpers():
    names = {}
    exec("from burnish import *", names)
    assert {"rsqrt", "float32", "pad", "nn", "train", "export", "__version__"} <= names.keys()
    assert not {"rebind", "is_tracing", "softmax", "Jitted", "annotations"} & names.keys()
    assert {name for name in dir(bn) if name[0] != "_"} == {n for n in names if n[0] != "_"}
