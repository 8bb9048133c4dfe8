"""The tensors that a module learns."""

from typing import TYPE_CHECKING, Any, Self

from burnish import _core
from burnish._base import _hints
from burnish._core import Tensor
from burnish._errors import DTypeError

__all__ = ["Parameter"]


class Parameter(Tensor):
    """A float tensor that a module finds among its attributes, and that an optimizer trains.

    It is a new handle on the value of `data`, so training leaves `data` as it was.

    >>> layer = nn.Module()
    >>> layer.scale = nn.Parameter(bn.ones(3))
    >>> list(layer.parameters())
    ['scale']
    """

    # Stored pickles name the class, so they get its public name.
    __module__ = "burnish.nn"

    _trainable: bool

    def __new__(cls, data: object) -> Self:
        self = super().__new__(cls, data)
        if self.dtype.kind != "f":
            raise DTypeError(
                "Parameter",
                f"expected floats, got {self.dtype.name}; convert with astype, or keep "
                "state that is not learned with Module.register_buffer",
                {"dtype": self.dtype},
            )
        self._trainable = True
        return self

    @property
    def requires_grad(self) -> bool:
        """Whether it is trainable, which `Module.freeze` changes. It records nothing by itself.

        >>> nn.Linear(2, 1).weight.requires_grad, nn.Linear(2, 1).freeze().weight.requires_grad
        (True, False)
        """
        return self._trainable

    def __setattr__(self, name: str, value: Any) -> None:
        # `p.data = value` would otherwise make an attribute, and leave the weight as it was.
        if name in _hints.PARAMETER:
            raise AttributeError(f"Parameter: {name} cannot be set; {_hints.PARAMETER[name]}")
        super().__setattr__(name, value)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in _hints.PARAMETER and hasattr(Tensor, "__getattr__"):
                return super().__getattr__(name)
            raise _hints.absent("'Parameter' object", name, _hints.PARAMETER)


def is_recorded(x: Tensor) -> bool:
    """Whether operations on `x` are being recorded, which a `Parameter` does not itself say."""
    return Tensor.requires_grad.__get__(x)  # type: ignore[no-any-return]


def unrecorded(handle: Tensor, value: Tensor) -> Tensor:
    """Return `value` for a write to `handle` that gradients do not see, as under `torch.no_grad`.

    None flows to what `value` was computed from, and later uses of `handle` count towards its own.
    """
    value = _core.stop_gradient(value)
    if not is_recorded(handle):
        return value
    finite = _core.where(_core.isfinite(handle), handle, 0)
    return value - (_core.stop_gradient(finite) - finite)
