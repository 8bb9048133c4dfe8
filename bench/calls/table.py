"""The op table of the tests, from which the calls are derived."""

import sys
from pathlib import Path

import torch

# Last, since some of its folders share a name with a script here.
sys.path.append(str(Path(__file__).parents[2] / "tests"))
_threads = torch.get_num_threads()

from ops import arrays  # noqa: E402
from ops.row import Op, X, complex_floating  # noqa: E402
from ops.table import ELEMENTWISE, TABLE  # noqa: E402

# The table holds PyTorch to one thread as it is imported.
torch.set_num_threads(_threads)

__all__ = ["ELEMENTWISE", "TABLE", "Op", "X", "arrays", "complex_floating"]
