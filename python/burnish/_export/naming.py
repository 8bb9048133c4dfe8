"""What an exported program calls its inputs, its outputs and its tensors."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from burnish._core import Tensor
from burnish._errors import ArgumentError
from burnish._trees import _names, _tree
from burnish.nn._module import Module
from burnish.optim._optimizer import Optimizer
from burnish.random import Generator


def leaf_names(structure: _tree.Structure, name: str) -> Iterator[str]:
    """Yield the dotted path of each leaf of a tree that is called `name`."""
    return (functools.reduce(_names.join, path, name) for path in _tree.paths(structure))


def of_arguments(function: Callable[..., Any], args: tuple[Any, ...]) -> list[str]:
    """Name each leaf of `args` after the parameter that takes it."""
    names = []
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, Module) else function
        )
    except ValueError:
        pass
    else:
        parameters = signature.parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names += [f"input_{at}" for at in range(len(names), len(args))]
    trees = zip(args, names, strict=False)
    return [leaf for arg, name in trees for leaf in leaf_names(_tree.flatten(arg)[1], name)]


def of_result(structure: _tree.Structure, count: int) -> tuple[list[str], str]:
    """Return the name of each leaf of a result, and how a program gives them back."""
    if structure is None:
        return ["output"], "tensor"
    if issubclass(structure.kind, dict) or dataclasses.is_dataclass(structure.kind):
        return list(leaf_names(structure, "")), "dict"
    if hasattr(structure.kind, "_fields"):
        return list(leaf_names(structure, "")), "tuple"
    return [f"output_{at}" for at in range(count)], "tuple"


def chosen(argument: str, given: Sequence[str] | None, defaults: list[str]) -> list[str]:
    """Return the names that the user gave as `argument`, or else `defaults`."""
    names = defaults if given is None else [given] if isinstance(given, str) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"export: {argument} must be strings, got {names!r}")
    if len(names) != len(defaults):
        reason = f"expected {argument} to name the {len(defaults)} tensors {defaults}, got {names}"
        raise ArgumentError("export", reason, {"argument": argument})
    if len(set(names)) < len(names) or not all(name and name.isprintable() for name in names):
        reason = f"expected {argument} to be distinct, printable and not empty, got {names}"
        raise ArgumentError("export", reason, {"argument": argument})
    return names


_Named = list[tuple[Tensor, str]]


def of_tensors(reached: list[Any], captured: Callable[[_Named], list[str]]) -> _Named:
    """Name the handles of the models, optimizers and generators that a function can get at.

    Those of a lone model are named as in its `state_dict`. `captured` picks the names of the
    tensors that the function does use.
    """

    def of_kind(kind: type) -> list[Any]:
        return [each for each in reached if issubclass(type(each), kind)]

    modules = of_kind(Module)
    inner = {id(child) for each in modules for name, child in each._walk() if name}
    groups = {
        "model": [each for each in modules if id(each) not in inner] or modules[:1],
        "optimizer": of_kind(Optimizer),
        "random": of_kind(Generator),
    }
    if any(owners[1:] for owners in groups.values()):
        # A teacher in a branch that is not taken must not give the lone student a prefix.
        used = dict.fromkeys(name.partition(".")[0] for name in captured(_named(groups)))
        for kind, owners in groups.items():
            numbered = {f"{kind}_{at}": owner for at, owner in enumerate(owners)}
            if owners[1:]:
                groups[kind] = [numbered[prefix] for prefix in used if prefix in numbered]
    return _named(groups)


def _named(groups: dict[str, list[Any]]) -> _Named:
    named = []
    for kind, owners in groups.items():
        for at, owner in enumerate(owners):
            prefix = f"{kind}_{at}" if owners[1:] else "" if kind == "model" else kind
            attributes = {key.lstrip("_"): value for key, value in vars(owner).items()}
            is_model = kind == "model"
            leaves = owner._tensors(unsaved=True) if is_model else _names.named_leaves(attributes)
            named += [(x, _names.join(prefix, name)) for name, x in leaves if isinstance(x, Tensor)]
    return named
