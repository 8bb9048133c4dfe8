"""Layers and losses as functions, with PyTorch's arguments."""

from burnish._base import _namespaces
from burnish.nn.functional._activations import *
from burnish.nn.functional._adaptive import *
from burnish.nn.functional._attention import *
from burnish.nn.functional._compiled import *
from burnish.nn.functional._dropout import *
from burnish.nn.functional._indices import *
from burnish.nn.functional._losses import *
from burnish.nn.functional._norms import *
from burnish.nn.functional._resizing import *

_namespaces.publish(globals())
