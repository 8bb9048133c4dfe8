"""Writing the model, with its weights in a second file if one cannot hold them."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from burnish._export.onnx.builder import Scope
from burnish._export.onnx.dtypes import Array
from burnish._export.onnx.model import Model
from burnish._io._files import write_atomically

# The most bytes that a protobuf message may have.
LIMIT = 2**31 - 1
# More than the tags and lengths that a tensor's data adds to the message.
_FRAMING = 32
# Shape inference reads small tensors, such as the shape of a Reshape, only from the model itself.
_INLINE = 1024
# A runtime can map a tensor that starts on a page.
_PAGE = 4096


def write(onnx: Any, main: Scope, path: str) -> None:
    model = Model(onnx, main)
    size = model.proto.ByteSize() + sum(array.nbytes + _FRAMING for _, array in model.tensors)
    beside = f"{os.path.realpath(path)}.data"
    outside: list[tuple[int, Array]] = []
    end = 0
    for tensor, array in model.tensors:
        if size <= LIMIT or array.nbytes < _INLINE:
            tensor.raw_data = array.tobytes()
            continue
        offset = end + -end % _PAGE
        place = {"location": os.path.basename(beside), "offset": offset, "length": array.nbytes}
        tensor.data_location = tensor.EXTERNAL
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        outside.append((offset, array))
        end = offset + array.nbytes

    def write_weights(name: str) -> None:
        with open(name, "wb") as file:
            for offset, array in outside:
                file.seek(offset)
                file.write(np.ascontiguousarray(array).data)

    def write_both(name: str) -> None:
        with open(name, "wb") as file:
            file.write(model.proto.SerializeToString())
        # So both files are whole before either takes its place.
        if outside:
            write_atomically("export", beside, write_weights)

    write_atomically("export", path, write_both)
