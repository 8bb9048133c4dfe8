"""All that a user's program can depend on, a line each.

In `tests`, `python -m promises.listing` writes it to `public.txt`.
"""

import argparse
import ast
import inspect
import re
import textwrap
import tomllib
from pathlib import Path

import burnish as bn
from burnish import _cli, _jit
from burnish._diagnostics import _profile, _timing

ROOT = Path(__file__).parents[2]
PINNED = Path(__file__).with_name("public.txt")
# Functions give these, though no public name does, so no user constructs one.
RETURNED = {
    "jit(...)": _jit.Jitted,
    "benchmark(...)": _timing.Timing,
    "profile()": _profile.Profile,
    "profile().kernels[i]": _profile.Kernel,
    "Tensor.at[i]": type(bn.zeros(1).at[0]),
}
BOOKKEEPING = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__slots__", "__annotations__"),
    *("__init__", "__new__", "__orig_bases__", "__parameters__", "__abstractmethods__"),
    *("__match_args__", "__firstlineno__", "__static_attributes__", "__annotate_func__"),
}


def _signature(function):
    try:
        signature = inspect.signature(function)
    except ValueError:
        return ""
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(bare)))


def _assigned(owner):
    """The attributes that a class's own methods give an instance."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(owner)))
    except (OSError, TypeError):
        return set()
    stores = [
        n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store
    ]
    return {node.attr for node in stores if getattr(node.value, "id", None) == "self"}


def _is_public(name):
    return not name.startswith("_") or (name.endswith("__") and name not in BOOKKEEPING)


def _of_class(name, kind, listed):
    """What a listed base has is left to that base's lines."""
    bases = [b.__name__ for b in kind.__mro__[1:-1] if b in listed or b.__module__ == "builtins"]
    signature = "" if name in RETURNED else _signature(kind)
    yield f"{name}{signature}" + (f" is a {', '.join(bases)}" if bases else "")
    covered = {base for each in kind.__mro__[1:] if each in listed for base in each.__mro__}
    owners = [b for b in kind.__mro__ if b.__module__.startswith("burnish") and b not in covered]
    names = {each for owner in owners for each in (*vars(owner), *_assigned(owner))}
    names |= {each for owner in owners for each in inspect.get_annotations(owner)}
    for each in sorted(filter(_is_public, names)):
        member = getattr(kind, each, None)
        if each.startswith("_"):
            # Which of these a class has of its own changes with Python's version.
            if (
                each in ("__call__", "__iter__", "__len__", "__getitem__", "__enter__")
                or kind is bn.Tensor
            ):
                yield from [f"{name}.{each}"] * callable(member)
        else:
            yield f"{name}.{each}{_signature(member) if inspect.isroutine(member) else ''}"


def _members(name, module):
    for each in module.__all__:
        member = getattr(module, each)
        if inspect.ismodule(member):
            yield from _members(f"{name}.{each}", member)
        else:
            yield f"{name}.{each}", member


def python():
    members = dict(_members("bn", bn)) | RETURNED
    listed = {member for member in members.values() if inspect.isclass(member)}
    for name, member in members.items():
        if inspect.isclass(member):
            yield from _of_class(name, member, listed)
        else:
            yield name + (_signature(member) if callable(member) else "")


def commands(name="burnish", parser=None):
    for action in (parser or _cli._parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, inner in action.choices.items():
                yield from commands(f"{name} {word}", inner)
        else:
            flags = " ".join(action.option_strings) or action.dest.upper()
            yield f"{name} {flags}, by default {action.default}"


def routes():
    files = sorted((ROOT / "python" / "burnish" / "serve").rglob("*.py"))
    source = "".join(file.read_text("utf-8") for file in files)
    for path, method in re.findall(
        r'Route\("(.+?)", [\w.]+(?:\(.+?\))?(?:, methods=\["(\w+)"\])?\)', source
    ):
        yield f"{method or 'GET'} {path}"


def header():
    text = re.sub(
        r"//.*", "", (ROOT / "rust" / "capi" / "include" / "burnish.h").read_text("utf-8")
    )
    yield from re.findall(r"#define BN_\w+ .+", text)
    text = " ".join(re.sub(r'#.*|extern "C" \{', "", text).split())
    yield from (each.strip() for each in re.findall(r"(?:[^;{}]|\{.*?\})+;", text))


def package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    yield from (f"command {name}" for name in project["scripts"])


def listing():
    return [*package(), *python(), *commands(), *routes(), *header()]


if __name__ == "__main__":
    PINNED.write_text("\n".join(listing()) + "\n", "utf-8")
