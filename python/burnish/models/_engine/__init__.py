"""The engine under `generate`, `transcribe`, the commands and the server.

An `Engine` (`engine.py`) schedules `Request`s (`requests.py`), guesses their next tokens
(`drafts.py`) and picks the true ones (`choosing.py`). Its `Decoder` (`decoder.py`) runs compiled
steps (`steps.py`) on sequences (`sequences.py`) whose keys and values lie in pages (`pages.py`).
"""

from burnish.models._engine.engine import Engine
from burnish.models._engine.requests import Request

__all__ = ["Engine", "Request"]
