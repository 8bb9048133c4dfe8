"""Evaluation mode for the compiled steps of the jobs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from burnish._base._locks import lock
from burnish.nn._modes import in_mode
from burnish.nn._module import Module

# The lock that is held while a model's modes are changed.
_MODES = "a job's modes"


@contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Let this thread alone see `model` in evaluation mode."""
    with lock(_MODES):
        training = any(module.training for module in model.modules())
        with in_mode(model, training=False, private=True) if training else nullcontext():
            yield
