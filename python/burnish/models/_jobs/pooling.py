"""The modules of sentence-transformers, which turn the features of a text's tokens into one row."""

from __future__ import annotations

import functools
import math
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from burnish import _core, nn
from burnish._core import Device, Tensor
from burnish._errors import BurnishError, FormatError
from burnish.models import _safetensors
from burnish.models._config import Reader
from burnish.models._folder import damaged
from burnish.models._jobs.hook import TextBatch
from burnish.models._jobs.recipe import Recipe, settings, unsupported_modules
from burnish.models._layout import CONFIG, WEIGHTS
from burnish.nn._common import blank_parameters

# By their flags in older configs, in the order in which their results are joined.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    kind.__name__: kind for kind in (nn.Tanh, nn.Identity, nn.ReLU, nn.GELU, nn.SiLU, nn.Sigmoid)
}


class Pooling(nn.Module):
    """Pools by each of `modes`, joins the results, and passes them through `layers`."""

    def __init__(
        self, modes: Sequence[str], includes_prompt: bool = True, layers: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__()
        self.modes, self.includes_prompt, self.layers = tuple(modes), includes_prompt, list(layers)

    def forward(self, x: Tensor, batch: TextBatch, skipped: int) -> Tensor:
        """The first `skipped` tokens of each text are its prompt, and do not count."""
        if self.modes == ("cls",) and not skipped:
            pooled = x[:, 0]
        else:
            places = _core.arange(x.shape[1], device=x.device)
            counts = _core.broadcast_to(places >= skipped, x.shape[:2])
            counts = counts if batch.mask is None else counts & batch.mask
            pooled = _core.concat([_pooled(mode, x, counts, places) for mode in self.modes], -1)
        for layer in self.layers:
            pooled = layer(pooled)
        return pooled


def _pooled(mode: str, x: Tensor, counts: Tensor, places: Tensor) -> Tensor:
    if mode == "max":
        return _core.where(counts[..., None], x, -math.inf).max(1)
    if mode in ("cls", "lasttoken"):
        ranks = counts * (places + 1) if mode == "lasttoken" else counts.astype(places.dtype)
        chosen = places == ranks.argmax(1)[:, None]
        counts = chosen & counts if mode == "lasttoken" else chosen
    weights = (counts * (places + 1) if mode == "weightedmean" else counts).astype(x.dtype)
    total = _core.maximum(weights.sum(1, keepdims=True), 1e-9)
    summed = (x * weights[..., None]).sum(1)
    return summed / (_core.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)


class Dense(nn.Module):
    def __init__(self, read: Reader) -> None:
        super().__init__()
        before, after = read.size("in_features"), read.size("out_features")
        self.linear = nn.Linear(before, after, read.flag("bias", True))
        name = str(read.get("activation_function", "torch.nn.Tanh"))
        if not name.startswith("torch.nn.") or name.rpartition(".")[2] not in _ACTIVATIONS:
            raise read.unsupported("activation_function", f"one of {', '.join(_ACTIVATIONS)}")
        self.activation = _ACTIVATIONS[name.rpartition(".")[2]]()
        self.residual: nn.Module | None = None
        if read.flag("use_residual", False):
            self.residual = nn.Identity() if before == after else nn.Linear(before, after, False)

    def forward(self, x: Tensor) -> Any:
        y = self.activation(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, 2, -1)


_LAYERS: dict[str, Callable[[Reader], nn.Module]] = {
    "Dense": Dense,
    "LayerNorm": lambda read: nn.Sequential({"norm": nn.LayerNorm(read.size("dimension"))}),
    "Normalize": lambda _: Normalize(),
    "Dropout": lambda _: nn.Identity(),
}
_BUILT: weakref.WeakKeyDictionary[Recipe, dict[str, Pooling]] = weakref.WeakKeyDictionary()


def pooling_of(op: str, model: Any, recipe: Recipe, device: Device) -> Pooling:
    """Return the recipe's modules. With no recipe, they are what sentence-transformers assumes."""
    if recipe.kind is None:
        architecture = str((model.config.source.get("architectures") or [""])[0])
        return _plain("lasttoken" if architecture.endswith("ForCausalLM") else "mean")
    built = _BUILT.setdefault(recipe, {})
    if (key := str(device)) not in built:
        built[key] = _read(op, model, recipe).to(device)
    return built[key]


@functools.cache
def _plain(mode: str) -> Pooling:
    return Pooling([mode])


def _read(op: str, model: Any, recipe: Recipe) -> Pooling:
    names = [name for name, _ in recipe.modules]
    if names[:1] != ["Pooling"] or not _LAYERS.keys() >= set(names[1:]):
        expected = f"Pooling after the model, and then only {', '.join(_LAYERS)}"
        raise unsupported_modules(op, recipe.modules, expected)
    if model._side_file(file := f"{recipe.modules[0][1]}/{CONFIG}") is None:
        raise _lacking(op, file)
    read = settings(op, model, file)
    flagged = [mode for key, mode in _MODES.items() if read.flag(f"pooling_mode_{key}", False)]
    modes = read.get("pooling_mode", flagged or "mean")
    modes = modes if isinstance(modes, list) else [modes]
    if not (modes and all(mode in _MODES.values() for mode in modes)):
        raise read.unsupported("pooling_mode", f"some of {', '.join(_MODES.values())}")
    layers = [_layer(op, model, name, folder) for name, folder in recipe.modules[1:]]
    return Pooling(modes, read.flag("include_prompt", True), layers)


def _layer(op: str, model: Any, name: str, folder: str) -> nn.Module:
    read = settings(op, model, f"{folder}/{CONFIG}")
    for key in ("module_input_name", "module_output_name"):
        read.one_of(key, "sentence_embedding")
    with blank_parameters(_core.float32):
        layer = _LAYERS[name](read)
    if not layer.parameters():
        return layer
    if (data := model._side_file(file := f"{folder}/{WEIGHTS}")) is None:
        raise _lacking(op, file)
    # The core reads only files, and the checkpoint's own may be gone by now.
    with tempfile.TemporaryDirectory() as scratch:
        Path(path := os.path.join(scratch, WEIGHTS)).write_bytes(data)
        try:
            layer.load_state_dict(_safetensors.read(op, path, mapped=False)[0])
        except BurnishError as error:
            why = error.reason.replace(path, "it").partition(";")[0]
            raise damaged(op, Path(model._origin.name or "", file), why) from error
    return layer


def _lacking(op: str, file: str) -> FormatError:
    remedy = "fetch the whole model, or save it again with sentence-transformers"
    return FormatError(op, f"the checkpoint lacks {file}, which it needs; {remedy}", {"path": file})
