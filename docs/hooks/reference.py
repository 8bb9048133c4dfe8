"""Writes the reference, in Markdown, from the docstrings of the installed package.

It imports the package, since a reader of source files would miss the compiled functions'
docstrings, and the methods that Python code adds to `Tensor`.
"""

import ast
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import burnish as bn

PREFACE = """This reference is made from the docstrings, so `help(bn.sum)` shows the same text.
Its examples take these imports for granted:

```python
import numpy as np

import burnish as bn
from burnish import nn, optim
```"""
GROUPS = ("Classes", "Functions", "Errors", "Constants")
EXAMPLE = re.compile(r"(^>>> .*(?:\n.+)*)", re.MULTILINE)
CODE = re.compile(r"(`[^`]+`|^    .*)", re.MULTILINE)


def modules(module: ModuleType = bn) -> Iterator[ModuleType]:
    yield module
    for name in module.__all__:
        if inspect.ismodule(inner := getattr(module, name)):
            yield from modules(inner)


def stubs(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each function of a stub file by its qualified name, with its bare parameters."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from stubs(node.body, f"{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            for part in ast.walk(node.args):
                if isinstance(part, ast.arg):
                    part.annotation = None
            yield prefix + node.name, ast.unparse(node.args)


# At run time a compiled function shows most of its defaults as an ellipsis.
COMPILED = dict(stubs(ast.parse(Path(bn.__file__).with_name("_core.pyi").read_text("utf-8")).body))
# Each public class, with the page and the anchor that describe it.
CLASSES = {
    value: (module.__name__, name)
    for module in modules()
    for name in module.__all__
    if inspect.isclass(value := getattr(module, name))
}


def link(module: str, name: str) -> str:
    return f"[`{short(module)}.{name}`]({module}.md#{module}.{name})"


def short(module: str) -> str:
    return re.sub(r"^burnish\.(?=nn|optim)", "", module).replace("burnish", "bn")


def parameters(value: object) -> str | None:
    if inspect.isclass(value):
        if issubclass(value, BaseException):
            return None
        python = inspect.isfunction(value.__init__) or inspect.isfunction(value.__new__)
        text = None if python else COMPILED.get(f"{value.__name__}.__new__", "")
        if text == "":
            return None
    else:
        text = None if inspect.isfunction(value) else COMPILED.get(value.__qualname__)
    if text is None:
        bare = (p.replace(annotation=p.empty) for p in inspect.signature(value).parameters.values())
        text = str(inspect.Signature(list(bare)))[1:-1]
    return re.sub(r"^(self|cls)\b(, /)?(, )?", "", text)


def prose(docstring: str | None) -> str:
    """Fence the examples, and keep the rest from being read as emphasis or HTML."""

    def escape(text: str) -> str:
        parts = CODE.split(text)
        parts[::2] = (re.sub(r"([*\[])", r"\\\1", p).replace("<", "&lt;") for p in parts[::2])
        return "".join(parts)

    parts = EXAMPLE.split(inspect.cleandoc(docstring or ""))
    parts[::2] = map(escape, parts[::2])
    parts[1::2] = (f"\n```pycon\n{example}\n```\n" for example in parts[1::2])
    return "".join(parts)


def entry(level: int, module: str, name: str, call: str | None, text: str) -> str:
    heading = f"{'#' * level} `{name}` {{#{module}.{name} .name}}"
    signature = f"```{{.python .signature}}\n{call}\n```" if call else ""
    return "\n\n".join(filter(None, (heading, signature, text)))


def members(cls: type) -> dict[str, object]:
    """Return a class's public methods and properties, less those that a public base describes."""
    described = {base for public in cls.__mro__[1:] if public in CLASSES for base in public.__mro__}
    names = {
        name
        for base in cls.__mro__
        if base not in described and base.__module__.startswith("burnish")
        for name in vars(base)
        if not name.startswith("_")
    }
    found = {name: getattr(cls, name) for name in sorted(names, key=str.lower)}
    inherited = {name for base in (*described, dict) if issubclass(cls, base) for name in dir(base)}
    return {name: value for name, value in found.items() if value.__doc__ or name not in inherited}


def describe_class(module: str, name: str, cls: type) -> Iterator[str]:
    text = prose(cls.__doc__)
    bases = [base for base in cls.__mro__[1:] if base in CLASSES][:1]
    if issubclass(cls, BaseException):
        bases += [base for base in cls.__bases__ if base.__module__ == "builtins"]
    if bases:
        shown = (link(*CLASSES[b]) if b in CLASSES else f"`{b.__name__}`" for b in bases)
        text += f"\n\nA subclass of {' and '.join(shown)}."
    arguments = parameters(cls)
    call = None if arguments is None else f"{short(module)}.{name}({arguments})"
    if issubclass(cls, bn.nn.Module) and not cls.forward.__doc__:
        text += f" A call takes `({parameters(cls.forward)})`."
    yield entry(3, module, name, call, text)

    for member, value in members(cls).items():
        if inspect.isroutine(value):
            call = f"{member}({parameters(value)})"
        elif inspect.isdatadescriptor(value):
            call = None
        else:
            continue
        text = prose(value.__doc__)
        if not text and cls is bn.Tensor and member in bn.__all__:
            text = f"The method form of {link('burnish', member)}."
        yield entry(4, module, f"{name}.{member}", call, text)


def page(module: ModuleType) -> str:
    home = module.__name__
    groups: dict[str, list[str]] = {group: [] for group in GROUPS}
    for name in sorted(module.__all__, key=lambda name: (name.startswith("_"), name.lower())):
        value = getattr(module, name)
        if inspect.isclass(value):
            group = "Errors" if issubclass(value, BaseException) else "Classes"
            groups[group] += describe_class(home, name, value)
        elif callable(value):
            call = f"{short(home)}.{name}({parameters(value)})"
            groups["Functions"].append(entry(3, home, name, call, prose(value.__doc__)))
        elif not inspect.ismodule(value):
            text = f"A {link('burnish', 'DType')}." if type(value) is bn.DType else f"`{value!r}`"
            groups["Constants"].append(entry(3, home, name, None, text))

    parts = [f"# `{home}`", prose(module.__doc__), PREFACE if module is bn else ""]
    for group, entries in groups.items():
        parts += [f"## {group}", *entries] if entries else []
    return "\n\n".join(filter(None, parts)) + "\n"


def pages() -> dict[str, str]:
    """Return a page for each public module, by the module's name."""
    return {module.__name__: page(module) for module in modules()}
