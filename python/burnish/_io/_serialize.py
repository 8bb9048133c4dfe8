"""`save` and `load`: nested dicts of tensors and plain values, in a safetensors file.

Tensors are stored under their dotted paths, so any safetensors reader can use them. The nesting
and the other values are JSON in the file's metadata. `docs/files.md` specifies the format.
"""

import copy
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from burnish import _core
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, FormatError
from burnish._io import _safetensors
from burnish._io._files import file_name
from burnish._trees import _names, _tree
from burnish._trees._state_dict import schemas_of, with_schemas
from burnish.nn._module import Module
from burnish.optim._optimizer import Optimizer

__all__ = ["load", "save"]

# Version 1 has no checksum.
_VERSION = 2
_VERSION_KEY = "burnish.version"
_TREE_KEY = "burnish.tree"
# Well within what Python can recurse over, so that whatever is saved can be loaded.
_MAX_DEPTH = 64


def save(path: str | os.PathLike[str], model_or_dict: Module | Mapping[Any, Any]) -> None:
    """Write a module's state dict, or any dict, to a safetensors file, atomically.

    A dict may nest dicts, lists and tuples of tensors, arrays, numbers, strings and `None`; a
    module or optimizer in it stands for its `state_dict()`. If the save fails, a file already at
    `path` is left whole. Unlike in `torch.save`, the path comes first.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     bn.save(f"{folder}/run.safetensors", {"model": nn.Linear(2, 1), "epoch": 3})
    ...     run = bn.load(f"{folder}/run.safetensors")
    >>> list(run["model"]), run["epoch"]
    (['weight', 'bias'], 3)
    """
    write(as_path("save", path), model_or_dict)


def write(path: str, model_or_dict: object, notes: Mapping[str, str] | None = None) -> str:
    """Do `save`, with `notes` among the file's metadata, and return its checksum."""
    import json

    if not isinstance(model_or_dict, Module | Optimizer | Mapping):
        raise TypeError(
            f"save: expected a module or a dict, got {type(model_or_dict).__name__}; "
            "put it in a dict"
        )
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(
        _encode(model_or_dict, "", tensors, 0, _Instant(model_or_dict)), separators=(",", ":")
    )
    metadata = {_VERSION_KEY: str(_VERSION), _TREE_KEY: tree, **(notes or {})}
    return _safetensors.write("save", path, tensors, metadata)


def load(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Read a file written by `save`, or any safetensors file, as a dict. No code is run.

    Arrays come back as tensors, on the default device. Pass a model's dict to `load_state_dict`.
    A file whose checksum does not match raises `FormatError`.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     bn.save(f"{folder}/x.safetensors", {"x": np.arange(3)})
    ...     bn.load(f"{folder}/x.safetensors")["x"].tolist()
    [0, 1, 2]
    """
    import json

    path = as_path("load", path)
    tensors, metadata = _core.read_safetensors(path)
    version = metadata.get(_VERSION_KEY)
    if version not in (None, "1", str(_VERSION)):
        raise FormatError(
            "load",
            f"{path} has format version {version}, and this release reads up to {_VERSION}; "
            "upgrade Burnish",
            {"path": path, "version": version},
        )
    _safetensors.verify("load", path, tensors, metadata, required=version == str(_VERSION))
    if version is None:
        return tensors
    try:
        result = _decode(json.loads(metadata.get(_TREE_KEY, "null")), tensors)
        if not isinstance(result, dict):
            raise ValueError("it does not describe a dict")
        if tensors:
            raise ValueError(f"it leaves out the tensors {listed(tensors)}")
    except (ValueError, RecursionError) as error:
        raise FormatError(
            "load", f"the {_TREE_KEY} metadata of {path} is damaged: {error}", {"path": path}
        ) from error
    return result


def as_path(op: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{op}: the first argument must be a path, got {type(path).__name__}")
    return file_name(op, path)


class _Instant:
    """The tensors in a tree as they are at one moment, whatever another thread's step assigns."""

    def __init__(self, root: object) -> None:
        handles: dict[int, Tensor] = {}
        for _, leaf in _names.named_leaves(root):
            if isinstance(leaf, Tensor):
                handles[id(leaf)] = leaf
            elif isinstance(leaf, Module | Optimizer):
                held = leaf._saved("save") if isinstance(leaf, Module) else vars(leaf)
                handles |= {id(x): x for _, x in _names.named_leaves(held) if isinstance(x, Tensor)}
        # Holding them keeps their ids from being used again.
        self._handles = handles
        self._copies = dict(zip(handles, _core.copy_all(list(handles.values())), strict=True))

    def of(self, value: Any) -> Any:
        """Return the copy of a tensor, and anything else as it is."""
        return self._copies.get(id(value), value)

    def state_dict(self, owner: Module | Optimizer) -> dict[str, Any]:
        if isinstance(owner, Optimizer):
            twin = copy.copy(owner)
            vars(twin).update(_tree.map_leaves("save", self.of, vars(twin)))
            return twin.state_dict()
        state = owner.state_dict()
        if type(owner).state_dict is Module.state_dict:
            state.update({name: self.of(x) for name, x in owner._saved("save").items()})
        return state


def _encode(
    value: object, name: str, tensors: dict[str, Tensor], depth: int, instant: _Instant
) -> object:
    """Return the JSON for `value`, moving its tensors into `tensors`."""
    if depth > _MAX_DEPTH:
        raise ArgumentError(
            "save", f"{name[:40]!r}... contains itself, or nests over {_MAX_DEPTH} levels deep"
        )
    if isinstance(value, Module | Optimizer):
        value = instant.state_dict(value)
    elif isinstance(value, np.generic):
        value = value.item()

    if isinstance(value, Tensor | np.ndarray):
        # {"a.b": x} and {"a": {"b": y}} have the same path, and safetensors reserves one name.
        while name in tensors or name == "__metadata__":
            name += "~"
        tensors[name] = instant.of(value) if isinstance(value, Tensor) else _as_tensor(value, name)
        return {"tensor": name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value

    def inner(key: object, item: object) -> object:
        return _encode(item, _names.join(name, key), tensors, depth + 1, instant)

    if isinstance(value, Mapping):
        node = {"dict": [[_key(key, name), inner(key, item)] for key, item in value.items()]}
        return {**node, "schemas": schemas} if (schemas := schemas_of(value)) else node
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [inner(i, item) for i, item in enumerate(value)]}
    raise TypeError(
        f"save: cannot store {name!r} of type {type(value).__module__}.{type(value).__name__}; "
        "a file holds tensors, arrays, numbers, strings, None, and dicts, lists and tuples of them"
    )


def _as_tensor(array: object, name: str) -> Tensor:
    try:
        return _core.asarray(array, device="cpu")
    except DTypeError as error:
        raise DTypeError("save", f"cannot store {name!r}: {error.reason}", {"name": name}) from None


def _key(key: object, name: str) -> str | int:
    if isinstance(key, np.generic):
        key = key.item()
    if not isinstance(key, str | int):
        where = f" in {name!r}" if name else ""
        raise TypeError(f"save: keys must be strings or ints, got {type(key).__name__}{where}")
    return key


def _decode(node: object, tensors: dict[str, Tensor]) -> object:
    """Undo `_encode`, taking each tensor out of `tensors`. Damage raises `ValueError`."""
    match node:
        case None | int() | float() | str():
            return node
        case {"tensor": str(name)}:
            if name not in tensors:
                raise ValueError(f"the file lacks the tensor {name!r}")
            return tensors.pop(name)
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case {"list": list(items)}:
            return [_decode(item, tensors) for item in items]
        case {"tuple": list(items)}:
            return tuple(_decode(item, tensors) for item in items)
        case {"dict": list(pairs), **rest} if all(map(_is_pair, pairs)):
            schemas = rest.get("schemas", {})
            if isinstance(schemas, dict) and all(isinstance(x, str) for x in schemas.values()):
                return with_schemas({key: _decode(item, tensors) for key, item in pairs}, schemas)
    raise ValueError(f"unknown entry {str(node)[:60]}")


def _is_pair(pair: object) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str | int)
