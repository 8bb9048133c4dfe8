"""Optimizers, learning-rate schedules and clipping, with PyTorch's arguments and update rules."""

from burnish._base import _hints, _namespaces
from burnish.optim._clipping import *
from burnish.optim._optimizer import *
from burnish.optim._rules import *
from burnish.optim._schedules import *

_namespaces.publish(globals(), hints=_hints.OPTIM)
