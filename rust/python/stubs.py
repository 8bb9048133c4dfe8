"""Writes what Python states about the built core: signatures, and which functions are public.

`make stubs` runs it. A function is public where its docstring's example calls it: `bn.rsqrt(` or
`nn.functional.softmax(`. One that `_core.pyi` does not declare by hand gets a signature in its
generated block, typed by `PARAMETERS` and by its defaults, with a tensor as its result.
"""

import ast
import inspect
from collections.abc import Callable
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

PACKAGE = Path(__file__).parents[2] / "python" / "burnish"
STUB = PACKAGE / "_core.pyi"
BEGIN = "# `make stubs` writes this block: each function that is not declared outside it.\n"
END = "# The end of the generated block.\n"
# For each namespace, the module from which it takes the core's names.
EXPORTS = {
    "bn": PACKAGE / "_array" / "compiled.py",
    "nn.functional": PACKAGE / "nn" / "functional" / "_compiled.py",
}
# The public functions of these names are written in Python, around the core's.
WRAPPED = {"empty_cache", "round"}
PARAMETERS = {
    "_Ints": "axes axis dilation kernel_size output_padding padding shape stride",
    "_DTypeLike": "dtype",
    "_DeviceLike": "device",
    "_Bool": "copy",
    "_Reduction": "reduction",
}
DEFAULTS = {bool: "_Bool", int: "int", float: "float", str: "str"}


def load_core() -> ModuleType:
    """Load the library alone, since `import burnish` fails while it asks for a removed function."""
    spec = PathFinder.find_spec("burnish._core", [str(PACKAGE)])
    if spec is None or spec.loader is None:
        raise SystemExit(f"{PACKAGE} holds no core; run `make build`")
    core = module_from_spec(spec)
    spec.loader.exec_module(core)
    return core


def annotation(parameter: inspect.Parameter) -> str:
    by_name = (kind for kind, names in PARAMETERS.items() if parameter.name in names.split())
    kind = next(by_name, DEFAULTS.get(type(parameter.default), "_TensorLike"))
    return f"{kind} | None" if parameter.default is None else kind


def declaration(name: str, function: Callable[..., object]) -> str:
    signature = inspect.signature(function)
    tree = ast.parse(f"def {name}{signature} -> Tensor: ...".replace("Ellipsis", "..."))
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = ast.Name(annotation(signature.parameters[node.arg]))
    return ast.unparse(tree) + "\n"


def files(core: ModuleType) -> dict[Path, str]:
    """Return the text of each generated file, before `ruff format`."""
    members = dict(sorted(vars(core).items()))
    functions = {name: each for name, each in members.items() if inspect.isbuiltin(each)}
    stub = STUB.read_text("utf-8")
    above, below = stub[: stub.index(BEGIN)], stub[stub.index(END) :]
    declared = {n.name for n in ast.parse(above + below).body if isinstance(n, ast.FunctionDef)}
    rest = [declaration(name, each) for name, each in functions.items() if name not in declared]
    texts = {STUB: "".join([above, BEGIN, *rest, "\n", below])}
    for namespace, path in EXPORTS.items():
        names = [
            name
            for name, function in functions.items()
            if f"{namespace}.{name}(" in (function.__doc__ or "") and name not in WRAPPED
        ]
        if namespace == "bn":
            names += [name for name, each in members.items() if isinstance(each, core.DType)]
        texts[path] = (
            f'"""The names in `{namespace}` that the core defines. `make stubs` writes this."""\n\n'
            "# isort: skip_file\n"
            + "".join(f"from burnish._core import {name} as {name}\n" for name in names)
        )
    return texts


if __name__ == "__main__":
    for path, text in files(load_core()).items():
        path.write_text(text, "utf-8")
