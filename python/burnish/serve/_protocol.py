"""The messages of the Open Inference Protocol, with the extension for binary tensor data."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from burnish import _core
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import DTypeError
from burnish._export.program import Program
from burnish.serve._json import KINDS, dumps, parse
from burnish.serve._refusal import Refusal, quoted
from burnish.serve._sizes import Signature
from burnish.serve._tensors import DATATYPES, from_json, to_json

_T = TypeVar("_T")

# The length of the JSON, in a body that has binary data after it.
JSON_LENGTH = "Inference-Header-Content-Length"

# Parameters of other extensions that change what an answer means, so they cannot be ignored.
_UNSUPPORTED = ("classification", "sequence_id", "shared_memory_region")
# The lists and objects that a request may have besides those of its tensors.
_SPARE_CONTAINERS = 4096
# The same for the nested data of inputs that have free sizes besides the batch.
_FREE_CONTAINERS = 1 << 18
_MAX_EMPTY = 1 << 31
_IF_LARGE = "send fewer rows at a time, or flat data"
_IF_INVALID = f"if binary data follows it, give its length as {JSON_LENGTH}"


class Inference(NamedTuple):
    """A request that has been checked against the program."""

    id: str | None
    # In the program's order.
    inputs: list[Tensor]
    rows: int
    # Whether some free size is over 1, so that a smaller request is possible.
    can_shrink: bool
    output_bytes: int
    # The outputs to send, in order, and whether each goes as binary data.
    outputs: dict[str, bool]


class Protocol:
    """Reads the requests to one program, and writes its answers."""

    def __init__(self, name: str, program: Program, max_rows: int) -> None:
        self.name, self._max_rows = name, max_rows
        self._inputs, self._outputs = program.inputs, program.outputs
        self._signature = signature = Signature(program._core)
        for key, (dtype, _) in (*self._inputs.items(), *self._outputs.items()):
            if dtype not in DATATYPES:
                reason = f"{key!r} is {dtype.name}, which the protocol has no datatype for"
                raise DTypeError("serve", f"{reason}; export real and imaginary parts instead")
        self._max_containers = _SPARE_CONTAINERS + 3 * len(self._outputs)
        for shape in signature.inputs.values():
            sizes = [max_rows if size in signature.batch else size for size in shape[:-1]]
            self._max_containers += _FREE_CONTAINERS * any(isinstance(n, str) for n in sizes)
            fixed = [1 if isinstance(size, str) else size for size in sizes]
            self._max_containers += 4 + sum(math.prod(fixed[:axis]) for axis in range(len(shape)))

    def metadata(self) -> dict[str, Any]:
        """Return the model's metadata."""

        def described(specs: Mapping[str, Any]) -> list[dict[str, Any]]:
            return [
                {"name": name, "datatype": DATATYPES[dtype], "shape": _declared(shape)}
                for name, (dtype, shape) in specs.items()
            ]

        inputs, outputs = described(self._inputs), described(self._outputs)
        return {"name": self.name, "platform": "burnish", "inputs": inputs, "outputs": outputs}

    def decode(self, body: bytes, json_length: str | None) -> Inference:
        """Read an inference request. Nothing is allocated for a shape that the data lacks."""
        offset = len(body) if json_length is None else _json_length(json_length, len(body))
        message, where = (
            parse(body[:offset], self._max_containers, _IF_LARGE, _IF_INVALID),
            "the request",
        )
        all_binary = _field(where, _parameters(where, message), "binary_data_output", bool)
        tensors: dict[str, Tensor] = {}
        rows: int | None = None
        for name, entry in _named(message, "input", self._inputs):
            shape = self._shape(name, entry, rows)
            rows = shape[0] if self._has_batch(name) else rows
            tensors[name], offset = self._tensor(name, entry, shape, body, offset)
        if missing := [name for name in self._inputs if name not in tensors]:
            raise Refusal(
                f"expected the inputs {listed(self._inputs)}; {listed(missing)} is missing"
            )
        if offset != len(body):
            raise Refusal(f"the body has {len(body) - offset} bytes that belong to no input")

        outputs = {}
        for name, entry in _named(message, "output", self._outputs):
            at = f"output {name!r}"
            binary = _field(at, _parameters(at, entry), "binary_data", bool)
            outputs[name] = bool(all_binary if binary is None else binary)
        symbols = self._signature.bind({name: x.shape for name, x in tensors.items()}) or {}
        return Inference(
            _field(where, message, "id", str),
            [tensors[name] for name in self._inputs],
            rows or 1,
            any(size.constant > 1 for size in symbols.values()),
            self._signature.output_bytes(symbols),
            outputs or dict.fromkeys(self._outputs, bool(all_binary)),
        )

    def encode(self, request: Inference, results: list[Tensor]) -> tuple[bytes, int | None]:
        """Return the body of the answer, and the length of its JSON if binary data follows."""
        by_name = dict(zip(self._outputs, results, strict=True))
        entries, buffers = [], []
        for name, binary in request.outputs.items():
            x = by_name[name]
            entry: dict[str, Any] = {"name": name, "datatype": DATATYPES[x.dtype], "shape": x.shape}
            if binary:
                buffers.append(x.tobytes())
                entry["parameters"] = {"binary_data_size": len(buffers[-1])}
            else:
                entry["data"] = to_json(x)
            entries.append(entry)
        identity = {} if request.id is None else {"id": request.id}
        text = dumps({"model_name": self.name, **identity, "outputs": entries})
        return b"".join([text, *buffers]), len(text) if buffers else None

    def _has_batch(self, name: str) -> bool:
        return self._signature.has_batch(self._signature.inputs[name])

    def _shape(self, name: str, entry: dict[str, Any], rows: int | None) -> list[int]:
        """Check an input's datatype and shape. `rows` is the batch of those before it."""
        where, (dtype, expected) = f"input {name!r}", self._inputs[name]
        if (datatype := entry.get("datatype")) != DATATYPES[dtype]:
            raise Refusal(f"{where}: expected datatype {DATATYPES[dtype]}, got {quoted(datatype)}")
        shape = entry.get("shape")
        if not (
            isinstance(shape, list)
            and len(shape) == len(expected)
            and all(type(size) is int for size in shape)
            and all(n >= 1 if e is None else n == e for n, e in zip(shape, expected, strict=True))
        ):
            is_batch = self._has_batch(name) and expected.count(None) == 1
            free = "a batch" if is_batch else "a free size"
            note = f", where -1 is {free} of at least 1" * (None in expected)
            raise Refusal(
                f"{where}: expected shape {_declared(expected)}{note}, got {quoted(shape)}"
            )
        # With a fixed size of 0, no data bounds the free ones.
        if 0 in expected and None in expected and math.prod(filter(None, shape)) > _MAX_EMPTY:
            raise Refusal(f"{where}: the shape {quoted(shape)} is too large for an empty tensor")
        if self._has_batch(name):
            if shape[0] > self._max_rows:
                reason = f"expected at most {self._max_rows} rows, got {quoted(shape[0])}"
                raise Refusal(f"{where}: {reason}; send fewer at a time, or raise --max-rows", 413)
            if rows not in (None, shape[0]):
                raise Refusal(f"{where}: expected {rows} rows like the others, got {shape[0]}")
        return shape

    def _tensor(
        self, name: str, entry: dict[str, Any], shape: list[int], body: bytes, offset: int
    ) -> tuple[Tensor, int]:
        """Return an input, and where the next one's binary data starts."""
        where, dtype = f"input {name!r}", self._inputs[name].dtype
        size = _field(where, _parameters(where, entry), "binary_data_size", int)
        data = entry.get("data")
        if (size is None) == (data is None):
            got = "neither" if size is None else "both"
            raise Refusal(f"{where}: expected data or the parameter binary_data_size, got {got}")
        if size is None:
            return from_json(where, data, dtype, shape), offset
        count = math.prod(shape)
        if size != count * dtype.itemsize:
            expected = f"a binary_data_size of {count * dtype.itemsize} for the shape {shape}"
            raise Refusal(f"{where}: expected {expected}, got {quoted(size)}")
        if size > len(body) - offset:
            reason = f"expected {size} bytes of binary data, got {len(body) - offset}"
            raise Refusal(f"{where}: {reason}; they follow the JSON, whose length is {JSON_LENGTH}")
        return _core.frombuffer(body, dtype, count, offset, device="cpu").reshape(
            shape
        ), offset + size


def _json_length(text: str, available: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and 0 < int(text) <= available):
        expected = f"{JSON_LENGTH} to be from 1 to the body's {available} bytes"
        raise Refusal(f"expected {expected}, got {quoted(text)}")
    return int(text)


def _field(where: str, owner: dict[str, Any], key: str, kind: type[_T]) -> _T | None:
    """Return an optional field. Some clients write `null` for one that they leave out."""
    value = owner.get(key)
    if value is not None and type(value) is not kind:
        raise Refusal(f"{where}: expected {key} to be {KINDS[kind]}, got {quoted(value)}")
    return value


def _parameters(where: str, owner: dict[str, Any]) -> dict[str, Any]:
    parameters = _field(where, owner, "parameters", dict) or {}
    for key in _UNSUPPORTED:
        if parameters.get(key):
            raise Refusal(
                f"{where}: this server does not support the parameter {key}; leave it out"
            )
    return parameters


def _named(
    message: dict[str, Any], kind: str, known: Mapping[str, object]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the request's inputs or outputs by name. Each is one of `known`, and comes once."""
    seen = set()
    for entry in _field("the request", message, f"{kind}s", list) or ():
        if not isinstance(entry, dict):
            raise Refusal(f"expected each {kind} to be an object, got {quoted(entry)}")
        name = entry.get("name")
        if not isinstance(name, str) or name not in known:
            raise Refusal(f"no {kind} has the name {quoted(name)}; the model has {listed(known)}")
        if name in seen:
            raise Refusal(f"the {kind} {name!r} is given twice")
        seen.add(name)
        yield name, entry


def _declared(shape: tuple[int | None, ...]) -> list[int]:
    return [-1 if size is None else size for size in shape]
