"""Optimizers and learning-rate schedules, with PyTorch's arguments and update rules."""

from burnish.optim._optimizer import Optimizer
from burnish.optim._rules import SGD, Adam, AdamW
from burnish.optim._schedules import cosine

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "cosine"]
