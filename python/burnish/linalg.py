"""Linear algebra: the Array API's `linalg` extension, and a few more of NumPy's and SciPy's names.

A function of matrices takes a stack of them in the last two axes. Decompositions and solves work
in double precision and return the input's dtype, or float32 for integers. For tensors on a GPU
they run on the CPU and come back, which eager code announces with one `RuntimeWarning` for each
kind. NaN or infinity makes those that iterate (eigenvalues, the SVD) raise `ArgumentError`.
"""

from burnish._array.matrices import tensordot as tensordot
from burnish._array.matrices import vecdot as vecdot
from burnish._base import _namespaces
from burnish._core import matmul as matmul
from burnish._core import matrix_transpose as matrix_transpose
from burnish._linalg.decompositions import *
from burnish._linalg.norms import *
from burnish._linalg.products import *
from burnish._linalg.solving import *

_namespaces.publish(globals())
