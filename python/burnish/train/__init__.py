"""A compiled training loop that can be resumed, with its metrics and callbacks."""

from burnish._base import _namespaces
from burnish.train._callbacks import *
from burnish.train._fit import *
from burnish.train._history import *
from burnish.train._inference import *
from burnish.train._logs import *
from burnish.train._loop import *
from burnish.train._tables import *

_namespaces.publish(globals())
