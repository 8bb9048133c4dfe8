"""The tensors that a module learns."""

from typing import TYPE_CHECKING, Any, Self

from burnish._core import Tensor
from burnish._errors import DTypeError
from burnish.nn import _hints


class Parameter(Tensor):
    """A float tensor that a module finds among its attributes, and that an optimizer trains.

    It is a new handle on the value of `data`, so training leaves `data` as it was. There is no
    `requires_grad` flag to set: see `Module.freeze`.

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
