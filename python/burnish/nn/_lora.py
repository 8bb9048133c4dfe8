"""Low-rank adapters: training a small correction to each linear layer, and folding it in."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, TypeVar

from burnish import _core
from burnish._array.common import cast, tensor, widened
from burnish._base import _arguments
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import ArgumentError, TraceError
from burnish._trees import _names
from burnish.nn import functional
from burnish.nn._common import Maker, settings
from burnish.nn._layers import Linear
from burnish.nn._module import Module
from burnish.nn._parameter import Parameter
from burnish.nn._quantized import layout_of, stored

if TYPE_CHECKING:
    from burnish._core import _TensorLike

__all__ = ["add_lora", "merge_lora"]

_M = TypeVar("_M", bound=Module)


class LoRA(Module):
    """`base(x) + alpha / rank * x @ lora_a.T @ lora_b.T`, in the place of the linear layer `base`.

    Alpha is the buffer `lora_alpha`, so a state dict holds all that the correction depends on.
    """

    lora_alpha: Tensor

    def __init__(
        self,
        base: Linear,
        rank: int,
        alpha: float,
        dropout: float,
        factors: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.training, self.base = base.training, base
        self.rank, self.dropout = rank, dropout
        (outputs, inputs), dtype, device = layout_of(base)
        # Half precision would round small updates away.
        make = Maker("add_lora", device, _core.result_type(dtype, _core.float32))
        if factors is None:
            self.lora_a = make.uniform((rank, inputs), inputs)
            self.lora_b = make.full((outputs, rank), 0.0)
        else:
            self.lora_a, self.lora_b = (Parameter(x.astype(make.dtype).to(device)) for x in factors)
        self.register_buffer("lora_alpha", make.buffer((), alpha))

    def __setstate__(self, state: dict[str, Any]) -> None:
        scale = state.pop("scale", None)
        vars(self).update(state)
        # A pickle may hold a plain `scale` in place of the buffer.
        if scale is not None:
            like = self.lora_a
            alpha = _core.full((), scale * self.rank, like.dtype, device=like.device)
            self.register_buffer("lora_alpha", alpha)

    @property
    def alpha(self) -> float:
        return float(self.lora_alpha.item())

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @scale.setter
    def scale(self, value: float) -> None:
        self.lora_alpha.assign(value * self.rank)

    def forward(self, input: _TensorLike) -> Tensor:
        x = tensor(input, self.lora_a.device)
        y: Tensor = self.base(x)
        x = functional.dropout(cast(x, self.lora_a.dtype), self.dropout, self.training)
        narrow = functional.linear(x, self.lora_a) * (self.lora_alpha / self.rank)
        return y + cast(functional.linear(narrow, self.lora_b), y.dtype)

    def _merge(self) -> None:
        # A new parameter, since the old one may be tied to a layer that has no adapter.
        dtype, change = layout_of(self.base)[1], widened(self.lora_b) @ widened(self.lora_a)
        weight = Parameter(cast(widened(self.base.weight) + self.scale * change, dtype))
        weight._trainable = not self.base._frozen
        self.base.weight = weight
        # The layer is no longer that of the checkpoint, which a later adapter must not name.
        self.base._has_merged = True

    def extra_repr(self) -> str:
        return settings(self, "rank", "alpha", "dropout")


def like_weight(layer: Any) -> Tensor:
    """Return a tensor with the dtype and device of a linear layer that may be adapted or packed."""
    layer = layer.base if isinstance(layer, LoRA) else layer
    like: Tensor = layer._floats if stored(layer) else layer.weight
    return like


def add_lora(
    model: _M,
    rank: int = 8,
    *,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: str | Iterable[str] | None = None,
) -> _M:
    """Freeze `model` and give its linear layers trainable adapters, in place; return `model`.

    An adapter adds `alpha / rank * x @ lora_a.T @ lora_b.T`, which starts as zero; `alpha` defaults
    to `rank`. `targets` are the ends of the layers' dotted names, such as `"q_proj"` or
    `"layers.0.*"`. By default they are all layers, quantized ones too, but for one named `lm_head`.

    >>> model = nn.add_lora(nn.Sequential(nn.Linear(64, 64), nn.ReLU()), rank=2)
    >>> grads = bn.grad(lambda m: m(bn.ones(64)).sum())(model)
    >>> {name: grad.shape for name, grad in grads.items()}
    {'0.lora_a': (2, 64), '0.lora_b': (64, 2)}
    """
    op = "add_lora"
    _check_model(op, model)
    rank = _arguments.integer(op, "rank", rank, low=1)
    alpha = rank if alpha is None else _arguments.real(op, "alpha", alpha)
    dropout = _arguments.real(op, "dropout", dropout, below=1)
    modules = dict(model._walk())
    if any(isinstance(module, LoRA) for module in modules.values()):
        raise ArgumentError(op, "the model has adapters already; fold them in with nn.merge_lora")
    layers = {name: each for name, each in modules.items() if name and isinstance(each, Linear)}
    chosen = _chosen(op, list(layers), [targets] if isinstance(targets, str) else targets)
    distinct = _names.distinct({name: layers[name] for name in chosen}).values()
    adapters = [LoRA(layer, rank, alpha, dropout) for layer in distinct]
    attach_adapters(model.freeze(), adapters)
    return model


def merge_lora(model: _M) -> _M:
    """Fold each adapter into its layer's weight, in place, and return `model`, which stays frozen.

    A quantized layer that had an adapter becomes a float one; `bn.quantize` shrinks it again.

    >>> model = nn.add_lora(nn.Sequential(nn.Linear(4, 4, bias=False)))
    >>> list(model.parameters()), list(nn.merge_lora(model).parameters())
    (['0.lora_a', '0.lora_b', '0.base.weight'], ['0.weight'])
    """
    op = "merge_lora"
    _check_model(op, model)
    if not (adapters := adapters_of(model)):
        raise ArgumentError(op, "the model holds no adapters; pass the one that add_lora was given")
    for adapter in _names.distinct(adapters).values():
        adapter._merge()
    return remove_adapters(model)


def adapters_of(model: Module) -> dict[str, LoRA]:
    """Return the adapters inside `model`, under each of their names."""
    return {name: each for name, each in model._walk() if name and isinstance(each, LoRA)}


def attach_adapters(model: Module, adapters: Iterable[LoRA]) -> None:
    """Put each adapter in the place of its layer."""
    by_layer = {id(adapter.base): adapter for adapter in adapters}
    _replace(model, lambda module: by_layer.get(id(module), module))


def remove_adapters(model: _M) -> _M:
    """Put each adapter's layer back in its place, and return `model`."""
    _replace(model, lambda module: module.base if isinstance(module, LoRA) else module)
    return model


def _check_model(op: str, model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"{op}: model must be an nn.Module, got {type(model).__name__}")
    if _core.in_transform():
        raise TraceError(op, "it replaces layers, so call it outside jit and grad")


def _chosen(op: str, names: list[str], targets: Iterable[str] | None) -> list[str]:
    def matching(target: str) -> list[str]:
        if not isinstance(target, str):
            raise TypeError(f"{op}: a target must be a str, got {type(target).__name__}")
        if found := [name for name in names if fnmatchcase(f".{name}", f"*.{target}")]:
            return found
        ends = listed(dict.fromkeys(name.rpartition(".")[2] for name in names), 12)
        reason = f"no linear layer's name ends in {target!r}; the names end in {ends}"
        raise ArgumentError(op, reason, {"target": target})

    if not names:
        remedy = "put a lone layer in nn.Sequential"
        raise ArgumentError(op, f"expected a model with linear layers inside, got none; {remedy}")
    if targets is None:
        return [name for name in names if name.rpartition(".")[2] != "lm_head"] or names
    if not (wanted := {name for target in targets for name in matching(target)}):
        raise ArgumentError(op, "expected at least one target; leave targets out to adapt all")
    return [name for name in names if name in wanted]


def _replace(model: Module, swap: Callable[[Module], Module]) -> None:
    """Put `swap(module)` wherever `model` holds a module, in lists, tuples and dicts too."""
    seen: set[int] = set()

    def swapped(value: Any) -> Any:
        if isinstance(value, Module):
            return swap(value)
        if isinstance(value, tuple):
            items = [swapped(item) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return getattr(type(value), "_make", tuple)(items)
        elif isinstance(value, dict | list) and id(value) not in seen:
            seen.add(id(value))
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (new := swapped(item)) is not item:
                    value[key] = new
        return value

    for module in list(model.modules()):
        if not isinstance(module, LoRA):
            swapped(vars(module))
