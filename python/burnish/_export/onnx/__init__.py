"""Writing a program as an ONNX model.

`source` reads the program's graph, and `translate` gives each of its nodes to a rule that adds ONNX
operators to a `Builder`. `model` makes the protobuf of those, and alone needs the `onnx` package.
"""

from __future__ import annotations

from typing import Any

from burnish._base._extras import import_extra
from burnish._core import Tensor
from burnish._export.onnx import files, translate


def write(description: dict[str, Any], tensors: dict[str, Tensor], path: str) -> None:
    """Write the program that docs/program-format.md describes to `path`, as ONNX."""
    onnx = import_extra("export", "onnx", "onnx")
    files.write(onnx, translate.program(description, tensors), path)
