"""The text of `burnish inspect`."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

from burnish._export.program import Port, load_program, shown

_BODIES = ("body", "if_true", "if_false")
# These compute nothing.
_UNCOUNTED = ("input", "tensor", "fill", "result", "reshape", "broadcast", "permute", "slice")


def describe(path: str, *, tensors: bool) -> str:
    """Check a program file, and say what it holds. With `tensors`, list each of those."""
    program = load_program(path, device="cpu")
    description, state = json.loads(program._core.description()), program.state_dict()
    free = description["cases"][0]["sizes"]["symbols"]
    cases = [" and ".join(case) for case in program.conditions]
    counts = Counter(_operations(description["cases"][0]["graph"]))
    writes = set(program.writes)
    lines = [
        f"{path}: a Burnish program of {os.path.getsize(path):,} bytes",
        f"free sizes: {', '.join(free) or 'none'}",
        f"conditions: {'; or '.join(cases) if all(cases) else 'none'}",
        "inputs:",
        *map(_port, description["inputs"]),
        "outputs:",
        *map(_port, description["outputs"]),
        f"operations: {', '.join(f'{count} {name}' for name, count in counts.most_common())}",
        f"tensors: {len(state)}, with {sum(x.size for x in state.values()):,} elements; "
        f"each call writes {len(writes) or 'none'}",
    ]
    for name, x in state.items() if tensors else ():
        lines.append(f"  {name!r}: {shown(Port(x.dtype, x.shape))}{', written' * (name in writes)}")
    # A file chooses the names of its sizes and composites, which must not steer the terminal.
    return "\n".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)


def _port(port: dict[str, Any]) -> str:
    sizes = ", ".join(map(str, port["shape"])) + "," * (len(port["shape"]) == 1)
    return f"  {port['name']!r}: {port['dtype']}({sizes})"


def _operations(graph: dict[str, Any]) -> Iterator[str]:
    """Yield the name of each node that computes something, also in the bodies of control flow."""
    for node in graph["nodes"]:
        op = node["op"]
        name, details = next(iter(op.items())) if isinstance(op, dict) else (op, {})
        if name == "composite":
            yield _with_scheme(details["name"], details["attributes"])
        elif name in ("unary", "binary"):
            yield str(details)
        elif name not in _UNCOUNTED:
            attributes = details if isinstance(details, dict) else {}
            yield _with_scheme(name, attributes)
            for key in _BODIES:
                if key in attributes:
                    yield from _operations(attributes[key])


def _with_scheme(name: str, attributes: dict[str, Any]) -> str:
    return f"{name}[{attributes['scheme']}]" if "scheme" in attributes else name
