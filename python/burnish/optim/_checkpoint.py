"""The layout of an optimizer's state dict.

    {"version": 3, "step": 3, "lr": 0.001, "lr_scale": 1.0,
     "state": {"weight": {"step": 3, "exp_avg": ...}}}

"lr" is a number, a schedule as in `{"cosine": arguments}`, or `None` for a function that cannot be
saved. "lr_scale" multiplies it. Every parameter has an entry in "state"; one that has always been
frozen has no slots in it. That of a 16-bit parameter also has "master", its float32 copy.

Version 2 has no "master", which then starts from the parameter. Version 1 has neither "version"
nor "lr_scale" either.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from burnish import _core
from burnish._base import _arguments
from burnish._core import Tensor
from burnish._errors import ArgumentError, FormatError
from burnish.nn._loading import IncompatibleKeys, conform, describe_keys
from burnish.optim import _schedules
from burnish.optim._schedules import Curve

_OP = "load_state_dict"
_VERSION = 3
_MASTER = "master"


class Checkpoint(NamedTuple):
    step: int
    lr: float | Curve | None
    lr_scale: float
    counts: dict[str, int]
    slots: dict[str, tuple[Tensor, ...]]


def encode(checkpoint: Checkpoint, slot_names: tuple[str, ...]) -> dict[str, Any]:
    """Lay a checkpoint out as a state dict."""
    step, lr, lr_scale, counts, slots = checkpoint
    state: dict[str, dict[str, Any]] = {name: {"step": count} for name, count in counts.items()}
    for name, tensors in slots.items():
        state[name].update(zip((*slot_names, _MASTER), tensors, strict=False))
    return {
        "version": _VERSION,
        "step": step,
        "lr": {lr._kind: _schedules.arguments(lr)} if isinstance(lr, Curve) else lr,
        "lr_scale": lr_scale,
        "state": state,
    }


def decode(
    state_dict: Mapping[str, Any],
    blanks: Mapping[str, Callable[[], Tensor]],
    slot_names: tuple[str, ...],
) -> Checkpoint:
    """Check a state dict against an optimizer. `blanks` makes an empty slot for each parameter."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"{_OP}: expected a dict, got {type(state_dict).__name__}")
    if "version" not in state_dict:
        state_dict = {"version": 2, "lr_scale": 1.0, **state_dict}
    if (version := state_dict["version"]) not in (2, _VERSION):
        reason = f"expected at most version {_VERSION} of an optimizer's state, got {version!r}"
        raise FormatError(_OP, f"{reason}; upgrade Burnish", {"version": version})
    _expect_keys("the state dict", state_dict, ("version", "step", "lr", "lr_scale", "state"))
    _expect_keys("'state'", state_dict["state"], blanks)
    counts, slots = {}, {}
    for name, blank in blanks.items():
        entry = state_dict["state"][name]
        if isinstance(entry, Mapping) and set(entry) == {"step"} and entry["step"] == 0:
            counts[name] = 0
            continue
        keys = (*slot_names, *[_MASTER] * (isinstance(entry, Mapping) and _MASTER in entry))
        _expect_keys(f"the state of {name!r}", entry, ("step", *keys))
        counts[name] = _count(f"{name}.step", entry["step"])
        slots[name] = tuple(
            _core.stop_gradient(conform(f"{name}.{key}", entry[key], blank())) for key in keys
        )
    step, lr = _count("step", state_dict["step"]), _rate(state_dict["lr"])
    return Checkpoint(step, lr, _scale(state_dict["lr_scale"]), counts, slots)


def _expect_keys(what: str, found: object, expected: Collection[str]) -> None:
    if not isinstance(found, Mapping):
        raise FormatError(_OP, f"{what} must be a dict, got {type(found).__name__}")
    keys = IncompatibleKeys(
        missing_keys=[key for key in expected if key not in found],
        unexpected_keys=[key for key in found if key not in expected],
    )
    if any(keys):
        raise FormatError(
            _OP,
            f"{what} does not fit this optimizer: {describe_keys(keys)}; load it into the "
            "same kind of optimizer, over the same model",
            keys._asdict(),
        )


def _count(name: str, value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise FormatError(_OP, f"{name!r} must count updates, got {value!r}", {"name": name})
    return value


def _scale(saved: object) -> float:
    try:
        return _arguments.real(_OP, "lr_scale", saved)
    except (TypeError, ArgumentError) as error:
        reason = f"'lr_scale' must be a number of at least 0, got {saved!r}"
        raise FormatError(_OP, reason, {"lr_scale": saved}) from error


def _rate(saved: Any) -> float | Curve | None:
    try:
        if isinstance(saved, Mapping):
            [(kind, arguments)] = saved.items()
            return _schedules.BY_NAME[kind](**arguments)
        return None if saved is None else _arguments.real(_OP, "lr", saved)
    except (KeyError, TypeError, ValueError) as error:
        raise FormatError(
            _OP, f"'lr' must be a rate or a saved schedule, got {saved!r}", {"lr": saved}
        ) from error
