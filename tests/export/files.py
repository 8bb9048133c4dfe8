"""Program files taken apart and put together as docs/program-format.md says, without Burnish."""

import contextlib
import json
import math
import operator
import struct
import zlib

import safetensors.numpy

FUNCTIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul")},
    **{"floor_div": operator.floordiv, "rem": operator.mod, "div": operator.truediv},
    **{"min": min, "max": max, "pow": math.pow},
    **{"sqrt": lambda a, _: math.sqrt(a), "floor": lambda a, _: math.floor(a)},
}
RELATIONS = ["eq", "ne", "lt", "le"]


def unpack(data):
    """Return the description and the tensors."""
    (length,) = struct.unpack_from("<Q", data, 16)
    description = json.loads(json.loads(data[24 : 24 + length])["__metadata__"]["program"])
    return description, safetensors.numpy.load(data[16:])


def sealed(body, version=2):
    return b"BURNISH\0" + struct.pack("<II", version, zlib.crc32(body)) + body


def pack(description, tensors, version=2):
    return sealed(safetensors.numpy.save(tensors, {"program": json.dumps(description)}), version)


def node(op, inputs, dtype, shape, **attributes):
    op = {op: attributes} if attributes else op
    return {"op": op, "inputs": inputs, "dtype": dtype, "shape": shape}


def of_nodes(types, *nodes, steps=(), conditions=()):
    """A description whose inputs have `types`, and whose output is the last of `nodes`.

    An input may have the free size `{"size": 0}`, which is called `n`.
    """

    def port(name, dtype, shape):
        sizes = ["n" if isinstance(size, dict) else size for size in shape]
        return {"name": name, "dtype": dtype, "shape": sizes}

    ports = [port(f"x{at}", *each) for at, each in enumerate(types)]
    symbols = ["n"] * any("n" in each["shape"] for each in ports)
    nodes = [*(node({"input": at}, [], *each) for at, each in enumerate(types)), *nodes]
    case = {
        "sizes": {"symbols": symbols, "steps": steps, "conditions": conditions},
        "example": [2] * len(symbols),
        "graph": {"nodes": nodes, "outputs": [len(nodes) - 1]},
    }
    outputs = [port("y", nodes[-1]["dtype"], nodes[-1]["shape"])]
    return {"inputs": ports, "outputs": outputs, "returns": "tensor", "writes": [], "cases": [case]}


def with_sizes(tree, steps, symbols):
    """Return `tree` with a number for each formula, or 0 where a step has no value."""
    values = list(symbols)

    def put_in(tree):
        if isinstance(tree, dict) and list(tree) == ["size"]:
            return values[tree["size"]] if tree["size"] in range(len(values)) else 0
        if isinstance(tree, dict):
            return {key: put_in(item) for key, item in tree.items()}
        return [put_in(item) for item in tree] if isinstance(tree, list) else tree

    for function, a, b in steps:
        value = 0
        with contextlib.suppress(ArithmeticError, ValueError):
            value = FUNCTIONS[function](put_in(a), put_in(b))
        values.append(0 if isinstance(value, int) and abs(value) >= 2**62 else value)
    return put_in(tree)
