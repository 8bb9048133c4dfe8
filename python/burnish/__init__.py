"""Burnish: tensors and deep learning, with NumPy's answers and a compiling Rust core."""

# First, since it decides which library `burnish._core` is.
from burnish import _runtime  # noqa: F401

# isort: split
import typing as _typing

from burnish import _pickles  # noqa: F401
from burnish import linalg as linalg
from burnish import nn as nn
from burnish import optim as optim
from burnish import random as random
from burnish import tree as tree
from burnish._array import methods as _methods  # noqa: F401
from burnish._array.bits import *
from burnish._array.compiled import *
from burnish._array.creation import *
from burnish._array.dtypes import *
from burnish._array.einsum import *
from burnish._array.elementwise import *
from burnish._array.exchange import *
from burnish._array.indexing import *
from burnish._array.matrices import *
from burnish._array.names import *
from burnish._array.padding import *
from burnish._array.sets import *
from burnish._array.shapes import *
from burnish._array.sorting import *
from burnish._array.statistics import *
from burnish._array.windows import *
from burnish._base import _hints, _namespaces
from burnish._base._devices import *
from burnish._core import Device as Device
from burnish._core import DType as DType
from burnish._core import Tensor as Tensor
from burnish._core import __version__ as __version__
from burnish._diagnostics._profile import *
from burnish._diagnostics._smoke import *
from burnish._diagnostics._summary import *
from burnish._diagnostics._timing import *
from burnish._errors import *
from burnish._grads import *
from burnish._io._serialize import *
from burnish._jit import jit as jit
from burnish._transforms.batching import *
from burnish._transforms.checkpoint import *
from burnish._transforms.control import *
from burnish._transforms.custom import *
from burnish._transforms.gradients import *
from burnish._transforms.jacobians import *

if _typing.TYPE_CHECKING:
    from burnish import data as data
    from burnish import distributed as distributed
    from burnish import fft as fft
    from burnish import models as models
    from burnish import serve as serve
    from burnish import train as train
    from burnish._export import *
    from burnish._quantize import quantize as quantize

# These are imported at first use, which keeps `import burnish` quick.
_LAZY_MODULES = ("data", "distributed", "fft", "models", "serve", "train")
_namespaces.publish(
    globals(),
    lazy={name: f"burnish.{name}" for name in _LAZY_MODULES}
    | dict.fromkeys(("Program", "export", "load_program"), "burnish._export")
    | {"quantize": "burnish._quantize"},
    hints=_hints.TOP_LEVEL,
)
