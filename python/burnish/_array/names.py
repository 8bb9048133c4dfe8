"""The standard's constants, and NumPy's other names for functions. Each is the same object."""

import math

from burnish import _core
from burnish._array.dtypes import API_VERSIONS

__all__ = [
    "__array_api_version__",
    "absolute",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctan2",
    "arctanh",
    "concatenate",
    "conjugate",
    "e",
    "inf",
    "mod",
    "nan",
    "newaxis",
    "pi",
    "power",
]

__array_api_version__ = API_VERSIONS[-1]

e = math.e
inf = math.inf
nan = math.nan
newaxis = None
pi = math.pi

absolute = _core.abs
arccos = _core.acos
arccosh = _core.acosh
arcsin = _core.asin
arcsinh = _core.asinh
arctan = _core.atan
arctan2 = _core.atan2
arctanh = _core.atanh
concatenate = _core.concat
conjugate = _core.conj
mod = _core.remainder
power = _core.pow
