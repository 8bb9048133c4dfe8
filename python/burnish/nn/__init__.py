"""Modules and layers, with PyTorch's arguments, weight names and layouts."""

from burnish._base import _hints, _namespaces
from burnish.nn import functional as functional
from burnish.nn import init as init
from burnish.nn._activations import *
from burnish.nn._attention import *
from burnish.nn._containers import *
from burnish.nn._convolutions import *
from burnish.nn._layers import *
from burnish.nn._lora import *
from burnish.nn._losses import *
from burnish.nn._module import *
from burnish.nn._norms import *
from burnish.nn._parameter import *
from burnish.nn._pooling import *
from burnish.nn._recurrent import *
from burnish.nn._sequential import *
from burnish.nn._transformer import *

_namespaces.publish(globals(), hints=_hints.NN)
