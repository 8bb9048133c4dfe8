"""The examples in the docstrings and in the manual run, and show what they claim."""

import doctest
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

import burnish as bn

ROOT = Path(__file__).parents[2]
NAMES = {"bn": bn, "np": np, "nn": bn.nn, "optim": bn.optim}


def docstrings():
    """Every docstring in the package that has an example, by the name of what it describes."""
    found = {}
    for info in pkgutil.walk_packages(bn.__path__, "burnish."):
        if info.name.endswith("__main__"):
            continue
        module = importlib.import_module(info.name)
        owners = [module, *(o for o in vars(module).values() if not inspect.ismodule(o))]
        owners += [m for o in owners if inspect.isclass(o) for m in vars(o).values()]
        # An instance, such as a type variable, only repeats the docstring of its class.
        for owner in (o for o in owners if o.__doc__ != type(o).__doc__):
            doc = owner.__doc__
            home = getattr(getattr(owner, "__objclass__", owner), "__module__", None) or info.name
            if isinstance(doc, str) and ">>>" in doc and home.startswith("burnish"):
                found.setdefault(doc, getattr(owner, "__qualname__", info.name))
    return [pytest.param(doc, id=name) for doc, name in found.items()]


@pytest.mark.parametrize("doc", docstrings())
def test_docstring(doc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    test = doctest.DocTestParser().get_doctest(doc, dict(NAMES), "docstring", None, None)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|pycon)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_page(page, tmp_path, monkeypatch):
    """A page's blocks run in order and share their names."""
    monkeypatch.chdir(tmp_path)
    names = dict(NAMES)
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, names)
        else:
            test = doctest.DocTestParser().get_doctest(code, names, page.name, None, None)
            assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
            names = test.globs
