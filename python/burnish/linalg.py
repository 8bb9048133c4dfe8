"""Linear algebra: the Array API's `linalg` extension, and a few more of NumPy's and SciPy's names.

A function of matrices takes a stack of them in the last two axes. Decompositions and solves work
in double precision and return the input's dtype, or float32 for integers. For tensors on a GPU
they run on the CPU and come back, which eager code announces with one `RuntimeWarning` for each
kind. NaN or infinity makes those that iterate (eigenvalues, the SVD) raise `ArgumentError`.
"""

from burnish._array.matrices import tensordot, vecdot
from burnish._core import matmul, matrix_transpose
from burnish._linalg.decompositions import (
    cholesky,
    det,
    eig,
    eigh,
    eigvals,
    eigvalsh,
    qr,
    slogdet,
    svd,
    svdvals,
)
from burnish._linalg.norms import matrix_norm, norm, vector_norm
from burnish._linalg.products import cross, diagonal, matrix_power, outer, trace
from burnish._linalg.solving import inv, lstsq, matrix_rank, pinv, solve, solve_triangular

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
