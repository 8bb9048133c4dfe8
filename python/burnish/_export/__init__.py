"""`export` and `load_program`. The format and the checks on it are in the core."""

from burnish._export.program import Program, load_program
from burnish._export.recording import export

__all__ = ["Program", "export", "load_program"]
