"""The base class of layers and models."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from burnish import _core
from burnish._base import _hints
from burnish._core import Tensor
from burnish._errors import ArgumentError, DTypeError
from burnish._trees import _names
from burnish._trees._state_dict import schemas_of, with_schemas
from burnish.nn import _closures, _summary, _training_flag
from burnish.nn._loading import IncompatibleKeys, converted, load_into
from burnish.nn._members import Members
from burnish.nn._parameter import Parameter

if TYPE_CHECKING:
    from burnish._core import _DeviceLike, _DTypeLike, _TensorLike

__all__ = ["Module"]


class Module:
    """A layer or a model: subclass it, set attributes and write `forward`.

    Attributes that are parameters or modules are found, also inside containers, transforms,
    functions and other objects, so a `ModuleList` is seldom needed. Calling `super().__init__()`
    is optional.

    >>> class Residual(nn.Module):
    ...     def __init__(self, width):
    ...         self.layers = [nn.Linear(width, width, bias=False) for _ in range(2)]
    ...     def forward(self, x):
    ...         return x + self.layers[1](bn.relu(self.layers[0](x)))
    >>> model = Residual(4)
    >>> list(model.parameters()), model(bn.ones((5, 4))).shape
    (['layers.0.weight', 'layers.1.weight'], (5, 4))
    """

    training: bool = _training_flag.flag
    _is_tree_leaf = True
    # Layers with running statistics leave them alone while this is set.
    _frozen: bool = False
    # The attributes that are buffers, and whether each is saved.
    _buffers: Mapping[str, bool] = MappingProxyType({})
    # The columns, categories and labels that `fit` has seen, as JSON.
    _schema: str | None = None

    def __init__(self) -> None:
        # With the flag always present, `eval()` then `train()` leads back to the first trace.
        self.training = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. Subclasses define this; callers call the module itself."""
        raise TypeError(f"{type(self).__name__} cannot be called: it defines no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self.forward(*args, **kwargs)
        if (calls := _summary.observer.calls) is not None:
            _summary.note(calls, self, output)
        return output

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in _hints.MODULE:
                raise _hints.absent(f"{type(self).__name__!r} object", name, _hints.MODULE)
            # Looking again keeps the error of a property that failed inside.
            return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # `layer.weight = layer.weight * 2` would silently take the weight out of training.
        plain = isinstance(value, np.ndarray) or type(value) is Tensor
        if plain and isinstance(vars(self).get(name), Parameter):
            raise TypeError(
                f"{type(self).__name__}.{name} is a Parameter, and a plain {type(value).__name__} "
                f"cannot replace it; write {name}.assign(value), or bind nn.Parameter(value)"
            )
        if isinstance(value, np.ndarray) and name in self._buffers:
            value = _core.asarray(value)
        super().__setattr__(name, value)

    def parameters(self) -> dict[str, Parameter]:
        """Return the live parameters by dotted name, frozen ones too, and a tied one once.

        Unlike in PyTorch this is a dict, so iterating over it gives the names.

        >>> {name: p.shape for name, p in nn.Linear(3, 2).parameters().items()}
        {'weight': (2, 3), 'bias': (2,)}
        """
        return _names.distinct(self._tied_parameters())

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        """Yield the items of `parameters()`, as PyTorch's method of this name does.

        >>> [name for name, p in nn.Linear(3, 2).named_parameters() if p.ndim == 1]
        ['bias']
        """
        return iter(self.parameters().items())

    def buffers(self) -> dict[str, Tensor]:
        """Return the live buffers by dotted name, whether or not they are saved.

        >>> counter = nn.Module()
        >>> counter.register_buffer("calls", bn.zeros(()))
        >>> list(nn.Sequential(counter).buffers())
        ['0.calls']
        """
        tensors = _names.distinct(_names.by_name("buffers", self._tensors(unsaved=True)))
        return {name: each for name, each in tensors.items() if not isinstance(each, Parameter)}

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the items of `buffers()`.

        >>> [name for name, _ in nn.BatchNorm1d(2).named_buffers()]
        ['running_mean', 'running_var', 'num_batches_tracked']
        """
        return iter(self.buffers().items())

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """Yield this module, named `""`, and each one inside it, once and with its dotted name.

        >>> [name for name, _ in nn.Sequential(nn.ReLU(), nn.Sequential(nn.ReLU())).named_modules()]
        ['', '0', '1', '1.0']
        """
        return iter(_names.distinct(dict(self._walk())).items())

    def modules(self) -> Iterator[Module]:
        """Yield the modules of `named_modules`.

        >>> [type(module).__name__ for module in nn.Sequential(nn.ReLU()).modules()]
        ['Sequential', 'ReLU']
        """
        return (module for _, module in Module.named_modules(self))

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Yield the modules directly inside this one, each once and with its name.

        >>> list(nn.Sequential({"squash": nn.Tanh()}).named_children())
        [('squash', Tanh())]
        """
        return iter(_names.distinct(dict(self._children())).items())

    def children(self) -> Iterator[Module]:
        """Yield the modules of `named_children`.

        >>> list(nn.Sequential(nn.Sequential(), nn.ReLU()).children())
        [Sequential(), ReLU()]
        """
        return (module for _, module in Module.named_children(self))

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` once on each module, inner ones first, and return this module.

        >>> def no_bias(module):
        ...     if isinstance(module, nn.Linear):
        ...         module.bias.assign(0)
        >>> nn.Sequential(nn.Linear(2, 1)).apply(no_bias)[0].bias.tolist()
        [0.0]
        """
        seen: dict[int, Module] = {}
        members = Members(self)

        def visit(module: Module) -> None:
            if id(module) not in seen:
                seen[id(module)] = module
                for _, child in members.children(module):
                    visit(child)
                fn(module)

        visit(self)
        return self

    def register_buffer(
        self, name: str, tensor: _TensorLike | None, persistent: bool = True
    ) -> None:
        """Add an attribute that is moved by `to` and, if `persistent`, saved, but never trained.

        >>> counter = nn.Module()
        >>> counter.register_buffer("calls", bn.zeros((), bn.int64))
        >>> counter.calls += 1
        >>> counter.state_dict()["calls"].item()
        1
        """
        op = "register_buffer"
        if not isinstance(name, str):
            raise TypeError(f"{op}: name must be a str, got {type(name).__name__}")
        if isinstance(tensor, Parameter):
            raise TypeError(f"{op}: a Parameter cannot be a buffer; pass its copy()")
        if not name or "." in name:
            raise ArgumentError(op, f"expected a name without dots, got {name!r}", {"name": name})
        if hasattr(self, name) and name not in self._buffers:
            raise ArgumentError(
                op,
                f"{type(self).__name__} already has an attribute {name!r}; choose another name",
                {"name": name},
            )
        handle = tensor if tensor is None or isinstance(tensor, Tensor) else _core.asarray(tensor)
        setattr(self, name, handle)
        self._buffers = {**self._buffers, name: bool(persistent)}

    def state_dict(self) -> dict[str, Tensor]:
        """Return snapshots of the parameters and saved buffers, under PyTorch's names.

        A snapshot costs nothing and, unlike in PyTorch, keeps its value as training goes on. A
        tied parameter appears under each of its names.

        >>> list(nn.Sequential(nn.ReLU(), nn.Linear(3, 2)).state_dict())
        ['1.weight', '1.bias']
        """
        handles = self._saved("state_dict")
        state = dict(zip(handles, _core.copy_all(list(handles.values())), strict=True))
        return with_schemas(state, {path: m._schema for path, m in self._walk() if m._schema})

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True
    ) -> IncompatibleKeys:
        """Assign tensors or arrays to the parameters and buffers: all of them or, on error, none.

        Values take the dtype and device of what they replace. Missing or unexpected names raise
        unless `strict` is false, and are then returned. One name of a tied parameter is enough.

        >>> layer = nn.Linear(2, 1)
        >>> layer.load_state_dict({"bias": np.array([0.5])}, strict=False)
        IncompatibleKeys(missing_keys=['weight'], unexpected_keys=[])
        >>> layer.bias.tolist()
        [0.5]
        """
        keys = load_into(self._saved("load_state_dict"), state_dict, strict)
        if not keys.missing_keys and (schemas := schemas_of(state_dict)):
            for path, module in self._walk():
                if path in schemas:
                    module._schema = schemas[path]
        return keys

    def train(self, mode: bool = True) -> Self:
        """Set `training` on this module and all those inside it, and return this module.

        >>> nn.Dropout().eval().train().training
        True
        """
        if not isinstance(mode, bool):
            raise TypeError(f"train: mode must be a bool, got {type(mode).__name__}")
        members = Members(self)
        # This refuses a layer that is held where it would keep its mode.
        members.modules()
        _switch(self, mode, members, ())
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode, as `train(False)` does, and return this module.

        >>> nn.Dropout().eval()(bn.ones(3)).tolist()
        [1.0, 1.0, 1.0]
        """
        return self.train(False)

    def freeze(self) -> Self:
        """Leave this module's parameters out of gradients and updates, and return this module.

        Running statistics stop too, whatever the mode. An existing optimizer obeys at once.

        >>> model = nn.Sequential(nn.Linear(2, 2).freeze(), nn.Linear(2, 1))
        >>> list(bn.grad(lambda m: m(bn.ones(2)).sum())(model))
        ['1.weight', '1.bias']
        """
        for parameter in self.parameters().values():
            parameter._trainable = False
        for _, module in self._walk():
            module._frozen = True
        return self

    def unfreeze(self) -> Self:
        """Undo `freeze`, and return this module.

        >>> layer = nn.Linear(2, 1).freeze().unfreeze()
        >>> list(bn.grad(lambda m: m(bn.ones(2)).sum())(layer))
        ['weight', 'bias']
        """
        for parameter in self.parameters().values():
            parameter._trainable = True
        for _, module in self._walk():
            # With the flag gone, a compiled step finds the trace that it had before `freeze`.
            if "_frozen" in vars(module):
                del module._frozen
        return self

    def to(self, target: _DeviceLike | _DTypeLike, /) -> Self:
        """Move parameters and buffers to a device or a float dtype, in place; return this module.

        Only floats change their dtype. Every handle stays the same object, so tied
        parameters stay tied and an existing optimizer keeps working.

        >>> nn.Linear(2, 1).to(bn.float64).weight.dtype == bn.float64
        True
        """
        dtype = _core.zeros((), _core.float32, device="cpu").to(target).dtype
        if dtype.kind != "f":
            raise DTypeError(
                "to", f"expected a device or a float dtype, got {dtype.name}", {"dtype": dtype}
            )
        handles = _names.distinct(_names.by_name("to", self._tensors(unsaved=True)))
        is_device = _core.zeros((), _core.bool, device="cpu").to(target).dtype.kind == "b"
        scales = {
            id(x) for m in self.modules() for _, own, *_ in m._packed_weights() for x in own[1:]
        }
        # Converting everything first leaves the module whole if memory runs out.
        moved = [
            (handle, handle.to(target) if is_device else converted("to", name, handle, dtype))
            for name, handle in handles.items()
            if is_device or (handle.dtype.kind == "f" and id(handle) not in scales)
        ]
        for handle, value in moved:
            _core.rebind(handle, value)
        return self

    def clone(self) -> Self:
        """Return an independent copy, with the same tying, modes and frozen parameters.

        >>> layer = nn.Linear(2, 1)
        >>> twin = layer.clone()
        >>> twin.weight is layer.weight, twin.weight.tolist() == layer.weight.tolist()
        (False, True)
        """
        return copy.deepcopy(self)

    def __getstate__(self) -> Any:
        state = super().__getstate__()
        if _training_flag.is_private(self) and not isinstance(state, tuple):
            # A copy is in the mode that its maker sees.
            return {**vars(self), "training": self.training}
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # What `deepcopy` does without this method, which follows a subclass's `__getstate__`.
        twin: Self = copy._reconstruct(self, memo, *self.__reduce_ex__(4))  # type: ignore[attr-defined]
        _closures.rebind(vars(self), vars(twin), memo)
        return twin

    def summary(self, example: object) -> str:
        """Return a table of each module's output shape and own parameters, and their totals.

        The model is called on `example`, or on the items of a tuple, in evaluation mode. Its
        tensors, attributes and modes and the random stream are then put back as they were.

        >>> model = nn.Sequential(nn.Linear(4, 8).freeze(), nn.ReLU(), nn.Linear(8, 2))
        >>> print(model.summary(bn.ones((5, 4))))
        Module   Type        Output shape  Parameters
        ---------------------------------------------
        (model)  Sequential  (5, 2)
        0        Linear      (5, 8)                40  frozen
        1        ReLU        (5, 8)
        2        Linear      (5, 2)                18
        ---------------------------------------------
        Parameters: 58 (18 trainable, 40 frozen)
        """
        return _summary.summarize(self, example)

    def extra_repr(self) -> str:
        """Return the settings that `repr` shows. Subclasses override this.

        >>> nn.Dropout(0.1).extra_repr()
        'p=0.1'
        """
        return ""

    def __repr__(self) -> str:
        return self._describe(Members(self), ())

    def _describe(self, members: Members, above: tuple[int, ...]) -> str:
        name, settings = type(self).__name__, self.extra_repr()
        if id(self) in above:
            return f"{name}(...)"
        children, above = members.children(self), (*above, id(self))
        lines = [f"({key}): {child._describe(members, above)}" for key, child in children]
        if not lines:
            return f"{name}({settings})"
        body = "\n".join([settings, *lines] if settings else lines)
        return f"{name}(\n  " + body.replace("\n", "\n  ") + "\n)"

    def _children(self) -> list[tuple[str, Module]]:
        return Members(self).children(self)

    def _walk(self) -> list[tuple[str, Module]]:
        """Return this module and those inside it, under each of their names."""
        return Members(self).modules()

    def _tensors(self, *, unsaved: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield each module's parameters and then its buffers, which is PyTorch's order."""
        members = Members(self)
        for prefix, module in members.modules():
            for name, parameter in members.parameters(module):
                yield _names.join(prefix, name), parameter
            attributes = vars(module)
            for name, saved in module._buffers.items():
                if (saved or unsaved) and isinstance(attributes.get(name), Tensor):
                    yield _names.join(prefix, name), attributes[name]

    def _packed_weights(self) -> Iterator[tuple[str, list[Tensor], str | None, int]]:
        """Yield the name, buffers, scheme and size of each of the module's own quantized weights.

        The buffers after the first are scales, which stay float32.
        """
        yield from ()

    def _trainable_parameters(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.parameters().items() if p._trainable}

    def _saved(self, op: str) -> dict[str, Tensor]:
        return _names.by_name(op, self._tensors(unsaved=False))

    def _tied_parameters(self) -> dict[str, Parameter]:
        """Return the parameters under every one of their names."""
        tensors = self._saved("parameters")
        return {name: p for name, p in tensors.items() if isinstance(p, Parameter)}


def _switch(parent: Module, mode: bool, members: Members, above: tuple[int, ...]) -> None:
    """Do `train` with one search of the model, where each child's own would make another."""
    parent.training, above = mode, (*above, id(parent))
    for _, child in members.children(parent):
        if id(child) in above:
            continue
        if getattr(child.train, "__func__", None) is Module.train:
            _switch(child, mode, members, above)
            continue
        inside = [module for _, module in child._walk()]
        if any(module is parent for module in inside):
            # The child refers back to its parent, so its own method would never end.
            for module in inside:
                module.training = mode
        else:
            # Through the child's own method, so that an override can pin its mode.
            child.train(mode)


def require_module(op: str, model: object) -> Module:
    """Return `model`, which has to be a module."""
    if not isinstance(model, Module):
        raise TypeError(f"{op}: model must be an nn.Module, got {type(model).__name__}")
    return model
