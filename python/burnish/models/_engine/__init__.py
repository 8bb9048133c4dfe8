"""The engine under `generate`, `transcribe`, the commands and the server.

An `Engine` (`engine.py`) queues `Request`s (`requests.py`) for a running `Batch` (`batch.py`),
which guesses their next tokens (`drafts.py`) and picks the true ones (`choosing.py`). A `Decoder`
(`decoder.py`) runs the compiled steps (`steps.py`) on sequences (`sequences.py`), whose keys and
values lie in pages (`pages.py`).
"""

from burnish.models._engine.engine import Engine
from burnish.models._engine.requests import Request

__all__ = ["Engine", "Request"]
