"""`jit`. The compiler and the programs are in the core, and the proof is in `_guards`.

A call *replays* where guards vouch for all that its Python would read (`replay.py`). Otherwise the
Python runs again, and the core finds the program by the structure of the trace (`cache.py`).
"""

from burnish._jit.jitted import Jitted, jit

__all__ = ["Jitted", "jit"]
