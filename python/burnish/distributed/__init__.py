"""Training in several processes, which `mpirun` or `srun` starts on one machine or on many."""

from burnish._base import _namespaces
from burnish.distributed._collectives import *
from burnish.distributed._world import *

_namespaces.publish(globals())
