"""Which tensors an optimizer trains, which group each is in, and which gradient is whose."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from burnish import _core
from burnish._base import _arguments
from burnish._base._arguments import listed
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError, ShapeError
from burnish._grads import Grads
from burnish._trees import _names
from burnish._trees._tree import Place
from burnish.nn._module import Module
from burnish.optim._schedules import Curve

_SETTINGS = ("lr_scale", "weight_decay")


def is_trainable(tensor: Tensor) -> bool:
    """Only a `Parameter` can be frozen; a plain tensor given to an optimizer is always trained."""
    return getattr(tensor, "_trainable", True)


def find_parameters(op: str, source: object) -> dict[str, Tensor]:
    """Name the tensors of a module, or of containers of modules and tensors, tied ones included."""
    if isinstance(source, int | float | Curve):
        raise TypeError(
            f"{op}: expected modules or tensors, got a learning rate; write {op}(model, lr=...)"
        )
    found = _names.by_name(op, _tensors_in(op, source))
    if not found:
        raise ArgumentError(op, f"found no parameters to train in the {type(source).__name__}")
    for name, tensor in found.items():
        if tensor.dtype.kind != "f":
            raise DTypeError(
                op,
                f"expected floats to train, got {tensor.dtype.name} for {name!r}",
                {"name": name, "dtype": tensor.dtype},
            )
    return found


def _tensors_in(op: str, source: object) -> Iterator[tuple[str, Tensor]]:
    for name, leaf in _names.named_leaves(_as_container(source)):
        if isinstance(leaf, Module):
            yield from ((_names.join(name, key), p) for key, p in leaf._tied_parameters().items())
        elif isinstance(leaf, Tensor):
            yield name, leaf
        elif leaf is not None:
            hint = "; parameters() is a dict, so pass it whole" if isinstance(leaf, str) else ""
            if isinstance(leaf, int | float):
                hint = "; settings for some parameters go in groups=[...]"
            raise TypeError(f"{op}: expected modules or tensors, got {type(leaf).__name__}{hint}")


def _as_container(source: object) -> object:
    """Turn a lone item, a generator or a dict view into a list. A lone module has no prefix."""
    if isinstance(source, Module | dict):
        return source
    if isinstance(source, Tensor | np.ndarray | str) or not isinstance(source, Iterable):
        return [source]
    return list(source)


def resolve_groups(
    op: str, groups: Iterable[Mapping[str, Any]], named: dict[str, Tensor]
) -> dict[str, dict[str, float]]:
    """Return the settings that groups give to parameters, by each parameter's first name."""
    if isinstance(groups, Mapping):
        raise TypeError(f"{op}: groups must be a list of dicts, got one dict; put it in a list")
    first_name = {id(p): name for name, p in _names.distinct(named).items()}
    settings: dict[str, dict[str, float]] = {}
    for group in groups:
        if not isinstance(group, Mapping):
            raise TypeError(f"{op}: a group must be a dict, got {type(group).__name__}")
        if "params" not in group or not set(group) <= {"params", *_SETTINGS}:
            raise ArgumentError(
                op,
                f"a group has 'params' and any of {listed(_SETTINGS)}, got {listed(group)}",
                {"keys": list(group)},
            )
        values = {key: _arguments.real(op, key, group[key]) for key in _SETTINGS if key in group}
        for member in _members(op, group["params"], named):
            if id(member) not in first_name:
                raise ArgumentError(
                    op, f"a group holds a tensor of shape {member.shape} that is not being trained"
                )
            name = first_name[id(member)]
            for key, value in values.items():
                earlier = settings.setdefault(name, {}).setdefault(key, value)
                if earlier != value:
                    raise ArgumentError(
                        op,
                        f"two groups give {name!r} a {key}, {earlier} and {value}; "
                        "leave it out of one",
                        {"name": name, key: [earlier, value]},
                    )
    return settings


def _members(op: str, selector: object, named: dict[str, Tensor]) -> Iterator[Tensor]:
    if callable(selector) and not isinstance(selector, Module):
        yield from (p for name, p in named.items() if selector(name, p))
        return
    for _, leaf in _names.named_leaves(_as_container(selector)):
        if not isinstance(leaf, str):
            yield from (p for _, p in _tensors_in(op, leaf))
        elif leaf in named:
            yield named[leaf]
        else:
            raise ArgumentError(
                op,
                f"a group names {leaf!r}, but the parameters are {listed(named)}",
                {"name": leaf},
            )


def modules_in(source: object) -> dict[str, Module]:
    """Return the modules among an optimizer's `params`, by name."""
    leaves = _names.named_leaves(source)
    return {name: leaf for name, leaf in leaves if isinstance(leaf, Module)}


def refuse_new_parameters(op: str, names: list[str]) -> None:
    """Raise if a model has gained these trainable parameters since its optimizer was made."""
    if names:
        raise ArgumentError(
            op,
            f"the model has gained {listed(names)} since the optimizer was made, which would never "
            "be trained; make the optimizer after changing the model, or to leave them out, freeze "
            "them or give the optimizer only its own parameters",
            {"names": names},
        )


class Matched(NamedTuple):
    gradients: dict[str, Tensor]
    # For those of them that the loss may not have reached, whether it has.
    flags: dict[str, Tensor]
    # The keys of the handles that a `Grads` has gradients for, and the optimizer lacks.
    others: set[int]


# A gradient, and any `Grads` that holds it with its name there.
_Entry: TypeAlias = tuple[Any, Grads | None, Any]


def match_gradients(grads: object, params: dict[str, Tensor]) -> Matched:
    """Find each trainable parameter's gradient, if reached: by handle in a `Grads`, or by name."""
    holders, by_name = ([grads], {}) if type(grads) is Grads and grads._names else _sorted(grads)
    if unknown := [name for name in by_name if name not in params]:
        reason = f"got gradients named {listed(unknown)}, but the parameters are {listed(params)}"
        if isinstance(grads, tuple) and len(grads) == 2 and holders:
            reason += "; value_and_grad and has_aux give a pair, so pass only its gradients"
        raise ArgumentError("update", reason, {"unexpected": unknown})
    by_handle: dict[int, list[_Entry]] = {}
    for each in holders:
        held = dict(each.items())
        for key, label in each._names.items():
            if label in held:
                by_handle.setdefault(key, []).append((held[label], each, label))
    found, missing = [], []
    for name, p in params.items():
        given = by_handle.pop(_core.gradient_key(p), None)
        if not is_trainable(p):
            continue
        if given and len(given) > 1 and any(other[0] is not given[0][0] for other in given):
            raise ArgumentError(
                "update",
                f"got {len(given)} gradients for {name!r}; add them up with bn.tree.map",
                {"name": name},
            )
        entry = given[0] if given else by_name.get(name)
        if entry is None or entry[0] is None:
            missing.append(name)
        else:
            found.append((name, p, entry))
    if missing:
        raise ArgumentError(
            "update",
            f"no gradient for {listed(missing)}; differentiate the model that this optimizer "
            "was given, and freeze what should not be trained",
            {"missing": missing},
        )
    gradients, flags = {}, {}
    for name, p, (leaf, holder, label) in found:
        gradient = _checked(name, leaf, p)
        if holder is None or holder._marks:
            if (reached := Place(leaf, holder, label).reached()) is False:
                continue
            if isinstance(reached, Tensor):
                flags[name] = reached
        gradients[name] = gradient
    return Matched(gradients, flags, set(by_handle))


def _sorted(grads: object) -> tuple[list[Grads], dict[str, _Entry]]:
    """Return each `Grads` that knows its parameters, and the other gradients by name."""
    if not isinstance(grads, dict | list | tuple | Tensor | np.ndarray):
        raise TypeError(f"update: expected gradients from bn.grad, got {type(grads).__name__}")
    holders: list[Grads] = []
    by_name: dict[str, _Entry] = {}
    for path, leaf in _names.named_leaves(_as_container(grads), stop=(Grads,)):
        if not isinstance(leaf, Grads):
            by_name[path] = leaf, None, None
        elif leaf._names:
            holders.append(leaf)
        else:
            by_name |= {_names.join(path, k): (g, leaf, k) for k, g in leaf.items()}
    return holders, {name: entry for name, entry in by_name.items() if entry[0] is not None}


def _checked(name: str, grad: object, param: Tensor) -> Tensor:
    if not isinstance(grad, Tensor):
        grad = _core.asarray(grad, device=param.device)
    if grad.shape != param.shape:
        raise ShapeError(
            "update",
            f"expected a gradient of shape {param.shape} for {name!r}, got {grad.shape}",
            {"name": name, "expected": param.shape, "got": grad.shape},
        )
    if grad.dtype.kind != "f":
        raise DTypeError(
            "update",
            f"expected a float gradient for {name!r}, got {grad.dtype.name}",
            {"name": name, "dtype": grad.dtype},
        )
    return grad
