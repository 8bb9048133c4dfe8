"""The proof that a replay of a trace means what a run of its Python would.

A `Watch` learns from the profiler which code runs (`watch.py`) and what that code names
(`bytecode.py`). Before the code executes, it snapshots all that those names can lead to
(`scopes.py`, `objects.py`). A snapshot that differs after the run is an effect, and an object that
is on no list (`known.py`) may keep state. With neither, the snapshots become guards (`checks.py`).
"""

from burnish._guards.atoms import atom_key
from burnish._guards.checks import Guards
from burnish._guards.once import run_once
from burnish._guards.watch import Watch

__all__ = ["Guards", "Watch", "atom_key", "run_once"]
