"""The manual's reference, which `make docs` builds from the docstrings."""

import inspect
import pkgutil
import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest

import burnish as bn

HOOK = Path(__file__).parents[2] / "docs" / "hooks" / "reference.py"


@pytest.fixture(scope="module")
def entries():
    """The text under each heading of the reference, by the full name of what it describes."""
    text = "\n".join(runpy.run_path(str(HOOK))["pages"]().values())
    return dict(re.findall(r"\{#(\S+) \.name\}\n(.*?)(?=^#+ |\Z)", text, re.M | re.S))


def public_names():
    """Every name of every module that has no underscore in its path, found from the files."""
    paths = (info.name for info in pkgutil.walk_packages(bn.__path__, "burnish."))
    modules = [bn, *(import_module(path) for path in paths if "._" not in path)]
    found = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def test_each_public_name_is_described(entries):
    names = public_names()
    assert {"burnish.nn.functional.conv2d", "burnish.serve.Batcher"} <= set(names)
    bare = {name: re.sub(r"(?s)```.*?```", "", entries.get(name, "")).strip() for name in names}
    assert [name for name, text in bare.items() if not text] == []


def test_each_method_and_property_is_listed_under_its_class_or_a_base(entries):
    classes = {value: name for name, value in public_names().items() if inspect.isclass(value)}
    missing = []
    for cls, name in classes.items():
        # What comes from Python's own classes, such as `dict`, is for Python to describe.
        foreign = {m for b in cls.__mro__ if "burnish" not in b.__module__ for m in dir(b)}
        for member, value in inspect.getmembers(cls):
            wanted = inspect.isroutine(value) or inspect.isdatadescriptor(value)
            listed = any(f"{classes.get(base)}.{member}" in entries for base in cls.__mro__)
            if wanted and not (listed or member.startswith("_") or member in foreign):
                missing.append(f"{name}.{member}")
    assert missing == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("sum", "bn.sum(x, /, axis=None, *, dtype=None, keepdims=False)"),
        ("sum", "```pycon\n>>> bn.sum("),
        ("Tensor.reshape", "\nreshape(*shape)\n"),
        ("Tensor.sum", "(burnish.md#burnish.sum)"),
        ("nn.functional.conv2d", "stride=1, padding=0, dilation=1, groups=1)"),
        ("nn.Linear", "nn.Linear(in_features, out_features, bias=True"),
        ("nn.Conv2d", r"\*kernel_size"),
        ("nn.Conv2d", "A call takes `(input)`."),
        ("ShapeError", "and `ValueError`."),
    ],
)
def test_an_entry_has(entries, name, text):
    assert text in entries[f"burnish.{name}"]
