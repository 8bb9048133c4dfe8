"""The tensors that a module learns."""

from typing import Any, Self

from burnish._core import Tensor
from burnish._errors import DTypeError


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
        if name == "requires_grad":
            raise AttributeError(
                "Parameter: requires_grad cannot be set; call freeze() or unfreeze() on its module"
            )
        super().__setattr__(name, value)
