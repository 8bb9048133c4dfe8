"""Loading a state dict into live handles: check everything, then write everything."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from burnish import _core
from burnish._array.exchange import from_dlpack
from burnish._base._arguments import listed
from burnish._core import DType, Tensor
from burnish._errors import DTypeError, FormatError, ShapeError, TraceError

_OP = "load_state_dict"
# The handles that have been loaded into, by id.
_loaded: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


class IncompatibleKeys(NamedTuple):
    """The names that a state dict lacks, and those it holds that the module does not."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_into(
    handles: dict[str, Tensor], state: Mapping[str, Any], strict: bool
) -> IncompatibleKeys:
    """Assign `state` to the handles of the same names. Several names may share one handle."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"{_OP}: expected a dict, got {type(state).__name__}; "
            "pass what state_dict() or bn.load(path) returns"
        )
    given = {id(handle) for name, handle in handles.items() if name in state}
    given |= {id(handle) for name, handle in handles.items() if may_lack(state, name)}
    keys = IncompatibleKeys(
        missing_keys=[name for name, handle in handles.items() if id(handle) not in given],
        unexpected_keys=[name for name in state if name not in handles],
    )
    if strict and any(keys):
        raise FormatError(
            _OP,
            f"{describe_keys(keys)}; pass strict=False to load only the names that match",
            keys._asdict(),
        )
    if adapters := [name for name in keys.unexpected_keys if ".lora_" in str(name)]:
        remedy = "call nn.add_lora first, or for PEFT's files use bn.models.load_adapter"
        reason = f"no layer takes the adapter weights {listed(adapters, 4)}; {remedy}"
        raise FormatError(_OP, reason, keys._asdict())
    if state and not given:
        reason = f"no name matches, so nothing would be loaded: {describe_keys(keys)}"
        raise FormatError(_OP, reason, keys._asdict())

    chosen: dict[int, tuple[str, Tensor]] = {}
    for name, handle in handles.items():
        if name not in state:
            continue
        value = conform(name, state[name], handle)
        first_name, first = chosen.setdefault(id(handle), (name, value))
        if first is not value and not _same(first, value):
            raise FormatError(
                _OP,
                f"{first_name!r} and {name!r} are one tied tensor, but their values differ; "
                "remove one of the two from the state dict",
                {"names": [first_name, name]},
            )
    _core.assign_all(
        [handles[name] for name, _ in chosen.values()], [value for _, value in chosen.values()]
    )
    if not _core.is_tracing():
        _loaded.update({key: handles[name] for key, (name, _) in chosen.items()})
    return keys


def was_loaded(handle: Tensor) -> bool:
    """Tell whether a state dict has replaced the value that a tensor was made with."""
    return id(handle) in _loaded


def _same(a: Tensor, b: Tensor) -> bool:
    return _core.same_value(a, b) or a.tobytes() == b.tobytes()


def may_lack(state: Mapping[str, Any], name: str) -> bool:
    """Tell whether `name` is an adapter's alpha, which stays as it is if only its factors come."""
    layer, _, key = name.rpartition(".")
    return key == "lora_alpha" and name not in state and f"{layer}.lora_a" in state


def describe_keys(keys: IncompatibleKeys) -> str:
    """Say which names are missing and which are unexpected."""
    kinds = zip(("missing", "unexpected"), keys, strict=True)
    return "; ".join(f"{kind} {listed(names)}" for kind, names in kinds if names)


def conform(name: str, value: Any, like: Tensor) -> Tensor:
    """Return a snapshot of the entry `name` with the dtype and device of `like`."""
    if not (hasattr(value, "__array__") or isinstance(value, int | float | list)):
        raise FormatError(
            _OP, f"expected a tensor for {name!r}, got {type(value).__name__}", {"name": name}
        )
    if isinstance(value, Tensor):
        tensor = value
    elif hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        # NumPy has no way to take PyTorch's bfloat16.
        tensor = from_dlpack(value, device="cpu", copy=True)
    else:
        tensor = _core.asarray(value, device="cpu")
    if tensor.shape != like.shape:
        raise ShapeError(
            _OP,
            f"expected shape {like.shape} for {name!r}, got {tensor.shape}",
            {"name": name, "expected": like.shape, "got": tensor.shape},
        )
    # Integers in place of weights are quantized or mislabelled, and floats in place of
    # integers would be truncated.
    if (tensor.dtype.kind == "f") != (like.dtype.kind == "f"):
        raise DTypeError(
            _OP,
            f"expected {like.dtype.name} for {name!r}, got {tensor.dtype.name}; "
            "convert it with astype if that is intended",
            {"name": name, "expected": like.dtype, "got": tensor.dtype},
        )
    # A device that lacks the entry's own dtype gets it once it is converted.
    if _core.supports(like.device, tensor.dtype):
        tensor = tensor.to(like.device)
    return converted(_OP, name, tensor, like.dtype).to(like.device)


def converted(op: str, name: str, value: Tensor, dtype: DType) -> Tensor:
    """Return the entry `name` as `dtype`, whose range must hold each of its finite numbers."""
    result = _core.asarray(value, dtype)
    if dtype.kind == "c" or _core.result_type(value.dtype, dtype) == dtype:
        return result
    if dtype.kind == "f":
        fits = ~(_core.isinf(result) & _core.isfinite(value)).any()
    else:
        fits = ((result.astype(value.dtype) == value) & ((result < 0) == (value < 0))).all()
    try:
        if fits:
            return result
    except TraceError:
        zero = _core.require(op, fits, "a value is beyond the range of its new dtype")
        return result - zero.astype(dtype)
    largest = _core.where(_core.isfinite(value), abs(value), 0).max().item()
    raise DTypeError(
        op,
        f"{name!r} holds values of up to {largest:g}, beyond the range of {dtype.name}; use a "
        "dtype of a wider range" + ", such as bfloat16" * (dtype == _core.float16),
        {"name": name, "dtype": dtype},
    )
