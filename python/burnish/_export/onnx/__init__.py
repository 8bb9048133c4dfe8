"""Writing a program as an ONNX model.

`source` reads the program's graph, and `translate` gives each of its nodes to a rule that adds ONNX
operators to a `Builder`. `composites` has the rules that take a whole composite by its name, and
`guards` checks the program's conditions. `model` makes the protobuf, and alone needs `onnx`.
"""

from __future__ import annotations

from burnish import _core
from burnish._base._extras import import_extra
from burnish._export.onnx import files, translate


def write(program: _core.Program, path: str) -> None:
    """Write `program` to `path`, as ONNX."""
    onnx = import_extra("export", "onnx", "onnx")
    files.write(onnx, translate.program(program), path)
