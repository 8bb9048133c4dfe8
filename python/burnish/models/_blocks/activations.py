"""Activations, by their names in a config."""

from collections.abc import Callable
from functools import partial

from burnish import _core, nn
from burnish._core import Tensor
from burnish.models._config import Reader


class QuickGELU(nn.Module):
    """The approximation of GELU by a sigmoid."""

    def forward(self, x: Tensor) -> Tensor:
        return x * _core.sigmoid(1.702 * x)


_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), partial(nn.GELU, "tanh")),
    "quick_gelu": QuickGELU,
    "relu": nn.ReLU,
    **dict.fromkeys(("silu", "swish"), nn.SiLU),
}


def read_activation(read: Reader, key: str, default: str) -> str:
    """Return the name of an activation that `activation` knows."""
    return read.one_of(key, default, *(name for name in _LAYERS if name != default))


def activation(name: str) -> nn.Module:
    return _LAYERS[name]()
