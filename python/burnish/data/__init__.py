"""Preparing data, and feeding it to a model in batches."""

from burnish._base import _namespaces
from burnish.data._encoding import *
from burnish.data._loader import *
from burnish.data._scaling import *
from burnish.data._split import *

_namespaces.publish(globals())
