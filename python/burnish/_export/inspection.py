"""The text of `burnish inspect`."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from burnish._export.program import Port, load_program, shown

_BODIES = ("body", "if_true", "if_false")


def describe(path: str, *, tensors: bool) -> str:
    """Check a program file, and say what it holds. With `tensors`, list each of those."""
    program = load_program(path, device="cpu")
    description, state = json.loads(program._core.description()), program.state_dict()
    is_free = any(None in port.shape for port in program.inputs.values())
    least = 2 if description["single"] == "refused" else 1
    counts = Counter(_operations(description["graph"]))
    writes = set(program.writes)
    lines = [
        f"{path}: a Burnish program of {os.path.getsize(path):,} bytes",
        f"batch size: {f'any from {least}, shown as ?' if is_free else 'fixed'}",
        "inputs:",
        *(f"  {name!r}: {shown(port)}" for name, port in program.inputs.items()),
        "outputs:",
        *(f"  {name!r}: {shown(port)}" for name, port in program.outputs.items()),
        f"operations: {', '.join(f'{count} {name}' for name, count in counts.most_common())}",
        f"tensors: {len(state)}, with {sum(x.size for x in state.values()):,} elements; "
        f"each call writes {len(writes) or 'none'}",
    ]
    for name, x in state.items() if tensors else ():
        lines.append(f"  {name!r}: {shown(Port(x.dtype, x.shape))}{', written' * (name in writes)}")
    return "\n".join(lines)


def _operations(graph: dict[str, Any]) -> Iterator[str]:
    """Yield the name of each node that computes something, also in bodies."""
    for node in graph["nodes"]:
        for key in _BODIES:
            if key in node:
                yield from _operations(node[key])
        if node["op"] in ("unary", "binary"):
            yield node["function"]
        elif "scheme" in node:
            yield f"{node['op']}[{node['scheme']}]"
        elif node["op"] not in ("input", "tensor", "fill", "result", "reshape", "broadcast"):
            yield node["op"]
