"""Optimizers, learning-rate schedules and clipping, with PyTorch's arguments and update rules."""

import typing as _typing

from burnish._base import _hints
from burnish.optim._clipping import clip_by_global_norm, clip_by_value, global_norm
from burnish.optim._optimizer import Optimizer
from burnish.optim._rules import SGD, Adam, AdamW, RMSprop
from burnish.optim._schedules import cosine, exponential, step_decay

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "clip_by_global_norm",
    "clip_by_value",
    "cosine",
    "exponential",
    "global_norm",
    "step_decay",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        raise _hints.absent(f"module {__name__!r}", name, _hints.OPTIM)
