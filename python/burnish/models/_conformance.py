"""Checking that a model computes what one built from its config would, before it is saved."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from burnish import nn
from burnish._errors import ArgumentError
from burnish.models._family import built_from
from burnish.models._pretrained import Pretrained

# These change nothing in evaluation mode.
_TRAINING_SETTINGS = ("training", "dropout", "momentum", "padding_idx")
_IDLE = (nn.Dropout, nn.Identity)
_METHODS = ("forward", "features", "logits", "pool")


def undescribed(why: str, details: dict[str, Any] | None = None) -> ArgumentError:
    reason = f"the model's layers no longer follow from its config, so save it with bn.save: {why}"
    return ArgumentError("save", reason, details)


def check_layers(model: Pretrained, blank: Pretrained) -> None:
    """Raise unless `model` has the kinds of layers that `blank` has, with the same settings."""
    stated = built_from(model.config.source).config
    for field in dataclasses.fields(stated):
        now, then = getattr(model.config, field.name), getattr(stated, field.name)
        if now != then and field.name not in ("_json", "classes"):
            raise undescribed(f"config.{field.name} is {now!r}, and config.source gives {then!r}")

    model._fit_blank(blank)
    ours, theirs = dict(_layers(model)), dict(_layers(blank))
    for name in ours | theirs:
        layer, expected, where = ours.get(name), theirs.get(name), name or "the model"
        if layer is None or expected is None or _methods(layer) != _methods(expected):
            got, wanted = (
                type(x).__name__ if x is not None else "nothing" for x in (layer, expected)
            )
            why = f"expected {wanted} as {where}, got {got}"
            raise undescribed(why + " with code of its own" * (got == wanted), {"name": name})
        for key, value in vars(expected).items():
            is_setting = isinstance(value, int | float | str | tuple) and key[0] != "_"
            if is_setting and key not in _TRAINING_SETTINGS and getattr(layer, key, None) != value:
                why = f"expected {where}.{key} to be {value!r}, got {getattr(layer, key, None)!r}"
                raise undescribed(why, {"name": name})


def _layers(model: Pretrained) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that compute anything, by names that ignore how a head is nested."""
    for name, layer in model._walk():
        in_head = name.partition(".")[0] == "classifier"
        if not (type(layer) in _IDLE or (in_head and type(layer) is nn.Sequential)):
            yield model._published_name(name) if in_head else name, layer


def _methods(layer: nn.Module) -> list[object]:
    # A quantized layer has a class of its own, which computes what its plain one does.
    kind = getattr(layer, "_plain", type(layer))
    return [vars(layer).get(name, getattr(kind, name, None)) for name in _METHODS]
