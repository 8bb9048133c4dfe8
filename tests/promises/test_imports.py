"""The package's modules import one another in one direction, in functions as well."""

import ast
import graphlib
from pathlib import Path

import pytest

import burnish as bn

SOURCE = Path(bn.__file__).parent
MODULES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (*SOURCE.rglob("*.py"), SOURCE / "_core.pyi")
}


def imported(node):
    """Yield the module that each import under `node` names, except those for type checkers."""
    children = ast.iter_child_nodes(node)
    match node:
        case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
            children = node.orelse
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)
    for child in children:
        yield from imported(child)


@pytest.fixture(scope="module")
def imports():
    graph = {
        name: set(imported(ast.parse(path.read_bytes()))) & MODULES.keys()
        for name, path in MODULES.items()
        if path.suffix == ".py"
    }
    # `burnish` imports some of its parts by a computed name.
    return graph | {"burnish": MODULES.keys() - {"burnish"}}


def part_of(module):
    return ".".join(module.split(".")[:2])


@pytest.fixture(scope="module")
def parts(imports):
    """The same graph, with each package directly under `burnish` as one node."""
    graph = {part_of(name): set() for name in imports}
    for name, others in imports.items():
        graph[part_of(name)] |= {*map(part_of, others)} - {part_of(name)}
    return graph


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_no_modules_import_each_other(imports):
    assert cycle_in(imports) is None


def test_no_packages_import_each_other(parts):
    assert cycle_in(parts) is None


def test_transforms_and_trees_know_nothing_of_layers(parts):
    # With no cycles, what `nn` imports cannot import `nn`, however indirectly.
    layers = parts["burnish.nn"] | {"burnish._jit", "burnish._transforms", "burnish._trees"}
    assert cycle_in(parts | {"burnish.nn": layers}) is None
