"""Program files taken apart and put together as docs/program-format.md says, without Burnish."""

import json
import struct
import zlib

import safetensors.numpy


def unpack(data):
    """Return the description and the tensors."""
    (length,) = struct.unpack_from("<Q", data, 16)
    description = json.loads(json.loads(data[24 : 24 + length])["__metadata__"]["program"])
    return description, safetensors.numpy.load(data[16:])


def sealed(body, version=1):
    return b"BURNISH\0" + struct.pack("<II", version, zlib.crc32(body)) + body


def pack(description, tensors):
    return sealed(safetensors.numpy.save(tensors, {"program": json.dumps(description)}))


def node(op, inputs, dtype, shape, **keys):
    return {"op": op, "inputs": inputs, "dtype": dtype, "shape": shape, **keys}


def of_nodes(types, *nodes):
    """A description whose inputs have `types`, and whose output is the last of `nodes`."""
    inputs = [node("input", [], *each, index=at) for at, each in enumerate(types)]
    return {
        "inputs": [{"name": f"x{at}", "dtype": d, "shape": s} for at, (d, s) in enumerate(types)],
        "outputs": [{"name": "y", "dtype": nodes[-1]["dtype"], "shape": nodes[-1]["shape"]}],
        "returns": "tensor",
        "writes": [],
        "graph": {"nodes": [*inputs, *nodes], "outputs": [len(inputs) + len(nodes) - 1]},
        "single": "same",
    }
